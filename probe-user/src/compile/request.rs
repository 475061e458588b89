//! What `attach` and `explain` are asked for.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use probe_common::aggregate::{Kind, linear_steps};
use probe_common::plan::Side;

use crate::error::{Error, Result};
use crate::lang::ast::{self, ExprKind, Unary};
use crate::lang::parser::{parse_argument, split_list};
use crate::lang::probe_list::{ProbeSpec, parse_probe, read_probe_list};
use crate::places::{Inlines, Spot};
use crate::site_info::SiteKind;
use crate::values::Limits;

const MAX_LINEAR_BUCKETS: u64 = 2000;

#[derive(Args, Clone, Debug)]
pub(crate) struct Request {
    /// Where: FUNC, FUNC%return, FUNC:N, FILE:LINE, 0xADDRESS, a glob, provider:name or profile:HZ
    #[arg(value_name = "POINT", required_unless_present_any = ["probes", "probe_files"])]
    pub(crate) point: Option<String>,
    /// What to show: C expressions, such as `sk->sk_state` or `NAME=EXPR` [default: $params]
    #[arg(value_name = "EXPR")]
    pub(crate) exprs: Vec<String>,
    /// One more probe: '[-x PATH | -m NAME] POINT [EXPR]...'
    #[arg(short = 'e', long = "probe", value_name = "PROBE", allow_hyphen_values = true)]
    pub(crate) probes: Vec<String>,
    /// A file with a probe on each line; `-` is stdin
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    pub(crate) probe_files: Vec<PathBuf>,
    /// Only the hits for which EXPR is true
    #[arg(long = "if", value_name = "EXPR", allow_hyphen_values = true)]
    pub(crate) filter: Option<String>,
    /// Add call stacks; by default of the side that the probe is on
    #[arg(long, value_name = "SIDE", num_args = 0..=1, require_equals = true)]
    pub(crate) stack: Option<Option<StackSides>>,
    /// How to follow user stacks
    #[arg(long, value_name = "METHOD", default_value = "dwarf")]
    pub(crate) unwind: Unwind,
    /// Take inlined copies for a glob too
    #[arg(long, conflicts_with = "no_inlines")]
    pub(crate) inlines: bool,
    /// Leave out inlined copies
    #[arg(long)]
    pub(crate) no_inlines: bool,
    #[command(flatten)]
    pub(crate) tables: TableOptions,
    #[command(flatten, next_help_heading = "Limits")]
    pub(crate) limits: Limits,
    /// The most rows of a table [default: 10240, or fewer for very wide rows]
    #[arg(long, value_name = "N", help_heading = "Limits", value_parser = clap::value_parser!(u32).range(1..=1 << 26))]
    pub(crate) max_keys: Option<u32>,
    /// The most sites of a run
    #[arg(long, value_name = "N", help_heading = "Limits", default_value_t = 100_000)]
    pub(crate) max_sites: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum StackSides {
    Kernel,
    User,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Unwind {
    /// Needs no frame pointers, but sends a copy of the stack to bprobe for each hit
    Dwarf,
    /// By frame pointers, within the kernel
    Fp,
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Tables, in place of events")]
pub(crate) struct TableOptions {
    /// Count the hits
    #[arg(long)]
    pub(crate) count: bool,
    /// Add up a value
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    pub(crate) sum: Vec<String>,
    /// A value's count, sum, minimum, mean and maximum
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    pub(crate) stats: Vec<String>,
    /// A histogram in powers of two
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    pub(crate) hist: Vec<String>,
    /// A histogram in equal steps
    #[arg(long, value_name = "EXPR,MIN,MAX,STEP", allow_hyphen_values = true)]
    pub(crate) lhist: Vec<String>,
    /// A value's median and its 90th, 99th and 99.9th percentile, within 2%
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    pub(crate) quantiles: Vec<String>,
    /// A histogram of how long the function takes; for several functions, one each
    #[arg(long)]
    pub(crate) latency: bool,
    /// One row for each combination of these values; alone, it implies --count
    #[arg(long, value_name = "EXPR,...", allow_hyphen_values = true)]
    pub(crate) by: Vec<String>,
}

/// One table that was asked for.
#[derive(Clone)]
pub(crate) struct Wanted {
    pub(crate) kind: Kind,
    pub(crate) input: Option<String>,
}

impl Request {
    pub(crate) fn probe_specs(&self) -> Result<Vec<ProbeSpec>> {
        let own = |point: &String| ProbeSpec {
            binary: None,
            module: None,
            name: None,
            point: point.clone(),
            exprs: self.exprs.clone(),
            origin: None,
        };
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

    /// The sides whose stacks a site records, the kernel's first.
    pub(crate) fn stack_sides(&self, spot: &Spot) -> Vec<Side> {
        match self.stack {
            None => Vec::new(),
            Some(Some(StackSides::Both)) => vec![Side::Kernel, Side::User],
            Some(None) if spot.kind == SiteKind::Timer => vec![Side::Kernel, Side::User],
            Some(Some(StackSides::User)) => vec![Side::User],
            Some(None) if spot.is_in_user_space() => vec![Side::User],
            Some(_) => vec![Side::Kernel],
        }
    }

    pub(crate) fn inlines(&self) -> Inlines {
        match (self.inlines, self.no_inlines) {
            (true, _) => Inlines::Always,
            (_, true) => Inlines::Never,
            _ => Inlines::Default,
        }
    }
}

impl TableOptions {
    pub(crate) fn keys(&self) -> Vec<String> {
        self.by.iter().flat_map(|list| split_list(list)).map(String::from).collect()
    }

    pub(crate) fn wanted(&self) -> Result<Vec<Wanted>> {
        let of = |kind, inputs: &[String]| {
            inputs
                .iter()
                .map(|input| Wanted { kind, input: Some(input.clone()) })
                .collect::<Vec<_>>()
        };
        let linear: Vec<Wanted> =
            self.lhist.iter().map(|text| linear(text)).collect::<Result<_>>()?;
        let mut wanted = [
            of(Kind::Sum, &self.sum),
            of(Kind::Stats, &self.stats),
            of(Kind::Quantiles, &self.quantiles),
            of(Kind::Hist, &self.hist),
            linear,
        ]
        .concat();
        wanted.extend(
            self.latency.then(|| Wanted { kind: Kind::Hist, input: Some("$latency".into()) }),
        );
        if self.count || (wanted.is_empty() && !self.by.is_empty()) {
            wanted.insert(0, Wanted { kind: Kind::Count, input: None });
        }
        Ok(wanted)
    }
}

fn linear(text: &str) -> Result<Wanted> {
    let wrong = |why: &str| {
        Error::request(format!("--lhist {text}: {why}"))
            .hint("write EXPR,MIN,MAX,STEP, as in `size,0,1000,100` or `$latency,0,10ms,1ms`")
    };
    let [input, min, max, step] = split_list(text)[..] else {
        return Err(wrong("it takes four parts"));
    };
    let number = |text| {
        parse_argument(text, &|_| false)
            .ok()
            .and_then(|parsed| literal(&parsed.expr))
            .ok_or_else(|| wrong(&format!("`{text}` is no integer")))
    };
    let (min, max, step) = (number(min)?, number(max)?, number(step)?);
    if min >= max || step <= 0 {
        return Err(wrong("MIN must be below MAX, and STEP above 0"));
    }
    if linear_steps(min, max, step.cast_unsigned()) > MAX_LINEAR_BUCKETS {
        return Err(wrong(&format!("that is more than {MAX_LINEAR_BUCKETS} buckets")));
    }
    Ok(Wanted {
        kind: Kind::LinearHist { min, max, step: step.cast_unsigned() },
        input: Some(input.into()),
    })
}

fn literal(expr: &ast::Expr) -> Option<i64> {
    match &expr.kind {
        ExprKind::Integer { value, .. } => i64::try_from(*value).ok(),
        ExprKind::Unary(Unary::Negate, inner) => literal(inner)?.checked_neg(),
        _ => None,
    }
}
