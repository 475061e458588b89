//! The BPF back end: handlers run in the kernel, as programs that are generated for this run.
//!
//! Each call of `add_sites` compiles one object. Its programs are linked to the run's tables, books,
//! ring buffer and scope. Only the control data and scratch memory are its own, so its sites can stay
//! idle until all of them are attached, while older ones fire.

mod attach;
mod budget;
mod counters;
mod events;
mod features;
mod kprobes;
mod links;
mod loader;
mod members;
mod multi;
mod runs;
mod store;
mod target;
#[cfg(test)]
mod tests;
mod timers;
mod uprobes;
mod watchpoints;

use std::os::fd::AsFd;

use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
pub use features::features;
pub(crate) use features::{Availability, Features, availability, event_source};
use probe_common::plan::{Counter, Plan, Reset, Snapshot, TableId, Trigger};
use probe_ebpf::maps::{Control, MapId, Storage};
use probe_ebpf::{Kind, Object, Target};
use probe_host::error::{Doing, Error, Result};
use probe_host::sys::bpf::run_once;

use self::attach::Attacher;
use self::links::{Links, Missed};
use self::loader::{Loader, StepLog};
use self::store::{ControlMap, Store};
use self::timers::{DirectPrograms, Ticker};
use self::uprobes::Reach;
use super::confinement::Root;
use super::modules::ModuleWatch;
use super::tracefs::semaphores::Semaphores;
use super::{Backend, Batch, BatchId, Refusal, Scope, Setup, Work, needs_new_run};

/// The maps and programs of a plan as text, for a recent kernel.
pub fn listing(plan: &Plan) -> Result<String> {
    let target = target::imagined(plan);
    Ok(compile(plan, &target, &Storage::choose(plan, &target))?.to_string())
}

fn compile(plan: &Plan, target: &Target, tables: &[Storage]) -> Result<Object> {
    probe_ebpf::compile(plan, target, tables).map_err(|error| match error {
        probe_ebpf::Error::NoForEach => Error::system(error).hint("--backend tracefs can"),
        probe_ebpf::Error::LoopsTooDeep => Error::request(error)
            .hint("three always fit; count through several ranges in one loop, with `/` and `%`"),
        _ => {
            Error::request(error).hint("ask for less at once, or lower --max-array or --max-string")
        }
    })
}

/// The fields drop in their order, so the probes go before what they use.
pub(crate) struct Bpf<'a> {
    semaphores: Semaphores,
    links: Links,
    store: Store<'a>,
    records: Option<RingBuf<MapData>>,
    logs: Option<EbpfLogger<StepLog>>,
    /// One list for each call of `add_sites`.
    direct: Vec<DirectPrograms>,
    ticker: Ticker,
    modules: ModuleWatch<'a>,
    has_started: bool,
    /// Some uprobes have a pid filter, which is fixed once they are attached.
    has_pid_filter: bool,
    /// Programs are attached that track the scope's descendants.
    has_family: bool,
    /// The kernel's count as the run began, and as it ended.
    missed_before: Missed,
    missed_at_stop: Option<Missed>,
    /// The kernel skips a uretprobe that is nested too deep, and counts nothing.
    misses_returns_unseen: bool,
    loader: Loader,
    features: Features,
    setup: Setup<'a>,
}

impl<'a> Bpf<'a> {
    pub(crate) fn open(setup: Setup<'a>, features: Features) -> Result<Self> {
        let plan = setup.plan;
        Ok(Self {
            semaphores: Semaphores::default(),
            links: Links::default(),
            store: Store::new(
                plan,
                Storage::choose(plan, &target::machine(features)?),
                &setup.scope,
            ),
            records: None,
            logs: None,
            direct: Vec::new(),
            ticker: Ticker::default(),
            modules: ModuleWatch::new(&plan.anchors),
            has_started: false,
            has_pid_filter: false,
            has_family: false,
            missed_before: Missed::default(),
            missed_at_stop: None,
            misses_returns_unseen: false,
            loader: Loader::new(setup.verbosity),
            features,
            setup,
        })
    }

