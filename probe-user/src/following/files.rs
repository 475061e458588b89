//! Puts a run's probes on further files that stand for one of its programs.
//!
//! A new build is compiled once. A copy of a known build gets the same sites at another path.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use probe_backend::Backend;
use probe_binary::debuginfo::binary::Binary;
use probe_common::ordered::groups;
use probe_common::plan::{Plan, Site};
use probe_common::site_info::SiteInfo;
use probe_compiler::compile::{Compiled, Earlier};
use probe_compiler::places::{FoundFile, Process, Targets};
use probe_host::error::{Doing, Error, Result, counted};
use probe_host::notice;
use probe_host::sys::{inputs, regular_file};
use xxhash_rust::xxh3::Xxh3;

use crate::symbolize::Spots;

/// Each build's debug info stays mapped until the run ends.
const MAX_BUILDS: usize = 256;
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
    /// overlay has a device of its own, so the time of birth tells such files apart.
    BelowOverlay {
        number: u64,
        size: u64,
        born: Option<SystemTime>,
    },
}

struct Probed {
    /// The call of `add_sites` that attached it, if it is to be detached with its last user.
    batch: Option<usize>,
    /// The ids of the containers that have it.
    users: HashSet<String>,
}

pub(crate) struct Files<'a> {
    targets: &'a Targets,
    compile: &'a dyn Fn(Earlier) -> Result<Compiled>,
    spots: &'a Spots,
    pub(super) programs: Vec<Program>,
    /// The plan that was compiled last.
    latest: &'static Plan,
    /// By program and hash of the content: a plan with just the sites in that build.
    builds: HashMap<(usize, u128), Result<Plan>>,
    probed: HashMap<Inode, Probed>,
    batches: usize,
    arrivals: Vec<Arrival>,
    has_gaps: bool,
}

impl Inode {
    pub(super) fn of(path: &Path, metadata: &Metadata) -> Self {
        if rustix::fs::statfs(path).is_ok_and(|it| it.f_type as u32 == OVERLAYFS_MAGIC) {
            let (number, size, born) = (metadata.ino(), metadata.len(), metadata.created().ok());
            return Self::BelowOverlay { number, size, born };
        }
        Self::Plain(inputs::identity(metadata))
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
            probed.insert(inode, Probed { batch: None, users: HashSet::new() });
            programs.push(Program { names, places, first });
        }
        let (builds, arrivals) = Default::default();
        Self {
            targets,
            compile,
            spots,
            programs,
            latest: plan,
            builds,
            probed,
            batches: 1,
            arrivals,
            has_gaps: false,
        }
    }

    /// Remembers the content of the first files, so that their copies need no compiling.
    pub(crate) fn expect_copies(&mut self) {
        for (index, Program { first, .. }) in self.programs.iter().enumerate() {
            if let Some(hash) = first.image.and_then(|image| hash_of(&image.path).ok()) {
                self.builds.insert((index, hash), Ok(sites_in(self.latest, first)));
            }
        }
    }

    /// Probes the files that a further process of `-p` has for the programs.
    pub(super) fn probe_process(&mut self, process: &Process, backend: &mut dyn Backend) {
        for index in 0..self.programs.len() {
            match process.find(self.programs[index].name(), self.targets.notices) {
                Ok(file) => _ = self.probe(index, &file, None, backend),
                Err(error) => notice::warn_about(&error),
            }
        }
    }

    pub(super) fn is_probed(&self, inode: Inode) -> bool {
        self.probed.contains_key(&inode)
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
            let mut plan = self.build(program, hash_of(path).doing(reading)?, file)?;
            for code in plan.sites.iter_mut().filter_map(|site| site.trigger.user_code_mut()) {
                (code.path, code.identity) = (path.clone(), inputs::identity(&metadata));
            }
            let refused = backend.add_sites(&plan)?;
            let batch = user.map(|_| self.batches);
            self.batches += 1;
            self.probed.insert(inode, Probed { batch, users: HashSet::new() });
            if let Some(first) = refused.first() {
                let (sites, path) = (counted(refused.len() as u64, "site"), file.path.display());
                self.note_gap(format!("can't probe {sites} in another {path}: {}", first.reason));
            }
        }
        self.probed.entry(inode).and_modify(|it| it.users.extend(user.map(str::to_owned)));
        Ok(())
    }

    fn build(&mut self, program: usize, hash: u128, file: &FoundFile) -> Result<Plan> {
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

    fn compile_for(&mut self, program: usize, file: &FoundFile) -> Result<Plan> {
        let binary = self.targets.open_file(file, true)?;
        self.programs[program].names.iter().for_each(|name| self.targets.rebind(name, binary));
        let earlier = Earlier { plan: Some(self.latest), sites: self.spots.count() };
        let Compiled { plan, sites, spots, .. } = (self.compile)(earlier)?;
        if (&plan.tables, &plan.aggregates) != (&self.latest.tables, &self.latest.aggregates) {
            return Err(Error::system(
                "its values don't fit the run's tables; start the run again",
            ));
        }
        let own = sites_in(&plan, binary);
        if own.sites.is_empty() {
            return Err(Error::system("it has none of the points"));
        }
        // Records and rows may name these sites and layouts until the run ends.
        self.latest = Box::leak(plan.into());
        self.spots.extend(spots);
        self.arrivals.push(Arrival { plan: self.latest, sites: sites.leak() });
        Ok(own)
    }

    /// Takes the probes off the files that only this container had, which lets the kernel free them.
    pub(super) fn release(&mut self, user: &str, backend: &mut dyn Backend) -> Result<()> {
        let is_unused = |_: &Inode, it: &mut Probed| {
            it.users.remove(user) && it.users.is_empty() && it.batch.is_some()
        };
        let mut batches = self.probed.extract_if(is_unused).filter_map(|(_, it)| it.batch);
        batches.try_for_each(|batch| backend.remove_sites(batch))
    }

    pub(super) fn take_arrivals(&mut self) -> Vec<Arrival> {
        std::mem::take(&mut self.arrivals)
    }

    /// Warns of hits that no count includes.
    pub(super) fn note_gap(&mut self, warning: String) {
        self.has_gaps = true;
        notice::warn_once(warning);
    }

    pub(super) fn has_gaps(&self) -> bool {
        self.has_gaps
    }
}

fn is_in(site: &Site, binary: &Binary) -> bool {
    let code = site.trigger.user_code().map(|(code, _)| code);
    code.zip(binary.image).is_some_and(|(code, image)| code.identity == image.identity)
}

fn sites_in(plan: &Plan, binary: &Binary) -> Plan {
    let mut plan = plan.clone();
    plan.sites.retain(|site| is_in(site, binary));
    plan
}

/// A build-id would be quicker, but many programs have none.
fn hash_of(path: &Path) -> io::Result<u128> {
    let mut hasher = Xxh3::new();
    io::copy(&mut regular_file::open(path)?.0, &mut hasher).map(|_| hasher.digest128())
}
