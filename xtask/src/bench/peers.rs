//! The same work done by bprobe and by a peer.

use std::cell::OnceCell;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::answers::{self, Counts};
use super::measure::{Bench, Contender};
use super::table::Unit::{Bytes, Events, Seconds};
use super::table::row;

/// A few inlined copies, each with its parameter in a register, so that perf can read them all.
const INLINED: &str = "tcp_push_pending_frames sk";

fn expecting(command: String, read: fn(&str) -> Counts, expected: &Counts) -> Contender {
    let expected = expected.clone();
    Contender::new(command, move |text| {
        let counts = read(text);
        let odd = |(key, count): &(&String, &u64)| expected.get(*key) != Some(count);
        ensure!(
            counts == expected,
            "{} counts, such as {:?}",
            counts.len(),
            counts.iter().find(odd)
        );
        Ok(())
    })
}

fn bprobe(arguments: &str, workload: &str, expected: &Counts) -> Contender {
    let command = format!("bprobe {arguments} --format json -- {workload}");
    expecting(command, answers::bprobe_counts, expected)
}

fn bpftrace(program: &str, workload: &str, expected: &Counts) -> Contender {
    let command = format!("bpftrace -f json -e '{program}' -c '{workload}'");
    expecting(command, answers::bpftrace_counts, expected)
}

pub fn start(bench: &Bench) -> Result<()> {
    let (program, workload) = ("uprobe:./steps-1:hit { @ = count(); }", "./steps-1 hits 100");
    let expected = &Counts::from([(String::new(), 100)]);
    let [peer, attach, script] = bench.race([
        bpftrace(program, workload, expected),
        bprobe("attach -x ./steps-1 hit --count", workload, expected),
        bprobe(&format!("run -e '{program}'"), workload, expected),
    ])?;
    row("one uprobe with `--count`, start to exit", Seconds, peer.time, attach.time, Some(1. / 3.));
    row("… its memory", Bytes, peer.peak_bytes, attach.peak_bytes, Some(1. / 3.));
    row("… until tracing begins", Seconds, peer.wait, attach.wait, Some(0.1));
    row("… as a one-liner, start to exit", Seconds, peer.time, script.time, Some(1. / 3.));
    Ok(())
}

pub fn vmlinux(bench: &Bench, file: &Path) -> Result<()> {
    let file = crate::workspace::word(file)?;
    let file = shlex::try_quote(&file)?;
    let first = Rc::new(OnceCell::new());
    let agreeing = |command: String, read: fn(&str) -> _| {
        let first = Rc::clone(&first);
        Contender::new(command, move |text| {
            let places: std::collections::BTreeSet<String> = read(text);
            let first = first.get_or_init(|| places.clone());
            ensure!(places.len() > 1 && places == *first, "{places:?} instead of {first:?}");
            Ok(())
        })
    };
    let explain = || {
        agreeing(
            format!("bprobe explain -k {file} {INLINED} --format json"),
            answers::bprobe_places,
        )
    };
    let perf = agreeing(format!("perf probe -k {file} -D '{INLINED}'"), answers::perf_places);
    let [peer, cold, warm] = bench.race([perf, explain().cold(), explain()])?;
    row("an inlined function in vmlinux, empty cache", Seconds, peer.time, cold.time, Some(0.5));
    row("… its CPU time", Seconds, peer.cpu_time, cold.cpu_time, None);
    row("… its memory", Bytes, peer.peak_bytes, cold.peak_bytes, None);
    row("the same again", Seconds, peer.time, warm.time, Some(1. / 25.));
    row("… its memory", Bytes, peer.peak_bytes, warm.peak_bytes, Some(0.25));
    Ok(())
}

pub fn glob(bench: &Bench) -> Result<()> {
    let workload = "./steps-500 steps 500";
    let expected: &Counts = &(0..500).map(|n| (format!("step_{n}"), n % 3 + 1)).collect();
    let calls = Vec::from_iter(expected.values().copied());
    let [peer, own] = bench.race([
        // Once the process has ended, it shows addresses in place of the names.
        Contender {
            check: Box::new(move |text| {
                let counts = answers::bpftrace_counts(text).into_values().collect();
                let [counts, calls] = [counts, calls.clone()].map(|mut it: Vec<u64>| {
                    it.sort_unstable();
                    it
                });
                ensure!(counts == calls, "{} functions, or the wrong counts", counts.len());
                Ok(0)
            }),
            ..bpftrace("uprobe:./steps-500:step_* { @[func] = count(); }", workload, expected)
        },
        bprobe("attach -x ./steps-500 step_* --by $probe", workload, expected),
    ])?;
    row("500 functions counted by name, start to exit", Seconds, peer.time, own.time, Some(0.5));
    Ok(())
}

