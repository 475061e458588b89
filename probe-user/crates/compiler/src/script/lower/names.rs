//! What a bare name means in a script.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Tag;
use probe_common::plan::{BinaryOp, Context, Expr, Side, Space, Width};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::Handler;
use crate::script::ast::{AttachPoint, CodeProvider};
use crate::values::{CONTEXT_WORDS, Operand, Ty, Value, site_text_room, source_part};

/// The builtins that scripts have beyond the context that they share with `attach`.
const OWN_WORDS: [&str; 8] =
    ["elapsed", "cpid", "probe", "probetype", "kstack", "ustack", "retval", "args"];

impl Handler<'_> {
    pub(super) fn name(&mut self, name: &str) -> Result<Value> {
        if let Some(builtin) = self.builtin(name)? {
            if !matches!(self.lowerer.spot.kind, SiteKind::Tracepoint | SiteKind::Marker)
                && self.lowerer.visible().iter().any(|visible| visible.name == name)
            {
                self.inference.notes.insert(format!(
                    "`{name}` is the builtin; `args.{name}` is the variable of that name"
                ));
            }
            return Ok(builtin);
        }
        if let Some((value, ty)) = self.program.definitions.enumerator(name) {
            let (value, space) = (value.cast_unsigned().into(), self.lowerer.pointer_space());
            return Ok(Value::Object(Operand::computed(ty.clone(), value, space)));
        }
        // bpftrace's own library spells the builtins so.
        if let Some(name) = name.strip_prefix("__builtin_")
            && let Some(value) = self.any_builtin(name)?
        {
            return Ok(value);
        }
        let suggest =
            |error: Error| error.unmarked().suggest(name, CONTEXT_WORDS.iter().chain(&OWN_WORDS));
        let operand = match name {
            "failed" if !self.lowerer.has_variable_called_failed() => self.lowerer.failed()?,
            "cputime" if !self.lowerer.has_variable(name) => self.lowerer.context(name)?,
            // `file`, `line` and `container` are common names in the traced source, which has the first claim.
            _ => match (self.lowerer.source_name(name), source_part(name)) {
                (Err(_), Some(part)) => return self.lowerer.source_place(part),
                (Err(_), None) if let Some(value) = self.lowerer.container_name(name) => {
                    return Ok(value);
                }
                (Err(_), None) if let Some(value) = self.any_builtin(name)? => return Ok(value),
                (operand, _) => operand.map_err(suggest)?,
            },
        };
        match Value::read(operand.clone())? {
            // Constants mix with any integer, as literals do.
            Value::Word(Ty::Int { .. }, Expr::Const(known)) if known.cast_signed() >= 0 => {
                Ok(Value::Word(Ty::Literal, Expr::Const(known)))
            }
            _ => Ok(Value::Object(operand)),
        }
    }

    /// Also the builtins whose bare names yield to those of the traced source.
    pub(super) fn any_builtin(&mut self, name: &str) -> Result<Option<Value>> {
        Ok(Some(match name {
            "config" => self.settings(),
            "has_cpid" => {
                Value::boolean(u64::from(self.program.options.command_pid.is_some()).into())
            }
            "default_str_length" => {
                Value::Word(Ty::Literal, u64::from(self.program.max_string).into())
            }
            "dw_ustack" => self.stack(Side::User, &[])?,
            _ if let Some(value) = self.builtin(name)? => value,
            _ => return self.lowerer.bare_builtin(name),
        }))
    }

    fn builtin(&mut self, name: &str) -> Result<Option<Value>> {
        let unsigned = |bits, value| Value::Word(Ty::Int { bits, signed: false }, value);
        Ok(Some(match name {
            "elapsed" => unsigned(
                64,
                Expr::Context(Context::Time)
                    .with_const(BinaryOp::Sub, self.program.options.started),
            ),
            "cpid" => {
                let pid = self.program.options.command_pid.ok_or_else(|| {
                    Error::request("`cpid` needs a COMMAND").hint("add `-- COMMAND`")
                })?;
                unsigned(32, Expr::Const(pid.into()))
            }
            "probe" => {
                let probe = &self.site.spot.probe;
                let ty = Ty::Text(site_text_room(probe));
                let range = self.lowerer.builder.buffer(ty.size());
                Value::Stored(ty, range, self.lowerer.write_site_text(probe, range))
            }
            "probetype" => {
                let kind = self.site.attach_point.kind();
                Value::Object(Operand::text(kind.as_bytes(), self.lowerer.pointer_space()))
            }
            "kstack" => self.stack(Side::Kernel, &[])?,
            "ustack" => self.stack(Side::User, &[])?,
            "ctx" if let AttachPoint::Iterator { name } = self.site.attach_point => {
                Value::Object(self.iterator_context(name)?)
            }
            "retval" if self.lowerer.spot.kind != SiteKind::Return => {
                return Err(Error::request("`retval` is known only at a return")
                    .hint("use kretprobe, uretprobe or fexit"));
            }
            "retval"
                if matches!(
                    self.site.attach_point,
                    AttachPoint::Code { provider: CodeProvider::Fexit, .. }
                        | AttachPoint::Syscall { .. }
                ) =>
            {
                Value::Object(self.lowerer.result()?)
            }
            "retval" => unsigned(64, Expr::Register(self.lowerer.arch().result_register())),
            "args" => self.all_arguments()?,
            _ => match name.strip_prefix("arg").and_then(|number| number.parse::<u8>().ok()) {
                Some(position) => self.positional_argument(position)?,
                None => return self.lowerer.context_word(name),
            },
        }))
    }

    /// The parameters, as a record.
    fn all_arguments(&mut self) -> Result<Value> {
        let visible = self.lowerer.visible();
        let mut fields = Vec::new();
        for parameter in visible.iter().filter(|it| it.parameter.is_some()) {
            let place = Value::Object(self.lowerer.read(parameter)?);
            fields.push((parameter.name.as_str(), self.lowerer.rvalue(place)?));
        }
        if fields.is_empty() {
            return Err(Error::request(format!("{} has no named arguments", self.site.spot.probe))
                .hint("`arg0`, `arg1` and so on need no debug info"));
        }
        Ok(Value::record(fields))
    }

    fn iterator_context(&self, name: &str) -> Result<Operand> {
        let ty = self.lowerer.kernel_type(Some(Tag::Struct), &format!("bpf_iter__{name}"));
        let ty =
            ty.ok_or_else(|| Error::request(format!("this kernel has no iterator `{name}`")))?;
        Ok(Operand::new(ty, Location::memory(Space::Record, 0.into()), Space::Either))
    }

    pub(super) fn named_argument(&mut self, name: &str) -> Result<Operand> {
        let visible = self.lowerer.visible();
        match visible.iter().find(|visible| visible.name == name) {
            Some(found) => self.lowerer.read(found),
            None => {
                let names = || visible.iter().map(|visible| visible.name.as_str());
                let error =
                    Error::request(format!("{} has no argument `{name}`", self.site.spot.probe))
                        .suggest(name, names());
                Err(match &self.site.spot.code {
                    _ if !visible.is_empty() => error.hint(format!(
                        "it has: {}",
                        names().take(20).collect::<Vec<_>>().join(", ")
                    )),
                    Some(code) => code.binary.explain_missing_dwarf(
                        error.hint("`arg0`, `arg1` and so on need no debug info"),
                    ),
                    None => error,
                })
            }
        }
    }

    /// `argN` is a register, as scripts expect; where the compiler has moved the parameters, the parameter.
    fn positional_argument(&mut self, position: u8) -> Result<Value> {
        let raw = |value| Ok(Value::Word(Ty::U64, value));
        let spot = self.lowerer.spot;
        match (self.site.attach_point, &spot.code) {
            (AttachPoint::RawTracepoint { .. }, _) => {
                return raw(Expr::load(
                    Space::Record,
                    Width::W64,
                    Expr::Const(u64::from(position) * 8),
                ));
            }
            (AttachPoint::Code { .. }, Some(code))
                if spot.kind != SiteKind::Return
                    && code.is_first_instruction()
                    && !code.is_inlined()
                    && !code.binary.is_go_at(code.address()) =>
            {
                let is_moved =
                    code.scope.is_some() && code.symbol.is_some_and(|symbol| symbol.is_clone());
                if let Some(register) = code
                    .binary
                    .arch()
                    .argument_registers()
                    .get(usize::from(position))
                    .filter(|_| !is_moved)
                {
                    return raw(Expr::Register(*register));
                }
            }
            (
                AttachPoint::Code { .. } | AttachPoint::Marker { .. } | AttachPoint::Syscall { .. },
                _,
            ) => {}
            _ => {
                return Err(Error::request("this probe has no numbered arguments")
                    .hint("a tracepoint's fields are `args.NAME`"));
            }
        }
        let argument = Value::Object(self.lowerer.numbered_argument(usize::from(position) + 1)?);
        if spot.kind == SiteKind::Marker || spot.code.is_none() {
            Ok(argument)
        } else {
            raw(self.lowerer.number(argument)?.1)
        }
    }
}
