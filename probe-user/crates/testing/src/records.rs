//! Records and layouts made by hand, and a symbolizer that needs no binary.

use std::rc::Rc;

use probe_common::Status;
use probe_common::aggregate::{Aggregate, Content, Home, Kind, Measure};
use probe_common::record::{Bits, Field, Header, Shape, Slot, Style};
use probe_common::site_info::SiteInfo;
use probe_common::stack::{Frame, Moment, RawStack, Stack, SymbolOffset, Symbolizer};

/// Knows a function `fN` at each address N00 (in hex) below 0x1000; `f2` is inlined.
pub struct FakeSymbolizer;

impl Symbolizer for FakeSymbolizer {
    fn sync(&mut self) {}

    fn symbol(&mut self, _: Moment, address: u64) -> Option<SymbolOffset> {
        (address < 0x1000).then(|| SymbolOffset { name: format!("f{}", address >> 8), offset: 0 })
    }

    fn caller(&mut self, moment: Moment, address: u64) -> Option<String> {
        self.symbol(moment, address).map(|symbol| symbol.name)
    }

    fn stack(&mut self, raw: &RawStack<'_>) -> Stack {
        let frame = |bytes: &[u8; 8]| {
            let address = u64::from_le_bytes(*bytes);
            let function = self.symbol(raw.moment, address).map(|symbol| symbol.name);
            Rc::new(Frame {
                address: Some(address),
                module: Some("app".into()),
                file: function.as_ref().map(|_| "app.c".into()),
                line: function.as_ref().map(|_| 7),
                inlined: address >> 8 == 2,
                function,
                ..Frame::default()
            })
        };
        let frames = raw.bytes.as_chunks().0.iter().map(frame).collect();
        Stack { frames, status: raw.is_full.then_some(Status::Truncated), ..Stack::default() }
    }
}

pub fn sites() -> Vec<SiteInfo> {
    vec![SiteInfo { probe: "hit".into(), ..SiteInfo::default() }]
}

pub fn slot(offset: u32, shape: Shape) -> Slot {
    Slot { offset, status: None, shape }
}

pub fn field(name: &str, slot: Slot) -> Field {
    Field { name: name.into(), slot }
}

pub fn long() -> Shape {
    Shape::Integer(Bits::whole(64, true), Style::Decimal)
}

pub fn aggregate(name: &str, kind: Kind, by: &[&str], home: Home) -> Aggregate {
    let (measure, by) = (
        Measure { kind, signed: true, is_real: false, sums_buckets: false },
        by.iter().map(|name| (*name).into()),
    );
    let content = Content::Measured(measure, kind.figure());
    Aggregate {
        name: name.into(),
        by: by.collect(),
        key: None,
        content,
        is_duration: false,
        home,
        lasting_table: None,
        series: None,
    }
}

/// A record of the first layout and the first site, from `app` with pid 41 and tid 42.
pub fn record(body: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; 8];
    bytes.extend(3_723_000_045_678u64.to_le_bytes());
    bytes.extend([1u32, 41, 42, u32::MAX].map(u32::to_le_bytes).as_flattened());
    bytes.extend(b"app");
    bytes.resize(Header::SIZE as usize, 0);
    bytes.extend(body);
    bytes
}

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
