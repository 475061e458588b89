//! The calls that an inlined copy of a function makes. The copy has no entry and return of its own
//! to mark its inside, which is its own code and those calls.

use probe_binary::arch::{Flow, Instruction};
use probe_common::plan::Expr;
use probe_common::site_info::SiteKind;
use probe_host::error::Result;

use super::{CodeSpot, Spot, Target, returns};

pub(crate) struct InlinedCall {
    /// The call instruction, or the jump of a tail call.
    pub(crate) start: Spot,
    pub(crate) branch: Instruction,
    /// The next instruction, or for a tail call the return of the function around the copy.
    pub(crate) end: Option<Spot>,
}

/// A jump through a register is left out, since it may be a `switch`.
pub(crate) fn inlined_calls(copy: &CodeSpot, target: &Target<'_>) -> Result<Vec<InlinedCall>> {
    let (binary, mut calls) = (copy.binary, Vec::new());
    let extent = binary.extent(copy.address());
    let is_own = |address| extent.iter().any(|range| range.contains(&address));
    let is_in_copy =
        |it: &Instruction| copy.scope.is_some_and(|scope| scope.instance().contains(it.address));
    for branch in binary.instructions(copy.address()).into_iter().filter(is_in_copy) {
        let is_tail_call = match branch.jump_target() {
            Some(to) => !is_own(to) && binary.thunk_at(to).is_none(),
            None => matches!(branch.flow, Flow::JumpThroughSlot(_)),
        };
        let end = match copy.function_start().filter(|_| is_tail_call) {
            Some(start) => {
                let entry = Spot::hidden(SiteKind::Entry, start);
                returns::of_entries(&copy.function_name().unwrap_or_default(), vec![entry], target)?
                    .pop()
            }
            None if branch.is_call() => is_own(branch.end())
                .then(|| Spot::hidden(SiteKind::Address, CodeSpot::at(binary, branch.end()))),
            None => continue,
        };
        calls.push(InlinedCall {
            start: Spot::hidden(SiteKind::Address, CodeSpot::at(binary, branch.address)),
            branch,
            end,
        });
    }
    Ok(calls)
}

impl InlinedCall {
    pub(crate) fn is_taken(&self) -> Expr {
        if self.branch.is_call() { Expr::Const(1) } else { self.branch.is_taken() }
    }
}
