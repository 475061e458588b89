//! Whole runs against a back end that plays back what it is given.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;
use std::time::Duration;

use probe_backend::{Batch, Refusal, Scope, Work};
use probe_common::aggregate::{Home, Kind};
use probe_common::plan::{Counter, Side, Snapshot, TableId};
use probe_common::record::{Field, Layout, Purpose, Shape, Slot, StackForm};
use probe_common::script::Action;
use probe_testing::records::{FakeSymbolizer, aggregate, field, long, record, sites, slot, words};
use probe_testing::seeded;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

#[derive(Default)]
struct Playback {
    /// Each drain gives up to three, and each drain loses `lost_per_drain` more.
    records: VecDeque<Vec<u8>>,
    lost_per_drain: u64,
    hits: u64,
    lost: u64,
    table: Snapshot,
    stacks: Snapshot,
    sent: u64,
    unexplained: u64,
}

impl Backend for Playback {
    fn name(&self) -> &'static str {
        "playback"
    }

    fn add_sites(&mut self, _: &Plan) -> Result<Vec<Refusal>> {
        Ok(Vec::new())
    }

    fn set_scope(&mut self, _: Scope) -> Result<()> {
        Ok(())
    }

    fn scope(&self) -> &Scope {
        Box::leak(Box::default())
    }

    fn work(&mut self) -> Result<Work> {
        Ok(Work::default())
    }

    fn start(&mut self) -> Result<()> {
        Ok(())
    }

    fn drain(&mut self, batch: &mut Batch) -> Result<()> {
        for record in self.records.drain(..self.records.len().min(3)) {
            batch.push(&record);
            self.hits += 1;
            self.sent += 1;
        }
        self.hits += self.lost_per_drain;
        self.lost += self.lost_per_drain;
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.lost_per_drain = 0;
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        assert!(self.records.is_empty());
        Ok(())
    }

    fn rotate(&mut self, _: &[TableId]) -> Result<()> {
        Ok(())
    }

    fn take(&mut self, _: TableId, _: probe_common::plan::Reset) -> Result<Snapshot> {
        Ok(std::mem::take(&mut self.table))
    }

    fn read(&mut self, _: TableId) -> Result<Snapshot> {
        Ok(self.stacks.clone())
    }

    fn counter(&mut self, counter: Counter) -> Result<Option<u64>> {
        Ok(match counter {
            Counter::Hits => Some(self.hits),
            Counter::Lost => Some(self.lost),
            Counter::Missed => None,
            Counter::Sent => Some(self.sent),
            Counter::Unexplained => Some(self.unexplained),
            _ => Some(0),
        })
    }
}

const MAX_KEYS: u32 = 4;

fn run_to(
    file: &Path,
    plan: &Plan,
    options: Options,
    command: &[&str],
    backend: Result<Playback>,
) -> Result<u8> {
    let words: Vec<_> = command.iter().map(Into::into).collect();
    run(Run {
        plan,
        sites: sites(),
        options: &Options {
            format: probe_output::Format::of_file(file).unwrap_or_default(),
            file: Some(file.into()),
            ..options
        },
        command: (!words.is_empty()).then(|| HeldCommand::spawn(&words, false).unwrap()),
        listener: None,
        watched_pids: Vec::new(),
        max_keys: MAX_KEYS,
        open_backend: || Ok(Box::new(backend?) as Box<dyn Backend>),
        symbolizer: &mut FakeSymbolizer,
        paths: None,
        follower: None,
    })
}

/// The exit status, the records between the start and the summary, and the summary.
fn recorded(
    plan: &Plan,
    options: Options,
    command: &[&str],
    backend: Playback,
) -> (u8, Vec<Value>, Value) {
    let file = tempfile::NamedTempFile::with_suffix(".jsonl").unwrap();
    fs::write(&file, "an older and longer recording\n".repeat(999)).unwrap();
    let status = run_to(file.path(), plan, options, command, Ok(backend));
    let text = fs::read_to_string(&file).unwrap();
    let mut records: Vec<Value> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (start, summary) = (records.remove(0), records.pop().unwrap());
    assert_eq!(
        (&start["type"], &start["schema"], &start["sites"][0]["probe"]),
        (&json!("start"), &json!(1), &json!("hit"))
    );
    assert_eq!(summary["type"], "summary");
    (status.unwrap_or_else(|error| error.exit_status()), records, summary)
}

