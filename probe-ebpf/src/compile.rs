//! Groups a plan's sites into attachments, and those into as few programs as the kernel allows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use probe_common::arch::Register;
use probe_common::plan::{
    Context, Expr, Handler, HandlerId, Node, Plan, Scoping, Site, Space, Stmt, TableId, Trigger,
};

use crate::lower::{self, Constant, Part, Pool, Routine, Row, Shared};
use crate::maps::{Books, Control, Map, MapId, MapKind, Storage};
use crate::{Attachment, Error, Kind, Object, Program, Target, fewer_reads};

const FAMILY_SIZE: u32 = 32 << 10;
const LOG_BUFFER_SIZE: u32 = 1 << 20;

/// The sites of one trigger, in the plan's order.
struct Stop<'a> {
    kind: Kind,
    trigger: &'a Trigger,
    sites: Vec<&'a Site>,
}

struct Compiler<'a> {
    shared: Shared<'a>,
    /// The owners with several triggers, any of which the kernel may refuse.
    spread_owners: BTreeSet<u32>,
    control: Vec<u8>,
    programs: Vec<Program>,
    scratch_size: u32,
}

pub fn compile(plan: &Plan, target: &Target) -> Result<Object, Error> {
    let mut plan = plan.clone();
    plan.handlers.iter_mut().for_each(fewer_reads::rewrite);
    let plan = &plan;
    let refused: BTreeMap<u32, String> = plan
        .sites
        .iter()
        .filter_map(|site| Some((site.owner, Kind::of(&site.trigger, target).err()?)))
        .collect();
    let sites = || plan.sites.iter().filter(|site| !refused.contains_key(&site.owner));
    let stops = groups(sites(), |site| &site.trigger).into_iter().filter_map(|sites| {
        let trigger = &sites.first()?.trigger;
        Some(Stop { kind: Kind::of(trigger, target).ok()?, trigger, sites })
    });
    let spread_owners = groups(sites(), |site| site.owner)
        .into_iter()
        .filter(|sites| sites.iter().any(|site| site.trigger != sites[0].trigger))
        .map(|sites| sites[0].owner)
        .collect();

    let tables = Storage::choose(plan, target);
    let mut maps: Vec<Map> =
        (0..).zip(&tables).flat_map(|(id, storage)| storage.maps(plan, TableId(id))).collect();
    let buffers = plan.handlers.iter().flat_map(|handler| handler.buffers.iter().copied());
    let zeros = maps.iter().map(|map| map.value_size).chain(buffers).max().unwrap_or(0).max(8);
    if zeros > crate::frame::SCRATCH_LIMIT {
        return Err(Error::TooLarge(zeros.into()));
    }
    let mut compiler = Compiler {
        shared: Shared { plan, target, tables: &tables, pool: Pool::new(target.cpus) },
        spread_owners,
        control: vec![0; (Control::ZEROS + zeros) as usize],
        programs: Vec::new(),
        scratch_size: 0,
    };
    if sites().any(|site| site.scoping == Scoping::Scoped) {
        compiler.follow_command()?;
    }
    for stops in groups(stops, |stop| compiler.program_key(stop)) {
        compiler.add_program(&stops)?;
    }
    maps.extend(compiler.supporting_maps());
    let Compiler { programs, control, .. } = compiler;
    Ok(Object { programs, maps, control, tables, refused: refused.into_iter().collect() })
}

/// The items with equal keys together, all in the order of first appearance.
fn groups<T, K: Eq + Hash>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut places = HashMap::new();
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        match groups.get_mut(place) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

/// What two attachments must have in common to share a program.
#[derive(PartialEq, Eq, Hash)]
enum ProgramKey<'a> {
    Alone(&'a Trigger),
    Shared(Kind, Vec<(HandlerId, Scoping, usize, bool)>),
}

