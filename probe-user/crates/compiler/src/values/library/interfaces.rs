//! Go's interfaces. One is a pair of a type descriptor and a pointer to the value.

use probe_binary::arch::abi::typed_scalars;
use probe_binary::debuginfo::dwarf::{Language, RuntimeType};
use probe_binary::types::{GoKind, Kind, Type};
use probe_common::Status;
use probe_common::plan::{Expr, Space, Stmt, UnaryOp, Width, Word};
use probe_host::error::Result;

use super::paths::{load_word, offset};
use super::{Held, Tenure, Text, View};
use crate::values::{Lowerer, Operand};

/// Each named type that a value is tried as takes code of its own.
const MAX_NAMED_TYPES: usize = 12;
/// A descriptor has flags above its kind.
const KIND_MASK: u64 = 31;

#[derive(Clone)]
pub(in crate::values) struct Interface {
    /// The first word: the descriptor itself, or the itab that leads to it.
    first: Expr,
    /// The offset of the descriptor's address in the itab, if the interface has methods.
    pub(super) in_itab: Option<u64>,
    pub(super) data: Expr,
    descriptor_type: Type,
}

impl Interface {
    pub(super) fn new(it: &Operand) -> Option<Self> {
        let (in_itab, descriptor_type) = match it.get("tab") {
            Some(itab) => {
                let itab = itab.dereference().ok()?;
                (Some(offset(&itab.ty, "_type|Type")?), itab.target_type("_type|Type")?)
            }
            None => (None, it.target_type("_type")?),
        };
        Some(Self {
            first: it.word("tab|_type")?,
            in_itab,
            data: it.word("data")?,
            descriptor_type,
        })
    }

    pub(in crate::values) fn is_nil(&self) -> Expr {
        self.first.clone().is_zero()
    }

    /// The address of the dynamic type's descriptor. It is absent as `null` for `nil`.
    pub(in crate::values) fn descriptor(&self) -> Expr {
        let first = self.first.clone().unary(UnaryOp::NonNull);
        self.in_itab.map_or(first.clone(), |offset| load_word(Space::User, first + offset))
    }

    /// Go's `==`. It is `unsupported` where two boxes of one type would have to be compared.
    pub(in crate::values) fn equals(&self, other: &Self) -> Expr {
        let type_of = |it: &Self| it.is_nil().select(0.into(), it.descriptor());
        let kind = self.described(&self.descriptor(), "kind|Kind_") & KIND_MASK;
        let is_address = [GoKind::POINTER, GoKind::CHANNEL, GoKind::UNSAFE_POINTER];
        let is_address = (Expr::Const(is_address.iter().map(|it| 1 << it.0).sum()) >> kind) & 1;
        let otherwise = is_address.select(0.into(), Expr::Absent(Status::Unsupported));
        let is_same = self.is_nil() | (&self.data).equals(&other.data);
        type_of(self).equals(type_of(other)).select(is_same.select(1.into(), otherwise), 0.into())
    }

    fn described(&self, descriptor: &Expr, member: &str) -> Expr {
        let descriptor = Operand::at(self.descriptor_type.clone(), descriptor.clone(), Space::User);
        descriptor.word(member).unwrap_or(Expr::Absent(Status::Unsupported))
    }
}

