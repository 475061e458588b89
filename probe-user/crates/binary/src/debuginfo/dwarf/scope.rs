//! A function's tree of inlined copies and blocks, and the variables in each.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use gimli::UnitOffset;
use gimli::constants as dw;
use probe_host::notice;

use super::{Die, Language, LineRow, Position, Unit, disjoint};
use crate::types::Prototype;

/// Rust opens a scope for each `let`, so a long function has some hundreds.
const MAX_SCOPE_DEPTH: usize = 4096;

/// gcc declares these for a constructor or destructor, and only some of its variants take them.
const VARIANT_PARAMETERS: [&str; 2] = ["__in_chrg", "__vtt_parm"];

/// The hidden parameter of a generic Go function. Only some builds describe it.
const GO_DICTIONARY: &str = ".dict";

/// An out-of-line function, a copy inlined in it, or a block of either.
#[derive(Clone, Copy)]
pub struct Scope {
    tree: &'static Tree,
    index: usize,
}

struct Tree {
    unit: &'static Unit,
    /// Parents before their children; the function itself is first.
    nodes: Vec<Node>,
    /// The nops at its start that DWARF leaves out. Its ranges have them.
    patch_area: Range<u64>,
    /// The function and its inlined copies, by the file that declares them, each with its line and in that order.
    by_declaration: OnceCell<BTreeMap<&'static str, Vec<(u32, Scope)>>>,
}

struct Node {
    offset: UnitOffset,
    is_block: bool,
    parent: Option<usize>,
    /// In the order given. A single one may be empty.
    ranges: Vec<Range<u64>>,
    entry_address: Option<u64>,
    declared_at: OnceCell<Option<(&'static str, u32)>>,
    variables: OnceCell<Vec<Variable>>,
}

#[derive(Clone)]
pub struct Variable {
    pub name: &'static str,
    pub die: Die,
    pub is_parameter: bool,
    /// Go lists a function's results among its parameters.
    pub is_result: bool,
}

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.tree, other.tree) && self.index == other.index
    }
}

impl Scope {
    pub(super) fn read_function(function: &Die) -> Option<Self> {
        let unit = function.unit;
        let raw = unit.raw();
        let mut cursor = raw.entries_at_offset(function.entry.offset()).ok()?;
        let mut nodes = Vec::new();
        // The open entries' depths and nodes; `None` within a nested function.
        let mut open: Vec<(isize, Option<usize>)> = Vec::new();
        while let Ok(Some(entry)) = cursor.next_dfs() {
            while open.pop_if(|(depth, _)| *depth >= entry.depth()).is_some() {}
            let parent = match open.last() {
                None if nodes.is_empty() => None,
                None => break,
                Some((_, None)) => continue,
                Some((_, parent)) => *parent,
            };
            if parent.is_some()
                && !matches!(entry.tag(), dw::DW_TAG_lexical_block | dw::DW_TAG_inlined_subroutine)
            {
                open.push((entry.depth(), None));
                continue;
            }
            if open.len() > MAX_SCOPE_DEPTH {
                notice::warn(format_args!(
                    "the DWARF of `{}` is left out: its scopes nest over {MAX_SCOPE_DEPTH} deep",
                    function.name().unwrap_or_default()
                ));
                return None;
            }
            let ranges = unit.ranges(entry);
            let entry_address =
                entry.attr(dw::DW_AT_entry_pc).and_then(|given| match given.udata_value() {
                    Some(distance) => ranges.first()?.start.checked_add(distance),
                    None => raw.attr_address(given.value()).ok()?,
                });
            open.push((entry.depth(), Some(nodes.len())));
            nodes.push(Node {
                offset: entry.offset(),
                is_block: entry.tag() == dw::DW_TAG_lexical_block,
                parent,
                ranges,
                entry_address,
                declared_at: OnceCell::new(),
                variables: OnceCell::new(),
            });
        }
        let mut patch_area = 0..0;
        if let Some(first) = nodes.first_mut()?.ranges.first_mut() {
            patch_area = unit.patch_area_before(first.start);
            first.start = patch_area.start;
        }
        Some(Self::root(unit, nodes, patch_area))
    }

    fn root(unit: &'static Unit, nodes: Vec<Node>, patch_area: Range<u64>) -> Self {
        let tree = Tree { unit, nodes, patch_area, by_declaration: OnceCell::new() };
        Self { tree: Box::leak(Box::new(tree)), index: 0 }
    }

