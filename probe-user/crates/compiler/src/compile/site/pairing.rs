//! What the sites that open spans and those that close them agree on: the key, and the row.
//!
//! An opening site builds the event as it would without `--until`, but for the late values, and
//! stores it in the span's row. A closing site copies it out, adds the late values and sends it. For
//! a table, the same goes for the row's key. So the closing handler doesn't grow with the number of
//! opening sites: it has one branch for each [`SpanKind`], and most runs have one kind.

use std::rc::Rc;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::types::Kind;
use probe_common::ordered::OrderedSet;
use probe_common::plan::{
    BufferId, Context, Expr, Handler, HandlerBuilder, OpenSpans, PlanBuilder, Stmt, Table, TableId,
    Trigger, Width,
};
use probe_common::record::{Field, Purpose, Slot};
use probe_common::site_info::{SiteKind, ValueInfo};
use probe_host::error::{Error, Result};
use rustc_hash::FxHashMap;

use super::{SiteCompiler, absence};
use crate::compile::Request;
use crate::compile::coverage::Coverage;
use crate::places::{Source, Spot, Targets};
use crate::spans::keys::Runner;
use crate::values::{Kept, Lowerer, Opened, SpanRow, Surroundings, Timing};

/// Unless the user asks for more, so many spans can be open, in a table of at most so many bytes.
const DEFAULT_MAX_SPANS: u32 = 1 << 18;
const DEFAULT_MAX_BYTES: u32 = 64 << 20;
/// What the kernel adds to each row of a hash map.
const ROW_OVERHEAD: u32 = 64;
/// Each adds a branch to every closing handler.
const MAX_KINDS: usize = 64;

pub(in crate::compile) struct Pairing {
    key: Key,
    /// The keys have a coverage of their own, since they may be shown as values too.
    key_coverage: Coverage,
    /// A closing site, whose types an expression may name.
    pub(super) closing: Option<Spot>,
    /// The stacks go to bprobe when the span opens, and the row has only their id.
    pub(super) sends_stacks: bool,
    /// The late parts of all the expressions.
    pub(super) timing: Timing,
    pub(super) kinds: Vec<SpanKind>,
    /// The size of the largest record that an opening site begins.
    pub(super) record_size: u32,
    max_spans: Option<u32>,
}

enum Key {
    /// The call, for `FUNC%return --outstanding`.
    Call,
    Runner(Runner),
    /// For each part, whether it goes by its text.
    Values {
        are_texts: Vec<bool>,
        is_per_process: bool,
    },
}

