//! A part of a probe point's text, in which quoted signs have no meaning.

use std::fmt::Display;
use std::ops::Range;

use probe_binary::debuginfo::names::cxx::split_signature;
use probe_host::error::{Error, Result};

use crate::lang::lexer::is_word;

#[derive(Clone, Copy)]
pub(super) struct Fragment<'a> {
    pub(super) text: &'a str,
    /// The text with each quoted byte blanked out. Signs are looked for here.
    pub(super) mask: &'a str,
    start: usize,
}

impl<'a> Fragment<'a> {
    /// Quotes in the source text after a `;` are not the point's own.
    pub(super) fn mask(text: &str) -> Result<String> {
        let mut mask = String::with_capacity(text.len());
        let mut open = None;
        for (at, c) in text.char_indices() {
            match (c, open) {
                (';', None) => return Ok(mask + &text[at..]),
                ('"', _) => {
                    open = open.xor(Some(at));
                    mask.push('"');
                }
                (_, Some(_)) => mask.extend(std::iter::repeat_n('"', c.len_utf8())),
                (_, None) => mask.push(c),
            }
        }
        match open {
            Some(at) => Err(Error::request("this quote is never closed").at(at..at + 1)),
            None => Ok(mask),
        }
    }

    pub(super) fn new(text: &'a str, mask: &'a str) -> Self {
        Self { text, mask, start: 0 }
    }

    fn part(self, range: Range<usize>) -> Self {
        let start = self.start + range.start;
        Self { text: &self.text[range.clone()], mask: &self.mask[range], start }
    }

    fn around(self, sign: usize) -> (Self, Self) {
        (self.part(0..sign), self.part(sign + 1..self.text.len()))
    }

    /// What is left after `head`, which it starts with.
    pub(super) fn after(self, head: Self) -> Self {
        self.part(head.text.len()..self.text.len())
    }

    pub(super) fn strip_prefix(self, prefix: &str) -> Option<Self> {
        self.mask.starts_with(prefix).then(|| self.part(prefix.len()..self.text.len()))
    }

    pub(super) fn split_once(self, sign: char) -> Option<(Self, Self)> {
        self.mask.find(sign).map(|at| self.around(at))
    }

    pub(super) fn rsplit_once(self, sign: char) -> Option<(Self, Self)> {
        self.mask.rfind(sign).map(|at| self.around(at))
    }

    /// Splits at the first `:` that is not part of a `::` or of a C++ tag such as `[abi:cxx11]`.
    pub(super) fn split_at_lone_colon(self) -> Option<(Self, Self)> {
        self.mask.match_indices(':').map(|(at, _)| self.around(at)).find(|(before, after)| {
            !before.mask.ends_with(':')
                && !after.mask.starts_with(':')
                && !before.mask.ends_with("[abi")
        })
    }

    pub(super) fn starts_with_digit(&self) -> bool {
        self.mask.starts_with(|c: char| c.is_ascii_digit())
    }

    /// Whether a sign that follows is the name of a C++ operator.
    pub(super) fn ends_in_operator(self) -> bool {
        self.mask.trim_end().strip_suffix("operator").is_some_and(|rest| !rest.ends_with(is_word))
    }

    /// Whether it has a wildcard, as opposed to a sign that C++ and Go put in names.
    pub(super) fn is_glob(self) -> bool {
        let is_wildcard = |(at, sign): (usize, &str)| {
            let (before, after) = self.around(at);
            match sign {
                "[" => !["]", "abi:", "...]"].iter().any(|it| after.mask.starts_with(it)),
                "*" => {
                    let is_receiver =
                        before.mask.ends_with(".(") && after.mask.starts_with(is_word);
                    let is_operator =
                        before.ends_in_operator() || before.mask.ends_with("operator->");
                    let is_pointer = before.mask.trim_end_matches(['*', ' ']).ends_with(is_word)
                        && after.mask.trim_start_matches(['*', ' ']).starts_with(['>', ',', ')'])
                        && !before.mask.contains(".(");
                    !(is_receiver || is_operator || is_pointer)
                }
                _ => true,
            }
        };
        let name = split_signature(self.mask).map_or(self.mask, |(name, _)| name);
        !self.mask.contains('"') && name.match_indices(['*', '?', '[']).any(is_wildcard)
    }

    pub(super) fn unquoted(self) -> String {
        self.text.replace('"', "")
    }

    pub(super) fn error(self, message: impl Display) -> Error {
        self.blame(Error::request(message))
    }

    pub(super) fn blame(self, error: Error) -> Error {
        error.at(self.start..self.start + self.text.len())
    }
}
