//! A site in shared code, which must leave out some hits: in a split function's `.part`, the calls
//! that its head has counted; in folded code, those of the other functions; and at a merged line,
//! the other line's.
//!
//! The branch of such a hit sets a mark, any other clears it, and the site skips a marked hit.

use probe_binary::arch::{Edge, Instruction};
use probe_common::plan::{HandlerBuilder, Stmt};
use probe_common::site_info::SiteKind;
use probe_host::error::Result;

use super::marks::{Mark, Way};
use super::{CURRENT_CALL, Installer, call_at_entry};
use crate::places::{CodeSpot, Route, Spot};
use crate::values::call_frame_at;

impl Installer<'_> {
    /// Adds the hidden sites on the branches, and gives the steps that the site's handler starts with.
    pub(crate) fn skip_foreign_hits(
        &mut self,
        spot: &Spot,
        builder: &mut HandlerBuilder,
    ) -> Result<Vec<Stmt>> {
        let Some(code) = &spot.code else { return Ok(Vec::new()) };
        let ([skipped, seen], frame) = match &code.route {
            Route::Shared { skipped, seen } => {
                let way = |branch: &Instruction| Way::by(code.binary.arch(), branch);
                let call =
                    if spot.kind == SiteKind::Return { CURRENT_CALL } else { call_at_entry(code) };
                ([skipped, seen].map(|all| Vec::from_iter(all.iter().map(way))), call)
            }
            // The stack pointer may move between an edge and a line, so these marks go by the CFA.
            Route::Merged { skipped, seen } => {
                let way = |edge: &Edge| Way {
                    address: edge.from.address,
                    is_taken: edge.is_taken(),
                    frame: call_frame_at(&CodeSpot::at(code.binary, edge.from.address)),
                };
                (
                    [skipped, seen].map(|all| Vec::from_iter(all.iter().map(way))),
                    call_frame_at(code),
                )
            }
            Route::Direct | Route::InCaller(_) => return Ok(Vec::new()),
        };
        let mark = Mark::new(self, code.binary, code.address());
        skipped.into_iter().try_for_each(|way| mark.set_at(self, way))?;
        seen.into_iter().try_for_each(|way| mark.clear_at(self, way))?;
        Ok(mark.skip(self, builder, frame))
    }
}
