//! Which memory a pointer of the kernel leads to.
//!
//! The kernel's source marks user addresses with `__user` and per-CPU offsets with `__percpu`, but
//! only BTF with type tags keeps the marks. An offset can look like any address, so without them
//! the struct that holds the pointer has to tell.

use probe_binary::types::{Kind, Member, Type};
use probe_common::plan::Space;

use crate::values::Operand;

/// On each line a struct of the kernel, then its members that are declared `__percpu`.
const PER_CPU_MEMBERS: &str = include_str!("per_cpu.txt");

/// The `__user` pointers to other things than bytes in the kernel's own structs. They go by name
/// alone, since some are in structs that have none.
const USER_MEMBERS: [&str; 13] = [
    "clear_child_tid",
    "compat_rmtp",
    "compat_robust_list",
    "fi_extents_start",
    "rmtp",
    "robust_list",
    "rseq",
    "set_child_tid",
    "uaddr",
    "uaddr2",
    "ufds",
    "user_vm86",
    "usrptr",
];

/// A struct that holds one of these is never shared with a program.
const KERNEL_ONLY_TYPES: [&str; 9] = [
    "atomic_t",
    "refcount_t",
    "spinlock_t",
    "raw_spinlock_t",
    "struct mutex",
    "struct kref",
    "struct list_head",
    "struct hlist_node",
    "struct callback_head",
];

impl Operand {
    /// A member, with the space that its own pointers lead to.
    pub(in crate::values) fn field_in_its_space(&self, member: &Member) -> Self {
        let field = self.field(member);
        if !matches!(self.space, Space::Either | Space::Kernel) {
            return field;
        }
        let name = member.name.as_deref().unwrap_or_default();
        let own_name = self.ty.record().and_then(|record| record.name.as_deref());
        let is_per_cpu = own_name.is_some_and(|own| per_cpu_members(own).any(|it| it == name))
            && pointee(&member.ty).is_some_and(|target| pointee(target).is_none());
        let is_user = USER_MEMBERS.contains(&name);
        let is_kernel_only = || self.space == Space::Kernel || is_kernel_only(&self.ty);
        let space = match tagged_space(&member.ty) {
            Some(space) => space,
            None if is_per_cpu => Space::PerCpu,
            None if !is_user && is_typed_pointer_or_struct(&member.ty) && is_kernel_only() => {
                Space::Kernel
            }
            None => Space::Either,
        };
        Self { space, ..field }
    }

    /// A variable, with the space that it leads to. No global of the kernel keeps a program's struct.
    pub(in crate::values) fn variable_in_its_space(self, is_global: bool) -> Self {
        if self.space != Space::Either {
            return self;
        }
        let is_kernel_only = is_global && is_typed_pointer_or_struct(&self.ty);
        let untagged = if is_kernel_only { Space::Kernel } else { Space::Either };
        Self { space: tagged_space(&self.ty).unwrap_or(untagged), ..self }
    }
}

fn per_cpu_members(record: &str) -> impl Iterator<Item = &'static str> {
    let members =
        PER_CPU_MEMBERS.lines().find_map(|line| line.strip_prefix(record)?.strip_prefix(' '));
    members.unwrap_or_default().split(' ').filter(|name| !name.is_empty())
}

/// The target of a pointer, or of an array's pointers.
fn pointee(ty: &Type) -> Option<&Type> {
    match ty.kind() {
        Kind::Pointer(target) => Some(target),
        Kind::Array { element, .. } => pointee(element),
        _ => None,
    }
}

fn tagged_space(ty: &Type) -> Option<Space> {
    let target = pointee(ty)?;
    if target.is_qualified("__percpu") {
        Some(Space::PerCpu)
    } else if target.is_qualified("__user") || tagged_space(target).is_some() {
        Some(Space::Either)
    } else {
        None
    }
}

/// The kernel keeps a program's buffers as pointers to `void` or to bytes, in structs of all kinds.
fn is_typed_pointer_or_struct(ty: &Type) -> bool {
    match ty.kind() {
        Kind::Record(_) => true,
        Kind::Array { element, .. } => is_typed_pointer_or_struct(element),
        Kind::Pointer(target) => match target.kind() {
            Kind::Void | Kind::Int { size: 1, .. } => false,
            Kind::Pointer(_) => is_typed_pointer_or_struct(target),
            _ => true,
        },
        _ => false,
    }
}

fn is_kernel_only(ty: &Type) -> bool {
    let members = ty.record().and_then(|record| record.body()).map(|body| &body.members);
    let mut held = members.into_iter().flatten().filter(|member| member.ty.record().is_some());
    held.any(|member| KERNEL_ONLY_TYPES.contains(&member.ty.to_string().as_str()))
}

#[cfg(test)]
mod tests {
    use probe_binary::debuginfo::location::Location;
    use probe_binary::types::{Body, Record, Tag};
    use probe_common::plan::Expr;

    use super::*;

    fn record(name: &str, members: &[(&str, Type)]) -> Type {
        let member =
            |(name, ty): &(&str, Type)| Member { name: Some((*name).into()), ..Member::whole(ty) };
        let body = Body::plain(8, members.iter().map(member).collect());
        Kind::Record(Record::new(Tag::Struct, Some(name.into()), || Some(body))).into()
    }

    fn space_of(ty: &Type, path: &str) -> Space {
        let start = Operand::new(
            ty.clone(),
            Location::Memory(Space::Either, Expr::Const(8)),
            Space::Either,
        );
        path.split('.').fold(start, |object, name| object.member(name).unwrap().unwrap()).space
    }

    #[test]
    fn the_holder_of_a_pointer_tells_its_space() {
        let long = Type::integer(64, true);
        let tagged = |word| Type::from(Kind::Qualified { word, target: long.clone() }).pointer();
        let plain = record("plain", &[("counts", long.pointer()), ("marked", tagged("__percpu"))]);
        let members = [
            ("list", record("list_head", &[])),
            ("inner", plain.clone()),
            ("pcpu_refcnt", long.pointer()),
            ("buffer", Type::void().pointer()),
            ("name", Type::char().pointer()),
            ("set_child_tid", long.pointer()),
            ("result", tagged("__user")),
        ];
        let device = record("net_device", &members);
        assert_eq!(space_of(&plain, "counts"), Space::Either);
        assert_eq!(space_of(&plain, "marked"), Space::PerCpu);
        assert_eq!(space_of(&device, "inner.counts"), Space::Kernel);
        assert_eq!(space_of(&device, "pcpu_refcnt"), Space::PerCpu);
        for user in ["buffer", "name", "set_child_tid", "result"] {
            assert_eq!(space_of(&device, user), Space::Either, "{user}");
        }
    }
}
