//! The macro table that `-g3` adds.

use gimli::constants as dw;
use gimli::{AttributeValue, MacroEntry};
use rustc_hash::FxHashSet;

use super::{Unit, text};

impl Unit {
    /// What an object-like macro stands for, if the unit gives it just one meaning.
    pub fn macro_text(&'static self, name: &str) -> Option<&'static str> {
        let (root, unit) = (self.root()?, self.raw());
        let table = match root
            .own(dw::DW_AT_macros)
            .or_else(|| root.own(dw::DW_AT_GNU_macros))
            .or_else(|| root.own(dw::DW_AT_macro_info))?
        {
            AttributeValue::DebugMacinfoRef(offset) => unit.macinfo(offset),
            AttributeValue::DebugMacroRef(offset) => unit.macros(offset),
            other => unit.macros(gimli::DebugMacroOffset(other.offset_value()?)),
        };
        let (mut tables, mut imported, mut meaning) =
            (vec![table.ok()?], FxHashSet::default(), None);
        while let Some(mut table) = tables.pop() {
            while let Ok(Some(entry)) = table.next() {
                match entry {
                    MacroEntry::Define { text: definition, .. } => {
                        let definition = definition.string(unit).ok().and_then(text);
                        let own =
                            definition.and_then(|text| text.strip_prefix(name)?.strip_prefix(' '));
                        if own.is_some_and(|own| *meaning.get_or_insert(own) != own) {
                            return None;
                        }
                    }
                    MacroEntry::Import { offset } if imported.insert(offset.0) => {
                        tables.extend(unit.macros(offset));
                    }
                    _ => {}
                }
            }
        }
        meaning.map(str::trim)
    }
}
