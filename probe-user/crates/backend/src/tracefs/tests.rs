//! Plans against their definitions, and against a model of how the kernel fetches.

use std::collections::BTreeSet;

use expect_test::{Expect, expect};
use probe_common::Status;
use probe_common::arch::Register;
use probe_common::eval::{Evaluator, Machine, MemoryMachine};
use probe_common::plan::*;
use probe_testing::seeded;
use proptest::prelude::*;

use super::address::{Address, Base};
use super::definition::AnchorNames;
use super::features::Features;
use super::fetch::Argument;
use super::hit::Hit;
use super::probe::Probes;
use super::sample::Sample;
use super::snapshot::{self, Layout};
use super::tasks::Task;

const DI: Expr = Expr::Register(Register::Di);
const SI: Expr = Expr::Register(Register::Si);
/// A status, then the value.
const SLOT: u32 = 32;
const LINUX_5_10: Features = Features {
    large_records: false,
    symbol_strings: false,
    chars: false,
    text_start: Some(-0x7f00_0000),
    ..Features::ALL
};

enum Wanted {
    Number(Expr),
    Text(Expr),
    Filter(Expr),
}

fn member(pointer: Expr, offset: u64, width: Width) -> Expr {
    Expr::load(Space::Either, width, pointer.unary(UnaryOp::NonNull).plus(offset))
}

fn element(array: Expr, index: Expr, length: u32) -> Expr {
    let distance = index.unary(UnaryOp::LikelyBelow(length)).with_const(BinaryOp::Mul, 4);
    Expr::load(Space::Either, Width::W32, array.binary(BinaryOp::Add, distance))
}

fn plan(side: Side, values: Vec<(&str, Wanted)>) -> Plan {
    let mut builder = HandlerBuilder::default();
    let record = builder.buffer(SLOT * values.len() as u32);
    let mut body = vec![Stmt::Clear(record.buffer)];
    for (index, (what, wanted)) in (0..).zip(values) {
        let (slot, status) = (record.part(SLOT * index, SLOT), builder.local());
        let mut absent =
            vec![Stmt::Fill(slot, Vec::new()), slot.poke(0, Width::W8, Expr::Local(status))];
        let attempt = match wanted {
            Wanted::Number(value) => slot.poke(8, Width::W64, value),
            Wanted::Text(address) => Stmt::ReadString {
                to: slot.part(8, 24),
                space: Space::Either,
                address,
                length: None,
            },
            Wanted::Filter(condition) => {
                absent = vec![Stmt::Count(Counter::Undecided), Stmt::Return];
                Stmt::when(condition.is_zero(), vec![Stmt::Return])
            }
        };
        body.push(Stmt::Try {
            what: what.into(),
            body: vec![attempt],
            status: Some(status),
            absent,
        });
    }
    body.push(Stmt::Emit { record: record.buffer, length: None });
    let (handler, constants) = builder.finish(body);
    let code = match side {
        Side::Kernel => Code::Kernel(KernelCode {
            module: None,
            symbol: "send".into(),
            offset: 0,
            unique: None,
        }),
        Side::User => {
            Code::User(UserCode { path: "/bin/shop".into(), identity: (0, 0), offset: 0x1130 })
        }
    };
    let (trigger, scoping) = (Trigger::Entry(code), Scoping::Scoped);
    Plan {
        sites: vec![Site { trigger, handler: HandlerId(0), constants, owner: 0, scoping }],
        handlers: vec![handler],
        anchors: vec![Anchor::Symbol("_text".into())],
        ..Plan::default()
    }
}

fn check_definition(plan: &Plan, expected: Expect) {
    expected.assert_eq(
        &super::definitions_for(plan, Features::ALL).unwrap().join("\n").replace(' ', "\n"),
    );
}

fn probes(plan: &Plan, features: Features) -> Probes<'_> {
    Probes::new(plan, features, &AnchorNames::Resolved(vec![0]), false, &|_| Vec::new())
}

fn complaints(plan: &Plan) -> (Vec<String>, Vec<String>) {
    let probes = probes(plan, Features::ALL);
    (probes.refused.into_values().collect(), probes.warnings)
}

