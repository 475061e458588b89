//! Functions that do nothing, in a file of our own, so that a uprobe on them can be timed.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use memmap2::{Mmap, MmapOptions};
use probe_common::arch::Arch;
use rustix::fs::{MemfdFlags, memfd_create};

/// One of [`Arch::idle_function`], mapped as a program's code is.
pub struct IdleFunction {
    file: File,
    code: Mmap,
}

impl IdleFunction {
    pub fn load(is_emulated: bool) -> io::Result<Self> {
        let mut file = File::from(memfd_create("bprobe-timing", MemfdFlags::CLOEXEC)?);
        file.write_all(Arch::HOST.idle_function(is_emulated))?;
        // SAFETY: the file has no name, and nothing writes to it again.
        let code = unsafe { MmapOptions::new().map_copy(&file) }?.make_exec()?;
        Ok(Self { file, code })
    }

    /// The function is at the start of this file.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    pub fn call(&self) {
        // SAFETY: the mapping is executable, and holds a whole function that only returns.
        let function: extern "C" fn() = unsafe { std::mem::transmute(self.code.as_ptr()) };
        function();
    }
}
