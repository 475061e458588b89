//! Reads a script: its text is cut into tokens, preprocessed and parsed, file by file, and then
//! macros and parameters are put in.

mod config;
mod constants;
mod defines;
mod definition;
mod expand;
mod imports;
mod item;
mod parameters;
mod patterns;
mod point;
mod preprocess;
mod scanning;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use probe_host::error::{Error, Result};

pub(crate) use self::config::{STACK_MODES, stack_mode};
pub use self::imports::read_text;
pub use self::patterns::{Pattern, parse_pattern};
use super::ast::Script;
use crate::lang::ast::SourceFile;
use crate::lang::unsupported;

/// What the command line gives a script.
#[derive(Default)]
pub struct Parameters<'a> {
    pub positional: Vec<String>,
    /// `--name` or `--name=value`, without the dashes.
    pub named: Vec<(String, Option<String>)>,
    /// Where imports are looked for.
    pub folder: Option<PathBuf>,
    /// Those of its variables that start with `BPFTRACE_` are settings.
    pub environment: Vec<(String, String)>,
    /// The names that `#ifdef` finds, beside those that every run has.
    pub defined: Vec<&'static str>,
    /// Answers `#if kernel_has(STRUCT.MEMBER)`. Without it, the kernel has no member.
    pub kernel_has: Option<&'a HasMember<'a>>,
}

/// It is given a struct's name, and a member's path in it.
pub type HasMember<'a> = dyn Fn(&str, &str) -> bool + 'a;

pub fn parse(source: SourceFile, parameters: &Parameters<'_>) -> Result<Script> {
    let origin = source.name.clone();
    let mut items = imports::read_all(source, parameters)?;
    items.script.config.obey_environment(&parameters.environment)?;
    if items.script.probes.is_empty() {
        let error = Error::request("the script has no probe")
            .hint(r#"write one as in `begin { printf("hello\n"); }`"#);
        return Err(origin.iter().fold(error, Error::in_origin));
    }
    expand::expand(items, parameters)
}
