//! The functions that give a value: which call means what.

use std::os::unix::fs::MetadataExt;

use probe_binary::types::{Kind, Type};
use probe_common::arch::Register;
use probe_common::plan::{Expr, Side, Space, Stmt, UnaryOp, Width};
use probe_common::record::Shape;
use probe_common::script::Rendering;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::Handler;
use super::statements::Loops;
use super::types::Ty;
use super::usage::bad_call;
use super::value::{Value, write_symbol};
use crate::lang::glob::Glob;
use crate::script::ast::{self, ExprKind};
use crate::values::{Lowerer, literal};

impl Handler<'_> {
    pub(super) fn call(&mut self, name: &str, arguments: &[ast::Expr]) -> Result<Value> {
        if let Some(steps) = self.action(name, arguments)? {
            return Ok(Value::Nothing(steps));
        }
        let looked_up = |handler: &mut Self, rendering, number| {
            Ok(Value::Word(Ty::rendered(rendering), handler.integer(number)?.1))
        };
        let first = arguments.first().map(|first| &first.kind);
        match (name, first, arguments) {
            ("delete", Some(ExprKind::Map { name, key }), [_]) => self.delete(name, key.as_deref()),
            ("delete", Some(ExprKind::Map { name, key: None }), [_, key]) => {
                self.delete(name, Some(key))
            }
            ("has_key", Some(ExprKind::Map { name, key: None }), [_, key]) => {
                self.has_key(name, Some(key))
            }
            ("len", Some(ExprKind::Map { name, key: None }), [_]) => self.map_length(name),
            ("len", _, [_]) => Err(Error::request("bprobe supports len() only for a whole map")
                .hint("write len(@map), or strlen() for a string")),
            ("assert", _, [condition, message]) => self.assertion(condition, message),
            ("str", _, [address]) => self.string_at(address, None),
            ("str", _, [address, length]) => self.string_at(address, Some(length)),
            ("buf", _, [address]) => self.buffer_at(address, None),
            ("buf", _, [address, length]) => self.buffer_at(address, Some(length)),
            ("strlen", _, [text]) => self.length_of_string(text),
            ("strncmp", _, [a, b, length]) => self.compare_starts(a, b, length),
            ("strcontains", _, [text, part]) => {
                let (text, part) = (self.string(text)?, self.string(part)?);
                if literal(&part).is_none() {
                    return Err(Error::request("strcontains() looks only for a string in quotes")
                        .hint("`==` and strncmp() compare any two strings"));
                }
                self.lowerer.string_contains(&text, &part).map(Value::boolean)
            }
            ("strerror", _, [number]) => looked_up(self, Rendering::ErrorText, number),
            ("syscall_name", _, [number]) => looked_up(self, Rendering::SyscallName, number),
            ("signal_name", _, [number]) => looked_up(self, Rendering::SignalName, number),
            ("cgroup_path", _, [id]) => looked_up(self, Rendering::CgroupPath, id),
            ("cgroup_path", _, [id, filter]) => {
                if !Glob::new(&self.literal(filter)?).matches("unified") {
                    let error =
                        Error::request("bprobe knows only the `unified` hierarchy of cgroups");
                    return Err(filter.mark.blame(error.hint("write cgroup_path(ID)")));
                }
                looked_up(self, Rendering::CgroupPath, id)
            }
            ("strftime", _, [format, time]) => self
                .format(format)
                .and_then(|format| looked_up(self, Rendering::Time { format }, time)),
            ("cgroupid", _, [path]) => {
                let path = self.literal(path)?;
                let folder = std::fs::metadata(&path).map_err(|cause| {
                    Error::request(format!("can't find the cgroup {path}: {cause}"))
                })?;
                Ok(Value::Word(Ty::U64, Expr::Const(folder.ino())))
            }
            ("ntop", _, [address]) => self.ip_address(None, address),
            ("ntop", _, [family, address]) => self.ip_address(Some(family), address),
            ("pton", _, [text]) => self.parsed_ip_address(text),
            ("macaddr", _, [address]) => self.mac_address(address),
            ("bswap", _, [number]) => self.swap_bytes(number),
            ("ksym" | "usym", _, [address]) => {
                let (ty, span) = (Ty::Shown(Shape::Symbol), self.lowerer.builder.buffer(16));
                Ok(Value::Stored(
                    ty,
                    span,
                    write_symbol(self.integer(address)?.1, name == "usym", span),
                ))
            }
            ("kaddr", _, [symbol]) => self
                .literal(symbol)
                .map(|symbol| Value::Word(Ty::U64, self.kernel_address(&symbol))),
            ("uaddr", _, [symbol]) => self.user_address(symbol),
            ("kptr" | "uptr", _, [address]) => {
                let (ty, address) = self.integer(address)?;
                let target = if let Ty::Pointer(target, _) = ty { target } else { Type::void() };
                Ok(Value::Word(
                    Ty::Pointer(target, if name == "kptr" { Space::Either } else { Space::User }),
                    address,
                ))
            }
            ("reg", _, [register]) => {
                let text = self.literal(register)?;
                let register = Register::from_name(&text).ok_or_else(|| {
                    Error::request(format!("there is no register `{text}`"))
                        .suggest(&text, Register::all().map(Register::name))
                })?;
                Ok(Value::Word(Ty::U64, Expr::Register(register)))
            }
            ("entry", _, [inner]) => self.at_entry(inner),
            ("path", _, [pointer]) => self.path(pointer, None),
            ("path", _, [pointer, length]) => self.path(pointer, Some(length)),
            ("kstack" | "ustack", ..) => {
                if !arguments.is_empty() {
                    self.inference
                        .notes
                        .insert(format!("{name}() always gives the whole stack, in one format"));
                }
                Ok(self.stack(if name == "kstack" { Side::Kernel } else { Side::User }))
            }
            (_, Some(ExprKind::Name(word)), [_]) => {
                self.builtin_variant(name, word)?.ok_or_else(|| bad_call(name))
            }
            _ => arguments
                .is_empty()
                .then(|| self.builtin(name))
                .transpose()?
                .flatten()
                .ok_or_else(|| bad_call(name)),
        }
    }

    /// Short for `if (!condition) { errorf(...); exit(1); }`.
    fn assertion(&mut self, condition: &ast::Expr, message: &ast::Expr) -> Result<Value> {
        let written = |kind| ast::Expr { kind, mark: message.mark.clone() };
        let format = written(ExprKind::String(b"assert failed: %s\n".into()));
        let holds = self.condition(condition)?;
        let complaint = self.call("errorf", &[format, message.clone()])?.effects();
        let end = self.call("exit", &[written(ExprKind::Integer(1))])?.effects();
        Ok(Value::Nothing(vec![Stmt::when(holds.is_zero(), [complaint, end].concat())]))
    }

    /// A literal is as wide as its value needs.
    fn swap_bytes(&mut self, number: &ast::Expr) -> Result<Value> {
        let (ty, value) = self.integer(number)?;
        let fitting = |known: u64| {
            Width::ALL
                .into_iter()
                .find(|width| known.checked_shr(width.bits().into()).unwrap_or(0) == 0)
        };
        let width = if let Ty::Int { bits, .. } = ty {
            Width::from_bytes((bits / 8).into())
        } else {
            value.as_const().and_then(fitting)
        }
        .unwrap_or(Width::W64);
        Ok(Value::Word(
            Ty::Int { bits: width.bits(), signed: false },
            value.unary(UnaryOp::SwapBytes(width)),
        ))
    }

    /// A pointer if the symbol's type is known, and a plain number if not.
    fn user_address(&mut self, symbol: &ast::Expr) -> Result<Value> {
        let symbol = self.literal(symbol)?;
        let address = self.lowerer.name(&symbol).map_err(Error::unmarked)?.address()?;
        let is_typed = address.element_type().is_some_and(|target| target.size().is_some())
            && !matches!(address.dereference()?.ty.kind(), Kind::Opaque { .. });
        if is_typed {
            Value::of(address)
        } else {
            Ok(Value::Word(Ty::U64, address.number()?.value))
        }
    }

    /// At a return, a value as it was at the entry.
    fn at_entry(&mut self, inner: &ast::Expr) -> Result<Value> {
        if self.lowerer.spot.kind != SiteKind::Return {
            return Err(
                Error::request("entry() is for a return").hint("use kretprobe, uretprobe or fexit")
            );
        }
        // Its place in the text would not do as a name: each call of a macro has the same.
        self.declared += 1;
        let name = format!("entry {}", self.declared);
        let (program, site, id, inference, declared) =
            (self.program, self.site, self.id, &mut *self.inference, &mut self.declared);
        let saved = self.lowerer.at_entry(&name, |entry| {
            let mut lowerer = Lowerer::new(entry.around, entry.spot, entry.plan);
            lowerer.builder = std::mem::take(&mut entry.builder);
            let mut handler = Handler {
                lowerer,
                program,
                inference,
                site,
                id,
                variables: Vec::new(),
                declared: *declared,
                loops: Loops::NONE,
            };
            let operand = handler.value(inner).and_then(|value| handler.operand(value));
            let operand = operand.and_then(|operand| {
                if operand.is_string() && operand.ty.size() != Some(8) {
                    handler.lowerer.string_copy(&operand)
                } else {
                    Ok(operand)
                }
            });
            *declared = handler.declared;
            entry.builder = handler.lowerer.builder;
            operand
        })?;
        Value::of(saved)
    }
}
