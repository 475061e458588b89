//! The context of a hit: the running task, the time, the arguments and the registers.

use std::collections::BTreeSet;

use crate::lang::unknown_register;
use probe_binary::debuginfo::dwarf::Global;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Tag, Type};
use probe_common::arch::Register;
use probe_common::plan::{Anchor, BinaryOp, Context, Expr, Space, Stmt, Width};
use probe_common::record::{SourcePart, Style};
use probe_common::script::Rendering;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result, counted};
use probe_host::sys::clock;
use rustix::time::DynamicClockId;

use super::{Form, Lowerer, Operand, Ty, Value, source_part};
use crate::lang::ast::{self, ExprKind};

/// In `attach`, these need no `$` where no site has a variable of the same name.
pub(crate) const BARE_WORDS: [&str; 12] = [
    "pid", "tid", "uid", "gid", "comm", "cpu", "cgroup", "task", "probe", "caller", "retval",
    "latency",
];

/// The context that both dialects know: `$NAME` in `attach`, and a bare NAME in a script.
pub(crate) const CONTEXT_WORDS: [&str; 16] = [
    "pid", "tid", "uid", "gid", "cpu", "cgroup", "rand", "nsecs", "ncpus", "comm", "curtask",
    "ppid", "pcomm", "username", "jiffies", "func",
];

