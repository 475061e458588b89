//! Relocating a module's debug sections, which refer to each other and to its code by symbol.

use std::borrow::Cow;

use object::{Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget};

use super::{Elf, Section};

pub(super) fn apply(elf: &Elf, section: &Section<'_>, bytes: &mut Cow<'static, [u8]>) {
    for (offset, relocation) in section.relocations() {
        let (RelocationKind::Absolute, RelocationTarget::Symbol(index)) =
            (relocation.kind(), relocation.target())
        else {
            continue;
        };
        let Ok(symbol) = elf.file.symbol_by_index(index) else { continue };
        let base = symbol.section_index().map_or(0, |section| elf.symbol_base(section));
        let value = base
            .wrapping_add(symbol.address())
            .wrapping_add_signed(relocation.addend())
            .to_le_bytes();
        let size = usize::from(relocation.size() / 8).min(value.len());
        if let Some(field) =
            bytes.to_mut().get_mut(offset as usize..).and_then(|rest| rest.get_mut(..size))
        {
            field.copy_from_slice(&value[..size]);
        }
    }
}
