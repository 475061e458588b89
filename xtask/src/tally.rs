//! Adds up the results of several test runs from what they print.

use std::fmt;
use std::io::{self, Write};

use anyhow::Result;

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
}

impl Tally {
    /// Shows and counts one run, which writes libtest's output and tells whether it succeeded.
    pub fn stage(&mut self, title: &str, run: impl FnOnce(&mut dyn Write) -> Result<bool>) {
        println!("== {title}");
        let mut output = Echo::default();
        let succeeded = run(&mut output).unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            false
        });
        self.add(&String::from_utf8_lossy(&output.seen), succeeded);
    }

    fn add(&mut self, output: &str, succeeded: bool) {
        let failed_before = self.failed;
        for line in output.lines().filter(|line| line.starts_with("test result: ")) {
            self.passed += count(line, "passed;");
            self.failed += count(line, "failed;");
            self.skipped += count(line, "ignored;");
        }
        // A run that crashed or did not compile reports no failure of its own.
        if !succeeded && self.failed == failed_before {
            self.failed += 1;
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

/// The number before `label`.
fn count(line: &str, label: &str) -> u64 {
    line.split_once(label)
        .and_then(|(before, _)| before.split_whitespace().last()?.parse().ok())
        .unwrap_or(0)
}

/// Passes output on to stdout as it comes, and keeps a copy.
#[derive(Default)]
struct Echo {
    seen: Vec<u8>,
}

impl Write for Echo {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stdout().write_all(bytes)?;
        self.seen.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adds_up_every_result_line() {
        let mut tally = Tally::default();
        tally.add(
            "test a ... ok\n\
             test result: ok. 12 passed; 0 failed; 1 ignored; 0 measured; 4 filtered out\n\
             test result: FAILED. 3 passed; 2 failed; 5 ignored; 0 measured; 0 filtered out\n",
            false,
        );
        assert_eq!(tally.to_string(), "15 passed, 2 failed, 6 skipped");
    }

    #[test]
    fn a_crashed_run_is_a_failure() {
        let mut tally = Tally::default();
        tally.add("running 3 tests\ntest a ... ok\n", false);
        assert_eq!(tally.to_string(), "0 passed, 1 failed, 0 skipped");
    }
}
