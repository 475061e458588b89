//! The functions that give a value.

use std::net::IpAddr;

use probe_common::arch::Register;
use probe_common::plan::{BinaryOp, Context, Expr, Side, Space, Stmt, UnaryOp, Width};
use probe_common::record::Shape;
use probe_common::script::Rendering;

use super::Handler;
use super::types::Ty;
use super::value::{Value, write_symbol};
use crate::debuginfo::location::Location;
use crate::debuginfo::types::Type;
use crate::error::{Error, Result};
use crate::script::ast::{self, ExprKind};
use crate::site_info::SiteKind;
use crate::values::{Operand, copy_into, string_into};

/// Each function, with how it is called.
const USAGES: [&str; 38] = [
    "printf(FORMAT, ...)",
    "errorf(FORMAT, ...)",
    "warnf(FORMAT, ...)",
    "print(VALUE) or print(@map[, TOP[, DIV]])",
    "clear(@map)",
    "zero(@map)",
    "delete(@map, KEY)",
    "has_key(@map, KEY)",
    "len(@map)",
    "exit([STATUS])",
    "time([FORMAT])",
    "cat(PATH, ...)",
    "join(ARGV[, SEPARATOR])",
    "str(ADDRESS[, LENGTH])",
    "buf(ADDRESS[, LENGTH])",
    "strlen(STRING)",
    "strncmp(A, B, LENGTH)",
    "strcontains(STRING, PART)",
    "strerror(NUMBER)",
    "strftime(FORMAT, NSECS)",
    "syscall_name(NUMBER)",
    "signal_name(NUMBER)",
    "cgroup_path(ID)",
    "cgroupid(PATH)",
    "ntop([FAMILY, ]ADDRESS)",
    "pton(TEXT)",
    "macaddr(ADDRESS)",
    "bswap(INTEGER)",
    "ksym(ADDRESS)",
    "usym(ADDRESS)",
    "kaddr(NAME)",
    "uaddr(NAME)",
    "kptr(ADDRESS)",
    "uptr(ADDRESS)",
    "reg(NAME)",
    "path(POINTER)",
    "entry(VALUE)",
    "nsecs()",
];

fn rendered(rendering: Rendering) -> Ty {
    Ty::Shown(Shape::Rendered(rendering))
}

