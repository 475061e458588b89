//! Instructions that can't take a uprobe: their sites move or are refused, and the program is unharmed.

use std::collections::BTreeSet;
use std::fs;

use probe_tests::*;

fixture!(HAZARDS, "hazards", r#"gcc -O2 hazards.c -o "$OUT""#, Arch::X86);
fixture!(
    BUSY,
    "busy",
    r#"gcc -O2 -static -pthread busy.c -o "$OUT"; objdump -d --no-show-raw-insn "$OUT" >"$OUT.s""#
);
fixture!(
    BUSY_GO,
    "busy",
    r#"CGO_ENABLED=0 go build -o "$OUT" busy.go; objdump -d --no-show-raw-insn "$OUT" >"$OUT.s""#
);

#[track_caller]
fn values(t: &Test, probe: &str) -> Value {
    let trace = t.attach_to(&HAZARDS, "", probe).trace();
    assert_eq!(trace.output.stdout, "2 3 4 5 xxx -4 -4 1\n", "{probe}");
    trace.field("values")
}

case!(an_entry_moves_past_a_lock, USER_AND_GUEST.x86_only());
fn an_entry_moves_past_a_lock(t: &Test) {
    // What the locked instruction overwrote is gone, and its neighbour is not.
    let probe = "bump 'count=((int *)$arg1)[0]' 'id=((int *)$arg1)[1]'";
    assert_eq!(values(t, probe), json!([{"count": null, "id": 7}]));
    assert_eq!(values(t, "bump%return n=$retval:s32"), json!([{"n": 2}]));
}

case!(a_moved_site_fires_once_with_its_own_registers, USER.x86_only());
fn a_moved_site_fires_once_with_its_own_registers(t: &Test) {
    assert_eq!(values(t, "spin turns=%si"), json!([{"turns": 5}]));
    assert_eq!(values(t, "echo+4 n=%di"), json!([{"n": 3}]));
    assert_eq!(values(t, "swap+3 n=%r8"), json!([{"n": 4}]));
    assert_eq!(values(t, "flags n=%di"), json!([{"n": 5}]));
    assert_eq!(values(t, "fill+5 byte=%ax n=%cx"), json!([{"byte": 120, "n": 3}]));
    let both_ways = json!([{"call": 34, "way": 0}, {"call": 34, "way": 1}]);
    assert_eq!(values(t, "await+10 call=%ax way=%di"), both_ways);
}

case!(a_site_with_no_equivalent_is_refused, USER.x86_only());
fn a_site_with_no_equivalent_is_refused(t: &Test) {
    t.attach_to(&HAZARDS, "", "raw_call").status(1).output().says(&["raw_call", "system call"]);
    assert_eq!(values(t, "raw_call%return 'is_pid=$retval > 0'").as_array().map(Vec::len), Some(1));
}

case!(shared_code_returns_only_for_its_own_calls, USER.x86_only());
fn shared_code_returns_only_for_its_own_calls(t: &Test) {
    assert_eq!(values(t, "add_two%return n=$retval:s32"), json!([{"n": 12}]));
    assert_eq!(values(t, "add_one%return n=$retval:s32"), json!([{"n": 21}]));
    assert_eq!(values(t, "add_four%return n=$retval:s32"), json!([{"n": 44}]));
}

case!(a_debugger_on_the_same_process_gets_a_warning, USER.x86_only());
fn a_debugger_on_the_same_process_gets_a_warning(t: &Test) {
    let trace = format!("{} attach -x {HAZARDS} bump -d 1ms -p %d", quoted(&binary()));
    let run = format!(r#"python gdb.execute("shell {trace} 2>&1" % gdb.selected_inferior().pid)"#);
    fs::write(t.file("commands"), format!("starti\n{run}\n")).expect("gdb's commands");
    let printed = t.run(&format!("gdb -q -nx -batch -x commands {HAZARDS}"));
    assert!(printed.contains("debugs the traced process"), "{printed}");
}

case!(explain_says_where_a_site_moved, ANYWHERE.x86_only());
fn explain_says_where_a_site_moved(t: &Test) {
    let output = t.bprobe(&format!("explain -x {HAZARDS} bump")).output();
    assert_eq!(output.lines_with("lock or segment prefix").len(), 1, "{output}");
    let sites = t.bprobe(&format!("explain -x {HAZARDS} await+10")).records();
    assert_eq!(sites[0]["moved"]["to"].as_array().map(Vec::len), Some(2));
}

/// How many instructions are probed at once.
const BATCH: usize = 4000;

/// Probes the program's instructions a batch at a time, and compares its output with an untraced run.
/// By default that is one batch, with one sample of each kind of instruction in each function that
/// has a rare one. With `BPROBE_TEST_EVERY_INSTRUCTION` set, it is all of them.
fn survives_probes_everywhere(t: &Test, program: &Fixture) {
    let listing = fs::read_to_string(program.path().with_extension("s")).expect("the disassembly");
    let instructions = listing.lines().filter_map(|line| {
        let (address, text) = line.trim_start().split_once(":\t")?;
        Some((address, text.split_whitespace().next()?))
    });
    let mut instructions: Vec<(&str, &str)> = instructions.collect();
    if std::env::var_os("BPROBE_TEST_EVERY_INSTRUCTION").is_none() {
        let mut kinds = BTreeSet::new();
        let rare = x86_or_arm64(
            ["syscall", "lock", "rep", "cpuid", "pushf"],
            ["svc", "ldxr", "ldaxr", "stxr", "stlxr"],
        );
        let is_rare = |name: &str| rare.contains(&name);
        instructions.retain(|(_, name)| is_rare(name) || kinds.insert(*name));
    }
    let untraced = t.run(&program.to_string());
    let batches = instructions.len().div_ceil(BATCH);
    let (mut probed, mut moved, mut hits) = (0, 0, 0);
    // Neighbours go to different batches, so that no hot loop has a probe on every instruction.
    for batch in 0..batches {
        let members = instructions.iter().skip(batch).step_by(batches);
        let list: String = members.map(|(address, _)| format!("0x{address}\n")).collect();
        fs::write(t.file("probes"), list).expect("a list of probes");
        let trace = t.attach_to(program, "", "-f probes --count --keep-going").trace();
        assert_eq!(trace.output.stdout, untraced, "batch {batch}");
        let sites = trace.start()["sites"].as_array().expect("the sites");
        probed += sites.iter().filter(|site| site.get("error").is_none()).count();
        moved += sites.iter().filter(|site| site.get("moved").is_some()).count();
        hits += trace.summary()["hits"].as_u64().expect("a count");
    }
    println!(
        "{} instructions: {probed} probed, {moved} of them moved; {hits} hits",
        instructions.len()
    );
    assert!(moved > 0 && hits > 0 && probed > instructions.len() / 2);
}

case!(a_static_program_survives_probes_everywhere, USER);
fn a_static_program_survives_probes_everywhere(t: &Test) {
    survives_probes_everywhere(t, &BUSY);
}

case!(a_go_program_survives_probes_everywhere, USER);
fn a_go_program_survives_probes_everywhere(t: &Test) {
    survives_probes_everywhere(t, &BUSY_GO);
}
