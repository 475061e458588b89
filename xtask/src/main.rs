//! `cargo xtask`: the project's demo, tests, benchmarks, packages and test guests.

mod arch;
mod bench;
mod cases;
mod demo;
mod dist;
mod guest;
mod host;
mod ignored;
mod image;
mod suite;
mod tally;
mod workspace;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::guest::{Guest, Kernel};

/// Tasks for working on bprobe.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
struct Cli {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Build bprobe and show its four main uses, in a guest unless this kernel will do
    Demo {
        /// Use a guest with this kernel
        #[arg(long, short)]
        kernel: Option<Kernel>,
    },
    /// Run the unit tests, then the end-to-end tests on this kernel and in guests
    Test(suite::Options),
    /// Measure bprobe beside bpftrace and perf, and at two sizes of work
    Bench(bench::Options),
    /// Attach and detach many times in a guest, with kills at random moments
    Soak {
        /// The guest's kernel
        #[arg(long, short, default_value = "6.12")]
        kernel: Kernel,
        #[arg(long, default_value_t = 1000)]
        rounds: u32,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Make a tarball, a .deb and an OCI image for x86-64 and for arm64 in target/dist
    Dist,
    /// Run a command as root in a throw-away guest, and exit with its status
    Vm {
        /// The guest's kernel
        #[arg(long, short, default_value = "6.12")]
        kernel: Kernel,
        /// Hide the kernel's debug files, as on most production machines
        #[arg(long)]
        no_dwarf: bool,
        /// Stop the guest after this long
        #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
        timeout: Duration,
        /// The command [default: every end-to-end test]
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Install the packages that the tests and lints need, and prepare guest kernels ahead of time
    Setup {
        /// Kernels to prepare
        kernels: Vec<Kernel>,
    },
    /// One run of a benchmark
    #[command(hide = true)]
    BenchTimed {
        program: String,
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// The part of the demo that runs where the probes go
    #[command(hide = true)]
    DemoTour { bprobe: PathBuf },
    /// The program that the demo traces
    #[command(hide = true)]
    DemoWorkload { messages: usize },
}

fn main() -> ExitCode {
    run(Cli::parse().task).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo { kernel } => return demo::run(kernel),
        Task::Test(options) => return suite::run(&options),
        Task::Bench(options) => return bench::run(options),
        Task::Soak { kernel, rounds, seed } => return suite::soak(kernel, rounds, seed),
        Task::Dist => dist::build_all()?.iter().for_each(|file| println!("{}", file.display())),
        Task::Vm { kernel, no_dwarf, timeout, command } => {
            let guest = Guest { kernel, dwarf: !no_dwarf, timeout };
            if command.is_empty() {
                return suite::run_all_in(&guest);
            }
            return Ok(guest.run(&command, &mut io::stdout())?.into());
        }
        Task::Setup { kernels } => {
            host::install(&[cases::PACKAGES, &["clang-tidy", "shellcheck"]].concat())?;
            for kernel in kernels {
                guest::prepare(kernel)?;
            }
        }
        Task::BenchTimed { program, arguments } => bench::timed(&program, &arguments)?,
        Task::DemoTour { bprobe } => demo::tour(&bprobe)?,
        Task::DemoWorkload { messages } => demo::workload(messages)?,
    }
    Ok(ExitCode::SUCCESS)
}
