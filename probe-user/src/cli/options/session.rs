//! The options that say how long a trace runs and where its output goes.

use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use probe_host::error::{Error, Result};
use probe_output::Format;

use super::metrics::MetricsArgs;
use super::{FORMATS, one_of};
use crate::session::Options;

/// Far beyond any trace, and far from overflowing a clock.
const LONGEST_TIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(clap::Args)]
pub(in crate::cli) struct SessionArgs {
    /// End after N events
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(in crate::cli) max_events: Option<u64>,

    /// End after TIME, such as 10s, 500ms or 2m; a bare number is seconds
    #[arg(short, long, value_name = "TIME", value_parser = parse_time)]
    pub(in crate::cli) duration: Option<Duration>,

    /// End once the probes cost more than this share of the traced CPU time
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    max_overhead: Option<f64>,

    /// Print and reset the tables every TIME
    #[arg(short, long, value_name = "TIME", value_parser = parse_interval)]
    pub(in crate::cli) interval: Option<Duration>,

    /// Show only each table's N largest rows; of durations, the slowest
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub(in crate::cli) top: Option<usize>,

    #[command(flatten)]
    pub(in crate::cli) output: OutputArgs,

    /// Go on without the points that have no live site, as long as one point works
    #[arg(long)]
    pub(in crate::cli) keep_going: bool,

    #[command(flatten)]
    pub(in crate::cli) metrics: MetricsArgs,
}

impl SessionArgs {
    pub(in crate::cli) fn options(&self) -> Options {
        let Self { max_events, duration, interval, top, keep_going, .. } = *self;
        let (format, file) = (self.output.format(), self.output.file().map(Path::to_owned));
        Options {
            max_events,
            duration,
            interval,
            top,
            format,
            file,
            keep_going,
            max_overhead: self.max_overhead,
            metrics: self.metrics.endpoint(),
            ..Options::default()
        }
    }
}

#[derive(clap::Args)]
pub(in crate::cli) struct OutputArgs {
    /// The output's format [default: by the suffix of -o, else text]
    #[arg(long, value_parser = one_of(FORMATS))]
    pub(in crate::cli) format: Option<Format>,
    /// Write to FILE in place of stdout; the suffixes .jsonl, .csv, .trace, .pprof, .pb.gz, .folded and .svg select a format
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl OutputArgs {
    pub(in crate::cli) fn format(&self) -> Format {
        self.format.or_else(|| Format::of_file(self.file()?)).unwrap_or(Format::Text)
    }

    pub(in crate::cli) fn refuse_terminal(&self) -> Result<()> {
        if self.format() == Format::Pprof && self.file().is_none() && stdout().is_terminal() {
            return Err(Error::request("a profile is binary, and stdout is a terminal")
                .hint("write it to a file with -o FILE.pb.gz"));
        }
        Ok(())
    }

    /// COMMAND's lines may mix with text, but would break any other format.
    pub(in crate::cli) fn command_stdout_goes_to_stderr(&self) -> bool {
        self.file().is_none() && self.format() != Format::Text
    }

    /// `None` for stdout.
    pub(in crate::cli) fn file(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| *path != Path::new("-"))
    }
}

fn parse_time(text: &str) -> Result<Duration, String> {
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| *time <= LONGEST_TIME)
        .ok_or_else(|| "expected a time such as 10s, 500ms or 1.5, of at most ten years".to_owned())
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse().ok();
    percent
        .filter(|it| 0.0 < *it && *it < 100.0)
        .ok_or("expected a percentage above 0 and below 100")
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    Some(parse_time(text)?)
        .filter(|time| *time >= Duration::from_millis(1))
        .ok_or_else(|| "the shortest interval is 1ms".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_a_unit_or_are_seconds() {
        let millis = |text| parse_time(text).ok().map(|time| time.as_millis());
        let good = ["10s", "500ms", "1.5", "2m", "0.25s", "3"];
        assert_eq!(good.map(millis), [10_000, 500, 1500, 120_000, 250, 3000].map(Some));
        assert_eq!(["", "-1", "nan", "1e30", "5 parsecs"].map(millis), [None; 5]);
        assert!(parse_interval("0").is_err());
    }

    #[test]
    fn a_suffix_sets_the_default_format() {
        let choice = |format, file: Option<&str>| {
            let options = OutputArgs { format, output: file.map(Into::into) };
            (options.format(), options.command_stdout_goes_to_stderr())
        };
        assert_eq!(choice(None, None), (Format::Text, false));
        assert_eq!(choice(None, Some("a b.jsonl")), (Format::Json, false));
        assert_eq!(choice(Some(Format::Text), Some("a.jsonl")), (Format::Text, false));
        assert_eq!(choice(Some(Format::Json), Some("-")), (Format::Json, true));
    }
}
