//! The table of processes: what is known of each, from its fork until nothing can ask about it.
//!
//! The table follows perf's records of forks and execs. Each starts a new *life* under the task's id,
//! and ends the one before. Exit records are not used: they can be lost, and perf also sends one for
//! a set-id exec and for a main thread that others outlive. Instead, a sweep asks the kernel which
//! tasks still exist, and forgets the ended lives that no record and no table can refer to.
//!
//! After a sweep, the table has at most:
//!
//! - one life for each task that exists;
//! - [`MOST_ENDED`] ended lives whose records may still be unread;
//! - [`MOST_LIVES_PER_ID`] more for each id that a table of the run holds.
//!
//! The next sweep is due after [`SWEEP_PERIOD`] new lives. If the last sweep kept more than that for
//! existing tasks and the run's tables, it waits for as many. So a fork costs amortised constant time.

use rustc_hash::FxHashMap;

use crate::sys::clock::now;
use crate::sys::perf_record::{Record, RecordKind, TaskId};
use crate::sys::tasks;

const SWEEP_PERIOD: usize = 2048;
const MOST_ENDED: usize = 32 << 10;
const MOST_LIVES_PER_ID: usize = 64;

/// What a table keeps for each task. A fork copies it.
pub trait TaskState: Clone + Default {
    /// Whether each thread has a state under its own id. Otherwise they share that of their pid.
    const IS_PER_THREAD: bool;

    fn after_exec(&self) -> Self;
}

/// The time from a task's fork or exec to its next exec or its end.
#[derive(Default)]
pub struct Life<T> {
    /// 0 if no record told of its start.
    pub since: u64,
    /// A time by which it had surely ended.
    ended_by: Option<u64>,
    pub state: T,
}

#[derive(Default)]
struct History<T> {
    /// Oldest first.
    lives: Vec<Life<T>>,
    /// Some lives were forgotten while a table held the id.
    is_incomplete: bool,
}

#[derive(Default)]
pub struct ProcessTable<T> {
    by_id: FxHashMap<u32, History<T>>,
    /// How many lives have begun since the last sweep, and how many that sweep had to keep.
    new_lives: usize,
    lasting_lives: usize,
    has_overflowed: bool,
}

impl<T: TaskState> ProcessTable<T> {
    pub fn follow(&mut self, record: &Record<'_>) {
        let key = |task: TaskId| if T::IS_PER_THREAD { task.tid } else { task.pid };
        let id = key(record.task);
        let state = match record.kind {
            RecordKind::Fork { parent } if key(parent) != id => self.get(key(parent)).cloned(),
            RecordKind::Comm { exec: true, .. } => self.get(id).map(T::after_exec),
            _ => return,
        };
        let lives = &mut self.by_id.entry(id).or_default().lives;
        if let Some(previous) = lives.last_mut() {
            previous.ended_by = Some(record.time);
        }
        lives.push(Life { since: record.time, ended_by: None, state: state.unwrap_or_default() });
        self.new_lives += 1;
    }

    /// Oldest first.
    pub fn lives(&self, id: u32) -> &[Life<T>] {
        self.by_id.get(&id).map_or(&[], |history| &history.lives)
    }

    /// Whether [`Self::lives`] may have forgotten a life that a row of the run's tables refers to.
    pub fn is_incomplete(&self, id: u32) -> bool {
        self.by_id.get(&id).is_some_and(|history| history.is_incomplete)
    }

    /// The state of the latest life.
    pub fn get(&self, id: u32) -> Option<&T> {
        self.lives(id).last().map(|life| &life.state)
    }

    /// The latest life, which is added if the task is unknown.
    pub fn entry(&mut self, id: u32) -> &mut Life<T> {
        let lives = &mut self.by_id.entry(id).or_default().lives;
        if lives.is_empty() {
            lives.push(Life::default());
            self.new_lives += 1;
        }
        let latest = lives.len() - 1;
        &mut lives[latest]
    }

