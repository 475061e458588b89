//! The probe of one step: what it records, and the handler that does so.

use std::rc::Rc;

use probe_binary::arch::{Flow, Shift};
use probe_binary::debuginfo::location::Location;
use probe_binary::types::Kind as TypeKind;
use probe_common::Status;
use probe_common::path::StepHeader;
use probe_common::plan::{
    BufferRange, Expr, HandlerBuilder, PlanBuilder, Scoping, Stmt, Trigger, Word,
};
use probe_common::record::{Field, Shape, Slot};
use probe_common::site_info::SiteKind;

use super::log::{Entry, Log, ROW_SIZE};
use crate::installer::{At, Installer, shifted};
use crate::paths::analysis::{
    Callee, Function, Nesting, Signature, Slots, Store, Target, Tested, Transfer, Verdict,
    tested_at,
};
use crate::places::{CodeSpot, Placement, Spot};
use crate::values::{Limits, Lowerer, Operand, Surroundings, bound_by_lengths, call_frame_at};

/// The owners of steps come after those of all the sites that the user sees. Each step has its own,
/// so that the kernel can refuse one and take the others.
pub(super) const FIRST_OWNER: u32 = 1 << 28;
const MOST_TESTED: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// At the return address of the node's call. It records the result.
    Back,
    /// At the start of a function that is called through a pointer. It records the parameters.
    Entry,
    /// Where an exception is caught, or where a `switch` leads in a function that catches some.
    Landing,
    /// It records whether the condition holds, or where a `switch` leads.
    Fork,
    /// At an instruction that computes what may be returned.
    Computation,
    /// It records the arguments, or where a pointer leads.
    Call,
    /// At a return of a function that is called through a pointer, if a register can't tell its result.
    Exit,
}

pub(crate) struct Step {
    pub(crate) function: Target,
    pub(crate) node: usize,
    pub(crate) kind: Kind,
    pub(crate) fields: Rc<[Field]>,
    /// Its word is the one that tells a failure, and not just the result register.
    pub(crate) has_verdict: bool,
    pub(crate) is_refused: bool,
}

/// What a step shows beside its header.
pub(super) enum Values {
    None,
    Parameters(Target),
    Result(Target, Option<Rc<Verdict>>),
    /// What the instruction at one node compares, as it is at the node that gets the probe.
    Tested {
        comparison: usize,
        probed: usize,
    },
}

/// Adds the probes of one function to a plan.
pub(super) struct Prober<'a> {
    pub(super) plan: &'a mut PlanBuilder,
    pub(super) around: Surroundings<'a>,
    pub(super) log: Log,
    pub(super) function: &'a Function,
    pub(super) slots: &'a Slots,
}

/// A handler that so far only fills the values of a row.
struct Draft {
    builder: HandlerBuilder,
    row: BufferRange,
    fields: Vec<Field>,
    body: Vec<Stmt>,
    length: Option<Expr>,
    /// At a return, the word that tells a failure.
    word: Option<Expr>,
}

impl Values {
    pub(super) fn of_callee(
        callee: Option<&Callee>,
        kind: Kind,
        signature: impl FnOnce(Target) -> Rc<Signature>,
    ) -> Self {
        match (callee, kind) {
            (Some(Callee::Known(target, _)), Kind::Call) => Self::Parameters(*target),
            (Some(Callee::Known(target, _)), Kind::Back) => match signature(*target) {
                own if own.is_plain() => Self::None,
                own => Self::Result(*target, own.verdict.clone()),
            },
            _ => Self::None,
        }
    }
}

pub(super) fn takes_probe(code: &CodeSpot) -> bool {
    match code.binary.is_user() {
        // Leaving out the hits of other jumps would take a table that the run may not have.
        true => Placement::of(code.binary, code.address()).is_ok_and(|it| it.bypasses.is_empty()),
        false => code.code_at(code.address()).is_ok(),
    }
}

