//! Finding and reading source files.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::debuginfod::{Verdict, Wanted};
use probe_host::error::{Error, Result};
use probe_host::sys::regular_file;

use super::source_version::mismatch;
use super::{CodeSpot, Statement, Targets};

const MAX_SOURCE_SIZE: u64 = 64 << 20;
const MAX_SOURCE_LINES: usize = 4_000_000;

/// The lines of a file that these statements come from, if it is the version that they were compiled from.
/// In the folders of `-s`, any end of its path will do.
pub fn read_source(path: &str, statements: &[Statement], targets: &Targets) -> Result<Vec<String>> {
    let statements: Vec<&Statement> = statements.iter().filter(|it| it.file == path).collect();
    let Some(binary) = statements.first().map(|first| first.binary) else { return Ok(Vec::new()) };
    let served =
        binary.build_id().filter(|_| path.starts_with('/')).into_iter().filter_map(|build_id| {
            Wanted::Source(path)
                .cached(build_id)
                .or_else(|| Wanted::Source(path).fetch(build_id, path, |_| Verdict::Complete))
        });
    let mut problem = None;
    for (found, read) in candidates(&statements, served, targets) {
        let Candidate { lines, mismatch, is_newer } = match read {
            Ok(candidate) => candidate,
            Err(cause) => {
                problem = Some(format!("can't read the source file {path}: {cause}"));
                break;
            }
        };
        if let Some(sign) = mismatch {
            problem.get_or_insert(format!(
                "{} is not the source that {} was built from: {sign}",
                found.display(),
                binary.name
            ));
            continue;
        }
        if is_newer {
            targets.notices.warn(format!(
                "{path} is newer than {}, so its lines may have moved; build again",
                binary.name
            ));
        }
        return Ok(lines);
    }
    let problem = problem.unwrap_or_else(|| format!("can't find the source file {path}"));
    Err(Error::request(problem).hint("name the folder of the source with -s"))
}

pub type SourceLines = Rc<[String]>;

impl Targets {
    /// Like [`read_source`], without a download or a warning. Each file is read once in a run, and
    /// is checked against the `statements` of the first caller, which are all of that file.
    pub(super) fn source_at_hand(
        &self,
        binary: &Binary,
        path: &'static str,
        statements: impl FnOnce() -> Vec<Statement>,
    ) -> Option<SourceLines> {
        let read = || {
            let statements = statements();
            let statements = Vec::from_iter(&statements);
            let cached = binary.build_id().and_then(|id| Wanted::Source(path).cached(id));
            let mut readable = candidates(&statements, cached, self).flat_map(|(_, read)| read);
            readable.find(|it| it.mismatch.is_none() && !it.is_newer).map(|it| it.lines.into())
        };
        self.sources.borrow_mut().entry((binary, path)).or_insert_with(read).clone()
    }
}

impl CodeSpot {
    /// The lines of the file that declares its function, if that is at hand.
    pub fn source(&self, targets: &Targets) -> Option<SourceLines> {
        let function = self.scope?.instance();
        let source = function.declared_at()?;
        let statements = || Statement::of_source_function(self.binary, function, source);
        targets.source_at_hand(self.binary, source.0, statements)
    }
}

/// A file that may be the source of some statements.
struct Candidate {
    lines: Vec<String>,
    /// What shows that it is another version.
    mismatch: Option<String>,
    /// It may have changed since the build.
    is_newer: bool,
}

/// Reads the local files that may be the statements' source, and then the `downloaded` ones.
fn candidates(
    statements: &[&Statement],
    downloaded: impl IntoIterator<Item = PathBuf>,
    targets: &Targets,
) -> impl Iterator<Item = (PathBuf, io::Result<Candidate>)> {
    let local = statements.first().map(|first| local_paths(first.file, targets));
    local.into_iter().flatten().chain(downloaded).filter_map(move |found| {
        let (first, (file, metadata)) = (statements.first()?, regular_file::open(&found).ok()?);
        let read = read_lines(file, &metadata).map(|(lines, bytes)| Candidate {
            mismatch: mismatch(&bytes, &lines, statements),
            // The file's age is no evidence if it was copied from elsewhere.
            is_newer: found == Path::new(first.file) && may_have_changed(&metadata, first),
            lines,
        });
        Some((found, read))
    })
}

fn local_paths(path: &str, targets: &Targets) -> Vec<PathBuf> {
    let folders = &targets.options.source_dir;
    let parts: Vec<_> =
        Path::new(path).components().filter(|part| matches!(part, Component::Normal(_))).collect();
    let ends = (0..parts.len()).map(|skipped| parts[skipped..].iter().collect::<PathBuf>());
    let moved = ends.flat_map(|end| folders.iter().map(move |folder| folder.join(&end)));
    moved.chain([path.into()]).collect()
}

/// The file is newer than the binary, which has no checksum of it.
fn may_have_changed(source: &Metadata, statement: &Statement) -> bool {
    let built =
        statement.binary.layout().and_then(|file| file.path.metadata().ok()?.modified().ok());
    statement.source_checksum().is_none()
        && built.zip(source.modified().ok()).is_some_and(|(built, changed)| changed > built)
}

/// Gives the file's bytes too.
fn read_lines(file: File, metadata: &Metadata) -> io::Result<(Vec<String>, Vec<u8>)> {
    let too_long = || {
        let size = MAX_SOURCE_SIZE >> 20;
        io::Error::other(format!("it has more than {size} MB or {MAX_SOURCE_LINES} lines"))
    };
    if metadata.len() > MAX_SOURCE_SIZE {
        return Err(too_long());
    }
    let mut bytes = Vec::new();
    // Some files of /proc look like empty regular files, and never end.
    file.take(metadata.len()).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.trim_start_matches('\u{feff}').lines();
    if lines.clone().nth(MAX_SOURCE_LINES).is_some() {
        return Err(too_long());
    }
    Ok((lines.map(String::from).collect(), bytes))
}
