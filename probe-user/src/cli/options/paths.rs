//! The options that show the inside of each call.

use clap::{ArgGroup, Args};
use probe_compiler::paths::PathRequest;

#[derive(Args)]
#[command(next_help_heading = "Paths", group = ArgGroup::new("path").multiple(true).conflicts_with_all(["until", "outstanding"]))]
pub(super) struct PathArgs {
    /// Show the lines that each call ran
    #[arg(long, group = "path")]
    lines: bool,
    /// Show the functions that each call called, as a tree [default depth: 3]
    #[arg(long, group = "path", value_name = "DEPTH", num_args = 0..=1, require_equals = true, default_missing_value = "3", value_parser = clap::value_parser!(u32).range(1..=64))]
    calls: Option<u32>,
    /// Show the condition that made each failed call fail, and the values that it tested
    #[arg(long, group = "path")]
    why: bool,
    /// Probe these functions from the start, as targets of calls through pointers
    #[arg(long, value_name = "GLOB", requires = "path")]
    follow: Vec<String>,
    /// The most probes inside functions, for paths
    #[arg(
        long,
        value_name = "N",
        help_heading = "Limits",
        default_value_t = 4000,
        requires = "path"
    )]
    max_probes: usize,
    /// The most steps that a path keeps
    #[arg(long, value_name = "N", help_heading = "Limits", default_value_t = 512, requires = "path", value_parser = clap::value_parser!(u32).range(8..=4096))]
    max_path: u32,
}

impl PathArgs {
    pub(super) fn request(&self) -> Option<PathRequest> {
        let Self { lines, calls, why, max_probes, max_path, .. } = *self;
        (lines || why || calls.is_some()).then(|| PathRequest {
            lines,
            depth: calls.unwrap_or(0),
            why,
            follow: self.follow.clone(),
            max_probes,
            max_steps: max_path,
        })
    }
}
