//! What each process had mapped when, so that its addresses can be named after it has gone.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use probe_backend::Scope;
use probe_binary::debuginfo::binary::Binary;
use probe_common::stack::Moment;
use probe_compiler::places::{FoundFile, Targets};
use probe_host::notice;
use probe_host::sys::maps::{self, Mapping};
use probe_host::sys::perf_record::RecordKind;
use probe_host::sys::perf_ring::{Rings, Watch};
use rustc_hash::{FxHashMap, FxHashSet};

use super::vdso;

const RING_SIZE: usize = 512 << 10;
/// How long after a process's end its events may still wait to be read.
const LINGER_NS: u64 = 30_000_000_000;

struct Mapped {
    mapping: Mapping,
    binary: OnceCell<Option<&'static Binary>>,
}

/// One program's life in a process: from a fork or an exec to the next.
#[derive(Clone, Default)]
struct Life {
    since: u64,
    /// With the times at which they were made.
    mapped: Vec<(u64, Rc<Mapped>)>,
}

#[derive(Default)]
pub(super) struct Processes {
    rings: Option<Rings>,
    lives: FxHashMap<u32, Vec<Life>>,
    /// Unless tables hold their addresses: the processes that have ended, and when.
    ended: Option<VecDeque<(u64, u32)>>,
    has_lost: bool,
    /// Its first life is bprobe's own child, which no probe sees.
    command: Option<u32>,
    /// Those whose maps were read after the records in hand were made.
    reread: FxHashSet<u32>,
    vdso: OnceCell<Option<&'static Binary>>,
}

pub(super) struct UserPlace {
    /// With the address as it was linked.
    pub(super) linked: Option<(&'static Binary, u64)>,
    pub(super) module: String,
}

impl Processes {
    pub(super) fn watch(scope: &Scope, keeps_ended: bool) -> Self {
        let family = scope.command.or(scope.pid);
        let watch = Watch { tasks: true, mappings: true, family, ..Watch::default() };
        let rings = Rings::open(watch, RING_SIZE).inspect_err(|cause| {
            notice::warn(format_args!("can't follow what processes map ({cause}), so those that end early will have no names"));
        });
        let mut processes = Self {
            rings: rings.ok(),
            ended: (!keeps_ended).then(VecDeque::new),
            command: scope.command,
            ..Self::default()
        };
        let everyone = || {
            std::fs::read_dir("/proc")
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
                .collect()
        };
        for pid in family.map_or_else(everyone, |pid| vec![pid]) {
            processes.read_maps(pid);
        }
        processes
    }

    /// Adds what a process has mapped now and we don't know of.
    fn read_maps(&mut self, pid: u32) {
        let lives = self.lives.entry(pid).or_insert_with(|| vec![Life::default()]);
        let Some(life) = lives.last_mut() else { return };
        for mapping in maps::executable(pid) {
            if life.mapped.iter().all(|(_, known)| known.mapping.range != mapping.range) {
                life.mapped
                    .push((life.since, Rc::new(Mapped { mapping, binary: OnceCell::new() })));
            }
        }
    }

    pub(super) fn sync(&mut self) {
        self.reread.clear();
        let Self { rings: Some(rings), lives, ended, has_lost, .. } = self else { return };
        if rings.is_cpu_check_due()
            && let Err(cause) = rings.follow_cpus(|_| Ok(()))
        {
            notice::warn_once(format!(
                "can't follow what processes map on a new CPU ({cause}), so some addresses will have no names"
            ));
        }
        rings.drain(|record| {
            let (pid, time) = (record.task.pid, record.time);
            match record.kind {
                RecordKind::Fork { parent } if parent.pid != pid => {
                    let inherited = lives.get(&parent.pid).and_then(|lives| lives.last()).map(|life| life.mapped.clone());
                    lives.entry(pid).or_default().push(Life { since: time, mapped: inherited.unwrap_or_default() });
                }
                RecordKind::Comm { exec: true, .. } => lives.entry(pid).or_default().push(Life { since: time, mapped: Vec::new() }),
                RecordKind::Mapping(new) => {
                    let mapping = Mapping::new(new.start..new.start.saturating_add(new.len), new.file_offset, new.inode, new.path);
                    let life = lives.entry(pid).or_insert_with(|| vec![Life::default()]).last_mut();
                    life.into_iter().for_each(|life| life.mapped.push((time, Rc::new(Mapped { mapping: mapping.clone(), binary: OnceCell::new() }))));
                }
                RecordKind::Exit if record.task.tid == pid => ended.iter_mut().for_each(|ended| ended.push_back((time, pid))),
                RecordKind::Lost(_) if !std::mem::replace(has_lost, true) => notice::warn("processes map files faster than bprobe can follow, so some addresses will have no names"),
                _ => {}
            }
            while let Some((end, pid)) = ended.as_mut().and_then(|ended| ended.pop_front_if(|(end, _)| end.saturating_add(LINGER_NS) < time)) {
                if let Some(own) = lives.get_mut(&pid) {
                    own.retain(|life| life.since > end);
                    if own.is_empty() {
                        lives.remove(&pid);
                    }
                }
            }
            ControlFlow::Continue(())
        });
    }

