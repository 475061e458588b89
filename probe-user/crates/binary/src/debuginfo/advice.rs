//! Telling the user which package or command brings a binary's debug info.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustc_hash::FxHashMap;

use super::binary::{Binary, Role};
use super::kernel;

pub fn how_to_get_dwarf(binary: &Binary) -> String {
    let system = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let is = |name| system.lines().any(|line| line.starts_with("ID") && line.contains(name));
    let first_step = match &binary.role {
        Role::User { .. } => match debian_package(Path::new(&binary.name)) {
            Some(package) if package == "libc6" => "run `apt install libc6-dbg`".to_owned(),
            Some(package) => format!("run `apt install {package}-dbgsym` (from the debug archive)"),
            None if (is("fedora") || is("rhel")) && binary.name.starts_with("/usr/") => {
                format!("run `dnf debuginfo-install $(rpm -qf {})`", binary.name)
            }
            None if binary.is_go() => "build it without `-s` and `-w` in -ldflags".to_owned(),
            None => "build it with -g".to_owned(),
        },
        Role::Kernel { .. } | Role::Module { .. } => {
            let release = kernel::release();
            match () {
                () if is("ubuntu") => format!(
                    "run `apt install linux-image-{release}-dbgsym` (from the debug archive)"
                ),
                () if is("debian") => format!("run `apt install linux-image-{release}-dbg`"),
                () if is("fedora") || is("rhel") => {
                    format!("run `dnf debuginfo-install kernel-{release}`")
                }
                () => "name the kernel's debug file with -k".to_owned(),
            }
        }
    };
    format!("{first_step}, name a folder with --debug-dir, or set DEBUGINFOD_URLS")
}

/// The search reads the lists of all packages, and a script may miss many functions in one file.
fn debian_package(path: &Path) -> Option<String> {
    thread_local! {
        static KNOWN: RefCell<FxHashMap<PathBuf, Option<String>>> = RefCell::default();
    }
    KNOWN
        .with_borrow_mut(|known| known.entry(path.into()).or_insert_with(|| ask_dpkg(path)).clone())
}

fn ask_dpkg(path: &Path) -> Option<String> {
    // The package may list the file without the `/usr` that its real path has.
    let spellings =
        [path.to_owned(), Path::new("/").join(path.strip_prefix("/usr").unwrap_or(path))];
    let listed =
        Command::new("dpkg-query").arg("--search").arg("--").args(spellings).output().ok()?.stdout;
    Some(String::from_utf8_lossy(&listed).split_once(':')?.0.to_owned())
}
