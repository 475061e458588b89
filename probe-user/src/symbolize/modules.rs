//! Which kernel module was where when, so that an address keeps its name after the module has gone,
//! and never gets the name of another that took its place.

use std::collections::HashMap;
use std::ops::Range;

use probe_host::sys::clock::now;
use probe_host::sys::kallsyms::{self, KernelSymbol};
use probe_host::sys::modules::listing;

const CHECK_PERIOD_NS: u64 = 100_000_000;
const LONGEST_LAST_FUNCTION: u64 = 4096;

/// One stay of a module in memory.
#[derive(Debug)]
struct Stay {
    name: String,
    /// From the start of its code on.
    addresses: Range<u64>,
    /// From the last check that didn't find it to the first that no longer did.
    times: Range<u64>,
}

pub(super) enum Found {
    /// The symbol, and the distance from it.
    At(&'static KernelSymbol, u64),
    /// Several modules can have been there, or one that left before its symbols were read.
    Unknown,
    NoModule,
}

#[derive(Default)]
pub(super) struct ModuleHistory {
    stays: Vec<Stay>,
    checked_at: u64,
    /// Each module's functions in order, with their distances from the start of its code.
    functions: HashMap<String, Vec<(u64, &'static KernelSymbol)>>,
}

impl ModuleHistory {
    /// Reading symbols is slow, so it waits for the first address, unless `is_eager`.
    pub(super) fn start(is_eager: bool) -> Self {
        let mut history = Self::default();
        history.note(&listing(), now());
        if is_eager {
            history.read_functions();
        }
        history
    }

    pub(super) fn sync(&mut self) {
        if now().saturating_sub(self.checked_at) >= CHECK_PERIOD_NS {
            self.check();
        }
    }

    /// Makes sure that the history reaches up to a record's time.
    pub(super) fn catch_up(&mut self, time: Option<u64>) {
        if time.is_some_and(|time| time > self.checked_at) {
            self.check();
        }
    }

    fn check(&mut self) {
        let (known, time) = (self.stays.len(), now());
        self.note(&listing(), time);
        // A newcomer may leave again before any of its addresses is looked up.
        if self.stays[known..].iter().any(|stay| !self.functions.contains_key(&stay.name)) {
            self.read_functions();
        }
    }

    /// Takes in the text of `/proc/modules`.
    fn note(&mut self, listing: &str, time: u64) {
        let mut loaded: Vec<(&str, Range<u64>)> = listing.lines().filter_map(parse_line).collect();
        // From Linux 6.4 on, the size includes data that lies elsewhere.
        loaded.sort_by_key(|(_, addresses)| addresses.start);
        for next in 1..loaded.len() {
            loaded[next - 1].1.end = loaded[next - 1].1.end.min(loaded[next].1.start);
        }
        for stay in self.stays.iter_mut().filter(|stay| stay.times.end == u64::MAX) {
            let is_same = |(name, at): &mut (&str, Range<u64>)| {
                *name == stay.name && at.start == stay.addresses.start
            };
            match loaded.extract_if(.., is_same).next() {
                Some((_, at)) => stay.addresses.end = stay.addresses.end.min(at.end),
                None => stay.times.end = time,
            }
        }
        let since = std::mem::replace(&mut self.checked_at, time);
        let stay = |(name, addresses): (&str, _)| Stay {
            name: name.to_owned(),
            addresses,
            times: since..u64::MAX,
        };
        self.stays.extend(loaded.into_iter().map(stay));
    }

    /// Reads the functions of the modules that are loaded and not known yet.
    fn read_functions(&mut self) {
        let before = listing();
        let symbols = kallsyms::read();
        let after = listing();
        // A module that moved meanwhile is left for the next time.
        let starts: HashMap<&str, u64> = after
            .lines()
            .filter_map(parse_line)
            .filter(|module| {
                before.lines().filter_map(parse_line).any(|earlier| earlier == *module)
            })
            .filter(|(name, _)| !self.functions.contains_key(*name))
            .map(|(name, addresses)| (name, addresses.start))
            .collect();
        self.functions.extend(starts.keys().map(|name| ((*name).to_owned(), Vec::new())));
        for symbol in symbols.into_iter().filter(|symbol| symbol.is_text) {
            let Some(module) = symbol.module.as_deref() else { continue };
            let distance = starts.get(module).and_then(|start| symbol.address.checked_sub(*start));
            if let Some((distance, functions)) = distance.zip(self.functions.get_mut(module)) {
                functions.push((distance, Box::leak(Box::new(symbol))));
            }
        }
        self.functions.values_mut().for_each(|functions| functions.sort_by_key(|(at, _)| *at));
    }