impl Handler<'_> {
    pub(super) fn call(&mut self, name: &str, arguments: &[ast::Expr]) -> Result<Value> {
        if let Some(steps) = self.action(name, arguments)? {
            return Ok(Value::Nothing(steps));
        }
        let looked_up = |handler: &mut Self, rendering, number| {
            Ok(Value::Word(rendered(rendering), handler.integer(number)?.1))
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
            ("zero", Some(ExprKind::Map { name, key: None }), [_]) => self.zero_map(name),
            ("str", _, [address]) => self.string_at(address, None),
            ("str", _, [address, length]) => self.string_at(address, Some(length)),
            ("buf", _, [address]) => self.buffer_at(address, None),
            ("buf", _, [address, length]) => self.buffer_at(address, Some(length)),
            ("strlen", _, [text]) => self
                .string(text)
                .and_then(|text| Ok(Value::Word(Ty::U64, self.lowerer.string_length(&text)?))),
            ("strncmp", _, [a, b, length]) => {
                let length = u64::try_from(self.constant(length)?)
                    .map_err(|_| Error::request("the length must not be negative"))?;
                let (a, b) = (self.string(a)?, self.string(b)?);
                let (a, b) = (first_characters(&a, length)?, first_characters(&b, length)?);
                Ok(Value::Word(
                    Ty::U64,
                    if length == 0 {
                        Expr::Const(0)
                    } else {
                        self.lowerer.texts_equal(&a, &b)?.is_zero()
                    },
                ))
            }
            ("strcontains", _, [text, part]) => {
                let (text, part) = (self.string(text)?, self.string(part)?);
                self.lowerer.string_contains(&text, &part).map(Value::boolean)
            }
            ("strerror", _, [number]) => looked_up(self, Rendering::ErrorText, number),
            ("syscall_name", _, [number]) => looked_up(self, Rendering::SyscallName, number),
            ("signal_name", _, [number]) => looked_up(self, Rendering::SignalName, number),
            ("cgroup_path", _, [id] | [id, _]) => looked_up(self, Rendering::CgroupPath, id),
            ("strftime", _, [format, time]) => self
                .literal(format)
                .and_then(|format| looked_up(self, Rendering::Time { format }, time)),
            ("cgroupid", _, [path]) => {
                let path = self.literal(path)?;
                let folder = std::fs::metadata(&path).map_err(|cause| {
                    Error::request(format!("can't find the cgroup {path}: {cause}"))
                })?;
                Ok(Value::Word(Ty::U64, Expr::Const(std::os::unix::fs::MetadataExt::ino(&folder))))
            }
            ("ntop", _, [address]) => self.inet(None, address),
            ("ntop", _, [family, address]) => self.inet(Some(family), address),
            ("pton", _, [text]) => {
                let bytes = match self
                    .literal(text)?
                    .parse()
                    .map_err(|_| Error::request("this is no IP address"))?
                {
                    IpAddr::V4(address) => address.octets().to_vec(),
                    IpAddr::V6(address) => address.octets().to_vec(),
                };
                Ok(Value::Object(Operand::new(
                    Type::integer(8, false).array(Some(bytes.len() as u64)),
                    Location::Constant(bytes.into()),
                    self.lowerer.pointer_space(),
                )))
            }
            ("macaddr", _, [address]) => Ok(Value::Word(
                rendered(Rendering::MacAddress),
                self.bytes_at(address)?.0.bits(0, 48),
            )),
            ("bswap", _, [number]) => {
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
            ("uaddr", _, [symbol]) => self.literal(symbol).and_then(|symbol| {
                match self.lowerer.name(&symbol).map_err(Error::unmarked)?.address()? {
                    address
                        if address.element_type().is_some_and(|target| target.size().is_some())
                            && !matches!(
                                address.dereference()?.ty.kind(),
                                crate::debuginfo::types::Kind::Opaque { .. }
                            ) =>
                    {
                        Value::of(address)
                    }
                    untyped => Ok(Value::Word(Ty::U64, untyped.number()?.value)),
                }
            }),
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
            ("path", _, [pointer] | [pointer, _]) => self.path(pointer),
            ("kstack" | "ustack", ..) => {
                if !arguments.is_empty() {
                    self.inference
                        .notes
                        .insert(format!("{name}() always gives the whole stack, in one format"));
                }
                Ok(self.stack(if name == "kstack" { Side::Kernel } else { Side::User }))
            }
            ("nsecs", Some(ExprKind::Name(clock)), [_])
                if clock == "monotonic" || clock == "boot" =>
            {
                Ok(Value::Word(Ty::U64, Expr::Context(Context::Time)))
            }
            _ => arguments
                .is_empty()
                .then(|| self.builtin(name))
                .transpose()?
                .flatten()
                .ok_or_else(|| unknown(name)),
        }
    }

    /// The bytes of an array or a struct, or those that an address leads to; and their size, if it is known.
    fn bytes_at(&mut self, expr: &ast::Expr) -> Result<(Location, Option<u64>, Space)> {
        let value = self.value(expr)?;
        if self.type_of(&value).is_ok_and(|ty| ty.is_number()) {
            let (ty, address) = self.number(value)?;
            let space = self.address_space(&ty);
            return Ok((Location::memory(space, address.unary(UnaryOp::NonNull)), None, space));
        }
        self.operand(value).map(|operand| (operand.location, operand.ty.size(), operand.space))
    }

    fn string_at(&mut self, address: &ast::Expr, length: Option<&ast::Expr>) -> Result<Value> {
        let max = u64::from(self.lowerer.around.limits.max_string);
        let ((location, size, space), length) =
            (self.bytes_at(address)?, length.map(|length| self.integer(length)).transpose()?);
        let room = size.unwrap_or(max).min(max);
        let text = |len| Operand::new(Type::char().array(Some(len)), location.clone(), space);
        Ok(match length.map(|(_, length)| length) {
            None => Value::Object(text(room)),
            Some(Expr::Const(0)) => Value::Object(Operand::text(b"", space)),
            Some(Expr::Const(known)) => Value::Object(text(known.min(room))),
            Some(length) => {
                // Cut in a copy first, so that only zeros follow it.
                let ty = Ty::Text(room as u32 + 1);
                let (draft, mut fill) = (self.lowerer.builder.buffer(ty.size()), Vec::new());
                let length = self.lowerer.builder.keep(length, &mut fill);
                match location {
                    Location::Memory(space, address) => {
                        fill.extend([
                            Stmt::Clear(draft.buffer),
                            Stmt::Read {
                                to: draft.part(0, room as u32),
                                space,
                                address,
                                length: Some(length),
                            },
                        ]);
                    }
                    _ => {
                        fill.extend(string_into(
                            &text(room),
                            draft.part(0, room as u32 + 1),
                            None,
                        )?);
                        let cut =
                            Stmt::Poke(draft.indexed(0, length.clone()), Width::W8, Expr::Const(0));
                        fill.push(Stmt::when(
                            length.with_const(BinaryOp::Lt { signed: false }, room),
                            vec![cut],
                        ));
                    }
                }
                let (at, has_ended) = (self.lowerer.builder.local(), self.lowerer.builder.local());
                let place = draft.indexed(0, Expr::Local(at));
                let step = Stmt::If {
                    condition: Expr::Local(has_ended),
                    then: vec![Stmt::Poke(place.clone(), Width::W8, Expr::Const(0))],
                    otherwise: vec![Stmt::Set(has_ended, Expr::Peek(place, Width::W8).is_zero())],
                };
                fill.extend([
                    Stmt::Set(has_ended, Expr::Const(0)),
                    Stmt::Loop {
                        counter: at,
                        count: Expr::Const(draft.len.into()),
                        limit: draft.len,
                        body: vec![step],
                    },
                ]);
                Value::Stored(ty, draft, fill)
            }
        })
    }

    fn buffer_at(&mut self, address: &ast::Expr, length: Option<&ast::Expr>) -> Result<Value> {
        let (location, size, _) = self.bytes_at(address)?;
        let length = length
            .map(|length| self.integer(length))
            .transpose()?
            .map(|(_, length)| length)
            .or(size.map(Expr::Const));
        let length = length.ok_or_else(|| Error::request("buf() needs a length for an address"))?;
        let room = length
            .as_const()
            .unwrap_or(u64::MAX)
            .min(size.unwrap_or(u64::MAX))
            .min(self.lowerer.around.limits.max_string.into()) as u32;
        let ty = rendered(Rendering::Buffer { size: room });
        let span = self.lowerer.builder.buffer(ty.size());
        let mut fill = vec![Stmt::Clear(span.buffer)];
        let length = self.lowerer.builder.keep(length, &mut fill);
        let length = length
            .clone()
            .with_const(BinaryOp::Lt { signed: false }, room.into())
            .select(length, Expr::Const(room.into()));
        fill.push(span.poke(0, Width::W64, length.clone()));
        fill.extend(match location {
            Location::Memory(space, address) if room > 0 => {
                vec![Stmt::Read { to: span.part(8, room), space, address, length: Some(length) }]
            }
            other => copy_into(&other, span.part(8, room)),
        });
        Ok(Value::Stored(ty, span, fill))
    }

    fn inet(&mut self, family: Option<&ast::Expr>, address: &ast::Expr) -> Result<Value> {
        let value = self.value(address)?;
        let operand = self.operand(value)?;
        let own = if operand.number().is_ok() && operand.element_type().is_none() {
            Some(4)
        } else {
            operand.ty.size().filter(|size| [4, 16].contains(size))
        };
        let own = own.ok_or_else(|| {
            Error::request(format!(
                "an IP address is an integer, or 4 or 16 bytes, and not a `{}`",
                operand.ty
            ))
        })?;
        let size = match family {
            Some(family) if own == 16 => self
                .integer(family)?
                .1
                .with_const(BinaryOp::Eq, libc::AF_INET as u64)
                .select(Expr::Const(4), Expr::Const(16)),
            _ => Expr::Const(own),
        };
        let ty = rendered(Rendering::Inet);
        let span = self.lowerer.builder.buffer(ty.size());
        Ok(Value::Stored(
            ty,
            span,
            [
                vec![Stmt::Clear(span.buffer), span.poke(0, Width::W64, size)],
                copy_into(&operand.location, span.part(8, own as u32)),
            ]
            .concat(),
        ))
    }

    /// At a return, a value as it was at the entry.
    fn at_entry(&mut self, inner: &ast::Expr) -> Result<Value> {
        if self.lowerer.spot.kind != SiteKind::Return {
            return Err(
                Error::request("entry() is for a return").hint("use kretprobe, uretprobe or fexit")
            );
        }
        let (program, site, id, inference) =
            (self.program, self.site, self.id, &mut *self.inference);
        let saved = self.lowerer.at_entry(&format!("{:?}", inner.mark.range), |entry| {
            let mut lowerer = crate::values::Lowerer::new(entry.around, entry.spot, entry.plan);
            lowerer.builder = std::mem::take(&mut entry.builder);
            let mut handler = Handler {
                lowerer,
                program,
                inference,
                site,
                id,
                variables: Vec::new(),
                declared: u32::MAX / 2,
                loop_depth: 0,
            };
            let operand = handler.value(inner).and_then(|value| handler.operand(value));
            let operand = operand.and_then(|operand| {
                if operand.is_string() && operand.ty.size() != Some(8) {
                    handler.lowerer.string_copy(&operand)
                } else {
                    Ok(operand)
                }
            });
            entry.builder = handler.lowerer.builder;
            operand
        })?;
        Value::of(saved)
    }
}

