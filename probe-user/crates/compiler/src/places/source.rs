//! Finding and reading source files.

use std::cell::RefCell;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use probe_binary::debuginfo::debuginfod::{Verdict, Wanted};
use probe_host::error::{Error, Result};
use probe_host::sys::regular_file;
use rustc_hash::FxHashMap;

use super::source_version::mismatch;
use super::{CodeSpot, Copy, Route, Statement, Targets, statements_of_function};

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
    let paths = local_paths(path, targets).into_iter().chain(served);
    let mut problem = None;
    for ((file, metadata), found) in
        paths.filter_map(|found| Some((regular_file::open(&found).ok()?, found)))
    {
        let (lines, bytes) = match read_lines(file, &metadata) {
            Ok(read) => read,
            Err(cause) => {
                problem = Some(format!("can't read the source file {path}: {cause}"));
                break;
            }
        };
        if let Some(sign) = mismatch(&bytes, &lines, &statements) {
            problem.get_or_insert(format!(
                "{} is not the source that {} was built from: {sign}",
                found.display(),
                binary.name
            ));
            continue;
        }
        // The file's age is no evidence if it was copied from elsewhere, or if there is a checksum.
        if found == Path::new(path) && may_have_changed(&metadata, statements[0]) {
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

/// The same without a download or a warning. `statements` are all of that file.
pub(super) fn source_at_hand(
    path: &str,
    statements: &[Statement],
    targets: &Targets,
) -> Option<Vec<String>> {
    let first = statements.first()?;
    let cached = first.binary.build_id().and_then(|id| Wanted::Source(path).cached(id));
    local_paths(path, targets).into_iter().chain(cached).find_map(|found| {
        let (file, metadata) = regular_file::open(&found).ok()?;
        let (lines, bytes) = read_lines(file, &metadata).ok()?;
        let is_stale = (found == Path::new(path) && may_have_changed(&metadata, first))
            || mismatch(&bytes, &lines, &Vec::from_iter(statements)).is_some();
        (!is_stale).then_some(lines)
    })
}

pub type SourceLines = Rc<[String]>;

impl CodeSpot {
    /// The lines of the file that declares its function, if that is at hand.
    pub fn source(&self, targets: &Targets) -> Option<SourceLines> {
        thread_local! {
            /// The sites of a glob share a few files.
            static READ: RefCell<FxHashMap<(usize, &'static str), Option<SourceLines>>> = RefCell::default();
        }
        let function = self.scope?.instance();
        let (path, _) = function.declared_at()?;
        let read = || {
            let statements = statements_of_function(&[Copy {
                binary: self.binary,
                name: String::new(),
                address: self.address(),
                scope: Some(function),
                symbol: None,
                is_named_exactly: false,
                route: Route::Direct,
            }]);
            source_at_hand(path, &statements.ok()?, targets).map(Rc::from)
        };
        let key = (std::ptr::from_ref(self.binary).addr(), path);
        READ.with_borrow_mut(|known| known.entry(key).or_insert_with(read).clone())
    }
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
