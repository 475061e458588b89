//! Translating DWARF's stack machine into the plan's expressions. Values exist only when a probe
//! fires, so nothing is evaluated here.

use gimli::{AttributeValue, DieReference, Expression, Operation, Reader as _, UnitOffset};
use probe_common::Status;
use probe_common::arch::{Arch, Register};
use probe_common::plan::{BinaryOp, Expr, Space, UnaryOp};

use super::location::{Description, Position};
use super::{Die, Scope, SectionBytes, Unit};
use crate::debuginfo::location::Location;
use crate::types::{Kind, Type};

/// The most operations and copied nodes that one location may take; real ones have a few dozen.
const MAX_STEPS: usize = 5000;
/// The most nodes in one value on the stack.
const MAX_NODES: usize = 500;
/// How deep branches and references to other variables may nest.
const MAX_NESTING: u32 = 24;

/// What a site knows about the running program.
pub trait Frame {
    fn arch(&self) -> Arch;
    fn space(&self) -> Space;
    /// The function and the place in it; none for a global.
    fn position(&self) -> Option<(Scope, Position)>;
    /// The run-time address of what was linked at `address`.
    fn address(&mut self, address: u64) -> Expr;
    fn thread_local(&mut self, offset: Expr) -> Expr;
    /// The CFA.
    fn call_frame(&mut self) -> Expr;
    fn register_at_entry(&mut self, register: Register) -> Expr;
}

impl Description {
    /// `ty` is that of the variable.
    pub fn locate(&self, frame: &mut dyn Frame, ty: &Type) -> Location {
        let width = match ty.kind() {
            Kind::Int { size: size @ 1..=4, .. } => size * 8,
            _ => 64,
        };
        Translator { frame, width, budget: MAX_STEPS, nesting: 0, at_entry: false }.locate(self)
    }
}

struct Translator<'a> {
    frame: &'a mut dyn Frame,
    /// The bits of the variable, if it is an integer.
    width: u8,
    budget: usize,
    nesting: u32,
    /// Registers stand for their values when the function was entered.
    at_entry: bool,
}

/// A value on the stack. It is kept extended to 64 bits by its type.
#[derive(Clone)]
struct Item {
    value: Expr,
    ty: Number,
}

#[derive(Clone, Copy, PartialEq)]
enum Number {
    Generic,
    Int {
        bits: u8,
        signed: bool,
    },
    /// Only its bits can be passed on.
    Float,
}

#[derive(Clone, Default)]
struct State {
    stack: Vec<Item>,
    /// Set by the operations that say that the object is not in memory.
    described: Option<Location>,
    pieces: Vec<(u64, Location)>,
}

type Translated<T> = Result<T, Status>;

/// A malformed description is treated like a missing one.
const MALFORMED: Status = Status::OptimizedOut;