impl Lowerer<'_> {
    /// `x.type`, `x.value` and `x.text`, if the operand is an interface.
    pub(in crate::values) fn interface_member(
        &mut self,
        of: &Operand,
        name: &str,
    ) -> Result<Option<Operand>> {
        if !matches!((View::of(of), name), (Some(View::Interface(_)), "type" | "value" | "text")) {
            return Ok(None);
        }
        let member = |lowerer: &mut Lowerer<'_>, of: &Operand| {
            let Some(Held { mut steps, view: View::Interface(interface), .. }) = lowerer.hold(of)
            else {
                return Ok(of.clone());
            };
            let descriptor = lowerer.builder.keep(interface.descriptor(), &mut steps);
            let member = match name {
                "type" => lowerer.go_type_name(&interface, &descriptor),
                "text" => lowerer.error_text(&interface, &descriptor),
                _ => lowerer.packed_interface_value(&interface, &descriptor, &of.ty)?,
            };
            Ok(member.after(steps))
        };
        self.while_alive(of, member).map(Some)
    }

    pub(super) fn go_types(&self) -> &'static [RuntimeType] {
        self.code().map_or(&[], |code| code.binary.runtime_types(Language::Go))
    }

    /// The run-time address of a symbol of the site's binary.
    pub(super) fn address_of_symbol(&mut self, name: &str) -> Expr {
        let binary = self.code().map(|code| code.binary);
        let symbol = binary.and_then(|binary| binary.symbols().named(name).pop());
        binary.zip(symbol).map_or(Expr::Absent(Status::Unsupported), |(binary, symbol)| {
            self.loaded_address(binary, symbol.address)
        })
    }

    /// The name as `%T` prints it. A descriptor has its offset among all the program's types. There
    /// it follows a byte of flags and its length, which is a varint.
    pub(in crate::values) fn go_type_name(
        &mut self,
        interface: &Interface,
        descriptor: &Expr,
    ) -> Operand {
        const HAS_EXTRA_STAR: u64 = 2;
        let [start, end] =
            ["runtime.types", "runtime.etypes"].map(|name| self.address_of_symbol(name));
        let mut steps = Vec::new();
        let start = self.builder.keep(start, &mut steps);
        // `reflect` makes types at run time, whose names lie elsewhere.
        steps.push(Stmt::require((descriptor - &start).below(end - &start), Status::Unsupported));
        let name =
            self.builder.keep(start + interface.described(descriptor, "str|Str"), &mut steps);
        let varint = self.builder.keep(Expr::load(Space::User, Width::W16, &name + 1), &mut steps);
        let star = self.builder.keep(
            (interface.described(descriptor, "tflag|TFlag") & HAS_EXTRA_STAR).truth(),
            &mut steps,
        );
        let is_long = (&varint >> 7) & 1;
        let length = (&varint & 0x7f) | (((&varint >> 8) << 7) * &is_long);
        // Before Go 1.17 the length had two bytes, the high one first.
        steps.push(Stmt::require(length.clone(), Status::Unsupported));
        let text = Text::new(name + 2 + is_long + &star, length - star, Tenure::Borrowed);
        self.read_text(&text, Space::User, steps, Vec::new())
    }

    /// The ways to read an interface's value, each with the condition under which it is the right
    /// one. `steps` prepares them. `named` is the interface's own type, if named types are wanted.
    pub(in crate::values) fn interface_values(
        &mut self,
        interface: &Interface,
        descriptor: &Expr,
        named: Option<&Type>,
        steps: &mut Vec<Stmt>,
    ) -> Vec<(Expr, Operand)> {
        let kind =
            self.builder.keep(interface.described(descriptor, "kind|Kind_") & KIND_MASK, steps);
        let is_one_of =
            |kinds: &[GoKind]| (Expr::Const(kinds.iter().map(|it| 1 << it.0).sum()) >> &kind) & 1;
        let is_between = |first: GoKind, last: u64| (&kind - first.0).at_most(last - first.0);
        let boxed = |ty: Type| Operand::at(ty, interface.data.clone(), Space::User);
        // The box of a small integer may lie at the end of a page, so only its own bytes are read.
        let integer = |signed| {
            let size = interface.described(descriptor, "size|Size_");
            let of_width = |width: Width| {
                Expr::load(Space::User, width, interface.data.clone()).extend(width.bits(), signed)
            };
            let narrow = [Width::W8, Width::W16, Width::W32].into_iter();
            let value = narrow.fold(of_width(Width::W64), |wider, width| {
                (&size).equals(u64::from(width.bytes())).select(of_width(width), wider)
            });
            Operand::computed(Type::integer(64, signed), value, Space::User)
        };
        let pointers = [
            GoKind::CHANNEL,
            GoKind::FUNCTION,
            GoKind::MAP,
            GoKind::POINTER,
            GoKind::UNSAFE_POINTER,
        ];
        let likely = named.map(|own| self.likely_types(own, interface)).unwrap_or_default();
        let as_named = |it: &RuntimeType| {
            let value = match it.ty() {
                ty if is_direct(&ty) => Operand::computed(ty, interface.data.clone(), Space::User),
                ty => boxed(ty),
            };
            (descriptor.equals(self.load_bias() + it.addresses.start), value)
        };
        let mut values = Vec::from_iter(likely.into_iter().map(as_named));
        values.extend([
            (
                is_one_of(&pointers),
                Operand::computed(Type::void().pointer(), interface.data.clone(), Space::User),
            ),
            (is_between(GoKind::INT, GoKind::UINT.0 - 1), integer(true)),
            (is_between(GoKind::UINT, GoKind::UINTPTR.0), integer(false)),
            (is_one_of(&[GoKind::BOOL]), boxed(Type::bool())),
            (is_one_of(&[GoKind::FLOAT32]), boxed(Type::float(4))),
            (is_one_of(&[GoKind::FLOAT64]), boxed(Type::float(8))),
        ]);
        let string = self.go_types().iter().find(|it| it.name == "string");
        values.extend(string.map(|it| (is_one_of(&[GoKind::STRING]), boxed(it.ty()))));
        values
    }

    /// The structs, slices, arrays and maps that an interface is likely to hold. With methods, those
    /// are the types that the program converts to it. Without, they are those of the site's package and `main`.
    fn likely_types(&self, own: &Type, interface: &Interface) -> Vec<&'static RuntimeType> {
        const COMMON: [&str; 6] = [
            "[]uint8",
            "[]int",
            "[]string",
            "[]interface {}",
            "map[string]string",
            "map[string]interface {}",
        ];
        let Some(code) = self.code() else { return Vec::new() };
        let suffix = format!(",{}", own.name().unwrap_or_default());
        let itabs = interface.in_itab.iter().flat_map(|_| code.binary.symbols().iter());
        let converted: Vec<&str> = itabs
            .filter_map(|it| {
                let pair = it.name.strip_prefix("go:itab.").or(it.name.strip_prefix("go.itab."));
                pair?.strip_suffix(&suffix)
            })
            .collect();
        let function = code.function_name().unwrap_or_default();
        let folders = function.split('[').next().and_then(|path| path.rfind('/')).unwrap_or(0);
        let package =
            function[folders..].find('.').map_or("main.", |dot| &function[..=folders + dot]);
        let is_likely = |name: &str| match interface.in_itab {
            Some(_) => converted.contains(&name),
            None => {
                name.starts_with(package) || name.starts_with("main.") || COMMON.contains(&name)
            }
        };
        let is_composite = |it: &RuntimeType| {
            let kinds = [GoKind::STRUCT, GoKind::SLICE, GoKind::ARRAY, GoKind::MAP];
            it.go_kind().is_some_and(|kind| kinds.contains(&kind)) && it.ty().size() <= Some(512)
        };
        let mut likely: Vec<_> =
            self.go_types().iter().filter(|it| is_likely(&it.name) && is_composite(it)).collect();
        likely.sort_by_key(|it| {
            (
                !COMMON.contains(&it.name.as_str()),
                !it.name.starts_with(package),
                !it.name.starts_with("main."),
            )
        });
        likely.truncate(MAX_NAMED_TYPES);
        likely
    }
}

/// A value that is nothing but one pointer stands in the place of the pointer to it.
fn is_direct(ty: &Type) -> bool {
    let scalars = typed_scalars(ty).unwrap_or_default();
    ty.size() == Some(8)
        && matches!(&scalars[..], [(_, only)] if matches!(only.kind(), Kind::Pointer(_)))
}
