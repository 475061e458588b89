//! Progress on the terminal, for work that turns out to take long.

use std::io::{self, IsTerminal};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::worker::Worker;

/// Quicker work shows nothing.
const PATIENCE: Duration = Duration::from_millis(700);
const TICK: Duration = Duration::from_millis(100);

static SHOWN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// It is shown until it is dropped.
pub struct Progress {
    _painter: Option<Worker>,
    pub bar: ProgressBar,
}

impl Progress {
    pub fn steps(what: &str, total: u64) -> Self {
        Self::new(what, Some(total), "{msg} {wide_bar} {percent}%")
    }

    pub fn bytes(what: &str, total: Option<u64>) -> Self {
        match total {
            Some(_) => Self::new(what, total, "{msg} {wide_bar} {bytes}/{total_bytes}"),
            None => Self::new(what, None, "{spinner} {msg} {bytes}"),
        }
    }

    /// For work whose length is unknown.
    pub fn waiting(what: &str) -> Self {
        Self::new(what, None, "{spinner} {msg} {elapsed}")
    }

    fn new(what: &str, total: Option<u64>, template: &str) -> Self {
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
        let bar = bar.with_style(style).with_message(crate::escape::printable(what).into_owned());
        let painter = io::stderr().is_terminal().then(|| paint(bar.clone())).flatten();
        Self { _painter: painter, bar }
    }
}

fn paint(bar: ProgressBar) -> Option<Worker> {
    let painter = Worker::spawn(move |sleep| {
        if sleep(PATIENCE) {
            let bar = SHOWN.add(bar);
            while sleep(TICK) {
                bar.tick();
            }
            bar.finish_and_clear();
        }
    });
    painter.ok()
}

/// Takes the bars off the terminal while something else is written there.
pub fn aside<T>(write: impl FnOnce() -> T) -> T {
    SHOWN.suspend(write)
}
