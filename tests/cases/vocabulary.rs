//! `attach` and scripts share one vocabulary: each expression gives the same in both.

use probe_tests::*;

use crate::kernel_values::ERRANDS;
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
    (x86_or_arm64(r#"(int)reg("dx")"#, r#"(int)reg("x2")"#), "2"),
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

/// At the first `tcp_sendmsg` of the errands, from port 4569 to 4568.
const WITH_A_SOCKET: &[(&str, &str)] = &[
    ("tcp_sk(sk)->snd_cwnd", "10"),
    ("ntohs(inet_sk(sk)->inet_sport)", "4569"),
    ("inet_csk(sk)->icsk_retransmits", "0"),
    ("&udp_sk(sk)->inet == inet_sk(sk) ? 1 : 2", "1"),
    ("file_inode(sk->sk_socket->file)->i_mode >> 12", "12"),
    ("IS_ERR(sk) || !is_err((void *)-2) ? 1 : 2", "2"),
    ("IS_ERR_OR_NULL((void *)0) ? PTR_ERR((void *)-2) : 0", "-2"),
    ("MAJOR(0x800001) * 10 + MINOR(0x800001)", "81"),
    ("in_compat_syscall() ? 1 : 2", "2"),
];

/// At their first packet.
const WITH_A_PACKET: &[(&str, &str)] = &[
    ("ntohs(eth_hdr(skb)->h_proto)", "2048"),
    ("ip_hdr(skb)->protocol", "6"),
    ("ipv6_hdr(skb)->version", "4"),
    ("ntohs(tcp_hdr(skb)->dest)", "4568"),
    ("ntohs(udp_hdr(skb)->source)", "4569"),
];

const PER_CPU: &[(&str, &str)] = &[
    ("per_cpu(runqueues, 1).cpu", "1"),
    ("per_cpu_ptr(&runqueues, 0)->cpu", "0"),
    ("this_cpu_ptr(&runqueues)->curr == curtask() ? 1 : 2", "1"),
    (r#"percpu_kaddr("runqueues", 1)->cpu"#, "1"),
];

const AT_THE_RETURN: &[(&str, &str)] = &[
    ("entry(str(parcel->sender, index))", "mi"),
    ("entry(strerror(index))", "No such file or directory"),
    ("entry(*size).height", "40"),
    ("entry(ntop(parcel->address))", "10.0.2.7"),
];

#[track_caller]
fn check_both(t: &Test, (point, provider): (&str, &str), rows: &[(&str, &str)]) {
    let (function, is_program) = (point.trim_end_matches("%return"), provider.starts_with('u'));
    let (target, command) = match is_program {
        true => (format!("-x {PARCEL}"), PARCEL.to_string()),
        false => ("--comm errands".into(), ERRANDS.to_string()),
    };
    let named = rows.iter().enumerate().map(|(n, (expr, _))| format!(" 'v{n}={expr}'"));
    let attach = t.attach(&format!("{target} {point}{}", String::from_iter(named)));
    let trace = attach.command(&command).trace();
    let prints = String::from_iter(rows.iter().map(|(expr, _)| format!("print({expr}); ")));
    let script = format!("{provider}:{function} {{ {prints} exit(); }}");
    let run = t.bprobe(&format!("run {target} -e '{script}'")).on_test_backend();
    let printed = run.command(&command).output().stdout;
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

// A kernel with `PreemptCount` has its per-CPU variables in its BTF.
case!(
    helpers_of_the_kernel_agree,
    KERNEL.only(Backend::Bpf).with(&[Feature::KernelBtf, Feature::PreemptCount]).alone()
);
fn helpers_of_the_kernel_agree(t: &Test) {
    check_both(t, ("tcp_sendmsg", "kprobe"), &[WITH_A_SOCKET, PER_CPU].concat());
    check_both(t, ("tcp_v4_rcv", "kprobe"), WITH_A_PACKET);
}

case!(every_builtin_has_a_row, ANYWHERE);
fn every_builtin_has_a_row(t: &Test) {
    let errors = t.attach_to(&PARCEL, "", "ship 'no_such_helper()'").status(2).output().stderr;
    let (_, listed) = errors.split_once("the helpers: ").unwrap();
    let rows =
        [ON_ANY_BACKEND, IN_THE_KERNEL, AT_THE_RETURN, WITH_A_SOCKET, WITH_A_PACKET, PER_CPU]
            .concat();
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
