//! What becomes of the sites that the kernel or a back end refused: warnings, or the end of the run.

use std::collections::BTreeMap;

use probe_backend::Refusal;
use probe_common::site_info::SiteInfo;
use probe_host::error::{Error, Result, abridged};

/// How many reasons get a line.
const MOST_REASONS: usize = 5;

/// Marks the refused sites and returns the warnings, unless too little is left to trace.
pub(super) fn review(
    sites: &mut [SiteInfo],
    refusals: &[Refusal],
    keep_going: bool,
) -> Result<Vec<String>> {
    for refusal in refusals {
        if let Some(site) = sites.get_mut(refusal.owner as usize) {
            site.error.get_or_insert_with(|| refusal.reason.clone());
        }
    }
    let mut points: BTreeMap<_, Vec<&SiteInfo>> = BTreeMap::new();
    for site in sites.iter() {
        points.entry(&site.point).or_default().push(site);
    }
    let (dead, live): (Vec<_>, Vec<_>) =
        points.into_iter().partition(|(_, sites)| sites.iter().all(|site| site.error.is_some()));
    if dead.is_empty() || keep_going && !live.is_empty() {
        return Ok(describe(sites.iter()));
    }
    let names = abridged(dead.iter().map(|((_, text), _)| format!("`{text}`")));
    let reasons = describe(dead.iter().flat_map(|(_, sites)| sites.iter().copied()));
    let error = Error::system(format!("no site of {names} can be probed"));
    let error = reasons.into_iter().fold(error, Error::hint);
    Err(if live.is_empty() { error } else { error.hint("--keep-going traces the other points") })
}

/// One line for each reason.
fn describe<'a>(sites: impl Iterator<Item = &'a SiteInfo>) -> Vec<String> {
    let mut by_reason: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for site in sites {
        if let Some(reason) = &site.error {
            by_reason.entry(reason).or_default().push(name_of(site));
        }
    }
    let mut groups: Vec<_> = by_reason.into_iter().collect();
    groups.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
    let others: usize = groups.iter().skip(MOST_REASONS).map(|(_, names)| names.len()).sum();
    let mut lines: Vec<String> = groups
        .into_iter()
        .take(MOST_REASONS)
        .map(|(reason, names)| format!("can't probe {}: {reason}", abridged(names)))
        .collect();
    if others > 0 {
        lines.push(format!("nor {others} more, for other reasons; --format json lists each"));
    }
    lines
}

fn name_of(site: &SiteInfo) -> String {
    match (&site.symbol, site.offset) {
        (Some(symbol), Some(offset @ 1..)) => format!("{symbol}+{offset:#x}"),
        (Some(symbol), _) => symbol.clone(),
        (None, _) => site.probe.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sites 0 to 5 belong to `tcp_*`, and site 6 to `exc_int3`.
    fn outcome(refused: &[u32], keep_going: bool) -> Result<Vec<String>, String> {
        let site = |id: u32| SiteInfo {
            id,
            probe: format!("f{id}"),
            point: if id < 6 { (0, "tcp_*".into()) } else { (1, "exc_int3".into()) },
            ..SiteInfo::default()
        };
        let mut sites: Vec<_> = (0..7).map(site).collect();
        let refusal = |owner: &u32| Refusal { owner: *owner, reason: "blacklisted".into() };
        let outcome =
            review(&mut sites, &refused.iter().map(refusal).collect::<Vec<_>>(), keep_going);
        assert!(sites.iter().all(|site| site.error.is_some() == refused.contains(&site.id)));
        outcome.map_err(|error| error.message().to_owned())
    }

    #[test]
    fn refused_sites_share_a_warning() {
        assert_eq!(outcome(&[], false), Ok(Vec::new()));
        let warning = "can't probe f0, f1, f2 and 2 more: blacklisted";
        assert_eq!(outcome(&[0, 1, 2, 3, 4], false), Ok(vec![warning.into()]));
    }

    #[test]
    fn a_dead_point_is_an_error_unless_told_to_keep_going() {
        assert_eq!(outcome(&[6], false), Err("no site of `exc_int3` can be probed".into()));
        assert_eq!(outcome(&[6], true), Ok(vec!["can't probe f6: blacklisted".into()]));
        assert!(outcome(&[0, 1, 2, 3, 4, 5, 6], true).is_err());
    }
}
