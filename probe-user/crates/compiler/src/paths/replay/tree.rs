//! The steps of a call: its lines, and its calls with theirs.

use std::rc::Rc;

use probe_binary::debuginfo::dwarf::Scope;
use probe_common::path::{self, Position, Shortfall, Step};

use super::frames::{Call, Frame, Happening};
use super::lines::{LineMarks, Walk};
use super::{Ending, Replay};
use crate::paths::analysis::Transfer;
use crate::paths::probes::Kind;

impl<'r, V> Replay<'_, '_, V> {
    /// `depth` is how many levels of calls are shown.
    pub(super) fn steps(
        &mut self,
        frame: &Frame<'r>,
        ending: Ending,
        depth: u32,
        is_root: bool,
    ) -> Vec<Step<V>> {
        let Some(function) = self.function(frame) else { return Vec::new() };
        let has_lines = self.explorer.request.lines && (is_root || depth > 0);
        let marks = has_lines.then(|| {
            let read = || Rc::new(LineMarks::of(&function, self.around.targets));
            self.explorer.marks.entry(frame.function).or_insert_with(read).clone()
        });
        let mut walk = marks.as_deref().map(|marks| Walk::new(&function, marks));
        let (mut steps, mut inlines) = (Vec::new(), Vec::new());
        let blamed = (depth > 0).then(|| self.blamed(frame, ending)).flatten();
        for happening in &frame.events {
            match happening {
                Happening::Gap => {
                    walk.iter_mut().for_each(Walk::lose_place);
                    self.push_gap(&mut steps);
                }
                Happening::Step(node, row) => {
                    let Some(walk) = &mut walk else { continue };
                    match (self.explorer.steps[row.site].kind, &function.nodes[*node].transfer) {
                        (Kind::Landing, _) => {
                            self.push_lines(&mut steps, walk, Some(*node));
                            walk.stay();
                        }
                        (Kind::Fork, Transfer::Branch(_) | Transfer::Switch(_)) => {
                            self.push_lines(&mut steps, walk, Some(*node));
                            walk.take(*node, row.word);
                        }
                        _ => {}
                    }
                }
                Happening::Call(call) if depth > 0 => {
                    let mut own = self.call_with_steps(frame, call, ending, depth - 1);
                    own.is_blamed = blamed.is_some_and(|it| std::ptr::eq(it, &**call));
                    match &mut walk {
                        // The lines show which inlined function a call is in.
                        Some(walk) => {
                            self.push_lines(&mut steps, walk, Some(call.node));
                            steps.push(Step::Call(own));
                        }
                        None => self.push_within_inlines(
                            &mut steps,
                            &mut inlines,
                            frame,
                            call.node,
                            own,
                        ),
                    }
                }
                Happening::Call(_) => {}
            }
        }
        if let Some(walk) = walk.as_mut().filter(|_| ending.time.is_some()) {
            self.push_lines(&mut steps, walk, None);
        }
        steps
    }

    fn push_lines(&mut self, steps: &mut Vec<Step<V>>, walk: &mut Walk<'_>, goal: Option<usize>) {
        match walk.lines_to(goal) {
            Some(lines) => steps.extend(lines.into_iter().map(Step::Line)),
            None => self.push_gap(steps),
        }
    }

    fn push_gap(&mut self, steps: &mut Vec<Step<V>>) {
        self.is_truncated = true;
        steps.extend((!matches!(steps.last(), Some(Step::Gap))).then_some(Step::Gap));
    }

    fn call_with_steps(
        &mut self,
        frame: &Frame<'r>,
        call: &Call<'r>,
        ending: Ending,
        depth: u32,
    ) -> path::Call<V> {
        let mut own = self.call(frame, call, ending, false);
        let Some(callee) = call.callee else { return own };
        let wish = self.explorer.wish_for(callee, depth, false, None, self.around);
        let (depth, ending) = (wish.depth, self.ending_of(frame, call, ending));
        if !self.is_followed(frame, call, wish) {
            own.status = own.status.or(Some(Shortfall::NotFollowed));
        } else if depth > 0 {
            own.status =
                own.status.or(self.explorer.has_refusals(callee).then_some(Shortfall::Refused));
            own.steps = self.steps(
                call.inner.as_ref().unwrap_or(&Frame::new(callee, 0)),
                ending,
                depth,
                false,
            );
        }
        own
    }

    /// A call without its steps. With `is_passed_on`, a result of unknown type is shown as the caller's.
    pub(super) fn call(
        &mut self,
        frame: &Frame<'r>,
        call: &Call<'r>,
        of_caller: Ending,
        is_passed_on: bool,
    ) -> path::Call<V> {
        let ending = self.ending_of(frame, call, of_caller);
        let place = self.nesting(frame, call.node).spot().position_in_source(self.around.targets);
        let mut signature = |target| self.explorer.catalog.signature(target, self.around);
        let own = call.callee.map(&mut signature).filter(|it| it.is_typed);
        let typed = own.or_else(|| is_passed_on.then(|| signature(frame.function)));
        let plain = typed.as_ref().zip(ending.word).and_then(|(it, word)| it.result_from(word));
        let result = match (plain, call.exit.or(call.back)) {
            (Some((field, bytes)), _) => {
                self.reading.values(std::slice::from_ref(field), &bytes).pop()
            }
            (None, row) => row.and_then(|row| self.values(&row).pop()),
        };
        let can_fail = call.callee.is_some_and(|it| self.explorer.can_fail(it, self.around));
        let given = [call.start, call.entry].into_iter().flatten().map(|row| self.values(&row));
        let arguments = given.into_iter().find(|values| !values.is_empty()).unwrap_or_default();
        path::Call {
            position: Position { function: self.callee_name(frame, call), ..place },
            arguments,
            result,
            time: call.start.map(|start| start.time),
            latency: call.start.zip(ending.time).map(|(start, end)| end.saturating_sub(start.time)),
            has_failed: can_fail && self.has_failed(call, ending.word) == Some(true),
            is_blamed: false,
            is_inlined: false,
            status: ending.time.is_none().then_some(Shortfall::Unfinished),
            steps: Vec::new(),
        }
    }

    /// Adds a call below a step for each inlined function that it is made from. `open` has the inlined
    /// copies that the last step ends in.
    pub(super) fn push_within_inlines(
        &mut self,
        mut steps: &mut Vec<Step<V>>,
        open: &mut Vec<Option<Scope>>,
        frame: &Frame<'r>,
        node: usize,
        call: path::Call<V>,
    ) {
        let levels = self.nesting(frame, node).levels;
        let copies =
            Vec::from_iter(levels.iter().skip(1).map(|level| level.scope.map(Scope::instance)));
        let shared = open.iter().zip(&copies).take_while(|(one, other)| one == other).count();
        for (depth, (copy, outer)) in copies.iter().zip(&levels).enumerate() {
            if depth >= shared || !matches!(steps.last(), Some(Step::Call(last)) if last.is_inlined)
            {
                let function = copy.and_then(Scope::name).map(String::from);
                steps.push(Step::Call(path::Call {
                    position: Position {
                        function,
                        file: outer.file,
                        line: outer.line,
                        source: None,
                    },
                    arguments: Vec::new(),
                    result: None,
                    time: None,
                    latency: None,
                    has_failed: false,
                    is_blamed: false,
                    is_inlined: true,
                    status: None,
                    steps: Vec::new(),
                }));
            }
            let Some(Step::Call(inlined)) = steps.last_mut() else { return };
            steps = &mut inlined.steps;
        }
        steps.push(Step::Call(call));
        *open = copies;
    }
}
