//! Tells from a file's segments whether the kernel can be trusted with a marker's semaphore.
//!
//! The kernel knows a semaphore by its file offset. That fails where two segments map one page of
//! the file, as lld lays them out. It raises the copy in the first writable mapping of the page,
//! which is RELRO while a program starts (`delayed_ref_ctr_inc`). And it raises the semaphore once
//! as a program starts, but lowers it once for each mapping of the marker's code.

use std::collections::HashMap;

use object::LittleEndian as LE;
use object::elf::{PF_W, PT_GNU_RELRO, PT_LOAD, ProgramHeader64};
use object::read::elf::ProgramHeader;
use probe_common::arch::PAGE_SIZE;
use probe_common::plan::Trigger;

use super::flag::Flag;
use crate::debuginfo::elf::Elf;

/// The files that were looked at, by device and inode.
#[derive(Default)]
pub(crate) struct Layouts(HashMap<(u64, u64), Option<&'static Elf>>);

impl Layouts {
    /// The trigger's semaphore, if the kernel would get it wrong. The flag has no bit yet.
    pub(crate) fn aliased_semaphore(&mut self, trigger: &Trigger) -> Option<Flag> {
        let (code, Some(offset)) = trigger.user_code()? else { return None };
        // A file that was replaced meanwhile is refused as its probes are attached.
        let open = || Elf::open(&code.path).ok().filter(|elf| elf.identity == code.identity);
        let elf = (*self.0.entry(code.identity).or_insert_with(open))?;
        let segments = elf.file.elf_program_headers();
        let is_aliased = |offset: u64, is_writable: bool| {
            let alike = segments.iter().filter(|it| (it.p_flags(LE) & PF_W != 0) == is_writable);
            alike.filter(|segment| maps_page_of(segment, offset)).count() > 1
        };
        if !is_aliased(offset, true) && !is_aliased(code.offset, false) {
            return None;
        }
        let header = elf.address_of(0)?;
        let relro = segments.iter().find(|segment| segment.p_type(LE) == PT_GNU_RELRO);
        Some(Flag {
            inode: code.identity.1,
            header: *elf.file.data().as_chunks().0.first_chunk()?,
            offset,
            from_header: elf.address_of(offset)?.checked_sub(header)?,
            relro_from_header: relro.and_then(|relro| relro.p_vaddr(LE).checked_sub(header)),
            mask: 0,
        })
    }
}

fn maps_page_of(segment: &ProgramHeader64<LE>, offset: u64) -> bool {
    let (start, size) = (segment.p_offset(LE), segment.p_filesz(LE));
    let pages = start / PAGE_SIZE..start.saturating_add(size).div_ceil(PAGE_SIZE);
    segment.p_type(LE) == PT_LOAD && size > 0 && pages.contains(&(offset / PAGE_SIZE))
}
