//! The event loop of a trace that is attached, from its start record to its summary.

use std::future::pending;
use std::time::Duration;

use probe_backend::Backend;
use probe_host::error::counted;
use probe_host::notice;
use probe_host::progress::Progress;
use probe_host::sys::clock::now;
use probe_output::{Reason, Round, Start, losses};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep};

use super::endings::{ProcessEnd, Signals};
use super::overhead::OverheadLimit;
use super::pipeline::{Flow, Pipeline};
use super::sink::Sink;
use super::{Halt, HeldCommand, Options};
use crate::following::{Arrival, Follower};

/// Polling costs the traced program far less than a wake-up for each record would.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);
/// After a signal, a slow reader gets this long for the remaining events. If it then reads nothing
/// for as long again, the run ends without its summary.
const PATIENCE: Duration = Duration::from_secs(2);
/// The records of `begin` come first, but other probes may keep the buffer from ever running dry.
const OPENING_BATCHES: usize = 16;

pub(super) struct Trace<'a> {
    pub(super) backend: Box<dyn Backend + 'a>,
    pub(super) pipeline: Pipeline<'a>,
    pub(super) follower: Option<Follower<'a>>,
    pub(super) overhead_limit: Option<OverheadLimit>,
    pub(super) output: Output,
    pub(super) options: &'a Options,
    pub(super) command: Option<HeldCommand>,
    pub(super) command_end: ProcessEnd,
    pub(super) process_end: ProcessEnd,
}

