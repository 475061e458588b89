//! Puts a run's probes on further files that stand for one of its programs.
//!
//! A new build is compiled once. A copy of a known build gets the same sites at another path.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use probe_backend::{Backend, BatchId};
use probe_binary::debuginfo::binary::Binary;
use probe_common::arch::SMALLEST_PAGE;
use probe_common::ordered::groups;
use probe_common::plan::{Plan, Site};
use probe_common::site_info::SiteInfo;
use probe_compiler::compile::{Compiled, Earlier};
use probe_compiler::places::{FoundFile, Process, Spot, Targets};
use probe_host::error::{Doing, Error, Result, counted};
use probe_host::notice;
use probe_host::sys::{inputs, regular_file};
use xxhash_rust::xxh3::Xxh3;

use crate::symbolize::Spots;

/// Each build's debug info stays mapped until the run ends.
const MAX_BUILDS: usize = 256;
/// Each takes the kernel some megabytes, and a replaced one keeps its room on the disk.
const MAX_FILES: usize = 1024;
const OVERLAYFS_MAGIC: u32 = 0x794c_7630;

/// The sites of a new build, and a plan that has all the run's layouts and labels so far.
pub(crate) struct Arrival {
    pub(crate) plan: &'static Plan,
    pub(crate) sites: &'static [SiteInfo],
}

/// A program or library that the points name.
pub(super) struct Program {
    /// As they were typed.
    names: Vec<String>,
    /// Where other files for it are looked for: the path as typed, then with its links followed.
    places: Vec<PathBuf>,
    first: &'static Binary,
}

/// What is equal for two paths exactly if one uprobe serves both.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Inode {
    Plain((u64, u64)),
    /// A uprobe goes on the file below an overlay, which all containers of an image share. Each
    /// overlay has a device of its own, so the time of birth tells such files apart, or else the size.
    BelowOverlay {
        number: u64,
        born: Result<SystemTime, u64>,
    },
}

#[derive(Clone)]
struct Build {
    binary: &'static Binary,
    /// It has just the sites in that binary.
    plan: Plan,
}

struct Probed {
    /// The call of `add_sites` that attached it, if it is to be detached with its last user.
    batch: Option<BatchId>,
    build: &'static Binary,
    /// The ids of the containers that have it.
    users: HashSet<String>,
    outline: Option<(u64, u64)>,
}

impl Probed {
    fn new(path: &Path, build: &'static Binary, batch: Option<BatchId>) -> Self {
        Self { batch, build, users: HashSet::new(), outline: outline_of(path).ok() }
    }
}

pub(crate) struct Files<'a> {
    targets: &'a Targets,
    compile: &'a dyn Fn(Earlier) -> Result<Compiled>,
    spots: &'a Spots,
    pub(super) programs: Vec<Program>,
    /// The plan that was compiled last.
    latest: &'static Plan,
    /// By program and hash of the content.
    builds: HashMap<(usize, u128), Result<Build>>,
    probed: HashMap<Inode, Probed>,
    arrivals: Vec<Arrival>,
    pub(super) gaps: u64,
}

impl Inode {
    pub(super) fn of(path: &Path, metadata: &Metadata) -> Self {
        if rustix::fs::statfs(path).is_ok_and(|it| it.f_type as u32 == OVERLAYFS_MAGIC) {
            let born = metadata.created().map_err(|_| metadata.len());
            return Self::BelowOverlay { number: metadata.ino(), born };
        }
        Self::Plain(inputs::identity(metadata))
    }
}

impl Build {
    fn of(binary: &'static Binary, whole: &Plan) -> Self {
        let mut plan = whole.clone();
        plan.sites.retain(|site| is_in(site, binary));
        Self { binary, plan }
    }
}

impl Program {
    /// The file that a process has in the program's place. With `None`, that process is bprobe.
    pub(super) fn seen_by(&self, pid: Option<u32>) -> Option<FoundFile> {
        let pid = pid.unwrap_or_else(std::process::id);
        self.places.iter().find_map(|place| FoundFile::seen_by(pid, place))
    }

    pub(super) fn name(&self) -> &str {
        &self.names[0]
    }
}

