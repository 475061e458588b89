//! A recording's lines, one record at a time: what is skipped, what is refused, and how it ends.

use std::borrow::Cow;
use std::io::{BufRead, Read};

use probe_host::error::{Doing, Error, Result, counted};
use serde::Deserialize;

use super::records::{Record, Schema};
use crate::SCHEMA;

/// A table is one line, and ten thousand deep stacks take a few hundred megabytes.
pub(super) const LONGEST_LINE: u64 = 512 << 20;
/// What the kernel sends for an event is at most 60 KiB, and a value grows as it is read back.
const LONGEST_EVENT: usize = 16 << 20;
/// This much of a line is read first, to see whether it can be a record at all.
const FIRST_PART: u64 = 8 << 10;

const HOW_TO_RECORD: &str =
    "make one with `bprobe attach … -o FILE.jsonl`: UTF-8 text with one JSON object a line";

pub(super) struct Lines<'a, R> {
    input: R,
    name: &'a str,
    longest: u64,
    line: Vec<u8>,
    number: u64,
    has_records: bool,
    /// The traces that began and have no summary.
    unfinished: u64,
    /// The events so far, and how many the summaries say there are.
    events: u64,
    promised_events: u64,
    damaged: u64,
    /// The first damaged line, and what is wrong with it.
    first_damage: Option<(u64, String)>,
    ends_in_damage: bool,
}

impl<'a, R: BufRead> Lines<'a, R> {
    pub(super) fn new(input: R, name: &'a str, longest: u64) -> Self {
        Self {
            input,
            name,
            longest,
            line: Vec::new(),
            number: 0,
            has_records: false,
            unfinished: 0,
            events: 0,
            promised_events: 0,
            damaged: 0,
            first_damage: None,
            ends_in_damage: false,
        }
    }

    pub(super) fn next_record(&mut self) -> Result<Option<Record>> {
        while self.read_line()? {
            let text = self.text();
            if text.trim_ascii().is_empty() {
                continue;
            }
            let (record, has_nul) = (self.parse(text)?, !self.has_records && text.contains(&0));
            self.ends_in_damage = record.is_err();
            match record {
                Ok(None) => {}
                Ok(Some(record)) => {
                    self.enter(&record);
                    return Ok(Some(record));
                }
                Err(cause) if self.has_records => {
                    self.damaged += 1;
                    self.first_damage.get_or_insert_with(|| (self.number, describe(&cause)));
                }
                // In UTF-16, every other byte of JSON is a NUL.
                Err(_) if has_nul => {
                    return Err(self.no_recording("it is not UTF-8 text"));
                }
                Err(cause) => {
                    let why = format!("line {} is no record ({})", self.number, describe(&cause));
                    return Err(self.no_recording(&why));
                }
            }
        }
        match (self.has_records, self.number) {
            (true, _) => Ok(None),
            (false, 0) => Err(self.no_recording("it is empty")),
            (false, _) => Err(self.no_recording("it has no record of a trace")),
        }
    }

    fn enter(&mut self, record: &Record) {
        self.has_records = true;
        match record {
            Record::Start(_) => self.unfinished += 1,
            Record::Event(_) => self.events += 1,
            Record::Sites(_) | Record::Aggregate(_) | Record::Print(_) => {}
            Record::Summary(summary) => {
                self.unfinished = self.unfinished.saturating_sub(1);
                self.promised_events = self.promised_events.saturating_add(summary.events);
            }
        }
    }

    pub(super) fn is_cut(&self) -> bool {
        self.unfinished > 0
    }

    /// What was wrong with the lines, once all are read.
    pub(super) fn warnings(&self) -> Vec<String> {
        let is_cut = self.is_cut();
        let damaged = self.damaged - u64::from(is_cut && self.ends_in_damage);
        let skipped = self.first_damage.as_ref().filter(|_| damaged > 0).map(|(number, why)| {
            let lines = counted(damaged, "damaged line");
            format!("skipped {lines} of {}; the first is line {number} ({why})", self.name)
        });
        let cut = is_cut.then(|| {
            format!("{} was cut short, so its last hits and its losses are unknown", self.name)
        });
        let fewer = (self.events < self.promised_events).then(|| {
            let promised = counted(self.promised_events, "event");
            format!("{} holds {} of the {promised} that were recorded", self.name, self.events)
        });
        skipped.into_iter().chain(cut).chain(fewer).collect()
    }

    fn text(&self) -> &[u8] {
        self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line)
    }

    /// Keeps only the start of a line that is no JSON object.
    fn read_line(&mut self) -> Result<bool> {
        self.line.clear();
        let reading = || format!("read {}", self.name);
        let first = (&mut self.input).take(FIRST_PART).read_until(b'\n', &mut self.line);
        let mut length = first.doing(reading)? as u64;
        self.number += u64::from(length > 0);
        if length < FIRST_PART || self.line.ends_with(b"\n") {
            return Ok(length > 0);
        }
        let may_be_record = matches!(self.text().trim_ascii_start(), [] | [b'{', ..]);
        let mut rest = (&mut self.input).take(self.longest - length);
        length += match (may_be_record, self.has_records) {
            (true, _) => rest.read_until(b'\n', &mut self.line).doing(reading)?,
            (false, true) => rest.skip_until(b'\n').doing(reading)?,
            (false, false) => 0,
        } as u64;
        if length >= self.longest {
            let hint = "a table is one line; record a smaller one with --top N or -i TIME";
            return Err(self.too_long("line", self.longest).hint(hint));
        }
        Ok(true)
    }

    fn too_long(&self, what: &str, limit: u64) -> Error {
        let (number, name, limit) = (self.number, self.name, limit >> 20);
        Error::request(format!("{what} {number} of {name} is over {limit} MiB long"))
    }

    /// The type is read by itself first, since an unknown one may give any meaning to any field.
    fn parse(&self, text: &[u8]) -> Result<serde_json::Result<Option<Record>>> {
        #[derive(Deserialize)]
        #[serde(expecting = "a JSON object")]
        struct Typed<'a> {
            #[serde(borrow)]
            r#type: Cow<'a, str>,
        }
        let kind = serde_json::from_slice(text).map(|typed: Typed<'_>| typed.r#type);
        if kind.as_ref().is_ok_and(|kind| kind == "start")
            && let Ok(Schema { schema }) = serde_json::from_slice(text)
            && schema > SCHEMA.into()
        {
            let message = format!(
                "{} has schema {schema}, and this bprobe reads up to schema {SCHEMA}",
                self.name
            );
            return Err(Error::request(message).hint("a newer bprobe made it; use that one"));
        }
        if kind.as_ref().is_ok_and(|kind| kind == "event") && text.len() > LONGEST_EVENT {
            let error = self.too_long("the event on line", LONGEST_EVENT as u64);
            return Err(error.hint("bprobe writes no such event; remove that line"));
        }
        Ok(kind.and_then(|kind| Record::parse(&kind, text)))
    }

    fn no_recording(&self, why: &str) -> Error {
        Error::request(format!("{} is no recording: {why}", self.name)).hint(HOW_TO_RECORD)
    }
}

/// Without the parser's own line number, which is always 1.
fn describe(cause: &serde_json::Error) -> String {
    let text = cause.to_string();
    match text.rsplit_once(" at line ") {
        _ if cause.is_eof() => "it ends too soon".to_owned(),
        _ if text.starts_with("recursion limit") => "it is nested over 128 deep".to_owned(),
        _ if cause.is_syntax() => format!("not JSON at column {}", cause.column()),
        Some((what, _)) => what.chars().take(100).collect(),
        None => text,
    }
}
