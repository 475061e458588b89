//! Reading the traced memory.

use probe_common::Status;
use probe_common::arch::PAGE_SIZE;
use probe_common::plan::{Expr, LocalId, Space, Span, Width};

use super::Lowering;
use crate::Kind;
use crate::asm::Reg::{R0, R1, R2, R3};
use crate::asm::{Alu, Cond, Helper, Near, Reg};
use crate::frame::{CONTEXT, Fixed, Memory};

/// The kernel puts a pointer of its own over the fields that all tracepoints have.
const COMMON_FIELDS: i32 = 8;
const LONGEST_RECORD: i32 = 8192;
/// The most that older kernels let a program load straight from a tracepoint's record.
const DIRECT_RECORD: i32 = 2048;
const MOST_RAW_ARGUMENTS: i32 = 12;

impl Lowering<'_> {
    /// Where a load is a field of the program's context that an instruction can read.
    pub(super) fn direct_field(&self, space: Space, width: Width, address: &Expr) -> Option<Near> {
        let allowed = match (space, self.routine.kind) {
            (Space::Record, Kind::Tracepoint) => COMMON_FIELDS..DIRECT_RECORD,
            (Space::Record, Kind::RawTracepoint) => 0..8 * MOST_RAW_ARGUMENTS,
            _ => return None,
        };
        let offset = self.as_immediate(address)?;
        (allowed.contains(&offset) && offset % width as i32 == 0)
            .then_some(Near(CONTEXT, offset as i16))
    }

    pub(super) fn load_value(&mut self, to: Reg, space: Space, width: Width, address: &Expr) {
        if let Some(field) = self.direct_field(space, width, address) {
            return self.asm.load(width, to, field);
        }
        self.value(R0, address);
        self.source(space);
        self.output([R1, R2], Fixed::WORD, width.bytes());
        self.call_reader(space);
        self.asm.load(width, to, Fixed::WORD);
    }

    pub(super) fn read(&mut self, to: Span, space: Space, address: &Expr, length: Option<&Expr>) {
        if let Some(length) = length {
            let length = self.pair(R0, address, length);
            self.asm.mov(R2, length);
            self.clamp(R2, to.len.cast_signed());
            self.source(space);
            // The verifier takes a write of unknown length for a read.
            self.input(R1, self.span(to), to.len);
        } else {
            self.value(R0, address);
            self.source(space);
            self.output([R1, R2], self.span(to), to.len);
        }
        self.call_reader(space);
    }

    /// Makes the address in `r0` a reading helper's source, in `r3`.
    fn source(&mut self, space: Space) {
        match (space, self.routine.kind) {
            (Space::Record, kind @ (Kind::Tracepoint | Kind::RawTracepoint)) => {
                if kind == Kind::Tracepoint {
                    self.fail_if(Cond::Lt, R0, COMMON_FIELDS, Status::Unsupported);
                }
                self.fail_if(Cond::Ge, R0, LONGEST_RECORD, Status::Fault);
                self.asm.mov(R3, CONTEXT);
                self.asm.alu(Alu::Add, R3, R0);
            }
            (Space::Record, _) => self.fail(Status::Unsupported),
            _ => self.asm.mov(R3, R0),
        }
    }

    pub(super) fn user_reader(&self) -> Helper {
        if self.routine.sleepable { Helper::CopyFromUser } else { Helper::ProbeReadUser }
    }

    fn call_reader(&mut self, space: Space) {
        self.by_space(
            space,
            |this| this.asm.call(this.user_reader()),
            |this| this.asm.call(Helper::ProbeReadKernel),
        );
        self.fail_if(Cond::Ne, R0, 0, Status::Fault);
    }

    /// Writes the code for the space that the address in `r3` is in.
    fn by_space(
        &mut self,
        space: Space,
        user: impl FnOnce(&mut Self),
        kernel: impl FnOnce(&mut Self),
    ) {
        match space {
            Space::User => user(self),
            Space::Kernel | Space::Record => kernel(self),
            Space::Either => {
                let (low, end) = (self.asm.label(), self.asm.label());
                self.asm.branch(Cond::SignedGe, R3, 0, low);
                kernel(self);
                self.asm.jump(end);
                self.asm.bind(low);
                user(self);
                self.asm.bind(end);
            }
        }
    }

    pub(super) fn read_string(
        &mut self,
        to: Span,
        space: Space,
        address: &Expr,
        length: Option<LocalId>,
    ) {
        let (memory, size) = (self.span(to), to.len);
        self.value(R0, address);
        self.source(space);
        let plain = |this: &mut Self, helper| {
            this.output([R1, R2], memory, size);
            this.asm.call(helper);
            this.fail_if(Cond::SignedLt, R0, 0, Status::Fault);
        };
        let user = |this: &mut Self| match this.routine.sleepable {
            true => this.read_string_faulting(memory, size),
            false => plain(this, Helper::ProbeReadUserStr),
        };
        self.by_space(space, user, |this| plain(this, Helper::ProbeReadKernelStr));
        if let Some(length) = length {
            // The helper counts the NUL, but some kernels answer 0 for an empty user string.
            let empty = self.asm.label();
            self.asm.branch(Cond::Eq, R0, 0, empty);
            self.asm.alu(Alu::Sub, R0, 1);
            self.asm.bind(empty);
            self.set(length, R0);
        }
    }

    /// The string helper never waits for a page. So after each failure one more page is touched,
    /// which never brings in a page that lies beyond the string's end.
    fn read_string_faulting(&mut self, to: Memory, size: u32) {
        let pages = size.div_ceil(PAGE_SIZE as u32) + 1;
        let (read, failed) = (self.asm.label(), self.asm.label());
        self.scoped(|this| {
            let address = this.keep(R3);
            this.repeat(pages + 1, |this, page| {
                this.recall(R3, address);
                this.output([R1, R2], to, size);
                this.asm.call(Helper::ProbeReadUserStr);
                this.asm.branch(Cond::SignedLt, R0, 0, failed);
                this.asm.jump(read);
                this.asm.bind(failed);
                this.recall(R3, address);
                this.recall(R0, page);
                this.fail_if(Cond::Eq, R0, pages.cast_signed(), Status::Fault);
                this.asm.alu(Alu::Mul, R0, PAGE_SIZE as i32);
                this.asm.alu(Alu::Add, R3, R0);
                this.output([R1, R2], Fixed::WORD, 1);
                this.call_reader(Space::User);
            });
        });
        self.fail(Status::Fault);
        self.asm.bind(read);
    }
}
