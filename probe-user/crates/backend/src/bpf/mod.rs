//! The BPF back end: handlers run in the kernel, as programs that are generated for this run.

mod attach;
mod events;
mod features;
mod kprobes;
mod links;
mod loader;
mod multi;
mod runs;
mod store;
mod target;
#[cfg(test)]
mod tests;
mod timers;
mod uprobes;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
pub(crate) use features::{Availability, availability, event_source};
pub use features::{features, has_btf};
pub use loader::warm_up;
use probe_common::plan::{Counter, Plan, Reset, Snapshot, TableId, Trigger};
use probe_ebpf::maps::{Control, MapId};
use probe_ebpf::{Kind, Object, Target};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::bpf::run_once;

use self::attach::Attacher;
use self::features::Features;
use self::links::{Links, Missed};
use self::loader::Loader;
use self::store::Store;
use self::timers::Ticker;
use self::uprobes::Reach;
use super::modules::ModuleWatch;
use super::{Backend, Batch, Refusal, Setup};

/// The maps and programs of a plan as text, for a recent kernel.
pub fn listing(plan: &Plan) -> Result<String> {
    Ok(compile(plan, &target::imagined(plan))?.to_string())
}

pub fn attach<'a>(setup: &Setup<'a>) -> Result<Box<dyn Backend + 'a>> {
    if let Availability::No(reason) | Availability::Denied(reason) = availability() {
        return Err(Error::system(reason));
    }
    Ok(Box::new(Bpf::new(setup, features())?))
}

fn compile(plan: &Plan, target: &Target) -> Result<Object> {
    probe_ebpf::compile(plan, target).map_err(|error| match error {
        probe_ebpf::Error::NoForEach => Error::system(error).hint("--backend tracefs can"),
        probe_ebpf::Error::LoopsTooDeep => Error::request(error)
            .hint("three always fit; count through several ranges in one loop, with `/` and `%`"),
        _ => {
            Error::request(error).hint("ask for less at once, or lower --max-array or --max-string")
        }
    })
}

struct Bpf<'a> {
    links: Links,
    store: Store<'a>,
    records: Option<RingBuf<MapData>>,
    logs: Option<EbpfLogger<StepLog>>,
    /// The programs of the `Begin`, `End` and `Interval` sites.
    direct: Arc<[(Trigger, OwnedFd)]>,
    ticker: Ticker,
    modules: ModuleWatch<'a>,
    refusals: Vec<Refusal>,
    /// The kernel's count as the run began, and as it ended.
    missed_before: Missed,
    missed_at_stop: Option<Missed>,
    /// The kernel skips a uretprobe that is nested too deep, and counts nothing.
    misses_returns_unseen: bool,
    loader: Loader,
}

impl<'a> Bpf<'a> {
    fn new(setup: &Setup<'a>, features: Features) -> Result<Self> {
        let plan = setup.plan;
        let reach = Reach::choose(setup);
        let target = target::running(setup, features, reach.is_scope())?;
        let object = compile(plan, &target)?;
        let mut loader = Loader::new(&object, setup.verbosity)?;
        let mut store = Store::new(plan, &object, &mut loader)?;
        setup.scope.cgroup.iter().try_for_each(|path| store.set_cgroup(path))?;
        let records =
            loader.take_map(MapId::Records).map(Map::RingBuf).map(RingBuf::try_from).transpose();
        let records = records.map_err(|error| {
            Error::system(format!("can't map the ring buffer: {}", loader::WithCauses(&error)))
                .hint("give a smaller --buffer-size, or raise the limit that `ulimit -v` sets")
        })?;
        let logs =
            loader.logs.as_mut().and_then(|it| EbpfLogger::init_with_logger(it, StepLog).ok());

        let _checked = super::map_probed_files(plan);
        let mut attacher = Attacher::new(&mut loader, features, reach);
        attacher.refused.extend(object.refused.iter().cloned());
        let mut direct = Vec::new();
        for program in &object.programs {
            match (program.kind, program.attachments.first()) {
                (Kind::Direct, Some(only)) => {
                    direct.push((only.trigger.clone(), attacher.loader.load(program)?))
                }
                _ => attacher.attach(program)?,
            }
        }
        let Attacher { links, refused, .. } = attacher;
        let attachments = object.programs.iter().flat_map(|program| &program.attachments);
        let switches = attachments.flat_map(|attachment| &attachment.switches);
        store
            .set(switches.filter(|(owner, _)| refused.contains_key(owner)).map(|(_, at)| *at), 1)?;

        Ok(Self {
            links,
            store,
            records,
            logs,
            direct: direct.into(),
            ticker: Ticker::default(),
            modules: ModuleWatch::new(plan),
            refusals: refused
                .into_iter()
                .map(|(owner, reason)| Refusal { owner, reason })
                .collect(),
            missed_before: Missed::default(),
            missed_at_stop: None,
            misses_returns_unseen: super::misses_returns_unseen(plan),
            loader,
        })
    }