fn plan_with(purpose: Purpose, fields: Vec<Field>) -> Plan {
    Plan { layouts: vec![Layout { purpose, fields }], ..Plan::default() }
}

fn stream() -> Plan {
    plan_with(Purpose::Event, vec![field("n", slot(48, long()))])
}

fn events(count: u64) -> Playback {
    Playback { records: (0..count).map(|n| record(&words(&[n]))).collect(), ..Playback::default() }
}

fn at_once() -> Options {
    Options { duration: Some(Duration::ZERO), ..Options::default() }
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn a_command_ends_the_run_with_its_status() {
    for (command, want) in [(&["sh", "-c", "exit 7"][..], 7), (&["/no/such/program"], 127)] {
        let (status, records, summary) =
            recorded(&stream(), Options::default(), command, events(50));
        assert_eq!((status, records.len()), (want, 50));
        assert_eq!(
            (&summary["reason"], &summary["command_status"]),
            (&json!("command"), &json!(want))
        );
    }
}

#[test]
fn a_handler_ends_the_run_with_its_status() {
    let plan = plan_with(Purpose::Action(Action::Exit), vec![field("", slot(48, long()))]);
    let backend = Playback { records: [record(&words(&[3]))].into(), ..Playback::default() };
    let (status, _, summary) = recorded(&plan, Options::default(), &["sleep", "1000"], backend);
    assert_eq!(
        (status, &summary["reason"], &summary["command_status"]),
        (3, &json!("exit"), &Value::Null)
    );
}

#[test]
fn a_failed_attach_leaves_the_file_as_it_was() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("out");
    let fail =
        || run_to(&file, &stream(), at_once(), &[], Err(Error::system("refused"))).unwrap_err();
    assert_eq!((fail().message(), file.exists()), ("refused", false));
    fs::write(&file, "precious").unwrap();
    fail();
    assert_eq!(fs::read_to_string(&file).unwrap(), "precious");
}

#[test]
fn a_write_error_names_the_file() {
    let error = run_to("/dev/full".as_ref(), &stream(), at_once(), &[], Ok(events(1))).unwrap_err();
    assert!(error.exit_status() == 1 && error.message().contains("/dev/full"), "{error:?}");
}

#[test]
fn a_closed_pipe_ends_an_idle_run_quietly() {
    let directory = tempfile::tempdir().unwrap();
    let fifo = directory.path().join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| drop(fs::File::open(&fifo).unwrap()));
        assert_eq!(run_to(&fifo, &stream(), Options::default(), &[], Ok(events(0))).unwrap(), 0);
    });
}

#[test]
fn keys_that_read_alike_share_a_row() {
    let form = StackForm::Addresses(Side::Kernel);
    let stack =
        Shape::InternedStack { form, size: 16, table: TableId(1), view: Default::default() };
    let fields = vec![field("caller", slot(8, Shape::Caller)), field("kstack", slot(24, stack))];
    let mut plan = plan_with(Purpose::Key, fields);
    plan.aggregates.push(aggregate("count", Kind::Count, &["caller"], Home::Table(TableId(0))));
    plan.tables.push(plan.aggregates[0].measure().unwrap().table("count".into(), 32, 9));
    let row = |address, stack, count| (words(&[0, address, 41, stack]), vec![count]);
    let rows = vec![row(0x310, 77, 2), row(0x320, 77, 3), row(0x400, 78, 1), row(0x500, 77, 0)];
    let backend = Playback {
        table: Snapshot { rows, dropped: 10, unreadable: 20 },
        stacks: Snapshot {
            rows: vec![(words(&[77]), vec![0, 8, 0, 0x100, 0])],
            ..Snapshot::default()
        },
        hits: 136,
        lost: 100,
        ..Playback::default()
    };
    let (_, tables, summary) = recorded(&plan, at_once(), &[], backend);
    let [merged, stackless] = &tables[0]["rows"].as_array().unwrap()[..] else {
        panic!("{tables:?}")
    };
    assert_eq!(
        (&merged["key"], &merged["count"], &merged["kstack"][0]["function"]),
        (&json!(["f3"]), &json!(5), &json!("f1"))
    );
    assert_eq!(stackless["key_status"], json!({"kstack": "truncated"}));
    assert_eq!(
        [&tables[0]["hits"], &summary["hits"], &summary["events"]].map(number),
        [136, 136, 0]
    );
}

