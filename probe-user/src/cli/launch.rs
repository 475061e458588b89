//! The way from options to a running trace, which `attach` and `run` share.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use clap::{ArgAction, Args};
use probe_backend::{Choice, Chosen, Scope, Setup};
use probe_binary::debuginfo::binary::{Binary, Role};
use probe_binary::debuginfo::elf::Elf;
use probe_binary::types::Tag;
use probe_common::arch::Arch;
use probe_common::plan::{Node, Plan, Stmt};
use probe_compiler::compile::{Compiled, Earlier};
use probe_compiler::moves::Mover;
use probe_compiler::places::{Process, ReturnProbes, Spot, Targets, remapping};
use probe_compiler::values::{find_type, member_path};
use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_host::progress::Progress;
use probe_host::sys::uprobe_syscall::has_fast_nop;
use probe_host::sys::{inputs, interrupt, is_withheld, limits, modules};

use super::options::{Choices, ScopeArgs, SessionArgs, TargetArgs, one_of};
use crate::following::{self, Containers, Files, Follower};
use crate::session::{self, HeldCommand, Listener, Options, Paths, Run};
use crate::symbolize::{LiveSymbolizer, Spots};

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
    pub(super) fn apply(&self, mut targets: Targets) -> Targets {
        targets.return_probes = self.return_probes;
        targets
    }
}

// The options that `attach` and `run` share: all of a trace but the way to its plan.
#[derive(Args)]
pub(super) struct Launch {
    #[command(flatten)]
    pub(super) target: TargetArgs,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten, next_help_heading = "Run and output")]
    pub(super) session: SessionArgs,
    #[command(flatten)]
    engine: EngineOptions,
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

impl Launch {
    pub(super) fn is_verbose(&self) -> bool {
        self.engine.verbose > 0
    }

