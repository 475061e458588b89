//! A typed value on its way from C to the plan.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Hop, IntClass, Kind, Member, Type, VirtualMember};
use probe_common::Status;
use probe_common::plan::{BinaryOp, Expr, Space, Stmt, UnaryOp, Width};
use probe_common::record::{Shape, Style};
use probe_host::error::{Error, Result, with_article};

use super::copying::possible_absences;
use super::kernel::Detail;

/// A longer formula, such as the search through a map, tells a reader nothing.
const MAX_SPELLED_NODES: usize = 100;

#[derive(Clone, Debug)]
pub struct Operand {
    pub ty: Type,
    pub location: Location,
    /// Where the pointers in it point.
    pub space: Space,
    pub form: Form,
}

/// What a value is beyond its C type.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Form {
    #[default]
    Plain,
    Styled(Style),
    /// A bit-field, which C promotes by its own width.
    Narrow(u8),
    /// An array with so many elements.
    Slice(Expr),
    /// So many bytes, shown in hex.
    Bytes(Expr),
    /// A constant string that is recorded by its number.
    Label(String),
    /// An array of characters that stands for its text and not for its address, as `str()` gives.
    Text,
    /// A library's string: an array of its characters and zeros, whose last 8 bytes are its length.
    Counted,
    /// A library type that is to be shown as its members.
    Raw,
    /// What a Rust pointer to a trait object leads to. The operand itself is that pointer.
    Pointee,
    IpAddress,
    /// Bytes that only the output can make sense of, such as those of `strerror()`.
    Shown(Shape),
    /// A return address, which stands for the calling function's name.
    Caller,
    /// It is shown with this detail.
    Explained(Detail),
    /// A pointer to a `struct sockaddr` of so many bytes, which is shown in its place.
    SocketAddress(Expr),
}

/// An integer or a pointer, extended to 64 bits.
#[derive(Clone, Debug)]
pub struct Number {
    pub value: Expr,
    pub bits: u8,
    pub signed: bool,
}

impl Number {
    pub(crate) fn convert(self, bits: u8, signed: bool) -> Self {
        let fits = (self.bits == bits && self.signed == signed)
            || (self.bits < bits && (signed || !self.signed));
        Self {
            value: if fits { self.value } else { self.value.extend(bits, signed) },
            bits,
            signed,
        }
    }
}

impl Operand {
    /// A reference stands for what it refers to.
    pub fn new(ty: Type, location: Location, space: Space) -> Self {
        let operand = Self { ty, location, space, form: Form::Plain };
        match operand.ty.kind() {
            Kind::Reference(target) => operand.target(target.clone()),
            // An optimiser computes with one bit of a `bool`, and leaves anything in the others.
            Kind::Int { class: IntClass::Bool, .. }
                if matches!(operand.location, Location::Word(_)) =>
            {
                Self {
                    location: Location::word(operand.location.bits(0, 1).extend(1, false)),
                    ..operand
                }
            }
            _ => operand,
        }
    }

    pub(crate) fn computed(ty: Type, value: Expr, space: Space) -> Self {
        Self::new(ty, Location::word(value), space)
    }

    pub fn text(text: &[u8], space: Space) -> Self {
        let bytes = [text, &[0]].concat();
        Self::new(
            Type::char().array(Some(bytes.len() as u64)),
            Location::Constant(bytes.into()),
            space,
        )
    }

    pub(crate) fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// The same value, but every read of it first runs these statements.
    pub(super) fn after(self, steps: Vec<Stmt>) -> Self {
        Self { location: self.location.after(&steps), ..self }
    }

