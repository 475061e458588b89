//! The instructions by which a program's function is left.
//!
//! The kernel's return probes rewrite the return address. That kills whatever walks or moves the
//! stack, and they stop at 64 nested calls without a word. So returns are probed where they happen.

use std::collections::BTreeSet;

use probe_common::arch::Register;

use super::{CodeSpot, Process};
use crate::debuginfo::binary::Binary;
use crate::debuginfo::elf::Elf;
use crate::debuginfo::frames::CallFrame;
use crate::machine::{self, Condition, Flow};

/// How many functions that tail calls lead to get probes too.
const MAX_FOLLOWED: usize = 32;

/// These switch stacks, walk them, or go by their caller's address: `dlsym` for `RTLD_NEXT`, and
/// `dlopen` for its search path. What `dlopen` loads need not be plain C either.
const MIND_RETURN_ADDRESSES: [&[u8]; 6] =
    [b"makecontext", b"backtrace", b"dlopen", b"dlmopen", b"dlsym", b"dlvsym"];

#[derive(Clone, Copy)]
pub(crate) enum Exit {
    /// A return instruction: the function's own, or one that a tail call of it leads to.
    Return { address: u64, is_own: bool },
    /// A jump to code that is not known, which will return to our caller.
    TailCall { address: u64, condition: Option<Condition> },
}

#[derive(Clone, Default)]
pub(crate) struct Exits {
    pub(crate) all: Vec<Exit>,
    /// Nothing in the traced processes minds a rewritten return address.
    pub(crate) may_rewrite: bool,
    /// Tail calls can lead back to the function's start, so several calls may share one return.
    pub(crate) is_reentered: bool,
}

impl Exits {
    pub(super) fn of(entry: &CodeSpot, process: &Process) -> Self {
        let binary = entry.binary;
        let (all, is_reentered) = find(binary, entry.address()).unwrap_or_else(|| {
            (vec![Exit::TailCall { address: entry.address(), condition: None }], false)
        });
        let needs_rewrite = all.iter().any(|exit| matches!(exit, Exit::TailCall { .. }));
        Self { may_rewrite: needs_rewrite && tolerates_rewrite(binary, process), is_reentered, all }
    }

    /// Some calls leave in a way that can't be seen safely.
    pub(crate) fn has_gaps(&self) -> bool {
        !self.may_rewrite && self.all.iter().any(|exit| matches!(exit, Exit::TailCall { .. }))
    }

    pub(crate) fn returns_at(&self, address: u64) -> bool {
        self.all
            .iter()
            .any(|exit| matches!(exit, Exit::Return { address: own, .. } if *own == address))
    }
}

/// The exits, and whether another function on the way jumps back to `entry`. `None` if the code
/// can't be decoded to its end.
fn find(binary: &'static Binary, entry: u64) -> Option<(Vec<Exit>, bool)> {
    let mut pending: Vec<_> = binary.extent(entry).into_iter().map(|range| (range, true)).collect();
    let mut seen: Vec<_> = pending.iter().map(|(range, _)| range.clone()).collect();
    let (mut exits, mut followed, mut is_reentered) = (Vec::new(), 0, false);
    seen.first()?;
    while let Some((range, is_own)) = pending.pop() {
        let bytes = binary.code(&range)?;
        let code = machine::decode(bytes, range.start);
        let last = code.last().filter(|last| last.address + u64::from(last.len) == range.end)?;
        let switches: BTreeSet<u64> =
            machine::switch_jumps(bytes, range.start).into_iter().collect();
        // Hand-written code may run on into the next function.
        let runs_on = (last.flow == Flow::Next && !last.is_nop)
            .then_some((last.address, Flow::Jump(range.end)));
        for (address, flow) in
            code.iter().map(|instruction| (instruction.address, instruction.flow)).chain(runs_on)
        {
            let has_no_frame = || {
                binary
                    .frames()
                    .call_frame(address)
                    .is_none_or(|frame| frame == CallFrame::Offset(Register::Sp, 8))
            };
            let (target, condition) = match flow {
                Flow::Return if has_no_frame() => {
                    exits.push(Exit::Return { address, is_own });
                    continue;
                }
                Flow::Jump(target) => (Some(target), None),
                Flow::Branch { target, condition } => (Some(target), Some(condition)),
                Flow::JumpThroughSlot(_) | Flow::IndirectJump
                    if !switches.contains(&address) && has_no_frame() =>
                {
                    (None, None)
                }
                _ => continue,
            };
            is_reentered |= !is_own && target == Some(entry);
            if target.is_some_and(|target| seen.iter().any(|range| range.contains(&target))) {
                continue;
            }
            let is_stub = |target: &u64| {
                binary
                    .layout()
                    .and_then(|file| file.section_at(*target))
                    .is_none_or(|section| section.name.contains("plt"))
            };
            let further = target
                .filter(|target| !is_stub(target) && followed < MAX_FOLLOWED)
                .map(|target| binary.extent(target))
                .unwrap_or_default();
            if further.is_empty() {
                exits.push(Exit::TailCall { address, condition });
                continue;
            }
            followed += 1;
            // With its frame still up, the function jumps to a cold part of its own.
            let is_own = is_own && !has_no_frame();
            seen.extend(further.iter().cloned());
            pending.extend(further.into_iter().map(|range| (range, is_own)));
        }
    }
    Some((exits, is_reentered))
}

/// Only plain C does: no exceptions, no goroutines, no fibers, and nothing that asks who called.
/// For a library that depends on the process, which must then be known.
fn tolerates_rewrite(binary: &'static Binary, process: &Process) -> bool {
    let Some(image) = binary.image else { return false };
    let own_files = if image.is_program() {
        process.files_of_program(&image.path)
    } else {
        process.files().to_vec()
    };
    let is_plain = |file: &Elf| {
        let is_runtime = file.path.file_name().and_then(|name| name.to_str()).is_some_and(|name| {
            ["libc.so", "libc-", "ld-", "libpthread"].iter().any(|start| name.starts_with(start))
        });
        let minds_return_addresses = || {
            object::Object::imports(&file.file).is_ok_and(|imports| {
                imports.iter().any(|import| MIND_RETURN_ADDRESSES.contains(&import.name()))
            })
        };
        is_runtime
            || !(file.section_named(".gcc_except_table").is_some()
                || file.section_named(".go.buildinfo").is_some()
                || minds_return_addresses())
    };
    !own_files.is_empty()
        && is_plain(image)
        && own_files.iter().all(|file| Elf::open(&file.reachable).is_ok_and(is_plain))
}
