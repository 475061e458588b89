//! The records of a recording, as far as a report needs them. Other fields are skipped.

use std::rc::Rc;

use probe_common::site_info::parse_hex_address;
use probe_common::stack::Frame;
use serde::Deserialize;
use serde_json::{Map, Number, Value as Json};

use super::remarks::{RawStrings, Statuses};

pub(super) enum Record {
    Start(Start),
    Sites(Sites),
    Event(Box<Event>),
    Aggregate(Aggregate),
    Print(Print),
    Summary(Summary),
}

impl Record {
    /// `None` for a type that we don't know.
    pub(super) fn parse(kind: &str, text: &[u8]) -> serde_json::Result<Option<Self>> {
        Ok(Some(match kind {
            "start" => Self::Start(serde_json::from_slice(text)?),
            "sites" => Self::Sites(serde_json::from_slice(text)?),
            "event" => Self::Event(serde_json::from_slice(text)?),
            "aggregate" => Self::Aggregate(serde_json::from_slice(text)?),
            "print" => Self::Print(serde_json::from_slice(text)?),
            "summary" => Self::Summary(serde_json::from_slice(text)?),
            _ => return Ok(None),
        }))
    }
}

/// The only field that a `start` record of a newer schema is sure to have.
#[derive(Deserialize)]
pub(super) struct Schema {
    pub(super) schema: u64,
}

#[derive(Deserialize)]
pub(super) struct Start {
    #[serde(rename = "schema")]
    _schema: u64,
    #[serde(default)]
    pub(super) backend: String,
    #[serde(default)]
    pub(super) kernel: String,
    pub(super) host: Option<String>,
    pub(super) architecture: Option<String>,
    #[serde(default)]
    pub(super) command_line: Vec<String>,
    #[serde(default)]
    pub(super) outstanding: bool,
    #[serde(default)]
    pub(super) realtime_offset: i64,
    #[serde(default)]
    pub(super) sites: Vec<Site>,
}

