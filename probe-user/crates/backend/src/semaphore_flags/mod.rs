//! Sets and clears a run's own bit of a semaphore, in the memory of running processes.
//!
//! The bit is in the semaphore's high byte, and the kernel counts its tracers in the low one. Unlike
//! a count, it can be cleared without knowing where it was set, which forks would make hard to know.

pub(crate) mod layout;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

use probe_host::sys::maps::{self, Mapping};
use probe_host::sys::tasks;
use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

/// How often all processes are gone through, while that still finds one that a fork has just made.
const MOST_ROUNDS: usize = 8;

/// The 64 bytes of an ELF header.
pub(crate) type Header = [[u8; 32]; 2];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flag {
    pub(crate) inode: u64,
    pub(crate) header: Header,
    /// In the file.
    pub(crate) offset: u64,
    /// How far the semaphore lies after the ELF header in memory, and how far RELRO does.
    pub(crate) from_header: u64,
    pub(crate) relro_from_header: Option<u64>,
    pub(crate) mask: u8,
}

/// What [`Flags::set`] found in one process.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) maps_file: bool,
    pub(crate) has_changed: bool,
    /// A bit changed in a file whose RELRO is read-only already, so its code may have run.
    pub(crate) was_relocated: bool,
}

impl Flag {
    /// overlayfs may put the number of the layer in the high bits of what `stat` gives.
    fn is_of(&self, inode: u64) -> bool {
        inode as u32 == self.inode as u32
    }

    /// Whether a mapping has the semaphore's page of the file, rightly or as an alias.
    pub(crate) fn is_in(&self, inode: u64, file_offset: u64, len: u64) -> bool {
        self.is_of(inode) && self.offset.checked_sub(file_offset).is_some_and(|within| within < len)
    }
}

/// The semaphores of one run.
pub struct Flags {
    pub(crate) all: Vec<Flag>,
    /// Other runs have their bits in the same byte, so each holds `flock` on this file to change it.
    write_lock: Mutex<File>,
}

impl Flags {
    pub fn new(all: Vec<Flag>, write_lock: File) -> Self {
        Self { all, write_lock: Mutex::new(write_lock) }
    }

    pub(crate) fn set(&self, pid: u32, is_raised: bool) -> io::Result<Outcome> {
        let flags = &self.all;
        let mappings = maps::tested(pid, |rights| rights.contains('w') && rights.contains('p'));
        let has_file = |it: &Mapping| flags.iter().any(|flag| flag.is_of(it.inode));
        let maps_file = mappings.iter().any(|(mapping, _)| has_file(mapping));
        let writable: Vec<_> = mappings.into_iter().filter(|it| it.1).map(|it| it.0).collect();
        let (mut outcome, mut memory) = (Outcome { maps_file, ..Outcome::default() }, None);
        for (flag, mapping) in
            flags.iter().flat_map(|flag| writable.iter().map(move |it| (flag, it)))
        {
            let range = &mapping.range;
            if !flag.is_in(mapping.inode, mapping.offset, range.end - range.start) {
                continue;
            }
            let memory = match &mut memory {
                Some(memory) => memory,
                None => {
                    let path = maps::proc_folder(pid).join("mem");
                    memory.insert(File::options().read(true).write(true).open(path)?)
                }
            };
            // Only from the right mapping does the distance lead back to this file's header.
            let address = range.start + (flag.offset - mapping.offset);
            let header_at = address.wrapping_sub(flag.from_header);
            if read_header(memory, header_at).ok() != Some(flag.header) {
                continue;
            }
            if self.set_bit(memory, address + 1, flag.mask, is_raised)? {
                let is_writable = |at: u64| writable.iter().any(|it| it.range.contains(&at));
                outcome.has_changed = true;
                outcome.was_relocated |= flag
                    .relro_from_header
                    .is_some_and(|at| !is_writable(header_at.wrapping_add(at)));
            }
        }
        Ok(outcome)
    }

    /// Passes over the processes that end meanwhile, or are not ours to look at.
    pub(crate) fn set_everywhere(&self, is_raised: bool) {
        for _ in 0..MOST_ROUNDS {
            let changes = |pid: &u32| self.set(*pid, is_raised).is_ok_and(|it| it.has_changed);
            if self.all.is_empty() || tasks::processes().into_iter().filter(changes).count() == 0 {
                return;
            }
        }
    }

    /// Tells whether the bit has changed.
    fn set_bit(&self, memory: &File, at: u64, mask: u8, is_raised: bool) -> io::Result<bool> {
        let change = || {
            let mut byte = [0];
            memory.read_exact_at(&mut byte, at)?;
            let differs = (byte[0] & mask != 0) != is_raised;
            if differs {
                memory.write_all_at(&[byte[0] ^ mask], at)?;
            }
            Ok(differs)
        };
        let file = self.write_lock.lock().unwrap_or_else(PoisonError::into_inner);
        retry_on_intr(|| flock(&*file, FlockOperation::LockExclusive))?;
        let changed = change();
        flock(&*file, FlockOperation::Unlock)?;
        changed
    }
}

fn read_header(file: &File, at: u64) -> io::Result<Header> {
    let mut header = Header::default();
    file.read_exact_at(header.as_flattened_mut(), at).map(|()| header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_that_share_a_byte_keep_each_others_bits() {
        let byte = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&byte, [0]).unwrap();
        std::thread::scope(|scope| {
            for mask in [1, 2, 4] {
                let (memory, lock) = (byte.reopen().unwrap(), byte.reopen().unwrap());
                scope.spawn(move || {
                    let flags = Flags::new(Vec::new(), lock);
                    for is_raised in [true, false].repeat(5000) {
                        assert!(flags.set_bit(&memory, 0, mask, is_raised).unwrap());
                    }
                });
            }
        });
    }
}
