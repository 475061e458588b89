//! Which function the source calls at a call instruction.

use std::ops::Range;

use gimli::constants as dw;

use super::{Die, Scope};

impl Scope {
    /// The function that the call or the tail call in these bytes names, if the compiler has noted it.
    pub fn callee_of(self, instruction: Range<u64>) -> Option<Die> {
        let address = |die: &Die, name| die.unit.raw().attr_address(die.own(name)?).ok()?;
        let is_it = |site: &Die| {
            let end = address(site, dw::DW_AT_call_return_pc).or(address(site, dw::DW_AT_low_pc));
            matches!(site.tag(), dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site)
                && (end == Some(instruction.end)
                    || address(site, dw::DW_AT_call_pc) == Some(instruction.start))
        };
        let around = self.innermost_at(instruction.start).outwards().filter_map(Self::die);
        let site = around.flat_map(|scope| scope.children()).find(is_it)?;
        site.follow(dw::DW_AT_call_origin).or_else(|| site.follow(dw::DW_AT_abstract_origin))
    }
}
