//! Where the dynamic loader will find a program's libraries.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

use super::FoundFile;
use crate::debuginfo::elf::Elf;
use crate::lang::glob::Glob;

/// Where the dynamic loader looks last.
const LIBRARY_FOLDERS: [&str; 7] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
    "/usr/local/lib",
];

/// Ends a circle of `include` lines.
const MAX_INCLUDE_DEPTH: u8 = 4;

/// A program that has not started yet, and the libraries that its loader will find.
pub(super) fn with_libraries(program: &Path) -> Vec<FoundFile> {
    let from_environment: Vec<PathBuf> =
        std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths).collect();
    let system = system_folders(&Path::to_owned);
    let mut preloaded = preloaded();
    let mut files = vec![FoundFile::local(program)];
    // Each file comes with the RPATH folders of those that led to it.
    let mut pending = VecDeque::from([(FoundFile::local(program), Vec::new())]);
    let mut loaded = FxHashSet::default();
    while let Some((file, inherited)) = pending.pop_front() {
        let Ok(elf) = Elf::open(&file.reachable) else { continue };
        let needs = elf.needs();
        let origin = file.path.parent().unwrap_or(Path::new("/")).to_string_lossy();
        let expand = |folder: &&str| {
            PathBuf::from(folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin))
        };
        let runpath: Vec<PathBuf> = needs.runpath.iter().map(expand).collect();
        let own_rpath = needs.rpath.iter().filter(|_| runpath.is_empty()).map(expand);
        let rpath: Vec<PathBuf> = own_rpath.chain(inherited).collect();
        let first = if runpath.is_empty() { &rpath[..] } else { &[] };
        let folders = [first, &from_environment, &runpath, &system].concat();
        for name in preloaded.drain(..).chain(needs.libraries.into_iter().map(String::from)) {
            if !loaded.insert(name.clone()) {
                continue;
            }
            let Some((found, elf)) = find(&name, &folders) else { continue };
            loaded.extend(elf.needs().soname.map(String::from));
            if files.iter().all(|known| known.path != found.path) {
                files.push(found.clone());
                pending.push_back((found, rpath.clone()));
            }
        }
    }
    files
}

/// The loader passes over a file that is for another machine.
fn find(name: &str, folders: &[PathBuf]) -> Option<(FoundFile, &'static Elf)> {
    let open = |path: &Path| Elf::open(path).ok().map(|elf| (FoundFile::local(path), elf));
    if name.contains('/') {
        return open(Path::new(name));
    }
    folders.iter().find_map(|folder| open(&folder.join(name)))
}

fn preloaded() -> Vec<String> {
    let lists =
        [std::env::var("LD_PRELOAD").ok(), std::fs::read_to_string("/etc/ld.so.preload").ok()];
    let names =
        lists.iter().flatten().flat_map(|list| list.split(':')).flat_map(str::split_whitespace);
    names.map(String::from).collect()
}

/// The folders of `ld.so.conf`, then the built-in ones. `reach` gives the way to a process's file.
pub(super) fn system_folders(reach: &dyn Fn(&Path) -> PathBuf) -> Vec<PathBuf> {
    let mut folders = configured(Path::new("/etc/ld.so.conf"), reach, 0);
    folders.extend(LIBRARY_FOLDERS.map(PathBuf::from));
    let mut seen = FxHashSet::default();
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}

fn configured(file: &Path, reach: &dyn Fn(&Path) -> PathBuf, depth: u8) -> Vec<PathBuf> {
    let included = |pattern: &str| {
        let pattern = file.with_file_name(pattern);
        let glob = Glob::new(pattern.file_name()?.to_str()?);
        let names =
            reach(pattern.parent()?).read_dir().ok()?.flatten().map(|entry| entry.file_name());
        let mut names: Vec<_> =
            names.filter(|name| glob.matches(&name.to_string_lossy())).collect();
        names.sort();
        Some(names.into_iter().map(move |name| pattern.with_file_name(name)))
    };
    let mut folders = Vec::new();
    for line in std::fs::read_to_string(reach(file)).unwrap_or_default().lines() {
        let line = line.split('#').next().unwrap_or_default().trim();
        match line.strip_prefix("include") {
            Some(patterns) if depth < MAX_INCLUDE_DEPTH => {
                let files = patterns.split_whitespace().filter_map(included).flatten();
                folders.extend(files.flat_map(|file| configured(&file, reach, depth + 1)));
            }
            _ if line.starts_with('/') => folders.push(line.into()),
            _ => {}
        }
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn configured_folders_come_in_the_order_of_their_files() {
        let etc = tempfile::tempdir().unwrap();
        std::fs::create_dir(etc.path().join("more")).unwrap();
        for (name, text) in [
            ("main", "# none\n/first # one\r\ninclude more/*.conf\n\n/last\n"),
            ("more/b.conf", "/b"),
            ("more/a.conf", "/a"),
            ("more/c.old", "/c"),
        ] {
            std::fs::write(etc.path().join(name), text).unwrap();
        }
        let folders = configured(&etc.path().join("main"), &Path::to_owned, 0);
        assert_eq!(folders, ["/first", "/a", "/b", "/last"].map(PathBuf::from));
    }
}
