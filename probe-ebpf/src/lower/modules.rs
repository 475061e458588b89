//! Addresses in modules, which change when a module is loaded again.
//!
//! They are in the control data. A program on the tracepoint `module_free` clears those of a module
//! as it leaves, so that they are absent until user space has written the new ones.

use probe_common::Status;
use probe_common::plan::Width::W64;
use probe_common::plan::{Anchor, AnchorId};

use super::{Lowering, Shared};
use crate::Error;
use crate::asm::Reg::{R0, R1, R2};
use crate::asm::{Assembler, Code, Cond, Insn, Near, Reg};

/// Where the control data has two words for each anchor: its address, and that of its `struct module`.
#[derive(Clone, Copy, Debug)]
pub struct AnchorWords {
    pub(crate) start: u32,
}

impl AnchorWords {
    pub fn address(self, anchor: usize) -> u32 {
        self.start + 16 * anchor as u32
    }

    pub fn descriptor(self, anchor: usize) -> u32 {
        self.address(anchor) + 8
    }
}

/// The program for `module_free`, if the plan has an anchor in a module.
pub(crate) fn unload_program(shared: Shared<'_>) -> Result<Option<Code>, Error> {
    let anchors = shared.plan.anchors.iter().enumerate();
    let mut in_modules = anchors.filter(|(_, it)| matches!(it, Anchor::Section { .. })).peekable();
    if in_modules.peek().is_none() {
        return Ok(None);
    }
    let mut asm = Assembler::default();
    asm.load(W64, R2, Near(R1, 0));
    for (index, _) in in_modules {
        let another = asm.label();
        asm.push(Insn::Control(R1, shared.anchor_words.address(index)));
        asm.load(W64, R0, Near(R1, 8));
        asm.branch(Cond::Ne, R0, R2, another);
        asm.store(W64, Near(R1, 0), 0);
        asm.bind(another);
    }
    asm.exit(0);
    asm.finish().map(Some)
}

impl Lowering<'_> {
    pub(super) fn anchor(&mut self, to: Reg, anchor: AnchorId) {
        let (index, shared) = (anchor.index(), self.shared);
        if !matches!(shared.plan.anchors.get(index), Some(Anchor::Section { .. })) {
            return self.asm.constant(to, shared.target.anchors[index]);
        }
        self.asm.push(Insn::Control(to, shared.anchor_words.address(index)));
        self.asm.load(W64, to, Near(to, 0));
        self.fail_if(Cond::Eq, to, 0, Status::Unsupported);
    }
}