/// The spans that a closing site can finish with the same code.
pub(super) struct SpanKind {
    pub(super) spot: Spot,
    pub(super) shadowed: Rc<[&'static str]>,
    pub(super) kept: Rc<[Kept]>,
    /// The EXPRs or keys, and the part of the filter, that are late.
    pub(super) late_fields: Vec<String>,
    pub(super) late_filter: Option<String>,
    /// The late fields are defaults, which the user didn't ask for.
    pub(super) has_defaults: bool,
    /// Where the record starts in the row.
    pub(super) record_at: u32,
    /// The fields of the opening sites' records. A row says which list is its own.
    pub(super) field_lists: OrderedSet<Vec<Column>>,
    /// The layout of each list, by what a closing site adds to it.
    pub(super) layouts: FxHashMap<(Purpose, Vec<Slot>), Rc<[u32]>>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Column {
    Early(Field),
    /// The name, and the position in [`SpanKind::late_fields`].
    Late(String, usize),
}

impl SpanKind {
    fn is_like(&self, other: &Self) -> bool {
        (&self.late_fields, &self.late_filter, self.record_at, self.kept.len())
            == (&other.late_fields, &other.late_filter, other.record_at, other.kept.len())
            && self.kept.iter().zip(other.kept.iter()).all(|(a, b)| a.is_like(b))
    }
}

impl Pairing {
    /// `None` unless the request has spans of its own.
    pub(in crate::compile) fn new(
        request: &Request,
        targets: &Targets,
        opening: &[&Spot],
        closing: &[Spot],
    ) -> Result<Option<Self>> {
        let (spans, all) = (&request.spans, || opening.iter().copied().chain(closing));
        let key = match &spans.until {
            None if !spans.outstanding => return Ok(None),
            None if opening.iter().any(|spot| matches!(spot.source, Source::Syscall(_))) => {
                return Err(Error::request("--outstanding doesn't take `syscall:`").hint(
                    "write `raw_syscalls:sys_enter --until raw_syscalls:sys_exit --outstanding`",
                ));
            }
            None if opening.iter().all(|spot| spot.kind == SiteKind::Return) => Key::Call,
            None => {
                return Err(Error::request("--outstanding needs to know what ends a span").hint(
                    "add --until POINT2, or for the calls that hang, add %return to the function",
                ));
            }
            Some(_) if spans.keys.is_empty() => Key::Runner(Runner::at(all())),
            Some(_) => Key::Values {
                are_texts: key_texts(request, targets, opening, closing),
                is_per_process: share_a_process(targets, all()),
            },
        };
        Ok(Some(Self {
            key,
            key_coverage: Coverage::default(),
            closing: closing.first().cloned(),
            sends_stacks: request.unwinds_any(opening),
            timing: Timing::default(),
            kinds: Vec::new(),
            record_size: 0,
            max_spans: request.max_keys,
        }))
    }

    /// It stands in for a closing site where user space lists the open spans.
    pub(in crate::compile) fn lister() -> Spot {
        Spot::of_trigger(String::new(), SiteKind::End, Trigger::End)
    }

    pub(in crate::compile) fn take_key_coverage(&mut self) -> Coverage {
        std::mem::take(&mut self.key_coverage)
    }

    /// Whether a span can be closed by another thread than the one that opened it.
    pub(super) fn crosses_threads(&self) -> bool {
        matches!(self.key, Key::Values { .. })
    }

    pub(super) fn table(plan: &mut PlanBuilder) -> TableId {
        plan.table(Table::plain("spans", 0, 1, DEFAULT_MAX_SPANS))
    }

    /// Gives the numbers of the kind and of the field list.
    pub(super) fn enter(&mut self, kind: SpanKind, fields: Vec<Column>) -> Result<[u64; 2]> {
        let index = self.kinds.iter().position(|known| known.is_like(&kind)).unwrap_or_else(|| {
            self.kinds.push(kind);
            self.kinds.len() - 1
        });
        if index >= MAX_KINDS {
            return Err(Error::request(format!(
                "the values that wait for a span's end differ in more than {MAX_KINDS} ways among its sites"
            ))
            .hint("narrow the point, or cast those values to one type"));
        }
        Ok([index as u64, self.kinds[index].field_lists.insert_full(fields).0 as u64])
    }

    pub(super) fn row_size(&self) -> u32 {
        let record_at = self.kinds.iter().map(|kind| kind.record_at).max();
        record_at.unwrap_or(SpanRow::SIZE) + self.record_size
    }

    /// Each kind of span, as a handler that has these buffers and locals sees it.
    pub(super) fn opened(&self, builder: &mut HandlerBuilder) -> Vec<Opened> {
        let (row, [now, cpu_clock]) = (builder.buffer(self.row_size()), builder.locals());
        let opened = |kind: &SpanKind| Opened {
            spot: kind.spot.clone(),
            kept: Rc::clone(&kind.kept),
            shadowed: Rc::clone(&kind.shadowed),
            row,
            now,
            cpu_clock,
        };
        self.kinds.iter().map(opened).collect()
    }

    /// Each closing spot with each kind of span, to learn the types of expressions.
    pub(in crate::compile) fn each_kind_at<'a>(
        &self,
        spots: &'a [Spot],
    ) -> Vec<(&'a Spot, Option<Opened>)> {
        let kinds = self.opened(&mut HandlerBuilder::default());
        spots.iter().flat_map(|spot| kinds.iter().map(move |it| (spot, Some(it.clone())))).collect()
    }

    pub(in crate::compile) fn finish(
        self,
        plan: &mut PlanBuilder,
        listing: Option<(Handler, Vec<u64>)>,
    ) {
        let (table, size) = (Self::table(plan), self.row_size());
        let own = &mut plan.plan_mut().tables[table.index()];
        let fitting = DEFAULT_MAX_BYTES / (size + own.key_size + ROW_OVERHEAD);
        (own.cells, own.max_keys) =
            (size / 8, self.max_spans.unwrap_or(fitting.min(DEFAULT_MAX_SPANS)));
        plan.plan_mut().open_spans = Some(OpenSpans { table, listing });
    }
}

impl SiteCompiler<'_> {
    /// The key's buffer, and the steps that fill it or are abandoned. `texts` are those of this end.
    pub(super) fn span_key(
        &mut self,
        pairing: &mut Pairing,
        texts: &[String],
    ) -> Result<(BufferId, Vec<Stmt>)> {
        let key = self.lowerer.builder.buffer(0).buffer;
        let mut steps = vec![Stmt::Clear(key)];
        match &pairing.key {
            Key::Call => {
                return Err(Error::system("a call has no key of values; this is a bug in bprobe"));
            }
            Key::Runner(runner) => {
                let room = self.lowerer.builder.extend(key, Runner::SIZE, 8);
                steps.extend(runner.fill(&mut self.lowerer, room));
            }
            Key::Values { are_texts, is_per_process } => {
                if *is_per_process {
                    let room = self.lowerer.builder.extend(key, 8, 8);
                    steps.push(room.poke_id(0, Width::W64, Some(Context::Pid)));
                }
                std::mem::swap(self.coverage, &mut pairing.key_coverage);
                let parts = texts
                    .iter()
                    .zip(are_texts)
                    .map(|(text, is_text)| self.key_part(text, *is_text, key));
                let parts: Result<Vec<_>> = parts.collect();
                std::mem::swap(self.coverage, &mut pairing.key_coverage);
                steps.extend(parts?.concat());
            }
        }
        let (table, size) = (Pairing::table(self.lowerer.plan), self.lowerer.builder.size(key));
        self.lowerer.plan.plan_mut().tables[table.index()].key_size = size.next_multiple_of(8);
        Ok((key, steps))
    }

