//! JSON Lines: the format of recordings.

mod path;

use std::fmt::Display;

use probe_common::Status;
use probe_common::site_info::SiteInfo;
use probe_common::stack::Stack;
use probe_host::escape::push_json;
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

use super::model::{Event, Figures, QUANTILES, Round, Row, Stacks, Start, Summary, Table};
use super::value::{Named, Value, short_name};
use super::{Printer, push_number};

/// Goes up when a reader of the older form would misread the newer.
pub(crate) const SCHEMA: u32 = 1;

pub(super) struct JsonLines;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Record<'a> {
    Start {
        schema: u32,
        version: &'static str,
        #[serde(flatten)]
        start: &'a Start<'a>,
    },
    Sites {
        sites: &'a [SiteInfo],
    },
    Aggregate {
        name: &'a str,
        kind: &'a str,
        by: &'a [String],
        #[serde(skip_serializing_if = "Option::is_none")]
        unit: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        time: Option<u64>,
        hits: u64,
        dropped: u64,
        unreadable: u64,
        lost: u64,
        omitted: u64,
        rows: Vec<KeyedRow<'a>>,
    },
    Print {
        text: &'a str,
    },
    Summary(&'a Summary),
}

impl Printer for JsonLines {
    fn start(&mut self, out: &mut Vec<u8>, start: &Start<'_>) {
        push_line(
            out,
            &Record::Start { schema: SCHEMA, version: env!("CARGO_PKG_VERSION"), start },
        );
    }

    fn more_sites(&mut self, out: &mut Vec<u8>, sites: &[SiteInfo]) {
        push_line(out, &Record::Sites { sites });
    }

