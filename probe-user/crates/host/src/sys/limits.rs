//! The limits on this process, and lifting them.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{Error, MORE_THREADS, Result};

/// With fewer file descriptors, a file that can't be opened could be mistaken for a missing one.
const FEWEST_FILES: u64 = 64;
/// The kernel's own ceiling, unless `fs.nr_open` was changed.
const MOST_FILES: u64 = 1 << 20;
/// More threads would take memory from the traced system, and index little faster.
const MOST_THREADS: usize = 16;

/// Raises the resource limits, and starts the threads that index debug info. Fork COMMAND before
/// this, or it inherits the new limits.
pub fn make_room() -> Result<()> {
    lift(Resource::Nofile, Some(MOST_FILES));
    // Before Linux 5.11, BPF maps count as locked memory. perf's buffers always do.
    lift(Resource::Memlock, None);
    if let Some(files) = getrlimit(Resource::Nofile).current.filter(|files| *files < FEWEST_FILES) {
        return Err(Error::system(format!("the limit of {files} open files is too low"))
            .hint(format!("raise it to {FEWEST_FILES} or more with `ulimit -n`")));
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build_global()
        .map_err(|cause| Error::system(format!("can't start a thread: {cause}")).hint(MORE_THREADS))
}

/// For a trial of BPF before COMMAND is forked, which must keep the limit that it was given.
pub fn with_locked_memory<T>(trial: impl FnOnce() -> T) -> T {
    let given = getrlimit(Resource::Memlock);
    lift(Resource::Memlock, None);
    let outcome = trial();
    // Lowering a limit can't fail.
    let _ = setrlimit(Resource::Memlock, given);
    outcome
}

/// Raises a limit as far as our privileges allow. If that is not enough, the call that reaches the
/// limit reports it.
fn lift(resource: Resource, wanted: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    let enough = maximum.zip(wanted).map(|(maximum, wanted)| maximum.max(wanted));
    let _ = setrlimit(resource, Rlimit { current: enough, maximum: enough })
        .or_else(|_| setrlimit(resource, Rlimit { current: maximum, maximum }));
}

/// The most frames of a call stack that the kernel follows, for BPF and for perf.
pub fn max_stack() -> Option<u32> {
    super::setting("/proc/sys/kernel/perf_event_max_stack")
}
