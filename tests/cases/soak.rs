//! Many runs that are ended at random moments must leave the kernel and the traced program as they were.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use probe_tests::*;

use crate::markers::BEACON;
use crate::programs::{ORDERS, SENDER};

const SIGNALS: [Signal; 4] = [Signal::KILL, Signal::KILL, Signal::INT, Signal::TERM];

fn setting(name: &str) -> u64 {
    env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or_else(|| panic!("set {name}"))
}

case!(random_ends_leave_nothing, GUEST.alone().at(Stage::Soak));
fn random_ends_leave_nothing(t: &Test) {
    let mut random = fastrand::Rng::with_seed(setting("BPROBE_SOAK_SEED"));
    let mut beacon = t.spawn(&format!("{BEACON} wait"));
    beacon.wait_for("ready");
    let (before, code) = (kernel_state::with_probes(), code_of(beacon.pid()));
    let requests = requests(beacon.pid());
    // How long each took to attach, once it has.
    let mut attach_times = vec![None::<Duration>; requests.len()];
    let (mut early, mut killed) = (0, 0);

    for round in 1..=setting("BPROBE_SOAK_ROUNDS") {
        let (choice, signal) = (random.usize(..requests.len()), SIGNALS[random.usize(..4)]);
        let (request, started) = (&requests[choice], Instant::now());
        fs::write(t.file("out.jsonl"), "").unwrap();
        let mut bprobe = t.bprobe(request).spawn();
        match attach_times[choice].filter(|_| random.bool()) {
            Some(time) => thread::sleep(time.mul_f64(random.f64())),
            None => {
                bprobe.wait_for("attached");
                attach_times[choice] = Some(started.elapsed());
                thread::sleep(Duration::from_millis(random.u64(..100)));
            }
        }
        bprobe.signal(signal);
        let output = bprobe.finish();
        let by_signal = output.status == Some(128 + signal.as_raw());
        assert!(by_signal || output.status == Some(0), "round {round}\n{output}");
        let recording =
            String::from_utf8_lossy(&fs::read(t.file("out.jsonl")).unwrap()).into_owned();
        for line in
            recording.split_inclusive('\n').filter(|line| !by_signal || line.ends_with('\n'))
        {
            assert!(
                serde_json::from_str::<Value>(line).is_ok(),
                "round {round} wrote {line}\n{output}"
            );
        }
        assert!(by_signal || recording.contains(r#""type":"summary""#), "round {round}\n{output}");
        early += u64::from(!output.stderr.contains("attached"));
        killed += u64::from(signal == Signal::KILL);
        if round % 50 == 0 {
            kernel_state::wait_for(&before);
            eprintln!(
                "{round} rounds: {killed} ended by SIGKILL, {early} before they had attached"
            );
        }
    }

    kernel_state::wait_for(&before);
    wait_until(|| {
        match t.spawn("pgrep -af 'bprobe (attach|run|sweep)|orders -n'").finish().stdout {
            left if left.is_empty() => Ok(()),
            left => Err(format!("these still run: {left}")),
        }
    });
    assert!(code_of(beacon.pid()) == code, "a breakpoint stayed in the program");
    beacon.signal(Signal::USR1);
    assert_eq!(beacon.finish().expect_status(0).stdout, "semaphore 0\n");
    t.run(&format!("{SENDER} 5"));
}

/// Every kind of probe, on each back end.
fn requests(beacon: u32) -> Vec<String> {
    let flood = format!("-- {ORDERS} -n 2000000000");
    let kinds = [
        ("attach tcp_sendmsg size".to_owned(), ""),
        ("attach vfs_read --latency".to_owned(), ""),
        ("attach tcp_send* --count".to_owned(), ""),
        (format!("attach %beacon:guarded -p {beacon}"), ""),
        (format!("attach -x {BEACON} -e flash -e forms%return -p {beacon}"), ""),
        (format!("attach -x {ORDERS} place_order order->item --buffer-size 64K"), &flood),
        (
            format!(
                "run -e 'uprobe:{ORDERS}:place_order {{ @ = count(); }} interval:50ms {{ print(@); }}'"
            ),
            &flood,
        ),
    ];
    let on = |backend| {
        let options = format!("--backend {backend} -o out.jsonl");
        kinds.iter().map(move |(request, command)| format!("{request} {options} {command}"))
    };
    on("bpf").chain(on("tracefs")).collect()
}

/// The instructions of a process's own program, as they stand in its memory.
fn code_of(pid: u32) -> Vec<u8> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let (range, _) = maps.lines().find_map(|line| line.split_once(" r-xp ")).expect("code");
    let (start, end) = range.split_once('-').unwrap();
    let [start, end] = [start, end].map(|bound| u64::from_str_radix(bound, 16).unwrap());
    let mut code = vec![0; (end - start) as usize];
    fs::File::open(format!("/proc/{pid}/mem")).unwrap().read_exact_at(&mut code, start).unwrap();
    code
}
