//! Several recordings in one report.

use probe_common::aggregate::{Kind, Measure};

use super::*;
use crate::Value;

/// The value of one field.
struct Field(&'static str);

impl Formula for Field {
    fn text(&self) -> &str {
        self.0
    }

    fn check(&self, fields: &Fields<'_>) -> Result<()> {
        if fields.has(self.0) { Ok(()) } else { Err(fields.lacks(self.0)) }
    }

    fn value(&self, lookup: Lookup<'_>) -> Value<'static> {
        lookup(self.0).unwrap_or(Value::Unknown)
    }
}

const LINEAR: Kind = Kind::LinearHist { min: -50, max: 50, step: 7 };

fn tables(kinds: &[Kind], key: &'static str) -> Request {
    let table = |kind: &Kind| TableRequest {
        name: kind.name().to_owned(),
        kind: *kind,
        input: (*kind != Kind::Count).then(|| Box::new(Field("n")) as _),
    };
    let keys = vec![(key.to_owned(), Box::new(Field(key)) as _)];
    Request { tables: kinds.iter().map(table).collect(), keys, ..by("", Format::Json) }
}

/// Each event has its time, a key `k` and a number `n`. One hit is lost.
fn machine(host: &str, offset: i64, events: &[(u64, u8, i64)]) -> String {
    let start = json!({"type": "start", "schema": 1, "host": host, "realtime_offset": offset});
    let values = json!([{"name": "n", "expr": "$latency", "shape": "integer"}, {"name": "k"}]);
    let sites = json!({"type": "sites", "sites": [{"id": 3, "probe": "f", "values": values}]});
    let event = |(time, k, n): &(u64, u8, i64)| json!({"type": "event", "time": time, "pid": 7, "tid": 7, "site": 3, "probe": "f", "values": {"k": k, "n": n}});
    let summary =
        json!({"type": "summary", "reason": "command", "events": events.len(), "lost": 1});
    let records = [start, sites].into_iter().chain(events.iter().map(event)).chain([summary]);
    records.map(|record| format!("{record}\n")).collect()
}

fn merged(recordings: &[String], request: &Request) -> (String, String) {
    let (inputs, mut out) = (recordings.iter().map(|it| input(it.as_bytes())), Vec::new());
    let warnings = report(inputs.collect(), request, &mut out).unwrap();
    (String::from_utf8(out).unwrap(), warnings.join("\n"))
}

fn records(text: &str) -> Vec<Json> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn keys_are_bounded_and_the_rest_is_counted() {
    let events = Vec::from_iter((0..30).map(|n| (0, n % 10, 1)));
    let recordings = [machine("a", 0, &events), machine("b", 0, &events)];
    for request in [tables(&[Kind::Sum], "k"), by("k", Format::Json)] {
        let (text, warnings) = merged(&recordings, &Request { max_keys: Some(4), ..request });
        let table = &records(&text)[0];
        assert_eq!(table["rows"].as_array().unwrap().len(), 4);
        assert_eq!([&table["hits"], &table["dropped"], &table["lost"]], [62, 36, 2]);
        assert!(
            warnings.contains("36 hits dropped") && warnings.contains("2 hits lost"),
            "{warnings}"
        );
    }
}

#[test]
fn what_has_no_sum_keeps_its_rows() {
    let recording = [machine("a", 0, &[(0, 1, 5)])];
    let made = |kind| merged(&recording, &tables(&[kind], "k")).0;
    let other_steps = Kind::LinearHist { min: 0, max: 50, step: 10 };
    for parts in [[Kind::Quantiles; 2], [LINEAR, other_steps]] {
        let (text, warnings) = merged(&parts.map(made), &by("", Format::Json));
        assert_eq!(records(&text)[0]["rows"].as_array().unwrap().len(), 2);
        assert!(warnings.contains("can't be added up"), "{warnings}");
    }
}

fn any_events() -> impl Strategy<Value = Vec<(u64, u8, i64)>> {
    let number = (any::<i32>(), 0..32u32).prop_map(|(value, shift)| i64::from(value >> shift));
    prop::collection::vec((1000..2000u64, 0..3u8, number), 1..30).prop_map(|mut events| {
        events.sort_unstable();
        events
    })
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn events_come_in_the_order_of_the_wall_clock(a in any_events(), b in any_events(), offset in -900..900i64) {
        let recordings = [machine("a", 0, &a), machine("b", offset, &b)];
        let listing = Request { events: true, ..by("", Format::Json) };
        let (text, _) = merged(&recordings, &listing);
        let all = records(&text);
        let base = all[0]["realtime_offset"].as_i64().unwrap();
        let events = all.iter().filter(|it| it["type"] == "event");
        let found = events.map(|it| (it["time"].as_i64().unwrap() + base, it["host"].as_str().unwrap(), it["site"].as_u64().unwrap()));
        let mut want = Vec::from_iter(a.iter().map(|it| (it.0 as i64, "a", 0)));
        want.extend(b.iter().map(|it| (it.0 as i64 + offset, "b", 1)));
        want.sort_unstable();
        prop_assert_eq!(Vec::from_iter(found), want);
        // The listing is a recording itself, with the hosts and the losses.
        let request = tables(&[Kind::Sum], "host");
        prop_assert_eq!(merged(&[text], &request), merged(&recordings, &request));
    }

    #[test]
    fn merged_tables_equal_the_tables_of_merged_events(a in any_events(), b in any_events()) {
        let request = tables(&[Kind::Count, Kind::Sum, Kind::Stats, Kind::Hist, LINEAR], "k");
        let recordings = [machine("a", 0, &a), machine("b", 5, &b)];
        let parts = recordings.clone().map(|it| merged(&[it], &request).0);
        prop_assert_eq!(merged(&parts, &by("", Format::Json)).0, merged(&recordings, &request).0);
    }

    #[test]
    fn quantiles_are_those_of_a_live_table(events in any_events()) {
        let measure = Measure { is_real: false, ..Measure::real(Kind::Quantiles) };
        let mut cells = vec![0; measure.cells() as usize];
        events.iter().for_each(|(.., n)| measure.record(&mut cells, n.cast_unsigned()));
        let (text, _) = merged(&[machine("a", 0, &events)], &tables(&[Kind::Quantiles], "host"));
        prop_assert_eq!(&records(&text)[0]["rows"][0]["p90"], &json!(measure.quantile(&cells, 900)));
    }

    #[test]
    fn the_slices_of_a_track_nest(ends in prop::collection::vec((1000..1100u64, 0..60i64), 1..40)) {
        let events = Vec::from_iter(ends.iter().map(|(end, latency)| (*end, 0, *latency)));
        let recordings = [machine("a", 0, &events), machine("b", 0, &events)];
        let timeline: Json = serde_json::from_str(&merged(&recordings, &by("", Format::Timeline)).0).unwrap();
        let slices = timeline["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X");
        let nanoseconds = |micros: &Json| (micros.as_f64().unwrap() * 1000.0).round() as u64;
        let slices = Vec::from_iter(slices.map(|it| {
            let start = nanoseconds(&it["ts"]);
            ((&it["pid"], &it["tid"]), start, start + nanoseconds(&it["dur"]))
        }));
        prop_assert_eq!(slices.len(), 2 * ends.len());
        prop_assert_eq!(slices.iter().filter(|it| it.0.0 == 7).count(), ends.len());
        for (a, b) in slices.iter().flat_map(|a| slices.iter().map(move |b| (a, b))) {
            prop_assert!(!(a.0 == b.0 && a.1 < b.1 && b.1 < a.2 && a.2 < b.2), "{a:?} {b:?}");
        }
    }
}
