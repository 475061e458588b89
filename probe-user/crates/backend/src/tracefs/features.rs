//! Which parts of the definitions' syntax the running kernel has, by the README in its tracefs.

use probe_common::arch::Arch;
use probe_common::plan::{Anchor, Side};
use probe_host::error::{Error, Result};
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::{self, is_withheld};

use crate::anchors;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// `$comm` in a kprobe: Linux 4.8.
    pub(crate) kernel_comm: bool,
    /// `:x8` to `:x64`: 4.9. Until then `:u8` to `:u64` print in hex.
    pub(super) hex: bool,
    /// A return probe at `SYMBOL+OFFSET`: 4.12.
    pub(super) return_offsets: bool,
    /// `rN:` for the number of calls that a return probe can follow at once: 4.12.
    pub(crate) max_active: bool,
    /// `:u8[N]` and `:symbol`: 4.20.
    pub arrays: bool,
    /// `PATH:OFFSET(SEMAPHORE)`: 4.20.
    pub(crate) semaphores: bool,
    /// `:ustring`: 5.3. `$comm` in a uprobe came with it, which the README doesn't say.
    pub(crate) ustring: bool,
    /// Several probes in one event, and `\N` to tell them apart: 5.4.
    pub(crate) shared_events: bool,
    /// A failed read in a kprobe no longer counts as a miss: 5.14. Event probes came just after.
    pub(crate) true_misses: bool,
    /// perf takes records of 8 KiB, not 2: 5.16. The next change that the README shows is of 6.3.
    pub(super) large_records: bool,
    /// `:char`: 6.3.
    pub(super) chars: bool,
    /// `:symstr`, the name of the symbol at a fetched address: 6.2.
    pub(super) symbol_strings: bool,
    /// The address of `_stext`, if known: a byte that is always there and is not zero.
    pub(super) text_start: Option<i32>,
    /// perf tells a hit's cgroup: 5.7. This one is found by trying.
    pub(super) cgroup_ids: bool,
    /// See [`Arch::copies_up_to_hole`].
    pub(super) copies_up_to_hole: bool,
}

impl Features {
    pub(super) const ALL: Self = Self {
        kernel_comm: true,
        hex: true,
        return_offsets: true,
        max_active: true,
        arrays: true,
        semaphores: true,
        ustring: true,
        shared_events: true,
        true_misses: true,
        large_records: true,
        chars: true,
        symbol_strings: true,
        text_start: None,
        cgroup_ids: true,
        copies_up_to_hole: Arch::HOST.copies_up_to_hole(),
    };

    pub fn of(tracefs: &Tracefs) -> Result<Self> {
        // Withholding the README gives the syntax of the oldest kernels.
        let readme = if is_withheld("readme") { String::new() } else { tracefs.read("README")? };
        let text_start = anchors::resolve(&[Anchor::text()]).ok();
        // The kernel's image lies in the last 2 GB, so its addresses fit a signed 32-bit offset.
        let text_start = text_start.and_then(|it| it.first()?.cast_signed().try_into().ok());
        Ok(Self { text_start, ..Self::from_readme(&readme) })
    }

    pub(super) fn from_readme(readme: &str) -> Self {
        Self {
            kernel_comm: readme.contains("$comm"),
            hex: readme.contains("x8/16/32/64"),
            return_offsets: readme.contains("place (kretprobe)"),
            max_active: readme.contains("r[maxactive]"),
            arrays: readme.contains("<array-size>"),
            semaphores: readme.contains("ref_ctr_offset"),
            ustring: readme.contains("ustring"),
            shared_events: readme.contains("/append/") && readme.contains("imm-value"),
            true_misses: readme.contains("<attached-group>") || readme.contains("char, string"),
            large_records: readme.contains("char, string"),
            chars: readme.contains("char, string"),
            symbol_strings: readme.contains("symstr"),
            text_start: None,
            cgroup_ids: false,
            copies_up_to_hole: Arch::HOST.copies_up_to_hole(),
        }
    }

    pub(super) fn has_comm(self, side: Side) -> bool {
        if side == Side::User { self.ustring } else { self.kernel_comm }
    }

    /// The kernel warns once about a record that a long string has made too large for perf.
    pub(super) fn avoid_kernel_panic(
        self,
        mut largest_records: impl Iterator<Item = u32>,
    ) -> Result<()> {
        let panics = sys::setting::<u32>("/proc/sys/kernel/panic_on_warn") > Some(0);
        if panics && largest_records.any(|size| size > self.record_limit() - 128) {
            return Err(Error::system(
                "tracefs can't read memory safely here: a very long string makes the kernel warn, \
                 and this kernel panics on a warning",
            )
            .hint("trace only values in registers, or `sysctl kernel.panic_on_warn=0`"));
        }
        Ok(())
    }

    /// How many strings of the longest kind fit in a record beside its numbers. A uprobe's own
    /// buffer has room for none.
    pub(super) fn room_for_strings(self, side: Side) -> usize {
        (side == Side::Kernel && self.large_records).into()
    }

    /// The most bytes that perf takes in one record.
    fn record_limit(self) -> u32 {
        if self.large_records { 8192 } else { 2048 }
    }

    /// The most bytes that a record's numbers may take. The rest is left to its strings, and a
    /// uprobe's record must also fit in a page. Newer kernels refuse more than 3,072.
    pub(super) fn room_for_numbers(self) -> u32 {
        (self.record_limit() - 384).min(3072)
    }
}
