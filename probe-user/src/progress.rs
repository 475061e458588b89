//! A progress bar on the terminal, for work that turns out to take long.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Quicker work shows nothing.
const PATIENCE: Duration = Duration::from_millis(700);

pub(crate) struct Progress {
    bar: ProgressBar,
    started: Instant,
    shown: std::sync::Once,
}

impl Progress {
    pub(crate) fn steps(what: String, total: u64) -> Self {
        Self::new(what, Some(total), "{msg} {wide_bar} {percent}%")
    }

    pub(crate) fn bytes(what: String, total: Option<u64>) -> Self {
        Self::new(what, total, "{msg} {wide_bar} {bytes}/{total_bytes}")
    }

    fn new(what: String, total: Option<u64>, template: &str) -> Self {
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar =
            ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden()).with_style(style);
        let bar = bar.with_message(crate::notice::printable(&what).into_owned());
        Self { bar, started: Instant::now(), shown: std::sync::Once::new() }
    }

    pub(crate) fn advance(&self, steps: u64) {
        if self.started.elapsed() > PATIENCE {
            self.shown.call_once(|| self.bar.set_draw_target(ProgressDrawTarget::stderr()));
        }
        self.bar.inc(steps);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
