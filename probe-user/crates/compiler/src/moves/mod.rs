//! Moves the uprobes of a finished plan to instructions that the kernel emulates.
//!
//! A hit there costs a quarter of one that the kernel must single-step. A probe moves only if its
//! handlers give the same values, as often and in the same order:
//!
//! ```text
//!   f:  endbr64             an entry or a line moves on to the next `push` or branch
//!       push %rbx       ◀─
//!       …
//!       jne  smashed    ◀─  a return moves back to the last branch, or else
//!       pop  %rbx           to the first branch after each call of f
//!       ret
//! ```
//!
//! `candidates` finds such places, and `arrangement` decides which probes go there.

mod arrangement;
mod candidates;

use std::collections::{BTreeMap, BTreeSet};

use arrangement::{Arrangement, Leeway, Probe, Turn};
use candidates::Neighbourhood;
use probe_binary::debuginfo::binary::Binary;
use probe_common::ordered::{OrderedSet, groups};
use probe_common::plan::{self, Handler, HandlerId, Node, Plan, Site, Stmt, Trigger, UserCode};
use probe_common::script::Convention;
use probe_common::site_info::{Moved, SiteInfo, SiteKind};
use rustc_hash::FxHashMap;

use crate::compile::Compiled;
use crate::paths::Explorer;
use crate::places::{Source, Spot, Targets, user_code};

/// It moves the probes of a run's first plan, and then those of each later one.
pub struct Mover<'a> {
    targets: &'a Targets,
    /// Tells whether the kernel turns a probe on a 10-byte `nop` into a system call.
    has_fast_nop: fn() -> bool,
    steps: Leeway,
    /// The id of the first plan's first site.
    first_site: u32,
    /// By file, the instructions that later plans must leave alone.
    taken: FxHashMap<(u64, u64), BTreeSet<u64>>,
}

impl<'a> Mover<'a> {
    /// Moves the probes of a run's first plan, and notes that in its sites.
    pub fn start(
        compiled: &mut Compiled,
        targets: &'a Targets,
        has_fast_nop: fn() -> bool,
    ) -> Self {
        let Compiled { plan, sites, spots, explorer, .. } = compiled;
        let steps = match explorer.as_ref().is_some_and(Explorer::reopens_functions) {
            true => Leeway::Pinned,
            false => Leeway::Tolerant,
        };
        let first_site = sites.first().map_or(0, |site| site.id);
        let mut mover =
            Self { targets, has_fast_nop, steps, first_site, taken: FxHashMap::default() };
        // A path may get probes in a caller later, which would then run before the return's.
        mover.rearrange(plan, spots, explorer.is_none(), sites);
        mover
    }

    pub fn move_steps(&mut self, plan: &mut Plan) {
        self.rearrange(plan, &[], false, &mut []);
    }

    fn rearrange(
        &mut self,
        plan: &mut Plan,
        spots: &[Spot],
        uses_callers: bool,
        infos: &mut [SiteInfo],
    ) {
        let file_of = |site: &Site| site.trigger.user_code().map(|(code, _)| code.identity);
        if plan.sites.iter().all(|site| file_of(site).is_none()) {
            return;
        }
        let shows_order = shows_order(plan);
        let mut handlers = OrderedSet::from_iter(plan.handlers.iter().cloned());
        for sites in groups(std::mem::take(&mut plan.sites), file_of) {
            let file = file_of(&sites[0]);
            let binary = file.and_then(|file| self.targets.opened_as(file));
            let probes = binary.and_then(|binary| self.probes(binary, &sites, spots, shows_order));
            let (Some(file), Some(binary), Some(probes)) = (file, binary, probes) else {
                plan.sites.extend(sites);
                continue;
            };
            let reserved = self.taken.entry(file).or_default();
            let (code, handlers, crossed) =
                (Neighbourhood::of(binary), &mut handlers, BTreeSet::new());
            let mut arrangement = Arrangement { code, handlers, probes, reserved, crossed };
            move_markers(&mut arrangement, self.has_fast_nop);
            arrangement.move_forward();
            move_returns(&mut arrangement, spots.iter().filter(|_| uses_callers));
            describe(&arrangement, infos, self.first_site);
            let Arrangement { probes, crossed, .. } = arrangement;
            reserved.extend(probes.keys().chain(&crossed));
            for (address, mut probes) in probes {
                probes.sort_by_key(|probe| probe.turn);
                plan.sites.extend(probes.into_iter().map(|probe| placed(probe, binary, address)));
            }
        }
        keep_used(plan, &handlers);
    }

