//! Writing a library type, or an object of a dynamic type, as what it holds.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Member, Type};
use probe_common::Status;
use probe_common::plan::{BufferId, BufferRange, Expr, Stmt, Width, Word};
use probe_common::record::{Alternative, Field, Shape, Slot};
use probe_host::error::Result;

use super::parts::Parts;
use super::{Capture, Captured};
use crate::values::copying::certain_absence;
use crate::values::library::{Choice, Content, Held, Interface, Items, View, counted_room};
use crate::values::{Form, Lowerer, Operand, Ty, Value};

/// How much code a handler may have spent on views, for one more to be shown at each depth. Deep
/// ones are left out first. One string counts as 1.
const ALLOWANCE_BY_DEPTH: [u32; 6] = [96, 72, 56, 44, 36, 28];
/// The most alternatives that one value is tested for.
const MAX_CASES: usize = 512;
/// The tail of a value that is carried from a function's entry.
const CARRIED_TAIL: u32 = 512;

/// Where a value stands among those around it.
#[derive(Clone)]
pub(super) struct Nesting {
    /// The record that has the tail, and where in it the buffer that is being filled will stand.
    pub(super) root: BufferId,
    pub(super) base: Expr,
    /// How many views and loops are around it, and how often it may occur in one record.
    pub(super) views: usize,
    pub(super) loops: u8,
    pub(super) times: u64,
    /// Whether a string has a room of its own, which the budget can't cut.
    pub(super) has_own_room: bool,
}

impl Nesting {
    /// Each loop is a function with a frame on BPF's small stack.
    pub(super) const MAX_LOOPS: u8 = 3;

    pub(super) fn top(root: BufferId) -> Self {
        Self { root, base: 0.into(), views: 0, loops: 0, times: 1, has_own_room: true }
    }
}

/// The alternatives of one value, of which the first whose condition holds is recorded.
#[derive(Default)]
struct Cases(Vec<(Expr, Alternative, Vec<Stmt>)>);

impl Cases {
    fn add(&mut self, condition: Expr, captured: Captured, show: impl FnOnce(Slot) -> Alternative) {
        self.0.push((condition, show(captured.slot), captured.body));
    }

    /// `otherwise` is the value's status if none holds.
    fn written(self, index: BufferRange, mut steps: Vec<Stmt>, otherwise: Status) -> Captured {
        let (mut chain, mut alternatives) = (vec![Stmt::fail(otherwise)], Vec::new());
        for (at, (condition, alternative, mut then)) in self.0.into_iter().enumerate().rev() {
            then.push(index.poke(0, Width::W32, (at as u64).into()));
            chain = if condition == Expr::Const(1) {
                then
            } else {
                vec![Stmt::If { condition, then, otherwise: chain }]
            };
            alternatives.push(alternative);
        }
        alternatives.reverse();
        steps.extend(chain);
        Captured::at(index.offset, Shape::Choice(alternatives), steps)
    }
}

impl Captured {
    /// What is left out to keep the handler small.
    pub(super) fn too_deep() -> Self {
        Self::absent(Status::Truncated)
    }
}

impl Lowerer<'_> {
    /// A value with copies of all that its library types hold, so that it can be kept or be a key.
    pub(in crate::values) fn self_contained(
        &mut self,
        operand: Operand,
        is_key: bool,
    ) -> Result<Operand> {
        let operand = self.counted_text(operand.without_owner())?;
        if !operand.holds_library_type() {
            return Ok(operand);
        }
        self.packed(is_key, |capture| capture.write(&operand))
    }

    pub(in crate::values) fn packed_interface_value(
        &mut self,
        interface: &Interface,
        descriptor: &Expr,
        own: &Type,
    ) -> Result<Operand> {
        self.packed(true, |capture| capture.interface_value(interface, descriptor, own))
    }

    fn packed(
        &mut self,
        is_key: bool,
        write: impl FnOnce(&mut Capture<'_, '_>) -> Result<Captured>,
    ) -> Result<Operand> {
        let whole = self.builder.buffer(0);
        let mut capture = Capture::new(self, whole.buffer, "", is_key);
        capture.nesting.has_own_room = false;
        let Captured { slot, body } = write(&mut capture)?;
        let (start, _) = if is_key {
            self.close_tail(whole.buffer, true)
        } else {
            self.close_tail_at(whole.buffer, CARRIED_TAIL)
        };
        let size = self.builder.extend(whole.buffer, 8, 8).offset + 8;
        let absence = certain_absence(&body);
        let fill = [vec![Stmt::Clear(whole.buffer)], start, body].concat();
        let ty = Ty::Shown(Shape::Packed { slot: Box::new(slot), size });
        let packed = self.recordable(Value::Stored(ty, whole.part(0, size), fill))?;
        Ok(Operand { location: absence.map_or(packed.location, Location::Absent), ..packed })
    }
}

