//! `add`, `del` and `list --added`, with ftrace as the other tool; and `doctor`.

use std::fs::{self, File};
use std::io::Write;

use probe_tests::*;

use crate::programs::{SENDER, SHAPES};

const TRACEFS: &str = "/sys/kernel/tracing";
const OWNING_TRACEFS: Needs = GUEST.with(&[Feature::Kprobes, Feature::Uprobes]).alone();

fn write(file: &str, line: &str) {
    let mut file = File::options().append(true).open(format!("{TRACEFS}/{file}")).expect(file);
    file.write_all(format!("{line}\n").as_bytes()).expect(line);
}

#[track_caller]
fn printed(t: &Test, arguments: &str) -> String {
    t.bprobe(arguments).output().stdout.trim().replace('\n', " ")
}

/// The arguments of each hit, while these groups are enabled in an ftrace instance.
fn recorded(groups: &[&str], block: impl FnOnce()) -> Vec<String> {
    let instance = format!("{TRACEFS}/instances/tools");
    let switch = |state| {
        groups
            .iter()
            .for_each(|group| write(&format!("instances/tools/events/{group}/enable"), state));
    };
    fs::create_dir(&instance).expect("an instance");
    switch("1");
    block();
    switch("0");
    let trace = fs::read(format!("{instance}/trace")).expect("the instance's trace");
    let trace = String::from_utf8_lossy(&trace);
    fs::remove_dir(&instance).expect("an idle instance");
    let hits = trace.lines().filter(|line| !line.starts_with('#'));
    hits.filter_map(|line| Some(line.rsplit_once(": (")?.1.split_once(") ")?.1.to_owned()))
        .collect()
}

/// Whether an argument starts with this text: as a `string`, or as an array of `char` or `u8`.
fn has_text(hit: &str, name: &str, text: &str) -> bool {
    let array = |element: fn(char) -> String| {
        format!("{{{}", text.chars().map(element).collect::<String>())
    };
    let forms =
        [format!("\"{text}\""), array(|c| format!("'{c}',")), array(|c| format!("{},", c as u8))];
    forms.iter().any(|form| hit.contains(&format!(" {name}={form}")))
}

case!(added_events_carry_typed_values, OWNING_TRACEFS);
fn added_events_carry_typed_values(t: &Test) {
    let before = kernel_state::snapshot();
    let members = ["tilt", "stock", "low", "wide", "grade", "sides", "tag", "label", "at"];
    let members = members.map(|name| format!("crate->{name}")).join(" ");
    let added = t.bprobe(&format!("add -x {SHAPES} weigh turn weighed {members}")).output();
    assert_eq!(added.stdout, "bprobe:weigh\n");
    added.says(&["`label` is an array of the string's first 64 bytes"]);
    assert_eq!(printed(t, &format!("add -x {SHAPES} --name left weigh%return")), "bprobe:left");
    assert_eq!(printed(t, &format!("add -x {SHAPES} yard:moved")), "yard:moved");
    let kernel = "add tcp_sendmsg sk->sk_state size sk->sk_prot->name";
    assert_eq!(printed(t, kernel), "bprobe:tcp_sendmsg");
    assert_eq!(kernel_state::snapshot()["set_event"], before["set_event"]);

    let hits = recorded(&["bprobe", "yard"], || {
        t.run(&format!("sh -c \"{SHAPES}; {SENDER} 9\""));
        t.bprobe("del yard:*").status(1).output().says(&["yard:moved", "in use"]);
    });
    let numbers = "turn=1 weighed=41 tilt=-5 stock=65000 low=5 wide=99999 grade=-3 sides={1,-2,3} ";
    assert!(hits[0].starts_with(numbers) && hits[0].ends_with(" at_x=7 at_y=-8"), "{}", hits[0]);
    assert!(
        has_text(&hits[0], "tag", "oak") && has_text(&hits[0], "label", "fragile"),
        "{}",
        hits[0]
    );
    assert_eq!(hits[5..8], ["retval=-3", "arg1=1", "arg1=-1"]);
    assert!(
        hits[8].starts_with("sk_state=1 size=9 ") && has_text(&hits[8], "name", "TCP"),
        "{}",
        hits[8]
    );
    assert_eq!(printed(t, "del *"), "bprobe:left bprobe:tcp_sendmsg bprobe:weigh yard:moved");
    assert_eq!(kernel_state::snapshot(), before);
}

