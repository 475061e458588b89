//! A timeline in the Trace Event Format: a slice (`X`) for each call or span, with the calls of its
//! path inside it, and an instant (`i`) for any other event. Events are written as they come.

mod tracks;

use std::collections::HashSet;
use std::io::Write;
use std::ops::Range;

use probe_common::path::{Call, Position, Step};
use probe_common::site_info::SiteInfo;
use probe_host::error::counted;
use probe_host::escape::push_json;
use serde::Serialize;
use serde_json::{Map, Value as Json, json};
use tracks::{Place, Tracks};

use super::model::{Event, Round, Start, Summary, Table};
use super::value::{Named, Value};
use super::{Printer, text};

type Arguments = Map<String, Json>;

#[derive(Default)]
pub(super) struct Timeline {
    /// The names under which sites show `$latency`.
    latency_names: HashSet<String>,
    is_outstanding: bool,
    /// What the file says of the run as a whole, after its events.
    about: Arguments,
    has_events: bool,
    tracks: Tracks,
    calls_without_time: u64,
    has_tables: bool,
}

impl Timeline {
    /// `time` is an instant's moment or a slice's start, in nanoseconds. The format has microseconds.
    fn push(
        &mut self,
        out: &mut Vec<u8>,
        (phase, name): (&str, &str),
        Place { pid, tid }: Place,
        (time, duration): (u64, Option<u64>),
        arguments: &impl Serialize,
    ) {
        let before = if self.has_events { ",\n" } else { "{\"traceEvents\":[\n" };
        self.has_events = true;
        // Writing to memory can't fail.
        let _ = write!(out, r#"{before}{{"ph":"{phase}","pid":{pid},"tid":{tid}"#);
        for (field, nanoseconds) in [("ts", Some(time)), ("dur", duration)] {
            if let Some(it) = nanoseconds {
                let _ = write!(out, r#","{field}":{}.{:03}"#, it / 1000, it % 1000);
            }
        }
        out.extend_from_slice(br#","name":"#);
        push_json(out, &name);
        out.extend_from_slice(br#","args":"#);
        push_json(out, arguments);
        out.push(b'}');
    }

    /// The time that an event's call or span took up.
    fn slice(&self, event: &Event<'_>) -> Option<Range<u64>> {
        let named = event.values.iter().find(|(name, _)| self.latency_names.contains(&**name));
        let latency = named.and_then(|(_, value)| u64::try_from(value.number()?).ok());
        let latency = latency.or(event.path.as_ref().map(|it| it.latency).filter(|it| *it > 0))?;
        Some(match self.is_outstanding {
            true => event.time..event.time.saturating_add(latency),
            false => event.time.saturating_sub(latency)..event.time,
        })
    }

    /// Finds the event's track, and names that if it is new.
    fn track(&mut self, out: &mut Vec<u8>, event: &Event<'_>, slice: Option<&Range<u64>>) -> Place {
        let (pid, tid) = (event.pid.unwrap_or(0), event.tid.unwrap_or(0));
        let comm = event.comm.as_deref().unwrap_or("?");
        let thread = self.tracks.thread(event.host, pid, tid);
        let (place, unnamed) = self.tracks.place(thread, comm, slice);
        let Some(number) = unnamed else { return place };
        let name = match number {
            0 => comm.to_owned(),
            _ => format!("{comm} {tid} (overlap {number})"),
        };
        self.push(out, ("M", "thread_name"), place, (0, None), &json!({ "name": name }));
        let process = match event.host {
            Some(host) if pid == tid => format!("{comm} {pid} on {host}"),
            Some(host) => format!("{pid} on {host}"),
            None if pid == tid => comm.to_owned(),
            None => return place,
        };
        self.push(out, ("M", "process_name"), thread, (0, None), &json!({ "name": process }));
        place
    }

    /// The probes read the clock at slightly different moments, so each call is cut to its caller.
    fn push_calls(
        &mut self,
        out: &mut Vec<u8>,
        steps: &[Step<Named<'_>>],
        place: Place,
        mut room: Range<u64>,
    ) {
        for call in calls(steps) {
            let Some(extent) = extent(call) else {
                self.calls_without_time += 1;
                self.push_calls(out, &call.steps, place, room.clone());
                continue;
            };
            let start = extent.start.clamp(room.start, room.end);
            let end = extent.end.clamp(start, room.end);
            let mut arguments = arguments(call.arguments.iter().chain(&call.result));
            let remarks = [
                ("$called_at", source_line(&call.position).map(Json::from)),
                ("$failed", call.has_failed.then_some(true.into())),
                ("$inlined", call.is_inlined.then_some(true.into())),
                ("$status", call.status.map(|status| status.name().into())),
            ];
            add_remarks(&mut arguments, remarks);
            let name = call.position.function.as_deref().unwrap_or("?");
            self.push(out, ("X", name), place, (start, Some(end - start)), &arguments);
            self.push_calls(out, &call.steps, place, start..end);
            room.start = end;
        }
    }
}

impl Printer for Timeline {
    fn start(&mut self, out: &mut Vec<u8>, start: &Start<'_>) {
        self.more_sites(out, start.sites);
        self.is_outstanding = start.outstanding;
        if let Json::Object(about) = json!(Start { sites: &[], ..*start }) {
            self.about = about;
            self.about.shift_remove("sites");
        }
    }

    fn more_sites(&mut self, _out: &mut Vec<u8>, sites: &[SiteInfo]) {
        let latencies = sites.iter().flat_map(|site| &site.values).filter(|it| it.is_latency());
        self.latency_names.extend(latencies.map(|value| value.name.clone()));
    }

    fn event(&mut self, out: &mut Vec<u8>, event: &Event<'_>) {
        let slice = self.slice(event);
        let place = self.track(out, event, slice.as_ref());
        let mut arguments = arguments(event.values.iter());
        let (stack, path) = (event.stacks.functions(), event.path.as_ref());
        let cause = path.and_then(|path| path.cause.as_ref()).map(|cause| {
            let at = source_line(&cause.position).or(cause.instruction.clone());
            let values = self::arguments(cause.values.iter());
            json!({ "function": cause.position.function, "at": at, "values": values })
        });
        let remarks = [
            ("$stack", (!stack.is_empty()).then(|| json!(stack))),
            ("$cause", cause),
            ("$path_status", path.and_then(|path| path.status).map(|it| it.name().into())),
        ];
        add_remarks(&mut arguments, remarks);
        let name = event.label.unwrap_or(event.probe);
        let Some(slice) = slice else {
            return self.push(out, ("i", name), place, (event.time, None), &arguments);
        };
        let name = name.strip_suffix("%return").unwrap_or(name);
        self.push(
            out,
            ("X", name),
            place,
            (slice.start, Some(slice.end - slice.start)),
            &arguments,
        );
        if let Some(path) = path {
            self.push_calls(out, &path.steps, place, slice);
        }
    }

    fn tables(&mut self, _out: &mut Vec<u8>, tables: &[Table], _round: Round) {
        self.has_tables |= !tables.is_empty();
    }

    fn summary(&mut self, _out: &mut Vec<u8>, summary: &Summary) {
        self.about.insert("summary".to_owned(), json!(summary));
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Option<String> {
        out.extend_from_slice(if self.has_events { b"" } else { br#"{"traceEvents":["# });
        out.extend_from_slice(b"\n],\"displayTimeUnit\":\"ns\",\"otherData\":");
        push_json(out, &self.about);
        out.extend_from_slice(b"}\n");
        let calls = counted(self.calls_without_time, "inner call");
        let left_out = [
            (self.calls_without_time > 0).then(|| format!("{calls} whose start was not recorded")),
            self.has_tables.then(|| "the tables".to_owned()),
        ];
        let left_out = Vec::from_iter(left_out.into_iter().flatten()).join(" and ");
        (!left_out.is_empty())
            .then(|| format!("the timeline leaves out {left_out}; text shows them"))
    }
}

fn calls<V>(steps: &[Step<V>]) -> impl Iterator<Item = &Call<V>> {
    steps.iter().filter_map(|step| if let Step::Call(call) = step { Some(call) } else { None })
}

/// An inlined or unfinished call lasts as long as the calls within it are known to.
fn extent<V>(call: &Call<V>) -> Option<Range<u64>> {
    if let Some((start, latency)) = call.time.zip(call.latency) {
        return Some(start..start.saturating_add(latency));
    }
    let known = call.time.map(|start| start..start).into_iter();
    let parts = known.chain(calls(&call.steps).filter_map(extent));
    parts.reduce(|all, next| all.start.min(next.start)..all.end.max(next.end))
}

fn source_line(position: &Position) -> Option<String> {
    position.file.zip(position.line).map(|(file, line)| format!("{file}:{line}"))
}

/// Viewers keep numbers as doubles, so an integer that a double can't hold becomes text.
fn arguments<'a>(values: impl Iterator<Item = &'a Named<'a>>) -> Arguments {
    let argument = |value: &Value<'_>| match value {
        Value::Integer(number, _) if number.unsigned_abs() <= 1 << 53 => json!(value),
        Value::Bool(_) | Value::Single(_) | Value::Double(_) | Value::Text(_) => json!(value),
        _ => text::plain(value).into(),
    };
    values.map(|(name, value)| (name.to_string(), argument(value))).collect()
}

fn add_remarks<const N: usize>(arguments: &mut Arguments, remarks: [(&str, Option<Json>); N]) {
    arguments.extend(remarks.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it?))));
}
