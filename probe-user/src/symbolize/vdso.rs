//! The vDSO as a binary. It is no file, but every 64-bit process has the same one as bprobe itself.

use std::path::Path;

use probe_binary::arch::Flow;
use probe_binary::debuginfo::binary::{Binary, Role};
use probe_binary::debuginfo::elf::Elf;
use probe_binary::debuginfo::search::Search;
use probe_host::sys::maps::{self, Mapping};

const NAME: &str = "[vdso]";

/// A 32-bit process has another vDSO, which lies below 4 GB.
pub(super) fn is_mapped_by(mapping: &Mapping) -> bool {
    mapping.path == Path::new(NAME) && mapping.range.start > u32::MAX.into()
}

pub(super) fn open() -> Option<&'static Binary> {
    let own = maps::executable(std::process::id()).into_iter().find(is_mapped_by)?.range;
    let size = usize::try_from(own.end - own.start).ok()?;
    let bytes = maps::read_memory(std::process::id(), own.start, size).ok()?;
    let image = Elf::in_memory(Path::new(NAME), bytes).ok()?;
    let search = Search { path: NAME.into(), ..Search::default() };
    Some(Binary::new(Role::User { path: NAME.into() }, NAME.into(), Some(image), search))
}

/// Only exported functions have symbols, and some of them just jump to the code that does the work.
/// That code gets the name of the one function that jumps to it.
pub(super) fn name_by_jump(binary: &Binary, address: u64) -> Option<String> {
    if binary.name != NAME {
        return None;
    }
    let jump = Flow::Jump(binary.piece_at(address)?.start);
    let mut jumpers = binary.symbols().down_from(u64::MAX).filter(|symbol| {
        symbol.is_function() && binary.instructions(symbol.address).iter().any(|it| it.flow == jump)
    });
    let start = jumpers.next()?.address;
    let symbol = binary.symbols().containing(start)?;
    jumpers.all(|other| other.address == start).then(|| symbol.name.to_owned())
}
