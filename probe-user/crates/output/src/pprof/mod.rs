//! Stacks as a gzipped pprof profile. Each table is a sample type, and a row's key its labels.

mod messages;

use std::collections::BTreeSet;
use std::hash::Hash;
use std::io::Write;
use std::mem;
use std::rc::Rc;

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::{IndexMap, IndexSet};
use messages::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};
use probe_common::Status;
use probe_common::aggregate::{Figure, Kind};
use probe_common::stack::Frame;
use probe_host::error::{abridged, counted};
use probe_host::escape::printable;
use prost::Message;

use super::model::{Event, Round, Row, Stacks, Start, Table};
use super::value::{TRUNCATED, UNKNOWN, function_name};
use super::{Printer, text};

const COUNT: &str = "count";

/// An item's id is its place in its set, and is written into it only at the end.
#[derive(Default)]
pub(super) struct Pprof {
    strings: IndexSet<String>,
    modules: IndexSet<u64>,
    functions: IndexSet<Function>,
    locations: IndexSet<Location>,
    sample_types: IndexSet<ValueType>,
    default_sample_type: Option<u64>,
    /// The values of each sample, by sample type.
    samples: IndexMap<Sample, Vec<i64>>,
    comments: Vec<u64>,
    hits_not_shown: u64,
    /// The tables that the profile has less of than other formats.
    reduced: BTreeSet<String>,
}

fn id_in<T: Hash + Eq>(set: &mut IndexSet<T>, item: T) -> u64 {
    set.insert_full(item).0 as u64 + 1
}

impl Pprof {
    /// The string table starts with the empty string, which the set doesn't hold.
    fn string(&mut self, text: &str) -> u64 {
        if text.is_empty() { 0 } else { id_in(&mut self.strings, printable(text).into()) }
    }

    fn sample_type(&mut self, name: &str, unit: &str) -> usize {
        let sample_type = ValueType { name: self.string(name), unit: self.string(unit) };
        self.sample_types.insert_full(sample_type).0
    }

    fn line(&mut self, name: &str, file: Option<&str>, line: Option<u32>) -> Line {
        let (name, file) = (self.string(name), self.string(file.unwrap_or_default()));
        let function = id_in(&mut self.functions, Function { id: 0, name, file });
        Line { function, line: line.unwrap_or(0) }
    }

    /// The frames of one address: the inlined ones, then the function that they are in.
    fn location(&mut self, frames: &[Rc<Frame>]) -> u64 {
        let line = |it: &Rc<Frame>| self.line(&function_name(it), it.file.as_deref(), it.line);
        let lines = frames.iter().map(line).collect();
        let module = frames.last().and_then(|it| it.module.as_deref()).map(|it| self.string(it));
        let mapping = module.map_or(0, |name| id_in(&mut self.modules, name));
        let address = frames.last().and_then(|it| it.address).unwrap_or(0);
        id_in(&mut self.locations, Location { id: 0, mapping, address, lines })
    }

    /// A location that stands for frames which are missing.
    fn remark(&mut self, text: &str) -> u64 {
        let lines = vec![self.line(text, None, None)];
        id_in(&mut self.locations, Location { lines, ..Location::default() })
    }

    fn add(&mut self, stacks: &Stacks, labels: Vec<Label>, values: &[(usize, i128)]) {
        let mut locations = Vec::new();
        for (_, stack) in stacks.named() {
            let addresses = stack.frames.split_inclusive(|frame| !frame.inlined);
            locations.extend(addresses.map(|frames| self.location(frames)));
            let is_cut = stack.status == Some(Status::Truncated);
            locations.extend(is_cut.then(|| self.remark(TRUNCATED)));
        }
        if locations.is_empty() {
            locations.push(self.remark(UNKNOWN));
        }
        let totals = self.samples.entry(Sample { locations, labels, values: vec![] }).or_default();
        totals.resize(self.sample_types.len(), 0);
        for (index, value) in values {
            let total = value.saturating_add(totals[*index].into());
            totals[*index] = total.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        }
    }

