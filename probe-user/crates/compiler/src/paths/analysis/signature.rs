//! What a function returns, and how to tell from one word that it has failed.
//!
//! A probe at a return address records just that word, so all such probes share one program.
//! The rest is computed in user space, by running on the word what `$failed` and `$retval` lower to.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use probe_binary::arch::abi::GoPassing;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::Prototype;
use probe_common::Status;
use probe_common::arch::{Arch, Register};
use probe_common::eval::{Evaluator, MemoryMachine};
use probe_common::plan::{
    BinaryOp, BufferId, Expr, Handler, HandlerBuilder, LocalId, Node, Plan, PlanBuilder, Space,
    Stmt, Width,
};
use probe_common::record::Field;
use probe_common::site_info::SiteKind;
use probe_host::error::Result;

use super::function::Target;
use super::slots::{Slot, Store};
use crate::places::Spot;
use crate::values::{Lowerer, Surroundings};

/// Where a result in memory is taken to lie, while a formula runs.
const SOME_ADDRESS: u64 = 1 << 16;

pub(crate) struct Signature {
    pub(crate) name: Option<String>,
    /// Its prototype is known.
    pub(crate) is_typed: bool,
    pub(crate) has_result: bool,
    /// Its result takes no register but the usual one.
    pub(super) has_narrow_result: bool,
    /// The registers that hold its first arguments.
    pub(crate) arguments: &'static [Register],
    /// Where its callers pass the address for a result in memory.
    pub(crate) result_address: Register,
    pub(crate) verdict: Option<Rc<Verdict>>,
    /// How to show the result, if the result register has all of it.
    plain_result: Option<(Formula, Field)>,
}

/// Tells a function's failures from its other results.
pub(crate) struct Verdict {
    /// Where the word that tells is at a return. `None` if it takes several, and the word is then `$failed`.
    pub(crate) slot: Option<Slot>,
    pub(super) result_address: Register,
    width: Width,
    formula: Formula,
}

/// A handler that needs one word, and that sends one record.
struct Formula {
    arch: Arch,
    handler: Handler,
    constants: Vec<u64>,
}

impl Target {
    pub(crate) fn spot(self, kind: SiteKind) -> Spot {
        Spot::hidden(kind, self.start())
    }
}

impl Signature {
    pub(crate) fn of(target: Target, around: Surroundings<'_>) -> Self {
        let (spot, mut plan) = (target.spot(SiteKind::Return), PlanBuilder::default());
        let mut lowerer = Lowerer::quiet(around, &spot, &mut plan);
        lowerer.result_address = Some(Expr::Register(lowerer.arch().result_register()));
        let prototype = lowerer.prototype();
        let is_typed = prototype.is_some();
        let has_result = is_typed && lowerer.has_result();
        let has_narrow_result = !target.is_go()
            && prototype.as_ref().is_some_and(|it| !has_result || it.result.is_word());
        let arguments = prototype.map_or(&[][..], |it| argument_registers(target, &it));
        let (verdict, result_address) =
            (Verdict::of(&mut lowerer), lowerer.result_address_register());
        let is_in_register = verdict.as_ref().is_none_or(Verdict::is_in_result_register);
        let plain_result = (has_result && is_in_register).then(|| plain_result(lowerer)).flatten();
        let name = spot.code.and_then(|code| code.function_name());
        Self {
            name,
            is_typed,
            has_result,
            has_narrow_result,
            arguments,
            result_address,
            verdict: verdict.map(Rc::new),
            plain_result,
        }
    }

    /// Whether the result register tells all that is shown of its result.
    pub(crate) fn is_plain(&self) -> bool {
        !self.has_result || self.plain_result.is_some()
    }

    /// The result as a record with one field.
    pub(crate) fn result_from(&self, word: u64) -> Option<(&Field, Vec<u8>)> {
        let (formula, field) = self.plain_result.as_ref()?;
        Some((field, formula.run(word, None)?))
    }
}

