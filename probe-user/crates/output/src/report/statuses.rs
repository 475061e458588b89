//! The statuses of a recorded value and its parts, found by walking down their paths.

use std::collections::BTreeMap;

use probe_common::Status;
use serde::Deserialize;
use serde_json::Value as Json;

/// Paths such as `item.label` and `argv[2]`, in order. Statuses that we don't know are left out.
#[derive(Default, Deserialize)]
#[serde(from = "BTreeMap<String, Json>")]
pub(super) struct Statuses(Vec<(String, Status)>);

impl From<BTreeMap<String, Json>> for Statuses {
    fn from(recorded: BTreeMap<String, Json>) -> Self {
        let known = |(path, status)| Some((path, Status::deserialize(status).ok()?));
        Self(recorded.into_iter().filter_map(known).collect())
    }
}

impl Statuses {
    pub(super) fn of(&self, name: &str) -> Subtree<'_> {
        Subtree { entries: &self.0, walked: 0 }.down(name)
    }
}

/// The entries whose paths share their first `walked` bytes. Paths are never built, since names
/// can be long.
#[derive(Clone, Copy)]
pub(super) struct Subtree<'a> {
    entries: &'a [(String, Status)],
    walked: usize,
}

impl Subtree<'_> {
    pub(super) fn own(self) -> Option<Status> {
        let (path, status) = self.entries.first()?;
        (path.len() == self.walked).then_some(*status)
    }

    pub(super) fn member(self, name: &str) -> Self {
        self.down(".").down(name)
    }

    pub(super) fn item(self, index: usize) -> Self {
        self.down("[").down(itoa::Buffer::new().format(index)).down("]")
    }

    fn down(self, step: &str) -> Self {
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
        let found = [it, list, list.item(1), list.item(10), statuses.of("i")].map(Subtree::own);
        assert_eq!(found, [Some(Status::Truncated), None, None, Some(Status::Null), None]);
    }
}
