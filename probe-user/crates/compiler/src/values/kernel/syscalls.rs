//! The values of `syscall:NAME`.
//!
//! A hidden site saves the registers when the call begins. The memory that they point to is read
//! when it ends, since by then the kernel has paged it in and has filled the buffers.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::meaning::Meaning;
use probe_common::plan::{Expr, Space, Stmt, SyscallRecord, Width, Word};
use probe_common::record::Style;
use probe_common::script::Rendering;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::syscall_parameters::{Parameter, Role};
use super::{Detail, syscall_flags};
use crate::places::{Source, Syscall};
use crate::values::returns::is_errno;
use crate::values::{Form, Lowerer, Operand, Ty, Value};

const REGISTERS: u64 = 6;
const RETURN_ADDRESSES: [&str; 5] = ["mmap", "mmap2", "mremap", "brk", "shmat"];

pub(in crate::values) struct Argv {
    list: Operand,
    /// The list holds only the first few.
    length: Expr,
}

fn in_record(offset: u64) -> Expr {
    Expr::load(Space::Record, Width::W64, Expr::Const(offset))
}

fn result() -> Expr {
    in_record(SyscallRecord::RESULT)
}

fn has_message(call: &Syscall) -> bool {
    matches!(call.name, "sendmsg" | "recvmsg")
}

