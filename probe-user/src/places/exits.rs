//! The instructions by which a program's function is left.
//!
//! The kernel's return probes rewrite the return address. That kills whatever walks or moves the
//! stack, and they stop at 64 nested calls without a word. So returns are probed where they happen.

use std::collections::BTreeSet;
use std::ops::Range;

use super::body::{Body, has_no_frame};
use super::{CodeSpot, Process};
use crate::debuginfo::binary::Binary;
use crate::debuginfo::elf::Elf;
use crate::debuginfo::symbols::SymbolKind;
use crate::machine::{Condition, Flow};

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

/// A jump by which a call goes on in another function.
#[derive(Clone, Copy)]
pub(crate) struct Handover {
    pub(crate) address: u64,
    pub(crate) condition: Option<Condition>,
    /// It is in the function itself, so only calls of that come by.
    pub(crate) is_own: bool,
    /// None for code that is not known.
    pub(crate) target: Option<u64>,
    pub(crate) slot: Option<Slot>,
}

/// The word through which a library jumps to its own function, unless another file's takes its place.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) address: u64,
    /// Where it points until the first call.
    pub(crate) unbound: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Exits {
    pub(crate) all: Vec<Exit>,
    pub(crate) handovers: Vec<Handover>,
    /// The starts of the other functions that those lead to.
    pub(crate) arrivals: Vec<u64>,
    /// Nothing in any process that runs this code minds a rewritten return address.
    pub(crate) may_rewrite: bool,
    /// Tail calls can lead back to the function's start, so several calls may share one return.
    pub(crate) is_reentered: bool,
}

impl Exits {
    pub(super) fn of(entry: &CodeSpot, process: &Process) -> Self {
        let binary = entry.binary;
        let exits = find(binary, entry.address()).unwrap_or_else(|| Self {
            all: vec![Exit::TailCall { address: entry.address(), condition: None }],
            ..Self::default()
        });
        Self { may_rewrite: exits.has_gaps() && tolerates_rewrite(binary, process), ..exits }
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

/// `None` if the code can't be told from data, or can't be decoded.
fn find(binary: &'static Binary, entry: u64) -> Option<Exits> {
    let mut functions = vec![(binary.extent(entry), true)];
    let holds =
        |ranges: &[Range<u64>], address| ranges.iter().any(|range| range.contains(&address));
    if !holds(&functions[0].0, entry) {
        return None;
    }
    let (mut exits, mut seen, mut pending) = (Exits::default(), BTreeSet::new(), vec![(entry, 0)]);
    while let Some((start, function)) = pending.pop() {
        if seen.contains(&start) {
            continue;
        }
        let (ranges, is_own) = functions[function].clone();
        let Body { mut code, switches } = Body::from(binary, &ranges, start)?;
        code.retain(|instruction| seen.insert(instruction.address));
        for instruction in code {
            let address = instruction.address;
            let next = instruction.end();
            let is_bare = || has_no_frame(binary, address);
            let (target, condition, slot) = match instruction.flow {
                Flow::Return if is_bare() => {
                    exits.all.push(Exit::Return { address, is_own });
                    continue;
                }
                // Hand-written code may run on into the next function.
                Flow::Next if !instruction.is_nop && !holds(&ranges, next) => {
                    (Some(next), None, None)
                }
                Flow::Jump(target) => (Some(target), None, None),
                Flow::Branch { target, condition } => (Some(target), Some(condition), None),
                Flow::JumpThroughSlot(slot) if is_bare() => (None, None, Some(slot)),
                Flow::IndirectJump if !switches.contains(&address) && is_bare() => {
                    (None, None, None)
                }
                _ => continue,
            };
            let (target, slot) = match target {
                Some(stub) if is_stub(binary, stub) => (None, binary.slot_of_stub(stub)),
                _ => (target, slot),
            };
            let (bound, slot) = slot.and_then(|slot| own_function_in(binary, slot)).unzip();
            let target = target.or(bound);
            let mut reached =
                target.and_then(|target| functions.iter().position(|(own, _)| holds(own, target)));
            if let (Some(target), None) = (target, reached)
                && functions.len() <= MAX_FOLLOWED
                && let further = binary.extent(target)
                && holds(&further, target)
            {
                let is_start = further.iter().any(|range| range.start == target);
                exits.arrivals.extend((is_start && is_bare()).then_some(target));
                reached = Some(functions.len());
                // With its frame still up, the function jumps to a cold part of its own.
                functions.push((further, is_own && !is_bare()));
            }
            let target = target.filter(|_| reached.is_some());
            exits.is_reentered |= (!is_own || slot.is_some()) && target == Some(entry);
            pending.extend(target.zip(reached));
            exits.all.extend(target.is_none().then_some(Exit::TailCall { address, condition }));
            let leaves_own = is_own && reached.is_none_or(|reached| !functions[reached].1);
            let arrives = target.is_some_and(|target| exits.arrivals.contains(&target));
            if (leaves_own || arrives || slot.is_some()) && is_bare() {
                let slot = slot.filter(|_| target.is_some());
                exits.handovers.push(Handover { address, condition, is_own, target, slot });
            }
        }
    }
    Some(exits)
}

fn is_stub(binary: &Binary, address: u64) -> bool {
    let section = binary.layout().and_then(|file| file.section_at(address));
    section.is_none_or(|section| section.name.contains("plt"))
}

/// The library's own function that the loader puts in a slot.
fn own_function_in(binary: &Binary, slot: u64) -> Option<(u64, Slot)> {
    let image = binary.image.filter(|image| !image.is_program())?;
    image.section_at(slot).filter(|section| section.name.starts_with(".got"))?;
    let target = image.address_in_slot(slot)?;
    let symbols: Vec<_> = binary.symbols().starting_at(target).collect();
    let is_plain = symbols.iter().any(|symbol| symbol.is_function())
        && symbols.iter().all(|symbol| symbol.kind != SymbolKind::Resolver);
    is_plain.then_some((target, Slot { address: slot, unbound: image.word(slot)? }))
}

/// Only plain C does: no exceptions, no goroutines, no fibers, and nothing that asks who called.
/// The kernel rewrites in every process that runs the file, and any program may load a library.
fn tolerates_rewrite(binary: &'static Binary, process: &Process) -> bool {
    let Some(image) = binary.image.filter(|image| image.is_program()) else { return false };
    let own_files = process.files_of_program(&image.path);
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
            || !(file.section_named(".text").is_none()
                || file.section_named(".gcc_except_table").is_some()
                || file.is_go()
                || minds_return_addresses())
    };
    !own_files.is_empty()
        && is_plain(image)
        && own_files.iter().all(|file| Elf::open(&file.reachable).is_ok_and(is_plain))
}
