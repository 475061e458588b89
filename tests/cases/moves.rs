//! Probes that move to an instruction which the kernel emulates: nothing but their cost changes.

use std::fs;

use probe_tests::*;

fixture!(
    MOVING,
    "moving",
    r#"gcc -O2 -g -fcf-protection -fstack-protector-strong moving.c -o "$OUT""#
);
fixture!(MOVING_CLANG, "moving", r#"clang -O2 -g -fno-omit-frame-pointer moving.c -o "$OUT""#);
fixture!(MOVING_PLAIN, "moving", r#"gcc -O0 -g -fcf-protection -no-pie moving.c -o "$OUT""#);
fixture!(MOVING_GO, "burrow", r#"CGO_ENABLED=0 go build -o "$OUT" burrow.go"#);

const FUNCTIONS: [&str; 7] =
    ["triple", "framed", "swapped", "guarded", "sorted", "count_of", "allocate"];

/// What the events show that doesn't depend on the time, and how many sites have moved.
fn events(t: &Test, program: &Fixture, arguments: &str, without: &str) -> (Vec<Value>, usize) {
    // Addresses are the same in both runs only if the environments have one size.
    let run = t.attach_to(program, "", arguments).under("setarch -R");
    let trace = run.env("BPROBE_WITHOUT", &format!("{without:9}")).trace();
    let shown = |event: &&Value| {
        let mut values = event["values"].clone();
        values.as_object_mut().expect("the values").remove("latency");
        json!([event["site"], values, event["status"], event["ustack"]])
    };
    let sites = trace.start()["sites"].as_array().expect("the sites");
    let moved = sites.iter().filter(|site| site.get("moved").is_some()).count();
    (trace.events().iter().map(shown).collect(), moved)
}

#[track_caller]
fn moving_changes_nothing(t: &Test, program: &Fixture, arguments: &str) {
    let (moved, moves) = events(t, program, arguments, "");
    let (unmoved, hazards) = events(t, program, arguments, "emulation");
    assert!(moves > hazards && !moved.is_empty(), "{program} {arguments}: nothing moved");
    for (moved, unmoved) in moved.iter().zip(&unmoved) {
        assert_eq!(moved, unmoved, "{program} {arguments}");
    }
    assert_eq!(moved.len(), unmoved.len(), "{program} {arguments}");
}

case!(values_order_and_stacks_stay_the_same, USER.x86_only());
fn values_order_and_stacks_stay_the_same(t: &Test) {
    let list = |suffixes: &[&str]| {
        let points = |name| suffixes.iter().map(move |suffix| format!("{name}{suffix}\n"));
        fs::write(t.file("points"), String::from_iter(FUNCTIONS.into_iter().flat_map(points)))
    };
    for program in [&MOVING, &MOVING_CLANG, &MOVING_PLAIN] {
        list(&["", "%return"]).expect("a list of points");
        moving_changes_nothing(t, program, "-f points");
        list(&["", ":* $params", "%return $retval"]).expect("a list of points");
        moving_changes_nothing(t, program, "-f points --stack");
    }
    moving_changes_nothing(t, &MOVING, "-f points --stack --unwind fp");
}

case!(a_go_programs_counts_stay_the_same, USER.x86_only());
fn a_go_programs_counts_stay_the_same(t: &Test) {
    let trace = |without| {
        // The program may end before a goroutine has returned.
        let probes = r#"-e main.* -e main.*%return --by $probe --if '$probe != "main.main.func1"'"#;
        let run = t.attach_to(&MOVING_GO, "", probes);
        run.env("BPROBE_WITHOUT", without).trace()
    };
    let (moved, unmoved) = (trace(""), trace("emulation"));
    assert!(moved.start().to_string().contains("single-step"));
    assert_eq!(moved.counts(), unmoved.counts());
}

case!(explain_says_where_and_why, ANYWHERE.x86_only());
fn explain_says_where_and_why(t: &Test) {
    let site = |point| t.bprobe(&format!("explain -x {MOVING} {point}")).records().remove(0);
    for point in ["framed", "framed%return --count", "guarded%return"] {
        let site = site(point);
        assert!(site["moved"]["to"][0].is_string() && site["stepped"].is_null(), "{site}");
    }
    let output = t.bprobe(&format!("explain -x {MOVING} guarded%return")).output();
    output.shows(&["moved to 0x", "single-step", "`endbr64`", "`ret`"]);
    // Whoever names an instruction gets that one.
    let exact = site("framed+0");
    assert_eq!((&exact["moved"], &exact["stepped"][0]), (&Value::Null, &exact["address"]));
}

case!(the_call_that_crashes_is_seen, USER);
fn the_call_that_crashes_is_seen(t: &Test) {
    let trace = t.attach_to(&MOVING, "crash", "count_of crate").status(128 + 11).trace();
    assert_eq!(trace.column("crate"), json!(["0x0"]));
}

case!(a_marker_with_a_long_nop_fires_once, USER_AND_GUEST.x86_only());
fn a_marker_with_a_long_nop_fires_once(t: &Test) {
    let trace = t.attach_to(&MOVING, "", "moving:marked n=$arg1").trace();
    assert_eq!(trace.column("n"), json!([0, 1, 2, 3, 4, 5, 6, 7]));
}

case!(a_burst_of_full_stacks_is_not_lost, USER.only(Backend::Bpf));
fn a_burst_of_full_stacks_is_not_lost(t: &Test) {
    let trace = t.attach_to(&MOVING, "burst", "triple --stack --count").trace();
    assert!(trace.summary()["hits"].as_u64() > Some(1000));
    assert_eq!(trace.summary()["lost"], 0);
}

fn script(t: &Test, arguments: &str) -> Trace {
    t.bprobe(&format!("run {arguments}")).on_test_backend().command(&MOVING.to_string()).trace()
}

case!(a_scripts_stacks_need_no_frame_pointers, USER_AND_GUEST);
fn a_scripts_stacks_need_no_frame_pointers(t: &Test) {
    let probe = format!("uprobe:{MOVING}:triple");
    let trace = script(t, &format!("-e '{probe} {{ @[comm, ustack] = count(); }}'"));
    let rows = trace.rows("@");
    let tops = |row: &&Value| json!([functions(&row["ustack"])[..3], row["count"]]);
    let (framed, counted) = (["triple", "framed", "main"], ["triple", "count_of", "main"]);
    assert_eq!(
        Value::from_iter(rows.iter().map(tops)),
        json!([[counted, 8], [framed, 3], [framed, 3]])
    );

    let printing = "@n++; if (@n == 6) { print(@); print(@); zero(@); }";
    let trace = script(t, &format!("-e '{probe} {{ @[ustack] = count(); {printing} }}'"));
    let counts = Value::from_iter(trace.rows("@").iter().map(|row| row["count"].clone()));
    assert_eq!(counts, json!([3, 3, 3, 3, 8, 0, 0]));

    let trace = script(t, &format!("-e '{probe} {{ @seen[ustack] = 1; }}'"));
    trace.output.says(&["`ustack` follows frame pointers", "@seen"]);
    let trace = script(t, &format!("-e '{probe} /ustack == ustack/ {{ @ = count(); }}'"));
    assert_eq!(trace.rows("@")[0]["count"], 14);
}

case!(memleak_shows_whole_stacks, USER);
fn memleak_shows_whole_stacks(t: &Test) {
    let trace = script(t, "memleak");
    let largest = trace.rows("@bytes")[0];
    assert_eq!(
        (&functions(&largest["ustack"])[..2], &largest["sum"]),
        (&["allocate", "main"][..], &json!(8000))
    );
}

fixture!(HOARD, "hoard", r#"gcc -O2 -g -pthread hoard.c -o "$OUT""#);

case!(memleak_has_one_row_for_each_place_that_lost_memory, USER);
fn memleak_has_one_row_for_each_place_that_lost_memory(t: &Test) {
    let run = t.bprobe("run memleak").on_test_backend();
    let trace = run.command(&format!("--top=30 {HOARD}")).trace();
    let rows = trace.rows("@bytes");
    let own = rows.iter().filter(|row| functions(&row["ustack"]).contains(&"work"));
    let found = own.map(|row| json!([functions(&row["ustack"])[0], row["sum"]]));
    let expected = json!([
        ["posix", 50000],
        ["grown", 30000],
        ["aligned", 6400],
        ["zeroed", 2100],
        ["plain", 1000],
        ["not_grown", 770]
    ]);
    assert_eq!(Value::from_iter(found), expected);
}