/// It stops at the first parameter that is neither a word nor, in Go, a pair such as an `error`.
fn argument_registers(target: Target, prototype: &Prototype) -> &'static [Register] {
    let (is_go, arch) = (target.is_go(), target.binary.arch());
    let all = if is_go { GoPassing::integer_registers(arch) } else { arch.argument_registers() };
    let words = prototype.parameters.iter().map_while(|(_, ty)| match ty.is_word() {
        true => Some(1),
        false => (is_go && ty.size() == Some(16)).then_some(2),
    });
    &all[..words.sum::<usize>().min(all.len())]
}

fn plain_result(mut lowerer: Lowerer<'_>) -> Option<(Formula, Field)> {
    let (arch, record) = (lowerer.arch(), lowerer.builder.buffer(0).buffer);
    let result = lowerer.result().ok()?;
    let captured = lowerer.capture(&result, record, "retval").ok()?;
    let needs_more = |node: Node<'_>| match node {
        Node::Expr(Expr::Register(register)) => *register != arch.result_register(),
        Node::Expr(Expr::Load { .. } | Expr::Anchor(_) | Expr::Context(_)) => true,
        _ => matches!(
            node,
            Node::Stmt(Stmt::Read { .. } | Stmt::ReadString { .. } | Stmt::Paste { .. })
        ),
    };
    let is_plain =
        lowerer.span.is_none() && !captured.body.iter().any(|it| Node::Stmt(it).any(needs_more));
    let field = Field { name: "retval".into(), slot: captured.slot };
    is_plain.then(|| (Formula::new(arch, lowerer.builder, captured.body, record), field))
}

impl Verdict {
    /// `lowerer` is at a return. `None` if no result means a failure, or if it can't be read.
    fn of(lowerer: &mut Lowerer<'_>) -> Option<Self> {
        let (arch, failed) = (lowerer.arch(), lowerer.failed().ok()?.truth().ok()?);
        if matches!(failed, Expr::Absent(_)) {
            return None;
        }
        let (width, slot, test) = match only_input(arch, &failed) {
            Some((width, slot)) => (width, Some(slot), failed),
            None => (Width::W64, None, Expr::Register(arch.result_register())),
        };
        let mut builder = lowerer.builder.clone();
        let record = builder.buffer(8);
        let formula =
            Formula::new(arch, builder, vec![record.poke(0, Width::W64, test)], record.buffer);
        // A small `std::optional` comes in one register, with its flag above its value.
        let flips = |byte: &i64| formula.run(1 << (8 * byte), slot) != formula.run(0, slot);
        let slot = slot.map(|slot| match slot.store {
            Store::Register(_) => slot.plus((0..8).find(flips).unwrap_or(0)),
            _ => slot,
        });
        Some(Self { slot, result_address: lowerer.result_address_register(), width, formula })
    }

    /// The word, for a handler at a return of the function.
    pub(crate) fn word(&self, lowerer: &mut Lowerer<'_>) -> Result<Expr> {
        let Some(Slot { store, offset }) = self.slot else { return lowerer.failed()?.truth() };
        let start = match (store, lowerer.result()?.location) {
            (Store::Register(register), _) => {
                return Ok(Expr::Register(register) >> (8 * offset.cast_unsigned()));
            }
            (Store::Result, Location::Memory(_, address)) => address,
            (Store::Frame, _) => lowerer.arch().call_without_frame(),
            _ => Expr::Absent(Status::Unsupported),
        };
        Ok(Expr::load(lowerer.pointer_space(), self.width, start.plus(offset.cast_unsigned())))
    }

    pub(crate) fn is_in_result_register(&self) -> bool {
        self.slot == Some(Slot::of_register(self.formula.arch.result_register()))
    }

    pub(crate) fn is_failure(&self, word: u64) -> bool {
        self.formula.run(word, self.slot).is_some_and(|record| record.first() == Some(&1))
    }