impl Trace<'_> {
    /// Returns the exit status.
    pub(super) async fn run(mut self, start: &Start<'_>, greeting: &str) -> Result<u8, Halt> {
        self.backend.start()?;
        self.output.sink.begin()?;
        self.pipeline.printer.start(&mut self.output.sink.buffer, start);
        self.follow_files()?;
        self.output.flush().await?;
        notice::status(greeting);
        // After a Ctrl-C during the attach, COMMAND must not run.
        self.output.signals.pause(Duration::ZERO).await;
        let reason = if self.output.signals.has_arrived {
            Reason::Signal
        } else if let Some(reason) = self.open_script().await? {
            reason
        } else {
            self.command.iter_mut().for_each(HeldCommand::release);
            self.follow().await?
        };
        self.conclude(reason).await
    }

    /// Writes what `begin` has printed before COMMAND can print, and tells if the run is over.
    async fn open_script(&mut self) -> Result<Option<Reason>, Halt> {
        if !self.pipeline.is_script() {
            return Ok(None);
        }
        for _ in 0..OPENING_BATCHES {
            let flow = self.pipeline.drain(&mut *self.backend, &mut self.output.sink.buffer)?;
            self.output.flush().await?;
            if flow != Flow::Flood {
                break;
            }
        }
        let is_over = self.command.is_none() && self.pipeline.has_nothing_to_await();
        Ok(self.pipeline.ending().or(is_over.then_some(Reason::Exit)))
    }

    async fn follow(&mut self) -> Result<Reason, Halt> {
        let mut deadline = std::pin::pin!(sleep(self.options.duration.unwrap_or(Duration::MAX)));
        let mut ticks = self.options.interval.map(|period| {
            let mut ticks = interval_at(Instant::now() + period, period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            ticks
        });
        let (mut pause, mut is_due) = (SHORTEST_PAUSE, false);
        loop {
            let sink = &mut self.output.sink;
            // While the output is blocked, records wait in the kernel, which counts what it loses.
            if sink.has_room() {
                pause = match self.pipeline.drain(&mut *self.backend, &mut sink.buffer)? {
                    Flow::Flood => Duration::ZERO,
                    Flow::Some => SHORTEST_PAUSE,
                    Flow::Dry => (pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
                };
                if std::mem::take(&mut is_due) {
                    self.pipeline.list_open_spans(&mut *self.backend, &mut sink.buffer, None)?;
                    let round = Round::Interval { time: now() };
                    self.pipeline.print_tables(&mut *self.backend, &mut sink.buffer, round)?;
                }
            } else {
                self.pipeline.stand_by();
                sink.collect(LONGEST_PAUSE)?;
                pause = Duration::ZERO;
            }
            let has_room = sink.has_room();
            self.pipeline.answer_scrapes(&mut *self.backend, &mut sink.buffer, has_room)?;
            self.pipeline.gather_rows(&mut *self.backend)?;
            self.pipeline.forget_ended_processes(&mut *self.backend)?;
            self.pipeline.forget_sent_stacks(&mut *self.backend)?;
            sink.submit()?;
            sink.check_reader()?;
            if let Some(reason) = self.pipeline.ending() {
                return Ok(reason);
            }
            if let Some(limit) = &mut self.overhead_limit
                && limit.is_exceeded(&mut *self.backend)?
            {
                return Ok(Reason::Overhead);
            }
            self.pipeline.follow_paths(&mut *self.backend)?;
            self.follow_files()?;
            let ending = tokio::select! {
                biased;
                () = self.command_end.reached() => Some(Reason::Command),
                () = self.process_end.reached() => Some(Reason::Process),
                () = &mut deadline, if self.options.duration.is_some() => Some(Reason::Duration),
                () = next_tick(&mut ticks) => { is_due = true; None }
                () = self.output.signals.pause(pause) => None,
            };
            // Look for a pending signal. Ctrl-C at a terminal also ends COMMAND, and is then the real
            // reason. And with a very short interval, the tick would win the `select!` every time.
            if ending.is_some() || is_due {
                self.output.signals.pause(Duration::ZERO).await;
            }
            if let Some(reason) =
                self.output.signals.has_arrived.then_some(Reason::Signal).or(ending)
            {
                return Ok(reason);
            }
        }
    }

    fn follow_files(&mut self) -> Result<(), Halt> {
        let Some(follower) = &mut self.follower else { return Ok(()) };
        for Arrival { plan, sites } in follower.follow(&mut *self.backend)? {
            self.pipeline.decoder.extend(plan, sites);
            self.pipeline.printer.more_sites(&mut self.output.sink.buffer, sites);
        }
        self.pipeline.books.gaps = follower.gaps();
        Ok(())
    }

    async fn conclude(mut self, reason: Reason) -> Result<u8, Halt> {
        let stopped_at = now();
        self.pipeline.metrics = None;
        self.backend.stop()?;
        let scope = self.backend.scope();
        self.pipeline.books.gaps = self.follower.take().map_or(0, |it| it.conclude(scope));
        self.drain_all().await?;
        self.backend.finish()?;
        self.pipeline.is_finishing = true;
        self.drain_all().await?;

        let outcome = self.command.take_if(|_| reason == Reason::Command).map(HeldCommand::wait);
        let command_status =
            outcome.clone().map(|it| it.unwrap_or_else(|error| error.exit_status()));
        let round = match self.options.interval {
            Some(_) => Round::LastInterval { time: now() },
            None => Round::WholeRun,
        };
        let Self { mut backend, mut pipeline, mut output, .. } = self;
        let out = &mut output.sink.buffer;
        let progress = Progress::waiting("reading the tables");
        pipeline.conclude_spans(&mut *backend, out, stopped_at)?;
        pipeline.print_tables(&mut *backend, out, round)?;
        let summary = pipeline.print_summary(&mut *backend, out, reason, command_status)?;
        let unprintable = pipeline.printer.finish(out);
        drop(progress);
        // The probes don't wait for a slow reader.
        output.sink.submit()?;
        let progress = Progress::waiting("detaching");
        drop((backend, progress));
        output.flush().await?;

        pipeline.books.warnings(&summary).into_iter().chain(unprintable).for_each(notice::warn);
        // With `--outstanding`, the output itself is the unfinished spans.
        let is_told = pipeline.is_listing() && summary.unfinished == summary.hits;
        let unfinished = losses::of_unfinished(summary.unfinished, summary.spans.is_some());
        unfinished.filter(|_| !is_told).into_iter().for_each(notice::note);
        if summary.missed.is_none() && pipeline.books.gaps == 0 {
            notice::note(losses::UNCOUNTED_MISSES);
        }
        outcome.transpose()?;
        let draws_stacks = self.options.format.draws_stacks();
        let is_script = pipeline.is_script();
        if summary.hits == 0 && !is_script && (pipeline.is_stream() || draws_stacks) {
            notice::note(match summary.spans {
                Some(_) if pipeline.is_listing() => {
                    "no span was open, or none within the scope and the filter"
                }
                Some(_) => "no span closed, or none within the scope and the filter",
                None => "no probe was hit, or none within the scope and the filter",
            });
        } else if let Some(file) = self.options.file.as_deref() {
            let amount = match pipeline.is_stream() {
                _ if is_script => "the script's output".to_owned(),
                _ if draws_stacks => format!("the stacks of {}", counted(summary.hits, "hit")),
                true => counted(summary.events, "event"),
                false => format!("the tables of {}", counted(summary.hits, "hit")),
            };
            notice::status(format_args!("wrote {amount} to {}", file.display()));
        }
        Ok(pipeline.exit_status.or(pipeline.marked_exit).or(command_status).unwrap_or(0))
    }

    async fn drain_all(&mut self) -> Result<(), Halt> {
        loop {
            while !self.output.sink.has_room() && !self.output.is_out_of_patience() {
                self.output.wait().await?;
            }
            self.pipeline.abandons_events = self.output.is_out_of_patience();
            let flow = self.pipeline.drain(&mut *self.backend, &mut self.output.sink.buffer)?;
            self.output.sink.submit()?;
            if flow == Flow::Dry {
                return Ok(());
            }
        }
    }
}

/// The sink, with the signals that bound how long it is waited for.
pub(super) struct Output {
    sink: Sink,
    signals: Signals,
    /// The time spent waiting for a reader since a signal came, and since it last took anything.
    waited: Duration,
    stalled: Duration,
}

impl Output {
    pub(super) fn new(sink: Sink, signals: Signals) -> Self {
        Self { sink, signals, waited: Duration::ZERO, stalled: Duration::ZERO }
    }

    fn is_out_of_patience(&self) -> bool {
        self.waited >= PATIENCE
    }

    async fn flush(&mut self) -> Result<(), Halt> {
        self.sink.submit()?;
        while !self.sink.is_flushed() {
            if self.stalled >= PATIENCE {
                return Err(Halt::OutputStalled(self.sink.name().to_owned()));
            }
            self.wait().await?;
        }
        Ok(())
    }

    /// Gives the writer a moment.
    async fn wait(&mut self) -> Result<(), Halt> {
        let (began, backlog) = (Instant::now(), self.sink.backlog());
        self.sink.collect(LONGEST_PAUSE)?;
        self.signals.pause(Duration::ZERO).await;
        if self.signals.has_arrived && self.sink.has_reader() {
            let spent = began.elapsed();
            self.waited += spent;
            let has_moved = self.sink.backlog() < backlog;
            self.stalled = if has_moved { Duration::ZERO } else { self.stalled + spent };
        }
        Ok(())
    }
}

async fn next_tick(ticks: &mut Option<Interval>) {
    match ticks {
        Some(ticks) => _ = ticks.tick().await,
        None => pending().await,
    }
}
