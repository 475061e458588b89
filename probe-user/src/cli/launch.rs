//! The way from options to a running trace, which `attach` and `run` share.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{ArgAction, Args};

use crate::backend::{self, Choice, Scope, Setup};
use crate::compile::Compiled;
use crate::debuginfo::binary::{Binary, Role};
use crate::debuginfo::types::Tag;
use crate::error::{Error, Result};
use crate::places::{ReturnProbes, TargetOptions, Targets, remapping};
use crate::progress::Progress;
use crate::session::{self, HeldCommand, Run, ScriptManner};
use crate::symbolize::Names;
use crate::sys::{cgroups, inputs, interrupt, limits, users};
use crate::values::{find_type, member_path};

#[derive(Args)]
pub(super) struct EngineOptions {
    /// `auto` takes BPF where the kernel allows it, and says so when it falls back
    #[arg(long, value_name = "BACKEND", default_value = "auto")]
    backend: Choice,
    #[command(flatten)]
    pub(super) returns: ReturnOptions,
    /// The room for events on their way out of the kernel, such as 64M
    #[arg(long, value_name = "SIZE", help_heading = "Limits", value_parser = parse_size)]
    buffer_size: Option<u64>,
    /// Show a verifier's log; twice, also the generated program's own log
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,
}

#[derive(Args)]
pub(super) struct ReturnOptions {
    /// How to catch the returns of a program's functions
    #[arg(long, value_name = "METHOD", default_value = "safe")]
    return_probes: ReturnProbes,
}

impl ReturnOptions {
    pub(super) fn targets(&self, options: &TargetOptions, command: &[OsString]) -> Result<Targets> {
        let mut targets = Targets::new(options.clone(), command)?;
        targets.return_probes = self.return_probes;
        Ok(targets)
    }
}

/// All of a trace but the way to its plan.
pub(super) struct Launch<'a> {
    pub(super) target: &'a TargetOptions,
    pub(super) scope: &'a ScopeOptions,
    pub(super) session: &'a session::Options,
    pub(super) engine: &'a EngineOptions,
    pub(super) command: &'a [OsString],
    pub(super) script: Option<ScriptManner>,
}

#[derive(Args)]
#[command(next_help_heading = "Scope")]
pub(super) struct ScopeOptions {
    /// Trace everyone, not only COMMAND and its descendants, or the process of -p
    #[arg(short, long)]
    all: bool,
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

fn parse_size(text: &str) -> Result<u64, String> {
    let size = parse_size::Config::new()
        .with_binary()
        .parse_size(text)
        .map_err(|cause| format!("{cause}; write a size such as 512K or 64M"))?;
    (1..=1 << 30)
        .contains(&size)
        .then_some(size)
        .ok_or_else(|| "the buffer can have up to 1G".to_owned())
}

fn parse_user(text: &str) -> Result<u32, String> {
    text.parse()
        .ok()
        .or_else(|| users::uid_of(text))
        .ok_or_else(|| "there is no such user in /etc/passwd; give the number".to_owned())
}

impl Launch<'_> {
    /// `compile` is also given COMMAND's pid.
    pub(super) fn run(
        self,
        compile: impl FnOnce(&Targets, Option<u32>) -> Result<Compiled>,
    ) -> Result<u8> {
        // COMMAND is forked first, while we are small and have the limits that we were given.
        let spawn =
            || HeldCommand::spawn(self.command, self.session.command_stdout_goes_to_stderr());
        let command = (!self.command.is_empty()).then(spawn).transpose()?;
        interrupt::listen()?;
        limits::make_room()?;
        let targets = self.engine.returns.targets(self.target, self.command)?;
        if targets.options.vmlinux.is_some() {
            require_running(targets.kernel()?.vmlinux)?;
        }
        backend::warm_up(self.engine.backend);
        let progress = Progress::waiting("finding the sites and their values");
        let Compiled { plan, sites, spots, max_keys } =
            compile(&targets, command.as_ref().map(HeldCommand::pid))?;
        spots
            .iter()
            .filter_map(|spot| spot.code.as_ref())
            .try_for_each(|code| require_running(code.binary))?;
        remapping::refuse_copied_code(&targets.process, &spots)?;
        self.look_for_command(&targets)?;

        let scope = Scope {
            pid: targets.process.id().filter(|_| !self.scope.all),
            command: command
                .as_ref()
                .map(HeldCommand::pid)
                .filter(|_| !self.scope.all && self.target.pid.is_none()),
            uid: self.scope.uid,
            comm: self.scope.comm.clone(),
            cgroup: self.scope.cgroup.as_deref().map(cgroup_folder).transpose()?,
        };
        let backend = backend::choose(self.engine.backend)?;
        let mut symbolizer = Names::new(&targets, &spots, &plan, &scope);
        let kernel_member = |record: &str, path: &str| kernel_member(&targets, record, path);
        let setup = Setup {
            plan: &plan,
            scope,
            buffer_size: self.engine.buffer_size,
            verbosity: self.engine.verbose,
            kernel_member: &kernel_member,
            kernel_variable: &|name| targets.kernel().ok()?.vmlinux.btf()?.variable_id(name),
            files_beside: &|probed| {
                let linked = targets.process.files_of_program(probed);
                targets
                    .process
                    .files()
                    .iter()
                    .chain(&linked)
                    .map(|it| it.reachable.clone())
                    .collect()
            },
        };
        drop(progress);
        let attach = || backend.attach(&setup);
        session::run(Run {
            plan: &plan,
            sites,
            options: self.session,
            command,
            watched_pid: targets.process.id(),
            max_keys,
            attach,
            symbolizer: &mut symbolizer,
            script: self.script,
        })
        .inspect(|status| remapping::explain_sigtrap(*status, &spots))
    }

