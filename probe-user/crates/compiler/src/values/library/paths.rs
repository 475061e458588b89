//! Short ways to name the members of library types, which differ between libraries and versions.

use probe_binary::arch::abi;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Member, Type};
use probe_common::plan::{Expr, Space, Width};

use crate::values::Operand;

/// The member at the first of several paths that the type has, as in `_M_impl._M_start|__begin_`.
/// Of namesakes in several base classes it takes the first.
pub(super) fn find(ty: &Type, paths: &str) -> Option<Member> {
    paths.split('|').find_map(|path| {
        path.split('.').try_fold(Member::whole(ty), |outer, name| {
            let namesakes = outer.ty.members_called(name).into_iter();
            Some(namesakes.min_by_key(|member| member.bit_offset)?.within(&outer))
        })
    })
}

pub(super) fn offset(ty: &Type, paths: &str) -> Option<u64> {
    Some(find(ty, paths)?.bit_offset / 8)
}

/// A type among a template's arguments.
pub(super) fn argument(ty: &Type, position: usize) -> Option<Type> {
    ty.body()?.arguments.get(position).cloned()
}

/// Where a value follows a header of so many bytes.
pub(super) fn offset_after(header: u64, value: &Type) -> Option<u64> {
    // An alignment divides the size, so most values can't need more than a word's.
    let is_aligned = header.is_multiple_of(8) && !value.size()?.is_multiple_of(16);
    if is_aligned { Some(header) } else { header.checked_next_multiple_of(abi::alignment(value)?) }
}

pub(super) fn load_word(space: Space, address: Expr) -> Expr {
    Expr::load(space, Width::W64, address)
}

impl Operand {
    pub(in crate::values) fn at(ty: Type, address: Expr, space: Space) -> Self {
        Self::new(ty, Location::memory(space, address), space)
    }

    pub(super) fn get(&self, paths: &str) -> Option<Self> {
        Some(self.field(&find(&self.ty, paths)?))
    }

    /// An integer or an address, also one that is wrapped in structs of its own size.
    pub(super) fn word(&self, paths: &str) -> Option<Expr> {
        let member = self.get(paths)?;
        match member.ty.record() {
            Some(_) => (member.ty.size()? == 8).then(|| member.location.bits(0, 64)),
            None => member.number().ok().map(|number| number.value),
        }
    }

    /// The type that a member points to.
    pub(super) fn target_type(&self, paths: &str) -> Option<Type> {
        self.get(paths)?.element_type().cloned()
    }
}
