//! The emulated instructions that control passes exactly when it passes a given one.

use std::cell::RefCell;
use std::rc::Rc;

use probe_binary::arch::{Flow, Holder, Input, Instruction, LONGEST_INSTRUCTION, MachineCode};
use probe_binary::arch::{Shift, Stretch};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::frames::CallFrame;
use probe_common::arch::SMALLEST_PAGE;
use probe_common::plan::Expr;

use crate::places::{EntranceMap, has_no_frame, hazard_at, only_return_addresses};

/// How many instructions a probe may move by.
const FARTHEST: usize = 32;
/// How many probes may stand in for one.
const MOST_PROBES: usize = 16;
/// Some moves need all of a binary decoded. With more code than this, that delays the start too much.
const LARGEST_DECODED: u64 = 32 << 20;

/// A place for a probe, and how it differs from the place that its handler was written for.
#[derive(Clone)]
pub(super) struct Candidate {
    pub(super) address: u64,
    /// They apply to a handler in order.
    pub(super) shifts: Vec<Shift>,
    /// The instructions between the two places, from the earlier one on.
    pub(super) passed: Vec<u64>,
    pub(super) may_fault: bool,
    pub(super) writes_shared: bool,
}

/// The code of one binary, as seen from its probes.
pub(super) struct Neighbourhood {
    pub(super) binary: &'static Binary,
    /// That of the latest question. The probes of one function are asked about in a row.
    entrances: RefCell<Option<Rc<EntranceMap<'static>>>>,
}

impl Candidate {
    fn new(address: u64, stretch: &Stretch, shifts: Vec<Shift>, passed: Vec<u64>) -> Self {
        let Stretch { may_fault, writes_shared, .. } = *stretch;
        Self { address, shifts, passed, may_fault, writes_shared }
    }
}

impl Neighbourhood {
    pub(super) fn of(binary: &'static Binary) -> Self {
        Self { binary, entrances: RefCell::default() }
    }

