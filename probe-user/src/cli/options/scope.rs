//! The options that say whose hits count.

use std::path::{Path, PathBuf};

use probe_backend::Scope;
use probe_host::error::{Error, Result};
use probe_host::sys::{cgroups, users};

use crate::following::Selection;

#[derive(clap::Args)]
#[command(next_help_heading = "Scope")]
pub(in crate::cli) struct ScopeArgs {
    /// Trace everyone, not only COMMAND and its descendants, or the processes of -p
    #[arg(short, long)]
    all: bool,
    /// Also the descendants of the processes of -p, present and future
    #[arg(long, conflicts_with_all = ["all", "container", "pod"])]
    children: bool,
    /// Only these containers, also when they start again; -x then names a file as they see it
    #[arg(long, value_name = "NAME|ID", value_delimiter = ',', conflicts_with_all = ["all", "pid"])]
    container: Vec<String>,
    /// Only the containers of these pods, also of those that start later
    #[arg(long, value_name = "[NAMESPACE/]GLOB", value_delimiter = ',', conflicts_with_all = ["all", "pid"])]
    pod: Vec<String>,
    /// Only this user, by name or number
    #[arg(long, value_name = "USER", value_parser = parse_user)]
    uid: Option<u32>,
    /// Only the tasks of this name
    #[arg(long, value_name = "NAME")]
    comm: Option<String>,
    /// Only this cgroup and those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
}

impl ScopeArgs {
    pub(in crate::cli) fn containers(&self) -> Option<Selection> {
        Selection::new(&self.container, &self.pod)
    }

    /// COMMAND narrows the scope only if no pid and no container does. The containers join later.
    pub(in crate::cli) fn scope(&self, pids: &[u32], command: Option<u32>) -> Result<Scope> {
        if self.children && pids.is_empty() && command.is_none() {
            return Err(Error::request("--children needs a process").hint("name it with -p PID"));
        }
        let containers = self.containers().map(|_| [].into());
        let has_pids = !pids.is_empty() && !self.all;
        Ok(Scope {
            pids: has_pids.then(|| pids.iter().copied().collect()),
            children: self.children && has_pids,
            command: command.filter(|_| !self.all && !has_pids && containers.is_none()),
            uid: self.uid,
            comm: self.comm.clone(),
            cgroup: self.cgroup.as_deref().map(cgroup_folder).transpose()?,
            containers,
        })
    }
}

fn parse_user(text: &str) -> Result<u32, String> {
    text.parse()
        .ok()
        .or_else(|| users::uid_of(text))
        .ok_or_else(|| "there is no such user; give the number".to_owned())
}

fn cgroup_folder(path: &Path) -> Result<PathBuf> {
    cgroups::folder(path).ok_or_else(|| {
        Error::request(format!("{} is no cgroup of version 2", path.display()))
            .hint("/proc/PID/cgroup shows a process's, after `0::`")
    })
}
