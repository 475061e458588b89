//! Which of a point's sites can give each value. What none can give is an error; what some lack, a note.

use std::collections::BTreeMap;

use probe_common::Status;
use probe_host::error::{Error, Result};

#[derive(Default)]
pub(super) struct Coverage {
    values: Vec<Value>,
    /// For each site with a filter, why that can never be true there.
    filters: Vec<Option<Error>>,
}

struct Value {
    text: String,
    present: usize,
    /// How many sites lack it, for each cause.
    lacking: BTreeMap<Status, usize>,
    /// Why the first site that lacks it does.
    reason: Option<Error>,
    /// The first error in the expression, such as a member that a site's type lacks.
    mistake: Option<String>,
}

impl Value {
    /// One sentence for each cause.
    fn notes(&self, point: &str) -> Vec<String> {
        let sites = self.present + self.lacking.values().sum::<usize>();
        let note = |(status, count): (&Status, &usize)| {
            let mistake = self.mistake.as_ref().filter(|_| *status == Status::Undefined);
            let lead = if *count > 1 { "; at the first," } else { ":" };
            let detail = mistake.map(|mistake| format!("{lead} {mistake}")).unwrap_or_default();
            format!(
                "`{}` is {status} at {count} of the {sites} sites of {point}{detail}",
                self.text
            )
        };
        self.lacking.iter().map(note).collect()
    }
}

impl Coverage {
    fn entry(&mut self, text: &str) -> &mut Value {
        let at = self.values.iter().position(|value| value.text == text).unwrap_or_else(|| {
            self.values.push(Value {
                text: text.to_owned(),
                present: 0,
                lacking: BTreeMap::new(),
                reason: None,
                mistake: None,
            });
            self.values.len() - 1
        });
        &mut self.values[at]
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
        *value.lacking.entry(status).or_default() += 1;
        value.reason = value.reason.take().or(reason);
    }

    pub(super) fn failing(&mut self, text: &str, error: Error) {
        self.entry(text).mistake.get_or_insert_with(|| error.message().to_owned());
        self.lacking(text, Status::Undefined, Some(error));
    }

    pub(super) fn filtered(&mut self, never_true: Option<Error>) {
        self.filters.push(never_true);
    }

    /// The user didn't ask for this value, so its absence needs no word.
    pub(super) fn excuse(&mut self, text: &str) {
        self.values.retain(|value| value.text != text);
    }

    /// The notes for a point whose values can all be had somewhere.
    pub(super) fn verdict(self, point: &str) -> Result<Vec<String>> {
        let (mut all, sites) = (Vec::new(), self.filters.len());
        match &Vec::from_iter(self.filters.into_iter().flatten())[..] {
            [] => {}
            never @ [first, ..] if never.len() == sites => return Err(first.clone()),
            never @ [first, ..] => all.push(format!(
                "no hit passes the filter at {} of the {sites} sites of {point}; at the first, {}",
                never.len(),
                first.message()
            )),
        }
        for value in self.values {
            let notes = value.notes(point);
            match value.reason.filter(|_| value.present == 0) {
                Some(reason) if notes.len() == 1 => return Err(reason),
                Some(_) => {
                    let error = Error::request(format!("no site can give `{}`", value.text));
                    return Err(notes.into_iter().fold(error, Error::hint));
                }
                None => all.extend(notes),
            }
        }
        Ok(all)
    }
}
