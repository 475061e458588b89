//! Reads that would need a page fault: made where the kernel can serve it, and never where it could harm.

use probe_tests::*;

fixture!(MAPPINGS, "mappings", r#"gcc -O2 -g -pthread mappings.c -o "$OUT""#);

/// What `look` and `peek` showed in turn: the value, or its status.
fn seen(t: &Test, mode: &str) -> Value {
    let run = t.attach(&format!("-x {MAPPINGS} -e 'look v=text' -e 'peek v=*number'"));
    let trace = run.command(&format!("{MAPPINGS} {mode}")).trace();
    let shown = |event: &&Value| match &event["status"]["v"] {
        Value::Null => event["values"]["v"].clone(),
        status => status.clone(),
    };
    trace.events().iter().map(shown).collect()
}

case!(untouched_constants_are_read, USER.only(Backend::Bpf));
fn untouched_constants_are_read(t: &Test) {
    assert_eq!(seen(t, "untouched"), json!(["far", 42]));
}

case!(they_are_read_while_another_thread_maps_memory, USER.only(Backend::Bpf));
fn they_are_read_while_another_thread_maps_memory(t: &Test) {
    let trace = t.attach_to(&MAPPINGS, "busy", "look --by text").trace();
    // Of 2,000. BPF can only try the mmap lock, and on a crowded machine it may never get it.
    let most = trace.rows("count")[0];
    assert!(most["key"][0] == "far" && most["count"].as_u64() > Some(1950), "{most}");
}

case!(a_pager_does_not_wait_for_itself, USER_AND_GUEST.only(Backend::Bpf));
fn a_pager_does_not_wait_for_itself(t: &Test) {
    assert_eq!(seen(t, "pager"), json!(["fault", "fault", "*", 42]));
}

case!(tracefs_fetches_nothing_that_a_pager_supplies, KERNEL.only(Backend::Tracefs));
fn tracefs_fetches_nothing_that_a_pager_supplies(t: &Test) {
    let trace =
        t.attach_to(&MAPPINGS, "pager", &format!("look text {}", ARGUMENT_REGISTERS[0])).trace();
    assert_eq!(trace.statuses("text"), json!(["unsupported", "unsupported"]));
    trace.output.says(&["userfaultfd"]);
}

case!(nor_in_a_library_of_the_pager, KERNEL.only(Backend::Tracefs));
fn nor_in_a_library_of_the_pager(t: &Test) {
    let [first, _, third] = ARGUMENT_REGISTERS;
    let run = t.attach(&format!("-x libc ioctl text={third}:string {first}"));
    let trace = run.command(&format!("{MAPPINGS} pager")).trace();
    assert_eq!(trace.statuses("text"), json!(["unsupported", "unsupported", "unsupported"]));
    trace.output.says(&["userfaultfd"]);
}

case!(a_stack_does_not_grow, USER.only(Backend::Bpf));
fn a_stack_does_not_grow(t: &Test) {
    assert_eq!(seen(t, "stack"), json!(["fault", "fault"]));
}

case!(a_device_is_not_read_as_a_string, KERNEL.only(Backend::Bpf).with(&[Feature::Linux6_12]));
fn a_device_is_not_read_as_a_string(t: &Test) {
    assert_eq!(seen(t, "device"), json!(["fault"]));
}
