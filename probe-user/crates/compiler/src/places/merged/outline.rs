//! What the layout of a C or C++ source says about the ways that control can come to a line.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::lang::lexer::is_word;

const TAB_WIDTH: usize = 8;

/// The lines of a file that hold code other than braces, in order.
pub(super) struct Outline(Vec<Line>);

/// A line, with those that continue it inside parentheses.
struct Line {
    numbers: RangeInclusive<u32>,
    indent: usize,
    /// Without comments, white space and the braces at its ends.
    text: String,
    first_word: String,
    /// Control may come to it from anywhere: it follows a label or a preprocessor's condition.
    is_open: bool,
}

/// A line that runs in the source where the code of another does in the binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Twin {
    pub(super) line: u32,
    /// The two read the same, or the source has no other way. Otherwise they may be unrelated.
    pub(super) is_sure: bool,
}

impl Outline {
    pub(super) fn of(source: &[String]) -> Self {
        let mut lines: Vec<Line> = Vec::new();
        let (mut is_in_comment, mut is_open, mut depth) = (false, false, 0);
        for (number, whole) in (1..).zip(source) {
            let (code, opened) = without_comments(whole, &mut is_in_comment);
            let text = code.split_whitespace().collect::<String>();
            let text = text.trim_matches(['{', '}']).to_owned();
            let indent = whole.chars().take_while(|c| c.is_whitespace()).fold(0, |width, c| {
                if c == '\t' { (width / TAB_WIDTH + 1) * TAB_WIDTH } else { width + 1 }
            });
            let first_word = code.split(|c| !is_word(c)).find(|word| !word.is_empty());
            let first_word = first_word.unwrap_or_default().to_owned();
            let rest = text.strip_prefix(&first_word).unwrap_or_default();
            let is_label =
                rest.starts_with(':') && !rest.starts_with("::") && first_word != "default";
            is_open |= is_label || text.starts_with('#') || first_word == "catch";
            if text.is_empty() || text.starts_with('#') || (is_label && rest == ":") {
                continue;
            }
            match lines.last_mut().filter(|last| depth > 0 && indent > last.indent) {
                Some(last) => {
                    last.text += &text;
                    last.numbers = *last.numbers.start()..=number;
                    depth += opened;
                }
                None => {
                    let is_open = std::mem::take(&mut is_open);
                    lines.push(Line {
                        numbers: number..=number,
                        indent,
                        text,
                        first_word,
                        is_open,
                    });
                    depth = opened;
                }
            }
        }
        Self(lines)
    }

    /// Whether another line of the function could be a twin of this one. Any line can bypass a jump.
    pub(super) fn has_lookalike(&self, line: u32, marked: &BTreeSet<u32>) -> bool {
        let Some(own) = self.index(line) else { return false };
        if self.0[own].is_jump() {
            return true;
        }
        let start = marked.first().and_then(|first| self.index(*first)).unwrap_or(0);
        // The function's last lines may have no marks. The next one starts without an indent.
        let last = marked.last().copied().unwrap_or(line);
        let is_inside = |at: &usize| *self.0[*at].numbers.start() <= last || self.0[*at].indent > 0;
        (start..self.0.len())
            .take_while(is_inside)
            .any(|at| at != own && self.0[at].is_like(&self.0[own]))
    }

    /// Follows the source while the code goes from line `from` through `lines`.
    /// Gives the lines that may really run at the last of them, where `None` is that line itself.
    pub(super) fn follow(
        &self,
        from: u32,
        lines: &[u32],
        marked: &BTreeSet<u32>,
    ) -> BTreeSet<Option<Twin>> {
        let (mut before, mut real) = (from, BTreeSet::from([None::<Twin>]));
        for line in lines {
            let origins = real.iter().map(|twin| twin.map_or(before, |twin| twin.line));
            real = origins.filter_map(|from| self.step(from, *line, marked)).flatten().collect();
            // Where the source explains nothing, the line table is taken at its word.
            if real.is_empty() {
                real.insert(None);
            }
            before = *line;
        }
        real
    }

    /// For a jump that left no code, so that its mark is at the start of the lines `after` it:
    /// the line that control really goes to from line `from`, if it doesn't pass the jump.
    pub(super) fn bypass(
        &self,
        from: u32,
        jump: u32,
        after: &[u32],
        marked: &BTreeSet<u32>,
    ) -> Option<Twin> {
        let (origin, own) = (self.index(from)?, self.index(jump)?);
        if !self.0[own].is_jump() || self.step(from, jump, marked)?.contains(&None) {
            return None;
        }
        let leads_to = |line: &u32| {
            let next = self.up_to_marks(self.successors(origin), marked);
            self.index(*line).is_some_and(|at| next.contains(&at))
        };
        let line =
            after.iter().copied().find(leads_to).or(self.0[origin].is_jump().then_some(from))?;
        Some(Twin { line, is_sure: true })
    }

