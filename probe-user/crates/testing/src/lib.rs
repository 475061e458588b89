//! What property tests and fuzzers share.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` turn any of them into a long run.

pub mod random_plans;
pub mod records;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// One way in which a file goes bad.
#[derive(Clone, Debug)]
pub enum Damage {
    Overwrite(Index, Vec<u8>),
    /// Overwrites with bytes from elsewhere, which look more valid than random ones.
    Copy {
        from: Index,
        to: Index,
        len: usize,
    },
    Insert(Index, Vec<u8>),
    Repeat(Index, usize),
    Remove(Index, usize),
    Truncate(Index),
}

/// Up to `most` faults that move nothing, so that a binary format's offsets still lead somewhere.
pub fn damage_in_place(most: usize) -> impl Strategy<Value = Vec<Damage>> {
    prop::collection::vec(in_place(), 1..=most)
}

/// Up to `most` faults of every kind.
pub fn any_damage(most: usize) -> impl Strategy<Value = Vec<Damage>> {
    let (place, len) = (any::<Index>, 1..24usize);
    let fault = prop_oneof![
        6 => in_place(),
        3 => (place(), junk()).prop_map(|(at, bytes)| Damage::Insert(at, bytes)),
        3 => (place(), len.clone()).prop_map(|(at, len)| Damage::Repeat(at, len)),
        3 => (place(), len).prop_map(|(at, len)| Damage::Remove(at, len)),
        1 => place().prop_map(Damage::Truncate),
    ];
    prop::collection::vec(fault, 1..=most)
}

fn in_place() -> impl Strategy<Value = Damage> {
    let place = any::<Index>;
    prop_oneof![
        2 => (place(), junk()).prop_map(|(at, bytes)| Damage::Overwrite(at, bytes)),
        1 => (place(), place(), 1..24usize).prop_map(|(from, to, len)| Damage::Copy { from, to, len }),
    ]
}

/// Random bytes, or a number at the edge of its type, in binary or spelled out.
fn junk() -> impl Strategy<Value = Vec<u8>> {
    let edge = || {
        select(vec![
            0,
            1,
            0x7f,
            0xff,
            0xffff,
            1 << 31,
            u32::MAX.into(),
            1 << 63,
            u64::MAX >> 1,
            u64::MAX,
        ])
    };
    prop_oneof![
        3 => prop::collection::vec(any::<u8>(), 1..3),
        1 => (edge(), select(vec![1, 2, 4, 8])).prop_map(|(n, size)| n.to_le_bytes()[..size].to_vec()),
        1 => edge().prop_map(|n| n.to_string().into_bytes()),
    ]
}

pub fn damaged(original: &[u8], damage: &[Damage]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for fault in damage {
        let size = bytes.len();
        let span = |at: &Index, len: usize| {
            let start = at.index(size + 1);
            start..size.min(start + len)
        };
        let (replaced, with) = match fault {
            Damage::Overwrite(at, junk) => {
                let span = span(at, junk.len());
                (span.clone(), junk[..span.len()].to_vec())
            }
            Damage::Copy { from, to, len } => {
                let source = span(from, *len);
                let target = span(to, source.len());
                (target.clone(), bytes[source][..target.len()].to_vec())
            }
            Damage::Insert(at, junk) => (span(at, 0), junk.clone()),
            Damage::Repeat(at, len) => (span(at, 0), bytes[span(at, *len)].to_vec()),
            Damage::Remove(at, len) => (span(at, *len), Vec::new()),
            Damage::Truncate(at) => (span(at, size), Vec::new()),
        };
        bytes.splice(replaced, with);
    }
    bytes
}

pub fn damaged_text(original: &str, damage: &[Damage]) -> String {
    String::from_utf8_lossy(&damaged(original.as_bytes(), damage)).into_owned()
}
