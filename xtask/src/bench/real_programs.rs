//! Real programs: how many of their sites get an emulated instruction, and what their hits cost.
//!
//! The probes go on copies of the files, so that no other process gets a breakpoint.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use super::answers;
use super::measure::{Bench, Contender};
use super::table::Unit::Seconds;
use super::table::{row, skipped};

/// How many functions, evenly spread over a file, a share is taken from.
const SAMPLE: usize = 300;
/// How many of the functions that a piece of work calls most are probed.
const HOTTEST: usize = 50;
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2 --library-path lib";

struct Program {
    name: &'static str,
    source: &'static str,
    copy: &'static str,
    work: String,
    /// The same command with nothing to do, which takes as long to attach to.
    idle: String,
}

fn programs() -> [Program; 4] {
    let program = |name, source, copy, work, idle| Program { name, source, copy, work, idle };
    let (find, apt) = (format!("{LOADER} /usr/bin/find"), format!("{LOADER} /usr/bin/apt-cache"));
    let in_memory = "-o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=";
    let installed = "-o Dir::State::Lists=/nonexistent";
    [
        program(
            "glibc, in `find`",
            "/usr/lib/x86_64-linux-gnu/libc.so.6",
            "lib/libc.so.6",
            format!("{find} /usr/share /usr/lib -name *.none"),
            format!("{find} --version"),
        ),
        program(
            "libstdc++, in `apt-cache`",
            "/usr/lib/x86_64-linux-gnu/libstdc++.so.6",
            "lib/libstdc++.so.6",
            format!("{apt} {in_memory} {installed} depends --recurse apt python3 bpftrace"),
            format!("{apt} --version"),
        ),
        program(
            "Python, in `tokenize`",
            "/usr/bin/python3",
            "lib/python",
            "lib/python -m tokenize /usr/bin/py3clean".into(),
            "lib/python --version".into(),
        ),
        program(
            "Go's `gofmt`",
            "gofmt",
            "lib/gofmt",
            "lib/gofmt server.go".into(),
            "lib/gofmt -l lib".into(),
        ),
    ]
}

fn copy(program: &Program) -> Result<bool> {
    fs::create_dir_all("lib")?;
    let is_there = Path::new(program.source).exists();
    match is_there {
        true => drop(fs::copy(program.source, program.copy)?),
        false => skipped(program.name, &format!("there is no {}", program.source)),
    }
    Ok(is_there)
}

fn records(bench: &Bench, arguments: &[&str]) -> Result<Vec<Value>> {
    let (sh, bprobe, (command, rest)) =
        (Shell::new()?, &bench.bprobe, arguments.split_first().context("no command")?);
    let run = cmd!(sh, "{bprobe} {command} --format json {rest...}").env("BPROBE_CACHE", "cache");
    Ok(answers::records(&run.ignore_stderr().ignore_status().read()?).collect())
}

/// With the values that a probe shows by default.
pub fn shares(bench: &Bench) -> Result<()> {
    println!("\n| emulated, of | entries | lines | returns |\n|---|---|---|---|");
    for program in programs() {
        if !copy(&program)? {
            continue;
        }
        let entries =
            records(bench, &["explain", "-x", program.copy, "--no-inlines", "*", "--count"])?;
        let names = BTreeSet::from_iter(entries.iter().filter_map(|it| it["symbol"].as_str()));
        let sample = Vec::from_iter(names.iter().step_by(names.len().div_ceil(SAMPLE).max(1)));
        let share = |suffix: &str| {
            let point = |name| format!("'\"{name}\"{suffix}'\n");
            fs::write("points", String::from_iter(sample.iter().map(point)))?;
            let options = ["--no-inlines", "--keep-going", "-f", "points"];
            let sites = records(bench, &[&["explain", "-x", program.copy], &options[..]].concat())?;
            let sites = Vec::from_iter(sites.iter().filter(|site| site["error"].is_null()));
            // A return's site also has a probe at its entry, whose address is the site's.
            let is_cheap = |site: &&&Value| {
                let mut stepped = site["stepped"].as_array().into_iter().flatten();
                stepped.all(|at| site["kind"] == "return" && *at == site["address"])
            };
            anyhow::Ok(match (sites.iter().filter(is_cheap).count(), sites.len()) {
                (_, 0) => "no debug info".to_owned(),
                (cheap, all) => format!("{}% of {all}", 100 * cheap / all),
            })
        };
        println!(
            "| {} | {} | {} | {} |",
            program.name,
            share("")?,
            share(":*")?,
            share("%return")?
        );
    }
    Ok(())
}