    /// It must come before each change of the control data, which would bring back old addresses.
    fn follow_modules(&mut self) -> Result<()> {
        if self.modules.locate() {
            self.store.place_anchors(&self.modules.placements)
        } else {
            Ok(())
        }
    }

    fn run_sites(&self, wanted: &Trigger) -> Result<()> {
        let mut programs = self.direct.iter().filter(|(trigger, _)| trigger == wanted);
        programs
            .try_for_each(|(_, program)| run_once(program.as_fd()))
            .doing(|| "run a `begin` or `end` probe")
    }
}

impl Backend for Bpf<'_> {
    fn name(&self) -> &'static str {
        "bpf"
    }

    fn refusals(&self) -> &[Refusal] {
        &self.refusals
    }

    fn start(&mut self) -> Result<()> {
        self.follow_modules()?;
        self.run_sites(&Trigger::Begin)?;
        self.missed_before = self.links.missed();
        self.store.set([Control::RUNNING], 1)?;
        self.links
            .profiles
            .start()
            .and_then(|()| self.ticker.start(&self.direct))
            .doing(|| "start a timer")
    }

    fn drain(&mut self, batch: &mut Batch) -> Result<()> {
        if self.links.profiles.is_cpu_check_due() {
            self.links.profiles.follow_cpus().doing(|| "sample a CPU that came online")?;
        }
        if self.modules.is_due() {
            self.modules.check_builds()?;
            self.follow_modules()?;
        }
        self.logs.iter_mut().for_each(EbpfLogger::flush);
        while !batch.is_full()
            && let Some(record) = self.records.as_mut().and_then(RingBuf::next)
        {
            batch.push(&record);
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.ticker.stop();
        self.links.profiles.follow_cpus().doing(|| "sample a CPU that came online")?;
        self.follow_modules()?;
        self.store.set([Control::RUNNING], 0)?;
        self.missed_at_stop.get_or_insert_with(|| self.links.missed());
        self.links.close();
        self.store.wait_for_handlers()
    }

    fn finish(&mut self) -> Result<()> {
        self.run_sites(&Trigger::End)
    }

    fn rotate(&mut self, tables: &[TableId]) -> Result<()> {
        self.follow_modules()?;
        self.store.rotate(tables)
    }

    fn settled_hits(&mut self) -> Result<u64> {
        self.store.settled_hits()
    }

    fn take(&mut self, table: TableId, reset: Reset) -> Result<Snapshot> {
        self.store.snapshot(table, Some(reset))
    }

    fn read(&mut self, table: TableId) -> Result<Snapshot> {
        self.store.snapshot(table, None)
    }

    fn counter(&mut self, counter: Counter) -> Result<Option<u64>> {
        let own = self.store.counter(counter)?;
        if let (Counter::Unexplained, Some(runs)) = (counter, &self.loader.runs)
            && self.missed_at_stop.is_some()
        {
            return Ok(Some(own.wrapping_add(runs.unexplained(&self.store, &mut self.links)?)));
        }
        if counter != Counter::Missed {
            return Ok(Some(own));
        }
        let kernel = self.missed_at_stop.unwrap_or_else(|| self.links.missed());
        let known = (own + self.ticker.missed())
            .saturating_add(kernel.counted.saturating_sub(self.missed_before.counted));
        let maybe_more = kernel.maybe_more || self.misses_returns_unseen;
        Ok((known > 0 || !maybe_more).then_some(known))
    }
}

/// Shows the steps that programs log.
struct StepLog;

impl log::Log for StepLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        notice::plain(format_args!("bpf: {}", record.args()));
    }

    fn flush(&self) {}
}
