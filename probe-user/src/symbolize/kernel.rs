//! Which of the kernel's binaries an address is in.

use std::cell::OnceCell;

use probe_backend::anchors;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::kernel::Kernel;
use probe_common::plan::{Anchor, Plan};
use probe_host::error::Error;
use probe_host::notice;
use probe_host::sys::kallsyms::{self, KernelSymbol};
use probe_host::sys::rights;

use super::modules::{Found, ModuleHistory};

pub(super) enum KernelPlace {
    /// With the address as it was linked.
    In(&'static Binary, u64),
    /// Code that belongs to no file, such as a BPF program.
    Listed(&'static KernelSymbol),
}

pub(super) struct KernelMap {
    /// Only where the kernel is probed.
    modules: Option<ModuleHistory>,
    /// How far vmlinux was moved at boot.
    slide: OnceCell<Option<u64>>,
    by_address: OnceCell<Vec<&'static KernelSymbol>>,
}

impl KernelMap {
    /// `has_addresses` says that records hold addresses to name.
    pub(super) fn new(plan: &Plan, has_addresses: bool) -> Self {
        let triggers = || plan.sites.iter().map(|site| &site.trigger);
        let probes_a_module =
            triggers().any(|it| it.kernel_code().is_some_and(|code| code.module.is_some()));
        let is_needed =
            has_addresses && triggers().any(|it| !it.in_user_space() && !it.watches_program());
        let modules = is_needed.then(|| ModuleHistory::start(probes_a_module));
        Self { modules, slide: OnceCell::new(), by_address: OnceCell::new() }
    }

    pub(super) fn sync(&mut self) {
        self.modules.iter_mut().for_each(ModuleHistory::sync);
    }

    pub(super) fn locate(
        &mut self,
        kernel: &Kernel,
        address: u64,
        time: Option<u64>,
    ) -> Option<KernelPlace> {
        let file = kernel.vmlinux.layout();
        let slide = self.slide.get_or_init(|| {
            let linked = kernel.vmlinux.linked_text_start()?;
            Some(anchors::resolve(&[Anchor::text()]).ok()?.first()?.wrapping_sub(linked))
        });
        let linked = slide
            .map(|slide| address.wrapping_sub(slide))
            .filter(|linked| file.is_some_and(|file| file.section_at(*linked).is_some()));
        if let Some(linked) = linked {
            return Some(KernelPlace::In(kernel.vmlinux, linked));
        }
        let (listed, distance) = self.symbol_at(address, time)?;
        let binary = match &listed.module {
            None => Some(kernel.vmlinux),
            Some(name) => {
                kernel.loaded_modules().iter().copied().find(|module| module.name == *name)
            }
        };
        let has_stayed = self.has_stayed(listed);
        let linked = |binary: &'static Binary| match binary.symbols().named(&listed.name)[..] {
            // Without a file, its symbols are those of kallsyms, from before any module moved.
            _ if binary.layout().is_none() => {
                has_stayed.then_some(KernelPlace::In(binary, address))
            }
            [symbol] if distance <= symbol.size => {
                Some(KernelPlace::In(binary, symbol.address + distance))
            }
            _ => None,
        };
        Some(binary.and_then(linked).unwrap_or(KernelPlace::Listed(listed)))
    }

    /// The symbol before an address, and the distance from it.
    fn symbol_at(
        &mut self,
        address: u64,
        time: Option<u64>,
    ) -> Option<(&'static KernelSymbol, u64)> {
        if let Some(modules) = &mut self.modules {
            modules.catch_up(time);
            match modules.has_changed().then(|| modules.find(address, time)) {
                Some(Found::At(symbol, distance)) => return Some((symbol, distance)),
                Some(Found::Unknown) => return None,
                Some(Found::NoModule) | None => {}
            }
        }
        let listed = self.listed(address).filter(|symbol| self.has_stayed(symbol))?;
        let is_beyond = self.modules.as_ref().is_some_and(|it| it.ends_before(listed, address));
        (!is_beyond).then(|| (listed, address - listed.address))
    }

    fn has_stayed(&self, symbol: &KernelSymbol) -> bool {
        let known = self.modules.as_ref().zip(symbol.module.as_ref());
        known.is_none_or(|(modules, name)| modules.has_stayed(name))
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
