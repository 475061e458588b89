//! The options that ask for tables in place of events.

use clap::Args;
use probe_common::aggregate::Kind;
use probe_compiler::compile::TableRequest;
use probe_compiler::lang::ast::{self, ExprKind, Unary};
use probe_compiler::lang::parser::{parse_argument, split_list};
use probe_host::error::{Error, Result};
use probe_output::Format;

const MAX_LINEAR_BUCKETS: u64 = 2000;

#[derive(Args)]
#[command(next_help_heading = "Tables, in place of events")]
pub(in crate::cli) struct TableArgs {
    /// Count the hits
    #[arg(long)]
    pub(in crate::cli) count: bool,
    /// Add up a value
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    sum: Vec<String>,
    /// A value's count, sum, minimum, mean and maximum
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    stats: Vec<String>,
    /// A histogram in powers of two
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    hist: Vec<String>,
    /// A histogram in equal steps
    #[arg(long, value_name = "EXPR,MIN,MAX,STEP", allow_hyphen_values = true)]
    lhist: Vec<String>,
    /// A value's median and its 90th, 99th and 99.9th percentile, within 2%
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    quantiles: Vec<String>,
    /// A histogram of how long the function or the span takes; for several functions, one each
    #[arg(long)]
    pub(in crate::cli) latency: bool,
    /// One row for each combination of these values; alone, it implies --count
    #[arg(long, value_name = "EXPR,...", allow_hyphen_values = true)]
    by: Vec<String>,
}

impl TableArgs {
    pub(in crate::cli) fn keys(&self) -> Vec<String> {
        self.by.iter().flat_map(|list| split_list(list)).map(String::from).collect()
    }

    /// For a format that draws stacks, the hits are counted unless something is summed.
    pub(in crate::cli) fn requests(&self, format: Format) -> Result<Vec<TableRequest>> {
        let of = |kind, inputs: &[String]| {
            inputs
                .iter()
                .map(|input| TableRequest { kind, input: Some(input.clone()) })
                .collect::<Vec<_>>()
        };
        let linear: Vec<TableRequest> =
            self.lhist.iter().map(|text| linear(text)).collect::<Result<_>>()?;
        let mut wanted = [
            of(Kind::Sum, &self.sum),
            of(Kind::Stats, &self.stats),
            of(Kind::Quantiles, &self.quantiles),
            of(Kind::Hist, &self.hist),
            linear,
        ]
        .concat();
        // A profile has no place for a histogram.
        let kind = if format == Format::Pprof { Kind::Sum } else { Kind::Hist };
        wanted.extend(self.latency.then(|| TableRequest { kind, input: Some("$latency".into()) }));
        let is_weight = format.draws_stacks() && self.sum.is_empty();
        if self.count || is_weight || (wanted.is_empty() && !self.by.is_empty()) {
            wanted.insert(0, TableRequest { kind: Kind::Count, input: None });
        }
        if format == Format::Timeline && !wanted.is_empty() {
            return Err(Error::request("a timeline shows events, and tables take their place")
                .hint("leave out the table options, or write the tables with --format csv"));
        }
        Ok(wanted)
    }
}

fn linear(text: &str) -> Result<TableRequest> {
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
    let kind = Kind::linear(number(min)?, number(max)?, number(step)?, MAX_LINEAR_BUCKETS);
    let rule = format!(
        "MIN must be below MAX, STEP above 0, and the buckets at most {MAX_LINEAR_BUCKETS}"
    );
    Ok(TableRequest { kind: kind.ok_or_else(|| wrong(&rule))?, input: Some(input.into()) })
}

fn literal(expr: &ast::Expr) -> Option<i64> {
    match &expr.kind {
        ExprKind::Integer { value, .. } => i64::try_from(*value).ok(),
        ExprKind::Unary(Unary::Negate, inner) => literal(inner)?.checked_neg(),
        _ => None,
    }
}
