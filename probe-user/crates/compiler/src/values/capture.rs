//! Writing a value into a record, together with the description of how to read it back.

mod details;
mod error_codes;
mod parts;
mod tail;
mod views;

pub(super) use parts::slot_of_copy;
use parts::{Effort, Parts, is_unit, scalar_shape};
use probe_binary::debuginfo::location::Location;
use probe_binary::types::Kind;
use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferId, BufferRange, Expr, Space, Stmt, Width};
use probe_common::record::{Bits, Count, Shape, Slot, Style};
use probe_host::error::{Error, Result};

pub(super) use tail::Tail;
use views::Nesting;

use super::copying::{certain_absence, copy_into, copy_some, guarded};
use super::library::View;
use super::storing::write_symbol;
use super::strings::{string_into, string_room};
use super::{Form, Limits, Lowerer, Operand};

/// The most that one record may hold.
const MAX_RECORD: u32 = 60 << 10;
/// A larger struct is read member by member, so that its long arrays are cut.
const MAX_WHOLE: u64 = 4096;

pub struct Captured {
    pub slot: Slot,
    pub body: Vec<Stmt>,
}

impl Captured {
    /// One without a status of its own.
    fn at(offset: u32, shape: Shape, body: Vec<Stmt>) -> Self {
        Self { slot: Slot { offset, status: None, shape }, body }
    }

    fn absent(status: Status) -> Self {
        Self::at(0, Shape::Absent(status), Vec::new())
    }
}

/// One value on its way into a record.
struct Capture<'a, 'b> {
    lowerer: &'a mut Lowerer<'b>,
    record: BufferId,
    what: &'a str,
    effort: Effort,
    nesting: Nesting,
    is_key: bool,
    /// Library types are shown as their members.
    is_raw: bool,
}

impl Lowerer<'_> {
    /// Once a record has all its values, [`Self::close_tail`] must complete it.
    pub(crate) fn capture(
        &mut self,
        operand: &Operand,
        record: BufferId,
        what: &str,
    ) -> Result<Captured> {
        Capture::new(self, record, what, false).whole(operand)
    }

    /// As `capture`, but values that look equal give equal bytes: there is no padding, no
    /// string's address, and nothing after a string's end.
    pub(crate) fn capture_key(
        &mut self,
        operand: &Operand,
        key: BufferId,
        what: &str,
    ) -> Result<Captured> {
        Capture::new(self, key, what, true).whole(operand)
    }
}

impl<'a, 'b> Capture<'a, 'b> {
    fn new(lowerer: &'a mut Lowerer<'b>, record: BufferId, what: &'a str, is_key: bool) -> Self {
        let (effort, nesting) = (Effort::default(), Nesting::top(record));
        Self { lowerer, record, what, effort, nesting, is_key, is_raw: false }
    }

    fn whole(mut self, operand: &Operand) -> Result<Captured> {
        self.is_raw = matches!(operand.form, Form::Raw);
        let operand = self.lowerer.outlasting(operand.clone())?;
        match self.is_raw {
            true => self.value(&operand),
            false => self.with_detail(&self.lowerer.with_meaning(operand, "", "")),
        }
    }

    fn room(&mut self, size: u64) -> Result<BufferRange> {
        let align = if size >= 8 { 8 } else { (size as u32).next_power_of_two() };
        let range =
            self.lowerer.builder.extend(self.record, size.min(MAX_RECORD.into()) as u32, align);
        if range.offset.saturating_add(range.len) >= MAX_RECORD {
            return Err(too_large());
        }
        Ok(range)
    }

    /// A value with a status of its own.
    fn value(&mut self, operand: &Operand) -> Result<Captured> {
        if let Some(status) = operand.location.absence() {
            return Ok(Captured::absent(status));
        }
        self.guarded(|this| this.write(operand))
    }

    fn guarded(&mut self, write: impl FnOnce(&mut Self) -> Result<Captured>) -> Result<Captured> {
        let status = self.room(1)?;
        let Captured { slot, body } = write(self)?;
        match (certain_absence(&body), &slot.shape) {
            (Some(status), _) | (_, &Shape::Absent(status)) => return Ok(Captured::absent(status)),
            _ => {}
        }
        let body = vec![guarded(&mut self.lowerer.builder, self.what, body, status)];
        Ok(Captured { slot: Slot { status: Some(status.offset), ..slot }, body })
    }