    /// Without a time, the address must have had one meaning all along.
    pub(super) fn find(&mut self, address: u64, time: Option<u64>) -> Found {
        let Some((name, distance, is_loaded)) = self.module_at(address, time) else {
            return Found::NoModule;
        };
        let Some(name) = name else { return Found::Unknown };
        if is_loaded && !self.functions.contains_key(&name) {
            self.read_functions();
        }
        let Some(functions) = self.functions.get(&name) else { return Found::Unknown };
        // What lies well past the last function's start is data, or belongs to no module.
        if functions.last().is_none_or(|(last, _)| distance > last + LONGEST_LAST_FUNCTION) {
            return Found::NoModule;
        }
        let before = &functions[..functions.partition_point(|(at, _)| *at <= distance)];
        before.last().map_or(Found::Unknown, |(at, symbol)| Found::At(symbol, distance - at))
    }

    /// The module, unless there are rivals; the distance from its start; and whether it is still loaded.
    fn module_at(&self, address: u64, time: Option<u64>) -> Option<(Option<String>, u64, bool)> {
        let mut stays = self.stays.iter().rev().filter(|stay| {
            stay.addresses.contains(&address) && time.is_none_or(|time| stay.times.contains(&time))
        });
        let last = stays.next()?;
        let is_alone = stays.all(|other| {
            (&other.name, other.addresses.start) == (&last.name, last.addresses.start)
        });
        Some((
            is_alone.then(|| last.name.clone()),
            address - last.addresses.start,
            last.times.end == u64::MAX,
        ))
    }

    /// Whether the module that holds a function ends before an address. The kernel puts trampolines
    /// between modules, and they must not get the name of the function before them.
    pub(super) fn ends_before(&self, symbol: &KernelSymbol, address: u64) -> bool {
        let mut around = self.stays.iter().filter(|stay| stay.addresses.contains(&symbol.address));
        symbol.is_text && around.any(|stay| stay.addresses.end <= address)
    }

    /// Whether any module has come or gone since the start.
    pub(super) fn has_changed(&self) -> bool {
        self.stays.iter().any(|stay| stay.times != (0..u64::MAX))
    }

    /// Whether the module has been in one place since the start.
    pub(super) fn has_stayed(&self, name: &str) -> bool {
        self.stays.iter().all(|stay| stay.name != name || stay.times == (0..u64::MAX))
    }
}

/// A line has the name, size, use count, users, state and address.
fn parse_line(line: &str) -> Option<(&str, Range<u64>)> {
    let mut words = line.split(' ');
    let (name, size) = (words.next()?, words.next()?.parse().ok()?);
    let start = u64::from_str_radix(words.nth(3)?.strip_prefix("0x")?, 16).ok()?;
    (start != 0).then_some((name, start..start.saturating_add(size)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_belongs_to_the_module_that_was_there_then() {
        let mut history = ModuleHistory::default();
        history.note("dummy 4096 0 - Live 0x1000\n", 10);
        history.note("dummy 4096 0 - Live 0x1000\n", 20);
        history.note("tun 8192 0 - Live 0x1000\ndummy 4096 0 - Live 0x2000 (E)\n", 30);
        let at = |address, time| {
            history.module_at(address, time).map(|(name, distance, _)| (name, distance))
        };
        assert_eq!(at(0x1008, Some(15)), Some((Some("dummy".into()), 8)));
        assert_eq!(at(0x1008, Some(35)), Some((Some("tun".into()), 8)));
        assert_eq!(at(0x2008, None), Some((Some("dummy".into()), 8)));
        assert_eq!(at(0x2008, Some(15)), None);
        let function = kallsyms::parse_line("2010 t dummy_init\t[dummy]").unwrap();
        assert!(history.ends_before(&function, 0x3000) && !history.ends_before(&function, 0x2fff));
        for unclear in [Some(25), None] {
            assert_eq!(at(0x1008, unclear), Some((None, 8)));
        }
    }
}
