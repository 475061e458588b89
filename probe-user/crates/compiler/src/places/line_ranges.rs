//! `FUNC:*`, `FUNC:A-B` and `FILE:A-B`: a site for each line with code.

use std::ops::RangeInclusive;

use probe_host::error::{Error, Result};

use super::{
    CodeSpot, Copy, Inlines, Spot, Statement, Statics, Target, find_copies, resolve_code,
    statements_of_file, statements_of_function, statics,
};
use crate::lang::glob::Glob;
use crate::lang::point::{CodePlace, Point};

pub(super) fn in_file(
    target: &Target<'_>,
    file: &str,
    lines: &RangeInclusive<u32>,
) -> Result<Vec<CodeSpot>> {
    sites(&statements_of_file(target, file, |line| lines.contains(&line))?, target)
}

pub(super) fn in_function(
    target: &Target<'_>,
    copies: &[Copy],
    lines: &RangeInclusive<u32>,
) -> Result<Vec<CodeSpot>> {
    let mut statements = statements_of_function(copies)?;
    statements.retain(|it| it.lines_into_function().is_some_and(|it| lines.contains(&it)));
    sites(&statements, target).map_err(|error| {
        error.hint(
            "a function's lines count from its declaration; `FILE:A-B` takes the file's numbers",
        )
    })
}

fn sites(statements: &[Statement], target: &Target<'_>) -> Result<Vec<CodeSpot>> {
    if statements.is_empty() {
        return Err(Error::request("no line in this range has code")
            .hint("`bprobe lines` shows those that have"));
    }
    Statement::probed_sites(statements, target)
}

/// Labels each site with its line, so that text shows which one fired.
pub(super) fn label(spots: &mut [Spot]) {
    for spot in spots {
        let place = spot.code.as_ref().and_then(|code| code.file.zip(code.line));
        spot.label =
            place.map(|(file, line)| format!("{}:{line}", file.rsplit('/').next().unwrap_or(file)));
    }
}

/// `NAME:*`, which takes the tracepoints or markers of a provider, or else the lines of a function.
pub(super) fn provider_or_function(
    text: &str,
    name: &str,
    target: &Target<'_>,
    inlines: Inlines,
) -> Result<Vec<Spot>> {
    let Statics { tracepoints, markers, cached_markers } = Statics::of(target, None);
    let groups = tracepoints.iter().flatten().map(|(group, _)| group.as_str());
    let providers = markers.iter().chain(&cached_markers).map(|(_, marker)| marker.provider);
    let (providers, wanted) = (Vec::from_iter(groups.chain(providers)), Glob::new(name));
    let of_provider = || statics::resolve(text, None, name, "*", target);
    let point = Point::Static { kind: None, provider: name.into(), name: "*".into() };
    match point.star_as_lines() {
        Point::Code { place, .. } if !providers.iter().any(|it| wanted.matches(it)) => {
            if let CodePlace::Function(function, _) = &place
                && (tracepoints.is_err() || !providers.is_empty())
                && let Err(miss) = find_copies(target, function, inlines)
            {
                return of_provider().map_err(|error| error.hint(miss.message()));
            }
            resolve_code(text, &place, None, target, inlines)
        }
        _ => of_provider(),
    }
}
