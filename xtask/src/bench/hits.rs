//! The costly kinds of hit: instructions that the kernel doesn't emulate, returns, and stacks.

use anyhow::{Result, ensure};

use super::answers::{self, Counts};
use super::measure::{Bench, Contender};
use super::table::Unit::{Events, Seconds};
use super::table::row;

const SIZES: [u64; 2] = [20_000, 200_000];

/// Its answer must account for all the hits but those that it says it lost.
fn counting(command: String, read: fn(&str) -> u64, hits: u64) -> Contender {
    let check = move |text: &str| {
        let counted = read(text);
        ensure!((1..=hits).contains(&counted), "{counted} hits of {hits}");
        ensure!(counted == hits || text.contains(r#""lost":"#), "{counted} hits of {hits}");
        Ok(hits - counted)
    };
    Contender { command, is_cold: false, check: Box::new(check) }
}

fn bprobe(arguments: &str, workload: &str, hits: u64) -> Contender {
    let total = |text: &str| answers::rows(text).iter().flat_map(|row| row["count"].as_u64()).sum();
    counting(format!("bprobe {arguments} --format json -- {workload}"), total, hits)
}

fn bpftrace(program: &str, workload: &str, hits: u64) -> Contender {
    let total = |text: &str| Counts::into_values(answers::bpftrace_counts(text)).sum();
    counting(format!("bpftrace -f json -e '{program}' -c '{workload}'"), total, hits)
}

fn timing(program: &str, function: &str) -> String {
    format!(
        "uprobe:{program}:{function} {{ @start[tid] = nsecs; }}
        uretprobe:{program}:{function} /@start[tid]/ {{
            @ = hist(nsecs - @start[tid]); delete(@start, tid);
        }}"
    )
}

pub fn run(bench: &Bench) -> Result<()> {
    let (plain, guarded) = ("./steps-1", "./guarded");
    let entry = format!("uprobe:{guarded}:framed {{ @ = hist(arg0); }}");
    let stacks = format!("uprobe:{plain}:framed {{ @[ustack] = count(); }}");
    let script = format!("run -e '{stacks}'");
    let cases = [
        ("an entry that starts with `endbr64`", guarded, "framed --hist value", entry, Some(0.35)),
        ("`--latency` of it", guarded, "framed --latency", timing(guarded, "framed"), Some(0.85)),
        (
            "… if it starts with `push`",
            plain,
            "framed --latency",
            timing(plain, "framed"),
            Some(1.2),
        ),
        ("… and its `ret` can't move", plain, "hit --latency", timing(plain, "hit"), None),
        ("`--stack --count`", plain, "framed --stack --count", stacks.clone(), Some(1.2)),
        ("… as a script's `ustack`", plain, "", stacks, None),
    ];
    for hits in SIZES {
        for (name, program, point, peers, goal) in &cases {
            let work = if point.starts_with("hit") { "hits" } else { "framed" };
            let workload = format!("{program} {work} {hits}");
            let attach = format!("attach -x {program} {point}");
            let arguments = if point.is_empty() { &script } else { &attach };
            let [peer, own] = bench
                .race([bpftrace(peers, &workload, hits), bprobe(arguments, &workload, hits)])?;
            let [peer_hit, own_hit] = [peer.work, own.work].map(|work| work / hits as f64);
            row(&format!("{name}, one of {hits} hits"), Seconds, peer_hit, own_hit, *goal);
            if peers.contains("ustack") {
                row("… hits lost in the worst run", Events, peer.counted, own.counted, Some(0.0));
            }
        }
    }
    Ok(())
}

/// bprobe alone, at the usual size and at ten times it.
pub fn scaling(bench: &Bench) -> Result<()> {
    let stacks = |work: &str, count: u64, hits| {
        bprobe(
            "attach -x ./steps-1 hit --stack --count",
            &format!("./steps-1 {work} {count}"),
            hits,
        )
    };
    let [usual, larger] = bench.race([1000, 10_000].map(|hits| stacks("deep", hits, hits)))?;
    row(
        "hits lost of a burst of 1,000 stacks of 32 KB",
        Events,
        usual.counted,
        larger.counted,
        Some(0.0),
    );
    let [usual, larger] =
        bench.race([10_000, 100_000].map(|it| stacks("protects", it, 100_000)))?;
    let name = "100,000 stacks after 10,000 `mprotect` calls, bprobe's and the program's CPU time";
    row(name, Seconds, usual.cpu_time, larger.cpu_time, Some(2.0));
    Ok(())
}
