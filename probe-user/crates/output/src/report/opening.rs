//! What the `start` and `sites` records of several recordings become in one report.

use std::mem;

use probe_common::site_info::SiteInfo;
use probe_host::error::{Error, Result};

use super::{Report, records};
use crate::{Format, Start};

impl Report<'_> {
    /// Gives the printer one `start` for all the recordings, unless it has had it.
    pub(super) fn begin(&mut self) -> Result<()> {
        let Some(mut starts) = self.starts.take() else { return Ok(()) };
        let sites = starts.iter_mut().flat_map(|start| mem::take(&mut start.sites)).collect();
        let sites = self.learn(sites);
        let outstanding = starts.iter().any(|start| start.outstanding);
        if self.request.lists_events() && starts.iter().any(|it| it.outstanding != outstanding) {
            return Err(Error::request(
                "spans that are still open can't be listed with other events",
            )
            .hint("report the recordings of --outstanding by themselves"));
        }
        // These formats keep a monotonic clock: that of the machine which booted first.
        if matches!(self.request.format, Format::Json | Format::Timeline) {
            self.realtime_offset = starts.iter().map(|it| it.realtime_offset).min().unwrap_or(0);
        }
        let host = shared(&starts, |it| &it.host).and_then(Option::as_deref);
        self.shows_hosts |= host.is_none();
        let start = Start {
            backend: shared(&starts, |it| &it.backend).map_or("", String::as_str),
            kernel: shared(&starts, |it| &it.kernel).map_or("", String::as_str),
            host,
            architecture: shared(&starts, |it| &it.architecture).and_then(Option::as_deref),
            command_line: shared(&starts, |it| &it.command_line).map_or(&[], Vec::as_slice),
            realtime_offset: self.realtime_offset,
            outstanding,
            sites: &sites,
            aggregates: &[],
        };
        self.printer.start(&mut self.out, &start);
        self.keep_only_in_recording(0);
        Ok(())
    }

    fn learn(&mut self, sites: Vec<records::Site>) -> Vec<SiteInfo> {
        let sites = Vec::from_iter(sites.into_iter().map(|site| self.restorer.site(site)));
        self.shapes.learn(&sites);
        sites
    }

    pub(super) fn add_sites(&mut self, sites: Vec<records::Site>) {
        let (sites, before) = (self.learn(sites), self.out.len());
        self.printer.more_sites(&mut self.out, &sites);
        self.keep_only_in_recording(before);
    }

    /// A report that is no recording itself drops what follows `length`.
    fn keep_only_in_recording(&mut self, length: usize) {
        if !self.request.makes_recording() {
            self.out.truncate(length);
        }
    }
}

/// A field of the `start` records, if they all agree on it.
fn shared<'s, T: PartialEq>(
    starts: &'s [records::Start],
    field: impl Fn(&'s records::Start) -> &'s T,
) -> Option<&'s T> {
    starts.first().map(&field).filter(|first| starts.iter().all(|it| field(it) == *first))
}
