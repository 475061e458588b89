//! Opening and controlling a perf event.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use probe_common::plan::PerfCounter;

/// A disabled event for a definition in tracefs. It places breakpoints and runs BPF all the same.
pub fn counter(id: u64) -> perf_event_attr {
    disabled(perf::PERF_TYPE_TRACEPOINT, id)
}

/// A disabled event that counts nothing.
pub fn dummy() -> perf_event_attr {
    disabled(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_DUMMY.into())
}

/// A disabled timer, which can tell its [`PerfEvent::throttled_ticks`].
pub fn cpu_clock(period_ns: u64) -> perf_event_attr {
    let mut attr = disabled(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_CPU_CLOCK.into());
    attr.sample_period = period_ns;
    attr.read_format = perf::PERF_FORMAT_TOTAL_TIME_RUNNING.into();
    attr
}

/// A disabled counter that overflows once in each period.
pub fn sampling(counter: PerfCounter) -> perf_event_attr {
    let mut attr = disabled(counter.kind, counter.config);
    attr.sample_period = counter.period;
    attr
}

/// A disabled hardware watchpoint that overflows at each write to these bytes.
pub fn watchpoint(bytes: Range<u64>) -> perf_event_attr {
    let mut attr = disabled(perf::PERF_TYPE_BREAKPOINT, 0);
    attr.sample_period = 1;
    attr.bp_type = perf::HW_BREAKPOINT_W;
    attr.__bindgen_anon_3.bp_addr = bytes.start;
    attr.__bindgen_anon_4.bp_len = bytes.end - bytes.start;
    attr
}

fn disabled(type_: u32, config: u64) -> perf_event_attr {
    let mut attr = perf_event_attr { type_, config, ..Default::default() };
    attr.set_disabled(1);
    attr
}

#[derive(Debug)]
pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// `None` stands for every task, or every CPU.
    pub fn open(attr: perf_event_attr, pid: Option<u32>, cpu: Option<u32>) -> io::Result<Self> {
        let number = |given: Option<u32>| given.map_or(-1, u32::cast_signed);
        Self::open_with(attr, number(pid), number(cpu), 0)
    }

    /// A kprobe or uprobe, at an offset in the function or file of this name.
    pub fn open_probe(
        mut attr: perf_event_attr,
        name: &CStr,
        offset: u64,
        pid: Option<u32>,
        cpu: Option<u32>,
    ) -> io::Result<Self> {
        attr.__bindgen_anon_3.config1 = name.as_ptr().expose_provenance() as u64;
        attr.__bindgen_anon_4.config2 = offset;
        Self::open(attr, pid, cpu)
    }

    /// For the tasks of a cgroup and of those below it, given as its open directory.
    pub fn open_in_cgroup(
        attr: perf_event_attr,
        cgroup: BorrowedFd<'_>,
        cpu: u32,
    ) -> io::Result<Self> {
        Self::open_with(attr, cgroup.as_raw_fd(), cpu.cast_signed(), perf::PERF_FLAG_PID_CGROUP)
    }

    fn open_with(mut attr: perf_event_attr, whom: i32, cpu: i32, flags: u32) -> io::Result<Self> {
        attr.size = size_of::<perf_event_attr>() as u32;
        let flags = flags | perf::PERF_FLAG_FD_CLOEXEC;
        // SAFETY: `attr` is a whole struct of the size that it states; the kernel checks any pointer in it.
        let fd = checked(unsafe { perf_event_open(&mut attr, whom, cpu, -1, flags.into()) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// The id by which its samples name it.
    pub fn id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: the kernel writes one `u64` there.
        checked(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) })?;
        Ok(id)
    }

    /// How often it has fired while enabled.
    pub fn count(&self) -> io::Result<u64> {
        self.read().map(|[count, _]| count)
    }

    /// How many ticks of a CPU clock the kernel left out because it throttled the event. The clock
    /// stands still meanwhile, but the event's running time goes on. The event must be a
    /// [`cpu_clock`].
    pub fn throttled_ticks(&self, period_ns: u64) -> io::Result<u64> {
        /// The kernel lengthens any shorter period to this.
        const SHORTEST_PERIOD_NS: u64 = 10_000;
        let [clock, running] = self.read()?;
        let period_ns = period_ns.max(1);
        let ticked_ns = u128::from(clock) * u128::from(period_ns)
            / u128::from(period_ns.max(SHORTEST_PERIOD_NS));
        Ok(running.saturating_sub(ticked_ns as u64) / period_ns)
    }

    /// The count, and the one further word that `read_format` may ask for.
    fn read(&self) -> io::Result<[u64; 2]> {
        let mut words = [[0; 8]; 2];
        rustix::io::read(&self.0, words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    /// Records only the hits that pass a filter in the syntax of tracefs.
    pub fn set_filter(&self, filter: &CStr) -> io::Result<()> {
        // SAFETY: the kernel only reads the string, up to its NUL.
        checked(unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), filter.as_ptr().cast_mut()) })
            .map(drop)
    }

    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: a perf event's descriptor, and no pointer.
        checked(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    pub fn disable(&self) -> io::Result<()> {
        // SAFETY: as in `enable`.
        checked(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Sends this event's records to the buffer of another on the same CPU.
    pub fn redirect_to(&self, other: &Self) -> io::Result<()> {
        // SAFETY: as in `enable`.
        checked(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), other.0.as_raw_fd()) }).map(drop)
    }

    pub fn set_program(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: as in `enable`.
        checked(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program.as_raw_fd().cast_unsigned()) })
            .map(drop)
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