    /// For a stack without a time, which of the programs that its process ran it is from: the one
    /// that has the probed file at the first address, and then the most of the others mapped.
    pub(super) fn life_of(
        &self,
        moment: Moment,
        stack: &[u64],
        probed: Option<u64>,
    ) -> Option<usize> {
        let lives =
            self.lives.get(&moment.pid?).filter(|it| it.len() > 1 && moment.time.is_none())?;
        let fit = |life: &Life| {
            let mappings = || life.mapped.iter().map(|(_, mapped)| &mapped.mapping);
            let is_site = |it: &Mapping| {
                Some(it.inode) == probed && stack.first().is_some_and(|at| it.range.contains(at))
            };
            let is_mapped = |address: &&u64| mappings().any(|it| it.range.contains(*address));
            (mappings().any(is_site), stack.iter().filter(is_mapped).count())
        };
        let mut fits = Vec::from_iter(lives.iter().map(fit).zip(0..));
        fits.sort_unstable();
        let [(second, _), (best, life)] = fits.last_chunk()?;
        (best > second).then_some(*life)
    }

    /// `life` is what [`Self::life_of`] has found, if anything.
    pub(super) fn locate(
        &mut self,
        targets: &Targets,
        moment: Moment,
        life: Option<usize>,
        address: u64,
    ) -> Option<UserPlace> {
        let pid = moment.pid?;
        let mapped = self.find(pid, moment.time, life, address).or_else(|| {
            // Threads that were there before us map files unseen.
            self.reread.insert(pid).then(|| self.read_maps(pid))?;
            self.find(pid, moment.time, life, address)
        })?;
        let mapping = &mapped.mapping;
        let binary = *mapped.binary.get_or_init(|| {
            if vdso::is_mapped_by(mapping) {
                return *self.vdso.get_or_init(vdso::open);
            }
            let file = FoundFile::mapped(pid, mapping);
            let is_same_file = file
                .reachable
                .metadata()
                .is_ok_and(|now| now.ino() == mapping.inode || file.reachable.starts_with("/proc"));
            is_same_file
                .then(|| targets.open(&file).ok())
                .flatten()
                .or_else(|| targets.opened_before(&mapping.path, mapping.inode))
        });
        let linked = binary.and_then(|binary| {
            Some((
                binary,
                binary
                    .image?
                    .address_of(mapping.offset.wrapping_add(address - mapping.range.start))?,
            ))
        });
        Some(UserPlace { linked, module: mapping.path.display().to_string() })
    }

    /// What was at `address` at that time. Without a time, it must be the only file ever there.
    fn find(
        &self,
        pid: u32,
        time: Option<u64>,
        life: Option<usize>,
        address: u64,
    ) -> Option<Rc<Mapped>> {
        let time_or_end = time.unwrap_or(u64::MAX);
        let lives = self.lives.get(&pid)?;
        let lives = life.and_then(|life| lives.get(life..=life)).unwrap_or(lives);
        let unseen = usize::from(time.is_none() && self.command == Some(pid) && lives.len() > 1);
        let lives = lives.iter().skip(unseen).rev().filter(|life| life.since <= time_or_end);
        let mut older = (lives.take(if time.is_some() { 1 } else { usize::MAX }))
            .flat_map(|life| life.mapped.iter().rev())
            .filter(|(since, mapped)| {
                *since <= time_or_end && mapped.mapping.range.contains(&address)
            });
        let (_, newest) = older.next()?;
        let is_ambiguous = time.is_none() && older.any(|(_, other)| other.is_rival_of(newest));
        (!is_ambiguous).then(|| newest.clone())
    }
}

impl Mapped {
    /// Both are files, and they give an address different meanings.
    fn is_rival_of(&self, other: &Self) -> bool {
        let origin =
            |mapping: &Mapping| (mapping.inode, mapping.range.start.wrapping_sub(mapping.offset));
        let (own, other) = (&self.mapping, &other.mapping);
        own.inode != 0 && other.inode != 0 && origin(own) != origin(other)
    }
}
