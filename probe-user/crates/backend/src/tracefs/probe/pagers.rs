//! Programs that serve their own page faults, whose memory a uprobe event must not fetch.
//!
//! The kernel fetches with `copy_from_user`, which waits for a missing page. If the probed thread is
//! the one that has to supply the page, it waits for good, and no argument can ask for less.

use std::collections::HashMap;
use std::path::PathBuf;

use probe_common::arch::Arch;
use probe_common::plan::Trigger;

use crate::CodeBeside;
use crate::tracefs::address::Base;
use crate::tracefs::needs::Read;

/// The ioctl with which every user of userfaultfd has to begin.
const UFFDIO_API: u32 = 0xc018_aa3f;

pub(super) const CAUSE: &str =
    "the program uses userfaultfd, and a fetch could wait for a page forever (BPF can read it)";

pub(super) struct Pagers<'a> {
    code_beside: CodeBeside<'a>,
    /// For each probed file, whether it or a file beside it has code that opens a userfaultfd.
    known: HashMap<PathBuf, bool>,
}

impl<'a> Pagers<'a> {
    pub(super) fn new(code_beside: CodeBeside<'a>) -> Self {
        Self { code_beside, known: HashMap::new() }
    }

    /// Whether this read, at this trigger, could wait for the program's own pager.
    pub(super) fn could_block(&mut self, trigger: &Trigger, read: &Read) -> bool {
        let Some((code, _)) = trigger.user_code() else { return false };
        // The running frame and the program's own globals are no pager's to supply.
        let own = [Arch::HOST.stack_pointer(), Arch::HOST.program_counter()].map(Base::Register);
        !read.address.candidates.iter().all(|address| own.contains(&address.base))
            && *self.known.entry(code.path.clone()).or_insert_with(|| {
                (self.code_beside)(&code.path).into_iter().any(opens_userfaultfd)
            })
    }
}

fn opens_userfaultfd(code: &[u8]) -> bool {
    Arch::HOST.may_load_constant(code, UFFDIO_API)
}