impl<'a> Compiler<'a> {
    fn program_key(&self, stop: &Stop<'a>) -> ProgramKey<'a> {
        if !self.shared.target.features.cookies || !stop.kind.is_shareable() {
            return ProgramKey::Alone(stop.trigger);
        }
        let shape = |site: &&Site| {
            let has_switch = self.spread_owners.contains(&site.owner);
            (site.handler, site.scoping, site.constants.len(), has_switch)
        };
        ProgramKey::Shared(stop.kind, stop.sites.iter().map(shape).collect())
    }

    fn add_program(&mut self, stops: &[Stop<'a>]) -> Result<(), Error> {
        let Shared { plan, target, .. } = self.shared;
        let Some(first) = stops.first() else { return Ok(()) };
        // What differs between the attachments goes in a row of the control data for each.
        let mut rows: Vec<Vec<u64>> = vec![Vec::new(); stops.len()];
        let mut parts = Vec::new();
        for (position, site) in first.sites.iter().enumerate() {
            let mut column = |value: &dyn Fn(&Site) -> u64| {
                let offset = 8 * rows[0].len() as u32;
                rows.iter_mut()
                    .zip(stops)
                    .for_each(|(row, stop)| row.push(value(stop.sites[position])));
                offset
            };
            let switch = self.spread_owners.contains(&site.owner).then(|| column(&|_| 0));
            let mut constant = |value: &dyn Fn(&Site) -> u64| {
                if stops.iter().all(|stop| value(stop.sites[position]) == value(site)) {
                    Constant::Fixed(value(site))
                } else {
                    Constant::InRow(column(value))
                }
            };
            let constants =
                (0..site.constants.len()).map(|i| constant(&|site| site.constants[i])).collect();
            let logs_as = target.logs.then(|| constant(&|site| site.owner.into()));
            let unscoped =
                first.kind == Kind::Direct || matches!(first.trigger, Trigger::Interval { .. });
            let scoping = if unscoped { Scoping::Everyone } else { site.scoping };
            let handler = plan.handler(site.handler);
            parts.push(Part { handler, scoping, constants, switch, logs_as });
        }

        let mut attachments = Vec::new();
        for (stop, row) in stops.iter().zip(&rows) {
            let start = self.control.len() as u32;
            self.control.extend(row.iter().flat_map(|value| value.to_le_bytes()));
            let switches = stop.sites.iter().zip(&parts);
            attachments.push(Attachment {
                trigger: stop.trigger.clone(),
                cookie: start.into(),
                owners: stop.sites.iter().map(|site| site.owner).collect(),
                switches: switches
                    .filter_map(|(site, part)| Some((site.owner, start + part.switch?)))
                    .collect(),
            });
        }
        let last = (self.control.len() - 8 * rows[0].len()) as u32;
        let row = match stops.len() {
            _ if rows[0].is_empty() => Row::None,
            1 => Row::At(last),
            _ => Row::ByCookie { last },
        };

        let kind = first.kind;
        let sleepable = kind.in_user_space()
            && target.features.sleepable
            && parts.iter().any(|part| reads_user_memory(part.handler));
        let suits_multi_link = parts.iter().all(|part| suits_multi_link(part.handler, kind));
        let routine = Routine { kind, sleepable, row };
        let (code, scratch_size) = lower::program(self.shared, routine, &parts)?;
        self.scratch_size = self.scratch_size.max(scratch_size);
        self.programs.push(Program {
            name: format!("bprobe_{}", self.programs.len()),
            kind,
            sleepable,
            code,
            uses_cookie: matches!(row, Row::ByCookie { .. }),
            suits_multi_link,
            attachments,
        });
        Ok(())
    }

    /// Adds the programs that keep [`MapId::Family`]. They have no owner.
    fn follow_command(&mut self) -> Result<(), Error> {
        let Some(command) = self.shared.target.scope.command else { return Ok(()) };
        for (event, code) in lower::family_programs(self.shared, command)? {
            self.programs.push(Program {
                name: format!("bprobe_{event}"),
                kind: Kind::RawTracepoint,
                sleepable: false,
                code,
                uses_cookie: false,
                suits_multi_link: false,
                attachments: vec![Attachment {
                    trigger: Trigger::RawTracepoint { name: format!("sched_process_{event}") },
                    cookie: 0,
                    owners: Vec::new(),
                    switches: Vec::new(),
                }],
            });
        }
        Ok(())
    }

    /// The books, and those other maps that some program uses.
    fn supporting_maps(&self) -> impl Iterator<Item = Map> + use<> {
        let Shared { plan, target, pool, .. } = self.shared;
        let uses = self.programs.iter().flat_map(|program| program.code.map_uses());
        let used: BTreeSet<MapId> = uses.map(|(_, map)| *map).chain([MapId::Books]).collect();
        let map = |id, kind, key_size, value_size, entries| Map {
            id,
            kind,
            key_size,
            value_size,
            entries,
        };
        // Whole cache lines, so that two CPUs' slots don't slow each other down.
        let scratch_size = self.scratch_size.next_multiple_of(64) + 64;
        let maps = [
            map(MapId::Books, MapKind::PerCpuArray, 4, 8 * Books::words(plan), 1),
            map(MapId::Records, MapKind::RingBuffer, 0, 0, target.buffer_size),
            map(MapId::Logs, MapKind::RingBuffer, 0, 0, LOG_BUFFER_SIZE),
            map(MapId::Scratch, MapKind::Array, 4, scratch_size, pool.slots),
            map(MapId::Family, MapKind::Hash, 8, 8, FAMILY_SIZE),
            map(MapId::Cgroup, MapKind::CgroupArray, 4, 4, 1),
        ];
        maps.into_iter().filter(move |map| used.contains(&map.id))
    }
}

fn reads_user_memory(handler: &Handler) -> bool {
    handler.any(|node| match node {
        Node::Expr(Expr::Load { space, .. })
        | Node::Stmt(Stmt::Read { space, .. } | Stmt::ReadString { space, .. }) => {
            matches!(space, Space::User | Space::Either)
        }
        _ => matches!(node, Node::Stmt(Stmt::UserState { .. })),
    })
}

/// A kprobe multi-link goes by ftrace, which saves only some registers, and whose return
/// trampoline has a stack pointer of its own.
fn suits_multi_link(handler: &Handler, kind: Kind) -> bool {
    let returns = kind == Kind::Kretprobe;
    !handler.any(|node| match node {
        Node::Expr(Expr::Register(register)) if returns => *register != Register::Ax,
        Node::Expr(Expr::Register(register)) => {
            *register != Register::Sp && !Register::ARGUMENTS.contains(register)
        }
        Node::Expr(Expr::Context(Context::Call)) => returns,
        _ => matches!(node, Node::Stmt(Stmt::Stack { .. })),
    })
}
