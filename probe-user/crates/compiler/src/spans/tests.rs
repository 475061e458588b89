//! A span needs no function: these are between two triggers, and run in the evaluator.

use probe_common::Status;
use probe_common::eval::{Evaluator, MemoryMachine};
use probe_common::plan::{Context, Counter, Plan, PlanBuilder, Trigger, Width};
use probe_common::site_info::SiteKind;
use probe_host::notice::NoticeSink;

use super::*;
use crate::places::{Spot, TargetOptions, Targets};
use crate::values::{Limits, SpanKey, Surroundings};

/// Its closing site sends the CPU on which the thread's span opened, or the status in its place.
fn plan() -> Plan {
    let spot = |kind, trigger| Spot {
        label: None,
        probe: String::new(),
        kind,
        source: Source::Trigger(trigger),
        code: None,
    };
    let (open, close) = (spot(SiteKind::Begin, Trigger::Begin), spot(SiteKind::End, Trigger::End));
    let targets = Targets::new(TargetOptions::default(), &[], NoticeSink(drop)).unwrap();
    let around = Surroundings::of_attach(&targets, Limits::default());
    let mut plan = PlanBuilder::default();
    let mut lowerer = Lowerer::new(around, &close, &mut plan);
    lowerer.span = Some(Span::new(open, close.clone(), SpanKey::Thread, &mut lowerer.builder));
    let cpu = lowerer.at_entry("cpu", |opening| opening.context("cpu")).unwrap();
    let Lowerer { span, mut builder, .. } = lowerer;
    let (record, status) = (builder.buffer(8), builder.local());
    let send = |value| {
        vec![record.poke(0, Width::W64, value), Stmt::Emit { record: record.buffer, length: None }]
    };
    let body = Stmt::Try {
        what: String::new(),
        body: send(cpu.number().unwrap().value),
        status: Some(status),
        absent: send(Expr::Local(status)),
    };
    let mut installer = Installer::new(&mut plan, 0, Scoping::Everyone);
    let no_calls = [Expr::Const(0), Expr::Const(0)];
    add_both_ends(&mut installer, &span.unwrap(), no_calls, builder, vec![body]).unwrap();
    plan.finish()
}

#[test]
fn a_span_by_thread_carries_values_and_counts_the_unfinished() {
    let (plan, mut sent) = (plan(), Vec::new());
    let mut evaluator = Evaluator::new(&plan);
    let (open, close) = (&plan.sites[0], &plan.sites[1]);
    let hits = [
        (open, 1, 100),
        (open, 2, 200),
        (open, 3, 300),
        (close, 2, 0),
        (close, 1, 0),
        (close, 2, 0),
    ];
    for (site, thread, cpu) in hits {
        let context = [(Context::Thread, thread), (Context::Cpu, cpu)].into();
        let machine = MemoryMachine { context, ..MemoryMachine::default() };
        evaluator.run(site, &machine, &mut |record| sent.push(record[0]));
    }
    assert_eq!(sent, [200, 100, Status::NoEntry.code()]);
    assert_eq!(evaluator.counter(Counter::Unfinished), 1);
}
