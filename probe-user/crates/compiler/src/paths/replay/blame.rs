//! Which callee a call's failure came from, as far as the path shows it.
//!
//! By its type alone, many an ordinary result has failed: a lookup that finds nothing, or a sign.

use std::rc::Rc;

use super::cause::Reason;
use super::frames::{Call, Frame, Happening};
use super::{Ending, Replay};
use crate::paths::analysis::{ResultFlow, Verdict};
use crate::paths::probes::{Kind, Watched};

impl<'r, V> Replay<'_, '_, V> {
    /// The callee whose failure a call has passed on, or has tested in order to fail.
    pub(super) fn blamed<'f>(
        &mut self,
        frame: &'f Frame<'r>,
        ending: Ending,
    ) -> Option<&'f Call<'r>> {
        let verdict = self.explorer.catalog.signature(frame.function, self.around).verdict.clone();
        let verdict = verdict.filter(|it| ending.word.is_some_and(|word| it.is_failure(word)))?;
        let opened = self.explorer.opened.get(&frame.function)?;
        let has_branches = opened.has.lines || opened.why.is_some();
        let why = opened.why.clone().or_else(|| self.unwatched(frame, &verdict))?;
        let tested = match self.reason(frame, ending, &why.0, &why.1) {
            Some(Reason::PassedOn(call)) => return Some(call),
            Some(Reason::Decided(.., tested)) => tested?,
            None if has_branches => return None,
            None => self.last_error(frame, ending, &why.1)?,
        };
        self.is_real_failure(frame, tested, ending)?.then_some(tested)
    }

    fn unwatched(
        &mut self,
        frame: &Frame<'r>,
        verdict: &Rc<Verdict>,
    ) -> Option<Rc<(ResultFlow, Watched)>> {
        if !self.explorer.unwatched.contains_key(&frame.function) {
            let function = self.function(frame)?;
            let found = self.explorer.watch(&function, verdict, self.around).map(Rc::new);
            self.explorer.unwatched.insert(frame.function, found);
        }
        self.explorer.unwatched.get(&frame.function)?.clone()
    }

    /// Without probes on the branches: the last call that can have a say in the result, if it gave an error.
    fn last_error<'f>(
        &mut self,
        frame: &'f Frame<'r>,
        ending: Ending,
        watched: &Watched,
    ) -> Option<&'f Call<'r>> {
        let is_tested = |node| watched.deciders.values().any(|calls| calls.contains(&node));
        let last = frame.events.iter().rev().find(|happening| match happening {
            Happening::Call(call) => is_tested(call.node) || watched.returned.contains(&call.node),
            other => matches!(other, Happening::Gap),
        });
        let Happening::Call(call) = last? else { return None };
        (is_tested(call.node) && self.gave_error(frame, call, ending)).then_some(call)
    }

    /// Whether a tested call that has failed by its type has really failed. A negative number is
    /// a failure if the caller returns the same error, or if a condition chose it. `None` if no probe tells.
    pub(super) fn is_real_failure(
        &mut self,
        frame: &Frame<'r>,
        call: &Call<'r>,
        of_caller: Ending,
    ) -> Option<bool> {
        let verdict = self.explorer.catalog.signature(call.callee?, self.around).verdict.clone()?;
        let mut ending = self.ending_of(frame, call, of_caller);
        let word = ending.word?;
        let is_error_number = !verdict.are_alike(word, u64::MAX)
            && (!frame.function.binary.is_user()
                || of_caller.word.is_some_and(|own| verdict.are_alike(own, word)));
        if !verdict.has_numbers() || verdict.is_failure(0) || is_error_number {
            return Some(true);
        }
        let mut frame = call.inner.as_ref()?;
        loop {
            let why = self.explorer.opened.get(&frame.function)?.why.clone()?;
            let call = match self.reason(frame, ending, &why.0, &why.1)? {
                Reason::Decided(_, row, _) if self.explorer.steps[row.site].kind == Kind::Fork => {
                    return Some(true);
                }
                Reason::Decided(.., None) => return Some(false),
                Reason::PassedOn(call) | Reason::Decided(.., Some(call)) => call,
            };
            let word = self.ending_of(frame, call, ending).word.or(ending.word);
            (frame, ending) = (call.inner.as_ref()?, Ending { word, ..ending });
        }
    }
}
