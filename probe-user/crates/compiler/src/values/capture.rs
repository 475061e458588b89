//! Writing a value into a record, together with the description of how to read it back.

mod error_codes;

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{IntClass, Kind, MAX_TYPE_DEPTH, Member, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferId, BufferRange, Expr, Space, Stmt, Width};
use probe_common::record::{Bits, Count, Field, Shape, Slot, Style};
use probe_host::error::{Error, Result};
use rustc_hash::FxHashSet;

use super::copying::{copy_into, copy_some, guarded};
use super::counted::Counted;
use super::storing::write_symbol;
use super::strings::{string_into, string_room};
use super::{Form, Lowerer, Operand};

/// The most that one record may hold.
const MAX_RECORD: u32 = 60 << 10;
/// A larger struct is read member by member, so that its long arrays are cut.
const MAX_WHOLE: u64 = 4096;

pub struct Captured {
    pub slot: Slot,
    pub body: Vec<Stmt>,
}

/// One value on its way into a record.
struct Capture<'a, 'b> {
    lowerer: &'a mut Lowerer<'b>,
    record: BufferId,
    what: &'a str,
    depth: usize,
    /// Bounds the work on a damaged type whose members overlap without end.
    parts: u32,
    is_key: bool,
}

impl Lowerer<'_> {
    pub(crate) fn capture(
        &mut self,
        operand: &Operand,
        record: BufferId,
        what: &str,
    ) -> Result<Captured> {
        Capture { lowerer: self, record, what, depth: 0, parts: 0, is_key: false }.value(operand)
    }

    /// As `capture`, but values that look equal give equal bytes: there is no padding, no
    /// string's address, and nothing after a string's end.
    pub(crate) fn capture_key(
        &mut self,
        operand: &Operand,
        key: BufferId,
        what: &str,
    ) -> Result<Captured> {
        Capture { lowerer: self, record: key, what, depth: 0, parts: 0, is_key: true }
            .value(operand)
    }
}

fn absent(status: Status) -> Captured {
    Captured {
        slot: Slot { offset: 0, status: None, shape: Shape::Absent(status) },
        body: Vec::new(),
    }
}

impl Capture<'_, '_> {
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
            return Ok(absent(status));
        }
        let status = self.room(1)?;
        let Captured { slot, body } = self.write(operand)?;
        let certain = |stmt: &Stmt| match stmt {
            Stmt::Poke(_, _, Expr::Absent(status)) | Stmt::Check(Expr::Absent(status)) => {
                Some(*status)
            }
            _ => None,
        };
        if let Some(status) = body.iter().find_map(certain) {
            return Ok(absent(status));
        }
        let body = vec![guarded(&mut self.lowerer.builder, self.what, body, status)];
        Ok(Captured { slot: Slot { status: Some(status.offset), ..slot }, body })
    }

    fn write(&mut self, operand: &Operand) -> Result<Captured> {
        let limits = self.lowerer.around.limits;
        let placed = |range: BufferRange, shape, body| {
            Ok(Captured { slot: Slot { offset: range.offset, status: None, shape }, body })
        };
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
                let range =
                    self.room(count.as_const().unwrap_or(u64::MAX).min(limits.max_string.into()))?;
                let (count, length, mut body) = self.count(count)?;
                body.extend(copy_some(&operand.location, range, length));
                placed(range, Shape::Bytes { max: range.len, count }, body)
            }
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
            (_, Kind::Record(_)) => match Counted::of(operand) {
                Some(text) => {
                    let range = self.room(u64::from(limits.max_string) + 2)?;
                    let shape = Shape::String { size: range.len, max: limits.max_string };
                    placed(range, shape, text.copy_into(range))
                }
                None => self.record(operand),
            },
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
        Ok(Captured { slot: Slot { offset: range.offset, status: None, shape }, body })
    }

    /// Records a number of elements, and gives a cheap way to use it again.
    fn count(&mut self, count: &Expr) -> Result<(Count, Expr, Vec<Stmt>)> {
        if let Expr::Const(fixed) = count {
            return Ok((Count::Fixed(*fixed), count.clone(), Vec::new()));
        }
        let (range, mut body) = (self.room(8)?, Vec::new());
        let count = self.lowerer.builder.keep(count.clone(), &mut body);
        body.push(range.poke(0, Width::W64, count.clone()));
        Ok((Count::At(range.offset), count, body))
    }

    fn list(&mut self, array: &Operand, count: &Expr) -> Result<Captured> {
        let size = array.dereference()?.stride()?;
        let shown =
            count.as_const().unwrap_or(u64::MAX).min(self.lowerer.around.limits.max_array.into());
        let (recorded, count, mut body) = self.count(count)?;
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
        Ok(Captured {
            slot: Slot {
                offset: copy.unwrap_or(0),
                status: None,
                shape: Shape::List { items, count: recorded },
            },
            body,
        })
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

    /// `copy` is the bit in the record at which the object's bytes already stand, if they do.
    fn members(&mut self, object: &Operand, copy: Option<u64>) -> Result<Captured> {
        if object.ty.has_too_many_members() {
            return Err(too_large());
        }
        let (size, (members, in_virtual_bases)) = (object.stride()?, shown_members(&object.ty));
        let (mut fields, mut body) = (Vec::new(), Vec::new());
        for member in members {
            let copy = copy.filter(|_| is_inside(&member, size));
            let start = copy.map(|start| start + member.bit_offset);
            let part = self.part(&object.field_in_its_space(&member), start, member.bits)?;
            fields.push(Field { name: member.name.unwrap_or_default(), slot: part.slot });
            body.extend(part.body);
        }
        fields.extend(in_virtual_bases);
        Ok(Captured { slot: Slot { offset: 0, status: None, shape: Shape::Struct(fields) }, body })
    }

    /// A member or an element. One that is in the record already only needs describing.
    fn part(&mut self, operand: &Operand, copy: Option<u64>, bits: Option<u8>) -> Result<Captured> {
        self.parts += 1;
        if self.depth > MAX_TYPE_DEPTH || self.parts > MAX_RECORD {
            return Err(too_large());
        }
        let limits = self.lowerer.around.limits;
        let described = |start: u64, shape| {
            Ok(Captured {
                slot: Slot { offset: (start / 8) as u32, status: None, shape },
                body: Vec::new(),
            })
        };
        self.depth += 1;
        let captured = match (copy, operand.ty.kind()) {
            (_, Kind::Opaque { .. } | Kind::Void) => Ok(absent(Status::Unsupported)),
            (_, Kind::Record(record)) if record.body().is_none() => Ok(absent(Status::Unsupported)),
            _ if Counted::of(operand).is_some() => self.value(operand),
            (Some(start), Kind::Record(_)) => self.members(operand, Some(start)),
            (Some(start), Kind::Array { len: Some(len @ 1..), .. }) if operand.is_string() => {
                described(start, Shape::String { size: *len as u32, max: limits.max_string })
            }
            (Some(start), Kind::Array { element, len: Some(len) }) => {
                let size = element.size().unwrap_or(0);
                let mut list = (Vec::new(), Vec::new());
                for index in 0..(*len).min(limits.max_array.into()) {
                    let element = Operand::new(
                        element.clone(),
                        operand.location.part(index * size, Some(size)),
                        operand.space,
                    );
                    let item = self.part(&element, Some(start + index * size * 8), None)?;
                    list.0.push(item.slot);
                    list.1.extend(item.body);
                }
                Ok(Captured {
                    slot: Slot {
                        offset: 0,
                        status: None,
                        shape: Shape::List { items: list.0, count: Count::Fixed(*len) },
                    },
                    body: list.1,
                })
            }
            (Some(start), _) => {
                match scalar_shape(operand, bits.map(|count| ((start % 8) as u8, count))) {
                    Some(shape) => described(start, shape),
                    None => self.value(operand),
                }
            }
            (None, _) => self.value(operand),
        };
        self.depth -= 1;
        captured
    }
}

