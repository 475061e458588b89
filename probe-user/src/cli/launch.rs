//! The way from options to a running trace, which `attach` and `run` share.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{ArgAction, Args};
use probe_backend::{Choice, Chosen, Scope, Setup};
use probe_binary::debuginfo::binary::{Binary, Role};
use probe_binary::debuginfo::elf::Elf;
use probe_binary::types::Tag;
use probe_compiler::compile::Compiled;
use probe_compiler::moves::Mover;
use probe_compiler::places::{ReturnProbes, Targets, remapping};
use probe_compiler::values::{find_type, member_path};
use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_host::progress::Progress;
use probe_host::sys::uprobe_syscall::has_fast_nop;
use probe_host::sys::{cgroups, inputs, interrupt, is_withheld, limits, modules, users};

use super::options::{Choices, SessionArgs, TargetArgs, one_of};
use crate::session::{self, HeldCommand, Options, Paths, Run};
use crate::symbolize::LiveSymbolizer;

const BACKENDS: Choices<Choice> =
    &[("auto", "", Choice::Auto), ("bpf", "", Choice::Bpf), ("tracefs", "", Choice::Tracefs)];

const RETURN_PROBES: Choices<ReturnProbes> = &[
    ("safe", "With plain probes, which never change a return address", ReturnProbes::Safe),
    (
        "kernel",
        "With uretprobes, which are cheaper, and can crash a program that switches or unwinds its stack",
        ReturnProbes::Kernel,
    ),
];

#[derive(Args)]
struct EngineOptions {
    /// `auto` takes BPF where the kernel allows it, and says so when it falls back
    #[arg(long, value_name = "BACKEND", default_value = "auto", value_parser = one_of(BACKENDS))]
    backend: Choice,
    #[command(flatten)]
    returns: ReturnOptions,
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
    #[arg(long, value_name = "METHOD", default_value = "safe", value_parser = one_of(RETURN_PROBES))]
    return_probes: ReturnProbes,
}

impl ReturnOptions {
    pub(super) fn targets(&self, target: &TargetArgs, command: &[OsString]) -> Result<Targets> {
        let mut targets = target.open(command)?;
        targets.return_probes = self.return_probes;
        Ok(targets)
    }
}

// The options that `attach` and `run` share: all of a trace but the way to its plan.
#[derive(Args)]
pub(super) struct Launch {
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    scope: ScopeOptions,
    #[command(flatten, next_help_heading = "Run and output")]
    pub(super) session: SessionArgs,
    #[command(flatten)]
    engine: EngineOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Scope")]
struct ScopeOptions {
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
        .ok_or_else(|| "there is no such user; give the number".to_owned())
}

impl Launch {
    pub(super) fn targets(&self, command: &[OsString]) -> Result<Targets> {
        self.engine.returns.targets(&self.target, command)
    }

    /// Moves uprobes to cheaper instructions. That is for BPF, since tracefs can't fetch from every
    /// address that a moved handler computes.
    pub(super) fn move_probes<'a>(
        &self,
        compiled: &mut Compiled,
        targets: &'a Targets,
    ) -> Option<Mover<'a>> {
        let is_wanted = self.engine.backend != Choice::Tracefs && !is_withheld("emulation");
        is_wanted.then(|| Mover::start(compiled, targets, has_fast_nop))
    }

    /// `words` are COMMAND, if there is one. `compile` is also given its pid.
    pub(super) fn run(
        &self,
        words: &[OsString],
        options: &Options,
        compile: impl FnOnce(&Targets, Option<u32>) -> Result<Compiled>,
    ) -> Result<u8> {
        // COMMAND is forked first, while we are small and have the limits that we were given.
        let spawn =
            || HeldCommand::spawn(words, self.session.output.command_stdout_goes_to_stderr());
        let command = (!words.is_empty()).then(spawn).transpose()?;
        interrupt::listen()?;
        limits::make_room()?;
        let targets = self.targets(words)?;
        if targets.options.vmlinux.is_some() {
            require_running(targets.kernel()?.vmlinux)?;
        }
        probe_backend::warm_up(self.engine.backend);
        let progress = Progress::waiting("finding the sites and their values");
        let mut compiled = compile(&targets, command.as_ref().map(HeldCommand::pid))?;
        compiled.spots.iter().filter_map(|spot| spot.binary()).try_for_each(require_running)?;
        remapping::refuse_copied_code(&targets.process, &compiled.spots)?;
        self.look_for_command(words, &targets)?;

        let scope = Scope {
            pids: targets.process.id().filter(|_| !self.scope.all).map(|pid| [pid].into()),
            command: command
                .as_ref()
                .map(HeldCommand::pid)
                .filter(|_| !self.scope.all && self.target.pid.is_none()),
            uid: self.scope.uid,
            comm: self.scope.comm.clone(),
            cgroup: self.scope.cgroup.as_deref().map(cgroup_folder).transpose()?,
        };
        let backend = probe_backend::choose(self.engine.backend)?;
        let is_bpf = matches!(backend, Chosen::Bpf);
        let mover = is_bpf.then(|| self.move_probes(&mut compiled, &targets)).flatten();
        let Compiled { plan, sites, spots, max_keys, explorer } = compiled;
        let paths = explorer.map(|explorer| Paths { explorer, targets: &targets, mover });
        paths.iter().try_for_each(|paths| paths.check_length(backend))?;
        let mut symbolizer = LiveSymbolizer::new(&targets, &spots, &plan, &scope);
        let kernel_member = |record: &str, path: &str| kernel_member(&targets, record, path);
        let setup = Setup {
            plan: &plan,
            scope,
            buffer_size: self.engine.buffer_size,
            verbosity: self.engine.verbose,
            kernel_member: &kernel_member,
            kernel_variable: &|name| targets.kernel().ok()?.vmlinux.btf()?.variable_id(name),
            argument_words: &|name| targets.kernel().ok()?.vmlinux.btf()?.argument_words(name),
            code_beside: &|probed| code_beside(&targets, probed),
        };
        drop(progress);
        let open_backend = || backend.open(setup);
        session::run(Run {
            plan: &plan,
            sites,
            options,
            command,
            watched_pid: targets.process.id(),
            max_keys,
            open_backend,
            symbolizer: &mut symbolizer,
            paths,
        })
        .inspect(|status| {
            remapping::explain_sigtrap(*status, &spots).iter().for_each(notice::warn_about)
        })
    }

    /// The file of `-o` is emptied before COMMAND starts, so a slip in either would destroy it.
    fn look_for_command(&self, words: &[OsString], targets: &Targets) -> Result<()> {
        let Some(name) = words.first() else { return Ok(()) };
        let is_at_stake = self.session.output.file().is_some_and(Path::is_file);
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
        Role::Module { is_loaded, .. } => !is_loaded && modules::is_loaded(&binary.name),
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

fn code_beside(targets: &Targets, probed: &Path) -> Vec<&'static [u8]> {
    let linked = targets.process.files_of_program(probed);
    let others = targets.process.files().iter().chain(&linked).map(|file| &*file.reachable);
    let paths = BTreeSet::from_iter(others.chain([probed]));
    paths.into_iter().filter_map(|path| Some(Elf::open(path).ok()?.section_data(".text"))).collect()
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
