//! A site as the user sees it, in `explain` and in a trace's `start` record.

use probe_common::Status;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct SiteInfo {
    /// Its index among the run's sites, and the `owner` of its sites in the plan.
    pub(crate) id: u32,
    /// The point as typed; for a glob, the name that it matched.
    pub(crate) probe: String,
    pub(crate) kind: SiteKind,
    pub(crate) module: Option<String>,
    pub(crate) build_id: Option<String>,
    pub(crate) function: Option<String>,
    pub(crate) inlined_in: Option<String>,
    pub(crate) symbol: Option<String>,
    pub(crate) offset: Option<u64>,
    #[serde(serialize_with = "hex_address")]
    pub(crate) address: Option<u64>,
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
    pub(crate) values: Vec<ValueInfo>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) moved: Option<Moved>,
    /// Why it can't be probed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<String>,
    /// Which of the request's points it belongs to, and that point's text.
    #[serde(skip)]
    pub(crate) point: (usize, String),
}

/// A site whose own instruction can't take a probe, and that is probed at an equivalent place.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Moved {
    /// The addresses of its probes.
    pub(crate) to: Vec<String>,
    pub(crate) reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SiteKind {
    #[default]
    Entry,
    Return,
    Line,
    Address,
    Tracepoint,
    Marker,
    Timer,
}

impl SiteKind {
    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl SiteInfo {
    pub(crate) fn is_whole_function(&self) -> bool {
        matches!(self.kind, SiteKind::Entry | SiteKind::Return)
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ValueInfo {
    pub(crate) name: String,
    /// With macros resolved.
    pub(crate) expr: String,
    pub(crate) ctype: String,
    pub(crate) shape: &'static str,
    #[serde(rename = "where")]
    pub(crate) location: String,
    #[serde(serialize_with = "status_or_ok")]
    pub(crate) status: Option<Status>,
}

pub(crate) fn hex_address<S: Serializer>(
    address: &Option<u64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    address.map(|address| format!("{address:#x}")).serialize(serializer)
}

pub(crate) fn parse_hex_address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u64>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    Ok(text.and_then(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()))
}

fn status_or_ok<S: Serializer>(status: &Option<Status>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(status.map_or("ok", Status::name))
}
