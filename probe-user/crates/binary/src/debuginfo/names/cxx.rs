//! The signatures that tell C++ overloads apart, in any of their spellings.

use std::fmt;

use cpp_demangle::DemangleOptions;

use super::Bounded;
use super::spelling::{Part, Spelling, closing_bracket};

/// What may follow a method's parameters.
const METHOD_QUALIFIERS: [&str; 4] = ["const", "volatile", "&", "noexcept"];
const CV_QUALIFIERS: [&str; 2] = ["const", "volatile"];
const IGNORED_WORDS: [&str; 7] =
    ["struct", "class", "enum", "union", "typename", "restrict", "__restrict"];
const SPECIFIERS: [&str; 8] =
    ["signed", "unsigned", "short", "long", "int", "char", "double", "__int128"];

/// Nobody writes these: inline namespaces, the anonymous one, and an ABI tag.
const UNWRITTEN: [&str; 5] =
    ["__cxx11::", "__1::", "__fs::", "(anonymous namespace)::", "[abi:cxx11]"];
/// The templates that the standard library gives as default arguments.
const DEFAULT_ARGUMENTS: [&str; 6] =
    ["allocator", "char_traits", "default_delete", "less", "equal_to", "hash"];
const STANDARD_TYPEDEFS: [(&str, &str); 6] = [
    ("basic_string<char>", "string"),
    ("basic_string<wchar_t>", "wstring"),
    ("basic_string_view<char>", "string_view"),
    ("basic_ostream<char>", "ostream"),
    ("basic_istream<char>", "istream"),
    ("basic_iostream<char>", "iostream"),
];
/// A mangled name has no typedefs. These are the same on every 64-bit Linux.
const INTEGER_TYPEDEFS: [(&[&str], &str); 8] = [
    (&["size_t", "uint64_t", "uintptr_t"], "unsigned long"),
    (&["ssize_t", "int64_t", "intptr_t", "ptrdiff_t", "off_t"], "long"),
    (&["uint32_t"], "unsigned"),
    (&["int32_t"], "int"),
    (&["uint16_t"], "unsigned short"),
    (&["int16_t"], "short"),
    (&["uint8_t"], "unsigned char"),
    (&["int8_t"], "signed char"),
];

/// A parameter list with the method's qualifiers, as in `(int, char const*) const`.
#[derive(Clone, Debug)]
pub struct Signature {
    text: String,
    parameters: Vec<Spelling>,
    qualifiers: String,
}

/// Splits `price(int) const` into the name and the signature.
pub fn split_signature(text: &str) -> Option<(&str, &str)> {
    let mut list = text.trim_end();
    while let Some(rest) = METHOD_QUALIFIERS.iter().find_map(|word| list.strip_suffix(word)) {
        list = rest.trim_end();
    }
    let mut depth = 0usize;
    let (open, _) = list.strip_suffix(')')?.char_indices().rfind(|(_, c)| {
        let is_its = *c == '(' && depth == 0;
        depth = (depth + usize::from(*c == ')')).saturating_sub(usize::from(*c == '('));
        is_its
    })?;
    let name = text[..open].trim_end();
    let is_call_operator = name.ends_with("operator")
        && name.rsplit([':', '*']).next() == Some("operator")
        && &list[open..] == "()";
    // In Go's `main.(*T)`, the parentheses hold a receiver.
    let is_name = !name.is_empty() && (!name.ends_with(['.', ')']) || name.ends_with("operator()"));
    (is_name && !is_call_operator).then(|| (name, &text[open..]))
}

impl Signature {
    /// `text` starts with the opening parenthesis.
    pub fn parse(text: &str) -> Self {
        let text = as_people_write(text);
        let (list, qualifiers) = text.rsplit_once(')').unwrap_or((&text, ""));
        let mut parameters = Spelling::list(list.strip_prefix('(').unwrap_or(list));
        parameters.iter_mut().for_each(normalize_parameter);
        parameters.retain(|it| it.0 != [Part::of_word("void")]);
        Self { parameters, qualifiers: qualifiers.replace("noexcept", "").replace(' ', ""), text }
    }

    /// The signature in a mangled name. A part of a coroutine has that of the coroutine.
    pub fn of_symbol(symbol: &str) -> Option<Self> {
        if !symbol.starts_with("_Z") || rustc_demangle::try_demangle(symbol).is_ok() {
            return None;
        }
        let mut whole = Bounded(String::new());
        let mangled = coroutine_of(symbol).unwrap_or(symbol).split('.').next()?;
        let options = DemangleOptions::new().no_return_type();
        cpp_demangle::Symbol::new(mangled).ok()?.structured_demangle(&mut whole, &options).ok()?;
        Some(Self::parse(split_signature(&whole.0)?.1))
    }

