//! The names of Rust's methods and closures, which the two mangling schemes and DWARF each spell
//! in their own way.

use super::spelling::{closing_bracket, is_way_to_write, outside_brackets};

/// The legacy scheme's name for every closure, `async` block and body of an `async fn`.
pub const ANY_CLOSURE: &str = "{{closure}}";

/// `<Type as Trait>::item`, `<Type>::item`, or the legacy `module::<impl Trait for Type>::item`.
struct Method<'a> {
    self_type: &'a str,
    of_trait: Option<&'a str>,
    item: &'a str,
}

impl<'a> Method<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let is_start =
            |at: &usize| (*at == 0 && name.starts_with('<')) || name[*at..].starts_with("<impl ");
        let name = &name[outside_brackets(name).find(is_start)?..];
        let close = closing_bracket(name)?;
        let (inner, item) = (&name[1..close], name[close + 1..].strip_prefix("::")?);
        let (self_type, of_trait) = match inner.strip_prefix("impl ") {
            Some(inner) => split(inner, " for ").map_or((inner, None), |(it, ty)| (ty, Some(it))),
            None => split(inner, " as ").map_or((inner, None), |(ty, it)| (ty, Some(it))),
        };
        Some(Self { self_type, of_trait, item })
    }

    /// Whether `written` is `Type::item`. An impl for `&Type` or `[Type]` is not that of `Type`.
    fn goes_by_type(&self, written: &str) -> bool {
        let ty = self.self_type.trim_start_matches("dyn ");
        ty.starts_with(char::is_alphabetic) && is_end_of(written, &format!("{ty}::{}", self.item))
    }

    fn goes_by_trait(&self, written: &str) -> bool {
        self.of_trait.is_some_and(|it| is_end_of(written, &format!("{it}::{}", self.item)))
    }
}

fn split<'a>(text: &'a str, word: &str) -> Option<(&'a str, &'a str)> {
    let at = outside_brackets(text).find(|at| text[*at..].starts_with(word))?;
    Some((&text[..at], &text[at + word.len()..]))
}

/// Whether `written` names a method by its type or its trait, or a closure in another scheme.
pub(super) fn is_name_of(written: &str, full_name: &str) -> bool {
    let Some(actual) = Method::parse(full_name) else {
        return full_name.ends_with('}') && is_end_of(written, full_name);
    };
    let Some(written) = Method::parse(written) else {
        return actual.goes_by_type(written) || actual.goes_by_trait(written);
    };
    let is_its_trait = |own| actual.of_trait.is_some_and(|other| is_way_to_write(own, other));
    is_way_to_write(written.self_type, actual.self_type)
        && written.of_trait.is_none_or(is_its_trait)
        && segments(written.item).len() == segments(actual.item).len()
        && is_end_of(written.item, actual.item)
}

/// Whether `written` is `Type::item` for a trait's item. As in Rust, the type's own item hides it.
pub fn is_trait_item_of_type(written: &str, full_name: &str) -> bool {
    Method::parse(full_name).is_some_and(|actual| {
        let names_trait = Method::parse(written).is_some_and(|it| it.of_trait.is_some());
        actual.of_trait.is_some() && !names_trait && !actual.goes_by_trait(written)
    })
}

/// Splits a path at its own `::`. A turbofish stays with its function.
pub fn segments(path: &str) -> Vec<&str> {
    let is_separator =
        |at: &usize| path[*at..].starts_with("::") && !path[*at..].starts_with("::<");
    let (mut all, mut start) = (Vec::new(), 0);
    for at in outside_brackets(path).filter(is_separator) {
        if at >= start {
            all.push(&path[start..at]);
            start = at + 2;
        }
    }
    all.push(&path[start..]);
    all
}

/// Whether a path's segment is a closure, in any scheme or in DWARF.
pub fn is_closure(segment: &str) -> bool {
    segment == ANY_CLOSURE || ["{closure", "{async_"].iter().any(|it| segment.starts_with(it))
}

fn is_end_of(written: &str, path: &str) -> bool {
    let (written, actual) = (segments(written), segments(path));
    let fits = |(own, other): (&&str, &&str)| match is_closure(own) && is_closure(other) {
        // Only DWARF has the number that a legacy symbol lacks, and tells the kinds apart.
        true => !own.starts_with("{closure#") || *other == ANY_CLOSURE || own == other,
        false => is_way_to_write(own, other),
    };
    written.len() <= actual.len() && written.iter().rev().zip(actual.iter().rev()).all(fits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn methods_and_closures() {
        let area = "<geo::Square as geo::Shape>::area";
        for (full, yes, no) in [
            (area, "Square::area", "quare::area"),
            (area, "geo::Shape::area", "Shape::Square::area"),
            (area, "<Square as Shape>::area", "<Square as Debug>::area"),
            ("app::<impl geo::Shape for u32>::area", "<u32 as Shape>::area", "u8::area"),
            ("<geo::Wrap<u8>>::get::<fn() -> u8>", "Wrap::get", "Wrap<u16>::get"),
            ("<&geo::Square as core::ops::Add>::add", "<&Square as Add>::add", "Square::add"),
            ("<a::T as core::convert::From<u8>>::from", "<T as From<u8>>::from", "From<i8>::from"),
            ("app::work::<u8>::{closure#1}", "work::{{closure}}", "work::{closure#0}"),
            ("<a::T as a::U>::f::{{closure}}", "T::f::{closure#0}", "T::f"),
        ] {
            assert!(is_name_of(yes, full), "{yes}");
            assert!(!is_name_of(no, full), "{no}");
        }
        assert!(is_trait_item_of_type("Square::area", area));
        assert!(!is_trait_item_of_type("Shape::area", area));
    }
}