fixture!(ENDINGS, "endings", r#"gcc -O2 -g endings.c -o "$OUT""#);

case!(added_returns_rewrite_no_return_address, OWNING_TRACEFS);
fn added_returns_rewrite_no_return_address(t: &Test) {
    let add = format!("add -x {ENDINGS}");
    t.bprobe(&format!("{add} by_pointer%return")).refused(&["by_pointer", "tail call"]);
    t.bprobe(&format!("{add} plain%return n")).refused(&["`n`", "entry"]);
    assert_eq!(printed(t, &format!("{add} plain%return")), "bprobe:plain");
    assert_eq!(printed(t, &format!("{add} by_name%return")), "bprobe:by_name");
    let definitions = kernel_state::snapshot()["uprobe_events"].clone();
    let hits = recorded(&["bprobe"], || drop(t.run(&ENDINGS.to_string())));
    t.bprobe("del *").output();
    assert!(definitions.lines().all(|line| line.starts_with("p:")), "{definitions}");
    assert_eq!(hits, ["retval=3", "retval=-1", "retval=25"]);
}

case!(add_and_del_touch_only_their_own, OWNING_TRACEFS);
fn add_and_del_touch_only_their_own(t: &Test) {
    write("kprobe_events", "p:yard/foreign vfs_write");
    let before = kernel_state::snapshot();
    t.bprobe(&format!("add -x {SHAPES} weigh turn crate->lean")).refused(&["`lean`", "sign"]);
    t.bprobe(&format!("add -x {SHAPES} weigh twice=turn*2")).refused(&["`twice`"]);
    assert_eq!(kernel_state::snapshot(), before);

    assert_eq!(printed(t, &format!("add -x {SHAPES} %sched:lookalike")), "bprobe:sched_lookalike");
    assert_eq!(printed(t, &format!("add -x {SHAPES} yard:moved")), "yard:moved");
    t.bprobe(&format!("add -x {SHAPES} yard:moved")).refused(&["exists already"]);
    // The marker's name still means the marker, and this run holds perf events.
    let trace = t.attach(&format!("--backend tracefs -x {SHAPES} yard:moved")).trace_during(|| {
        t.bprobe("del moved").status(1).output().says(&["may be in use", "--force"]);
    });
    assert_eq!(trace.start()["sites"][0]["kind"], "marker");
    let listed = t.bprobe("list --added yard:*").records();
    assert_eq!(
        json!([listed.len(), listed[0]["name"], listed[0]["kind"]]),
        json!([1, "yard:moved", "added"])
    );

    t.bprobe("del yard:foreign").refused(&["yard:foreign"]);
    assert_eq!(printed(t, "del *"), "bprobe:sched_lookalike yard:moved");
    assert_eq!(kernel_state::snapshot(), before);
    write("kprobe_events", "-:yard/foreign");
}

#[track_caller]
fn check<'a>(records: &'a [Value], name: &str) -> &'a Value {
    records.iter().find(|record| record["name"] == name).expect(name)
}

case!(doctor_names_the_back_end_and_the_fix, GUEST);
fn doctor_names_the_back_end_and_the_fix(t: &Test) {
    let records = t.bprobe("doctor").env("BPROBE_WITHOUT", "ringbuf").records();
    assert_eq!(records[records.len() - 1]["backend"], "tracefs");
    assert_eq!(check(&records, "bpf")["state"], "no");
    for name in ["root", "tracefs", "kprobes", "uprobes", "kallsyms", "arrays", "cache"] {
        assert_eq!(check(&records, name)["state"], "yes", "{name}");
    }
    let mut lacks = records.iter().filter(|record| record["state"] == "no");
    assert!(lacks.all(|lack| lack["fix"].is_string()));
}

case!(without_root, GUEST);
fn without_root(t: &Test) {
    for command in ["add tcp_sendmsg", "del *"] {
        t.bprobe(command).as_nobody().status(1).output().says(&["root"]);
    }
    let records = t.bprobe("doctor").as_nobody().records();
    let states =
        ["root", "tracefs", "arrays", "kprobes"].map(|name| &check(&records, name)["state"]);
    assert_eq!(states, ["no", "unknown", "unknown", "yes"]);
    assert_eq!(records[records.len() - 1]["backend"], Value::Null);
}
