//! Text for people: one line an event, and tables with bars.

mod clock;
mod grid;
mod histogram;
mod path;
mod screen;
mod spell;
mod tree;
mod units;

pub use screen::width_of;

use std::cmp::Reverse;

use anstyle::Style;
pub(super) use clock::Clock;
pub(super) use histogram::label as bucket_label;
use probe_host::escape::{harmless, printable};
pub use screen::Screen;
use screen::{DIM, HEADING, NAME};
pub(super) use spell::{key, plain};
pub(super) use units::{binary_up_to, duration};

use super::Printer;
use super::model::{Event, Figures, Group, Round, Table};

/// The longest name that a task can have, and the digits of the largest pid.
const COMM_WIDTH: usize = 15;
const PID_WIDTH: usize = 7;

pub(super) struct Text {
    screen: Screen,
    clock: Clock,
    /// How many lines above the cursor the next interval draws over.
    drawn_lines: usize,
}

impl Text {
    pub(super) fn new(screen: Screen, clock: Clock) -> Self {
        Self { screen, clock, drawn_lines: 0 }
    }

    fn painted(&self, out: &mut Vec<u8>, style: Style, text: &str) {
        if self.screen.has_color {
            out.extend_from_slice(self.screen.paint(style, &printable(text)).as_bytes());
        } else {
            spell::push_bare(out, text);
        }
    }

    /// Replaces the last interval's lines. What is too long or too tall for the terminal is cut,
    /// since a line that wraps or scrolls away can't be drawn over.
    fn redraw(&mut self, out: &mut Vec<u8>, mut lines: Vec<String>, height: usize) {
        let room = height.saturating_sub(1).max(2);
        if lines.len() > room {
            let hidden = lines.split_off(room - 1).len();
            let notice = format!("… {hidden} more lines; --top N keeps the largest rows");
            lines.push(self.screen.paint(DIM, &notice));
        }
        if self.drawn_lines > 0 {
            out.extend_from_slice(format!("\r\x1b[{}A\x1b[J", self.drawn_lines).as_bytes());
        }
        out.extend_from_slice(format!("\x1b[?7l{}\n\x1b[?7h", lines.join("\n")).as_bytes());
        self.drawn_lines = lines.len();
    }
}

impl Printer for Text {
    fn event(&mut self, out: &mut Vec<u8>, event: &Event<'_>) {
        self.clock.push_precise(out, event.time);
        out.push(b' ');
        if let Some(host) = event.host {
            spell::push_bare(out, host);
            out.push(b' ');
        }
        let comm = event.comm.as_deref().unwrap_or("?");
        spell::push_bare(out, comm);
        let mut digits = itoa::Buffer::new();
        let pid = event.pid.map_or("?", |pid| digits.format(pid));
        let comm_width = if comm.is_ascii() { comm.len() } else { screen::width_of(comm) };
        let gap = (COMM_WIDTH + PID_WIDTH).saturating_sub(comm_width + pid.len()) + 1;
        out.resize(out.len() + gap, b' ');
        out.extend_from_slice(pid.as_bytes());
        out.push(b' ');
        self.painted(out, HEADING, event.label.unwrap_or(event.probe));
        for (name, value) in &event.values {
            out.push(b' ');
            self.painted(out, NAME, name);
            out.push(b'=');
            spell::push_value(out, value);
        }
        out.push(b'\n');
        let path = event.path.iter().flat_map(|it| path::lines(it, &self.screen));
        for line in path.chain(spell::stack_lines(&event.stacks, &self.screen)) {
            out.extend_from_slice(line.as_bytes());
            out.push(b'\n');
        }
        self.drawn_lines = 0;
    }

    fn open_spans(&mut self, out: &mut Vec<u8>, count: u64, time: u64) {
        let title = format!("{count} outstanding at {}", self.clock.time_of_day(time));
        out.extend_from_slice(format!("\n{}\n", self.screen.paint(DIM, &title)).as_bytes());
    }

    fn printed(&mut self, out: &mut Vec<u8>, text: &str) {
        out.extend_from_slice(harmless(text).as_bytes());
    }

    fn tree(&mut self, out: &mut Vec<u8>, table: &Table, groups: &[Group<'_>]) {
        tree::write(out, table, groups, &self.screen);
    }

    fn order_rows(&self, table: &mut Table) {
        if table.is_duration {
            table.rows.sort_by_key(|row| Reverse(row.rank(true)));
        }
    }

    fn tables(&mut self, out: &mut Vec<u8>, tables: &[Table], round: Round) {
        self.screen.measure();
        let mut lines = vec![String::new()];
        if let Some(time) = round.time() {
            // On a terminal the last whole interval stays, and the rest of the run follows it.
            let is_rest = matches!(round, Round::LastInterval { .. }) && self.drawn_lines > 0;
            let remark = if is_rest { ", the rest of the run" } else { "" };
            lines.push(self.screen.paint(DIM, &[self.clock.time_of_day(time), remark].concat()));
        }
        for group in tables.chunk_by(grid::can_share) {
            lines.extend(group_lines(group, &self.screen));
            lines.push(String::new());
        }
        lines.pop();
        match (round, self.screen.size) {
            (Round::Interval { .. }, Some(size)) => self.redraw(out, lines, size.lines),
            _ => out.extend_from_slice((lines.join("\n") + "\n").as_bytes()),
        }
    }
}

/// A title, the rows of tables that share their keys, and the hits that no row shows.
fn group_lines(group: &[Table], screen: &Screen) -> Vec<String> {
    let Some(first) = group.first() else { return Vec::new() };
    let names: Vec<&str> = group.iter().map(|table| table.name.as_str()).collect();
    let mut title = names.join(", ");
    if !first.by.is_empty() {
        title = format!("{title} by {}", first.by.join(", "));
    }
    let mut lines = vec![screen.paint(HEADING, &printable(&title))];
    match first.rows.first().map(|row| &row.figures) {
        None if first.hits() == 0 => lines.push(screen.paint(DIM, "  no hits")),
        None => {}
        Some(Figures::Buckets(_)) => lines.extend(histogram::lines(first, screen)),
        Some(_) => lines.extend(grid::lines(group, screen)),
    }
    lines.extend(unshown_line(first, screen));
    lines
}

fn unshown_line(table: &Table, screen: &Screen) -> Option<String> {
    let unshown: Vec<String> = unshown(table)
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, why)| format!("{count} {why}"))
        .collect();
    let line = format!("  hits not shown: {}", unshown.join(", "));
    (!unshown.is_empty()).then(|| screen.paint(DIM, &line))
}

fn unshown(table: &Table) -> [(u64, &'static str); 4] {
    [
        (table.omitted, "beyond --top"),
        (table.unreadable, "unreadable"),
        (table.dropped, "dropped (table full)"),
        (table.lost, "lost (buffer full)"),
    ]
}
