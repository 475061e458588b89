//! The warnings about hits that no output shows. Each says what helps.

use probe_host::error::counted;

/// Nothing for a count of 0.
pub fn warning(count: u64, fate: &str) -> Option<String> {
    (count > 0).then(|| format!("{} {fate}", counted(count, "hit")))
}

pub fn of_run(lost: u64, undecided: u64, missed: Option<u64>) -> Vec<String> {
    let warnings = [
        warning(
            lost,
            "lost because the buffer was full; raise --buffer-size, or narrow the trace with --if",
        ),
        warning(
            undecided,
            "left out because the filter had no value; trace its values without --if to see why, \
             and test pointers first, as in `p && p->x`",
        ),
        warning(
            missed.unwrap_or(0),
            "missed, as happens when probes nest, kernel functions recurse deeply, or a tail call \
             returns to an unknown caller; probe fewer functions at once, a recursive one's caller, \
             or the tail call's target",
        ),
    ];
    warnings.into_iter().flatten().collect()
}

/// The note for `missed: null`.
pub const UNCOUNTED_MISSES: &str = "some hits may be missing without a count: see the warnings above, or else this kernel does not count the probes that it skips when they nest";

/// A note, not a warning: a run that ends while calls are under way has lost nothing.
pub fn of_unfinished(calls: u64) -> Option<String> {
    let fate =
        "began and did not end: left by an exception, a panic or longjmp, or still under way";
    (calls > 0).then(|| format!("{} {fate}", counted(calls, "call")))
}

pub fn of_unexplained(hits: i64) -> Option<String> {
    let fate = match hits {
        ..0 => "accounted for that the kernel did not count",
        _ => "counted by the kernel but not accounted for",
    };
    warning(hits.unsigned_abs(), &format!("{fate}; this is a bug in bprobe, please report it"))
}

pub fn of_table(name: &str, dropped: u64, unreadable: u64) -> Vec<String> {
    let full = format!("dropped because `{name}` was full; raise --max-keys");
    let absent = format!(
        "left out of `{name}` as unreadable; trace the value without a table to see why, \
         and skip such hits with --if"
    );
    warning(dropped, &full).into_iter().chain(warning(unreadable, &absent)).collect()
}

/// A script has predicates in place of `--if`, and records in place of events.
pub fn of_script(lost: u64, undecided: u64, missed: Option<u64>, skipped: u64) -> Vec<String> {
    const ADVICE: &str = "printf shows why, as in <null> or <fault>; test pointers first";
    let full = "lost because the buffer was full; raise --buffer-size, or print less";
    let warnings = [
        (lost > 0).then(|| format!("{} {full}", counted(lost, "record"))),
        warning(undecided, &format!("left out because a predicate had no value; {ADVICE}")),
        (skipped > 0).then(|| {
            format!(
                "{} skipped for lack of a value ({ADVICE}), or as a loop that needs more than \
                 its limit of 64 to 4096 turns (give `for` a constant range, and `break`)",
                counted(skipped, "statement")
            )
        }),
    ];
    warnings.into_iter().flatten().chain(of_run(0, 0, missed)).collect()
}

pub fn of_map(name: &str, dropped: u64, unreadable: u64) -> Vec<String> {
    let fates = [
        (dropped, format!("dropped because `{name}` was full; raise --max-keys")),
        (unreadable, format!("left out of `{name}` for lack of a value; printf shows why")),
    ];
    let real = fates.into_iter().filter(|(count, _)| *count > 0);
    real.map(|(count, fate)| format!("{} {fate}", counted(count, "update"))).collect()
}
