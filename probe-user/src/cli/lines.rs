//! `bprobe lines`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use clap::Args;
use probe_compiler::lang::point::{CodePlace, Point, Within, line_range};
use probe_compiler::places::{
    Inlines, Statement, Target, Targets, file_or_go_function, find_copies, read_source,
    statements_of_file, statements_of_function,
};
use probe_host::error::{Error, Result};
use probe_host::notice;
use serde::Serialize;

use super::options::TargetArgs;
use super::printing::{BOLD, DIM, FormatOption, Page};

#[derive(Args)]
pub(super) struct Lines {
    /// A function, or lines of a file: FUNC, FUNC:A-B, FILE, FILE:A-B
    #[arg(value_name = "FUNC|FILE:A-B")]
    what: String,
    #[command(flatten)]
    format: FormatOption,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Serialize)]
struct Line<'a> {
    file: &'a str,
    line: u32,
    text: Option<&'a str>,
    sites: usize,
}

/// A stretch of one file.
struct Passage {
    statements: Vec<Statement>,
    lines: RangeInclusive<u32>,
    /// A function's name and first line, from which `FUNC:N` counts.
    function: Option<(String, u32)>,
}

impl Lines {
    pub(super) fn run(self) -> Result<()> {
        let targets = self.target.open(&[])?;
        let passages = passages(&self.what, &targets.select(None, None)?)
            .map_err(|error| error.at(0..self.what.len()).within(&self.what))?;
        let mut page = Page::default();
        for passage in passages {
            show(&mut page, &passage, &targets, self.format.is_json());
        }
        page.print(None)
    }
}

fn passages(text: &str, target: &Target<'_>) -> Result<Vec<Passage>> {
    let bounds =
        |range: &str| line_range(range).or_else(|| range.parse().ok().map(|line| line..=line));
    let (name, wanted) = text
        .rsplit_once(':')
        .and_then(|(name, range)| Some((name, bounds(range)?)))
        .unwrap_or((text, 0..=u32::MAX));
    if wanted.is_empty() {
        return Err(Error::request("the range ends before it starts"));
    }
    let mut passages: BTreeMap<_, Passage> = BTreeMap::new();
    let point = match Point::parse(&format!("{name}:1")).or_else(|_| Point::parse(name))? {
        Point::Code { place, modifier } => {
            Point::Code { place: file_or_go_function(place, target), modifier }
        }
        other => other,
    };
    match point {
        Point::Code { place: CodePlace::FileLine { file, .. }, .. } => {
            for statement in statements_of_file(target, &file, |_| true)? {
                let new =
                    || Passage { statements: Vec::new(), lines: wanted.clone(), function: None };
                passages.entry((statement.file, 0)).or_insert_with(new).statements.push(statement);
            }
        }
        Point::Code {
            place: CodePlace::Function(function, Within::Line(_) | Within::Entry),
            modifier: None,
        } => {
            for statement in
                statements_of_function(&find_copies(target, &function, Inlines::Default)?)?
            {
                let Some((name, first)) = statement.function() else { continue };
                let new = || Passage {
                    statements: Vec::new(),
                    lines: first.saturating_add(*wanted.start())..=first,
                    function: Some((name, first)),
                };
                let passage = passages.entry((statement.file, first)).or_insert_with(new);
                passage.lines = *passage.lines.start()
                    ..=statement
                        .line()
                        .max(*passage.lines.end())
                        .min(first.saturating_add(*wanted.end()));
                passage.statements.push(statement);
            }
        }
        _ => {
            return Err(
                Error::request("this names no function or file").hint("write FUNC or FILE:A-B")
            );
        }
    }
    Ok(passages.into_values().collect())
}

fn show(page: &mut Page, passage: &Passage, targets: &Targets, is_json: bool) {
    let Some(first) = passage.statements.first() else { return };
    let source =
        read_source(first.file, &passage.statements, targets).inspect_err(notice::warn_about).ok();
    let wanted: Vec<Statement> = passage
        .statements
        .iter()
        .filter(|statement| passage.lines.contains(&statement.line()))
        .cloned()
        .collect();
    let mut sites: BTreeMap<u32, usize> = BTreeMap::new();
    Statement::sites(&wanted)
        .iter()
        .filter_map(|site| site.line)
        .for_each(|line| *sites.entry(line).or_default() += 1);
    let numbers: Vec<u32> = match &source {
        Some(lines) => {
            (1..=lines.len() as u32).filter(|line| passage.lines.contains(line)).collect()
        }
        None => sites.keys().copied().collect(),
    };
    if !is_json {
        page.line(
            BOLD,
            passage
                .function
                .as_ref()
                .map_or(first.file.to_owned(), |(name, _)| format!("{name} in {}", first.file)),
        );
    }
    for number in numbers {
        let text =
            source.as_ref().and_then(|lines| lines.get(number as usize - 1)).map(String::as_str);
        let line = Line {
            file: first.file,
            line: number,
            text,
            sites: sites.get(&number).copied().unwrap_or(0),
        };
        if is_json {
            page.record("line", &line);
            continue;
        }
        let relative = passage
            .function
            .as_ref()
            .filter(|_| line.sites > 0)
            .map(|(_, first)| format!(":{}", number - first))
            .unwrap_or_default();
        let mark = match line.sites {
            0 => String::new(),
            1 => "*".to_owned(),
            count => format!("{count}*"),
        };
        let style = if line.sites > 0 { anstyle::Style::new() } else { DIM };
        page.line(
            style,
            format_args!(
                "{number:>6} {relative:>4} {mark:>4}  {}",
                text.unwrap_or_default().replace('\t', "    ")
            ),
        );
    }
}
