//! How musl's loader searches. It is the C library too, and has no cache.

use std::path::{Path, PathBuf};

use probe_binary::debuginfo::elf::Elf;

use super::{LOADERS, MAX_CONFIG_SIZE, Object, Place, Rules, names_in, replace_token};
use crate::places::file_view::FileView;

const DEFAULT_PATH: &str = "/lib:/usr/local/lib:/usr/lib";
/// What other systems have as libraries of their own.
const BUILT_IN: [&str; 7] = ["c", "pthread", "rt", "m", "dl", "util", "xnet"];

pub(super) struct Musl {
    preload: String,
    library_path: String,
    system_path: String,
}

pub(in crate::places) fn is_loader(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-musl-"))
}

/// For a loader that is named by its real path, which ends in `libc.so`.
pub(super) fn is_libc(loader: &Elf) -> bool {
    loader.path.ends_with("libc.so")
}

impl Musl {
    pub(super) fn new<'a>(
        loader: &Path,
        view: &FileView,
        variable: impl Fn(&'static str) -> &'a str,
    ) -> Self {
        let prefix = loader.ancestors().nth(2).filter(|_| loader.is_absolute());
        let config = prefix.unwrap_or(Path::new("/")).join(LOADERS.musl_config);
        let listed = view.read(&config, MAX_CONFIG_SIZE);
        Self {
            preload: variable("LD_PRELOAD").into(),
            library_path: variable("LD_LIBRARY_PATH").into(),
            system_path: listed
                .map_or(DEFAULT_PATH.into(), |it| String::from_utf8_lossy(&it).into()),
        }
    }
}

impl Rules for Musl {
    fn preloaded(&self) -> Vec<String> {
        names_in(&self.preload).collect()
    }

    fn is_built_in(&self, name: &str) -> bool {
        let stem = name.strip_prefix("lib").and_then(|rest| rest.split_once('.'));
        stem.is_some_and(|(stem, _)| BUILT_IN.contains(&stem)) || is_loader(Path::new(name))
    }

    fn expand(&self, path: &str, _: &Object) -> Option<PathBuf> {
        Some(path.into())
    }

    /// RPATH and RUNPATH are alike here: both are inherited, and come after `LD_LIBRARY_PATH`.
    fn search_path(&self, chain: &[Object]) -> Vec<Place> {
        let own = chain.iter().filter_map(|object| {
            let needs = object.elf.needs();
            let list = if needs.runpath.is_empty() { needs.rpath } else { needs.runpath }.join(":");
            // Any other token makes the whole list void.
            let is_valid = !replace_token(&list, "ORIGIN", "").contains('$');
            is_valid.then(|| replace_token(&list, "ORIGIN", &object.origin.to_string_lossy()))
        });
        let lists = [self.library_path.clone()].into_iter().chain(own);
        let all = Vec::from_iter(lists.chain([self.system_path.clone()])).join(":");
        let folders = all.split([':', '\n']).filter(|folder| !folder.is_empty());
        folders.map(|folder| Place::Folder(folder.into())).collect()
    }
}
