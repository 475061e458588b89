//! Tells of the containers that came and went between two looks, so that none is missed in silence.
//!
//! A runtime makes a state folder before a container can run, and inotify reports each such folder,
//! however briefly it was there.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};
use rustix::io::Errno;

use super::Census;

pub struct Births {
    events: OwnedFd,
    /// The folders that hold the state folders, by their watches.
    roots: HashMap<i32, PathBuf>,
    /// The state folders whose containers no census has had yet.
    awaited: BTreeSet<PathBuf>,
    has_looked: bool,
    /// Some container may have come and gone without an event.
    has_blind_spot: bool,
}

/// A container that may have run, and was never seen.
#[derive(Debug, PartialEq)]
pub enum Unseen {
    Id(String),
    Nameless,
}

impl Births {
    /// The watch begins with the first call of [`Self::unseen`].
    pub fn open() -> io::Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (roots, awaited, has_looked, has_blind_spot) = Default::default();
        Ok(Self { events, roots, awaited, has_looked, has_blind_spot })
    }

    /// Whether a state folder was made since the last call. It never blocks.
    pub fn has_news(&mut self) -> bool {
        let (mut buffer, mut has_news) = ([MaybeUninit::uninit(); 4096], false);
        let mut reader = Reader::new(&self.events, &mut buffer);
        while let Ok(event) = reader.next() {
            has_news = true;
            self.has_blind_spot |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                self.roots.remove(&event.wd());
            }
            // crun keeps its own things in hidden folders.
            let name = event.file_name().map(|name| name.to_bytes());
            let name = name.filter(|name| !name.starts_with(b"."));
            if let Some((root, name)) = self.roots.get(&event.wd()).zip(name)
                && event.events().contains(ReadFlags::ISDIR)
            {
                self.awaited.insert(root.join(OsStr::from_bytes(name)));
            }
        }
        has_news
    }

    /// The containers that are over, and that neither this census nor an earlier one had running.
    pub fn unseen(&mut self, census: &Census) -> Vec<Unseen> {
        // What the census has found may be younger than the last events that were read.
        self.has_news();
        census.roots.iter().for_each(|root| self.watch(root, census));
        self.has_looked = true;
        self.awaited.retain(|folder| !census.living.contains(folder));
        let is_over = |folder: &PathBuf| census.ended.contains(folder) || !folder.exists();
        let ids = self.awaited.extract_if(.., is_over);
        let ids = ids.filter_map(|it| Some(Unseen::Id(it.file_name()?.to_string_lossy().into())));
        ids.chain(std::mem::take(&mut self.has_blind_spot).then_some(Unseen::Nameless)).collect()
    }

    fn watch(&mut self, root: &PathBuf, census: &Census) {
        if self.roots.values().any(|known| known == root) {
            return;
        }
        match inotify::add_watch(&self.events, root, WatchFlags::CREATE | WatchFlags::ONLYDIR) {
            Ok(watch) if self.roots.insert(watch, root.clone()).is_none() && self.has_looked => {
                // A runtime makes its root along with its first container, before any watch.
                let folders = super::machine::subfolders(root).unwrap_or_default().into_iter();
                let folders = Vec::from_iter(folders.filter(|(name, _)| !name.starts_with('.')));
                let has_seen_one = census.living.iter().any(|it| it.parent() == Some(root));
                self.has_blind_spot |= folders.is_empty() && !has_seen_one;
                self.awaited.extend(folders.into_iter().map(|(_, path)| path));
            }
            Err(Errno::NOSPC | Errno::NOMEM) => self.has_blind_spot = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_is_unseen_unless_a_census_had_it_running() {
        let run = tempfile::tempdir().unwrap();
        let (root, later_root) = (run.path().join("runc"), run.path().join("crun"));
        fs::create_dir(&root).unwrap();
        let mut census =
            Census { roots: vec![root.clone(), later_root.clone()], ..Census::default() };
        let mut births = Births::open().unwrap();
        assert_eq!(births.unseen(&census), []);

        let [brief, slow, dead] = ["brief", "slow", "dead"].map(|id| root.join(id));
        [&brief, &slow, &dead].into_iter().try_for_each(fs::create_dir).unwrap();
        fs::remove_dir(brief).unwrap();
        census.ended.insert(dead);
        assert_eq!(births.unseen(&census), ["brief", "dead"].map(|id| Unseen::Id(id.into())));
        census.living.insert(slow.clone());
        assert_eq!(births.unseen(&census), []);
        fs::remove_dir(slow).unwrap();
        fs::create_dir(later_root).unwrap();
        assert_eq!(births.unseen(&census), [Unseen::Nameless]);
    }
}