    /// How well it names a function with these spellings of one signature. Higher is better, and
    /// each parameter may follow another spelling.
    pub fn fit(&self, spellings: &[Self]) -> Option<u8> {
        let actual = spellings.first().filter(|it| it.parameters.len() == self.parameters.len())?;
        let fits = |(at, own): (usize, &Spelling)| {
            spellings.iter().filter_map(|it| it.parameters.get(at)).any(|other| own.fits(other))
        };
        let has_its_qualifiers = self.qualifiers == actual.qualifiers;
        let is_match = (has_its_qualifiers || self.qualifiers.is_empty())
            && self.parameters.iter().enumerate().all(fits);
        let is_in_full = self.parameters == actual.parameters;
        is_match.then_some(2 * u8::from(is_in_full) + u8::from(has_its_qualifiers))
    }
}

impl PartialEq for Signature {
    fn eq(&self, other: &Self) -> bool {
        self.parameters == other.parameters && self.qualifiers == other.qualifiers
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The symbol of the coroutine that this one resumes or destroys. clang adds a suffix to it, and gcc
/// has it in the name of the frame's type.
pub fn coroutine_of(symbol: &str) -> Option<&str> {
    match symbol.split_once('.')? {
        (start, rest) if rest.starts_with("Frame") => Some(&start[start.rfind("_Z")?..]),
        (start, "resume" | "destroy" | "cleanup") => Some(start),
        _ => None,
    }
}

/// Without inline namespaces and default template arguments, and with the standard typedefs.
fn as_people_write(text: &str) -> String {
    let mut text = UNWRITTEN.iter().fold(text.to_owned(), |text, it| text.replace(it, ""));
    while text.contains(" >") {
        text = text.replace(" >", ">");
    }
    // From the right, since only the last argument can be left out.
    let mut end = text.len();
    while let Some(start) = text[..end].rfind(", std::") {
        end = start;
        let argument = &text[start + ", std::".len()..];
        let is_default =
            |name: &&str| argument.strip_prefix(name).is_some_and(|it| it.starts_with('<'));
        let Some(name) = DEFAULT_ARGUMENTS.into_iter().find(is_default) else { continue };
        let open = text.len() - argument.len() + name.len();
        if let Some(close) = closing_bracket(&text[open..]).map(|len| open + len)
            && text[close + 1..].starts_with('>')
        {
            text.replace_range(start..=close, "");
        }
    }
    STANDARD_TYPEDEFS.iter().fold(text, |text, (long, short)| text.replace(long, short))
}

/// A parameter's own `const` is no part of the function's type, and an array is a pointer.
fn normalize_parameter(parameter: &mut Spelling) {
    normalize(parameter);
    let parts = &mut parameter.0;
    while parts.pop_if(|last| last.word().is_some_and(|it| CV_QUALIFIERS.contains(&it))).is_some() {
    }
    let is_array = !parts.iter().any(|part| matches!(part, Part::List(_)));
    if let Some(open) = parts.iter().position(|part| *part == Part::Sign('[')).filter(|_| is_array)
    {
        parts.splice(open.., [Part::Sign('*')]);
    }
}

/// Gives each type one spelling: `const long unsigned int *count` is `long unsigned const*`.
fn normalize(spelling: &mut Spelling) {
    let mut parts = std::mem::take(&mut spelling.0);
    for part in &mut parts {
        match part {
            Part::Path(path) => {
                path.iter_mut().flat_map(|it| &mut it.arguments).for_each(normalize)
            }
            Part::List(items) => items.iter_mut().for_each(normalize),
            Part::Sign(_) => {}
        }
    }
    // A template's argument may be a number: `3`, `3ul` or `(unsigned long)3`.
    if let Some(number) = parts.last().and_then(Part::word).filter(|it| is_number(it)) {
        let sign = parts.contains(&Part::Sign('-')).then_some(Part::Sign('-'));
        let digits = Part::of_word(number.trim_end_matches(['u', 'l', 'U', 'L']));
        spelling.0 = sign.into_iter().chain([digits]).collect();
        return;
    }
    parts.retain(|part| part.word().is_none_or(|word| !IGNORED_WORDS.contains(&word)));
    let base_len = parts.iter().take_while(|part| matches!(part, Part::Path(_))).count();
    let (base, declarator) = parts.split_at(base_len);
    let words = |known: &'static [&str]| {
        base.iter().filter_map(Part::word).filter(move |word| known.contains(word))
    };
    let is_keyword = |part: &&Part| {
        part.word().is_some_and(|it| SPECIFIERS.contains(&it) || CV_QUALIFIERS.contains(&it))
    };
    let mut named = base.iter().filter(|part| !is_keyword(part));
    let specifiers = Vec::from_iter(words(&SPECIFIERS));
    if specifiers.is_empty() {
        let own = named.next();
        spelling.0.extend(own.map(|own| integer_typedef(own).unwrap_or_else(|| own.clone())));
    } else {
        spelling.0.push(built_in(specifiers));
    }
    let qualifiers =
        CV_QUALIFIERS.into_iter().filter(|it| words(&CV_QUALIFIERS).any(|own| own == *it));
    spelling.0.extend(qualifiers.map(Part::of_word));
    // Any other lone word is the parameter's name.
    let is_of_type = |part: &&Part| part.word().is_none_or(|it| is_number(it) || is_keyword(part));
    spelling.0.extend(named.chain(declarator).filter(is_of_type).cloned());
}

fn is_number(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit())
}

