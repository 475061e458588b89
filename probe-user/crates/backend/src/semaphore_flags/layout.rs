//! Tells from a file's segments whether the kernel can be trusted with a marker's semaphore.
//!
//! The kernel knows a semaphore by its file offset. That fails where two segments map one page of
//! the file, as lld lays them out. It raises the copy in the first writable mapping of the page,
//! which is RELRO while a program starts (`delayed_ref_ctr_inc`). And it raises the semaphore once
//! as a program starts, but lowers it once for each mapping of the marker's code.

use std::collections::HashMap;
use std::io::Read;

use object::LittleEndian as LE;
use object::elf::{FileHeader64, PF_W, PT_GNU_RELRO, PT_LOAD, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use probe_common::plan::{Trigger, UserCode};
use probe_host::sys::page_size;

use super::Flag;
use crate::probed_file::ProbedFile;

/// The program headers follow the file header, well within this.
const HEADERS_SIZE: u64 = 64 << 10;

/// The start of each file that was looked at, by device and inode.
#[derive(Default)]
pub struct Layouts(HashMap<(u64, u64), Option<Vec<u8>>>);

impl Layouts {
    /// The trigger's semaphore, if the kernel would get it wrong. The flag has no bit yet.
    pub(crate) fn aliased_semaphore(&mut self, trigger: &Trigger) -> Option<Flag> {
        let (code, Some(offset)) = trigger.user_code()? else { return None };
        let start = self.0.entry(code.identity).or_insert_with(|| read_start(code)).as_deref()?;
        let segments = FileHeader64::<LE>::parse(start).ok()?.program_headers(LE, start).ok()?;
        let is_aliased = |offset: u64, is_writable: bool| {
            let alike = segments.iter().filter(|it| (it.p_flags(LE) & PF_W != 0) == is_writable);
            alike.filter(|segment| maps_page_of(segment, offset)).count() > 1
        };
        if !is_aliased(offset, true) && !is_aliased(code.offset, false) {
            return None;
        }
        let address_of = |offset: u64| {
            let holds = |it: &&ProgramHeader64<LE>| {
                it.p_type(LE) == PT_LOAD && offset.wrapping_sub(it.p_offset(LE)) < it.p_filesz(LE)
            };
            let segment = segments.iter().find(holds)?;
            segment.p_vaddr(LE).checked_add(offset.checked_sub(segment.p_offset(LE))?)
        };
        let header = address_of(0)?;
        let relro = segments.iter().find(|segment| segment.p_type(LE) == PT_GNU_RELRO);
        Some(Flag {
            inode: code.identity.1,
            header: *start.as_chunks().0.first_chunk()?,
            offset,
            from_header: address_of(offset)?.checked_sub(header)?,
            relro_from_header: relro.and_then(|relro| relro.p_vaddr(LE).checked_sub(header)),
            mask: 0,
        })
    }
}

/// A file that was replaced meanwhile is refused as its probes are attached.
fn read_start(code: &UserCode) -> Option<Vec<u8>> {
    let ProbedFile(file) = ProbedFile::open(code).ok()?;
    let mut start = Vec::new();
    file.take(HEADERS_SIZE).read_to_end(&mut start).ok()?;
    Some(start)
}

fn maps_page_of(segment: &ProgramHeader64<LE>, offset: u64) -> bool {
    let (start, size) = (segment.p_offset(LE), segment.p_filesz(LE));
    let pages = start / page_size()..start.saturating_add(size).div_ceil(page_size());
    segment.p_type(LE) == PT_LOAD && size > 0 && pages.contains(&(offset / page_size()))
}