    /// Its value as an integer or an address; an array gives its first element's address.
    pub fn number(&self) -> Result<Number> {
        let (size, signed) = match (self.ty.kind(), &self.form) {
            (_, Form::Caller | Form::IpAddress | Form::Label(_) | Form::Shown(_)) => {
                return Err(Error::request("this is a text, not a number"));
            }
            (Kind::Int { size: size @ ..=8, signed, .. } | Kind::Enum { size, signed, .. }, _) => {
                (*size, *signed)
            }
            (Kind::Pointer(_), _) => (8, false),
            (Kind::Array { .. } | Kind::Function(_), _) => return self.address()?.number(),
            (Kind::Float { .. }, _) => {
                return Err(Error::request(format!(
                    "an integer is needed here, not {}",
                    with_article(&self.ty)
                ))
                .hint("cast it, as in `(long)x`"));
            }
            (Kind::Opaque { .. }, _) => return Err(self.untyped()),
            _ => {
                return Err(Error::request(format!(
                    "{} is no number or pointer",
                    with_article(&self.ty)
                )));
            }
        };
        let bits = size.clamp(1, 8) * 8;
        let number =
            Number { value: self.location.bits(0, bits).extend(bits, signed), bits, signed };
        Ok(if let Form::Narrow(bits @ ..32) = self.form {
            Number { bits, ..number }
        } else {
            number
        })
    }

    pub(crate) fn untyped(&self) -> Error {
        Error::request(format!("the debug info doesn't say how to read {}", with_article(&self.ty)))
            .hint("add a type such as `:u64` or `:bytes`, or cast its address")
    }

    pub(crate) fn truth(&self) -> Result<Expr> {
        Ok(match (self.ty.kind(), &self.location) {
            (Kind::Pointer(_), Location::PointerTo(_)) => Expr::Const(1),
            (Kind::Float { size: size @ (4 | 8), .. }, location) => {
                location.bits(0, size * 8).extend(size * 8 - 1, false).truth()
            }
            _ => self.number()?.value.truth(),
        })
    }

    pub fn address(&self) -> Result<Self> {
        let location = match &self.location {
            Location::Memory(_, address) => Location::Word(address.clone()),
            Location::Absent(status) => Location::Absent(*status),
            elsewhere => Location::PointerTo(Box::new(elsewhere.clone())),
        };
        let space = if let Location::Memory(space, _) = self.location { space } else { self.space };
        Ok(Self::new(self.ty.pointer(), location, space))
    }

    /// The type that it points to, or of its elements.
    pub(crate) fn element_type(&self) -> Option<&Type> {
        match self.ty.kind() {
            Kind::Pointer(element) | Kind::Array { element, .. } => Some(element),
            _ => None,
        }
    }

    /// What it points to, or its first element.
    pub(crate) fn dereference(&self) -> Result<Self> {
        match (self.ty.kind(), self.element_type()) {
            (Kind::Array { .. }, Some(element)) => {
                Ok(Self::new(element.clone(), self.location.part(0, element.size()), self.space))
            }
            (_, Some(target)) => Ok(self.target(target.clone())),
            (_, None) => {
                Err(Error::request(format!("{} is no pointer or array", with_article(&self.ty)))
                    .hint("cast it first, as in `*(int *)x`"))
            }
        }
    }

    fn target(&self, ty: Type) -> Self {
        let location = match &self.location {
            Location::PointerTo(target) => (**target).clone(),
            location => Location::memory(self.space, location.bits(0, 64).unary(UnaryOp::NonNull)),
        };
        // Only the kernel's own structures are sure to be in the kernel.
        let space = if self.space == Space::Record { Space::Either } else { self.space };
        Self::new(ty, location, space)
    }

    pub(crate) fn element(&self, index: Expr) -> Result<Self> {
        let first = self.dereference()?;
        let size = first.stride()?;
        let start = if matches!(self.ty.kind(), Kind::Array { .. }) {
            &self.location
        } else {
            &first.location
        };
        let length = if let Kind::Array { len, .. } = self.ty.kind() {
            len.and_then(|len| u32::try_from(len).ok()).filter(|len| *len > 0)
        } else {
            None
        };
        let location = match (start, index) {
            (Location::Memory(..), Expr::Const(index)) => {
                start.part(index.wrapping_mul(size), Some(size))
            }
            (_, Expr::Const(index)) => index
                .checked_mul(size)
                .map_or(Location::OPTIMIZED_OUT, |offset| start.part(offset, Some(size))),
            (Location::Memory(space, address), index) => {
                let index = length
                    .map_or(index.clone(), |length| index.unary(UnaryOp::LikelyBelow(length)));
                Location::memory(
                    *space,
                    address.clone().binary(BinaryOp::Add, index.with_const(BinaryOp::Mul, size)),
                )
            }
            (Location::Absent(status), _) => Location::Absent(*status),
            (_, index) => match (length, size) {
                (Some(length @ ..=64), 1..=8) => Location::word((0..u64::from(length)).rev().fold(
                    Expr::Absent(Status::Undefined),
                    |otherwise, at| {
                        index
                            .clone()
                            .with_const(BinaryOp::Eq, at)
                            .select(start.bits(at * size * 8, size as u8 * 8), otherwise)
                    },
                )),
                _ => Location::Absent(Status::Unsupported),
            },
        };
        Ok(Self { location, ..first })
    }