impl Prober<'_> {
    pub(super) fn add(&mut self, id: u32, node: usize, kind: Kind, values: &Values) -> Step {
        let (function, binary) = (self.function, self.function.target.binary);
        let step = Step {
            function: function.target,
            node,
            kind,
            fields: Rc::default(),
            has_verdict: false,
            is_refused: true,
        };
        let probed = match (kind, values) {
            (Kind::Back, _) => function.next(node),
            (_, Values::Tested { probed, .. }) => Some(*probed),
            _ => Some(node),
        };
        let Some(at) = probed else { return step };
        let (operation, arch) = (&function.nodes[node].operation, binary.arch());
        let code = CodeSpot::at(binary, function.nodes[at].address());
        let Draft { mut builder, row, fields, body, length, word } = self.draft(values, at, kind);
        let has_verdict = word.is_some();
        let bias = |builder: &mut HandlerBuilder| {
            Expr::Register(arch.program_counter()) - builder.site_constant(code.address())
        };
        let word = match (kind, &function.nodes[node].transfer, function.nodes[node].callee()) {
            (Kind::Back | Kind::Exit, ..) => word.unwrap_or(Expr::Register(arch.result_register())),
            (Kind::Fork, Transfer::Switch(target), _) => target - bias(&mut builder),
            (Kind::Fork, ..) => {
                operation.only_if.map_or_else(|| operation.instruction.is_taken(), |it| it.holds())
            }
            (Kind::Call, _, Some(Callee::Pointer(target))) => target.clone(),
            _ => Expr::Const(0),
        };
        let frame = match self
            .slots
            .pointed_at(at, arch.stack_pointer())
            .filter(|top| top.store == Store::Frame)
        {
            Some(top) => {
                Expr::Register(arch.stack_pointer())
                    - builder.site_constant(top.offset.cast_unsigned())
            }
            None => arch.call_with_cfa(call_frame_at(&code)),
        };
        let mut body = self.log.append(
            &mut builder,
            &code,
            row,
            Entry { site: id, frame, word, length },
            body,
        );
        if kind == Kind::Call && matches!(operation.instruction.flow, Flow::Branch { .. }) {
            body.insert(
                0,
                Stmt::when(operation.instruction.is_taken().equals(0), vec![Stmt::Return]),
            );
        }
        let is_refused = self.install(id, &code, builder, body).is_none();
        Step { fields: fields.into(), has_verdict, is_refused, ..step }
    }

    /// `None` if the instruction can't be probed.
    fn install(
        &mut self,
        id: u32,
        code: &CodeSpot,
        builder: HandlerBuilder,
        body: Vec<Stmt>,
    ) -> Option<()> {
        let (owner, address) = (FIRST_OWNER + id, code.address());
        takes_probe(code).then_some(())?;
        if !code.binary.is_user() {
            let trigger = Trigger::Instruction(code.code_at(address).ok()?);
            self.plan.add_site(trigger, owner, Scoping::Scoped, builder, body);
            return Some(());
        }
        let mut installer = Installer::new(self.plan, owner, Scoping::Scoped);
        installer.add_uprobe(At::instruction(code.binary, address), builder, body).ok()?;
        installer.finish().is_none().then_some(())
    }

    /// Shortens strings and containers, and then leaves out the largest values, until the rest fit in a row.
    fn draft(&mut self, values: &Values, node: usize, kind: Kind) -> Draft {
        let (mut left_out, mut around) = (Vec::new(), self.around);
        loop {
            let (draft, sizes) = self.try_draft(values, (node, kind), &left_out, around);
            let has_grown = self.plan.forget_additions();
            let is_too_large = draft.builder.size(draft.row.buffer) > ROW_SIZE;
            if is_too_large && let Some(limits) = shortened(around.limits) {
                around.limits = limits;
                continue;
            }
            around = self.around;
            let largest =
                (0..sizes.len()).filter(|at| !left_out.contains(at)).max_by_key(|at| sizes[*at]);
            match largest.filter(|_| has_grown || is_too_large) {
                Some(largest) => left_out.push(largest),
                None => return draft,
            }
        }
    }

    /// Gives the size of each value too.
    fn try_draft(
        &mut self,
        values: &Values,
        (node, kind): (usize, Kind),
        left_out: &[usize],
        around: Surroundings<'_>,
    ) -> (Draft, Vec<u32>) {
        let function = self.function;
        let (binary, one) = (function.target.binary, function.nodes[node].operation.instruction);
        let spot = match values {
            Values::Parameters(callee) => callee.spot(SiteKind::Entry),
            Values::Result(callee, _) => callee.spot(SiteKind::Return),
            Values::None | Values::Tested { .. } => Spot::hidden(
                SiteKind::Address,
                Nesting::of(CodeSpot::at(binary, one.address)).spot(),
            ),
        };
        let is_same_binary = spot.code.as_ref().is_some_and(|code| code.binary.name == binary.name);
        let mut lowerer = Lowerer::quiet(around, &spot, self.plan);
        if kind == Kind::Back {
            lowerer.result_address = result_address(self.slots, node, &lowerer);
        }
        lowerer.probed_at = Some(is_same_binary.then_some(one.address));
        let (arch, row) = (lowerer.arch(), lowerer.builder.buffer(StepHeader::SIZE));
        let operands = match values {
            Values::None => Vec::new(),
            Values::Parameters(_) => parameters(&mut lowerer),
            Values::Result(..) => {
                vec![("retval".to_owned(), on_its_own(&mut lowerer, Lowerer::result))]
            }
            Values::Tested { comparison, .. } => {
                let all = tested_at(function, node, *comparison, around);
                all.into_iter()
                    .filter_map(|it| tested(&mut lowerer, it))
                    .take(MOST_TESTED)
                    .collect()
            }
        };
        let word = match values {
            Values::Result(_, Some(verdict)) => {
                on_its_own(&mut lowerer, |it| verdict.word(it)).ok()
            }
            _ => None,
        };
        let (mut fields, mut body, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
        for (position, (name, operand)) in operands.into_iter().enumerate() {
            let before = lowerer.builder.size(row.buffer);
            let absent = |status| Slot { offset: 0, status: None, shape: Shape::Absent(status) };
            let slot = match operand {
                _ if left_out.contains(&position) => absent(Status::Truncated),
                Ok(operand) => lowerer.capture(&operand, row.buffer, &name).map_or(
                    absent(Status::Unsupported),
                    |captured| {
                        body.extend(captured.body);
                        captured.slot
                    },
                ),
                Err(status) => absent(status),
            };
            sizes.push(lowerer.builder.size(row.buffer) - before);
            fields.push(Field { name, slot });
        }
        bound_by_lengths(&mut Vec::from_iter(
            fields.iter_mut().map(|Field { name, slot }| (name.as_str(), slot)),
        ));
        let (start_tail, length) = lowerer.close_tail(row.buffer, false);
        body.splice(..0, start_tail);
        let mut builder = lowerer.builder;
        // The values were lowered for the callee's first or last instruction.
        let shift = match (kind, one.is_call()) {
            (Kind::Call, true) => Shift::before_call(arch),
            (Kind::Back, _) => Shift::after_return(arch),
            _ => Shift::default(),
        };
        let word = word.map(|word| {
            let local = builder.local();
            Expr::Local(local).after(shifted(vec![local.set(word)], &shift, &mut builder))
        });
        let body = shifted(body, &shift, &mut builder);
        (Draft { builder, row, fields, body, length, word }, sizes)
    }
}