    pub fn states_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.by_id.values_mut().flat_map(|history| &mut history.lives).map(|life| &mut life.state)
    }

    /// Whether a bound has made the table forget a life that may still be asked about.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    pub fn is_sweep_due(&self) -> bool {
        self.new_lives >= SWEEP_PERIOD.max(self.lasting_lives)
    }

    /// Forgets the lives that ended before `read_until`, the time up to which all records have been
    /// dealt with, unless a table of the run holds their id.
    pub fn sweep(&mut self, read_until: u64, is_in_table: impl Fn(u32) -> bool) {
        let mut unread = Vec::new();
        for (id, History { lives, is_incomplete }) in &mut self.by_id {
            if let Some(latest) = lives.last_mut()
                && latest.ended_by.is_none()
                && !tasks::exists(*id)
            {
                latest.ended_by = Some(now());
            }
            *is_incomplete =
                is_in_table(*id) && (*is_incomplete || lives.len() > MOST_LIVES_PER_ID);
            self.has_overflowed |= *is_incomplete;
            if *is_incomplete || !is_in_table(*id) {
                let ends = lives.iter().filter_map(|life| life.ended_by);
                unread.extend(ends.filter(|end| *end >= read_until));
            }
        }
        unread.sort_unstable();
        let excess = unread.len().saturating_sub(MOST_ENDED);
        self.has_overflowed |= excess > 0;
        let oldest_kept = unread[..excess].last().map_or(read_until, |dropped| dropped + 1);

        self.by_id.retain(|id, History { lives, is_incomplete }| {
            if *is_incomplete || !is_in_table(*id) {
                lives.retain(|life| life.ended_by.is_none_or(|end| end >= oldest_kept));
            }
            *is_incomplete || !lives.is_empty()
        });
        self.new_lives = 0;
        self.lasting_lives = self.len().saturating_sub(unread.len() - excess);
    }

    fn len(&self) -> usize {
        self.by_id.values().map(|history| history.lives.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of execs that lead to a process.
    impl TaskState for u32 {
        const IS_PER_THREAD: bool = false;

        fn after_exec(&self) -> Self {
            self + 1
        }
    }

    /// No task has an id from here on, so a sweep finds that these have ended.
    const GONE: u32 = tasks::PID_LIMIT;

    /// Forks and execs each process from our own, and gives the largest size after a sweep.
    fn run_short_processes(
        table: &mut ProcessTable<u32>,
        pids: impl Iterator<Item = u32>,
        read_until: fn() -> u64,
        in_table: u32,
    ) -> usize {
        let process = |pid| TaskId { pid, tid: pid };
        let parent = process(std::process::id());
        table.entry(parent.pid).state = 7;
        let mut largest = 0;
        for pid in pids {
            for kind in [RecordKind::Fork { parent }, RecordKind::Comm { name: b"", exec: true }] {
                table.follow(&Record { time: now(), cpu: 0, lane: 0, task: process(pid), kind });
            }
            if table.is_sweep_due() {
                table.sweep(read_until(), |id| id == in_table);
                largest = largest.max(table.len());
            }
        }
        largest
    }

    #[test]
    fn of_many_short_processes_only_the_living_and_those_in_tables_stay() {
        let mut table = ProcessTable::default();
        let largest = run_short_processes(&mut table, GONE..GONE + 100_000, now, GONE + 5);
        assert!((1..SWEEP_PERIOD).contains(&largest), "{largest}");
        let states = |id| Vec::from_iter(table.lives(id).iter().map(|life| life.state));
        assert_eq!([GONE + 4, GONE + 5, std::process::id()].map(states), [&[][..], &[7, 8], &[7]]);
        assert!(!table.has_overflowed());
    }

    #[test]
    fn unread_records_keep_their_processes_up_to_the_bound() {
        let mut table = ProcessTable::default();
        run_short_processes(&mut table, GONE..GONE + 10_000, || 0, 0);
        assert_eq!((table.len(), table.has_overflowed()), (20_001, false));
        let largest = run_short_processes(&mut table, GONE + 10_000..GONE + 30_000, || 0, 0);
        assert!(largest <= MOST_ENDED + 1 && table.has_overflowed(), "{largest}");
        assert_eq!((table.get(GONE), table.get(GONE + 20_000)), (None, Some(&8)));
    }

    #[test]
    fn an_id_in_a_table_that_is_reused_without_end_is_marked() {
        let mut table = ProcessTable::default();
        let largest = run_short_processes(&mut table, std::iter::repeat_n(GONE, 9000), now, GONE);
        assert!(largest <= MOST_LIVES_PER_ID && table.is_incomplete(GONE), "{largest}");
        table.sweep(now(), |_| false);
        assert!(!table.is_incomplete(GONE));
    }
}