#[test]
fn a_kprobe_names_its_arguments_after_the_values() {
    let values = vec![
        ("sk->sk_state", Wanted::Number(member(DI, 18, Width::W8))),
        ("size", Wanted::Number(Expr::Register(Register::Dx))),
        ("release", Wanted::Text(Expr::Anchor(AnchorId(0)).plus(4096))),
    ];
    check_definition(
        &plan(Side::Kernel, values),
        expect![[r#"
            p:bprobe/send
            send
            size=%dx:u64
            di=%di:u64
            sk_state=+18(%di):u8
            check=+16(%di):symstr
            release=@_text+4096:string
            comm=$comm:string"#]],
    );
}

#[test]
fn a_uprobe_fetches_strings_and_ranges_as_arrays() {
    let values = vec![
        ("item->name", Wanted::Text(member(DI, 8, Width::W64))),
        ("prices[i]", Wanted::Number(element(Expr::Register(Register::Ip).plus(512), SI, 4))),
    ];
    check_definition(
        &plan(Side::User, values),
        expect![[r#"
            p:bprobe/shop
            /bin/shop:0x1130
            si=%si:u64
            di=%di:u64
            memory=+8(%di):u64
            memory_2=+9(%di):u64
            check=-70(+9(%di)):string
            prices_i=+512(%ip):u64[2]
            memory_3=+513(%ip):u64
            check_2=-70(+513(%ip)):string
            memory_4=+527(%ip):u64
            check_3=-70(+527(%ip)):string
            name=+0(+8(%di)):u64[3]
            memory_5=+1(+8(%di)):u64
            check_4=-70(+1(+8(%di))):string
            memory_6=+23(+8(%di)):u64
            check_5=-70(+23(+8(%di))):string
            comm=$comm:string"#]],
    );
}

#[test]
fn what_cant_be_fetched_is_a_warning_unless_all_depends_on_it() {
    let computed = || member(DI.binary(BinaryOp::Add, SI), 0, Width::W8);
    let other = || ("size", Wanted::Number(SI));

    let (refused, warnings) =
        complaints(&plan(Side::User, vec![("p[i]", Wanted::Number(computed())), other()]));
    assert!(
        refused.is_empty() && warnings.len() == 1 && warnings[0].contains("`p[i]`"),
        "{warnings:?}"
    );
    for values in [
        vec![("p[i]", Wanted::Number(computed()))],
        vec![("p[i]", Wanted::Filter(computed())), other()],
    ] {
        let (refused, warnings) = complaints(&plan(Side::User, values));
        assert!(warnings.is_empty() && refused[0].contains("`p[i]`"), "{refused:?}");
    }
}

#[test]
fn a_value_past_a_limit_does_not_take_the_others_with_it() {
    let far = (0..9).fold(DI, |pointer, _| member(pointer, 10_000, Width::W64));
    let values = vec![
        ("far", Wanted::Number(far)),
        ("wide[i]", Wanted::Number(element(DI, SI, 2000))),
        ("near", Wanted::Number(member(SI, 4, Width::W32))),
    ];
    let (refused, warnings) = complaints(&plan(Side::Kernel, values));
    assert!(refused.is_empty() && warnings.len() == 2, "{warnings:?}");
    assert!(warnings[0].contains("63 characters") && warnings[1].contains("`wide[i]`"));
}

/// The record that the kernel would make, with stale bytes wherever it leaves some.
fn fetch(machine: &MemoryMachine, layout: &Layout<'_>) -> Vec<u8> {
    fn read(machine: &MemoryMachine, at: &Address, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        machine.read(Space::Either, resolve(machine, at)?, &mut bytes).ok().map(|()| bytes)
    }
    fn resolve(machine: &MemoryMachine, at: &Address) -> Option<u64> {
        let base = match &at.base {
            Base::Register(register) => machine.registers[register],
            Base::Word(pointer) => u64::from_le_bytes(read(machine, pointer, 8)?.try_into().ok()?),
            Base::Zero | Base::Anchor(_) => 0,
        };
        Some(base.wrapping_add_signed(at.offset))
    }
    let string = |at: &Address| {
        let mut text = vec![0; 4096];
        let len = machine.read_string(Space::Either, resolve(machine, at)?, &mut text).ok()?;
        Some(text[..=len].to_vec())
    };
    let Layout { side, arguments, copies_up_to_hole, .. } = *layout;
    let (mut record, mut strings) = (Vec::new(), Vec::new());
    let strings_at: u32 = arguments.iter().map(Argument::size).sum();
    for argument in arguments {
        let text = match argument {
            Argument::Register(register) => {
                record.extend(machine.registers[register].to_le_bytes());
                continue;
            }
            Argument::Numbers { at, width, count } => {
                let zeros = side == Side::User && resolve(machine, at).is_some();
                for start in (0..*count).map(|index| at.plus((index * width).into())) {
                    let partial = if !zeros {
                        0
                    } else if copies_up_to_hole {
                        *width
                    } else {
                        2
                    };
                    let mut lengths = std::iter::once(*width).chain((0..partial).rev());
                    let copied = lengths.find_map(|len| read(machine, &start, len as usize));
                    let filler = std::iter::repeat(if zeros { 0 } else { 0xa5 });
                    record.extend(copied.into_iter().flatten().chain(filler).take(*width as usize));
                }
                continue;
            }
            Argument::Word(at) => {
                record.extend(read(machine, at, 8).unwrap_or(vec![0; 8]));
                continue;
            }
            Argument::Echo { at, .. } => {
                record.push(read(machine, at, 8).is_some_and(|word| word == [0; 8]).into());
                continue;
            }
            Argument::SymbolCheck(at) => read(machine, at, 8).map(|_| b"0x0".to_vec()),
            Argument::Padding => Some(b"_\0".to_vec()),
            Argument::Text(at) | Argument::Check(at) => string(at),
            Argument::ZeroCheck(at) => {
                read(machine, at, 8).filter(|word| *word == [0; 8]).map(|_| b"sh\0".to_vec())
            }
            Argument::Comm => Some(b"sh\0".to_vec()),
        };
        // Where a pointer on the way fails, a recent kernel leaves all the room in the field.
        let is_left =
            text.is_none() && matches!(argument, Argument::ZeroCheck(_) | Argument::SymbolCheck(_));
        let text = text.unwrap_or_default();
        let len = if is_left { 3 } else { text.len() as u32 };
        record.extend((len << 16 | (strings_at + strings.len() as u32)).to_le_bytes());
        strings.extend(text);
    }
    [record, strings].concat()
}

fn evaluate(plan: &Plan, machine: &dyn Machine) -> Vec<u8> {
    let mut sent = Vec::new();
    Evaluator::new(plan).run(&plan.sites[0], machine, &mut |record| sent.extend(record));
    sent
}

/// Runs the handler on a record, as `damage` leaves it.
fn through_tracefs(
    plan: &Plan,
    machine: &MemoryMachine,
    features: Features,
    damage: impl Fn(&mut Vec<u8>),
) -> Vec<u8> {
    let probes = probes(plan, features);
    let probe = &probes.probes[0];
    let (arguments, side) = (&probe.arguments, probe.trigger.side().unwrap());
    let layout = Layout { side, arguments, start: 0, copies_up_to_hole: probe.copies_up_to_hole };
    let mut record = fetch(machine, &layout);
    damage(&mut record);
    let mut memory = snapshot::Snapshot::default();
    memory.load(&record, &layout, &[]);
    let hit = Hit {
        time: 0,
        cpu: 0,
        task: Task::default(),
        kernel_tid: None,
        is_return: false,
        sample: &Sample::default(),
        memory: &memory,
        stacks: &Default::default(),
        anchors: &[],
    };
    evaluate(plan, &hit)
}

/// One page between two holes. Its words are zeros, text, or pointers in and around it.
fn machine(side: Side, words: &[u16], di: u16, si: u64) -> MemoryMachine {
    let (space, page) = match side {
        Side::Kernel => (Space::Kernel, 0xffff_8880_0001_0000u64),
        Side::User => (Space::User, 0x7f00_0001_0000),
    };
    let pointer = |word: u16| page - 256 + u64::from(word) % 576 * 8;
    let word = |word: &u16| match word % 7 {
        0 | 1 => 0,
        2 => u64::from_le_bytes(*b"raw text"),
        _ => pointer(*word),
    };
    MemoryMachine {
        registers: [(Register::Di, pointer(di)), (Register::Si, si)].into(),
        memory: vec![(space, page, words.iter().map(word).flat_map(u64::to_le_bytes).collect())],
        ..MemoryMachine::default()
    }
}

fn assorted(side: Side) -> Plan {
    let next = || member(DI, 16, Width::W64);
    let values = vec![
        ("a", Wanted::Number(member(DI, 4, Width::W32))),
        ("b", Wanted::Number(member(DI, 201, Width::W8))),
        ("c", Wanted::Number(member(member(next(), 0, Width::W64), 24, Width::W16))),
        ("d", Wanted::Text(member(next(), 8, Width::W64).unary(UnaryOp::NonNull))),
        ("e", Wanted::Number(element(next().unary(UnaryOp::NonNull).plus(32), SI, 6))),
    ];
    plan(side, values)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn values_and_statuses_are_those_of_the_real_memory(
        is_user: bool, copies_up_to_hole: bool, age in 0..3usize, words in prop::collection::vec(any::<u16>(), 512), di: u16, si in 0..6u64,
    ) {
        let side = if is_user { Side::User } else { Side::Kernel };
        let (features, is_old) = ([Features::ALL, LINUX_5_10, Features::from_readme("")][age], age == 2);
        let features = Features { copies_up_to_hole, ..features };
        // In a mapping's last word, a uprobe takes zeros for the hole, and a kprobe all but zeros.
        let words = [&words[..511], &[if is_user { 2 } else { 0 }]].concat();
        let (plan, machine) = (assorted(side), machine(side, &words, di, si));
        let (fetched, real) = (through_tracefs(&plan, &machine, features, |_| {}), evaluate(&plan, &machine));
        for (fetched, real) in fetched.chunks(SLOT as usize).zip(real.chunks(SLOT as usize)) {
            let has_no_checks = is_user && is_old && fetched[0] == Status::Unsupported.code();
            prop_assert!(fetched == real || has_no_checks, "{fetched:?} is really {real:?}");
        }
    }

    #[test]
    fn a_damaged_record_still_gives_each_value_or_a_status(
        words in prop::collection::vec(any::<u16>(), 512), di: u16, at: usize, byte: u8, cut in 0..40usize,
    ) {
        let (plan, machine) = (assorted(Side::Kernel), machine(Side::Kernel, &words, di, 0));
        let sent = through_tracefs(&plan, &machine, Features::ALL, |record| {
            let at = at % record.len();
            record[at] = byte;
            record.truncate(record.len() - cut);
        });
        let is_status = |slot: &[u8]| slot[0] == 0 || Status::from_code(slot[0]).is_some();
        prop_assert_eq!(sent.chunks(SLOT as usize).filter(|slot| is_status(slot)).count(), 5);
    }
}

#[test]
fn a_programs_string_is_whole_however_near_it_is_to_a_hole() {
    let plan = plan(Side::User, vec![("a", Wanted::Text(DI))]);
    for (copies_up_to_hole, len) in
        [false, true].into_iter().flat_map(|it| (1..20).map(move |len| (it, len)))
    {
        let (page, mut bytes) = (0x7f00_0001_0000, vec![b'x'; 4096]);
        bytes[4095] = 0;
        let machine = MemoryMachine {
            registers: [(Register::Di, page + 4095 - len)].into(),
            memory: vec![(Space::User, page, bytes)],
            ..MemoryMachine::default()
        };
        let features = Features { copies_up_to_hole, ..Features::ALL };
        let fetched = through_tracefs(&plan, &machine, features, |_| {});
        assert_eq!(fetched, evaluate(&plan, &machine), "{len} bytes, {copies_up_to_hole}");
    }
}

#[test]
fn no_more_strings_of_unknown_length_are_fetched_than_are_sure_to_fit() {
    let oldest = Features::from_readme("");
    for (side, features, fitting) in [
        (Side::User, Features::ALL, 0),
        (Side::User, oldest, 0),
        (Side::Kernel, LINUX_5_10, 0),
        (Side::Kernel, Features::ALL, 1),
    ] {
        let values = vec![
            ("a", Wanted::Text(DI)),
            ("b", Wanted::Text(SI)),
            ("c", Wanted::Number(member(DI, 4, Width::W32))),
        ];
        let plan = plan(side, values);
        let probes = probes(&plan, features);
        assert!(probes.warnings.is_empty());
        assert_eq!(
            probes.probes[0].arguments.iter().filter(|it| it.is_unbounded()).count(),
            fitting
        );
    }
}

#[test]
fn a_kprobe_touches_only_the_wanted_bytes_and_the_word_around_a_narrow_value() {
    let touched = |value: Expr, features| {
        let plan = plan(Side::Kernel, vec![("a", Wanted::Number(value))]);
        let probes = probes(&plan, features);
        let bytes = probes.probes[0].arguments.iter().filter_map(|argument| {
            let len = if let Argument::Numbers { .. } = argument { argument.size() } else { 8 };
            argument.address().map(|at| at.offset..at.offset + i64::from(len))
        });
        bytes.flatten().collect::<BTreeSet<i64>>()
    };
    let distance = SI.unary(UnaryOp::LikelyBelow(3)).with_const(BinaryOp::Mul, 16);
    let strided = Expr::load(Space::Either, Width::W64, DI.binary(BinaryOp::Add, distance));
    for features in [Features::ALL, LINUX_5_10] {
        let gaps_left_out = [0..8, 16..24, 32..40].into_iter().flatten().collect();
        assert_eq!(touched(strided.clone(), features), gaps_left_out);
        assert_eq!(touched(member(DI, 4, Width::W64), features), (4..12).collect());
        assert_eq!(touched(element(DI.plus(4), SI, 4), features), (4..20).collect());
        assert_eq!(touched(element(DI, SI, 83), features), (0..332).collect());
        assert_eq!(touched(member(DI, 18, Width::W16), features), (16..24).collect());
    }
}

#[test]
fn an_index_past_the_fetched_range_is_unsupported() {
    let plan = plan(Side::User, vec![("a[i]", Wanted::Number(element(DI, SI, 4)))]);
    let machine = machine(Side::User, &[2; 512], 64, 40);
    assert_eq!(
        through_tracefs(&plan, &machine, Features::ALL, |_| {})[0],
        Status::Unsupported.code()
    );
}
