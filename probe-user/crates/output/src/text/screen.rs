//! What text is drawn on: its size and colours, and the bars and padding that depend on them.

use std::borrow::Cow;
use std::fs::File;

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

pub(super) const HEADING: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();
pub(super) const NAME: Style = AnsiColor::Cyan.on_default();
const BAR: Style = AnsiColor::Green.on_default();

/// What bars are fitted to where there is no terminal.
const USUAL_COLUMNS: usize = 80;
const LONGEST_BAR: usize = 50;

/// The default is a file or a pipe.
#[derive(Debug, Default)]
pub struct Screen {
    pub(super) has_color: bool,
    /// Only a terminal has one.
    pub(super) size: Option<Size>,
    terminal: Option<File>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Size {
    pub(super) columns: usize,
    pub(super) lines: usize,
}

impl Screen {
    pub fn of(file: &File) -> Self {
        let is_terminal = std::io::IsTerminal::is_terminal(file);
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self {
            has_color: is_terminal && AutoStream::choice(file) != ColorChoice::Never,
            size: None,
            terminal: (is_terminal && !is_dumb).then(|| file.try_clone().ok()).flatten(),
        }
    }

    #[cfg(test)]
    pub(crate) fn with_size(columns: usize, lines: usize) -> Self {
        Self { size: Some(Size { columns, lines }), ..Self::default() }
    }

    /// Asks the terminal again, since its window may have changed.
    pub(super) fn measure(&mut self) {
        if let Some(terminal) = &self.terminal {
            let (columns, lines) = terminal_size::terminal_size_of(terminal)
                .map_or((USUAL_COLUMNS, 24), |(width, height)| (width.0.into(), height.0.into()));
            self.size = Some(Size { columns, lines });
        }
    }

    pub(super) fn paint(&self, style: Style, text: &str) -> String {
        if self.has_color { format!("{style}{text}{style:#}") } else { text.to_owned() }
    }

    /// The bar that ends a line of which `used` columns are taken, with the gap before it.
    pub(super) fn bar(&self, amount: u128, largest: u128, used: usize) -> String {
        const PARTS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
        let columns = self.size.map_or(USUAL_COLUMNS, |size| size.columns);
        let room = columns.saturating_sub(used + 3).min(LONGEST_BAR);
        if amount == 0 || room < 4 {
            return String::new();
        }
        let eighths = (amount * 8 * room as u128 / largest.max(amount)).max(1) as usize;
        format!("  {}", self.paint(BAR, &("█".repeat(eighths / 8) + PARTS[eighths % 8])))
    }
}

pub fn width_of(text: &str) -> usize {
    text.width()
}

/// A text that is too wide ends in an ellipsis.
pub(super) fn cut(text: &str, width: usize) -> Cow<'_, str> {
    if text.len() <= width || text.width() <= width {
        return text.into();
    }
    let mut kept: String = text.chars().take(width).collect();
    while kept.width() >= width && kept.pop().is_some() {}
    (kept + "…").into()
}

pub(super) fn pad(text: &str, width: usize, to_right: bool) -> String {
    let padding = " ".repeat(width.saturating_sub(text.width()));
    if to_right { padding + text } else { text.to_owned() + &padding }
}
