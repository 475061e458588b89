//! The tree of the calls that were inlined in a function.

use std::collections::BTreeMap;
use std::ops::Range;

use super::function::{Data, Field, Function, PcData, value_at};
use super::{Format, GoTable, starts_string, u32_at};

/// Go's budget for inlining keeps real trees far from this depth.
const MAX_DEPTH: usize = 128;
/// A call has the ranges of all the calls within it. This bounds them for each byte of code.
const MAX_RANGES_PER_BYTE: u64 = 4;

/// The function itself, or a call that was inlined in it.
pub(super) struct Instance {
    /// The offset of its name.
    pub(super) name: u32,
    /// From Go 1.20 on.
    pub(super) start_line: Option<u32>,
    /// An instruction of the caller that has the file and line of the call.
    pub(super) call: u64,
    /// Its code, with that of the calls within it.
    pub(super) ranges: Vec<Range<u64>>,
    /// Its code, without that.
    pub(super) own_ranges: Vec<Range<u64>>,
    pub(super) children: Vec<i32>,
    parent: Option<i32>,
    depth: usize,
}

/// The index of the function itself.
pub(super) const ROOT: i32 = -1;

impl GoTable {
    /// By index. `None` if they are damaged.
    pub(super) fn instances(&self, function: &Function) -> Option<BTreeMap<i32, Instance>> {
        let runs = Vec::from_iter(self.pc_data(function, PcData::CallIndexes));
        let start_line = function.field(Field::StartLine);
        let mut root = self.instance(function.field(Field::Name), start_line, function.range.start);
        if runs.is_empty() {
            root.own_ranges.push(function.range.clone());
        }
        let mut all = BTreeMap::from([(ROOT, root)]);
        let mut indexes = Vec::from_iter(runs.iter().map(|run| run.value).filter(|it| *it != ROOT));
        indexes.sort_unstable();
        indexes.dedup();
        // A caller has a lower index than its callees, so it is there before them.
        for index in indexes {
            let mut call = self.inlined_call(function, index)?;
            call.parent = value_at(&runs, call.call);
            let parent = all.get_mut(&call.parent?).filter(|parent| parent.depth < MAX_DEPTH)?;
            parent.children.push(index);
            call.depth = parent.depth + 1;
            all.insert(index, call);
        }
        let mut room = (function.range.end - function.range.start) * MAX_RANGES_PER_BYTE;
        for run in runs {
            all.get_mut(&run.value)?.own_ranges.push(run.range.clone());
            let mut holder = Some(run.value);
            while let Some(instance) = holder.and_then(|index| all.get_mut(&index)) {
                match instance.ranges.last_mut() {
                    Some(last) if last.end == run.range.start => last.end = run.range.end,
                    _ => {
                        room = room.checked_sub(1)?;
                        instance.ranges.push(run.range.clone());
                    }
                }
                holder = instance.parent;
            }
        }
        Some(all)
    }

    /// Whether the first inlined call of a function can be read, if it has one.
    pub(super) fn has_sound_inlining(&self, function: &Function) -> Option<bool> {
        self.data(function, Data::InlinedCalls)?;
        // Zeros would pass for a call of the first function.
        Some(self.inlined_call(function, 0).is_some_and(|call| call.name != 0))
    }

    /// Reads one of the runtime's `inlinedCall` structs.
    fn inlined_call(&self, function: &Function, index: i32) -> Option<Instance> {
        let (size, name_at) = if self.header.format >= Format::Go120 { (16, 4) } else { (20, 12) };
        let list = self.data(function, Data::InlinedCalls)?;
        let start = list.checked_add(size * u64::try_from(index).ok()?)?;
        let bytes = self.image.bytes(&(start..start.checked_add(size)?))?;
        let name = u32_at(bytes, name_at)?;
        let call = function.range.start.checked_add(u32_at(bytes, name_at + 4)?.into())?;
        let start_line = u32_at(bytes, name_at + 8).unwrap_or(0);
        (starts_string(self.header.names, name) && function.range.contains(&call))
            .then(|| self.instance(name, start_line, call))
    }

    fn instance(&self, name: u32, start_line: u32, call: u64) -> Instance {
        let start_line = (self.header.format >= Format::Go120).then_some(start_line);
        let (ranges, own_ranges, children) = Default::default();
        Instance { name, start_line, call, ranges, own_ranges, children, parent: None, depth: 0 }
    }
}
