//! Finding and reading source files.

use std::path::{Path, PathBuf};

use super::Targets;
use crate::debuginfo::binary::Binary;
use crate::debuginfo::debuginfod::Wanted;
use crate::error::{Error, Result};

const MAX_SIZE: u64 = 64 << 20;

/// The lines of a file that debug info names. In the folders of `-s`, any end of its path will do.
pub(crate) fn read_source(path: &str, binary: &Binary, targets: &Targets) -> Result<Vec<String>> {
    let folders = &targets.options.source_dir;
    let parts: Vec<_> = Path::new(path)
        .components()
        .filter(|part| matches!(part, std::path::Component::Normal(_)))
        .collect();
    let ends = (0..parts.len()).map(|skipped| parts[skipped..].iter().collect::<PathBuf>());
    let moved = ends.flat_map(|end| folders.iter().map(move |folder| folder.join(&end)));
    let is_source =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_SIZE);
    let served =
        binary.build_id().filter(|_| path.starts_with('/')).into_iter().filter_map(|build_id| {
            Wanted::Source(path)
                .cached(build_id)
                .or_else(|| Wanted::Source(path).fetch(build_id, path, |_| true))
        });
    let bytes = moved
        .chain([path.into()])
        .chain(served)
        .filter(is_source)
        .find_map(|path| std::fs::read(path).ok());
    let bytes = bytes.ok_or_else(|| {
        Error::request(format!("can't find the source file {path}"))
            .hint("name the folder of the source with -s")
    })?;
    Ok(String::from_utf8_lossy(&bytes)
        .trim_start_matches('\u{feff}')
        .lines()
        .map(String::from)
        .collect())
}
