//! Where a thread finds its copy of a file's thread-local variables.

use std::ops::Range;

use object::elf::{PT_TLS, R_X86_64_DTPMOD64, R_X86_64_TLSDESC, R_X86_64_TPOFF64};
use object::read::elf::ProgramHeader;
use object::{LittleEndian as LE, Object, RelocationFlags};

use super::Elf;

#[derive(Clone, Copy, Debug)]
pub enum ThreadStorage {
    /// A program's block starts so many bytes below the thread pointer.
    Below(u64),
    /// The loader has written to `slot` how far from the thread pointer the block's `offset` is.
    Slot { slot: u64, offset: u64 },
    /// The loader has written to `slot` the block's index in the thread's vector of blocks.
    Vector { slot: u64 },
    /// The word after a TLS descriptor's function is, for a library that the program was linked
    /// with, how far below the thread pointer the block's `offset` is. Otherwise it is a pointer.
    Descriptor { slot: u64, offset: u64 },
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
            let (start, align) = (block.p_vaddr(LE), block.p_align(LE).max(1));
            let end = start.checked_add(block.p_memsz(LE))?.checked_next_multiple_of(align)?;
            return Some(ThreadStorage::Below(end - start));
        }
        let mut indirect = None;
        for (slot, relocation) in self.file.dynamic_relocations()? {
            match (relocation.flags(), self.own_base(&relocation)) {
                (RelocationFlags::Elf { r_type: R_X86_64_TPOFF64 }, Some(offset)) => {
                    return Some(ThreadStorage::Slot {
                        slot,
                        offset: offset.wrapping_add_signed(relocation.addend()),
                    });
                }
                (RelocationFlags::Elf { r_type: R_X86_64_DTPMOD64 }, Some(_)) => {
                    indirect = Some(ThreadStorage::Vector { slot })
                }
                (RelocationFlags::Elf { r_type: R_X86_64_TLSDESC }, Some(offset)) => {
                    let offset = offset.wrapping_add_signed(relocation.addend());
                    indirect.get_or_insert(ThreadStorage::Descriptor { slot, offset });
                }
                _ => {}
            }
        }
        indirect
    }
}
