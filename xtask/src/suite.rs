//! `cargo xtask test`: unit tests, then the end-to-end cases here and in one boot of each kernel.

use std::io::{self, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::arch::Arch;
use crate::cases::{Cases, Selection};
use crate::guest::{Guest, Kernel};
use crate::ignored::{self, Ignored, Needs};
use crate::tally::Tally;
use crate::{host, workspace};

/// The cases that leave a guest unfit for any other.
const LAST_STAGE: &str = "TEST_STAGE=last";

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
    #[arg(long, conflicts_with_all = ["kernels", "only_guests", "no_dwarf", "all"])]
    only_native: bool,
    /// Leave out the unit tests and the cases on this kernel
    #[arg(long)]
    only_guests: bool,
    /// Run every case in the guests, and not only those that are marked for them
    #[arg(long)]
    all: bool,
    /// Hide the guest kernels' debug files
    #[arg(long)]
    no_dwarf: bool,
    /// Stop each guest after this long
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Run only the tests whose name contains this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let filter = options.filter.as_deref();
    let kernels = if options.only_native { &[] } else { &options.kernels[..] };
    let selection = if options.all { Selection::All } else { Selection::Marked };
    let has_guest = |arch| kernels.iter().any(|kernel| kernel.arch() == arch);
    let build =
        |arch, is_needed: bool| is_needed.then(|| Cases::build(arch, selection)).transpose();
    let native = build(Arch::HOST, !options.only_guests || has_guest(Arch::HOST))?;
    let arm64 = build(Arch::Arm64, has_guest(Arch::Arm64))?;
    let ignored = if native.is_some() { Ignored::find(filter)? } else { Vec::new() };
    let needing = |needs| ignored.iter().filter(|test| test.needs() == needs).collect::<Vec<_>>();
    // The ignored tests load BPF programs, and are built for this machine.
    let runs_ignored = |kernel: &Kernel| *kernel != Kernel::Nobpf && kernel.arch() == Arch::HOST;
    let (on_host, in_guests) = if host::is_root() && !options.only_guests {
        (needing(Needs::Root), needing(Needs::Guest))
    } else {
        (Vec::new(), ignored.iter().collect())
    };
    let mut tally = Tally::default();
    if let Some(cases) = native.as_ref().filter(|_| !options.only_guests) {
        tally.stage("Unit tests", |out| {
            let mut cargo = workspace::cargo();
            relay(cargo.args(["test", "--workspace", "--no-fail-fast", "--"]).args(filter), out)
        });
        // What runs in a later stage is counted there.
        let later =
            on_host.len() + if kernels.iter().any(runs_ignored) { in_guests.len() } else { 0 };
        tally.skipped = tally.skipped.saturating_sub(later as u64);
        if !on_host.is_empty() {
            tally.stage("Unit tests that need root", |out| {
                relay(Command::new("sh").args(["-c", &script(&ignored::commands(&on_host))?]), out)
            });
        }
        tally.stage("End to end, on this kernel", |out| {
            let mut program = Command::new(&cases.program);
            relay(program.env("BPROBE", &cases.bprobe).args(filter), out)
        });
    }
    let mut runs = Vec::new();
    for &kernel in kernels {
        let guest = Guest { kernel, dwarf: !options.no_dwarf, timeout: options.timeout };
        let cases = if kernel.arch() == Arch::Arm64 { &arm64 } else { &native };
        let cases = cases.as_ref().context("no cases were built for this guest")?;
        let mut commands = vec![cases.command(&[], filter)?];
        if runs_ignored(&kernel) {
            commands.extend(ignored::commands(&in_guests));
        }
        commands.push(cases.command(&[LAST_STAGE], filter)?);
        runs.push((guest, commands));
    }
    // An emulated guest keeps one core busy.
    for side_by_side in runs.chunks(std::thread::available_parallelism()?.get()) {
        run_together(side_by_side, &mut tally);
    }
    Ok(finish(&tally))
}

/// Runs every case in one guest, even those that are usually left to the host.
pub fn run_all_in(guest: &Guest) -> Result<ExitCode> {
    let mut tally = Tally::default();
    let cases = Cases::build(guest.kernel.arch(), Selection::All)?;
    let commands = [cases.command(&[], None)?, cases.command(&[LAST_STAGE], None)?];
    run_in(guest, &commands, &mut tally);
    Ok(finish(&tally))
}

pub fn soak(kernel: Kernel, rounds: u32, seed: u64) -> Result<ExitCode> {
    let timeout = Duration::from_secs(300 + 20 * u64::from(rounds));
    let settings =
        ["TEST_STAGE=soak", &format!("SOAK_ROUNDS={rounds}"), &format!("SOAK_SEED={seed}")];
    let mut tally = Tally::default();
    run_in(
        &Guest { kernel, dwarf: true, timeout },
        &[Cases::build(kernel.arch(), Selection::All)?.command(&settings, None)?],
        &mut tally,
    );
    Ok(finish(&tally))
}

fn run_in(guest: &Guest, commands: &[Vec<String>], tally: &mut Tally) {
    tally.stage(&stage_name(guest), |out| run_commands(guest, commands, out));
}

/// The first guest's output is shown as it comes, and the others' once that has ended.
fn run_together(runs: &[(Guest, Vec<Vec<String>>)], tally: &mut Tally) {
    let Some(((first, own), others)) = runs.split_first() else { return };
    std::thread::scope(|scope| {
        let mut started = Vec::new();
        for (guest, commands) in others {
            started.push(scope.spawn(move || {
                let mut kept = Vec::new();
                (run_commands(guest, commands, &mut kept), kept)
            }));
        }
        run_in(first, own, tally);
        for ((guest, _), thread) in others.iter().zip(started) {
            tally.stage(&stage_name(guest), |out| {
                let (outcome, kept) = thread.join().map_err(|_| anyhow!("its thread panicked"))?;
                out.write_all(&kept)?;
                outcome
            });
        }
    });
}

fn stage_name(guest: &Guest) -> String {
    format!("In a guest with kernel {}", guest.kernel)
}

fn run_commands(guest: &Guest, commands: &[Vec<String>], out: &mut dyn Write) -> Result<bool> {
    Ok(guest.run(&["sh".to_owned(), "-c".to_owned(), script(commands)?], out)? == 0)
}

/// A shell script that runs all of the commands, and fails if any of them did.
fn script(commands: &[Vec<String>]) -> Result<String> {
    let mut script = "failed=0\n".to_owned();
    for command in commands {
        script += &shlex::try_join(command.iter().map(String::as_str))?;
        script += " || failed=1\n";
    }
    Ok(script + "exit $failed")
}

fn finish(tally: &Tally) -> ExitCode {
    println!("{tally}");
    ExitCode::from(u8::from(tally.failed > 0))
}

/// Runs a command with its stdout going to `out`, and tells whether it succeeded.
fn relay(command: &mut Command, out: &mut dyn Write) -> Result<bool> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    if let Some(mut stdout) = child.stdout.take() {
        io::copy(&mut stdout, out)?;
    }
    Ok(child.wait()?.success())
}
