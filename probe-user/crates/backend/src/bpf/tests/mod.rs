//! Tests that load generated programs into the running kernel. They need root, so they run only
//! with `--ignored`; those in `kernel` belong in a guest.

mod differential;
mod kernel;
mod live;
mod user;

use std::collections::HashMap;

use probe_binary::debuginfo::btf::Btf;
use probe_binary::types::Tag;
use probe_common::plan::{
    Counter, Expr, HandlerBuilder, HandlerId, Plan, Scoping, Site, Stmt, Trigger, Width,
};
use probe_testing::random_plans::send;

use super::features::Features;
use super::{Bpf, features};
use crate::choice::Chosen;
use crate::{Backend, Batch, Scope, Setup};

fn own_process() -> Scope {
    Scope { pids: Some([std::process::id()].into()), ..Scope::default() }
}

/// The kernel's features, and none of them but kprobes and fentry.
fn feature_sets() -> [Features; 2] {
    let all = features();
    let probe_ebpf::Features { kprobes, kernel_reads, .. } = all.code;
    let code = probe_ebpf::Features { kprobes, kernel_reads, ..Default::default() };
    [
        all,
        Features {
            code,
            kprobe_multi: false,
            uprobe_multi: false,
            uprobe_multi_by_process: false,
            ..all
        },
    ]
}

fn kernel_btf() -> Option<&'static Btf> {
    Btf::parse(std::fs::read("/sys/kernel/btf/vmlinux").ok()?.leak(), None).ok()
}

fn kernel_member(record: &str, path: &str) -> Option<u32> {
    let start = (kernel_btf()?.find_type(Some(Tag::Struct), record)?, 0);
    let (_, bits) = path.split('.').try_fold(start, |(outer, bits), name| {
        outer.member(name).map(|member| (member.ty, bits + member.bit_offset))
    })?;
    Some((bits / 8) as u32)
}

fn setup(plan: &Plan, scope: Scope) -> Setup<'_> {
    Setup {
        plan,
        scope,
        buffer_size: None,
        verbosity: 0,
        kernel_member: &kernel_member,
        kernel_variable: &|_| None,
        argument_words: &|function| kernel_btf()?.argument_words(function),
        code_beside: &|_| Vec::new(),
    }
}

fn started(plan: &Plan, scope: Scope, features: Features) -> Bpf<'_> {
    let (bpf, refused) = started_despite_refusals(setup(plan, scope), features);
    assert_eq!(refused, HashMap::new());
    bpf
}

/// Also gives the reason for each refused owner.
fn started_despite_refusals(
    setup: Setup<'_>,
    features: Features,
) -> (Bpf<'_>, HashMap<u32, String>) {
    let plan = setup.plan;
    let mut bpf = Bpf::open(setup, features).unwrap();
    let refused = bpf.add_sites(plan).unwrap();
    bpf.start().unwrap();
    (bpf, refused.into_iter().map(|refusal| (refusal.owner, refusal.reason)).collect())
}

/// Stops the run, and gives all its records.
fn records(bpf: &mut dyn Backend) -> Vec<Vec<u8>> {
    bpf.stop().unwrap();
    bpf.finish().unwrap();
    let mut records = Vec::new();
    loop {
        let mut batch = Batch::default();
        bpf.drain(&mut batch).unwrap();
        if batch.is_empty() {
            return records;
        }
        records.extend(batch.records().map(<[u8]>::to_vec));
    }
}

fn words(record: &[u8]) -> Vec<u64> {
    record.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

fn word_records(bpf: &mut dyn Backend) -> Vec<Vec<u64>> {
    records(bpf).iter().map(|record| words(record)).collect()
}

/// Adds a site of a new owner, which counts the test's own hits.
fn add_site(
    plan: &mut Plan,
    trigger: Trigger,
    write: impl FnOnce(&mut HandlerBuilder) -> Vec<Stmt>,
) {
    let mut builder = HandlerBuilder::default();
    let body = write(&mut builder);
    let (handler, constants) = builder.finish(body);
    let known = plan.handlers.iter().position(|known| *known == handler);
    let handler = HandlerId::new(known.unwrap_or_else(|| {
        plan.handlers.push(handler);
        plan.handlers.len() - 1
    }));
    let owner = plan.sites.len() as u32;
    plan.sites.push(Site {
        trigger,
        handler,
        constants,
        owner,
        scoping: Scoping::BeyondCommandWithOwn,
    });
}

/// Adds a site that sends its own number, and then the values.
fn add_sender(plan: &mut Plan, trigger: Trigger, values: &[Expr]) {
    let number = plan.sites.len() as u64;
    add_site(plan, trigger, |builder| {
        let values = [builder.site_constant(number)].into_iter().chain(values.to_vec()).collect();
        send(builder, values)
    });
}
