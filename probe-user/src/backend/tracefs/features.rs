//! Which parts of the definitions' syntax the running kernel has, by the README in its tracefs.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Features {
    /// `$comm` in a kprobe: Linux 4.8.
    pub(super) kernel_comm: bool,
    /// `rN:` for the number of calls that a return probe can follow at once: 4.12.
    pub(super) max_active: bool,
    /// `:u8[N]`: 4.20.
    pub(super) arrays: bool,
    /// `PATH:OFFSET(SEMAPHORE)`: 4.20.
    pub(super) semaphores: bool,
    /// `$comm` in a uprobe: 5.3. The README doesn't say so, but `ustring` came with it.
    pub(super) user_comm: bool,
    /// Several probes in one event, and `\N` to tell them apart: 5.4.
    pub(super) shared_events: bool,
    /// A failed read in a kprobe no longer counts as a miss: 5.14. Event probes came just after.
    pub(super) true_misses: bool,
    /// perf takes records of 8 KiB, not 2: 5.16. The next change that the README shows is of 6.3.
    pub(super) large_records: bool,
    /// perf tells a hit's cgroup: 5.7. This one is found by trying.
    pub(super) cgroup_ids: bool,
}

impl Features {
    pub(super) const ALL: Self = Self {
        kernel_comm: true,
        max_active: true,
        arrays: true,
        semaphores: true,
        user_comm: true,
        shared_events: true,
        true_misses: true,
        large_records: true,
        cgroup_ids: true,
    };

    pub(super) fn from_readme(readme: &str) -> Self {
        Self {
            kernel_comm: readme.contains("$comm"),
            max_active: readme.contains("r[maxactive]"),
            arrays: readme.contains("<array-size>"),
            semaphores: readme.contains("ref_ctr_offset"),
            user_comm: readme.contains("ustring"),
            shared_events: readme.contains("/append/") && readme.contains("imm-value"),
            true_misses: readme.contains("<attached-group>") || readme.contains("char, string"),
            large_records: readme.contains("char, string"),
            cgroup_ids: false,
        }
    }

    /// The most bytes that perf takes in one record.
    pub(super) fn record_limit(self) -> u32 {
        if self.large_records { 8192 } else { 2048 }
    }

    /// The most bytes that a record's numbers may take. The rest is left to its strings, and a
    /// uprobe's record must also fit in a page.
    pub(super) fn room_for_numbers(self) -> u32 {
        self.record_limit().min(4096) - 384
    }
}