/// The next smaller limits for a step's values, if there are any.
fn shortened(limits: Limits) -> Option<Limits> {
    let Limits { max_string, max_array, max_bytes, .. } = limits;
    let max_bytes = [64, 32, 24, 16].into_iter().find(|bytes| *bytes < max_bytes)?;
    let max_string = max_string.min(max_bytes * 3 / 4);
    Some(Limits { max_string, max_array: max_array.min(max_bytes / 8), max_bytes, ..limits })
}

type Named = (String, Result<Operand, Status>);

/// A step has no probe at its function's entry, so a value that needs one is absent.
fn on_its_own<'a, T>(
    lowerer: &mut Lowerer<'a>,
    lower: impl FnOnce(&mut Lowerer<'a>) -> probe_host::error::Result<T>,
) -> Result<T, Status> {
    let operand = lower(lowerer).map_err(|_| Status::Unsupported);
    if lowerer.span.take().is_some_and(|span| !span.carried.is_empty()) {
        Err(Status::OptimizedOut)
    } else {
        operand
    }
}

fn parameters(lowerer: &mut Lowerer<'_>) -> Vec<Named> {
    let all = lowerer.visible();
    let parameters = all.iter().filter(|visible| visible.parameter.is_some());
    parameters
        .map(|it| (it.name.clone(), on_its_own(lowerer, |lowerer| lowerer.read(it))))
        .collect()
}

/// `None` for a word of the line that is no variable, such as a keyword or a constant.
fn tested(lowerer: &mut Lowerer<'_>, Tested { text, copy }: Tested) -> Option<Named> {
    let root = text.trim_start_matches('*').split(['.', '-']).next()?;
    // Any word may happen to be a global of some other file.
    let is_known = copy.is_some() || lowerer.is_declared_here(root);
    let argument = lowerer.parse(&text).ok().filter(|_| is_known)?;
    let lowered = on_its_own(lowerer, |lowerer| lowerer.lower_argument(&argument));
    let operand = match (lowered, copy) {
        (Ok(operand), _) if operand.location.absence().is_none() => Ok(operand),
        (_, Some((register, ty))) => {
            Ok(Operand::computed(ty, Expr::Register(register), lowerer.pointer_space()))
        }
        (Err(Status::Unsupported), None) => return None,
        (other, None) => other,
    };
    let is_code = operand.as_ref().is_ok_and(|it| matches!(it.ty.kind(), TypeKind::Function(_)));
    let is_enumerator = !lowerer.has_variable(root)
        && operand.as_ref().is_ok_and(|it| matches!(it.location, Location::Word(Expr::Const(_))));
    (!is_code && !is_enumerator).then_some((text, operand))
}

/// At a return address, where the call has left a result in memory. It is in terms of the callee's return.
fn result_address(slots: &Slots, node: usize, callee: &Lowerer<'_>) -> Option<Expr> {
    let arch = callee.arch();
    let memory = slots.pointed_at(node.checked_sub(1)?, callee.result_address_register())?;
    let (register, near) = slots.register_into(node, memory.store)?;
    let popped = if register == arch.stack_pointer() { arch.pushed_by_call() } else { 0 };
    let offset = memory.offset.wrapping_sub(near).cast_unsigned();
    Some(Expr::Register(register) + offset.wrapping_add(popped))
}