impl<'a> Files<'a> {
    /// `compile` compiles the run's probes again, for the files that `targets` has by then.
    pub(crate) fn new(
        plan: &'static Plan,
        targets: &'a Targets,
        spots: &'a Spots,
        compile: &'a dyn Fn(Earlier) -> Result<Compiled>,
    ) -> Self {
        let (mut programs, mut probed) = (Vec::new(), HashMap::new());
        for named in groups(targets.programs(), |(_, binary)| std::ptr::from_ref(*binary)) {
            let first = named[0].1;
            let has_sites = plan.sites.iter().any(|site| is_in(site, first));
            let Some(image) = first.image.filter(|_| has_sites) else { continue };
            let names = Vec::from_iter(named.into_iter().map(|(name, _)| name));
            let typed =
                names.iter().filter(|name| name.contains('/')).flat_map(std::path::absolute);
            let places = typed.chain([PathBuf::from(&first.name)]).collect();
            // If the path leads elsewhere by now, the file that was read is known by its number.
            let metadata =
                image.path.metadata().ok().filter(|it| inputs::identity(it) == image.identity);
            let inode =
                metadata.map_or(Inode::Plain(image.identity), |it| Inode::of(&image.path, &it));
            probed.insert(inode, Probed::new(&image.path, first, None));
            programs.push(Program { names, places, first });
        }
        let (builds, arrivals) = Default::default();
        Self { targets, compile, spots, programs, latest: plan, builds, probed, arrivals, gaps: 0 }
    }

    /// Remembers the content of the first files, so that their copies need no compiling.
    pub(crate) fn expect_copies(&mut self) {
        for (index, Program { first, .. }) in self.programs.iter().enumerate() {
            if let Some(hash) = first.image.and_then(|image| hash_of(&image.path).ok()) {
                self.builds.insert((index, hash), Ok(Build::of(first, self.latest)));
            }
        }
    }

    /// Probes the files that a further process of `-p` has for the programs.
    pub(super) fn probe_process(&mut self, process: &Process, backend: &mut dyn Backend) {
        for index in 0..self.programs.len() {
            // Where no file was named, each process has its own program probed.
            let name = self.programs[index].name();
            let is_implied = self.targets.options.binary.is_none()
                && self.targets.process.worker() == Some(Path::new(name));
            let own = process.worker().and_then(Path::to_str).filter(|_| is_implied);
            match process.find(own.unwrap_or(name), self.targets.notices) {
                Ok(file) => _ = self.probe(index, &file, None, backend),
                Err(error) => {
                    self.note_gap(format!("a process is not traced: {}", error.message()))
                }
            }
        }
    }

    pub(super) fn is_probed(&self, inode: Inode) -> bool {
        self.probed.contains_key(&inode)
    }

    /// The probes stay at their offsets when a file is written over, and would break the new code.
    pub(super) fn refuse_overwritten(&self, inode: Inode, file: &FoundFile) -> Result<()> {
        let before = self.probed.get(&inode).and_then(|probed| probed.outline);
        if before.zip(outline_of(&file.reachable).ok()).is_none_or(|(before, now)| before == now) {
            return Ok(());
        }
        Err(Error::system(format!(
            "{} was overwritten in place, so its probes are removed",
            file.path.display()
        ))
        .hint("replace it with `install` or `mv`, and bprobe follows the new build"))
    }

    /// Tells whether the file has the probes now, and warns if not. With the id of a container, they
    /// last only until all such users are released.
    pub(super) fn probe(
        &mut self,
        program: usize,
        file: &FoundFile,
        user: Option<&str>,
        backend: &mut dyn Backend,
    ) -> bool {
        let outcome = self.try_probe(program, file, user, backend);
        if let Err(error) = &outcome {
            let path = file.path.display();
            self.note_gap(format!("another build of {path} is not traced: {}", error.message()));
        }
        outcome.is_ok()
    }

    fn try_probe(
        &mut self,
        program: usize,
        file: &FoundFile,
        user: Option<&str>,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let (path, reading) = (&file.reachable, || format!("read {}", file.path.display()));
        let metadata = path.metadata().doing(reading)?;
        let inode = Inode::of(path, &metadata);
        if !self.is_probed(inode) {
            if self.probed.len() >= MAX_FILES {
                return Err(Error::system(format!(
                    "a run probes {MAX_FILES} files; start it again"
                )));
            }
            let Build { binary, mut plan } =
                self.build(program, hash_of(path).doing(reading)?, file)?;
            for code in plan.sites.iter_mut().filter_map(|site| site.trigger.user_code_mut()) {
                (code.path, code.identity) = (path.clone(), inputs::identity(&metadata));
            }
            let batch = user.map(|_| backend.next_batch());
            let refused = backend.add_sites(&plan)?;
            self.probed.insert(inode, Probed::new(path, binary, batch));
            if let Some(first) = refused.first() {
                let (sites, path) = (counted(refused.len() as u64, "site"), file.path.display());
                self.note_gap(format!("can't probe {sites} in another {path}: {}", first.reason));
            }
        }
        self.probed.entry(inode).and_modify(|it| it.users.extend(user.map(str::to_owned)));
        Ok(())
    }