    /// The file of `-o` is emptied before COMMAND starts, so a slip in either would destroy it.
    fn look_for_command(&self, targets: &Targets) -> Result<()> {
        let Some(name) = self.command.first() else { return Ok(()) };
        let is_at_stake = self.session.file().is_some_and(Path::is_file);
        match targets.process.command().and_then(|path| path.metadata().ok()) {
            Some(program) => inputs::note(&program),
            // Without PATH, the C library has folders of its own to search.
            None if is_at_stake && std::env::var_os("PATH").is_some() => {
                return Err(session::not_found(name));
            }
            None => {}
        }
        Ok(())
    }
}

pub(super) fn require_running(binary: &Binary) -> Result<()> {
    let is_other_build = match binary.role {
        Role::Kernel { is_running } => !is_running,
        Role::Module { is_loaded, .. } => {
            !is_loaded && Path::new("/sys/module").join(&binary.name).join("initstate").exists()
        }
        Role::User { .. } => false,
    };
    match binary.image.filter(|_| is_other_build) {
        Some(file) => Err(Error::request(format!(
            "{} is not the running {}: its build-id differs",
            file.path.display(),
            binary.name
        ))
        .hint("name the file of the build that runs; `bprobe explain` works on any")),
        None => Ok(()),
    }
}

fn cgroup_folder(path: &Path) -> Result<PathBuf> {
    cgroups::folder(path).ok_or_else(|| {
        Error::request(format!("{} is no cgroup of version 2", path.display()))
            .hint("/proc/PID/cgroup shows a process's, after `0::`")
    })
}

fn kernel_member(targets: &Targets, record: &str, path: &str) -> Option<u32> {
    let vmlinux = targets.kernel().ok()?.vmlinux;
    let from_btf = vmlinux.btf().and_then(|btf| btf.find_type(Some(Tag::Struct), record));
    let ty = from_btf.or_else(|| {
        // This may have to index the kernel's DWARF first.
        interrupt::allow_during(|| find_type(vmlinux, Some(Tag::Struct), record).ok()?)
    })?;
    (member_path(&ty, path.split('.')).ok()?.bit_offset / 8).try_into().ok()
}