    /// All the tables of `attach` have the same hits, so only the one with `counts_hits` adds those.
    fn add_table(&mut self, table: &Table, counts_hits: bool) {
        let has_amounts = matches!(table.kind, None | Some(Kind::Sum | Kind::Stats));
        if !matches!(table.kind, None | Some(Kind::Sum | Kind::Count)) {
            self.reduced.insert(table.name.clone());
        }
        let hits = match table.is_map() {
            true => (!has_amounts).then_some(table.name.as_str()),
            false => counts_hits.then_some(COUNT),
        };
        let hits = hits.map(|name| self.sample_type(name, COUNT));
        let unit = if table.is_duration { "nanoseconds" } else { COUNT };
        let amounts = has_amounts.then(|| self.sample_type(&table.name, unit));
        let weight = amounts.map(|index| self.sample_types[index].name);
        self.default_sample_type = self.default_sample_type.or(weight);
        if hits.is_some() {
            self.hits_not_shown = self.hits_not_shown.saturating_add(table.hits_in_no_row());
        }
        for row in &table.rows {
            let amount = row.number(Figure::Sum).map_or(0, |it| it.rounded());
            let values = [hits.zip(Some(row.count.into())), amounts.zip(Some(amount))];
            let labels = self.labels(table, row);
            self.add(&row.key.stacks, labels, &Vec::from_iter(values.into_iter().flatten()));
        }
    }

    /// Numbers are text too, since pprof drops a numeric label that is 0.
    fn labels(&mut self, table: &Table, row: &Row) -> Vec<Label> {
        let label = |(name, value): (&String, _)| Label {
            key: self.string(name),
            text: self.string(&text::plain(value)),
        };
        table.by.iter().zip(&row.key.values).map(label).collect()
    }

    fn comment(&mut self, text: &str) {
        let comment = self.string(text);
        self.comments.push(comment);
    }

    fn into_profile(mut self) -> Profile {
        if self.sample_types.is_empty() {
            self.sample_type(COUNT, COUNT);
        }
        if self.hits_not_shown > 0 {
            let hits = counted(self.hits_not_shown, "more hit");
            self.comment(&format!("{hits}: lost, unreadable or beyond --top"));
        }
        let width = self.sample_types.len();
        let sample = |(sample, mut values): (Sample, Vec<i64>)| {
            values.resize(width, 0);
            Sample { values, ..sample }
        };
        // The flags keep pprof from looking for the binaries.
        let mapping = |(id, file)| Mapping {
            id,
            file,
            has_functions: true,
            has_filenames: true,
            has_line_numbers: true,
            has_inline_frames: true,
        };
        Profile {
            sample_types: self.sample_types.into_iter().collect(),
            samples: self.samples.into_iter().map(sample).collect(),
            mappings: (1..).zip(self.modules).map(mapping).collect(),
            locations: (1..).zip(self.locations).map(|(id, it)| Location { id, ..it }).collect(),
            functions: (1..).zip(self.functions).map(|(id, it)| Function { id, ..it }).collect(),
            strings: [String::new()].into_iter().chain(self.strings).collect(),
            comments: self.comments,
            default_sample_type: self.default_sample_type.unwrap_or(0),
        }
    }
}

impl Printer for Pprof {
    fn start(&mut self, _out: &mut Vec<u8>, start: &Start<'_>) {
        let live = start.sites.iter().filter(|site| site.error.is_none());
        let probes = BTreeSet::from_iter(live.map(|site| &site.probe));
        if !probes.is_empty() {
            let host = start.host.map(|host| format!(" on {host}")).unwrap_or_default();
            self.comment(&format!("stacks at {}{host}", abridged(probes)));
        }
    }

    fn event(&mut self, _out: &mut Vec<u8>, event: &Event<'_>) {
        let hits = self.sample_type(COUNT, COUNT);
        self.add(&event.stacks, Vec::new(), &[(hits, 1)]);
    }

    fn tables(&mut self, _out: &mut Vec<u8>, tables: &[Table], _round: Round) {
        let drawn =
            tables.iter().filter(|it| it.has_stacks() || (it.rows.is_empty() && !it.is_map()));
        for (index, table) in drawn.enumerate() {
            self.add_table(table, index == 0);
        }
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Option<String> {
        let reduced = mem::take(&mut self.reduced);
        let mut packed = GzEncoder::new(out, Compression::default());
        // Writing to memory can't fail.
        let _ = packed.write_all(&mem::take(self).into_profile().encode_to_vec());
        let _ = packed.finish();
        (!reduced.is_empty()).then(|| {
            let names = abridged(&reduced);
            format!(
                "a profile holds only counts and sums; for the rest of {names}, use --format json"
            )
        })
    }
}
