//! Reads a script: its text is cut into tokens, preprocessed and parsed, file by file, and then
//! macros and parameters are put in.

mod config;
mod cursor;
mod defines;
mod definition;
mod expand;
mod expression;
mod imports;
mod item;
mod lexer;
mod parameters;
mod point;
mod preprocess;
mod statement;
#[cfg(test)]
mod tests;
mod type_name;

use std::path::PathBuf;

pub(crate) use self::imports::read_text;
use super::ast::{Script, SourceFile};
use crate::error::{Error, Result};

/// For a script and its imports together.
const MAX_TEXT_LEN: usize = 1 << 20;
/// Everything that walks a tree recurses, so this bounds the stack of them all.
const MAX_DEPTH: usize = 200;
/// How many tokens `#define`s may make, and how many nodes a tree may have.
const MAX_EXPANSION: usize = 500_000;

/// What the command line gives a script.
#[derive(Default)]
pub(crate) struct Parameters {
    pub(crate) positional: Vec<String>,
    /// `--name` or `--name=value`, without the dashes.
    pub(crate) named: Vec<(String, Option<String>)>,
    /// Where imports are looked for.
    pub(crate) folder: Option<PathBuf>,
}

pub(crate) fn parse(source: SourceFile, parameters: &Parameters) -> Result<Script> {
    let origin = source.name.clone();
    let items = imports::read_all(source, parameters)?;
    if items.script.probes.is_empty() {
        let error = Error::request("the script has no probe")
            .hint(r#"write one as in `begin { printf("hello\n"); }`"#);
        return Err(origin.iter().fold(error, Error::in_origin));
    }
    expand::expand(items, parameters)
}

fn too_deep() -> Error {
    Error::request(format!("this is nested or chained more than {MAX_DEPTH} deep"))
        .hint("keep parts of it in variables")
}

/// For a part of bpftrace's language that is left out.
fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::request(format!("bprobe doesn't support {what}"))
}

/// A long name or string counts as several tokens or nodes, so that copies can't fill the memory.
fn weight(text: &[u8]) -> usize {
    text.len() / 64
}
