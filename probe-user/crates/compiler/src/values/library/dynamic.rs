//! The type that an object really has, which its vtable tells: a C++ class with virtual functions,
//! or the target of Rust's `dyn`.

use probe_binary::debuginfo::dwarf::{Language, RuntimeType};
use probe_binary::debuginfo::location::Location;
use probe_common::plan::{Expr, Stmt, Word};

use super::paths::{find, load_word};
use super::rust::SHARED_VALUE;
use crate::values::{Form, Lowerer, Operand};

/// One of the types that an object may have.
pub(in crate::values) struct Candidate {
    pub(in crate::values) name: String,
    pub(in crate::values) is_it: Expr,
    pub(in crate::values) object: Operand,
}

impl Operand {
    /// The pointer and the vtable of a `&dyn`, or of a `Box`, `Rc` or `Arc` of one.
    fn fat_pointer(&self) -> Option<Self> {
        let name = self.ty.record()?.name.as_deref()?;
        let is_shared = name.starts_with("Rc<") || name.starts_with("Arc<");
        let fat = if is_shared { self.get("ptr.pointer")? } else { self.clone() };
        (name.contains("dyn ") && fat.word("vtable").is_some() && fat.word("pointer").is_some())
            .then_some(fat)
    }

    /// `*operand`, if it points to a trait object.
    pub(in crate::values) fn trait_object(&self) -> Option<Self> {
        self.fat_pointer().map(|_| self.clone().in_form(Form::Pointee))
    }
}

impl Lowerer<'_> {
    /// The types other than its declared one that an object may have. `steps` prepares the tests.
    pub(in crate::values) fn dynamic_types(
        &mut self,
        object: &Operand,
        steps: &mut Vec<Stmt>,
    ) -> Vec<Candidate> {
        let candidates = match object.form {
            Form::Pointee => self.implementors(object, steps),
            Form::Raw => None,
            _ => self.derived_classes(object, steps),
        };
        candidates.unwrap_or_default()
    }

    /// The link-time address of what a pointer into the site's binary points to.
    fn linked(&mut self, pointer: Expr, steps: &mut Vec<Stmt>) -> Expr {
        let bias = self.load_bias();
        self.builder.keep(pointer - bias, steps)
    }

    fn derived_classes(
        &mut self,
        object: &Operand,
        steps: &mut Vec<Stmt>,
    ) -> Option<Vec<Candidate>> {
        let (Location::Memory(space, address), Some(name)) =
            (&object.location, object.ty.underlying().name())
        else {
            return None;
        };
        let is_vtable = |it: &probe_binary::types::Member| {
            it.bit_offset == 0 && it.name.as_deref().is_some_and(|name| name.starts_with("_vptr"))
        };
        object.ty.named_members().iter().find(|it| is_vtable(it))?;
        let classes = self.code()?.binary.runtime_types(Language::Cpp);
        let derived: Vec<&RuntimeType> =
            classes.iter().filter(|it| it.ty().derives_from(name)).collect();
        derived.first()?;
        let address = self.builder.keep(address.clone(), steps);
        let vtable = self.builder.keep(load_word(*space, address.clone()), steps);
        let linked = self.linked(vtable.clone(), steps);
        // Two words before its functions, a vtable has the way from this base to the whole object.
        let whole = address + load_word(*space, vtable - 16);
        let candidate = |it: &RuntimeType| Candidate {
            name: it.name.clone(),
            is_it: (&linked - it.addresses.start).below(it.addresses.end - it.addresses.start),
            object: Operand::at(it.ty(), whole.clone(), *space),
        };
        Some(derived.into_iter().map(candidate).collect())
    }

    fn implementors(&mut self, pointer: &Operand, steps: &mut Vec<Stmt>) -> Option<Vec<Candidate>> {
        let fat = pointer.fat_pointer()?;
        let (_, bounds) = pointer.ty.record()?.name.as_deref()?.split_once("dyn ")?;
        let wanted = format!(" as {}", bounds.split([' ', ',', '<', '>', ')']).next()?);
        let is_for_trait = |name: &str| {
            name.rsplit_once(&wanted)
                .filter(|(_, rest)| rest.starts_with(['<', '>']))
                .map(|(ty, _)| ty.trim_start_matches('<').to_owned())
        };
        // In an `Rc` the value follows the counts, at its own alignment.
        let counts = find(&fat.target_type("pointer")?, SHARED_VALUE)
            .map_or(0, |value| value.bit_offset / 8);
        let (data, linked) = (
            self.builder.keep(fat.word("pointer")?, steps),
            self.linked(fat.word("vtable")?, steps),
        );
        let candidate = |it: &RuntimeType| {
            let (name, offset) =
                (is_for_trait(&it.name)?, counts.checked_next_multiple_of(it.alignment()?.max(1))?);
            Some(Candidate {
                name,
                is_it: (&linked).equals(it.addresses.start),
                object: Operand::at(it.ty(), &data + offset, pointer.space),
            })
        };
        let mut candidates: Vec<_> = self
            .code()?
            .binary
            .runtime_types(Language::Rust)
            .iter()
            .filter_map(candidate)
            .collect();
        // Where not all can be tried, the program's own types come first.
        candidates.sort_by_key(|it| {
            ["std::", "core::", "alloc::"].iter().any(|own| it.name.contains(own))
        });
        Some(candidates)
    }
}
