//! Random damage to each section in turn, under every command that attaches nothing.
//!
//! For a long run, take a debug build, and set `PROPTEST_CASES` and `PROPTEST_RNG_SEED`.

use std::fs;

use probe_testing::{damage_in_place, damaged, seeded};
use probe_tests::*;
use proptest::prelude::*;
use proptest::test_runner::Config;

use super::{look, sections};
use crate::markers::BEACON;
use crate::samples::{DEPOT, PARCEL, PARCEL_CLANG};

fixture!(GARAGE, "garage", r#"g++ -O2 -g garage.cpp -o "$OUT""#);
fixture!(PACKED, "depot", r#"gcc -O2 -gdwarf-4 -gz=zlib depot.c annex.c -o "$OUT""#);
fixture!(WITH_BTF, "parcel", r#"gcc -O2 -gbtf parcel.c -o "$OUT""#);
// It names its `.dwo` file in the current folder.
fixture!(
    SPLIT,
    "parcel",
    r#"source=$PWD/parcel.c; cd "${OUT%/*}"
       gcc -O2 -g -gsplit-dwarf -fdebug-prefix-map="$PWD"=. -c "$source"; gcc parcel.o -o parcel"#
);

const CASES_PER_SECTION: u32 = 6;
const HEADERS: &str = "the section headers";

const ANY_PROGRAM: [&str; 4] = [
    "explain '*' '$vars' --inlines --disasm",
    "explain '*%return'",
    "explain '*' '$vars' '$caller' --inlines --emit bpf",
    "list --inlines",
];
const OF_PARCEL: [&str; 6] = [
    "explain 'parcel.c;*' '$vars'",
    "explain ship '*parcel' parcels_sent depot_name FAST --emit bpf",
    "explain ship --by '*parcel' --emit plan",
    "vars 'fold;*'",
    "lines parcel.c",
    "type parcel",
];
const OF_DEPOT: [&str; 4] = [
    "explain 'depot.c;*' '$vars' --disasm",
    "explain lock_vault%next '*vault'",
    "vars stamp",
    "lines load_crates",
];

/// Damages the sections of a copy of `file` whose names start with one of `targets`.
fn fuzz(t: &Test, file: &std::path::Path, targets: &[&str], commands: &[&str], options: &str) {
    let (original, copy) = (fs::read(file).unwrap(), t.file("").join(file.file_name().unwrap()));
    fs::write(&copy, &original).unwrap();
    for command in commands {
        let (status, said) = look(t, &format!("{command} {options}"));
        assert_eq!(status, 0, "{command} fails without any damage: {said}");
    }
    let mut parts = sections(&original);
    let last = parts.iter().map(|(_, range)| range.end).max().unwrap();
    parts.push((HEADERS.to_owned(), last..original.len()));
    parts.retain(|(name, _)| targets.iter().any(|target| name.starts_with(target)));
    assert!(parts.len() >= targets.len(), "{file:?} lacks some of {targets:?}");
    for (turn, (name, range)) in parts.into_iter().enumerate() {
        let config = Config { max_shrink_iters: 20, ..seeded(CASES_PER_SECTION) };
        proptest!(config, |(_ in Just(name), damage in damage_in_place(12), pick in 0..commands.len())| {
            let mut bytes = original.clone();
            bytes[range.clone()].copy_from_slice(&damaged(&original[range.clone()], &damage));
            fs::write(&copy, bytes).unwrap();
            look(t, &format!("{} {options}", commands[(pick + turn) % commands.len()]));
        });
    }
}

case!(dwarf_5, ANYWHERE);
fn dwarf_5(t: &Test) {
    fuzz(t, &PARCEL.path(), &[".debug_"], &[&ANY_PROGRAM[..], &OF_PARCEL].concat(), "-x ./parcel");
    fuzz(t, &DEPOT.path(), &[".debug_"], &[ANY_PROGRAM, OF_DEPOT].concat(), "-x ./depot");
}

case!(dwarf_4, ANYWHERE);
fn dwarf_4(t: &Test) {
    let commands = [&ANY_PROGRAM[..], &OF_PARCEL].concat();
    fuzz(t, &PARCEL_CLANG.path(), &[".debug_"], &commands, "-x ./parcel");
}

case!(cpp, ANYWHERE);
fn cpp(t: &Test) {
    let own = ["explain Van::load '*this' wheels", "type garage::Van", "lines garage::wash"];
    let commands = [&ANY_PROGRAM[..], &own].concat();
    fuzz(t, &GARAGE.path(), &[".debug_", ".strtab"], &commands, "-x ./garage");
}

case!(split_dwarf, ANYWHERE);
fn split_dwarf(t: &Test) {
    let commands = [&ANY_PROGRAM[..], &OF_PARCEL].concat();
    t.copy(&SPLIT, "parcel");
    let split = SPLIT.path().with_extension("dwo");
    fuzz(t, &split, &[".debug_"], &commands, "-x ./parcel");
    fs::copy(split, t.file("parcel.dwo")).unwrap();
    fuzz(t, &SPLIT.path(), &[".debug_info", ".debug_addr"], &commands, "-x ./parcel");
}

case!(code_symbols_and_frames, ANYWHERE);
fn code_symbols_and_frames(t: &Test) {
    let targets = [".text", ".symtab", ".dyn", ".rela", ".eh_frame", ".debug_info", HEADERS];
    fuzz(t, &PACKED.path(), &targets, &[ANY_PROGRAM, OF_DEPOT].concat(), "-x ./depot");
}

case!(markers, ANYWHERE);
fn markers(t: &Test) {
    let commands = ["explain 'beacon:*'", "explain 'beacon:f*' '$vars' --emit bpf", "list '*:*'"];
    fuzz(t, &BEACON.path(), &[".note.stapsdt", ".symtab", HEADERS], &commands, "-x ./beacon");
}

case!(btf, ANYWHERE);
fn btf(t: &Test) {
    let commands = ["explain ship '*parcel'", "explain '*%return'", "vars '*'", "type parcel"];
    fuzz(t, &WITH_BTF.path(), &[".BTF"], &commands, "-k ./parcel");
}
