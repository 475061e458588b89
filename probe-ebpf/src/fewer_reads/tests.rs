//! A rewritten handler does what the original does, with fewer reads.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use probe_common::Status;
use probe_common::arch::Register;
use probe_common::eval::{Evaluator, Machine, MemoryMachine, ThreadState};
use probe_common::plan::{
    AnchorId, BinaryOp, Context, HandlerBuilder, HandlerId, Plan, Scoping, Side, Site, Space,
    Trigger, UnaryOp, Width,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// The memory lies across a page's edge.
const START: u64 = 0x2000 - 160;
const SIZE: u64 = 256;

/// Notes the addresses of each read.
struct Counting(MemoryMachine, RefCell<Vec<Range<u64>>>);

impl Machine for Counting {
    fn read(&self, space: Space, address: u64, into: &mut [u8]) -> Result<(), Status> {
        self.1.borrow_mut().push(address..address.saturating_add(into.len() as u64));
        self.0.read(space, address, into).inspect_err(|_| into.fill(0))
    }
    fn register(&self, register: Register) -> Result<u64, Status> {
        self.0.register(register)
    }
    fn context(&self, context: Context) -> Result<u64, Status> {
        self.0.context(context)
    }
    fn anchor(&self, anchor: AnchorId) -> Result<u64, Status> {
        self.0.anchor(anchor)
    }
    fn comm(&self) -> Result<[u8; 16], Status> {
        self.0.comm()
    }
    fn stack(&self, side: Side) -> Result<&[u64], Status> {
        self.0.stack(side)
    }
    fn user_state(&self) -> Result<ThreadState<'_>, Status> {
        self.0.user_state()
    }
}

fn member(pointer: Expr, offset: u64, width: Width) -> Expr {
    Expr::load(Space::User, width, pointer.unary(UnaryOp::NonNull).plus(offset))
}

fn argument() -> Expr {
    Expr::Register(Register::Di)
}

/// Sends each value with its status, if the filter passes.
fn handler(filter: Expr, values: &[Expr]) -> Handler {
    let mut builder = HandlerBuilder::default();
    let record = builder.buffer(16 * values.len() as u32);
    let test = Stmt::when(filter.is_zero(), vec![Stmt::Return]);
    let mut body = vec![
        Stmt::or_else(vec![test], vec![Stmt::Count(Counter::Undecided), Stmt::Return]),
        Stmt::Count(Counter::Hits),
        Stmt::Clear(record.buffer),
    ];
    for (place, value) in (0..).zip(values) {
        let status = builder.local();
        body.push(Stmt::Try {
            what: String::new(),
            body: vec![record.poke(16 * place, Width::W64, value.clone())],
            status: Some(status),
            absent: vec![record.poke(16 * place + 8, Width::W64, Expr::Local(status))],
        });
    }
    body.push(Stmt::Emit { record: record.buffer, length: None });
    builder.finish(body).0
}

/// The record and the undecided count, and the reads that it took. Each word of the memory is a
/// pointer: null, into the memory, or beyond its end.
fn run(handler: &Handler, argument: u64) -> ((Vec<u8>, u64), Vec<Range<u64>>) {
    let word = |index: u64| if index % 7 == 6 { 0 } else { START + index * 40 % (SIZE + 16) };
    let bytes = (0..SIZE / 8).flat_map(|index| word(index).to_le_bytes()).collect();
    let machine = MemoryMachine {
        registers: [(Register::Di, argument)].into(),
        memory: vec![(Space::User, START, bytes)],
        ..MemoryMachine::default()
    };
    let machine = Counting(machine, RefCell::default());
    let plan = Plan { handlers: vec![handler.clone()], ..Plan::default() };
    let (trigger, scoping) = (Trigger::Begin, Scoping::Everyone);
    let site = Site { trigger, handler: HandlerId(0), constants: Vec::new(), owner: 0, scoping };
    let (mut evaluator, mut sent) = (Evaluator::new(&plan), Vec::new());
    evaluator.run(&site, &machine, &mut |record| sent.extend_from_slice(record));
    ((sent, evaluator.counter(Counter::Undecided)), machine.1.into_inner())
}

fn reads_before_and_after(filter: Expr, values: &[Expr]) -> (usize, usize) {
    let mut handler = handler(filter, values);
    let (expected, before) = run(&handler, START);
    rewrite(&mut handler, probe_common::arch::Arch::HOST);
    let (outcome, after) = run(&handler, START);
    assert_eq!(outcome, expected);
    (before.len(), after.len())
}

