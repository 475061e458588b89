//! Modules and CPUs that come and go during a run.

use std::fs;

use probe_tests::*;

use crate::markers::{GUARDED_LLD, wait_for_answer};
use crate::programs::ORDERS;

const MODULES: Needs = KERNEL.with(&[Feature::Modules]).alone();

case!(a_namesake_in_another_module_is_left_alone, MODULES);
fn a_namesake_in_another_module_is_left_alone(t: &Test) {
    // Both modules have a function of this name. Only the first serves Unix sockets.
    t.run("modprobe -a unix_diag inet_diag");
    let _socket = std::os::unix::net::UnixListener::bind(t.file("socket")).expect("a socket");
    let [own, other] = ["unix_diag", "inet_diag"].map(|module| {
        let run = t.attach(&format!("-m {module} sk_diag_fill --count"));
        run.command("ss -xl").trace().summary()["hits"].as_u64()
    });
    assert!(own > Some(0) && other == Some(0), "{own:?} {other:?}");
}

/// Traces one call of `dummy_change_carrier` before its module moves, and one after.
fn across_a_reload(t: &Test, arguments: &str) -> Trace {
    t.run("sh -c 'modprobe -r dummy veth && modprobe --ignore-install dummy numdummies=1'");
    let trace = t.attach(&format!("-m dummy dummy_change_carrier {arguments}")).trace_during(|| {
        t.run("ip link set dummy0 carrier off");
        // Another module takes the place of the first.
        t.run("sh -c 'rmmod dummy && modprobe veth && modprobe --ignore-install dummy numdummies=2'");
        t.run("ip link set dummy1 carrier off");
    });
    t.run("modprobe -r dummy veth");
    trace
}

case!(a_modules_global_is_not_read_at_its_old_address, MODULES);
fn a_modules_global_is_not_read_at_its_old_address(t: &Test) {
    let values = across_a_reload(t, "numdummies:s32").column("numdummies");
    // An event of tracefs has its addresses fixed.
    let is_absent = t.backend() == Some(Backend::Tracefs) && values == json!([1, null]);
    assert!(values == json!([1, 2]) || is_absent, "{values}");
}

case!(a_module_keeps_its_names_at_a_new_address, MODULES.only(Backend::Bpf));
fn a_module_keeps_its_names_at_a_new_address(t: &Test) {
    let trace = across_a_reload(t, "--stack=kernel");
    assert_eq!(trace.events().len(), 2);
    for event in trace.events() {
        assert_eq!(functions(&event["kstack"])[0], "dummy_change_carrier", "{event}");
    }
}

const SWITCH: &str = "/sys/devices/system/cpu/cpu1/online";

/// Brings CPU 1 back, whatever becomes of the case.
struct SecondCpu;

impl SecondCpu {
    fn set_online(&self, is_online: bool) {
        fs::write(SWITCH, if is_online { "1" } else { "0" }).expect("CPU 1's switch");
    }
}

impl Drop for SecondCpu {
    fn drop(&mut self) {
        self.set_online(true);
    }
}

/// Keeps bprobe stopped during `block`, and returns once it has opened events on the new CPU.
fn unnoticed(bprobe: &Process, block: impl FnOnce()) {
    let perf_events = || {
        let files = fs::read_dir(format!("/proc/{}/fd", bprobe.pid())).expect("bprobe's files");
        let targets = files.flatten().filter_map(|file| fs::read_link(file.path()).ok());
        targets.filter(|target| target.ends_with("anon_inode:[perf_event]")).count()
    };
    let before = perf_events();
    bprobe.signal(Signal::STOP);
    block();
    bprobe.signal(Signal::CONT);
    let state = format!("/proc/{}/status", bprobe.pid());
    wait_until(|| {
        let is_done = perf_events() > before
            && fs::read_to_string(&state).is_ok_and(|it| it.contains("S (sleeping)"));
        is_done.then_some(()).ok_or_else(|| "events on the new CPU".to_owned())
    });
}

case!(hits_on_a_new_cpu_are_shown_or_counted, KERNEL.only(Backend::Tracefs).alone());
fn hits_on_a_new_cpu_are_shown_or_counted(t: &Test) {
    let cpu = SecondCpu;
    let three_hits = || drop(t.run(&format!("taskset -c 1 {ORDERS} -n 3")));
    cpu.set_online(false);
    let trace = t.attach(&format!("-x {ORDERS} place_order")).trace_attached(|bprobe| {
        // The CPU is new in the first round, and returns in the second.
        for _ in 0..2 {
            unnoticed(bprobe, || {
                cpu.set_online(false);
                cpu.set_online(true);
                three_hits();
            });
            three_hits();
        }
        bprobe.signal(Signal::INT);
    });
    assert_eq!(json!([trace.summary()["hits"], trace.summary()["missed"]]), json!([6, 6]));
}

case!(a_commands_hits_on_a_new_cpu_are_counted, KERNEL.only(Backend::Tracefs).alone());
fn a_commands_hits_on_a_new_cpu_are_counted(t: &Test) {
    let cpu = SecondCpu;
    cpu.set_online(false);
    let steps = format!(
        "kill -STOP $PPID; echo 1 > {SWITCH}; taskset -c 1 {ORDERS} -n 3; kill -CONT $PPID"
    );
    let trace =
        t.attach(&format!("-x {ORDERS} place_order")).command(&format!("sh -c '{steps}'")).trace();
    assert_eq!(trace.summary()["hits"], 3);
}

case!(a_semaphore_is_raised_on_a_new_cpu, GUEST.alone());
fn a_semaphore_is_raised_on_a_new_cpu(t: &Test) {
    let (cpu, program) = (SecondCpu, t.copy(&GUARDED_LLD, "guarded"));
    cpu.set_online(false);
    let trace = t.attach(&format!("-x {program} gate:pass")).trace_attached(|bprobe| {
        cpu.set_online(true);
        bprobe.wait_for("a CPU came online");
        let mut guarded = t.spawn(&format!("taskset -c 1 {program} wait"));
        guarded.wait_for("ready");
        wait_for_answer(&mut guarded, "raised");
        bprobe.signal(Signal::INT);
    });
    assert_eq!(trace.summary()["missed"], Value::Null);
}

case!(timers_reach_a_new_cpu, KERNEL.alone());
fn timers_reach_a_new_cpu(t: &Test) {
    let cpu = SecondCpu;
    cpu.set_online(false);
    let script = "profile:hz:99 /cpu == 1/ { @seen = 1; } interval:10ms /@seen/ { exit(); }";
    let run = t.bprobe(&format!("run -e '{script}'")).on_test_backend();
    let trace = run.trace_attached(|bprobe| {
        bprobe.signal(Signal::STOP);
        cpu.set_online(true);
        bprobe.signal(Signal::CONT);
    });
    assert_eq!(trace.summary()["reason"], "exit");
}
