//! Go's strings, slices, maps and interfaces.

use probe_binary::types::{GoKind, Kind, Type};
use probe_common::Status;
use probe_common::plan::{Stmt, Word};
use probe_common::record::CollectionKind;

use super::items::MAX_BYTES;
use super::walks::{GoBuckets, GoSwissMap};
use super::{Interface, Items, Tenure, Text, View};
use crate::values::{Lowerer, Operand};

/// A map is a pointer to this header, which is `hash<K,V>` before Go 1.24 and `map<K,V>` since.
pub(super) fn is_map(header: &Type) -> bool {
    let name = header.record().and_then(|record| record.name.as_deref()).unwrap_or_default();
    (name.starts_with("hash<") || name.starts_with("map<"))
        && header.body().is_some_and(|body| body.go_kind.is_some())
}

pub(super) fn recognise(it: &Operand, name: &str) -> Option<View> {
    match it.ty.body()?.go_kind? {
        GoKind::STRING => {
            Some(View::Text(Text::new(it.word("str")?, it.word("len")?, Tenure::Borrowed)))
        }
        GoKind::SLICE => {
            let (element, count) = (it.target_type("array")?, it.word("len")?);
            let fits = (&count).at_most(it.word("cap")?);
            let items =
                Items::contiguous(element, it.word("array")?, count, it.space, Tenure::Borrowed)?;
            Some(View::Items(items.given(fits)))
        }
        _ if name == "runtime.eface" || name == "runtime.iface" => {
            Interface::new(it).map(View::Interface)
        }
        _ if is_map(&it.ty) => map(it, name),
        _ => None,
    }
}

fn map(it: &Operand, name: &str) -> Option<View> {
    const OLD_WRITING_FLAG: u64 = 4;
    // A slot has only a pointer to a key or a value of more than 128 bytes.
    let is_boxed = |position: usize, ty: &Type| {
        let Kind::Pointer(target) = ty.kind() else { return false };
        let spelled = target.to_string();
        let spelled = spelled.trim_start_matches("struct ");
        target.size() > Some(128)
            && [name.contains(&format!("<{spelled},")), name.ends_with(&format!(",{spelled}>"))]
                [position]
    };
    let kind = CollectionKind { is_map: true, is_hashed: true };
    let (items, is_written) = match it.word("used") {
        Some(count) => {
            (Items::keyed(GoSwissMap::new(it, is_boxed)?, count, kind), it.word("writing")?)
        }
        None => (
            Items::keyed(GoBuckets::new(it, is_boxed)?, it.word("count")?, kind),
            it.word("flags")? & OLD_WRITING_FLAG,
        ),
    };
    Some(View::Items(items.given(is_written.is_zero())))
}

impl Lowerer<'_> {
    /// A parameter that only Go's table of functions describes, read as the string or the slice of
    /// bytes that the user takes it for. `None` unless it has the two or three words of one.
    pub(in crate::values) fn untyped_go_text(&mut self, it: &Operand) -> Option<Operand> {
        let record = it.ty.record().filter(|record| record.name.is_none())?;
        let body = record.body().filter(|body| body.size == 8 * body.members.len() as u64)?;
        (self.code()?.binary.is_go() && matches!(body.size, 16 | 24)).then_some(())?;
        let (data, length) = (it.word("f0")?, it.word("f1")?);
        let fits = (&length).at_most(it.word("f2").unwrap_or(MAX_BYTES.into()));
        let checks = vec![Stmt::require(fits, Status::Inconsistent)];
        Some(self.read_text(
            &Text::new(data, length, Tenure::Borrowed),
            it.space,
            checks,
            Vec::new(),
        ))
    }
}
