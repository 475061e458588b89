//! Run-time addresses at a site: of its frame, of globals, and of each CPU's variables.

use probe_binary::debuginfo::binary::{Binary, Role};
use probe_binary::debuginfo::dwarf::{Frame, Position, Scope};
use probe_binary::debuginfo::frames::{CallFrame, Saved};
use probe_binary::debuginfo::symbols::SymbolKind;
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::arch::{Arch, Register, is_kernel_address};
use probe_common::plan::{Anchor, Context, Expr, Side, Space, Width};
use probe_common::site_info::SiteKind;

use super::{Lowerer, Operand};
use crate::places::{CodeSpot, WatchedAddress};

const PER_CPU_SECTION: &str = ".data..percpu";

/// A site's view of one binary's variables.
pub(super) struct SiteFrame<'a, 'b> {
    pub(super) lowerer: &'a mut Lowerer<'b>,
    pub(super) binary: &'static Binary,
    pub(super) position: Option<(Scope, Position)>,
}

impl Frame for SiteFrame<'_, '_> {
    fn arch(&self) -> Arch {
        self.binary.arch()
    }

    fn space(&self) -> Space {
        if self.binary.is_user() { Space::User } else { Space::Either }
    }

    fn position(&self) -> Option<(Scope, Position)> {
        self.position
    }

    fn address(&mut self, address: u64) -> Expr {
        self.lowerer.variable_address(self.binary, address)
    }

    fn thread_local(&mut self, offset: Expr) -> Expr {
        let offset = offset.as_const().map_or(offset, |value| offset_in_block(self.binary, value));
        self.lowerer.thread_local_address(self.binary, offset)
    }

    fn call_frame(&mut self) -> Expr {
        self.lowerer.call_frame()
    }

    fn register_at_entry(&mut self, register: Register) -> Expr {
        if self.lowerer.code().is_some_and(|code| code.is_first_instruction()) {
            return Expr::Register(register);
        }
        let read = |entry: &mut Lowerer<'_>| {
            Ok(Operand::computed(
                Type::integer(64, false),
                Expr::Register(register),
                entry.pointer_space(),
            ))
        };
        self.lowerer
            .at_entry(register.name(), read)
            .map_or(Expr::Absent(Status::OptimizedOut), |saved| saved.location.bits(0, 64))
    }
}

/// In split DWARF, gcc gives a thread-local variable's address in the template in place of its offset.
/// In a large block the number could be either, and then the symbols must tell.
fn offset_in_block(binary: &Binary, value: u64) -> Expr {
    let template = binary.image.and_then(|image| image.thread_template());
    let Some(template) = template.filter(|template| template.contains(&value)) else {
        return Expr::Const(value);
    };
    let as_address = value - template.start;
    let starts_variable = |offset| {
        binary.symbols().starting_at(offset).any(|symbol| symbol.kind == SymbolKind::ThreadLocal)
    };
    let has_addresses = binary.debug_file().is_some_and(|file| file.has_section(".debug_addr"));
    match (
        value < template.end - template.start,
        starts_variable(value),
        starts_variable(as_address),
    ) {
        (false, ..) => Expr::Const(as_address),
        _ if !has_addresses => Expr::Const(value),
        (_, true, false) => Expr::Const(value),
        (_, false, true) => Expr::Const(as_address),
        _ => Expr::Absent(Status::Unsupported),
    }
}

/// The CFA at an instruction, by the call frame information.
pub(crate) fn call_frame_at(code: &CodeSpot) -> Expr {
    let rule = if code.is_first_instruction() {
        Some(CallFrame::without_frame(code.binary.arch()))
    } else {
        code.binary.frames().call_frame(code.address())
    };
    let space = if code.binary.is_user() { Space::User } else { Space::Either };
    let sum = |register, offset: i64| Expr::Register(register).plus(offset.cast_unsigned());
    match rule {
        Some(CallFrame::Offset(register, offset)) => sum(register, offset),
        Some(CallFrame::SavedAt(register, offset)) => {
            Expr::load(space, Width::W64, sum(register, offset))
        }
        None => Expr::Absent(Status::Unsupported),
    }
}

