//! Walking a copy of a user stack with the binaries' call frame information (CFI).

use probe_binary::arch::linking::SignalFrame;
use probe_binary::debuginfo::frames::{CallFrame, Rules, Saved};
use probe_common::arch::{Arch, Register};
use probe_common::record::UserState;

/// This bounds the work for a runaway recursion, where more frames would add nothing.
const MAX_FRAMES: usize = 1024;

/// Stacks come from processes of this machine.
const ARCH: Arch = Arch::HOST;

/// The rules of a function that keeps a frame pointer. They are also tried where there is no CFI.
const FRAME_POINTER: Rules = {
    let (frame_pointer, return_address) = ARCH.frame_record();
    Rules {
        call_frame: CallFrame::Offset(ARCH.frame_pointer(), -frame_pointer),
        return_address: Saved::InFrame(return_address),
        frame_pointer: Saved::InFrame(frame_pointer),
        is_signal: false,
    }
};

/// The rules for an offset in a piece of JIT code, if it is known to keep no frame pointer.
///
/// Up to Python 3.13, the trampoline of each function only aligns the stack around its call.
pub(super) fn of_jit_code(name: &str, size: u64, offset: u64) -> Option<Rules> {
    // It may start with a landing pad for indirect branches. Its last byte returns.
    const SIZES: [u64; 2] = [11, 15];
    const FROM_CALL_ON: u64 = 7;
    (name.starts_with("py::") && SIZES.contains(&size)).then_some(())?;
    let word = ARCH.pushed_by_call().cast_signed();
    let is_aligned = (size - FROM_CALL_ON..size - 1).contains(&offset);
    Some(Rules {
        call_frame: CallFrame::Offset(
            ARCH.stack_pointer(),
            if is_aligned { 2 * word } else { word },
        ),
        return_address: Saved::InFrame(-word),
        frame_pointer: Saved::Unchanged,
        is_signal: false,
    })
}

/// Whether a walk by frame pointers would miss this function's caller.
pub(super) fn lacks_frame_pointer(rules: &Rules, is_go: bool) -> bool {
    let has_one = match rules.call_frame {
        // With a link register, the CFI may go by the stack pointer in any function.
        _ if ARCH.link_register().is_some() => {
            matches!(rules.return_address, Saved::InFrame(_))
                && (is_go || rules.frame_pointer != Saved::Unchanged)
        }
        // Go's CFI goes by the stack pointer, but each function with a frame keeps a frame pointer.
        CallFrame::Offset(base, size) if is_go && base == ARCH.stack_pointer() => {
            size > ARCH.pushed_by_call().cast_signed()
        }
        CallFrame::Offset(register, _) | CallFrame::SavedAt(register, _) => {
            register == ARCH.frame_pointer()
        }
    };
    !has_one && rules.return_address != Saved::Lost
}

pub(super) struct Walk<'a> {
    stack: &'a [u8],
    /// The address of its first byte.
    start: u64,
    pc: u64,
    sp: u64,
    fp: Option<u64>,
    /// The link register, which only the first frame and an interrupted one have.
    link: Option<u64>,
    /// `sp` is only a lower bound, since the last frame had no CFI to tell its size.
    is_sp_guessed: bool,
}

/// How a walk ended.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum End {
    Complete,
    CutShort,
}

impl<'a> Walk<'a> {
    pub(super) fn new(state: &'a [u8]) -> Option<Self> {
        let (registers, stack) = state.split_at_checked(UserState::SIZE as usize)?;
        let [pc, sp, fp, link] = registers.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let link = ARCH.link_register().map(|_| link);
        Some(Self { stack, start: sp, pc, sp, fp: Some(fp), link, is_sp_guessed: false })
    }

