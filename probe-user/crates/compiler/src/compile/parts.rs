//! A site that must leave out some calls: in a split function's `.part`, those that its head has
//! counted, and in folded code, those of the other functions. A merged line leaves out the other line's hits.
//!
//! The branch of such a call marks its frame, any other clears the mark, and the site skips a marked call.

use probe_binary::arch::Edge;
use probe_common::plan::{Expr, HandlerBuilder, Stmt};
use probe_host::error::Result;

use super::installer::Installer;
use super::marks::{Mark, Way};
use crate::places::{CodeSpot, Route};
use crate::values::call_frame_at;

/// Adds the hidden sites on the branches, and returns the steps that the site's handler starts with.
/// `frame` is the stack pointer that the part began with.
pub(super) fn skip_counted_calls(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    frame: Expr,
    builder: &mut HandlerBuilder,
) -> Result<Vec<Stmt>> {
    let Route::Shared { skipped, seen } = &code.route else { return Ok(Vec::new()) };
    let mark = Mark::new(installer, code.binary, code.address());
    skipped.iter().try_for_each(|branch| mark.set_at(installer, branch))?;
    seen.iter().try_for_each(|branch| mark.clear_at(installer, branch))?;
    Ok(mark.skip(installer, builder, frame))
}

/// The same for a line. The stack pointer may move between an edge and the site, so marks go by the CFA.
pub(super) fn skip_merged_lines(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    builder: &mut HandlerBuilder,
) -> Result<Vec<Stmt>> {
    let Route::Merged { skipped, seen } = &code.route else { return Ok(Vec::new()) };
    let mark = Mark::new(installer, code.binary, code.address());
    let way = |edge: &Edge| Way {
        address: edge.from.address,
        is_taken: edge.is_taken(),
        frame: call_frame_at(&CodeSpot::at(code.binary, edge.from.address)),
    };
    skipped.iter().try_for_each(|edge| mark.set_at(installer, way(edge)))?;
    seen.iter().try_for_each(|edge| mark.clear_at(installer, way(edge)))?;
    Ok(mark.skip(installer, builder, call_frame_at(code)))
}
