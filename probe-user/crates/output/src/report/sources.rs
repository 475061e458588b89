//! Several recordings as one stream of records, with the events in the order of the wall clock.
//!
//! One record of each recording is held at a time. All the first `start` records come first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io::BufRead;
use std::rc::Rc;

use probe_host::error::Result;

use super::lines::{LONGEST_LINE, Lines};
use super::records::{Record, Site};

/// A recording to read.
pub struct Input<'a> {
    pub name: &'a str,
    pub reader: Box<dyn BufRead + 'a>,
}

/// What the latest `start` of a recording says of the records that follow it.
#[derive(Default)]
pub(super) struct Origin {
    pub(super) host: Option<Rc<str>>,
    pub(super) realtime_offset: i64,
    pub(super) is_outstanding: bool,
    /// The name of the first table since.
    pub(super) first_table: Option<String>,
}

struct Source<'a> {
    lines: Lines<'a, Box<dyn BufRead + 'a>>,
    next: Option<Record>,
    origin: Origin,
    /// The wall-clock time of its latest event. Other records keep their place after that one.
    reached: i128,
    /// The id that each of its sites has among those of all the recordings.
    site_ids: HashMap<u32, u32>,
}

pub(super) struct Sources<'a> {
    sources: Vec<Source<'a>>,
    /// The sources whose next record has yet to be read, the first one last.
    unread: Vec<usize>,
    queue: BinaryHeap<Reverse<(i128, usize)>>,
    site_count: u32,
}

impl<'a> Sources<'a> {
    pub(super) fn new(inputs: Vec<Input<'a>>) -> Self {
        let source = |Input { name, reader }| Source {
            lines: Lines::new(reader, name, LONGEST_LINE),
            next: None,
            origin: Origin::default(),
            reached: i128::MIN + 1,
            site_ids: HashMap::new(),
        };
        let unread = (0..inputs.len()).rev().collect();
        let sources = inputs.into_iter().map(source).collect();
        Self { sources, unread, queue: BinaryHeap::new(), site_count: 0 }
    }

    pub(super) fn next_record(&mut self) -> Result<Option<(Record, &Origin)>> {
        while let Some(index) = self.unread.pop() {
            let turn = self.sources[index].read()?;
            self.queue.extend(turn.map(|turn| Reverse((turn, index))));
        }
        let Some(Reverse((_, index))) = self.queue.pop() else { return Ok(None) };
        self.unread.push(index);
        let source = &mut self.sources[index];
        let Some(mut record) = source.next.take() else { return Ok(None) };
        match &mut record {
            Record::Start(start) => {
                source.origin = Origin {
                    host: start.host.as_deref().map(Rc::from),
                    realtime_offset: start.realtime_offset,
                    is_outstanding: start.outstanding,
                    first_table: None,
                };
                source.site_ids.clear();
                source.renumber(&mut start.sites, &mut self.site_count);
            }
            Record::Sites(more) => source.renumber(&mut more.sites, &mut self.site_count),
            Record::Event(event) => {
                event.site = source.site_ids.get(&event.site).copied().unwrap_or(event.site);
                event.host = event.host.take().or_else(|| source.origin.host.clone());
            }
            Record::Aggregate(table) => {
                source.origin.first_table.get_or_insert_with(|| table.name.clone());
            }
            _ => {}
        }
        Ok(Some((record, &source.origin)))
    }

    pub(super) fn has_cut_recording(&self) -> bool {
        self.sources.iter().any(|source| source.lines.is_cut())
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.sources.iter().flat_map(|source| source.lines.warnings())
    }
}

impl Source<'_> {
    /// Reads the next record, and tells when it is due.
    fn read(&mut self) -> Result<Option<i128>> {
        self.next = self.lines.next_record()?;
        Ok(self.next.as_ref().map(|record| match record {
            Record::Start(_) => i128::MIN,
            Record::Event(event) => {
                self.reached = i128::from(event.time) + i128::from(self.origin.realtime_offset);
                self.reached
            }
            _ => self.reached,
        }))
    }

    fn renumber(&mut self, sites: &mut [Site], count: &mut u32) {
        for site in sites {
            self.site_ids.insert(site.id, *count);
            (site.id, *count) = (*count, count.saturating_add(1));
        }
    }
}
