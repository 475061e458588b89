//! Values against the arguments that stand for them.

use std::collections::BTreeSet;

use probe_binary::debuginfo::location::Location;
use probe_common::arch::Register;
use probe_common::plan::*;
use probe_common::record::{Bits, Count, Field, Header, Layout, Purpose, Shape, Slot, Style};

use super::drafts::{Drafter, Wanted};
use crate::tracefs::features::Features;

const DI: Expr = Expr::Register(Register::Di);
const VALUE: BufferRange = BufferRange { buffer: BufferId(0), offset: Header::SIZE, len: 16 };

/// The arguments of a kprobe whose value `v` is written by `step`; or the refusal.
fn spelled(features: Features, step: Stmt, shape: Shape) -> String {
    let mut builder = HandlerBuilder::default();
    let record = builder.buffer(VALUE.offset + VALUE.len);
    let (handler, constants) = builder.finish(vec![
        record.poke(Header::LAYOUT, Width::W32, Expr::Const(0)),
        Stmt::or_else(vec![step], Vec::new()),
        Stmt::Emit { record: record.buffer, length: None },
    ]);
    let code = KernelCode { module: None, symbol: "f".into(), offset: 0, unique: None };
    let (trigger, scoping) = (Trigger::Entry(Code::Kernel(code)), Scoping::Scoped);
    let field = Field { name: "v".into(), slot: slot(0, shape) };
    let plan = Plan {
        sites: vec![Site { trigger, handler: HandlerId(0), constants, owner: 0, scoping }],
        handlers: vec![handler],
        layouts: vec![Layout { purpose: Purpose::Event, fields: vec![field] }],
        anchors: vec![Anchor::Symbol("_text".into())],
        ..Plan::default()
    };
    let wanted = Wanted {
        owner: 0,
        place: "f".into(),
        group: None,
        name: "f".into(),
        is_return: false,
        triggers: None,
        optional: Vec::new(),
    };
    match (Drafter { plan: &plan, features, warnings: BTreeSet::new() }).drafts(&wanted) {
        Ok(drafts) => drafts[0]
            .texts()
            .map(|(name, text)| format!("{name}={text}"))
            .collect::<Vec<_>>()
            .join(" "),
        Err(error) => error.message().to_owned(),
    }
}

fn slot(offset: u32, shape: Shape) -> Slot {
    Slot { offset: VALUE.offset + offset, status: None, shape }
}

fn integer(count: u8, signed: bool) -> Shape {
    Shape::Integer(Bits::whole(count, signed), Style::Decimal)
}

fn number(value: Expr, count: u8, signed: bool) -> String {
    spelled(Features::ALL, VALUE.poke(0, Width::W64, value), integer(count, signed))
}

fn object() -> Location {
    Location::Memory(Space::Either, DI.unary(UnaryOp::NonNull))
}

fn copy() -> Stmt {
    Stmt::Read { to: VALUE, space: Space::Either, address: DI.plus(32), length: None }
}

#[test]
fn numbers_keep_their_width_and_sign() {
    assert_eq!(number(DI, 32, true), "v=%di:s32");
    assert_eq!(number(DI.extend(16, true), 64, true), "v=%di:s16");
    assert_eq!(number(object().bits(64, 8), 32, true), "v=+8(%di):u8");
    assert_eq!(number(Expr::Const(7), 32, true), r"v=\0x7:s32");
    let global = Expr::load(Space::Kernel, Width::W64, Expr::Anchor(AnchorId(0)).plus(64));
    let behind = Expr::load(Space::Kernel, Width::W16, global.plus(2));
    assert_eq!(number(behind, 16, false), "v=+2(@_text+64):u16");
}

#[test]
fn every_unsigned_bit_field_is_one_argument() {
    for (offset, count) in (0..24).flat_map(|offset| (1..=57).map(move |count| (offset, count))) {
        let (shift, text) =
            (offset % 8, number(object().bits(offset, count).extend(count, false), 64, false));
        let width = (shift + u64::from(count)).next_power_of_two().max(8);
        let ty = if width == u64::from(count) {
            format!("u{width}")
        } else {
            format!("b{count}@{shift}/{width}")
        };
        assert_eq!(text, format!("v=+{}(%di):{ty}", offset / 8));
    }
}

#[test]
fn what_an_argument_would_get_wrong_is_refused_by_name() {
    let signed_field = object().bits(3, 4).extend(4, true);
    for text in [
        number(signed_field.clone(), 32, true),
        number(DI.plus(1), 64, false),
        number(DI.extend(32, true), 64, false),
        number(Expr::load(Space::Either, Width::W8, DI.binary(BinaryOp::Add, DI)), 8, false),
        number(Expr::Context(Context::Pid), 32, true),
    ] {
        assert!(text.starts_with("tracefs can't fetch `v` at f: "), "{text}");
    }
    assert_eq!(number(signed_field.with_const(BinaryOp::And, 15), 32, true), "v=+0(%di):b4@3/8");
}

#[test]
fn a_struct_gives_its_members_and_keeps_to_the_kernels_syntax() {
    let items = vec![slot(8, integer(16, true)), slot(10, integer(16, true))];
    let members = [
        ("next", slot(0, Shape::Pointer)),
        ("at", slot(8, Shape::List { items, count: Count::Fixed(2) })),
        ("tag", slot(12, Shape::String { size: 4, max: 256 })),
    ];
    let shape = Shape::Struct(members.map(|(name, slot)| Field { name: name.into(), slot }).into());
    assert_eq!(
        spelled(Features::ALL, copy(), shape.clone()),
        "v_next=+32(%di):x64 v_at=+40(%di):s16[2] v_tag=+44(%di):string"
    );
    let small_records = Features { large_records: false, chars: false, ..Features::ALL };
    assert!(spelled(small_records, copy(), shape.clone()).ends_with(" v_tag=+44(%di):u8[4]"));
    let oldest = Features::from_readme("");
    assert!(spelled(oldest, copy(), shape.clone()).contains("would overflow"));
    assert_eq!(
        spelled(Features { large_records: true, ..oldest }, copy(), shape),
        "v_next=+32(%di):u64 v_at_0=+40(%di):s16 v_at_1=+42(%di):s16 v_tag=+44(%di):string"
    );
}
