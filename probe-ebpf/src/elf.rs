//! Wraps programs and maps in the ELF file that aya loads.

use std::collections::HashMap;

use ::object::write::{self, Relocation, SectionId, Symbol, SymbolId, SymbolSection};
use ::object::{
    Architecture, BinaryFormat, Endianness, RelocationFlags, SectionKind, SymbolFlags, SymbolKind,
    SymbolScope, elf,
};

use crate::maps::MapId;
use crate::{Error, LICENSE, Object};

impl Object {
    pub fn to_elf(&self) -> Result<Vec<u8>, Error> {
        let mut file = write::Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little);
        let license = add_section(&mut file, "license", SectionKind::Data);
        file.append_section_data(license, LICENSE.to_bytes_with_nul(), 1);

        let data = add_section(&mut file, &MapId::Control.to_string(), SectionKind::Data);
        let control = define(&mut file, data, "control", SymbolKind::Data, &self.control);
        let mut symbols = HashMap::from([(MapId::Control, control)]);
        let maps = add_section(&mut file, "maps", SectionKind::Data);
        for map in &self.maps {
            let flags = 0;
            let fields = [map.kind as u32, map.key_size, map.value_size, map.entries, flags];
            let definition = fields.map(u32::to_le_bytes).concat();
            let name = map.id.to_string();
            symbols.insert(map.id, define(&mut file, maps, &name, SymbolKind::Data, &definition));
        }

        // aya can't link a program of several functions, which is loaded without it.
        for program in self.programs.iter().filter(|it| it.code.function_starts().len() == 1) {
            let section = add_section(&mut file, &program.section(), SectionKind::Text);
            define(&mut file, section, &program.name, SymbolKind::Text, program.code.bytes());
            for (offset, map) in program.code.map_uses() {
                let flags = RelocationFlags::Elf { r_type: elf::R_BPF_64_64 };
                let (offset, symbol) = (*offset as u64, symbols[map]);
                file.add_relocation(section, Relocation { offset, symbol, addend: 0, flags })?;
            }
        }
        Ok(file.write()?)
    }
}

fn add_section(file: &mut write::Object<'_>, name: &str, kind: SectionKind) -> SectionId {
    file.add_section(Vec::new(), name.into(), kind)
}

fn define(
    file: &mut write::Object<'_>,
    section: SectionId,
    name: &str,
    kind: SymbolKind,
    bytes: &[u8],
) -> SymbolId {
    let value = file.append_section_data(section, bytes, 8);
    file.add_symbol(Symbol {
        name: name.into(),
        value,
        size: bytes.len() as u64,
        kind,
        scope: SymbolScope::Dynamic,
        weak: false,
        section: SymbolSection::Section(section),
        flags: SymbolFlags::None,
    })
}
