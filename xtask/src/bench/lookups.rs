//! The cost of finding names, of grouping by many keys and of large tables, at two sizes each.

use std::fs;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::answers;
use super::measure::{Bench, Contender, Cost, is_installed};
use super::table::Unit::{Bytes, Seconds};
use super::table::{row, skipped};
use crate::host;

const GROWTH: u64 = 10;
/// The most that a cost may grow by, with a tenth to spare.
const LINEAR: f64 = 11.0;

pub fn run(bench: &Bench) -> Result<()> {
    let at_both = |size: u64, make: &dyn Fn(u64) -> Result<Contender>| {
        bench.race([make(size)?, make(GROWTH * size)?])
    };

    let of_file = at_both(40, &|n| {
        let command = format!("bprobe explain -x ./units-{n} '*@workload.c' --format json");
        Ok(Contender::new(command, |text| {
            let places = answers::bprobe_places(text);
            let has = |name| places.iter().any(|place| place.starts_with(name));
            ensure!(has("hit+") && !has("outer"), "these are not the file's functions");
            Ok(())
        }))
    })?;
    rows("one file's functions among 80,000", of_file);

    let mistyped = at_both(40, &|n| {
        let probes = "-e 'hit value' -e 'twice no_such_value'";
        Ok(explaining(1, format!("-x ./units-{n} --keep-going {probes}")).cold())
    })?;
    rows("an unknown variable in 80,000 functions, with no cache", mistyped);

    let unknown = at_both(100, &|n| {
        let names = String::from_iter((0..n).map(|number| format!("missing_{number:04}\n")));
        fs::write(format!("unknown-{n}"), names + "hit\n")?;
        Ok(explaining(1, format!("-x ./steps-10000 --keep-going -f unknown-{n}")))
    })?;
    rows("100 unknown functions with `--keep-going`", unknown);

    let sorted = at_both(20_000, &|n| {
        let record = format!("-x ./steps-1 hit value -o keys-{n}.jsonl -- ./steps-1 hits {n}");
        bench.run(&Contender::new(format!("bprobe attach {record}"), |_| Ok(())))?;
        Ok(Contender::new(format!("bprobe report keys-{n}.jsonl --sort value"), move |text| {
            let keys = text.matches("value=").count();
            ensure!(keys as u64 == n, "{keys} keys instead of {n}");
            Ok(())
        }))
    })?;
    rows("a report on 20,000 keys", sorted);

    let [usual, larger] = at_both(1_000_000, &|n| {
        let table = format!("hit --by value --max-keys {n} --format json");
        let command = format!("bprobe attach -x ./steps-1 {table} -- ./steps-1 hits 100");
        Ok(Contender::new(command, |text| {
            ensure!(answers::rows(text).len() == 100, "rows are missing");
            Ok(())
        }))
    })?;
    row("a table with room for 1,000,000 keys", Seconds, usual.time, larger.time, Some(LINEAR));

    let work = "128 Rust functions with their parameters";
    if is_installed("rustc") {
        let of_rust = |n| Ok(explaining(n, format!("-x {} '*::step_*'", rust_program(n)?)));
        rows(work, at_both(128, &of_rust)?);
    } else {
        skipped(work, "no rustc on PATH");
    }
    Ok(())
}

fn explaining(sites: u64, arguments: String) -> Contender {
    Contender::new(format!("bprobe explain --format json {arguments}"), move |text| {
        let found = answers::bprobe_places(text).len();
        ensure!(found as u64 == sites, "{found} sites instead of {sites}");
        Ok(())
    })
}

/// Builds a program with so many functions, whose parameters could be passed in many ways.
fn rust_program(functions: u64) -> Result<String> {
    let function = |n| {
        format!(
            "#[inline(never)]
            fn step_{n}(a: &str, b: (u32, u32), c: &[u64], d: Option<u64>, e: &u64) -> (u64, u64) {{
                (a.len() as u64 + *e + {n}, c[0] + d.unwrap_or(3) + u64::from(b.0))
            }}\n"
        )
    };
    let call = |n| {
        format!("hide(step_{n}(hide(\"a\"), hide((1, 2)), hide(&[3]), hide(None), hide(&4)));\n")
    };
    let all = String::from_iter((0..functions).map(function));
    let calls = String::from_iter((0..functions).map(call));
    let name = format!("./rust_{functions}");
    fs::write(
        "steps.rs",
        format!("use std::hint::black_box as hide;\n{all}fn main() {{\n{calls}}}\n"),
    )?;
    let (sh, folder) = (host::shell()?, std::env::current_dir()?);
    sh.change_dir(folder);
    cmd!(sh, "rustc -g -O steps.rs -o {name}").quiet().run()?;
    Ok(name)
}

fn rows(work: &str, [usual, larger]: [Cost; 2]) {
    row(work, Seconds, usual.time, larger.time, Some(LINEAR));
    row("… its memory", Bytes, usual.peak_bytes, larger.peak_bytes, Some(LINEAR));
}