#[test]
fn a_back_end_that_miscounts_is_found_out() {
    let unexplained =
        |plan: &Plan, backend| recorded(plan, at_once(), &[], backend).2["unexplained"].clone();
    assert_eq!(unexplained(&stream(), events(5)), 0);
    let drops_records = || Playback { hits: 2, sent: 2, ..events(5) };
    assert_eq!(unexplained(&stream(), drops_records()), 2);
    let script = plan_with(Purpose::Action(Action::Exit), vec![field("", slot(48, long()))]);
    assert_eq!(unexplained(&script, drops_records()), 2);
    assert_eq!(unexplained(&stream(), Playback { unexplained: 3, ..events(5) }), 3);
    assert_eq!(unexplained(&stream(), Playback { hits: 4, lost: 5, ..events(5) }), -1);

    let mut plan = plan_with(Purpose::Key, Vec::new());
    plan.aggregates.push(aggregate("count", Kind::Count, &[], Home::Table(TableId(0))));
    plan.tables.push(plan.aggregates[0].measure().unwrap().table("count".into(), 0, 1));
    let table = Snapshot { rows: vec![(Vec::new(), vec![6])], ..Snapshot::default() };
    let (_, tables, summary) =
        recorded(&plan, at_once(), &[], Playback { hits: 7, table, ..Playback::default() });
    assert_eq!([&tables[0]["hits"], &summary["unexplained"]].map(number), [7, 1]);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_streams_books_balance(count in 1..40u64, limit in 1..40u64, lost in 0..9u64, damaged in 0..3u64) {
        let (limit, mut backend) = (limit.min(count), Playback { hits: lost, lost, ..events(count) });
        (0..damaged).for_each(|_| backend.records.push_front(vec![0; 9]));
        let options = Options { max_events: Some(limit), ..Options::default() };
        let (_, records, summary) = recorded(&stream(), options, &[], backend);
        prop_assert!(records.iter().map(|event| number(&event["values"]["n"])).eq(0..limit));
        let books = ["hits", "events", "lost", "discarded"].map(|name| number(&summary[name]));
        prop_assert_eq!(books, [count + lost + damaged, limit, lost + damaged, count - limit]);
        prop_assert_eq!(&summary["reason"], "count");
    }

    #[test]
    fn sampled_tables_balance_over_intervals(
        hits in prop::collection::vec((0..8u64, 0..100u64, 0..2u64), 0..60),
        lost_per_drain in 0..3u64,
        top in prop::option::of(1..4usize),
    ) {
        let input = Slot { offset: 56, status: Some(64), shape: long() };
        let mut plan = plan_with(Purpose::Sample { values: vec![None, Some(input)] }, vec![field("k", slot(48, long()))]);
        plan.aggregates = [Kind::Count, Kind::Hist].map(|kind| aggregate(kind.name(), kind, &["k"], Home::UserSpace)).into();
        let records = hits.iter().map(|hit| record(&words(&<[u64; 3]>::from(*hit)))).collect();
        let backend = Playback { records, lost_per_drain, ..Playback::default() };
        let [interval, duration] = [1, 8].map(|millis| Some(Duration::from_millis(millis)));
        let (_, tables, summary) = recorded(&plan, Options { interval, duration, top, ..Options::default() }, &[], backend);

        for table in &tables {
            let rows = table["rows"].as_array().unwrap();
            let parts = rows.iter().map(|row| &row["count"]).chain(["dropped", "unreadable", "lost", "omitted"].map(|name| &table[name]));
            prop_assert_eq!(parts.map(number).sum::<u64>(), number(&table["hits"]));
            prop_assert!(rows.len() <= top.unwrap_or(MAX_KEYS as usize));
        }
        let total = |kind: &str, name: &str| tables.iter().filter(|it| it["kind"] == kind).map(|it| number(&it[name])).sum::<u64>();
        let all = hits.len() as u64 + number(&summary["lost"]);
        prop_assert_eq!([total("count", "hits"), total("hist", "hits"), number(&summary["hits"])], [all; 3]);
        prop_assert_eq!(total("hist", "unreadable"), hits.iter().map(|hit| hit.2).sum::<u64>());
    }
}
