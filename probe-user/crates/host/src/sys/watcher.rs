//! Acts on a task's fork, exec or mapping before the task gets much further.
//!
//! No interface but ptrace makes a task wait for a tracer. So each CPU has a real-time thread that
//! the kernel's record wakes, and that preempts the task. The task may still move to another CPU
//! and run on, so a listener must be able to tell when it came too late.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::io::{self, PipeReader, PipeWriter};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::perf_event::PerfEvent;
use super::perf_record::Record;
use super::perf_ring::{Rings, Watch};
use super::tasks;

const RING_SIZE: usize = 64 << 10;
const STACK_SIZE: usize = 256 << 10;
const CPU_CHECK_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How often a process's threads are listed, in the hope that none starts or ends meanwhile.
const MOST_LISTINGS: usize = 8;
/// Each thread takes an event for each CPU, and each event a file descriptor.
const MOST_EVENTS: usize = 16 << 10;

pub trait Listener: Send + 'static {
    /// The records come one at a time, oldest first.
    fn hear(&mut self, record: &Record<'_>);
    /// A CPU has come online, and what happened there until now went unheard.
    fn note_unwatched_cpu(&mut self);
}

pub struct Watcher<L> {
    shared: Arc<Mutex<Shared<L>>>,
    /// Closing it ends the threads.
    running: Option<PipeWriter>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared<L> {
    rings: Rings,
    /// The events on the threads of a family, which write to the rings.
    _on_threads: Vec<PerfEvent>,
    /// The CPUs that those events cover, online or not.
    lasting_cpus: HashSet<u32>,
    /// The CPUs whose rings have a thread.
    served_cpus: HashSet<u32>,
    listener: L,
}

impl<L: Listener> Watcher<L> {
    /// Returns once every thread is on its CPU. A family starts from all the threads of its process.
    /// If they are too many, or change too fast to be listed, the listener hears the whole machine.
    pub fn start(watch: Watch, listener: L) -> io::Result<Self> {
        let watch = Watch { wakes: true, ..watch };
        let (rings, on_threads, lasting_cpus) = match watch_family(watch)? {
            Some((rings, events)) => {
                let cpus = rings.outputs(0).map(|(cpu, _)| cpu).collect();
                (rings, events, cpus)
            }
            None => {
                let rings = Rings::open(Watch { family: None, ..watch }, RING_SIZE)?;
                (rings, Vec::new(), HashSet::new())
            }
        };
        let needs_cpu_checks = lasting_cpus.is_empty();
        let served_cpus = HashSet::new();
        let shared = Shared { rings, _on_threads: on_threads, lasting_cpus, served_cpus, listener };
        let (shared, (ended, running)) = (Arc::new(Mutex::new(shared)), io::pipe()?);
        let ended = Arc::new(ended);
        let mut watcher =
            Self { shared: shared.clone(), running: Some(running), threads: Vec::new() };
        serve_new_rings(&shared, &ended, &mut watcher.threads)?;
        if needs_cpu_checks {
            watcher.threads.push(spawn(move || check_cpus_until_ended(&shared, &ended))?);
        }
        Ok(watcher)
    }

    /// Lends the listener, once it has heard all that has happened so far.
    pub fn with<T>(&self, work: impl FnOnce(&mut L) -> T) -> T {
        let mut shared = lock(&self.shared);
        shared.catch_up();
        work(&mut shared.listener)
    }

