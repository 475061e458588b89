//! The exact bytes of a recording's strings that aren't UTF-8.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::Value;

/// Hex strings, by paths such as `item.label` and `argv[2]`.
#[derive(Default, Deserialize)]
pub(super) struct RawStrings(BTreeMap<String, Json>);

impl RawStrings {
    /// Puts the bytes back where JSON has U+FFFD.
    pub(super) fn restore(&self, name: &str, mut value: Value<'static>) -> Value<'static> {
        if !self.0.is_empty() {
            self.restore_at(&mut name.to_owned(), &mut value);
        }
        value
    }

    fn restore_at(&self, path: &mut String, value: &mut Value<'static>) {
        let mut descend = |step: String, part: &mut Value<'static>| {
            let length = path.len();
            path.push_str(&step);
            self.restore_at(path, part);
            path.truncate(length);
        };
        match value {
            Value::Truncated(start) => descend(String::new(), start),
            Value::List(items) => {
                items
                    .iter_mut()
                    .enumerate()
                    .for_each(|(at, item)| descend(format!("[{at}]"), item));
            }
            Value::Struct(members) => {
                members.iter_mut().for_each(|(name, member)| descend(format!(".{name}"), member));
            }
            Value::Text(text) | Value::Word(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                if let Some(bytes) =
                    self.0.get(path.as_str()).and_then(|it| hex::decode(it.as_str()?).ok())
                {
                    *value = Value::RawText(bytes);
                }
            }
            _ => {}
        }
    }
}