    fn build(&mut self, program: usize, hash: u128, file: &FoundFile) -> Result<Build> {
        if let Some(known) = self.builds.get(&(program, hash)) {
            return known.clone();
        }
        if self.builds.len() >= MAX_BUILDS {
            return Err(Error::system(format!(
                "a run follows {MAX_BUILDS} builds; start it again"
            )));
        }
        let build = self.compile_for(program, file);
        if build.is_err() {
            // Each compilation covers all the programs, so this file would fail those of the others.
            let Program { names, first, .. } = &self.programs[program];
            names.iter().for_each(|name| self.targets.rebind(name, first));
        }
        self.builds.insert((program, hash), build.clone());
        build
    }

    fn compile_for(&mut self, program: usize, file: &FoundFile) -> Result<Build> {
        let binary = self.targets.open_file(file, true)?;
        // A write on an overlay makes another file under the same numbers, which `targets` goes by.
        let is_read = |site| self.spots.get(site)?.binary().map(|it| std::ptr::eq(it, binary));
        if (0..self.spots.count() as usize).any(|site| is_read(site) == Some(true)) {
            return Err(Error::system("it was written over in place"));
        }
        self.programs[program].names.iter().for_each(|name| self.targets.rebind(name, binary));
        let earlier = Earlier { plan: Some(self.latest), sites: self.spots.count() };
        let Compiled { plan, sites, spots, .. } = (self.compile)(earlier)?;
        if (&plan.tables, &plan.aggregates) != (&self.latest.tables, &self.latest.aggregates) {
            return Err(Error::system(
                "its values don't fit the run's tables; start the run again",
            ));
        }
        let own = Build::of(binary, &plan);
        if own.plan.sites.is_empty() {
            return Err(Error::system("it has none of the points"));
        }
        // Records and rows may name these sites and layouts until the run ends.
        self.latest = Box::leak(plan.into());
        self.spots.extend(spots);
        self.arrivals.push(Arrival { plan: self.latest, sites: sites.leak() });
        Ok(own)
    }

    /// Takes the probes off the files that only this container had, which lets the kernel free them.
    /// Tells whether those were all of its files.
    pub(super) fn release(&mut self, user: &str, backend: &mut dyn Backend) -> Result<bool> {
        let mut has_shared = false;
        let is_unused = |_: &Inode, it: &mut Probed| {
            let was_used = it.users.remove(user);
            let is_kept = !it.users.is_empty() || it.batch.is_none();
            has_shared |= was_used && is_kept;
            was_used && !is_kept
        };
        let unused = self.probed.extract_if(is_unused);
        unused.filter_map(|(_, it)| it.batch).try_for_each(|batch| backend.remove_sites(batch))?;
        Ok(!has_shared)
    }

    /// The spots in the files of a container.
    pub(super) fn spots_of(&self, user: &str) -> Vec<&'static Spot> {
        let own = self.probed.values().filter(|probed| probed.users.contains(user));
        let builds = Vec::from_iter(own.map(|probed| std::ptr::from_ref(probed.build)));
        let is_own = |spot: &&Spot| spot.binary().is_some_and(|it| builds.contains(&(it as _)));
        (0..).map_while(|site| self.spots.get(site)).filter(is_own).collect()
    }

    pub(super) fn take_arrivals(&mut self) -> Vec<Arrival> {
        std::mem::take(&mut self.arrivals)
    }

    /// Warns of hits that no count includes.
    pub(super) fn note_gap(&mut self, warning: String) {
        self.gaps += 1;
        notice::warn_once(warning);
    }
}

fn is_in(site: &Site, binary: &Binary) -> bool {
    let code = site.trigger.user_code().map(|(code, _)| code);
    code.zip(binary.image).is_some_and(|(code, image)| code.identity == image.identity)
}

/// The size, and a hash of the first page, which has the headers and any build-id.
fn outline_of(path: &Path) -> io::Result<(u64, u64)> {
    let ((file, metadata), mut hasher) = (regular_file::open(path)?, Xxh3::new());
    io::copy(&mut io::Read::take(file, SMALLEST_PAGE), &mut hasher)
        .map(|_| (metadata.len(), hasher.digest()))
}

/// A build-id would be quicker, but many programs have none.
fn hash_of(path: &Path) -> io::Result<u128> {
    let mut hasher = Xxh3::new();
    io::copy(&mut regular_file::open(path)?.0, &mut hasher).map(|_| hasher.digest128())
}
