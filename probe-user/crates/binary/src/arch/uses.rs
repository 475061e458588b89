//! What compiled code does with registers, where debug info doesn't say.

use probe_common::arch::Register;

use super::effects::{Effects, RegisterSet};
use super::{Flow, MachineCode};

/// The callee-saved registers that a function returns with as they were after `prologue`. One that
/// it writes and never saves holds a global variable, as in some interpreters.
pub fn preserved_registers(pieces: &[MachineCode<'_>], prologue: MachineCode<'_>) -> Vec<Register> {
    let early =
        prologue.effects().map(|it| it.writes).fold(RegisterSet::default(), RegisterSet::union);
    let (mut changed, mut saved) = <(RegisterSet, RegisterSet)>::default();
    for one in pieces.iter().flat_map(|piece| piece.effects()) {
        (changed, saved) = (changed.union(one.writes), saved.union(one.saved));
    }
    let lost = early.union(changed.without(saved));
    prologue.arch.callee_saved().iter().copied().filter(|it| !lost.contains(*it)).collect()
}

impl MachineCode<'_> {
    /// For each direct call of `function` in the code, whether the caller goes on to read its result.
    pub fn result_is_read(self, function: u64) -> impl Iterator<Item = bool> {
        let result = self.arch.result_register();
        let verdict = move |one: Effects| match one.instruction.flow {
            _ if one.reads.contains(result) => Some(true),
            Flow::Next | Flow::Branch { .. } if !one.writes.contains(result) => None,
            _ => Some(false),
        };
        let ends = self.calls_of(function).into_iter();
        ends.map(move |end| self.starting_at(end).effects().find_map(verdict).unwrap_or(false))
    }

    /// The address after the first instruction, if that is a `bti` or its like, and changes nothing.
    pub fn past_landing_pad(self) -> Option<u64> {
        let is_idle = |one: &Effects| {
            let is_plain = one.instruction.flow == Flow::Next && !one.sets_flags;
            is_plain
                && one.writes == RegisterSet::default()
                && one.vectors_written == 0
                && one.accesses.is_empty()
        };
        self.effects().next().filter(is_idle).map(|one| one.instruction.end())
    }

    /// Whether it may leave anything of its own in a register: it sets that, or runs other code.
    pub fn may_change(self, register: Register) -> bool {
        let own = self.address..self.address.saturating_add(self.bytes.len() as u64);
        self.effects().any(|one| match one.instruction.flow {
            Flow::Call(_) | Flow::IndirectJump | Flow::JumpThroughSlot(_) => true,
            _ => {
                one.writes.contains(register)
                    || one.instruction.jump_target().is_some_and(|to| !own.contains(&to))
            }
        })
    }

    /// For code that ends with a call: whether the straight run of instructions before it writes the
    /// register and doesn't read it afterwards, so that the value can only be for the call.
    pub fn prepares_argument(self, register: Register) -> bool {
        let backwards = Vec::from_iter(self.effects()).into_iter().rev().skip(1);
        backwards
            .take_while(|one| one.instruction.flow == Flow::Next)
            .find(|one| one.writes.contains(register) || one.may_read.contains(register))
            .is_some_and(|last_use| last_use.writes.contains(register))
    }

    /// Whether some instruction sets this register.
    pub fn sets(self, register: Register) -> bool {
        self.effects().any(|one| one.writes.contains(register))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sees_which_callers_use_a_result() {
        // call 0x100; mov %eax,%ebx; call 0x100; xor %eax,%eax; call 0x100; ret
        let code = hex::decode("e8fb00000089c3e8f400000031c0e8ed000000c3").unwrap();
        assert_eq!(
            MachineCode::at(&code, 0).result_is_read(0x100).collect::<Vec<_>>(),
            [true, false, false]
        );
    }
}
