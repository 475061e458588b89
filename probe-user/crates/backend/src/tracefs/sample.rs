//! What perf is asked to put in a hit's record, and reading it back.

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use probe_common::arch::{Arch, Register};
use probe_common::eval::ThreadState;
use probe_common::plan::{Context, Side};
use probe_common::record::UserState;
use probe_host::sys::perf_record::Cursor;

use super::needs::Use;
use super::probe::Probe;

/// A record's size has 16 bits.
const LARGEST_STACK: u32 = 60 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct SampleFormat {
    /// The trace event's own record. A timer or a counter has none.
    raw: bool,
    kernel_stack: bool,
    user_stack: bool,
    /// The bytes of user stack to copy, beside the user registers.
    pub(super) user_state: Option<u32>,
    /// The registers that a timer or a counter found.
    registers: bool,
    pub(super) cgroup: bool,
}

#[derive(Debug, Default)]
pub(super) struct Sample<'a> {
    /// What the hit added to its event's count: 1, but for a few tracepoints that count time.
    pub(super) weight: u64,
    pub(super) raw: &'a [u8],
    chain: &'a [u8],
    pub(super) user_state: Option<ThreadState<'a>>,
    registers: &'a [u8],
    pub(super) cgroup: Option<u64>,
}

impl SampleFormat {
    pub(super) fn of(probe: &Probe<'_>) -> Self {
        let needs = &probe.needs;
        let is_sampled = probe.trigger.is_sampled();
        let stack = needs.user_state.checked_sub(UserState::SIZE);
        Self {
            raw: !is_sampled,
            kernel_stack: needs.stacks.contains(&Side::Kernel),
            user_stack: needs.stacks.contains(&Side::User),
            user_state: stack.map(|size| size.clamp(8, LARGEST_STACK) & !7),
            registers: is_sampled && needs.uses.iter().any(|(_, u)| matches!(u, Use::Register(_))),
            cgroup: needs.uses_context(Context::Cgroup),
        }
    }

    pub(super) fn request(self, attr: &mut perf_event_attr) {
        let parts = [
            // Without it, a tracepoint that counts time makes many samples of one hit.
            (self.raw, perf::PERF_SAMPLE_PERIOD | perf::PERF_SAMPLE_RAW),
            (self.kernel_stack || self.user_stack, perf::PERF_SAMPLE_CALLCHAIN),
            (self.user_state.is_some(), perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER),
            (self.registers, perf::PERF_SAMPLE_REGS_INTR),
            (self.cgroup, perf::PERF_SAMPLE_CGROUP),
        ];
        for (_, bits) in parts.into_iter().filter(|(is_wanted, _)| *is_wanted) {
            attr.sample_type |= u64::from(bits);
        }
        attr.set_exclude_callchain_kernel((!self.kernel_stack).into());
        attr.set_exclude_callchain_user((!self.user_stack).into());
        if let Some(size) = self.user_state {
            attr.sample_regs_user = mask(UserState::registers(Arch::HOST));
            attr.sample_stack_user = size;
        }
        if self.registers {
            attr.sample_regs_intr = mask(Arch::HOST.registers());
        }
    }

    pub(super) fn parse(self, body: &[u8]) -> Option<Sample<'_>> {
        let mut at = Cursor(body);
        let mut sample = Sample { weight: 1, ..Sample::default() };
        if self.raw {
            sample.weight = at.u64()?;
        }
        if self.kernel_stack || self.user_stack {
            let entries = usize::try_from(at.u64()?).ok()?;
            sample.chain = at.bytes(entries.checked_mul(8)?)?;
        }
        if self.raw {
            let size = at.u32()?;
            sample.raw = at.bytes(size as usize)?;
        }
        if self.user_state.is_some() {
            sample.user_state = user_state(&mut at)?;
        }
        if self.registers {
            sample.registers = registers(&mut at, mask(Arch::HOST.registers()))?;
        }
        if self.cgroup {
            sample.cgroup = Some(at.u64()?);
        }
        Some(sample)
    }
}

