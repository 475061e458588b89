//! Runs that get new sites or a new scope while they go on. Each test runs on tracefs too.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};

use probe_common::plan::{Code, Context, Fold, Table, TableId, Update};

use super::*;

const BACKENDS: [Chosen; 2] = [Chosen::Bpf, Chosen::Tracefs];
/// Runs each line that it reads, and then answers with an empty one.
const OBEY: &str = r#"while read line; do eval "$line"; echo; done"#;
/// A shell calls libc's function of that name once for each of these.
const CHDIR: &str = "cd /";
const KILL: &str = "kill -0 $$";

struct Shell(Child);

impl Shell {
    fn start() -> Self {
        let mut sh = Command::new("sh");
        sh.args(["-c", OBEY]).env("OBEY", OBEY).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = Self(sh.spawn().unwrap());
        shell.run(&[":"]);
        shell
    }

    fn run(&mut self, lines: &[&str]) {
        for line in lines {
            writeln!(self.0.stdin.as_ref().unwrap(), "{line}").unwrap();
            let mut answers = BufReader::new(self.0.stdout.as_mut().unwrap());
            assert_eq!(answers.skip_until(b'\n').unwrap(), 1);
        }
    }

    fn has_breakpoint_in_chdir(&self) -> bool {
        let code = user::in_file(libc::chdir as *const () as u64);
        let mappings = probe_host::sys::maps::executable(self.0.id());
        let libc = mappings.iter().find(|mapping| mapping.path == code.path).unwrap();
        let (mut live, mut original) = ([0], [0]);
        let memory = std::fs::File::open(format!("/proc/{}/mem", self.0.id())).unwrap();
        memory.read_exact_at(&mut live, libc.range.start + code.offset - libc.offset).unwrap();
        std::fs::File::open(code.path).unwrap().read_exact_at(&mut original, code.offset).unwrap();
        live != original
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // This closes its input first.
        self.0.wait().unwrap();
    }
}

pub(super) fn start(backend: Chosen, plan: &Plan, scope: Scope) -> Box<dyn Backend + '_> {
    let mut run = backend.open(setup(plan, scope)).unwrap();
    assert!(run.add_sites(plan).unwrap().is_empty());
    run.start().unwrap();
    run
}

fn scope_of(shells: &[&Shell]) -> Scope {
    Scope { pids: Some(shells.iter().map(|shell| shell.0.id()).collect()), ..Scope::default() }
}

/// A plan with one site at a function of libc, which sends `tag` and the pid, and adds `tag` to a sum.
fn plan_for(function: *const (), tag: u64) -> Plan {
    let mut plan = Plan { tables: vec![Table::plain("sum", 0, 1, 1)], ..Plan::default() };
    add_site(&mut plan, Trigger::Entry(Code::User(user::in_file(function as u64))), |builder| {
        let updates =
            vec![Update { cell: Expr::Const(0), fold: Fold::Add, value: Expr::Const(tag) }];
        let add = Stmt::Accumulate { table: TableId(0), key: None, updates };
        [vec![add], send(builder, vec![Expr::Const(tag), Expr::Context(Context::Pid)])].concat()
    });
    plan.sites[0].scoping = Scoping::Scoped;
    plan
}

fn assert_books_balance(run: &mut dyn Backend, hits: u64) {
    let counts =
        [Counter::Hits, Counter::Missed, Counter::Unexplained].map(|it| run.counter(it).unwrap());
    assert_eq!(counts, [hits, 0, 0].map(Some), "{}", run.name());
}

#[test]
#[ignore = "needs root, to attach uprobes"]
fn added_sites_share_the_tables_counters_and_records() {
    for backend in BACKENDS {
        let mut shell = Shell::start();
        let first = plan_for(libc::chdir as _, 1);
        let mut run = start(backend, &first, scope_of(&[&shell]));
        shell.run(&[CHDIR, KILL]);

        let mut later = plan_for(libc::kill as _, 10);
        add_sender(&mut later, Trigger::Begin, &[]);
        // This owner has a second site that the kernel refuses, so neither may fire.
        let mut code = user::in_file(libc::chdir as *const () as u64);
        for offset in [code.offset, 1 << 40] {
            code.offset = offset;
            add_sender(&mut later, Trigger::Entry(Code::User(code.clone())), &[]);
        }
        later.sites[3].owner = 2;
        let refused = run.add_sites(&later).unwrap();
        assert_eq!(Vec::from_iter(refused.iter().map(|it| it.owner)), [2]);
        assert!(run.add_sites(&Plan::default()).is_err(), "it has other tables");

        for sum in [12, 23] {
            shell.run(&[KILL, CHDIR]);
            run.rotate(&[]).unwrap();
            assert_eq!(
                run.read(TableId(0)).unwrap().rows,
                [(vec![], vec![sum])],
                "a read resets nothing"
            );
        }
        let mut tags = Vec::from_iter(word_records(&mut *run).iter().map(|it| (it[0], it.len())));
        tags.retain(|tag| *tag != (1, 1));
        assert_eq!(tags, [1, 10, 1, 10, 1].map(|tag| (tag, 2)), "{}", run.name());
        assert_books_balance(&mut *run, 6);
    }
}