    /// A dropped function at the place of its twin, without its blocks and inlined copies.
    pub(super) fn moved_to(self, code: Range<u64>) -> Option<Self> {
        let size = code.end - code.start;
        // Its location lists still count from 0, and must not reach the new place.
        let fits = size < code.start && self.ranges().any(|own| own.end - own.start == size);
        let node = Node {
            ranges: vec![code],
            entry_address: None,
            declared_at: OnceCell::new(),
            variables: OnceCell::new(),
            ..*self.node()
        };
        fits.then(|| Self::root(self.unit(), vec![node], 0..0))
    }

    pub(super) fn patch_area(self) -> Range<u64> {
        self.tree.patch_area.clone()
    }

    fn node(self) -> &'static Node {
        &self.tree.nodes[self.index]
    }

    fn sibling(self, index: usize) -> Self {
        Self { index, ..self }
    }

    pub fn unit(self) -> &'static Unit {
        self.tree.unit
    }

    pub fn die(self) -> Option<Die> {
        self.unit().die(self.node().offset)
    }

    /// The language of the source. After link-time optimisation, the unit's own says little.
    pub fn source_unit(self) -> &'static Unit {
        let origins = self.instance().die().into_iter().flat_map(|die| die.lineage());
        origins
            .map(|die| die.unit)
            .filter(|unit| unit.language != Language::Other)
            .last()
            .unwrap_or(self.unit())
    }

    /// Its DWARF was made from Go's table of functions, and has no variables and no types.
    pub fn has_only_lines(self) -> bool {
        self.unit().dwarf.files.main.has_made_sections()
    }

    /// The out-of-line function that holds it.
    pub fn function(self) -> Self {
        self.sibling(0)
    }

    /// This scope, then those around it.
    pub fn outwards(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |scope| Some(scope.sibling(scope.node().parent?)))
    }

    /// The function or inlined copy that it is, or is a block of.
    pub fn instance(self) -> Self {
        self.outwards().find(|scope| !scope.node().is_block).unwrap_or(self.function())
    }

    /// For an inlined copy, the function or copy that it was inlined in.
    pub fn inlined_in(self) -> Option<Self> {
        Some(self.instance().outwards().nth(1)?.instance())
    }

    /// The calls that are under way in it, innermost first: inlined copies, then the function.
    pub fn calls(self) -> impl Iterator<Item = Self> {
        let instances = std::iter::successors(Some(self.instance()), |inner| inner.inlined_in());
        instances.filter(|instance| !instance.is_rejoined_part())
    }

    /// The function, and every copy inlined in it.
    pub fn instances(self) -> impl Iterator<Item = Self> {
        self.all().filter(|scope| !scope.node().is_block)
    }

    /// The instances that a file declares up to a line, each with its own line, the nearest last.
    pub fn instances_declared_by(self, file: &str, line: u32) -> &'static [(u32, Self)] {
        let files = self.tree.by_declaration.get_or_init(|| {
            let mut files: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for copy in self.instances() {
                if let Some((file, line)) = copy.declared_at() {
                    files.entry(file).or_default().push((line, copy));
                }
            }
            files.values_mut().for_each(|copies| copies.sort_by_key(|(line, _)| *line));
            files
        });
        let copies = files.get(file).map_or(&[][..], Vec::as_slice);
        &copies[..copies.partition_point(|(own, _)| *own <= line)]
    }

    fn all(self) -> impl DoubleEndedIterator<Item = Self> {
        (0..self.tree.nodes.len()).map(move |index| self.sibling(index))
    }

    pub fn name(self) -> Option<Cow<'static, str>> {
        self.instance().die()?.full_name()
    }

    pub fn ranges(self) -> impl Iterator<Item = Range<u64>> {
        self.node().ranges.iter().filter(|range| !range.is_empty()).cloned()
    }

    pub fn contains(self, address: u64) -> bool {
        self.node().ranges.iter().any(|range| range.contains(&address))
    }

    /// Also true just past a range: a statement that left no code is marked at the next instruction.
    pub fn touches(self, address: u64) -> bool {
        self.node().entry_address == Some(address)
            || self.node().ranges.iter().any(|range| (range.start..=range.end).contains(&address))
    }

    pub fn entry(self) -> Option<u64> {
        self.node().entry_address.or_else(|| Some(self.first_range_of_its_own()?.start))
    }

    /// Even without optimisation, LLVM may compute the constants of an inlined copy at the start
    /// of the outer function. That code has no line.
    fn first_range_of_its_own(self) -> Option<&'static Range<u64>> {
        let ranges = &self.node().ranges;
        let has_line = |range: &&Range<u64>| {
            self.unit().row_at(range.start).is_some()
                || self.unit().rows_in(range).any(|row| row.line > 0)
        };
        let may_be_hoisted = ranges.len() > 1
            && self.inlined_in().is_some()
            && self.function().is_unoptimized_by_llvm();
        ranges.iter().filter(|_| may_be_hoisted).find(has_line).or(ranges.first())
    }

    pub fn entry_view(self) -> Option<u32> {
        self.die()?.own_number(dw::DW_AT_GNU_entry_view)?.try_into().ok()
    }

    /// For an inlined copy, the file and line of the call.
    pub fn call_site(self) -> (Option<&'static str>, Option<u32>) {
        let Some(die) = self.instance().die() else { return (None, None) };
        (die.file(dw::DW_AT_call_file), die.own_number(dw::DW_AT_call_line).map(|line| line as u32))
    }

    /// gcc splits a function in two and may inline the second half back. That half is no call.
    pub fn is_rejoined_part(self) -> bool {
        let Some((die, outer)) = self.die().zip(self.inlined_in().and_then(Self::die)) else {
            return false;
        };
        let same_function = die.lineage().last().map(|origin| origin.id())
            == outer.lineage().last().map(|origin| origin.id());
        let is_at =
            |call, declared| die.own_number(call).is_none_or(|at| Some(at) == die.number(declared));
        same_function
            && is_at(dw::DW_AT_call_line, dw::DW_AT_decl_line)
            && is_at(dw::DW_AT_call_column, dw::DW_AT_decl_column)
    }

    /// The innermost scope of the function that holds the address.
    pub fn innermost_at(self, address: u64) -> Self {
        self.all().rfind(|scope| scope.contains(address)).unwrap_or(self.function())
    }

    /// The innermost of this instance's own blocks that a statement is in. The ranges of blocks
    /// know nothing of views, so a block also counts if a variable of it lives at the statement.
    pub fn block_of(self, position: Position, line: u32) -> Self {
        let is_live = |variable: &Variable| {
            variable.die.declared_line().is_some_and(|declared| declared <= line)
                && variable.die.describe(Some(position)).is_from_list()
        };
        let by_range =
            self.blocks().rfind(|block| block.contains(position.address)).unwrap_or(self);
        let is_candidate = |block: &Self| {
            // The start of an inlined copy may have no code of its own.
            (block.touches(position.address) || self.entry() == Some(position.address))
                && block.outwards().any(|outer| outer == by_range)
        };
        self.blocks()
            .filter(is_candidate)
            .rfind(|block| *block == by_range || block.variables().iter().any(is_live))
            .unwrap_or(by_range)
    }

    /// The file and line of its declaration.
    pub fn declared_at(self) -> Option<(&'static str, u32)> {
        *self.node().declared_at.get_or_init(|| {
            let die = self.die()?;
            // Go gives a function's place only in its line table.
            let first_row = || self.unit().row_at(self.entry()?);
            let file =
                die.declared_file_in(self.unit()).or_else(|| self.unit().file_of(first_row()?));
            file.zip(die.declared_line().or_else(|| Some(first_row()?.line)))
        })
    }

    /// This instance and its own blocks.
    pub fn blocks(self) -> impl DoubleEndedIterator<Item = Self> {
        self.all().filter(move |scope| scope.instance() == self)
    }

    /// The rows of the line table for the whole out-of-line function.
    pub fn rows(self) -> impl Iterator<Item = &'static LineRow> {
        let ranges = disjoint(self.function().ranges().collect()).into_iter();
        ranges.flat_map(move |range| self.unit().rows_in(&range))
    }

    /// What this scope itself declares, in the source's order. Some have no location.
    pub fn variables(self) -> Vec<Variable> {
        self.node().variables.get_or_init(|| self.read_variables()).clone()
    }

    fn read_variables(self) -> Vec<Variable> {
        let Some(die) = self.die() else { return Vec::new() };
        let mut own = declared_in(&die);
        let Some(origin) = die.follow(dw::DW_AT_abstract_origin) else {
            return own.into_iter().filter_map(Variable::new).collect();
        };
        let mut origins: Vec<Vec<_>> =
            own.iter().map(|die| die.lineage().map(|origin| origin.id()).collect()).collect();
        let mut ordered: Vec<Die> = Vec::new();
        for declared in origin.definition().children().into_iter().filter(is_variable) {
            match origins.iter().position(|lineage| lineage.contains(&declared.id())) {
                Some(at) => {
                    origins.remove(at);
                    ordered.push(own.remove(at));
                }
                None if own.iter().any(|die| die.name() == declared.name()) => {}
                None if declared.name().is_some_and(|name| VARIANT_PARAMETERS.contains(&name)) => {}
                None => ordered.push(declared),
            }
        }
        ordered.into_iter().chain(own).filter_map(Variable::new).collect()
    }

    /// The lines of the labels in this instance and its blocks.
    pub fn label_lines(self) -> Vec<u32> {
        let mut pending = Vec::from_iter(self.die().into_iter().flat_map(|die| die.lineage()));
        let mut lines = Vec::new();
        while let Some(die) = pending.pop() {
            for child in die.children() {
                match child.tag() {
                    dw::DW_TAG_label => lines.extend(child.declared_line()),
                    dw::DW_TAG_lexical_block => pending.push(child),
                    _ => {}
                }
            }
        }
        lines
    }

    /// The types that this scope itself declares.
    pub fn local_types(self) -> Vec<Die> {
        let is_type = |die: &Die| die.tag() == dw::DW_TAG_typedef || die.type_tag().is_some();
        self.die()
            .into_iter()
            .flat_map(|die| die.lineage())
            .flat_map(|die| die.children())
            .filter(is_type)
            .collect()
    }

    pub fn prototype(self) -> Prototype {
        let Some(die) = self.instance().die() else {
            return Prototype::default();
        };
        let mut prototype = die.definition().prototype(0);
        let is_taken = |name: &str| {
            let is_it =
                |own: &Die| own.name() == Some(name) && own.entry.has_attr(dw::DW_AT_location);
            !VARIANT_PARAMETERS.contains(&name) || die.children().iter().any(is_it)
        };
        prototype.parameters.retain(|(name, _)| {
            name.as_deref().is_none_or(|name| name != GO_DICTIONARY && is_taken(name))
        });
        prototype
    }
}