/// Sites that were attached during the run.
#[derive(Deserialize)]
pub(super) struct Sites {
    pub(super) sites: Vec<Site>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Site {
    pub(super) id: u32,
    pub(super) probe: String,
    pub(super) label: Option<String>,
    pub(super) kind: String,
    pub(super) role: Option<String>,
    pub(super) module: Option<String>,
    pub(super) build_id: Option<String>,
    pub(super) function: Option<String>,
    pub(super) inlined_in: Option<String>,
    pub(super) symbol: Option<String>,
    pub(super) offset: Option<u64>,
    #[serde(deserialize_with = "parse_hex_address")]
    pub(super) address: Option<u64>,
    pub(super) file: Option<String>,
    pub(super) line: Option<u32>,
    pub(super) values: Vec<SiteValue>,
    pub(super) error: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct SiteValue {
    pub(super) name: String,
    pub(super) expr: String,
    pub(super) ctype: String,
    pub(super) shape: String,
    pub(super) unit: Option<String>,
    pub(super) r#where: String,
    pub(super) status: Json,
}

/// A step of a path, or its cause.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct RecordedStep {
    pub(super) kind: String,
    pub(super) function: Option<String>,
    pub(super) file: Option<String>,
    pub(super) line: Option<u32>,
    pub(super) source: Option<String>,
    pub(super) instruction: Option<String>,
    pub(super) values: Map<String, Json>,
    pub(super) value_status: Statuses,
    pub(super) value_bytes: RawStrings,
    pub(super) status: Option<String>,
    pub(super) time: Option<u64>,
    pub(super) latency: Option<u64>,
    pub(super) failed: bool,
    pub(super) blamed: bool,
    pub(super) inlined: bool,
    pub(super) follows_gap: bool,
    pub(super) path: Vec<RecordedStep>,
}

#[derive(Deserialize)]
pub(super) struct Event {
    #[serde(default)]
    pub(super) time: u64,
    pub(super) host: Option<Rc<str>>,
    #[serde(default)]
    pub(super) site: u32,
    pub(super) label: Option<String>,
    pub(super) probe: String,
    pub(super) comm: Option<String>,
    pub(super) pid: Option<u32>,
    pub(super) tid: Option<u32>,
    pub(super) uid: Option<u32>,
    pub(super) cpu: Option<u32>,
    #[serde(default)]
    pub(super) values: Map<String, Json>,
    #[serde(default)]
    pub(super) status: Statuses,
    #[serde(default)]
    pub(super) bytes: RawStrings,
    pub(super) stack_status: Option<Statuses>,
    pub(super) kstack: Option<Vec<Rc<Frame>>>,
    pub(super) ustack: Option<Vec<Rc<Frame>>>,
    pub(super) path: Option<Vec<RecordedStep>>,
    #[serde(default)]
    pub(super) path_status: Json,
    pub(super) path_function: Option<String>,
    #[serde(default)]
    pub(super) path_latency: u64,
    #[serde(default)]
    pub(super) path_failed: bool,
    #[serde(default)]
    pub(super) path_is_chain: bool,
    #[serde(default)]
    pub(super) probe_hits: u64,
    pub(super) probe_time: Option<u64>,
    pub(super) cause: Option<Box<RecordedStep>>,
}

#[derive(Deserialize)]
pub(super) struct Aggregate {
    pub(super) name: String,
    pub(super) kind: String,
    #[serde(default)]
    pub(super) by: Vec<String>,
    pub(super) unit: Option<String>,
    pub(super) time: Option<u64>,
    pub(super) hits: Option<u64>,
    #[serde(default)]
    pub(super) dropped: u64,
    #[serde(default)]
    pub(super) unreadable: u64,
    #[serde(default)]
    pub(super) lost: u64,
    #[serde(default)]
    pub(super) omitted: u64,
    pub(super) rows: Vec<RecordedRow>,
}

/// A `Number` holds 64 bits of either sign, so sums of two can't overflow an `i128`.
#[derive(Deserialize)]
pub(super) struct RecordedRow {
    #[serde(default)]
    pub(super) key: Vec<Json>,
    #[serde(default)]
    pub(super) key_status: Statuses,
    #[serde(default)]
    pub(super) key_bytes: RawStrings,
    pub(super) count: u64,
    #[serde(default)]
    pub(super) value: Json,
    /// Of the value.
    #[serde(default)]
    pub(super) status: Statuses,
    #[serde(default)]
    pub(super) bytes: RawStrings,
    pub(super) stack_status: Option<Statuses>,
    pub(super) sum: Option<Number>,
    pub(super) min: Option<Number>,
    pub(super) max: Option<Number>,
    pub(super) avg: Option<f64>,
    pub(super) buckets: Option<Vec<Bucket>>,
    pub(super) p50: Option<Number>,
    pub(super) p90: Option<Number>,
    pub(super) p99: Option<Number>,
    pub(super) p999: Option<Number>,
    pub(super) kstack: Option<Vec<Rc<Frame>>>,
    pub(super) ustack: Option<Vec<Rc<Frame>>>,
}

#[derive(Deserialize)]
pub(super) struct Bucket {
    pub(super) min: Option<Number>,
    pub(super) max: Option<Number>,
    pub(super) count: u64,
}

#[derive(Deserialize)]
pub(super) struct Print {
    pub(super) text: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Summary {
    pub(super) reason: Json,
    pub(super) events: u64,
    pub(super) lost: u64,
    pub(super) undecided: u64,
    /// `None` only where the recording says `null`.
    #[serde(default = "none_missed")]
    pub(super) missed: Option<u64>,
    pub(super) unfinished: u64,
    pub(super) unexplained: i64,
    pub(super) spans: Option<crate::SpanLosses>,
}

fn none_missed() -> Option<u64> {
    Some(0)
}
