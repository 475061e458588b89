//! How a handler at a function's entry, or at a branch to it, finds the identity of the call.

use probe_binary::arch::{Flow, Instruction};
use probe_binary::debuginfo::frames::CallFrame;
use probe_common::arch::Arch;
use probe_common::plan::{Context, Expr};

use crate::places::{CodeSpot, Route};
use crate::values::call_frame_at;

/// The back end knows it at an entry and at a return.
pub(crate) const CURRENT_CALL: Expr = Expr::Context(Context::Call);

pub(crate) fn call_at_entry(code: &CodeSpot) -> Expr {
    let arch = code.binary.arch();
    if !code.binary.is_user() {
        return CURRENT_CALL;
    }
    if let Route::InCaller(branch) = &code.route {
        return call_after(arch, branch);
    }
    // An entry that is probed past its prologue already has a frame.
    let frameless = CallFrame::without_frame(arch);
    match code.binary.frames().call_frame(code.address()) {
        Some(cfa) if cfa != frameless => arch.call_with_cfa(call_frame_at(code)),
        // tracefs can fetch what lies at a register, but not at `CURRENT_CALL`.
        _ => arch.call_without_frame(),
    }
}

/// The identity that the target of a call or a jump will have.
pub(crate) fn call_after(arch: Arch, branch: &Instruction) -> Expr {
    match branch.flow {
        Flow::Call(_) => arch.call_from_here(),
        _ => arch.call_without_frame(),
    }
}
