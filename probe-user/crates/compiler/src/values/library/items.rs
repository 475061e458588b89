//! Sequences, sets and maps: their length, their elements, and the search for a key.

use std::rc::Rc;

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{Expr, HandlerBuilder, LocalId, Space, Stmt, Word};
use probe_common::record::CollectionKind;
use probe_host::error::{Error, Result, with_article};

use super::walks::{Cursor, Walk};
use super::{Held, Tenure, Text, View};
use crate::lang::ast::Binary;
use crate::values::strings::literal;
use crate::values::{Form, Lowerer, Operand, Value};

/// No process has this much memory, so a larger size is a negative number or no size at all.
pub(super) const MAX_BYTES: u64 = 1 << 47;
/// What a search is taken to read for each entry, when it is held against the budget.
const BYTES_PER_ENTRY: u32 = 16;

#[derive(Clone)]
pub(in crate::values) struct Items {
    pub(in crate::values) storage: Storage,
    pub(in crate::values) count: Expr,
    pub(in crate::values) kind: CollectionKind,
    is_keyed: bool,
    pub(super) invariants: Vec<Expr>,
    pub(super) tenure: Tenure,
}

#[derive(Clone)]
pub(in crate::values) enum Storage {
    Contiguous {
        element: Type,
        start: Expr,
        space: Space,
    },
    /// Gives the element at an index.
    Indexed(Rc<dyn Fn(Expr) -> Operand>),
    Linked(Rc<dyn Walk>),
}

/// A loop through the entries that still lacks its body.
pub(in crate::values) struct Visit {
    pub(in crate::values) cursor: Cursor,
    turn: LocalId,
    /// How many entries the body has finished.
    pub(in crate::values) done: LocalId,
    turns: u32,
}

impl Items {
    pub(super) fn sequence(storage: Storage, count: Expr) -> Self {
        let (kind, invariants) =
            (CollectionKind { is_map: false, is_hashed: false }, vec![(&count).below(MAX_BYTES)]);
        Self { storage, count, kind, is_keyed: false, invariants, tenure: Tenure::Owned }
    }

    pub(in crate::values) fn borrowed(
        element: Type,
        start: Expr,
        count: Expr,
        space: Space,
    ) -> Option<Self> {
        Self::contiguous(element, start, count, space, Tenure::Borrowed)
    }

    pub(super) fn contiguous(
        element: Type,
        start: Expr,
        count: Expr,
        space: Space,
        tenure: Tenure,
    ) -> Option<Self> {
        element.size()?;
        Some(Self {
            tenure,
            ..Self::sequence(Storage::Contiguous { element, start, space }, count)
        })
    }

    pub(super) fn keyed(walk: impl Walk + 'static, count: Expr, kind: CollectionKind) -> Self {
        Self { kind, is_keyed: true, ..Self::sequence(Storage::Linked(Rc::new(walk)), count) }
    }

    pub(super) fn given(mut self, invariant: Expr) -> Self {
        self.invariants.push(invariant);
        self
    }

    /// The element at an index, where no walk is needed for it.
    fn at(&self, index: Expr) -> Option<Operand> {
        match &self.storage {
            Storage::Contiguous { element, start, space } => {
                Some(Operand::at(element.clone(), start + index * element.size()?, *space))
            }
            Storage::Indexed(at) => Some(at(index)),
            Storage::Linked(_) => None,
        }
    }

    /// Prepares a loop through `most` entries at most.
    pub(in crate::values) fn visit(&self, builder: &mut HandlerBuilder, most: u32) -> Visit {
        let [turn, done] = builder.locals();
        let (cursor, turns) = match &self.storage {
            Storage::Linked(walk) => (walk.cursor(builder), walk.turns(most)),
            _ => (
                Cursor {
                    start: Vec::new(),
                    step: Vec::new(),
                    entry: Vec::from_iter(self.at(turn.into())),
                },
                most,
            ),
        };
        Visit { cursor, turn, done, turns }
    }
}

impl Visit {
    /// Runs `body` for each of the first `count` entries, unless the turns run out before. Where
    /// the back end can't follow the walk to its end, it stops after the entries that it reached.
    pub(in crate::values) fn running(
        self,
        builder: &mut HandlerBuilder,
        what: &str,
        count: Expr,
        body: Vec<Stmt>,
    ) -> Vec<Stmt> {
        let Self { cursor: Cursor { mut start, step, .. }, turn, done, turns } = self;
        let mut all = vec![Stmt::when(count.at_most(done), vec![Stmt::Break])];
        if !step.is_empty() {
            let status = builder.local();
            let absent = vec![
                Stmt::require(
                    status.equals(u64::from(Status::Unsupported.code())),
                    Status::Inconsistent,
                ),
                Stmt::require(done.into(), Status::Unsupported),
                Stmt::Break,
            ];
            all.push(Stmt::Try { what: what.to_owned(), body: step, status: Some(status), absent });
        }
        all.extend(body.into_iter().chain([done.set(done + 1)]));
        let count = u64::from(turns).into();
        start.extend([
            done.set(0),
            Stmt::Loop { counter: turn, count, limit: turns, is_elastic: true, body: all },
        ]);
        start
    }
}

