//! A call's path as an indented tree, with its loops folded and its slow or failing branch marked.

use anstyle::{AnsiColor, Style};
use probe_common::Status;
use probe_common::path::{Call, Cause, Position, Shortfall, Step};
use probe_host::error::counted;
use probe_host::escape::printable;

use super::screen::{DIM, HEADING, NAME, Screen};
use super::{spell, units};
use crate::model::Path;
use crate::value::Named;

const MARK: Style = AnsiColor::Red.on_default().bold();
const INDENT: &str = "    ";
/// The width of the column of times.
const TIME_WIDTH: usize = 8;
/// The most steps in one turn of a loop that is folded.
const LONGEST_TURN: usize = 32;
/// A call is marked as slow only from this time on, in nanoseconds. Below it, the probes weigh too much.
const SLOW: u64 = 100_000;

type Steps<'a> = &'a [Step<Named<'static>>];

struct Tree<'a> {
    screen: &'a Screen,
    lines: Vec<String>,
    has_times: bool,
}

pub(super) fn lines(path: &Path, screen: &Screen) -> Vec<String> {
    let has_times = path.steps.iter().any(|step| matches!(step, Step::Call(_)));
    let mut tree = Tree { screen, lines: Vec::new(), has_times };
    let last_called = match path.is_chain {
        true => tree.chain(&path.steps),
        false => {
            tree.steps(&path.steps, 0, Some(path.latency), path.has_failed);
            None
        }
    };
    if let Some(cause) = &path.cause {
        tree.cause(cause, last_called.or(path.function.as_deref()));
    }
    match path.status {
        Some(Status::Truncated) => tree.remark(
            "steps are missing: beyond --max-path, or after an exception or a refused probe",
        ),
        None => {}
        Some(status) => tree.remark(&format!("<path: {status}>")),
    }
    if let Some(time) = path.probe_time.filter(|_| !path.is_chain && path.probe_hits > 0) {
        let (probes, time) = (counted(path.probe_hits, "probe hit"), units::duration(time.into()));
        tree.remark(&format!("{probes} added {time} or more to this call"));
    }
    tree.lines
}

impl Tree<'_> {
    fn remark(&mut self, text: &str) {
        self.lines.push(format!("{INDENT}{}", self.screen.paint(DIM, text)));
    }

    /// Gives the name of the last function.
    fn chain<'s>(&mut self, steps: Steps<'s>) -> Option<&'s str> {
        let first =
            |steps: Steps<'s>| if let [Step::Call(call), ..] = steps { Some(call) } else { None };
        let calls = Vec::from_iter(std::iter::successors(first(steps), |call| first(&call.steps)));
        let names = Vec::from_iter(calls.iter().map(|call| printable(name(&call.position))));
        let last = calls.last()?;
        let remark = (last.status == Some(Shortfall::NotFollowed))
            .then(|| self.screen.paint(DIM, " (not followed)"));
        self.lines.push(format!("{INDENT}{}{}", names.join(" → "), remark.unwrap_or_default()));
        last.position.function.as_deref()
    }

    /// `last_named` is the function that the reader has seen last.
    fn cause(&mut self, cause: &Cause<Named<'static>>, last_named: Option<&str>) {
        let Cause { position, instruction, values, status } = cause;
        let function = printable(name(position));
        let mut text = match status {
            Some(Shortfall::NotFollowed) => {
                format!(
                    "the failure came from {function}, which had no probes; see --follow and --max-probes"
                )
            }
            Some(Shortfall::Refused) => {
                format!("the failure came from {function}, where probes could not be placed")
            }
            Some(_) => format!(
                "the failure came from {function}, where no condition was seen to choose it"
            ),
            None => {
                let place =
                    position.file.zip(position.line).map(|(file, line)| format!("{file}:{line}"));
                let is_named = place.is_none() || position.function.as_deref() == last_named;
                let place = place.or(instruction.clone()).unwrap_or_default();
                let within = if is_named { String::new() } else { format!(" in {function}") };
                format!("decided{within} at {}", self.screen.paint(HEADING, &printable(&place)))
            }
        };
        if !values.is_empty() {
            text = format!("{text} with {}", self.values(values, " "));
        }
        self.lines.push(format!("{INDENT}{text}"));
        self.lines
            .extend(position.source.iter().map(|line| format!("{INDENT}{INDENT}{}", source(line))));
    }

    /// `slow` is the time of the call that they are in, if that is on the slow branch.
    fn steps(&mut self, steps: Steps<'_>, depth: usize, slow: Option<u64>, has_failed: bool) {
        let slowest = steps.iter().map(time_of).enumerate().max_by_key(|(_, time)| *time);
        let slowest =
            slowest.filter(|(_, time)| *time >= SLOW && slow.is_some_and(|all| *time >= all / 2));
        let failed = steps.iter().rposition(fails).filter(|_| has_failed);
        let is_marked = |at: usize| slowest.is_some_and(|(own, _)| own == at) || failed == Some(at);
        let mut at = 0;
        while at < steps.len() {
            let (period, turns) = repetition(&steps[at..], |offset| is_marked(at + offset));
            for (at, step) in steps.iter().enumerate().skip(at).take(period) {
                self.step(
                    step,
                    depth,
                    slowest.filter(|(own, _)| *own == at).map(|(_, time)| time),
                    failed == Some(at),
                );
            }
            if turns > 1 {
                let rest = &steps[at + period..at + period * turns];
                let time = rest
                    .iter()
                    .any(|it| matches!(it, Step::Call(_)))
                    .then(|| rest.iter().map(time_of).sum());
                let what = if period == 1 {
                    "that step".to_owned()
                } else {
                    format!("those {period} steps")
                };
                let text = format!("↻ {} more like {what}", turns - 1);
                self.push(time, depth, &self.screen.paint(DIM, &text));
            }
            at += period * turns;
        }
    }

    fn step(
        &mut self,
        step: &Step<Named<'static>>,
        depth: usize,
        slow: Option<u64>,
        has_failed: bool,
    ) {
        match step {
            Step::Gap => self.push(None, depth, &self.screen.paint(DIM, "… steps are missing")),
            Step::Line(position) => {
                let text = position
                    .source
                    .as_deref()
                    .map_or_else(|| printable(name(position)).into(), source);
                self.push(
                    None,
                    depth,
                    &format!("{}  {text}", self.screen.paint(DIM, &place(position))),
                );
            }
            Step::Call(call) => {
                let marks = [slow.map(|_| "slow"), has_failed.then_some("failed")];
                let marks = Vec::from_iter(marks.into_iter().flatten()).join(", ");
                let mark = if marks.is_empty() {
                    marks
                } else {
                    format!("  {}", self.screen.paint(MARK, &format!("◀ {marks}")))
                };
                self.push(call.latency, depth, &format!("{}{mark}", self.call(call)));
                self.steps(&call.steps, depth + 1, slow, has_failed);
            }
        }
    }

    fn call(&self, call: &Call<Named<'static>>) -> String {
        let mut text = self.screen.paint(HEADING, &printable(name(&call.position)));
        if !call.is_inlined {
            text = format!("{text}({})", self.values(&call.arguments, ", "));
        }
        if let Some((_, result)) = &call.result {
            text = format!("{text} = {}", spell::value(result));
        }
        let remark = match call.status {
            _ if call.is_inlined => " (inlined)",
            Some(Shortfall::Unfinished) => " (no return seen)",
            Some(Shortfall::Refused) => " (some probes could not be placed)",
            Some(_) => " (not followed; see --follow)",
            None => "",
        };
        let after = format!("{remark}  {}", place(&call.position));
        text + &self.screen.paint(DIM, after.trim_end())
    }

    fn values(&self, values: &[Named<'_>], separator: &str) -> String {
        let one = |(name, value): &Named<'_>| {
            format!("{}={}", self.screen.paint(NAME, &printable(name)), spell::value(value))
        };
        Vec::from_iter(values.iter().map(one)).join(separator)
    }

    fn push(&mut self, time: Option<u64>, depth: usize, text: &str) {
        let time = time.map(|time| units::duration(time.into())).unwrap_or_default();
        let column = if self.has_times { format!("{time:>TIME_WIDTH$}  ") } else { String::new() };
        self.lines.push(format!("{INDENT}{column}{}{text}", "  ".repeat(depth)));
    }
}

