//! Sorts a log's rows into the calls that they happened in.
//!
//! A row belongs to a call if it has that call's function and identity. So the rows of a signal
//! handler, of another fiber, or of a callback from code without probes belong to none, and are left out.

use super::rows::{Row, Rows};
use crate::paths::analysis::{Callee, Target};
use crate::paths::probes::{Explorer, Kind};

/// One call of a function, as far as its probes saw it.
pub(super) struct Frame<'r> {
    pub(super) function: Target,
    identity: u64,
    pub(super) events: Vec<Happening<'r>>,
}

pub(super) enum Happening<'r> {
    /// A landing, a fork or a computation, at this node.
    Step(usize, Row<'r>),
    Call(Box<Call<'r>>),
    Gap,
}

pub(super) struct Call<'r> {
    pub(super) node: usize,
    pub(super) callee: Option<Target>,
    /// The identity that the callee has.
    identity: u64,
    /// `None` if the call began in a gap, or its probe was refused.
    pub(super) start: Option<Row<'r>>,
    pub(super) back: Option<Row<'r>>,
    /// The rows with the parameters and the result of a function that is called through a pointer.
    pub(super) entry: Option<Row<'r>>,
    pub(super) exit: Option<Row<'r>>,
    pub(super) inner: Option<Frame<'r>>,
}

struct Builder<'a, 'r> {
    explorer: &'a Explorer,
    /// The calls under way, the traced one first. Each but that is the last call of the one before,
    /// unless it began in a gap.
    stack: Vec<Frame<'r>>,
    has_gap: bool,
}

impl Call<'_> {
    /// One of which no row is known yet.
    fn unseen(node: usize, callee: Option<Target>, identity: u64) -> Self {
        Self {
            node,
            callee,
            identity,
            start: None,
            back: None,
            entry: None,
            exit: None,
            inner: None,
        }
    }
}

impl<'r> Frame<'r> {
    /// `locate` gives the function that a pointer leads to.
    pub(super) fn of(
        root: Target,
        rows: &Rows<'r>,
        explorer: &Explorer,
        locate: &mut dyn FnMut(&Row<'r>) -> Option<Target>,
    ) -> Self {
        let mut builder =
            Builder { explorer, stack: vec![Self::new(root, rows.frame)], has_gap: false };
        for row in &rows.rows {
            if row.follows_gap {
                builder.note_gap();
            }
            builder.add(*row, locate);
        }
        if rows.ends_in_gap {
            builder.note_gap();
        }
        builder.return_to(0);
        builder.stack.swap_remove(0)
    }

    pub(super) fn new(function: Target, identity: u64) -> Self {
        Self { function, identity, events: Vec::new() }
    }

    /// Its last call, if that has not been seen to return.
    fn open_call(&mut self) -> Option<&mut Call<'r>> {
        match self.events.last_mut()? {
            Happening::Call(call) if call.back.is_none() => Some(call),
            _ => None,
        }
    }
}

