//! The warnings about hits that no output shows. Each says what helps.

use probe_host::error::counted;

use crate::SpanLosses;

/// Nothing for a count of 0.
pub fn warning(count: u64, noun: &str, fate: &str) -> Option<String> {
    (count > 0).then(|| format!("{} {fate}", counted(count, noun)))
}

pub fn of_run(lost: u64, undecided: u64, missed: Option<u64>) -> Vec<String> {
    let warnings = [
        warning(
            lost,
            "hit",
            "lost because the buffer was full; raise --buffer-size, or narrow the trace with --if",
        ),
        warning(
            undecided,
            "hit",
            "left out because the filter had no value; trace its values without --if to see why, \
             and test pointers first, as in `p && p->x`",
        ),
        warning(
            missed.unwrap_or(0),
            "hit",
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
pub fn of_unfinished(calls: u64, are_spans: bool) -> Option<String> {
    if are_spans {
        let fate =
            "opened and did not close: still open, or replaced by a later one with the same key";
        return warning(calls, "span", fate);
    }
    let fate =
        "began and did not end: left by an exception, a panic or longjmp, or still under way";
    warning(calls, "call", fate)
}

pub fn of_spans(losses: SpanLosses) -> Vec<String> {
    let warnings = [
        warning(
            losses.dropped,
            "span",
            "dropped because too many were open; raise --max-keys, or open fewer with --if",
        ),
        warning(
            losses.keyless,
            "hit",
            "left out because the key had no value; trace the key as an EXPR at each end to see why",
        ),
        warning(
            losses.stackless,
            "span",
            "kept without a stack for lack of room; raise --buffer-size or use --unwind fp, and \
             for those or kernel stacks raise --max-keys",
        ),
    ];
    warnings.into_iter().flatten().collect()
}

pub fn of_unexplained(hits: i64) -> Option<String> {
    let fate = match hits {
        ..0 => "accounted for that the kernel did not count",
        _ => "counted by the kernel but not accounted for",
    };
    warning(
        hits.unsigned_abs(),
        "hit",
        &format!("{fate}; this is a bug in bprobe, please report it"),
    )
}

/// A script's map counts updates, since one hit may make any number of them.
pub fn of_table(name: &str, dropped: u64, unreadable: u64, is_map: bool) -> Vec<String> {
    let (noun, why) = match is_map {
        true => ("update", "for lack of a value; printf shows why"),
        false => (
            "hit",
            "as unreadable; trace the value without a table to see why, and skip such hits with --if",
        ),
    };
    let full =
        warning(dropped, noun, &format!("dropped because `{name}` was full; raise --max-keys"));
    let absent = warning(unreadable, noun, &format!("left out of `{name}` {why}"));
    full.into_iter().chain(absent).collect()
}

/// A script has predicates in place of `--if`, and records in place of events.
pub fn of_script(lost: u64, undecided: u64, missed: Option<u64>, skipped: u64) -> Vec<String> {
    const ADVICE: &str = "printf shows why, as in <null> or <fault>; test pointers first";
    let full = "lost because the buffer was full; raise --buffer-size, or print less";
    let skip = format!(
        "skipped for lack of a value ({ADVICE}), or as a loop that needs more than its limit of \
         64 to 4096 turns (give `for` a constant range, and `break`)"
    );
    let warnings = [
        warning(lost, "record", full),
        warning(undecided, "hit", &format!("left out because a predicate had no value; {ADVICE}")),
        warning(skipped, "statement", &skip),
    ];
    warnings.into_iter().flatten().chain(of_run(0, 0, missed)).collect()
}
