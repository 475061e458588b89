//! Reading the traced memory.

use probe_common::Status;
use probe_common::arch::SMALLEST_PAGE;
use probe_common::plan::{BufferRange, Expr, LocalId, Space, Width};

use super::Lowering;
use super::paging::Mapping;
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

#[derive(Clone, Copy)]
enum Length {
    Fixed(u32),
    /// It is in `r2`.
    UpTo(u32),
}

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
        self.copy_from(space, Fixed::WORD.into(), Length::Fixed(width.bytes()));
        self.asm.load(width, to, Fixed::WORD);
    }

    pub(super) fn read(
        &mut self,
        to: BufferRange,
        space: Space,
        address: &Expr,
        length: Option<&Expr>,
    ) {
        let length = if let Some(length) = length {
            let length = self.pair(R0, address, length);
            self.asm.mov(R2, length);
            self.clamp(R2, to.len.cast_signed());
            Length::UpTo(to.len)
        } else {
            self.value(R0, address);
            Length::Fixed(to.len)
        };
        self.source(space);
        self.copy_from(space, self.span(to), length);
    }

    /// Makes the address in `r0` a reading helper's source, in `r3`.
    fn source(&mut self, space: Space) {
        match (space, self.routine.kind) {
            (Space::Record, kind @ (Kind::Tracepoint | Kind::RawTracepoint | Kind::Iterator)) => {
                if kind == Kind::Tracepoint {
                    self.fail_if(Cond::Lt, R0, COMMON_FIELDS, Status::Unsupported);
                }
                self.fail_if(Cond::Ge, R0, LONGEST_RECORD, Status::Fault);
                self.asm.mov(R3, CONTEXT);
                self.asm.alu(Alu::Add, R3, R0);
            }
            (Space::Record | Space::PerCpu, _) => self.fail(Status::Unsupported),
            _ => self.asm.mov(R3, R0),
        }
    }

    /// Copies from the address in `r3`.
    fn copy_from(&mut self, space: Space, to: Memory, length: Length) {
        let copy = |this: &mut Self, helper| {
            match length {
                Length::Fixed(size) => this.output([R1, R2], to, size),
                // The verifier treats a write of unknown length as a read too.
                Length::UpTo(size) => this.input(R1, to, size),
            }
            this.asm.call(helper);
        };
        let paging = |this: &mut Self| {
            let copied = this.asm.label();
            let address = this.keep(R3);
            let kept_length = matches!(length, Length::UpTo(_)).then(|| this.keep(R2));
            let (Length::Fixed(size) | Length::UpTo(size)) = length;
            let recall_length = |this: &mut Self| match kept_length {
                Some(length) => {
                    this.recall(R2, length);
                    this.clamp(R2, size.cast_signed());
                }
                None => this.asm.constant(R2, size.into()),
            };
            copy(this, Helper::ProbeReadUser);
            this.asm.branch(Cond::Eq, R0, 0, copied);
            this.recall(R1, address);
            recall_length(this);
            this.page_in();
            this.recall(R3, address);
            recall_length(this);
            copy(this, Helper::ProbeReadUser);
            this.asm.bind(copied);
        };
        let user = |this: &mut Self| match this.routine.sleepable {
            true => this.scoped(paging),
            false => copy(this, Helper::ProbeReadUser),
        };
        self.by_space(space, user, |this| copy(this, Helper::ProbeReadKernel));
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
            Space::Kernel | Space::Record | Space::PerCpu => kernel(self),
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
        to: BufferRange,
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

    /// The string helper never waits for a page. So after each failure one more page is faulted in,
    /// which never brings in a page that lies beyond the string's end.
    ///
    /// Every `char *` is read as a string by default, and as far as the next NUL. So the mapping is
    /// checked first, in case the pointer leads to a device's registers.
    fn read_string_faulting(&mut self, to: Memory, size: u32) {
        let pages = size.div_ceil(SMALLEST_PAGE as u32) + 1;
        let (read, failed) = (self.asm.label(), self.asm.label());
        self.scoped(|this| {
            let address = this.keep(R3);
            this.asm.mov(R1, R3);
            this.asm.mov(R2, 0);
            this.page_in();
            this.fail_if(Cond::Eq, R0, Mapping::DEVICE, Status::Fault);
            this.repeat(pages + 1, |this, page| {
                this.recall(R3, address);
                this.output([R1, R2], to, size);
                this.asm.call(Helper::ProbeReadUserStr);
                this.asm.branch(Cond::SignedLt, R0, 0, failed);
                this.asm.jump(read);
                this.asm.bind(failed);
                this.recall(R1, address);
                this.recall(R0, page);
                this.fail_if(Cond::Eq, R0, pages.cast_signed(), Status::Fault);
                this.asm.alu(Alu::Mul, R0, SMALLEST_PAGE as i32);
                this.asm.alu(Alu::Add, R1, R0);
                this.asm.mov(R2, 1);
                this.page_in();
                this.fail_if(Cond::Ne, R0, Mapping::ORDINARY, Status::Fault);
            });
        });
        self.fail(Status::Fault);
        self.asm.bind(read);
    }
}
