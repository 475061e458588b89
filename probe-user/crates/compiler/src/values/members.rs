//! A struct's members, those that are really macros too.

mod spaces;

use probe_binary::types::{Kind, Member, Type};
use probe_common::plan::Space;
use probe_common::record::Style;
use probe_host::constants;
use probe_host::error::{Error, Result, TextRange, near_names, with_article};

use super::library::{View, tuple_elements};
use super::{Form, Lowerer, Operand};
use crate::lang::aliases;

/// Members whose numbers have names, with the prefix of those.
const NAMED_NUMBERS: [(&str, &str); 8] = [
    ("skc_state", "TCP_"),
    ("skc_family", "AF_"),
    ("sa_family", "AF_"),
    ("sin_family", "AF_"),
    ("sin6_family", "AF_"),
    ("ss_family", "AF_"),
    ("sk_protocol", "IPPROTO_"),
    ("sk_type", "SOCK_"),
];

impl Lowerer<'_> {
    pub fn member(&mut self, of: &Operand, name: &str, range: &TextRange) -> Result<Operand> {
        let mut object = if of.element_type().is_some() { of.dereference()? } else { of.clone() };
        // A struct in the kernel's memory may be a copy of a program's, with that one's pointers.
        if object.space == Space::Kernel && matches!(of.ty.kind(), Kind::Pointer(_)) {
            object.space = Space::Either;
        }
        let Some(record) = object.ty.record() else {
            let error = Error::request(format!("{} has no members", with_article(&of.ty)))
                .at(range.clone());
            return Err(error.hint(if matches!(object.ty.kind(), Kind::Pointer(_)) {
                "it is a pointer to a pointer: put `*` or `[0]` between"
            } else {
                "cast it first, as in `((struct name *)p)->member`"
            }));
        };
        if record.body().is_none() {
            let error = Error::request(format!(
                "`{}` is only declared here, and the other units have no one definition of it",
                object.ty
            ));
            return Err(error.at(range.clone()).hint("probe a place in a file that defines it"));
        }
        let owner = record.name.as_deref().unwrap_or_default();
        let at_name = |error: Error| error.at(range.clone());
        if let Some(field) = object.member(name).map_err(at_name)? {
            return Ok(self.with_meaning(field, owner, name));
        }
        if let Some(part) = self.library_member(&object, name, range).map_err(at_name)? {
            return Ok(part);
        }
        let (path, member) = self
            .expand_macro(&object.ty, name)
            .ok_or_else(|| no_member(&object.ty, name, self.gives_advice).at(range.clone()))?;
        self.expansions.push((range.clone(), path));
        Ok(self.with_meaning(object.styled_field(&member), owner, name))
    }

    /// What a library type offers beside its raw members.
    fn library_member(
        &mut self,
        object: &Operand,
        name: &str,
        range: &TextRange,
    ) -> Result<Option<Operand>> {
        match View::of(object) {
            Some(View::Pointer(pointer)) => self.member(&pointer, name, range).map(Some),
            Some(View::Interface(_)) => self.interface_member(object, name),
            Some(View::Choice(_)) if name == "value" => self.alternative(object, name),
            Some(View::Choice(_)) => match self.optional_value(object)? {
                Some(value) => self.member(&value, name, range).map(Some),
                None => self.alternative(object, name),
            },
            Some(_) => Ok(None),
            None => {
                let mut elements = tuple_elements(&object.ty).into_iter().flatten();
                Ok(elements.find(|it| it.name.as_deref() == Some(name)).map(|it| object.field(&it)))
            }
        }
    }

    /// The path that a name stands for, by the debug info's macros or else the kernel's known ones.
    fn expand_macro(&self, ty: &Type, name: &str) -> Option<(String, Member)> {
        const MAX_EXPANSIONS: usize = 8;
        let unit = self.code().and_then(|code| code.scope).map(|scope| scope.source_unit());
        let (mut pending, mut path, mut expansions) = (vec![name], Vec::new(), 0);
        let mut found = Member::whole(ty);
        while let Some(name) = pending.pop() {
            if let Some(member) = found.ty.member(name) {
                found = member.within(&found);
                path.push(name);
                continue;
            }
            expansions += 1;
            let built_in = || aliases::kernel_alias(found.ty.record()?.name.as_deref()?, name);
            let text = unit
                .and_then(|unit| unit.macro_text(name))
                .or_else(built_in)
                .filter(|_| expansions <= MAX_EXPANSIONS)?;
            pending.extend(text.rsplit('.').map(str::trim));
        }
        Some((path.join("."), found))
    }
}

