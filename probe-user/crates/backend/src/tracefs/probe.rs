//! A plan's sites gathered by trigger, each group with what tracefs fetches for it and what it can't.

mod pagers;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use probe_common::arch::Arch;
use probe_common::ordered::groups;
use probe_common::plan::{Code, Context, Handler, Plan, Scoping, Side, Site, Space, Trigger};

use self::pagers::Pagers;
use super::definition::AnchorNames;
use super::features::Features;
use super::fetch::{Argument, Fetcher};
use super::needs::{Needs, Purpose, Read, Use};
use crate::CodeBeside;

/// One place where the kernel fires, with the sites that run there, in their order.
#[derive(Debug)]
pub(super) struct Probe<'a> {
    pub(super) trigger: &'a Trigger,
    pub(super) sites: Vec<&'a Site>,
    /// Those of the plan that the sites are from.
    pub(super) handlers: &'a [Handler],
    pub(super) needs: Needs<'a>,
    pub(super) arguments: Vec<Argument>,
    /// Whether the arguments assume that a failed read copies the bytes before the hole.
    pub(super) copies_up_to_hole: bool,
}

/// Something that a handler asks for in vain.
struct Gap<'a> {
    purpose: Purpose<'a>,
    cause: &'static str,
    /// No hit can have it.
    is_total: bool,
}

pub(super) struct Probes<'a> {
    pub(super) probes: Vec<Probe<'a>>,
    /// The owners whose sites would be of no use, with the reason.
    pub(super) refused: BTreeMap<u32, String>,
    /// One for each value that is `unsupported` at a site that is kept.
    pub(super) warnings: Vec<String>,
}

impl<'a> Probes<'a> {
    /// With `apart`, the sites that no scope narrows get probes of their own.
    pub(super) fn new(
        plan: &'a Plan,
        features: Features,
        anchors: &AnchorNames,
        apart: bool,
        code_beside: CodeBeside<'_>,
    ) -> Self {
        let mut probes = gather(plan, apart);
        let pagers = &mut Pagers::new(code_beside);
        let gaps: Vec<Gap<'a>> = probes
            .iter_mut()
            .flat_map(|probe| probe.choose_arguments(features, anchors, pagers))
            .collect();

        let mut refused = BTreeMap::new();
        let mut values: HashMap<u32, BTreeSet<&str>> = HashMap::new();
        for probe in &probes {
            for (owner, what) in &probe.needs.values {
                values.entry(*owner).or_default().insert(what);
            }
            if let Some(reason) = obstacle(probe.trigger, features) {
                refused.extend(probe.sites.iter().map(|site| (site.owner, reason.to_owned())));
            }
        }
        for gap in gaps.iter().filter(|gap| gap.is_total) {
            let Purpose { owner, what, is_filter, is_part, .. } = gap.purpose;
            let is_alone = values.get(&owner).is_some_and(|values| values.iter().eq([&what]));
            if is_filter || (is_alone && !is_part) {
                refused.entry(owner).or_insert_with(|| gap.message());
            }
        }
        let mut warned = BTreeSet::new();
        let kept = gaps.iter().filter(|gap| !refused.contains_key(&gap.purpose.owner));
        let warnings = kept
            .filter(|gap| warned.insert(gap.purpose.what))
            .map(|gap| {
                format!("{}; it will be `unsupported` at the sites where that is so", gap.message())
            })
            .collect();
        probes.retain(|probe| probe.sites.iter().any(|site| !refused.contains_key(&site.owner)));
        Self { probes, refused, warnings }
    }
}

fn gather(plan: &Plan, apart: bool) -> Vec<Probe<'_>> {
    let together =
        groups(&plan.sites, |site| (&site.trigger, apart && site.scoping == Scoping::Everyone));
    let probes = together.into_iter().map(|sites| {
        let mut probe = Probe { handlers: &plan.handlers, ..Probe::bare(&sites[0].trigger) };
        sites.iter().for_each(|site| probe.needs.add(plan, site));
        Probe { sites, ..probe }
    });
    probes.collect()
}

pub(super) fn obstacle(trigger: &Trigger, features: Features) -> Option<&'static str> {
    match trigger {
        Trigger::RawTracepoint { .. } => Some(
            "a raw tracepoint needs BPF, and so do a tracepoint's own arguments; use its fields",
        ),
        Trigger::Syscall { .. } => {
            Some("`syscall:` needs BPF; use `syscalls:sys_enter_NAME` and `syscalls:sys_exit_NAME`")
        }
        Trigger::Iterator { .. } => Some("an iterator needs BPF"),
        Trigger::Watch(_) => {
            Some("a watchpoint needs BPF, since perf's own samples don't hold the value written")
        }
        Trigger::Marker { semaphore: Some(_), .. } if !features.semaphores => {
            Some("the marker has a semaphore, which only Linux 4.20 and later can raise")
        }
        Trigger::Return(Code::Kernel(code))
            if code.unique.is_some() && !features.return_offsets =>
        {
            Some(
                "another function has its name, and only Linux 4.12 and later can tell their returns apart",
            )
        }
        _ => None,
    }
}

