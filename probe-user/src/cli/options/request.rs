//! The options that say what `attach` and `explain` probe, and what they take there.

use std::path::PathBuf;

use clap::Args;
use probe_compiler::compile::{Request, StackSides, Unwind};
use probe_compiler::lang::probe_list::{ProbeSpec, parse_probe, read_probe_list};
use probe_compiler::places::Inlines;
use probe_compiler::values::Limits;
use probe_host::error::{Error, Result};
use probe_output::Format;

use super::paths::PathArgs;
use super::spans::SpanArgs;
use super::tables::TableArgs;
use super::{Choices, one_of};

const SIDES: Choices<StackSides> = &[
    ("kernel", "", StackSides::Kernel),
    ("user", "", StackSides::User),
    ("both", "", StackSides::Both),
];

const UNWINDERS: Choices<Unwind> = &[
    (
        "dwarf",
        "Needs no frame pointers, but sends a copy of the stack to bprobe for each hit",
        Unwind::Dwarf,
    ),
    ("fp", "By frame pointers, within the kernel", Unwind::Fp),
];

#[derive(clap::Args)]
pub(in crate::cli) struct UnwindArgs {
    /// How to follow user stacks
    #[arg(long, value_name = "METHOD", default_value = "dwarf", value_parser = one_of(UNWINDERS))]
    pub(in crate::cli) unwind: Unwind,
}

#[derive(Args)]
pub(in crate::cli) struct RequestArgs {
    /// Where: FUNC, FUNC%return, FUNC:N, FUNC:*, FILE:LINE, FILE:A-B, 0xADDRESS, a glob, provider:name, syscall:NAME, watch:EXPR, perf:EVENT or profile:HZ
    #[arg(value_name = "POINT", required_unless_present_any = ["probes", "probe_files"])]
    point: Option<String>,
    /// What to show: C expressions, such as `sk->sk_state` or `NAME=EXPR` [default: $params]
    #[arg(value_name = "EXPR")]
    exprs: Vec<String>,
    /// One more probe: '[-x PATH | -m NAME] POINT [EXPR]...'
    #[arg(short = 'e', long = "probe", value_name = "PROBE", allow_hyphen_values = true)]
    probes: Vec<String>,
    /// A file with a probe on each line; `-` is stdin
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    probe_files: Vec<PathBuf>,
    /// Only the hits for which EXPR is true
    #[arg(long = "if", value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<String>,
    /// Add call stacks; by default of the side that the probe is on
    #[arg(long, value_name = "SIDE", num_args = 0..=1, require_equals = true, value_parser = one_of(SIDES))]
    stack: Option<Option<StackSides>>,
    #[command(flatten)]
    stacks: UnwindArgs,
    /// Take inlined copies for a glob too
    #[arg(long, conflicts_with = "no_inlines")]
    inlines: bool,
    /// Leave out inlined copies
    #[arg(long)]
    no_inlines: bool,
    #[command(flatten)]
    tables: TableArgs,
    #[command(flatten)]
    spans: SpanArgs,
    #[command(flatten)]
    path: PathArgs,
    /// Cut strings and `:bytes` at N bytes
    #[arg(long, value_name = "N", help_heading = "Limits", default_value_t = Limits::default().max_string, value_parser = clap::value_parser!(u32).range(1..=32768))]
    max_string: u32,
    /// Cut arrays, slices and containers at N elements
    #[arg(long, value_name = "N", help_heading = "Limits", default_value_t = Limits::default().max_array, value_parser = clap::value_parser!(u32).range(1..=8192))]
    max_array: u32,
    /// Cut the containers of one hit at N bytes in all
    #[arg(long, value_name = "N", help_heading = "Limits", default_value_t = Limits::default().max_bytes, value_parser = clap::value_parser!(u32).range(16..=1 << 18))]
    max_bytes: u32,
    /// The most rows of a table, and the most open spans [default: 10240 and 262144, or fewer for wide rows]
    #[arg(long, value_name = "N", help_heading = "Limits", value_parser = clap::value_parser!(u32).range(1..=1 << 26))]
    max_keys: Option<u32>,
    /// The most sites of a run
    #[arg(long, value_name = "N", help_heading = "Limits", default_value_t = Limits::default().max_sites)]
    max_sites: usize,
}

impl RequestArgs {
    /// The request also has what the format needs, such as a flame graph's stacks and weights.
    pub(in crate::cli) fn request(&self, format: Format) -> Result<Request> {
        let draws_stacks = format.draws_stacks();
        let Self { max_string, max_array, max_bytes, max_sites, .. } = *self;
        let path = self.path.request();
        let asks_why = path.as_ref().is_some_and(|path| path.why);
        Ok(Request {
            probes: self.probe_specs()?,
            filter: self.filter.clone().or(asks_why.then(|| "$failed".to_owned())),
            stack: self.stack.or(draws_stacks.then_some(None)),
            unwind: self.stacks.unwind,
            inlines: match (self.inlines, self.no_inlines) {
                (true, _) => Inlines::Always,
                (_, true) => Inlines::Never,
                _ => Inlines::Default,
            },
            tables: self.tables.requests(format)?,
            keys: self.tables.keys(),
            times_calls: self.tables.latency,
            shows_details: format == Format::Text,
            needs_latency: format == Format::Timeline,
            path,
            limits: Limits { max_string, max_array, max_bytes, max_sites },
            max_keys: self.max_keys,
            spans: self.spans.request()?,
        })
    }

    fn probe_specs(&self) -> Result<Vec<ProbeSpec>> {
        let own = |point: &String| ProbeSpec::new(point, &self.exprs);
        let mut specs: Vec<ProbeSpec> = self.point.iter().map(own).collect();
        for probe in &self.probes {
            specs.push(parse_probe(probe)?);
        }
        for file in &self.probe_files {
            specs.extend(read_probe_list(file)?);
        }
        if specs.is_empty() {
            return Err(Error::request("the list has no probe")
                .hint("write one on each line: POINT [EXPR]..."));
        }
        Ok(specs.into_iter().map(ProbeSpec::with_point_split).collect())
    }
}