    /// The fixed names are written as they stand, since escaping them would take most of the time.
    fn event(&mut self, out: &mut Vec<u8>, event: &Event<'_>) {
        out.extend_from_slice(br#"{"type":"event","time":"#);
        push_number(out, event.time);
        if let Some(host) = event.host {
            push_after(out, r#","host":"#, &host);
        }
        push_after(out, r#","cpu":"#, &event.cpu);
        push_after(out, r#","pid":"#, &event.pid);
        push_after(out, r#","tid":"#, &event.tid);
        push_after(out, r#","uid":"#, &event.uid);
        push_after(out, r#","comm":"#, &event.comm);
        push_after(out, r#","probe":"#, &event.probe);
        if let Some(label) = event.label {
            push_after(out, r#","label":"#, &label);
        }
        push_after(out, r#","site":"#, &event.site);
        push_after(out, r#","values":"#, &Object(&event.values));
        let values = event.values.iter().map(|(name, value)| (name.as_ref(), value));
        let remarks = Remarks::of(values, &event.stacks);
        for (name, entries) in remarks.fields(["status", "bytes"]) {
            push_after(out, ",", &name);
            push_after(out, ":", &entries);
        }
        for (name, stack) in event.stacks.named() {
            push_after(out, ",", &name);
            push_after(out, ":", &Frames(stack));
        }
        event.path.iter().for_each(|it| path::push(out, it));
        out.extend_from_slice(b"}\n");
    }

    fn tables(&mut self, out: &mut Vec<u8>, tables: &[Table], round: Round) {
        for table in tables {
            let record = Record::Aggregate {
                name: &table.name,
                kind: Table::kind_name(table.kind),
                by: &table.by,
                unit: table.is_duration.then_some("ns"),
                time: round.time(),
                hits: table.hits(),
                dropped: table.dropped,
                unreadable: table.unreadable,
                lost: table.lost,
                omitted: table.omitted,
                rows: table.rows.iter().map(|row| KeyedRow { by: &table.by, row }).collect(),
            };
            push_line(out, &record);
        }
    }

    fn printed(&mut self, out: &mut Vec<u8>, text: &str) {
        push_line(out, &Record::Print { text });
    }

    fn summary(&mut self, out: &mut Vec<u8>, summary: &Summary) {
        push_line(out, &Record::Summary(summary));
    }
}

/// Bytes that are equal for two keys just when their values read alike, whatever their types.
pub(super) fn identity(values: &[Named<'_>]) -> Vec<u8> {
    let mut identity = Vec::new();
    for (_, value) in values {
        let mut remarks = Remarks::default();
        remarks.add(&"", value);
        push_after(&mut identity, "", &(value, remarks.statuses, remarks.bytes));
    }
    identity
}

#[inline]
fn push_after(out: &mut Vec<u8>, prefix: &str, value: &impl Serialize) {
    out.extend_from_slice(prefix.as_bytes());
    push_json(out, value);
}

fn push_line(out: &mut Vec<u8>, record: &Record<'_>) {
    push_after(out, "", record);
    out.push(b'\n');
}

/// What a JSON value can't express, listed beside it by paths such as `item.label` and `argv[2]`.
#[derive(Default)]
struct Remarks {
    statuses: Vec<(String, String)>,
    /// The strings that aren't UTF-8, in hex.
    bytes: Vec<(String, String)>,
    /// The statuses of the stacks whose name a value has too. `None` if there is no such stack.
    stack_statuses: Option<Vec<(String, String)>>,
}

impl Remarks {
    fn of<'a>(
        values: impl Iterator<Item = (&'a str, &'a Value<'a>)> + Clone,
        stacks: &Stacks,
    ) -> Self {
        let mut remarks = Self::default();
        for (name, value) in values.clone() {
            remarks.add(&name, value);
        }
        for (name, stack) in stacks.named() {
            let list = match values.clone().any(|(own, _)| own == name) {
                true => remarks.stack_statuses.get_or_insert_default(),
                false => &mut remarks.statuses,
            };
            list.extend(stack.status.map(|status| (name.to_owned(), status.to_string())));
        }
        remarks
    }

    /// The path is spelled out only for a value that needs a remark, which few do.
    fn add(&mut self, path: &dyn Display, value: &Value<'_>) {
        let mut add_status = |it: Status| self.statuses.push((path.to_string(), it.to_string()));
        match value {
            Value::Absent(status) => add_status(*status),
            Value::Stack(stack) if stack.status.is_some() => add_status(Status::Truncated),
            Value::Truncated(start) => {
                add_status(Status::Truncated);
                self.add(path, start);
            }
            Value::RawText(bytes) => self.bytes.push((path.to_string(), hex::encode(bytes))),
            Value::Variant(name, content) => self.add(&format_args!("{path}.{name}"), content),
            Value::Object(_, object) | Value::Explained(object, _) => self.add(path, object),
            Value::List(items) | Value::Tuple(items) | Value::Map(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.add(&format_args!("{path}[{index}]"), item);
                }
            }
            Value::Struct(members) => {
                for (name, member) in members {
                    self.add(&format_args!("{path}.{name}"), member);
                }
            }
            _ => {}
        }
    }

    /// The JSON fields to add. `names` are those of the statuses and of the bytes.
    fn fields(
        &self,
        names: [&'static str; 2],
    ) -> impl Iterator<Item = (&'static str, Object<'_, String, String>)> {
        let filled =
            names.into_iter().zip([&self.statuses, &self.bytes]).filter(|(_, it)| !it.is_empty());
        let of_stacks = self.stack_statuses.iter().map(|it| ("stack_status", it));
        filled.chain(of_stacks).map(|(name, entries)| (name, Object(entries)))
    }
}

/// Pairs as an object, in their order.
struct Object<'a, K, V>(&'a [(K, V)]);

impl<K: Serialize, V: Serialize> Serialize for Object<'_, K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

struct Frames<'a>(&'a Stack);

impl Serialize for Frames<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_absent = self.0.frames.is_empty() && self.0.status.is_some();
        (!is_absent).then_some(&self.0.frames).serialize(serializer)
    }
}

impl Serialize for Value<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Integer(number, _) => match i64::try_from(*number) {
                Ok(narrow) => serializer.serialize_i64(narrow),
                Err(_) => serializer.serialize_i128(*number),
            },
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Single(bits) => match f32::from_bits(*bits) {
                number if number.is_finite() => serializer.serialize_f32(number),
                other => serializer.collect_str(&other),
            },
            Self::Double(bits) => match f64::from_bits(*bits) {
                number if number.is_finite() => serializer.serialize_f64(number),
                other => serializer.collect_str(&other),
            },
            Self::Hex(number) => serializer.collect_str(&format_args!("{number:#x}")),
            Self::Enumerator(_, text)
            | Self::Word(text)
            | Self::Text(text)
            | Self::Verbatim(text) => serializer.serialize_str(text),
            Self::Bytes(bytes) => serializer.serialize_str(&hex::encode(bytes)),
            Self::Stack(stack) => {
                serializer.collect_seq(stack.frames.iter().map(|it| short_name(it)))
            }
            Self::RawText(bytes) => serializer.serialize_str(&String::from_utf8_lossy(bytes)),
            Self::List(items) | Self::Tuple(items) | Self::Map(items) => {
                items.serialize(serializer)
            }
            Self::Struct(members) => Object(members).serialize(serializer),
            Self::Variant(name, content) => serializer.collect_map([(name, content)]),
            Self::Truncated(start) | Self::Object(_, start) | Self::Explained(start, _) => {
                start.serialize(serializer)
            }
            Self::Absent(_) | Self::Unknown => serializer.serialize_none(),
        }
    }
}

struct KeyedRow<'a> {
    by: &'a [String],
    row: &'a Row,
}

impl Serialize for KeyedRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Row { key, count, figures } = self.row;
        let mut row = serializer.serialize_map(None)?;
        row.serialize_entry("key", &key.values)?;
        let remarks = Remarks::of(self.by.iter().map(String::as_str).zip(&key.values), &key.stacks);
        for (name, entries) in remarks.fields(["key_status", "key_bytes"]) {
            row.serialize_entry(name, &entries)?;
        }
        row.serialize_entry("count", count)?;
        match figures {
            Figures::None => {}
            Figures::Value(value) => {
                row.serialize_entry("value", value)?;
                let remarks = Remarks::of([("value", value)].into_iter(), &Stacks::default());
                for (name, entries) in remarks.fields(["status", "bytes"]) {
                    row.serialize_entry(name, &entries)?;
                }
            }
            Figures::Sum(sum) => row.serialize_entry("sum", sum)?,
            Figures::Stats { sum, min, max, avg } => {
                row.serialize_entry("sum", sum)?;
                row.serialize_entry("min", min)?;
                row.serialize_entry("max", max)?;
                row.serialize_entry("avg", avg)?;
            }
            Figures::Buckets(buckets) => {
                let filled = Vec::from_iter(buckets.iter().filter(|bucket| bucket.count > 0));
                row.serialize_entry("buckets", &filled)?;
            }
            Figures::Quantiles(values) => {
                for ((name, _), value) in QUANTILES.iter().zip(values) {
                    row.serialize_entry(name, value)?;
                }
            }
        }
        for (name, stack) in key.stacks.named() {
            row.serialize_entry(name, &Frames(stack))?;
        }
        row.end()
    }
}