/// A string cut to so many characters.
fn first_characters(text: &Operand, length: u64) -> Result<Operand> {
    Ok(match crate::values::literal(text) {
        Some(known) => Operand::text(&known[..known.len().min(length as usize)], text.space),
        None if matches!(text.ty.kind(), crate::debuginfo::types::Kind::Array { .. }) => Operand {
            ty: Type::char().array(Some(length.min(text.ty.size().unwrap_or(length)))),
            ..text.clone()
        },
        None => {
            Operand::new(Type::char().array(Some(length)), text.dereference()?.location, text.space)
        }
    })
}

fn unknown(name: &str) -> Error {
    let function = |usage: &'static str| usage.split('(').next().unwrap_or(usage);
    match name {
        "system" | "signal" | "signal_thread" | "override" => {
            Error::request(format!("{name}() changes the system, and bprobe only looks"))
        }
        _ if super::maps::figure_of(name).is_some() => {
            Error::request(format!("{name}() can only be assigned to a map"))
                .hint(format!("write `@name = {name}(...)`"))
        }
        _ => match USAGES.into_iter().find(|usage| function(usage) == name) {
            Some(usage) => Error::request(format!("{name}() doesn't take these arguments"))
                .hint(format!("write {usage}")),
            None => Error::request(format!("there is no function or macro `{name}`")).suggest(
                name,
                USAGES.map(function).into_iter().chain(["count", "sum", "hist", "lhist", "stats"]),
            ),
        },
    }
}
