//! `bprobe attach`.

use std::ffi::OsString;

use clap::{Args, ValueHint};
use probe_compiler::compile::{CompileOptions, Compiled, Earlier, compile};
use probe_compiler::places::Targets;
use probe_host::error::{Error, Result};

use super::launch::Launch;
use super::options::RequestArgs;

#[derive(Args)]
pub(super) struct Attach {
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    pub(super) launch: Launch,
    /// After `--`: a command to start once all is attached, and to trace with its descendants
    #[arg(last = true, value_name = "COMMAND", value_hint = ValueHint::CommandWithArguments)]
    pub(super) command: Vec<OsString>,
}

impl Attach {
    pub(super) fn compile(&self, targets: &Targets, earlier: Earlier) -> Result<Compiled> {
        let session = &self.launch.session;
        let options = CompileOptions {
            has_intervals: session.interval.is_some(),
            has_metrics: session.metrics.listen.is_some(),
            keep_going: session.keep_going,
            earlier,
        };
        let request = self.request.request(session.output.format())?;
        let compiled = compile(&request, targets, options)?;
        let has_tables = !compiled.plan.aggregates.is_empty();
        if has_tables && session.max_events.is_some() {
            return Err(Error::request("-n counts events, and tables take their place")
                .hint("end the run with -d TIME, or keep the largest rows with --top N"));
        }
        let repeats_nothing = options.has_intervals && !request.spans.outstanding;
        if !has_tables && (repeats_nothing || session.top.is_some()) {
            return Err(Error::request("-i and --top are for tables")
                .hint("add one, such as --count or --hist EXPR"));
        }
        if options.has_metrics && request.spans.outstanding {
            return Err(Error::request(
                "--listen adds up hits, and --outstanding lists the same spans again and again",
            )
            .hint("leave out --outstanding to measure the spans that close"));
        }
        Ok(compiled)
    }

    pub(super) fn run(self) -> Result<u8> {
        self.launch.session.output.refuse_terminal()?;
        let options = self.launch.session.options();
        self.launch
            .run(&self.command, &options, |targets, _, earlier| self.compile(targets, earlier))
    }
}
