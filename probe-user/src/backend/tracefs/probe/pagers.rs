//! Programs that serve their own page faults, whose memory a uprobe event must not fetch.
//!
//! The kernel fetches with `copy_from_user`, which waits for a missing page. If the probed thread is
//! the one that has to supply the page, it waits for good, and no argument can ask for less.

use std::collections::HashMap;
use std::path::Path;

use probe_common::arch::Register;
use probe_common::plan::Trigger;

use crate::backend::tracefs::address::Base;
use crate::backend::tracefs::needs::Read;
use crate::debuginfo::elf::Elf;

/// The ioctl with which every user of userfaultfd has to begin.
const UFFDIO_API: u32 = 0xc018_aa3f;
/// The opcodes of `mov $IMMEDIATE, %REGISTER`.
const MOVES: std::ops::RangeInclusive<u8> = 0xb8..=0xbf;

pub(super) const CAUSE: &str =
    "the program uses userfaultfd, and a fetch could wait for a page forever (BPF can read it)";

/// Whether each file that was looked at has code that opens a userfaultfd.
#[derive(Default)]
pub(super) struct Pagers<'a>(HashMap<&'a Path, bool>);

impl<'a> Pagers<'a> {
    /// Whether this read, at this trigger, could wait for the program's own pager.
    pub(super) fn could_block(&mut self, trigger: &'a Trigger, read: &Read) -> bool {
        let Some((code, _)) = trigger.user_code() else { return false };
        // The running frame and the program's own globals are no pager's to supply.
        let is_own = |base: &Base| matches!(base, Base::Register(Register::Sp | Register::Ip));
        !read.address.candidates.iter().all(|address| is_own(&address.base))
            && *self.0.entry(&code.path).or_insert_with(|| {
                Elf::open(&code.path).is_ok_and(|elf| opens_userfaultfd(elf.section_data(".text")))
            })
    }
}

fn opens_userfaultfd(code: &[u8]) -> bool {
    code.windows(5).any(|it| it[1..] == UFFDIO_API.to_le_bytes() && MOVES.contains(&it[0]))
}