/// Where the function around an instruction returns to.
pub(crate) fn return_address_at(code: &CodeSpot) -> Expr {
    let arch = code.binary.arch();
    let space = if code.binary.is_user() { Space::User } else { Space::Either };
    if arch.link_register().is_none() || has_return_address_in_register(code) {
        return arch.return_address(space, arch.call_with_cfa(call_frame_at(code)));
    }
    match code.binary.frames().rules(code.address()).map(|rules| rules.return_address) {
        Some(Saved::InFrame(offset)) => {
            let slot = call_frame_at(code).plus(offset.cast_unsigned());
            arch.without_signature(space, Expr::load(space, Width::W64, slot))
        }
        _ => Expr::Absent(Status::Unsupported),
    }
}

fn has_return_address_in_register(code: &CodeSpot) -> bool {
    let rules = || code.binary.frames().rules(code.address());
    code.is_first_instruction() || rules().is_some_and(|it| it.return_address == Saved::Unchanged)
}

/// With a link register, the CFI doesn't say whether a function has set its frame pointer.
fn has_set_frame_pointer(code: &CodeSpot) -> bool {
    let (binary, address) = (code.binary, code.address());
    let earlier = binary.machine_code(&(code.function_address()..address));
    !has_return_address_in_register(code)
        && (earlier.bytes.is_empty() || earlier.sets(binary.arch().frame_pointer()))
}

