//! Holding a container between its runtime's `create` and `start`, so that probes are there first.
//!
//! Every engine runs the runtime once for each of the two steps. So it is enough to hold each exec
//! of a runtime until bprobe has looked for new containers.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use super::machine::Machine;
use crate::sys::exec_gate::{ExecGate, Held};
use crate::sys::{is_withheld, regular_file, tasks};

/// No runtime waits longer, whatever becomes of bprobe.
const DEADLINE: Duration = Duration::from_secs(5);
const RUNTIMES: [&str; 4] = ["runc", "crun", "docker-runc", "crio-crun"];
const USUAL_FOLDERS: [&str; 11] = [
    "/bin",
    "/sbin",
    "/usr/bin",
    "/usr/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/libexec/crio",
    "/usr/lib/cri-o-runc/sbin",
    "/run/current-system/sw/bin",
    "/var/lib/rancher/k3s/data/current/bin",
    "/var/lib/rancher/rke2/bin",
];
/// How the names of the engines' processes begin. A bundled runtime lies beside their programs.
const ENGINES: [&str; 4] = ["containerd", "dockerd", "crio", "conmon"];

pub struct Gate(ExecGate);

impl Gate {
    /// Needs CAP_SYS_ADMIN, and Linux 5.0 with fanotify's permission events.
    pub fn open() -> io::Result<Self> {
        if is_withheld("fanotify") {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let machine = Machine::find().map_err(|it| io::Error::other(it.message().to_owned()))?;
        let mut folders = BTreeSet::from(USUAL_FOLDERS.map(PathBuf::from));
        folders.extend(tasks::processes().into_iter().filter_map(folder_of_engine));
        folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
        let paths = folders.iter().filter_map(|folder| folder.strip_prefix("/").ok());
        let paths = paths.flat_map(|folder| RUNTIMES.map(|name| folder.join(name)));
        let paths =
            Vec::from_iter(paths.flat_map(|path| CString::new(path.as_os_str().as_bytes())));
        ExecGate::open(regular_file::open_folder(&machine.root)?.into(), &paths, DEADLINE).map(Self)
    }

    /// Whether any runtime's binary was found.
    pub fn has_runtimes(&self) -> bool {
        !self.0.is_idle
    }

    /// The execs of runtimes that have begun since the last call. It never blocks, and gives `None`
    /// once the gate's process has been killed.
    pub fn arrivals(&self) -> Option<Vec<Held>> {
        self.0.arrivals()
    }
}

fn folder_of_engine(pid: u32) -> Option<PathBuf> {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
    ENGINES.iter().find(|engine| name.starts_with(**engine))?;
    fs::read_link(format!("/proc/{pid}/exe")).ok()?.parent().map(Path::to_owned)
}
