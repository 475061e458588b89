//! Uprobes on the test's own process.

use std::hint::black_box;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;

use probe_common::aggregate::{Kind, Measure};
use probe_common::arch::Register;
use probe_common::plan::Reset;
use probe_common::plan::{BinaryOp, BufferRange, Code, Context, Space, TableId, UserCode};
use probe_common::record::UserState;
use probe_host::sys::maps::{self, Mapping};

use super::*;

/// The tests share the functions below.
static PROBED: Mutex<()> = Mutex::new(());

#[inline(never)]
extern "C" fn double(value: u64) -> u64 {
    black_box(value).wrapping_mul(2)
}

#[inline(never)]
pub(super) extern "C" fn negate(value: u64) -> u64 {
    black_box(value).wrapping_neg()
}

pub(super) fn code_of(function: extern "C" fn(u64) -> u64) -> Code {
    Code::User(in_file(function as usize as u64))
}

/// The place in a file of what this process has mapped at an address.
pub(super) fn in_file(address: u64) -> UserCode {
    let mut mappings = maps::all(std::process::id()).into_iter().map(|(mapping, _)| mapping);
    let Mapping { range, offset, path, .. } =
        mappings.find(|it| it.range.contains(&address)).unwrap();
    let metadata = path.metadata().unwrap();
    UserCode {
        path,
        identity: (metadata.dev(), metadata.ino()),
        offset: address - range.start + offset,
    }
}

fn for_each_feature_set(test: impl Fn(Features)) {
    let _alone = PROBED.lock();
    feature_sets().into_iter().for_each(test);
}

const ARGUMENT: Expr = Expr::Register(Register::Di);

