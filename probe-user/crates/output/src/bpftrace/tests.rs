//! Formats, values and maps, from bytes to text.

use expect_test::expect;
use probe_common::Status;
use probe_common::aggregate::{Aggregate, Content, Home, Kind, Measure};
use probe_common::plan::{self, Plan, Side, Snapshot, TableId};
use probe_common::record::{Shape, Slot, StackForm};
use probe_common::script::{Convention, Rendering};
use probe_common::stack::{Frame, Stack};
use probe_testing::records::{aggregate, field, long, slot, words};
use probe_testing::seeded;
use proptest::prelude::*;

use super::*;
use crate::hostile_text::{is_inert, nasty_text};
use crate::tests::decoding;
use crate::{Decoder, Gloss, ReadTable, TableBuilder};

const STACKS: TableId = TableId(1);

/// The arguments of `print` after the map.
#[derive(Clone, Copy, Default)]
struct View {
    top: Option<usize>,
    divisor: Option<u64>,
}

fn script() -> Plan {
    Plan { convention: Convention::Bpftrace, ..Plan::default() }
}

fn spelled(decoder: &mut Decoder<'_>, read: ReadTable<'_>, slot: &Slot, bytes: &[u8]) -> String {
    Spelled(&decoder.values([slot].into_iter(), bytes, read).unwrap()[0]).to_string()
}

fn shown(shape: Shape, bytes: &[u8]) -> String {
    decoding(&script(), |decoder, read| spelled(decoder, read, &slot(0, shape), bytes)).0
}

fn int(number: i128) -> Value<'static> {
    Value::Integer(number, Gloss::None)
}

fn numbers(format: &str, numbers: &[i128]) -> String {
    printf(format, &numbers.iter().copied().map(int).collect::<Vec<_>>()).unwrap()
}

fn text(text: &str) -> Value<'static> {
    Value::Text(text.to_owned().into())
}

fn map_text(key: Slot, content: Content, rows: Vec<(Vec<u8>, Vec<u64>)>, view: View) -> String {
    let map = aggregate("@m", Kind::Count, &["0"], Home::Table(TableId(0)));
    let map = Aggregate { key: Some(vec![key]), content, ..map };
    let table = map.measure().map(|measure| measure.table("@m".into(), 16, 9));
    let plan =
        Plan { tables: vec![table.unwrap_or(plan::Table::plain("@m", 16, 1, 9))], ..script() };
    let (snapshot, mut builder) =
        (Snapshot { rows, ..Snapshot::default() }, TableBuilder::new(&map));
    decoding(&plan, |decoder, read| {
        builder.add_snapshot(usize::MAX, &snapshot, decoder, read).unwrap()
    });
    let (table, mut out) =
        (Table { divisor: view.divisor, ..builder.take(&plan, view.top) }, Vec::new());
    BpftraceText.tables(&mut out, &[table], Round::Requested { time: 0 });
    String::from_utf8(out).unwrap()
}

/// A map whose rows have these keys and have taken in these values.
fn measured(kind: Kind, figure: Figure, key: Slot, rows: &[(u64, &[i64])], view: View) -> String {
    let measure = Measure { kind, signed: true, is_real: false, sums_buckets: false };
    let row = |(key, values): &(u64, &[i64])| {
        let mut cells = vec![0; measure.cells() as usize];
        values.iter().for_each(|value| measure.record(&mut cells, value.cast_unsigned()));
        (words(&[*key, 0]), cells)
    };
    map_text(key, Content::Measured(measure, figure), rows.iter().map(row).collect(), view)
}

#[test]
fn integers_follow_c() {
    assert_eq!(
        numbers("%5d|%-5d|%05d|%+d|% d|%.3d", &[42, 42, -42, 1, 1, 5]),
        "   42|42   |-0042|+1| 1|005"
    );
    assert_eq!(
        numbers("%u %lx %hhd %hu", &[-1, -1, 200, -1]),
        "4294967295 ffffffffffffffff -56 65535"
    );
    assert_eq!(
        numbers("%#x %#06X %#o %p %c 100%%", &[255, 255, 8, 1 << 40, 65]),
        "0xff 0X00FF 010 0x10000000000 A 100%"
    );
    assert_eq!(numbers("%d %ld", &[0xffff_ffff, i64::MIN.into()]), "-1 -9223372036854775808");
}

