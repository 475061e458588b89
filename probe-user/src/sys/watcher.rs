//! Acts on a task's fork, exec or mapping before the task gets much further.
//!
//! No interface but ptrace makes a task wait for a tracer. So each CPU has a real-time thread that
//! the kernel's record wakes, and that preempts the task. The task may still move to another CPU
//! and run on, so a listener must be able to tell when it came too late.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::perf_record::Record;
use super::perf_ring::{Rings, Watch};

const RING_SIZE: usize = 64 << 10;
const STACK_SIZE: usize = 256 << 10;

pub(crate) trait Listener: Send + 'static {
    /// The records come one at a time, oldest first.
    fn hear(&mut self, record: &Record<'_>);
}

pub(crate) struct Watcher<L> {
    shared: Arc<Mutex<(Rings, L)>>,
    /// Closing it ends the threads.
    running: Option<PipeWriter>,
    threads: Vec<JoinHandle<()>>,
}

impl<L: Listener> Watcher<L> {
    /// Returns once every thread is on its CPU.
    pub(crate) fn start(watch: Watch, listener: L) -> io::Result<Self> {
        let rings = Rings::open(Watch { wakes: true, ..watch }, RING_SIZE)?;
        let outputs =
            rings.outputs(0).map(|(cpu, ring)| Ok((cpu, ring.as_fd().try_clone_to_owned()?)));
        let outputs: Vec<(u32, OwnedFd)> = outputs.collect::<io::Result<_>>()?;
        let (ended, running) = io::pipe()?;
        let ended = Arc::new(ended);
        let shared = Arc::new(Mutex::new((rings, listener)));
        let mut watcher = Self { shared, running: Some(running), threads: Vec::new() };
        let (starting, all_started) = mpsc::channel::<()>();
        for (cpu, ring) in outputs {
            let (shared, ended, starting) =
                (watcher.shared.clone(), ended.clone(), starting.clone());
            let work = move || {
                take_precedence_on(cpu);
                drop(starting);
                while wait_for_record(&ring, &ended) {
                    catch_up(&shared, |_| ());
                }
            };
            let builder = thread::Builder::new().name("watcher".into()).stack_size(STACK_SIZE);
            watcher.threads.push(builder.spawn(work)?);
        }
        drop(starting);
        // This fails as soon as no sender is left.
        let _ = all_started.recv();
        Ok(watcher)
    }

    /// Lends the listener, once it has heard all that has happened so far.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut L) -> T) -> T {
        catch_up(&self.shared, work)
    }
}

impl<L> Drop for Watcher<L> {
    fn drop(&mut self) {
        self.running = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn catch_up<L: Listener, T>(shared: &Mutex<(Rings, L)>, then: impl FnOnce(&mut L) -> T) -> T {
    let (rings, listener) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
    rings.drain(|record| {
        listener.hear(&record);
        ControlFlow::Continue(())
    });
    then(listener)
}

/// False once the watcher is dropped, or all the tasks of the ring have ended.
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
