//! A site as the user sees it, in `explain` and in a trace's `start` record.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Status;

#[derive(Clone, Debug, Default, Serialize)]
pub struct SiteInfo {
    /// Its index among the run's sites, and the `owner` of its sites in the plan.
    pub id: u32,
    /// The point as typed; for a glob, the name that it matched.
    pub probe: String,
    /// Where the point takes several overloads or lines, the point that names this one alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    pub kind: SiteKind,
    /// The option that named it, if it is not a site of POINT.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    pub module: Option<String>,
    pub build_id: Option<String>,
    pub function: Option<String>,
    pub inlined_in: Option<String>,
    pub symbol: Option<String>,
    pub offset: Option<u64>,
    #[serde(serialize_with = "hex_address")]
    pub address: Option<u64>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub values: Vec<ValueInfo>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved: Option<Moved>,
    /// The addresses of its uprobes that the kernel single-steps.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stepped: Vec<String>,
    /// Why it can't be probed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The index and the text of the point that it belongs to.
    #[serde(skip)]
    pub point: (usize, String),
}

/// A site that is probed at an equivalent place, since its own is unsafe or costly.
#[derive(Clone, Debug, Serialize)]
pub struct Moved {
    /// The addresses of its probes.
    pub to: Vec<String>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SiteKind {
    #[default]
    Entry,
    Return,
    Line,
    Address,
    Tracepoint,
    Marker,
    Watch,
    Counter,
    Timer,
    Interval,
    Iterator,
    Begin,
    End,
}

impl SiteKind {
    /// The kind that has this name in the output.
    pub fn named(name: &str) -> Option<Self> {
        use SiteKind::*;
        let kinds = [Entry, Return, Line, Address, Tracepoint, Marker, Watch, Counter, Timer];
        kinds.into_iter().find(|kind| kind.name() == name)
    }

    /// Its name in the output. The JSON schema has one name for all that no traced task causes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Entry => "entry",
            Self::Return => "return",
            Self::Line => "line",
            Self::Address => "address",
            Self::Tracepoint => "tracepoint",
            Self::Marker => "marker",
            Self::Watch => "watch",
            Self::Counter => "counter",
            Self::Timer | Self::Interval | Self::Iterator | Self::Begin | Self::End => "timer",
        }
    }
}

impl Serialize for SiteKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl SiteInfo {
    pub fn is_whole_function(&self) -> bool {
        matches!(self.kind, SiteKind::Entry | SiteKind::Return)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct ValueInfo {
    pub name: String,
    /// With macros resolved.
    pub expr: String,
    pub ctype: String,
    pub shape: &'static str,
    /// `ns` for a duration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<&'static str>,
    #[serde(rename = "where")]
    pub location: String,
    #[serde(serialize_with = "status_or_ok")]
    pub status: Option<Status>,
}

impl ValueInfo {
    /// Whether it is the time that its call or span took. A variable called `latency` has no unit.
    pub fn is_latency(&self) -> bool {
        self.expr == "$latency" || (self.expr == "latency" && self.unit.is_some())
    }
}

pub fn hex_address<S: Serializer>(address: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
    address.map(|address| format!("{address:#x}")).serialize(serializer)
}

pub fn parse_hex_address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u64>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    Ok(text.and_then(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()))
}

fn status_or_ok<S: Serializer>(status: &Option<Status>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(status.map_or("ok", Status::name))
}
