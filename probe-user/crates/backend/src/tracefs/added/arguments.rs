//! A value as typed fetch arguments: one for a number, string or array, one for each member of a struct.

use probe_common::arch::{Arch, Register};
use probe_common::plan::{Anchor, AnchorId, Side, Space};
use probe_common::record::{Bits, Count, Shape, Slot, Style};
use probe_host::sys::kallsyms::{self, KernelSymbol};

use super::origins::{COMPUTED, Cause, Holder, Origin, Origins, Part};
use crate::anchors;
use crate::tracefs::address::{Address, Base};
use crate::tracefs::definition::{AnchorNames, memory};
use crate::tracefs::features::Features;
use crate::tracefs::fetch::{ARGUMENT_TOO_LONG, LONGEST_ARGUMENT, LONGEST_ARRAY};

#[derive(Clone, Debug)]
pub(super) struct Typed {
    /// As the user would write it, such as `item.at.x`.
    pub(super) path: String,
    pub(super) source: String,
    pub(super) ty: String,
    /// Its bytes in the record, but for a string's text.
    pub(super) size: u32,
    /// Of a string, how many bytes `attach` would read.
    pub(super) longest_text: u32,
}

impl Typed {
    /// Whether the traced memory decides how long the record gets.
    pub(super) fn is_unbounded(&self) -> bool {
        self.ty.ends_with("string") && self.source != "$comm"
    }

    /// A string as an array of its first bytes.
    pub(super) fn bounded(self, features: Features) -> Result<Self, Cause> {
        if !features.arrays {
            return Err(
                "a long string would overflow a buffer of this kernel, which has no arrays",
            );
        }
        let count = self.longest_text.clamp(1, LONGEST_ARRAY);
        let ty = format!("{}[{count}]", if features.chars { "char" } else { "u8" });
        checked(Self { ty, size: count, ..self })
    }
}

/// The part of a value that has no argument, and why.
pub(super) type Lack = (String, Cause);

#[derive(Clone, Copy)]
enum Look {
    Decimal,
    Hex,
    Symbol,
}

pub(super) struct Speller<'a> {
    pub(super) origins: &'a Origins<'a>,
    pub(super) anchors: &'a [Anchor],
    pub(super) features: Features,
    pub(super) side: Side,
    pub(super) is_return: bool,
}

