//! One run of a plan: attach, start COMMAND, move records to the output, and end with balanced books.

mod actions;
mod books;
mod command;
mod descendants;
mod endings;
mod metrics;
mod open_spans;
mod overhead;
mod paths;
mod pipeline;
mod refusals;
mod shell;
mod sink;
mod tables;
#[cfg(test)]
mod tests;
mod trace;

pub(crate) use command::{HeldCommand, not_found};
use endings::{ProcessEnd, Signals};
use jiff::tz::TimeZone;
use metrics::Metrics;
pub(crate) use metrics::{Endpoint, Listener};
use overhead::OverheadLimit;
pub(crate) use paths::Paths;
use pipeline::Pipeline;
use probe_backend::Backend;
use probe_binary::debuginfo::kernel;
use probe_common::plan::Plan;
use probe_common::site_info::SiteInfo;
use probe_common::stack::Symbolizer;
use probe_host::error::{Doing, Error, Result, counted};
use probe_host::notice;
use probe_host::progress::Progress;
use probe_host::sys::{clock, interrupt, status};
use probe_output::{Decoder, Renderer, Start};
use sink::Sink;
use trace::{Output, Trace};

use crate::following::Follower;

/// How long a trace runs, and where its output goes.
#[derive(Default)]
pub(crate) struct Options {
    pub(crate) max_events: Option<u64>,
    pub(crate) duration: Option<std::time::Duration>,
    /// The tables are printed and reset so often.
    pub(crate) interval: Option<std::time::Duration>,
    /// Only so many rows of each table are shown.
    pub(crate) top: Option<usize>,
    pub(crate) format: probe_output::Format,
    /// `None` for stdout.
    pub(crate) file: Option<std::path::PathBuf>,
    /// A point that has no live site is left out.
    pub(crate) keep_going: bool,
    /// A script's maps are not printed at the end.
    pub(crate) hides_maps: bool,
    pub(crate) hides_zero_rows: bool,
    pub(crate) hides_refusals: bool,
    /// The run ends once all is attached, before any probe fires.
    pub(crate) only_checks: bool,
    pub(crate) metrics: Option<Endpoint>,
    /// In percent of the traced CPU time.
    pub(crate) max_overhead: Option<f64>,
}

pub(crate) struct Run<'a, A> {
    pub(crate) plan: &'a Plan,
    /// In the order of their ids.
    pub(crate) sites: Vec<SiteInfo>,
    pub(crate) options: &'a Options,
    pub(crate) command: Option<HeldCommand>,
    /// The port of [`Options::metrics`].
    pub(crate) listener: Option<Listener<'a>>,
    /// The run ends with the last of these processes.
    pub(crate) watched_pids: Vec<u32>,
    /// The most rows of an aggregate that lives in user space.
    pub(crate) max_keys: u32,
    pub(crate) open_backend: A,
    pub(crate) symbolizer: &'a mut dyn Symbolizer,
    pub(crate) paths: Option<Paths<'a>>,
    pub(crate) follower: Option<Follower<'a>>,
}

