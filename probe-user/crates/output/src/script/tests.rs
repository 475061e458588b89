//! Formats, values and maps, from bytes to text.

use expect_test::expect;
use jiff::tz::TimeZone;
use probe_common::Status;
use probe_common::aggregate::{Kind, Measure};
use probe_common::plan::{Plan, Side, Snapshot, TableId};
use probe_common::record::{Shape, Slot, StackForm};
use probe_common::script::{Content, Figure, Map, Rendering};
use probe_common::stack::{Frame, Stack};
use probe_testing::records::{FakeSymbolizer, field, long, slot, words};
use probe_testing::seeded;
use proptest::prelude::*;

use super::*;
use crate::hostile_text::{is_inert, nasty_text};

const STACKS: TableId = TableId(1);

/// Also tells how often the table of stacks was read. It has one, under the key 7.
fn reading<T>(plan: &Plan, read: impl FnOnce(&mut Reader<'_>) -> T) -> (T, usize) {
    let mut reads = 0;
    let outcome = read(&mut Reader {
        plan,
        symbolizer: &mut FakeSymbolizer,
        renderer: &mut Renderer::new(TimeZone::UTC, 3_600_000_000_000),
        cache: &mut StackCache::default(),
        read_table: &mut |_| {
            reads += 1;
            let rows = vec![(words(&[7]), vec![0, 16, 0x200, 0x100])];
            Ok(Snapshot { rows, ..Snapshot::default() })
        },
    });
    (outcome, reads)
}

fn shown(shape: Shape, bytes: &[u8]) -> String {
    reading(&Plan::default(), |reader| reader.datum(&slot(0, shape), bytes).unwrap().to_string()).0
}

fn numbers(format: &str, numbers: &[i128]) -> String {
    printf(format, &numbers.iter().copied().map(Datum::Integer).collect::<Vec<_>>()).unwrap()
}

fn text(text: &str) -> Datum {
    Datum::Text(text.into())
}

/// A map whose rows have these keys and have taken in these values.
fn measured(kind: Kind, figure: Figure, key: Slot, rows: &[(u64, &[i64])], view: View) -> String {
    let measure = Measure { kind, signed: true };
    let content = Content::Measured(measure, figure);
    let map = Map { name: "@m".into(), table: TableId(0), key: vec![key], content };
    let plan = Plan { tables: vec![measure.table("@m".into(), 16, 9)], ..Plan::default() };
    let row = |(key, values): &(u64, &[i64])| {
        let mut cells = vec![0; measure.cells() as usize];
        values.iter().for_each(|value| measure.record(&mut cells, value.cast_unsigned()));
        (words(&[*key, 0]), cells)
    };
    let snapshot = Snapshot { rows: rows.iter().map(row).collect(), ..Snapshot::default() };
    reading(&plan, |reader| MapContent::read(&map, &snapshot, reader).unwrap().text(view)).0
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
    let absent = vec![Datum::Absent(Status::Fault); 4];
    assert_eq!(printf("%08d|%.2s|%c|%rx", &absent).unwrap(), " <fault>|<fault>|<fault>|<fault>");
}

#[test]
fn only_the_format_may_steer_a_terminal() {
    let printed = printf("\x1b[1m%s%c", &[text("a\x1b[2J\r\tb\n"), Datum::Integer(27)]).unwrap();
    assert_eq!(printed, "\x1b[1ma\\u{1b}[2J\\r\tb\n\\u{1b}");
    assert_eq!(Datum::Tuple(vec![text("a\nb")]).to_string(), "(a\\nb)");
}

#[test]
fn strings_and_buffers_take_widths_and_variants() {
    let strings = [text("naïve"), text("ab"), text("long").cut_if(true)];
    assert_eq!(printf("%-5.3s|%4s|%s", &strings).unwrap(), "naï  |  ab|long..");
    let buffers = vec![Datum::Buffer(b"ab\n".to_vec()); 3];
    assert_eq!(printf("%r|%rx|%rh", &buffers).unwrap(), r"ab\x0a|\x61\x62\x0a|61 62 0a");
}

#[test]
fn a_join_ends_at_the_null() {
    let list = |last| Datum::List(vec![text("ls"), text("-l"), last, text("x")]);
    assert_eq!(joined(&list(Datum::Absent(Status::Null)), " "), "ls -l");
    assert_eq!(joined(&list(Datum::Absent(Status::Fault)), ","), "ls,-l,<fault>");
    assert_eq!(joined(&list(text("a")).cut_if(true), " "), "ls -l a x ..");
}

#[test]
fn user_space_renders_what_handlers_cannot() {
    let rendered = |rendering, bytes: &[u64]| shown(Shape::Rendered(rendering), &words(bytes));
    assert_eq!(rendered(Rendering::Inet, &[4, 0x0100_007f, 0]), "127.0.0.1");
    assert_eq!(rendered(Rendering::Inet, &[16, 0, 1 << 56]), "::1");
    assert_eq!(rendered(Rendering::Inet, &[0, 0, 0]), "<undefined>");
    assert_eq!(rendered(Rendering::MacAddress, &[0x0a0b]), "0B:0A:00:00:00:00");
    assert_eq!(rendered(Rendering::Buffer { size: 2 }, &[3, 0x63_0061]), r"a\x00..");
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
    let stack = slot(0, Shape::InternedStack { form, size: 64, table: STACKS });
    let (texts, reads) = reading(&Plan::default(), |reader| {
        let mut read = |id| reader.datum(&stack, &words(&[id])).unwrap().to_string();
        let texts = [read(7), read(8)];
        reader.cache.age();
        reader.datum(&stack, &words(&[7])).unwrap();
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
        let printed = printf(&format, &[text(&string), Datum::Integer(number.into())]).unwrap();
        prop_assert!(is_inert(&printed), "{printed:?}");
    }

    #[test]
    fn no_part_of_a_value_gets_an_escape_through(nasty in nasty_text()) {
        let frame = Frame { function: Some(nasty.clone()), ..Frame::default() };
        let parts = vec![
            text(&nasty).cut_if(true),
            Datum::Enumerator(1, nasty.clone()),
            Datum::Buffer(nasty.clone().into()),
            Datum::Struct(vec![(nasty.clone(), text(&nasty))]),
            Datum::Stack(Stack { frames: vec![frame.into()], status: None }),
        ];
        let list = Datum::List(parts.clone());
        for printed in [printf("%s%s%r%s%s", &parts).unwrap(), joined(&list, " "), list.to_string()] {
            prop_assert!(is_inert(&printed), "{printed:?}");
        }
    }

    #[test]
    fn a_key_stays_on_its_row(nasty in nasty_text()) {
        let size = nasty.len() as u32;
        let key = vec![slot(0, Shape::String { size, max: size })];
        let content = Content::Plain(slot(0, long()));
        let map = Map { name: "@m".into(), table: TableId(0), key, content };
        let table = Measure { kind: Kind::Count, signed: true }.table("@m".into(), size, 1);
        let plan = Plan { tables: vec![table], ..Plan::default() };
        let snapshot = Snapshot { rows: vec![(nasty.into(), vec![1])], ..Snapshot::default() };
        let (content, _) = reading(&plan, |reader| MapContent::read(&map, &snapshot, reader));
        let text = content.unwrap().text(View::default());
        prop_assert!(is_inert(&text) && text.lines().count() == 1, "{text:?}");
    }
}
