//! Follows what a function was given, and what its calls give back, through its registers.
//!
//! This is a forward "must" analysis: a register has an origin only if it has it on every path.

mod state;

use std::ops::Range;

use probe_common::arch::{Arch, Register};
use rustc_hash::FxHashSet;

use self::state::{Origin, State};
use super::effects::{Effects, Source};
use super::reach::Graph;
use super::{Flow, Instruction, MachineCode};

/// Where probes can read something that a call passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Register(Register),
    /// At this offset from the CFA.
    Stack(i64),
}

struct Store {
    /// The instruction's position.
    index: usize,
    /// From the CFA.
    bytes: Range<i64>,
    origin: Origin,
}

pub struct DataFlow {
    pub(super) arch: Arch,
    effects: Vec<Effects>,
    code: Vec<Instruction>,
    /// Before each instruction. Padding has none.
    states: Vec<Option<State>>,
    read: FxHashSet<Origin>,
    /// The bytes above the CFA that it reads, and the offsets there whose addresses it takes.
    stack_read: Vec<Range<i64>>,
    addressed: Vec<i64>,
    stores: Vec<Store>,
    /// The position of the first call, jump or return. All before it runs once, in order.
    first_branch: usize,
}

impl DataFlow {
    /// `function` starts at its entry.
    pub fn of(function: MachineCode<'_>) -> Self {
        let effects = Vec::from_iter(function.effects());
        let code = Vec::from_iter(effects.iter().map(|one| one.instruction));
        let mut flow = Self {
            states: vec![None; code.len()],
            first_branch: code.iter().position(|it| it.flow != Flow::Next).unwrap_or(0),
            arch: function.arch,
            effects,
            code,
            read: FxHashSet::default(),
            stack_read: Vec::new(),
            addressed: Vec::new(),
            stores: Vec::new(),
        };
        if !flow.code.is_empty() {
            flow.find_states();
            flow.find_uses();
        }
        flow
    }

    fn find_states(&mut self) {
        self.spread(vec![(0, State::at_entry(self.arch))]);
        // Where a `switch` or an unwinder comes in, nothing is known but the frame.
        let jumps =
            self.code.iter().zip(&self.states).filter(|(one, _)| one.flow == Flow::IndirectJump);
        let frames = jumps.filter_map(|(_, state)| Some(state.as_ref()?.only_frame()));
        let frame =
            frames.reduce(|all, own| all.zip(own).map(|(all, own)| all.meet(&own))).flatten();
        let orphans = Graph(&self.code).orphans(0, &vec![false; self.code.len()]).into_iter();
        self.spread(orphans.map(|at| (at, frame.unwrap_or(State::unknown(self.arch)))).collect());
    }

    fn spread(&mut self, mut pending: Vec<(usize, State)>) {
        let graph = Graph(&self.code);
        while let Some((index, arriving)) = pending.pop() {
            let state = self.states[index].map_or(arriving, |known| known.meet(&arriving));
            if self.states[index].replace(state) != Some(state) {
                let next = state.after(&self.effects[index]);
                pending.extend(graph.successors(index).map(|successor| (successor, next)));
            }
        }
    }

    fn find_uses(&mut self) {
        for (index, (one, state)) in self.effects.iter().zip(&self.states).enumerate() {
            let Some(state) = state else { continue };
            self.read.extend(
                one.reads.among(self.arch.register_list()).map(|register| state.get(register)),
            );
            let taken = one.address_taken.and_then(|(base, offset)| state.in_frame(base, offset));
            self.addressed.extend(taken.filter(|at| *at >= 0 && !one.adds_index));
            for access in &one.accesses {
                let Some(start) = access.base.and_then(|base| state.in_frame(base, access.offset))
                else {
                    continue;
                };
                let bytes = start..start.saturating_add_unsigned(access.size);
                if access.is_written {
                    let stored = access.stored.filter(|_| !access.is_indexed);
                    let origin = stored.map_or(Origin::Unknown, |it| {
                        state.origin_of(Source::Copy(it, access.size))
                    });
                    self.stores.push(Store { index, bytes, origin });
                } else if start >= 0 {
                    self.stack_read.push(bytes);
                }
            }
        }
    }

    fn state_at(&self, address: u64) -> Option<(usize, &State)> {
        let index = Graph(&self.code).index(address)?;
        Some((index, self.states[index].as_ref()?))
    }

    /// The offset from the CFA that a register points at, just before an address.
    pub(crate) fn frame_offset(&self, register: Register, address: u64) -> Option<i64> {
        self.state_at(address)?.1.in_frame(register, 0)
    }

