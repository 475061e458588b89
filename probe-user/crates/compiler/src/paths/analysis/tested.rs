//! The values that a condition tests, as expressions that can be lowered at its branch.
//!
//! The source line names them best. The code names them too, by the variables that hold what it compares.

use probe_binary::arch::{Address, Flow, Holder, Input};
use probe_binary::debuginfo::dwarf::Scope;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::arch::Register;
use probe_common::plan::{Expr, PlanBuilder};
use probe_common::site_info::SiteKind;

use super::function::{Function, Transfer};
use super::position::Nesting;
use super::signature::offset_from;
use crate::lang::lexer::is_word;
use crate::places::{CodeSpot, Spot};
use crate::values::{Lowerer, Surroundings};

/// How many instructions before a comparison are searched for its inputs.
const REACH: usize = 12;
const MOST_NAMES: usize = 12;

pub(crate) struct Tested {
    pub(crate) text: String,
    /// A register that has its value at the branch, for where the debug info has lost it by then.
    pub(crate) copy: Option<(Register, Type)>,
}

struct Slice<'a> {
    function: &'a Function,
    around: Surroundings<'a>,
}

/// `comparison` is the node whose inputs decide, and `node` the one that is probed.
pub(crate) fn tested_at(
    function: &Function,
    node: usize,
    comparison: usize,
    around: Surroundings<'_>,
) -> Vec<Tested> {
    let slice = Slice { function, around };
    let position = slice.spot(comparison).position_in_source(around.targets);
    let written = position
        .source
        .as_deref()
        .filter(|_| !slice.is_inexact())
        .map(names_in)
        .unwrap_or_default();
    let mut all = Vec::from_iter(written.into_iter().map(|text| Tested { text, copy: None }));
    for input in &function.nodes[comparison].operation.inputs {
        let Some((text, ty, is_copy)) = slice.name(comparison, *input, REACH) else { continue };
        let is_kept = |register| {
            let is_written = |at: usize| {
                function.nodes[at]
                    .operation
                    .outputs
                    .iter()
                    .any(|(it, _)| *it == Holder::Register(register))
            };
            comparison <= node && !(comparison..node).any(is_written)
        };
        let copy = match input {
            Holder::Register(register) if is_copy && is_kept(*register) => Some((*register, ty)),
            _ => None,
        };
        match all.iter_mut().find(|known| known.text.replace("->", ".") == text.replace("->", "."))
        {
            Some(known) => known.copy = known.copy.take().or(copy),
            None => all.insert(0, Tested { text, copy }),
        }
    }
    all.retain(|it| it.copy.is_some() || !slice.is_inexact());
    all
}

/// The node at which to probe one that goes by the flags. That is an earlier one if the straight code
/// after the comparison overwrites what it compared, as on arm64 a result does a parameter.
/// `is_step` tells the nodes whose probes must stay before it, and `takes_probe` those that can have one.
pub(crate) fn before_inputs_change(
    function: &Function,
    node: usize,
    comparison: usize,
    is_step: impl Fn(usize) -> bool,
    takes_probe: impl Fn(&CodeSpot) -> bool,
) -> usize {
    let compared = &function.nodes[comparison].operation.inputs;
    let overwrites = |at: &usize| {
        function.nodes[*at].operation.outputs.iter().any(|(holder, _)| compared.contains(holder))
    };
    let can_be_passed = |at: &usize| {
        let operation = &function.nodes[*at].operation;
        let is_plain = operation.instruction.flow == Flow::Next && !operation.reads_flags;
        is_plain && !is_step(*at) && function.only_predecessor(at + 1) == Some(*at)
    };
    let spot = |at: usize| CodeSpot::at(function.target.binary, function.nodes[at].address());
    // In the code of another inlined call, the line's names would mean other variables.
    let call = |at: usize| Nesting::of(spot(at)).spot().scope.map(Scope::instance);
    let suits = |at: &usize| call(*at) == call(comparison) && takes_probe(&spot(*at));
    let passed = Vec::from_iter((comparison + 1..node).rev().take_while(can_be_passed));
    let first_change = passed.iter().copied().rfind(overwrites);
    let mut candidates = passed.into_iter().filter(|at| Some(*at) <= first_change);
    candidates.find(suits).unwrap_or(node)
}

