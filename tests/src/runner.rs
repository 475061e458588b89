//! Turns the declared cases into the trials that belong on this machine, and runs them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::{Once, PoisonError, RwLock};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::machine::Guest;
use crate::{Arch, Backend, Case, Feature, Fixture, Needs, Stage, Test, x86_or_arm64};

/// Every running case holds this; one that must be alone holds it for writing.
static KERNEL_IN_USE: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy)]
enum Selection {
    Host,
    /// In an x86 guest: the cases that are marked for it.
    Marked,
    /// In the arm64 guest: the main cases.
    Main,
    /// In a guest: every case.
    All,
}

/// Takes libtest's arguments, or `--build-fixtures amd64|arm64`.
pub fn main() -> ExitCode {
    let wants_all = env::var("BPROBE_TEST_CASES").as_deref() == Ok("all");
    if env::args().nth(1).as_deref() == Some("--build-fixtures") {
        let is_arm64 = env::args().nth(2).as_deref() == Some("arm64");
        build_fixtures(if is_arm64 { Arch::Arm64 } else { Arch::X86 }, wants_all);
        return ExitCode::SUCCESS;
    }
    let arguments = Arguments::from_args();
    let selection = match Guest::current() {
        None => Selection::Host,
        Some(_) if wants_all => Selection::All,
        Some(_) => x86_or_arm64(Selection::Marked, Selection::Main),
    };
    // Shared, so that the kernel is indexed once a boot.
    let cache = tempfile::tempdir().expect("a folder for bprobe's cache");
    let mut trials = Vec::new();
    let stage = match env::var("BPROBE_TEST_STAGE").as_deref() {
        Ok("last") => Stage::Last,
        Ok("soak") => Stage::Soak,
        _ => Stage::Usual,
    };
    for case in inventory::iter::<Case>.into_iter().filter(|case| case.needs.stage == stage) {
        for backend in runs(case.needs, selection) {
            trials.push(trial(case, backend, cache.path()));
        }
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn build_fixtures(arch: Arch, wants_all: bool) {
    let fixtures = if arch == Arch::Arm64 && !wants_all {
        let cases = inventory::iter::<Case>.into_iter();
        cases.filter_map(|case| case.needs.on_arm64).flatten().copied().collect()
    } else {
        Fixture::all(arch)
    };
    Fixture::build_ahead(&fixtures, arch);
}

/// The back end of each run that a case gets. The host's tracefs is never touched.
fn runs(needs: Needs, selection: Selection) -> Vec<Option<Backend>> {
    let mut runs: Vec<_> = needs.backends.iter().copied().map(Some).collect();
    if runs.is_empty() {
        runs.push(None);
    }
    runs.retain(|&backend| match selection {
        Selection::Host => needs.on_host && backend != Some(Backend::Tracefs),
        Selection::Marked => needs.in_guests,
        Selection::Main => {
            needs.on_arm64.is_some() && (needs.in_guests || backend != Some(Backend::Tracefs))
        }
        Selection::All => true,
    });
    runs
}

fn trial(case: &'static Case, backend: Option<Backend>, cache: &Path) -> Trial {
    let name = case.path.split_once("::").map_or(case.path, |(_crate, name)| name);
    let name = match backend {
        Some(backend) => format!("{name}::{}", backend.name()),
        None => name.to_owned(),
    };
    let cache = cache.to_owned();
    Trial::ignorable_test(name, move || run(case, backend, cache))
}

fn run(case: &Case, backend: Option<Backend>, cache: PathBuf) -> Result<Completion, Failed> {
    let needs = case.needs;
    let bpf = (backend == Some(Backend::Bpf)).then_some(&Feature::Bpf);
    let x86 = needs.x86_only.then_some(&Feature::X86);
    let mut features = needs.base_features.iter().chain(needs.more_features).chain(bpf).chain(x86);
    if let Some(&missing) = features.find(|feature| !feature.is_present()) {
        return match Guest::current().filter(|guest| guest.promises(missing)) {
            Some(guest) => Err(format!("guest {} should have {missing:?}", guest.kernel).into()),
            None => Ok(Completion::ignored_with(format!("needs {missing:?}"))),
        };
    }
    if needs.more_features.iter().any(|feature| matches!(feature, Feature::KernelDwarf)) {
        index_kernel(&cache);
    }
    let _alone = needs.alone.then(|| KERNEL_IN_USE.write().unwrap_or_else(PoisonError::into_inner));
    let _shared =
        (!needs.alone).then(|| KERNEL_IN_USE.read().unwrap_or_else(PoisonError::into_inner));
    (case.run)(&Test { backend, cache, scratch: tempfile::tempdir()? });
    Ok(Completion::Completed)
}

/// Indexing the kernel's DWARF can take minutes in a busy guest, which is longer than a case may wait.
/// So it is done first, once, and with only the guest's own time limit.
fn index_kernel(cache: &Path) {
    static INDEXED: Once = Once::new();
    INDEXED.call_once(|| {
        // A function needs the index of code, and a variable of another unit that of globals.
        let mut explain = Command::new(crate::run::binary());
        explain.args(["explain", "tcp_sendmsg", "runqueues.cpu"]);
        // If it fails, so do the cases, and they show why.
        let _ = explain.env("BPROBE_CACHE", cache).env_remove("DEBUGINFOD_URLS").output();
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ANYWHERE, KERNEL, USER, USER_AND_GUEST};

    const BPF: Option<Backend> = Some(Backend::Bpf);
    const TRACEFS: Option<Backend> = Some(Backend::Tracefs);

    #[test]
    fn the_host_gets_neither_kernel_probes_nor_tracefs() {
        assert_eq!(runs(KERNEL, Selection::Host), []);
        assert_eq!(runs(USER_AND_GUEST, Selection::Host), [BPF]);
        assert_eq!(runs(USER_AND_GUEST.only(Backend::Tracefs), Selection::Host), []);
        assert_eq!(runs(ANYWHERE, Selection::Host), [None]);
    }

    #[test]
    fn a_guest_gets_the_marked_cases_unless_asked_for_all() {
        assert_eq!(runs(USER, Selection::Marked), []);
        assert_eq!(runs(USER_AND_GUEST, Selection::Marked), [BPF, TRACEFS]);
        assert_eq!(runs(USER, Selection::All), [BPF, TRACEFS]);
    }

    #[test]
    fn the_arm64_guest_gets_the_main_cases_on_their_usual_back_ends() {
        assert_eq!(runs(KERNEL, Selection::Main), []);
        assert_eq!(runs(KERNEL.on_arm64(&[]), Selection::Main), [BPF, TRACEFS]);
        assert_eq!(runs(USER.on_arm64(&[]), Selection::Main), [BPF]);
    }
}
