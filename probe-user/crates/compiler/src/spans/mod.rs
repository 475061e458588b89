//! Puts a site's handler in the plan, together with the hidden site that opens its span.
//!
//! The opening site stores a row under the span's key, and adds 1 to `unfinished`. The closing
//! site takes both back. A site that is only inside a span, such as a line that needs a value
//! from its function's entry, reads the row and leaves it.

mod calls;
mod kernel_events;
pub(crate) mod keys;
mod rows;
#[cfg(test)]
mod tests;
pub(crate) mod within;

use probe_common::plan::{Expr, HandlerBuilder, Scoping, Stmt};
use probe_host::error::Result;

use crate::installer::Installer;
use crate::places::Source;
use crate::values::{Lowerer, Span};

/// Gives the reason why the site can't be probed, if that is known beforehand.
pub(crate) fn install(
    lowerer: Lowerer<'_>,
    owner: u32,
    scoping: Scoping,
    body: Vec<Stmt>,
) -> Result<Option<String>> {
    install_site(lowerer, owner, scoping, body, true)
}

/// The same for a site of `--until` or `--within`. If it is a return, the user didn't ask about its
/// calls, so they don't count as `unfinished`.
pub(crate) fn install_uncounted(
    lowerer: Lowerer<'_>,
    owner: u32,
    scoping: Scoping,
    body: Vec<Stmt>,
) -> Result<Option<String>> {
    install_site(lowerer, owner, scoping, body, false)
}

fn install_site(
    mut lowerer: Lowerer<'_>,
    owner: u32,
    scoping: Scoping,
    mut body: Vec<Stmt>,
    counts_calls: bool,
) -> Result<Option<String>> {
    let raw_twin = lowerer.spot.raw_twin(lowerer.around.targets);
    let spot = raw_twin.as_ref().unwrap_or(lowerer.spot);
    let is_syscall = matches!(spot.source, Source::Syscall(_));
    let is_return = is_syscall || matches!(spot.source, Source::Return(_));
    body.splice(..0, std::mem::take(&mut lowerer.prologue));
    // A return always has its entry, since the calls that don't end are counted too.
    if is_return {
        lowerer.span()?;
    }
    let span = lowerer.span.take().filter(|span| is_return || !span.carried.is_empty());
    let (arch, cfa) = (lowerer.plan.arch(), lowerer.call_frame());
    let Lowerer { plan, mut builder, .. } = lowerer;
    let mut installer = Installer::new(plan, owner, scoping);
    installer.counts_calls = counts_calls;
    body.splice(..0, installer.skip_foreign_hits(spot, &mut builder)?);
    match span {
        Some(span) if is_syscall => installer.add_syscall(&span, builder, body)?,
        Some(span) if raw_twin.is_some() => installer.add_with_fields(&span, builder, body)?,
        Some(span) if is_return => calls::install(&mut installer, span, builder, body)?,
        Some(span) => {
            body.insert(0, installer.find_row(&span, &mut builder, arch.call_with_cfa(cfa)).1);
            installer.add_opening(&span, arch.call_without_frame(), Vec::new())?;
            installer.add_at(spot, builder, body)?;
        }
        None => installer.add_at(spot, builder, body)?,
    }
    Ok(installer.finish())
}

/// Adds both ends of a span that one site closes. `calls` is the call's identity at each end.
fn add_both_ends(
    installer: &mut Installer<'_>,
    span: &Span,
    calls: [Expr; 2],
    mut builder: HandlerBuilder,
    body: Vec<Stmt>,
) -> Result<()> {
    let [at_open, at_close] = calls;
    installer.open_span(span, at_open, Vec::new())?;
    let (find, take) = installer.close_span(span, &mut builder, at_close);
    installer.add_at(
        &span.close,
        builder,
        [rows::read_clock(span), vec![find, take], body].concat(),
    )
}