impl Unit {
    /// Whether dwz made it, of the entries that several units have in common.
    pub fn is_partial(&'static self) -> bool {
        self.root().is_some_and(|root| root.tag() == dw::DW_TAG_partial_unit)
    }
}

impl Variable {
    /// Go describes a variable that escapes to the heap as a pointer to it, named `&x`.
    pub fn escaped_name(&self) -> Option<&'static str> {
        self.name.strip_prefix('&')
    }

    fn new(die: Die) -> Option<Self> {
        let is_result = die.flag(dw::DW_AT_variable_parameter)
            || die.number(dw::DW_AT_variable_parameter) == Some(1);
        let is_parameter = die.tag() == dw::DW_TAG_formal_parameter && !is_result;
        (!die.own_flag(dw::DW_AT_declaration)).then_some(())?;
        let name = die.name().filter(|name| *name != GO_DICTIONARY)?;
        Some(Self { name, die, is_parameter, is_result })
    }
}

fn is_variable(die: &Die) -> bool {
    matches!(die.tag(), dw::DW_TAG_formal_parameter | dw::DW_TAG_variable)
}

/// A scope's variables, with those of its blocks that have no code of their own.
fn declared_in(scope: &Die) -> Vec<Die> {
    let mut pending = scope.children();
    pending.reverse();
    let mut variables = Vec::new();
    while let Some(die) = pending.pop() {
        let has_code = die.entry.has_attr(dw::DW_AT_low_pc) || die.entry.has_attr(dw::DW_AT_ranges);
        match die.tag() {
            dw::DW_TAG_lexical_block | dw::DW_TAG_GNU_formal_parameter_pack if !has_code => {
                pending.extend(die.children().into_iter().rev())
            }
            _ if is_variable(&die) => variables.push(die),
            _ => {}
        }
    }
    variables
}
