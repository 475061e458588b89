//! Which of a point's sites can give each value. What none can give is an error; what some lack, a note.

use probe_common::Status;

use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Coverage(Vec<Value>);

struct Value {
    text: String,
    present: usize,
    lacking: usize,
    status: Status,
    /// Why the first site that lacks it does.
    reason: Option<Error>,
}

impl Coverage {
    fn entry(&mut self, text: &str) -> &mut Value {
        let at = self.0.iter().position(|value| value.text == text).unwrap_or_else(|| {
            self.0.push(Value {
                text: text.to_owned(),
                present: 0,
                lacking: 0,
                status: Status::OptimizedOut,
                reason: None,
            });
            self.0.len() - 1
        });
        &mut self.0[at]
    }

    /// Whether an error about this value might still be shown, and so is worth good advice.
    pub(super) fn needs_reason(&mut self, text: &str) -> bool {
        let value = self.entry(text);
        value.present == 0 && value.reason.is_none()
    }

    pub(super) fn present(&mut self, text: &str) {
        self.entry(text).present += 1;
    }

    pub(super) fn lacking(&mut self, text: &str, status: Status, reason: Option<Error>) {
        let value = self.entry(text);
        value.lacking += 1;
        value.status = status;
        value.reason = value.reason.take().or(reason);
    }

    /// The notes for a point whose values can all be had somewhere.
    pub(super) fn verdict(self, point: &str) -> Result<Vec<String>> {
        let note = |value: Value| match value.reason {
            Some(reason) if value.present == 0 => Err(reason),
            _ => Ok(format!(
                "`{}` is {} at {} of the {} sites of {point}",
                value.text,
                value.status,
                value.lacking,
                value.lacking + value.present
            )),
        };
        self.0.into_iter().filter(|value| value.lacking > 0).map(note).collect()
    }
}
