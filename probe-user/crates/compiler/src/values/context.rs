//! The values that start with `$` or `%`.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Tag, Type};
use probe_common::arch::Register;
use probe_common::plan::{Context, Expr, Space, Stmt};
use probe_common::record::Style;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::{Form, Lowerer, Operand};

/// These need no `$` where no site has a variable of the same name.
pub(crate) const BARE_WORDS: [&str; 12] = [
    "pid", "tid", "uid", "gid", "comm", "cpu", "cgroup", "task", "probe", "caller", "retval",
    "latency",
];

impl Lowerer<'_> {
    pub fn context(&mut self, name: &str) -> Result<Operand> {
        let space = self.pointer_space();
        let number = |context, bits, signed| {
            Ok(Operand::computed(Type::integer(bits, signed), Expr::Context(context), space))
        };
        match name {
            "pid" => number(Context::Pid, 32, true),
            "tid" => number(Context::Tid, 32, true),
            "uid" => number(Context::Uid, 32, false),
            "gid" => number(Context::Gid, 32, false),
            "cpu" => number(Context::Cpu, 32, true),
            "cgroup" => number(Context::Cgroup, 64, false),
            "comm" => {
                let room = self.builder.buffer(16);
                Ok(Operand::new(
                    Type::char().array(Some(16)),
                    Location::Buffer(room, vec![Stmt::Comm(room)]),
                    space,
                ))
            }
            "task" => {
                let own = self
                    .in_own_unit(probe_binary::debuginfo::dwarf::Global::Struct, "task_struct")
                    .filter(|_| space != Space::User)
                    .map(|die| die.as_type());
                let task = own.or_else(|| self.kernel_type(Some(Tag::Struct), "task_struct"));
                Ok(Operand::computed(
                    task.unwrap_or_else(Type::void).pointer(),
                    Expr::Context(Context::Task),
                    Space::Either,
                ))
            }
            "retval" => self.result(),
            "latency" => self.latency(),
            "caller" => self.caller(),
            "probe" => Ok(self.label(&self.spot.probe)),
            "params" | "vars" => Err(Error::request(format!("${name} stands for several values"))
                .hint("give it as an EXPR of its own, with no name or type")),
            _ => match name.strip_prefix("arg").and_then(|number| number.parse::<u8>().ok()) {
                Some(number) if self.spot.kind == SiteKind::Marker => {
                    let count = self.own_values().len();
                    let own = usize::from(number)
                        .checked_sub(1)
                        .and_then(|position| self.own_value(position));
                    own.ok_or_else(|| {
                        Error::request(format!(
                            "this marker has {count} argument{}, numbered from 1",
                            if count == 1 { "" } else { "s" }
                        ))
                    })
                }
                Some(_) if self.spot.kind == SiteKind::Tracepoint => {
                    Err(Error::request("a tracepoint's fields go by name")
                        .hint("`bprobe vars POINT` lists them"))
                }
                Some(number) => self.argument(number.into()),
                None => {
                    let known = BARE_WORDS
                        .iter()
                        .chain(&["params", "vars", "arg1"])
                        .map(|word| format!("${word}"));
                    Err(Error::request(format!("there is no `${name}`"))
                        .suggest(&format!("${name}"), known))
                }
            },
        }
    }

    pub(super) fn label(&self, text: &str) -> Operand {
        Operand::text(text.as_bytes(), self.pointer_space()).in_form(Form::Label(text.to_owned()))
    }

    pub(super) fn register(&mut self, register: Register) -> Result<Operand> {
        let code = self.code().ok_or_else(|| Error::request("this site has no registers"))?;
        // The kernel's breakpoints leave the instruction pointer past themselves.
        let value = match register {
            Register::Ip if !code.binary.is_user() && self.spot.kind != SiteKind::Return => {
                self.loaded_address(code.binary, code.address())
            }
            _ => Expr::Register(register),
        };
        let operand = Operand::computed(Type::integer(64, false), value, self.pointer_space());
        Ok(if matches!(register, Register::Ip | Register::Sp | Register::Flags) {
            operand.in_form(Form::Styled(Style::Hex))
        } else {
            operand
        })
    }
}