impl Operand {
    /// The member that the name means in this object, if it has one.
    pub(super) fn member(&self, name: &str) -> Result<Option<Self>> {
        match &self.ty.members_called(name)[..] {
            [member] => Ok(Some(self.styled_field(member))),
            [] => {
                let mut inherited = self.ty.virtual_members().into_iter();
                let found = inherited.find(|it| it.member.name.as_deref() == Some(name));
                Ok(found.map(|it| self.virtual_field(&it)))
            }
            _ => Err(Error::request(format!(
                "several base classes of `{}` have a `{name}`",
                self.ty
            ))
            .hint("`bprobe type` shows their offsets; cast the address of the one you mean")),
        }
    }

    fn styled_field(&self, member: &Member) -> Self {
        let field = self.field_in_its_space(member);
        match NAMED_NUMBERS.iter().find(|(own, _)| member.name.as_deref() == Some(own)) {
            Some((_, prefix)) => {
                field.in_form(Form::Styled(Style::Named(constants::family(prefix).into())))
            }
            None => field,
        }
    }
}

/// Follows member names from a struct, as `offsetof` does.
pub fn member_path<'a>(ty: &Type, path: impl IntoIterator<Item = &'a str>) -> Result<Member> {
    path.into_iter().try_fold(Member::whole(ty), |outer, name| {
        let member = outer.ty.member(name).ok_or_else(|| no_member(&outer.ty, name, true))?;
        Ok(member.within(&outer))
    })
}

fn no_member(ty: &Type, name: &str, gives_advice: bool) -> Error {
    let mut paths = Vec::new();
    collect_paths(ty, "", if gives_advice { 3 } else { 1 }, &mut paths);
    let alias_names = ty
        .record()
        .and_then(|record| record.name.as_deref())
        .into_iter()
        .flat_map(aliases::kernel_aliases);
    paths.extend(alias_names.map(String::from));
    let last = |path: &String| path.rsplit('.').next().unwrap_or_default().to_owned();
    // Members often differ from their macros only in the prefix.
    let without_prefix =
        |name: &str| name.split_once('_').map_or(name, |(_, rest)| rest).to_owned();
    let near = near_names(name, paths.iter().map(last));
    let is_similar = |path: &&String| {
        last(path) == name
            || near.contains(&last(path))
            || [name, &without_prefix(name)].contains(&without_prefix(&last(path)).as_str())
    };
    let mut similar: Vec<&String> = paths.iter().filter(is_similar).collect();
    similar.sort_by_key(|path| (strsim::osa_distance(name, &last(path)), path.len()));
    let error = Error::request(format!("`{ty}` has no member `{name}`"));
    if similar.is_empty() {
        return error.hint(format!("`bprobe type '{ty}'` lists its members"));
    }
    error.hint(format!(
        "did you mean {}?",
        similar.iter().take(3).map(|path| format!("`{path}`")).collect::<Vec<_>>().join(" or ")
    ))
}

fn collect_paths(ty: &Type, prefix: &str, depth: u8, paths: &mut Vec<String>) {
    const ENOUGH: usize = 20_000;
    for member in ty.named_members() {
        let path = format!("{prefix}{}", member.name.unwrap_or_default());
        if depth > 1 && paths.len() < ENOUGH {
            collect_paths(&member.ty, &format!("{path}."), depth - 1, paths);
        }
        paths.push(path);
    }
}