pub fn histogram(bench: &Bench) -> Result<()> {
    const POWER: u32 = 18;
    const HITS: f64 = (1 << POWER) as f64;
    let workload = &format!("./steps-1 hits {HITS}");
    let powers = (0..POWER).map(|power| 1u64 << power).map(|least| (least.to_string(), least));
    let expected = &powers.chain([("0".to_owned(), 1)]).collect();
    let costs = bench.with_more_rounds().race([
        bpftrace("uprobe:./steps-1:hit { }", workload, &Counts::new()),
        bpftrace("uprobe:./steps-1:hit { @ = hist(arg0); }", workload, expected),
        bprobe("attach -x ./steps-1 hit --hist value", workload, expected),
    ])?;
    let [empty, peer, own] = costs.map(|cost| cost.work / HITS);
    row("a histogram, one hit", Seconds, peer, own, Some(1.0));
    row("… against the peer's empty probe", Seconds, empty, own, Some(1.05));
    Ok(())
}

pub fn members(bench: &Bench) -> Result<()> {
    const HITS: u64 = 1 << 18;
    let workload = &format!("./steps-1 members {HITS}");
    let sum = "box->width+box->height+box->depth+box->weight";
    let program = format!(
        "struct box {{ long width, height, depth, weight; }}
        uprobe:./steps-1:pack {{ $box = (struct box *)arg0; @ = hist({}); }}",
        sum.replace("box", "$box")
    );
    let expected = &Counts::from([("8".to_owned(), HITS)]);
    let [peer, own] = bench.with_more_rounds().race([
        bpftrace(&program, workload, expected),
        bprobe(&format!("attach -x ./steps-1 pack --hist {sum}"), workload, expected),
    ])?;
    let [peer, own] = [peer, own].map(|cost| cost.work / HITS as f64);
    row("a histogram of four members' sum, one hit", Seconds, peer, own, Some(1.0));
    Ok(())
}

/// No peer reads a `std::string`, so bprobe's own `char *` stands in for one.
pub fn keys(bench: &Bench) -> Result<()> {
    const HITS: u64 = 1 << 18;
    let expected = &Counts::from([("a symbol of some length".to_owned(), HITS)]);
    let keyed_by = |key| {
        bprobe(
            &format!("attach -x ./keys place --by order.{key}"),
            &format!("./keys {HITS}"),
            expected,
        )
    };
    let costs = bench.with_more_rounds().race(["characters", "symbol"].map(keyed_by))?;
    let [plain, library] = costs.map(|cost| cost.work / HITS as f64);
    row(
        "a `std::string` as the key against a `char *`, one hit",
        Seconds,
        plain,
        library,
        Some(1.05),
    );
    Ok(())
}

pub fn stream(bench: &Bench) -> Result<()> {
    const HITS: u64 = 2_000_000;
    let workload = format!("./steps-1 hits {HITS}");
    let program = r#"uprobe:./steps-1:hit { printf("value=%ld\n", arg0); }"#;
    let streaming = |command| Contender {
        command,
        is_cold: false,
        check: Box::new(|text| answers::missing_events(text, HITS)),
    };
    let [peer, own] = bench.race([
        streaming(format!("bpftrace -e '{program}' -c '{workload}'")),
        streaming(format!("bprobe attach -x ./steps-1 hit value -- {workload}")),
    ])?;
    let [peer_hit, own_hit] = [peer.work, own.work].map(|work| work / HITS as f64);
    row("2 million events as text to a file, one hit", Seconds, peer_hit, own_hit, Some(1.0));
    row("… start to exit", Seconds, peer.time, own.time, None);
    row("… events lost in the worst run", Events, peer.counted, own.counted, Some(0.0));
    Ok(())
}

pub fn kernel_glob(bench: &Bench) -> Result<()> {
    let workload = "./steps-1 sockets 3";
    let program = "kprobe:tcp_* /pid == cpid/ { @[func] = count(); }";
    // Which other functions a socket passes depends on the kernel.
    let counting = |command: String, read: fn(&str) -> Counts| {
        Contender::new(command, move |text| {
            let counts = read(text);
            let calls = ["tcp_init_sock", "tcp_close"].map(|name| counts.get(name).copied());
            ensure!(calls == [Some(3); 2], "{counts:?} lacks the three sockets");
            Ok(())
        })
    };
    let [peer, own] = bench.race([
        counting(
            format!("bpftrace -f json -e '{program}' -c '{workload}'"),
            answers::bpftrace_counts,
        ),
        counting(
            format!("bprobe attach tcp_* --by $probe --format json -- {workload}"),
            answers::bprobe_counts,
        ),
    ])?;
    row("`tcp_*` in the kernel, start to exit", Seconds, peer.time, own.time, Some(1.0));
    row("… until tracing begins", Seconds, peer.wait, own.wait, Some(1.0));
    let [peer, own] = [peer, own].map(|cost| cost.time - cost.wait);
    row("… from then to the exit", Seconds, peer, own, None);
    Ok(())
}
