//! Parses a script together with the files that it imports.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use probe_host::error::{Doing, Error, Result};
use probe_host::sys::inputs;
use rustc_hash::FxHashSet;

use super::item::Items;
use super::{Parameters, preprocess, unsupported};
use crate::lang::ast::{Mark, SourceFile};
use crate::lang::limits::{MAX_IMPORT_DEPTH, MAX_SCRIPT_LEN};
use crate::lang::parser::Parser;
use crate::lang::{Dialect, excerpt, text_file};
use crate::script::library::HELPERS;

struct ScriptLoader<'p> {
    parameters: &'p Parameters<'p>,
    items: Items,
    /// The full paths of files, and the names of helpers. Each is read once.
    seen: FxHashSet<PathBuf>,
    text_len: usize,
    expanded_tokens: usize,
}

pub(super) fn read_all(source: SourceFile, parameters: &Parameters) -> Result<Items> {
    let own_path = source.name.as_ref().filter(|_| parameters.folder.is_some());
    let seen = own_path.and_then(|path| Path::new(path).canonicalize().ok()).into_iter().collect();
    let mut reader =
        ScriptLoader { parameters, items: Items::default(), seen, text_len: 0, expanded_tokens: 0 };
    reader.read(source, parameters.folder.as_deref(), 0)?;
    Ok(reader.items)
}

impl ScriptLoader<'_> {
    fn read(&mut self, source: SourceFile, folder: Option<&Path>, depth: usize) -> Result<()> {
        self.text_len += source.text.len();
        if self.text_len > MAX_SCRIPT_LEN {
            return Err(source.name.iter().fold(too_long(), Error::in_origin));
        }
        let file = Rc::new(source);
        let start = Mark { file: Rc::clone(&file), range: 0..0 };
        let tokens = preprocess::tokenize(&file, self.parameters, &mut self.expanded_tokens)
            .map_err(|error| start.blame(error))?;
        // A script is parsed before its sites are known, so `(name) - 1` is never a cast.
        let mut parser = Parser::new(&file, tokens, Dialect::Script, &|_| false);
        while let Some((name, mark)) =
            parser.items(&mut self.items, self.parameters).map_err(|error| start.blame(error))?
        {
            let found = self.find(&name, folder, depth).map_err(|error| mark.blame(error))?;
            if let Some((source, folder)) = found {
                self.read(source, folder.as_deref(), depth + 1)?;
            }
        }
        Ok(())
    }

    /// An import's text and the folder of its own imports, unless it has been read before.
    fn find(
        &mut self,
        name: &str,
        folder: Option<&Path>,
        depth: usize,
    ) -> Result<Option<(SourceFile, Option<PathBuf>)>> {
        if depth >= MAX_IMPORT_DEPTH {
            return Err(Error::request(format!("imports go more than {MAX_IMPORT_DEPTH} deep")));
        }
        if [".h", ".c", ".o"].iter().any(|ending| name.ends_with(ending)) {
            let hint = "types come from BTF and debug info, or from a `struct` in the script";
            return Err(unsupported("importing C").hint(hint));
        }
        let stem = name.strip_suffix(".bt").unwrap_or(name);
        let path = folder.map(|folder| folder.join(format!("{stem}.bt")));
        if let Some(path) = path.filter(|path| path.is_file()) {
            let reading = || format!("read {}", path.display());
            if !self.seen.insert(path.canonicalize().doing(reading)?) {
                return Ok(None);
            }
            let name = path.display().to_string();
            let text = read_text(&name, inputs::open(&path).doing(reading)?)?;
            let source = SourceFile { name: Some(name), text };
            return Ok(Some((source, path.parent().map(Path::to_owned))));
        }
        let Some(helper) = HELPERS.iter().find(|helper| helper.name == stem) else {
            let names: Vec<&str> = HELPERS.iter().map(|helper| helper.name).collect();
            let message = format!("there is no `{}.bt` beside the script", excerpt(stem));
            return Err(Error::request(message)
                .hint(format!("the library's helpers are {}", names.join(", "))));
        };
        let source = SourceFile { name: Some(format!("{stem}.bt")), text: helper.source.into() };
        Ok(self.seen.insert(stem.into()).then_some((source, None)))
    }
}

/// The text of a script or an import.
pub fn read_text(name: &str, file: impl Read) -> Result<String> {
    text_file::read(name, file, MAX_SCRIPT_LEN)
}

fn too_long() -> Error {
    let megabytes = MAX_SCRIPT_LEN >> 20;
    Error::request(format!("the script is longer than {megabytes} MB, with its imports"))
        .hint("check that this is the right file")
}