impl Speller<'_> {
    pub(super) fn value(&self, path: &str, slot: &Slot) -> Result<Vec<Typed>, Lack> {
        let parts: Vec<(String, &Slot)> = match &slot.shape {
            Shape::Struct(fields) => {
                fields.iter().map(|field| (format!("{path}.{}", field.name), &field.slot)).collect()
            }
            Shape::List { items, count: Count::Fixed(count) } => {
                if *count > items.len() as u64 {
                    return Err((path.to_owned(), TOO_LONG));
                }
                if let Some(array) = self.array(path, items) {
                    return Ok(vec![array]);
                }
                (0..).zip(items).map(|(index, item)| (format!("{path}[{index}]"), item)).collect()
            }
            _ => {
                return Ok(vec![
                    self.single(path, slot).map_err(|cause| (path.to_owned(), cause))?,
                ]);
            }
        };
        let arguments = parts.iter().map(|(path, slot)| self.value(path, slot));
        Ok(arguments.collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// Numbers that stand side by side in memory.
    fn array(&self, path: &str, items: &[Slot]) -> Option<Typed> {
        let element = |item| {
            let (part, look) = self.number(item).ok()?;
            let Holder::Memory(at) = &part.holder else { return None };
            is_whole(&part).then(|| (at.plus((part.shift / 8).into()), part.clone(), look))
        };
        let (start, first, look) = element(items.first()?)?;
        let is_in_line = (0..).zip(items).all(|(index, item)| {
            let expected = start.plus(index * i64::from(first.count / 8));
            element(item).is_some_and(|(at, part, _)| at == expected && part.count == first.count)
        });
        self.repeated(
            self.spell(path, first, look).ok().filter(|_| is_in_line)?,
            items.len() as u64,
        )
        .ok()
    }

    fn repeated(&self, element: Typed, count: u64) -> Result<Typed, Cause> {
        if !self.features.arrays {
            return Err("this kernel's arguments can't be arrays");
        }
        let count = u32::try_from(count).ok().filter(|count| (1..=LONGEST_ARRAY).contains(count));
        let count = count.ok_or(TOO_LONG)?;
        checked(Typed {
            ty: format!("{}[{count}]", element.ty),
            size: element.size * count,
            ..element
        })
    }

    fn single(&self, path: &str, slot: &Slot) -> Result<Typed, Cause> {
        match slot.shape {
            Shape::String { size, .. } | Shape::BoundedString { size, .. } => {
                self.string(path, self.origins.at(slot.offset)?, size)
            }
            Shape::Bytes { count: Count::Fixed(count), .. } => {
                match self.origins.at(slot.offset)? {
                    Origin::Bits(part @ Part { holder: Holder::Memory(_), .. })
                        if u64::from(part.count / 8) >= count =>
                    {
                        self.repeated(self.spell(path, part.take(0, 8, false)?, Look::Hex)?, count)
                    }
                    _ => Err(COMPUTED),
                }
            }
            _ => self.number(slot).and_then(|(part, look)| self.spell(path, part, look)),
        }
    }

    fn string(&self, path: &str, origin: Origin, longest_text: u32) -> Result<Typed, Cause> {
        let (source, ty) = match origin {
            Origin::Comm if self.features.has_comm(self.side) => ("$comm".to_owned(), "string"),
            Origin::Comm => return Err("this kernel has no `$comm` here"),
            Origin::Text(Space::User, at) if self.side == Side::Kernel && self.features.ustring => {
                (self.memory(&at)?, "ustring")
            }
            Origin::Text(_, at) => (self.memory(&at)?, "string"),
            Origin::Bits(Part { holder: Holder::Memory(at), shift, .. }) => {
                (self.memory(&at.plus((shift / 8).into()))?, "string")
            }
            Origin::Bits(_) => return Err(COMPUTED),
        };
        checked(Typed { path: path.to_owned(), source, ty: ty.to_owned(), size: 4, longest_text })
    }

    fn number(&self, slot: &Slot) -> Result<(Part, Look), Cause> {
        let (bits, look) = match &slot.shape {
            Shape::Integer(bits, Style::Hex) => (*bits, Look::Hex),
            Shape::Integer(bits, _) | Shape::Bool(bits) | Shape::Enum(bits, _) => {
                (*bits, Look::Decimal)
            }
            Shape::Pointer | Shape::KernelPointer => (Bits::whole(64, false), Look::Hex),
            Shape::Symbol => (Bits::whole(64, false), Look::Symbol),
            Shape::Absent(_) => return Err("it is optimized out, or where no probe can reach"),
            Shape::Float { .. } => {
                return Err("it has no floating-point type; `:x32` or `:x64` gives the bits");
            }
            Shape::List { .. } | Shape::Bytes { .. } => return Err("its length is not fixed"),
            _ => return Err("only `bprobe attach` can show it"),
        };
        let Origin::Bits(part) = self.origins.at(slot.offset)? else { return Err(COMPUTED) };
        Ok((part.take(bits.shift.into(), bits.count.into(), bits.signed)?, look))
    }

    fn spell(&self, path: &str, mut part: Part, look: Look) -> Result<Typed, Cause> {
        let source = match &part.holder {
            Holder::Register(register) => self.register(*register)?.to_string(),
            Holder::Memory(at) => {
                let source = self.memory(&at.plus((part.shift / 8).into()))?;
                part.shift %= 8;
                source
            }
            Holder::Constant(_) if !self.features.shared_events => {
                return Err("it is a constant here, and this kernel's arguments can't be");
            }
            Holder::Constant(value) => {
                format!("\\{:#x}", value >> std::mem::take(&mut part.shift))
            }
        };
        let width = (part.shift + part.count).next_power_of_two().max(8);
        let ty = match look {
            _ if width > 64 => return Err("it spans more than 8 bytes"),
            _ if width != part.count && part.signed => {
                return Err("the kernel's bit-fields have no sign; `& MASK` gives the bare bits");
            }
            _ if width != part.count => format!("b{}@{}/{width}", part.count, part.shift),
            Look::Symbol if self.side == Side::Kernel && self.features.arrays => {
                "symbol".to_owned()
            }
            Look::Symbol | Look::Hex if self.features.hex => format!("x{width}"),
            _ => format!("{}{width}", if part.signed { 's' } else { 'u' }),
        };
        checked(Typed { path: path.to_owned(), source, ty, size: width / 8, longest_text: 0 })
    }

    /// A kprobe's program counter is past the breakpoint, and at a return it is the caller's.
    fn register(&self, register: Register) -> Result<Register, Cause> {
        let is_elsewhere = register == Arch::HOST.program_counter()
            && (self.side == Side::Kernel || self.is_return);
        if is_elsewhere {
            Err("the program counter is not the site's own address here")
        } else {
            Ok(register)
        }
    }

    fn memory(&self, at: &Address) -> Result<String, Cause> {
        let mut symbols = Vec::new();
        let at = self.by_symbols(at, &mut symbols)?;
        Ok(memory(&at, &AnchorNames::Symbolic(symbols)))
    }

    /// The same address, with anchors that are the kernel's own symbols.
    fn by_symbols(&self, at: &Address, symbols: &mut Vec<Anchor>) -> Result<Address, Cause> {
        match &at.base {
            Base::Zero => Ok(at.clone()),
            _ if i32::try_from(at.offset).is_err() => Err("its offset takes more than 32 bits"),
            Base::Register(register) => self.register(*register).map(|_| at.clone()),
            Base::Word(pointer) => {
                Ok(Base::Word(self.by_symbols(pointer, symbols)?.into()).at(at.offset))
            }
            Base::Anchor(_) if self.side == Side::User => {
                Err("a uprobe can't read the kernel's memory")
            }
            Base::Anchor(id) => {
                let (name, offset) = symbol_before(&self.anchors[id.index()], at.offset)
                    .ok_or("no symbol of a loaded module leads to it")?;
                symbols.push(Anchor::Symbol(name));
                Ok(Base::Anchor(AnchorId::new(symbols.len() - 1)).at(offset))
            }
        }
    }
}

const TOO_LONG: Cause = "an array has 1 to 64 elements; take a slice, as in `[0..64]`";

fn is_whole(part: &Part) -> bool {
    part.shift.is_multiple_of(8) && matches!(part.count, 8 | 16 | 32 | 64)
}

fn checked(typed: Typed) -> Result<Typed, Cause> {
    if typed.source.len() + 1 + typed.ty.len() > LONGEST_ARGUMENT {
        return Err(ARGUMENT_TOO_LONG);
    }
    Ok(typed)
}

/// A definition can't name a module's section, so it counts from a symbol in there.
fn symbol_before(anchor: &Anchor, offset: i64) -> Option<(String, i64)> {
    let module = match anchor {
        Anchor::Symbol(name) => return Some((name.clone(), offset)),
        Anchor::Section { module, .. } => module,
    };
    let start = *anchors::resolve(std::slice::from_ref(anchor)).ok()?.first()?;
    let (address, all) = (start.checked_add_signed(offset)?, kallsyms::all());
    let leads_there = |symbol: &&KernelSymbol| {
        symbol.module.as_ref() == Some(module)
            && (start..=address).contains(&symbol.address)
            && all.iter().filter(|other| other.name == symbol.name).count() == 1
    };
    let nearest = all.iter().filter(leads_there).max_by_key(|symbol| symbol.address)?;
    Some((nearest.name.clone(), (address - nearest.address).cast_signed()))
}