    /// The lines that the source may run where the code goes from line `from` straight to line `to`.
    /// `marked` are the lines of the function that start a statement.
    fn step(&self, from: u32, to: u32, marked: &BTreeSet<u32>) -> Option<Vec<Option<Twin>>> {
        let (origin, own) = (self.index(from)?, self.index(to)?);
        let is_unmarked = |at: usize| !self.0[at].is_marked(marked);
        let next = self.up_to_marks(self.successors(origin), marked);
        if origin == own || next.contains(&own) {
            return Some(vec![None]);
        }
        let (first, last) = (*marked.first()?, *marked.last()?);
        let start = self.0.partition_point(|line| *line.numbers.end() < first);
        let end = self.0.partition_point(|line| *line.numbers.start() <= last);
        // A recursive tail call, or a loop around an inlined copy, leads to the function's start.
        let open = (start..end).filter(|at| self.0[*at].is_open || *at <= start + 1);
        if self.up_to_marks(open.collect(), marked).contains(&own) {
            return Some(vec![None]);
        }
        // A statement with a mark elsewhere can still use the other's code on this path.
        // But if the source runs on to that line, those between may only have lost their marks here.
        let runs_on = |at: usize| self.reached(vec![at], |from, to| from < to).contains(&own);
        let alike = next.into_iter().chain([origin]).filter(|at| self.0[*at].is_like(&self.0[own]));
        let lost = alike.filter(|at| is_unmarked(*at) || !(runs_on(origin) || runs_on(*at)));
        let twin = |at: usize| Twin {
            line: *self.0[at].numbers.start(),
            is_sure: self.0[at].text == self.0[own].text,
        };
        let twins = Vec::from_iter(lost.map(twin));
        let has_sure = twins.iter().any(|twin| twin.is_sure);
        Some(twins.into_iter().filter(|twin| twin.is_sure == has_sure).map(Some).collect())
    }

    /// For a line in an arm of a `switch` or an `if`: the same line in an equal arm of which no code is left.
    pub(super) fn twin_arm(&self, line: u32, marked: &BTreeSet<u32>) -> Option<u32> {
        let own = self.index(line)?;
        let block = self.block(own);
        let head = block.start().checked_sub(1)?;
        let is_else = |at: usize| self.0.get(at).is_some_and(|line| line.text == "else");
        if !self.0[head].is_case() && !is_else(head) && !is_else(block.end() + 1) {
            return None;
        }
        let is_rival = |other: RangeInclusive<usize>| {
            let Some(other_head) = other.start().checked_sub(1) else { return false };
            (self.0[head].is_case() && self.0[other_head].is_case())
                || (is_else(head) && other.end() + 1 == head)
                || (is_else(other_head) && block.end() + 1 == other_head)
        };
        let texts = |lines: RangeInclusive<usize>| self.0[lines].iter().map(|line| &line.text);
        let is_twin = |at: &usize| {
            self.0[*at].text == self.0[own].text
                && texts(self.block(*at)).eq(texts(block.clone()))
                && is_rival(self.block(*at))
                && self.0[self.block(*at)].iter().all(|line| !line.is_marked(marked))
        };
        let has_code = texts(block.clone()).any(|text| text != "break;");
        self.block(head).filter(|_| has_code).find(is_twin).map(|at| *self.0[at].numbers.start())
    }

    fn index(&self, number: u32) -> Option<usize> {
        let at = self.0.partition_point(|line| *line.numbers.end() < number);
        self.0.get(at)?.numbers.contains(&number).then_some(at)
    }

    /// The lines around one that are indented at least as far.
    fn block(&self, at: usize) -> RangeInclusive<usize> {
        let is_inside = |line: &&Line| line.indent >= self.0[at].indent;
        let before = self.0[..at].iter().rev().take_while(is_inside).count();
        at - before..=at + self.0[at + 1..].iter().take_while(is_inside).count()
    }

    /// The lines that control comes to from `pending`, by the steps that it `takes`.
    fn reached(
        &self,
        mut pending: Vec<usize>,
        takes: impl Fn(usize, usize) -> bool,
    ) -> BTreeSet<usize> {
        let mut seen = BTreeSet::new();
        while let Some(at) = pending.pop() {
            if seen.insert(at) {
                pending.extend(self.successors(at).into_iter().filter(|next| takes(at, *next)));
            }
        }
        seen
    }

