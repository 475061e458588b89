//! Which of the kernel's binaries an address is in.

use std::cell::OnceCell;

use probe_common::plan::Anchor;

use crate::backend::anchors;
use crate::debuginfo::binary::Binary;
use crate::debuginfo::kernel::Kernel;
use crate::error::Error;
use crate::notice;
use crate::sys::kallsyms::{self, KernelSymbol};
use crate::sys::rights;

pub(super) enum KernelPlace {
    /// With the address as it was linked.
    In(&'static Binary, u64),
    /// Code that belongs to no file, such as a BPF program.
    Listed(&'static KernelSymbol),
}

#[derive(Default)]
pub(super) struct KernelMap {
    /// How far vmlinux was moved at boot.
    slide: OnceCell<Option<u64>>,
    by_address: OnceCell<Vec<&'static KernelSymbol>>,
}

impl KernelMap {
    pub(super) fn locate(&self, kernel: &Kernel, address: u64) -> Option<KernelPlace> {
        let file = kernel.vmlinux.layout();
        let slide = self.slide.get_or_init(|| {
            let linked = file?.section_named(".text")?.range.start;
            Some(
                anchors::resolve(&[Anchor::Symbol("_text".into())])
                    .ok()?
                    .first()?
                    .wrapping_sub(linked),
            )
        });
        let linked = slide
            .map(|slide| address.wrapping_sub(slide))
            .filter(|linked| file.is_some_and(|file| file.section_at(*linked).is_some()));
        if let Some(linked) = linked {
            return Some(KernelPlace::In(kernel.vmlinux, linked));
        }
        let listed = self.listed(address)?;
        let binary = match &listed.module {
            None => Some(kernel.vmlinux),
            Some(name) => {
                kernel.loaded_modules().iter().copied().find(|module| module.name == *name)
            }
        };
        let linked = |binary: &'static Binary| match binary.symbols().named(&listed.name)[..] {
            _ if binary.layout().is_none() => Some(KernelPlace::In(binary, address)),
            [symbol] if address - listed.address <= symbol.size => {
                Some(KernelPlace::In(binary, symbol.address + (address - listed.address)))
            }
            _ => None,
        };
        Some(binary.and_then(linked).unwrap_or(KernelPlace::Listed(listed)))
    }

    fn listed(&self, address: u64) -> Option<&'static KernelSymbol> {
        // The list has no sizes. No function is this long, so such an address is in none.
        const MAX_SIZE: u64 = 256 << 10;
        let sorted = self.by_address.get_or_init(|| {
            let mut sorted: Vec<_> = kallsyms::all().iter().collect();
            sorted.sort_by_key(|symbol| symbol.address);
            if sorted.last().is_some_and(|highest| highest.address == 0) {
                let error = Error::system("the kernel hides its addresses, so they get no names");
                notice::warn_about(&error.hint(rights::how_to_see_addresses()));
            }
            sorted
        });
        let before = &sorted[..sorted.partition_point(|symbol| symbol.address <= address)];
        before.last().copied().filter(|symbol| address - symbol.address < MAX_SIZE)
    }
}
