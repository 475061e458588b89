//! From the rows of one call to the path that is shown.

mod blame;
mod cause;
mod frames;
mod lines;
mod rows;
mod tree;
mod unseen;

use std::rc::Rc;

use frames::{Call, Frame};
pub(super) use lines::LineMarks;
use probe_binary::debuginfo::names::demangle;
use probe_common::Status;
use probe_common::path::Path;
use probe_common::record::{Field, Slot};
use rows::{Row, Rows};

use super::PathRequest;
use super::analysis::{Callee, Function, Nesting, Target};
use super::probes::{Explorer, Wish};
use crate::places::{CodeSpot, Targets};
use crate::values::Surroundings;

/// What only the reader of records can do for a path. `V` is a decoded value with its name.
pub trait Reading<V> {
    fn values(&mut self, fields: &[Field], bytes: &[u8]) -> Vec<V>;
    /// The name of the binary that an address of the traced process is in, and the link-time address.
    fn locate(&mut self, address: u64) -> Option<(String, u64)>;
}

struct Replay<'a, 'b, V> {
    explorer: &'a mut Explorer,
    around: Surroundings<'a>,
    reading: &'b mut dyn Reading<V>,
    is_truncated: bool,
}

/// When a call ended, and the word that tells its result.
#[derive(Clone, Copy, Default)]
struct Ending {
    time: Option<u64>,
    word: Option<u64>,
}

impl Explorer {
    /// Reads the path of an event from its record. `slot` is the field of the shape `Path`.
    pub fn read<V>(
        &mut self,
        site: u32,
        (slot, record): (&Slot, &[u8]),
        targets: &Targets,
        reading: &mut dyn Reading<V>,
    ) -> Path<V> {
        let is_chain = self.request.why && self.request.depth == 0 && !self.request.lines;
        let mut path = Path {
            function: None,
            latency: 0,
            has_failed: false,
            steps: Vec::new(),
            is_chain,
            cause: None,
            status: None,
            probe_hits: 0,
            probe_time: None,
        };
        path.status =
            slot.status.and_then(|offset| Status::from_code(*record.get(offset as usize)?));
        let root = self.roots.get(site as usize).copied().flatten();
        let Some((root, rows)) =
            root.zip(Rows::of(record, slot.offset)).filter(|_| path.status.is_none())
        else {
            return Path { status: path.status.or(Some(Status::Fault)), ..path };
        };
        let gaps = rows
            .rows
            .array_windows()
            .filter(|[_, next]| !next.follows_gap)
            .map(|[one, next]| next.time.saturating_sub(one.time));
        self.shortest_step = gaps.chain(self.shortest_step).min();
        (path.probe_hits, path.probe_time) =
            (rows.written, self.shortest_step.map(|each| each.saturating_mul(rows.written)));

        let frame = Frame::of(root, &rows, self, &mut |row| match root.binary.is_user() {
            true => in_program(row.word, targets, reading),
            false => self.catalog.in_kernel(row.word),
        });
        let (around, ending) =
            (self.around(targets), Ending { time: Some(rows.ended), word: Some(rows.word) });
        let (signature, PathRequest { depth, why, .. }) =
            (self.catalog.signature(root, around), &self.request);
        let (depth, why) = (*depth, *why);
        (path.function, path.latency) =
            (signature.name.clone(), rows.ended.saturating_sub(rows.began));
        path.has_failed =
            signature.verdict.as_ref().is_some_and(|verdict| verdict.is_failure(rows.word));
        let mut replay = Replay { explorer: self, around, reading, is_truncated: false };
        if !is_chain {
            path.steps = replay.steps(&frame, ending, depth, true);
        }
        if why && path.has_failed {
            let (chain, cause) = replay.cause(&frame, ending);
            path.cause = Some(cause);
            path.steps.extend(chain.into_iter().filter(|_| is_chain));
        }
        let has_gap = rows.ends_in_gap || rows.rows.iter().any(|row| row.follows_gap);
        Path { status: (has_gap || replay.is_truncated).then_some(Status::Truncated), ..path }
    }
}

fn in_program<V>(address: u64, targets: &Targets, reading: &mut dyn Reading<V>) -> Option<Target> {
    let (name, address) = reading.locate(address)?;
    Some(Target { binary: targets.opened_by_name(&name)?, address })
}

impl<'r, V> Replay<'_, '_, V> {
    fn function(&self, frame: &Frame<'_>) -> Option<Rc<Function>> {
        self.explorer.opened.get(&frame.function).map(|opened| opened.function.clone())
    }

    fn nesting(&self, frame: &Frame<'_>, node: usize) -> Nesting {
        let address =
            self.function(frame).map_or(frame.function.address, |it| it.nodes[node].address());
        Nesting::of(CodeSpot::at(frame.function.binary, address))
    }

    fn values(&mut self, row: &Row<'_>) -> Vec<V> {
        self.reading.values(&self.explorer.steps[row.site].fields, row.bytes)
    }

    fn name_of(&self, function: Target) -> Option<String> {
        function.start().function_name()
    }

    fn callee_name(&self, frame: &Frame<'_>, call: &Call<'_>) -> Option<String> {
        match self.function(frame)?.nodes[call.node].callee()? {
            Callee::Known(_, Some(name)) | Callee::Named(name) => Some(demangle(name).into()),
            _ => self.name_of(call.callee?),
        }
    }

    /// A tail call ends as its caller does.
    fn ending_of(&self, frame: &Frame<'_>, call: &Call<'_>, of_caller: Ending) -> Ending {
        let is_tail_call =
            self.function(frame).is_some_and(|it| it.nodes[call.node].is_tail_call());
        let back =
            Ending { time: call.back.map(|row| row.time), word: call.back.map(|row| row.word) };
        let ending = if is_tail_call { of_caller } else { back };
        Ending { word: call.exit.map(|row| row.word).or(ending.word), ..ending }
    }

    /// `None` if that can't be told.
    fn has_failed(&mut self, call: &Call<'_>, word: Option<u64>) -> Option<bool> {
        let signature = self.explorer.catalog.signature(call.callee?, self.around);
        let verdict = signature.verdict.as_ref()?;
        // Without the callee's type, a probe has recorded only the result register.
        let row = call.exit.or(call.back);
        let is_told = row.is_none_or(|row| self.explorer.steps[row.site].has_verdict);
        (is_told || verdict.is_in_result_register()).then_some(verdict.is_failure(word?))
    }

    /// Whether the callee had the probes for a wish throughout a call. If not, it gets them for later ones.
    fn is_followed(&mut self, frame: &Frame<'r>, call: &Call<'r>, mut wish: Wish) -> bool {
        let Some(callee) = call.callee else { return false };
        let caller = self.function(frame);
        wish.is_indirect = caller
            .is_some_and(|it| matches!(it.nodes[call.node].callee(), Some(Callee::Pointer(_))));
        if wish.is_within(&Wish::default()) {
            return true;
        }
        match self.explorer.opened.get(&callee).filter(|opened| wish.is_within(&opened.has)) {
            Some(opened) => call.start.is_none_or(|start| start.time >= opened.since),
            None => {
                let is_new = !self
                    .explorer
                    .wanted
                    .iter()
                    .any(|(target, known)| *target == callee && wish.is_within(known));
                let is_start = callee
                    .binary
                    .piece_at(callee.address)
                    .is_some_and(|it| it.start == callee.address);
                if is_new && is_start && callee.is_go() == frame.function.is_go() {
                    self.explorer.wanted.push((callee, wish));
                }
                false
            }
        }
    }
}