    /// The lines that control comes to from `starts` without passing a marked one.
    fn up_to_marks(&self, starts: Vec<usize>, marked: &BTreeSet<u32>) -> BTreeSet<usize> {
        self.reached(starts, |at, _| !self.0[at].is_marked(marked))
    }

    /// The lines that may run next. A `goto` has none, since its label is open to all.
    fn successors(&self, at: usize) -> Vec<usize> {
        let line = &self.0[at];
        let is_deeper = |other: &Line| other.indent > line.indent;
        let mut next = Vec::from_iter(self.0.get(at + 1).is_some_and(is_deeper).then_some(at + 1));
        let mut after = at + 1 + self.0[at + 1..].iter().take_while(|it| is_deeper(it)).count();
        match line.first_word.as_str() {
            "return" | "goto" => return next,
            "continue" => return self.loops_around(at, 0).collect(),
            "break" => {
                let exits = |head| self.successors(head).into_iter().filter(move |to| *to > at);
                // The `break` of a `case` leaves the `switch` around it.
                let left = self.loops_around(at, 0).find(|head| !self.0[*head].is_case());
                return self.loops_around(at, 0).chain(left.into_iter().flat_map(exits)).collect();
            }
            "else" if !line.text.starts_with("elseif(") && !next.is_empty() => return next,
            // It may end a `do`.
            "while" => next.extend(
                self.0[..at]
                    .iter()
                    .rposition(|it| !is_deeper(it))
                    .filter(|it| self.0[*it].first_word == "do"),
            ),
            _ => {}
        }
        // An `else` is for its own condition. The end of an arm goes on past it.
        while let Some(other) = self.0.get(after).filter(|other| other.first_word == "else") {
            if other.indent >= line.indent {
                next.push(after);
                return next;
            }
            after +=
                1 + self.0[after + 1..].iter().take_while(|it| it.indent > other.indent).count();
        }
        let indent = self.0.get(after).map_or(0, |other| other.indent);
        next.extend(self.loops_around(at, indent).chain((indent > 0).then_some(after)));
        next
    }

    /// The heads of the blocks around a line, out to an indent, but for conditions. A macro may loop too.
    fn loops_around(&self, at: usize, least: usize) -> impl Iterator<Item = usize> {
        let head = |at: &usize| self.0[..*at].iter().rposition(|it| it.indent < self.0[*at].indent);
        let heads = std::iter::successors(head(&at), head);
        let heads = heads.take_while(move |at| self.0[*at].indent >= least.max(1));
        heads.filter(|at| !["if", "else"].contains(&self.0[*at].first_word.as_str()))
    }
}

impl Line {
    fn is_marked(&self, marked: &BTreeSet<u32>) -> bool {
        marked.range(self.numbers.clone()).next().is_some()
    }

    fn is_jump(&self) -> bool {
        ["goto", "break", "continue", "return"].contains(&self.first_word.as_str())
    }

    fn is_case(&self) -> bool {
        self.text.ends_with(':') && (self.text.starts_with("case") || self.text == "default:")
    }

    /// Whether they are equal, or call one function with arguments of the same form.
    fn is_like(&self, other: &Self) -> bool {
        let form = |line: &Self| {
            let (start, arguments) =
                line.text.split_once('(').filter(|_| line.text.ends_with(';'))?;
            Some((start.to_owned(), arguments.replace(is_word, "")))
        };
        self.text == other.text || form(self).is_some_and(|own| Some(own) == form(other))
    }
}

/// Also gives how many more parentheses it opens than it closes.
fn without_comments(line: &str, is_in_comment: &mut bool) -> (String, i64) {
    let mut opened = 0;
    let (mut code, mut quote, mut chars) = (String::new(), None, line.chars().peekable());
    while let Some(c) = chars.next() {
        match (c, quote) {
            _ if *is_in_comment => *is_in_comment = c != '*' || chars.next_if_eq(&'/').is_none(),
            ('/', None) if chars.peek() == Some(&'/') => break,
            ('/', None) if chars.next_if_eq(&'*').is_some() => *is_in_comment = true,
            ('\\', Some(_)) => code.extend([c].into_iter().chain(chars.next())),
            _ => {
                if matches!(c, '"' | '\'') && quote.is_none_or(|open| open == c) {
                    quote = quote.xor(Some(c));
                }
                if quote.is_none() {
                    opened += i64::from(c == '(') - i64::from(c == ')');
                }
                code.push(c);
            }
        }
    }
    (code, opened)
}
