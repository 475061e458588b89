//! Shell-style patterns over names and source lines. Unlike in a path, `/` is nothing special,
//! and every text is a valid pattern.

use std::ops::RangeInclusive;

#[derive(Clone, Debug)]
pub struct Glob(Vec<Piece>);

#[derive(Clone, Debug)]
enum Piece {
    Star,
    Any,
    Literal(char),
    Class { negated: bool, ranges: Vec<RangeInclusive<char>> },
}

impl Glob {
    /// Knows `*`, `?`, `[a-z]` and `[!a-z]`. A backslash makes one of `*?[]\` literal.
    pub fn new(pattern: &str) -> Self {
        let chars: Vec<char> = pattern.chars().collect();
        let mut rest = chars.as_slice();
        let mut pieces = Vec::new();
        let after_last_bracket = chars.iter().rev().take_while(|c| **c != ']').count();
        loop {
            let (piece, after) = match rest {
                [] => return Self(pieces),
                ['*', after @ ..] => {
                    (Piece::Star, &after[after.iter().take_while(|c| **c == '*').count()..])
                }
                ['?', after @ ..] => (Piece::Any, after),
                ['[', after @ ..] if after.len() > after_last_bracket => {
                    class(after).unwrap_or((Piece::Literal('['), after))
                }
                ['\\', c @ ('*' | '?' | '[' | ']' | '\\'), after @ ..] | [c, after @ ..] => {
                    (Piece::Literal(*c), after)
                }
            };
            pieces.push(piece);
            rest = after;
        }
    }

    /// Whether the whole of `text` matches.
    pub fn matches(&self, text: &str) -> bool {
        let (mut pieces, mut text) = (self.0.as_slice(), text.chars());
        // Only the latest star ever needs to take more, so there is no deeper backtracking.
        let mut after_star = None;
        loop {
            match pieces {
                [Piece::Star] => return true,
                [Piece::Star, rest @ ..] => {
                    after_star = Some((rest, text.clone()));
                    pieces = rest;
                }
                [] if text.as_str().is_empty() => return true,
                [piece, rest @ ..] if text.next().is_some_and(|c| piece.takes(c)) => pieces = rest,
                _ => {
                    let Some((rest, from)) = &mut after_star else { return false };
                    if from.next().is_none() {
                        return false;
                    }
                    (pieces, text) = (rest, from.clone());
                }
            }
        }
    }
}

impl Piece {
    fn takes(&self, c: char) -> bool {
        match self {
            Self::Star | Self::Any => true,
            Self::Literal(literal) => *literal == c,
            Self::Class { negated, ranges } => {
                ranges.iter().any(|range| range.contains(&c)) != *negated
            }
        }
    }
}

/// Reads what follows a `[`, if it is closed. A `]` that comes first is a member.
fn class(chars: &[char]) -> Option<(Piece, &[char])> {
    let (negated, mut rest) = match chars {
        ['!' | '^', rest @ ..] => (true, rest),
        _ => (false, chars),
    };
    let mut ranges = Vec::new();
    loop {
        let (range, after) = match rest {
            [] => return None,
            [']', after @ ..] if !ranges.is_empty() => {
                return Some((Piece::Class { negated, ranges }, after));
            }
            [low, '-', high, after @ ..] if *high != ']' => (*low..=*high, after),
            [c, after @ ..] => (*c..=*c, after),
        };
        ranges.push(range);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn patterns() {
        for (pattern, yes, no) in [
            ("tcp_*", "tcp_", "xtcp_a"),
            ("net*Get", "net/http.Get", "net/http.Gets"),
            ("?é", "éé", "é"),
            ("f[a-c_]", "f_", "fd"),
            ("f[!a-c]", "fd", "fb"),
            ("[]a-]", "-", "b"),
            ("a[0", "a[0", "a0"),
            ("operator[]", "operator[]", "operator"),
            (r"a\*\n", r"a*\n", r"ab\n"),
            ("", "", "a"),
        ] {
            assert!(Glob::new(pattern).matches(yes), "{pattern} on {yes}");
            assert!(!Glob::new(pattern).matches(no), "{pattern} on {no}");
        }
    }

    fn reference(pattern: &[u8], text: &[u8]) -> bool {
        match (pattern, text) {
            ([b'*', rest @ ..], _) => (0..=text.len()).any(|at| reference(rest, &text[at..])),
            ([p, rest @ ..], [c, text @ ..]) => (p == c || *p == b'?') && reference(rest, text),
            _ => pattern.is_empty() && text.is_empty(),
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn agrees_with_full_backtracking(pattern in "[ab*?]{0,6}", text in "[ab]{0,7}") {
            let expected = reference(pattern.as_bytes(), text.as_bytes());
            prop_assert_eq!(Glob::new(&pattern).matches(&text), expected);
        }
    }
}
