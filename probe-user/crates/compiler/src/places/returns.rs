//! The sites of `%return`.

use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::exits::Exits;
use super::{Route, Source, Spot, Target};

/// How the returns of a program's functions are caught.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReturnProbes {
    /// With plain probes, which never change a return address.
    #[default]
    Safe,
    /// With uretprobes, which are cheaper, and can crash a program that switches or unwinds its stack.
    Kernel,
}

/// Turns the entries of functions into their returns.
pub(super) fn of_entries(text: &str, entries: Vec<Spot>, target: &Target<'_>) -> Result<Vec<Spot>> {
    let (inlined, entries): (Vec<_>, Vec<_>) = entries.into_iter().partition(|spot| {
        spot.kind == SiteKind::Entry && spot.code.as_ref().is_some_and(|code| code.is_inlined())
    });
    if entries.is_empty() {
        let error =
            Error::request("this function is only inlined, and an inlined copy has no return");
        return Err(error.hint("probe its last line, or the function that it is inlined in; `bprobe explain` shows those").into_miss());
    }
    if !inlined.is_empty() {
        let (count, copies) = (
            inlined.len(),
            if inlined.len() == 1 {
                "copy has no return, and is"
            } else {
                "copies have no return, and are"
            },
        );
        let mut symbols = entries.iter().filter_map(|spot| spot.code.as_ref()?.symbol);
        let exception = match symbols.any(|symbol| symbol.is_part()) {
            true => ", except for calls that go on into the function's `.part`",
            false => "",
        };
        target.all.notices.note(format!("{text}: {count} inlined {copies} left out{exception}"));
    }
    let as_return = |mut spot: Spot| {
        let code = spot.code.as_mut().filter(|code| code.is_function_start);
        let code = code.ok_or_else(|| {
            Error::request("%return needs the start of a function").hint("name the function")
        })?;
        code.scope = code.scope.map(|scope| scope.function());
        let is_safe = code.binary.is_user() && target.all.return_probes == ReturnProbes::Safe;
        let exits = match code.route {
            // The kernel's return probe can only stand at a function's first instruction.
            Route::InCaller(branch) => Some(Exits::after(code.binary, branch, target.all)),
            _ => is_safe.then(|| Exits::of(code.binary, code.function_address(), target.all)),
        };
        Ok(Spot { kind: SiteKind::Return, source: Source::Return(exits), ..spot })
    };
    let returns: Vec<Spot> = entries.into_iter().map(as_return).collect::<Result<_>>()?;
    let with_gaps = returns
        .iter()
        .filter(|spot| matches!(&spot.source, Source::Return(Some(exits)) if exits.has_gaps()))
        .count();
    if with_gaps > 0 {
        let which = match returns.len() {
            1 => "the function".to_owned(),
            all => format!("{with_gaps} of {all} functions"),
        };
        target.all.notices.note(format!(
            "{text}: {which} can end in a jump to unknown code, and not all its callers are known. \
             Calls that return to the others count as missed; probe the function that it jumps to, \
             or take the risk of `--return-probes kernel`"
        ));
    }
    Ok(returns)
}
