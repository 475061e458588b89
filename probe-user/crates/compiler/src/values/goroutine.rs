//! The id of the running goroutine.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::location::Location;
use probe_binary::debuginfo::symbols::SymbolKind;
use probe_binary::types::{Tag, Type};
use probe_common::Status;
use probe_common::plan::{Expr, Space, Width};
use probe_host::error::{Error, Result};

use super::{Lowerer, Operand, find_type};
use crate::places::CodeSpot;

impl Lowerer<'_> {
    /// `runtime.g.goid`, the number that Go's tracebacks show.
    pub(super) fn goroutine_id(&mut self) -> Result<Operand> {
        let code = self.code().filter(|code| code.binary.is_go()).ok_or_else(|| {
            Error::request("only a place in a Go program has a goroutine")
                .hint("`tid` is the thread's id")
        })?;
        let offset = offset_of_id(code.binary).ok_or_else(|| {
            let error = Error::request("can't tell where this Go runtime keeps a goroutine's id");
            code.binary.explain_missing_dwarf(error)
        })?;
        let location = match self.goroutine(code) {
            Some(goroutine) => Location::memory(Space::User, goroutine.plus(offset)),
            None => Location::Absent(Status::Unsupported),
        };
        Ok(Operand::new(Type::integer(64, false), location, Space::User))
    }

    /// The running goroutine of a Go program, also at a site outside its Go code: the address of
    /// its `runtime.g`, and a number that no later goroutine gets, if that can be had.
    pub(crate) fn running_goroutine(&mut self, program: &'static Binary) -> (Expr, Expr) {
        let in_go = self.code().and_then(|code| self.goroutine(code));
        let goroutine = in_go.unwrap_or_else(|| self.arch().goroutine_outside_go());
        let id =
            offset_of_id(program).map(|at| Expr::load(Space::User, Width::W64, &goroutine + at));
        (goroutine.clone(), id.unwrap_or(goroutine))
    }

    /// The address of its `runtime.g`. The C code of cgo runs on none.
    fn goroutine(&mut self, code: &CodeSpot) -> Option<Expr> {
        let binary = Some(code.binary).filter(|binary| binary.is_go_at(code.address()))?;
        let is_abi0 = binary.is_go_abi0_at(code.address());
        // With thread-local variables of C beside it, Go's own may be anywhere in their block.
        let block = binary.image?.thread_template();
        let usual = self.arch().goroutine(is_abi0);
        if matches!(usual, Expr::Register(_))
            || block.is_none_or(|block| block.end - block.start <= 8)
        {
            return Some(usual);
        }
        let symbols = binary.symbols().named("runtime.tlsg");
        let own = symbols.iter().find(|symbol| symbol.kind == SymbolKind::ThreadLocal)?;
        let slot = self.thread_local_address(binary, Expr::Const(own.address));
        Some(Expr::load(Space::User, Width::W64, slot))
    }
}

/// Without DWARF, it comes from a function of the runtime that numbers a new goroutine.
fn offset_of_id(binary: &'static Binary) -> Option<u64> {
    let by_dwarf = || {
        let goroutine = find_type(binary, Some(Tag::Struct), "runtime.g").ok()??;
        Some(goroutine.member("goid")?.bit_offset / 8)
    };
    by_dwarf().or_else(|| {
        let function = *binary.symbols().named("runtime.oneNewExtraM").first()?;
        binary.machine_code(&function.range()).member_set_from_counter()
    })
}
