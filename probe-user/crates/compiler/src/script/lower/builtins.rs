//! What a bare name means in a script.

use probe_common::arch::Register;
use probe_common::plan::{Anchor, BinaryOp, Context, Expr, Side, Space, Width};
use probe_common::script::Rendering;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
use probe_host::sys::clock;
use rustix::time::DynamicClockId;

use super::Handler;
use super::types::Ty;
use super::value::{Value, site_text_room};
use crate::script::ast::{AttachPoint, CodeProvider};
use crate::values::Operand;

pub(super) const BUILTINS: [&str; 24] = [
    "pid",
    "tid",
    "uid",
    "gid",
    "cpu",
    "cgroup",
    "comm",
    "curtask",
    "nsecs",
    "elapsed",
    "rand",
    "ncpus",
    "cpid",
    "ppid",
    "pcomm",
    "username",
    "probe",
    "probetype",
    "func",
    "kstack",
    "ustack",
    "retval",
    "args",
    "jiffies",
];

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
        match Value::of(
            self.lowerer.name(name).map_err(|error| error.unmarked().suggest(name, BUILTINS))?,
        )? {
            // Constants and enumerators mix with any integer, as literals do.
            Value::Word(Ty::Int { .. } | Ty::Enum { .. }, Expr::Const(known))
                if known.cast_signed() >= 0 =>
            {
                Ok(Value::Word(Ty::Literal, Expr::Const(known)))
            }
            value => Ok(value),
        }
    }

    pub(super) fn builtin(&mut self, name: &str) -> Result<Option<Value>> {
        let unsigned = |bits, value| Value::Word(Ty::Int { bits, signed: false }, value);
        let context = |bits, context| unsigned(bits, Expr::Context(context));
        Ok(Some(match name {
            "pid" => context(32, Context::Pid),
            "tid" => context(32, Context::Tid),
            "uid" => context(64, Context::Uid),
            "gid" => context(64, Context::Gid),
            "cpu" => context(32, Context::Cpu),
            "cgroup" => context(64, Context::Cgroup),
            "rand" => context(32, Context::Random),
            "nsecs" => context(64, Context::Time),
            "elapsed" => unsigned(
                64,
                Expr::Context(Context::Time).with_const(BinaryOp::Sub, self.program.started),
            ),
            "ncpus" => unsigned(
                64,
                Expr::Const(aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u64)),
            ),
            "cpid" => {
                let pid = self.program.options.command_pid.ok_or_else(|| {
                    Error::request("`cpid` needs a COMMAND").hint("add `-- COMMAND`")
                })?;
                unsigned(32, Expr::Const(pid.into()))
            }
            "comm" => Value::of(self.lowerer.context("comm")?)?,
            "curtask" => Value::of(self.lowerer.context("task")?)?,
            "ppid" => self.of_task(&["real_parent", "tgid"])?,
            "pcomm" => self.of_task(&["real_parent", "group_leader", "comm"])?,
            "username" => {
                Value::Word(Ty::rendered(Rendering::UserName), Expr::Context(Context::Uid))
            }
            "jiffies" => Value::Word(
                Ty::U64,
                Expr::load(Space::Kernel, Width::W64, self.kernel_address("jiffies")),
            ),
            "probe" => {
                let probe = &self.site.spot.probe;
                let ty = Ty::Text(site_text_room(probe));
                let span = self.lowerer.builder.buffer(ty.size());
                Value::Stored(ty, span, self.write_site_text(probe, span))
            }
            "probetype" => {
                let kind = self.site.attach_point.kind();
                Value::Object(Operand::text(kind.as_bytes(), self.lowerer.pointer_space()))
            }
            "func" => {
                let function = self.site.spot.code.as_ref().and_then(|code| code.function_name());
                Value::Function(function.ok_or_else(|| {
                    Error::request("only a probe on code has a `func`")
                        .hint("`probe` names any probe")
                })?)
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
                ) =>
            {
                Value::of(self.lowerer.context("retval")?)?
            }
            "retval" => unsigned(64, Expr::Register(Register::Ax)),
            "args" => {
                return Err(Error::request("`args` needs a member, as in `args.fd`")
                    .hint("`bprobe vars POINT` lists them"));
            }
            _ => match name.strip_prefix("arg").and_then(|number| number.parse::<u8>().ok()) {
                Some(position) => self.positional_argument(position)?,
                None => return Ok(None),
            },
        }))
    }

    fn of_task(&mut self, members: &[&str]) -> Result<Value> {
        let mut reached = self.lowerer.context("task")?;
        for member in members {
            reached = self.lowerer.member(&reached, member, &(0..0)).map_err(Error::unmarked)?;
        }
        Value::of(reached)
    }

    /// A builtin with a word that picks its clock or its namespace, as in `pid(init)`.
    pub(super) fn builtin_variant(&mut self, name: &str, word: &str) -> Result<Option<Value>> {
        match (name, word) {
            ("nsecs", "monotonic") | ("pid" | "tid", "curr_ns") => self.builtin(name),
            ("nsecs", "boot") => Ok(Some(time_on(DynamicClockId::Boottime))),
            ("nsecs", "tai" | "sw_tai") => Ok(Some(time_on(DynamicClockId::Tai))),
            ("pid", "init") => self.of_task(&["tgid"]).map(Some),
            ("tid", "init") => self.of_task(&["pid"]).map(Some),
            _ => Ok(None),
        }
    }

    pub(super) fn kernel_address(&mut self, symbol: &str) -> Expr {
        Expr::Anchor(self.lowerer.plan.anchor(Anchor::Symbol(symbol.to_owned())))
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
                if let Some(register) =
                    Register::ARGUMENTS.get(usize::from(position)).filter(|_| !is_moved)
                {
                    return raw(Expr::Register(*register));
                }
            }
            (AttachPoint::Code { .. } | AttachPoint::Marker { .. }, _) => {}
            _ => {
                return Err(Error::request("this probe has no numbered arguments")
                    .hint("a tracepoint's fields are `args.NAME`"));
            }
        }
        let argument =
            Value::of(self.lowerer.context(&format!("arg{}", u16::from(position) + 1))?)?;
        if spot.kind == SiteKind::Marker { Ok(argument) } else { raw(self.number(argument)?.1) }
    }
}

/// The monotonic time, moved by as much as the clock is ahead of it now.
fn time_on(clock: DynamicClockId<'_>) -> Value {
    let lead = clock::lead_of(clock);
    Value::Word(
        Ty::U64,
        Expr::Context(Context::Time).with_const(BinaryOp::Add, lead.cast_unsigned()),
    )
}