impl Slice<'_> {
    /// Go's optimiser leaves a variable's name on values that it no longer has. There, only a
    /// register that is compared, and that just one variable claims, is shown.
    fn is_inexact(&self) -> bool {
        self.function.target.start().scope.is_some_and(|scope| scope.unit().is_optimized_go)
    }

    fn spot(&self, node: usize) -> CodeSpot {
        Nesting::of(CodeSpot::at(self.function.target.binary, self.function.nodes[node].address()))
            .spot()
    }

    /// What a holder has just before a node: its name, its type, and whether that is its very value
    /// and not something computed from it.
    fn name(&self, node: usize, holder: Holder, reach: usize) -> Option<(String, Type, bool)> {
        if let Some((name, ty)) = self.variable_in(node, holder) {
            return Some((name, ty, true));
        }
        if let Holder::Memory(Address::Based(base, offset)) = holder {
            let (pointer, ty, _) =
                self.name(node, Holder::Register(base), reach).filter(|it| it.2)?;
            let (Kind::Pointer(target) | Kind::Reference(target)) = ty.kind() else { return None };
            let (path, ty) = member_at(target, offset.try_into().ok()?)?;
            let text = match path.strip_prefix('.') {
                Some(rest) if !self.function.is_go => format!("{pointer}->{rest}"),
                Some(_) => format!("{pointer}{path}"),
                None => format!("*{pointer}"),
            };
            return Some((text, ty, true));
        }
        let (earlier, reach) = (self.function.only_predecessor(node)?, reach.checked_sub(1)?);
        let (transfer, operation) =
            (&self.function.nodes[earlier].transfer, &self.function.nodes[earlier].operation);
        if matches!(transfer, Transfer::Call(_)) || !matches!(holder, Holder::Register(_)) {
            return None;
        }
        match operation.copies {
            _ if operation.outputs.iter().all(|(output, _)| *output != holder) => {
                self.name(earlier, holder, reach)
            }
            Some(Input::Held(from)) if operation.only_if.is_none() => {
                let (text, ty, is_copy) = self.name(earlier, from, reach)?;
                let is_whole = ty.size().is_some_and(|size| size <= operation.copied_size);
                Some((text, ty, is_copy && is_whole))
            }
            _ => {
                let (text, ty, _) = operation
                    .inputs
                    .iter()
                    .find_map(|input| self.name(earlier, *input, reach / 2))?;
                Some((text, ty, false))
            }
        }
    }

    fn variable_in(&self, node: usize, holder: Holder) -> Option<(String, Type)> {
        let code = self.spot(node);
        let global = match holder {
            Holder::Memory(Address::Fixed(address)) => {
                code.binary.symbols().starting_at(address).find(|symbol| !symbol.is_function())
            }
            _ => None,
        };
        let spot = Spot::hidden(SiteKind::Address, code);
        let mut plan = PlanBuilder::default();
        let mut lowerer = Lowerer::quiet(self.around, &spot, &mut plan);
        if let Some(symbol) = global {
            return Some((symbol.name.to_owned(), lowerer.name(symbol.name).ok()?.ty));
        }
        let all = lowerer.visible();
        let mut claims = all.iter().rev().filter_map(|visible| {
            let operand = lowerer.read(visible).ok()?;
            let (path, ty) = match (&operand.location, holder) {
                (Location::Word(Expr::Register(own)), Holder::Register(register))
                    if *own == register =>
                {
                    (String::new(), operand.ty)
                }
                (Location::Memory(_, address), Holder::Memory(Address::Based(base, offset))) => {
                    member_at(
                        &operand.ty,
                        offset.checked_sub(offset_from(base, address)?)?.try_into().ok()?,
                    )?
                }
                _ => return None,
            };
            Some((format!("{}{path}", visible.name), ty))
        });
        claims.next().filter(|_| !self.is_inexact() || claims.next().is_none())
    }
}

/// The scalar that starts so many bytes into an object, with its path, such as `.addr.port`.
fn member_at(ty: &Type, offset: u64) -> Option<(String, Type)> {
    if ty.record().is_none() {
        return (offset == 0 && ty.is_word()).then(|| (String::new(), ty.clone()));
    }
    ty.named_members().into_iter().filter(|member| member.bits.is_none()).find_map(|member| {
        let within =
            offset.checked_sub(member.bit_offset / 8).filter(|it| Some(*it) < member.ty.size())?;
        let (rest, ty) = member_at(&member.ty, within)?;
        Some((format!(".{}{rest}", member.name?), ty))
    })
}

/// The variables and members that a line reads, such as `request->size`.
fn names_in(line: &str) -> Vec<String> {
    let line = line.split("//").next().and_then(|it| it.split("/*").next()).unwrap_or(line);
    let mut names = Vec::new();
    // Every other piece is within quotes.
    for mut rest in line.split('"').step_by(2) {
        while let Some(start) = rest.find(is_word) {
            let (before, from) = rest.split_at(start);
            let mut end = 0;
            let mut receiver = 0;
            loop {
                end += from[end..].find(|c| !is_word(c)).unwrap_or(from.len() - end);
                let link = ["->", "."].into_iter().find(|link| {
                    from[end..].strip_prefix(link).is_some_and(|after| after.starts_with(is_word))
                });
                let Some(link) = link else { break };
                (receiver, end) = (end, end + link.len());
            }
            rest = &from[end..];
            let after = rest.trim_start();
            let name = &from[..if after.starts_with('(') { receiver } else { end }];
            let is_set =
                after.starts_with(":=") || (after.starts_with('=') && !after.starts_with("=="));
            let is_member = before.ends_with(['.', ':']) || before.ends_with("->");
            let is_name = name.starts_with(|c: char| !c.is_ascii_digit());
            if is_name && !is_set && !is_member && !names.iter().any(|known| known == name) {
                names.push(name.to_owned());
            }
        }
    }
    names.truncate(MOST_NAMES);
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_names_what_it_reads() {
        let names = |line| names_in(line).join(" ");
        assert_eq!(names("if (request->size > limit) /* too big */"), "request->size limit");
        assert_eq!(names("if err := s.items.Check(key, \"a b\"); n == 0x10 {"), "if s.items key n");
        assert_eq!(names("total = f(x).len + a[i].b;"), "x a i");
    }
}
