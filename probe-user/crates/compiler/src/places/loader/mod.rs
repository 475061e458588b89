//! Where a program's own dynamic loader will find its libraries. The loader is read, never run.

mod glibc;
mod ld_cache;
mod musl;

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use probe_binary::arch::linking::Loaders;
use probe_binary::debuginfo::elf::Elf;
use probe_common::arch::Arch;
use rustc_hash::FxHashSet;

use self::glibc::Glibc;
use self::musl::Musl;
pub(super) use self::musl::is_loader as is_musl;
use super::FoundFile;
use super::invocation::Context;

/// Libraries are searched for on behalf of a process of this machine.
const LOADERS: Loaders = Loaders::of(Arch::HOST);
/// The most bytes that are read of a loader's cache or configuration.
const MAX_CONFIG_SIZE: u64 = 64 << 20;

/// One C library's way to search.
trait Rules {
    /// The libraries that come before those that the program asks for.
    fn preloaded(&self) -> Vec<String>;
    /// Whether the loader itself stands for the library of this name.
    fn is_built_in(&self, name: &str) -> bool;
    /// Replaces `$ORIGIN` and its like in a path that `object` names.
    fn expand(&self, path: &str, object: &Object) -> Option<PathBuf>;
    /// Where to look, in order. `chain` is the object that asks, then those that led to it.
    fn search_path(&self, chain: &[Object]) -> Vec<Place>;
}

enum Place {
    Folder(PathBuf),
    /// The names and paths in `ld.so.cache`.
    Cache(std::rc::Rc<[(String, PathBuf)]>),
}

/// A loaded program or library.
#[derive(Clone)]
struct Object {
    elf: &'static Elf,
    /// Its `$ORIGIN`.
    origin: PathBuf,
}

pub(super) struct Loader<'a> {
    context: &'a Context,
    /// The loader's own file. A static program has none.
    file: Option<FoundFile>,
    rules: Box<dyn Rules>,
    program: Option<Object>,
    pub(super) is_static: bool,
}

impl<'a> Loader<'a> {
    /// The loader that a program names; without a program, the system's.
    pub(super) fn of(program: Option<&FoundFile>, context: &'a Context) -> Self {
        let view = &context.view;
        let object = program.and_then(|file| Object::open(file, &file.path));
        let named = context.loader.as_deref().or_else(|| object.as_ref()?.elf.interpreter());
        let usual = [LOADERS.glibc, LOADERS.musl].map(Path::new);
        let path = named.or_else(|| usual.into_iter().find(|path| view.find(path).is_some()));
        let path = path.unwrap_or(usual[0]);
        let file = view.find(path);
        let elf = file.as_ref().and_then(|file| Elf::open(&file.reachable).ok());
        let is_trusting = !program.is_some_and(changes_user);
        let variable = |name| context.variable(name).filter(|_| is_trusting).unwrap_or_default();
        let rules: Box<dyn Rules> = if musl::is_loader(path) || elf.is_some_and(musl::is_libc) {
            Box::new(Musl::new(path, view, variable))
        } else {
            Box::new(Glibc::new(elf, view, variable))
        };
        let is_static = named.is_none() && object.as_ref().is_some_and(|it| it.elf.is_program());
        Self { context, file: file.filter(|_| !is_static), rules, program: object, is_static }
    }

    /// The libraries that the program starts with, in the order of loading.
    pub(super) fn libraries(&self) -> Vec<FoundFile> {
        let Some((program, loader)) = self.program.as_ref().zip(self.file.as_ref()) else {
            return Vec::new();
        };
        let mut preloaded = self.rules.preloaded();
        let mut pending = VecDeque::from([vec![program.clone()]]);
        let (mut files, mut loaded) = (Vec::<FoundFile>::new(), FxHashSet::default());
        while let Some(chain) = pending.pop_front() {
            let needed = chain[0].elf.needs().libraries.into_iter().map(String::from);
            let places = self.rules.search_path(&chain);
            for name in preloaded.drain(..).chain(needed) {
                if !loaded.insert(name.clone()) || self.rules.is_built_in(&name) {
                    continue;
                }
                let paths = match name.contains('/') {
                    true => Vec::from_iter(self.rules.expand(&name, &chain[0])),
                    false => places.iter().flat_map(|place| place.paths_for(&name)).collect(),
                };
                let Some((file, object)) = self.first_loadable(paths) else { continue };
                loaded.extend(object.elf.needs().soname.map(String::from));
                if files.iter().chain([loader]).all(|known| known.path != file.path) {
                    files.push(file);
                    pending.push_back([&[object], &chain[..]].concat());
                }
            }
        }
        files.push(loader.clone());
        files
    }

    /// The library that `dlopen` would give the program. In the first place that has a name for
    /// which `is_wanted` holds, the highest version is taken.
    pub(super) fn find(&self, is_wanted: impl Fn(&Path) -> bool) -> Option<FoundFile> {
        let is_libc = self.rules.is_built_in("libc.so") && is_wanted(Path::new("libc.so"));
        if is_libc && self.file.is_some() {
            return self.file.clone();
        }
        self.rules.search_path(self.program.as_slice()).iter().find_map(|place| {
            let mut paths: Vec<PathBuf> = match place {
                Place::Folder(folder) => self.context.view.list(folder),
                Place::Cache(entries) => entries.iter().map(|(_, path)| path.clone()).collect(),
            };
            paths.retain(|path| is_wanted(path));
            paths.sort_by_cached_key(|path| std::cmp::Reverse(version(path)));
            self.first_loadable(paths).map(|(file, _)| file)
        })
    }

    /// The loader passes over a file that is for another machine.
    fn first_loadable(&self, paths: Vec<PathBuf>) -> Option<(FoundFile, Object)> {
        paths.iter().find_map(|path| {
            let file = self.context.view.find(path)?;
            Object::open(&file, path).map(|object| (file, object))
        })
    }
}

impl Object {
    /// A library's origin is the folder that it was found in, even if it is a link there.
    fn open(file: &FoundFile, found_as: &Path) -> Option<Self> {
        let elf = Elf::open(&file.reachable).ok().filter(|elf| elf.arch == Arch::HOST)?;
        Some(Self { elf, origin: found_as.parent()?.into() })
    }
}

impl Place {
    fn paths_for(&self, name: &str) -> Vec<PathBuf> {
        match self {
            Self::Folder(folder) => vec![folder.join(name)],
            Self::Cache(entries) => {
                entries.iter().filter(|it| it.0 == name).map(|it| it.1.clone()).collect()
            }
        }
    }
}

/// The loader of a set-user-ID or set-group-ID program ignores the environment.
fn changes_user(program: &FoundFile) -> bool {
    use rustix::process::{getgid, getuid};
    program.reachable.metadata().is_ok_and(|file| {
        file.mode() & libc::S_ISUID != 0 && file.uid() != getuid().as_raw()
            || file.mode() & libc::S_ISGID != 0 && file.gid() != getgid().as_raw()
    })
}

/// The numbers in a file's name, so that `.so.10` comes after `.so.9`.
fn version(path: &Path) -> Vec<u64> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split(['.', '-']).filter_map(|part| part.parse().ok()).collect()
}

fn replace_token(path: &str, token: &str, value: &str) -> String {
    path.replace(&format!("${{{token}}}"), value).replace(&format!("${token}"), value)
}

fn names_in(list: &str) -> impl Iterator<Item = String> {
    list.split(':').flat_map(str::split_whitespace).map(String::from)
}
