//! From a plan to probes that are in place and ready to start.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::rc::Rc;

use probe_common::arch::Arch;
use probe_common::eval::Evaluator;
use probe_common::plan::{Code, Context, KernelCode, Side, Trigger};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::perf_event::PerfEvent;
use probe_host::sys::perf_ring::{Rings, Watch};
use probe_host::sys::tracefs::Tracefs;

use super::address::Base;
use super::cgroup;
use super::definition::{AnchorNames, Target};
use super::features::Features;
use super::fetch::{Argument, LONGEST_STRING};
use super::group::Group;
use super::probe::{Probe, Probes};
use super::reader::{HIT_LANE, Progress, RingReader, TASK_LANE};
use super::run::Run;
use super::stream::{Installer, Stream};
use super::tasks::Tasks;
use crate::confinement::{Confinement, Root, warn_of_bystanders};
use crate::modules::ModuleWatch;
use crate::{Backend, Refusal, Setup, anchors, map_probed_files, misses_returns_unseen};

const TASK_RING_SIZE: usize = 512 << 10;

pub fn attach<'a>(setup: &Setup<'a>) -> Result<Box<dyn Backend + 'a>> {
    let (plan, scope) = (setup.plan, &setup.scope);
    let tracefs = Tracefs::open()?;
    let features = Features { cgroup_ids: cgroup::samples_have_ids(), ..Features::of(&tracefs)? };
    let addresses = anchors::resolve(&plan.anchors)?;
    let anchors = AnchorNames::Resolved(addresses.clone());
    let cgroup = scope.cgroup.as_deref().map(cgroup::open).transpose()?.map(Rc::new);
    let Probes { probes, mut refused, warnings } =
        Probes::new(plan, features, &anchors, cgroup.is_some(), setup.code_beside);
    warnings.iter().for_each(notice::warn);
    let largest = |a: &Argument| a.size() + u32::from(a.is_unbounded()) * LONGEST_STRING;
    features.avoid_kernel_panic(probes.iter().map(|p| p.arguments.iter().map(largest).sum()))?;

    let mut group = Group::claim(tracefs)?;
    let confinement = confine(setup).map(Rc::new);
    let rings = open_rings(setup, &probes)?;
    let mut install = |probes: &[Probe<'_>], lane, cgroup| {
        let mut installer = Installer {
            group: &mut group,
            rings: &rings,
            lane,
            features,
            anchors: &anchors,
            cgroup,
            confinement: confinement.as_ref(),
            probes,
            streams: Vec::new(),
            refused: BTreeMap::new(),
        };
        installer.install_all().map(|()| (installer.streams, installer.refused))
    };

    let _checked = map_probed_files(plan);
    let (streams, refused_probes) = install(&probes, HIT_LANE, cgroup.as_ref())?;
    for (probe, reason) in refused_probes {
        for site in &probes[probe].sites {
            refused.entry(site.owner).or_insert_with(|| reason.clone());
        }
    }
    let wants_owners = scope.uid.is_some()
        || probes
            .iter()
            .any(|p| p.needs.uses_context(Context::Uid) || p.needs.uses_context(Context::Gid));
    let credentials = if wants_owners {
        follow_credentials(setup, |probe| Ok(install(&[probe], TASK_LANE, None)?.0.pop()))?
    } else {
        None
    };
    let mut tasks = Tasks::new(scope.clone());
    tasks.list_strangers();
    if wants_owners || scope.comm.is_some() || probes.iter().any(|probe| probe.needs.comm) {
        tasks.read_proc(credentials.is_some());
    }

    let mut stream_of = rustc_hash::FxHashMap::default();
    for (position, stream) in streams.iter().enumerate() {
        for event in stream.events.all() {
            stream_of.insert(event.id().doing(|| "read an event's id")?, position);
        }
    }
    let doubtful_misses = doubtful_misses(&probes, &streams, features);
    let mut modules = ModuleWatch::new(plan);
    modules.locate();
    let mut progress = Progress::default();
    let is_timer =
        |stream: &Stream| matches!(probes[stream.probes[0]].trigger, Trigger::Timer { .. });
    progress.received = streams.iter().map(|stream| (!is_timer(stream)).then_some(0)).collect();
    let reader = RingReader {
        evaluator: Evaluator::new(plan),
        tasks,
        probes,
        streams,
        stream_of,
        credentials,
        anchors: addresses.clone(),
        anchors_at_start: addresses,
        modules,
        refused: refused.keys().copied().collect(),
        progress,
    };
    let refusals = refused.into_iter().map(|(owner, reason)| Refusal { owner, reason }).collect();
    Ok(Box::new(Run {
        refusals,
        reader,
        rings,
        waiting: VecDeque::new(),
        opening_books: None,
        doubtful_misses,
        has_uncounted_misses: misses_returns_unseen(plan),
        may_lack_threads: false,
        group,
    }))
}

fn confine(setup: &Setup<'_>) -> Option<Confinement> {
    let root = Root::of_uprobes(setup.plan, &setup.scope)?;
    if setup.scope.cgroup.is_some() {
        warn_of_bystanders("on tracefs, an event keeps either to a cgroup or to a process");
        return None;
    }
    let warn = |cause: &_| warn_of_bystanders(format_args!("can't watch for new tasks: {cause}"));
    Confinement::start(root, true).inspect_err(warn).ok()
}

/// An older kernel counts a failed read as a miss, of every kprobe at that address.
fn doubtful_misses(probes: &[Probe<'_>], streams: &[Stream], features: Features) -> Vec<bool> {
    let place = |probe: &Probe<'_>| Target::of(probe.trigger)?.place();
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

fn open_rings(setup: &Setup<'_>, probes: &[Probe<'_>]) -> Result<Rings> {
    let cpus = probe_host::sys::cpus::online().map_or(1, |cpus| cpus.len().max(1));
    let share = match setup.buffer_size {
        Some(total) => total as usize / cpus,
        None => ((64 << 20) / cpus).clamp(1 << 20, 16 << 20),
    };
    let largest_stack = probes.iter().map(|probe| probe.needs.user_state as usize).max();
    let size = share.max(2 * largest_stack.unwrap_or(0));
    let open = || {
        let mut rings = Rings::open(Watch::default(), size)?;
        rings.add_lane(Watch { tasks: true, ..Watch::default() }, TASK_RING_SIZE)?;
        std::io::Result::Ok(rings)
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
