//! Finding the file that holds a binary's debug info.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::Object;

use super::debuginfod::{Verdict, Wanted};
use super::dwarf::{Dwarf, Files};
use super::elf::Elf;

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// What is known about the debug file to find.
#[derive(Clone, Default)]
pub struct Search {
    pub build_id: Option<&'static [u8]>,
    /// The binary's path as its own processes see it.
    pub path: PathBuf,
    /// How to reach those processes' files, if they have others than we do.
    pub root: Option<PathBuf>,
    /// From `--debug-dir`.
    pub folders: Vec<PathBuf>,
    /// More files to try.
    pub candidates: Vec<PathBuf>,
    /// The user named this binary. Others, such as those on a stack, are not worth a download.
    pub may_download: bool,
}

#[derive(Default)]
pub struct Found {
    /// It has DWARF or, failing that, symbols.
    pub file: Option<&'static Elf>,
    pub dwarf: Option<&'static Dwarf>,
    /// Why files that looked right were not used.
    pub problems: Vec<String>,
}

impl Search {
    pub fn run(&self, image: Option<&'static Elf>) -> Found {
        let mut found = Found::default();
        let link = image.and_then(|image| image.file.gnu_debuglink().ok()?);
        let is_same_build = |file: &Elf| match (self.build_id, link) {
            (Some(build_id), _) => file.build_id() == Some(build_id),
            (None, Some((_, checksum))) => crc32fast::hash(file.file.data()) == checksum,
            (None, None) => false,
        };
        let has_dwarf = |file: &Elf| file.has_section(".debug_info");
        found.file = image.filter(|image| has_dwarf(image));
        let mut paths =
            self.paths(link.map(|(name, _)| Path::new(OsStr::from_bytes(name)))).into_iter();
        while !found.file.is_some_and(has_dwarf)
            && let Some(path) = paths.next()
        {
            match Elf::open(&path) {
                Ok(file) if is_same_build(file) => found.file = Some(file),
                Ok(_) => found.problems.push(format!(
                    "{} is not used: it is from another build (its build-id differs)",
                    path.display()
                )),
                Err(error) => found.problems.push(error.message().to_owned()),
            }
        }
        if !found.file.is_some_and(has_dwarf) {
            found.file = self.build_id.and_then(|id| self.download(id, has_dwarf)).or(found.file);
        }
        found.file = found.file.or_else(|| image?.mini_debug_info());
        if let Some(main) = found.file.filter(|file| has_dwarf(file)) {
            match self.supplement(main) {
                Ok(supplement) => {
                    let binary = self.reachable(&self.path).into_iter().next().unwrap_or_default();
                    found.dwarf = Some(Dwarf::new(Files {
                        main,
                        supplement,
                        binary,
                        more_folders: self.folders.clone(),
                    }));
                }
                Err(problem) => found.problems.push(problem),
            }
        }
        found
    }

    fn download(&self, build_id: &[u8], is_complete: fn(&Elf) -> bool) -> Option<&'static Elf> {
        let open =
            |path: &Path| Elf::open(path).ok().filter(|file| file.build_id() == Some(build_id));
        let cached = Wanted::DebugFile.cached(build_id).and_then(|path| open(&path));
        if cached.is_some_and(is_complete) || !self.may_download {
            return cached;
        }
        let judge = |path: &Path| match open(path) {
            Some(file) if is_complete(file) => Verdict::Complete,
            Some(_) => Verdict::SymbolsOnly,
            None => Verdict::Wrong,
        };
        let name = format!("the debug info of {}", self.path.display());
        Wanted::DebugFile.fetch(build_id, &name, judge).and_then(|path| open(&path)).or(cached)
    }

    /// The places to look that exist, best first.
    fn paths(&self, link: Option<&Path>) -> Vec<PathBuf> {
        let mut paths =
            self.build_id.map(|build_id| self.by_build_id(build_id)).unwrap_or_default();
        let (folder, name) =
            (self.path.parent().unwrap_or(Path::new("")), self.path.file_name().map(Path::new));
        let mirrored = |root: &Path| root.join(folder.strip_prefix("/").unwrap_or(folder));
        if let Some(link) = link {
            let beside =
                [folder.to_owned(), folder.join(".debug"), mirrored(Path::new(SYSTEM_FOLDER))];
            paths.extend(
                beside
                    .iter()
                    .map(|folder| folder.join(link))
                    .filter(|path| *path != self.path)
                    .flat_map(|path| self.reachable(&path)),
            );
        }
        let names = link.map(Path::to_owned).into_iter().chain(
            name.into_iter().flat_map(|name| [name.with_added_extension("debug"), name.to_owned()]),
        );
        for name in names {
            paths.extend(
                self.folders.iter().flat_map(|root| [root.join(&name), mirrored(root).join(&name)]),
            );
        }
        paths.extend(self.candidates.iter().cloned());
        let mut seen = std::collections::BTreeSet::new();
        paths.retain(|path| path.is_file() && seen.insert(path.clone()));
        paths
    }

    fn by_build_id(&self, build_id: &[u8]) -> Vec<PathBuf> {
        let Some((first, rest)) = build_id.split_first() else { return Vec::new() };
        let within = format!(".build-id/{first:02x}/{}.debug", hex::encode(rest));
        let given = self.folders.iter().map(|folder| folder.join(&within));
        given.chain(self.reachable(&Path::new(SYSTEM_FOLDER).join(&within))).collect()
    }

    /// A path in the binary's own surroundings, then the same path in ours.
    fn reachable(&self, path: &Path) -> Vec<PathBuf> {
        let inside =
            self.root.as_ref().and_then(|root| Some(root.join(path.strip_prefix("/").ok()?)));
        inside.into_iter().chain([path.to_owned()]).collect()
    }

    /// The file that dwz moved the shared entries to.
    fn supplement(&self, main: &'static Elf) -> Result<Option<&'static Elf>, String> {
        let link = main.file.gnu_debugaltlink().ok().flatten();
        let Some((name, build_id)) = link.or_else(|| standard_link(main)) else {
            return Ok(None);
        };
        let name = Path::new(OsStr::from_bytes(name));
        let real_path = main.path.canonicalize().unwrap_or_else(|_| main.path.clone());
        let folders =
            real_path.parent().into_iter().chain(self.folders.iter().map(PathBuf::as_path));
        let near = folders.flat_map(|folder| {
            [folder.join(name), folder.join(name.file_name().unwrap_or_default())]
        });
        let paths = self.reachable(name).into_iter().chain(near).chain(self.by_build_id(build_id));
        let file = paths.filter_map(|path| Elf::open(&path).ok()).find(|file| {
            file.build_id() == Some(build_id) || standard_link(file) == Some((&[], build_id))
        });
        file.or_else(|| self.download(build_id, |_| true)).map(Some).ok_or_else(|| {
            format!(
                "{} needs {}, which is missing or from another build",
                main.path.display(),
                name.display()
            )
        })
    }
}

/// DWARF 5's `.debug_sup`: the shared file's name and checksum. In that file, the name is empty.
fn standard_link(file: &Elf) -> Option<(&'static [u8], &'static [u8])> {
    use gimli::Reader;
    const VERSION_AND_FLAG: usize = 3;
    let bytes = file.section_data(".debug_sup").get(VERSION_AND_FLAG..)?;
    let mut rest = gimli::EndianSlice::new(bytes, gimli::LittleEndian);
    let name = rest.read_null_terminated_slice().ok()?;
    let length = usize::try_from(rest.read_uleb128().ok()?).ok()?;
    Some((name.slice(), rest.slice().get(..length)?))
}
