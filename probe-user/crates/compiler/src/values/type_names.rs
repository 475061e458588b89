//! The types that users spell in casts and `sizeof`.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Die, Global, Scope};
use probe_binary::debuginfo::names::short_name;
use probe_binary::types::{Kind, Tag, Type};
use probe_host::error::{Error, Result};

use super::namespaces::{Enclosing, refuse_tie};
use super::{Lowerer, go_packages};
use crate::lang::ast::{BaseType, Derived, TypeName};
use crate::lang::parser::sized_integer;
use crate::places::CodeSpot;

/// Without a tag, C++ and Rust name their structs and enums as C names a typedef.
fn kinds(tag: Option<Tag>) -> Vec<Global> {
    tag.map_or(vec![Global::Typedef, Global::Struct, Global::Union, Global::Enum], |tag| {
        vec![Global::of_type(Some(tag))]
    })
}

/// A type that any unit of the binary defines, or its BTF does.
pub fn find_type(binary: &'static Binary, tag: Option<Tag>, name: &str) -> Result<Option<Type>> {
    find_type_from(None, binary, tag, name)
}

fn find_type_from(
    site: Option<&CodeSpot>,
    binary: &'static Binary,
    tag: Option<Tag>,
    name: &str,
) -> Result<Option<Type>> {
    let Some(dwarf) = binary.dwarf() else {
        let tags = tag
            .map_or(vec![None, Some(Tag::Struct), Some(Tag::Union), Some(Tag::Enum)], |tag| {
                vec![Some(tag)]
            });
        let Some(btf) = binary.btf() else { return Ok(None) };
        let found = tags.into_iter().find_map(|tag| Some((tag, btf.find_type(tag, name)?)));
        if matches!(found, Some((Some(tag @ (Tag::Struct | Tag::Union)), _)) if btf.is_ambiguous(tag, name))
        {
            let error =
                Error::request(format!("{} defines `{name}` in different ways", binary.name));
            return Err(error.hint(
                "reach it through a parameter, or install the debug file, which tells them apart",
            ));
        }
        return Ok(found.map(|(_, ty)| ty));
    };
    let of_go = || go_packages::full_name(binary, site, &kinds(tag), name);
    let name = binary.is_go().then(of_go).transpose()?.flatten().unwrap_or(name);
    let (enclosing, short) = (Enclosing::of(site), short_name(name));
    let of_kind = |kind| {
        dwarf.globals(kind, name).chain(dwarf.globals(kind, &short)).map(move |die| (kind, die))
    };
    let nearest = enclosing.nearest(name, kinds(tag).into_iter().flat_map(of_kind));
    for kind in kinds(tag) {
        let found: Vec<Die> =
            nearest.iter().filter(|(own, _)| *own == kind).map(|(_, die)| die.clone()).collect();
        let Some(first) = found.first().map(Die::as_type) else { continue };
        if found.iter().all(|other| is_alike(&first, &other.as_type())) {
            return Ok(Some(first));
        }
        refuse_tie(name, &nearest)?;
        let files: std::collections::BTreeSet<_> =
            found.iter().filter_map(Die::declared_file).collect();
        let error = Error::request(format!("{} defines `{name}` in different ways", binary.name));
        return Err(error.hint(format!(
            "probe a place that uses the one you mean: {}",
            files.into_iter().take(4).collect::<Vec<_>>().join(", ")
        )));
    }
    Ok(None)
}

fn is_alike(a: &Type, b: &Type) -> bool {
    match (a.kind(), b.kind()) {
        (Kind::Record(a), Kind::Record(b)) => {
            a.body().zip(b.body()).is_none_or(|(a, b)| a.has_layout_of(b))
        }
        (
            Kind::Int { size, signed, .. },
            Kind::Int { size: other_size, signed: other_signed, .. },
        ) => (size, signed) == (other_size, other_signed),
        (x, y) => std::mem::discriminant(x) == std::mem::discriminant(y) && a.size() == b.size(),
    }
}

