//! The lines of a perf map, by address. For each address, the last line that covers it counts.

use std::collections::BTreeMap;
use std::rc::Rc;

use probe_binary::debuginfo::names::MAX_NAME;

/// What a range takes besides its name.
const RANGE_MEMORY: usize = 128;

/// One line.
#[derive(Clone)]
pub(super) struct Code {
    pub(super) name: Rc<str>,
    pub(super) start: u64,
    pub(super) size: u64,
}

#[derive(Default)]
pub(super) struct CodeRanges {
    /// What later lines have left of each line, by start, with its end.
    ranges: BTreeMap<u64, (u64, Code)>,
    memory: usize,
}

impl Code {
    /// A line is `START SIZE NAME`, with both numbers in hex. The JVM puts `0x` before them.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut rest = line.trim_ascii();
        let mut number = || {
            let word = rest.split_off(..rest.iter().position(u8::is_ascii_whitespace)?)?;
            rest = rest.trim_ascii_start();
            let digits = word.strip_prefix(b"0x").unwrap_or(word);
            u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
        };
        let (start, size) = (number()?, number()?);
        let name = String::from_utf8_lossy(&rest[..rest.len().min(MAX_NAME)]).into();
        (start.checked_add(size)? > start).then_some(Self { name, start, size })
    }
}

impl CodeRanges {
    /// Ignores a line that makes no sense.
    pub(super) fn add_line(&mut self, line: &[u8]) {
        let Some(code) = Code::parse(line) else { return };
        let (start, end) = (code.start, code.start + code.size);
        while let Some((&from, &(to, _))) = self.ranges.range(..end).next_back()
            && to > start
            && let Some((_, old)) = self.ranges.remove(&from)
        {
            self.memory -= RANGE_MEMORY + old.name.len();
            self.insert(from, start, old.clone());
            self.insert(end, to, old);
        }
        self.insert(start, end, code);
    }

    fn insert(&mut self, start: u64, end: u64, code: Code) {
        if start < end {
            self.memory += RANGE_MEMORY + code.name.len();
            self.ranges.insert(start, (end, code));
        }
    }

    pub(super) fn find(&self, address: u64) -> Option<&Code> {
        let (_, (end, code)) = self.ranges.range(..=address).next_back()?;
        (address < *end).then_some(code)
    }

    /// In bytes, roughly.
    pub(super) fn memory(&self) -> usize {
        self.memory
    }
}

#[cfg(test)]
mod tests {
    use probe_testing::{any_damage, damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &[u8] = b"0x00007f10 0x00000010 int Shop.sum(int, long)\n7f20 b py::f:a b.py\r\n\
        7f30 0 empty\nffffffffffffffff 2 wraps\n7f40 8\n7f50 8 \xff\n";

    fn of_text(text: &[u8]) -> CodeRanges {
        let mut ranges = CodeRanges::default();
        text.split(|byte| *byte == b'\n').for_each(|line| ranges.add_line(line));
        ranges
    }

    #[test]
    fn reads_each_runtimes_lines_and_skips_the_senseless() {
        let ranges = of_text(SAMPLE);
        let names = [0x7f1f, 0x7f20, 0x7f2b, 0x7f30, 0x7f40, 0x7f50, u64::MAX]
            .map(|address| ranges.find(address).map_or("", |code| &code.name));
        assert_eq!(names, ["int Shop.sum(int, long)", "py::f:a b.py", "", "", "", "\u{fffd}", ""]);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn the_last_line_for_an_address_counts(
            lines in prop::collection::vec((0..48u64, 0..16u64), 0..24),
        ) {
            let mut ranges = CodeRanges::default();
            for (number, (start, size)) in lines.iter().enumerate() {
                ranges.add_line(format!("{start:x} {size:x} {number}").as_bytes());
            }
            for address in 0..64 {
                let last = lines.iter().rposition(|(at, size)| (*at..at + size).contains(&address));
                prop_assert_eq!(
                    ranges.find(address).map(|code| (code.name.to_string(), code.start)),
                    last.map(|number| (number.to_string(), lines[number].0))
                );
            }
        }

        #[test]
        fn damaged_lines_leave_disjoint_ranges(damage in any_damage(8)) {
            let ranges = of_text(&damaged(SAMPLE, &damage)).ranges;
            prop_assert!(ranges.iter().flat_map(|(start, (end, _))| [start, end]).is_sorted());
        }
    }
}
