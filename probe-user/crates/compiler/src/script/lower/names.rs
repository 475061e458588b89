//! What a bare name means in a script.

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
            if self.lowerer.spot.kind != SiteKind::Tracepoint
                && self.lowerer.visible().iter().any(|visible| visible.name == name)
            {
                self.inference.notes.insert(format!(
                    "`{name}` is the builtin; `args.{name}` is the variable of that name"
                ));
            }
            return Ok(builtin);
        }
        if let Some(value) = self.program.definitions.enumerator(name) {
            return Ok(Value::Word(
                if value < 0 { Ty::I64 } else { Ty::Literal },
                Expr::Const(value.cast_unsigned()),
            ));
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
                (operand, _) => operand.map_err(suggest)?,
            },
        };
        match Value::read(operand.clone())? {
            // Constants and enumerators mix with any integer, as literals do.
            Value::Word(Ty::Int { .. } | Ty::Enum { .. }, Expr::Const(known))
                if known.cast_signed() >= 0 =>
            {
                Ok(Value::Word(Ty::Literal, Expr::Const(known)))
            }
            _ => Ok(Value::Object(operand)),
        }
    }

    pub(super) fn builtin(&mut self, name: &str) -> Result<Option<Value>> {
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
            "kstack" => self.stack(Side::Kernel),
            "ustack" => self.stack(Side::User),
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
            "args" => {
                return Err(Error::request("`args` needs a member, as in `args.fd`")
                    .hint("`bprobe vars POINT` lists them"));
            }
            _ => match name.strip_prefix("arg").and_then(|number| number.parse::<u8>().ok()) {
                Some(position) => self.positional_argument(position)?,
                None => return self.lowerer.context_word(name),
            },
        }))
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
