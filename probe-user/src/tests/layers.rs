//! Holds the source to the rules of `docs/architecture.md` that Cargo alone can't enforce.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use probe_common::arch::Arch;

/// Each crate's folder below `probe-user`, and the crates there that its product code may use.
const CRATES: [(&str, &[&str]); 6] = [
    ("crates/host", &[]),
    ("crates/binary", &["host"]),
    ("crates/backend", &["host"]),
    ("crates/output", &["host"]),
    ("crates/compiler", &["host", "binary"]),
    (".", &["host", "binary", "backend", "output", "compiler"]),
];

fn folder(of_crate: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(of_crate)
}

/// A crate's files without their tests, each with its path below `src`.
fn sources(of_crate: &str) -> Vec<(PathBuf, String)> {
    let root = folder(of_crate).join("src");
    let (mut found, mut pending) = (Vec::new(), vec![root.clone()]);
    while let Some(path) = pending.pop() {
        if path.file_stem().is_some_and(|stem| stem == "tests") {
            continue;
        }
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned();
            found.push((path.strip_prefix(&root).unwrap().to_owned(), product));
        }
    }
    assert!(found.len() > 3, "{of_crate} has hardly any source");
    found
}

/// The files of all the crates that have `text`, unless their path starts with `home`.
fn strays(text: &str, home: &str) -> Vec<PathBuf> {
    let in_crate = |(name, _): (&str, _)| {
        let users = sources(name).into_iter().filter(|(_, source)| source.contains(text));
        Vec::from_iter(users.map(|(path, _)| Path::new(name).join("src").join(path)))
    };
    CRATES.into_iter().flat_map(in_crate).filter(|path| !path.starts_with(home)).collect()
}

#[test]
fn crates_depend_only_on_those_below_them() {
    for (name, allowed) in CRATES {
        let manifest = fs::read_to_string(folder(name).join("Cargo.toml")).unwrap();
        let product = manifest.split("[dev-dependencies]").next().unwrap();
        let used =
            product.lines().filter_map(|line| line.strip_prefix("probe-")?.split('.').next());
        for other in used.filter(|other| !["common", "ebpf"].contains(other)) {
            assert!(allowed.contains(&other), "{name} depends on {other}");
        }
    }
}

#[test]
fn only_the_command_line_has_clap() {
    assert_eq!(strays("clap::", "./src/cli"), [] as [PathBuf; 0]);
}

#[test]
fn the_compiler_prints_nothing() {
    for (path, source) in sources("crates/compiler") {
        let prints = ["notice;", "notice::note", "notice::warn", "TO_STDERR", "println!"];
        assert!(!prints.iter().any(|it| source.contains(it)), "{}", path.display());
    }
}

#[test]
fn only_sys_has_unsafe_code() {
    assert_eq!(strays("unsafe_code", "crates/host/src/sys"), [] as [PathBuf; 0]);
}

#[test]
fn the_folders_of_a_crate_form_no_cycle() {
    for (name, _) in CRATES {
        let mut uses: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for (path, source) in sources(name) {
            let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
            let own = Path::new(path.iter().next().unwrap()).file_stem().unwrap().to_string_lossy();
            let to_root = "super::".repeat(depth);
            let paths = source.split("crate::").skip(1).chain(source.split(&to_root).skip(1));
            let first_word = |path: &str| {
                path.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect::<String>()
            };
            let others = paths.map(first_word).filter(|other| *other != own);
            uses.entry(own.to_string()).or_default().extend(others);
        }
        // What uses nothing that is left is in no cycle.
        while let Some(leaf) = uses
            .iter()
            .find(|(_, used)| !used.iter().any(|it| uses.contains_key(it)))
            .map(|it| it.0.clone())
        {
            uses.remove(&leaf);
        }
        assert!(uses.is_empty(), "{name} has a cycle among {uses:#?}");
    }
}

/// What in a line of code shows that it was written for one architecture.
fn architecture_specific(line: &str) -> Option<String> {
    let code = line.split("//").next().unwrap();
    let has_word = |word: &String| {
        let mut ends = code.match_indices(word).map(|(at, _)| &code[at + word.len()..]);
        ends.any(|rest| !rest.starts_with(char::is_alphanumeric))
    };
    let registers = Arch::ALL.into_iter().flat_map(Arch::registers).flat_map(|register| {
        let name = register.name();
        [format!("Register::{register:?}"), format!("%{name}"), format!("%r{name}")]
    });
    let others = [
        "Register::{",
        "Register::*",
        "X86_64",
        "x86_64",
        "iced_x86",
        "__x64_",
        "fsbase",
        "Arm64",
        "aarch64",
        "yaxpeax",
    ];
    let other = others.into_iter().find(|text| code.contains(text)).map(String::from);
    other.or_else(|| registers.into_iter().find(has_word))
}

#[test]
fn only_arch_names_a_register_or_an_architecture() {
    let crates = CRATES.map(|(name, _)| name).into_iter();
    let mut strays = Vec::new();
    for name in crates.chain(["../probe-common", "../probe-ebpf"]) {
        let has_arch = ["../probe-common", "crates/binary"].contains(&name);
        for (path, source) in sources(name) {
            let found = source.lines().filter_map(architecture_specific);
            if !(has_arch && path.starts_with("arch")) {
                strays.extend(found.map(|word| format!("{name}: {}: {word}", path.display())));
            }
        }
    }
    assert_eq!(strays, [] as [String; 0]);
    assert!(architecture_specific("Expr::Register(Register::Sp).plus(8)").is_some());
}