/// The members that a struct is shown with, and absent fields for those of its virtual bases.
pub(super) fn shown_members(ty: &Type) -> (Vec<Member>, Vec<Field>) {
    // A derived class's member comes later than its base's, and hides it.
    let mut names = FxHashSet::default();
    let mut is_new = |member: &Member| names.insert(member.name.clone());
    let own = Vec::from_iter(ty.named_members().into_iter().rev().filter(&mut is_new));
    // A reference is shown as an address, since objects may refer to each other in a circle.
    let own = own.into_iter().rev().map(|it| Member { ty: it.ty.without_reference(), ..it });
    let unreachable = ty.virtual_members().into_iter().filter(is_new).map(|member| Field {
        name: member.name.unwrap_or_default(),
        slot: absent(Status::Unsupported).slot,
    });
    (own.collect(), unreachable.collect())
}

/// Whether a copy of the record, which has `size` bytes, holds all of the member.
fn is_inside(member: &Member, size: u64) -> bool {
    let bits = match member.bits {
        Some(bits) => member.ty.is_word().then_some(bits.into()),
        None => member.ty.size().and_then(|own| own.checked_mul(8)),
    };
    let end = bits.and_then(|bits| member.bit_offset.checked_add(bits));
    member.bit_offset / 8 < size.max(1) && end.is_some_and(|end| end.div_ceil(8) <= size)
}

fn is_in_one_piece(location: &Location) -> bool {
    !matches!(location, Location::Pieces(_))
}

fn too_large() -> Error {
    Error::request(format!("the values take more than {} KB for each hit", MAX_RECORD >> 10))
        .hint("pick members, or lower --max-array or --max-string")
}

/// How to show a value that is just its own bytes. `field` is a bit-field's shift and width.
fn scalar_shape(operand: &Operand, field: Option<(u8, u8)>) -> Option<Shape> {
    let bits = |size: u8, signed| {
        field.map_or(Bits::whole(size * 8, signed), |(shift, count)| Bits { shift, count, signed })
    };
    Some(match (operand.ty.kind(), &operand.form) {
        (Kind::Int { size: 0 | 9.., .. }, _) => return None,
        (Kind::Int { size, class: IntClass::Bool, .. }, _) => Shape::Bool(bits(*size, false)),
        (Kind::Int { size, signed, .. }, Form::Styled(style)) => {
            Shape::Integer(bits(*size, *signed), style.clone())
        }
        (Kind::Int { size, signed, class, .. }, _) => Shape::Integer(
            bits(*size, *signed),
            if *class == IntClass::Char { Style::Char } else { Style::Decimal },
        ),
        (Kind::Enum { size, signed, values, .. }, _) => {
            Shape::Enum(bits(*size, *signed), values.clone())
        }
        (Kind::Float { value_size, .. }, _) => Shape::Float { size: *value_size },
        (Kind::Pointer(target), _)
            if !target.is_char() && !matches!(target.kind(), Kind::Function(_)) =>
        {
            Shape::Pointer
        }
        _ => return None,
    })
}
