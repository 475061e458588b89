//! The kernel's values by their meaning, its helpers and constants, and `syscall:NAME`.

use probe_tests::*;

use crate::programs::SHAPES;

fixture!(ERRANDS, "errands", r#"gcc -O2 -g -no-pie errands.c -o "$OUT""#);

const WITH_BTF: Needs = KERNEL.only(Backend::Bpf).with(&[Feature::KernelBtf]);

/// Several probes in one run, since each run is slow in a guest.
fn attach<'a>(t: &'a Test, probes: &[&str], options: &str) -> Run<'a> {
    std::fs::write(t.file("probes"), probes.join("\n")).unwrap();
    t.attach(&format!("-f probes {options}")).command(&ERRANDS.to_string())
}

/// The values of the first event of a probe.
fn first<'a>(trace: &'a Trace, probe: &str) -> &'a Value {
    &trace.events().into_iter().find(|event| event["probe"] == probe).expect(probe)["values"]
}

case!(a_system_call_reads_like_a_line_of_strace, WITH_BTF.on_arm64(&[ERRANDS]));
fn a_system_call_reads_like_a_line_of_strace(t: &Test) {
    let calls = [
        "open*",
        "connect",
        "accept",
        "*msg",
        "read",
        "pwrite64",
        "kill",
        "execve*",
        "exit_group",
        "unknown",
    ];
    let probes = calls.map(|call| format!("syscall:{call}"));
    let output = attach(t, &probes.each_ref().map(String::as_str), "").output();
    output.shows(&[
        r#"dfd=-100 (AT_FDCWD) filename="errand" flags=577 (O_WRONLY|O_CREAT|O_TRUNC) mode=416 (0640) retval=3 latency="#,
        x86_or_arm64("syscall:open filename=", "syscall:openat dfd="),
        r#" filename="/no/such/errand32" flags=0 (O_RDONLY) mode=0 retval=-2 (ENOENT)"#,
        "syscall:connect fd=5 (TCP 127.0.0.1:4569) uservaddr=127.0.0.1:4568 addrlen=16 retval=0",
        "syscall:accept fd=4 (TCP 127.0.0.1:4568) upeer_sockaddr=127.0.0.1:4569 ",
        r#"fd=6 (TCP 127.0.0.1:4568 -> 127.0.0.1:4569) buf="a\u{0}b" count=16 retval=3 "#,
        r#"/errand) buf="" count=0 pos=4294967303 retval=0 "#,
        "sig=10 (SIGUSR1) retval=0",
        r#"argv=["true", "by", "descriptor"]"#,
        r#"filename="/no/such/program" argv=["/bin/true", "from32"] envp=0x0 retval=-2 (ENOENT)"#,
        r#"filename="/bin/true" argv=["/bin/true", "from32"] envp=0x0 retval=0 "#,
        "number=900 retval=-38 (ENOSYS)",
    ]);
    assert_eq!(output.lines_with(" msg_name=127.0.0.1:4570 retval=0").len(), 2, "{output}");
    assert_eq!(output.lines_with("syscall:execveat").len(), 1, "{output}");
    assert_eq!(
        output.lines_with("exit_group error_code=0 retval=<undefined>").len(),
        2,
        "{output}"
    );
}

