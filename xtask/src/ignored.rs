//! The unit tests that are marked `#[ignore]`, and where each one's reason says that it can run.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::workspace;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Needs {
    Root,
    Guest,
}

pub struct Ignored {
    program: String,
    name: String,
    needs: Needs,
}

impl Ignored {
    /// Builds the unit tests, and finds those that wait for root or a guest.
    pub fn find(filter: Option<&str>) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for program in test_programs()? {
            let list = stdout(Command::new(&program).args(["--ignored", "--list"]).args(filter))?;
            let names: Vec<_> =
                list.lines().filter_map(|line| line.strip_suffix(": test")).collect();
            if names.is_empty() {
                continue;
            }
            // libtest gives a reason only when it is asked to run the test, and declines.
            let report = stdout(Command::new(&program).arg("--exact").args(names))?;
            found.extend(report.lines().filter_map(parse).map(|(name, needs)| Self {
                program: program.clone(),
                name: name.to_owned(),
                needs,
            }));
        }
        Ok(found)
    }

    pub fn needs(&self) -> Needs {
        self.needs
    }
}

/// The command lines that run these tests, one at a time because they share the kernel.
pub fn commands(tests: &[&Ignored]) -> Vec<Vec<String>> {
    let command = |tests: &[&Ignored]| {
        let options = [&tests.first()?.program, "--ignored", "--test-threads=1", "--exact"];
        let names = tests.iter().map(|test| test.name.as_str());
        Some(options.into_iter().chain(names).map(str::to_owned).collect())
    };
    tests.chunk_by(|a, b| a.program == b.program).filter_map(command).collect()
}

fn parse(line: &str) -> Option<(&str, Needs)> {
    let (name, reason) = line.strip_prefix("test ")?.split_once(" ... ignored, ")?;
    let needs = [("guest", Needs::Guest), ("root", Needs::Root)]
        .into_iter()
        .find_map(|(word, needs)| reason.contains(word).then_some(needs))?;
    Some((name, needs))
}

fn test_programs() -> Result<Vec<String>> {
    let arguments = ["test", "--workspace", "--no-run", "--message-format=json-render-diagnostics"];
    let messages = stdout(workspace::cargo().args(arguments))?;
    Ok(messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["profile"]["test"] == true)
        .filter_map(|message| Some(message["executable"].as_str()?.to_owned()))
        .collect())
}

fn stdout(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("could not start {program}"))?;
    ensure!(output.status.success(), "{program} ended with {}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reason_gives_the_place() {
        assert_eq!(parse("test a::b ... ignored, needs root"), Some(("a::b", Needs::Root)));
        assert_eq!(parse("test c ... ignored, as root in a guest"), Some(("c", Needs::Guest)));
        assert_eq!(parse("test root::guest ... ignored, takes an hour"), None);
        assert_eq!(parse("test root ... ok"), None);
    }

    #[test]
    fn each_program_is_started_once() {
        let tests = [("one", "a"), ("one", "b"), ("two", "c")].map(|(program, name)| Ignored {
            program: program.to_owned(),
            name: name.to_owned(),
            needs: Needs::Root,
        });
        let lines: Vec<_> = commands(&tests.each_ref()).iter().map(|line| line.join(" ")).collect();
        assert_eq!(
            lines,
            [
                "one --ignored --test-threads=1 --exact a b",
                "two --ignored --test-threads=1 --exact c"
            ]
        );
    }
}
