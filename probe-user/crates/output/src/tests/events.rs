//! How each shape of value reads in an event.

use expect_test::expect;
use probe_common::Status;
use probe_common::plan::{Plan, Side};
use probe_common::record::{Bits, Count, Field, Layout, Purpose, Shape, Slot, StackForm, Style};
use probe_testing::records::{field, long, record, slot, words};
use probe_testing::seeded;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{decoding, printed, text_printer};
use crate::hostile_text::{is_inert, nasty_text};
use crate::json::JsonLines;
use crate::{Event, Printer, Screen};

const INET: Shape = Shape::Rendered(probe_common::script::Rendering::Inet);

const BODY: u32 = 48;

/// The event as text and as JSON.
fn both(fields: Vec<Field>, body: &[u8]) -> (String, String) {
    let layouts = vec![Layout { purpose: Purpose::Event, fields }];
    let plan = Plan { layouts, labels: vec!["label".into()], ..Plan::default() };
    let bytes = record(body);
    let (both, _) = decoding(&plan, |decoder, read_table| {
        let mut event = Event::default();
        assert!(decoder.event(&plan.layouts[0], &bytes, &mut event, read_table).unwrap());
        let print = |printer: &mut dyn Printer, out: &mut Vec<u8>| printer.event(out, &event);
        (printed(text_printer(Screen::default()), print), printed(JsonLines, print))
    });
    both
}

/// One value's text, its JSON, and the event's statuses.
fn read(shape: Shape, body: &[u8]) -> (String, Value, Value) {
    let (text, json) = both(vec![field("v", slot(BODY, shape))], body);
    let json: Value = serde_json::from_str(&json).unwrap();
    let text = text.trim_end().split_once(" v=").unwrap().1;
    (text.to_owned(), json["values"]["v"].clone(), json["status"].clone())
}

#[track_caller]
fn check(shape: Shape, body: &[u8], text: &str, json: Value) {
    assert_eq!(read(shape, body), (text.to_owned(), json, Value::Null));
}

#[track_caller]
fn check_cut(shape: Shape, body: &[u8], text: &str, json: Value) {
    assert_eq!(read(shape, body), (text.to_owned(), json, json!({"v": "truncated"})));
}

fn int(count: u8, signed: bool, style: Style) -> Shape {
    Shape::Integer(Bits::whole(count, signed), style)
}

#[test]
fn integers() {
    let names: probe_common::record::Names = [(1, "OPEN".into()), (u64::MAX, "BAD".into())].into();
    check(int(64, false, Style::Decimal), &[255; 8], "18446744073709551615", json!(u64::MAX));
    check(int(8, true, Style::Errno), &[234], "-22 (EINVAL)", json!(-22));
    check(int(16, true, Style::Hex), &[254, 255], "0xfffe", json!("0xfffe"));
    check(int(8, true, Style::Char), b"\n", r"10 ('\n')", json!(10));
    check(int(32, false, Style::Duration), &[0, 0, 1, 0], "65.5us", json!(65536));
    check(int(8, false, Style::Named(names.clone())), &[1], "1 (OPEN)", json!(1));
    check(Shape::Enum(Bits::whole(8, true), names.clone()), &[255], "BAD", json!("BAD"));
    check(Shape::Enum(Bits::whole(8, true), names), &[9], "9", json!(9));
    check(Shape::Bool(Bits { shift: 3, count: 1, signed: false }), &[8], "true", json!(true));
}

#[test]
fn floats_and_addresses() {
    check(Shape::Float { size: 4 }, &0.1f32.to_le_bytes(), "0.1", json!(0.1));
    check(Shape::Float { size: 8 }, &f64::NEG_INFINITY.to_le_bytes(), "-inf", json!("-inf"));
    check(Shape::Float { size: 10 }, &words(&[0xa << 60, 0xc000]), "-2.5", json!(-2.5));
    check(Shape::Symbol, &words(&[0x300, 41]), "f3", json!("f3"));
    check(Shape::Symbol, &words(&[0x5000, 41]), "0x5000", json!("0x5000"));
    check(Shape::Symbol, &words(&[0, 41]), "0x0", json!("0x0"));
    check(INET, &words(&[4, 0x0100_007f, 0]), "127.0.0.1", json!("127.0.0.1"));
    check(Shape::Label, &[0; 4], "label", json!("label"));
}

