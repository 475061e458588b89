//! Knows when to look for containers, holds new ones until they are probed, and tells of any that got past.
//!
//! A runtime first creates a container, and then runs its own binary again to start it. The gate
//! holds that exec. Wherever that fails, a container is either found running, or was never seen.

use std::time::{Duration, Instant};

use probe_host::containers::{self, Births, Container, Gate, Held, Unseen};
use probe_host::error::Result;
use probe_host::notice;

const SCAN_PERIOD: Duration = Duration::from_millis(500);
/// `runc run` creates and starts in one exec, so for this long after any exec, each turn scans.
const ALERT_TIME: Duration = Duration::from_secs(2);
/// Later ones are only counted, so that a long run's warnings stay few.
const MOST_NAMED: usize = 20;

pub(super) struct Sentry {
    gate: Option<Gate>,
    held: Vec<Held>,
    births: Option<Births>,
    /// The warnings about hits that may be missing, until they are taken.
    gaps: Vec<String>,
    unseen: usize,
    next_scan: Instant,
    alert_until: Instant,
}

impl Sentry {
    pub(super) fn post() -> Self {
        let births = Births::open();
        let gaps = Vec::from_iter(births.as_ref().err().map(|cause| {
            format!("can't watch for new containers ({cause}), so a brief one may be missed")
        }));
        let (now, gate, births, held) = (Instant::now(), open_gate(), births.ok(), Vec::new());
        Self { gate, held, births, gaps, unseen: 0, next_scan: now, alert_until: now }
    }

    pub(super) fn is_scan_due(&mut self) -> bool {
        let now = Instant::now();
        match self.gate.as_ref().map(Gate::arrivals) {
            Some(Some(arrivals)) => self.held.extend(arrivals),
            // The period keeps a gate that fails at once from being opened in each turn.
            Some(None) if now >= self.next_scan => {
                notice::warn_once(
                    "the process that holds new containers has ended, and is started again".into(),
                );
                self.gate = open_gate();
            }
            _ => {}
        }
        if self.births.as_mut().is_some_and(Births::has_news) || !self.held.is_empty() {
            self.alert_until = now + ALERT_TIME;
        }
        now < self.alert_until || now >= self.next_scan
    }

    /// All containers that are created or running.
    pub(super) fn scan(&mut self) -> Result<Vec<Container>> {
        self.next_scan = Instant::now() + SCAN_PERIOD;
        let census = containers::census()?;
        for unseen in self.births.iter_mut().flat_map(|births| births.unseen(&census)) {
            self.unseen += 1;
            let which = match unseen {
                Unseen::Id(id) if self.unseen <= MOST_NAMED => format!("container {id}"),
                _ => "a container".to_owned(),
            };
            self.gaps.push(format!(
                "{which} came and went before it was seen; if it was in the scope, its hits are missing"
            ));
        }
        Ok(census.containers)
    }

    /// Lets the runtimes go on that were held before the last scan.
    pub(super) fn release(&mut self) {
        self.held.clear();
    }

    pub(super) fn take_gaps(&mut self) -> Vec<String> {
        std::mem::take(&mut self.gaps)
    }
}

fn open_gate() -> Option<Gate> {
    let warn = |cause: &dyn std::fmt::Display| {
        notice::warn_once(format!(
            "can't hold new containers until they are probed ({cause}), so their first hits will be missing"
        ));
    };
    let gate = Gate::open().inspect_err(|cause| warn(cause)).ok()?;
    if !gate.has_runtimes() {
        warn(&"no runc or crun was found; put its folder on PATH");
    }
    Some(gate)
}
