//! From bytes to every format.

mod csv;
mod events;
mod metrics;
mod pictures;
mod shapes;
mod tables;

use jiff::tz::TimeZone;
use probe_common::plan::{Plan, Snapshot};
use probe_testing::records::{FakeSymbolizer, sites, words};

use super::text::{Clock, Text};
use super::{Decoder, Printer, ReadTable, Renderer, Screen};

/// Also tells how often the table of stacks was read. It has one stack, under the key 7.
pub(crate) fn decoding<T>(
    plan: &Plan,
    decode: impl FnOnce(&mut Decoder<'_>, ReadTable<'_>) -> T,
) -> (T, usize) {
    let (sites, symbolizer, mut reads) = (sites(), &mut FakeSymbolizer, 0);
    let renderer = Renderer::new(TimeZone::UTC, 3_600_000_000_000);
    let outcome = decode(&mut Decoder::new(plan, &sites, symbolizer, renderer), &mut |_| {
        reads += 1;
        let rows = vec![(words(&[7]), vec![0, 16, 0, 0x200, 0x100])];
        Ok(Snapshot { rows, ..Snapshot::default() })
    });
    (outcome, reads)
}

fn text_printer(screen: Screen) -> Text {
    Text::new(screen, Clock::new(TimeZone::UTC, 0))
}

fn printed(mut printer: impl Printer, print: impl Fn(&mut dyn Printer, &mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    print(&mut printer, &mut out);
    String::from_utf8(out).unwrap()
}