#[test]
fn neighbours_are_read_once() {
    let (length, inner) = (member(argument(), 8, Width::W64), member(argument(), 24, Width::W64));
    let of_inner = |offset| member(inner.clone(), offset, Width::W32);
    let values = [member(argument(), 16, Width::W64), length.clone(), of_inner(0), of_inner(4)];
    assert_eq!(reads_before_and_after(length.clone(), &values), (7, 3));
    assert_eq!(reads_before_and_after(length.is_zero(), &values), (1, 1));
}

#[test]
fn both_sides_of_a_filter_are_kept() {
    let [first, second] = [8, 200].map(|offset| member(argument(), offset, Width::W64));
    let filter = first.clone().and_then(second.clone());
    assert_eq!(reads_before_and_after(filter, &[first, second]), (4, 2));
}

#[test]
fn no_read_reaches_into_a_second_page() {
    let values = [152, 160].map(|offset| member(argument(), offset, Width::W64));
    assert_eq!(reads_before_and_after(Expr::Const(1), &values), (2, 2));
}

#[test]
fn a_read_splits_no_word() {
    let values = [member(argument(), 20, Width::W32), member(argument(), 24, Width::W64)];
    assert_eq!(reads_before_and_after(Expr::Const(1), &values), (2, 2));
}

#[test]
fn the_bytes_between_members_are_not_read() {
    let values = [0, 8].map(|offset| member(argument(), offset, Width::W32));
    assert_eq!(reads_before_and_after(Expr::Const(1), &values), (2, 2));
}

#[test]
fn a_neighbour_is_not_read_before_its_condition_holds() {
    let [status, data] = [0, 8].map(|offset| member(argument(), offset, Width::W64));
    let mut handler = handler(Expr::Const(1), &[status.is_zero().select(data, Expr::Const(0))]);
    rewrite(&mut handler, probe_common::arch::Arch::HOST);
    assert!(run(&handler, START).1.into_iter().flatten().eq(START..START + 8));
}

#[test]
fn distant_members_are_read_apart() {
    let values = [0, 200].map(|offset| member(argument(), offset, Width::W64));
    assert_eq!(reads_before_and_after(Expr::Const(1), &values), (2, 2));
}

fn value() -> impl Strategy<Value = Expr> {
    let leaf = prop_oneof![4 => Just(argument()), 1 => Just(Expr::Const(START + SIZE - 16))];
    leaf.prop_recursive(3, 8, 3, |inner| {
        let width = prop::sample::select(&[Width::W8, Width::W32, Width::W64, Width::W64][..]);
        prop_oneof![
            6 => (inner.clone(), -1..4i64, width).prop_map(|(pointer, word, width)| {
                member(pointer, (8 * word).cast_unsigned(), width)
            }),
            1 => (inner.clone(), inner.clone()).prop_map(|(a, b)| a.binary(BinaryOp::Xor, b)),
            1 => (inner.clone(), inner.clone()).prop_map(|(a, b)| a.and_then(b)),
            1 => (inner.clone(), inner.clone(), inner).prop_map(|(a, b, c)| a.select(b, c)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn values_and_statuses_stay_the_same(
        filter in value(),
        values in prop::collection::vec(value(), 1..6),
        argument in prop::sample::select(&[0, 8, START, START + 16, START + SIZE - 16][..]),
    ) {
        let mut handler = handler(filter, &values);
        let expected = run(&handler, argument).0;
        rewrite(&mut handler, probe_common::arch::Arch::HOST);
        prop_assert_eq!(run(&handler, argument).0, expected);
    }

    #[test]
    fn only_the_bytes_that_are_asked_for_are_read(
        members in prop::collection::vec((0..12u64, any::<bool>(), any::<bool>()), 2..8),
    ) {
        let value = |&(word, is_wide, is_guarded): &(u64, bool, bool)| {
            let load = member(argument(), 4 * word, if is_wide { Width::W64 } else { Width::W32 });
            if is_guarded { argument().is_zero().and_then(load) } else { load }
        };
        let mut handler = handler(Expr::Const(1), &Vec::from_iter(members.iter().map(value)));
        let touched = |handler: &Handler| BTreeSet::from_iter(run(handler, START).1.into_iter().flatten());
        let asked = touched(&handler);
        rewrite(&mut handler, probe_common::arch::Arch::HOST);
        prop_assert_eq!(touched(&handler), asked);
    }
}
