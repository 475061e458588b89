//! A recording's sites and events, restored for the printers that show each event.

use std::collections::HashSet;

use probe_common::Status;
use probe_common::path::{Call, Cause, Position, Shortfall, Step};
use probe_common::site_info::{SiteInfo, SiteKind, ValueInfo};
use serde::Deserialize;

use super::records::{self, RecordedStep};
use super::values::{self, Shapes};
use crate::model::Path;
use crate::{Event, Gloss, Named, Value};

/// The most bytes of words that are kept, far more than the file names of any program take.
const MOST_WORD_BYTES: usize = 16 << 20;

/// A live trace takes file names and the like from memory that is never freed, and the model relies
/// on that. Here each distinct word is leaked once.
#[derive(Default)]
pub(super) struct Restorer {
    words: HashSet<&'static str>,
    bytes: usize,
}

impl Restorer {
    fn word(&mut self, text: &str) -> Option<&'static str> {
        if !self.words.contains(text) && self.bytes + text.len() <= MOST_WORD_BYTES {
            self.bytes += text.len();
            self.words.insert(text.to_owned().leak());
        }
        self.words.get(text).copied()
    }

    pub(super) fn site(&mut self, site: records::Site) -> SiteInfo {
        let role = site.role.and_then(|role| self.word(&role));
        let value = |it: records::SiteValue| ValueInfo {
            shape: self.word(&it.shape).unwrap_or_default(),
            unit: it.unit.and_then(|unit| self.word(&unit)),
            status: Status::deserialize(it.status).ok(),
            name: it.name,
            expr: it.expr,
            ctype: it.ctype,
            location: it.r#where,
        };
        SiteInfo {
            id: site.id,
            probe: site.probe,
            label: site.label,
            kind: SiteKind::named(&site.kind).unwrap_or_default(),
            role,
            module: site.module,
            build_id: site.build_id,
            function: site.function,
            inlined_in: site.inlined_in,
            symbol: site.symbol,
            offset: site.offset,
            address: site.address,
            file: site.file,
            line: site.line,
            values: site.values.into_iter().map(value).collect(),
            error: site.error,
            ..SiteInfo::default()
        }
    }

    /// `time` puts a time of its recording on the report's clock.
    pub(super) fn event<'a>(
        &mut self,
        event: &'a mut records::Event,
        shapes: &Shapes,
        time: &dyn Fn(u64) -> u64,
    ) -> Event<'a> {
        let stacks = values::take_stacks(event);
        let event = &*event;
        let named = |(name, json): (&'a String, _)| match shapes.value(name, json, event) {
            Value::Integer(number, _) if shapes.is_duration(name) => {
                (name.into(), Value::Integer(number, Gloss::Duration))
            }
            value => (name.into(), value),
        };
        let path = event.path.as_ref().map(|steps| Path {
            function: event.path_function.clone(),
            latency: event.path_latency,
            has_failed: event.path_failed || event.cause.is_some(),
            steps: self.steps(steps, time),
            is_chain: event.path_is_chain,
            cause: event.cause.as_ref().map(|cause| Cause {
                position: self.position(cause),
                instruction: cause.instruction.clone(),
                values: step_values(cause),
                status: shortfall(cause),
            }),
            status: Status::deserialize(&event.path_status).ok(),
            probe_hits: event.probe_hits,
            probe_time: event.probe_time,
        });
        Event {
            host: event.host.as_deref(),
            time: time(event.time),
            cpu: event.cpu.unwrap_or(0),
            pid: event.pid,
            tid: event.tid,
            uid: event.uid,
            comm: event.comm.as_deref().map(Into::into),
            probe: &event.probe,
            label: event.label.as_deref(),
            site: event.site,
            values: event.values.iter().map(named).collect(),
            stacks,
            path,
        }
    }

    /// The parser bounds how deep this recurses.
    fn steps(
        &mut self,
        recorded: &[RecordedStep],
        time: &dyn Fn(u64) -> u64,
    ) -> Vec<Step<Named<'static>>> {
        let mut steps = Vec::new();
        for step in recorded {
            steps.extend(step.follows_gap.then_some(Step::Gap));
            let position = self.position(step);
            steps.push(match step.kind.as_str() {
                "line" => Step::Line(position),
                "call" => {
                    let mut arguments = step_values(step);
                    Step::Call(Call {
                        position,
                        result: arguments.pop_if(|(name, _)| name == "retval"),
                        arguments,
                        time: step.time.map(time),
                        latency: step.latency,
                        has_failed: step.failed,
                        is_blamed: step.blamed,
                        is_inlined: step.inlined,
                        status: shortfall(step),
                        steps: self.steps(&step.path, time),
                    })
                }
                _ => Step::Gap,
            });
        }
        steps
    }

    fn position(&mut self, step: &RecordedStep) -> Position {
        Position {
            function: step.function.clone(),
            file: step.file.as_deref().and_then(|file| self.word(file)),
            line: step.line,
            source: step.source.clone(),
        }
    }
}

fn step_values(step: &RecordedStep) -> Vec<Named<'static>> {
    let named = |(name, json): (&String, _)| {
        let (statuses, raw) = (step.value_status.of(name), step.value_bytes.of(name));
        (name.clone().into(), values::value(json, "", statuses, raw))
    };
    step.values.iter().map(named).collect()
}

fn shortfall(step: &RecordedStep) -> Option<Shortfall> {
    Shortfall::ALL.into_iter().find(|it| Some(it.name()) == step.status.as_deref())
}
