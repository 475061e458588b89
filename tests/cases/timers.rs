//! Ticks that the kernel leaves out, and hits in interrupts.

use std::fs;

use probe_tests::*;

case!(a_throttled_profile_counts_its_misses, KERNEL.alone());
fn a_throttled_profile_counts_its_misses(t: &Test) {
    const MOST_PER_SECOND: &str = "/proc/sys/kernel/perf_event_max_sample_rate";
    let usual = fs::read_to_string(MOST_PER_SECOND).expect("the limit");
    fs::write(MOST_PER_SECOND, "250").expect("a lower limit");
    let script = "profile:hz:2000 { @ticks = count(); } interval:500ms { exit(); }";
    let trace = t.bprobe(&format!("run -e '{script}'")).on_test_backend().trace();
    fs::write(MOST_PER_SECOND, usual).expect("the usual limit");
    // Each CPU runs at most an eighth of its ticks.
    let [hits, missed] = ["hits", "missed"].map(|name| trace.summary()[name].as_u64().expect(name));
    assert!(missed > 2 * hits, "{}", trace.summary());
}

case!(an_interrupt_over_bprobe_is_not_its_own_work, KERNEL.only(Backend::Bpf).alone());
fn an_interrupt_over_bprobe_is_not_its_own_work(t: &Test) {
    // The interval keeps bprobe busy, so that the scheduler's tick finds it.
    let script = r#"interval:20us { @busy = 1; }
        kprobe:update_process_times /comm == "bprobe"/ { exit(); }"#;
    let trace = t.bprobe(&format!("run -e '{script}'")).on_test_backend().trace();
    assert_eq!(trace.summary()["reason"], "exit");
}
