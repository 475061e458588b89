//! Paths: the lines and calls inside a traced call, and why it failed.
//!
//! ```text
//! analysis   reads a function's code: its branches, its calls, and where its result comes from
//! probes     puts a probe on each step that matters. Each hit adds a row to the thread's log
//! replay     turns the rows of one call into lines, calls and a cause
//! ```
//!
//! A callee is probed at its call site, and lines are not probed at all: the branches taken imply them.

mod analysis;
mod probes;
mod replay;

pub use probes::Explorer;
pub(crate) use probes::RootLog;
pub use replay::Reading;

/// What to show of the inside of each call.
#[derive(Clone, Debug, Default)]
pub struct PathRequest {
    pub lines: bool,
    /// How many levels of calls.
    pub depth: u32,
    pub why: bool,
    /// Globs for the functions that calls through pointers may lead to.
    pub follow: Vec<String>,
    /// The most probes inside functions, for the whole run.
    pub max_probes: usize,
    /// The most steps that one call keeps.
    pub max_steps: u32,
}
