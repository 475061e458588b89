//! Where a thread finds its copy of a file's thread-local variables.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::PT_TLS;
use object::read::elf::ProgramHeader;

use super::Elf;
use crate::arch::linking::Relocation;

#[derive(Clone, Copy, Debug)]
pub enum ThreadStorage {
    /// A program's block starts at this offset from the thread pointer (the local-exec model).
    Fixed(u64),
    /// The word at `got_entry` holds the distance from the thread pointer to the variable at
    /// `offset` in the block (the initial-exec model).
    GotEntry { got_entry: u64, offset: u64 },
    /// The word at `got_entry` holds the block's index in the DTV (the dynamic models).
    Vector { got_entry: u64 },
    /// A TLS descriptor is at `got_entry`. If the library was loaded at the program's start, its second
    /// word is a distance like that of [`Self::GotEntry`]. Otherwise that word is a pointer.
    Descriptor { got_entry: u64, offset: u64 },
}

impl Elf {
    fn thread_segment(&self) -> Option<&'static object::elf::ProgramHeader64<LE>> {
        self.file.elf_program_headers().iter().find(|segment| segment.p_type(LE) == PT_TLS)
    }

    /// The addresses of the template that each thread's block is a copy of.
    pub fn thread_template(&self) -> Option<Range<u64>> {
        let block = self.thread_segment()?;
        Some(block.p_vaddr(LE)..block.p_vaddr(LE).checked_add(block.p_memsz(LE))?)
    }

    pub fn thread_storage(&self) -> Option<ThreadStorage> {
        let block = self.thread_segment()?;
        if self.is_program() {
            let offset = self.arch.program_tls_offset(self.thread_template()?, block.p_align(LE));
            return offset.map(ThreadStorage::Fixed);
        }
        let mut indirect = None;
        for (got_entry, binding) in self.bindings() {
            match (binding.relocation, binding.address) {
                (Some(Relocation::TlsOffset), Some(offset)) => {
                    return Some(ThreadStorage::GotEntry { got_entry, offset });
                }
                (Some(Relocation::TlsModule), Some(_)) => {
                    indirect = Some(ThreadStorage::Vector { got_entry })
                }
                (Some(Relocation::TlsDescriptor), Some(offset)) => {
                    indirect.get_or_insert(ThreadStorage::Descriptor { got_entry, offset });
                }
                _ => {}
            }
        }
        indirect
    }
}