    pub(super) fn at(&self, address: u64) -> MachineCode<'static> {
        self.binary.code_from(address, LONGEST_INSTRUCTION)
    }

    /// The first emulated instruction from an address on, if nothing else leads there.
    pub(super) fn later(&self, start: u64) -> Option<Candidate> {
        let binary = self.binary;
        let (mut stretch, mut passed, mut address) = (self.stretch(start), Vec::new(), start);
        while !self.at(address).is_emulated() {
            (passed.len() < FARTHEST).then_some(())?;
            self.extend(&mut stretch, address)?;
            passed.push(address);
            address = binary.instruction_at(address)?.end();
        }
        let map = self.entrances(start).filter(|_| hazard_at(binary, address).is_none())?;
        let is_private = |reached: &u64| map.to(*reached).is_only_from_before();
        passed.iter().chain([&address]).skip(1).all(is_private).then_some(())?;
        // Go has no red zone. A cold piece starts in the middle of its function.
        let is_start = map.piece.start == start
            && binary.function_symbol(start).is_some_and(|symbol| !symbol.is_cold());
        let is_entry = (is_start || binary.is_go_at(start)) && has_no_frame(binary, start);
        Some(Candidate::new(address, &stretch, vec![stretch.undoing(is_entry)], passed))
    }

    /// The last emulated instruction on each way to a return instruction.
    pub(super) fn earlier(&self, exit: u64) -> Option<Vec<Candidate>> {
        self.binary.instruction_at(exit).filter(|one| one.flow == Flow::Return)?;
        let map = self.entrances(exit)?;
        // The instructions from `head` on, without the return itself.
        let (mut head, mut passed, mut found) = (exit, Vec::new(), Vec::new());
        while passed.len() < FARTHEST && found.len() <= MOST_PROBES {
            let entrances = Some(map.to(head)).filter(|it| !it.has_others)?;
            for jump in &entrances.jumps {
                let other_way = jump.is_conditional().then(|| jump.end());
                found.push(self.along(jump, jump.is_taken(), other_way, (head, &passed))?);
            }
            let Some(before) = entrances.before else {
                // Nothing leads to padding, but a block without a known way in may have another.
                let is_padding = map.instruction(head).is_some_and(|one| one.is_nop);
                return (is_padding || !entrances.jumps.is_empty()).then_some(found);
            };
            if let Flow::Branch { target, .. } = before.flow {
                let is_passed = before.is_taken().is_zero();
                found.push(self.along(&before, is_passed, Some(target), (head, &passed))?);
                return Some(found);
            }
            (before.flow == Flow::Next).then_some(())?;
            head = before.address;
            passed.insert(0, head);
            if !before.is_nop && self.at(head).is_emulated() {
                found.push(self.predicting(head, &passed)?);
                return Some(found);
            }
        }
        None
    }

    /// The first emulated instruction after each call of a function, if all its calls are known.
    pub(super) fn after_calls(&self, entry: u64) -> Option<Vec<Candidate>> {
        let (binary, arch) = (self.binary, self.binary.arch());
        let may_decode = self.may_decode_all() && !binary.is_go_at(entry);
        (may_decode && binary.is_compiled(entry) && !self.switches_stack(entry)).then_some(())?;
        let after = |address| {
            let mut candidate = self.later(address)?;
            candidate.shifts.insert(0, Shift::after_any_return(arch));
            Some(candidate)
        };
        only_return_addresses(binary, entry, MOST_PROBES)?.into_iter().map(after).collect()
    }

    /// The long `nop` beside a marker. The kernel patches it only if it lies within one page.
    pub(super) fn beside_marker(&self, marker: u64) -> Option<Candidate> {
        let nop = self.at(marker).long_nop_of_marker()?;
        (nop.start / SMALLEST_PAGE == (nop.end - 1) / SMALLEST_PAGE).then_some(())?;
        self.entrances(marker)?.to(nop.start).is_only_from_before().then_some(())?;
        let shift = self.at(marker).undoing()?;
        Some(Candidate::new(nop.start, &Stretch::new(false), vec![shift], vec![marker]))
    }

    /// A probe on a jump that leads to `head` if `is_taken`. It also fires for the jump's other way,
    /// so that must end the call too: otherwise a rare return would slow a hot path down.
    fn along(
        &self,
        jump: &Instruction,
        is_taken: Expr,
        other_way: Option<u64>,
        (head, passed): (u64, &[u64]),
    ) -> Option<Candidate> {
        let is_cheap = self.at(jump.address).is_emulated()
            && hazard_at(self.binary, jump.address).is_none()
            && other_way.is_none_or(|address| self.ends_call(address));
        let mut candidate = self.predicting(head, passed).filter(|_| is_cheap)?;
        candidate.shifts.push(Shift::along_jump(self.binary.arch(), jump.address, head, is_taken));
        Some(Candidate { address: jump.address, ..candidate })
    }

    fn predicting(&self, head: u64, passed: &[u64]) -> Option<Candidate> {
        let mut stretch = self.stretch(head);
        passed.iter().try_for_each(|address| self.extend(&mut stretch, *address))?;
        Some(Candidate::new(head, &stretch, vec![stretch.predicting()], passed.to_vec()))
    }

    /// Whether the code here soon returns, traps or makes a call that never returns, with no branch.
    fn ends_call(&self, start: u64) -> bool {
        let binary = self.binary;
        let next = |one: &Instruction| match one.flow {
            Flow::Next => binary.instruction_at(one.end()),
            Flow::Jump(target) => binary.instruction_at(target),
            _ => None,
        };
        let last = std::iter::successors(binary.instruction_at(start), next).take(FARTHEST).last();
        last.is_some_and(|last| match last.flow {
            Flow::Call(_) => binary.piece_at(last.address).is_some_and(|it| it.end == last.end()),
            flow => matches!(flow, Flow::Return | Flow::Stop),
        })
    }

    /// Whether a function may return on another stack than it was called on, as fibers do.
    fn switches_stack(&self, entry: u64) -> bool {
        let (binary, arch) = (self.binary, self.binary.arch());
        let pieces = binary.extent(entry).into_iter();
        pieces.flat_map(|piece| binary.machine_code(&piece).operations()).any(|operation| {
            let is_foreign = matches!(operation.copies, Some(Input::Held(source))
                if source != Holder::Register(arch.frame_pointer()));
            let stack_pointer = Holder::Register(arch.stack_pointer());
            is_foreign && operation.outputs.iter().any(|(output, _)| *output == stack_pointer)
        })
    }

    fn stretch(&self, start: u64) -> Stretch {
        let (frame, arch) = (self.binary.frames().call_frame(start), self.binary.arch());
        Stretch::new(
            matches!(frame, Some(CallFrame::Offset(base, _)) if base == arch.frame_pointer()),
        )
    }

    fn extend(&self, stretch: &mut Stretch, address: u64) -> Option<()> {
        let mut sequences = self.binary.restartable_sequences().iter();
        sequences.all(|it| !it.contains(&address)).then(|| stretch.add(self.at(address)))?
    }

    fn entrances(&self, address: u64) -> Option<Rc<EntranceMap<'static>>> {
        let mut latest = self.entrances.borrow_mut();
        if latest.as_ref().is_none_or(|map| !map.piece.contains(&address)) {
            *latest = EntranceMap::around(self.binary, address).map(Rc::new);
        }
        latest.clone().filter(|map| map.is_closed || self.may_decode_all())
    }

    fn may_decode_all(&self) -> bool {
        self.binary.image.is_some_and(|image| image.section_size(".text") <= LARGEST_DECODED)
    }
}