#[test]
#[ignore = "needs root, to load BPF programs"]
fn entries_and_returns_agree_on_the_call() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        let call = Expr::Context(Context::Call);
        for function in [double, negate] {
            add_sender(&mut plan, Trigger::Entry(code_of(function)), &[ARGUMENT, call.clone()]);
            add_sender(
                &mut plan,
                Trigger::Return(code_of(function)),
                &[Expr::Register(Register::Ax), call.clone()],
            );
        }
        add_sender(&mut plan, Trigger::Entry(code_of(double)), &[Expr::Context(Context::Pid)]);
        let mut bpf = started(&plan, own_process(), features);
        negate(double(21));
        let sent = word_records(&mut bpf);
        double(1);
        let (call, pid) = (sent[0][2], std::process::id().into());
        let minus = 42u64.wrapping_neg();
        assert_eq!(
            sent,
            [
                vec![0, 21, call],
                vec![4, pid],
                vec![1, 42, call],
                vec![2, 42, call],
                vec![3, minus, call]
            ]
        );
        assert_eq!(bpf.counter(Counter::Hits).unwrap(), Some(5));
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn the_sites_of_an_owner_fall_together() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        let nowhere = UserCode { offset: 1 << 40, ..in_file(double as *const () as u64) };
        for code in [code_of(double), Code::User(nowhere), code_of(negate)] {
            add_sender(&mut plan, Trigger::Entry(code), &[]);
        }
        plan.sites[1].owner = 0;
        let (mut bpf, reasons) = started_despite_refusals(setup(&plan, own_process()), features);
        negate(double(1));
        assert_eq!(word_records(&mut bpf), [[2]]);
        assert_eq!(reasons.into_keys().collect::<Vec<_>>(), [0]);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn rotation_loses_nothing_under_load() {
    for_each_feature_set(|features| {
        let measure =
            Measure { kind: Kind::Hist, signed: false, is_real: false, sums_buckets: false };
        let mut plan = Plan::default();
        plan.tables.push(probe_common::plan::Table {
            rotates: true,
            ..measure.table("hist".into(), 304, 8)
        });
        add_site(&mut plan, Trigger::Entry(code_of(double)), |builder| {
            let key = builder.buffer(304);
            let mut body =
                vec![Stmt::Clear(key.buffer), key.poke(0, Width::W32, Expr::Context(Context::Tid))];
            let updates = measure.updates(ARGUMENT, builder, &mut body);
            body.push(Stmt::Accumulate { table: TableId(0), key: Some(key.buffer), updates });
            body
        });
        let mut bpf = started(&plan, own_process(), features);
        let mut cells = vec![0; measure.cells() as usize];
        let mut collect = |bpf: &mut Bpf<'_>| {
            bpf.rotate(&[TableId(0)]).unwrap();
            for (_, row) in bpf.take(TableId(0), Reset::Empty).unwrap().rows {
                plan.tables[0].merge(&mut cells, &row);
            }
        };
        let calls = || (0..5000).map(|value| double(value)).sum::<u64>();
        let threads: Vec<_> = (0..4).map(|_| thread::spawn(calls)).collect();
        while !threads.iter().all(thread::JoinHandle::is_finished) {
            collect(&mut bpf);
        }
        collect(&mut bpf);
        let mut expected = vec![0; cells.len()];
        (0..4 * 5000).for_each(|call| measure.record(&mut expected, call % 5000));
        assert_eq!(cells, expected);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn a_string_is_read_from_untouched_pages() {
    let _alone = PROBED.lock();
    let mut plan = Plan::default();
    add_site(&mut plan, Trigger::Entry(code_of(double)), |builder| {
        let (to, length) = (builder.buffer(64), builder.local());
        let read =
            Stmt::ReadString { to, space: Space::User, address: ARGUMENT, length: Some(length) };
        let mut body =
            vec![Stmt::or_else(vec![read], vec![Stmt::Set(length, Expr::Const(u64::MAX))])];
        body.extend(send(builder, vec![Expr::Local(length)]));
        body
    });
    // Memory that was never touched has no pages yet.
    let fresh = memmap2::MmapMut::map_anon(3 << 12).unwrap();
    let mut written = memmap2::MmapMut::map_anon(2 << 12).unwrap();
    written[4090..4096].fill(b'a');
    let mut bpf = started(&plan, own_process(), features());
    for address in
        [fresh.as_ptr().expose_provenance(), written.as_ptr().expose_provenance() + 4090, 8]
    {
        double(address as u64);
    }
    let expected = if features().code.sleepable { [[0], [6], [u64::MAX]] } else { [[u64::MAX]; 3] };
    assert_eq!(word_records(&mut bpf), expected);
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn the_kernel_notices_runs_that_the_books_lack() {
    let _alone = PROBED.lock();
    let mut plan = Plan::default();
    add_sender(&mut plan, Trigger::Entry(code_of(double)), &[ARGUMENT]);
    add_site(&mut plan, Trigger::Entry(code_of(double)), |_| vec![Stmt::Return]);
    for (is_broken, expected) in [(false, 0), (true, 3)] {
        let mut bpf = started(&plan, own_process(), features());
        (0..3).for_each(|number| _ = double(number));
        if is_broken {
            bpf.store.erase_books();
        }
        double(3);
        assert_eq!(records(&mut bpf).len(), 4);
        assert_eq!(bpf.counter(Counter::Unexplained).unwrap(), Some(expected));
    }
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn the_user_state_starts_at_the_stack_pointer() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        let top = Expr::load(Space::User, Width::W64, Expr::Register(Register::Sp));
        add_sender(
            &mut plan,
            Trigger::Entry(code_of(double)),
            &[Expr::Register(Register::Sp), top],
        );
        add_site(&mut plan, Trigger::Entry(code_of(double)), |builder| {
            let (to, length) = (builder.buffer(64 << 10), builder.local());
            vec![
                Stmt::UserState { to, top: Expr::Const(0), length },
                Stmt::Emit { record: to.buffer, length: Some(Expr::Local(length)) },
            ]
        });
        let mut bpf = started(&plan, own_process(), features);
        double(1);
        let sent = word_records(&mut bpf);
        let start = UserState::WORDS;
        assert_eq!(
            [sent[1][0], sent[1][1], sent[1][start]],
            [double as *const () as u64, sent[0][1], sent[0][2]]
        );
        assert!(sent[1].len() > 100);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn a_shorter_name_keeps_nothing_of_the_one_before() {
    const NAME: &[u8] = b"\x01\x80\xff\x01name-\x01\x81\x7fend";
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        add_site(&mut plan, Trigger::Entry(code_of(double)), |builder| {
            let name = builder.buffer(16);
            let halves = [0, 8].map(|offset| name.peek(offset, Width::W64));
            let values = halves.into_iter().chain([Expr::Context(Context::Uid)]).collect();
            [vec![Stmt::Comm(name)], send(builder, values)].concat()
        });
        let mut bpf = started(&plan, own_process(), features);
        let names = || (0..=NAME.len()).rev().map(|length| &NAME[..length]);
        let call_as = |name| {
            rustix::thread::set_name(&std::ffi::CString::new(name).unwrap()).unwrap();
            double(1);
        };
        thread::spawn(move || names().for_each(call_as)).join().unwrap();
        let uid = u64::from(rustix::process::getuid().as_raw()).to_le_bytes();
        let record = |name: &[u8]| [name, &[0; 16][name.len()..], &uid].concat();
        assert_eq!(records(&mut bpf), Vec::from_iter(names().map(record)));
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn each_part_of_the_scope_narrows() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        let byte = Expr::load(Space::User, Width::W8, Expr::Register(Register::Sp));
        add_sender(&mut plan, Trigger::Entry(code_of(double)), &[byte]);
        let hits = |plan: &Plan, uid: u32, comm: &str| {
            let scope = Scope { uid: Some(uid), comm: Some(comm.into()), ..own_process() };
            let mut bpf = started(plan, scope, features);
            let named = thread::Builder::new().name("a-name-of-15-by".into());
            named.spawn(|| double(1)).unwrap().join().unwrap();
            records(&mut bpf).len()
        };
        let (uid, name) = (rustix::process::getuid().as_raw(), "a-name-of-15-bytes-and-more");
        assert_eq!(
            [hits(&plan, uid, name), hits(&plan, uid + 1, name), hits(&plan, uid, "a-name")],
            [1, 0, 0]
        );
        plan.sites[0].scoping = Scoping::Scoped;
        assert_eq!(hits(&plan, uid, name), 0);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn hundreds_of_values_that_may_be_absent_pass_the_verifier() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        add_site(&mut plan, Trigger::Entry(code_of(double)), |builder| {
            let record = builder.buffer(8 * 600);
            let value = |place: u32| {
                let status = builder.local();
                let address =
                    ARGUMENT.plus(place.into()).unary(probe_common::plan::UnaryOp::NonNull);
                let body = vec![record.poke(
                    8 * place,
                    Width::W64,
                    Expr::load(Space::Either, Width::W8, address),
                )];
                let absent = vec![record.poke(8 * place, Width::W64, Expr::Local(status))];
                Stmt::Try { what: String::new(), body, status: Some(status), absent }
            };
            (0..600)
                .map(value)
                .chain([Stmt::Emit { record: record.buffer, length: None }])
                .collect()
        });
        let mut bpf = started(&plan, own_process(), features);
        double(0);
        let mut expected = vec![probe_common::Status::Fault as u64; 600];
        expected[0] = probe_common::Status::Null as u64;
        assert_eq!(word_records(&mut bpf), [expected]);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn a_semaphore_is_raised_only_while_its_marker_is_traced() {
    /// On a page that no other segment maps, the kernel raises it and bprobe doesn't.
    #[repr(align(4096))]
    struct OwnPage(AtomicU16);
    // Not 0, so that it has a place in the file.
    static SEMAPHORE: OwnPage = OwnPage(AtomicU16::new(7));
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        let code = in_file(double as *const () as u64);
        let semaphore = Some(in_file(SEMAPHORE.0.as_ptr().expose_provenance() as u64).offset);
        add_sender(&mut plan, Trigger::Marker { code, semaphore }, &[]);
        let bpf = started(&plan, own_process(), features);
        assert_eq!(SEMAPHORE.0.load(Ordering::SeqCst), 8);
        drop(bpf);
        assert_eq!(SEMAPHORE.0.load(Ordering::SeqCst), 7);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn programs_that_log_give_the_same_records() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        for function in [double, negate] {
            add_site(&mut plan, Trigger::Entry(code_of(function)), |builder| {
                let body = send(builder, vec![Expr::load(Space::User, Width::W8, ARGUMENT)]);
                let absent = send(builder, vec![ARGUMENT]);
                vec![Stmt::Try { what: "*p".into(), body, status: None, absent }]
            });
        }
        let setup = Setup { verbosity: 2, ..setup(&plan, own_process()) };
        let (mut bpf, _) = started_despite_refusals(setup, features);
        negate(double(4));
        // aya-log panics on a record that is not in its format.
        assert!(bpf.logs.is_some());
        assert_eq!(word_records(&mut bpf), [[4], [8]]);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn a_search_through_a_long_string_passes_the_verifier() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        add_site(&mut plan, Trigger::Entry(code_of(double)), |builder| {
            let (text, needle) = (builder.buffer(272), builder.buffer(16));
            let [length, start, place, found] = [(); 4].map(|()| builder.local());
            let byte = |buffer: BufferRange, index| Expr::Peek(buffer.indexed(0, index), Width::W8);
            let here = Expr::Local(start).binary(BinaryOp::Add, Expr::Local(place));
            let differs = byte(text, here).binary(BinaryOp::Ne, byte(needle, Expr::Local(place)));
            let mismatch = vec![Stmt::Set(found, Expr::Const(0)), Stmt::Break];
            let compare = vec![Stmt::when(differs, mismatch)];
            let each_start = vec![
                Stmt::Set(found, Expr::Local(start)),
                Stmt::Loop {
                    counter: place,
                    count: Expr::Const(6),
                    limit: 6,
                    is_elastic: false,
                    body: compare,
                },
                Stmt::when(Expr::Local(found), vec![Stmt::Break]),
            ];
            let (to, address) = (text.part(0, 257), ARGUMENT);
            let body = vec![
                Stmt::Fill(needle, b"needle".into()),
                Stmt::ReadString { to, space: Space::User, address, length: Some(length) },
                Stmt::Set(found, Expr::Const(0)),
                Stmt::Loop {
                    counter: start,
                    count: Expr::Local(length),
                    limit: 256,
                    is_elastic: false,
                    body: each_start,
                },
            ];
            [body, send(builder, vec![Expr::Local(found)])].concat()
        });
        let mut bpf = started(&plan, own_process(), features);
        let text = format!("{}needle\0", "need".repeat(50));
        double(text.as_ptr().expose_provenance() as u64);
        assert_eq!(word_records(&mut bpf), [[200]]);
    });
}

#[test]
#[ignore = "needs root, to load BPF programs"]
fn the_thread_pointer_points_at_itself() {
    for_each_feature_set(|features| {
        let mut plan = Plan::default();
        let pointer = Expr::Context(Context::ThreadPointer);
        let values = [pointer.clone(), Expr::load(Space::User, Width::W64, pointer)];
        add_sender(&mut plan, Trigger::Entry(code_of(double)), &values);
        let mut bpf = started(&plan, own_process(), features);
        double(1);
        let sent = word_records(&mut bpf);
        assert_eq!(sent[0][1], sent[0][2]);
    });
}
