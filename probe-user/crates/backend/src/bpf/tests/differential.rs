//! Holds generated code against the evaluator.

use probe_common::arch::SMALLEST_PAGE;
use probe_common::eval::{Evaluator, MemoryMachine};
use probe_common::plan::{Counter, Reset, Space, TableId};
use probe_testing::random_plans::{MEMORY_SIZE, dirtied, random_plan};

use super::{feature_sets, records, started};
use crate::bpf::features::Features;
use crate::bpf::listing;
use crate::{Backend, Scope};

const PLANS: u64 = 40;

fn compare(seed: u64, features: Features) {
    let mut room = vec![0; 2 * SMALLEST_PAGE as usize];
    // A page's edge lies among the members that handlers read.
    let start = room[256..].as_ptr().align_offset(SMALLEST_PAGE as usize);
    let memory = &mut room[start..][..MEMORY_SIZE as usize];
    for (i, byte) in (0..).zip(&mut *memory) {
        *byte = if i % 37 == 36 { 0 } else { (i * i * 31 + i + seed) as u8 };
    }
    let address = memory.as_ptr().expose_provenance() as u64;
    let plan = random_plan(seed, address, features.code.long_loops);
    let machine = MemoryMachine {
        memory: vec![(Space::User, address, memory.to_vec())],
        ..Default::default()
    };
    let mut evaluator = Evaluator::new(&plan);
    let mut expected = Vec::new();
    for site in &plan.sites {
        evaluator.run(site, &machine, &mut |record| expected.push((site.handler, record.to_vec())));
    }

    // The generated code starts on dirty buffers, and the evaluator did not.
    let dirty = dirtied(&plan, seed);
    let mut bpf = started(&dirty, Scope::default(), features);
    let sent = records(&mut bpf);
    for (place, (handler, record)) in expected.iter().enumerate() {
        let context = || format!("seed {seed}, record {place} of\n{}", plan.handler(*handler));
        assert_eq!(sent.get(place).map(Vec::len), Some(record.len()), "{}", context());
        for (word, (got, wanted)) in sent[place].chunks(8).zip(record.chunks(8)).enumerate() {
            assert_eq!(got, wanted, "word {word}, {}", context());
        }
    }
    assert_eq!(sent.len(), expected.len(), "seed {seed}");
    for counter in Counter::ALL {
        assert_eq!(bpf.counter(counter).unwrap(), Some(evaluator.counter(counter)), "seed {seed}");
    }
    for table in (0..plan.tables.len()).map(TableId::new) {
        for reset in [Reset::Zeros, Reset::Empty, Reset::Empty] {
            bpf.rotate(&[table]).unwrap();
            evaluator.rotate(&[table]);
            let mut taken = bpf.take(table, reset).unwrap();
            taken.rows.sort();
            let handlers = || String::from_iter(plan.handlers.iter().map(ToString::to_string));
            let wanted = evaluator.take(table, reset);
            assert_eq!(taken, wanted, "seed {seed}, {table:?}, {features:?}, of\n{}", handlers());
        }
    }
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn generated_code_agrees_with_the_evaluator() {
    let plans = std::env::var("PROPTEST_CASES").map_or(PLANS, |cases| cases.parse().unwrap());
    for seed in 0..plans {
        compare(seed, feature_sets()[seed as usize % 2]);
    }
}

#[test]
fn every_random_plan_has_a_listing() {
    for seed in 0..10 {
        let listing = listing(&random_plan(seed, 0x1000, true)).unwrap();
        assert!(listing.contains("on the start") && listing.contains("exit"), "seed {seed}");
    }
}
