//! Several processes, their children, and programs that are replaced during a run.

use std::fs;
use std::os::unix::fs::chown;

use probe_tests::*;

fixture!(ERRAND, "errand", r#"gcc -O2 -g errand.c -o "$OUT""#);
fixture!(NEW_ERRAND, "errand", r#"gcc -O0 -g -DBUILD=2 errand.c -o "$OUT""#);

/// Lets go of the process that waits at this FIFO.
fn release(t: &Test, fifo: &str) {
    fs::write(t.file(fifo), "").expect("a process that waits");
}

fn waiting(t: &Test, command: &str) -> Process {
    let mut process = t.spawn(command);
    process.wait_for("ready");
    process
}

fn sorted(column: Value) -> Value {
    let mut numbers: Vec<u64> = serde_json::from_value(column).expect("numbers");
    numbers.sort_unstable();
    json!(numbers)
}

/// A shell with one child that waits at `elder`, and that starts two more once that has ended.
fn family(t: &Test) -> Process {
    t.copy(&ERRAND, "errand");
    t.run("mkfifo elder");
    waiting(t, r#"sh -c './errand 1 elder; ./errand 2; sh -c "./errand 3; true"; true'"#)
}

case!(children_are_those_present_and_those_to_come, USER_AND_GUEST);
fn children_are_those_present_and_those_to_come(t: &Test) {
    let parent = family(t);
    let probe = "-x ./errand do_job%return size=job->size --children";
    let trace = t.attach(&format!("{probe} -p {}", parent.pid())).trace_attached(|_| {
        t.run("./errand 50");
        release(t, "elder");
    });
    assert_eq!(trace.column("size"), json!([100, 100, 101, 100, 101, 102]));
    assert_eq!(trace.summary()["reason"], "process");
}

case!(children_count_for_kernel_probes_too, KERNEL);
fn children_count_for_kernel_probes_too(t: &Test) {
    let parent = family(t);
    let probe = "syscalls:sys_enter_exit_group --by $comm --children";
    let trace = t.attach(&format!("{probe} -p {}", parent.pid())).trace_attached(|_| {
        t.run("./errand 1");
        release(t, "elder");
    });
    assert_eq!(trace.counts(), json!([[["errand"], 3], [["sh"], 2]]));
}

case!(a_parent_alone_gets_a_hint, USER);
fn a_parent_alone_gets_a_hint(t: &Test) {
    let parent = family(t);
    let run = t.attach(&format!("-x ./errand do_job -p {}", parent.pid()));
    let trace = run.trace_attached(|_| release(t, "elder"));
    assert_eq!(trace.summary()["hits"], 0);
    trace.output.says(&["--children"]);
    t.attach("-x ./errand do_job --children").status(2).refused(&["-p PID"]);
}

case!(each_of_several_processes_has_its_own_build_probed, USER);
fn each_of_several_processes_has_its_own_build_probed(t: &Test) {
    t.run("mkdir old new");
    t.run("mkfifo first second");
    t.copy(&ERRAND, "old/errand");
    t.copy(&NEW_ERRAND, "new/errand");
    let (old, new) = (waiting(t, "old/errand 2 first"), waiting(t, "new/errand 1 second"));
    let run = t.attach(&format!("do_job size=job->size -p {},{}", old.pid(), new.pid()));
    let trace = run.trace_attached(|_| {
        t.run("new/errand 50");
        release(t, "first");
        old.finish();
        release(t, "second");
    });
    assert_eq!(sorted(trace.column("size")), json!([100, 101, 200]));
    assert_eq!(trace.summary()["missed"], 0);
}

case!(a_function_that_the_kernel_lacks_is_the_programs, USER);
fn a_function_that_the_kernel_lacks_is_the_programs(t: &Test) {
    t.copy(&ERRAND, "errand");
    let trace = t.attach("do_job size=job->size").command("env A=1 ./errand 2").trace();
    assert_eq!(trace.column("size"), json!([100, 101]));
}

/// Runs the old build, replaces it, and runs the new one once bprobe has seen that.
fn across_a_rebuild(t: &Test, run: Run<'_>) -> Trace {
    t.copy(&ERRAND, "errand");
    t.copy(&NEW_ERRAND, "errand.new");
    let trace = run.trace_attached(|bprobe| {
        t.run("./errand 2");
        t.run("mv errand.new errand");
        bprobe.wait_for("the new build is traced too");
        t.run("./errand 1");
        bprobe.signal(Signal::INT);
    });
    // Nothing tells whether the new build ran before it was probed.
    assert!(trace.summary()["missed"].is_null());
    trace
}

case!(a_new_build_is_read_anew, USER_AND_GUEST);
fn a_new_build_is_read_anew(t: &Test) {
    let trace = across_a_rebuild(t, t.attach("-x ./errand do_job size=job->size --stack"));
    assert_eq!(trace.column("size"), json!([100, 101, 200]));
    assert_eq!(trace.field("site"), json!([0, 0, 1]));
    assert_eq!(trace.of_type("sites")[0]["sites"][0]["id"], 1);
    assert_eq!(functions(&trace.events()[2]["ustack"])[0], "do_job");
}

case!(two_builds_fill_one_table, USER);
fn two_builds_fill_one_table(t: &Test) {
    let trace = across_a_rebuild(t, t.attach("-x ./errand do_job%return --by job->size%100"));
    assert_eq!(trace.counts(), json!([[[0], 2], [[1], 1]]));
    let script = "run -e 'uprobe:./errand:do_job { @[probe] = sum(args.job->size); }'";
    let trace = across_a_rebuild(t, t.bprobe(script).on_test_backend());
    assert_eq!(Vec::from_iter(trace.rows("@").iter().map(|row| &row["sum"])), [401]);
}

case!(a_file_that_is_written_over_loses_its_probes, USER);
fn a_file_that_is_written_over_loses_its_probes(t: &Test) {
    t.copy(&ERRAND, "errand");
    t.copy(&NEW_ERRAND, "errand.new");
    let output = t.attach("-x ./errand do_job").status(1).output_attached(|_| {
        t.run("touch errand");
        t.run("cp errand.new errand");
    });
    output.says(&["overwritten in place", "`mv`"]);
}

case!(the_backends_of_postgresql_are_its_children, USER.with(&[Feature::Tool("psql")]));
fn the_backends_of_postgresql_are_its_children(t: &Test) {
    const NOBODY: u32 = 65534;
    let versions = fs::read_dir("/usr/lib/postgresql").expect("Debian's PostgreSQL");
    let tools = versions.flatten().next().expect("a version").path().join("bin");
    let (tools, folder) = (tools.display(), tempfile::tempdir_in("/tmp").expect("a folder"));
    chown(folder.path(), Some(NOBODY), None).expect("a folder for the server");
    let data = quoted(folder.path());
    let tool =
        format!("env -C {data} setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups {tools}");
    t.run(&format!("{tool}/initdb --no-sync --no-locale --username tester -D {data}"));
    let mut server = t.spawn(&format!("{tool}/postgres -D {data} -k {data} -h '' -F"));
    server.wait_for("ready to accept connections");
    let psql = format!("{tools}/psql -X -h {data} -U tester postgres");
    t.run("mkfifo elder");
    let elder = waiting(t, &format!(r#"{psql} -c '\! echo ready; cat elder' -c 'select 1'"#));

    let probe = "postgresql:query__start text=$arg1:string --children";
    let trace = t.attach(&format!("{probe} -p {}", server.pid())).trace_attached(|_| {
        release(t, "elder");
        elder.finish();
        t.run(&format!("{psql} -c 'select 2'"));
        server.signal(Signal::INT);
    });
    assert_eq!(trace.column("text"), json!(["select 1", "select 2"]));
    assert_ne!(trace.field("pid")[0], trace.field("pid")[1]);
}
