//! The builtins for a task's relatives, and for where the running one runs.

use probe_common::plan::{BinaryOp, Context, Expr, Word};
use probe_common::site_info::SiteKind;
use probe_host::error::{Doing, Error, Result};
use probe_host::sys::cpus;

use super::CallArgument;
use crate::values::{Lowerer, Ty, Value};

impl Lowerer<'_> {
    /// Follows members from the given `struct task_struct *`, or from the running task.
    pub(super) fn of_given_task(
        &mut self,
        task: Option<&CallArgument<'_>>,
        members: &[&str],
    ) -> Result<Value> {
        let Some(task) = task else { return self.of_task(members) };
        let start = task.operand(self)?;
        self.following(start, members).map_err(|error| task.blame(error))
    }

    /// The kernel's helper is missing from tracefs, and a CPU's node is known beforehand.
    pub(super) fn numa_node(&mut self) -> Result<Value> {
        let mut cpus = cpus::present().doing(|| "list the CPUs")?;
        cpus.sort_unstable();
        let mut stretches = Vec::from_iter(cpus.into_iter().map(|cpu| (cpu, cpus::node_of(cpu))));
        stretches.dedup_by_key(|(_, node)| *node);
        let node = self.builder.with(Expr::Context(Context::Cpu), |_, cpu| {
            let from = |lower, (first, node): (u32, u32)| {
                (&cpu).below(u64::from(first)).select(lower, u64::from(node).into())
            };
            stretches.into_iter().fold(Expr::Const(0), from)
        });
        Ok(Value::Word(Ty::Int { bits: 32, signed: false }, node))
    }

    /// 1 if the hit came from a program's code, and 0 if from the kernel's.
    pub(super) fn in_user_mode(&self) -> Result<Value> {
        let flag = match self.spot.kind {
            SiteKind::Timer | SiteKind::Counter | SiteKind::Watch => {
                Expr::Register(self.arch().program_counter())
                    .with_const(BinaryOp::Ge { signed: true }, 0)
            }
            SiteKind::Begin | SiteKind::End | SiteKind::Interval => 1.into(),
            SiteKind::Iterator => return Err(Error::request("an iterator has no `usermode`")),
            _ => u64::from(self.spot.is_in_user_space()).into(),
        };
        Ok(Value::Word(Ty::Int { bits: 8, signed: false }, flag))
    }
}
