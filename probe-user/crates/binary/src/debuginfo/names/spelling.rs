//! The text of a C++ or Rust type as a tree, so that what a user wrote can be held against what a
//! demangler wrote. The user may leave out outer scopes and trailing template arguments.

/// Brackets that nest deeper than this are kept as plain signs.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Spelling(pub(super) Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// A keyword, or a name with its scopes.
    Path(Vec<Segment>),
    /// What stands between parentheses, split at its commas.
    List(Vec<Spelling>),
    Sign(char),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub(super) name: String,
    pub(super) arguments: Vec<Spelling>,
}

impl Part {
    pub(super) fn of_word(word: &str) -> Self {
        Self::Path(vec![Segment { name: word.to_owned(), arguments: Vec::new() }])
    }

    /// Its text, if it has no scopes and no arguments.
    pub(super) fn word(&self) -> Option<&str> {
        match self {
            Self::Path(path) if path.len() == 1 && path[0].arguments.is_empty() => {
                Some(&path[0].name)
            }
            _ => None,
        }
    }

    fn fits(&self, actual: &Self) -> bool {
        match (self, actual) {
            (Self::Path(written), Self::Path(actual)) => {
                let mut pairs = written.iter().rev().zip(actual.iter().rev());
                written.len() <= actual.len() && pairs.all(|(own, other)| own.fits(other))
            }
            (Self::List(written), Self::List(actual)) => {
                written.len() == actual.len() && is_start_of(written, actual)
            }
            _ => self == actual,
        }
    }
}

impl Segment {
    fn fits(&self, actual: &Self) -> bool {
        self.name == actual.name && is_start_of(&self.arguments, &actual.arguments)
    }
}

fn is_start_of(written: &[Spelling], actual: &[Spelling]) -> bool {
    written.len() <= actual.len() && written.iter().zip(actual).all(|(own, other)| own.fits(other))
}

impl Spelling {
    /// The types in a list with commas. Any text gives a tree.
    pub(super) fn list(mut text: &str) -> Vec<Self> {
        take_list(&mut text, 0)
    }

    /// Whether this is a way to write `actual`.
    pub(super) fn fits(&self, actual: &Self) -> bool {
        self.0.len() == actual.0.len()
            && self.0.iter().zip(&actual.0).all(|(own, other)| own.fits(other))
    }
}

/// Whether `written` is a way to write the type or the path `actual`.
pub(super) fn is_way_to_write(written: &str, actual: &str) -> bool {
    Part::List(Spelling::list(written)).fits(&Part::List(Spelling::list(actual)))
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || "_${}#".contains(c)
}

fn eat(rest: &mut &str, start: &str) -> bool {
    rest.strip_prefix(start).map(|after| *rest = after).is_some()
}

/// Takes the items up to the closing bracket, and that bracket.
fn take_list(rest: &mut &str, depth: usize) -> Vec<Spelling> {
    let (mut items, mut parts) = (Vec::new(), Vec::new());
    while let Some(c) = rest.chars().next() {
        if is_in_word(c) {
            parts.push(take_path(rest, depth));
            continue;
        }
        if eat(rest, "::") || eat(rest, "->") {
            continue;
        }
        *rest = &rest[c.len_utf8()..];
        match c {
            ')' | '>' if depth > 0 => break,
            ',' => items.push(Spelling(std::mem::take(&mut parts))),
            '(' | '<' if depth < MAX_DEPTH => parts.push(Part::List(take_list(rest, depth + 1))),
            _ if c.is_whitespace() => {}
            _ => parts.push(Part::Sign(c)),
        }
    }
    items.extend((!parts.is_empty()).then_some(Spelling(parts)));
    items
}

fn take_path(rest: &mut &str, depth: usize) -> Part {
    let mut path = Vec::new();
    loop {
        // The star of a pointer to a member, `Cart::*`, is the path's last segment.
        let star = usize::from(rest.starts_with('*'));
        let (name, after) =
            rest.split_at(rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()) + star);
        *rest = after;
        let has_arguments = depth < MAX_DEPTH && (eat(rest, "<") || eat(rest, "::<"));
        let arguments = if has_arguments { take_list(rest, depth + 1) } else { Vec::new() };
        path.push(Segment { name: name.to_owned(), arguments });
        if !eat(rest, "::") {
            return Part::Path(path);
        }
    }
}

/// Where the bracket closes that `text` starts with, which is `<` or `(`.
pub(super) fn closing_bracket(text: &str) -> Option<usize> {
    outside_brackets(text).nth(1)
}

/// The offsets of the characters that no `<…>` or `(…)` encloses, the outermost brackets included.
pub(super) fn outside_brackets(text: &str) -> impl Iterator<Item = usize> {
    let mut depth = 0usize;
    let is_outside = move |&(at, c): &(usize, char)| {
        if c == ')' || (c == '>' && !text[..at].ends_with('-')) {
            depth = depth.saturating_sub(1);
        }
        let is_outside = depth == 0;
        depth += usize::from(c == '(' || c == '<');
        is_outside
    };
    text.char_indices().filter(is_outside).map(|(at, _)| at)
}