#[test]
#[ignore = "needs root, to attach uprobes"]
fn added_sites_reach_the_descendants_that_a_command_has_by_then() {
    for backend in BACKENDS {
        let [mut command, mut stranger] = [(); 2].map(|()| Shell::start());
        let first = plan_for(libc::kill as _, 1);
        let scope = Scope { command: Some(command.0.id()), ..Scope::default() };
        let mut run = start(backend, &first, scope);
        command.run(&[r#"exec sh -c "echo; $OBEY""#, r#"sh -c "echo; $OBEY""#, KILL, CHDIR]);

        assert!(run.add_sites(&plan_for(libc::chdir as _, 2)).unwrap().is_empty());
        stranger.run(&[CHDIR]);
        // The child hits the new site, then a new grandchild, and then COMMAND itself.
        command.run(&[CHDIR, "(cd /); :", "exit", CHDIR]);
        assert!(!stranger.has_breakpoint_in_chdir());
        let is_command = |pid| pid == u64::from(command.0.id());
        let hits =
            Vec::from_iter(word_records(&mut *run).iter().map(|it| (it[0], is_command(it[1]))));
        assert_eq!(hits, [(1, false), (2, false), (2, false), (2, true)], "{}", run.name());
    }
}

#[test]
#[ignore = "needs root, to attach uprobes"]
fn processes_join_and_leave_the_scope() {
    for backend in BACKENDS {
        let mut shells = [(); 3].map(|()| Shell::start());
        let plan = plan_for(libc::chdir as _, 1);
        let mut run = start(backend, &plan, scope_of(&[&shells[0]]));
        let mut expected = Vec::new();
        for members in [&[0][..], &[0, 1], &[2], &[], &[2], &[1, 2]] {
            run.set_scope(scope_of(&Vec::from_iter(members.iter().map(|it| &shells[*it]))))
                .unwrap();
            for (index, shell) in shells.iter_mut().enumerate() {
                shell.run(&[CHDIR]);
                let is_member = members.contains(&index);
                expected.extend(is_member.then(|| vec![1, shell.0.id().into()]));
                // On BPF, the first process has the event that runs the program.
                assert!(index == 0 || shell.has_breakpoint_in_chdir() == is_member, "{members:?}");
            }
        }
        assert!(run.set_scope(Scope::default()).is_err(), "it narrows by other parts");
        assert_eq!(word_records(&mut *run), expected, "{}", run.name());
        assert_books_balance(&mut *run, expected.len() as u64);
    }
}

#[test]
#[ignore = "needs root, to attach uprobes"]
fn the_name_and_user_of_the_scope_change() {
    for backend in BACKENDS {
        let mut shell = Shell::start();
        let plan = plan_for(libc::chdir as _, 1);
        // tracefs needs a kprobe to know uids.
        let knows_uids = matches!(backend, Chosen::Bpf);
        let (own, base) = (rustix::process::getuid().as_raw(), scope_of(&[&shell]));
        let scope = |comm: &str, uid| Scope {
            comm: Some(comm.into()),
            uid: knows_uids.then_some(uid),
            ..base.clone()
        };
        let mut run = start(backend, &plan, scope("other", own));
        for (comm, uid, calls) in
            [("other", own, 1), ("sh", own, 2), ("sh", own + 1, 4), ("shh", own, 8)]
        {
            run.set_scope(scope(comm, uid)).unwrap();
            shell.run(&[CHDIR].repeat(calls));
        }
        assert_eq!(records(&mut *run).len(), if knows_uids { 2 } else { 6 }, "{}", run.name());
    }
}
