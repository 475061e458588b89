//! The names of Go's functions, variables and types: a package's path, a dot, and the rest.

/// What Go's tracebacks write in place of a generic function's type arguments.
pub const ANY_ARGUMENTS: &str = "[...]";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GoName {
    /// The import path, with the dots that the linker escapes put back.
    pub package: String,
    /// Without type arguments: `(*Box).Put`.
    pub item: String,
}

impl GoName {
    pub fn parse(full_name: &str) -> Option<Self> {
        let plain = without_type_arguments(full_name);
        let last_element = plain.rfind('/').map_or(0, |slash| slash + 1);
        let (package, item) = plain.split_at(last_element + plain[last_element..].find('.')?);
        // The linker makes names such as `*a/b.T`, `go:itab.a/b.T` and `type..eq.a/b.T`.
        let is_path = package.chars().all(|c| c.is_alphanumeric() || "/._-~%+".contains(c))
            && !package.contains("..");
        is_path.then(|| Self { package: package.replace("%2e", "."), item: item[1..].to_owned() })
    }

    /// The name by which the source knows the package, which has no major version: `yaml` for
    /// `gopkg.in/yaml.v3`, and `chi` for `github.com/go-chi/chi/v5`.
    fn without_version(&self) -> &str {
        let rest = self.package.trim_end_matches(|c: char| c.is_ascii_digit());
        let before = rest.strip_suffix("/v").or_else(|| rest.strip_suffix(".v"));
        before.filter(|_| rest.len() < self.package.len()).unwrap_or(&self.package)
    }

    /// As the source of another package writes it: `store.(*Store).Get`.
    pub fn short(&self) -> String {
        format!("{}.{}", self.without_version().rsplit('/').next().unwrap_or_default(), self.item)
    }

    /// `Store.Get` for `(*Store).Get`.
    pub fn item_without_pointer(&self) -> Option<String> {
        Some(self.item.strip_prefix("(*")?.replacen(')', "", 1))
    }

    /// Whether `written` is this name with the whole path, or else with an end of it. `None` if it is
    /// another name.
    pub fn is_written_in_full(&self, written: &str) -> Option<bool> {
        let written = written.replace(ANY_ARGUMENTS, "").replace("%2e", ".");
        let package_before = |item: &str| written.strip_suffix(item)?.strip_suffix('.');
        let package =
            package_before(&self.item).or_else(|| package_before(&self.item_without_pointer()?))?;
        let is_end = |path: &str| {
            path.strip_suffix(package).is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
        };
        (is_end(&self.package) || is_end(self.without_version())).then(|| package == self.package)
    }
}

fn without_type_arguments(name: &str) -> String {
    let mut depth = 0usize;
    let is_outside = |c: &char| {
        depth += usize::from(*c == '[');
        let is_outside = depth == 0;
        depth = depth.saturating_sub(usize::from(*c == ']'));
        is_outside
    };
    name.chars().filter(is_outside).collect()
}

/// The last identifier of a name.
pub fn last_part(name: &str) -> String {
    without_type_arguments(name).rsplit('.').next().unwrap_or_default().to_owned()
}

/// Those of `names` that `written` means. A whole path wins over the ends of longer ones.
pub fn matching<'a>(written: &str, names: impl Iterator<Item = &'a str>) -> Vec<(&'a str, GoName)> {
    let last = last_part(written);
    let parse = |name| {
        let parsed = GoName::parse(name)?;
        Some((parsed.is_written_in_full(written)?, (name, parsed)))
    };
    let found = Vec::from_iter(names.filter(|name| name.contains(&last)).filter_map(parse));
    let has_full = found.iter().any(|(is_full, _)| *is_full);
    found.into_iter().filter(|(is_full, _)| *is_full == has_full).map(|(_, it)| it).collect()
}

/// Whether it is the code of a generic function, which all types of one shape share. The function
/// for the types themselves, `same[int]`, only adds the dictionary and calls that code.
pub fn is_shaped(name: &str) -> bool {
    name.contains("[go.shape.") || name.contains(ANY_ARGUMENTS)
}

/// Whether the compiler named it, after the function that it is written in: `main.serve.func1`.
pub fn is_closure(name: &str) -> bool {
    let last = last_part(name);
    let word = last.trim_end_matches(|c: char| c.is_ascii_digit());
    word.len() < last.len()
        && (["", "func", "gowrap", "deferwrap"].contains(&word) || word.ends_with("-range"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_path_names_a_package() {
        let get = "example.com/shop/store.(*Store).Get";
        for (full, yes, no) in [
            (get, "store.(*Store).Get", "ore.(*Store).Get"),
            (get, "shop/store.Store.Get", "Store.Get"),
            ("a/b.T.Len", "b.T.Len", "b.(*T).Len"),
            ("gopkg.in/yaml%2ev3.Load", "yaml.Load", "v3.Load"),
            ("gopkg.in/yaml%2ev3.Load", "yaml.v3.Load", "yaml.v2.Load"),
            ("a/chi/v5.New", "chi.New", "a.New"),
            ("main.same[go.shape.struct { a/b.c []int }]", "main.same", "b.c"),
            ("a/b.(*Box[go.shape.int]).Put", "b.(*Box[...]).Put", "b.Put"),
        ] {
            assert_eq!(matching(yes, [full].into_iter()).len(), 1, "{yes}");
            assert_eq!(matching(no, [full].into_iter()), [], "{no}");
        }
        let sorts = ["x/exp/slices.Sort[...]", "slices.Sort[...]", "type..eq.a/slices.Sort"];
        assert!(matches!(
            matching("slices.Sort", sorts.into_iter())[..],
            [("slices.Sort[...]", _)]
        ));
    }
}
