//! `$cputime`: the time that a thread has spent on a CPU, without a probe in the scheduler.
//!
//! The scheduler adds to a task's `sum_exec_runtime` only now and then, so that figure is stale by
//! up to a tick. But each time, it moves `exec_start` forward by the same amount. Their difference
//! thus stays the same while the task runs, and grows by the length of each pause when the task gets
//! a CPU again. A clock of the thread's own follows: the time, less that difference.
//!
//! `exec_start` goes by the run queue's `clock_task`, which stands still for interrupts and for the
//! time that a hypervisor steals, and so differs between CPUs. Adding the run queue's
//! `clock - clock_task` puts it on the clock that they share.

use probe_binary::types::Type;
use probe_common::Status;
use probe_common::plan::{BinaryOp, Context, Expr, LocalId, Stmt, Word};
use probe_common::record::Style;
use probe_host::error::{Error, Result};

use super::{Form, Lowerer, Operand};

/// The scheduler may change the figures while they are read, so they are read until two readings agree.
const MOST_READINGS: u32 = 5;

impl Lowerer<'_> {
    /// Nanoseconds that pass only while the thread is on a CPU. Its origin means nothing.
    pub(super) fn cpu_clock(&mut self) -> Result<Expr> {
        let mut member = |path: &[&str]| {
            let value = self.of_task(path).and_then(|value| self.number(value));
            value.map(|(_, value)| value).map_err(|cause| {
                Error::request(format!("a thread's CPU time can't be had: {}", cause.message()))
                    .hint("it takes the kernel's BTF or debug info, and CONFIG_FAIR_GROUP_SCHED")
            })
        };
        let paused = member(&["se", "exec_start"])? - member(&["se", "sum_exec_runtime"])?
            + member(&["se", "cfs_rq", "rq", "clock"])?
            - member(&["se", "cfs_rq", "rq", "clock_task"])?;
        let pid = member(&["pid"])?;
        let [turn, before, after, now, agrees] = self.builder.locals();
        let reading = vec![
            after.set(paused),
            agrees.set(after.equals(before)),
            Stmt::when(agrees.into(), vec![Stmt::Break]),
            before.set(after),
            now.set(Expr::Context(Context::Time)),
        ];
        let (count, limit) = (Expr::Const(MOST_READINGS.into()), MOST_READINGS);
        Ok((now - before).after(vec![
            // The idle tasks keep no such accounts.
            Stmt::require(pid, Status::Unsupported),
            before.set(u64::MAX),
            now.set(0),
            agrees.set(0),
            Stmt::Loop { counter: turn, count, limit, is_elastic: false, body: reading },
            Stmt::require(agrees.into(), Status::Inconsistent),
        ]))
    }

    /// The step that sets a local to [`Self::cpu_clock`], or to 0 if that is absent.
    pub(crate) fn read_cpu_clock(&mut self, to: LocalId) -> Result<Stmt> {
        let (body, absent) = (vec![to.set(self.cpu_clock()?)], vec![to.set(0)]);
        Ok(Stmt::Try { what: "$cputime".to_owned(), body, status: None, absent })
    }

    /// The CPU time of a span, from the readings at its ends. `thread` is the one that opened it.
    pub(super) fn cpu_time(
        &mut self,
        [start, end]: [Expr; 2],
        thread: Expr,
        latency: Expr,
    ) -> Operand {
        let spent = self.builder.local();
        let steps = vec![
            Stmt::require(thread.equals(Expr::Context(Context::Thread)), Status::Undefined),
            Stmt::require(start.clone().and_then(end.clone()), Status::Unsupported),
            spent.set(end - start),
        ];
        // The scheduler's clock is not the one of `$latency`, and each is read at its own moment.
        let is_negative = Expr::from(spent).with_const(BinaryOp::Lt { signed: true }, 0);
        self.duration(is_negative.select(0.into(), spent.capped_at(latency)).after(steps))
    }

    pub(super) fn duration(&self, nanoseconds: Expr) -> Operand {
        Operand::computed(Type::integer(64, false), nanoseconds, self.pointer_space())
            .in_form(Form::Styled(Style::Duration))
    }

    pub(super) fn cpu_time_of_call(&mut self) -> Result<Operand> {
        self.require_end_of_call("$cputime")?;
        let latency = self.latency()?.number()?.value;
        let start = self.at_entry("$cputime", |entry| {
            let clock = entry.cpu_clock()?;
            Ok(entry.duration(clock))
        })?;
        let thread =
            self.at_entry("thread", |entry| Ok(entry.duration(Expr::Context(Context::Thread))))?;
        // A filter and a table must see the same value.
        let end = match self.span()?.cpu_clock {
            Some((end, _)) => end,
            None => {
                let end = self.builder.local();
                let read = self.read_cpu_clock(end)?;
                self.span()?.cpu_clock = Some((end, read));
                end
            }
        };
        Ok(self.cpu_time([start.number()?.value, end.into()], thread.number()?.value, latency))
    }
}