/// The symbols of the functions that the work calls most. bpftrace would probe an IFUNC's resolver,
/// and an instruction that is unsafe, so those functions are left out.
fn hottest(bench: &Bench, program: &Program) -> Result<Vec<String>> {
    let arguments = ["attach", "-x", program.copy, "*", "--by", "$probe", "--"];
    let trace =
        records(bench, &Vec::from_iter(arguments.into_iter().chain(program.work.split(' '))))?;
    let list = |name| trace.iter().filter_map(move |record| record[name].as_array()).flatten();
    let symbol = |row: &Value| {
        let mut sites = list("sites").filter(|site| site["probe"] == row["key"][0]);
        let site = sites.next().filter(|_| sites.next().is_none())?;
        let is_safe = site["moved"]["reason"].as_str().is_none_or(|it| it.contains("single-step"));
        let symbol = site["symbol"].as_str().filter(|_| is_safe)?;
        // bpftrace can't name a clone of a C function, such as `f.part.0`.
        let punctuation = if program.source == "gofmt" { "_./" } else { "_" };
        let is_plain = symbol.chars().all(|c| c.is_alphanumeric() || punctuation.contains(c));
        is_plain.then(|| symbol.to_owned())
    };
    Ok(list("rows").filter_map(symbol).take(HOTTEST).collect())
}

pub fn costs(bench: &Bench) -> Result<()> {
    for program in programs() {
        if !copy(&program)? {
            continue;
        }
        let (functions, copy) = (hottest(bench, &program)?, program.copy);
        ensure!(!functions.is_empty(), "{} calls no function", program.name);
        fs::write("points", String::from_iter(functions.iter().map(|it| format!("'\"{it}\"'\n"))))?;
        let points = Vec::from_iter(functions.iter().map(|it| format!("uprobe:./{copy}:\"{it}\"")));
        let script = format!("{} {{ @ = count(); }}", points.join(", "));
        let peer = |work| format!("bpftrace -f json -e '{script}' -c '{work}'");
        let own = |work| {
            format!(
                "bprobe attach -x ./{copy} --no-inlines -f points --count --format json -- {work}"
            )
        };
        let counted = |command, read: fn(&str) -> answers::Counts| Contender {
            command,
            is_cold: false,
            check: Box::new(move |text| Ok(read(text).into_values().sum())),
        };
        let (work, idle) = (&program.work, &program.idle);
        let [bare, bare_idle, peer, peer_idle, own, own_idle] = bench.race([
            counted(work.clone(), |_| Default::default()),
            counted(idle.clone(), |_| Default::default()),
            counted(peer(work), answers::bpftrace_counts),
            counted(peer(idle), answers::bpftrace_counts),
            counted(own(work), answers::bprobe_counts),
            counted(own(idle), answers::bprobe_counts),
        ])?;
        let hits = [peer.counted - peer_idle.counted, own.counted - own_idle.counted];
        ensure!((hits[0] - hits[1]).abs() < hits[0] / 20.0, "the counts differ: {hits:?}");
        let untraced = bare.cpu_time - bare_idle.cpu_time;
        let peer_hit = (peer.cpu_time - peer_idle.cpu_time - untraced) / hits[0];
        let own_hit = (own.cpu_time - own_idle.cpu_time - untraced) / hits[1];
        row(
            &format!("{}, one of {} entries", program.name, hits[1]),
            Seconds,
            peer_hit,
            own_hit,
            Some(0.5),
        );
    }
    Ok(())
}
