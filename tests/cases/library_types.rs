//! The strings, containers, owners and alternatives of C++, Rust and Go, as what they hold.

use probe_tests::*;

fixture!(PANTRY, "pantry", r#"g++ -std=c++20 -O2 -g pantry.cc -o "$OUT""#);
fixture!(
    PANTRY_LIBCXX,
    "pantry",
    r#"clang++ -std=c++20 -stdlib=libc++ -O2 -g pantry.cc -o "$OUT""#
);
// Before C++20, clang's debug info only declares the `std::string` of libstdc++.
fixture!(PANTRY_O0, "pantry", r#"clang++ -std=c++17 -g pantry.cc -o "$OUT""#);
fixture!(LARDER, "larder", r#"rustc --edition 2021 -O -g larder.rs -o "$OUT""#);
fixture!(LARDER_O0, "larder", r#"rustc --edition 2021 -g larder.rs -o "$OUT""#);
fixture!(CELLAR, "cellar", r#"go build -o "$OUT" cellar.go"#);
fixture!(CELLAR_PIE, "cellar", r#"go build -buildmode=pie -gcflags='-N -l' -o "$OUT" cellar.go"#);

static CXX: [&Fixture; 3] = [&PANTRY, &PANTRY_LIBCXX, &PANTRY_O0];
static RUST: [&Fixture; 2] = [&LARDER, &LARDER_O0];
static GO: [&Fixture; 2] = [&CELLAR, &CELLAR_PIE];

/// Checks the members that `expected` names, at the first hit.
#[track_caller]
fn check_members(t: &Test, builds: &[&Fixture], arguments: &str, expected: &Value) {
    for build in builds {
        let object = &t.attach_to(build, "", arguments).trace().column("it")[0];
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(&object[name], value, "{name} in {build}");
        }
    }
}

/// Checks each expression at the first hit. An absent one gives its status in angle brackets.
#[track_caller]
fn check(t: &Test, builds: &[&Fixture], point: &str, expected: &[(&str, Value)]) {
    let named = expected.iter().enumerate().map(|(at, (expr, _))| format!(" 'v{at}={expr}'"));
    let arguments = format!("{point}{}", named.collect::<String>());
    for build in builds {
        let trace = t.attach_to(build, "", &arguments).trace();
        for (at, (expr, value)) in expected.iter().enumerate() {
            let name = format!("v{at}");
            let found = match (&trace.column(&name)[0], trace.statuses(&name)[0].as_str()) {
                (Value::Null, Some(status)) => json!(format!("<{status}>")),
                (found, _) => found.clone(),
            };
            assert_eq!(&found, value, "{expr} in {build}");
        }
    }
}

fn items() -> Value {
    json!([{"name": "rice", "grams": 500}, {"name": "salt", "grams": 20}])
}

fn shelves() -> Value {
    json!([["tea"], [], ["oil", "figs"]])
}

case!(cxx_types_show_what_they_hold, USER_AND_GUEST.only(Backend::Bpf));
fn cxx_types_show_what_they_hold(t: &Test) {
    let expected = json!({
        "owner": "Ann", "motto": "a place for everything, and everything in its place",
        "code": "a\0b", "room": "cellar", "list_file": "/srv/pantry.txt",
        "weights": [3, -1, 4], "sealed": [true, false, true], "items": items(),
        "size": [1, 2, 3], "light": [-1, 4], "visitors": ["Bo", "Cy"],
        "stock": [["figs", 3], ["oil", 1], ["tea", 8]], "days": [1, 3, 7],
        "bins": [[1, "one"], [2, "two"]], "wanted": ["rye", "salt"], "unset": "0x0",
        "spare": {"value": {"name": "yeast", "grams": 7}}, "nothing": "nullopt",
        "note": {"value": "dry", "index": 1}, "shelves": shelves(), "lots": [[1, [2, 3]], [4, []]],
    });
    check_members(t, &CXX, "inspect it=pantry", &expected);
}

case!(cxx_types_work_in_expressions, USER.only(Backend::Bpf));
fn cxx_types_work_in_expressions(t: &Test) {
    let expected = [
        ("pantry.opened->name", json!("flour")),
        ("*pantry.shared", json!(7)),
        ("*pantry.unset", json!("<null>")),
        ("pantry.unset == nullptr", json!(1)),
        (r#"pantry.stock["oil"]"#, json!(1)),
        (r#"pantry.stock["rum"]"#, json!("<undefined>")),
        ("pantry.stock[pantry.shelves[0][0]]", json!(8)),
        ("pantry.orders[150]", json!(650)),
        ("len(pantry.orders)", json!(200)),
        ("pantry.visitors[1]", json!("Cy")),
        ("pantry.visitors[2]", json!("<undefined>")),
        ("pantry.size[3]", json!("<undefined>")),
        ("pantry.weights[-1]", json!("<undefined>")),
        ("pantry.weights[1..3]", json!([-1, 4])),
        ("pantry.weights[1..4]", json!("<undefined>")),
        ("pantry.weights:bytes", json!("0300ffff0400")),
        ("pantry.motto[2..7]", json!("place")),
        ("pantry.owner[1..3]", json!("nn")),
        ("pantry.owner[0]", json!(65)),
        (r#"pantry.code == "a""#, json!(0)),
        (r#"pantry.code == "a\0b""#, json!(1)),
        (r#"contains(pantry.code, "b")"#, json!(true)),
        ("startswith(pantry.motto, pantry.code)", json!(false)),
        ("contains(pantry.days, 3)", json!(true)),
        ("pantry.spare->grams", json!(7)),
        ("*pantry.nothing", json!("<null>")),
        ("pantry.nothing == nullopt", json!(1)),
        ("pantry.note.1", json!("dry")),
        ("pantry.note.0", json!("<null>")),
    ];
    check(t, &CXX, "inspect", &expected);
    let raw = json!({"_M_len": 6, "_M_str": "cellar"});
    check(
        t,
        &[&PANTRY],
        "inspect",
        &[("pantry.room:raw", raw), ("pantry.owner._M_string_length", json!(3))],
    );
}

case!(an_object_shows_its_dynamic_type_and_its_virtual_bases, USER.only(Backend::Bpf));
fn an_object_shows_its_dynamic_type_and_its_virtual_bases(t: &Test) {
    let jar = json!({"label": 5, "depth": 2, "width": 9, "content": "plums"});
    check_members(t, &CXX, "inspect 'it=*pantry.lid'", &jar);
    check(t, &CXX, "stack", &[("jar.label", json!(5))]);
    let vessels =
        [("*larder.vessel", json!({"litres": 2})), ("*larder.shared_vessel", json!({"0": 40}))];
    check(t, &RUST, "larder::inspect", &vessels);
}

case!(members_of_one_name_are_all_shown, USER);
fn members_of_one_name_are_all_shown(t: &Test) {
    let expected = [
        ("box", json!({"Front::mark": 1, "Front::shelf": 2, "Back::mark": 3, "shelf": 4})),
        ("row", json!({"0": 1, "1": 2, "2": "three"})),
        ("row.1", json!(2)),
    ];
    check(t, &CXX, "label", &expected);
}

case!(a_conditionally_trivial_class_is_read_where_it_is_passed, USER);
fn a_conditionally_trivial_class_is_read_where_it_is_passed(t: &Test) {
    let expected =
        [("tare", json!({"value": 20})), ("gross", json!(520)), ("$retval", json!({"value": 500}))];
    check(t, &CXX, "weigh%return", &expected);
    let expected =
        [("*by_value.value", json!(20)), ("by_address.value", json!(21)), ("more", json!(22))];
    check(t, &[&PANTRY], "fill", &expected);
}

case!(at_a_return_a_go_pointer_has_moved_with_the_stack, USER_AND_GUEST.only(Backend::Bpf));
fn at_a_return_a_go_pointer_has_moved_with_the_stack(t: &Test) {
    let expected = [
        ("counts", json!([9, 2])),
        ("*total", json!(8)),
        ("*shelves[1]", json!(7)),
        ("shelves[0]", json!("0x0")),
        ("*far", json!(6)),
        ("@entry(*total)", json!(3)),
    ];
    check(t, &GO, "main.restock%return", &expected);
}

case!(go_interfaces_are_compared_by_type_and_pointer, USER);
fn go_interfaces_are_compared_by_type_and_pointer(t: &Test) {
    let trace = t.attach_to(&CELLAR, "", "main.take 'is=err == main.errEmpty'").trace();
    assert_eq!(trace.column("is"), json!([0, 1, 0, 0, 0, 0]));
    t.attach_to(&CELLAR, "", r#"main.take 'err.value == "x"'"#).refused(&["`err.text`"]);
}

case!(a_script_reaches_a_typed_result, USER);
fn a_script_reaches_a_typed_result(t: &Test) {
    let script = format!(
        r#"uretprobe:{PANTRY}:weigh /retval != nullopt/ {{ printf("%d %d\n", retval.value, retval); }}
           uretprobe:{PANTRY}:consume {{ print(len(retval)); print(retval[0]); }}"#
    );
    let output = t.bprobe(&format!("run -e '{script}' -- {PANTRY}")).output().stdout;
    assert!(output.starts_with("500 500\n1\na loaf of bread, baked this morning\n"), "{output}");
}

case!(rust_types_show_what_they_hold, USER.only(Backend::Bpf));
fn rust_types_show_what_they_hold(t: &Test) {
    let expected = json!({
        "owner": "Ann", "code": "a\0b", "boxed": "box", "shared_name": "arc", "borrowed": "lent",
        "owned": "kept", "file": "/srv/larder.txt", "folder": "/srv", "label": "jam",
        "weights": [3, -1, 4], "light": [1, 2], "items": items(), "shelves": shelves(),
        "queue": [1, 2, 3, 4], "visitors": ["Bo", "Cy"], "stock": [["figs", 3], ["tea", 8]],
        "wanted": [4, 9], "lots": [[1, {"Some": "rye"}], [2, "None"]], "days": [1, 3, 7],
        "orders": ["Wait", {"Swap": [1, -2]}, {"Buy": {"name": "oats", "count": 2}}, {"Repeat": ["Wait"]}],
        "spare": {"Some": {"name": "yeast", "grams": 7}}, "nothing": "None",
        "outcome": {"Err": "mouldy"}, "sure": {"Ok": 6}, "done": {"Ok": "()"}, "sealed": {"Some": {}},
        "wide": {"Some": 11}, "season": "Winter",
    });
    check_members(t, &RUST, "larder::inspect 'it=*larder'", &expected);
}

case!(rust_types_work_in_expressions, USER.only(Backend::Bpf));
fn rust_types_work_in_expressions(t: &Test) {
    let expected = [
        ("*larder.atomic", json!(7)),
        ("larder.counted.name", json!("malt")),
        ("larder.opened.grams", json!(900)),
        ("larder.outcome.Err", json!("mouldy")),
        ("larder.outcome.Ok", json!("<null>")),
        ("larder.outcome == Err", json!(1)),
        ("larder.spare != None", json!(1)),
        ("larder.season == Winter", json!(1)),
        ("larder.orders[2].Buy.name", json!("oats")),
        ("larder.orders[1].Swap.1", json!(-2)),
        ("larder.lots[1].Some", json!("rye")),
        ("larder.queue[3]", json!(4)),
        ("larder.owner.vec.len", json!(3)),
    ];
    check(t, &RUST, "larder::inspect", &expected);
    t.attach_to(&LARDER, "", "larder::inspect 'larder.outcome == Some'")
        .refused(&["no alternative `Some`", "Ok, Err"]);
    t.attach_to(&LARDER, "", "larder::inspect larder.nothing.None").refused(&["== None"]);
    t.attach_to(&LARDER, "", "larder::inspect 'larder.wide == Some(1)'")
        .refused(&["`larder.wide.Some == 1`"]);
    t.attach_to(&LARDER, "", "larder::inspect 'larder.items.len()'")
        .refused(&["`len(larder.items)`"]);
    let text = t
        .bprobe(&format!("attach -x {LARDER} larder::inspect larder.done larder.grade -- {LARDER}"))
        .output()
        .stdout;
    assert!(text.contains("done=Ok(()) grade=233 ('é')"), "{text}");
}

case!(go_types_show_what_they_hold, USER.only(Backend::Bpf));
fn go_types_show_what_they_hold(t: &Test) {
    let thing = |ty: &str, value: Value| json!({"type": ty, "value": value});
    let expected = json!({
        "code": "a\0b", "weights": [3, -1, 4], "none": [], "items": items(), "shelves": shelves(),
        "stock": [["figs", 3], ["tea", 8]], "lots": [[-1, ["rye"]], [2, []]], "unmade": [],
        "things": [
            "nil", thing("int8", json!(-3)), thing("uint", json!(300)), thing("float64", json!(1.5)),
            thing("bool", json!(true)), thing("main.name", json!("Ann")),
        ],
        "failure": thing("main.mould", json!({"days": 4})),
    });
    check_members(t, &GO, "main.inspect 'it=*c'", &expected);
    let expected = [
        ("c.note:string", json!("dry")),
        ("c.crates[1][19]", json!(5)),
        ("c.none == nil", json!(1)),
        ("len(c.unmade)", json!(0)),
    ];
    check(t, &GO, "main.inspect", &expected);
}

case!(a_go_error_has_its_type_and_its_text, USER_AND_GUEST.only(Backend::Bpf));
fn a_go_error_has_its_type_and_its_text(t: &Test) {
    let trace = t.attach_to(&CELLAR, "", "main.take err.type err.text --if 'err != nil'").trace();
    let types = [
        "*errors.errorString",
        "*fs.PathError",
        "*fmt.wrapError",
        "context.deadlineExceededError",
        "*os.SyscallError",
    ];
    assert_eq!(trace.column("type"), json!(types));
    let missing = "open /no/such: no such file or directory";
    assert_eq!(
        trace.column("text"),
        json!(["empty", missing, format!("tea: {missing}"), "context deadline exceeded", null])
    );
}

case!(a_large_map_is_walked_whole_and_searched, USER.only(Backend::Bpf));
fn a_large_map_is_walked_whole_and_searched(t: &Test) {
    let all: Value = (0..300).map(|key| json!([key, key * 2])).collect();
    let expected = [
        ("sorted", all.clone()),
        ("hashed", all),
        ("sorted[299]", json!(598)),
        ("hashed[17]", json!(34)),
        ("hashed[300]", json!("<undefined>")),
    ];
    check(t, &CXX, "count --max-array 300", &expected);
    check(t, &RUST, "larder::count --max-array 300", &expected);
}

case!(a_go_map_is_right_at_every_size_while_it_grows, USER.only(Backend::Bpf));
fn a_go_map_is_right_at_every_size_while_it_grows(t: &Test) {
    let trace = t
        .attach_to(&CELLAR, "", "main.count hashed --max-array 500 --if 'len(hashed) <= 500'")
        .trace();
    let up_to = |size| (0..size).map(|key| json!([key, key * 2])).collect::<Value>();
    assert_eq!(trace.column("hashed"), (1..=500).map(up_to).collect::<Value>());
}

case!(what_exceeds_a_limit_is_truncated, USER.only(Backend::Bpf));
fn what_exceeds_a_limit_is_truncated(t: &Test) {
    let trace = t
        .attach_to(&PANTRY, "", "inspect pantry.orders pantry.motto --max-array 2 --max-string 7")
        .trace();
    assert_eq!(trace.field("values"), json!([{"orders": [500, 501], "motto": "a place"}]));
    assert_eq!(trace.field("status"), json!([{"orders": "truncated", "motto": "truncated"}]));

    let trace = t
        .attach_to(&PANTRY, "", "inspect pantry.weights pantry.orders pantry.days --max-bytes 40")
        .trace();
    assert_eq!(
        trace.field("values"),
        json!([{"weights": [3, -1, 4], "orders": [500, 501], "days": []}])
    );
    assert_eq!(trace.field("status"), json!([{"orders": "truncated", "days": "truncated"}]));
    // A key that the search didn't reach is not known to be missing.
    check(
        t,
        &[&PANTRY],
        "count --max-bytes 160",
        &[("sorted[9]", json!(18)), ("sorted[10]", json!("<truncated>"))],
    );
}

case!(an_object_that_contradicts_itself_is_absent, USER);
fn an_object_that_contradicts_itself_is_absent(t: &Test) {
    let absent = json!("<inconsistent>");
    check(
        t,
        &[&PANTRY],
        "spoil",
        &["text", "numbers", "len(numbers)", "numbers[0]"].map(|expr| (expr, absent.clone())),
    );
}

case!(at_a_return_a_parameter_has_what_it_owned_at_the_entry, USER.only(Backend::Bpf));
fn at_a_return_a_parameter_has_what_it_owned_at_the_entry(t: &Test) {
    let bread = "a loaf of bread, baked this morning";
    let expected = [
        ("food", json!(bread)),
        ("rest", json!(["crumbs", "crust"])),
        ("rest[1]", json!("crust")),
        ("$retval", json!([bread])),
    ];
    check(t, &CXX, "consume%return", &expected);
    let expected = [
        ("food", json!("a loaf of bread")),
        ("rest.Some[0]", json!("crumbs")),
        ("@entry(rest)", json!({"Some": ["crumbs"]})),
    ];
    check(t, &RUST, "larder::consume%return", &expected);
}

case!(library_types_are_keys, USER_AND_GUEST);
fn library_types_are_keys(t: &Test) {
    let rows = |fixture, arguments| {
        let trace = t.attach_to(fixture, "", arguments).trace();
        trace.rows("count").iter().map(|row| json!([row["key"], row["count"]])).collect::<Value>()
    };
    let long = "a name that is longer than the short form";
    assert_eq!(
        rows(&PANTRY, "take --by name,amounts"),
        json!([[["tea", [1, 3]], 2], [[long, [1, 41]], 1]])
    );
    let bought = json!({"Buy": {"name": "oats", "count": 2}});
    assert_eq!(
        rows(&LARDER, "larder::take --by name,order"),
        json!([[["tea", "Wait"], 2], [["oats", bought], 1]])
    );
}

case!(library_types_work_in_scripts, USER);
fn library_types_work_in_scripts(t: &Test) {
    let script = format!(
        r#"uprobe:{PANTRY}:take /args.name == "tea"/ {{ @seen[args.name, args.amounts] = count(); @last = args.amounts; $copy = args.amounts; printf("%s %d %s\n", args.name, len($copy), $copy); }}
           uretprobe:{PANTRY}:consume {{ $food = args.food; printf("%s|%s\n", $food, entry(args.rest)[0]); }}"#
    );
    let output = t.bprobe(&format!("run -e '{script}' -- {PANTRY}")).output();
    let expected = "tea 2 [1,3]\ntea 2 [1,3]\na loaf of bread, baked this morning|crumbs\n";
    assert!(output.stdout.starts_with(expected), "{}", output.stdout);
    assert!(
        output.stdout.contains("@last: [1,3]\n")
            && output.stdout.contains("@seen[tea, [1,3]]: 2\n"),
        "{}",
        output.stdout
    );
}

case!(tracefs_reads_the_first_entries, GUEST);
fn tracefs_reads_the_first_entries(t: &Test) {
    let values = "pantry.owner pantry.weights pantry.items pantry.visitors";
    let trace = t.attach_to(&PANTRY, "", &format!("inspect {values} --backend tracefs")).trace();
    assert_eq!(
        trace.field("values"),
        json!([{"owner": "Ann", "weights": [3, -1, 4], "items": items(), "visitors": ["Bo", "Cy"]}])
    );
}