    /// Whether it surely uses any of the `size` bytes that the caller left there.
    pub fn reads(&self, place: Place, size: u64) -> bool {
        match place {
            Place::Register(_) => self.read.contains(&Origin::Argument(place, 8)),
            Place::Stack(start) => {
                let bytes = start..start.saturating_add_unsigned(size);
                self.stack_read.iter().any(|it| it.start < bytes.end && start < it.end)
                    || self.addressed.iter().any(|offset| bytes.contains(offset))
            }
        }
    }

    pub(super) fn takes_address_of(&self, place: Place) -> bool {
        self.addressed.iter().any(|offset| place == Place::Stack(*offset))
    }

    /// The end of the stack arguments that it uses.
    pub(super) fn stack_extent(&self) -> i64 {
        // An address may be that of an array's end.
        let addressed = self.addressed.iter().map(|offset| 1.max(*offset));
        self.stack_read.iter().map(|bytes| bytes.end).chain(addressed).max().unwrap_or(0)
    }

    /// Whether a call or a tail call finds the register as the function's own caller left it.
    pub(super) fn passes_on(&self, register: Register) -> bool {
        let untouched = Origin::Argument(Place::Register(register), 8);
        (0..self.code.len()).any(|at| {
            self.may_leave(at) && self.states[at].is_some_and(|it| it.get(register) == untouched)
        })
    }

    /// Whether the instruction is a call, or a jump that may lead out of the function.
    fn may_leave(&self, index: usize) -> bool {
        let one = &self.code[index];
        matches!(one.flow, Flow::Call(_) | Flow::JumpThroughSlot(_) | Flow::IndirectJump)
            || one.jump_target().is_some_and(|target| Graph(&self.code).index(target).is_none())
    }

    /// Where the caller left what a register has at an address before the first branch.
    pub fn argument_in(&self, register: Register, address: u64) -> Option<Place> {
        match self.state_at(address).filter(|(at, _)| *at <= self.first_branch)?.1.get(register) {
            Origin::Argument(place, _) => Some(place),
            _ => None,
        }
    }

    /// Where the `size` bytes that the caller left in `place` are at an address before the first branch.
    pub fn holder_of(&self, place: Place, size: u64, address: u64) -> Option<Place> {
        let (here, state) = self.state_at(address).filter(|(at, _)| *at <= self.first_branch)?;
        let earlier = &self.stores[..self.stores.partition_point(|it| it.index < here)];
        let is_it =
            |origin| matches!(origin, Origin::Argument(own, n) if own == place && n >= size);
        if let Place::Stack(start) = place {
            let bytes = start..start.saturating_add_unsigned(size);
            return (!earlier.iter().any(|store| store.overlaps(&bytes))).then_some(place);
        }
        let is_kept = |(at, store): &(usize, &Store)| {
            is_it(store.origin) && !earlier[at + 1..].iter().any(|it| it.overlaps(&store.bytes))
        };
        let spill = || earlier.iter().enumerate().find(is_kept).map(|(_, it)| it.bytes.start);
        let register = self.arch.registers().find(|register| is_it(state.get(*register)));
        register.map(Place::Register).or_else(|| spill().map(Place::Stack))
    }

    /// The slots that are first filled, before any branch, with something that the caller passed.
    pub fn spilled_arguments(&self) -> impl Iterator<Item = (i64, Place)> {
        let early = self.stores.iter().take_while(|store| store.index < self.first_branch);
        // A push may only make room for a variable.
        let fills = |store: &&Store| !self.effects[store.index].is_push;
        early.enumerate().filter_map(move |(at, store)| match store.origin {
            _ if self.stores[..at].iter().filter(fills).any(|it| it.overlaps(&store.bytes)) => None,
            Origin::Argument(place, _) => Some((store.bytes.start, place)),
            _ => None,
        })
    }

    /// Whether every call ends at a return instruction with that argument in the register.
    pub fn returns_argument(&self, place: Place, register: Register) -> bool {
        let argument = Origin::Argument(place, 8);
        let has_it = |state: State| match state.get(register) {
            Origin::Reloaded(slot) => {
                let word = slot..slot.saturating_add(8);
                let stores = Vec::from_iter(self.stores.iter().filter(|it| it.overlaps(&word)));
                matches!(stores[..], [only] if only.bytes == word && only.origin == argument)
            }
            origin => origin == argument,
        };
        self.code.iter().enumerate().all(|(at, one)| match one.flow {
            Flow::Return => self.states[at].is_none_or(has_it),
            _ => one.is_call() || !self.may_leave(at),
        })
    }

    /// Whether it surely uses what its call at this address leaves in a register.
    pub fn reads_result(&self, call: u64, register: Register) -> bool {
        self.read.contains(&Origin::Result(call, register))
    }

