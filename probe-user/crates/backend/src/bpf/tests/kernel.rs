//! Probes in the kernel, hit by the test's own system calls.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use probe_common::arch::Register;
use probe_common::plan::{BinaryOp, Code, Context, KernelCode, Side, Space};
use probe_host::sys::kallsyms;
use probe_host::sys::tracefs::Tracefs;

use super::*;

/// A system call that nothing else makes with this length.
const LENGTH: u64 = 4321;

fn function(symbol: &str) -> Code {
    Code::Kernel(KernelCode { module: None, symbol: symbol.into(), offset: 0, unique: None })
}

fn read_zeros() {
    std::fs::File::open("/dev/zero").unwrap().read_exact(&mut [0; LENGTH as usize]).unwrap();
}

/// Runs `hit`, and gives the records of this thread, which have its tid second.
fn own_records(plan: &Plan, features: Features, hit: impl FnOnce()) -> Vec<Vec<u64>> {
    let mut bpf = started(plan, own_process(), features);
    hit();
    let tid = rustix::thread::gettid().as_raw_pid() as u64;
    word_records(&mut bpf).into_iter().filter(|record| record[1] == tid).collect()
}

fn without_kprobes() -> Features {
    let all = features();
    Features { code: probe_ebpf::Features { kprobes: false, ..all.code }, ..all }
}