impl Lowerer<'_> {
    /// The value of one of the [`CONTEXT_WORDS`].
    pub(crate) fn context_word(&mut self, word: &str) -> Result<Option<Value>> {
        // In a script every id is unsigned, and has the width that bpftrace gives it.
        let id = |context, signed_in_c, script_bits| {
            let (bits, signed) =
                if self.follows_c() { (32, signed_in_c) } else { (script_bits, false) };
            Value::Word(Ty::Int { bits, signed }, Expr::Context(context))
        };
        let wide = |value| Value::Word(Ty::U64, value);
        Ok(Some(match word {
            "pid" => id(Context::Pid, true, 32),
            "tid" => id(Context::Tid, true, 32),
            "uid" => id(Context::Uid, false, 64),
            "gid" => id(Context::Gid, false, 64),
            "cpu" => id(Context::Cpu, true, 32),
            "rand" => id(Context::Random, false, 32),
            "cgroup" => wide(Expr::Context(Context::Cgroup)),
            "nsecs" => wide(Expr::Context(Context::Time)),
            "ncpus" => {
                wide(Expr::Const(aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u64)))
            }
            "jiffies" => {
                wide(Expr::load(Space::Kernel, Width::W64, self.kernel_address("jiffies")))
            }
            "comm" => {
                let room = self.builder.buffer(16);
                let location = Location::Buffer(room, vec![Stmt::Comm(room)]);
                Value::Object(Operand::new(
                    Type::char().array(Some(16)),
                    location,
                    self.pointer_space(),
                ))
            }
            "curtask" => Value::Object(self.task()),
            "ppid" | "pcomm" => return self.bare_builtin(word),
            "username" => {
                Value::Word(Ty::rendered(Rendering::UserName), Expr::Context(Context::Uid))
            }
            "func" if self.spot.watched().is_some() || self.spot.fires_on_both_sides() => {
                self.source_place(SourcePart::Function)?
            }
            "func" => Value::Function(
                self.code().and_then(|code| code.function_name()).ok_or_else(|| {
                    Error::request("only a probe on code has a `func`")
                        .hint("`probe` names any probe")
                })?,
            ),
            _ => return Ok(None),
        }))
    }

    /// A word of the context as a call, perhaps with a clock or a namespace, as in `pid(init)`.
    pub(super) fn context_call(
        &mut self,
        word: &str,
        arguments: &[ast::Expr],
    ) -> Result<Option<Value>> {
        let variant = match arguments {
            [] => return self.context_word(word),
            [ast::Expr { kind: ExprKind::Name(variant), .. }] => variant.as_str(),
            _ => return Ok(None),
        };
        match (word, variant) {
            ("nsecs", "monotonic") | ("pid" | "tid", "curr_ns") => self.context_word(word),
            ("nsecs", "boot") => Ok(Some(time_on(DynamicClockId::Boottime))),
            ("nsecs", "tai" | "sw_tai") => Ok(Some(time_on(DynamicClockId::Tai))),
            ("nsecs", "cputime") => Ok(Some(Value::Word(Ty::U64, self.cpu_clock()?))),
            ("pid", "init") => self.of_task(&["tgid"]).map(Some),
            ("tid", "init") => self.of_task(&["pid"]).map(Some),
            _ => Ok(None),
        }
    }

    pub(super) fn kernel_address(&mut self, symbol: &str) -> Expr {
        Expr::Anchor(self.plan.anchor(Anchor::Symbol(symbol.to_owned())))
    }

    /// The kernel's `current`.
    pub(super) fn task(&self) -> Operand {
        let own = self
            .in_own_unit(Global::Struct, "task_struct")
            .filter(|_| self.pointer_space() != Space::User)
            .map(|die| die.as_type());
        let task = own.or_else(|| self.kernel_type(Some(Tag::Struct), "task_struct"));
        Operand::computed(
            task.unwrap_or_else(Type::void).pointer(),
            Expr::Context(Context::Task),
            Space::Either,
        )
    }

    pub(super) fn of_task(&mut self, members: &[&str]) -> Result<Value> {
        self.following(self.task(), members)
    }

    pub(super) fn following(&mut self, mut reached: Operand, members: &[&str]) -> Result<Value> {
        for member in members {
            reached = self.member(&reached, member, &(0..0)).map_err(Error::unmarked)?;
        }
        Ok(Value::Object(reached))
    }

    /// `$name` in `attach`.
    pub(crate) fn context(&mut self, name: &str) -> Result<Operand> {
        if let Some(value) = self.context_word(name)?.or_else(|| self.container_name(name)) {
            return self.recordable(value);
        }
        if let Some(part) = source_part(name) {
            return self.source_place(part).and_then(|value| self.recordable(value));
        }
        match name {
            "task" => Ok(self.task()),
            "retval" => self.result(),
            "failed" => self.failed(),
            "latency" => self.latency(),
            "cputime" => self.cpu_time_of_call(),
            "caller" => self.caller(),
            "probe" => Ok(self.label(&self.spot.probe)),
            "label" => Ok(self.label(self.spot.label.as_ref().unwrap_or(&self.spot.probe))),
            "errno" => self.errno(),
            "goid" => self.goroutine_id(),
            _ if let Some(value) = self.bare_builtin(name)? => self.recordable(value),
            "params" | "vars" => Err(Error::request(format!("${name} stands for several values"))
                .hint("give it as an EXPR of its own, with no name or type")),
            _ => match name.strip_prefix("arg").and_then(|number| number.parse::<u8>().ok()) {
                Some(number) => self.numbered_argument(number.into()),
                None => {
                    let known = BARE_WORDS
                        .iter()
                        .chain(&CONTEXT_WORDS)
                        .chain(&["params", "vars", "arg1", "failed", "label", "errno", "goid"])
                        .chain(&["function", "file", "line", "cputime"])
                        .chain(&["container", "pod", "namespace"]);
                    let known: BTreeSet<String> = known.map(|word| format!("${word}")).collect();
                    Err(Error::request(format!("there is no `${name}`"))
                        .suggest(&format!("${name}"), known))
                }
            },
        }
    }

    /// The argument of a function or a marker, counting from 1.
    pub(crate) fn numbered_argument(&mut self, number: usize) -> Result<Operand> {
        match self.spot.kind {
            kind if kind == SiteKind::Marker || self.syscall().is_some() => {
                let (count, what) =
                    (self.own_values().len(), self.syscall().map_or("marker", |_| "call"));
                let position = number.checked_sub(1).filter(|position| *position < count);
                let own = position.map(|position| self.own_value(position)).transpose()?.flatten();
                own.ok_or_else(|| {
                    let count = counted(count as u64, "argument");
                    Error::request(format!("this {what} has {count}, numbered from 1"))
                })
            }
            SiteKind::Tracepoint => Err(Error::request("a tracepoint's fields go by name")
                .hint("`bprobe vars POINT` lists them")),
            _ => self.argument(number),
        }
    }

    /// A name of the traced source, which may end in `@FILE`.
    pub(crate) fn source_name(&mut self, name: &str) -> Result<Operand> {
        match name.split_once('@') {
            Some((name, file)) => self.variable_of_file(name, file),
            None => self.name(name),
        }
    }

    pub(super) fn label(&self, text: &str) -> Operand {
        Operand::text(text.as_bytes(), self.pointer_space()).in_form(Form::Label(text.to_owned()))
    }

    pub(super) fn register(&mut self, register: Register) -> Result<Operand> {
        let code = self.code().ok_or_else(|| Error::request("this site has no registers"))?;
        let arch = self.arch();
        if !arch.register_list().contains(&register) {
            return Err(unknown_register(arch, register.name()));
        }
        // The kernel's breakpoints leave the instruction pointer past themselves.
        let value = match register {
            _ if register == arch.program_counter()
                && !code.binary.is_user()
                && self.spot.kind != SiteKind::Return =>
            {
                self.loaded_address(code.binary, code.address())
            }
            _ => Expr::Register(register),
        };
        let operand = Operand::computed(Type::integer(64, false), value, self.pointer_space());
        Ok(if [arch.program_counter(), arch.stack_pointer(), arch.flags()].contains(&register) {
            operand.in_form(Form::Styled(Style::Hex))
        } else {
            operand
        })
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