impl Translator<'_> {
    fn locate(&mut self, description: &Description) -> Location {
        match description {
            Description::Known(location) => location.clone(),
            Description::Expression { unit, expression, .. } => {
                self.run(unit, *expression, 0, State::default())
            }
        }
    }

    /// Translates from the operation at `start` on.
    fn run(
        &mut self,
        unit: &'static Unit,
        expression: Expression<SectionBytes>,
        start: usize,
        state: State,
    ) -> Location {
        self.nesting += 1;
        let location = if self.nesting > MAX_NESTING {
            Err(Status::Unsupported)
        } else {
            self.run_nested(unit, expression, start, state)
        };
        self.nesting -= 1;
        location.unwrap_or_else(Location::Absent)
    }

    fn run_nested(
        &mut self,
        unit: &'static Unit,
        expression: Expression<SectionBytes>,
        mut at: usize,
        mut state: State,
    ) -> Translated<Location> {
        while at < expression.0.len() {
            self.spend(1)?;
            let mut rest = expression.0.range_from(at..);
            let operation =
                Operation::parse(&mut rest, unit.raw().encoding()).map_err(|_| MALFORMED)?;
            at = expression.0.len() - rest.len();
            let jump = |target: i16| at.checked_add_signed(target.into()).ok_or(MALFORMED);
            match operation {
                Operation::Skip { target } => at = jump(target)?,
                Operation::Bra { target } => match state.pop()?.value {
                    Expr::Const(0) => {}
                    Expr::Const(_) => at = jump(target)?,
                    condition => {
                        let taken = self.run(unit, expression, jump(target)?, state.clone());
                        let other = self.run(unit, expression, at, state);
                        let either = choose(&condition, taken, other);
                        return self.spend(either.node_count()).map(|()| either);
                    }
                },
                Operation::Piece { size_in_bits, bit_offset } => {
                    let piece = match (state.finish(self.frame.space()), bit_offset) {
                        (piece, None | Some(0)) => piece,
                        (piece, Some(offset)) if (1..=64).contains(&size_in_bits) => {
                            Location::word(piece.bits(offset, size_in_bits as u8))
                        }
                        _ => Location::Absent(Status::Unsupported),
                    };
                    self.spend(piece.node_count())?;
                    state.pieces.push((size_in_bits, piece));
                }
                operation => self.step(unit, operation, &mut state)?,
            }
        }
        Ok(if state.pieces.is_empty() {
            state.finish(self.frame.space())
        } else {
            Location::Pieces(state.pieces)
        })
    }

    fn step(
        &mut self,
        unit: &'static Unit,
        operation: Operation<SectionBytes>,
        state: &mut State,
    ) -> Translated<()> {
        let generic = |value| Item { value, ty: Number::Generic };
        let indexed = |index| unit.raw().address(index).map_err(|_| MALFORMED);
        let item = match operation {
            Operation::UnsignedConstant { value } => generic(Expr::Const(value)),
            Operation::SignedConstant { value } => generic(Expr::Const(value.cast_unsigned())),
            Operation::ConstantIndex { index } => generic(Expr::Const(indexed(index)?)),
            Operation::Address { address } => generic(self.frame.address(address)),
            Operation::AddressIndex { index } => generic(self.frame.address(indexed(index)?)),
            Operation::TLS => generic(self.frame.thread_local(state.pop()?.value)),
            Operation::CallFrameCFA => generic(self.frame.call_frame()),
            Operation::FrameOffset { offset } => {
                generic(self.frame_base().plus(offset.cast_unsigned()))
            }
            Operation::RegisterOffset { register, offset, base_type } => {
                self.register_plus(register, offset, number(unit, base_type))
            }
            Operation::TypedLiteral { base_type, value } => {
                let bits = (value.len().clamp(1, 8) * 8) as u8;
                Item::typed(
                    Location::Constant(value.slice().into()).bits(0, bits),
                    number(unit, base_type),
                )
            }
            Operation::Deref { base_type, size: size @ 1..=8, space: false } => {
                let value =
                    Location::memory(self.frame.space(), state.pop()?.value).bits(0, size * 8);
                Item::typed(value, number(unit, base_type))
            }
            Operation::Convert { base_type } => match (state.pop()?, number(unit, base_type)) {
                (Item { ty: Number::Float, .. }, _) | (_, Some(Number::Float)) => {
                    Item::typed(Expr::Const(0), None)
                }
                (item, ty) => Item::typed(item.value, ty),
            },
            Operation::Reinterpret { base_type } => {
                Item::typed(state.pop()?.value, number(unit, base_type))
            }
            Operation::EntryValue { expression } => self.entry_value(unit, Expression(expression)),
            // Only the debug info of the call site has this value.
            Operation::ParameterRef { .. } => generic(Expr::Absent(Status::OptimizedOut)),
            Operation::VariableValue { offset } => {
                let variable = referenced(unit, AttributeValue::DebugInfoRef(offset))?;
                let ty = variable.type_of();
                let size = ty.size().filter(|size| (1..=8).contains(size));
                let bits = size.ok_or(Status::Unsupported)? as u8 * 8;
                generic(self.locate_other(&variable).bits(0, bits).extend(bits, ty.is_signed()))
            }
            Operation::Call { offset } => {
                let callee = referenced(
                    unit,
                    match offset {
                        DieReference::UnitRef(offset) => AttributeValue::UnitRef(offset),
                        DieReference::DebugInfoRef(offset) => AttributeValue::DebugInfoRef(offset),
                    },
                )?;
                let Location::Memory(_, address) = self.locate_other(&callee) else {
                    return Err(Status::Unsupported);
                };
                generic(address)
            }
            Operation::Pick { index } => {
                let item = state.stack.iter().rev().nth(index.into()).ok_or(MALFORMED)?.clone();
                self.spend(item.value.node_count())?;
                item
            }
            Operation::Drop => return state.pop().map(drop),
            Operation::Swap => return state.sink_top(2),
            Operation::Rot => return state.sink_top(3),
            Operation::Nop => return Ok(()),
            Operation::Uninitialized => return state.describe(Location::OPTIMIZED_OUT),
            Operation::Register { register } => {
                return state.describe(Location::word(self.register(register)));
            }
            Operation::ImplicitValue { data } => {
                return state.describe(Location::Constant(data.slice().into()));
            }
            Operation::StackValue => {
                let value = state.pop()?.value;
                return state.describe(Location::word(value));
            }
            Operation::ImplicitPointer { value, byte_offset } => {
                let target =
                    self.locate_other(&referenced(unit, AttributeValue::DebugInfoRef(value))?);
                return state.describe(Location::PointerTo(Box::new(
                    target.part(byte_offset.cast_unsigned(), None),
                )));
            }
            operation => arithmetic(&operation, state, unit.is_from_gcc, self.width)?,
        };
        // Some operations repeat their operand, so a run of them grows exponentially.
        if item.value.node_count() > MAX_NODES {
            return Err(Status::Unsupported);
        }
        state.stack.push(item);
        Ok(())
    }

    fn spend(&mut self, steps: usize) -> Translated<()> {
        self.budget = self.budget.checked_sub(steps).ok_or(Status::Unsupported)?;
        Ok(())
    }

    fn register(&mut self, register: gimli::Register) -> Expr {
        let arch = self.frame.arch();
        match (arch.dwarf_register(register.0), self.frame.position()) {
            (Some(register), Some((_, position))) if register == arch.program_counter() => {
                self.frame.address(position.address)
            }
            (Some(register), _) if self.at_entry => self.frame.register_at_entry(register),
            (Some(register), _) => Expr::Register(register),
            (None, _) => Expr::Absent(Status::Unsupported),
        }
    }

    fn register_plus(
        &mut self,
        register: gimli::Register,
        offset: i64,
        ty: Option<Number>,
    ) -> Item {
        Item::typed(self.register(register).plus(offset.cast_unsigned()), ty)
    }

    fn frame_base(&mut self) -> Expr {
        let described =
            self.frame.position().and_then(|(scope, position)| scope.frame_base(Some(position)));
        match described.map(|description| self.locate(&description)) {
            Some(Location::Memory(_, base) | Location::Word(base)) => base,
            other => {
                Expr::Absent(other.and_then(|location| location.absence()).unwrap_or(MALFORMED))
            }
        }
    }

    fn entry_value(&mut self, unit: &'static Unit, expression: Expression<SectionBytes>) -> Item {
        let mut operations = expression.operations(unit.raw().encoding());
        let (first, is_alone) = (operations.next(), operations.next() == Ok(None));
        let was_at_entry = std::mem::replace(&mut self.at_entry, true);
        let item = match first {
            Ok(Some(Operation::Register { register })) if is_alone => {
                Item { value: self.register(register), ty: Number::Generic }
            }
            Ok(Some(Operation::RegisterOffset { register, offset, base_type })) if is_alone => {
                self.register_plus(register, offset, number(unit, base_type))
            }
            // Memory may have changed since.
            _ => Item { value: Expr::Absent(Status::OptimizedOut), ty: Number::Generic },
        };
        self.at_entry = was_at_entry;
        item
    }

    fn locate_other(&mut self, variable: &Die) -> Location {
        let place = self.frame.position();
        // A reference may be to the abstract variable, whose instance in this scope has the location.
        let scopes = place.into_iter().flat_map(|(scope, _)| scope.outwards());
        let instance = scopes
            .flat_map(Scope::variables)
            .map(|variable| variable.die)
            .find(|die| die.is_instance_of(variable));
        self.locate(
            &instance.as_ref().unwrap_or(variable).describe(place.map(|(_, position)| position)),
        )
    }
}

