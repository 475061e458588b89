//! The kernel's own count of how often our programs ran, to hold their books against.
//!
//! It is `run_cnt`, the only count that every kind of attachment has. The kernel keeps it only
//! while someone asks for BPF statistics, and then reads the clock twice around every BPF program.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use aya::programs::{ProgramType, loaded_programs};
use aya::sys::{Stats, enable_stats};
use probe_ebpf::Program;
use probe_host::error::{Doing, Result};
use probe_host::sys::bpf::{run_count, run_time};
use probe_host::sys::is_withheld;

use super::links::Links;
use super::store::Store;
use crate::batches::{BatchId, ByBatch};

/// How long a run that has entered itself in the books may take to reach the kernel's count.
const LONGEST_RETURN: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(1);

pub(super) struct RunCounts {
    /// The kernel counts for as long as this is open.
    _statistics: OwnedFd,
    programs: RefCell<ByBatch<OwnedFd>>,
    /// The runs and the nanoseconds of the programs that have been let go.
    retired_runs: u64,
    retired_time: u64,
}

impl RunCounts {
    /// `None` without CAP_SYS_ADMIN, and where counting would slow down someone else.
    pub(super) fn start() -> Option<Self> {
        if is_withheld("stats") || has_hot_programs() {
            return None;
        }
        let _statistics = enable_stats(Stats::RunTime).ok()?;
        Some(Self { _statistics, programs: RefCell::default(), retired_runs: 0, retired_time: 0 })
    }

    /// Keeps a program loaded, so that its count can be read after it is detached. One that serves
    /// no site, but follows processes, keeps no books.
    pub(super) fn add(&self, program: &Program, loaded: BorrowedFd<'_>) -> io::Result<()> {
        if program.attachments.iter().any(|attachment| !attachment.owners.is_empty()) {
            self.programs.borrow_mut().push(loaded.try_clone_to_owned()?);
        }
        Ok(())
    }

    pub(super) fn seal(&mut self, batch: BatchId) {
        self.programs.get_mut().seal(batch);
    }

    /// Lets go of programs that have been detached, and keeps their counts.
    pub(super) fn retire(&mut self, batch: BatchId) -> io::Result<()> {
        for program in self.programs.get_mut().remove(batch) {
            self.retired_runs = self.retired_runs.wrapping_add(run_count(program.as_fd())?);
            self.retired_time = self.retired_time.wrapping_add(run_time(program.as_fd())?);
        }
        Ok(())
    }

    /// The runs that the kernel counted, less those in the books, once the run has stopped.
    ///
    /// Programs go on running idle until they are detached, which can take long. So that is waited
    /// for only if the two counts differ.
    pub(super) fn unexplained(&self, store: &Store<'_>, links: &mut Links) -> Result<u64> {
        let gap =
            || Ok(self.total(run_count, self.retired_runs)?.wrapping_sub(store.accounted_runs()?));
        if let Ok(0) = gap() {
            return Ok(0);
        }
        links.close_and_wait();
        let began = Instant::now();
        loop {
            match gap() {
                Ok(1..) if began.elapsed() < LONGEST_RETURN => thread::sleep(PAUSE),
                outcome => return outcome,
            }
        }
    }

    /// The nanoseconds that the programs have run.
    pub(super) fn time(&self) -> Result<u64> {
        self.total(run_time, self.retired_time)
    }

    fn total(&self, figure: fn(BorrowedFd<'_>) -> io::Result<u64>, start: u64) -> Result<u64> {
        let programs = self.programs.borrow();
        let mut counts = programs.iter().map(|program| figure(program.as_fd()));
        let total =
            counts.try_fold(start, |sum: u64, count| count.map(|count| sum.wrapping_add(count)));
        total.doing(|| "read how often the BPF programs ran")
    }
}

/// Whether programs are loaded that run for each packet or each decision of the scheduler, where
/// two more readings of the clock would show.
fn has_hot_programs() -> bool {
    use ProgramType::{SchedAction, SchedClassifier, StructOps, Xdp};
    let hot = [Xdp, SchedClassifier, SchedAction, StructOps].map(Into::into);
    loaded_programs().flatten().any(|program| hot.contains(&program.program_type()))
}