    fn write(&mut self, operand: &Operand) -> Result<Captured> {
        if let Some(captured) = self.library(operand)? {
            return Ok(captured);
        }
        let limits = self.lowerer.around.limits;
        let placed = |range: BufferRange, shape, body| Ok(Captured::at(range.offset, shape, body));
        match (&operand.form, operand.ty.kind()) {
            (Form::Label(text), _) => {
                let (range, label) = (self.room(4)?, self.lowerer.plan.label(text));
                placed(
                    range,
                    Shape::Label,
                    vec![range.poke(
                        0,
                        Width::W32,
                        self.lowerer.builder.site_constant(label.into()),
                    )],
                )
            }
            (Form::IpAddress, _) => {
                let stored = self.lowerer.stored_ip_address(operand, None);
                let stored = self.lowerer.recordable(stored)?;
                self.write(&stored)
            }
            (Form::Shown(shape), _) => {
                let range = self.room(operand.stride()?)?;
                placed(range, shape.clone(), copy_into(&operand.location, range))
            }
            (Form::Bytes(count), _) => {
                let max = count.as_const().unwrap_or(u64::MAX).min(limits.max_string.into());
                let (count, stored, length, mut body) = self.count(count)?;
                let range = self.room(max)?;
                body.extend(copy_some(&operand.location, range, length));
                placed(stored.unwrap_or(range), Shape::Bytes { max: range.len, count }, body)
            }
            (Form::Counted, _) => self.counted(operand),
            (Form::Caller, _) => self.code_address(operand, Shape::Caller),
            (Form::Slice(count), _) => self.list(operand, count),
            _ if operand.is_string() => {
                let range = self.room(string_room(operand, limits.max_string)?.into())?;
                let mut body = string_into(operand, range, None)?;
                if self.is_key {
                    body.extend(self.lowerer.clear_tail(operand, range));
                }
                placed(range, Shape::String { size: range.len, max: limits.max_string }, body)
            }
            (_, Kind::Pointer(target)) if matches!(target.kind(), Kind::Function(_)) => {
                self.code_address(operand, Shape::Symbol)
            }
            (_, Kind::Function(_)) => self.code_address(&operand.address()?, Shape::Symbol),
            (_, Kind::Array { len: Some(len), .. }) => self.list(operand, &Expr::Const(*len)),
            (_, Kind::Array { element, len: None }) => {
                self.write(&Operand { ty: element.pointer(), ..operand.address()? })
            }
            (_, Kind::Record(record)) if record.body().is_none() => Err(Error::request(format!(
                "`{}` is only declared, so its members are not known",
                operand.ty
            ))),
            _ if operand.ty.body().is_some_and(|body| body.variants.is_some()) => {
                Ok(Captured::absent(Status::Unsupported))
            }
            (_, Kind::Record(_)) => self.record(operand),
            (_, Kind::Int { size: 9.., signed, .. }) => {
                // Wider numbers are shown while they fit in 64 bits.
                let (range, low) = (self.room(8)?, operand.location.bits(0, 64));
                let high = if *signed {
                    range.peek(0, Width::W64).with_const(BinaryOp::Shr { signed: true }, 63)
                } else {
                    Expr::Const(0)
                };
                let check = Stmt::when(
                    operand.location.bits(64, 64).binary(BinaryOp::Ne, high),
                    vec![Stmt::fail(Status::Unsupported)],
                );
                placed(
                    range,
                    Shape::Integer(Bits::whole(64, *signed), Style::Decimal),
                    vec![range.poke(0, Width::W64, low), check],
                )
            }
            (_, Kind::Void) => {
                Err(Error::request("a `void` has no value")
                    .hint("cast the pointer, as in `*(int *)p`"))
            }
            _ => {
                let shape = match scalar_shape(operand, None).ok_or_else(|| operand.untyped())? {
                    Shape::Integer(bits, Style::Errno) if bits.signed => {
                        Shape::Integer(bits, self.lowerer.error_code_style())
                    }
                    other => other,
                };
                let range = self.room(if let Shape::Float { size } = shape {
                    size.into()
                } else {
                    operand.stride()?
                })?;
                placed(range, shape, copy_into(&operand.location, range))
            }
        }
    }

    fn code_address(&mut self, operand: &Operand, shape: Shape) -> Result<Captured> {
        let range = self.room(16)?;
        let body = write_symbol(operand.location.bits(0, 64), operand.space == Space::User, range);
        Ok(Captured::at(range.offset, shape, body))
    }