impl State {
    fn pop(&mut self) -> Translated<Item> {
        self.stack.pop().ok_or(MALFORMED)
    }

    fn sink_top(&mut self, depth: usize) -> Translated<()> {
        let from = self.stack.len().checked_sub(depth).ok_or(MALFORMED)?;
        self.stack[from..].rotate_right(1);
        Ok(())
    }

    fn describe(&mut self, location: Location) -> Translated<()> {
        self.described = Some(location);
        Ok(())
    }

    fn finish(&mut self, space: Space) -> Location {
        let in_memory = self.stack.pop().map(|item| Location::memory(space, item.value));
        self.stack.clear();
        self.described.take().or(in_memory).unwrap_or(Location::OPTIMIZED_OUT)
    }
}

impl Item {
    /// `None` is a type that the plan's words can't hold.
    fn typed(value: Expr, ty: Option<Number>) -> Self {
        match ty {
            Some(ty @ Number::Int { bits, signed }) => {
                Self { value: value.extend(bits, signed), ty }
            }
            Some(ty) => Self { value, ty },
            None => Self { value: Expr::Absent(Status::Unsupported), ty: Number::Generic },
        }
    }
}

fn referenced(unit: &Unit, reference: AttributeValue<SectionBytes>) -> Translated<Die> {
    unit.target(reference).and_then(|id| unit.dwarf.die(id)).ok_or(MALFORMED)
}

