//! CSV, read back by the `csv` crate.

use expect_test::expect;
use probe_common::Status;
use probe_testing::seeded;
use proptest::prelude::*;

use crate::hostile_text::{is_inert, nasty_text};
use crate::{Event, Format, Gloss, Named, Screen, Value};

fn written(events: Vec<Vec<Named<'_>>>, comm: &str) -> String {
    let (mut printer, mut out) = (Format::Csv.printer(Screen::default(), 0), Vec::new());
    for values in events {
        let event = Event { probe: "f", comm: Some(comm.into()), values, ..Event::default() };
        printer.event(&mut out, &event);
    }
    assert_eq!(printer.finish(&mut out), None);
    String::from_utf8(out).unwrap()
}

fn cells(text: &str, delimiter: u8) -> Vec<Vec<String>> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).delimiter(delimiter);
    let row = |row: csv::Result<csv::StringRecord>| row.unwrap().iter().map(Into::into).collect();
    reader.from_reader(text.as_bytes()).records().map(row).collect()
}

#[test]
fn numbers_stay_numbers_and_nothing_is_left_out() {
    let text = |text: &'static str| Value::Text(text.into());
    let events = vec![
        vec![
            ("pid".into(), Value::Integer(-22, Gloss::Name("EINVAL".into()))),
            ("s".into(), text("-22")),
        ],
        vec![("pid".into(), Value::Double((-0.5f64).to_bits())), ("s".into(), text("a,\"b\"\n"))],
        vec![("pid".into(), Value::Absent(Status::Fault)), ("late".into(), text("x"))],
    ];
    expect![[r#"
        time,cpu,$pid,tid,uid,comm,probe,pid,s,notes
        1970-01-01T00:00:00.000000000Z,0,,,,sh,f,-22,'-22,
        1970-01-01T00:00:00.000000000Z,0,,,,sh,f,-0.5,"a,""b""\n",
        1970-01-01T00:00:00.000000000Z,0,,,,sh,f,,,"pid=<fault>, late=x"
    "#]]
    .assert_eq(&written(events, "sh"));
    assert_eq!(written(vec![], ""), "time,cpu,pid,tid,uid,comm,probe,notes\n");
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_text_starts_a_formula(start in r#"[-=+@＝ \t\r;,"'a]{0,6}"#, rest in nasty_text()) {
        let text = start + &rest;
        let value = || Value::Text(text.as_str().into());
        let (name, late) = (format!("{text}1"), format!("{text}2"));
        let events = vec![vec![(name.into(), value())], vec![(late.into(), Value::List(vec![value()]))]];
        let csv = written(events, &text);
        prop_assert!(is_inert(&csv));
        prop_assert_eq!(Vec::from_iter(cells(&csv, b',').iter().map(Vec::len)), [9; 3]);
        for cell in b",;\t".iter().flat_map(|delimiter| cells(&csv, *delimiter)).flatten() {
            prop_assert!(!cell.trim_start().starts_with(['=', '+', '-', '@', '＝']), "{cell} in {csv}");
        }
    }

    #[test]
    fn text_reads_back_but_for_its_mark(text in r#"[ -:<-~é]{0,12}"#) {
        let csv = written(vec![vec![("s".into(), Value::Text(text.as_str().into()))]], "sh");
        let cell = &cells(&csv, b',')[1][7];
        prop_assert_eq!(cell.strip_prefix('\'').unwrap_or(cell), &text);
    }
}
