//! The thread's `errno`, wherever its C library keeps it.
//!
//! The code of `__errno_location` says how far it is from the thread pointer. In musl and in static
//! programs that is a constant. A shared glibc has it in a GOT entry, since it depends on the files
//! that were loaded first.

use probe_binary::arch::ThreadOffset;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Die, Global};
use probe_binary::debuginfo::location::Location;
use probe_binary::debuginfo::symbols::{Symbol, SymbolKind};
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::plan::{Expr, Space, Word};
use probe_common::record::Style;
use probe_host::constants::errno_name;
use probe_host::error::{Error, Result};

use super::thread_local::word;
use super::{Form, Lowerer, Operand};

const ACCESSOR: &str = "__errno_location";
const LONGEST_ACCESSOR: u64 = 64;
pub(super) const LAST_NAMED_ERRNO: i64 = 133;

/// Functions of the C library whose GOT entries tell where it is loaded. The start-up code of
/// programs and libraries refers to the first two, so those are bound before any other code runs.
const LANDMARKS: [&str; 3] = ["__libc_start_main", "__cxa_finalize", ACCESSOR];

impl Lowerer<'_> {
    /// Whether a bare `errno` that is not in scope means the thread's, and not a variable of the program.
    pub(super) fn means_thread_errno(&self) -> bool {
        self.code().map(|code| code.binary).filter(|it| it.is_user()).is_some_and(|binary| {
            let mut variables =
                binary.dwarf().into_iter().flat_map(|it| it.globals(Global::Variable, "errno"));
            thread_variable(binary).is_some() || !variables.any(|die| Die::has_location(&die))
        })
    }

    pub(super) fn errno(&mut self) -> Result<Operand> {
        let binary = self.code().map(|code| code.binary).filter(|binary| binary.is_user());
        let binary = binary.ok_or_else(|| {
            Error::request("only a place in a program has an `errno`")
                .hint("the kernel's functions return a negative error number")
        })?;
        let address = self.in_own_file(binary).or_else(|| self.in_library(binary)).ok_or_else(|| {
            Error::request(format!("can't tell where {} keeps `errno`", binary.name)).hint(format!(
                "it must be linked with glibc or musl; a static program needs the symbol `{ACCESSOR}` or `errno`"
            ))
        })?;
        let named = |number: i64| Some((number.cast_unsigned(), errno_name(number)?.to_owned()));
        let style = Style::Named((1..=LAST_NAMED_ERRNO).filter_map(named).collect());
        let location = Location::memory(Space::User, address);
        Ok(Operand::new(Type::integer(32, true), location, Space::User)
            .in_form(Form::Styled(style)))
    }

    /// For a site in the C library, or in a static program.
    fn in_own_file(&mut self, binary: &'static Binary) -> Option<Expr> {
        let accessor = binary.symbols().named(ACCESSOR).into_iter().find(Symbol::is_function);
        match accessor.and_then(|symbol| offset_by(binary, symbol.address)) {
            Some(offset) => Some(address_of(self.thread_pointer(), offset, |entry| {
                self.loaded_address(binary, entry)
            })),
            None => {
                let offset = Expr::Const(thread_variable(binary)?.address);
                Some(self.thread_local_address(binary, offset))
            }
        }
    }

    fn in_library(&mut self, binary: &'static Binary) -> Option<Expr> {
        let image = binary.image?;
        let exported =
            |file: &Binary, name| file.dynamic_symbols().addresses_of(name).first().copied();
        let is_its_libc = |file: &&Binary| {
            let is_glibc = exported(file, "gnu_get_libc_version").is_some();
            exported(file, ACCESSOR).is_some() && is_glibc == image.uses_glibc()
        };
        let libc = self.around.targets.linked_with(binary).into_iter().find(is_its_libc)?;
        let accessor = exported(libc, ACCESSOR)?;
        let (offset, first_bytes) = (offset_by(libc, accessor)?, libc.image?.word(accessor)?);
        let (got_entry, landmark) = LANDMARKS.into_iter().find_map(|name| {
            let (got_entry, _) = image.bindings().find(|(_, it)| it.name == Some(name))?;
            Some((got_entry, exported(libc, name)?))
        })?;
        let bias = word(self.loaded_address(binary, got_entry)).plus(landmark.wrapping_neg());
        let thread = self.thread_pointer();
        Some(self.builder.with(bias, |_, bias| {
            // The process may have loaded another C library, or a file that interposes the landmark.
            let is_expected = word(bias.clone().plus(accessor)).equals(Expr::Const(first_bytes));
            let address = address_of(thread, offset, |entry| bias.plus(entry));
            is_expected.select(address, Expr::Absent(Status::Unsupported))
        }))
    }
}

/// glibc's own variable.
fn thread_variable(binary: &Binary) -> Option<Symbol> {
    binary.symbols().named("errno").into_iter().find(|it| it.kind == SymbolKind::ThreadLocal)
}

fn offset_by(libc: &Binary, accessor: u64) -> Option<ThreadOffset> {
    libc.code_from(accessor, LONGEST_ACCESSOR).thread_offset_returned()
}

/// `loaded` gives the run-time address of a GOT entry of the C library.
fn address_of(thread: Expr, offset: ThreadOffset, loaded: impl FnOnce(u64) -> Expr) -> Expr {
    match offset {
        ThreadOffset::Constant(offset) => thread.plus(offset),
        ThreadOffset::InGotEntry(entry) => thread + word(loaded(entry)),
    }
}
