//! The options that pair two points, or keep to the inside of a function.

use clap::Args;
use probe_compiler::compile::SpanRequest;
use probe_compiler::lang::parser::split_list;
use probe_compiler::lang::probe_list::{ProbeSpec, parse_probe};
use probe_host::error::{Error, Result, counted};

#[derive(Args)]
#[command(next_help_heading = "Spans")]
pub(super) struct SpanArgs {
    /// Show a hit once '[-x PATH | -m NAME] POINT2' closes it; `@end(EXPR)` is taken there
    #[arg(long, value_name = "POINT2", allow_hyphen_values = true)]
    until: Option<String>,
    /// What pairs POINT with POINT2 [default: the thread, or the goroutine]
    #[arg(long, value_name = "EXPR,...", allow_hyphen_values = true, requires = "until")]
    key: Vec<String>,
    /// The key at POINT2, where it differs from --key
    #[arg(long, value_name = "EXPR,...", allow_hyphen_values = true, requires = "key")]
    until_key: Vec<String>,
    /// Show the spans or calls that are still open at the end, and at each -i
    #[arg(long)]
    outstanding: bool,
    /// Only the hits of a thread that is inside '[-x PATH | -m NAME] FUNC'
    #[arg(long, value_name = "FUNC", allow_hyphen_values = true)]
    within: Option<String>,
}

impl SpanArgs {
    pub(super) fn request(&self) -> Result<SpanRequest> {
        let split = |lists: &[String]| {
            Vec::from_iter(lists.iter().flat_map(|list| split_list(list)).map(String::from))
        };
        let keys = split(&self.key);
        let until_keys =
            if self.until_key.is_empty() { keys.clone() } else { split(&self.until_key) };
        if keys.len() != until_keys.len() {
            let parts = counted(keys.len() as u64, "part");
            let message = format!("--key has {parts}, and --until-key has {}", until_keys.len());
            return Err(Error::request(message).hint("give the same parts, in the same order"));
        }
        Ok(SpanRequest {
            until: self.until.as_deref().map(|text| point_of("--until", text)).transpose()?,
            keys,
            until_keys,
            outstanding: self.outstanding,
            within: self.within.as_deref().map(|text| point_of("--within", text)).transpose()?,
        })
    }
}

/// Only a point that comes after a target is split as a shell would, since others may have quotes
/// and spaces of their own.
fn point_of(option: &str, text: &str) -> Result<ProbeSpec> {
    let spec = match text.trim_start().starts_with('-') {
        true => parse_probe(text)?,
        false => ProbeSpec::new(text, &[]),
    };
    let spec = spec.with_point_split();
    match spec.exprs.first() {
        None => Ok(spec),
        Some(expr) => Err(Error::request(format!("{option} takes only a point, and not `{expr}`"))
            .hint(
                "EXPRs go after POINT, where `@end(EXPR)` takes a value at the point of --until",
            )),
    }
}