fn number(unit: &'static Unit, base_type: UnitOffset) -> Option<Number> {
    if base_type.0 == 0 {
        return Some(Number::Generic);
    }
    let die = unit.die(base_type)?;
    match die.as_type().kind() {
        // clang describes a one-bit integer only by its name.
        Kind::Int { name, signed, .. } if name.ends_with("signed_1") => {
            Some(Number::Int { bits: 1, signed: *signed })
        }
        Kind::Int { size: size @ 1..=8, signed, .. } => {
            Some(Number::Int { bits: size * 8, signed: *signed })
        }
        Kind::Float { size: ..=8, .. } => Some(Number::Float),
        _ => None,
    }
}

fn arithmetic(
    operation: &Operation<SectionBytes>,
    state: &mut State,
    is_from_gcc: bool,
    width: u8,
) -> Translated<Item> {
    let right = state.pop()?;
    let result = |value, ty| Ok(Item::typed(value, Some(ty).filter(|ty| *ty != Number::Float)));
    let is_signed = |ty| !matches!(ty, Number::Int { signed: false, .. });
    match operation {
        Operation::Neg => return result(right.value.unary(UnaryOp::Negate), right.ty),
        // LLVM means the one bit of a comparison's result.
        Operation::Not
            if !is_from_gcc
                && matches!(&right.value, Expr::Binary(op, ..) if op.is_comparison()) =>
        {
            return result(right.value.is_zero(), right.ty);
        }
        Operation::Not => return result(right.value.unary(UnaryOp::Complement), right.ty),
        Operation::PlusConstant { value } => return result(right.value.plus(*value), right.ty),
        Operation::Abs => {
            let is_negative =
                right.value.clone().with_const(BinaryOp::Lt { signed: is_signed(right.ty) }, 0);
            return result(
                is_negative.select(right.value.clone().unary(UnaryOp::Negate), right.value),
                right.ty,
            );
        }
        _ => {}
    }
    let Item { value: mut left, ty } = state.pop()?;
    let (signed, bits) = (is_signed(ty), if let Number::Int { bits, .. } = ty { bits } else { 64 });
    let op = match operation {
        Operation::Plus => BinaryOp::Add,
        Operation::Minus => BinaryOp::Sub,
        Operation::Mul => BinaryOp::Mul,
        Operation::Div => BinaryOp::Div { signed },
        // gcc uses it for the unsigned remainder, as DWARF means it, and LLVM for the signed one.
        Operation::Mod => {
            BinaryOp::Rem { signed: signed && (ty != Number::Generic || !is_from_gcc) }
        }
        Operation::And => BinaryOp::And,
        Operation::Or => BinaryOp::Or,
        Operation::Xor => BinaryOp::Xor,
        Operation::Shl => BinaryOp::Shl,
        Operation::Shr => BinaryOp::Shr { signed: false },
        Operation::Shra => BinaryOp::Shr { signed: true },
        Operation::Eq => BinaryOp::Eq,
        Operation::Ne => BinaryOp::Ne,
        Operation::Lt => BinaryOp::Lt { signed },
        Operation::Le => BinaryOp::Le { signed },
        Operation::Gt => BinaryOp::Gt { signed },
        Operation::Ge => BinaryOp::Ge { signed },
        _ => return Err(Status::Unsupported),
    };
    let mut right = right.value;
    if ty == Number::Generic {
        match op {
            BinaryOp::Div { signed: true } | BinaryOp::Rem { signed: true } => {
                (left, right) = (if_sign_is_sure(left, width), if_sign_is_sure(right, width));
            }
            BinaryOp::Shr { signed: false } if !is_from_gcc => left = unless_extended(left, width),
            BinaryOp::Shr { signed: true } => left = if_sign_is_sure(left, width),
            BinaryOp::Lt { .. }
            | BinaryOp::Le { .. }
            | BinaryOp::Gt { .. }
            | BinaryOp::Ge { .. } => {
                (left, right) = (if_sign_is_sure(left, 64), if_sign_is_sure(right, 64));
            }
            _ => {}
        }
    }
    if let BinaryOp::Shr { signed } = op {
        left = left.extend(bits, signed);
    }
    result(
        left.binary(op, right),
        if op.is_comparison() && ty != Number::Float { Number::Generic } else { ty },
    )
}