    fn probes(
        &self,
        binary: &Binary,
        sites: &[Site],
        spots: &[Spot],
        shows_order: bool,
    ) -> Option<BTreeMap<u64, Vec<Probe>>> {
        let mut probes: BTreeMap<u64, Vec<Probe>> = BTreeMap::new();
        for site in sites {
            let origin = binary.image?.address_of(site.trigger.user_code()?.0.offset)?;
            let leeway =
                match (&site.trigger, spots.get(site.owner.wrapping_sub(self.first_site) as usize))
                {
                    (Trigger::Return(_), _) => Leeway::Pinned,
                    (_, None) => self.steps,
                    (_, Some(spot)) if spot.kind == SiteKind::Address => Leeway::Pinned,
                    _ if shows_order => Leeway::Private,
                    _ => Leeway::Unordered,
                };
            let probe = Probe { site: site.clone(), leeway, origin, turn: Turn::At(origin) };
            probes.entry(origin).or_default().push(probe);
        }
        Some(probes)
    }
}

/// Finding a function's callers takes longer and gives more probes, so that is the second choice.
fn move_returns<'s>(arrangement: &mut Arrangement<'_>, spots: impl Iterator<Item = &'s Spot>) {
    for spot in spots {
        if let (Source::Return(Some(exits)), Some(code)) = (&spot.source, &spot.code)
            && std::ptr::eq(code.binary, arrangement.code.binary)
            && !exits.has_tail_calls()
        {
            let exits = Vec::from_iter(exits.returns.iter().map(|exit| exit.address));
            if !exits.iter().all(|exit| arrangement.can_move_back(*exit)) {
                arrangement.move_returns_to_callers(code.function_address(), &exits);
            }
        }
    }
    arrangement.move_returns_back();
}

/// Whether it can show in the result that a hit came after a store, and not before it.
fn shows_order(plan: &Plan) -> bool {
    let is_emit = |node: Node<'_>| matches!(node, Node::Stmt(Stmt::Emit { .. }));
    plan.convention == Convention::Bpftrace
        || plan.open_spans.is_some()
        || plan.sites.iter().any(|site| matches!(site.trigger, Trigger::Watch(_)))
        || plan.handlers.iter().any(|handler| handler.any(is_emit))
}

fn move_markers(arrangement: &mut Arrangement<'_>, has_fast_nop: fn() -> bool) {
    let is_marker = |probe: &Probe| matches!(probe.site.trigger, Trigger::Marker { .. });
    let markers = arrangement.probes.iter().filter(|(_, probes)| probes.iter().all(is_marker));
    for marker in Vec::from_iter(markers.map(|(address, _)| *address)) {
        let nop = arrangement.code.beside_marker(marker).filter(|_| has_fast_nop());
        arrangement.try_move(&[marker], nop.as_slice(), None);
        let moved = nop.and_then(|nop| arrangement.probes.get_mut(&nop.address));
        moved.into_iter().flatten().for_each(|probe| probe.leeway = Leeway::Pinned);
    }
}

fn placed(Probe { site, origin, .. }: Probe, binary: &Binary, address: u64) -> Site {
    let code: Option<UserCode> = user_code(binary, address).ok().filter(|_| address != origin);
    let trigger = match (site.trigger, code) {
        (trigger, None) => trigger,
        (Trigger::Marker { semaphore, .. }, Some(code)) => Trigger::Marker { code, semaphore },
        (_, Some(code)) => Trigger::Instruction(plan::Code::User(code)),
    };
    Site { trigger, ..site }
}

/// Tells each site which of its probes have moved, and which the kernel still single-steps.
fn describe(arrangement: &Arrangement<'_>, infos: &mut [SiteInfo], first_site: u32) {
    let all =
        arrangement.probes.iter().flat_map(|(at, probes)| probes.iter().map(move |it| (*at, it)));
    for probes in groups(all, |(_, probe)| probe.site.owner) {
        let position = probes[0].1.site.owner.wrapping_sub(first_site);
        let Some(info) = infos.get_mut(position as usize) else { continue };
        let is_marker = info.kind == SiteKind::Marker;
        let (mut names, mut to) = (OrderedSet::default(), OrderedSet::default());
        for (address, Probe { origin, .. }) in probes {
            let shown = format!("{address:#x}");
            if address != *origin {
                names.insert(format!("`{}`", arrangement.code.at(*origin).mnemonic()));
                info.moved
                    .iter_mut()
                    .for_each(|it| it.to.retain(|at| *at != format!("{origin:#x}")));
                to.insert(shown);
            } else if !arrangement.code.at(address).is_emulated() && !info.stepped.contains(&shown)
            {
                info.stepped.push(shown);
            }
        }
        let reason = match Vec::from_iter(names).join(" and ") {
            names if names.is_empty() => continue,
            _ if is_marker => "the kernel has a faster way for the long `nop` there".to_owned(),
            names => format!("the kernel would single-step {names}, at four times the cost"),
        };
        info.moved.get_or_insert(Moved { to: Vec::new(), reason }).to.extend(to);
    }
}

/// Gives the plan those of the handlers that its sites still use.
fn keep_used(plan: &mut Plan, handlers: &OrderedSet<Handler>) {
    let mut used = OrderedSet::default();
    for site in &mut plan.sites {
        site.handler = HandlerId::new(used.insert_full(site.handler).0);
    }
    plan.handlers = used.into_iter().map(|id| handlers[id.index()].clone()).collect();
}
