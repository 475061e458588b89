//! Follows a failure from the traced call down to the condition that chose it.
//!
//! In each call, the last of these explains the result: a callee whose failure was passed on, a
//! branch that led to a failure, or an instruction that computed the result. If the branch tested a
//! callee that had failed, the search goes on in there. A negative number that the callee has only
//! computed, such as a sign or a parsed value, is no failure.

use std::collections::BTreeSet;

use probe_common::path::{self, Cause, Position, Shortfall, Step};

use super::frames::{Call, Frame, Happening};
use super::rows::Row;
use super::unseen::may_have_passed_refusal;
use super::{Ending, Replay};
use crate::paths::analysis::{Function, Passage, ResultFlow, Target, Transfer};
use crate::paths::probes::{Kind, Watched};

/// What explains the result of one call.
pub(super) enum Reason<'f, 'r> {
    PassedOn(&'f Call<'r>),
    /// A node with its row, and the failed call that it tested.
    Decided(usize, &'f Row<'r>, Option<&'f Call<'r>>),
}

impl<'r, V> Replay<'_, '_, V> {
    /// The chain of calls to the cause of a failed call, and that cause.
    pub(super) fn cause(&mut self, root: &Frame<'r>, ending: Ending) -> (Vec<Step<V>>, Cause<V>) {
        let mut chain: Vec<(&Frame<'r>, &Call<'r>, Ending)> = Vec::new();
        let (mut frame, mut ending) = (root, ending);
        let mut cause =
            self.without_place(self.name_of(root.function), self.why_undecided(root.function));
        // Once a callee was only tested, its caller's condition is a better answer than none.
        let (mut is_decided, mut is_open_ended) = (false, false);
        while let Some(why) =
            self.explorer.opened.get(&frame.function).and_then(|it| it.why.clone())
        {
            let (call, is_passed_on) = match self.reason(frame, ending, &why.0, &why.1) {
                Some(Reason::PassedOn(call)) => (call, true),
                Some(Reason::Decided(node, row, tested)) => {
                    (cause, is_decided) = (self.decided_at(frame, node, row, &why.0), true);
                    let tested =
                        tested.filter(|it| self.is_real_failure(frame, it, ending) != Some(false));
                    let Some(call) = tested else { break };
                    (call, false)
                }
                None => break,
            };
            chain.push((frame, call, ending));
            let wish = call.callee.map(|callee| {
                let passed_on_by = Some(&why.0.verdict).filter(|_| is_passed_on);
                self.explorer.wish_for(callee, 0, true, passed_on_by, self.around)
            });
            let is_followed =
                wish.is_some_and(|wish| wish.why.is_some() && self.is_followed(frame, call, wish));
            if !is_decided {
                let followed = call.callee.filter(|_| is_followed);
                let shortfall =
                    followed.map_or(Shortfall::NotFollowed, |it| self.why_undecided(it));
                cause = self.without_place(self.callee_name(frame, call), shortfall);
            }
            if !is_followed {
                is_open_ended = true;
                break;
            }
            let Some(inner) = &call.inner else { break };
            let own = self.ending_of(frame, call, ending);
            (frame, ending) = (inner, Ending { word: own.word.or(ending.word), ..own });
        }
        let mut steps = Vec::new();
        for (frame, call, ending) in chain.into_iter().rev() {
            let own = self.call(frame, call, ending, true);
            let status = own
                .status
                .or((steps.is_empty() && is_open_ended).then_some(Shortfall::NotFollowed));
            let own = path::Call { steps, status, has_failed: true, is_blamed: true, ..own };
            steps = Vec::new();
            self.push_within_inlines(&mut steps, &mut Vec::new(), frame, call.node, own);
        }
        (steps, cause)
    }

    pub(super) fn reason<'f>(
        &mut self,
        frame: &'f Frame<'r>,
        ending: Ending,
        flow: &ResultFlow,
        watched: &Watched,
    ) -> Option<Reason<'f, 'r>> {
        let (function, word) = (self.function(frame)?, ending.word?);
        let sources = self.sources(frame, flow);
        let is_dropped = |position| sources.as_ref().is_some_and(|it| !it.contains(&position));
        let mut possible = None;
        for (position, happening) in frame.events.iter().enumerate().rev() {
            match happening {
                // What is missing may have been the real reason.
                Happening::Gap => return None,
                // Its result is unknown, so it counts only if it has chosen the same failure.
                Happening::Call(call) if call.start.is_none() && call.back.is_none() => {
                    let inner =
                        call.inner.as_ref().filter(|_| watched.returned.contains(&call.node));
                    let why =
                        inner.and_then(|it| self.explorer.opened.get(&it.function)?.why.clone());
                    if inner.zip(why).is_some_and(|(inner, why)| {
                        self.reason(inner, ending, &why.0, &why.1).is_some()
                    }) {
                        return Some(Reason::PassedOn(call));
                    }
                }
                Happening::Call(_) if is_dropped(position) => {}
                Happening::Call(call) if watched.returned.contains(&call.node) => {
                    let own = self.ending_of(frame, call, ending).word;
                    let is_alike = own.is_some_and(|own| flow.verdict.are_alike(own, word));
                    match self.has_failed(call, own) {
                        Some(false) => {}
                        None if !flow.verdict.is_in_result_register() => {
                            _ = possible.get_or_insert(Reason::PassedOn(call))
                        }
                        _ if is_alike => {
                            let mut rivals = sources.iter().flat_map(|it| it.range(..position));
                            let has_rival = rivals.any(|at| {
                                let Happening::Call(rival) = &frame.events[*at] else {
                                    return false;
                                };
                                let own = self.ending_of(frame, rival, ending).word;
                                own.is_some_and(|own| flow.verdict.are_alike(own, word))
                                    && self.has_failed(rival, own) != Some(false)
                            });
                            return (!has_rival).then_some(Reason::PassedOn(call));
                        }
                        _ => {}
                    }
                }
                Happening::Call(_) => {}
                Happening::Step(_, row)
                    if self.explorer.steps[row.site].kind == Kind::Computation
                        && is_dropped(position) => {}
                Happening::Step(node, row) => {
                    let Some(tested) = watched.deciders.get(node) else { continue };
                    let Some(is_decisive) = self.weigh(&function, flow, *node, row, word) else {
                        continue;
                    };
                    let failed = self.failed_among(frame, ending, position, tested, watched);
                    // Nothing is read through a null pointer, so another has taken its place.
                    let failed = failed.filter(|it| {
                        self.gave_error(frame, it, ending)
                            || !flow.dereferenced_calls(*node).contains(&it.node)
                    });
                    let rivals = watched.rivals.get(node).filter(|_| failed.is_none());
                    if rivals.is_some_and(|it| {
                        self.failed_among(frame, ending, position, it, watched).is_some()
                    }) {
                        return None;
                    }
                    let reason = Reason::Decided(*node, row, failed);
                    if is_decisive {
                        return Some(reason);
                    }
                    possible.get_or_insert(reason);
                }
            }
        }
        possible.filter(|_| !may_have_passed_refusal(self.explorer, frame))
    }

    /// The positions of the events that can have made a call's result. `None` if that can't be told.
    fn sources(&self, frame: &Frame<'r>, flow: &ResultFlow) -> Option<BTreeSet<usize>> {
        let opened = self.explorer.opened.get(&frame.function)?;
        let nodes = &opened.function.nodes;
        if matches!(frame.events.last()?, Happening::Call(last) if nodes[last.node].is_tail_call())
        {
            return Some([frame.events.len() - 1].into());
        }
        let is_probed =
            |node| opened.probed_nodes.probed.contains(&node) && !nodes[node].is_tail_call();
        let (mut positions, mut passages) = (Vec::new(), Vec::new());
        for (position, happening) in frame.events.iter().enumerate() {
            let passage = match happening {
                Happening::Step(node, row)
                    if self.explorer.steps[row.site].kind != Kind::Landing =>
                {
                    Passage { node: *node, is_taken: row.word != 0 }
                }
                Happening::Call(call) => Passage { node: call.node, is_taken: false },
                // What came before a gap or an exception says nothing of the way after it.
                Happening::Step(..) | Happening::Gap => {
                    positions.clear();
                    passages.clear();
                    continue;
                }
            };
            if is_probed(passage.node) {
                positions.push(position);
                passages.push(passage);
            }
        }
        let sources = flow.sources(&passages, is_probed)?;
        Some(sources.into_iter().map(|at| positions[at]).collect())
    }

    /// The failed call that the event at a position has tested, by itself or through a helper.
    fn failed_among<'f>(
        &mut self,
        frame: &'f Frame<'r>,
        ending: Ending,
        position: usize,
        tested: &BTreeSet<usize>,
        watched: &Watched,
    ) -> Option<&'f Call<'r>> {
        let mut is_replaced = false;
        for (position, call) in newest_calls(&frame.events[..position], tested) {
            let given = watched.helpers.get(&call.node).into_iter();
            let mut given = given.flat_map(|nodes| newest_calls(&frame.events[..position], nodes));
            if let Some((_, judged)) = given.find(|(_, it)| self.gave_error(frame, it, ending)) {
                return Some(judged);
            }
            let can_fail = call
                .callee
                .is_some_and(|it| !it.is_go() || self.explorer.can_fail(it, self.around));
            let word = self.ending_of(frame, call, ending).word;
            match self.has_failed(call, word).filter(|_| can_fail) {
                Some(true) if !is_replaced || self.gave_error(frame, call, ending) => {
                    return Some(call);
                }
                // After a lookup that found nothing, the test is of what was made in its place.
                Some(false) => is_replaced = true,
                _ => {}
            }
        }
        None
    }

    /// Whether a call failed with more than a null pointer or `false`, which a helper may well accept.
    pub(super) fn gave_error(
        &mut self,
        frame: &Frame<'r>,
        call: &Call<'r>,
        ending: Ending,
    ) -> bool {
        let word = self.ending_of(frame, call, ending).word;
        let verdict = call
            .callee
            .and_then(|it| self.explorer.catalog.signature(it, self.around).verdict.clone());
        self.has_failed(call, word) == Some(true)
            && verdict.zip(word).is_some_and(|(verdict, word)| !verdict.are_alike(word, 0))
    }

    /// Whether a step surely explains a result, or only may. `None` if it doesn't.
    fn weigh(
        &self,
        function: &Function,
        flow: &ResultFlow,
        node: usize,
        row: &Row<'_>,
        word: u64,
    ) -> Option<bool> {
        let doom = match function.nodes[node].transfer {
            // Its value may have been dropped for an earlier failure.
            _ if self.explorer.steps[row.site].kind == Kind::Computation => return Some(false),
            _ if self.explorer.steps[row.site].kind == Kind::Landing => return None,
            Transfer::Switch(_) => flow.case(node, function.node_at(row.word)?),
            _ => flow.decision(node)[usize::from(row.word != 0)].take(),
        };
        doom.filter(|doom| doom.explains(word, &flow.verdict)).map(|doom| doom.is_decisive)
    }

    fn decided_at(
        &mut self,
        frame: &Frame<'r>,
        node: usize,
        row: &Row<'r>,
        flow: &ResultFlow,
    ) -> Cause<V> {
        let Some(function) = self.function(frame) else {
            return self.without_place(None, Shortfall::Undecided);
        };
        // A conditional move has the line of the value that it moves.
        let is_branch = matches!(function.nodes[node].transfer, Transfer::Branch(_));
        let place = |node| self.nesting(frame, node).spot();
        let own = Some(place(node)).filter(|spot| is_branch && spot.line.is_some());
        let position = own
            .unwrap_or_else(|| place(flow.comparison(node)))
            .position_in_source(self.around.targets);
        Cause {
            position,
            instruction: Some(function.instruction_name(node)),
            values: self.values(row),
            status: None,
        }
    }

    fn why_undecided(&self, function: Target) -> Shortfall {
        if self.explorer.has_refusals(function) { Shortfall::Refused } else { Shortfall::Undecided }
    }

    fn without_place(&self, function: Option<String>, status: Shortfall) -> Cause<V> {
        let position = Position { function, ..Position::default() };
        Cause { position, instruction: None, values: Vec::new(), status: Some(status) }
    }
}

/// The last call at each of these nodes with its position, the newest first. Only those can have been tested.
fn newest_calls<'f, 'r>(
    events: &'f [Happening<'r>],
    nodes: &BTreeSet<usize>,
) -> impl Iterator<Item = (usize, &'f Call<'r>)> + use<'f, 'r> {
    let mut unseen = nodes.clone();
    events.iter().enumerate().rev().filter_map(move |(position, happening)| match happening {
        Happening::Call(call) if unseen.remove(&call.node) => Some((position, &**call)),
        _ => None,
    })
}
