//! Groups a plan's sites into attachments, and those into as few programs as the kernel allows.

use std::collections::{BTreeMap, BTreeSet};

use probe_common::arch::{Arch, SMALLEST_PAGE};
use probe_common::ordered::groups;
use probe_common::plan::{
    Context, Expr, Handler, HandlerId, Node, Plan, Scoping, Site, Space, Stmt, TableId, Trigger,
};

use crate::lower::{self, Constant, Part, Pool, Routine, RowLookup, Shared};
use crate::maps::{Control, Map, MapId, MapKind, ScopeData, Storage};
use crate::uprobe_events::{self, Numbering};
use crate::{
    AnchorWords, Attachment, Code, Error, Kind, Ledger, Object, Program, Target, elastic,
    fewer_reads, syscall_table,
};

const FAMILY_SIZE: u32 = 32 << 10;
const LOG_BUFFER_SIZE: u32 = 1 << 20;

/// How many maps most kernels let a program use.
const MOST_MAPS: usize = 64;

/// The sites of one trigger, in the plan's order.
#[derive(Clone)]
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

/// `tables` says how each of the plan's tables is kept, which is the same for all objects of a run.
pub fn compile(plan: &Plan, target: &Target, tables: &[Storage]) -> Result<Object, Error> {
    let mut plan = plan.clone();
    plan.handlers.iter_mut().for_each(|handler| fewer_reads::rewrite(handler, plan.arch));
    if !target.features.long_loops {
        plan.handlers.iter_mut().for_each(elastic::shorten);
    }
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

    let mut maps: Vec<Map> =
        (0..).zip(tables).flat_map(|(id, storage)| storage.maps(plan, TableId(id))).collect();
    let buffers = plan.handlers.iter().flat_map(|handler| handler.buffers.iter().copied());
    let zeros = maps.iter().map(|map| map.value_size).chain(buffers).max().unwrap_or(0).max(8);
    if zeros > crate::frame::SCRATCH_LIMIT {
        return Err(Error::TooLarge(zeros.into()));
    }
    let anchor_words = AnchorWords { start: (Control::ZEROS + zeros).next_multiple_of(8) };
    let mut compiler = Compiler {
        shared: Shared { plan, target, tables, pool: Pool::new(plan, target.cpus), anchor_words },
        spread_owners,
        control: vec![0; anchor_words.address(plan.anchors.len()) as usize],
        programs: Vec::new(),
        scratch_size: 0,
    };
    let is_plain_uprobe = |trigger| Kind::of(trigger, target) == Ok(Kind::Uprobe);
    if sites().any(|site| target.scope.needs_family(is_plain_uprobe(&site.trigger), site.scoping)) {
        compiler.follow_family()?;
    }
    if let Some(code) = lower::unload_program(compiler.shared)? {
        compiler.add_ownerless("unload", "module_free".into(), code);
    }
    let (calls, stops): (Vec<_>, Vec<_>) =
        stops.partition(|stop| syscall_table::is_exit(stop.trigger).is_some());
    let (direct, stops): (Vec<_>, Vec<_>) =
        stops.into_iter().partition(|stop| stop.kind == Kind::Direct);
    direct.into_iter().try_for_each(|stop| compiler.add_direct(stop))?;
    let (packed, mut single): (Vec<_>, Vec<_>) =
        stops.into_iter().partition(|stop| compiler.packs(stop.kind));
    // A tracepoint runs its probes in the order in which they were attached, and a raw
    // tracepoint's handler may need what the handler on the fields has saved.
    // A function runs its kprobes in the opposite order, and those at its entry must see the return
    // address before a return probe replaces it.
    single.sort_by_key(|stop| (stop.kind == Kind::RawTracepoint, stop.kind != Kind::Kretprobe));
    // The ends come first, so that each call whose start is seen has its end seen too.
    let mut ends_and_starts = groups(calls, |stop| syscall_table::is_exit(stop.trigger));
    ends_and_starts.sort_by_key(|stops| syscall_table::is_exit(stops[0].trigger) != Some(true));
    for stops in ends_and_starts {
        compiler.batches(stops).iter().try_for_each(|batch| compiler.add_or_halve(batch))?;
    }
    for stops in groups(single, |stop| compiler.program_key(stop)) {
        compiler.add_program(&[stops])?;
    }
    for stops in groups(packed, |stop| stop.kind) {
        compiler.add_packed(stops)?;
    }
    maps.extend(compiler.supporting_maps());
    let Compiler { programs, control, .. } = compiler;
    Ok(Object { programs, maps, control, anchor_words, refused: refused.into_iter().collect() })
}