fn integer_typedef(part: &Part) -> Option<Part> {
    let Part::Path(path) = part else { return None };
    let (own, scopes) = path.split_last()?;
    let (_, meaning) = INTEGER_TYPEDEFS.iter().find(|(names, _)| names.contains(&&*own.name))?;
    scopes.iter().all(|it| it.name == "std").then(|| built_in(meaning.split(' ').collect()))
}

/// One word for the type that specifiers name, in whatever order they come.
fn built_in(mut words: Vec<&str>) -> Part {
    let is_char = words.contains(&"char");
    words.retain(|word| *word != "int" && (*word != "signed" || is_char));
    words.sort_unstable();
    Part::of_word(&if words.is_empty() { "int".into() } else { words.join(" ") })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(written: &str, symbol: &str) -> Option<u8> {
        Signature::parse(written).fit(&[Signature::of_symbol(symbol).unwrap()])
    }

    #[test]
    fn a_signature_has_many_spellings() {
        let string = "_Z1fRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
        let of_libcxx = "_Z1fRKNSt3__112basic_stringIcNS_11char_traitsIcEENS_9allocatorIcEEEE";
        for (symbol, yes, no) in [
            ("_Z1fiPKc", "(const int n, const char *name)", "(int, char *)"),
            ("_Z1fPPc", "(char *argv[])", "(char *)"),
            ("_Z1fm", "(std::size_t)", "(unsigned)"),
            ("_Z1fy", "(long long unsigned int)", "(unsigned long)"),
            ("_Z1fa", "(int8_t)", "(char)"),
            ("_Z1fv", "(void)", "(void *)"),
            ("_Z1fPKcz", "(const char *, ...)", "(const char *)"),
            (string, "(const std::string &)", "(std::string)"),
            (of_libcxx, "(string const&)", "(std::wstring const&)"),
            ("_Z1fSt6vectorIiSaIiEE", "(vector<int>)", "(vector<long>)"),
            ("_Z1fSt5arrayIiLm3EE", "(std::array<int, 3>)", "(std::array<int, 4>)"),
            ("_Z1fPN4shop4CartEPFiiE", "(Cart *, int (*pick)(int))", "(Cart *, int (*)(long))"),
            ("_Z1fM1Ai", "(int A::*)", "(int B::*)"),
            ("_ZNK1A1fEi", "(int) const", "(int) &&"),
            ("_ZN1A1fEOi", "(int &&)", "(int &&) const"),
            ("_Z1fPZ1fiE11_Z1fi.Frame.actor", "(int)", "()"),
        ] {
            assert!(fit(yes, symbol).is_some(), "{yes}");
            assert_eq!(fit(no, symbol), None, "{no}");
            let shown = Signature::of_symbol(symbol).unwrap().to_string();
            assert_eq!(fit(&shown, symbol), Some(3), "{shown}");
        }
        assert_eq!(Signature::of_symbol(string).unwrap().to_string(), "(std::string const&)");
        assert!(fit("(int)", "_ZN1A1fEi") > fit("(int)", "_ZNK1A1fEi"));
    }

    #[test]
    fn only_a_trailing_list_is_a_signature() {
        assert_eq!(
            split_signature("A::f(int (*)(int)) const"),
            Some(("A::f", "(int (*)(int)) const"))
        );
        assert_eq!(split_signature("A::operator()()"), Some(("A::operator()", "()")));
        for name in ["A::operator()", "f(int)::{lambda()#1}::operator() const", "main.(*T)", "f"] {
            assert_eq!(split_signature(name), None);
        }
    }
}