/// The integer types that everyone knows, for code without debug info.
fn well_known(name: &str) -> Option<Type> {
    let (bits, signed) = match name.trim_start_matches('_').trim_end_matches("_t") {
        "size" | "uintptr" => (64, false),
        "ssize" | "intptr" | "ptrdiff" | "off" => (64, true),
        "pid" => (32, true),
        "i8" => (8, true),
        "i16" => (16, true),
        "i32" => (32, true),
        "i64" => (64, true),
        plain => sized_integer(plain)?,
    };
    name.ends_with(|c: char| c == 't' || c.is_ascii_digit())
        .then(|| Kind::Typedef { name: name.into(), target: Type::integer(bits, signed) }.into())
}

/// `base` with the name's pointers and arrays around it.
pub(crate) fn derived_from(base: Type, name: &TypeName) -> Type {
    name.derived.iter().fold(base, |ty, derived| match derived {
        Derived::Pointer => ty.pointer(),
        Derived::Array(len) => ty.array(Some(*len)),
    })
}

impl Lowerer<'_> {
    pub(crate) fn spelled_type(&self, name: &TypeName) -> Result<Type> {
        let base = match &name.base {
            BaseType::Void => Type::void(),
            BaseType::Bool => Type::bool(),
            BaseType::Char => Type::c_char(self.arch()),
            BaseType::Integer { bits, signed } => Type::integer(*bits, *signed),
            BaseType::Float { size: 16 } => Type::long_double(self.arch()),
            BaseType::Float { size } => Type::float(*size),
            BaseType::Of(_) => {
                return Err(
                    Error::request("`typeof` can only stand in a probe").at(name.range.clone())
                );
            }
            BaseType::Named(tag, own) => self.named_type(*tag, own)?.ok_or_else(|| {
                unknown_type(self.binaries().first().copied(), *tag, own).at(name.range.clone())
            })?,
        };
        Ok(derived_from(base, name))
    }

    /// Whether a word without a tag is a type, even if it is not clear which.
    pub(super) fn is_type_name(&self, name: &str) -> bool {
        if name.contains('.') && !self.code().is_some_and(|code| code.binary.is_go()) {
            return false;
        }
        kinds(None).into_iter().any(|kind| self.in_own_unit(kind, name).is_some())
            || matches!(self.named_type(None, name), Ok(Some(_)))
    }

    pub(crate) fn named_type(&self, tag: Option<Tag>, name: &str) -> Result<Option<Type>> {
        let scopes = self.code().and_then(|code| code.scope).into_iter().flat_map(Scope::outwards);
        let local = scopes
            .flat_map(Scope::local_types)
            .find(|die| die.name() == Some(name) && (tag.is_none() || die.type_tag() == tag));
        if let Some(die) = local {
            return Ok(Some(die.as_type()));
        }
        let enclosing = self.enclosing();
        if let Some((_, die)) =
            enclosing.choose(name, self.declared_in_own_unit(&kinds(tag), name))?
        {
            return Ok(Some(die.as_type()));
        }
        if let Some(ty) = well_known(name).filter(|_| tag.is_none()) {
            return Ok(Some(ty));
        }
        self.binaries()
            .into_iter()
            .find_map(|binary| find_type_from(self.code(), binary, tag, name).transpose())
            .transpose()
    }
}

pub fn unknown_type(binary: Option<&'static Binary>, tag: Option<Tag>, name: &str) -> Error {
    let spelled = tag.map_or(name.to_owned(), |tag| format!("{} {name}", tag.keyword()));
    let error = Error::request(format!("there is no type `{spelled}`"));
    let Some(binary) = binary else { return error };
    let error = match binary.dwarf() {
        Some(_) if binary.is_go() && name.contains('.') => {
            error.suggest(name, go_packages::short_names(binary, &kinds(tag)))
        }
        Some(dwarf) => {
            error.suggest(name, kinds(tag).into_iter().flat_map(|kind| dwarf.global_names(kind)))
        }
        None => error.suggest(name, binary.btf().into_iter().flat_map(|btf| btf.type_names())),
    };
    binary.explain_missing_dwarf(error)
}