    /// What a script's `#ifdef` can ask about the run.
    pub(super) fn defined_names(&self) -> Vec<&'static str> {
        let facts = [
            ("BPROBE_HAVE_BPF", probe_backend::expects_bpf(self.engine.backend)),
            ("BPROBE_HAVE_PROGRAM", self.target.binary.is_some()),
        ];
        facts.into_iter().filter_map(|(name, holds)| holds.then_some(name)).collect()
    }

    pub(super) fn targets(&self, command: &[OsString]) -> Result<Targets> {
        let containers = self.scope.containers().map(|it| it.at_start()).transpose()?;
        self.targets_as(containers.and_then(|all| Some(all.first()?.pid)), command)
    }

    /// With a container's pid, files are found in that container.
    fn targets_as(&self, container: Option<u32>, command: &[OsString]) -> Result<Targets> {
        Ok(self.engine.returns.apply(self.target.open_in(container, command)?))
    }

    /// Compiles for the files of COMMAND, of the first process or of the first container.
    fn compile_first(
        &self,
        words: &[OsString],
        containers: Option<&mut Containers>,
        listener: &mut Option<Listener<'_>>,
        compile: impl Fn(&Targets) -> Result<Compiled>,
    ) -> Result<(Targets, Compiled)> {
        let compile_as = |container| {
            let targets = self.targets_as(container, words)?;
            if targets.options.vmlinux.is_some() {
                require_running(targets.kernel()?.vmlinux)?;
            }
            let _progress = Progress::waiting("finding the sites and their values");
            let compiled = compile(&targets);
            Ok((targets, compiled))
        };
        match containers {
            Some(containers) => containers.compile_for_first(compile_as, || {
                listener.iter_mut().try_for_each(Listener::stand_by)
            }),
            None => compile_as(None).and_then(|(targets, compiled)| Ok((targets, compiled?))),
        }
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

    /// `words` are COMMAND, if there is one. `compile` is also given its pid, and runs again for
    /// each new build of a program.
    pub(super) fn run(
        &self,
        words: &[OsString],
        options: &Options,
        compile: impl Fn(&Targets, Option<u32>, Earlier) -> Result<Compiled>,
    ) -> Result<u8> {
        // COMMAND is forked first, while we are small and have the limits that we were given.
        let spawn =
            || HeldCommand::spawn(words, self.session.output.command_stdout_goes_to_stderr());
        let command = (!words.is_empty()).then(spawn).transpose()?;
        interrupt::listen()?;
        limits::make_room()?;
        let command_pid = command.as_ref().map(HeldCommand::pid);
        let processes = self.target.pid.iter().map(|pid| Process::new(Some(*pid), &[]));
        let processes: Vec<Process> = processes.collect::<Result<_>>()?;
        let pids = Vec::from_iter(BTreeSet::from_iter(processes.iter().filter_map(Process::id)));
        let scope = self.scope.scope(&pids, command_pid)?;
        let mut listener = options.metrics.as_ref().map(Listener::open).transpose()?;
        probe_backend::warm_up(self.engine.backend);
        let mut containers = self.scope.containers().map(Containers::new);
        let first = |targets: &Targets| compile(targets, command_pid, Earlier::default());
        let (targets, mut compiled) =
            self.compile_first(words, containers.as_mut(), &mut listener, first)?;
        let progress = Progress::waiting("finding the sites and their values");
        compiled.spots.iter().filter_map(|spot| spot.binary()).try_for_each(require_running)?;
        for process in [&targets.process].into_iter().chain(processes.iter().skip(1)) {
            remapping::refuse_copied_code(process, &compiled.spots)?;
        }
        refuse_unfollowed_watch(&compiled.spots, &scope)?;
        self.look_for_command(words, &targets)?;
        following::note_untraced_children(&scope);

        let backend = probe_backend::choose(self.engine.backend)?;
        let is_bpf = matches!(backend, Chosen::Bpf);
        if !is_bpf {
            refuse_signals(&compiled.plan)?;
        }
        let mover = is_bpf.then(|| self.move_probes(&mut compiled, &targets)).flatten();
        let Compiled { plan, sites, spots, max_keys, explorer } = compiled;
        let paths = explorer.map(|explorer| Paths { explorer, targets: &targets, mover });
        paths.iter().try_for_each(|paths| paths.check_length(backend))?;
        let (plan, all_spots) = (&*Box::leak(Box::new(plan)), Spots::default());
        all_spots.extend(spots.clone());
        let mut symbolizer = LiveSymbolizer::new(&targets, &all_spots, plan, &scope);
        let has_paths = paths.is_some();
        let compile_more = |earlier| {
            if has_paths {
                return Err(Error::request("--lines, --calls and --why keep to one file"));
            }
            let mut compiled = compile(&targets, command_pid, earlier)?;
            is_bpf.then(|| self.move_probes(&mut compiled, &targets));
            Ok(compiled)
        };
        let mut files = Files::new(plan, &targets, &all_spots, &compile_more);
        if containers.is_some() && !has_paths {
            files.expect_copies();
        }
        let others = processes.into_iter().skip(1).collect();
        let follower = Follower::new(files, &scope, others, containers);
        let kernel_member = |record: &str, path: &str| kernel_member(&targets, record, path);
        let setup = Setup {
            plan,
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
            plan,
            sites,
            options,
            command,
            listener,
            watched_pids: pids,
            max_keys,
            open_backend,
            symbolizer: &mut symbolizer,
            paths,
            follower: Some(follower),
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

fn refuse_signals(plan: &Plan) -> Result<()> {
    let signals = |node: Node<'_>| matches!(node, Node::Stmt(Stmt::Signal { .. }));
    if plan.handlers.iter().any(|handler| handler.any(signals)) {
        return Err(Error::request(
            "signal() needs BPF, since with tracefs a probe runs after its hit",
        )
        .hint(r#"for a signal that may come late, write system("kill -USR1 %d", pid)"#));
    }
    Ok(())
}

/// A program's watchpoint is set in each process, and only COMMAND's descendants are given one.
fn refuse_unfollowed_watch(spots: &[Spot], scope: &Scope) -> Result<()> {
    let is_watch = |spot: &Spot| spot.watched().is_some() && spot.is_in_user_space();
    if spots.iter().any(is_watch) && (scope.children || scope.containers.is_some()) {
        return Err(Error::request("a program's `watch:` can't follow children or containers")
            .hint("name each process with -p PID,PID"));
    }
    Ok(())
}

pub(super) fn require_running(binary: &Binary) -> Result<()> {
    if binary.arch() != Arch::HOST {
        return Err(Error::request(format!(
            "{} is for {}, and this machine is {}",
            binary.name,
            binary.arch(),
            Arch::HOST
        ))
        .hint(
            "trace it on a machine of its own kind; `explain`, `vars` and `lines` read it on any",
        ));
    }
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
