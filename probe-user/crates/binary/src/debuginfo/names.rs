//! The source names of C++, Rust and Go, and the ways in which people write them.

pub mod cxx;
pub mod go;
pub mod rust;
mod spelling;

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// Names in debug info are cut here: any number of entries may share one string.
pub const MAX_NAME: usize = 4096;
/// A mangled name can refer to its own parts, and so double its length with every few bytes.
const MAX_DEMANGLED: usize = 64 << 10;

/// The name as the source has it, without parameters. One that isn't mangled, or that would be
/// too long, stays as it is.
pub fn demangle(symbol: &str) -> Cow<'_, str> {
    if !symbol.starts_with("_Z") && !symbol.starts_with("_R") {
        return symbol.into();
    }
    let mut name = Bounded(String::new());
    let written = match rustc_demangle::try_demangle(symbol) {
        Ok(parsed) => write!(name, "{parsed:#}"),
        Err(_) => cpp_demangle::Symbol::new(symbol).map_or(Err(fmt::Error), |parsed| {
            let options = DemangleOptions::new().no_params().no_return_type();
            parsed.structured_demangle(&mut name, &options)
        }),
    };
    let vtable_of = name.0.strip_prefix("{vtable(").and_then(|rest| rest.strip_suffix(")}"));
    let name = vtable_of.map(|class| format!("vtable for {class}")).unwrap_or(name.0);
    written.map_or(symbol.into(), |()| name.into())
}

/// How many parameters a mangled C++ name declares.
pub(crate) fn parameter_count(symbol: &str) -> Option<usize> {
    let mut name = Bounded(String::new());
    let parsed = cpp_demangle::Symbol::new(symbol).ok()?;
    parsed.structured_demangle(&mut name, &DemangleOptions::new().no_return_type()).ok()?;
    let (list, _) = name.0.rsplit_once(')')?;
    let (mut depth, mut count) = (0, usize::from(!list.ends_with('(') && !list.ends_with("...")));
    for c in list.chars().rev() {
        match c {
            '(' if depth == 0 => return Some(count),
            ')' | '>' => depth += 1,
            '(' | '<' => depth -= 1,
            ',' if depth == 0 => count += 1,
            _ => {}
        }
    }
    None
}

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

/// The name without template arguments and ABI tags: `a<int>::b[abi:cxx11]<c>` is `a::b`.
fn without_arguments(name: &str) -> Cow<'_, str> {
    // The demangler leaves this on the method of a local class, such as a lambda.
    let name = name.strip_suffix(" const").filter(|it| it.contains(")::")).unwrap_or(name);
    if !name.contains('<') && !name.contains("[abi:") {
        return name.into();
    }
    let mut plain = String::new();
    let mut depth = 0u32;
    for (at, c) in name.char_indices() {
        let in_operator =
            depth == 0 && plain.trim_end_matches(['<', '>', '-', '=']).ends_with("operator");
        let is_arrow = c == '>' && name[..at].ends_with('-');
        match c {
            '<' if !in_operator => depth += 1,
            '[' if depth > 0 || name[at..].starts_with("[abi:") => depth += 1,
            '>' | ']' if depth > 0 && !is_arrow => depth -= 1,
            _ if depth == 0 => plain.push(c),
            _ => {}
        }
    }
    plain.trim_end_matches([' ', ':']).to_owned().into()
}

/// What a function is filed under in the index: the last part of its name, without arguments.
pub fn short_name(name: &str) -> Cow<'_, str> {
    match without_arguments(name) {
        Cow::Borrowed(plain) => plain.rsplit("::").next().unwrap_or(plain).into(),
        Cow::Owned(plain) => plain.rsplit("::").next().unwrap_or(&plain).to_owned().into(),
    }
}

/// Whether `typed` names the function: it may leave out outer scopes and template arguments,
/// and name a Rust method by its type or its trait.
pub fn is_name_of(typed: &str, full_name: &str) -> bool {
    typed.strip_prefix("::") == Some(full_name)
        || goes_by(full_name, |name| name == typed)
        || rust::is_name_of(typed, full_name)
}

/// Whether any of the ways to shorten a name is wanted.
pub fn goes_by(full_name: &str, is_wanted: impl Fn(&str) -> bool) -> bool {
    let has_wanted_end = |name: &str| {
        is_wanted(name) || name.match_indices("::").any(|(at, _)| is_wanted(&name[at + 2..]))
    };
    has_wanted_end(full_name) || has_wanted_end(&without_arguments(full_name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_both_languages() {
        assert_eq!(demangle("_ZN3geo5Shape4growEi"), "geo::Shape::grow");
        assert_eq!(demangle("_ZN3geo4area17h0123456789abcdefE"), "geo::area");
        assert_eq!(demangle("_ZTVN3geo5ShapeE"), "vtable for geo::Shape");
        assert_eq!(demangle("main.run"), "main.run");
    }

    #[test]
    fn short_names() {
        let cases = [
            ("geo::Box<a::b>::put<int>", "put"),
            ("geo::operator<<", "operator<<"),
            ("geo::Box<int>::operator->", "operator->"),
            ("name[abi:cxx11]", "name"),
            ("call<fn() -> u8>", "call"),
            ("<geo::Shape as core::fmt::Debug>::fmt", "fmt"),
        ];
        for (name, short) in cases {
            assert_eq!(short_name(name), short);
        }
    }

    #[test]
    fn outer_scopes_and_arguments_are_optional() {
        assert!(is_name_of("Box::put", "geo::Box<int>::put"));
        assert!(is_name_of("Box<int>::put", "geo::Box<int>::put"));
        assert!(!is_name_of("Box<char>::put", "geo::Box<int>::put"));
        assert!(!is_name_of("ox::put", "geo::Box::put"));
    }
}
