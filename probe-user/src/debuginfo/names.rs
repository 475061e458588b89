//! The source names of C++ and Rust functions.

use std::borrow::Cow;

use cpp_demangle::DemangleOptions;

/// The name as the source has it, without parameters; a name that isn't mangled stays as it is.
pub(crate) fn demangle(symbol: &str) -> Cow<'_, str> {
    if !symbol.starts_with("_Z") && !symbol.starts_with("_R") {
        return symbol.into();
    }
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}").into();
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    let name = cpp_demangle::Symbol::new(symbol)
        .ok()
        .and_then(|name| name.demangle_with_options(&options).ok());
    name.map_or(symbol.into(), Cow::Owned)
}

/// The name without template arguments and ABI tags: `a<int>::b[abi:cxx11]<c>` is `a::b`.
fn without_arguments(name: &str) -> Cow<'_, str> {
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
pub(crate) fn short_name(name: &str) -> Cow<'_, str> {
    match without_arguments(name) {
        Cow::Borrowed(plain) => plain.rsplit("::").next().unwrap_or(plain).into(),
        Cow::Owned(plain) => plain.rsplit("::").next().unwrap_or(&plain).to_owned().into(),
    }
}

/// Whether `typed` names the function: it may leave out outer scopes and template arguments.
pub(crate) fn is_name_of(typed: &str, full_name: &str) -> bool {
    let ends_with_typed = |name: &str| {
        name.strip_suffix(typed).is_some_and(|outer| outer.is_empty() || outer.ends_with("::"))
    };
    typed.strip_prefix("::") == Some(full_name)
        || ends_with_typed(full_name)
        || ends_with_typed(&without_arguments(full_name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_both_languages() {
        assert_eq!(demangle("_ZN3geo5Shape4growEi"), "geo::Shape::grow");
        assert_eq!(demangle("_ZN3geo4area17h0123456789abcdefE"), "geo::area");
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
