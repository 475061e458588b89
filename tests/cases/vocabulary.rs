//! `attach` and scripts share one vocabulary: each expression gives the same in both.

use probe_tests::*;

use crate::samples::PARCEL;

/// Expressions at the first call of `ship`, where `index` is 2, and their values as text.
const ON_ANY_BACKEND: &[(&str, &str)] = &[
    ("str(parcel->sender)", "mill road"),
    ("str(parcel->sender, 4)", "mill"),
    ("str(parcel->sender, index)", "mi"),
    ("str(parcel->sender[5..index + 6])", "roa"),
    (r#"buf(parcel->city, 4) == buf("Oslo!", 4) ? 1 : 2"#, "1"),
    (r#"buf(parcel->city[0..index]) == buf("Ox", 2) ? 1 : 2"#, "2"),
    ("strlen(parcel->sender)", "9"),
    (r#"strncmp(parcel->sender, "milk", 3)"#, "0"),
    (r#"strncmp(parcel->sender, "milk", 4)"#, "1"),
    (r#"startswith(parcel->sender, "mill")"#, "true"),
    (r#"contains(parcel->sender, "l r")"#, "true"),
    (r#"strcontains(parcel->city, "ab")"#, "false"),
    (r#"strstr(parcel->sender, "road")"#, "5"),
    (r#"str_concat(parcel->sender, " 7")"#, "mill road 7"),
    ("strcap(parcel->city) == sizeof(parcel->city) ? 1 : 2", "1"),
    (r#"memcmp(parcel->sender, "milk", 4)"#, "1"),
    ("(index - 2) ?: (typeof(index))7", "7"),
    ("usermode() + (numaid() < 1024)", "2"),
    (r#"index ? parcel->sender : "none""#, "mill road"),
    ("ntohs(parcel->port)", "8080"),
    ("htons(0x1234)", "13330"),
    ("ntohl(parcel->address)", "167772679"),
    ("htonl(1)", "16777216"),
    ("bswap(parcel->port)", "8080"),
    ("ntop(parcel->address)", "10.0.2.7"),
    ("ntop(&parcel->address)", "10.0.2.7"),
    (r#"ntop(AF_INET6, pton("::1"))"#, "::1"),
    (r#"ntop(parcel->address) == "10.0.2.7" ? 1 : 2"#, "1"),
    (r#"ntop(parcel->address) == "a00:207::" ? 1 : 2"#, "2"),
    ("macaddr(parcel->city)", "4F:73:6C:6F:00:61"),
    ("strerror(-last_error)", "Invalid argument"),
    ("signal_name(index + 7)", "Killed"),
    ("syscall_name(100_000)", "100000"),
    (r#"strftime("at %%", nsecs())"#, "at %"),
    ("cgroup_path(0)", "0"),
    (r#"cgroupid("/") ? 1 : 2"#, "1"),
    ("usym(parcel->on_arrival)", "consume"),
    (r#"*uaddr("parcels_sent")"#, "12"),
    ("uptr(size)->height", "40"),
    ("kptr(size) == size ? 1 : 2", "1"),
    (r#"(int)reg("dx")"#, "2"),
    ("container_of(size, struct parcel, size)->tilt", "-3"),
    ("offsetof(struct parcel, seal.number) - offsetof(struct parcel, seal)", "1"),
    ("sizeof(uint16_t) + sizeof(size_t)", "10"),
    ("((short[2])parcel->postcode)[index - 1]", "1"),
    ("parcel->price < -20.0 ? 1 : 2", "1"),
    ("+8(size) + 0", "40"),
    ("parcels_sent@parcel.c", "12"),
    ("pid(curr_ns) == tid(curr_ns) ? 1 : 2", "1"),
];

/// These read the kernel's memory or its symbols.
const IN_THE_KERNEL: &[(&str, &str)] = &[
    (r#"contains(path(curtask()->mm->exe_file), "/parcel")"#, "true"),
    ("leader_comm()", "parcel"),
    ("leader_tid() == curtask()->pid && ppid(curtask()) == ppid() ? 1 : 2", "1"),
    ("pcomm() == pcomm(curtask()) ? 1 : 2", "1"),
    (r#"ksym(kaddr("vfs_read"))"#, "vfs_read"),
];

const AT_THE_RETURN: &[(&str, &str)] = &[
    ("entry(str(parcel->sender, index))", "mi"),
    ("entry(strerror(index))", "No such file or directory"),
    ("entry(*size).height", "40"),
    ("entry(ntop(parcel->address))", "10.0.2.7"),
];

#[track_caller]
fn check_both(t: &Test, (point, provider): (&str, &str), rows: &[(&str, &str)]) {
    let named = rows.iter().enumerate().map(|(n, (expr, _))| format!(" 'v{n}={expr}'"));
    let trace = t.attach_to(&PARCEL, "", &format!("{point}{}", String::from_iter(named))).trace();
    let prints = String::from_iter(rows.iter().map(|(expr, _)| format!("print({expr}); ")));
    let script = format!("{provider}:ship {{ {prints} exit(); }}");
    let run = t.bprobe(&format!("run -x {PARCEL} -e '{script}'")).on_test_backend();
    let printed = run.command(&PARCEL.to_string()).output().stdout;
    let mut lines = printed.lines();
    for (n, (expr, expected)) in rows.iter().enumerate() {
        let value = &trace.events()[0]["values"][format!("v{n}")];
        let shown = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        assert_eq!(shown, *expected, "{expr} in attach");
        assert_eq!(lines.next(), Some(*expected), "{expr} in a script");
    }
}

case!(builtins_and_operators_agree, USER);
fn builtins_and_operators_agree(t: &Test) {
    ON_ANY_BACKEND.chunks(15).for_each(|rows| check_both(t, ("ship", "uprobe"), rows));
    check_both(t, ("ship%return", "uretprobe"), AT_THE_RETURN);
}

case!(builtins_of_the_kernel_agree, USER.only(Backend::Bpf));
fn builtins_of_the_kernel_agree(t: &Test) {
    check_both(t, ("ship", "uprobe"), IN_THE_KERNEL);
}

case!(every_builtin_has_a_row, ANYWHERE);
fn every_builtin_has_a_row(t: &Test) {
    let errors = t.attach_to(&PARCEL, "", "ship 'no_such_helper()'").status(2).output().stderr;
    let (_, listed) = errors.split_once("the helpers: ").unwrap();
    let rows = [ON_ANY_BACKEND, IN_THE_KERNEL, AT_THE_RETURN].concat();
    for name in listed.lines().next().unwrap().split(", ") {
        assert!(rows.iter().any(|(expr, _)| expr.contains(&format!("{name}("))), "{name}");
    }
}

case!(each_dialect_keeps_its_integer_rules, USER);
fn each_dialect_keeps_its_integer_rules(t: &Test) {
    let [wraps, mixes] = ["parcel->address << 8", "parcel->tilt < parcel->address"];
    let trace = t.attach_to(&PARCEL, "", &format!("ship 'a={wraps}' 'b={mixes}'")).trace();
    assert_eq!(trace.field("values")[0], json!({"a": 0x0200_0a00, "b": 0}));
    let script = format!("uprobe:{PARCEL}:ship {{ print(({wraps}, {mixes})); exit(); }}");
    let run =
        t.bprobe(&format!("run -e '{script}'")).on_test_backend().command(&PARCEL.to_string());
    assert!(run.output().stdout.starts_with(&format!("({}, true)\n", 0x07_0200_0a00_u64)));
}

case!(attach_marks_what_str_and_buf_cut, USER);
fn attach_marks_what_str_and_buf_cut(t: &Test) {
    let values = "'a=str(parcel->sender)' 'b=buf(parcel->sender, 9)' 'c=str(parcel->sender, 4)'";
    let trace = t.attach_to(&PARCEL, "", &format!("ship {values} --max-string 4")).trace();
    assert_eq!(trace.field("status")[0], json!({"a": "truncated", "b": "truncated"}));
}