fn name(position: &Position) -> &str {
    position.function.as_deref().unwrap_or("?")
}

fn place(position: &Position) -> String {
    let file = position.file.and_then(|file| file.rsplit('/').next());
    file.zip(position.line)
        .map(|(file, line)| format!("{}:{line}", printable(file)))
        .unwrap_or_default()
}

fn source(line: &str) -> String {
    printable(&line.replace('\t', " ")).into_owned()
}

/// An inlined function has no time of its own, but that of its calls.
fn time_of<V>(step: &Step<V>) -> u64 {
    let Step::Call(call) = step else { return 0 };
    call.latency.unwrap_or_else(|| call.steps.iter().map(time_of).sum())
}

fn fails<V>(step: &Step<V>) -> bool {
    matches!(step, Step::Call(call) if call.is_blamed || (call.is_inlined && call.steps.iter().any(fails)))
}

/// The length of the turn that the steps start with, and how often it runs. A turn with
/// a marked step doesn't count, and a fold must save more than its own line.
fn repetition<V>(steps: &[Step<V>], is_marked: impl Fn(usize) -> bool) -> (usize, usize) {
    let are_alike = |one: &Step<V>, other: &Step<V>| match (one, other) {
        (Step::Line(one), Step::Line(other)) => one == other,
        (Step::Call(one), Step::Call(other)) => {
            one.position == other.position && one.has_failed == other.has_failed
        }
        _ => false,
    };
    let turns = |period: usize| {
        let repeated = (period..steps.len())
            .take_while(|at| !is_marked(*at) && are_alike(&steps[*at], &steps[at - period]));
        (period, 1 + repeated.count() / period)
    };
    let folds = (1..=LONGEST_TURN.min(steps.len() / 2)).map(turns).filter(|(_, turns)| *turns > 2);
    let folds = folds.filter(|(period, _)| !(0..*period).any(&is_marked));
    folds.rev().max_by_key(|(period, turns)| period * (turns - 1)).unwrap_or((1, 1))
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn steps(lines: &[u32]) -> Vec<Step<()>> {
        lines
            .iter()
            .map(|line| Step::Line(Position { line: Some(*line), ..Position::default() }))
            .collect()
    }

    #[test]
    fn a_loop_is_folded_up_to_its_marked_turn() {
        let steps = steps(&[1, 2, 1, 2, 1, 2, 1, 2, 1, 3]);
        assert_eq!(repetition(&steps, |_| false), (2, 4));
        assert_eq!(repetition(&steps, |at| at == 7), (2, 3));
        assert_eq!(repetition(&steps, |at| at == 5), (1, 1));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_fold_hides_only_repeats(lines in prop::collection::vec(1..3u32, 1..40)) {
            let (period, turns) = repetition(&steps(&lines), |_| false);
            prop_assert_eq!(&lines[..period * turns], &lines[..period].repeat(turns)[..]);
        }
    }
}