impl<'a> Lowerer<'a> {
    pub(in crate::values) fn syscall(&self) -> Option<&'a Syscall> {
        if let Source::Syscall(call) = &self.spot.source { Some(call) } else { None }
    }

    /// The site's call, if the site is at its end.
    pub(in crate::values) fn ending_syscall(&self) -> Option<&'a Syscall> {
        self.syscall().filter(|_| self.spot.kind == SiteKind::Return)
    }

    pub(in crate::values) fn syscall_values(&self, call: &Syscall) -> Vec<(String, Type)> {
        let own = self.syscall_parameters(call).into_iter().map(|it| (it.name, it.ty));
        let number = call.id.number.is_none().then(|| ("number".into(), Type::integer(64, true)));
        let address = has_message(call).then(|| ("msg_name".into(), Type::void().pointer()));
        own.chain(number).chain(address).collect()
    }

    pub(in crate::values) fn syscall_value(
        &mut self,
        call: &Syscall,
        position: usize,
    ) -> Result<Operand> {
        let parameters = self.syscall_parameters(call);
        let Some(parameter) = parameters.get(position) else {
            if has_message(call) {
                return self.message_address(call);
            }
            let number = in_record(SyscallRecord::NUMBER);
            return Ok(Operand::computed(Type::integer(64, true), number, Space::User));
        };
        let own = self.parameter(call, parameter)?;
        let next =
            parameters.get(position + 1).map(|next| self.parameter(call, next)).transpose()?;
        let is_at_end = self.spot.kind == SiteKind::Return;
        let size = || {
            next.as_ref().map_or(Ok(Expr::Const(0)), |next| Ok::<_, Error>(next.number()?.value))
        };
        Ok(match parameter.role {
            Role::Descriptor if self.follows_c() => {
                own.in_form(Form::Explained(Detail::Descriptor(parameter.register)))
            }
            Role::Input => self.counted_bytes(own.number()?.value, size()?, Space::User),
            Role::Output if is_at_end => {
                // Only `getcwd` counts the NUL.
                let count = (result() - u64::from(call.name == "getcwd")).capped_at(size()?);
                let count = is_errno(result()).select(Expr::Const(0), count);
                self.counted_bytes(own.number()?.value, count, Space::User)
            }
            Role::AddressIn => own.in_form(Form::SocketAddress(size()?)),
            Role::AddressOut if is_at_end => {
                let read = |site: &mut Lowerer<'_>| {
                    let size = site.syscall_value(call, position + 1)?;
                    size.dereference()
                };
                let size = read(self)?.number()?.value;
                own.in_form(Form::SocketAddress(self.received_size(size, read)?))
            }
            Role::Program if is_at_end => {
                // The kernel puts the name after the new program's environment.
                let name = result().select(own.number()?.value, self.of_memory_map("env_end")?);
                Operand::computed(own.ty, name, Space::User)
            }
            Role::Argv if is_at_end => self.argv(own.number()?.value)?,
            _ => match syscall_flags::style(call.name, &parameter.name) {
                Some(style) => own.in_form(Form::Styled(style)),
                None if own.ty.name() == Some("umode_t") => {
                    own.in_form(Form::Styled(Meaning::Mode.into()))
                }
                None if call.has_unknown_parameters => {
                    own.in_form(Form::Styled(Meaning::Hex.into()))
                }
                None => own,
            },
        })
    }

    /// The most bytes to show of a parameter that the user didn't name. Data would drown the rest.
    pub(crate) fn room_for_unnamed(&self, position: Option<usize>) -> u32 {
        const DATA: u32 = 32;
        let parameters = self.syscall().map(|call| self.syscall_parameters(call));
        let role = parameters.and_then(|all| Some(all.get(position?)?.role));
        let most = self.around.limits.max_string;
        if matches!(role, Some(Role::Input | Role::Output)) { most.min(DATA) } else { most }
    }

    /// A parameter as the number or the pointer that it is.
    fn parameter(&mut self, call: &Syscall, parameter: &Parameter) -> Result<Operand> {
        let low = self.syscall_register(call, parameter.register)?;
        let value = match parameter.ty.kind() {
            _ if parameter.is_split => {
                low | self.syscall_register(call, parameter.register + 1)? << 32
            }
            Kind::Int { size: 8, signed: true, .. } if call.id.is_compat => low.extend(32, true),
            _ => low,
        };
        Ok(Operand::computed(parameter.ty.clone(), value, Space::User))
    }

    /// All six are saved at once, so that most calls share the handler that does it.
    fn syscall_register(&mut self, call: &Syscall, register: u8) -> Result<Expr> {
        let all = |entry: &mut Lowerer<'_>| {
            let mask = entry.builder.site_constant(if call.id.is_compat {
                u32::MAX.into()
            } else {
                u64::MAX
            });
            let word =
                |at| (64, Location::Word(in_record(SyscallRecord::ARGUMENTS + 8 * at) & &mask));
            let words = Location::Pieces((0..REGISTERS).map(word).collect());
            Ok(Operand::new(Type::integer(64, false).array(Some(REGISTERS)), words, Space::User))
        };
        let registers = match self.spot.kind {
            SiteKind::Return => self.at_entry("the arguments", all)?,
            _ => all(self)?,
        };
        Ok(registers.location.bits(64 * u64::from(register), 64))
    }

    /// The file that the descriptor in a register stood for when the call began.
    pub(in crate::values) fn file_at_entry(&mut self, register: u8) -> Result<Option<Operand>> {
        if self.ending_syscall().is_none() || self.opened.is_some() {
            return Ok(None);
        }
        let descriptor =
            in_record(SyscallRecord::ARGUMENTS + 8 * u64::from(register)).extend(32, false);
        let name = format!("descriptor {register}");
        self.at_entry(&name, |entry| entry.file_of_descriptor(descriptor)).map(Some)
    }

    fn of_memory_map(&self, member: &str) -> Result<Expr> {
        self.kernel_task()?.reach("mm")?.number_at(member)
    }

    /// After an exec that succeeded, the arguments are on the new program's stack, behind their count.
    fn argv(&mut self, given: Expr) -> Result<Operand> {
        if let Some(known) = &self.argv {
            return Ok(known.list.clone());
        }
        let most = self.around.limits.max_array + 1;
        let (pointers, [start, width, count, turn, pointer]) =
            (self.builder.buffer(8 * most), self.builder.locals());
        let (address, is_compat) = (start + turn * width, self.in_compat_syscall()?);
        let load = |width| Expr::load(Space::User, width, address.clone());
        let body = vec![
            pointer.set(width.equals(4).select(load(Width::W32), load(Width::W64))),
            Stmt::when(pointer.equals(0), vec![Stmt::Break]),
            Stmt::Poke(pointers.indexed(0, turn * 8), Width::W64, pointer.into()),
            count.set(turn + 1),
        ];
        let turns = start.equals(0).select(Expr::Const(0), Expr::Const(most.into()));
        let fill = vec![
            width.set(is_compat.select(Expr::Const(4), Expr::Const(8))),
            start.set(result().select(given, self.of_memory_map("start_stack")? + width)),
            Stmt::Loop { counter: turn, count: turns, limit: most, is_elastic: false, body },
        ];
        // The handler fills the list once, before all else, since each of its strings refers to it.
        self.prologue.extend([
            Stmt::Clear(pointers.buffer),
            count.set(0),
            Stmt::or_else(fill, vec![count.set(u64::MAX)]),
        ]);
        let count = count.equals(u64::MAX).select(Expr::Absent(Status::Fault), count.into());
        let on_stack = Expr::load(Space::User, Width::W32, self.of_memory_map("start_stack")?);
        let counted =
            (&count).below(u64::from(most)).select(count.clone(), Expr::Absent(Status::Truncated));
        let length = result().select(counted, on_stack);
        // An element is absent whenever the count is.
        let location = Location::Buffer(pointers, vec![pointer.set(count.clone())]);
        let list =
            Operand::new(Type::char().pointer().array(Some(most.into())), location, Space::User)
                .in_form(Form::Slice(count));
        self.argv = Some(Argv { list: list.clone(), length });
        Ok(list)
    }

    /// The length of a slice that shows `count` elements. Only an exec's `argv` can have more.
    pub(in crate::values) fn whole_length(&self, count: &Expr) -> Expr {
        let is_own = |argv: &&Argv| matches!(&argv.list.form, Form::Slice(own) if own == count);
        self.argv.as_ref().filter(is_own).map_or(count, |argv| &argv.length).clone()
    }

    /// The socket address in the header that `sendmsg` or `recvmsg` is given.
    fn message_address(&mut self, call: &Syscall) -> Result<Operand> {
        let pointer = if call.id.is_compat { Width::W32 } else { Width::W64 };
        let read_size = |site: &mut Lowerer<'_>| {
            let header = site.syscall_register(call, 1)?;
            let size = Expr::load(Space::User, Width::W32, header + u64::from(pointer.bytes()));
            Ok(Operand::computed(Type::integer(32, false), size, Space::User))
        };
        let mut size = read_size(self)?.number()?.value;
        if call.name == "recvmsg" {
            size = self.received_size(size, read_size)?;
        }
        let address = Expr::load(Space::User, pointer, self.syscall_register(call, 1)?);
        Ok(Operand::computed(Type::void().pointer(), address, Space::User)
            .in_form(Form::SocketAddress(size)))
    }

    /// The kernel writes an address's whole `size` over that of the room for it.
    fn received_size(
        &mut self,
        size: Expr,
        read_room: impl FnOnce(&mut Lowerer<'_>) -> Result<Operand>,
    ) -> Result<Expr> {
        let room = self.at_entry("room for the address", read_room)?.number()?.value;
        Ok(is_errno(result()).select(Expr::Absent(Status::Undefined), size.capped_at(room)))
    }

    pub(in crate::values) fn syscall_result(&self, call: &Syscall) -> Operand {
        let value = if call.returns() { result() } else { Expr::Absent(Status::Undefined) };
        let style = match RETURN_ADDRESSES.contains(&call.name) {
            true => Meaning::Address.into(),
            false => Style::Errno,
        };
        Operand::computed(Type::integer(64, true), value, Space::User).in_form(Form::Styled(style))
    }

    pub(in crate::values) fn syscall_failed(&self, call: &Syscall) -> Operand {
        let failed = if call.returns() { is_errno(result()) } else { Expr::Const(0) };
        Operand::computed(Type::bool(), failed, Space::User)
    }

    /// Whether the running task is in a system call of the 32-bit ABI.
    pub(in crate::values) fn in_compat_syscall(&self) -> Result<Expr> {
        let (member, bit) = self.arch().compat_call_flag();
        let task = self.kernel_task()?;
        Ok((task.number_at(member)? & u64::from(bit)).truth())
    }

    /// `syscall_name()`. Unless the ABI is given, it is that of the call that the running task is
    /// in, as far as the back end can tell.
    pub(in crate::values) fn syscall_name(
        &mut self,
        number: Expr,
        is_compat: Option<Expr>,
    ) -> Value {
        let is_in_kernel = !self.spot.is_in_user_space()
            && !matches!(self.spot.kind, SiteKind::Begin | SiteKind::End | SiteKind::Interval);
        let is_compat = is_compat.or_else(|| {
            let (flag, local) =
                (is_in_kernel.then(|| self.in_compat_syscall().ok())??, self.builder.local());
            let (what, body, absent) =
                (Stmt::OPTIONAL.into(), vec![local.set(flag)], vec![local.set(0)]);
            Some(Expr::from(local).after(vec![Stmt::Try { what, body, status: None, absent }]))
        });
        let mark = is_compat
            .map_or(Expr::Const(0), |it| it.select(Rendering::COMPAT_CALL.into(), 0.into()));
        Value::Word(Ty::rendered(Rendering::SyscallName), number | mark)
    }
}
