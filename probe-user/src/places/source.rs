//! Finding and reading source files.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use super::Targets;
use crate::debuginfo::binary::Binary;
use crate::debuginfo::debuginfod::{Verdict, Wanted};
use crate::error::{Error, Result};
use crate::notice;
use crate::sys::regular_file;

const MAX_SOURCE_SIZE: u64 = 64 << 20;
const MAX_SOURCE_LINES: usize = 4_000_000;

/// The lines of a file that debug info names. In the folders of `-s`, any end of its path will do.
pub(crate) fn read_source(path: &str, binary: &Binary, targets: &Targets) -> Result<Vec<String>> {
    let folders = &targets.options.source_dir;
    let parts: Vec<_> =
        Path::new(path).components().filter(|part| matches!(part, Component::Normal(_))).collect();
    let ends = (0..parts.len()).map(|skipped| parts[skipped..].iter().collect::<PathBuf>());
    let moved = ends.flat_map(|end| folders.iter().map(move |folder| folder.join(&end)));
    let served =
        binary.build_id().filter(|_| path.starts_with('/')).into_iter().filter_map(|build_id| {
            Wanted::Source(path)
                .cached(build_id)
                .or_else(|| Wanted::Source(path).fetch(build_id, path, |_| Verdict::Complete))
        });
    let mut paths = moved.chain([path.into()]).chain(served);
    let read = match paths.find_map(|found| Some((regular_file::open(&found).ok()?, found))) {
        Some(((file, metadata), found)) => {
            // A copy from elsewhere is newer without a change.
            if found == Path::new(path) {
                warn_if_newer(path, &metadata, binary);
            }
            read_lines(file, &metadata)
                .map_err(|cause| format!("can't read the source file {path}: {cause}"))
        }
        None => Err(format!("can't find the source file {path}")),
    };
    read.map_err(|message| Error::request(message).hint("name the folder of the source with -s"))
}

fn warn_if_newer(path: &str, source: &Metadata, binary: &Binary) {
    let built = binary.layout().and_then(|file| file.path.metadata().ok()?.modified().ok());
    if built.zip(source.modified().ok()).is_some_and(|(built, changed)| changed > built) {
        notice::warn_once(format!(
            "{path} is newer than {}, so its lines may have moved; build again",
            binary.name
        ));
    }
}

fn read_lines(file: File, metadata: &Metadata) -> io::Result<Vec<String>> {
    let too_long = || {
        let size = MAX_SOURCE_SIZE >> 20;
        io::Error::other(format!("it has more than {size} MB or {MAX_SOURCE_LINES} lines"))
    };
    if metadata.len() > MAX_SOURCE_SIZE {
        return Err(too_long());
    }
    let mut bytes = Vec::new();
    // Some files of /proc pass for empty regular ones, and never end.
    file.take(metadata.len()).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.trim_start_matches('\u{feff}').lines();
    if lines.clone().nth(MAX_SOURCE_LINES).is_some() {
        return Err(too_long());
    }
    Ok(lines.map(String::from).collect())
}
