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
    /// That is more than the status says, such as a member that its type lacks.
    is_error: bool,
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
                is_error: false,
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

    pub(super) fn failing(&mut self, text: &str, error: Error) {
        let value = self.entry(text);
        value.is_error |= value.reason.is_none();
        self.lacking(text, Status::OptimizedOut, Some(error));
    }

    /// The user didn't ask for this value, so its absence needs no word.
    pub(super) fn excuse(&mut self, text: &str) {
        self.0.retain(|value| value.text != text);
    }

    /// The notes for a point whose values can all be had somewhere.
    pub(super) fn verdict(self, point: &str) -> Result<Vec<String>> {
        let note = |value: Value| match value.reason {
            Some(reason) if value.present == 0 => Err(reason),
            reason => {
                let why = reason
                    .filter(|_| value.is_error)
                    .map_or(format!("is {}", value.status), |reason| {
                        format!("is absent ({})", reason.message())
                    });
                Ok(format!(
                    "`{}` {why} at {} of the {} sites of {point}",
                    value.text,
                    value.lacking,
                    value.lacking + value.present
                ))
            }
        };
        self.0.into_iter().filter(|value| value.lacking > 0).map(note).collect()
    }
}