#[test]
fn strings_and_bytes() {
    let string = |max| Shape::String { size: max + 1, max };
    check(string(4), b"ab\0cd", r#""ab""#, json!("ab"));
    check(string(4), b"\x1b\"\\\n\0", r#""\u{1b}\"\\\n""#, json!("\x1b\"\\\n"));
    check_cut(string(2), "aé".as_bytes(), r#""a\xc3"..."#, json!("a\u{fffd}"));
    check_cut(Shape::Bytes { max: 2, count: Count::Fixed(3) }, &[1, 255], "01ff...", json!("01ff"));
}

#[test]
fn statuses_go_by_path() {
    let guarded = |status| Slot { offset: BODY, status: Some(BODY + 8 + status), shape: long() };
    let list = Shape::List { items: vec![guarded(0), guarded(1)], count: Count::Leading };
    let members = vec![
        field("gone", slot(0, Shape::Absent(Status::OptimizedOut))),
        field("argv", slot(BODY, list)),
    ];
    let body = words(&[3, u64::from(Status::Null.code()) << 8]);
    let (text, json) = both(vec![field("it", slot(BODY, Shape::Struct(members)))], &body);
    expect![[r#"
        01:02:03.000045 app                  41 hit it={gone=<optimized_out>, argv=[3, <null>]...}
        {"type":"event","time":3723000045678,"cpu":1,"pid":41,"tid":42,"uid":null,"comm":"app","probe":"hit","site":0,"values":{"it":{"gone":null,"argv":[3,null]}},"status":{"it.gone":"optimized_out","it.argv":"truncated","it.argv[1]":"null"}}
    "#]].assert_eq(&(text + &json));
}

#[test]
fn no_status_lets_the_bytes_in_a_values_room_through() {
    for status in (1..=u8::MAX).filter_map(Status::from_code) {
        let value = Slot { offset: BODY, status: Some(BODY + 8), shape: long() };
        let (text, _) = both(vec![field("kstack", value)], &words(&[7, status.code().into()]));
        assert!(text.ends_with(&format!(" kstack=<{status}>\n")), "{text}");
    }
}

#[test]
fn an_absent_value_with_a_stacks_name_is_no_stack() {
    let (text, _) = both(vec![field("kstack", slot(0, Shape::Absent(Status::OptimizedOut)))], &[]);
    assert!(text.ends_with(" hit kstack=<optimized_out>\n"), "{text}");
}

#[test]
fn stacks_follow_their_event() {
    let stack = |side| Shape::Stack { form: StackForm::Addresses(side), size: 24 };
    // Their types say which is which, whatever their names.
    let fields = vec![
        field("ustack", slot(BODY, stack(Side::Kernel))),
        field("other", Slot { offset: BODY, status: Some(BODY + 48), shape: stack(Side::User) }),
    ];
    let (text, json) =
        both(fields, &words(&[0, 24, 0, 0x200, 0x100, 0x7000, Status::Null.code().into()]));
    expect![[r#"
        01:02:03.000045 app                  41 hit
                f2 at app.c:7 (inlined)
                f1 at app.c:7
                0x7000 in app
                <kstack: truncated>
                --
                <ustack: null>
    "#]]
    .assert_eq(&text);
    let json: Value = serde_json::from_str(&json).unwrap();
    let frame = json!({"address": "0x200", "function": "f2", "module": "app", "file": "app.c", "line": 7, "inlined": true});
    assert_eq!((&json["kstack"][0], json.get("ustack")), (&frame, Some(&Value::Null)));
    assert_eq!(json["status"], json!({"kstack": "truncated", "ustack": "null"}));
}

fn any_slot() -> impl Strategy<Value = Slot> {
    let bits = || {
        (any::<u8>(), any::<u8>(), any::<bool>()).prop_map(|(shift, count, signed)| Bits {
            shift,
            count,
            signed,
        })
    };
    let styles = vec![Style::Hex, Style::Char, Style::Errno, Style::Duration];
    let count = || prop_oneof![any::<u64>().prop_map(Count::Fixed), Just(Count::Leading)];
    let leaf = prop_oneof![
        (bits(), prop::sample::select(styles))
            .prop_map(|(bits, style)| Shape::Integer(bits, style)),
        (3..12u8).prop_map(|size| Shape::Float { size }),
        (0..40u32, 0..40u32).prop_map(|(size, max)| Shape::String { size, max }),
        (0..40u32, count()).prop_map(|(max, count)| Shape::Bytes { max, count }),
        (0..40u32).prop_map(|size| Shape::Stack { form: StackForm::UserState, size }),
        prop::sample::select(vec![Shape::Caller, Shape::Label, INET]),
    ];
    fn placed(shape: impl Strategy<Value = Shape>) -> impl Strategy<Value = Slot> {
        (40..99u32, prop::option::weighted(0.2, 0..120u32), shape)
            .prop_map(|(offset, status, shape)| Slot { offset, status, shape })
    }
    placed(leaf).prop_recursive(2, 8, 3, move |item| {
        let parts = (prop::collection::vec(item, 0..3), count());
        placed(parts.prop_map(|(items, count)| Shape::List { items, count }))
    })
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_bit_field_reads_back(number: i64, noise: u128, shift in 0..8u8, count in 1..=64u8) {
        let number = number >> (64 - count);
        let mask = ((1u128 << count) - 1) << shift;
        let body = (noise & !mask | (number as u128) << shift & mask).to_le_bytes();
        let shape = Shape::Integer(Bits { shift, count, signed: true }, Style::Decimal);
        prop_assert_eq!(read(shape, &body).1, json!(number));
    }

    #[test]
    fn any_text_stays_on_its_line_and_reads_back_from_json(nasty in nasty_text()) {
        let nasty = nasty.replace('\0', "");
        let size = nasty.len() as u32;
        let fields = vec![field(&nasty, slot(BODY, Shape::String { size, max: size }))];
        let (text, json) = both(fields, nasty.as_bytes());
        for line in [&text, &json] {
            prop_assert!(is_inert(line) && line.matches(['\n', '\t']).count() == 1, "{line:?}");
        }
        let json: Value = serde_json::from_str(&json).unwrap();
        prop_assert_eq!(&json["values"], &json!({&nasty: nasty}));
    }

    #[test]
    fn any_bytes_give_a_value_or_a_reason(value in any_slot(), stack in any_slot(), body in prop::collection::vec(any::<u8>(), 0..64)) {
        let (text, json) = both(vec![field("ustack", stack), field("v", value)], &body);
        prop_assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
        prop_assert!(text.lines().skip(1).all(|line| line.starts_with(' ')));
        let json: Value = serde_json::from_str(&json).unwrap();
        match json["values"].get("v") {
            Some(value) => prop_assert!(!value.is_null() || json["status"]["v"].is_string()),
            None => prop_assert!(json.get("ustack").is_some()),
        }
    }
}
