//! The formats that other tools read: CSV, timelines and pprof profiles, live and from recordings.

use probe_tests::*;

use crate::programs::{ORDERS, TURNSTILE};

const SLOW_CALL: &str = "admit --calls=2 --follow scan_paper --if '@entry(ticket->id) == 4'";

/// The lines of a CSV file, from this column on.
fn columns(csv: &str, first: usize) -> Vec<&str> {
    csv.lines().map(|line| line.splitn(first + 1, ',').last().unwrap()).collect()
}

fn timeline(t: &Test, file: &str, phase: &str) -> Vec<Value> {
    let timeline: Value = serde_json::from_str(&t.read(file)).expect("complete JSON");
    let events = timeline["traceEvents"].as_array().unwrap();
    events.iter().filter(|event| event["ph"] == phase).cloned().collect()
}

/// Each slice's name, after a dot for each slice that it lies in.
fn nesting(slices: &[Value]) -> String {
    let nanoseconds = |micros: &Value| (micros.as_f64().unwrap() * 1000.0).round() as u64;
    let (mut ends, mut names) = (Vec::new(), Vec::new());
    for slice in slices {
        let start = nanoseconds(&slice["ts"]);
        ends.retain(|end| *end > start);
        names.push(".".repeat(ends.len()) + slice["name"].as_str().unwrap());
        ends.push(start + nanoseconds(&slice["dur"]));
        assert!(ends.is_sorted_by(|outer, inner| outer >= inner), "{slice} leaves its caller");
    }
    names.dedup();
    names.join(" ")
}

/// The output of `go tool pprof`, with single spaces.
fn pprof(t: &Test, arguments: &str) -> String {
    Vec::from_iter(t.run(&format!("go tool pprof {arguments}")).split_whitespace()).join(" ")
}

case!(csv_has_a_column_for_each_value_of_each_probe, USER);
fn csv_has_a_column_for_each_value_of_each_probe(t: &Test) {
    let probes = "place_order order->item order->customer->credit -e 'main argc'";
    for file in ["live.csv", "saved.jsonl"] {
        t.attach_to(&ORDERS, "", &format!("{probes} -o {file}")).output();
    }
    let rows = [
        "comm,probe,item,credit,argc,notes",
        "orders,main,,,1,",
        "orders,place_order,bolt,-250,,",
        "orders,place_order,nut,-250,,",
        "orders,place_order,washer,,,credit=<null>",
    ];
    assert_eq!(columns(&t.read("live.csv"), 5), rows);
    assert_eq!(columns(&t.bprobe("report saved.jsonl --format csv").output().stdout, 5), rows);
}

case!(csv_holds_tables_and_maps, USER);
fn csv_holds_tables_and_maps(t: &Test) {
    let tables = "place_order --by order->shipping --sum -quantity --hist quantity -o tables.csv";
    t.attach_to(&ORDERS, "", tables).output();
    let rows = [
        "table,shipping,count,sum,bucket_min,bucket_max,notes",
        "sum(-quantity),PICKUP,1,-20,,,",
        "sum(-quantity),COURIER,2,-40,,,",
        "hist(quantity),COURIER,1,,8,15,",
        "hist(quantity),COURIER,1,,16,31,",
        "hist(quantity),PICKUP,1,,16,31,",
    ];
    assert_eq!(columns(&t.read("tables.csv"), 0), rows);
    let script = r#"'begin { @m["=1+1"] = -2; printf("aside\n"); exit(); }'"#;
    let output = t.bprobe(&format!("run --format csv -e {script}")).output();
    assert_eq!(output.stdout, "table,0,count,value,notes\n'@m,'=1+1,,-2,\n");
    output.says(&["aside"]);
}

case!(a_timeline_has_slices_instants_and_thread_names, USER);
fn a_timeline_has_slices_instants_and_thread_names(t: &Test) {
    t.attach_to(&ORDERS, "-t 2", "place_all%return '$retval' -e 'place_order quantity' -o a.trace")
        .output();
    let (slices, instants) = (timeline(t, "a.trace", "X"), timeline(t, "a.trace", "i"));
    assert_eq!((slices.len(), instants.len()), (2, 6));
    for slice in &slices {
        let (start, length) = (slice["ts"].as_f64().unwrap(), slice["dur"].as_f64().unwrap());
        let own = instants.iter().filter(|it| it["tid"] == slice["tid"]);
        let inside = own.filter(|it| (start..start + length).contains(&it["ts"].as_f64().unwrap()));
        assert_eq!(Vec::from_iter(inside.map(|it| &it["args"]["quantity"])), [10, 20, 30]);
        let names_it = |it: &Value| it["tid"] == slice["tid"] && it["args"]["name"] == "orders";
        assert!(timeline(t, "a.trace", "M").iter().any(names_it));
    }
    t.attach_to(&ORDERS, "-n 0", "place_order -o none.trace").output();
    assert_eq!(timeline(t, "none.trace", "i").len(), 0);
    t.attach_to(&ORDERS, "", "place_order --count -o b.trace").refused(&["timeline", "tables"]);
}

case!(a_call_tree_nests_live_and_from_a_recording, USER);
fn a_call_tree_nests_live_and_from_a_recording(t: &Test) {
    for file in ["live.trace", "saved.jsonl"] {
        t.attach_to(&TURNSTILE, "", &format!("{SLOW_CALL} -o {file}")).output();
    }
    t.bprobe("report saved.jsonl -o saved.trace").output();
    let tree = "admit .check_day .scan_paper ..check_zone .find_holder .search ..weigh ...nanosleep ..weigh";
    for file in ["live.trace", "saved.trace"] {
        assert_eq!(nesting(&timeline(t, file, "X")), tree);
    }
    t.bprobe("report saved.jsonl --events")
        .output()
        .shows(&["check_zone(zone=1) = 0", "nanosleep"]);
    let relisted = t.bprobe("report saved.jsonl --events --format json").output().stdout;
    assert_eq!(relisted.lines().nth(1), t.read("saved.jsonl").lines().nth(1));
}

case!(go_tool_pprof_reads_a_profile, USER.with(&[Feature::Tool("go")]));
fn go_tool_pprof_reads_a_profile(t: &Test) {
    let table = "--by order->shipping --sum quantity --latency";
    t.attach_to(&ORDERS, "", &format!("place_order {table} -o live.pb.gz")).output();
    let values = "place_order%return order->shipping quantity latency --stack -o saved.jsonl";
    t.attach_to(&ORDERS, "", values).output();
    t.bprobe(&format!("report saved.jsonl {table} -o saved.pprof")).output();
    for file in ["live.pb.gz", "saved.pprof"] {
        let raw = pprof(t, &format!("-raw {file}"));
        let types = "count/count sum(quantity)/count[dflt] sum(latency)/nanoseconds 2 40 ";
        assert!(raw.contains(types) && raw.contains("fixtures/orders.c:48"), "{raw}");
        let traces = pprof(t, &format!("-traces -tagfocus shipping=PICKUP {file}"));
        assert!(traces.contains("shipping: PICKUP 20 place_order place_all main"), "{traces}");
        assert!(!traces.contains("COURIER"), "{traces}");
    }
    t.attach_to(&TURNSTILE, "", "weigh --stack -o inlined.pprof").output();
    assert!(pprof(t, "-traces inlined.pprof").contains("weigh search (inline) admit"));
    t.attach_to(&ORDERS, "-n 0", "place_order -o none.pprof").output();
    assert!(pprof(t, "-raw none.pprof").contains("Samples: count/count Locations"));
}
