//! What a handler sees of the world at one hit.

use std::collections::BTreeMap;

use crate::Status;
use crate::arch::{Arch, Register, is_kernel_address};
use crate::plan::{AnchorId, Context, Side, Space};
use crate::record::UserState;

pub const COMM_SIZE: usize = 16;

/// A task's name as the kernel keeps it: its start, and zeros after that.
pub fn padded_comm(name: &[u8]) -> [u8; COMM_SIZE] {
    let mut comm = [0; COMM_SIZE];
    comm.iter_mut().zip(name).take(COMM_SIZE - 1).for_each(|(slot, byte)| *slot = *byte);
    comm
}

/// What unwinding a user stack takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadState<'a> {
    /// The values of [`UserState::registers`].
    pub registers: [u64; UserState::WORDS],
    /// From the stack pointer up.
    pub stack: &'a [u8],
}

pub trait Machine {
    fn register(&self, register: Register) -> Result<u64, Status>;
    fn context(&self, context: Context) -> Result<u64, Status>;
    fn anchor(&self, anchor: AnchorId) -> Result<u64, Status>;
    /// Fills all of `into`, which is never empty.
    fn read(&self, space: Space, address: u64, into: &mut [u8]) -> Result<(), Status>;
    fn comm(&self) -> Result<[u8; COMM_SIZE], Status>;
    /// Innermost first, starting with the site's own address.
    fn stack(&self, side: Side) -> Result<&[u64], Status>;
    fn user_state(&self) -> Result<ThreadState<'_>, Status>;

    /// Copies the bytes before a string's NUL, as many as fit, and says how many it copied.
    fn read_string(&self, space: Space, address: u64, into: &mut [u8]) -> Result<usize, Status> {
        for (length, slot) in into.iter_mut().enumerate() {
            let mut byte = [0];
            self.read(space, address.wrapping_add(length as u64), &mut byte)?;
            match byte {
                [0] => return Ok(length),
                [other] => *slot = other,
            }
        }
        Ok(into.len())
    }
}

/// A machine made of plain data. Memory that it lacks is a `fault`; all else, `unsupported`.
#[derive(Clone, Debug, Default)]
pub struct MemoryMachine {
    pub arch: Arch,
    pub registers: BTreeMap<Register, u64>,
    pub context: BTreeMap<Context, u64>,
    pub anchors: Vec<u64>,
    /// Stretches of memory, each with its address. None is in [`Space::Either`].
    pub memory: Vec<(Space, u64, Vec<u8>)>,
    pub comm: Option<[u8; COMM_SIZE]>,
    pub stacks: BTreeMap<Side, Vec<u64>>,
}

impl MemoryMachine {
    /// The bytes from `address` to the end of its stretch.
    fn bytes_from(&self, space: Space, address: u64) -> Option<&[u8]> {
        let space = match space {
            Space::Either if is_kernel_address(address) => Space::Kernel,
            Space::Either => Space::User,
            named => named,
        };
        self.memory.iter().filter(|stretch| stretch.0 == space).find_map(|(_, start, bytes)| {
            let rest = bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?..)?;
            (!rest.is_empty()).then_some(rest)
        })
    }
}

impl Machine for MemoryMachine {
    fn register(&self, register: Register) -> Result<u64, Status> {
        self.registers.get(&register).copied().ok_or(Status::Unsupported)
    }

    fn context(&self, context: Context) -> Result<u64, Status> {
        self.context.get(&context).copied().ok_or(Status::Unsupported)
    }

    fn anchor(&self, anchor: AnchorId) -> Result<u64, Status> {
        self.anchors.get(anchor.index()).copied().ok_or(Status::Unsupported)
    }

    fn read(&self, space: Space, address: u64, into: &mut [u8]) -> Result<(), Status> {
        for (distance, slot) in (0..).zip(into) {
            let bytes = self.bytes_from(space, address.wrapping_add(distance));
            *slot = *bytes.and_then(<[u8]>::first).ok_or(Status::Fault)?;
        }
        Ok(())
    }

    fn comm(&self) -> Result<[u8; COMM_SIZE], Status> {
        self.comm.ok_or(Status::Unsupported)
    }

    fn stack(&self, side: Side) -> Result<&[u64], Status> {
        self.stacks.get(&side).map(Vec::as_slice).ok_or(Status::Unsupported)
    }

    fn user_state(&self) -> Result<ThreadState<'_>, Status> {
        let mut registers = [0; UserState::WORDS];
        for (value, register) in registers.iter_mut().zip(UserState::registers(self.arch)) {
            *value = self.register(register)?;
        }
        let stack = self.bytes_from(Space::User, self.register(self.arch.stack_pointer())?);
        Ok(ThreadState { registers, stack: stack.unwrap_or_default() })
    }
}