/// Why a run stops short of its summary.
enum Halt {
    OutputClosed,
    /// The reader of this output took nothing for a while after a signal.
    OutputStalled(String),
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Traces until something ends the run, and returns the exit status.
pub(crate) fn run<'b, A>(run: Run<'_, A>) -> Result<u8>
where
    A: FnOnce() -> Result<Box<dyn Backend + 'b>>,
{
    let Run {
        plan,
        mut sites,
        options,
        command,
        listener,
        watched_pids,
        max_keys,
        open_backend,
        symbolizer,
        mut paths,
        follower,
    } = run;
    listener.iter().try_for_each(|_| Listener::check(plan))?;
    let overhead_limit = options.max_overhead.map(|it| OverheadLimit::new(it, plan)).transpose()?;
    if plan.names_containers {
        probe_host::containers::keep_learning_names()?;
    }
    // Opening a FIFO waits for its reader, so until then Ctrl-C keeps its usual effect.
    let sink = Sink::open(options.file.as_deref())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.doing(|| "set up the event loop")?;
    let (signals, command_end, process_end) = {
        let _context = runtime.enter();
        let end_of =
            |it: &HeldCommand| ProcessEnd::when_readable(it.end_signal().try_clone_to_owned());
        (
            Signals::install()?,
            command.as_ref().map(end_of).transpose()?.unwrap_or_default(),
            ProcessEnd::of_all(&watched_pids)?,
        )
    };
    interrupt::defer();

    let progress =
        Progress::waiting(&format!("attaching to {}", counted(sites.len() as u64, "site")));
    let mut backend = open_backend()?;
    let refused = backend.add_sites(plan)?;
    drop(progress);
    let warnings = refusals::review(&mut sites, &refused, options.keep_going)?;
    if !options.hides_refusals {
        warnings.into_iter().for_each(notice::warn);
    }
    paths.iter_mut().for_each(|paths| paths.attached(&refused, 0));
    let inside = paths.as_ref().map(Paths::describe).unwrap_or_default();
    let live = counted(sites.iter().filter(|site| site.error.is_none()).count() as u64, "site");
    if options.only_checks {
        notice::status(format_args!("the script attaches to {live} through {}", backend.name()));
        return Ok(0);
    }

    let machine = rustix::system::uname();
    let start = Start {
        backend: backend.name(),
        kernel: &kernel::release(),
        host: Some(&machine.nodename().to_string_lossy()),
        architecture: Some(&machine.machine().to_string_lossy()),
        command_line: &Vec::from_iter(std::env::args_os().map(|it| it.display().to_string())),
        outstanding: plan.open_spans.as_ref().is_some_and(|spans| spans.listing.is_some()),
        aggregates: &plan.aggregates,
        realtime_offset: clock::realtime_offset(),
        sites: &sites,
    };
    let printer =
        options.format.under(plan.convention).printer(sink.screen(), start.realtime_offset);
    let renderer = Renderer::new(TimeZone::system(), start.realtime_offset);
    let decoder = Decoder::new(plan, &sites, symbolizer, renderer);
    let mut pipeline = Pipeline::new(plan, options, decoder, printer, max_keys as usize, paths);
    pipeline.metrics = listener.map(|it| Metrics::serve(it, plan)).transpose()?;
    // This line tells people and scripts that every probe is live.
    let greeting = if command.is_none() && pipeline.has_nothing_to_await() {
        format!("attached only to probes that run once, through {}", start.backend)
    } else {
        let endings = describe_endings(options, command.is_some(), &watched_pids);
        format!("attached to {live}{inside} through {}; ends {endings}", start.backend)
    };
    let output = Output::new(sink, signals);
    let trace = Trace {
        backend,
        overhead_limit,
        pipeline,
        follower,
        output,
        options,
        command,
        command_end,
        process_end,
    };
    let has_uprobes = plan.sites.iter().any(|site| site.trigger.in_user_space());
    let probed = if has_uprobes { &watched_pids[..] } else { &[] };
    let has_warned = warn_of_debugger(probed);
    let outcome = runtime.block_on(trace.run(&start, &greeting));
    if !has_warned {
        warn_of_debugger(probed);
    }
    match outcome {
        Ok(status) => Ok(status),
        Err(Halt::OutputClosed) => Ok(0),
        // Where stderr leads to the same reader, a message would hang too.
        Err(Halt::OutputStalled(_)) if !sink::stderr_has_room() => Ok(1),
        Err(Halt::OutputStalled(name)) => {
            Err(Error::system(format!("nothing reads {name}, so the trace's end was not written"))
                .hint("-o FILE records without waiting for a reader"))
        }
        Err(Halt::Failed(error)) => Err(error),
    }
}

/// A debugger takes a uprobe's breakpoint for the program's own byte, and writes it back when it
/// removes its own. The kernel gives no way to prevent that. Tells whether there is a debugger.
fn warn_of_debugger(pids: &[u32]) -> bool {
    let debugger =
        pids.iter().filter_map(|pid| status::number_of(*pid, "TracerPid:")).find(|it| *it != 0);
    debugger.inspect(|debugger| {
        notice::warn(format_args!(
            "process {debugger} debugs the traced process; a breakpoint that it sets on a probed \
             instruction won't stop it, and unless deleted before bprobe ends, kills it with SIGTRAP"
        ))
    }).is_some()
}

fn describe_endings(options: &Options, has_command: bool, pids: &[u32]) -> String {
    let endings = [
        has_command.then(|| "with the command".to_owned()),
        match pids {
            [] => None,
            [pid] => Some(format!("with process {pid}")),
            _ => Some(format!("with the last of {} processes", pids.len())),
        },
        options.duration.map(|time| format!("after {}", humantime::format_duration(time))),
        options.max_events.map(|count| format!("after {}", counted(count, "event"))),
        options.max_overhead.map(|percent| format!("above {percent}% of overhead")),
        Some("on Ctrl-C".to_owned()),
    ];
    Vec::from_iter(endings.into_iter().flatten()).join(" or ")
}
