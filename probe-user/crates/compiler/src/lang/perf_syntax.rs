//! A probe as `perf probe` takes it, in one argument: `[NAME=]POINT [EXPR]...`.

use super::lexer::{is_word, split_outside_brackets};
use super::parser::parse_argument;
use super::point::{CodePlace, Point, has_source_suffix};
use super::probe_list::ProbeSpec;

impl ProbeSpec {
    /// Moves a name before the point, and values after it, to their own fields.
    pub fn with_point_split(mut self) -> Self {
        let (name, rest) = split_name(self.point.trim());
        let (point, exprs) = split_values(rest).unwrap_or((rest, Vec::new()));
        self.name = name.map(String::from);
        self.exprs.splice(..0, exprs.into_iter().map(String::from));
        self.point = point.to_owned();
        self
    }
}

fn split_name(text: &str) -> (Option<&str>, &str) {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(is_word) && name != "operator";
    match text.split_once('=') {
        Some((name, point)) if is_name(name) && !point.is_empty() => (Some(name), point),
        _ => (None, text),
    }
}

/// `None` where the spaces belong to the point: in a line's text, a path, or `operator new`.
fn split_values(text: &str) -> Option<(&str, Vec<&str>)> {
    let (point, rest) = first_point(text);
    let is_whole = rest.is_empty()
        || point.contains(';')
        || point.rsplit(|c| !is_word(c)).next() == Some("operator")
        || (names_a_file(text) && !names_a_file(point));
    if is_whole {
        return None;
    }
    let (mut words, mut left) = (Vec::new(), rest);
    while !left.is_empty() {
        let (word, after) = first_word(left);
        words.push(word);
        left = after;
    }
    let are_values =
        |words: &Vec<&str>| words.iter().all(|it| parse_argument(it, &|_| false).is_ok());
    Some((point, [words, vec![rest]].into_iter().find(are_values)?))
}

fn names_a_file(text: &str) -> bool {
    match Point::parse(text) {
        Ok(Point::Code { place: CodePlace::Function(function, _), .. }) => {
            !function.name.contains(' ')
                && function.qualifier.is_some_and(|it| has_source_suffix(&it))
        }
        Ok(Point::Code {
            place: CodePlace::FileLine { .. } | CodePlace::FilePattern { .. },
            ..
        }) => true,
        _ => false,
    }
}

/// The first word, with the qualifiers of a C++ method after it: `size() const &`.
fn first_point(text: &str) -> (&str, &str) {
    let (first, mut rest) = first_word(text);
    let is_qualifier = |word: &str| {
        let own = word.split(['%', ':', ';', '@', '+']).next().unwrap_or_default();
        first.ends_with(')')
            && !own.is_empty()
            && ["", "const", "volatile", "noexcept"].contains(&own.trim_end_matches('&'))
    };
    while is_qualifier(first_word(rest).0) {
        rest = first_word(rest).1;
    }
    (text[..text.len() - rest.len()].trim_end(), rest)
}

/// Splits at the first space outside brackets and quotes.
fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = split_outside_brackets(text, b" \t", true).unwrap_or((text, ""));
    (word, rest.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str) -> ProbeSpec {
        ProbeSpec { point: text.into(), ..ProbeSpec::default() }.with_point_split()
    }

    #[test]
    fn a_name_and_values_are_split_off() {
        let spec = split("send=f@a.c:2  sk->len n=+0(%si):u8 x@b.c");
        assert_eq!((spec.name.as_deref(), spec.point.as_str()), (Some("send"), "f@a.c:2"));
        assert_eq!(spec.exprs, ["sk->len", "n=+0(%si):u8", "x@b.c"]);
        assert_eq!(split("f x@b.c").exprs, ["x@b.c"]);
        assert_eq!(split("f a + 1").exprs, ["a + 1"]);
    }

    #[test]
    fn a_point_keeps_its_own_spaces_and_equals_signs() {
        for point in [
            "f;*goto out",
            "f;x=1",
            "operator new",
            "a::operator unsigned long",
            "operator==",
            "a::operator=",
            "<a::B as c::D>::fmt",
            "f<int, char>",
            "(anonymous namespace)::f",
            "my file.c:12",
            "f@my file.c",
            "\"a b\"",
        ] {
            assert_eq!(split(point), ProbeSpec { point: point.into(), ..ProbeSpec::default() });
        }
    }
}
