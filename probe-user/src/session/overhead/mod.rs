//! `--max-overhead`: estimating what the probes cost the traced tasks, over a recent window.
//!
//! No clock runs over a whole hit. The cost is the number of firings times the price of a trap, plus
//! the time of the handlers. Most of that is spent in the kernel, so the tasks' system time bounds it.

mod prices;
mod traced_time;

use std::time::{Duration, Instant};

use prices::Prices;
use probe_backend::{Backend, Work};
use probe_common::plan::Plan;
use probe_host::error::Result;
use probe_host::notice;
use probe_host::sys::cpu_time::CpuTime;
use traced_time::TracedTime;

const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// The kernel gives CPU time in ticks of 10 ms, so a window stays open until it holds this many nanoseconds.
const LEAST_CPU_TIME: u64 = 250_000_000;

pub(super) struct OverheadLimit {
    percent: f64,
    prices: Prices,
    traced_time: TracedTime,
    /// `None` until the first check, which opens the first window.
    last_check: Option<Instant>,
    /// The back end's work when the window opened, and the traced time since.
    work_before: Work,
    window: CpuTime,
}

impl OverheadLimit {
    /// This times a breakpoint, so call it before anything is attached.
    pub(super) fn new(percent: f64, plan: &Plan) -> Result<Self> {
        Ok(Self {
            percent,
            prices: Prices::measure(plan)?,
            traced_time: TracedTime::default(),
            last_check: None,
            work_before: Work::default(),
            window: CpuTime::default(),
        })
    }

    /// Tells whether a window has closed above the limit, and warns if so.
    pub(super) fn is_exceeded(&mut self, backend: &mut dyn Backend) -> Result<bool> {
        if self.last_check.is_some_and(|check| check.elapsed() < CHECK_PERIOD) {
            return Ok(false);
        }
        let is_first = self.last_check.replace(Instant::now()).is_none();
        self.window = self.window + self.traced_time.gain(backend.scope());
        if !is_first && self.window.total < LEAST_CPU_TIME {
            return Ok(false);
        }
        let (work, window) = (backend.work()?, std::mem::take(&mut self.window));
        let done = work.since(std::mem::replace(&mut self.work_before, work));
        let percent = 100.0 * self.prices.share(done, window);
        let is_exceeded = !is_first && percent > self.percent;
        if is_exceeded {
            notice::warn(format_args!(
                "ending the trace: its probes fired {} times in {:.2} s of traced CPU time and took \
                 about {percent:.1}% of it, more than --max-overhead {}; probe a rarer point",
                done.firings,
                window.total as f64 / 1e9,
                self.percent
            ));
        }
        Ok(is_exceeded)
    }
}