    /// The functions that it calls with what its call at this address has left in a register.
    pub fn handed_on(&self, call: u64, register: Register) -> impl Iterator<Item = u64> {
        let has_it = move |state: &State| state.get(register) == Origin::Result(call, register);
        self.code.iter().zip(&self.states).filter_map(move |(one, state)| match one.flow {
            Flow::Call(target) if state.as_ref().is_some_and(has_it) => target,
            _ => None,
        })
    }

    /// Whether it computes something in the register that only its caller can have a use for.
    pub fn sets_for_caller(&self, register: Register) -> bool {
        (0..self.code.len()).any(|at| {
            self.states[at].is_some_and(|state| state.is_computed(&self.effects[at], register))
                && self.is_only_returned(at, register)
        })
    }

    /// Whether what an instruction writes reaches a return, and nothing in the function reads it or
    /// the flags that came with it.
    fn is_only_returned(&self, writer: usize, register: Register) -> bool {
        let next = |index, has_flags| {
            Vec::from_iter(Graph(&self.code).successors(index).map(|next| (next, has_flags)))
        };
        let mut pending = next(writer, self.effects[writer].sets_flags);
        let (mut seen, mut is_returned) = (FxHashSet::default(), false);
        while let Some((index, has_flags)) = pending.pop() {
            if !seen.insert((index, has_flags)) {
                continue;
            }
            let one = &self.effects[index];
            if one.may_read.contains(register)
                || one.is_system_call
                || self.may_leave(index)
                || (has_flags && one.reads_flags)
            {
                return false;
            }
            is_returned |= self.code[index].flow == Flow::Return;
            let has_flags = has_flags && !one.replaces_flags;
            if has_flags || !one.writes.contains(register) {
                pending.extend(next(index, has_flags));
            }
        }
        is_returned
    }
}

impl Store {
    fn overlaps(&self, bytes: &Range<i64>) -> bool {
        self.bytes.start < bytes.end && bytes.start < self.bytes.end
    }
}

#[cfg(test)]
pub(super) mod tests {
    use Register::{Ax, Bx, Di, Dx, Si};
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    pub(in crate::arch) fn flow(code: &str) -> DataFlow {
        DataFlow::of(MachineCode::at(&hex::decode(code.replace(' ', "")).unwrap(), 0))
    }

    #[test]
    fn follows_arguments_to_their_copies() {
        // push %rdx; mov %rdi,%rbx; mov %rsi,(%rsp); mov %di,%si; mov 16(%rsp),%rdi; mov %rbx,%rax; ret
        let flow = flow("52 4889fb 48893424 6689fe 488b7c2410 4889d8 c3");
        let [di, si, dx] = [Di, Si, Dx].map(Place::Register);
        let read = [di, si, dx, Place::Stack(0), Place::Stack(8)].map(|it| flow.reads(it, 8));
        assert_eq!(read, [true, true, false, true, false]);
        assert_eq!(flow.holder_of(di, 8, 16), Some(Place::Register(Bx)));
        assert_eq!(flow.holder_of(si, 8, 16), Some(Place::Stack(-16)));
        assert_eq!(flow.argument_in(Di, 16), Some(Place::Stack(0)));
        assert_eq!(Vec::from_iter(flow.spilled_arguments()), [(-16, si)]);
        assert!(flow.returns_argument(di, Ax) && !flow.returns_argument(si, Ax));
    }

    #[test]
    fn tells_a_result_from_scratch() {
        for (code, register, is_set) in [
            ("ba05000000 c3", Dx, true),             // mov $5,%edx
            ("ba05000000 01d0 c3", Dx, false),       // …; add %edx,%eax
            ("ba05000000 e800010000 c3", Dx, false), // …; call
            ("4819ca 0f92c0 c3", Dx, false),         // sbb %rcx,%rdx; setb %al
            ("488d4424f8 c3", Ax, false),            // lea -8(%rsp),%rax
            ("0fb607 c3", Ax, false),                // movzbl (%rdi),%eax
            ("48f7e6 c3", Dx, false),                // mul %rsi
        ] {
            assert_eq!(flow(code).sets_for_caller(register), is_set, "{code}");
        }
    }

    #[test]
    fn a_read_where_paths_meet_proves_nothing_of_a_call() {
        // call; mov %rdx,%rbx; ret
        assert!(flow("e800010000 4889d3 c3").reads_result(0, Dx));
        // je 7; call; mov %rdx,%rbx; ret
        assert!(!flow("7405 e800010000 4889d3 c3").reads_result(2, Dx));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_holder_at_the_entry_is_the_place_itself(bytes: Vec<u8>) {
            let (flow, di) = (DataFlow::of(MachineCode::at(&bytes, 0)), Place::Register(Di));
            flow.sets_for_caller(Dx);
            prop_assert_eq!(flow.holder_of(di, 8, 0), (!bytes.is_empty()).then_some(di));
        }
    }
}
