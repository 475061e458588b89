//! Folded stacks and flame graphs.

use std::rc::Rc;

use expect_test::expect;
use probe_common::Status;
use probe_common::aggregate::Kind;
use probe_common::stack::{Frame, Stack};
use probe_testing::seeded;
use proptest::prelude::*;

use crate::hostile_text::{is_inert, nasty_text};
use crate::{Figures, Format, Key, Round, Row, Screen, Stacks, Table, Value};

/// Innermost first. `~` marks an inlined frame, and a path is a module without a function.
fn stack(names: &[&str]) -> Option<Stack> {
    let frame = |name: &&str| Frame {
        function: (!name.starts_with('/')).then(|| name.trim_start_matches('~').to_owned()),
        module: name.starts_with('/').then(|| (*name).to_owned()),
        inlined: name.starts_with('~'),
        ..Frame::default()
    };
    Some(Stack { frames: names.iter().map(frame).map(Rc::new).collect(), ..Stack::default() })
}

fn row(comm: &str, user: &[&str], kernel: &[&str], count: u64) -> Row {
    let stacks = Stacks { user: stack(user), kernel: stack(kernel) };
    let key = Key { values: vec![Value::Text(comm.to_owned().into())], stacks };
    Row { key, count, figures: Figures::None }
}

fn table(kind: Kind, rows: Vec<Row>) -> Table {
    let (name, by) = (kind.name().to_owned(), vec!["comm".to_owned()]);
    Table { name, kind: Some(kind), by, rows, ..Table::default() }
}

fn drawn(format: Format, rounds: &[&[Table]]) -> (String, Option<String>) {
    let (mut printer, mut out) = (format.printer(Screen::default(), 0), Vec::new());
    for tables in rounds {
        printer.tables(&mut out, tables, Round::Interval { time: 0 });
    }
    let warning = printer.finish(&mut out);
    (String::from_utf8(out).unwrap(), warning)
}

/// Each frame's depth, start, end and name.
fn frames(svg: &str) -> Vec<(u64, u64, u64, String)> {
    let document = roxmltree::Document::parse(svg).unwrap();
    let frame = |node: roxmltree::Node<'_, '_>| {
        let number = |name| node.attribute(name)?.parse().ok();
        let name = node.last_element_child()?.text()?.to_owned();
        Some((number("data-depth")?, number("data-start")?, number("data-end")?, name))
    };
    document.descendants().filter_map(frame).collect()
}

#[test]
fn folded_lines_merge_over_intervals() {
    let mut cut = row("sh", &["deep"], &[], 1);
    cut.key.stacks.user.as_mut().unwrap().status = Some(Status::Truncated);
    let rows = vec![
        row("curl", &["~send", "main", "/lib/libc.so.6"], &["tcp", "sys"], 3),
        row("curl", &["send", "main", "/lib/libc.so.6"], &["tcp", "sys"], 2),
        row("a;b\n", &["f<[u8; 4]>", ""], &[], 1),
        row("idle", &[], &[], 4),
        cut,
    ];
    let round = [table(Kind::Count, rows)];
    expect![[r#"
        "a:b\n";[unknown];f<[u8: 4]> 2
        curl;[libc.so.6];main;send;sys;tcp 10
        idle;[unknown] 8
        sh;[truncated];deep 2
    "#]]
    .assert_eq(&drawn(Format::Folded, &[&[table(Kind::Count, vec![])], &round, &round]).0);
}

#[test]
fn a_sum_is_the_weight_and_a_negative_one_is_reported() {
    let summed =
        |name, sum: i128| Row { figures: Figures::Sum(sum.into()), ..row("c", &[name], &[], 1) };
    let sums = table(Kind::Sum, vec![summed("up", 700), summed("down", -5), summed("flat", 0)]);
    let counts = table(Kind::Count, vec![row("c", &["up"], &[], 1)]);
    let (folded, warning) = drawn(Format::Folded, &[&[counts, sums]]);
    assert_eq!(folded, "c;up 700\n");
    assert!(warning.unwrap().starts_with("1 stack left out"));
}

#[test]
fn frames_span_what_they_call() {
    let rows = [(&["a"][..], 1), (&["b", "a"], 2), (&["b", "z"], 4)];
    let rows = rows.map(|(user, count)| row("c", user, &[], count));
    let (svg, _) = drawn(Format::Flamegraph, &[&[table(Kind::Count, rows.into())]]);
    let want = [
        (0, 0, 7, "all"),
        (1, 0, 7, "c"),
        (2, 0, 3, "a"),
        (3, 1, 3, "b"),
        (2, 3, 7, "z"),
        (3, 3, 7, "b"),
    ];
    assert_eq!(
        frames(&svg),
        want.map(|(depth, start, end, name)| (depth, start, end, name.into()))
    );
}

#[test]
fn a_graph_without_hits_says_so() {
    let (svg, _) = drawn(Format::Flamegraph, &[&[table(Kind::Count, vec![])]]);
    assert!(frames(&svg).is_empty() && svg.contains("no probe was hit"), "{svg}");
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn no_text_breaks_a_picture(
        hits in prop::collection::vec((nasty_text(), 1..100u64), 1..8),
    ) {
        let rows = hits.iter().map(|(text, count)| row(text, &[text], &[text], *count));
        let tables = [table(Kind::Count, rows.collect())];
        let mut total = 0;
        for line in drawn(Format::Folded, &[&tables]).0.lines() {
            let (path, weight) = line.rsplit_once(' ').unwrap();
            prop_assert_eq!(path.split(';').count(), 3);
            prop_assert!(is_inert(path) && !path.contains('\t'));
            total += weight.parse::<u64>().unwrap();
        }
        prop_assert_eq!(total, tables[0].hits());
        let frames = frames(&drawn(Format::Flamegraph, &[&tables]).0);
        for depth in 0..4 {
            let widths = frames.iter().filter(|it| it.0 == depth).map(|it| it.2 - it.1);
            prop_assert_eq!(widths.sum::<u64>(), total);
        }
    }
}