    /// A number is extended to 64 bits, so that the two ends can have different types.
    fn key_part(&mut self, text: &str, is_text: bool, key: BufferId) -> Result<Vec<Stmt>> {
        let size = if is_text { self.request.limits.max_string + 1 } else { 8 };
        let (room, argument) =
            (self.lowerer.builder.extend(key, size, 8), self.lowerer.parse(text)?);
        let (steps, info) = self.evaluate(text, &argument, |lowerer, operand| {
            if let Some(status) = operand.location.absence() {
                return Ok((Some(status), vec![Stmt::fail(status)]));
            }
            if is_text {
                return Ok((None, lowerer.text_into_key(operand, room)?));
            }
            let number: Expr = operand.number().map_err(|error| {
                error.hint("a key's parts are numbers, pointers, or texts at both ends; list a struct's members")
            })?.value;
            Ok((absence(&number), vec![room.poke(0, Width::W64, number)]))
        })?;
        let shape = if is_text { "string" } else { "integer" };
        self.values.push(ValueInfo { name: "--key".to_owned(), shape, ..info });
        Ok(steps)
    }
}

/// A part of the key goes by its text if it is a text at both ends. So what `strdup` returns pairs
/// by its address with the `void *` of `free`.
fn key_texts(
    request: &Request,
    targets: &Targets,
    opening: &[&Spot],
    closing: &[Spot],
) -> Vec<bool> {
    let (around, mut scratch) =
        (Surroundings::of_attach(targets, request.limits), PlanBuilder::default());
    let mut first_value = |text: &str, spots: &mut dyn Iterator<Item = &Spot>| {
        spots
            .filter_map(|spot| {
                let mut lowerer = Lowerer::new(around, spot, &mut scratch);
                lowerer.gives_advice = false;
                lowerer.parse(text).and_then(|argument| lowerer.lower_argument(&argument)).ok()
            })
            .find(|value| !matches!(value.ty.kind(), Kind::Opaque { .. }))
    };
    let is_text = |(own, other): (&String, &String)| {
        let ends = [
            first_value(own, &mut opening.iter().copied()),
            first_value(other, &mut closing.iter()),
        ];
        let is_text = ends.iter().flatten().all(|it| it.is_string() || it.is_library_text());
        let are_pointers = ends
            .iter()
            .all(|end| end.as_ref().is_some_and(|it| matches!(it.ty.kind(), Kind::Pointer(_))));
        if is_text && are_pointers {
            targets.notices.note(format!(
                "the key `{own}` pairs by its text; to pair by its address, cast it to `(void *)`"
            ));
        }
        is_text
    };
    request.spans.keys.iter().zip(&request.spans.until_keys).map(is_text).collect()
}

/// Whether all the spots are in one program, or in a program and the libraries that it links.
fn share_a_process<'a>(targets: &Targets, spots: impl Iterator<Item = &'a Spot>) -> bool {
    let mut binaries: Vec<&Binary> = Vec::new();
    for spot in spots {
        match spot.code.as_ref().filter(|_| spot.is_in_user_space()) {
            Some(code) if binaries.iter().any(|known| std::ptr::eq(*known, code.binary)) => {}
            Some(code) => binaries.push(code.binary),
            None => return false,
        }
    }
    binaries.len() == 1
        || binaries.iter().any(|program| {
            let linked = targets.linked_with(program);
            binaries.iter().all(|own| linked.iter().any(|file| std::ptr::eq(*file, *own)))
        })
}