    /// Whether its failures are negative numbers, or pointers that stand for them.
    pub(crate) fn has_numbers(&self) -> bool {
        self.is_failure(u64::MAX) && !self.is_failure(1)
    }

    /// Whether two words are the same failure. An error number may have been widened on its way, and
    /// a `bool` or a tag has only its lowest byte.
    pub(crate) fn are_alike(&self, one: u64, other: u64) -> bool {
        if self.has_numbers() {
            one as u32 == other as u32
        } else {
            self.is_failure(one) && self.is_failure(other)
        }
    }
}

/// The one register or word of memory that an expression reads, if there is just one.
fn only_input(arch: Arch, expr: &Expr) -> Option<(Width, Slot)> {
    let (mut registers, mut loads, mut locals) = (BTreeSet::new(), Vec::new(), BTreeMap::new());
    Node::Expr(expr).walk(&mut |node| match node {
        Node::Expr(Expr::Register(register)) => _ = registers.insert(*register),
        Node::Stmt(Stmt::Set(local, value)) => _ = locals.insert(*local, value),
        Node::Expr(load @ Expr::Load { .. }) if !loads.contains(&load) => loads.push(load),
        _ => {}
    });
    let register = registers.pop_first().filter(|_| registers.is_empty())?;
    let (width, offset) = match loads[..] {
        [] => return Some((Width::W64, Slot::of_register(register))),
        [Expr::Load { address, width, .. }] => {
            let mut address = (**address).clone();
            without_locals(&mut address, &locals);
            (*width, offset_from(register, &address)?)
        }
        _ => return None,
    };
    // A function that returns its result in memory gives back that memory's address.
    let store = if register == arch.stack_pointer() { Store::Frame } else { Store::Result };
    Some((width, Slot { store, offset }))
}

fn without_locals(expr: &mut Expr, values: &BTreeMap<LocalId, &Expr>) {
    match expr {
        Expr::Local(local) if let Some(value) = values.get(local) => *expr = (*value).clone(),
        _ => expr.change_operands(&mut |operand| without_locals(operand, values)),
    }
}

/// How far a sum lies from a register, if it is that register plus a constant.
pub(super) fn offset_from(register: Register, sum: &Expr) -> Option<i64> {
    match sum {
        Expr::Register(own) => (*own == register).then_some(0),
        Expr::Binary(BinaryOp::Add, base, offset) => {
            Some(offset_from(register, base)?.wrapping_add(offset.as_const()?.cast_signed()))
        }
        Expr::Unary(probe_common::plan::UnaryOp::NonNull, pointer) => {
            offset_from(register, pointer)
        }
        _ => None,
    }
}

impl Formula {
    fn new(arch: Arch, builder: HandlerBuilder, mut body: Vec<Stmt>, record: BufferId) -> Self {
        body.push(Stmt::Emit { record, length: None });
        let (handler, constants) = builder.finish(body);
        Self { arch, handler, constants }
    }

    /// The word is in every register, unless its slot is in memory.
    fn run(&self, word: u64, slot: Option<Slot>) -> Option<Vec<u8>> {
        let in_memory = slot.filter(|slot| matches!(slot.store, Store::Frame | Store::Result));
        let stretch = |slot: Slot| {
            (
                Space::User,
                SOME_ADDRESS.wrapping_add_signed(slot.offset),
                word.to_le_bytes().to_vec(),
            )
        };
        let content = if in_memory.is_some() {
            SOME_ADDRESS
        } else {
            word << slot.map_or(0, |slot| 8 * slot.offset)
        };
        let machine = MemoryMachine {
            arch: self.arch,
            registers: self.arch.registers().map(|register| (register, content)).collect(),
            memory: in_memory.map(stretch).into_iter().collect(),
            ..MemoryMachine::default()
        };
        let (plan, mut sent) = (Plan::default(), None);
        let mut keep = |record: &[u8]| sent = Some(record.to_vec());
        Evaluator::new(&plan).run_handler(&self.handler, &self.constants, &machine, &mut keep);
        sent
    }
}
