//! The library's tools and the manual's one-liners, on a workload with known answers.

use probe_tests::*;

use crate::kernel_values::ERRANDS;
use crate::programs::printed_pid;

fixture!(CHORES, "chores", r#"gcc -O2 -g -fno-omit-frame-pointer chores.c -o "$OUT""#);
fixture!(WAITS, "waits", r#"gcc -O2 -g -pthread waits.c -o "$OUT""#);

/// The tools watch the whole system.
const TOOL: Needs = KERNEL.only(Backend::Bpf).with(&[Feature::KernelBtf]).alone();

/// What a tool printed while the workload ran once.
struct Watched {
    /// With single spaces between the columns.
    lines: Vec<String>,
    pid: u32,
    /// The client's and the server's `ADDRESS PORT`, for each connection.
    connections: Vec<(String, String)>,
    /// The kernel's own counts of TCP, before and after.
    tcp_counts: [String; 2],
}

impl Watched {
    fn count(&self, text: &str) -> usize {
        self.lines.iter().filter(|line| line.contains(text)).count()
    }

    fn by_the_kernel(&self, counter: &str) -> usize {
        let [before, after] = self.tcp_counts.each_ref().map(|text| {
            let mut words = text.split_whitespace().skip_while(|word| *word != counter);
            words.nth(1).expect(counter).parse::<usize>().unwrap()
        });
        after - before
    }

    #[track_caller]
    fn has(&self, times: impl std::ops::RangeBounds<usize>, text: &str) {
        assert!(times.contains(&self.count(text)), "{text}\n{}", self.lines.join("\n"));
    }
}

fn watch(t: &Test, tool: &str) -> Watched {
    let seen = watch_over(t, tool, &CHORES.to_string());
    assert_eq!(seen.connections.len(), 2);
    seen
}

fn watch_over(t: &Test, tool: &str, workload: &str) -> Watched {
    let (mut said, mut tcp_counts) = (String::new(), <[String; 2]>::default());
    let output = t.bprobe(&format!("run {tool}")).output_attached(|bprobe| {
        tcp_counts[0] = t.run("nstat -asz Tcp*");
        said = t.run(workload);
        tcp_counts[1] = t.run("nstat -asz Tcp*");
        bprobe.signal(Signal::INT);
    });
    let ends = said.lines().filter_map(|line| line.strip_prefix("from ")?.split_once(" to "));
    let connections: Vec<_> = ends.map(|(from, to)| (from.to_owned(), to.to_owned())).collect();
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let lines = output.stdout.lines().map(squeezed).collect();
    Watched { lines, pid: printed_pid(&said), connections, tcp_counts }
}

fn record(t: &Test, tool: &str) -> Trace {
    t.bprobe(&format!("run {tool}")).command(&CHORES.to_string()).trace()
}

/// How many values of a histogram are in the buckets that reach `least`.
fn at_least(row: &Value, least: u64) -> u64 {
    let buckets = row["buckets"].as_array().unwrap().iter();
    let reaching = buckets.filter(|bucket| bucket["max"].as_u64().is_none_or(|max| max >= least));
    reaching.map(|bucket| bucket["count"].as_u64().unwrap()).sum()
}

/// The total of the rows whose stack goes through a function.
fn sum_through(rows: &[&Value], stack: &str, function: &str) -> i64 {
    let through = rows.iter().filter(|row| functions(&row[stack]).contains(&function));
    through.map(|row| row["sum"].as_i64().unwrap()).sum()
}

case!(opensnoop, TOOL);
fn opensnoop(t: &Test) {
    let all = watch(t, "opensnoop");
    all.has(1..=1, &format!("{} chores 3 /dev/null", all.pid));
    all.has(1..=1, &format!("{} chores -2 /no/such/chore", all.pid));
    let failed = watch(t, "opensnoop -- --failed");
    assert_eq!((failed.count("/dev/null"), failed.count("/no/such/chore")), (0, 1));
}

case!(execsnoop, TOOL);
fn execsnoop(t: &Test) {
    let seen = watch(t, "execsnoop");
    seen.has(1..=1, &format!(" {} chores /bin/true one two", seen.pid));
    let failed = t.bprobe("run execsnoop").command("sh -c '/no/such/chore; true'").output();
    failed.shows(&["(No such file or directory) /no/such/chore"]);
}

case!(syscount, TOOL);
fn syscount(t: &Test) {
    let seen = watch(t, "syscount --comm chores -- --top=1");
    seen.has(1..=1, "@calls[");
    seen.has(1..=1, "@calls[getppid]: 777");
    seen.has(1..=1, &format!("@processes[chores, {}]", seen.pid));
}

case!(the_snoops_and_syscount_see_32_bit_calls, TOOL.x86_only());
fn the_snoops_and_syscount_see_32_bit_calls(t: &Test) {
    let run = |tool: &str| t.bprobe(&format!("run {tool}")).command(&ERRANDS.to_string()).output();
    run("syscount --comm errands").shows(&["@calls[getppid]: 338\n"]);
    assert_eq!(run("opensnoop").lines_with(" -2 /no/such/errand").len(), 2);
    let started = run("execsnoop");
    assert_eq!(started.lines_with(" /bin/true from32").len(), 2, "{started}");
    assert_eq!(started.lines_with(" true by descriptor").len(), 1, "{started}");
}

case!(tcpconnect, TOOL);
fn tcpconnect(t: &Test) {
    let seen = watch(t, "tcpconnect");
    assert_eq!(seen.count(" chores "), seen.by_the_kernel("TcpActiveOpens"));
    for (client, server) in &seen.connections {
        seen.has(1..=1, &format!("{} chores {client} {server}", seen.pid));
    }
}

case!(tcpaccept, TOOL);
fn tcpaccept(t: &Test) {
    let seen = watch(t, "tcpaccept");
    assert_eq!(seen.count(" chores "), seen.by_the_kernel("TcpPassiveOpens"));
    for (client, server) in &seen.connections {
        seen.has(1..=1, &format!("{} chores {server} {client}", seen.pid));
    }
}

case!(tcplife, TOOL);
fn tcplife(t: &Test) {
    let seen = watch(t, "tcplife");
    for (client, server) in &seen.connections {
        seen.has(1..=1, &format!("{} chores {client} {server} 4 0 ", seen.pid));
        seen.has(1..=1, &format!("{} chores {server} {client} 0 4 ", seen.pid));
    }
}

case!(tcpretrans, TOOL);
fn tcpretrans(t: &Test) {
    let seen = watch(t, "tcpretrans");
    assert_eq!(seen.count(" ESTABLISHED"), seen.by_the_kernel("TcpRetransSegs"));
    for (client, server) in &seen.connections {
        seen.has(1.., &format!("{client} {server} ESTABLISHED"));
    }
}

case!(tcpdrop, TOOL);
fn tcpdrop(t: &Test) {
    let seen = watch(t, "tcpdrop -- --stack");
    for ((client, server), place) in seen.connections.iter().zip(["tcp_v4_rcv", "tcp_v6_rcv"]) {
        seen.has(1.., &format!("{client} {server} {place}"));
    }
    seen.has(2.., "tcp_sendmsg+");
    let format = t.run("cat /sys/kernel/tracing/events/skb/kfree_skb/format");
    seen.has(2.., if format.contains("reason") { "SOCKET_FILTER" } else { " -" });
}

case!(tcpconnlat, TOOL);
fn tcpconnlat(t: &Test) {
    let seen = watch_over(t, "tcpconnlat", &format!("sh -c \"{CHORES}; {WAITS}\""));
    for (client, server) in &seen.connections {
        seen.has(1..=1, &format!(" chores {client} {server} "));
    }
    let [all, failed] = ["TcpActiveOpens", "TcpAttemptFails"].map(|it| seen.by_the_kernel(it));
    assert_eq!((all, failed), (3, 1));
    seen.has(2..=2, " connected");
    seen.has(1..=1, " Connection refused");
}

case!(fileslower, TOOL);
fn fileslower(t: &Test) {
    let seen = watch_over(t, "fileslower --comm waits -- --min=0", &WAITS.to_string());
    let of_ledger = seen.lines.iter().filter(|line| line.ends_with("ledger"));
    let calls = of_ledger.map(|line| Vec::from_iter(line.split(' '))[3..5].join(" "));
    assert_eq!(Vec::from_iter(calls.skip(1)), ["write 4096", "fsync 0", "preadv 1000"]);
    seen.has(4..=4, "ledger");
    // The terminal is opened, and its slow reads are left out.
    seen.has(1..=1, "/pts/");
}

case!(sigsnoop, TOOL);
fn sigsnoop(t: &Test) {
    let seen = watch_over(t, "sigsnoop", &WAITS.to_string());
    let own = format!("{} waits", seen.pid);
    for signal in ["10 sent User defined signal 1", "10 pending", "28 ignored"] {
        seen.has(1..=1, &format!("{own} {own} {signal}"));
    }
    seen.has(1..=1, &format!(" 0 [kernel] {own} 14 sent"));
}

case!(klockwait, TOOL);
fn klockwait(t: &Test) {
    if !std::path::Path::new("/sys/kernel/tracing/events/lock/contention_begin").exists() {
        return t.bprobe("run klockwait").refused(&["lock:contention_begin", "5.19"]);
    }
    let trace =
        t.bprobe("run klockwait --comm waits").command(&format!("--top=99 {WAITS}")).trace();
    let mut rows = trace.rows("@total_ns");
    rows.retain(|row| row["key"][0] == "mutex");
    let waited = sum_through(&rows, "kstack", "n_tty_read");
    assert!(waited >= 100_000_000, "{}", trace.output);
}

case!(ulockwait, TOOL);
fn ulockwait(t: &Test) {
    let trace = t.bprobe("run ulockwait").command(&WAITS.to_string()).trace();
    let rows = trace.rows("@total_us");
    let waited =
        ["wants_lock", "wants_condition", "main"].map(|it| sum_through(&rows, "ustack", it));
    assert!(matches!(waited, [(100_000..), 0, 0]), "{waited:?}\n{}", trace.output);
}

case!(biolatency, KERNEL.with(&[Feature::KernelBtf, Feature::Modules]).alone());
fn biolatency(t: &Test) {
    t.run("modprobe loop");
    t.run("truncate -s 1M disk");
    let device = t.run("losetup --find --show disk");
    let device = device.trim();
    let minor: u32 = device.trim_start_matches("/dev/loop").parse().unwrap();
    let reads_and_flushes = || {
        let stat = t.run(&format!("cat /sys/block/loop{minor}/stat"));
        [0, 15].map(|field| stat.split_whitespace().nth(field).unwrap().parse::<u64>().unwrap())
    };
    let before = reads_and_flushes();
    let read = format!("dd if={device} of=/dev/null iflag=direct bs=4096 count=9");
    // Only BPF tells two requests for one sector apart.
    let then = if t.backend() == Some(Backend::Bpf) { "&" } else { ";" };
    let work = format!("sh -c '{read} {then} {read}; wait; sync {device} {device} {device}'");
    let trace = t.bprobe("run biolatency").on_test_backend().command(&work).trace();
    let after = reads_and_flushes();
    t.run(&format!("losetup --detach {device}"));
    assert_eq!([after[0] - before[0], after[1] - before[1]], [18, 3]);
    let rows = trace.rows("@us");
    assert_eq!((&rows[0]["key"], at_least(rows[0], 0)), (&json!([7, minor]), 21));
}

case!(runqlat, TOOL);
fn runqlat(t: &Test) {
    let waits = |name: &str| {
        let run = t.bprobe("run runqlat").command(&format!("--name={name} {CHORES}"));
        run.trace().rows("@us").iter().map(|row| at_least(row, 0)).sum::<u64>()
    };
    assert!(waits("chores") >= 10, "it wakes from 20 naps, but a slow guest may miss some");
    assert_eq!(waits("nobody"), 0);
}

case!(offcputime, TOOL);
fn offcputime(t: &Test) {
    let trace = t.bprobe("run offcputime").command(&format!("--name=chores {CHORES}")).trace();
    let rows = trace.rows("@us");
    assert!(rows.iter().all(|row| row["key"][0] == "chores"), "{rows:?}");
    // The naps take 100 ms, of which a slow guest spends some on the CPU.
    let asleep = sum_through(&rows, "kstack", "do_nanosleep");
    assert!(asleep >= 50_000, "{asleep}");
}

case!(memleak, TOOL);
fn memleak(t: &Test) {
    let trace = record(t, "memleak");
    let rows = trace.rows("@bytes");
    let [forgotten, tidied] = ["forget", "tidy"].map(|name| sum_through(&rows, "ustack", name));
    assert_eq!((forgotten, &trace.summary()["missed"]), (8700, &json!(0)));
    assert_eq!(tidied, 0);
}

fixture!(LEAKS, "leaks", r#"g++ -O2 -g leaks.cpp -o "$OUT""#);
fixture!(LEAKS_STATIC, "leaks", r#"g++ -O2 -g -static leaks.cpp -o "$OUT""#);
fixture!(
    CHORES_MUSL,
    "chores",
    r#"musl-gcc -O2 -g -static -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu chores.c -o "$OUT""#
);

case!(memleak_follows_any_allocator, USER);
fn memleak_follows_any_allocator(t: &Test) {
    let preloaded = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"]
        .map(|library| format!("env LD_PRELOAD={library} {LEAKS}"));
    let names = [
        "lose_malloc",
        "lose_calloc",
        "lose_new",
        "lose_array",
        "lose_aligned",
        "lose_realloc",
        "tidy",
    ];
    for command in preloaded.into_iter().chain([LEAKS.to_string(), LEAKS_STATIC.to_string()]) {
        let trace = t.bprobe("run memleak").command(&format!("--top=99 {command}")).trace();
        let rows = trace.rows("@bytes");
        let lost = names.map(|name| sum_through(&rows, "ustack", name));
        assert_eq!(lost, [1001, 1002, 8, 1004, 640, 100003, 0], "{command}\n{}", trace.output);
        assert!(!trace.output.stderr.contains("warning"), "{command}\n{}", trace.output);
    }
    let trace = t.bprobe("run memleak").command(&CHORES_MUSL.to_string()).trace();
    let lost = ["forget", "tidy"].map(|name| sum_through(&trace.rows("@bytes"), "ustack", name));
    assert_eq!(lost, [8700, 0], "{}", trace.output);
}

case!(functions_of_programs_are_counted_and_timed, USER);
fn functions_of_programs_are_counted_and_timed(t: &Test) {
    let counted =
        t.bprobe(&format!("run funccount -x {WAITS} wants_*")).command(&WAITS.to_string());
    counted.output().shows(&["[wants_lock]: 1\n", "[wants_condition]: 1\n", "[wants_line]: 2\n"]);
    let timed =
        t.bprobe("run funclatency -x libc pthread_cond_wait").command(&WAITS.to_string()).trace();
    let rows = timed.rows("@ns");
    assert_eq!((at_least(rows[0], 0), at_least(rows[0], 100_000_000)), (1, 1), "{rows:?}");
}

case!(funccount, TOOL);
fn funccount(t: &Test) {
    let seen = watch(t, "funccount 'tcp_v*_connect'");
    seen.has(1..=1, "@calls[tcp_v4_connect]: 1");
    seen.has(1..=1, "@calls[tcp_v6_connect]: 1");
}

case!(funclatency, TOOL);
fn funclatency(t: &Test) {
    let trace = record(t, "funclatency hrtimer_nanosleep --comm chores");
    let rows = trace.rows("@ns");
    assert_eq!((at_least(rows[0], 0), at_least(rows[0], 5_000_000)), (20, 20), "{rows:?}");
}

/// What each line of the page prints for the workload, in the page's order.
const ANSWERS: [&str; 15] = [
    "app /no/such/chore\n",
    "@[app, No such file or directory]: ",
    "/bin/true one two\n",
    "@[app, getppid]: 777\n",
    "@[app, 1]: 8192\n",
    "[4K, 8K)               2 |",
    "@[app, ::1]: 1\n",
    "tcp_v6_connect+",
    "app wanted 4096, got 4096\n",
    "@switches: ",
    "@samples[",
    "large: /no/such/chore\n",
    "@missing[/no/such/chore]: 1\n",
    "/dev/null: 0\n/no/such/chore: -1\n",
    "@bytes[1000]: 3000\n",
];

case!(one_liners, TOOL);
fn one_liners(t: &Test) {
    let page = include_str!("../../docs/one-liners.md");
    let lines: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("sudo bprobe ")).collect();
    assert_eq!(lines.len(), ANSWERS.len());
    t.copy(&CHORES, "app");
    for (line, answer) in lines.into_iter().zip(ANSWERS) {
        let output = t.bprobe(line.trim_end_matches("-- ./app")).command("./app").output();
        assert!(output.stdout.contains(answer), "{line}\nlacks {answer}\n{output}");
    }
}