    /// Like [`Self::with`], but first tells the listener of any CPU that has come online unwatched.
    pub fn with_cpus_checked<T>(&self, work: impl FnOnce(&mut L) -> T) -> T {
        lock(&self.shared).follow_cpus();
        self.with(work)
    }
}

impl<L> Drop for Watcher<L> {
    fn drop(&mut self) {
        self.running = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl<L: Listener> Shared<L> {
    fn catch_up(&mut self) {
        self.rings.drain(|record| {
            self.listener.hear(&record);
            ControlFlow::Continue(())
        });
    }

    fn follow_cpus(&mut self) {
        let mut has_gap = false;
        let followed = self.rings.follow_cpus(|arrival| {
            has_gap |= !self.lasting_cpus.contains(&arrival.cpu);
            Ok(())
        });
        if has_gap || followed.is_err() {
            self.listener.note_unwatched_cpu();
        }
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The rings and the events that feed them, if there is a family and all its threads were reached.
fn watch_family(watch: Watch) -> io::Result<Option<(Rings, Vec<PerfEvent>)>> {
    let Some(pid) = watch.family else { return Ok(None) };
    // A ring can't be polled once its task has ended, so the rings belong to our own main thread.
    let silent = Watch { wakes: true, family: Some(std::process::id()), ..Watch::default() };
    let rings = Rings::open(silent, RING_SIZE)?;
    for _ in 0..MOST_LISTINGS {
        let (threads, mut events) = (tasks::threads(pid), Vec::new());
        if threads.len() * rings.outputs(0).count() > MOST_EVENTS {
            break;
        }
        for thread in &threads {
            for (cpu, ring) in rings.outputs(0) {
                let event = match (Watch { family: Some(*thread), ..watch }).open(cpu) {
                    Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => break,
                    Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => return Ok(None),
                    event => event?,
                };
                event.redirect_to(ring)?;
                event.enable()?;
                events.push(event);
            }
        }
        if tasks::has_only_threads(pid, &threads) {
            return Ok(Some((rings, events)));
        }
    }
    Ok(None)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("watcher".into()).stack_size(STACK_SIZE).spawn(work)
}

/// Gives each ring that has no thread one, and waits until those are on their CPUs.
fn serve_new_rings<L: Listener>(
    shared: &Arc<Mutex<Shared<L>>>,
    ended: &Arc<PipeReader>,
    threads: &mut Vec<JoinHandle<()>>,
) -> io::Result<()> {
    let outputs: Vec<(u32, OwnedFd)> = {
        let Shared { rings, served_cpus, .. } = &mut *lock(shared);
        let new = rings.outputs(0).filter(|(cpu, _)| served_cpus.insert(*cpu));
        new.map(|(cpu, ring)| Ok((cpu, ring.as_fd().try_clone_to_owned()?)))
            .collect::<io::Result<_>>()?
    };
    let (starting, all_started) = mpsc::channel::<()>();
    for (cpu, ring) in outputs {
        let (shared, ended, starting) = (shared.clone(), ended.clone(), starting.clone());
        threads.push(spawn(move || {
            take_precedence_on(cpu);
            drop(starting);
            while wait_for_record(&ring, &ended) {
                lock(&shared).catch_up();
                // A thread can't stay on a CPU while that is offline.
                if sched_getcpu() != cpu as usize {
                    take_precedence_on(cpu);
                }
            }
        })?);
    }
    drop(starting);
    // This fails as soon as no sender is left.
    let _ = all_started.recv();
    Ok(())
}

fn check_cpus_until_ended<L: Listener>(shared: &Arc<Mutex<Shared<L>>>, ended: &Arc<PipeReader>) {
    let mut threads = Vec::new();
    let wait = || poll(&mut [PollFd::new(&**ended, PollFlags::IN)], Some(&CPU_CHECK_PERIOD));
    while rustix::io::retry_on_intr(wait) == Ok(0) {
        lock(shared).follow_cpus();
        // The listener knows of the gap already, and the other threads drain this ring too.
        let _ = serve_new_rings(shared, ended, &mut threads);
    }
    threads.into_iter().for_each(|thread| drop(thread.join()));
}

/// False once the watcher is dropped.
fn wait_for_record(ring: &OwnedFd, ended: &PipeReader) -> bool {
    let mut files = [PollFd::new(ring, PollFlags::IN), PollFd::new(ended, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut files, None)).is_ok()
        && files[0].revents() == PollFlags::IN
        && files[1].revents().is_empty()
}

/// Where a cgroup forbids either step, the thread is only late more often.
fn take_precedence_on(cpu: u32) {
    let lowest_priority: libc::c_int = 1;
    // SAFETY: the kernel's `sched_param` is one `int`, which it only reads. musl has no wrapper.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_FIFO, &lowest_priority) };
    if (cpu as usize) < CpuSet::MAX_CPU {
        let mut only = CpuSet::new();
        only.set(cpu as usize);
        let _ = sched_setaffinity(None, &only);
    }
}