impl Sample<'_> {
    pub(super) fn register(&self, register: Register) -> Option<u64> {
        register_in(self.registers, mask(Arch::HOST.registers()), register)
    }

    /// The call chain has a mark before each side's addresses.
    pub(super) fn stack(&self, side: Side) -> impl Iterator<Item = u64> {
        let mark =
            if side == Side::User { perf::PERF_CONTEXT_USER } else { perf::PERF_CONTEXT_KERNEL };
        let entries = self.chain.as_chunks().0.iter().map(|entry| u64::from_ne_bytes(*entry));
        let from_mark = entries.skip_while(move |entry| *entry != mark);
        from_mark.skip(1).take_while(|entry| *entry < perf::PERF_CONTEXT_MAX)
    }
}

fn mask(registers: impl IntoIterator<Item = Register>) -> u64 {
    let bits = registers.into_iter().filter_map(|register| Arch::HOST.perf_bit(register));
    bits.fold(0, |all, bit| all | 1 << bit)
}

/// The values of the registers in `mask`; none for a task that has no such registers.
fn registers<'a>(at: &mut Cursor<'a>, mask: u64) -> Option<&'a [u8]> {
    let has_registers = at.u64()? != u64::from(perf::PERF_SAMPLE_REGS_ABI_NONE);
    at.bytes(if has_registers { 8 * mask.count_ones() as usize } else { 0 })
}

fn register_in(values: &[u8], mask: u64, register: Register) -> Option<u64> {
    let position = (mask & ((1 << Arch::HOST.perf_bit(register)?) - 1)).count_ones() as usize;
    Cursor(values.get(8 * position..)?).u64()
}

/// The inner `None` is a kernel thread.
fn user_state<'a>(at: &mut Cursor<'a>) -> Option<Option<ThreadState<'a>>> {
    let mask = mask(UserState::registers(Arch::HOST));
    let values = registers(at, mask)?;
    let room = usize::try_from(at.u64()?).ok()?;
    let mut stack = at.bytes(room)?;
    if room > 0 {
        stack = stack.get(..usize::try_from(at.u64()?).ok()?)?;
    }
    let registers =
        UserState::registers(Arch::HOST).map(|r| register_in(values, mask, r).unwrap_or(0));
    Some((!values.is_empty()).then_some(ThreadState { registers, stack }))
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    const FORMAT: SampleFormat = SampleFormat {
        raw: true,
        kernel_stack: true,
        user_stack: true,
        user_state: Some(16),
        registers: false,
        cgroup: true,
    };

    fn body() -> Vec<u8> {
        let chain = [5, perf::PERF_CONTEXT_KERNEL, 0xa, 0xb, perf::PERF_CONTEXT_USER, 0xc];
        let raw = [4 | 0x0403_0201 << 32];
        let (bp, sp, ip) = (0x60, 0x70, 0x80);
        let user = [2, bp, sp, ip, 16, 0x11, 0x22, 8];
        let words = [&[1][..], &chain, &raw, &user, &[77]].concat();
        words.into_iter().flat_map(u64::to_ne_bytes).collect()
    }

    #[test]
    fn every_part_is_found() {
        let body = body();
        let sample = FORMAT.parse(&body).unwrap();
        assert_eq!((sample.raw, sample.cgroup), (&[1, 2, 3, 4][..], Some(77)));
        assert!(sample.stack(Side::Kernel).eq([0xa, 0xb]) && sample.stack(Side::User).eq([0xc]));
        let stack = &0x11u64.to_ne_bytes();
        assert_eq!(
            sample.user_state,
            Some(ThreadState { registers: [0x80, 0x70, 0x60, 0x60], stack })
        );
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn damage_never_leads_outside_the_record(at in 0..136usize, byte: u8, keep in 0..=136usize) {
            let mut body = body();
            body[at] = byte;
            if let Some(sample) = FORMAT.parse(&body[..keep]) {
                prop_assert!(sample.raw.len() + 8 * sample.stack(Side::Kernel).count() <= keep);
            }
        }
    }
}
