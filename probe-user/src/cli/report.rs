//! `bprobe report`.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::progress::{self, Progress};
use probe_host::sys::inputs;
use probe_output::Screen;
use probe_output::report::{Destination, Order, Request, report};

use super::options::{Choices, OutputArgs, one_of};
use crate::output_file::{self, duplicate};

const ORDERS: Choices<Order> =
    &[("asc", "Smallest first", Order::Asc), ("desc", "Largest first", Order::Desc)];

#[derive(clap::Args)]
pub(super) struct Report {
    /// What `attach --format json` wrote; - is stdin
    file: PathBuf,
    /// Group and order by these values, or by comm, pid, tid, uid, cpu or probe [default: probe,comm]
    #[arg(long, value_name = "FIELD", value_delimiter = ',', value_parser = parse_field)]
    sort: Vec<String>,
    /// The order of the fields' values; absent ones always come last [default: asc]
    #[arg(long, value_parser = one_of(ORDERS))]
    order: Option<Order>,
    /// Keep only the N largest groups, rows or stacks; with --sort and --order, the first N
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    top: Option<usize>,
    #[command(flatten)]
    output: OutputArgs,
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
        let (input, name) = self.open()?;
        let (path, format) = (self.output.file(), self.output.format());
        input.metadata().iter().for_each(inputs::note);
        path.map(inputs::refuse_as_output).transpose()?;
        let request = Request { sort: self.sort, order: self.order, top: self.top, format };
        let stdout = || duplicate(io::stdout()).doing(|| "write to stdout");
        let mut output = Output { path, file: path.is_none().then(stdout).transpose()? };
        let size = input.metadata().ok().filter(fs::Metadata::is_file).map(|file| file.len());
        let progress = Progress::bytes(&format!("reading {name}"), size);
        let warnings =
            report(BufReader::new(progress.bar.wrap_read(input)), &name, &request, &mut output)?;
        warnings.into_iter().for_each(notice::warn);
        Ok(())
    }

    fn open(&self) -> Result<(File, String)> {
        if self.file == Path::new("-") {
            if io::stdin().is_terminal() {
                return Err(Error::request(
                    "`-` reads a recording from stdin, which is a terminal",
                )
                .hint("pipe one in, or name its file"));
            }
            return Ok((duplicate(io::stdin()).doing(|| "read stdin")?, "stdin".to_owned()));
        }
        let name = self.file.display().to_string();
        match File::open(&self.file) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                Err(Error::request(format!("there is no file {name}"))
                    .hint("make a recording with `bprobe attach … -o FILE.jsonl`"))
            }
            file => Ok((file.doing(|| format!("read {name}"))?, name)),
        }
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
