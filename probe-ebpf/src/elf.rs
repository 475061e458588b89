//! Describes a map as an ELF object, which is the only form in which aya-log takes its ring buffer.

use ::object::write::{self, Symbol, SymbolSection};
use ::object::{
    Architecture, BinaryFormat, Endianness, SectionKind, SymbolFlags, SymbolKind, SymbolScope,
};

use crate::maps::Map;

impl Map {
    pub fn to_elf(&self) -> Result<Vec<u8>, write::Error> {
        let mut file = write::Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little);
        let section = file.add_section(Vec::new(), b"maps".into(), SectionKind::Data);
        let flags = 0;
        let fields = [self.kind as u32, self.key_size, self.value_size, self.entries, flags];
        let definition = fields.map(u32::to_le_bytes).concat();
        let value = file.append_section_data(section, &definition, 8);
        file.add_symbol(Symbol {
            name: self.id.to_string().into(),
            value,
            size: definition.len() as u64,
            kind: SymbolKind::Data,
            scope: SymbolScope::Dynamic,
            weak: false,
            section: SymbolSection::Section(section),
            flags: SymbolFlags::None,
        });
        file.write()
    }
}
