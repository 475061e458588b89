//! Opens a run on tracefs, puts its probes in place, and moves them when the scope changes.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fs::File;
use std::io;
use std::rc::Rc;

use probe_common::arch::Arch;
use probe_common::eval::Evaluator;
use probe_common::plan::{Code, Context, KernelCode, Node, Plan, Side, Stmt, Trigger};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::clock::now;
use probe_host::sys::perf_event::PerfEvent;
use probe_host::sys::perf_ring::{Rings, Watch};
use probe_host::sys::tracefs::Tracefs;

use super::address::Base;
use super::cgroup;
use super::definition::{self, AnchorNames};
use super::features::Features;
use super::fetch::{Argument, LONGEST_STRING};
use super::group::Group;
use super::probe::{Probe, Probes};
use super::reader::{HIT_LANE, Progress, RingReader, TASK_LANE};
use super::run::Run;
use super::semaphores::Semaphores;
use super::stream::{Installer, Stream};
use super::tasks::Tasks;
use crate::confinement::{Confinement, Root, warn_of_bystanders};
use crate::modules::ModuleWatch;
use crate::{Refusal, Scope, Setup, anchors, map_probed_files, misses_returns_unseen};

const TASK_RING_SIZE: usize = 512 << 10;

/// The streams that are in place, and the reason for each refused probe by its position.
type Installed = (Vec<Stream>, BTreeMap<usize, String>);

impl<'a> Run<'a> {
    pub(crate) fn open(setup: Setup<'a>) -> Result<Self> {
        let (plan, scope) = (setup.plan, &setup.scope);
        if scope.containers.is_some() {
            return Err(Error::system(
                "tracefs can't keep to --container or --pod; that takes BPF",
            )
            .hint(
                "name one container's cgroup with --cgroup, or its process with -p PID --children",
            ));
        }
        let tracefs = Tracefs::open()?;
        let features =
            Features { cgroup_ids: cgroup::samples_have_ids(), ..Features::of(&tracefs)? };
        let addresses = anchors::resolve(&plan.anchors)?;
        let cgroup = scope.cgroup.as_deref().map(cgroup::open).transpose()?.map(Rc::new);
        let group = Group::claim(tracefs)?;
        let rings = open_rings(&setup)?;
        let mut tasks = Tasks::new(scope.clone());
        tasks.list_elders();
        let reader = RingReader {
            evaluator: Evaluator::new(plan),
            tasks,
            probes: Vec::new(),
            streams: Vec::new(),
            stream_of: Default::default(),
            credentials: None,
            anchors: addresses.clone(),
            anchors_at_start: addresses,
            modules: ModuleWatch::new(&plan.anchors),
            progress: Progress::default(),
        };
        Ok(Self {
            semaphores: Semaphores::default(),
            reader,
            confinement: None,
            cgroup,
            rings,
            waiting: VecDeque::new(),
            opening_books: None,
            doubtful_misses: Vec::new(),
            has_uncounted_misses: false,
            may_lack_threads: false,
            group,
            features,
            setup,
        })
    }

    /// See [`crate::Backend::add_sites`].
    pub(super) fn attach(&mut self, plan: &Plan) -> Result<Vec<Refusal>> {
        let is_running = self.is_running();
        let plan = self.setup.admit(plan, &mut self.semaphores, is_running)?;
        // Probes borrow their plan, and are never removed before the run ends.
        let plan: &'a Plan = Box::leak(Box::new(plan.into_owned()));
        let (features, anchors) = (self.features, self.anchor_names());
        let Probes { mut probes, mut refused, warnings } =
            Probes::new(plan, features, &anchors, self.cgroup.is_some(), self.setup.code_beside);
        warnings.iter().for_each(notice::warn);
        let largest = |a: &Argument| a.size() + u32::from(a.is_unbounded()) * LONGEST_STRING;
        features
            .avoid_kernel_panic(probes.iter().map(|p| p.arguments.iter().map(largest).sum()))?;

        let is_confined = self.confine(plan);
        let _checked = map_probed_files(plan);
        let (streams, refused_probes) = self.install(&probes, HIT_LANE, is_confined)?;
        for (probe, reason) in refused_probes {
            for site in &probes[probe].sites {
                refused.entry(site.owner).or_insert_with(|| reason.clone());
            }
        }
        for probe in &mut probes {
            probe.sites.retain(|site| !refused.contains_key(&site.owner));
        }
        self.learn_of_tasks(&probes)?;

        let reader = &mut self.reader;
        let (first_probe, first_stream) = (reader.probes.len(), reader.streams.len());
        reader.probes.extend(probes);
        for mut stream in streams {
            stream.probes.iter_mut().for_each(|position| *position += first_probe);
            let trigger = reader.probes[stream.probes[0]].trigger;
            let counts_hits = match trigger {
                Trigger::Counter(counter) => counter.is_software() && counter.period == 1,
                _ => !trigger.is_sampled(),
            };
            reader.progress.received.push(counts_hits.then_some(0));
            // A hardware counter stands still while the kernel throttles it or lends it to others.
            self.has_uncounted_misses |=
                matches!(trigger, Trigger::Counter(it) if !it.is_software());
            reader.streams.push(stream);
        }
        reader.index_events(first_stream).doing(|| "read an event's id")?;
        reader.modules.add(plan);
        reader.follow_modules();
        self.doubtful_misses = doubtful_misses(&reader.probes, &reader.streams, features);
        self.has_uncounted_misses |= misses_returns_unseen(plan);
        if is_running {
            self.start_sites(first_probe, first_stream)?;
        }
        Ok(refused.into_iter().map(|(owner, reason)| Refusal { owner, reason }).collect())
    }

