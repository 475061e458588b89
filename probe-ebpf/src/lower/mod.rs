//! Lowers handlers to instructions.
//!
//! Expressions use `r0` to `r5` as a stack. What must outlive a helper's call goes in a temporary.
//! Between statements, only temporaries hold anything.

mod buffers;
mod context;
mod expr;
mod interrupts;
mod log;
mod loops;
mod modules;
mod paging;
mod reads;
mod scope;
mod site;
mod stacks;
mod stmt;
mod tables;
mod task;

pub use modules::AnchorWords;
pub(crate) use modules::unload_program;
use probe_common::Status;
use probe_common::ordered::OrderedMap;
use probe_common::plan::{Handler, Plan, Scoping, Width};
pub(crate) use scope::family_programs;
pub(crate) use site::{Pool, program};

use crate::asm::{Alu, Assembler, Cond, Helper, Insn, Label, Near, Operand, Reg, STACK_SIZE};
use crate::frame::{Fixed, Frame, Memory, TEMPORARY};
use crate::maps::{MapId, Storage};
use crate::{Error, Kind, Target};

/// What all the programs of a run have in common.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) target: &'a Target,
    pub(crate) tables: &'a [Storage],
    pub(crate) pool: Pool,
    pub(crate) anchor_words: AnchorWords,
}

/// What holds for a whole program.
#[derive(Clone, Copy)]
pub(crate) struct Routine {
    pub(crate) kind: Kind,
    pub(crate) sleepable: bool,
    pub(crate) row: RowLookup,
}

/// Where in the control data a program finds the row of its attachment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowLookup {
    None,
    At(u32),
    /// The cookie is the offset, and at most `last`.
    ByCookie {
        last: u32,
    },
    /// A table has the row's offset, at most `last`, as a `u32` for each offset in a page.
    ByPageOffset {
        last: u32,
        /// The table's own offset. With `by_cookie`, the cookie is that, and this is the largest.
        table: u32,
        by_cookie: bool,
    },
    /// The table of [`crate::syscall_table`] has the row's offset, at most `last`.
    BySyscall {
        last: u32,
        table: u32,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum Constant {
    Fixed(u64),
    /// At this offset in the row.
    InRow(u32),
}

/// One site's share of a program.
pub(crate) struct Part<'a> {
    pub(crate) handler: &'a Handler,
    pub(crate) scoping: Scoping,
    /// Its tracepoint is the one at which COMMAND joins the scope.
    pub(crate) is_at_exec: bool,
    pub(crate) constants: Vec<Constant>,
    /// The offset in the row of a word that is set when the site must not run.
    pub(crate) switch: Option<u32>,
    /// Where steps are logged: the site's id in the output.
    pub(crate) logs_as: Option<Constant>,
}

/// Where control jumps when a value is absent.
struct Catch {
    label: Label,
    /// Whether each status needs a path of its own, to set a local or to be logged.
    tells_status: bool,
    paths: OrderedMap<Status, Label>,
}

/// A word that outlives calls of helpers.
#[derive(Clone, Copy)]
enum Temporary {
    Register,
    Stack(Near),
}

struct Lowering<'a> {
    asm: Assembler,
    shared: Shared<'a>,
    routine: Routine,
    /// The first reason to give up. Lowering goes on regardless, and its result is dropped.
    error: Option<Error>,
    /// Whether [`Fixed::IDS`] is filled.
    has_ids: bool,
    /// The function that faults pages in, once a read has needed it.
    page_in: Option<Label>,

    // The rest describes the site that is being lowered.
    frame: Frame,
    constants: &'a [Constant],
    logs_as: Option<Constant>,
    /// Where the handler ends.
    done: Label,
    catches: Vec<Catch>,
    /// Where `Continue` and `Break` go, innermost last.
    loops: Vec<(Label, Label)>,
    /// Whether every path to this place holds a scratch slot.
    has_scratch: bool,
    /// Whether the handler uses a table that rotates.
    has_generation: bool,
    temporaries: u32,
    /// The stack that the callers of this function take, and the functions that fault pages in.
    stack_above: u32,
    /// How many loops around this code are callbacks.
    callbacks: u32,
}

impl<'a> Lowering<'a> {
    fn new(shared: Shared<'a>, routine: Routine) -> Self {
        let mut asm = Assembler::default();
        Self {
            done: asm.label(),
            asm,
            shared,
            routine,
            error: None,
            has_ids: false,
            page_in: None,
            frame: Frame::default(),
            constants: &[],
            logs_as: None,
            catches: Vec::new(),
            loops: Vec::new(),
            has_scratch: false,
            has_generation: false,
            temporaries: 0,
            stack_above: 0,
            callbacks: 0,
        }
    }

