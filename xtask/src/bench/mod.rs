//! `cargo xtask bench`: bprobe and its peers take turns on the same work, and must agree on the answer.

mod answers;
mod containers;
mod hits;
mod long_run;
mod lookups;
mod measure;
mod paths;
mod peers;
mod programs;
mod real_programs;
mod scaling;
mod table;

use std::env;
use std::os::unix::fs::symlink;
use std::path::{self, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

pub use self::measure::timed;
use self::measure::{Bench, is_installed};
use crate::guest::Kernel;
use crate::{host, workspace};

#[derive(Args)]
pub struct Options {
    /// What to measure [default: all but those for a guest]
    works: Vec<Work>,
    /// How many runs each median is taken from
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The kernel debug file to look into [default: that of the 6.12 guest]
    #[arg(long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// A command that runs its arguments where the peers are, such as a chroot or a guest.
    /// The checkout must have the same path there
    #[arg(long, value_name = "COMMAND")]
    via: Option<String>,
    /// The binary and the folder of programs, once both are built
    #[arg(long, hide = true, num_args = 2)]
    built: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Work {
    /// One uprobe, from start to exit
    Start,
    /// An inlined function in a kernel's debug file
    Vmlinux,
    /// 500 functions of a program
    Glob,
    /// The cost of a hit that goes into a histogram
    Histogram,
    /// The cost of a hit that reads a struct's members
    Members,
    /// The cost of a hit whose key is a `std::string`, beside that with a `char *`
    Keys,
    /// The cost of a hit that is printed
    Stream,
    /// The cost of a hit at `endbr64`, at a return, and with a stack
    Hits,
    /// The mean cost of a hit in glibc, libstdc++, Python and a Go program
    Programs,
    /// The share of their sites that land on an emulated instruction
    Shares,
    /// Bursts of deep stacks, and stacks after many changes of the mappings
    Stacks,
    /// The cost of a path's steps, beside that of a plain hit
    Paths,
    /// Hundreds of kernel functions; run it in a guest
    KernelGlob,
    /// The memory while a thousand containers come and go; run it in a guest
    Containers,
    /// bprobe alone, at two sizes of each kind of work
    Scaling,
    /// bprobe's memory over 10,000 and 100,000 short processes
    LongRun,
    /// The same for finding names, for many keys and for large tables
    Lookups,
}

impl Work {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

pub fn run(mut options: Options) -> Result<ExitCode> {
    if options.works.is_empty() {
        options.works = Work::value_variants().to_vec();
        options.works.retain(|work| !matches!(work, Work::KernelGlob | Work::Containers));
    }
    if let [bprobe, programs] = &options.built[..] {
        let bench = Bench { bprobe: bprobe.clone(), rounds: options.rounds.into() };
        return measure(&options, &bench, programs).map(|()| ExitCode::SUCCESS);
    }
    let mut words = shlex::split(options.via.as_deref().unwrap_or("env"))
        .filter(|words| !words.is_empty())
        .context("--via needs a command, with its quotes closed")?;
    let mut command = Command::new(words.remove(0));
    command.args(words).arg(env::current_exe()?).arg("bench");
    command.args(options.works.iter().map(|work| work.name()));
    command.args(["--rounds", &options.rounds.to_string(), "--built"]);
    command.arg(workspace::bprobe()?).arg(programs::prepare()?);
    if options.works.contains(&Work::Vmlinux) {
        let default = || anyhow::Ok(Kernel::Trixie.prepare()?.vmlinux());
        command.arg("--vmlinux").arg(path::absolute(options.vmlinux.map_or_else(default, Ok)?)?);
    }
    let status = command.status().context("could not start the command of --via")?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn measure(options: &Options, bench: &Bench, programs: &path::Path) -> Result<()> {
    ensure!(host::is_root(), "tracing needs root; try `cargo xtask bench --via sudo`");
    let scratch = tempfile::tempdir()?;
    for program in programs.read_dir()? {
        let program = program?;
        symlink(program.path(), scratch.path().join(program.file_name()))?;
    }
    env::set_current_dir(&scratch)?;

    let has_own_table = |work: &Work| {
        matches!(
            work,
            Work::Containers
                | Work::Shares
                | Work::Stacks
                | Work::Lookups
                | Work::Scaling
                | Work::LongRun
        )
    };
    if !options.works.iter().all(has_own_table) {
        table::heading("the peer", "bprobe");
    }
    for work in &options.works {
        let peer = if *work == Work::Vmlinux { "perf" } else { "bpftrace" };
        match work {
            Work::Shares | Work::Stacks | Work::Lookups | Work::Scaling | Work::LongRun => {}
            Work::Paths => paths::run(bench)?,
            Work::Containers => containers::run(bench)?,
            Work::Keys => peers::keys(bench)?,
            _ if !is_installed(peer) => table::skipped(&work.name(), &format!("no {peer} on PATH")),
            Work::Start => peers::start(bench)?,
            Work::Vmlinux => peers::vmlinux(bench, options.vmlinux.as_ref().context("no file")?)?,
            Work::Glob => peers::glob(bench)?,
            Work::Histogram => peers::histogram(bench)?,
            Work::Members => peers::members(bench)?,
            Work::Stream => peers::stream(bench)?,
            Work::Hits => hits::run(bench)?,
            Work::Programs => real_programs::costs(bench)?,
            Work::KernelGlob => peers::kernel_glob(bench)?,
        }
    }
    if options.works.contains(&Work::Shares) {
        real_programs::shares(bench)?;
    }
    if options.works.contains(&Work::Stacks) {
        table::heading("this size", "ten times it");
        hits::scaling(bench)?;
    }
    if options.works.contains(&Work::Scaling) {
        table::heading("this size", "ten times it");
        scaling::run(bench)?;
    }
    if options.works.contains(&Work::LongRun) {
        table::heading("this size", "ten times it");
        long_run::run(bench)?;
    }
    if options.works.contains(&Work::Lookups) {
        table::heading("this size", "ten times it");
        lookups::run(bench)?;
    }
    Ok(())
}