#[test]
fn an_absent_value_shows_in_any_conversion() {
    let absent = vec![Value::Absent(Status::Fault); 4];
    assert_eq!(printf("%08d|%.2s|%c|%rx", &absent).unwrap(), " <fault>|<fault>|<fault>|<fault>");
}

#[test]
fn only_the_format_may_steer_a_terminal() {
    let printed = printf("\x1b[1m%s%c", &[text("a\x1b[2J\r\tb\n"), int(27)]).unwrap();
    assert_eq!(printed, "\x1b[1ma\\u{1b}[2J\\r\tb\n\\u{1b}");
    assert_eq!(Spelled(&Value::Tuple(vec![text("a\nb")])).to_string(), "(a\\nb)");
}

#[test]
fn strings_and_buffers_take_widths_and_variants() {
    let strings = [text("naïve"), text("ab"), text("long").truncated_if(true)];
    assert_eq!(printf("%-5.3s|%4s|%s", &strings).unwrap(), "naï  |  ab|long..");
    let buffers = vec![Value::Bytes(b"ab\n".into()); 3];
    assert_eq!(printf("%r|%rx|%rh", &buffers).unwrap(), r"ab\x0a|\x61\x62\x0a|61 62 0a");
}

#[test]
fn a_join_ends_at_the_null() {
    let list = |last| Value::List(vec![text("ls"), text("-l"), last, text("x")]);
    assert_eq!(joined(&list(Value::Absent(Status::Null)), " "), "ls -l");
    assert_eq!(joined(&list(Value::Absent(Status::Fault)), ","), "ls,-l,<fault>");
    assert_eq!(joined(&list(text("a")).truncated_if(true), " "), "ls -l a x ..");
}

#[test]
fn user_space_renders_what_handlers_cannot() {
    let rendered = |rendering, bytes: &[u64]| shown(Shape::Rendered(rendering), &words(bytes));
    assert_eq!(rendered(Rendering::Inet, &[4, 0x0100_007f, 0]), "127.0.0.1");
    assert_eq!(rendered(Rendering::Inet, &[16, 0, 1 << 56]), "::1");
    assert_eq!(rendered(Rendering::Inet, &[0, 0, 0]), "<undefined>");
    assert_eq!(rendered(Rendering::MacAddress, &[0x0a0b]), "0B:0A:00:00:00:00");
    assert_eq!(
        shown(Shape::Bytes { max: 2, count: probe_common::record::Count::Fixed(3) }, b"a\0c"),
        r"a\x00.."
    );
    assert_eq!(rendered(Rendering::ErrorText, &[2]), "No such file or directory");
    assert_eq!(rendered(Rendering::SyscallName, &[libc::SYS_write as u64]), "write");
    assert_eq!(rendered(Rendering::SignalName, &[9]), "Killed");
    assert_eq!(rendered(Rendering::UserName, &[0]), "root");
    assert_eq!(rendered(Rendering::UserName, &[]), "<fault>");
    let time = Rendering::Time { format: "%H:%M:%S.%f %%f %x %!".into() };
    assert_eq!(rendered(time, &[62_000_045_678]), "01:01:02.000045 %f 01/01/70 %!");
}

#[test]
fn tuples_and_structs_differ() {
    let pair = |first, second| {
        let members = vec![field(first, slot(0, long())), field(second, slot(8, Shape::Pointer))];
        shown(Shape::Struct(members), &words(&[1, 16]))
    };
    assert_eq!(pair("0", "1"), "(1, 0x10)");
    assert_eq!(pair("len", "next"), "{ .len = 1, .next = 0x10 }");
}

#[test]
fn the_stacks_are_read_once_for_all_misses() {
    let form = StackForm::Addresses(Side::Kernel);
    let stack =
        slot(0, Shape::InternedStack { form, size: 64, table: STACKS, view: Default::default() });
    let (texts, reads) = decoding(&script(), |decoder, read| {
        let texts = [7, 8].map(|id| spelled(decoder, read, &stack, &words(&[id])));
        decoder.sync();
        spelled(decoder, read, &stack, &words(&[7]));
        texts
    });
    assert_eq!(texts, ["\n        f2 (inlined)\n        f1\n", "\n        <truncated>\n"]);
    assert_eq!(reads, 1);
}