impl Capture<'_, '_> {
    /// Whether the handler can afford that much more code at this depth.
    fn spend(&mut self, cost: u32) -> bool {
        let spent = &mut self.lowerer.spent_on_views;
        let can =
            ALLOWANCE_BY_DEPTH.get(self.nesting.views).is_some_and(|allowed| *spent < *allowed);
        *spent += if can { cost } else { 0 };
        can
    }

    fn within_view<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> T {
        let inner =
            Nesting { views: self.nesting.views + 1, has_own_room: false, ..self.nesting.clone() };
        let outer = std::mem::replace(&mut self.nesting, inner);
        let written = write(self);
        self.nesting = outer;
        written
    }

    /// `None` if it is to be shown as its C type says.
    pub(super) fn library(&mut self, operand: &Operand) -> Result<Option<Captured>> {
        let cost = match View::of(operand).filter(|_| !self.is_raw) {
            None if self.nesting.views == 0 && self.effort.is_at_top() && !self.is_raw => {
                return self.dynamic(operand);
            }
            None => return Ok(None),
            Some(View::Pointer(inner) | View::Array(inner)) => return self.write(&inner).map(Some),
            Some(View::Text(_)) => 1,
            Some(View::Items(_)) => 2,
            Some(View::Choice(choice)) if choice.arms.len() > MAX_CASES => return Ok(None),
            Some(View::Choice(choice)) => choice.arms.len() as u32 / 4,
            Some(View::Interface(_)) => 6,
        };
        if !self.spend(cost) {
            return Ok(Some(Captured::too_deep()));
        }
        if operand.is_library_text() {
            let text = self.lowerer.counted_text(operand.clone())?;
            return self.write(&text).map(Some);
        }
        let Some(Held { steps, view, subject, recheck }) = self.lowerer.hold(operand) else {
            return Ok(None);
        };
        let mut captured = self.within_view(|this| match view {
            View::Items(items) => this.collection(&items, steps),
            View::Choice(choice) => this.choice(choice, &subject, steps),
            View::Interface(interface) => this.interface(&interface, &operand.ty, steps),
            _ => Ok(Captured::absent(Status::Unsupported)),
        })?;
        captured.body.extend(
            recheck.into_iter().filter(|_| !matches!(captured.slot.shape, Shape::Absent(_))),
        );
        Ok(Some(captured))
    }

    /// A value that is always shown as this word.
    pub(super) fn word(&mut self, word: &str) -> Result<Captured> {
        let only = Cases(vec![(1.into(), Alternative::Word(word.into()), Vec::new())]);
        Ok(only.written(self.room(4)?, Vec::new(), Status::Unsupported))
    }

    /// An array whose elements hold library types.
    pub(super) fn sequence(&mut self, items: &Items) -> Result<Captured> {
        match self.spend(2) {
            true => self.within_view(|this| this.collection(items, Vec::new())),
            false => Ok(Captured::too_deep()),
        }
    }

    pub(super) fn counted(&mut self, text: &Operand) -> Result<Captured> {
        let max = self.limits().max_string;
        let Location::Buffer(range, fill) = &text.location else {
            return Ok(Captured::absent(text.location.absence().unwrap_or(Status::Unsupported)));
        };
        let from = range.part(0, counted_room(max) + 8);
        if !self.nesting.has_own_room {
            return self.tail_text(from, fill.clone());
        }
        let to = self.room(from.len.into())?;
        let body = [fill.clone(), vec![Stmt::Copy { to, from }]].concat();
        Ok(Captured::at(to.offset, Shape::Text { size: counted_room(max), max }, body))
    }

    fn choice(
        &mut self,
        mut choice: Choice,
        subject: &Operand,
        mut steps: Vec<Stmt>,
    ) -> Result<Captured> {
        let (index, mut cases, read) = (self.room(4)?, Cases::default(), choice.tag.clone());
        choice.tag = self.lowerer.builder.keep(choice.tag, &mut steps);
        for (position, arm) in choice.arms.iter().enumerate() {
            let (name, is_it) = (arm.name.clone(), choice.is(position));
            let mut content = |member: &Member| self.part(&subject.field(member), None, None);
            match &arm.content {
                Content::Nothing => cases.0.push((is_it, Alternative::Word(name), Vec::new())),
                Content::One(all) => {
                    cases.add(is_it, content(all)?, |slot| Alternative::Variant(name, slot))
                }
                Content::Tuple(_, fields) => {
                    let parts = fields.iter().map(content).collect::<Result<Vec<_>>>()?;
                    let (slots, bodies): (_, Vec<_>) =
                        parts.into_iter().map(|it| (it.slot, it.body)).unzip();
                    cases.0.push((is_it, Alternative::TupleVariant(name, slots), bodies.concat()));
                }
                Content::Numbered(all) => {
                    let value = content(all)?;
                    let number = Operand::computed(
                        Type::integer(32, true),
                        (position as u64).into(),
                        subject.space,
                    );
                    let both = named([("value", value), ("index", self.write(&number)?)]);
                    cases.add(is_it, both, Alternative::Plain);
                }
            }
        }
        let mut captured = cases.written(index, steps, Status::Inconsistent);
        if matches!(subject.location, Location::Memory(..)) {
            captured.body.push(Stmt::require(read.equals(&choice.tag), Status::Inconsistent));
        }
        Ok(captured)
    }