impl Gap<'_> {
    fn message(&self) -> String {
        let role = if self.purpose.is_filter { "the filter" } else { "the value" };
        let subject = match self.purpose.what {
            "" if self.purpose.is_filter => role.to_owned(),
            "" => "a value".to_owned(),
            what if self.purpose.is_part => format!("a part of {role} `{what}`"),
            what => format!("{role} `{what}`"),
        };
        let extent = if self.is_total { "" } else { " always" };
        format!("tracefs can't{extent} fetch {subject}: {}", self.cause)
    }
}

impl<'a> Probe<'a> {
    pub(super) fn bare(trigger: &'a Trigger) -> Self {
        Self {
            trigger,
            sites: Vec::new(),
            handlers: &[],
            needs: Needs::default(),
            arguments: Vec::new(),
            copies_up_to_hole: false,
        }
    }

    fn choose_arguments(
        &mut self,
        features: Features,
        anchors: &AnchorNames,
        pagers: &mut Pagers<'_>,
    ) -> Vec<Gap<'a>> {
        let mut gaps = Vec::new();
        let mut registers = BTreeSet::new();
        let mut reads: Vec<(Purpose<'a>, &Read)> = Vec::new();
        for (purpose, used) in &self.needs.uses {
            let purpose = *purpose;
            if let Some(cause) = self.cause_of_lack(used, features) {
                gaps.push(Gap { purpose, cause, is_total: true });
                continue;
            }
            match used {
                Use::Register(register) => drop(registers.insert(*register)),
                Use::Context(Context::Call) => drop(registers.insert(Arch::HOST.stack_pointer())),
                Use::Context(_) => {}
                Use::Memory(read) if pagers.could_block(self.trigger, read) => {
                    gaps.push(Gap { purpose, cause: pagers::CAUSE, is_total: true });
                }
                Use::Memory(read) => {
                    if read.address.open {
                        let is_total = read.address.candidates.is_empty();
                        let cause = "its address is not a register or a global, plus fixed \
                                     offsets and pointers";
                        gaps.push(Gap { purpose, cause, is_total });
                    }
                    reads.push((purpose, read));
                }
            }
        }
        let Some(side) = self.trigger.side() else { return gaps };
        self.copies_up_to_hole = features.copies_up_to_hole;
        let fetcher = Fetcher {
            side,
            is_return: self.trigger.is_return(),
            features,
            anchors,
            registers,
            comm: self.needs.comm,
        };
        let all: Vec<&Read> = reads.iter().map(|(_, read)| *read).collect();
        self.arguments = fetcher.arguments(&all).unwrap_or_else(|_| {
            let (mut fitting, mut full_at) = (Vec::new(), usize::MAX);
            // Each container gets its first entry before any gets a second.
            reads.sort_by_key(|(purpose, _)| purpose.entry);
            for (purpose, read) in reads {
                if purpose.entry > full_at {
                    break;
                }
                fitting.push(read);
                if let Err(cause) = fetcher.arguments(&fitting) {
                    fitting.pop();
                    if purpose.entry > 0 {
                        full_at = purpose.entry;
                        gaps.push(Gap { purpose, cause, is_total: false });
                        continue;
                    }
                    // In a loop, the first turns may have fitted.
                    let is_total = read.address.candidates.len() == 1 || fitting.is_empty();
                    gaps.push(Gap { purpose, cause, is_total });
                }
            }
            fetcher.arguments(&fitting).unwrap_or_default()
        });
        gaps
    }

    /// Why this kind of trigger can never give it.
    fn cause_of_lack(&self, used: &Use, features: Features) -> Option<&'static str> {
        match (used, self.trigger.side()) {
            (Use::Context(Context::Task), _) => Some("it has no way to the current task"),
            (Use::Context(Context::ThreadPointer | Context::RobustList), _) => {
                Some("it has no way to thread-local storage")
            }
            (Use::Context(Context::Cgroup), _) if !features.cgroup_ids => {
                Some("perf doesn't follow cgroups here")
            }
            (Use::Register(_), None) if !self.trigger.is_sampled() => {
                Some("there are no registers here")
            }
            (Use::Memory(_), None) => Some("only a probe on code can read memory"),
            (Use::Memory(read), Some(Side::User)) if read.space == Space::Kernel => {
                Some("a uprobe can't read the kernel's memory")
            }
            _ => None,
        }
    }
}