#[test]
fn rows_come_smallest_first_and_take_top_and_div() {
    let rows: [(u64, &[i64]); 3] = [(1, &[100, 101]), (2, &[-300]), (3, &[150])];
    let of = |kind, figure, view| measured(kind, figure, slot(0, long()), &rows, view);
    let all = View::default();
    assert_eq!(of(Kind::Sum, Figure::Sum, all), "@m[2]: -300\n@m[3]: 150\n@m[1]: 201\n");
    assert_eq!(of(Kind::Stats, Figure::Min, all), "@m[2]: -300\n@m[1]: 100\n@m[3]: 150\n");
    let view = View { top: Some(2), divisor: Some(10) };
    assert_eq!(of(Kind::Stats, Figure::Avg, view), "@m[1]: 10\n@m[3]: 15\n");
    let stats = of(Kind::Stats, Figure::Stats, View { top: Some(1), divisor: None });
    assert_eq!(stats, "@m[3]: { .count = 1, .average = 150, .total = 150 }\n");
}

#[test]
fn keys_that_read_alike_share_a_row() {
    let rows: [(u64, &[i64]); 3] = [(0x100, &[5]), (0x108, &[9]), (0x300, &[7])];
    let text = measured(Kind::Stats, Figure::Max, slot(0, Shape::Symbol), &rows, View::default());
    assert_eq!(text, "@m[f3]: 7\n@m[f1]: 9\n");
}

#[test]
fn enumerators_sort_by_number_and_quantiles_have_a_text() {
    let names = [(1, "ZERO".into()), (2, "ALL".into())].into();
    let key = slot(0, Shape::Enum(probe_common::record::Bits::whole(8, false), names));
    let text =
        measured(Kind::Quantiles, Figure::Buckets, key, &[(2, &[5]), (1, &[9])], View::default());
    expect![[r"
        @m[ZERO]: { .p50 = 9, .p90 = 9, .p99 = 9, .p999 = 9 }
        @m[ALL]: { .p50 = 5, .p90 = 5, .p99 = 5, .p999 = 5 }
    "]]
    .assert_eq(&text);
}

#[test]
fn histograms_have_bars() {
    let of = |kind, rows| measured(kind, Figure::Buckets, slot(0, long()), rows, View::default());
    let powers = of(Kind::Hist, &[(1, &[-5, 3, 3]), (2, &[600, 1024])]);
    let steps = of(Kind::LinearHist { min: 0, max: 2048, step: 1024 }, &[(3, &[-1, 5000])]);
    expect![[r"
        @m[2]:
        [512, 1K)              1 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@|
        [1K, 2K)               1 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@|

        @m[1]:
        (..., 0)               1 |@@@@@@@@@@@@@@@@@@@@@@@@@@                          |
        [0]                    0 |                                                    |
        [1]                    0 |                                                    |
        [2, 4)                 2 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@|

        @m[3]:
        (..., 0)               1 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@|
        [0, 1K)                0 |                                                    |
        [1K, 2K)               0 |                                                    |
        [2K, ...)              1 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@|

    "]]
    .assert_eq(&(powers + &steps));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_argument_gets_an_escape_through(
        format in "(%[-+ #0]{0,2}[0-9]{0,2}(\\.[0-9]?)?(hh|h|l|ll)?[diuoxXcspr]){2}",
        string in nasty_text(),
        number: i64,
    ) {
        let printed = printf(&format, &[text(&string), int(number.into())]).unwrap();
        prop_assert!(is_inert(&printed), "{printed:?}");
    }

    #[test]
    fn no_part_of_a_value_gets_an_escape_through(nasty in nasty_text()) {
        let frame = Frame { function: Some(nasty.clone()), ..Frame::default() };
        let parts = vec![
            text(&nasty).truncated_if(true),
            Value::Enumerator(1, nasty.clone().into()),
            Value::Bytes(nasty.as_bytes().into()),
            Value::Struct(vec![(nasty.clone().into(), text(&nasty))]),
            Value::Stack(Stack { frames: vec![frame.into()], ..Stack::default() }),
        ];
        let list = Value::List(parts.clone());
        for printed in [printf("%s%s%r%s%s", &parts).unwrap(), joined(&list, " "), Spelled(&list).to_string()] {
            prop_assert!(is_inert(&printed), "{printed:?}");
        }
    }

    #[test]
    fn a_key_stays_on_its_row(nasty in nasty_text()) {
        let size = nasty.len() as u32;
        let key = slot(0, Shape::String { size, max: size });
        let rows = vec![(nasty.into(), vec![1])];
        let text = map_text(key, Content::Plain(slot(0, long())), rows, View::default());
        prop_assert!(is_inert(&text) && text.lines().count() == 1, "{text:?}");
    }
}