case!(the_length_of_a_long_argv_is_exact_or_absent, WITH_BTF);
fn the_length_of_a_long_argv_is_exact_or_absent(t: &Test) {
    let command = "sh -c '/no/such $(seq 99) 2>&-; /bin/true $(seq 199)'";
    let output = t.bprobe("attach syscall:execve filename n=len(argv)").command(command).output();
    output.shows(&[r#"filename="/no/such" n=<truncated>"#, r#"filename="/bin/true" n=200"#]);
}

case!(calls_of_both_widths_are_counted, WITH_BTF);
fn calls_of_both_widths_are_counted(t: &Test) {
    let probes = ["syscall:getppid", "syscall:clone", "syscall:execve"];
    let trace = attach(t, &probes, "--by probe --if !$failed").trace();
    let counts =
        json!([[["syscall:getppid"], 338], [["syscall:clone"], 1], [["syscall:execve"], 1]]);
    assert_eq!((trace.counts(), &trace.summary()["unfinished"]), (counts, &json!(0)));
}

const PROBES: [&str; 6] = [
    "tcp_sendmsg sk sk->sk_dport sk->sk_daddr window=tcp_sk(sk)->snd_cwnd me=current->tgid==$pid",
    "do_filp_open%return $retval op->open_flag op->mode failed=IS_ERR($retval)",
    "sock:inet_sock_set_state newstate daddr",
    "tcp_v4_rcv to=ip_hdr(skb)->daddr port=ntohs(tcp_hdr(skb)->dest)",
    "__tcp_transmit_skb gfp_mask usual=gfp_mask==GFP_KERNEL",
    "sched:sched_process_exec filename p->comm bprm->argc bprm->file->f_mode same=p->pid==pid",
];

case!(text_has_the_meaning_and_json_the_number, WITH_BTF);
fn text_has_the_meaning_and_json_the_number(t: &Test) {
    attach(t, &PROBES, "").output().shows(&[
        " (127.0.0.1:4569 -> 127.0.0.1:4568) sk_dport=55313 (4568) sk_daddr=16777343 (127.0.0.1) ",
        x86_or_arm64("/errand) open_flag=33345 (", "/errand) open_flag=131649 ("),
        " (O_WRONLY|O_CREAT|O_TRUNC|O_LARGEFILE) mode=33184 (S_IFREG|0640) failed=false",
        "retval=0xfffffffffffffffe (ENOENT) ",
        "newstate=2 (TCP_SYN_SENT) daddr=127.0.0.1",
        "to=16777343 (127.0.0.1) port=4568",
        " (GFP_KERNEL) usual=1",
        " (FMODE_READ|",
    ]);
    let trace = attach(t, &PROBES, "").trace();
    let sent = first(&trace, "tcp_sendmsg");
    assert_eq!(json!([sent["sk_dport"], sent["window"], sent["me"]]), json!([55313, 10, 1]));
    assert!(!sent["sk"].as_str().unwrap().contains('('), "{sent}");
    assert_eq!(first(&trace, "sock:inet_sock_set_state")["daddr"], json!([0, 0, 0, 0]));
    let exec = first(&trace, "sched:sched_process_exec");
    assert_eq!(json!([exec["comm"], exec["argc"], exec["same"]]), json!(["errands", 1, 1]));
    assert_eq!(exec["filename"], ERRANDS.to_string());
}

// A kernel with `PreemptCount` has its per-CPU variables in its BTF.
case!(
    scripts_speak_the_kernels_words,
    WITH_BTF.with(&[Feature::KernelBtf, Feature::PreemptCount]).alone()
);
fn scripts_speak_the_kernels_words(t: &Test) {
    let script = r#"
        rawtracepoint:sched_process_exec /args.bprm->argc == 3/ {
            print((args.p->comm, is_err(args.p), args.p == current, (args.p->flags & PF_KTHREAD)));
            print((per_cpu(runqueues, 1).cpu, this_cpu_ptr(&runqueues)->cpu == cpu));
            print((percpu_kaddr("runqueues", 1)->cpu, percpu_kaddr("runqueues", 9999) == 0));
        }
        tracepoint:raw_syscalls:sys_enter /in_compat_syscall()/ { @[syscall_name(args.id)] = count(); }"#;
    std::fs::write(t.file("words.bt"), script).unwrap();
    let output = t.bprobe("run words.bt").command(&ERRANDS.to_string()).output();
    output.shows(&[", false, true, 0)\n(1, true)\n(1, true)\n"]);
    match ARCH {
        Arch::X86 => output.shows(&["@[getppid]: 333", "@[execve]: 2"]),
        Arch::Arm64 => assert!(output.lines_with("@[").is_empty(), "{output}"),
    }
}

case!(slips_with_the_kernels_values_are_pointed_out, GUEST.with(&[Feature::KernelBtf]));
fn slips_with_the_kernels_values_are_pointed_out(t: &Test) {
    t.bprobe("explain do_filp_open%return --if '$retval < 0'")
        .refused(&["never true", "IS_ERR($retval)"]);
    let output = t.bprobe("explain tcp_sendmsg --if 'sk->sk_dport == 80'").output();
    output.says(&["big-endian", "ntohs(sk->sk_dport)"]);
    t.bprobe("explain syscall:mmap2").output().says(&["only 32-bit programs"]);
    assert!(!t.bprobe("explain syscall:read").output().stderr.contains("only 32-bit"));
}

case!(a_filter_that_is_never_true_is_refused, ANYWHERE);
fn a_filter_that_is_never_true_is_refused(t: &Test) {
    let explain = |filter: &str| t.bprobe(&format!("explain -x {SHAPES} weigh --if '{filter}'"));
    explain("crate < 0").refused(&["never true", "(long)crate < 0"]);
    explain("turn > 0 && crate->stock == -1").refused(&["never true", "(s16)crate->stock"]);
    explain("turn > 0 || 0 > crate->stock").output().says(&["warning", "never true"]);
    for fine in ["(s16)crate->stock < 0", "(unsigned)turn == -1", "crate == -2", "turn < 0"] {
        let output = explain(fine).output();
        assert!(!output.stderr.contains("never"), "{output}");
    }
}

case!(a_radix_keeps_the_values_own_width, USER);
fn a_radix_keeps_the_values_own_width(t: &Test) {
    let trace = t.attach_to(&SHAPES, "", "weigh -n 1 a=(short)-2:x b=crate->stock:o c=0:o").trace();
    assert_eq!(trace.events()[0]["values"], json!({"a": "0xfffe", "b": "0176750", "c": "0"}));
}
