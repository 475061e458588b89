//! A child process of a case. Every wait has a time limit, and no process outlives its case.

use std::fmt;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// Generous, since an emulated guest is up to 50 times slower than its host.
pub(crate) const PATIENCE: Duration = Duration::from_secs(150);
const POLL: Duration = Duration::from_millis(20);

/// Waits for what gives no signal of its own. The error says what is still wrong.
#[track_caller]
pub fn wait_until(mut check: impl FnMut() -> Result<(), String>) {
    let started = Instant::now();
    while let Err(wrong) = check() {
        assert!(started.elapsed() < PATIENCE, "after {PATIENCE:?}: {wrong}");
        thread::sleep(POLL);
    }
}

pub struct Process {
    command: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(crate) fn spawn(words: &[String], env: &[(String, String)], dir: &Path) -> Self {
        let command = shlex::try_join(words.iter().map(String::as_str)).expect("words without NUL");
        let (program, arguments) = words.split_first().expect("a program");
        let capture = || NamedTempFile::new().expect("a file for the output");
        let (stdout, stderr) = (capture(), capture());
        let child = Command::new(program)
            .args(arguments)
            .env_remove("DEBUGINFOD_URLS")
            .env_remove("BPROBE_WITHOUT")
            .envs(env.iter().cloned())
            .current_dir(dir)
            .stdin(Stdio::piped())
            .stdout(stdout.reopen().expect("stdout's file"))
            .stderr(stderr.reopen().expect("stderr's file"))
            .spawn()
            .unwrap_or_else(|error| panic!("could not start {program}: {error}"));
        Self { command, child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("a process to signal");
    }

    pub fn has_printed(&mut self, text: &str) -> bool {
        let output = self.output();
        output.stdout.contains(text) || output.stderr.contains(text)
    }

    /// Waits until `text` is on its stdout or stderr.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        self.wait_until(&format!("print {text:?}"), |process| {
            // Asked first, so that the last words of a process that just ended still count.
            let ended = process.status().is_some();
            let printed = process.has_printed(text);
            assert!(printed || !ended, "ended without printing {text:?}\n{}", process.output());
            printed
        });
    }

    /// Closes its stdin, which releases a waiting fixture, and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        self.close_stdin();
        self.wait()
    }

    pub(crate) fn close_stdin(&mut self) {
        drop(self.child.stdin.take());
    }

    /// Waits for its end, and keeps its streams for the children that have inherited them.
    #[track_caller]
    pub(crate) fn wait_for_success(&mut self) {
        self.wait_until("end", |process| process.status().is_some());
        self.output().expect_status(0);
    }

    /// Waits for its end with stdin still open.
    #[track_caller]
    pub(crate) fn wait(mut self) -> Output {
        self.wait_until("end", |process| process.status().is_some());
        self.output()
    }

    #[track_caller]
    fn wait_until(&mut self, goal: &str, reached: impl Fn(&mut Self) -> bool) {
        wait_until(|| match reached(self) {
            true => Ok(()),
            false => Err(format!("did not {goal}\n{}", self.output())),
        });
    }

    /// As a shell gives it.
    fn status(&mut self) -> Option<i32> {
        let status = self.child.try_wait().expect("the child's status")?;
        status.code().or(status.signal().map(|signal| 128 + signal))
    }

    pub(crate) fn output(&mut self) -> Output {
        let text = |file: &NamedTempFile| {
            String::from_utf8_lossy(&fs::read(file).expect("the captured output")).into_owned()
        };
        Output {
            command: self.command.clone(),
            status: self.status(),
            stdout: text(&self.stdout),
            stderr: text(&self.stderr),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a process printed. Its `Display` is the whole story, for a failure's message.
pub struct Output {
    command: String,
    /// `None` while it runs.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn expect_status(self, status: i32) -> Self {
        assert!(self.status == Some(status), "expected status {status}\n{self}");
        self
    }

    /// Asserts that stderr holds all of `words`.
    #[track_caller]
    pub fn says(&self, words: &[&str]) {
        assert!(
            words.iter().all(|word| self.stderr.contains(word)),
            "expected {words:?} on stderr\n{self}"
        );
    }

    /// Asserts that stdout holds all of `words`.
    #[track_caller]
    pub fn shows(&self, words: &[&str]) {
        assert!(
            words.iter().all(|word| self.stdout.contains(word)),
            "expected {words:?} on stdout\n{self}"
        );
    }

    /// The lines of stdout that hold `text`.
    pub fn lines_with(&self, text: &str) -> Vec<&str> {
        self.stdout.lines().filter(|line| line.contains(text)).collect()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "$ {}", self.command)?;
        for (stream, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            for line in text.lines().skip(text.lines().count().saturating_sub(40)) {
                writeln!(f, "{stream}: {line}")?;
            }
        }
        match self.status {
            Some(status) => write!(f, "ended with status {status}"),
            None => write!(f, "still running"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str) -> Process {
        Process::spawn(&["sh", "-c", script].map(str::to_owned), &[], Path::new("/"))
    }

    #[test]
    fn waits_for_a_word_and_then_releases() {
        let mut process = sh("echo ready >&2; read -r line; echo released; exit 3");
        process.wait_for("ready");
        assert_eq!(process.output().stdout, "");
        assert_eq!(process.finish().expect_status(3).stdout, "released\n");
    }

    #[test]
    #[should_panic(expected = "ended without printing")]
    fn an_early_end_fails_at_once() {
        sh("true").wait_for("ready");
    }
}
