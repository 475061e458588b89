//! Carrying out what a script's handlers ask of user space, and printing its maps.

use std::collections::HashSet;
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use jiff::tz::TimeZone;
use probe_backend::Backend;
use probe_common::plan::{Plan, Reset, Snapshot};
use probe_common::record::{Action, Layout};
use probe_common::script::{Content, Map};
use probe_common::stack::Symbolizer;
use probe_host::error::{Error, Result};
use probe_host::escape::harmless;
use probe_host::notice;
use probe_output::script::{self, Datum, MapContent, Reader, Renderer, StackCache, View};
use probe_output::{Format, Printer, Round, losses};

use super::{Options, ScriptManner};

/// How much of a file `cat` prints.
const CAT_LIMIT: usize = 10 << 10;

pub(super) struct Actions<'a> {
    plan: &'a Plan,
    options: &'a Options,
    manner: ScriptManner,
    renderer: Renderer,
    stacks: StackCache,
    /// In the order of the plan's maps.
    accounts: Vec<Account>,
    /// The files that `cat` has said are too long.
    long_files: HashSet<String>,
}

/// What became of a map, up to when it was last reset.
#[derive(Clone, Default)]
struct Account {
    dropped: u64,
    unreadable: u64,
    was_reset: bool,
}

/// What actions work on.
pub(super) struct Stage<'a> {
    pub(super) backend: &'a mut dyn Backend,
    pub(super) symbolizer: &'a mut dyn Symbolizer,
    pub(super) printer: &'a mut dyn Printer,
    pub(super) out: &'a mut Vec<u8>,
}

