//! What the commands that only show things have in common.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anstyle::Style;
use probe_host::error::{Doing, Result};
use probe_host::escape::{printable, push_json};
use probe_output::width_of;
use serde::Serialize;

pub(super) const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();

#[derive(clap::Args)]
pub(super) struct FormatOption {
    /// The output's format
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    format: String,
}

impl FormatOption {
    pub(super) fn is_json(&self) -> bool {
        self.format == "json"
    }
}

/// The output of a command, gathered before it is written.
#[derive(Default)]
pub(super) struct Page(Vec<u8>);

impl Page {
    pub(super) fn record(&mut self, kind: &str, record: &impl Serialize) {
        #[derive(Serialize)]
        struct Typed<'a, T> {
            r#type: &'a str,
            #[serde(flatten)]
            record: &'a T,
        }
        push_json(&mut self.0, &Typed { r#type: kind, record });
        self.0.push(b'\n');
    }

    pub(super) fn line(&mut self, style: Style, text: impl Display) {
        let line = format!("{style}{}{style:#}\n", printable(&text.to_string()).trim_end());
        self.0.extend(line.bytes());
    }

    /// Rows whose cells line up.
    pub(super) fn columns(&mut self, indent: usize, rows: &[(Style, Vec<String>)]) {
        // One very long cell must not push all the others off the screen.
        const WIDEST: usize = 48;
        let width = |column: usize| {
            rows.iter()
                .filter_map(|(_, row)| row.get(column))
                .map(|cell| width_of(cell))
                .filter(|width| *width <= WIDEST)
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<usize> =
            (0..rows.iter().map(|(_, row)| row.len()).max().unwrap_or(0)).map(width).collect();
        for (style, row) in rows {
            let cells: Vec<String> = row
                .iter()
                .zip(&widths)
                .filter(|(cell, width)| **width > 0 || !cell.is_empty())
                .map(|(cell, width)| {
                    cell.clone() + &" ".repeat(width.saturating_sub(width_of(cell)))
                })
                .collect();
            self.line(*style, format_args!("{:indent$}{}", "", cells.join("  ")));
        }
    }

    pub(super) fn print(self, file: Option<&Path>) -> Result<()> {
        write(file, &self.0)
    }
}

/// Writes to a file or stdout, with styles only on a terminal. A reader that has left is no error.
pub(super) fn write(file: Option<&Path>, bytes: &[u8]) -> Result<()> {
    file.map(probe_host::sys::inputs::refuse_as_output).transpose()?;
    match file {
        Some(path) => crate::output_file::create(path)
            .and_then(|mut file| file.write_all(&anstream::adapter::strip_bytes(bytes).into_vec()))
            .doing(|| format!("write {}", path.display())),
        None => match probe_host::progress::aside(|| anstream::stdout().lock().write_all(bytes)) {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.doing(|| "write the output"),
        },
    }
}