impl Lowerer<'_> {
    /// `len()`, which is in bytes for a string.
    pub(in crate::values) fn length_of(&mut self, operand: &Operand) -> Result<Expr> {
        let length =
            self.while_alive(operand, |lowerer, operand| {
                let length = match (lowerer.hold(operand), &operand.form, operand.ty.kind()) {
                    (
                        Some(Held {
                            steps,
                            view:
                                View::Text(Text { length, .. })
                                | View::Items(Items { count: length, .. }),
                            ..
                        }),
                        ..,
                    ) => length.after(steps),
                    (Some(Held { view: View::Array(array), .. }), ..) => {
                        lowerer.length_of(&array)?
                    }
                    (_, Form::Slice(count), _) => lowerer.whole_length(count),
                    _ if operand.is_string() => lowerer.string_length(operand)?,
                    (.., Kind::Array { len: Some(len), .. }) => (*len).into(),
                    _ => {
                        return Err(Error::request(format!(
                            "{} has no length",
                            with_article(&operand.ty)
                        ))
                        .hint("len() takes a string, an array, a sequence or a map"));
                    }
                };
                Ok(Operand::computed(Type::integer(64, true), length, operand.space))
            })?;
        Ok(length.location.bits(0, 64))
    }

    /// `of[index]`, if `of` is of a library type that has elements.
    pub(in crate::values) fn library_element(
        &mut self,
        of: &Operand,
        index: &Value,
    ) -> Result<Option<Operand>> {
        if !matches!(View::of(of), Some(View::Text(_) | View::Items(_) | View::Array(_))) {
            return Ok(None);
        }
        self.refuse_late_index(of, index)?;
        let element = |lowerer: &mut Lowerer<'_>, of: &Operand| {
            let Some(Held { mut steps, view, recheck, .. }) = lowerer.hold(of) else {
                return Ok(of.clone());
            };
            if let View::Items(items @ Items { is_keyed: true, .. }) = &view {
                let (found, entry) = lowerer.search(items, index, &mut steps)?;
                steps.extend(recheck.into_iter().chain([Stmt::require(found, Status::Undefined)]));
                return Ok(entry.after(steps));
            }
            let position = lowerer.number(index.clone())?.1;
            let position = lowerer.builder.keep(position, &mut steps);
            let (count, element) = match &view {
                View::Items(items) => match items.at(position.clone()) {
                    Some(element) => (items.count.clone(), element),
                    None => {
                        let (found, entry) = lowerer
                            .scan(items, &mut steps, |_, visit| Ok(visit.done.equals(&position)))?;
                        (found.select(u64::MAX.into(), 0.into()), entry)
                    }
                },
                View::Array(array) => {
                    (lowerer.length_of(array)?, lowerer.element(array.clone(), position.clone())?)
                }
                View::Text(text) => {
                    (text.length.clone(), lowerer.character(text, &position, of.space)?)
                }
                _ => return Ok(of.clone()),
            };
            steps.push(Stmt::require(position.below(count), Status::Undefined));
            Ok(element.after(steps))
        };
        self.while_alive(of, element).map(Some)
    }

    fn character(&mut self, text: &Text, index: &Expr, space: Space) -> Result<Operand> {
        let far = Operand::at(Type::char(), &text.data + index, space).location.bits(0, 8);
        let byte = match &text.inline {
            Some((is_inline, array)) => is_inline
                .clone()
                .select(self.element(array.clone(), index.clone())?.location.bits(0, 8), far),
            None => far,
        };
        Ok(Operand::computed(Type::integer(8, false), byte, space))
    }

    /// `of[from..to]`, if `of` is of a library type that has elements. Without bounds it is all of it.
    pub(in crate::values) fn library_slice(
        &mut self,
        of: &Operand,
        bounds: Option<[Expr; 2]>,
    ) -> Result<Option<Operand>> {
        let Some(Held { mut steps, view, recheck, .. }) = self.hold(of) else { return Ok(None) };
        let count = match &view {
            View::Text(text) => text.length.clone(),
            View::Items(items) => items.count.clone(),
            View::Array(array) => self.length_of(array)?,
            _ => return Ok(None),
        };
        if self.is_outlived(of) {
            return Err(Error::request("this parameter's content may be gone at the return")
                .hint("put all of the expression in @entry()"));
        }
        let [from, to] =
            bounds.unwrap_or([0.into(), count.clone()]).map(|it| self.builder.keep(it, &mut steps));
        steps.push(Stmt::require((&from).at_most(&to) & (&to).at_most(count), Status::Undefined));
        let length = to - &from;
        let first = match view {
            View::Text(text) => {
                let data = match (&text.inline, of.subject().and_then(|it| View::of(&it))) {
                    (
                        Some((is_inline, _)),
                        Some(View::Text(Text { inline: Some((_, array)), .. })),
                    ) => is_inline.clone().select(array.address()?.location.bits(0, 64), text.data),
                    _ => text.data,
                };
                let part = Text::new(data + from, length, text.tenure);
                return Ok(Some(self.read_text(&part, of.space, steps, recheck)));
            }
            View::Array(array) => self.slice(&array, from.clone(), &from + &length)?,
            View::Items(items @ Items { storage: Storage::Contiguous { .. }, .. })
                if let Some(first) = items.at(from) =>
            {
                Operand { ty: first.ty.array(length.as_const()), ..first }
            }
            _ => {
                return Err(Error::request(format!(
                    "the elements of {} don't lie side by side",
                    with_article(&of.ty)
                ))
                .hint("take single elements, or show all of it"));
            }
        };
        // A slice's count is evaluated before its elements.
        Ok(Some(first.after(steps.clone()).in_form(Form::Slice(length.after(steps)))))
    }

    /// Whether a sequence or a set has the element, or a map the key. `None` for any other type.
    pub(in crate::values) fn has_item(
        &mut self,
        of: &Operand,
        wanted: &Value,
    ) -> Result<Option<Expr>> {
        if !matches!(View::of(of), Some(View::Items(_))) {
            return Ok(None);
        }
        self.refuse_late_index(of, wanted)?;
        let found = self.while_alive(of, |lowerer, of| {
            let Some(Held { mut steps, view: View::Items(items), recheck, .. }) = lowerer.hold(of)
            else {
                return Ok(of.clone());
            };
            let (found, _) = lowerer.search(&items, wanted, &mut steps)?;
            Ok(Operand::computed(Type::bool(), found.after([steps, recheck].concat()), of.space))
        })?;
        found.truth().map(Some)
    }

    /// What is looked up where the call began can't depend on the return.
    fn refuse_late_index(&mut self, of: &Operand, index: &Value) -> Result<()> {
        let is_known = self.number(index.clone()).is_ok_and(|(_, it)| it.as_const().is_some())
            || self.operand(index.clone()).is_ok_and(|it| literal(&it).is_some());
        if is_known || !self.is_outlived(of) {
            return Ok(());
        }
        Err(Error::request("this is read at the function's entry, so its index must be a constant")
            .hint("put all of the expression in @entry()"))
    }

    /// Compares each key in turn, since a probe can't run the program's hash or comparison.
    fn search(
        &mut self,
        items: &Items,
        wanted: &Value,
        steps: &mut Vec<Stmt>,
    ) -> Result<(Expr, Operand)> {
        let wanted = match self.with_text_read(wanted.clone())? {
            Value::Object(text) if text.is_string() && literal(&text).is_none() => {
                let mut copy = self.string_copy(&text)?;
                if let Location::Buffer(_, fill) = &mut copy.location {
                    steps.append(fill);
                }
                Value::Object(copy)
            }
            Value::Word(ty, word) => Value::Word(ty, self.builder.keep(word, steps)),
            other => other,
        };
        self.scan(items, steps, |lowerer, visit| {
            let key = Value::Object(visit.cursor.entry[0].clone().without_owner());
            let is_it = lowerer.binary(Binary::Eq, key, wanted)?;
            lowerer.truth(is_it)
        })
    }

    /// Walks to the first entry that passes the test. Gives whether there is one, and its value.
    fn scan(
        &mut self,
        items: &Items,
        steps: &mut Vec<Stmt>,
        test: impl FnOnce(&mut Self, &Visit) -> Result<Expr>,
    ) -> Result<(Expr, Operand)> {
        let most = (self.around.limits.max_bytes / BYTES_PER_ENTRY).max(1);
        let (visit, found) = (items.visit(&mut self.builder, most), self.builder.local());
        let (done, value) = (visit.done, visit.cursor.entry.last().cloned());
        let body = vec![Stmt::when(test(self, &visit)?, vec![found.set(1), Stmt::Break])];
        let wanted = self.builder.keep((&items.count).capped_at(u64::from(most)), steps);
        steps.push(found.set(0));
        steps.extend(visit.running(&mut self.builder, "", wanted, body));
        steps.push(Stmt::require(found | done.equals(&items.count), Status::Truncated));
        Ok((
            found.into(),
            value.ok_or_else(|| Error::request("the size of its elements is not known"))?,
        ))
    }
}