    /// See [`crate::Backend::set_scope`].
    pub(super) fn move_to(&mut self, scope: Scope) -> Result<()> {
        self.setup.check_new_scope(&scope)?;
        let new_cgroup =
            scope.cgroup.as_deref().filter(|_| scope.cgroup != self.setup.scope.cgroup);
        let new_cgroup = new_cgroup.map(cgroup::open).transpose()?.map(Rc::new);
        // The hits that are waiting in the rings still belong to the old scope.
        self.catch_up();
        self.semaphores.set_scope(&scope)?;
        self.move_events(&scope, new_cgroup).doing(|| "move the events to the new scope")?;
        self.check_for_new_threads();
        self.reader.tasks.scope = scope.clone();
        self.setup.scope = scope;
        Ok(())
    }

    /// Reopens the events that the kernel itself narrows, to tasks or to a cgroup.
    fn move_events(&mut self, scope: &Scope, new_cgroup: Option<Rc<File>>) -> io::Result<()> {
        let is_running = self.is_running();
        if let Some((confinement, roots)) = self.confinement.as_mut().zip(Root::of(scope)) {
            confinement.set_roots(&roots)?;
        }
        for Stream { events, .. } in &mut self.reader.streams {
            match (&mut self.confinement, &mut events.recipe.cgroup, &new_cgroup) {
                (Some(confinement), ..) if events.recipe.is_confined => {
                    events.follow_roots(confinement)?
                }
                (_, Some(old), Some(new)) => *old = new.clone(),
                _ => continue,
            }
            for (cpu, ring) in self.rings.outputs(HIT_LANE) {
                events.open_on(cpu, ring, is_running)?;
            }
        }
        self.cgroup = new_cgroup.or(self.cgroup.take());
        // A thread that returns to the scope has new events, whose records are no duplicates.
        self.reader.progress.duplicates = Default::default();
        self.reader.index_events(0)
    }

    fn anchor_names(&self) -> AnchorNames {
        AnchorNames::Resolved(self.reader.anchors_at_start.clone())
    }