impl<'a> Actions<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        options: &'a Options,
        manner: ScriptManner,
        realtime_offset: i64,
    ) -> Self {
        Self {
            plan,
            options,
            manner,
            renderer: Renderer::new(TimeZone::system(), realtime_offset),
            stacks: StackCache::default(),
            accounts: vec![Account::default(); plan.maps.len()],
            long_files: HashSet::new(),
        }
    }

    /// To be called after each drain, before its records are performed.
    pub(super) fn begin_batch(&mut self) {
        self.stacks.age();
    }

    /// Tells whether it added to the output. Ending the run is left to the caller.
    pub(super) fn perform(
        &mut self,
        action: &Action,
        layout: &Layout,
        record: &[u8],
        stage: &mut Stage<'_>,
    ) -> Result<bool> {
        let slots = layout.fields.iter().map(|field| &field.slot);
        let arguments = self.reading(stage, |reader| reader.all(slots, record))?;
        let number = |index: usize| arguments.get(index).and_then(Datum::number);
        let text = match action {
            Action::Print { format } => script::printf(format, &arguments)?,
            Action::PrintValue => script::printf("%s\n", &arguments)?,
            Action::Join { separator } => {
                arguments.iter().map(|list| script::joined(list, separator) + "\n").collect()
            }
            Action::Cat { format } => self.cat(&script::path(format, &arguments)?),
            Action::Complain { format, is_error } => {
                for line in script::printf(format, &arguments)?.lines() {
                    if *is_error { notice::fail(&Error::system(line)) } else { notice::warn(line) }
                }
                return Ok(false);
            }
            Action::Map { index, prints: false, reset } => {
                self.snapshot(*index, *reset, stage)?;
                return Ok(false);
            }
            Action::Map { index, reset, .. } => {
                let given = |index| u64::try_from(number(index)?).ok().filter(|it| *it > 0);
                let top = given(0).map(|top| top as usize).or(self.options.top);
                let (map, mut snapshot) = self.snapshot(*index, *reset, stage)?;
                if self.options.format == Format::Text {
                    script::zero_if_unset(map, self.plan.table(map.table), &mut snapshot);
                }
                let content = self.content(map, &snapshot, stage)?;
                self.show(
                    &[content],
                    View { top, divisor: given(1) },
                    interval_ending_now(),
                    stage,
                );
                return Ok(true);
            }
            Action::Exit => return Ok(false),
        };
        match self.options.format {
            Format::Text => stage.out.extend_from_slice(text.as_bytes()),
            Format::Json => script::push_print(stage.out, &text),
            // A picture has no place for text.
            Format::Folded | Format::Flamegraph => text.lines().for_each(notice::plain),
        }
        Ok(true)
    }

    /// An interval prints and resets the aggregations. Plain maps are a script's memory, and stay.
    pub(super) fn print_maps(&mut self, round: Round, stage: &mut Stage<'_>) -> Result<()> {
        let is_last = !matches!(round, Round::Interval { .. });
        let mut contents = Vec::new();
        for (index, map) in self.plan.maps.iter().enumerate() {
            if is_last && self.manner.hides_maps {
                self.snapshot(index, Some(Reset::Empty), stage)?;
            } else if is_last || matches!(map.content, Content::Measured(..)) {
                let was_reset = self.accounts.get(index).is_some_and(|it| it.was_reset);
                let (_, snapshot) = self.snapshot(index, Some(Reset::Empty), stage)?;
                let content = self.content(map, &snapshot, stage)?;
                // A script that empties a map before the end wants no more said of it.
                contents.extend((!(is_last && was_reset && content.is_empty())).then_some(content));
            }
        }
        if self.options.format == Format::Text && !contents.iter().all(MapContent::is_empty) {
            stage.out.extend_from_slice(if is_last { b"\n\n" } else { b"\n" });
        }
        self.show(&contents, View { top: self.options.top, divisor: None }, round, stage);
        Ok(())
    }

    /// Complete once the last maps are printed.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let accounts = self.plan.maps.iter().zip(&self.accounts);
        accounts.flat_map(|(map, it)| losses::of_map(&map.name, it.dropped, it.unreadable))
    }

    fn show(&self, contents: &[MapContent<'_>], view: View, round: Round, stage: &mut Stage<'_>) {
        if self.options.format == Format::Text {
            contents.iter().for_each(|it| stage.out.extend_from_slice(it.text(view).as_bytes()));
        } else {
            let tables: Vec<_> = contents.iter().map(|content| content.table(view)).collect();
            stage.printer.tables(stage.out, &tables, round);
        }
    }

    fn content(
        &mut self,
        map: &'a Map,
        snapshot: &Snapshot,
        stage: &mut Stage<'_>,
    ) -> Result<MapContent<'a>> {
        self.stacks.age();
        stage.symbolizer.sync();
        self.reading(stage, |reader| MapContent::read(map, snapshot, reader))
    }

    fn snapshot(
        &mut self,
        index: usize,
        reset: Option<Reset>,
        stage: &mut Stage<'_>,
    ) -> Result<(&'a Map, Snapshot)> {
        let (Some(map), Some(account)) = (self.plan.maps.get(index), self.accounts.get_mut(index))
        else {
            return Err(Error::system("an action names no map; this is a bug in bprobe"));
        };
        let Some(reset) = reset else { return Ok((map, stage.backend.read(map.table)?)) };
        stage.backend.rotate(&[map.table])?;
        let snapshot = stage.backend.take(map.table, reset)?;
        account.dropped += snapshot.dropped;
        account.unreadable += snapshot.unreadable;
        account.was_reset = true;
        Ok((map, snapshot))
    }

    fn reading<T>(&mut self, stage: &mut Stage<'_>, read: impl FnOnce(&mut Reader<'_>) -> T) -> T {
        read(&mut Reader {
            plan: self.plan,
            symbolizer: stage.symbolizer,
            renderer: &mut self.renderer,
            cache: &mut self.stacks,
            read_table: &mut |table| stage.backend.read(table),
        })
    }

    fn cat(&mut self, path: &str) -> String {
        let mut bytes = start_of(path).unwrap_or_else(|cause| {
            notice::warn(format_args!("cat can't read {path}: {cause}"));
            Vec::new()
        });
        if bytes.len() > CAT_LIMIT && self.long_files.insert(path.to_owned()) {
            notice::warn(format_args!("cat prints only the first {CAT_LIMIT} bytes of {path}"));
        }
        bytes.truncate(CAT_LIMIT);
        harmless(&String::from_utf8_lossy(&bytes)).into_owned()
    }
}

fn interval_ending_now() -> Round {
    Round::Interval { time: probe_host::sys::clock::now() }
}

/// One byte more than `cat` prints. A pipe or a terminal must not hold up the trace.
fn start_of(path: &str) -> io::Result<Vec<u8>> {
    let file =
        OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let mut bytes = Vec::new();
    file.take(CAT_LIMIT as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
