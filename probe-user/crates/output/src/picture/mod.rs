//! Stacks as one picture of a whole run: folded lines, or a flame graph.

mod flame;

use std::collections::{BTreeMap, BTreeSet};

use probe_common::Status;
use probe_common::aggregate::Kind;
use probe_common::stack::Stack;
use probe_host::error::{abridged, counted};
use probe_host::escape::printable;

use super::model::{Event, Round, Stacks, Start, Table};
use super::value::{TRUNCATED, UNKNOWN, Value, function_name};
use super::{Printer, text};

/// One step on the way from the root to a leaf.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Layer {
    name: String,
    origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// A key's value, or a remark in place of frames.
    Label,
    User,
    UserInlined,
    Kernel,
    KernelInlined,
}

/// The default is folded lines.
#[derive(Default)]
pub(super) struct Picture {
    is_flame_graph: bool,
    /// Each path is outermost first.
    weights: BTreeMap<Vec<Layer>, i128>,
    probes: BTreeSet<String>,
    /// The name of the table that is drawn, once one has had stacks.
    source: Option<String>,
    is_sum: bool,
    is_duration: bool,
    hits: u64,
    hits_not_shown: u64,
}

impl Picture {
    pub(super) fn flame_graph() -> Self {
        Self { is_flame_graph: true, ..Self::default() }
    }

    fn add<'a>(
        &mut self,
        key: impl IntoIterator<Item = &'a Value<'a>>,
        stacks: &Stacks,
        weight: i128,
    ) {
        let mut path: Vec<Layer> = key.into_iter().map(|it| label(&text::key(it))).collect();
        let key_length = path.len();
        push_stack(&mut path, stacks.user.as_ref(), [Origin::User, Origin::UserInlined]);
        push_stack(&mut path, stacks.kernel.as_ref(), [Origin::Kernel, Origin::KernelInlined]);
        if path.len() == key_length {
            path.push(label(UNKNOWN));
        }
        if !self.is_flame_graph {
            // Folded lines can't show an origin, so lines that differ in nothing else are one.
            path.iter_mut().for_each(|layer| layer.origin = Origin::Label);
        }
        let total = self.weights.entry(path).or_default();
        *total = total.saturating_add(weight);
    }

    /// Picks the first sum, or else the first table with stacks. Later intervals use the same table.
    fn choose<'t>(&mut self, tables: &'t [Table]) -> Option<&'t Table> {
        if self.source.is_none() {
            let is_weight =
                |it: &&Table| it.kind == Some(Kind::Sum) && (it.rows.is_empty() || it.has_stacks());
            let with_stacks = tables.iter().find(|table| table.has_stacks());
            let Some(table) = with_stacks.map(|it| tables.iter().find(is_weight).unwrap_or(it))
            else {
                return tables.first().filter(|table| table.rows.is_empty());
            };
            self.source = Some(table.name.clone());
            self.is_sum = table.kind == Some(Kind::Sum);
            self.is_duration = self.is_sum && table.is_duration;
        }
        tables.iter().find(|table| Some(&table.name) == self.source.as_ref())
    }

    fn title(&self) -> String {
        match self.probes.len() {
            0 => "Stacks".to_owned(),
            _ => format!("Stacks at {}", abridged(&self.probes)),
        }
    }

    fn subtitle(&self) -> String {
        let mut text = counted(self.hits, "hit");
        if let Some(name) = self.source.as_ref().filter(|_| self.is_sum) {
            text += &format!(", weighed by {name}");
        }
        if self.hits_not_shown > 0 {
            text +=
                &format!(" ({} more were lost, unreadable or beyond --top)", self.hits_not_shown);
        }
        text
    }

    fn amount(&self, weight: i128) -> String {
        match u64::try_from(weight) {
            _ if self.is_duration => text::duration(weight),
            Ok(hits) if !self.is_sum => counted(hits, "hit"),
            _ => weight.to_string(),
        }
    }
}

impl Printer for Picture {
    fn start(&mut self, _out: &mut Vec<u8>, start: &Start<'_>) {
        let live = start.sites.iter().filter(|site| site.error.is_none());
        self.probes.extend(live.map(|site| site.probe.clone()));
    }

    fn event(&mut self, _out: &mut Vec<u8>, event: &Event<'_>) {
        self.add([], &event.stacks, 1);
        self.hits += 1;
    }

    fn tables(&mut self, _out: &mut Vec<u8>, tables: &[Table], _round: Round) {
        let Some(table) = self.choose(tables) else { return };
        for row in &table.rows {
            self.add(&row.key.values, &row.key.stacks, row.weight().rounded());
            self.hits = self.hits.saturating_add(row.count);
        }
        self.hits_not_shown = self.hits_not_shown.saturating_add(table.hits_in_no_row());
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Option<String> {
        let negative = self.weights.values().filter(|weight| **weight < 0).count();
        self.weights.retain(|_, weight| *weight > 0);
        if self.is_flame_graph {
            out.extend_from_slice(flame::draw(self).as_bytes());
        } else {
            for (path, weight) in &self.weights {
                let names: Vec<&str> = path.iter().map(|layer| layer.name.as_str()).collect();
                out.extend_from_slice(format!("{} {weight}\n", names.join(";")).as_bytes());
            }
        }
        (negative > 0).then(|| {
            let stacks = counted(negative as u64, "stack");
            format!("{stacks} left out for a negative sum; keep such values out with --if")
        })
    }
}

fn push_stack(path: &mut Vec<Layer>, stack: Option<&Stack>, [called, inlined]: [Origin; 2]) {
    let Some(stack) = stack else { return };
    if stack.status == Some(Status::Truncated) {
        path.push(label(TRUNCATED));
    }
    path.extend(stack.frames.iter().rev().map(|frame| Layer {
        name: inert(&function_name(frame)),
        origin: if frame.inlined { inlined } else { called },
    }));
}

fn label(text: &str) -> Layer {
    Layer { name: inert(text), origin: Origin::Label }
}

/// Without what would end a folded frame or line, and without the characters that XML forbids.
fn inert(name: &str) -> String {
    printable(name).replace(';', ":").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
