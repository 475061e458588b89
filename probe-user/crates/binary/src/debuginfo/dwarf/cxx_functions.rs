//! What DWARF says of a C++ function that a mangled name would. gcc gives none to a function that
//! is local to its file, or to a lambda in it.

use gimli::constants as dw;

use super::{Die, DieId};
use crate::debuginfo::names::cxx::Signature;

/// The most entries that are read for one answer. Damaged types can refer to themselves.
const MAX_STEPS: usize = 256;

/// One `operator()` of a lambda. A generic lambda has one for each instance.
pub struct Lambda {
    pub operator: DieId,
    pub line: u32,
    /// 0 if the compiler gives none.
    pub column: u64,
}

struct Speller {
    keeps_typedefs: bool,
    steps_left: usize,
}

impl Die {
    /// A function's signature, with its typedefs as the source has them or else resolved.
    pub fn signature(&self, keeps_typedefs: bool) -> Option<Signature> {
        let mut speller = Speller { keeps_typedefs, steps_left: MAX_STEPS };
        Some(Signature::parse(&speller.parameters(&self.lineage().last()?)?))
    }

    /// The lambdas that are written in this function: its classes without a name that can be called.
    pub fn lambdas(&self) -> Vec<Lambda> {
        let (mut pending, mut lambdas) = (Vec::from_iter(self.lineage()), Vec::new());
        while let Some(scope) = pending.pop() {
            for child in scope.children() {
                if child.tag() == dw::DW_TAG_lexical_block {
                    pending.push(child);
                } else if child.type_tag().is_some()
                    && child.name().is_none_or(|name| name.starts_with("<lambda"))
                    && let Some(line) = child.declared_line()
                {
                    let column = child.number(dw::DW_AT_decl_column).unwrap_or(0);
                    let is_call =
                        |it: &Self| it.name().is_some_and(|it| it.starts_with("operator()"));
                    let operators = child.children().into_iter().filter(is_call);
                    lambdas.extend(operators.map(|it| Lambda { operator: it.id(), line, column }));
                }
            }
        }
        lambdas
    }

    /// Whether it is that entry, or an instance or the definition of it.
    pub fn stems_from(&self, origin: DieId) -> bool {
        self.lineage().any(|die| die.id() == origin)
    }

    fn own_type(&self) -> Option<Self> {
        self.holder(dw::DW_AT_type)?.follow(dw::DW_AT_type)
    }
}

impl Speller {
    fn parameters(&mut self, function: &Die) -> Option<String> {
        let unpack = |die: Die| match die.tag() {
            dw::DW_TAG_GNU_formal_parameter_pack => die.children(),
            _ => vec![die],
        };
        let (mut types, mut is_const) = (Vec::new(), false);
        for child in function.children().into_iter().flat_map(unpack) {
            match child.tag() {
                dw::DW_TAG_unspecified_parameters => types.push("...".to_owned()),
                dw::DW_TAG_formal_parameter if child.flag(dw::DW_AT_artificial) => {
                    is_const |= self.spell(child.own_type(), String::new())?.contains(" const*");
                }
                dw::DW_TAG_formal_parameter => {
                    let whole = self.spell(child.own_type(), String::new())?;
                    types.push(whole.strip_suffix(" const").unwrap_or(&whole).to_owned());
                }
                _ => {}
            }
        }
        let qualifier = if is_const { " const" } else { "" };
        let reference = [(dw::DW_AT_reference, " &"), (dw::DW_AT_rvalue_reference, " &&")]
            .into_iter()
            .find_map(|(attribute, sign)| function.flag(attribute).then_some(sign));
        Some(format!("({}){qualifier}{}", types.join(", "), reference.unwrap_or_default()))
    }

    /// The type as a demangler writes it. `outer` is what the types that refer to it have added.
    fn spell(&mut self, ty: Option<Die>, outer: String) -> Option<String> {
        self.steps_left = self.steps_left.checked_sub(1)?;
        let Some(ty) = ty else { return Some(format!("void{outer}")) };
        let declarator = match ty.tag() {
            dw::DW_TAG_pointer_type => format!("*{outer}"),
            dw::DW_TAG_reference_type => format!("&{outer}"),
            dw::DW_TAG_rvalue_reference_type => format!("&&{outer}"),
            dw::DW_TAG_const_type => format!(" const{outer}"),
            dw::DW_TAG_volatile_type => format!(" volatile{outer}"),
            dw::DW_TAG_restrict_type => outer,
            dw::DW_TAG_typedef
                if !self.keeps_typedefs && ty.own_type().is_none_or(has_spelling) =>
            {
                outer
            }
            dw::DW_TAG_subroutine_type => format!(" ({outer}){}", self.parameters(&ty)?),
            dw::DW_TAG_array_type => {
                let bounds = ty.children().into_iter().map(|range| {
                    let from_bound = || range.number(dw::DW_AT_upper_bound)?.checked_add(1);
                    let count = range.number(dw::DW_AT_count).or_else(from_bound);
                    format!("[{}]", count.map(|it| it.to_string()).unwrap_or_default())
                });
                format!(" ({outer}) {}", String::from_iter(bounds))
            }
            dw::DW_TAG_ptr_to_member_type => {
                format!(" {}::*{outer}", ty.follow(dw::DW_AT_containing_type)?.full_name()?)
            }
            _ => {
                let name = ty.name().unwrap_or("{unnamed}");
                return Some([ty.containers(), vec![name]].concat().join("::") + &outer);
            }
        };
        self.spell(ty.own_type(), declarator)
    }
}

/// A struct or an enum without a name goes by that of its typedef.
fn has_spelling(ty: Die) -> bool {
    ty.type_tag().is_none() || ty.name().is_some()
}