/// Compilers apply signed operations to narrow numbers without extending their signs first, and
/// DWARF doesn't say how wide an untyped operand is. So it is absent where it would be another
/// number with the `width` of the variable, of the load or mask that it comes from, or of an `int`.
fn if_sign_is_sure(operand: Expr, width: u8) -> Expr {
    // A shift to the top is how a compiler begins to extend a sign.
    if matches!(operand, Expr::Const(_) | Expr::Binary(BinaryOp::Shl, ..)) {
        return operand;
    }
    let own_width = match &operand {
        Expr::Load { width, .. } => width.bits(),
        Expr::Binary(BinaryOp::And, _, mask) if **mask == Expr::Const(0xff) => 8,
        Expr::Binary(BinaryOp::And, _, mask) if **mask == Expr::Const(0xffff) => 16,
        _ => 32,
    };
    let top = operand.clone().with_const(BinaryOp::Shr { signed: false }, (own_width - 1).into());
    let may_be_negative = top.with_const(BinaryOp::Eq, 1);
    let is_doubtful = match (own_width, width) {
        (64, 64) => return operand,
        (_, 64) => may_be_negative,
        _ => {
            operand.clone().extend(width.min(own_width), true).binary(BinaryOp::Ne, operand.clone())
        }
    };
    is_doubtful.select(Expr::Absent(Status::OptimizedOut), operand)
}

/// LLVM also shifts a narrow unsigned number with other bits above it: its top bit repeated, or
/// whatever lies beside it in the stack.
fn unless_extended(operand: Expr, width: u8) -> Expr {
    if width == 64 {
        return operand;
    }
    if matches!(operand, Expr::Load { .. }) {
        let above = operand.clone().with_const(BinaryOp::Shr { signed: false }, width.into());
        return above.select(Expr::Absent(Status::OptimizedOut), operand);
    }
    let upper_end = if width == 32 { 64 } else { 32 };
    let upper = operand.clone().unary(UnaryOp::Complement).extend(upper_end, false);
    let zeros = upper.with_const(BinaryOp::Shr { signed: false }, (width - 1).into());
    zeros.select(operand, Expr::Absent(Status::OptimizedOut))
}

/// Joins the two ways that a branch can go.
fn choose(condition: &Expr, taken: Location, other: Location) -> Location {
    let select = |a, b| condition.clone().select(a, b);
    match (taken, other) {
        (Location::Memory(space, a), Location::Memory(_, b)) => {
            Location::memory(space, select(a, b))
        }
        (Location::Word(a), Location::Word(b)) => Location::word(select(a, b)),
        (Location::Word(a), Location::Absent(status)) => {
            Location::word(select(a, Expr::Absent(status)))
        }
        (Location::Absent(status), Location::Word(b)) => {
            Location::word(select(Expr::Absent(status), b))
        }
        (Location::Pieces(a), Location::Pieces(b)) if a.len() == b.len() => Location::Pieces(
            a.into_iter()
                .zip(b)
                .map(|((bits, a), (_, b))| (bits, choose(condition, a, b)))
                .collect(),
        ),
        (Location::Absent(status), Location::Absent(_)) => Location::Absent(status),
        _ => Location::Absent(Status::Unsupported),
    }
}
