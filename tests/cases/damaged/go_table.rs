//! Random damage to each part of a stripped Go program's table of functions.

use std::fs;

use probe_testing::{damage_in_place, damaged, seeded};
use probe_tests::*;
use proptest::prelude::*;
use proptest::test_runner::Config;

use super::{check, look, sections};
use crate::stripped_go::STRIPPED;

const HEADER_SIZE: usize = 72;
const COMMANDS: [&str; 3] = [
    "explain 'runtime.m*' '$arg1' '$caller' --inlines",
    "explain 'runtime.s*%return' '$arg2'",
    "lines proc.go:1-400",
];

fn table_of(program: &[u8]) -> std::ops::Range<usize> {
    sections(program).into_iter().find(|(name, _)| name == ".gopclntab").unwrap().1
}

case!(any_damage_is_survived, ANYWHERE);
fn any_damage_is_survived(t: &Test) {
    let original = fs::read(STRIPPED.path()).unwrap();
    let table = table_of(&original);
    // The header ends with the offsets of the five other parts.
    let words = original[table.start..][..HEADER_SIZE].as_chunks().0;
    let parts = words[4..].iter().map(|word| table.start + usize::from_le_bytes(*word));
    let bounds = Vec::from_iter([table.start].into_iter().chain(parts).chain([table.end]));
    for part in bounds.windows(2).map(|pair| pair[0]..pair[1]) {
        let config = Config { max_shrink_iters: 20, ..seeded(3) };
        let most = (part.len() / 64).min(2000);
        proptest!(config, |(damage in damage_in_place(most), command in prop::sample::select(&COMMANDS[..]))| {
            let mut bytes = original.clone();
            bytes[part.clone()].copy_from_slice(&damaged(&original[part.clone()], &damage));
            fs::write(t.file("lantern"), bytes).unwrap();
            look(t, &format!("{command} -x ./lantern"));
        });
    }
}

case!(damage_is_named_and_spares_the_other_functions, ANYWHERE);
fn damage_is_named_and_spares_the_other_functions(t: &Test) {
    let mut bytes = fs::read(STRIPPED.path()).unwrap();
    let table = table_of(&bytes).start;
    let list =
        table + usize::from_le_bytes(bytes[table + HEADER_SIZE - 8..][..8].try_into().unwrap());
    bytes[list + 800..][..8].fill(0xff);
    fs::write(t.file("lantern"), &bytes).unwrap();
    check(t, "explain -x ./lantern main.climb", 0, &["is damaged, so", "lantern.go"]);
    bytes[table] = 0;
    fs::write(t.file("lantern"), &bytes).unwrap();
    check(t, "explain -x ./lantern main.climb", 2, &["table of functions can't be used"]);
}
