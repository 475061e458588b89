//! One hit, as the evaluator sees it.

use std::hash::{BuildHasher, RandomState};

use probe_common::Status;
use probe_common::arch::{Arch, Register, is_kernel_address};
use probe_common::eval::{COMM_SIZE, Machine, ThreadState};
use probe_common::plan::{AnchorId, Context, Side, Space};
use probe_common::record::until_nul;

use super::sample::Sample;
use super::snapshot::Snapshot;
use super::tasks::Task;

pub(super) struct Hit<'a> {
    pub(super) time: u64,
    pub(super) cpu: u32,
    pub(super) task: Task,
    /// The thread's id in the first pid namespace.
    pub(super) kernel_tid: Option<u32>,
    pub(super) is_return: bool,
    pub(super) sample: &'a Sample<'a>,
    pub(super) memory: &'a Snapshot,
    /// The kernel's, then the user's.
    pub(super) stacks: &'a [Vec<u64>; 2],
    pub(super) anchors: &'a [u64],
}

impl Hit<'_> {
    /// One byte or more from this address on.
    fn known_from(&self, space: Space, address: u64) -> Result<&[u8], Status> {
        match (space, is_kernel_address(address)) {
            (Space::Record, _) => {
                let rest = usize::try_from(address).ok().and_then(|at| self.sample.raw.get(at..));
                rest.filter(|rest| !rest.is_empty()).ok_or(Status::Fault)
            }
            (Space::PerCpu, _) => Err(Status::Unsupported),
            (Space::User, true) | (Space::Kernel, false) => Err(Status::Fault),
            _ => self.memory.known_from(address),
        }
    }

    fn thread(&self) -> u64 {
        match (self.task.id.map_or(0, |id| id.tid), self.kernel_tid.unwrap_or(0)) {
            (0, 0) => 2 << 32 | u64::from(self.cpu),
            (0, outsider) => 1 << 32 | u64::from(outsider),
            (tid, _) => tid.into(),
        }
    }
}

impl Machine for Hit<'_> {
    fn register(&self, register: Register) -> Result<u64, Status> {
        let fetched = self.memory.registers.get(&register).copied();
        fetched.or_else(|| self.sample.register(register)).ok_or(Status::Unsupported)
    }

    fn context(&self, context: Context) -> Result<u64, Status> {
        let Task { id, owner, .. } = self.task;
        let value = match context {
            Context::Time => Some(self.time),
            Context::Cpu => Some(self.cpu.into()),
            Context::Pid => id.map(|id| id.pid.into()),
            Context::Tid => id.map(|id| id.tid.into()),
            Context::Uid => owner.map(|(uid, _)| uid.into()),
            Context::Gid => owner.map(|(_, gid)| gid.into()),
            Context::Cgroup => self.sample.cgroup,
            Context::Thread => Some(self.thread()),
            // The return has taken its address off the stack.
            Context::Call if self.is_return => Some(
                self.register(Arch::HOST.stack_pointer())?
                    .wrapping_sub(Arch::HOST.pushed_by_call()),
            ),
            Context::Call => Some(self.register(Arch::HOST.stack_pointer())?),
            Context::InterruptLevel => Some(self.sample.interrupt_level()),
            Context::Random => Some(RandomState::new().hash_one(self.time) >> 32),
            Context::Task
            | Context::ThreadPointer
            | Context::RobustList
            | Context::WatchedAddress => None,
        };
        value.ok_or(Status::Unsupported)
    }

    fn anchor(&self, anchor: AnchorId) -> Result<u64, Status> {
        self.anchors
            .get(anchor.index())
            .copied()
            .filter(|address| *address != 0)
            .ok_or(Status::Unsupported)
    }

    fn read(&self, space: Space, address: u64, into: &mut [u8]) -> Result<(), Status> {
        match self.known_from(space, address)?.get(..into.len()) {
            Some(bytes) => into.copy_from_slice(bytes),
            None if space == Space::Record => return Err(Status::Fault),
            None => self.memory.read(address, into)?,
        }
        Ok(())
    }

    fn read_string(&self, space: Space, address: u64, into: &mut [u8]) -> Result<usize, Status> {
        let mut copied = 0;
        while copied < into.len() {
            let known = self.known_from(space, address.wrapping_add(copied as u64))?;
            let known = &known[..known.len().min(into.len() - copied)];
            let text = until_nul(known);
            into[copied..][..text.len()].copy_from_slice(text);
            copied += text.len();
            if text.len() < known.len() {
                break;
            }
        }
        Ok(copied)
    }

    fn comm(&self) -> Result<[u8; COMM_SIZE], Status> {
        self.task.comm.ok_or(Status::Unsupported)
    }

    fn stack(&self, side: Side) -> Result<&[u64], Status> {
        Ok(&self.stacks[side as usize])
    }

    fn user_state(&self) -> Result<ThreadState<'_>, Status> {
        self.sample.user_state.ok_or(Status::Null)
    }
}