    fn install(
        &mut self,
        probes: &[Probe<'_>],
        lane: usize,
        is_confined: bool,
    ) -> Result<Installed> {
        let mut installer = Installer {
            anchors: &self.anchor_names(),
            group: &mut self.group,
            rings: &self.rings,
            lane,
            features: self.features,
            cgroup: self.cgroup.as_ref().filter(|_| lane == HIT_LANE),
            confinement: self.confinement.as_mut().filter(|_| is_confined),
            probes,
            streams: Vec::new(),
            refused: BTreeMap::new(),
        };
        installer.install_all().map(|()| (installer.streams, installer.refused))
    }

    /// Tells whether the plan's uprobes can be kept to the tasks of the scope, and prepares for that.
    fn confine(&mut self, plan: &Plan) -> bool {
        let Some(roots) = Root::of_uprobes(plan, &self.setup.scope) else { return false };
        if self.cgroup.is_some() {
            warn_of_bystanders("on tracefs, an event keeps either to a cgroup or to a process");
        } else if self.confinement.is_none() {
            let warn =
                |cause: &_| warn_of_bystanders(format_args!("can't watch for new tasks: {cause}"));
            self.confinement =
                Confinement::start(&roots, true, self.is_running()).inspect_err(warn).ok();
        }
        self.confinement.is_some()
    }

    /// Starts to follow the tasks' names and owners, if the scope or these probes need them.
    fn learn_of_tasks(&mut self, probes: &[Probe<'_>]) -> Result<()> {
        let reads_owner = |p: &Probe<'_>| {
            p.needs.uses_context(Context::Uid) || p.needs.uses_context(Context::Gid)
        };
        let wants_owners = self.setup.scope.uid.is_some() || probes.iter().any(reads_owner);
        if wants_owners && self.reader.credentials.is_none() {
            let setup = self.setup.clone();
            let install = |probe: Probe<'_>| Ok(self.install(&[probe], TASK_LANE, false)?.0.pop());
            self.reader.credentials = follow_credentials(&setup, install)?;
        }
        if wants_owners || self.setup.scope.comm.is_some() || probes.iter().any(|it| it.needs.comm)
        {
            self.reader.tasks.read_proc(self.reader.credentials.is_some());
            self.catch_up();
            self.reader.tasks.advance_to(now());
        }
        Ok(())
    }
}

/// An older kernel counts a failed read as a miss, of every kprobe at that address.
fn doubtful_misses(probes: &[Probe<'_>], streams: &[Stream], features: Features) -> Vec<bool> {
    let place = |probe: &Probe<'_>| definition::place(probe.trigger);
    let may_fault = |probe: &&Probe<'_>| {
        probe.arguments.iter().any(|argument| argument.address().is_some())
            || probe.needs.stacks.contains(&Side::User)
            || probe.needs.user_state > 0
    };
    let faulting: HashSet<_> = probes.iter().filter(may_fault).map(place).collect();
    let is_doubtful = |stream: &Stream| {
        !features.true_misses
            && stream.probes.iter().any(|at| faulting.contains(&place(&probes[*at])))
    };
    streams.iter().map(is_doubtful).collect()
}

fn open_rings(setup: &Setup<'_>) -> Result<Rings> {
    let cpus = probe_host::sys::cpus::online().map_or(1, |cpus| cpus.len().max(1));
    let share = match setup.buffer_size {
        Some(total) => total as usize / cpus,
        None => ((64 << 20) / cpus).clamp(1 << 20, 16 << 20),
    };
    let mut size = share;
    for handler in &setup.plan.handlers {
        handler.walk(&mut |node| {
            if let Node::Stmt(Stmt::UserState { to, .. }) = node {
                size = size.max(2 * to.len as usize);
            }
        });
    }
    let open = || {
        let mut rings = Rings::open(Watch::default(), size)?;
        rings.add_lane(Watch { tasks: true, ..Watch::default() }, TASK_RING_SIZE)?;
        io::Result::Ok(rings)
    };
    open().doing(|| "make a perf buffer for each CPU").map_err(|error| {
        error.hint(
            "run as root on a kernel with CONFIG_PERF_EVENTS, or try a smaller `--buffer-size`",
        )
    })
}

/// No record has a uid, so a probe of our own watches the one function that changes it.
fn follow_credentials(
    setup: &Setup<'_>,
    install: impl FnOnce(Probe<'_>) -> Result<Option<Stream>>,
) -> Result<Option<Stream>> {
    let symbol = "commit_creds".to_owned();
    let trigger =
        Trigger::Entry(Code::Kernel(KernelCode { module: None, symbol, offset: 0, unique: None }));
    let member = |name| {
        let at = Base::Register(Arch::HOST.argument_registers()[0])
            .at((setup.kernel_member)("cred", name)?.into());
        Some(Argument::Numbers { at, width: 4, count: 1 })
    };
    let stream = match ["uid", "gid"].into_iter().map(member).collect() {
        Some(arguments) => install(Probe { arguments, ..Probe::bare(&trigger) })?,
        None => None,
    };
    match &stream {
        Some(stream) => {
            stream.events.all().try_for_each(PerfEvent::enable).doing(|| "follow uids")?
        }
        None if setup.scope.uid.is_some() => {
            return Err(Error::system(
                "tracefs can't keep to `--uid` without kprobes and the kernel's types",
            )
            .hint("install the kernel's debug file, or narrow it with `-p` or `--comm`"));
        }
        None => notice::note(
            "uid and gid are unknown: tracefs needs kprobes and the kernel's types for them",
        ),
    }
    Ok(stream)
}
