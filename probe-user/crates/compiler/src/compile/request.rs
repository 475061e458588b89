//! What `attach` and `explain` are asked for.

use probe_common::aggregate::Kind;
use probe_common::plan::Side;

use crate::lang::probe_list::ProbeSpec;
use crate::paths::PathRequest;
use crate::places::{Inlines, Source, Spot};
use crate::values::Limits;

#[derive(Clone, Default)]
pub struct Request {
    pub probes: Vec<ProbeSpec>,
    pub filter: Option<String>,
    /// Without sides, the stacks are of the side that each probe is on.
    pub stack: Option<Option<StackSides>>,
    pub unwind: Unwind,
    pub inlines: Inlines,
    /// With any table, there are no events.
    pub tables: Vec<TableRequest>,
    /// The expressions that the tables' rows go by.
    pub keys: Vec<String>,
    /// Each point stands for its function's return, and several get a row each.
    pub times_calls: bool,
    /// The event of each call or span has its latency, whatever else it shows.
    pub needs_latency: bool,
    /// Events are for people, who want to see what a file's or a socket's pointer stands for.
    pub shows_details: bool,
    /// Each point stands for its function's return, and its events show the inside of the call.
    pub path: Option<PathRequest>,
    pub limits: Limits,
    pub max_keys: Option<u32>,
    pub spans: SpanRequest,
}

#[derive(Clone, Default)]
pub struct SpanRequest {
    /// The point that closes the spans which the probes open.
    pub until: Option<ProbeSpec>,
    /// What pairs the two. With none, it is the thread or the goroutine.
    pub keys: Vec<String>,
    /// As many as `keys`, for the closing point.
    pub until_keys: Vec<String>,
    /// The open spans are shown, and not the closed ones.
    pub outstanding: bool,
    /// Only hits inside this function count.
    pub within: Option<ProbeSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackSides {
    Kernel,
    User,
    Both,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unwind {
    /// Needs no frame pointers, but sends a copy of the stack to bprobe for each hit.
    #[default]
    Dwarf,
    /// By frame pointers, within the kernel.
    Fp,
}

/// One table that was asked for.
#[derive(Clone)]
pub struct TableRequest {
    pub kind: Kind,
    pub input: Option<String>,
}

impl Request {
    /// The values of an event for which the user has asked for `exprs`.
    pub(super) fn shown(&self, exprs: &[String], has_latency: bool) -> Vec<String> {
        let is_there = exprs.iter().any(|it| matches!(it.trim(), "$latency" | "latency"));
        let added = (self.needs_latency && has_latency && !is_there).then(|| "$latency".to_owned());
        exprs.iter().cloned().chain(added).collect()
    }

    /// Whether some site sends a copy of a user stack, for bprobe to unwind.
    pub(super) fn unwinds_any(&self, spots: &[&Spot]) -> bool {
        self.unwind == Unwind::Dwarf
            && spots.iter().any(|spot| self.stack_sides(spot).contains(&Side::User))
    }

    /// The sides whose stacks a site records, the kernel's first.
    pub(crate) fn stack_sides(&self, spot: &Spot) -> Vec<Side> {
        match self.stack {
            None => Vec::new(),
            Some(Some(StackSides::Both)) => vec![Side::Kernel, Side::User],
            Some(None) if spot.fires_on_both_sides() => vec![Side::Kernel, Side::User],
            Some(Some(StackSides::User)) => vec![Side::User],
            Some(None) if spot.is_in_user_space() => vec![Side::User],
            // The kernel's stack is the same at the end of each system call.
            Some(None) if matches!(spot.source, Source::Syscall(_)) => vec![Side::User],
            Some(_) => vec![Side::Kernel],
        }
    }
}
