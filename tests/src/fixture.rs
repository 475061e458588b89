//! The programs that the cases trace: built once from `fixtures/`, and kept under `target/fixtures`.

use std::fmt;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{in_target, quoted};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

/// Declares a program: `fixture!(NAME, "file name", "recipe")`. The recipe is a bash script that
/// runs in `fixtures/` and writes `"$OUT"`, so a variant is one more line with other flags.
#[macro_export]
macro_rules! fixture {
    ($constant:ident, $name:literal, $recipe:expr) => {
        pub const $constant: $crate::Fixture = $crate::Fixture::new($name, $recipe);
        $crate::inventory::submit!($constant);
    };
}

/// Displays as its quoted path, ready for a command line.
pub struct Fixture {
    name: &'static str,
    recipe: &'static str,
}

inventory::collect!(Fixture);

impl Fixture {
    pub const fn new(name: &'static str, recipe: &'static str) -> Self {
        Self { name, recipe }
    }

    pub(crate) fn build_all() {
        for fixture in inventory::iter::<Fixture> {
            fixture.path();
        }
    }

    /// The program, built first if need be.
    pub fn path(&self) -> PathBuf {
        let dir = in_target("fixtures").join(format!("{}-{:016x}", self.name, self.fingerprint()));
        let (program, done) = (dir.join(self.name), dir.join(".done"));
        if done.exists() {
            return program;
        }
        // Built in its final place, because debug info records the paths of split files.
        fs::create_dir_all(&dir).expect("a folder for the fixture");
        let lock = File::create(dir.join(".lock")).expect("a lock file");
        lock.lock().expect("the fixture's lock");
        if !done.exists() {
            let status = Command::new("bash")
                .args(["-euc", self.recipe])
                .env("OUT", &program)
                .current_dir(SOURCES)
                .status()
                .expect("bash");
            assert!(
                status.success(),
                "failed: {}\n`cargo xtask setup` installs the tools",
                self.recipe
            );
            File::create(done).expect("a marker file");
        }
        program
    }

    /// Covers the recipe, the sources that it names, and every header.
    fn fingerprint(&self) -> u64 {
        let mut sources: Vec<String> = fs::read_dir(SOURCES)
            .expect("the fixtures' sources")
            .map(|entry| entry.expect("a source").file_name().to_string_lossy().into_owned())
            .filter(|name| name.ends_with(".h") || self.recipe.contains(name))
            .collect();
        sources.sort();
        let mut hasher = DefaultHasher::new();
        (SOURCES, self.recipe).hash(&mut hasher);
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
