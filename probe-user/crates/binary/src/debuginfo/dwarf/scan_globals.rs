//! The scan for what a unit defines outside its functions.

use std::hash::{BuildHasher, Hash};

use gimli::AttributeValue;
use gimli::constants as dw;
use rustc_hash::FxBuildHasher;

use super::scan::{Walk, has};
use super::{DieId, Global, Unit};

type Report<'a> = dyn FnMut(Global, &'static [u8], u64, DieId) + 'a;

/// A definition or a namespace whose children are still to come.
struct Open {
    depth: isize,
    id: DieId,
    kind: Option<Global>,
    name: Option<&'static [u8]>,
    /// Stands for its name and the names around it.
    path: u64,
    fingerprint: u64,
}

impl Open {
    fn report(self, report: &mut Report<'_>) {
        if let Some((kind, name)) = self.kind.zip(self.name) {
            report(kind, name, self.fingerprint, self.id);
        }
    }
}

/// Reports each definition outside functions, with a number that tells different ones of one name apart.
pub(super) fn scan_globals(
    unit: &Unit,
    with_externs: bool,
    report: &mut Report<'_>,
) -> gimli::Result<()> {
    let mut walk = Walk::new(unit)?;
    let mut function_depth = None;
    let mut open: Vec<Open> = Vec::new();
    while let Some(abbreviation) = walk.next()? {
        function_depth = function_depth.filter(|depth| walk.entry.depth > *depth);
        while let Some(closed) = open.pop_if(|open| open.depth >= walk.entry.depth) {
            closed.report(report);
        }
        let id = unit.id_of(walk.entry.offset);
        let kind = match abbreviation.tag() {
            _ if function_depth.is_some() => None,
            dw::DW_TAG_subprogram => {
                function_depth = Some(walk.entry.depth);
                walk.skip_tree(abbreviation)?;
                continue;
            }
            dw::DW_TAG_variable | dw::DW_TAG_constant
                if has(abbreviation, &[dw::DW_AT_location, dw::DW_AT_const_value]) =>
            {
                Some(Global::Variable)
            }
            dw::DW_TAG_variable if !has(abbreviation, &[dw::DW_AT_declaration]) => {
                Some(Global::Variable)
            }
            dw::DW_TAG_variable if with_externs => Some(Global::Extern),
            _ if has(abbreviation, &[dw::DW_AT_declaration]) => None,
            dw::DW_TAG_typedef | dw::DW_TAG_base_type => Some(Global::Typedef),
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type => Some(Global::Struct),
            dw::DW_TAG_union_type => Some(Global::Union),
            dw::DW_TAG_enumeration_type => Some(Global::Enum),
            dw::DW_TAG_enumerator => Some(Global::Enumerator),
            dw::DW_TAG_member | dw::DW_TAG_inheritance => {
                walk.read(abbreviation)?;
                if let Some(record) = open.last_mut() {
                    record.fingerprint = hash((record.fingerprint, member_place(&walk)));
                }
                continue;
            }
            _ => None,
        };
        let is_container = function_depth.is_none()
            && abbreviation.has_children()
            && matches!(
                abbreviation.tag(),
                dw::DW_TAG_namespace | dw::DW_TAG_structure_type | dw::DW_TAG_class_type
            );
        if kind.is_none() && !is_container {
            walk.skip(abbreviation)?;
            continue;
        }
        walk.read(abbreviation)?;
        let (name, outer) = (walk.name(), open.last());
        let around = outer.map_or(0, |outer| outer.path);
        let (own, id) = match kind {
            Some(Global::Variable) => (hash(id), id),
            // An enumerator is filed under its enumeration, which is its type.
            Some(Global::Enumerator) => {
                (number(&walk, dw::DW_AT_const_value), outer.map_or(id, |outer| outer.id))
            }
            // A record's members are yet to be added.
            Some(Global::Struct | Global::Union) => (number(&walk, dw::DW_AT_byte_size), id),
            _ => {
                let place = (file_name(unit, &walk), number(&walk, dw::DW_AT_decl_line));
                (hash((number(&walk, dw::DW_AT_byte_size), place)), id)
            }
        };
        let path = if abbreviation.has_children() { hash((around, name)) } else { around };
        let fingerprint = hash((around, own));
        open.push(Open { depth: walk.entry.depth, id, kind, name, path, fingerprint });
    }
    open.into_iter().rev().for_each(|closed| closed.report(report));
    Ok(())
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

fn number(walk: &Walk<'_>, name: gimli::DwAt) -> u64 {
    let value = walk.entry.attr(name);
    value
        .and_then(|value| value.udata_value().or(value.sdata_value().map(i64::cast_unsigned)))
        .unwrap_or(0)
}

fn member_place(walk: &Walk<'_>) -> (u64, [u64; 3]) {
    // Linkers merge equal strings, so an offset serves for the name and spares reading it.
    let name = match walk.entry.attr_value_raw(dw::DW_AT_name) {
        Some(AttributeValue::DebugStrRef(offset)) => offset.0 as u64,
        _ => hash(walk.name()),
    };
    let place = [dw::DW_AT_data_member_location, dw::DW_AT_data_bit_offset, dw::DW_AT_bit_size];
    (name, place.map(|attribute| number(walk, attribute)))
}

fn file_name(unit: &Unit, walk: &Walk<'_>) -> Option<&'static [u8]> {
    let owner = unit.line_owner();
    let file =
        owner.unit.line_program.as_ref()?.header().file(number(walk, dw::DW_AT_decl_file))?;
    Some(owner.attr_string(file.path_name()).ok()?.slice())
}
