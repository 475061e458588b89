//! One instruction of a binary: what it is in the source, and how a probe names it.

use probe_binary::arch::{Edge, Instruction};
use probe_binary::debuginfo::binary::{Binary, Role};
use probe_binary::debuginfo::dwarf::{Position, Scope, View};
use probe_binary::debuginfo::elf::Marker;
use probe_binary::debuginfo::names::demangle;
use probe_binary::debuginfo::symbols::Symbol;
use probe_common::plan::{Anchor, Code, KernelCode, Trigger, UserCode};
use probe_host::error::{Error, Result};

/// A place in a binary's code.
#[derive(Clone)]
pub struct CodeSpot {
    pub binary: &'static Binary,
    pub position: Position,
    /// The innermost scope whose variables are meant.
    pub scope: Option<Scope>,
    pub symbol: Option<Symbol>,
    pub file: Option<&'static str>,
    pub line: Option<u32>,
    /// An out-of-line function starts here, or has only got through its prologue.
    pub(crate) is_function_start: bool,
    pub(crate) route: Route,
    /// Its code also runs for another line, of whose locals DWARF says nothing.
    pub(crate) shares_code: bool,
}

/// Which calls a function's site sees, and from where.
#[derive(Clone)]
pub enum Route {
    /// All that reach its code.
    Direct,
    /// The site is on a caller's call or jump, which stands for the function's first instruction.
    InCaller(Instruction),
    /// It leaves out the calls that come by the branches in `skipped`: those that have fired in the
    /// head of a split function, or that mean a function folded with this one. `seen` are the others.
    Shared { skipped: Vec<Instruction>, seen: Vec<Instruction> },
    /// A line leaves out the hits that come by the edges in `skipped`, which run a line merged with it.
    Merged { skipped: Vec<Edge>, seen: Vec<Edge> },
}

impl CodeSpot {
    /// An instruction as a debugger sees it when it stops there.
    pub fn at(binary: &'static Binary, address: u64) -> Self {
        let scope = binary.function_at(address).map(|function| function.innermost_at(address));
        let mut spot = Self::new(binary, Position { address, view: View::Last }, scope);
        if let Some((unit, row)) =
            scope.and_then(|scope| Some((scope.unit(), scope.unit().row_at(address)?)))
        {
            (spot.file, spot.line) = (unit.file_of(row), Some(row.line));
        }
        spot
    }

    pub(super) fn new(binary: &'static Binary, position: Position, scope: Option<Scope>) -> Self {
        let symbol = binary.function_symbol(position.address);
        let start = scope
            .and_then(|scope| scope.function().entry())
            .or(symbol.filter(|symbol| !symbol.is_cold()).map(|symbol| symbol.address));
        Self {
            binary,
            position,
            scope,
            symbol,
            file: None,
            line: None,
            is_function_start: start == Some(position.address),
            route: Route::Direct,
            shares_code: false,
        }
    }

    pub fn address(&self) -> u64 {
        self.position.address
    }

    /// Its scope, unless the debug info knows of no variables, parameters and results at all.
    pub(crate) fn scope_with_variables(&self) -> Option<Scope> {
        self.scope.filter(|scope| !scope.has_only_lines())
    }

    pub(crate) fn is_inlined(&self) -> bool {
        self.scope.is_some_and(|scope| scope.inlined_in().is_some())
    }

    /// It is the very first instruction of an out-of-line function.
    pub(crate) fn is_first_instruction(&self) -> bool {
        self.is_function_start && self.start_address().is_none_or(|start| start == self.address())
    }

    fn start_address(&self) -> Option<u64> {
        self.scope
            .and_then(|scope| scope.function().entry())
            .or(self.symbol.map(|symbol| symbol.address))
    }

    /// The start of the out-of-line function around it.
    pub(crate) fn function_start(&self) -> Option<Self> {
        if matches!(self.route, Route::InCaller(_)) {
            return Some(self.clone());
        }
        let position = Position { address: self.start_address()?, view: View::Step(0) };
        Some(Self::new(self.binary, position, self.scope.map(Scope::function)))
    }

    /// The address of [`Self::function_start`], or its own if that is unknown.
    pub(crate) fn function_address(&self) -> u64 {
        self.function_start().map_or(self.address(), |start| start.address())
    }

    pub fn function_name(&self) -> Option<String> {
        self.scope
            .and_then(Scope::name)
            .or_else(|| Some(demangle(self.symbol?.stem())))
            .map(String::from)
    }

    pub fn trigger(&self) -> Result<Trigger> {
        let place = self.code_at(self.address())?;
        Ok(if self.is_first_instruction() {
            Trigger::Entry(place)
        } else {
            Trigger::Instruction(place)
        })
    }

    /// The file offset of a marker's semaphore, if it has one.
    pub(crate) fn semaphore_of(&self, marker: &Marker) -> Result<Option<u64>> {
        let offset = |address| {
            self.binary.image.and_then(|image| image.file_offset(address)).ok_or_else(|| {
                Error::request(
                    "this marker's semaphore is not in the file, so the kernel can't raise it",
                )
                .hint("define it in the section `.probes`")
            })
        };
        marker.semaphore.map(offset).transpose()
    }

    /// How to tell the kernel of this place, or of another instruction of the same binary.
    pub(crate) fn code_at(&self, address: u64) -> Result<Code> {
        let binary = self.binary;
        if binary.is_user() {
            return user_code(binary, address).map(Code::User);
        }
        let symbol = self
            .symbol
            .filter(|_| address == self.address())
            .or_else(|| binary.function_symbol(address))
            .ok_or_else(|| not_code(binary, address))?;
        let is_unique = |symbol: &Symbol| binary.symbols().named(symbol.name).len() == 1;
        let module = matches!(binary.role, Role::Module { .. }).then(|| binary.name.clone());
        let section = |address| {
            binary
                .layout()
                .and_then(|file| file.section_at(address))
                .map(|section| section.range.start)
        };
        let landmark = || match module {
            None => binary.symbols().named(Anchor::TEXT).first().copied(),
            Some(_) => binary.symbols().down_from(address).find(|other| {
                other.is_function()
                    && section(other.address) == section(address)
                    && is_unique(other)
            }),
        };
        let unique = (!is_unique(&symbol))
            .then(landmark)
            .flatten()
            .map(|from| (from.name.to_owned(), address.wrapping_sub(from.address)));
        Ok(Code::Kernel(KernelCode {
            module,
            symbol: symbol.name.to_owned(),
            offset: address - symbol.address,
            unique,
        }))
    }
}

/// How to tell the kernel of an instruction of a program.
pub fn user_code(binary: &Binary, address: u64) -> Result<UserCode> {
    let image = binary.image.filter(|_| binary.is_code(address));
    match (&binary.role, image.zip(image.and_then(|image| image.file_offset(address)))) {
        (Role::User { path }, Some((image, offset))) => {
            Ok(UserCode { path: path.clone(), identity: image.identity, offset })
        }
        _ => Err(not_code(binary, address)),
    }
}

fn not_code(binary: &Binary, address: u64) -> Error {
    Error::request(format!("{address:#x} is not in the code of {}", binary.name))
}