impl<'r> Builder<'_, 'r> {
    /// Nothing says whether the calls under way have ended in the gap, so later rows make new ones.
    fn note_gap(&mut self) {
        if let [_, .., innermost] = &mut self.stack[..] {
            innermost.events.push(Happening::Gap);
        }
        self.return_to(0);
        self.stack[0].events.push(Happening::Gap);
        self.has_gap = true;
    }

    /// Ends the frames above a position, and gives the lowest of them if no call takes it.
    fn return_to(&mut self, position: usize) -> Option<Frame<'r>> {
        let mut orphan = None;
        while self.stack.len() > position + 1 {
            let frame = self.stack.pop()?;
            let call = self.stack.last_mut()?.open_call();
            orphan = match call
                .filter(|it| it.identity == frame.identity && it.callee == Some(frame.function))
            {
                Some(call) => {
                    call.inner = Some(frame);
                    None
                }
                None => Some(frame),
            };
        }
        orphan
    }

    /// Makes the row's frame the top of the stack. Gives the frame that this has ended, if that
    /// began in a gap. `None` if the row is no part of the path.
    fn enter(&mut self, function: Target, row: &Row<'r>) -> Option<Option<Frame<'r>>> {
        let is_at =
            |identity: u64| identity == row.frame || (row.frame == 0 && row.stack <= identity);
        let top = self.stack.last_mut()?;
        if let Some(call) = top
            .open_call()
            .filter(|it| it.callee == Some(function) && is_at(it.identity) && it.inner.is_none())
        {
            let frame = Frame::new(function, call.identity);
            self.stack.push(frame);
            return Some(None);
        }
        if let Some(position) =
            self.stack.iter().rposition(|it| it.function == function && is_at(it.identity))
        {
            return Some(self.return_to(position));
        }
        (row.frame != 0).then_some(())?;
        if self.bridge(function, row.frame).is_some() {
            return Some(None);
        }
        self.has_gap.then_some(())?;
        let caller = self.stack.iter().rposition(|it| it.identity > row.frame)?;
        self.stack[caller].open_call().is_none().then_some(())?;
        let orphan = self.return_to(caller);
        self.stack.push(Frame { events: vec![Happening::Gap], ..Frame::new(function, row.frame) });
        Some(orphan)
    }

    /// Begins a call whose own probe the kernel has refused. It refuses all in a `notrace` function,
    /// so that one may have to begin too.
    fn bridge(&mut self, function: Target, identity: u64) -> Option<()> {
        let explorer = self.explorer;
        let site_in = |caller: Target, own: u64| {
            explorer.refused_call(caller, function).filter(|_| identity <= own)
        };
        let call = self.stack.last_mut()?.open_call().filter(|it| it.inner.is_none());
        let unseen = call.and_then(|it| Some(Frame::new(it.callee?, it.identity)));
        self.stack.extend(unseen.filter(|it| site_in(it.function, it.identity).is_some()));
        let mut callers = self.stack.iter().enumerate().rev();
        let (position, node) =
            callers.find_map(|(at, it)| Some((at, site_in(it.function, it.identity)?)))?;
        self.return_to(position);
        let call = Call::unseen(node, Some(function), identity);
        self.stack[position].events.push(Happening::Call(Box::new(call)));
        self.stack.push(Frame::new(function, identity));
        Some(())
    }

    fn add(
        &mut self,
        row: Row<'r>,
        locate: &mut dyn FnMut(&Row<'r>) -> Option<Target>,
    ) -> Option<()> {
        let step = self.explorer.steps.get(row.site)?;
        let (node, function) = (step.node, &self.explorer.opened.get(&step.function)?.function);
        let orphan = self.enter(step.function, &row)?;
        let pushed = if function.nodes[node].is_tail_call() {
            0
        } else {
            step.function.binary.arch().pushed_by_call()
        };
        let identity = row.stack.wrapping_sub(pushed);
        let call = |callee| Call::unseen(node, callee, identity);
        let (frame, callers) = self.stack.split_last_mut()?;
        match step.kind {
            Kind::Landing | Kind::Fork | Kind::Computation => {
                frame.events.push(Happening::Step(node, row))
            }
            Kind::Call => {
                let callee = match function.nodes[node].callee()? {
                    Callee::Known(target, _) => Some(*target),
                    Callee::Pointer(_) => locate(&row),
                    Callee::Named(_) | Callee::Unknown => None,
                };
                frame
                    .events
                    .push(Happening::Call(Box::new(Call { start: Some(row), ..call(callee) })));
            }
            Kind::Back if let Some(open) = frame.open_call().filter(|it| it.node == node) => {
                open.back = Some(row);
            }
            // A jump can lead to a return address too, and is no return.
            Kind::Back => {
                let inner = orphan.filter(|it| it.identity == identity)?;
                let callee = Some(inner.function);
                frame.events.push(Happening::Call(Box::new(Call {
                    back: Some(row),
                    inner: Some(inner),
                    ..call(callee)
                })));
            }
            Kind::Entry => _ = callers.last_mut()?.open_call()?.entry.get_or_insert(row),
            Kind::Exit => callers.last_mut()?.open_call()?.exit = Some(row),
        }
        Some(())
    }
}
