//! `bprobe report`.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use probe_common::aggregate::Kind;
use probe_compiler::compile::{self, key_names, table_names};
use probe_host::error::{Doing, Error, Result, abridged};
use probe_host::notice;
use probe_host::progress::{self, Progress};
use probe_host::sys::inputs;
use probe_output::report::{
    DEFAULT_MAX_KEYS, Destination, Input, Order, Request, TableRequest, report,
};
use probe_output::{Format, Screen};

use super::options::{Choices, OutputArgs, TableArgs, one_of};
use crate::output_file::{self, duplicate};
use crate::recorded_expr::RecordedExpr;

const ORDERS: Choices<Order> =
    &[("asc", "Smallest first", Order::Asc), ("desc", "Largest first", Order::Desc)];

#[derive(clap::Args)]
pub(super) struct Report {
    /// What `attach --format json` wrote, on one machine or several; - is stdin
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Only the events, or the rows of tables, for which EXPR is true
    #[arg(long = "if", value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<String>,
    /// Show each event as a live trace does, in the order of the wall clock
    #[arg(long, conflicts_with_all = ["sort", "order", "top"])]
    events: bool,
    /// Group and order by these values, or by comm, pid, tid, uid, cpu, probe or host [default: probe,comm]
    #[arg(long, value_name = "FIELD", value_delimiter = ',', value_parser = parse_field)]
    sort: Vec<String>,
    /// The order of the fields' values; absent ones always come last [default: asc]
    #[arg(long, value_parser = one_of(ORDERS))]
    order: Option<Order>,
    /// Keep only the N largest groups, rows or stacks; with --sort and --order, the first N
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    top: Option<usize>,
    /// Keep at most N groups, or N rows in each table, and count the hits of any others
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MAX_KEYS, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_keys: usize,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    tables: TableArgs,
    /// One row for each recorded stack; alone, it implies --count
    #[arg(long)]
    stack: bool,
}

fn parse_field(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.is_empty() { Err("a field needs a name") } else { Ok(name.to_owned()) }
}

impl Report {
    pub(super) fn run(self) -> Result<()> {
        let mut earlier = std::collections::HashSet::new();
        if let Some(field) = self.sort.iter().find(|field| !earlier.insert(*field)) {
            return Err(Error::request(format!("--sort has `{field}` twice")));
        }
        self.output.refuse_terminal()?;
        let request = self.request()?;
        if self.files.iter().filter(|file| *file == Path::new("-")).count() > 1 {
            return Err(Error::request("stdin can be read only once").hint("give `-` once"));
        }
        let files = self.files.iter().map(|path| open(path)).collect::<Result<Vec<_>>>()?;
        files.iter().flat_map(|(file, _)| file.metadata()).for_each(|it| inputs::note(&it));
        let path = self.output.file();
        path.map(inputs::refuse_as_output).transpose()?;
        let stdout = || duplicate(io::stdout()).doing(|| "write to stdout");
        let mut output = Output { path, file: path.is_none().then(stdout).transpose()? };
        let size =
            |file: &File| file.metadata().ok().filter(fs::Metadata::is_file).map(|it| it.len());
        let names = abridged(files.iter().map(|(_, name)| name));
        let progress = Progress::bytes(
            &format!("reading {names}"),
            files.iter().map(|(it, _)| size(it)).sum(),
        );
        let inputs = files.iter().map(|(file, name)| Input {
            name,
            reader: Box::new(BufReader::new(progress.bar.wrap_read(file))),
        });
        let warnings = report(inputs.collect(), &request, &mut output)?;
        warnings.into_iter().for_each(notice::warn);
        Ok(())
    }

    fn request(&self) -> Result<Request> {
        let format = self.output.format();
        // A picture needs no table here, since the groups of `--sort` have stacks and counts.
        let mut wanted = match self.tables.requests(Format::Text)? {
            none if none.is_empty() => none,
            _ => self.tables.requests(format)?,
        };
        if self.stack && wanted.is_empty() {
            wanted.push(compile::TableRequest { kind: Kind::Count, input: None });
        }
        let has_groups = !(wanted.is_empty() && self.sort.is_empty() && self.top.is_none());
        if (self.events || format == Format::Timeline) && (has_groups || format.draws_stacks()) {
            return Err(Error::request("--events and a timeline show each event by itself").hint(
                "leave out --sort, --top, the table options and any format that draws stacks",
            ));
        }
        let table = |(wanted, name): (&compile::TableRequest, String)| {
            let input = wanted.input.as_deref().map(RecordedExpr::value).transpose()?;
            Ok(TableRequest { name, kind: wanted.kind, input })
        };
        let mut keys = self.tables.keys();
        let mut earlier = std::collections::HashSet::new();
        keys.retain(|key| earlier.insert(key.clone()));
        let key = |(name, text): (String, &String)| Ok((name, RecordedExpr::value(text)?));
        Ok(Request {
            sort: self.sort.clone(),
            order: self.order,
            top: self.top,
            format,
            events: self.events,
            filter: self.filter.as_deref().map(RecordedExpr::condition).transpose()?,
            tables: wanted.iter().zip(table_names(&wanted)?).map(table).collect::<Result<_>>()?,
            keys: key_names(&keys)?.into_iter().zip(&keys).map(key).collect::<Result<_>>()?,
            counts_rows: self.tables.count,
            is_saved: self.output.file().is_some(),
            by_stack: self.stack,
            times_calls: self.tables.latency,
            max_keys: Some(self.max_keys),
        })
    }
}

/// A recording, and its name in messages.
fn open(path: &Path) -> Result<(File, String)> {
    if path == Path::new("-") {
        if io::stdin().is_terminal() {
            return Err(Error::request("`-` reads a recording from stdin, which is a terminal")
                .hint("pipe one in, or name its file"));
        }
        return Ok((duplicate(io::stdin()).doing(|| "read stdin")?, "stdin".to_owned()));
    }
    let name = path.display().to_string();
    match File::open(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            Err(Error::request(format!("there is no file {name}"))
                .hint("make a recording with `bprobe attach … -o FILE.jsonl`"))
        }
        file => Ok((file.doing(|| format!("read {name}"))?, name)),
    }
}

/// A named file is made at the first write, so that a refused report leaves it alone.
struct Output<'a> {
    path: Option<&'a Path>,
    file: Option<File>,
}

impl Destination for Output<'_> {
    fn screen(&self) -> Screen {
        self.file.as_ref().map(Screen::of).unwrap_or_default()
    }

    fn write(&mut self, bytes: &[u8]) -> Result<bool> {
        let doing = || format!("write to {}", self.path.unwrap_or(Path::new("stdout")).display());
        if let (Some(path), None) = (self.path, &self.file) {
            self.file = Some(output_file::create(path).doing(doing)?);
        }
        match progress::aside(|| self.file.iter_mut().try_for_each(|file| file.write_all(bytes))) {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
            outcome => outcome.map(|()| true).doing(doing),
        }
    }
}
