//! Keeps `-o` from destroying a file that the same command reads.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::error::{Error, Result};

/// Each input comes with the words that name it.
pub(super) fn refuse_among<'a>(
    output: Option<&Path>,
    inputs: impl IntoIterator<Item = (&'a str, Option<Metadata>)>,
) -> Result<()> {
    let Some(output) = output.and_then(|path| path.metadata().ok()).filter(Metadata::is_file)
    else {
        return Ok(());
    };
    let is_output = |input: &Metadata| (input.dev(), input.ino()) == (output.dev(), output.ino());
    match inputs.into_iter().find(|(_, input)| input.as_ref().is_some_and(is_output)) {
        Some((what, _)) => {
            Err(Error::request(format!("-o would overwrite {what}")).hint("name another file"))
        }
        None => Ok(()),
    }
}
