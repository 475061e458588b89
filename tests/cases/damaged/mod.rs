//! Binaries that are damaged or made to hurt. bprobe only looks at them, with little memory.

mod dwarf;
mod files;
mod fuzz;
mod go_table;

use std::fs;
use std::ops::Range;
use std::process::Command;

use object::{Object, ObjectSection};
use probe_tests::*;

/// Runs bprobe with an empty cache, and returns its status and all that it said. It must end by
/// itself, within 512 MB.
#[track_caller]
fn look(t: &Test, arguments: &str) -> (i32, String) {
    // A damaged copy keeps its build-id.
    let cache = tempfile::tempdir().unwrap();
    let output = Command::new("timeout")
        .args(["150", "prlimit", "--data=536870912", "--core=0"])
        .arg(binary())
        .args(shlex::split(arguments).unwrap())
        .current_dir(t.file(""))
        .env("BPROBE_CACHE", cache.path())
        .env_remove("DEBUGINFOD_URLS")
        // Each thread's stack counts as data.
        .env("RAYON_NUM_THREADS", "2")
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let Some(status @ 0..=2) = output.status.code() else {
        panic!("bprobe {arguments}: {}\n{stderr}", output.status);
    };
    assert!(!stderr.contains("out of memory"), "bprobe {arguments}: {stderr}");
    (status, format!("{stderr}{}", String::from_utf8_lossy(&output.stdout)))
}

#[track_caller]
fn check(t: &Test, arguments: &str, status: i32, words: &[&str]) {
    let (ended, said) = look(t, arguments);
    let is_expected = ended == status && words.iter().all(|word| said.contains(word));
    assert!(is_expected, "bprobe {arguments}: status {ended}\n{said:.2000}");
}

/// Makes `./program` from a source in the language of that suffix.
fn build(t: &Test, suffix: &str, source: &str, options: &str) {
    fs::write(t.file(&format!("program.{suffix}")), source).unwrap();
    t.run(&format!("gcc {options} program.{suffix} -o program"));
}

/// The name of each section that has bytes in the file, and where they are.
fn sections(bytes: &[u8]) -> Vec<(String, Range<usize>)> {
    let file = object::read::elf::ElfFile64::<object::LittleEndian>::parse(bytes).unwrap();
    let placed = file.sections().filter_map(|section| {
        let (start, size) = section.file_range()?;
        Some((section.name().ok()?.to_owned(), start as usize..(start + size) as usize))
    });
    placed.collect()
}