    /// The distance between two of its kind in an array.
    pub(crate) fn stride(&self) -> Result<u64> {
        stride(&self.ty)
    }

    pub fn field(&self, member: &Member) -> Self {
        match member.bits {
            Some(bits) => {
                let value =
                    self.location.bits(member.bit_offset, bits).extend(bits, member.ty.is_signed());
                Self::computed(member.ty.clone(), value, self.space).in_form(Form::Narrow(bits))
            }
            None => Self::new(
                member.ty.clone(),
                self.location.part(member.bit_offset / 8, member.ty.size()),
                self.space,
            ),
        }
    }

    /// A member of a virtual base, which only an object in memory has the way to.
    pub(super) fn virtual_field(&self, inherited: &VirtualMember) -> Self {
        let hop = |location: Location, hop: &Hop| match (location, hop.vtable_slot) {
            (Location::Memory(space, address), Some(slot)) => {
                let load = |address| Expr::load(space, Width::W64, address);
                let class = address + hop.offset;
                Location::memory(space, load(load(class.clone()) - slot) + class)
            }
            _ => Location::Absent(Status::Unsupported),
        };
        let location = inherited.hops.iter().fold(self.location.clone(), hop);
        Self { location, ..self.clone() }.field(&inherited.member)
    }

    /// Where it is, in the words of the plan's listings.
    pub fn describe_location(&self) -> String {
        match (&self.location, self.ty.kind()) {
            _ if matches!(self.form, Form::Shown(Shape::Source { .. })) => {
                "by the program counter".into()
            }
            (Location::Buffer(..), _) if needs_entry(&self.location) => "saved at the entry".into(),
            (location, _) if needs_entry(location) => "from a value saved at the entry".into(),
            (location, _) if location.node_count() > MAX_SPELLED_NODES => "computed".into(),
            (
                Location::Memory(..),
                Kind::Int { size: size @ 1..=8, .. } | Kind::Enum { size, .. },
            ) => self.location.bits(0, size * 8).to_string(),
            (Location::Memory(..), Kind::Pointer(_)) => self.location.bits(0, 64).to_string(),
            (location, _) => location.to_string(),
        }
    }

    pub(crate) fn is_string(&self) -> bool {
        self.element_type().is_some_and(Type::is_char)
            && !matches!(self.form, Form::Slice(_) | Form::IpAddress)
    }

    /// Whether it is an array that the handler holds itself, and that so has no address.
    pub(super) fn is_copied_array(&self) -> bool {
        matches!(self.ty.kind(), Kind::Array { .. })
            && matches!(self.location, Location::Constant(_) | Location::Buffer(..))
    }
}

fn needs_entry(location: &Location) -> bool {
    let may_lack_it = |body: &[Stmt]| possible_absences(body).contains(&Status::NoEntry);
    match location {
        Location::Memory(_, value) | Location::Word(value) => {
            may_lack_it(&[Stmt::Check(value.clone())])
        }
        Location::Buffer(_, fill) => may_lack_it(fill),
        Location::Pieces(pieces) => pieces.iter().any(|(_, piece)| needs_entry(piece)),
        Location::PointerTo(target) => needs_entry(target),
        Location::Constant(_) | Location::Absent(_) => false,
    }
}

pub(super) fn stride(ty: &Type) -> Result<u64> {
    match ty.kind() {
        // As gcc has it.
        Kind::Void => Ok(1),
        _ => ty.size().ok_or_else(|| Error::request(format!("the size of `{ty}` is not known"))),
    }
}
