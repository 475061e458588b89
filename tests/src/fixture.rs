//! The programs that the cases trace: built once from `fixtures/`, and kept under `target/fixtures`.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{fmt, iter, panic, thread};

use crate::{ARCH, Arch, in_target, quoted};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

/// Declares a program: `fixture!(NAME, "file name", "recipe")`. The recipe is a bash script that
/// runs in `fixtures/` and writes `"$OUT"`, so a variant is one more line with other flags.
/// With an [`Arch`] as the last argument, the program is only ever built for that architecture.
#[macro_export]
macro_rules! fixture {
    ($constant:ident, $name:literal, $recipe:expr $(, $arch:expr)?) => {
        pub const $constant: $crate::Fixture =
            $crate::Fixture::new($name, $recipe)$(.only_for($arch))?;
        $crate::inventory::submit!($constant);
    };
}

/// Displays as its quoted path, ready for a command line.
#[derive(Clone, Copy)]
pub struct Fixture {
    name: &'static str,
    recipe: &'static str,
    only_for: Option<Arch>,
}

inventory::collect!(Fixture);

/// Fixtures whose recipes are worked out at run time. The host builds them for the arm64 guest.
pub struct GeneratedFixtures(pub fn() -> Vec<Fixture>);

inventory::collect!(GeneratedFixtures);

impl Fixture {
    pub const fn new(name: &'static str, recipe: &'static str) -> Self {
        Self { name, recipe, only_for: None }
    }

    pub const fn only_for(self, arch: Arch) -> Self {
        Self { only_for: Some(arch), ..self }
    }

    /// All that the cases can ask for on this architecture.
    pub(crate) fn all(arch: Arch) -> Vec<Self> {
        let mut all = Vec::from_iter(inventory::iter::<Self>.into_iter().copied());
        if arch == Arch::Arm64 {
            all.retain(|fixture| fixture.only_for != Some(Arch::X86));
            all.extend(inventory::iter::<GeneratedFixtures>.into_iter().flat_map(|set| set.0()));
        }
        all
    }

    /// Builds these for an architecture, on all cores.
    pub(crate) fn build_ahead(fixtures: &[Self], arch: Arch) {
        let waiting = Mutex::new(fixtures.iter());
        let next = || waiting.lock().expect("the list of fixtures").next();
        // One that fails doesn't keep the others from showing their errors.
        let builds = |fixture: &Self| panic::catch_unwind(|| fixture.build(arch)).is_ok();
        let work = || {
            let failures = iter::from_fn(next).filter(|fixture| !builds(fixture)).count();
            assert!(failures == 0, "{failures} fixtures did not build");
        };
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
                scope.spawn(work);
            }
        });
    }

    /// The program, built first if need be.
    pub fn path(&self) -> PathBuf {
        self.build(ARCH)
    }

    fn build(&self, arch: Arch) -> PathBuf {
        let script = match self.only_for.unwrap_or(arch) {
            Arch::X86 => self.recipe.to_owned(),
            Arch::Arm64 => [include_str!("for_arm64.sh"), self.recipe].concat(),
        };
        let folder = format!("{}-{:016x}", self.name, self.fingerprint(&script));
        let dir = in_target("fixtures").join(folder);
        let (program, done) = (dir.join(self.name), dir.join(".done"));
        if done.exists() {
            return program;
        }
        assert!(
            ARCH == Arch::X86,
            "the host has not built `{:.500}`; name it in the case's `on_arm64`, or mark the case \
             `x86_only` if the fixture is",
            self.recipe
        );
        // Built in its final place, because debug info records the paths of split files.
        fs::create_dir_all(&dir).expect("a folder for the fixture");
        let lock = File::create(dir.join(".lock")).expect("a lock file");
        lock.lock().expect("the fixture's lock");
        if !done.exists() {
            // A generated recipe can be too long for a command line.
            fs::write(dir.join(".recipe"), script).expect("the recipe's file");
            let status = Command::new("bash")
                .arg("-eu")
                .arg(dir.join(".recipe"))
                .env("OUT", &program)
                .current_dir(SOURCES)
                .status()
                .expect("bash");
            assert!(
                status.success(),
                "failed: {:.500}\n`cargo xtask setup` installs the tools",
                self.recipe
            );
            File::create(done).expect("a marker file");
        }
        program
    }

    /// Covers the script, the sources that it names, and every header.
    fn fingerprint(&self, script: &str) -> u64 {
        let mut sources: Vec<String> = fs::read_dir(SOURCES)
            .expect("the fixtures' sources")
            .map(|entry| entry.expect("a source").file_name().to_string_lossy().into_owned())
            .filter(|name| name.ends_with(".h") || self.recipe.contains(name))
            .collect();
        sources.sort();
        let mut hasher = DefaultHasher::new();
        (SOURCES, script).hash(&mut hasher);
        for name in sources {
            let source = Path::new(SOURCES).join(name);
            fs::read(&source).expect("a source file").hash(&mut hasher);
            // bprobe distrusts a source that is newer than its program, even an unchanged one.
            source.metadata().and_then(|it| it.modified()).ok().hash(&mut hasher);
        }
        hasher.finish()
    }
}

impl fmt::Display for Fixture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quoted(&self.path()))
    }
}
