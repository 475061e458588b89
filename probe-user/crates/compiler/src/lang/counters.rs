//! perf's generic hardware and software counters, by name.

use probe_common::plan::PerfCounter;
use probe_host::error::{Error, Result};

use super::excerpt;

/// The kernel's clocks take no shorter period.
const SHORTEST_TICK_NS: u64 = 10_000;

const fn software(name: &'static str, config: u64, period: u64) -> PerfCounter {
    PerfCounter { name, kind: PerfCounter::SOFTWARE, config, period }
}

const fn hardware(name: &'static str, config: u64, period: u64) -> PerfCounter {
    PerfCounter { name, kind: PerfCounter::HARDWARE, config, period }
}

/// `config` holds the cache, the operation (load 0, store 1) and the result (any 0, miss 1), a byte each.
const fn cache(name: &'static str, [cache, operation, result]: [u64; 3]) -> PerfCounter {
    let config = cache | operation << 8 | result << 16;
    PerfCounter { name, kind: PerfCounter::CACHE, config, period: 1_000_000 }
}

/// Each has bpftrace's default period, which scripts use.
pub const COUNTERS: [PerfCounter; 32] = [
    software("cpu-clock", 0, 1_000_000),
    software("task-clock", 1, 1_000_000),
    software("page-faults", 2, 100),
    software("context-switches", 3, 1000),
    software("cpu-migrations", 4, 1),
    software("minor-faults", 5, 100),
    software("major-faults", 6, 1),
    software("alignment-faults", 7, 1),
    software("emulation-faults", 8, 1),
    software("cgroup-switches", 11, 1),
    hardware("cpu-cycles", 0, 1_000_000),
    hardware("instructions", 1, 1_000_000),
    hardware("cache-references", 2, 1_000_000),
    hardware("cache-misses", 3, 1_000_000),
    hardware("branch-instructions", 4, 100_000),
    hardware("branch-misses", 5, 100_000),
    hardware("bus-cycles", 6, 100_000),
    hardware("stalled-cycles-frontend", 7, 1_000_000),
    hardware("stalled-cycles-backend", 8, 1_000_000),
    hardware("ref-cycles", 9, 1_000_000),
    cache("L1-dcache-loads", [0, 0, 0]),
    cache("L1-dcache-load-misses", [0, 0, 1]),
    cache("L1-dcache-stores", [0, 1, 0]),
    cache("L1-icache-load-misses", [1, 0, 1]),
    cache("LLC-loads", [2, 0, 0]),
    cache("LLC-load-misses", [2, 0, 1]),
    cache("LLC-stores", [2, 1, 0]),
    cache("LLC-store-misses", [2, 1, 1]),
    cache("dTLB-loads", [3, 0, 0]),
    cache("dTLB-load-misses", [3, 0, 1]),
    cache("dTLB-store-misses", [3, 1, 1]),
    cache("iTLB-load-misses", [4, 0, 1]),
];

/// The other names that perf and bpftrace have for them.
const ALIASES: [(&str, &str); 10] = [
    ("cpu", "cpu-clock"),
    ("faults", "page-faults"),
    ("cs", "context-switches"),
    ("migrations", "cpu-migrations"),
    ("cycles", "cpu-cycles"),
    ("branches", "branch-instructions"),
    ("idle-cycles-frontend", "stalled-cycles-frontend"),
    ("idle-cycles-backend", "stalled-cycles-backend"),
    ("frontend-stalls", "stalled-cycles-frontend"),
    ("backend-stalls", "stalled-cycles-backend"),
];

/// Whether it counts nanoseconds.
pub(crate) fn is_clock(counter: PerfCounter) -> bool {
    counter.name.ends_with("-clock")
}

/// The counter of this name, with this period or else its default.
pub(crate) fn find(name: &str, period: Option<u64>) -> Result<PerfCounter> {
    let full = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, full)| full);
    let known = COUNTERS.into_iter().find(|counter| counter.name == full).ok_or_else(|| {
        Error::request(format!("there is no counter `{}`", excerpt(name)))
            .suggest(name, COUNTERS.map(|it| it.name).into_iter().chain(ALIASES.map(|it| it.0)))
            .hint("`bprobe list 'perf:*'` shows what there is")
    })?;
    let period = period.unwrap_or(known.period);
    if is_clock(known) && period < SHORTEST_TICK_NS {
        return Err(Error::request(format!(
            "a clock's period is in nanoseconds, and at least {SHORTEST_TICK_NS}"
        )));
    }
    if period == 0 || i64::try_from(period).is_err() {
        return Err(Error::request("a counter's period is above 0 and below 2^63"));
    }
    Ok(PerfCounter { period, ..known })
}
