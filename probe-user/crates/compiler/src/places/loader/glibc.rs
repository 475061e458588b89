//! How glibc's loader searches, as ld.so(8) describes it.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use probe_binary::arch::Cpu;
use probe_binary::debuginfo::elf::Elf;

use super::{LOADERS, MAX_CONFIG_SIZE, Object, Place, Rules, ld_cache, names_in, replace_token};
use crate::places::file_view::FileView;

pub(super) struct Glibc {
    preload: String,
    library_path: String,
    system_folders: Vec<&'static str>,
    cache: Rc<[(String, PathBuf)]>,
    /// What is tried within each folder for this CPU, best first. The last is empty.
    subfolders: Vec<PathBuf>,
    platform: &'static str,
    soname: Option<&'static str>,
}

impl Glibc {
    /// Each distribution builds other paths into its loader, so they are taken from its strings.
    pub(super) fn new<'a>(
        loader: Option<&'static Elf>,
        view: &FileView,
        variable: impl Fn(&'static str) -> &'a str,
    ) -> Self {
        let constants = loader.map_or(&[][..], |loader| loader.section_data(".rodata"));
        let strings = constants.split(|byte| *byte == 0).flat_map(str::from_utf8);
        let strings = Vec::from_iter(strings.filter(|text| !text.is_empty()));
        let mentions = |word| strings.iter().any(|text| text.contains(word));
        let config = |usual: &'static str| {
            let own = strings.iter().find(|text| text.starts_with('/') && text.ends_with(usual));
            view.read(Path::new(own.unwrap_or(&usual)), MAX_CONFIG_SIZE).unwrap_or_default()
        };
        let is_folder = |it: &&str| it.starts_with('/') && it.ends_with('/') && it.contains("/lib");
        let mut system_folders = Vec::from_iter(strings.iter().copied().filter(is_folder));
        if system_folders.is_empty() {
            system_folders = LOADERS.glibc_folders.into();
        }

        // `glibc-hwcaps` came with glibc 2.33, and the legacy subfolders went with 2.37.
        let cpu = Cpu::this_one(variable("GLIBC_TUNABLES"));
        let mut subfolders = if mentions("glibc-hwcaps") { cpu.levels() } else { Vec::new() };
        if mentions("Legacy HWCAP") || !mentions("glibc-hwcaps") {
            subfolders.extend(cpu.legacy_subfolders());
        }
        subfolders.push(PathBuf::new());

        let preload = String::from_utf8_lossy(&config("/etc/ld.so.preload")).into_owned();
        let preload = preload.lines().flat_map(|line| line.split('#').next());
        Self {
            preload: Vec::from_iter([variable("LD_PRELOAD")].into_iter().chain(preload)).join(":"),
            library_path: variable("LD_LIBRARY_PATH").into(),
            system_folders,
            cache: ld_cache::entries(&config("/etc/ld.so.cache"), &subfolders).into(),
            subfolders,
            platform: cpu.platform(),
            soname: loader.and_then(|loader| loader.needs().soname),
        }
    }

    /// `$LIB` is the end of the first system folder: `lib64`, or `lib/x86_64-linux-gnu` on Debian.
    fn lib(&self) -> &str {
        let first = self.system_folders[0].trim_end_matches('/');
        first.rfind("/lib").map_or("lib64", |at| &first[at + 1..])
    }
}

impl Rules for Glibc {
    fn preloaded(&self) -> Vec<String> {
        names_in(&self.preload).collect()
    }

    fn is_built_in(&self, name: &str) -> bool {
        self.soname == Some(name)
    }

    fn expand(&self, path: &str, object: &Object) -> Option<PathBuf> {
        let path =
            replace_token(&replace_token(path, "LIB", self.lib()), "PLATFORM", self.platform);
        // An empty entry means the current folder.
        Some(Path::new(".").join(replace_token(&path, "ORIGIN", object.origin.to_str()?)))
    }

    fn search_path(&self, chain: &[Object]) -> Vec<Place> {
        let mut folders = Vec::new();
        let mut add = |list: Vec<&str>, object| {
            folders.extend(list.into_iter().filter_map(|folder| self.expand(folder, object)));
        };
        let needs = chain.first().map(|object| object.elf.needs()).unwrap_or_default();
        for object in chain.iter().filter(|_| needs.runpath.is_empty()) {
            let needs = object.elf.needs();
            add(if needs.runpath.is_empty() { needs.rpath } else { Vec::new() }, object);
        }
        let from_environment = self.library_path.split([':', ';']);
        let from_environment = from_environment.filter(|_| !self.library_path.is_empty());
        match chain.first().zip(chain.last()) {
            Some((asking, program)) => {
                add(from_environment.collect(), program);
                add(needs.runpath, asking);
            }
            None => folders.extend(from_environment.map(PathBuf::from)),
        }
        let within = |folder: PathBuf| {
            self.subfolders.iter().map(move |subfolder| Place::Folder(folder.join(subfolder)))
        };
        let mut places = Vec::from_iter(folders.into_iter().flat_map(within));
        if needs.shuns_system_folders {
            let is_elsewhere = |(_, path): &&(String, PathBuf)| {
                !self.system_folders.iter().any(|folder| path.starts_with(folder))
            };
            places.push(Place::Cache(self.cache.iter().filter(is_elsewhere).cloned().collect()));
        } else {
            places.push(Place::Cache(Rc::clone(&self.cache)));
            places.extend(self.system_folders.iter().map(PathBuf::from).flat_map(within));
        }
        places
    }
}
