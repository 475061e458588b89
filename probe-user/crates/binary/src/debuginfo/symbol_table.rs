//! Symbols in the flat form in which the cache keeps them.

use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::xxh3_64;

use super::stored::take;
use super::symbols::{Symbol, SymbolKind};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct SymbolRow {
    pub(super) address: u64,
    size: u64,
    /// In the text: where the name starts, where it ends, and where the version after it ends.
    bounds: [u32; 3],
    kind: u8,
    is_global: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Stem {
    hash: u32,
    row: u32,
}

#[derive(Default)]
pub(super) struct SymbolTable {
    pub(super) rows: &'static [SymbolRow],
    /// By hash.
    stems: &'static [Stem],
    text: &'static str,
}

impl SymbolTable {
    /// Keeps their order.
    pub(super) fn encode(symbols: &[Symbol]) -> Vec<u8> {
        let mut text = String::new();
        let row = |symbol: &Symbol| SymbolRow {
            address: symbol.address,
            size: symbol.size,
            bounds: ["", symbol.name, symbol.version.unwrap_or_default()].map(|part| {
                text.push_str(part);
                text.len() as u32
            }),
            kind: symbol.kind as u8,
            is_global: symbol.is_global.into(),
        };
        let rows: Vec<SymbolRow> = symbols.iter().map(row).collect();
        let stem = |(row, symbol): (u32, &Symbol)| Stem { hash: hash(symbol.stem()), row };
        let mut stems: Vec<Stem> = (0..).zip(symbols).map(stem).collect();
        stems.sort_unstable_by_key(|stem| u64::from(stem.hash) << 32 | u64::from(stem.row));
        let count = (rows.len() as u32).to_le_bytes();
        [&count, bytemuck::cast_slice(&rows), bytemuck::cast_slice(&stems), text.as_bytes()]
            .concat()
    }

    pub(super) fn decode(mut rest: &'static [u8]) -> Option<Self> {
        let count = u32::from_le_bytes(take(&mut rest, 1)?[0]);
        let (rows, stems) = (take(&mut rest, count)?, take(&mut rest, count)?);
        Some(Self { rows, stems, text: str::from_utf8(rest).ok()? })
    }

    pub(super) fn symbol(&self, row: &SymbolRow) -> Symbol {
        let [start, name_end, end] = { row.bounds }.map(|bound| bound as usize);
        Symbol {
            name: self.text.get(start..name_end).unwrap_or_default(),
            address: row.address,
            size: row.size,
            kind: *SymbolKind::ALL.get(usize::from(row.kind)).unwrap_or(&SymbolKind::Label),
            is_global: row.is_global != 0,
            version: self.text.get(name_end..end).filter(|version| !version.is_empty()),
        }
    }

    pub(super) fn with_stem(&self, stem: &str) -> impl Iterator<Item = Symbol> {
        let wanted = hash(stem);
        let from = self.stems.partition_point(|stem| { stem.hash } < wanted);
        let alike = self.stems[from..].iter().take_while(move |stem| { stem.hash } == wanted);
        let symbols = alike.filter_map(|stem| Some(self.symbol(self.rows.get(stem.row as usize)?)));
        symbols.filter(move |symbol| symbol.stem() == stem)
    }
}

fn hash(stem: &str) -> u32 {
    xxh3_64(stem.as_bytes()) as u32
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn symbols() -> impl Strategy<Value = Vec<Symbol>> {
        let names = (r"[abé]{1,2}(\.isra\.0|\.x)?", prop::option::of("V[12]"));
        let kind = prop::sample::select(&SymbolKind::ALL[..]);
        let symbol = (names, kind, any::<(u64, u64, bool)>()).prop_map(
            |((name, version), kind, (address, size, is_global))| {
                let version = version.map(|version| &*version.leak());
                Symbol { name: name.leak(), address, size, kind, is_global, version }
            },
        );
        prop::collection::vec(symbol, 0..30)
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn gives_back_what_went_in(symbols in symbols(), stem in "[abé]{1,2}") {
            let table = SymbolTable::decode(SymbolTable::encode(&symbols).leak()).unwrap();
            prop_assert!(table.rows.iter().map(|row| table.symbol(row)).eq(symbols.iter().copied()));
            prop_assert!(table.with_stem(&stem).eq(symbols.into_iter().filter(|it| it.stem() == stem)));
        }
    }
}
