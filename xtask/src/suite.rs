//! `cargo xtask test`: unit tests, then the end-to-end cases here and in one boot of each kernel.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::guest::{Guest, Kernel};
use crate::tally::Tally;
use crate::{host, workspace};

/// What the tests build their fixtures with, and compare against.
pub const PACKAGES: &[&str] = &[
    "build-essential",
    "clang",
    "lld",
    "dwz",
    "golang-go",
    "systemtap-sdt-dev",
    "gdb",
    "libc6-dbg",
];

#[derive(clap::Args)]
pub struct Options {
    /// The guests' kernels
    #[arg(
        long = "kernel",
        short,
        value_name = "KERNEL",
        value_delimiter = ',',
        default_value = "5.10,6.12"
    )]
    kernels: Vec<Kernel>,
    /// Boot no guest
    #[arg(long, conflicts_with_all = ["kernels", "only_guests", "no_dwarf"])]
    only_native: bool,
    /// Leave out the unit tests and the cases on this kernel
    #[arg(long)]
    only_guests: bool,
    /// Hide the guest kernels' debug files
    #[arg(long)]
    no_dwarf: bool,
    /// Stop each guest after this long
    #[arg(long, default_value = "12m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Run only the tests whose name contains this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let cases = Cases::build()?;
    let filter = options.filter.as_deref();
    let mut tally = Tally::default();
    if !options.only_guests {
        tally.stage("Unit tests", |out| {
            let mut cargo = workspace::cargo();
            relay(cargo.args(["test", "--workspace", "--no-fail-fast", "--"]).args(filter), out)
        });
        tally.stage("End to end, on this kernel", |out| {
            let mut program = Command::new(&cases.program);
            relay(program.env("BPROBE", &cases.bprobe).args(filter), out)
        });
    }
    if !options.only_native {
        for &kernel in &options.kernels {
            let guest = Guest { kernel, dwarf: !options.no_dwarf, timeout: options.timeout };
            cases.run_in(&guest, "marked", filter, &mut tally);
        }
    }
    Ok(finish(&tally))
}

/// Runs every case in one guest, even those that are usually left to the host.
pub fn run_all_in(guest: &Guest) -> Result<ExitCode> {
    let mut tally = Tally::default();
    Cases::build()?.run_in(guest, "all", None, &mut tally);
    Ok(finish(&tally))
}

fn finish(tally: &Tally) -> ExitCode {
    println!("{tally}");
    ExitCode::from(u8::from(tally.failed > 0))
}

/// The end-to-end cases, ready to run.
struct Cases {
    program: PathBuf,
    bprobe: PathBuf,
}

impl Cases {
    fn build() -> Result<Self> {
        host::install(PACKAGES)?;
        let bprobe = workspace::build_bprobe()?;
        let program = workspace::build_cases()?;
        // Compiling in an emulated guest would take minutes.
        let status = Command::new(&program).arg("--build-fixtures").status()?;
        ensure!(status.success(), "the fixtures did not build");
        Ok(Self { program, bprobe })
    }

    fn run_in(&self, guest: &Guest, selection: &str, filter: Option<&str>, tally: &mut Tally) {
        tally.stage(&format!("End to end, in a guest with kernel {}", guest.kernel), |out| {
            let mut command = vec![
                "env".to_owned(),
                format!("BPROBE={}", workspace::word(&self.bprobe)?),
                format!("BPROBE_TEST_CASES={selection}"),
                workspace::word(&self.program)?,
            ];
            command.extend(filter.map(str::to_owned));
            Ok(guest.run(&command, out)? == 0)
        });
    }
}

/// Runs a command with its stdout going to `out`, and tells whether it succeeded.
fn relay(command: &mut Command, out: &mut dyn Write) -> Result<bool> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    if let Some(mut stdout) = child.stdout.take() {
        io::copy(&mut stdout, out)?;
    }
    Ok(child.wait()?.success())
}
