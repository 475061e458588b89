//! The shapes that began in scripts, in each place that a value can have and in each format.

use expect_test::expect;
use probe_common::aggregate::{Aggregate, Home, Kind};
use probe_common::plan::{Plan, Side, Snapshot, TableId};
use probe_common::record::{Field, Layout, Purpose, Shape, StackForm};
use probe_common::script::{Convention, Rendering};
use probe_testing::records::{aggregate, field, long, record, slot, words};

use super::decoding;
use crate::report::{Request, report};
use crate::{Event, Format, Printer, Round, Screen, TableBuilder};

const FORMATS: [Format; 4] = [Format::Text, Format::Bpftrace, Format::Json, Format::Folded];
/// An errno, and the id of a stack.
const BODY: [u64; 2] = [2, 7];

fn fields(at: u32) -> Vec<Field> {
    let form = StackForm::Addresses(Side::Kernel);
    let stack = slot(
        at + 8,
        Shape::InternedStack { form, size: 64, table: TableId(1), view: Default::default() },
    );
    let pair = vec![field("0", slot(at, long())), field("1", stack.clone())];
    vec![
        field("why", slot(at, Shape::Rendered(Rendering::ErrorText))),
        field("from", stack),
        field("pair", slot(at, Shape::Struct(pair))),
    ]
}

fn in_each_format(print: impl Fn(&mut dyn Printer, &mut Vec<u8>)) -> [String; 4] {
    FORMATS.map(|format| {
        let (mut printer, mut out) = (format.printer(Screen::default(), 0), Vec::new());
        print(&mut *printer, &mut out);
        printer.finish(&mut out);
        String::from_utf8(out).unwrap()
    })
}

/// One row with the count 3 in each format.
fn table(plan: Plan, aggregate: &Aggregate, key: &[u64]) -> [String; 4] {
    let tables = vec![aggregate.measure().unwrap().table("t".into(), 24, 1)];
    let plan = Plan { tables, ..plan };
    let snapshot = Snapshot { rows: vec![(words(key), vec![3])], ..Snapshot::default() };
    let mut builder = TableBuilder::new(aggregate);
    decoding(&plan, |decoder, read| {
        builder.add_snapshot(usize::MAX, &snapshot, decoder, read).unwrap()
    });
    let tables = [builder.take(&plan, None)];
    in_each_format(|printer, out| printer.tables(out, &tables, Round::WholeRun))
}

#[test]
fn an_event_shows_them() {
    let layouts = vec![Layout { purpose: Purpose::Event, fields: fields(48) }];
    let (plan, bytes) = (Plan { layouts, ..Plan::default() }, record(&words(&BODY)));
    let ([text, bpftrace, json, folded], _) = decoding(&plan, |decoder, read_table| {
        let mut event = Event::default();
        assert!(decoder.event(&plan.layouts[0], &bytes, &mut event, read_table).unwrap());
        in_each_format(|printer, out| printer.event(out, &event))
    });
    // The time of day depends on the machine's time zone.
    let text = text.split_once(" hit ").unwrap().1;
    expect![[r#"
        why="No such file or directory" pair={0=2, 1=[f2 (inlined), f1]}
                f2 at app.c:7 (inlined)
                f1 at app.c:7
        hit: { .why = No such file or directory, .pair = { .0 = 2, .1 = 
                f2 (inlined)
                f1
         }, .kstack = 
                f2 (inlined)
                f1
         }
        {"type":"event","time":3723000045678,"cpu":1,"pid":41,"tid":42,"uid":null,"comm":"app","probe":"hit","site":0,"values":{"why":"No such file or directory","pair":{"0":2,"1":["f2 (inlined)","f1"]}},"kstack":[{"address":"0x200","function":"f2","module":"app","file":"app.c","line":7,"inlined":true},{"address":"0x100","function":"f1","module":"app","file":"app.c","line":7,"inlined":false}]}
        f1;f2 1
    "#]].assert_eq(&[text, &bpftrace, &json, &folded].concat());
}

#[test]
fn a_key_shows_them_and_a_report_reads_them_back() {
    let count = aggregate("count", Kind::Count, &["why", "from", "pair"], Home::Table(TableId(0)));
    let layouts = vec![Layout { purpose: Purpose::Key, fields: fields(8) }];
    let of_attach = table(Plan { layouts, ..Plan::default() }, &count, &[0, BODY[0], BODY[1]]);
    let key = Some(fields(0).into_iter().map(|field| field.slot).collect());
    let plan = Plan { convention: Convention::Bpftrace, ..Plan::default() };
    let of_script = table(plan, &Aggregate { name: "@m".into(), key, ..count }, &BODY);
    expect![[r#"

        count by why, pair
          why                          pair                         count
          "No such file or directory"  {0=2, 1=[f2 (inlined), f1]}      3
                f2 at app.c:7 (inlined)
                f1 at app.c:7


        count[No such file or directory, 
                f2 (inlined)
                f1
        , { .0 = 2, .1 = 
                f2 (inlined)
                f1
         }]: 3
        {"type":"aggregate","name":"count","kind":"count","by":["why","pair"],"hits":3,"dropped":0,"unreadable":0,"lost":0,"omitted":0,"rows":[{"key":["No such file or directory",{"0":2,"1":["f2 (inlined)","f1"]}],"count":3,"kstack":[{"address":"0x200","function":"f2","module":"app","file":"app.c","line":7,"inlined":true},{"address":"0x100","function":"f1","module":"app","file":"app.c","line":7,"inlined":false}]}]}
        "No such file or directory";{0=2, 1=[f2 (inlined), f1]};f1;f2 3

        @m by why, pair
          why                          pair                     count
          "No such file or directory"  [2, [f2 (inlined), f1]]      3
                f2 at app.c:7 (inlined)
                f1 at app.c:7


        @m[No such file or directory, 
                f2 (inlined)
                f1
        , (2, 
                f2 (inlined)
                f1
        )]: 3
        {"type":"aggregate","name":"@m","kind":"count","by":["why","pair"],"hits":3,"dropped":0,"unreadable":0,"lost":0,"omitted":0,"rows":[{"key":["No such file or directory",[2,["f2 (inlined)","f1"]]],"count":3,"kstack":[{"address":"0x200","function":"f2","module":"app","file":"app.c","line":7,"inlined":true},{"address":"0x100","function":"f1","module":"app","file":"app.c","line":7,"inlined":false}]}]}
        "No such file or directory";[2, [f2 (inlined), f1]];f1;f2 3
    "#]].assert_eq(&(of_attach.concat() + &of_script.concat()));

    for [_, _, json, _] in [of_attach, of_script] {
        let request = Request { format: Format::Json, ..Request::default() };
        let mut again = Vec::new();
        report(
            vec![crate::report::Input { name: "recording", reader: Box::new(json.as_bytes()) }],
            &request,
            &mut again,
        )
        .unwrap();
        assert_eq!(String::from_utf8(again).unwrap(), json);
    }
}
