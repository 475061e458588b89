//! The macro table that `-g3` adds.

use gimli::constants as dw;
use gimli::{AttributeValue, MacroEntry};

use super::{Unit, text};

impl Unit {
    /// What an object-like macro stands for, if the unit gives it just one meaning.
    pub(crate) fn macro_text(&'static self, name: &str) -> Option<&'static str> {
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
        let (mut tables, mut imported, mut meanings) = (vec![table.ok()?], Vec::new(), Vec::new());
        while let Some(mut table) = tables.pop() {
            while let Ok(Some(entry)) = table.next() {
                match entry {
                    MacroEntry::Define { text: definition, .. } => {
                        let definition = definition.string(unit).ok().and_then(text);
                        meanings.extend(definition.and_then(|definition| {
                            definition.strip_prefix(name)?.strip_prefix(' ')
                        }));
                    }
                    MacroEntry::Import { offset } if !imported.contains(&offset) => {
                        imported.push(offset);
                        tables.extend(unit.macros(offset));
                    }
                    _ => {}
                }
            }
        }
        meanings.dedup();
        if let [meaning] = meanings[..] { Some(meaning.trim()) } else { None }
    }
}
