//! What the probes of a path cost, beside a plain hit.

use anyhow::{Result, ensure};

use super::measure::{Bench, Contender};
use super::table::Unit::{Bytes, Seconds};
use super::table::row;

/// How often the workload's loop runs. Each turn has one branch and one call.
const TURNS: u64 = 100_000;

/// No call passes the filter, so no record may leave the kernel.
fn quiet(arguments: &str, work: &str) -> Contender {
    let command =
        format!("bprobe attach -x ./steps-1 {arguments} --format json -- ./steps-1 {work}");
    Contender::new(command, |text| {
        ensure!(text.contains(r#""hits":0,"events":0,"lost":0"#), "a call was sent");
        Ok(())
    })
}

pub fn run(bench: &Bench) -> Result<()> {
    let (turns, hits) = (format!("turns {TURNS}"), format!("hits {TURNS}"));
    let [plain, lines, calls, longer] = bench.race([
        quiet("hit --if value<0", &hits),
        quiet("repeat --lines --if $failed", &turns),
        quiet("repeat --calls=1 --if $failed", &turns),
        quiet("repeat --lines --if $failed", &format!("turns {}", 10 * TURNS)),
    ])?;
    let each = |work: f64| work / TURNS as f64;
    row(
        "a branch of a path, against a plain hit",
        Seconds,
        each(plain.work),
        each(lines.work),
        Some(1.5),
    );
    row(
        "a call or a return of a path",
        Seconds,
        each(plain.work),
        each(calls.work) / 2.0,
        Some(1.5),
    );
    row(
        "the memory for ten times the steps",
        Bytes,
        lines.peak_bytes,
        longer.peak_bytes,
        Some(1.1),
    );

    const CALLS: u64 = 100_000_000;
    let hits = format!("hits {CALLS}");
    let untraced = Contender::new(format!("./steps-1 {hits}"), |_| Ok(()));
    let [bare, beside] = bench.race([untraced, quiet("repeat --calls=1 --if $failed", &hits)])?;
    row("100 million calls of a callee from elsewhere", Seconds, bare.work, beside.work, Some(1.1));
    Ok(())
}