    /// Records a number of elements unless it is a constant, and gives a cheap way to use it again.
    fn count(&mut self, count: &Expr) -> Result<(Count, Option<BufferRange>, Expr, Vec<Stmt>)> {
        if let Expr::Const(fixed) = count {
            return Ok((Count::Fixed(*fixed), None, count.clone(), Vec::new()));
        }
        let (range, mut body) = (self.room(8)?, Vec::new());
        let count = self.lowerer.builder.keep(count.clone(), &mut body);
        body.push(range.poke(0, Width::W64, count.clone()));
        Ok((Count::Leading, Some(range), count, body))
    }

    fn list(&mut self, array: &Operand, count: &Expr) -> Result<Captured> {
        if let Some(items) = self.as_sequence(array, count) {
            return self.sequence(&items);
        }
        let size = array.dereference()?.stride()?;
        let shown =
            count.as_const().unwrap_or(u64::MAX).min(self.lowerer.around.limits.max_array.into());
        let (recorded, stored, count, mut body) = self.count(count)?;
        let is_just_bytes = size <= 8 && scalar_shape(&array.dereference()?, None).is_some();
        let is_whole = size <= MAX_WHOLE && (is_just_bytes || !self.is_key);
        let copy = if is_whole && is_in_one_piece(&array.location) {
            let range = self.room(shown.saturating_mul(size))?;
            let capped = count
                .clone()
                .with_const(BinaryOp::Lt { signed: false }, shown)
                .select(count.clone(), Expr::Const(shown));
            body.extend(copy_some(&array.location, range, capped.with_const(BinaryOp::Mul, size)));
            Some(range.offset)
        } else {
            None
        };
        let mut items = Vec::new();
        for index in 0..shown {
            let element = array.element(Expr::Const(index))?;
            let item = self.part(
                &element,
                copy.map(|start| u64::from(start) * 8 + index * size * 8),
                None,
            )?;
            match count.clone().with_const(BinaryOp::Gt { signed: false }, index) {
                is_there @ Expr::Binary(..) if !item.body.is_empty() => {
                    body.push(Stmt::when(is_there, item.body))
                }
                _ => body.extend(item.body),
            }
            items.push(item.slot);
        }
        let offset = stored.map_or(copy.unwrap_or(0), |range| range.offset);
        Ok(Captured::at(offset, Shape::List { items, count: recorded }, body))
    }

    fn record(&mut self, object: &Operand) -> Result<Captured> {
        let size = object.stride()?;
        if self.is_key || !is_in_one_piece(&object.location) || size > MAX_WHOLE {
            let mut captured = self.members(object, None)?;
            // A bad pointer makes the whole absent, not each member.
            if let Location::Memory(..) = object.location {
                captured.body.insert(0, Stmt::Check(object.location.bits(0, 8)));
            }
            return Ok(captured);
        }
        let range = self.room(size)?;
        let members = self.members(object, Some(u64::from(range.offset) * 8))?;
        Ok(Captured {
            slot: members.slot,
            body: [copy_into(&object.location, range), members.body].concat(),
        })
    }
}

impl Parts for Capture<'_, '_> {
    fn limits(&self) -> Limits {
        self.lowerer.around.limits
    }

    fn effort(&mut self) -> &mut Effort {
        &mut self.effort
    }

    fn is_raw(&self) -> bool {
        self.is_raw
    }

    fn with_meaning(&self, member: Operand, owner: &str, name: &str) -> Operand {
        if self.is_raw { member } else { self.lowerer.with_meaning(member, owner, name) }
    }

    fn leads_elsewhere(&self, operand: &Operand) -> bool {
        let is_long = matches!(operand.ty.kind(), Kind::Array { len: Some(3..), .. });
        !self.is_raw && (View::of(operand).is_some() || (is_long && operand.holds_library_type()))
    }

    fn separate(&mut self, operand: &Operand, _: Option<u64>) -> Result<Captured> {
        if is_unit(&operand.ty) { self.word("()") } else { self.value(operand) }
    }
}

fn is_in_one_piece(location: &Location) -> bool {
    !matches!(location, Location::Pieces(_))
}

fn too_large() -> Error {
    Error::request(format!("the values take more than {} KB for each hit", MAX_RECORD >> 10))
        .hint("pick members, or lower --max-array or --max-string")
}
