//! Running commands in turn, and what each run cost.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use wait4::Wait4;

/// The files of the current folder that a run leaves.
const STDOUT: &str = "stdout";
const STDERR: &str = "stderr";
const TIMING: &str = "timing";
const USAGE: &str = "usage";
const CACHE: &str = "cache";

pub struct Bench {
    pub bprobe: PathBuf,
    pub rounds: usize,
}

/// Fails if stdout is not the right answer. Otherwise gives the number that the work is about,
/// which is mostly how many hits the answer lacks.
type Check = dyn Fn(&str) -> Result<u64>;

/// One way to do a piece of work.
pub struct Contender {
    /// A command line, split as a shell would.
    pub command: String,
    /// Whether each run starts without bprobe's cache.
    pub is_cold: bool,
    pub check: Box<Check>,
}

impl Contender {
    pub fn new(command: impl Into<String>, check: impl Fn(&str) -> Result<()> + 'static) -> Self {
        let check = Box::new(move |text: &str| check(text).map(|()| 0));
        Self { command: command.into(), is_cold: false, check }
    }

    pub fn cold(self) -> Self {
        Self { is_cold: true, ..self }
    }
}

/// Times are in seconds. The workload's two are NaN, which meets no goal, where it didn't run.
#[derive(Clone, Copy)]
pub struct Cost {
    pub time: f64,
    /// On all CPUs together, with its children.
    pub cpu_time: f64,
    pub peak_bytes: f64,
    /// Until the workload began, which is once tracing has.
    pub wait: f64,
    /// The workload's own time for its hits.
    pub work: f64,
    /// What the check has counted.
    pub counted: f64,
}

pub fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).exists())
}

impl Bench {
    /// For differences that are small beside the machine's moods.
    pub fn with_more_rounds(&self) -> Self {
        Self { bprobe: self.bprobe.clone(), rounds: 4 * self.rounds }
    }

    /// Each one's medians. They take turns at going first, after one round that only warms the caches.
    pub fn race<const N: usize>(&self, contenders: [Contender; N]) -> Result<[Cost; N]> {
        let mut costs = [const { Vec::new() }; N];
        for round in 0..=self.rounds {
            for turn in (0..N).map(|turn| (turn + round) % N) {
                let contender = &contenders[turn];
                let cost = self.run(contender).with_context(|| contender.command.clone())?;
                costs[turn].extend((round > 0).then_some(cost));
            }
        }
        Ok(costs.map(|costs| {
            let median = |figure: fn(&Cost) -> f64| median(costs.iter().map(figure).collect());
            Cost {
                time: median(|cost| cost.time),
                cpu_time: median(|cost| cost.cpu_time),
                peak_bytes: median(|cost| cost.peak_bytes),
                wait: median(|cost| cost.wait),
                work: median(|cost| cost.work),
                // One run that loses is one too many.
                counted: costs.iter().map(|cost| cost.counted).fold(0.0, f64::max),
            }
        }))
    }

    pub fn run(&self, contender: &Contender) -> Result<Cost> {
        let words = shlex::split(&contender.command).context("a quote is left open")?;
        let (program, arguments) = words.split_first().context("the command is empty")?;
        let mut command = Command::new(env::current_exe()?);
        command.arg("bench-timed").arg(match program.as_str() {
            "bprobe" => self.bprobe.as_os_str(),
            peer => peer.as_ref(),
        });
        if contender.is_cold {
            fs::remove_dir_all(CACHE).or_else(ignore_missing)?;
        }
        fs::write(TIMING, "")?;
        command.args(arguments).env("BPROBE_CACHE", CACHE).env_remove("DEBUGINFOD_URLS");
        command.stdin(Stdio::null()).stdout(File::create(STDOUT)?).stderr(File::create(STDERR)?);

        let status = command.status()?;
        ensure!(status.success(), "{}", fs::read_to_string(STDERR)?);
        let [started, time, cpu_time, peak_bytes]: [f64; 4] =
            serde_json::from_slice(&fs::read(USAGE)?)?;
        let counted = (contender.check)(&fs::read_to_string(STDOUT)?).context("a wrong answer")?;
        let timing = fs::read_to_string(TIMING)?;
        let mut seconds = timing.split_whitespace().flat_map(str::parse).map(|ns: f64| ns / 1e9);
        Ok(Cost {
            time,
            cpu_time,
            peak_bytes,
            wait: seconds.next().map_or(f64::NAN, |began| began - started),
            work: seconds.next().unwrap_or(f64::NAN),
            counted: counted as f64,
        })
    }
}

/// Runs a command from a process of its own: a child's peak memory starts at its parent's.
pub fn timed(program: &str, arguments: &[String]) -> Result<()> {
    let started = now();
    let ended = Command::new(program).args(arguments).spawn()?.wait4()?;
    let cpu_time = (ended.rusage.utime + ended.rusage.stime).as_secs_f64();
    let usage = [started, now() - started, cpu_time, ended.rusage.maxrss as f64];
    ensure!(ended.status.success(), "{program} ended with {}", ended.status);
    Ok(fs::write(USAGE, serde_json::to_vec(&usage)?)?)
}

/// On the workload's clock.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn ignore_missing(cause: io::Error) -> io::Result<()> {
    if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) }
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    let middle = |count: usize| figures.get(count / 2).copied().unwrap_or(0.0);
    middle(figures.len()).midpoint(middle(figures.len().saturating_sub(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle() {
        assert_eq!(median(vec![9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(vec![9.0, 1.0, 2.0, 4.0]), 3.0);
    }
}