    /// Compiles sites for the tables that the run has.
    fn compile(&self, setup: &Setup<'_>, reach: Reach) -> Result<Object> {
        let target = target::running(setup, self.features, reach == Reach::Scope, self.has_family)?;
        let mut tables = self.store.storage.iter().zip(setup.plan.needs_whole_rows());
        if tables.any(|(kept, needs_whole_rows)| kept.is_per_cpu() && needs_whole_rows) {
            return Err(needs_new_run("the new sites read a table that the run keeps per CPU"));
        }
        let object = compile(setup.plan, &target, &self.store.storage)?;
        if self.has_started && !self.has_family && uses_family(&object) {
            return Err(needs_new_run(
                "the new sites need COMMAND's descendants, which the run has not tracked",
            ));
        }
        Ok(object)
    }

    /// Creates the object's own maps, and those of the shared ones that no earlier object used.
    fn create_maps(&mut self, plan: &Plan, object: &Object) -> Result<ControlMap> {
        let Self { loader, store, .. } = self;
        let mut maps = object.maps.clone();
        maps.retain(|map| !(map.id.is_shared() && loader.has_map(map.id)));
        let machine = budget::Machine {
            cpus: target::machine(self.features)?.cpus,
            available_memory: budget::available_memory(),
            can_grow_tables: features::can_grow_tables,
        };
        let growing = budget::growing_maps(&maps, &machine, |id| plan.table(id).name.clone())?;
        for map in &maps {
            match map.id {
                MapId::Records => self.records = Some(loader.create_ring_buffer(map)?),
                MapId::Logs => self.logs = Some(loader.create_log(map)?),
                id => drop(store.maps.insert(id, loader.create_map(map, growing.contains(&id))?)),
            }
        }
        store.set_scope(&self.setup.scope)?;
        let map = store.maps.remove(&MapId::Control);
        let map = map.ok_or_else(|| Error::system("the BPF programs have no control data"))?;
        Ok(ControlMap { map, bytes: object.control.clone(), anchor_words: object.anchor_words })
    }

    /// Attaches a plan's sites, which stay idle until they are started.
    fn attach(&mut self, plan: &Plan) -> Result<Vec<Refusal>> {
        let plan = &*self.setup.admit(plan, &mut self.semaphores, self.has_started)?;
        let setup = Setup { plan, ..self.setup.clone() };
        let reach = Reach::choose(&setup, &mut self.links, self.has_started);
        let object = self.compile(&setup, reach)?;
        let mut control = self.create_maps(plan, &object)?;

        self.links.counts_runs = self.loader.runs.is_some();
        self.links.watchpoints.roots = Root::of(&setup.scope).unwrap_or_default();
        let _checked = super::map_probed_files(plan);
        let mut attacher = Attacher::new(&mut self.loader, &mut self.links, self.features, reach);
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
        let Attacher { refused, .. } = attacher;
        let attachments = object.programs.iter().flat_map(|program| &program.attachments);
        for (owner, switch) in attachments.flat_map(|attachment| &attachment.switches) {
            control.bytes[*switch as usize] = refused.contains_key(owner).into();
        }

        self.store.add_control(control);
        self.direct.push(direct.into());
        self.modules.add(plan);
        self.has_family |= uses_family(&object);
        self.has_pid_filter |= reach.pid_filter().is_some();
        self.misses_returns_unseen |= super::misses_returns_unseen(plan);
        Ok(refused.into_iter().map(|(owner, reason)| Refusal { owner, reason }).collect())
    }

    /// Starts the sites of each call of `add_sites` from number `first` on.
    fn start_sites(&mut self, first: usize) -> Result<()> {
        self.modules.locate();
        self.store.place_anchors(&self.modules.placements)?;
        let direct = &self.direct[first..];
        run_sites(direct, &Trigger::Begin)?;
        if !std::mem::replace(&mut self.has_started, true) {
            self.missed_before = self.links.missed();
        }
        self.store.set(Control::RUNNING, 1)?;
        let mut start_timers = || {
            self.links.profiles.start()?;
            direct.iter().try_for_each(|programs| self.ticker.start(programs))
        };
        start_timers().doing(|| "start a timer")?;
        self.links.counters.start().doing(|| "start a counter")?;
        self.links.watchpoints.start().doing(|| "set a watchpoint")?;
        let mut iterators = self.links.iterators.drain(..);
        iterators.try_for_each(|link| link.iterate()).doing(|| "run an iterator")?;
        run_sites(direct, &Trigger::Started)
    }

    /// Call it before each change of the control data, which would otherwise bring back the address
    /// of a module that has been unloaded.
    fn follow_modules(&mut self) -> Result<()> {
        if self.modules.locate() {
            self.store.place_anchors(&self.modules.placements)
        } else {
            Ok(())
        }
    }
}

