//! Builds what a run of the end-to-end cases needs: bprobe, the cases' program and their fixtures.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::{dist, guest, host, workspace};

/// What the tests build their fixtures with, and compare against.
pub const PACKAGES: &[&str] = &[
    "build-essential",
    "clang",
    "libc++-dev",
    "libc++abi-dev",
    "libjemalloc2",
    "libmimalloc2.0",
    "libtcmalloc-minimal4",
    "lld",
    "mold",
    "musl-tools",
    "openssl",
    "dwz",
    "g++-aarch64-linux-gnu",
    "golang-go",
    "iproute2",
    "systemtap-sdt-dev",
    "gdb",
    "libc6-dbg",
    "postgresql",
    "procps",
    "prometheus",
    "python3",
    "python3-yaml",
    "runc",
    "crun",
    "skopeo",
    "xz-utils",
];

/// Which cases a guest runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    /// Those that are marked for a guest of its architecture.
    Marked,
    All,
}

/// The end-to-end cases, ready to run.
pub struct Cases {
    pub program: PathBuf,
    pub bprobe: PathBuf,
    selection: Selection,
}

impl Cases {
    pub fn build(arch: Arch, selection: Selection) -> Result<Self> {
        host::install(PACKAGES)?;
        let bprobe = match (arch, selection) {
            (Arch::Arm64, Selection::Marked) => quick_bprobe(arch)?,
            // What is tested is what is shipped.
            _ => dist::build(arch)?.binary,
        };
        let cases = Self { program: workspace::build_cases(arch)?, bprobe, selection };
        cases.build_fixtures(arch)?;
        Ok(cases)
    }

    /// Compiling in an emulated guest would take minutes, so the host does it.
    fn build_fixtures(&self, arch: Arch) -> Result<()> {
        let mut builder = Command::new(workspace::build_cases(Arch::HOST)?);
        builder.args(["--build-fixtures", arch.name()]).envs(self.settings());
        if arch == Arch::Arm64 {
            builder.env("ARM64_ROOT", guest::root(arch)?);
        }
        ensure!(builder.status()?.success(), "the fixtures did not build");
        Ok(())
    }

    /// The variables that steer the cases: the user's own, and the selection.
    fn settings(&self) -> Vec<(String, String)> {
        let text = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let mut settings =
            Vec::from_iter(text.filter(|(name, _)| name.starts_with("BPROBE_TEST_")));
        if self.selection == Selection::All {
            settings.push(("BPROBE_TEST_CASES".to_owned(), "all".to_owned()));
        }
        settings
    }

    /// The command line that runs them in a guest.
    pub fn command(&self, settings: &[&str], filter: Option<&str>) -> Result<Vec<String>> {
        let mut command =
            vec!["env".to_owned(), format!("BPROBE={}", workspace::word(&self.bprobe)?)];
        command.extend(self.settings().iter().map(|(name, value)| format!("{name}={value}")));
        command.extend(settings.iter().map(|setting| format!("BPROBE_{setting}")));
        command.push(workspace::word(&self.program)?);
        command.extend(filter.map(str::to_owned));
        Ok(command)
    }
}

/// A static bprobe with less optimisation, since CI has no time for a second release build.
fn quick_bprobe(arch: Arch) -> Result<PathBuf> {
    let built = workspace::static_bprobe(arch, "quick")?;
    // A guest with a root of its own would not find a binary outside the target folder.
    let copy = workspace::built(&format!("{}/bprobe", arch.rust_target()))?;
    let sh = host::shell()?;
    xshell::cmd!(sh, "install -D {built} {copy}").quiet().run()?;
    Ok(copy)
}
