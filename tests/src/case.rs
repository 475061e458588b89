//! Declaring a case: where it runs, on which back ends, and what it is given.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Feature, Fixture, Process, Run, quoted, words};

/// Registers a function `fn(&Test)` as a case named `topic::function`.
#[macro_export]
macro_rules! case {
    ($function:ident, $needs:expr) => {
        $crate::inventory::submit! {
            $crate::Case {
                path: concat!(module_path!(), "::", stringify!($function)),
                needs: $needs,
                run: $function,
            }
        }
    };
}

pub struct Case {
    pub path: &'static str,
    pub needs: Needs,
    pub run: fn(&Test),
}

inventory::collect!(Case);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Bpf,
    Tracefs,
}

impl Backend {
    /// As the `start` record has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bpf => "bpf",
            Self::Tracefs => "tracefs",
        }
    }
}

/// Where a case runs, and what it needs there. Start from one of the constants.
#[derive(Clone, Copy)]
pub struct Needs {
    pub(crate) on_host: bool,
    pub(crate) in_guests: bool,
    /// The case runs once for each. With none, it runs once and leaves the choice to bprobe.
    pub(crate) backends: &'static [Backend],
    pub(crate) base_features: &'static [Feature],
    pub(crate) more_features: &'static [Feature],
    pub(crate) x86_only: bool,
    /// Marks a main case, and holds the fixtures that the host must cross-compile for it.
    pub(crate) on_arm64: Option<&'static [Fixture]>,
    pub(crate) alone: bool,
    pub(crate) stage: Stage,
}

/// Cases of different stages never share a run of the test program.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Usual,
    /// Changes the guest for good, so it runs after all else.
    Last,
    /// Takes too long for CI. `cargo xtask soak` runs it.
    Soak,
}

/// Attaches nothing, so it needs no root. Runs on the host.
pub const ANYWHERE: Needs = Needs {
    on_host: true,
    in_guests: false,
    backends: &[],
    base_features: &[],
    more_features: &[],
    x86_only: false,
    on_arm64: None,
    alone: false,
    stage: Stage::Usual,
};

/// Probes a fixture. Runs on the host, with BPF.
pub const USER: Needs = Needs {
    backends: &[Backend::Bpf, Backend::Tracefs],
    base_features: &[Feature::Root, Feature::Uprobes],
    ..ANYWHERE
};

/// Like [`USER`], and also runs in each guest on both back ends.
pub const USER_AND_GUEST: Needs = Needs { in_guests: true, ..USER };

/// Runs once in each guest, on no back end in particular.
pub const GUEST: Needs = Needs { on_host: false, in_guests: true, ..ANYWHERE };

/// Probes the kernel. Runs in each guest on both back ends.
pub const KERNEL: Needs =
    Needs { backends: USER.backends, base_features: &[Feature::Root, Feature::Kprobes], ..GUEST };

impl Needs {
    pub const fn only(self, backend: Backend) -> Self {
        let backends: &[Backend] = match backend {
            Backend::Bpf => &[Backend::Bpf],
            Backend::Tracefs => &[Backend::Tracefs],
        };
        Self { backends, ..self }
    }

    /// The case is skipped where one of these is missing.
    pub const fn with(self, features: &'static [Feature]) -> Self {
        Self { more_features: features, ..self }
    }

    /// The case holds x86 code or asserts x86 facts, so it needs [`Feature::X86`].
    pub const fn x86_only(self) -> Self {
        Self { x86_only: true, ..self }
    }

    /// A main case: CI also runs it in the arm64 guest, for which it builds only these fixtures.
    pub const fn on_arm64(self, fixtures: &'static [Fixture]) -> Self {
        Self { on_arm64: Some(fixtures), ..self }
    }

    pub const fn at(self, stage: Stage) -> Self {
        Self { stage, ..self }
    }

    /// No other case runs meanwhile: for tracing the whole system, or looking at tracefs.
    pub const fn alone(self) -> Self {
        Self { alone: true, ..self }
    }
}

/// One run of a case. Command lines are strings, split as a shell would.
pub struct Test {
    pub(crate) backend: Option<Backend>,
    pub(crate) cache: PathBuf,
    pub(crate) scratch: TempDir,
}

impl Test {
    pub fn backend(&self) -> Option<Backend> {
        self.backend
    }

    /// The cache that all cases share.
    pub fn cache(&self) -> &Path {
        &self.cache
    }

    /// `bprobe ARGUMENTS`, as given.
    pub fn bprobe(&self, arguments: &str) -> Run<'_> {
        Run::new(self, words(arguments))
    }

    /// `bprobe attach ARGUMENTS`, on this run's back end.
    pub fn attach(&self, arguments: &str) -> Run<'_> {
        self.bprobe(&format!("attach {arguments}")).on_test_backend()
    }

    /// `bprobe attach -x FIXTURE ARGUMENTS -- FIXTURE OPTIONS`.
    pub fn attach_to(&self, fixture: &Fixture, options: &str, arguments: &str) -> Run<'_> {
        self.attach(&format!("-x {fixture} {arguments}")).command(&format!("{fixture} {options}"))
    }

    /// Starts a program that bprobe knows nothing of.
    pub fn spawn(&self, command: &str) -> Process {
        Process::spawn(&words(command), &[], self.scratch.path())
    }

    /// Runs a program to its end, which must be a success, and returns its stdout.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.spawn(command).finish().expect_status(0).stdout
    }

    /// A file in this run's own folder, which is the current folder of all that it starts.
    pub fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// A copy that no other case runs, for probes with no scope. Returns its quoted path.
    pub fn copy(&self, fixture: &Fixture, name: impl AsRef<Path>) -> String {
        let copy = quoted(&self.scratch.path().join(name));
        // Written by this process, the file could be busy in another thread's fork.
        self.run(&format!("cp {fixture} {copy}"));
        copy
    }
}
