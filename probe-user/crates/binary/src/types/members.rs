//! Finding a record's members, through its anonymous members and base classes.

use super::{Body, Member, Type};

/// The most members that one search looks at. A damaged type may hold itself.
const MAX_MEMBERS: usize = 100_000;

/// The most virtual bases on the way to a member.
const MAX_HOPS: usize = 8;

/// A member of a virtual base class. Its offset counts from the base that the hops lead to.
pub struct VirtualMember {
    pub hops: Vec<Hop>,
    pub member: Member,
    /// The name of the class that declares it.
    pub owner: String,
}

/// A member with the class that declares it.
pub struct OwnedMember {
    pub member: Member,
    pub owner: String,
    /// How many steps of inheritance lead to that class.
    pub depth: usize,
}

/// The step from an object to one of its virtual bases.
#[derive(Clone, Copy)]
pub struct Hop {
    /// Where the class that has this base starts, and so its vtable pointer.
    pub offset: u64,
    /// The distance from there to the base stands so many bytes before the vtable's address point.
    pub vtable_slot: Option<u64>,
}

/// Opens records until it has seen too many members.
struct Search {
    room: usize,
}

impl Search {
    fn new() -> Self {
        Self { room: MAX_MEMBERS }
    }

    fn body<'a>(&mut self, ty: &'a Type) -> Option<&'a Body> {
        let body = ty.body()?;
        self.room = self.room.saturating_sub(body.members.len() + body.virtual_bases.len());
        (self.room > 0).then_some(body)
    }

    /// The members of a member, with their offsets in the outermost record.
    fn within<'a>(
        &mut self,
        outer: &'a Member,
    ) -> impl DoubleEndedIterator<Item = Member> + use<'a> {
        let members = self.body(&outer.ty).into_iter().flat_map(|body| &body.members);
        members.map(|inner| inner.clone().within(outer))
    }

    fn named_members(&mut self, ty: &Type) -> Vec<Member> {
        let (mut named, mut pending) = (Vec::new(), vec![Member::whole(ty)]);
        while let Some(member) = pending.pop() {
            match member.name {
                Some(_) => named.push(member),
                None => pending.extend(self.within(&member).rev()),
            }
        }
        named
    }

    fn owned_members(&mut self, ty: &Type) -> Vec<OwnedMember> {
        let (mut named, mut pending) = (Vec::new(), vec![(Member::whole(ty), ty.clone(), 0)]);
        while let Some((member, owner, depth)) = pending.pop() {
            if member.name.is_some() {
                let owner = owner.underlying().name().unwrap_or_default().to_owned();
                named.push(OwnedMember { member, owner, depth });
                continue;
            }
            let is_class = member.ty.underlying().name().is_some();
            let (owner, depth) = if is_class { (&member.ty, depth + 1) } else { (&owner, depth) };
            pending.extend(self.within(&member).rev().map(|it| (it, owner.clone(), depth)));
        }
        named
    }
}

impl Member {
    /// An object as a member of nothing, where a path of members starts.
    pub fn whole(ty: &Type) -> Self {
        Self { name: None, ty: ty.clone(), bit_offset: 0, bits: None }
    }

    /// With its offset counted from where that of `outer` is.
    pub fn within(self, outer: &Self) -> Self {
        Self { bit_offset: outer.bit_offset.wrapping_add(self.bit_offset), ..self }
    }
}

impl Type {
    /// The one member with this name, also within anonymous members and base classes.
    pub fn member(&self, name: &str) -> Option<Member> {
        let mut found = self.members_called(name);
        found.pop().filter(|_| found.is_empty())
    }

    /// The members with this name that no derived class hides: several, if several bases have one.
    pub fn members_called(&self, name: &str) -> Vec<Member> {
        let is_base = |ty: &Self| ty.record().is_some_and(|record| record.name.is_some());
        let (mut search, mut found, mut classes) =
            (Search::new(), Vec::new(), vec![Member::whole(self)]);
        while let Some(class) = classes.pop() {
            let (mut parts, mut bases, mut own) = (vec![class], Vec::new(), None);
            while let Some(part) = parts.pop() {
                for member in search.within(&part) {
                    match member.name.as_deref() {
                        Some(other) if other == name => _ = own.get_or_insert(member),
                        Some(_) => {}
                        None if is_base(&member.ty) => bases.push(member),
                        None => parts.push(member),
                    }
                }
            }
            match own {
                Some(member) => found.push(member),
                None => classes.extend(bases),
            }
        }
        found
    }

    /// The members of its virtual base classes.
    pub fn virtual_members(&self) -> Vec<VirtualMember> {
        let (mut search, mut found) = (Search::new(), Vec::new());
        let mut classes = vec![(self, Vec::new(), 0u64)];
        while let Some((class, hops, offset)) = classes.pop() {
            let Some(body) = search.body(class) else { continue };
            for base in body.members.iter().filter(|member| member.name.is_none()) {
                classes.push((&base.ty, hops.clone(), offset.wrapping_add(base.bit_offset / 8)));
            }
            for base in body.virtual_bases.iter().filter(|_| hops.len() < MAX_HOPS) {
                let hops = [&hops[..], &[Hop { offset, vtable_slot: base.vtable_slot }]].concat();
                for OwnedMember { member, owner, .. } in search.owned_members(&base.ty) {
                    found.push(VirtualMember { hops: hops.clone(), member, owner });
                }
                classes.push((&base.ty, hops, 0));
            }
        }
        found
    }

    /// Whether it has a base class of that name, however far up.
    pub fn derives_from(&self, name: &str) -> bool {
        let (mut search, mut classes) = (Search::new(), vec![self]);
        while let Some(class) = classes.pop() {
            let Some(body) = search.body(class) else { continue };
            let plain = body.members.iter().filter(|it| it.name.is_none()).map(|it| &it.ty);
            for base in plain.chain(body.virtual_bases.iter().map(|base| &base.ty)) {
                if base.underlying().name() == Some(name) {
                    return true;
                }
                classes.push(base);
            }
        }
        false
    }

    /// The members in order, with those of anonymous members and base classes in their place.
    pub fn named_members(&self) -> Vec<Member> {
        Search::new().named_members(self)
    }

    /// As `named_members`, each with the class that declares it.
    pub fn owned_members(&self) -> Vec<OwnedMember> {
        Search::new().owned_members(self)
    }

    /// Whether the searches above give up before they have seen all of it.
    pub fn has_too_many_members(&self) -> bool {
        let mut search = Search::new();
        search.named_members(self);
        search.room == 0
    }
}
