//! The object that a watchpoint is on.

use std::collections::BTreeSet;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::symbols::{Symbol, SymbolKind, source_name};
use probe_binary::types::Type;
use probe_common::arch::SMALLEST_PAGE;
use probe_common::plan::{
    Anchor, Context, Expr, ProgramAddress, UserCode, WatchedMemory, Watchpoint,
};
use probe_common::site_info::SiteInfo;
use probe_host::error::{Error, Result};

use super::user_code;

pub struct Watched {
    /// The file that holds it, or whose processes do.
    pub binary: &'static Binary,
    pub(crate) address: WatchedAddress,
    pub(crate) ty: Type,
    pub(crate) size: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum WatchedAddress {
    /// In a program's file, as it was linked.
    Linked(u64),
    /// So far past a place in the kernel.
    Anchored(Anchor, u64),
    Absolute(u64),
}

impl WatchedAddress {
    /// A number that is aligned as the address will be.
    pub(crate) fn offset(&self) -> u64 {
        let (Self::Linked(offset) | Self::Anchored(_, offset) | Self::Absolute(offset)) = self;
        *offset
    }
}

impl Watched {
    /// At a hit in a program, how far the object is from [`WatchedAddress::offset`]. Files are mapped
    /// by whole pages, and the hit's address is less than a page into the object.
    pub(crate) fn load_bias(&self) -> Expr {
        (Expr::Context(Context::WatchedAddress) - self.address.offset()) & !(SMALLEST_PAGE - 1)
    }

    pub(crate) fn memory(&self) -> Result<WatchedMemory> {
        let address = match self.address.clone() {
            WatchedAddress::Anchored(anchor, offset) => {
                return Ok(WatchedMemory::Kernel { anchor: Some(anchor), offset });
            }
            WatchedAddress::Absolute(offset) if !self.binary.is_user() => {
                return Ok(WatchedMemory::Kernel { anchor: None, offset });
            }
            WatchedAddress::Absolute(address) => ProgramAddress::Absolute(address),
            WatchedAddress::Linked(address) => {
                let byte = |at: u64| self.binary.image?.bytes(&(at..at + 1))?.first().copied();
                // The file has no bytes for `.bss`.
                let initial = (address..).take(self.size as usize).map(|at| byte(at).unwrap_or(0));
                let distance = address.wrapping_sub(start_of_code(self.binary)?.0);
                ProgramAddress::InFile { distance, initial: initial.collect() }
            }
        };
        Ok(WatchedMemory::Program { code: start_of_code(self.binary)?.1, address })
    }

    /// Adds where it is to a site's description.
    pub(super) fn describe(&self, info: SiteInfo) -> SiteInfo {
        let binary = self.binary;
        let linked = match &self.address {
            WatchedAddress::Linked(address) => Some(*address),
            WatchedAddress::Anchored(anchor, offset) => {
                let name = if let Anchor::Section { name, .. } = anchor { name } else { ".text" };
                let section = binary.layout().and_then(|file| file.section_named(name));
                section.map(|section| section.range.start.wrapping_add(*offset))
            }
            WatchedAddress::Absolute(_) => None,
        };
        let symbol = linked.and_then(|address| binary.symbols().containing(address));
        SiteInfo {
            module: Some(binary.name.clone()),
            build_id: binary.build_id().map(hex::encode),
            symbol: symbol.map(|symbol| symbol.name.to_owned()),
            offset: linked.zip(symbol).map(|(address, symbol)| address - symbol.address),
            address: linked.map_or(Some(self.address.offset()), |it| binary.shown_address(it)),
            ..info
        }
    }
}

/// An instruction by which to find a program's file among a process's mappings, and its address.
pub(crate) fn start_of_code(binary: &Binary) -> Result<(u64, UserCode)> {
    let text = binary.image.and_then(|image| image.section_named(".text")).ok_or_else(|| {
        Error::request(format!("{} has no `.text` section to find it by", binary.name))
    })?;
    Ok((text.range.start, user_code(binary, text.range.start)?))
}

/// The variables with a symbol that fit in the debug registers as a whole.
pub fn watchable_variables(binary: &'static Binary) -> BTreeSet<String> {
    let is_writable = |symbol: &Symbol| {
        let section = binary.layout().map(|file| file.section_at(symbol.address));
        section.is_none_or(|it| {
            it.is_some_and(|it| it.name.starts_with(".data") || it.name.contains("bss"))
        })
    };
    let fits = |symbol: &Symbol| {
        !symbol.is_function()
            && symbol.kind != SymbolKind::ThreadLocal
            && symbol.size <= Watchpoint::MAX_SIZE.into()
            && (symbol.size > 0 || binary.layout().is_none())
    };
    let symbols = binary.symbols().iter().filter(fits).filter(is_writable);
    symbols.map(|symbol| source_name(symbol.name)).collect()
}
