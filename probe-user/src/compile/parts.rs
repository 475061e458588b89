//! A site that must leave out some calls: in a split function's `.part`, those that its head has
//! counted, and in folded code, those of the other functions.
//!
//! The branch of such a call marks its frame, any other clears the mark, and the site skips a marked call.

use probe_common::plan::{Expr, HandlerBuilder, Stmt};

use super::installer::Installer;
use super::marks::Mark;
use crate::error::Result;
use crate::places::{CodeSpot, Route};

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