/// The handler, scoping and number of constants of each site of a stop, and whether it has a switch.
type Shape = Vec<(HandlerId, Scoping, usize, bool)>;

/// Stops of one shape, which run the same code.
type Variant<'a> = Vec<Stop<'a>>;

/// What two attachments must have in common to share a program.
#[derive(PartialEq, Eq, Hash)]
enum ProgramKey<'a> {
    Alone(&'a Trigger),
    Shared(Kind, Shape),
}

fn is_exec(trigger: &Trigger) -> bool {
    matches!(trigger, Trigger::Tracepoint { name, .. } | Trigger::RawTracepoint { name } if name == "sched_process_exec")
}

impl<'a> Compiler<'a> {
    fn program_key(&self, stop: &Stop<'a>) -> ProgramKey<'a> {
        let can_share = self.shared.target.features.cookies && stop.kind.is_shareable();
        if !can_share || is_exec(stop.trigger) {
            return ProgramKey::Alone(stop.trigger);
        }
        ProgramKey::Shared(stop.kind, self.shape(stop))
    }

    fn shape(&self, stop: &Stop<'_>) -> Shape {
        let shape = |site: &&Site| {
            let has_switch = self.spread_owners.contains(&site.owner);
            (site.handler, site.scoping, site.constants.len(), has_switch)
        };
        stop.sites.iter().map(shape).collect()
    }

    /// Whether many probes of this kind go in one event: see [`uprobe_events`].
    fn packs(&self, kind: Kind) -> bool {
        let Target { scope, features, .. } = self.shared.target;
        let knows_its_place =
            kind == Kind::Uprobe || (kind == Kind::Uretprobe && features.user_function_ip);
        scope.confines_uprobes && knows_its_place
    }

    /// The variants of these stops, in lots that should fit in a program each.
    fn batches(&self, stops: Vec<Stop<'a>>) -> Vec<Vec<Variant<'a>>> {
        let plan = self.shared.plan;
        let weight = |variant: &Variant<'_>| {
            let handlers = variant[0].sites.iter().map(|site| plan.handler(site.handler));
            handlers.map(Handler::weight).fold(0, usize::saturating_add)
        };
        uprobe_events::batches(groups(stops, |stop| self.shape(stop)), weight)
    }

    fn add_packed(&mut self, stops: Vec<Stop<'a>>) -> Result<(), Error> {
        for batch in self.batches(stops) {
            if self.shared.target.features.cookies {
                self.add_or_halve(&batch)?;
                continue;
            }
            // With no cookie to name its table, each event needs a program of its own.
            let mut events = Numbering::default();
            let numbered =
                batch.into_iter().flatten().map(|stop| (events.by_page_offset(stop.trigger), stop));
            for event in groups(numbered, |(event, _)| *event) {
                let stops = event.into_iter().map(|(_, stop)| stop);
                self.add_or_halve(&groups(stops, |stop| self.shape(stop)))?;
            }
        }
        Ok(())
    }

    /// Variants that fit in a program each may not fit in one together.
    fn add_or_halve(&mut self, variants: &[Variant<'a>]) -> Result<(), Error> {
        let control_size = self.control.len();
        match self.add_program(variants) {
            Err(_) if variants.len() > 1 => {
                self.control.truncate(control_size);
                let (some, others) = variants.split_at(variants.len() / 2);
                self.add_or_halve(some).and_then(|()| self.add_or_halve(others))
            }
            outcome => outcome,
        }
    }

    /// User space runs these programs itself, in their order. So sites that together use too many
    /// maps can have several.
    fn add_direct(&mut self, stop: Stop<'a>) -> Result<(), Error> {
        let control_size = self.control.len();
        self.add_program(&[vec![stop.clone()]])?;
        let has_too_many_maps = |program: &mut Program| {
            BTreeSet::from_iter(program.code.map_uses().iter().map(|(_, map)| *map)).len()
                > MOST_MAPS
        };
        if stop.sites.len() == 1 || self.programs.pop_if(has_too_many_maps).is_none() {
            return Ok(());
        }
        self.control.truncate(control_size);
        let mut halves = stop.sites.chunks(stop.sites.len().div_ceil(2));
        halves.try_for_each(|sites| self.add_direct(Stop { sites: sites.to_vec(), ..stop }))
    }

    /// Gives a variant's parts and attachments. What differs between its stops goes in a row of
    /// the control data for each, after the variant's `number`; the cookie is the row's offset.
    fn add_rows(
        &mut self,
        stops: &[Stop<'a>],
        number: Option<u64>,
    ) -> (Vec<Part<'a>>, Vec<Attachment>) {
        let Shared { plan, target, .. } = self.shared;
        let first = &stops[0];
        let mut rows: Vec<Vec<u64>> = vec![number.into_iter().collect(); stops.len()];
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
            let scoping = if first.kind == Kind::Direct { Scoping::Everyone } else { site.scoping };
            let handler = plan.handler(site.handler);
            let is_at_exec = is_exec(first.trigger);
            parts.push(Part { handler, scoping, is_at_exec, constants, switch, logs_as });
        }

        let mut attachments = Vec::new();
        for (stop, row) in stops.iter().zip(&rows) {
            let start = self.control.len() as u32;
            self.control.extend(row.iter().flat_map(|value| value.to_le_bytes()));
            let switches = stop.sites.iter().zip(&parts);
            attachments.push(Attachment {
                trigger: stop.trigger.clone(),
                cookie: start.into(),
                event: attachments.len() as u32,
                owners: stop.sites.iter().map(|site| site.owner).collect(),
                switches: switches
                    .filter_map(|(site, part)| Some((site.owner, start + part.switch?)))
                    .collect(),
            });
        }
        (parts, attachments)
    }

    /// Puts the attachments in events, and gives each event a table of its rows.
    fn add_tables(&mut self, attachments: &mut [Attachment], last: u32) -> RowLookup {
        const TABLE_SIZE: usize = 4 * SMALLEST_PAGE as usize;
        let first_table = self.control.len();
        let mut events = Numbering::default();
        for attachment in attachments {
            attachment.event = events.by_page_offset(&attachment.trigger);
            let table = first_table + attachment.event as usize * TABLE_SIZE;
            self.control.resize(self.control.len().max(table + TABLE_SIZE), 0);
            let entry = table + 4 * uprobe_events::page_offset(&attachment.trigger) as usize;
            let row = std::mem::replace(&mut attachment.cookie, table as u64) as u32;
            self.control[entry..entry + 4].copy_from_slice(&row.to_le_bytes());
        }
        let table = self.control.len() - TABLE_SIZE;
        RowLookup::ByPageOffset { last, table: table as u32, by_cookie: table > first_table }
    }

    fn add_program(&mut self, variants: &[Variant<'a>]) -> Result<(), Error> {
        let target = self.shared.target;
        let Some(first) = variants.iter().flatten().next() else { return Ok(()) };
        let first_row = self.control.len();
        let (mut bodies, mut attachments, mut widest) = (Vec::new(), Vec::new(), 0);
        for (number, stops) in (0..).zip(variants) {
            let start = self.control.len();
            let (parts, more) = self.add_rows(stops, (variants.len() > 1).then_some(number));
            widest = widest.max((self.control.len() - start) / stops.len());
            bodies.push(parts);
            attachments.extend(more);
        }
        let last = attachments.last().map_or(0, |attachment| attachment.cookie as u32);
        // The verifier takes any variant to read any row.
        self.control.resize(last as usize + widest, 0);
        let row = match attachments.len() {
            _ if let Some(is_exit) = syscall_table::is_exit(first.trigger) => {
                let (bytes, merged) =
                    syscall_table::merge(self.shared.plan.arch, attachments, is_exit);
                let table = self.control.len() as u32;
                self.control.extend(bytes);
                attachments = vec![merged];
                RowLookup::BySyscall { last, table }
            }
            _ if self.control.len() == first_row => RowLookup::None,
            1 => RowLookup::At(last),
            _ if self.packs(first.kind) => self.add_tables(&mut attachments, last),
            _ => RowLookup::ByCookie { last },
        };
        if row == RowLookup::None {
            let mut events = Numbering::default();
            attachments.iter_mut().for_each(|it| it.event = events.by_instruction(&it.trigger));
        }

        let parts = || bodies.iter().flatten();
        let kind = first.kind;
        let sleepable = kind.in_user_space()
            && target.vma_members.is_some()
            && parts().any(|part| reads_user_memory(part.handler));
        let suits_multi_link =
            parts().all(|part| suits_multi_link(self.shared.plan.arch, part.handler, kind));
        let routine = Routine { kind, sleepable, row };
        let (code, scratch_size) = lower::program(self.shared, routine, &bodies)?;
        self.scratch_size = self.scratch_size.max(scratch_size);
        self.programs.push(Program {
            name: format!("bprobe_{}", self.programs.len()),
            kind,
            sleepable,
            code,
            uses_cookie: matches!(
                row,
                RowLookup::ByCookie { .. } | RowLookup::ByPageOffset { by_cookie: true, .. }
            ),
            suits_multi_link,
            attachments,
        });
        Ok(())
    }

    /// Adds the programs that keep [`MapId::Family`]. They have no owner.
    fn follow_family(&mut self) -> Result<(), Error> {
        let scope = self.shared.target.scope;
        if scope.has_family {
            return Ok(());
        }
        for (event, code) in lower::family_programs(self.shared)? {
            self.add_ownerless(event, format!("sched_process_{event}"), code);
        }
        Ok(())
    }

    fn add_ownerless(&mut self, name: &str, tracepoint: String, code: Code) {
        self.programs.push(Program {
            name: format!("bprobe_{name}"),
            kind: Kind::RawTracepoint,
            sleepable: false,
            code,
            uses_cookie: false,
            suits_multi_link: false,
            attachments: vec![Attachment {
                trigger: Trigger::RawTracepoint { name: tracepoint },
                cookie: 0,
                event: 0,
                owners: Vec::new(),
                switches: Vec::new(),
            }],
        });
    }

    /// The control data, the books, and those other maps that some program uses.
    fn supporting_maps(&self) -> impl Iterator<Item = Map> + use<> {
        let Shared { plan, target, pool, .. } = self.shared;
        let uses = self.programs.iter().flat_map(|program| program.code.map_uses());
        let used: BTreeSet<MapId> =
            uses.map(|(_, map)| *map).chain([MapId::Control, MapId::Books]).collect();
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
            map(MapId::Control, MapKind::Array, 4, self.control.len() as u32, 1),
            map(MapId::Scope, MapKind::Array, 4, ScopeData::size(target.scope.checks.pids), 1),
            map(MapId::Books, MapKind::PerCpuArray, 4, 8 * Ledger::of(plan).end(), 1),
            map(MapId::Records, MapKind::RingBuffer, 0, 0, target.buffer_size),
            map(MapId::Logs, MapKind::RingBuffer, 0, 0, LOG_BUFFER_SIZE),
            map(MapId::Scratch, MapKind::Array, 4, scratch_size, pool.slots),
            map(MapId::Family, MapKind::Hash, 8, 8, FAMILY_SIZE),
            map(MapId::Cgroup, MapKind::CgroupArray, 4, 4, 1),
            map(MapId::Containers, MapKind::Hash, 8, 8, ScopeData::MAX_CONTAINERS),
        ];
        maps.into_iter().filter(move |map| used.contains(&map.id))
    }
}

pub fn reads_user_memory(handler: &Handler) -> bool {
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
fn suits_multi_link(arch: Arch, handler: &Handler, kind: Kind) -> bool {
    let returns = kind == Kind::Kretprobe;
    !handler.any(|node| match node {
        Node::Expr(Expr::Register(register)) => !arch.ftrace_saves(*register, returns),
        Node::Expr(Expr::Context(Context::Call)) => returns,
        _ => matches!(node, Node::Stmt(Stmt::Stack { .. })),
    })
}