    fn give_up(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    /// Where to jump when a value is absent for this reason.
    fn absent(&mut self, status: Status) -> Label {
        let Some(catch) = self.catches.last_mut() else { return self.done };
        if !catch.tells_status {
            return catch.label;
        }
        *catch.paths.entry(status).or_insert_with(|| self.asm.label())
    }

    fn fail(&mut self, status: Status) {
        let label = self.absent(status);
        self.asm.jump(label);
    }

    fn fail_if(&mut self, cond: Cond, a: Reg, b: impl Into<Operand>, status: Status) {
        let label = self.absent(status);
        self.asm.branch(cond, a, b, label);
    }

    /// Copies a register to a new temporary. It lasts until the end of [`Self::scoped`].
    fn keep(&mut self, from: Reg) -> Temporary {
        let temporary = match self.temporaries {
            0 => Temporary::Register,
            earlier => {
                let depth = self.frame.stack_size.max(Fixed::SIZE) + 8 * earlier;
                if self.stack_above + depth > STACK_SIZE {
                    self.give_up(if self.callbacks > 2 {
                        Error::LoopsTooDeep
                    } else {
                        Error::StackFull
                    });
                }
                Temporary::Stack(Near(Reg::R10, -(depth.min(STACK_SIZE) as i16)))
            }
        };
        self.temporaries += 1;
        self.update(temporary, from);
        temporary
    }

    fn update(&mut self, temporary: Temporary, from: Reg) {
        match temporary {
            Temporary::Register => self.asm.mov(TEMPORARY, from),
            Temporary::Stack(at) => self.asm.store(Width::W64, at, from),
        }
    }

    fn recall(&mut self, to: Reg, temporary: Temporary) {
        match temporary {
            Temporary::Register => self.asm.mov(to, TEMPORARY),
            Temporary::Stack(at) => self.asm.load(Width::W64, to, at),
        }
    }

    /// Frees the temporaries that `write` takes.
    fn scoped(&mut self, write: impl FnOnce(&mut Self)) {
        let before = self.temporaries;
        write(self);
        self.temporaries = before;
    }

    /// Writes `body` to run at most `times` times, with the turn's number in a temporary.
    /// It leaves early by a jump of its own.
    fn repeat(&mut self, times: u32, body: impl FnOnce(&mut Self, Temporary)) {
        self.scoped(|this| {
            this.asm.mov(Reg::R1, 0);
            let turn = this.keep(Reg::R1);
            let again = this.asm.here();
            body(this, turn);
            this.recall(Reg::R1, turn);
            this.asm.alu(Alu::Add, Reg::R1, 1);
            this.update(turn, Reg::R1);
            let times = this.asm.operand(times.into(), Reg::R2);
            this.asm.branch(Cond::Lt, Reg::R1, times, again);
        });
    }

    fn address(&mut self, to: Reg, of: impl Into<Memory>) {
        let Memory { base, offset } = of.into();
        self.asm.mov(to, base);
        if offset != 0 {
            self.asm.alu(Alu::Add, to, offset);
        }
    }

    /// Brings an address within an instruction's reach, if need be by way of `spare`.
    fn reach(&mut self, memory: Memory, spare: Reg) -> Near {
        i16::try_from(memory.offset).map(|offset| Near(memory.base, offset)).unwrap_or_else(|_| {
            self.address(spare, memory);
            Near(spare, 0)
        })
    }

    fn load(&mut self, width: Width, to: Reg, from: Memory) {
        let from = self.reach(from, to);
        self.asm.load(width, to, from);
    }

    /// May change `r5`.
    fn store(&mut self, width: Width, to: Memory, from: impl Into<Operand>) {
        let to = self.reach(to, Reg::R5);
        self.asm.store(width, to, from);
    }

    /// Passes a helper memory to read.
    fn input(&mut self, to: Reg, memory: impl Into<Memory>, len: u32) {
        let memory = memory.into();
        self.address(to, memory);
        if memory.on_stack() {
            self.asm.push(Insn::ReadsStack(memory.offset as i16, len as u16));
        }
    }

    /// Passes a helper memory to fill, and its size in the next register.
    fn output(&mut self, [to, size]: [Reg; 2], memory: impl Into<Memory>, len: u32) {
        let memory = memory.into();
        self.address(to, memory);
        self.asm.constant(size, len.into());
        if memory.on_stack() {
            self.asm.push(Insn::WritesStack(memory.offset as i16, len as u16));
        }
    }

    /// Looks up the key in [`Fixed::WORD`], which has `key_size` bytes.
    fn look_up_word(&mut self, map: MapId, key_size: u32) {
        self.asm.push(Insn::Map(Reg::R1, map));
        self.input(Reg::R2, Fixed::WORD, key_size);
        self.asm.call(Helper::MapLookupElem);
    }

    /// Lowers `reg` to `limit` if it is above.
    fn clamp(&mut self, reg: Reg, limit: impl Into<Operand> + Copy) {
        let within = self.asm.label();
        self.asm.branch(Cond::Le, reg, limit, within);
        self.asm.mov(reg, limit);
        self.asm.bind(within);
    }
}
