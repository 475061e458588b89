//! The page of metrics, read back by a parser of its own.

use std::collections::{BTreeMap, BTreeSet};

use expect_test::expect;
use probe_common::aggregate::{Aggregate, Content, Home, Kind, Measure};
use probe_common::plan::{Plan, Snapshot, TableId};
use probe_testing::records::{aggregate, long, slot, words};
use probe_testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

use super::decoding;
use crate::hostile_text::{is_inert, nasty_text};
use crate::metrics::{Exposition, RunCounts, Totals};
use crate::{Stacks, Value};

const KINDS: [Kind; 7] = [
    Kind::Count,
    Kind::Sum,
    Kind::Stats,
    Kind::Hist,
    Kind::FineHist { bits: 1 },
    Kind::LinearHist { min: -5, max: 20, step: 10 },
    Kind::Quantiles,
];

type Series = (String, BTreeMap<String, String>);

fn table(name: &str, kind: Kind, by: &[&str]) -> Aggregate {
    let measure = Measure { kind, signed: true, is_real: false, sums_buckets: true };
    let content = Content::Measured(measure, kind.figure());
    Aggregate { content, ..aggregate(name, kind, by, Home::UserSpace) }
}

fn page_of(plan: &Plan, totals: &[Totals<'_>]) -> String {
    Exposition::new("p", plan).page(totals, &RunCounts { hits: 0, losses: &BTreeMap::new() })
}

/// Each hit goes to each table, with its key in each part of the table's.
fn page(aggregates: Vec<Aggregate>, hits: &[(Value<'static>, u64)]) -> String {
    let plan = Plan { aggregates, ..Plan::default() };
    let mut all = Vec::from_iter(plan.aggregates.iter().map(Totals::new));
    for (totals, aggregate) in all.iter_mut().zip(&plan.aggregates) {
        let measure = aggregate.measure().unwrap();
        for (key, input) in hits {
            let key = vec![("".into(), key.clone()); aggregate.by.len()];
            measure
                .record(totals.rows.cells(measure, &key, &Stacks::default(), 99).unwrap(), *input);
        }
    }
    page_of(&plan, &all)
}

/// Panics on all that the format forbids.
fn parse(page: &str) -> BTreeMap<Series, f64> {
    let check_name = |name: &str| {
        assert!(name.starts_with(|c: char| c.is_ascii_alphabetic()), "{name}");
        assert!(name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_'), "{name}");
    };
    let (mut all, mut families, mut family) = (BTreeMap::new(), BTreeSet::new(), "");
    for line in page.lines().filter(|line| !line.starts_with("# HELP ")) {
        if let Some(rest) = line.strip_prefix("# TYPE ") {
            family = rest.split(' ').next().unwrap();
            assert!(families.insert(family), "{family} twice");
            continue;
        }
        let (name, mut rest) = line.split_at(line.find(['{', ' ']).unwrap());
        check_name(name);
        assert!(["", "_sum", "_count", "_bucket"].contains(&name.strip_prefix(family).unwrap()));
        let mut labels = BTreeMap::new();
        while rest.starts_with(['{', ',']) {
            let (label, quoted) = rest[1..].split_once("=\"").unwrap();
            let (mut chars, mut value) = (quoted.chars(), String::new());
            loop {
                value.push(match chars.next().unwrap() {
                    '"' => break,
                    '\\' => ['\\', '"', '\n'][r#"\"n"#.find(chars.next().unwrap()).unwrap()],
                    plain => plain,
                });
            }
            check_name(label);
            assert!(labels.insert(label.to_owned(), value).is_none(), "{label} twice");
            rest = chars.as_str();
        }
        let number = rest.trim_start_matches('}').strip_prefix(' ').unwrap().parse().unwrap();
        assert!(all.insert((name.to_owned(), labels), number).is_none(), "{line} twice");
    }
    all
}

fn total(series: &BTreeMap<Series, f64>, name: &str) -> f64 {
    series.iter().filter(|((own, _), _)| own == name).map(|(_, value)| value).sum()
}

fn any_key() -> impl Strategy<Value = Value<'static>> {
    let alike = vec![
        Value::RawText(vec![0xe9]),
        Value::Text(r"\xe9".into()),
        Value::Text("7".into()),
        Value::Integer(7, crate::Gloss::None),
        Value::Text(("é".repeat(600) + "a").into()),
        Value::Text(("é".repeat(600) + "b").into()),
    ];
    prop_oneof![
        nasty_text().prop_map(|text| Value::Text(text.into())),
        vec(any::<u8>(), 0..5).prop_map(Value::RawText),
        prop::sample::select(alike),
    ]
}

fn any_name() -> impl Strategy<Value = String> {
    let known = "(le|quantile|__name__|0|key0|a|a_2|A|a_sum|a_min|a_total|a_hist|trace_hits)";
    prop_oneof![1 => nasty_text(), 3 => known]
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn any_names_and_keys_give_a_valid_page(
        tables in vec((any_name(), prop::sample::select(&KINDS[..])), 1..6),
        by in vec(any_name(), 0..4),
        hits in vec((any_key(), any::<u64>()), 0..6),
    ) {
        let by = Vec::from_iter(by.iter().map(String::as_str));
        let mut all = vec![table("count", Kind::Count, &by)];
        all.extend(tables.iter().map(|(name, kind)| table(name, *kind, &by)));
        let page = page(all, &hits);
        prop_assert!(is_inert(&page));
        prop_assert_eq!(total(&parse(&page), "p_hits_total"), hits.len() as f64);
    }

    #[test]
    fn printable_text_reads_back(text in r#"[a-z"\\\n{},=# é]{1,12}"#) {
        let page = page(vec![table("count", Kind::Count, &["k"])], &[(Value::Text(text.clone().into()), 0)]);
        prop_assert_eq!(parse(&page)[&("p_hits_total".to_owned(), [("k".to_owned(), text)].into())], 1.0);
    }

    #[test]
    fn a_bucket_counts_the_inputs_up_to_its_bound(
        kind in prop::sample::select(&KINDS[3..6]),
        inputs in vec((any::<i64>(), 18..64u32).prop_map(|(bits, shift)| bits >> shift), 1..20),
        is_duration: bool,
    ) {
        let read = |inputs: &[i64]| {
            let hits = Vec::from_iter(inputs.iter().map(|it| (Value::Unknown, it.cast_unsigned())));
            parse(&page(vec![Aggregate { is_duration, ..table("v", kind, &[]) }], &hits))
        };
        let (series, (name, unit)) = (read(&inputs), if is_duration { ("p_v_seconds", 1e9) } else { ("p_v", 1.0) });
        prop_assert!(series.keys().eq(read(&[0]).keys()));
        for ((_, labels), count) in series.iter().filter(|((name, _), _)| name.ends_with("_bucket")) {
            let bound: f64 = labels["le"].parse().unwrap();
            prop_assert_eq!(*count, inputs.iter().filter(|it| **it as f64 / unit <= bound).count() as f64);
        }
        prop_assert_eq!(total(&series, &format!("{name}_sum")), inputs.iter().sum::<i64>() as f64 / unit);
        prop_assert_eq!(total(&series, &format!("{name}_count")), inputs.len() as f64);
    }

    /// Each step is a hit with a key, perhaps followed by a scrape or a reset.
    #[test]
    fn each_hit_counts_once_and_nothing_goes_back(steps in vec((0..6u64, 0..3u8), 0..40)) {
        let (key, home) = (Some(vec![slot(0, long())]), Home::Table(TableId::new(0)));
        let counts = Aggregate { key, home, ..table("count", Kind::Count, &["k"]) };
        let tables = vec![counts.measure().unwrap().table("t".into(), 8, 4)];
        let plan = Plan { aggregates: vec![counts], tables, ..Plan::default() };
        let mut totals = [Totals::new(&plan.aggregates[0])];
        let (mut held, mut last) = (BTreeMap::<u64, u64>::new(), BTreeMap::new());
        for (hits, (key, then)) in (1..).zip(steps) {
            *held.entry(key).or_default() += 1;
            let rows = held.iter().map(|(key, count)| (words(&[*key]), vec![*count])).collect();
            let snapshot = Snapshot { rows, ..Snapshot::default() };
            match then {
                0 => decoding(&plan, |decoder, read| totals[0].update(&snapshot, decoder, read)).0.unwrap(),
                1 => {
                    decoding(&plan, |decoder, read| totals[0].note_reset(&snapshot, decoder, read)).0.unwrap();
                    held.clear();
                }
                _ => continue,
            }
            let now = parse(&page_of(&plan, &totals));
            prop_assert!(last.iter().all(|(series, before)| now[series] >= *before));
            prop_assert!(now.keys().filter(|(name, _)| name == "p_hits_total").count() <= 4);
            prop_assert_eq!(total(&now, "p_hits_total") + total(&now, "p_trace_table_losses_total"), f64::from(hits));
            last = now;
        }
    }
}

#[test]
fn a_histogram_of_floats_has_true_bounds_and_no_sum() {
    let kind = Kind::LinearHist { min: 0, max: 2, step: 2 };
    let measure = Measure { sums_buckets: true, ..Measure::real(kind) };
    let content = Content::Measured(measure, kind.figure());
    let page =
        page(vec![Aggregate { content, ..table("lhist(v)", kind, &[]) }], &[(Value::Unknown, 1)]);
    let lines = Vec::from_iter(page.lines().filter(|line| line.starts_with("p_v")));
    expect![[r#"
        p_v_bucket{le="-5e-324"} 0
        p_v_bucket{le="1.9999999999999998"} 1
        p_v_bucket{le="+Inf"} 1
        p_v_count 1"#]]
    .assert_eq(&lines.join("\n"));
}