    /// Reports each frame's address, and whether it is a return address. `visit` answers with the
    /// rules for that frame, if it knows them.
    pub(super) fn run(mut self, mut visit: impl FnMut(u64, bool) -> Option<Rules>) -> End {
        let mut is_return = false;
        for _ in 0..MAX_FRAMES {
            let known = visit(self.pc, is_return);
            let rules = known.unwrap_or(FRAME_POINTER);
            if rules.return_address == Saved::Lost || (known.is_none() && self.fp == Some(0)) {
                return End::Complete;
            }
            let outcome = self.step(&rules);
            self.is_sp_guessed = known.is_none() && ARCH.link_register().is_some();
            match outcome {
                Some(()) if self.pc == 0 => return End::Complete,
                Some(()) => is_return = !rules.is_signal,
                None => break,
            }
        }
        End::CutShort
    }

    fn step(&mut self, rules: &Rules) -> Option<()> {
        let frame = match rules.call_frame {
            // A frame pointer points at the slot of the one before it.
            CallFrame::Offset(base, _) if self.is_sp_guessed && base == ARCH.stack_pointer() => {
                let Saved::InFrame(slot) = rules.frame_pointer else { return None };
                self.fp?.wrapping_add_signed(slot.wrapping_neg())
            }
            CallFrame::Offset(register, offset) => self.sum(register, offset)?,
            CallFrame::SavedAt(register, offset) => self.word(self.sum(register, offset)?)?,
        };
        let restore = |saved: Saved, own: Option<u64>| match saved {
            Saved::Unchanged => own,
            Saved::Lost | Saved::Unknown => None,
            // Past its epilogue's `pop`, a function's slot is below the stack pointer, and the register is back.
            Saved::InFrame(offset) if frame.wrapping_add_signed(offset) < self.start => own,
            Saved::InFrame(offset) => self.word(frame.wrapping_add_signed(offset)),
            Saved::At(register, offset) => self.word(self.sum(register, offset)?),
        };
        let (pc, fp) =
            (restore(rules.return_address, self.link)?, restore(rules.frame_pointer, self.fp));
        (self.pc, self.fp) = (pc & ARCH.address_mask(), fp);
        // With a link register, the first function may have no frame.
        let may_stay = self.link.take().is_some() && self.sp == frame;
        if rules.is_signal && ARCH.link_register().is_some() {
            self.link = self
                .word(self.sp.wrapping_add_signed(SignalFrame::WITH_LINK_REGISTER.link_register));
        }
        (std::mem::replace(&mut self.sp, frame) < frame || may_stay || rules.is_signal)
            .then_some(())
    }

    fn sum(&self, register: Register, offset: i64) -> Option<u64> {
        let base = match register {
            _ if register == ARCH.stack_pointer() => Some(self.sp),
            _ if register == ARCH.frame_pointer() => self.fp,
            _ => None,
        };
        Some(base?.wrapping_add_signed(offset))
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.stack
            .get(usize::try_from(address.checked_sub(self.start)?).ok()?..)?
            .first_chunk()
            .copied()
            .map(u64::from_le_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn walk(words: &[u64], rules: impl Fn(u64) -> Option<Rules>) -> (Vec<u64>, End) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let mut addresses = Vec::new();
        let end = Walk::new(&bytes).unwrap().run(|address, _| {
            addresses.push(address);
            rules(address)
        });
        (addresses, end)
    }

    #[test]
    fn mixes_tables_and_frame_pointers_and_says_when_the_copy_ends() {
        let rules = |address| {
            let return_address = if address == 3 { Saved::Lost } else { Saved::InFrame(-8) };
            (address != 2).then_some(Rules {
                call_frame: CallFrame::Offset(ARCH.stack_pointer(), 16),
                return_address,
                frame_pointer: Saved::Unchanged,
                is_signal: false,
            })
        };
        // pc, sp, fp and the link register; then a frame of 16 bytes, and one with a frame pointer.
        let state = [1, 0x1000, 0x1018, 0, 99, 2, 99, 0, 3];
        assert_eq!(walk(&state, rules), (vec![1, 2, 3], End::Complete));
        assert_eq!(walk(&state[..8], rules), (vec![1, 2], End::CutShort));
    }
}
