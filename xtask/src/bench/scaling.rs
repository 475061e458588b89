//! The cost of a piece of work at its usual size, and at ten times that.

use anyhow::{Result, ensure};

use super::answers;
use super::measure::{Bench, Contender, Cost};
use super::table::Unit::{Bytes, Seconds};
use super::table::row;

const GROWTH: u64 = 10;
/// The most that memory may grow by, where it should not grow at all.
pub const FLAT: f64 = 1.1;

pub fn run(bench: &Bench) -> Result<()> {
    let at_both =
        |size: u64, make: &dyn Fn(u64) -> Contender| bench.race([make(size), make(GROWTH * size)]);
    let attach = "bprobe attach --format json --max-keys 100000";

    let sites = at_both(1000, &|n| {
        let point = format!("-x ./steps-{n} step_* --max-sites {n}");
        with_rows(n, format!("{attach} {point} --by $probe -- ./steps-{n} steps {n}"))
    })?;
    linear("1,000 sites", sites);

    let keys = at_both(10_000, &|n| {
        with_rows(n, format!("{attach} -x ./steps-1 hit --by value -- ./steps-1 hits {n}"))
    })?;
    linear("10,000 keys", keys);

    for unwind in ["fp", "dwarf"] {
        let stacks = at_both(1000, &|n| {
            let table = format!("--stack --count --unwind {unwind}");
            with_rows(n, format!("{attach} -x ./steps-1 hit {table} -- ./steps-1 stacks {n}"))
        })?;
        linear(&format!("1,000 distinct stacks, `--unwind {unwind}`"), stacks);
    }

    let [short, long] = at_both(500_000, &|n| {
        let command = format!("bprobe attach -x ./steps-1 hit value -- ./steps-1 hits {n}");
        Contender::new(command, move |text| {
            ensure!(answers::missing_events(text, n)? == 0, "events were lost");
            Ok(())
        })
    })?;
    row("a run of 500,000 events", Seconds, short.time, long.time, Some(GROWTH as f64 * FLAT));
    row("… its memory", Bytes, short.peak_bytes, long.peak_bytes, Some(FLAT));

    for n in [100_000, GROWTH * 100_000] {
        let record = format!("-x ./steps-1 hit digit=value%10 -o {n}.jsonl -- ./steps-1 hits {n}");
        bench.run(&Contender::new(format!("bprobe attach {record}"), |_| Ok(())))?;
    }
    let [short, long] = at_both(100_000, &|n| {
        with_rows(10, format!("bprobe report {n}.jsonl --sort digit --format json"))
    })?;
    row("a report on 100,000 events", Seconds, short.time, long.time, Some(GROWTH as f64 * FLAT));
    row("… its memory", Bytes, short.peak_bytes, long.peak_bytes, Some(FLAT));

    let indexing = at_both(40, &|n| {
        let command = format!("bprobe explain -x ./units-{n} hit value --format json");
        let check = |text: &str| {
            ensure!(answers::bprobe_places(text).len() == 1, "there is not just one site");
            Ok(())
        };
        Contender::new(command, check).cold()
    })?;
    linear("indexing the debug info of 80,000 functions", indexing);
    Ok(())
}

fn with_rows(count: u64, command: String) -> Contender {
    Contender::new(command, move |text| {
        let rows = answers::rows(text).len();
        ensure!(rows as u64 == count, "{rows} rows instead of {count}");
        Ok(())
    })
}

fn linear(work: &str, [usual, larger]: [Cost; 2]) {
    let goal = Some(GROWTH as f64 * FLAT);
    row(work, Seconds, usual.time, larger.time, goal);
    row("… its memory", Bytes, usual.peak_bytes, larger.peak_bytes, goal);
}
