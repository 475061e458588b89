//! The manual's commands run, and print what it shows, apart from numbers and folders.

use std::fs;
use std::path::Path;

use probe_tests::*;

use crate::aggregates::TALLY;
use crate::library_types::PANTRY;
use crate::markers::BEACON;
use crate::more_points::LEDGER_STATIC;
use crate::paths::{BOOKINGS, PERMITS, REBUFFED, VISAS};
use crate::programs::TURNSTILE;
use crate::programs::{ORDERS, SENDER};
use crate::returns::RESULTS;
use crate::samples::{DEPOT, PARCEL};
use crate::spans::LENDING;
use crate::user_stacks::LADDER;

fixture!(APP, "app", r#"gcc -O2 -g app.c -o "$OUT""#);

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const PROGRAMS: &[(&Fixture, &str)] = &[
    (&APP, "app"),
    (&BEACON, "beacon"),
    (&BOOKINGS, "bookings"),
    (&DEPOT, "depot"),
    (&LADDER, "ladder"),
    (&LEDGER_STATIC, "ledger"),
    (&LENDING, "lending"),
    (&ORDERS, "orders"),
    (&PANTRY, "pantry"),
    (&PARCEL, "parcel"),
    (&PERMITS, "permits"),
    (&REBUFFED, "rebuffed"),
    (&RESULTS, "results"),
    (&SENDER, "sender"),
    (&TALLY, "tally"),
    (&TURNSTILE, "turnstile"),
    (&VISAS, "visas"),
];
/// `library.rs` runs it, and checks each answer.
const TESTED_APART: &str = "one-liners.md";
/// These build or install bprobe, which `packages.rs` covers, or are other tools.
const NOT_RUN: [&str; 5] = ["apt", "cargo", "git", "perf", "tar"];

/// A command of a fenced block, with the lines that follow it.
struct Example {
    command: String,
    shown: Vec<String>,
}

case!(a_line_of_an_unrolled_loop_fires_on_each_turn, USER);
fn a_line_of_an_unrolled_loop_fires_on_each_turn(t: &Test) {
    let trace = t.attach_to(&APP, "", "'find_page;*strcmp*' i").trace();
    assert_eq!(trace.column("i"), json!([0, 0, 1, 0, 0, 1]));
}

case!(commands_on_programs, USER.x86_only());
fn commands_on_programs(t: &Test) {
    run_blocks(t, true);
}

case!(commands_on_the_kernel, WHOLE_KERNEL.x86_only());
const WHOLE_KERNEL: Needs =
    KERNEL.only(Backend::Bpf).with(&[Feature::Linux6_12, Feature::KernelDwarf]).alone();
fn commands_on_the_kernel(t: &Test) {
    run_blocks(t, false);
}

fn run_blocks(t: &Test, on_programs: bool) {
    let docs = Path::new(CHECKOUT).join("docs");
    let files = docs.read_dir().unwrap().map(|file| file.unwrap().path());
    let (mut pages, others): (Vec<_>, Vec<_>) =
        files.partition(|path| path.extension().is_some_and(|suffix| suffix == "md"));
    pages.retain(|page| !page.ends_with(TESTED_APART));
    pages.push(Path::new(CHECKOUT).join("README.md"));
    for file in others {
        fs::copy(&file, t.file("").join(file.file_name().unwrap())).unwrap();
    }
    for (fixture, name) in PROGRAMS.iter().copied() {
        t.copy(fixture, name);
    }

    let blocks = pages.iter().flat_map(|page| blocks(&fs::read_to_string(page).unwrap()));
    let blocks = blocks.filter(|block| block.iter().all(probes_only_programs) == on_programs);
    let examples: Vec<Example> = blocks.flatten().collect();
    assert!(examples.len() >= 20, "only {} commands were found", examples.len());
    let faults: Vec<String> = examples.iter().filter_map(|it| check(t, it).err()).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

/// In a `console` block each command starts with `$ `. In an `sh` block each line is one.
fn blocks(page: &str) -> Vec<Vec<Example>> {
    let examples = |block: &str| {
        let (language, lines) = block.split_once('\n')?;
        let prompt = [("console", "$ "), ("sh", "")].into_iter().find(|it| it.0 == language)?.1;
        let mut examples: Vec<Example> = Vec::new();
        for line in lines.lines() {
            match line.strip_prefix(prompt).map(|it| it.trim_start_matches("sudo ")) {
                Some(command) => examples.push(Example { command: command.into(), shown: vec![] }),
                None => examples.last_mut().expect("a command").shown.push(line.into()),
            }
        }
        Some(examples)
    };
    page.split("```").skip(1).step_by(2).filter_map(examples).collect()
}

fn probes_only_programs(example: &Example) -> bool {
    let signs = ["cc ", "bprobe report ", "-x ./", "uprobe:./", "-- ./beacon", " slow.bt "];
    signs.iter().any(|sign| example.command.contains(sign))
}

fn check(t: &Test, Example { command, shown }: &Example) -> Result<(), String> {
    let output = match command.split_once(' ').unwrap_or((command, "")) {
        ("bprobe", arguments) => run_to_its_end(t, arguments),
        ("cc", _) => t.spawn(command).finish(),
        (program, _) if NOT_RUN.contains(&program) => return Ok(()),
        _ => return Err(format!("no test knows how to run `{command}`")),
    };
    let is_refusal = shown.first().is_some_and(|line| line.starts_with("error: "));
    if output.status != Some(if is_refusal { 2 } else { 0 }) {
        return Err(format!("this has another status than the manual implies\n{output}"));
    }
    let printed: Vec<String> =
        output.stderr.lines().chain(output.stdout.lines()).map(shape).collect();
    let is_printed = |line: &&String| match shape(line).split_once('…') {
        Some((start, end)) => printed.iter().any(|it| it.starts_with(start) && it.ends_with(end)),
        None => line.trim_start_matches("^C").is_empty() || printed.contains(&shape(line)),
    };
    match shown.iter().find(|line| !is_printed(line)) {
        Some(line) => Err(format!("the manual shows `{line}`, which this lacks\n{output}")),
        None => Ok(()),
    }
}

/// A trace without a COMMAND sees one run of `./app`, and then Ctrl-C.
fn run_to_its_end(t: &Test, arguments: &str) -> Output {
    let mut bprobe = t.bprobe(arguments).spawn();
    let traces = arguments.starts_with("attach ") || arguments.starts_with("run ");
    if traces && !arguments.contains(" -- ") && !arguments.contains(" --list") {
        bprobe.wait_for("attached");
        t.run("./app");
        bprobe.signal(Signal::INT);
    }
    bprobe.finish()
}

/// A line without what differs from run to run: numbers, folders, bars and the width of columns.
fn shape(line: &str) -> String {
    let word = |word: &str| {
        let word = word.rsplit('/').next().filter(|_| !word.contains('"')).unwrap_or(word);
        let Some(digit) = word.find(|c: char| c.is_ascii_digit()) else { return word.to_owned() };
        format!("{}#", &word[..digit])
    };
    let words = line.split_whitespace().filter(|word| !word.contains(|c| ('█'..='▏').contains(&c)));
    Vec::from_iter(words.map(word)).join(" ")
}