fn uses_family(object: &Object) -> bool {
    object.maps.iter().any(|map| map.id == MapId::Family)
}

fn run_sites(direct: &[DirectPrograms], wanted: &Trigger) -> Result<()> {
    let all = direct.iter().flat_map(|programs| programs.iter());
    all.filter(|(trigger, _)| trigger == wanted)
        .try_for_each(|(_, program)| run_once(program.as_fd()))
        .doing(|| "run a `begin` or `end` probe")
}

impl Backend for Bpf<'_> {
    fn name(&self) -> &'static str {
        "bpf"
    }

    fn add_sites(&mut self, plan: &Plan) -> Result<Vec<Refusal>> {
        let (batch, outcome) = (self.next_batch(), self.attach(plan));
        self.links.hooks.seal(batch);
        self.store.controls.seal(batch);
        self.semaphores.seal(batch);
        self.loader.runs.iter_mut().for_each(|runs| runs.seal(batch));
        match outcome {
            Ok(_) if self.has_started && self.missed_at_stop.is_none() => {
                self.start_sites(batch.0)?
            }
            // The run goes on without these sites, so nothing of them may stay.
            Err(_) if self.has_started => self.remove_sites(batch)?,
            _ => {}
        }
        outcome
    }

    fn next_batch(&self) -> BatchId {
        BatchId(self.direct.len())
    }

    fn remove_sites(&mut self, batch: BatchId) -> Result<()> {
        self.semaphores.lower(batch);
        self.links.hooks.remove(batch);
        self.store.controls.remove(batch);
        let mut runs = self.loader.runs.iter_mut();
        runs.try_for_each(|runs| runs.retire(batch)).doing(|| "read how often a BPF program ran")
    }

    fn set_scope(&mut self, scope: Scope) -> Result<()> {
        self.setup.check_new_scope(&scope)?;
        if self.has_pid_filter && scope.pids != self.setup.scope.pids {
            return Err(needs_new_run("without tracefs, uprobes can't move to other processes"));
        }
        if !self.links.watchpoints.is_empty() && scope.pids != self.setup.scope.pids {
            return Err(needs_new_run("a watchpoint can't move to other processes"));
        }
        target::pid_namespace(&scope)?;
        self.semaphores.set_scope(&scope)?;
        self.links.set_scope(&scope).doing(|| "move the uprobes to the new scope")?;
        if scope.pids != self.setup.scope.pids {
            self.store.members.list_pids(&scope);
        }
        self.store.set_scope(&scope)?;
        self.setup.scope = scope;
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        // Forks are tracked by now. One listing finds the processes that came before that, and the
        // second those that they have started before they were known.
        for _ in 0..2 * usize::from(self.setup.scope.children && self.has_family) {
            self.store.members.list_pids(&self.setup.scope);
            self.store.set_scope(&self.setup.scope)?;
        }
        self.start_sites(0)
    }

    fn drain(&mut self, batch: &mut Batch) -> Result<()> {
        if self.links.profiles.is_cpu_check_due() {
            self.links.profiles.follow_cpus().doing(|| "sample a CPU that came online")?;
        }
        if self.links.counters.is_cpu_check_due() {
            self.links.counters.follow_cpus().doing(|| "count on a CPU that came online")?;
        }
        if self.modules.is_due() {
            self.modules.check_builds()?;
            self.follow_modules()?;
        }
        if self.store.members.forget_ended() {
            self.store.set_scope(&self.setup.scope)?;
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
        self.links.counters.stop().doing(|| "stop a counter")?;
        self.links.watchpoints.stop().doing(|| "stop a watchpoint")?;
        self.follow_modules()?;
        self.store.set(Control::RUNNING, 0)?;
        self.missed_at_stop.get_or_insert_with(|| self.links.missed());
        self.links.close();
        self.store.wait_for_handlers()
    }

    fn finish(&mut self) -> Result<()> {
        run_sites(&self.direct, &Trigger::End)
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

    fn work(&mut self) -> Result<Work> {
        let handler_time = self.loader.runs.as_ref().map(runs::RunCounts::time).transpose()?;
        Ok(Work { handler_time, ..self.store.work()? })
    }

    fn scope(&self) -> &Scope {
        &self.setup.scope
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
        let maybe_more =
            kernel.maybe_more || self.misses_returns_unseen || self.semaphores.may_have_missed();
        Ok((known > 0 || !maybe_more).then_some(known))
    }
}
