//! What a recording lists beside a value and its parts, found by walking down their paths.

use std::collections::BTreeMap;

use probe_common::Status;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

pub(super) type Statuses = ByPath<Status>;
/// The strings that aren't UTF-8, in hex.
pub(super) type RawStrings = ByPath<String>;

/// Paths such as `item.label` and `argv[2]`, in order. Entries that we can't read are left out.
#[derive(Deserialize)]
#[serde(from = "BTreeMap<String, Json>", bound = "T: DeserializeOwned")]
pub(super) struct ByPath<T>(Vec<(String, T)>);

impl<T> Default for ByPath<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: DeserializeOwned> From<BTreeMap<String, Json>> for ByPath<T> {
    fn from(recorded: BTreeMap<String, Json>) -> Self {
        let known = |(path, entry)| Some((path, T::deserialize(entry).ok()?));
        Self(recorded.into_iter().filter_map(known).collect())
    }
}

impl<T> ByPath<T> {
    pub(super) fn of(&self, name: &str) -> Subtree<'_, T> {
        Subtree { entries: &self.0, walked: 0 }.down(name)
    }
}

/// The entries whose paths share their first `walked` bytes. Paths are never built, since names
/// can be long.
pub(super) struct Subtree<'a, T> {
    entries: &'a [(String, T)],
    walked: usize,
}

impl<T> Subtree<'_, T> {
    pub(super) fn own(&self) -> Option<&T> {
        let (path, entry) = self.entries.first()?;
        (path.len() == self.walked).then_some(entry)
    }

    pub(super) fn member(&self, name: &str) -> Self {
        self.down(".").down(name)
    }

    pub(super) fn item(&self, index: usize) -> Self {
        self.down("[").down(itoa::Buffer::new().format(index)).down("]")
    }

    fn down(&self, step: &str) -> Self {
        let (walked, step) = (self.walked, step.as_bytes());
        let first = self.entries.partition_point(|(path, _)| &path.as_bytes()[walked..] < step);
        let rest = &self.entries[first..];
        let count = rest.partition_point(|(path, _)| path.as_bytes()[walked..].starts_with(step));
        Self { entries: &rest[..count], walked: walked + step.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_finds_only_its_own_status() {
        let text = r#"{"it.a[10]":"null","it":"truncated","item":"fault","it.a[1]":"new"}"#;
        let statuses: Statuses = serde_json::from_str(text).unwrap();
        let (it, list) = (statuses.of("it"), statuses.of("it").member("a"));
        let found = [&it, &list, &list.item(1), &list.item(10), &statuses.of("i")]
            .map(|it| it.own().copied());
        assert_eq!(found, [Some(Status::Truncated), None, None, Some(Status::Null), None]);
    }
}