impl Lowerer<'_> {
    /// The architecture of the site's code.
    pub(crate) fn arch(&self) -> Arch {
        self.plan.arch()
    }

    /// The CFA: the stack pointer's value before the call of the out-of-line function.
    pub fn call_frame(&self) -> Expr {
        match self.code() {
            Some(_) if self.is_at_return_instruction() => self.arch().above_cfa_without_frame(0),
            Some(code) => call_frame_at(code),
            None => Expr::Absent(Status::Unsupported),
        }
    }

    /// A program's return is compiled for the state just before its `ret`, wherever it is probed.
    fn is_at_return_instruction(&self) -> bool {
        self.spot.kind == SiteKind::Return && self.spot.is_in_user_space()
    }

    pub fn return_address(&self) -> Expr {
        match self.code() {
            Some(_) if self.is_at_return_instruction() => {
                self.arch().return_address(Space::User, self.arch().call_without_frame())
            }
            Some(code) => return_address_at(code),
            None => Expr::Absent(Status::Unsupported),
        }
    }

    /// Whether the kernel's walk of this side's stack would skip the site's caller, since the frame
    /// pointer is still that caller's. Without a link register, its own unwinder skips none.
    pub(crate) fn has_no_frame_pointer(&self, side: Side) -> bool {
        let Some(code) = self.code().filter(|code| code.binary.is_user() == (side == Side::User))
        else {
            return false;
        };
        match (self.spot.kind, self.arch().link_register()) {
            (SiteKind::Return, _) => side == Side::User,
            (_, Some(_)) => !has_set_frame_pointer(code),
            _ if side == Side::Kernel => false,
            _ => {
                let rule = code.binary.frames().call_frame(code.address());
                let is_by_stack_pointer = matches!(rule, Some(CallFrame::Offset(base, _)) if base == self.arch().stack_pointer());
                code.is_first_instruction()
                    || (is_by_stack_pointer && !code.binary.is_go_at(code.address()))
            }
        }
    }

    pub(super) fn variable_address(&mut self, binary: &'static Binary, address: u64) -> Expr {
        let section = binary.layout().and_then(|file| file.section_at(address));
        if !binary.is_user() && section.is_some_and(|section| section.name == PER_CPU_SECTION) {
            return self.per_cpu_address(binary, address);
        }
        match binary
            .image
            .filter(|_| binary.is_user())
            .and_then(|image| image.variable_slot(address))
        {
            Some((got_entry, start)) => {
                Expr::load(Space::User, Width::W64, self.loaded_address(binary, got_entry))
                    .plus(address - start)
            }
            None => self.loaded_address(binary, address),
        }
    }

    /// The run-time address of the site's function or instruction.
    pub(crate) fn own_address(&mut self) -> Expr {
        self.code().map_or(Expr::Absent(Status::Unsupported), |code| {
            self.loaded_address(code.binary, code.address())
        })
    }

    /// Where the loader has put what was linked at `address`.
    pub(super) fn loaded_address(&mut self, binary: &'static Binary, address: u64) -> Expr {
        let from = |lowerer: &mut Self, anchor, start: u64| {
            Expr::Anchor(lowerer.plan.anchor(anchor)).plus(address.wrapping_sub(start))
        };
        match (&binary.role, binary.layout()) {
            // Linkers leave what they dropped at 0.
            (Role::User { .. }, _) if address == 0 => Expr::Absent(Status::OptimizedOut),
            (Role::User { .. }, _) => self.load_bias().plus(address),
            (_, None) => Expr::Const(address),
            (Role::Kernel { .. }, Some(_)) if !is_kernel_address(address) => Expr::Const(address),
            (Role::Kernel { .. }, Some(_)) => match binary.linked_text_start() {
                Some(start) => from(self, Anchor::text(), start),
                None => Expr::Absent(Status::Unsupported),
            },
            (Role::Module { is_loaded, .. }, Some(file)) => match file
                .section_at(address)
                .filter(|section| *is_loaded && section.name != PER_CPU_SECTION)
            {
                Some(section) => from(
                    self,
                    Anchor::Section { module: binary.name.clone(), name: section.name.into() },
                    section.range.start,
                ),
                None => Expr::Absent(Status::Unsupported),
            },
        }
    }

    /// The load bias (ASLR offset) of the site's binary: the program counter, less the site's
    /// link-time address.
    pub(super) fn load_bias(&mut self) -> Expr {
        let counter = Expr::Register(self.arch().program_counter());
        match self.code() {
            _ if let Some(elsewhere) = self.probed_at => elsewhere
                .map_or(Expr::Absent(Status::Unsupported), |address| {
                    counter - self.builder.site_constant(address)
                }),
            Some(_) if self.spot.kind == SiteKind::Return => {
                let read = |entry: &mut Lowerer<'_>| {
                    Ok(Operand::computed(Type::integer(64, false), entry.load_bias(), Space::User))
                };
                self.at_entry("load bias", read)
                    .map_or(Expr::Absent(Status::Unsupported), |saved| saved.location.bits(0, 64))
            }
            Some(code) => counter - self.builder.site_constant(code.address()),
            None => match self.spot.watched() {
                Some(it) if matches!(it.address, WatchedAddress::Linked(_)) => it.load_bias(),
                _ => Expr::Absent(Status::Unsupported),
            },
        }
    }

    /// Where the running CPU has a per-CPU variable; within `per_cpu()` and its kin, its offset.
    pub(super) fn per_cpu_address(&mut self, binary: &'static Binary, address: u64) -> Expr {
        let offset = self.loaded_address(binary, address);
        if let super::kernel::PerCpuNames::Offsets { any } = &mut self.per_cpu_names {
            *any = true;
            return offset;
        }
        offset + self.per_cpu_base(Expr::Context(Context::Cpu))
    }

    /// What a CPU adds to the offset of a per-CPU variable.
    pub(super) fn per_cpu_base(&mut self, cpu: Expr) -> Expr {
        let bases = self.vmlinux().and_then(|kernel| {
            Some((kernel, kernel.symbols().named("__per_cpu_offset").first()?.address))
        });
        let Some((kernel, bases)) = bases else { return Expr::Absent(Status::Unsupported) };
        Expr::load(Space::Kernel, Width::W64, self.loaded_address(kernel, bases) + cpu * 8)
    }
}