    fn interface(
        &mut self,
        interface: &Interface,
        own: &Type,
        steps: Vec<Stmt>,
    ) -> Result<Captured> {
        let (index, descriptor) = (self.room(4)?, self.lowerer.builder.local());
        let name = self.lowerer.go_type_name(interface, &descriptor.into());
        let name = self.value(&name)?;
        let value =
            self.guarded(|this| this.interface_value(interface, &descriptor.into(), own))?;
        let mut cases =
            Cases(vec![(interface.is_nil(), Alternative::Word("nil".into()), Vec::new())]);
        let mut both = named([("type", name), ("value", value)]);
        let common =
            [vec![descriptor.set(interface.descriptor())], std::mem::take(&mut both.body)].concat();
        let steps = [steps, vec![Stmt::when(interface.is_nil().is_zero(), common)]].concat();
        if let Shape::Struct(fields) = &both.slot.shape
            && self.nesting.loops < Nesting::MAX_LOOPS
        {
            let text = self.lowerer.error_text(interface, &descriptor.into());
            let Captured { slot, body } = self.value(&text)?;
            let all = [fields.clone(), vec![Field { name: "text".into(), slot }]].concat();
            cases.add(
                self.lowerer.is_known_error(&descriptor.into()),
                Captured::at(0, Shape::Struct(all), body),
                Alternative::Plain,
            );
        }
        cases.add(1.into(), both, Alternative::Plain);
        Ok(cases.written(index, steps, Status::Unsupported))
    }

    fn interface_value(
        &mut self,
        interface: &Interface,
        descriptor: &Expr,
        own: &Type,
    ) -> Result<Captured> {
        let (index, mut cases, mut steps) = (self.room(4)?, Cases::default(), Vec::new());
        // An interface deep within other values is tried only as Go's basic types.
        let named = (self.nesting.views <= 1).then_some(own);
        for (is_it, value) in
            self.lowerer.interface_values(interface, descriptor, named, &mut steps)
        {
            if value.ty.record().is_none() || self.spend(1) {
                let value = self.within_view(|this| this.part(&value, None, None))?;
                cases.add(is_it, value, Alternative::Plain);
            }
        }
        Ok(cases.written(index, steps, Status::Unsupported))
    }

    /// An object as the type that it really has. One that no candidate fits has its declared type.
    fn dynamic(&mut self, object: &Operand) -> Result<Option<Captured>> {
        let mut steps = Vec::new();
        let candidates = self.lowerer.dynamic_types(object, &mut steps);
        let is_trait_object = matches!(object.form, Form::Pointee);
        if candidates.is_empty() {
            return Ok(is_trait_object.then(|| Captured::absent(Status::Unsupported)));
        }
        let (index, mut cases) = (self.room(4)?, Cases::default());
        let declared = (!is_trait_object).then(|| self.part(object, None, None)).transpose()?;
        for candidate in candidates.into_iter().take(MAX_CASES) {
            let mut own = match self.spend(1) && self.has_room_for(&candidate.object) {
                true => self.within_view(|this| this.part(&candidate.object, None, None))?,
                false => Captured::too_deep(),
            };
            // The declared type's members are better than none.
            if let (Shape::Absent(_), Some(declared)) = (&own.slot.shape, &declared) {
                own = Captured { slot: declared.slot.clone(), body: Vec::new() };
            }
            cases.add(candidate.is_it, own, |slot| Alternative::Object(candidate.name, slot));
        }
        if let Some(Captured { slot, body }) = declared {
            steps.extend(body);
            cases.0.push((1.into(), Alternative::Plain(slot), Vec::new()));
        }
        Ok(Some(cases.written(index, steps, Status::Unsupported)))
    }

    /// Whether one more candidate leaves enough of the record for the other values.
    fn has_room_for(&self, object: &Operand) -> bool {
        const ROOM_FOR_CANDIDATES: u64 = 8 << 10;
        let used = u64::from(self.lowerer.builder.size(self.record));
        object.ty.size().is_some_and(|size| used.saturating_add(size) <= ROOM_FOR_CANDIDATES)
    }
}

fn named<const N: usize>(parts: [(&str, Captured); N]) -> Captured {
    let (fields, bodies): (_, Vec<_>) = parts
        .into_iter()
        .map(|(name, it)| (Field { name: name.into(), slot: it.slot }, it.body))
        .unzip();
    Captured::at(0, Shape::Struct(fields), bodies.concat())
}