const TID: Expr = Expr::Context(Context::Tid);

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn entries_and_returns_agree_on_the_call() {
    let [all, few] = feature_sets();
    for features in [all, few, without_kprobes()] {
        let mut plan = Plan::default();
        let values = |register| [TID, Expr::Register(register), Expr::Context(Context::Call)];
        add_sender(&mut plan, Trigger::Entry(function("vfs_read")), &values(Register::Dx));
        add_sender(&mut plan, Trigger::Return(function("vfs_read")), &values(Register::Ax));
        let mut sent = own_records(&plan, features, read_zeros);
        sent.retain(|record| record[2] == LENGTH);
        let (tid, call) = (sent[0][1], sent[0][3]);
        assert_eq!(sent, [[0, tid, LENGTH, call], [1, tid, LENGTH, call]]);
    }
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn a_refused_function_does_not_sink_the_others() {
    for features in feature_sets() {
        let mut plan = Plan::default();
        let names = [
            "vfs_write",
            "start_kernel",
            "vfs_read",
            "do_int3",
            "vfs_open",
            "no_such_function",
            "vfs_statx",
        ];
        for name in names {
            add_sender(&mut plan, Trigger::Entry(function(name)), &[Expr::Register(Register::Dx)]);
        }
        let (mut bpf, reasons) = started_despite_refusals(setup(&plan, own_process()), features);
        read_zeros();
        assert!(word_records(&mut bpf).contains(&vec![2, LENGTH]));
        assert!(
            reasons[&1].contains("__init") && reasons[&5].contains("no function"),
            "{reasons:?}"
        );
        assert!([0, 2, 4].iter().all(|owner| !reasons.contains_key(owner)), "{reasons:?}");
    }
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn a_kernel_stack_starts_at_the_site() {
    let mut plan = Plan::default();
    add_site(&mut plan, Trigger::Entry(function("vfs_read")), |builder| {
        let (to, length) = (builder.buffer(256), builder.local());
        let frames = vec![Expr::Local(length), TID, to.peek(0, Width::W64)];
        [vec![Stmt::Stack { to, side: Side::Kernel, length }], send(builder, frames)].concat()
    });
    let symbols = kallsyms::all();
    let start = symbols.iter().find(|symbol| symbol.name == "vfs_read").unwrap().address;
    // The kernel steps over a 4-byte branch target, and fentry shows the end of its 5-byte call.
    for (features, call) in [(features(), 0), (without_kprobes(), 5)] {
        let sent = own_records(&plan, features, read_zeros);
        assert!(sent[0][0] >= 24 && [start, start + 4].contains(&(sent[0][2] - call)), "{sent:x?}");
    }
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn the_user_state_is_found_from_the_kernel() {
    let mut plan = Plan::default();
    add_site(&mut plan, Trigger::Entry(function("vfs_read")), |builder| {
        let (to, length) = (builder.buffer(16 << 10), builder.local());
        let values = vec![Expr::Local(length), TID, to.peek(8, Width::W64)];
        [vec![Stmt::UserState { to, top: Expr::Const(0), length }], send(builder, values)].concat()
    });
    for features in feature_sets() {
        let sent = own_records(&plan, features, read_zeros);
        let near_here = (&raw const plan).addr() as u64;
        assert!(sent[0][0] > LENGTH && near_here.abs_diff(sent[0][2]) < 1 << 20, "{sent:x?}");
    }
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn tracepoints_give_their_fields() {
    for features in feature_sets() {
        let mut plan = Plan::default();
        let field = |address| Expr::load(Space::Record, Width::W64, address);
        let at_run_time = TID.with_const(BinaryOp::And, 0).plus(32);
        let enter = Trigger::Tracepoint { group: "syscalls".into(), name: "sys_enter_read".into() };
        add_sender(&mut plan, enter, &[TID, field(Expr::Const(32)), field(at_run_time)]);
        let exit = Trigger::RawTracepoint { name: "sys_exit".into() };
        add_sender(&mut plan, exit, &[TID, field(Expr::Const(8)), Expr::Const(LENGTH)]);
        let sent = own_records(&plan, features, read_zeros);
        let ours = sent.iter().filter(|record| record[2..] == [LENGTH; 2]);
        assert_eq!(ours.map(|record| record[0]).collect::<Vec<_>>(), [0, 1]);
    }
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn timers_tick() {
    let period_ns = 10_000_000;
    for trigger in [Trigger::Timer { period_ns }, Trigger::Interval { period_ns }] {
        let mut plan = Plan::default();
        add_sender(&mut plan, trigger, &[Expr::Context(Context::Time)]);
        let mut bpf = started(&plan, Scope::default(), features());
        while bpf.counter(Counter::Hits).unwrap() < Some(3) {}
        assert!(word_records(&mut bpf).iter().all(|record| record[1] != 0));
    }
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn a_command_is_traced_from_its_exec_on_with_its_descendants() {
    let script = "read go; head -c 4321 /dev/zero; exec sh -c 'head -c 4321 /dev/zero; head -c 4321 /dev/zero; :'";
    let mut shell = Command::new("sh");
    let mut child =
        shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut plan = Plan::default();
    add_sender(&mut plan, Trigger::Entry(function("vfs_read")), &[Expr::Register(Register::Dx)]);
    plan.sites[0].scoping = Scoping::Scoped;
    let mut bpf =
        started(&plan, Scope { command: Some(child.id()), ..Scope::default() }, features());
    read_zeros();
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    child.wait_with_output().unwrap();
    assert_eq!(word_records(&mut bpf).iter().filter(|record| record[1] == LENGTH).count(), 2);
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn a_return_probe_has_room_for_many_sleeping_calls() {
    const READERS: u64 = 50;
    let mut plan = Plan::default();
    let reads = |register| Expr::Register(register).with_const(BinaryOp::Eq, LENGTH);
    let count = |counter| vec![Stmt::Count(counter)];
    add_site(&mut plan, Trigger::Entry(function("vfs_read")), |_| {
        vec![Stmt::when(reads(Register::Dx), count(Counter::Skipped))]
    });
    add_site(&mut plan, Trigger::Return(function("vfs_read")), |_| {
        vec![Stmt::when(reads(Register::Ax), count(Counter::Hits))]
    });
    let mut bpf = started(&plan, own_process(), features());
    let reader = |_| {
        let (mut from, to) = std::io::pipe().unwrap();
        (to, std::thread::spawn(move || from.read(&mut [0; LENGTH as usize]).unwrap()))
    };
    let readers: Vec<_> = (0..READERS).map(reader).collect();
    while bpf.counter(Counter::Skipped).unwrap() < Some(READERS) {}
    for (mut to, thread) in readers {
        to.write_all(&[0; LENGTH as usize]).unwrap();
        assert_eq!(thread.join().unwrap() as u64, LENGTH);
    }
    assert_eq!(bpf.counter(Counter::Hits).unwrap(), Some(READERS));
}

fn run(program: &str, arguments: &[&str]) {
    assert!(Command::new(program).args(arguments).status().unwrap().success(), "{program}");
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn a_probe_waits_for_its_module() {
    let mut plan = Plan::default();
    let module = Some("dummy".into());
    let code = KernelCode { module, symbol: "dummy_setup".into(), offset: 0, unique: None };
    add_sender(&mut plan, Trigger::Entry(Code::Kernel(code.clone())), &[]);
    add_sender(&mut plan, Trigger::Return(Code::Kernel(code)), &[]);
    let mut bpf = started(&plan, Scope::default(), features());
    run("modprobe", &["dummy", "numdummies=1"]);
    assert_eq!(word_records(&mut bpf), [[0], [1]]);
    drop(bpf);
    run("rmmod", &["dummy"]);
    assert_eq!(Tracefs::open().unwrap().read("kprobe_events").unwrap(), "");
}

#[test]
#[ignore = "probes the kernel: run it as root in a guest"]
fn a_cgroup_includes_those_below_it() {
    let root = tempfile::tempdir().unwrap();
    run("mount", &["-t", "cgroup2", "none", root.path().to_str().unwrap()]);
    let path = |name| root.path().join(name);
    let names = ["outer", "outer/inner", "other"];
    names.into_iter().for_each(|name| std::fs::create_dir(path(name)).unwrap());
    // perf follows the cgroups of version 2 only once a controller is enabled.
    std::fs::write(path("cgroup.subtree_control"), "+pids").unwrap();
    std::fs::write(path("outer/inner/cgroup.procs"), "0").unwrap();
    // A program that reads user memory is sleepable, and checks in a way of its own.
    let top = Expr::load(Space::User, Width::W8, Expr::Register(Register::Sp));
    for value in [top, Expr::Const(0)] {
        let mut plan = Plan::default();
        add_sender(&mut plan, Trigger::Entry(user::code_of(user::negate)), &[value]);
        let scope = |name| Scope { cgroup: Some(path(name)), ..own_process() };
        for backend in [Chosen::Bpf, Chosen::Tracefs] {
            let mut run = live::start(backend, &plan, scope(names[2]));
            let hits_so_far = [2, 0, 1, 2].map(|index| {
                run.set_scope(scope(names[index])).unwrap();
                user::negate(1);
                run.rotate(&[]).unwrap();
                run.counter(Counter::Hits).unwrap()
            });
            assert_eq!(hits_so_far, [0, 1, 2, 2].map(Some), "{}", run.name());
        }
    }
    std::fs::write(path("cgroup.procs"), "0").unwrap();
    names.into_iter().rev().for_each(|name| std::fs::remove_dir(path(name)).unwrap());
    run("umount", &[root.path().to_str().unwrap()]);
}
