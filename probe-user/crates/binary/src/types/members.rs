//! Finding a record's members, through its anonymous members and base classes.

use super::{Body, Member, Record, Type};

/// The most members that one search looks at. A damaged type may hold itself.
const MAX_MEMBERS: usize = 100_000;

/// Opens records until it has seen too many members.
struct Search {
    room: usize,
}

impl Search {
    fn new() -> Self {
        Self { room: MAX_MEMBERS }
    }

    fn body<'a>(&mut self, ty: &'a Type) -> Option<&'a Body> {
        let body = ty.record().and_then(Record::body)?;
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

    /// The members of its virtual base classes. Their offsets are not within this type.
    pub fn virtual_members(&self) -> Vec<Member> {
        let (mut search, mut found, mut classes) = (Search::new(), Vec::new(), vec![self]);
        while let Some(class) = classes.pop() {
            let Some(body) = search.body(class) else { continue };
            found.extend(body.virtual_bases.iter().flat_map(|base| search.named_members(base)));
            let bases = body.members.iter().filter(|member| member.name.is_none());
            classes.extend(bases.map(|base| &base.ty).chain(&body.virtual_bases));
        }
        found
    }

    /// The members in order, with those of anonymous members and base classes in their place.
    pub fn named_members(&self) -> Vec<Member> {
        Search::new().named_members(self)
    }

    /// Whether the searches above give up before they have seen all of it.
    pub fn has_too_many_members(&self) -> bool {
        let mut search = Search::new();
        search.named_members(self);
        search.room == 0
    }
}
