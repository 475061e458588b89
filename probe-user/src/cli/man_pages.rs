//! `bprobe man-pages`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Command, CommandFactory, ValueHint};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use probe_host::error::{Doing, Result};

const EXIT_STATUS: &str = "0 on success; 1 if the system refused or failed; 2 if the request is \
    wrong. A trace that its COMMAND ends has the status of that command.";

#[derive(Args)]
pub(super) struct ManPages {
    /// The folder to write them to
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    folder: PathBuf,
}

impl ManPages {
    pub(super) fn run(self) -> Result<()> {
        let mut cli = super::Cli::command().disable_help_subcommand(true);
        cli.build();
        fs::create_dir_all(&self.folder)
            .and_then(|()| write_pages(&cli, &self.folder))
            .doing(|| format!("write the man pages to {}", self.folder.display()))
    }
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("bprobe ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    let mut statuses = Roff::new();
    statuses.control("SH", ["EXIT STATUS"]).text([roman(EXIT_STATUS)]);
    page.write_all(statuses.render().as_bytes())?;
    if let Some(examples) = command.get_before_help() {
        let mut section = Roff::new();
        section.control("SH", ["EXAMPLES"]).control("nf", []);
        for line in examples.to_string().lines().skip(1) {
            section.text([roman(line.trim_start())]);
        }
        page.write_all(section.control("fi", []).render().as_bytes())?;
    }
    fs::write(folder.join(man.get_filename()), page)?;
    command.get_subcommands().try_for_each(|inner| write_pages(inner, folder))
}
