//! The files of COMMAND or the `-p` process, as it sees them.

use probe_host::notice::NoticeSink;
use std::cell::OnceCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use probe_binary::debuginfo::elf::Elf;
use probe_host::containers::Command;
use probe_host::error::{Error, Result};
use probe_host::sys::maps;

use super::file_view::{FoundFile, identity};
use super::invocation::{self, Context, Invocation};
use super::loader::{self, Loader};

pub struct Process {
    pid: Option<u32>,
    command: Option<PathBuf>,
    invocations: Vec<Invocation>,
    /// That of the `-p` process, or else ours.
    context: Context,
    files: OnceCell<Vec<FoundFile>>,
    worker: OnceCell<Option<PathBuf>>,
}

impl Process {
    pub fn new(pid: Option<u32>, command: &[OsString]) -> Result<Self> {
        let missing = |pid| {
            Error::request(format!("there is no process {pid}"))
                .hint("`pgrep -a NAME` finds a process's id")
        };
        let pid = pid.map(|task| process_of(task).ok_or_else(|| missing(task))).transpose()?;
        let program = |name: &OsString| Some(Context::ours().find_program(Path::new(name))?.path);
        Ok(Self {
            pid,
            command: command.first().and_then(program),
            // With `-p`, COMMAND is not traced.
            invocations: if pid.is_none() { invocation::of_command(command) } else { Vec::new() },
            context: pid.map_or_else(Context::ours, Context::of_process),
            files: OnceCell::new(),
            worker: OnceCell::new(),
        })
    }

    /// A container's first process, which is yet to exec this command.
    pub fn about_to_run(self, command: &Command) -> Self {
        Self { invocations: invocation::of_container(command, self.context.view.clone()), ..self }
    }

    pub fn id(&self) -> Option<u32> {
        self.pid
    }

    pub fn command(&self) -> Option<&Path> {
        self.command.as_deref()
    }

    pub(super) fn invocations(&self) -> &[Invocation] {
        &self.invocations
    }

    /// Whether the `-p` process, or a program of COMMAND, has this word among its arguments.
    pub(super) fn has_argument(&self, word: &str) -> bool {
        let listed =
            self.pid.and_then(|pid| std::fs::read(maps::proc_folder(pid).join("cmdline")).ok());
        listed.unwrap_or_default().split(|byte| *byte == 0).any(|own| own == word.as_bytes())
            || self.invocations.iter().flat_map(|it| &it.arguments).any(|own| own == word)
    }

    pub fn program(&self) -> Option<PathBuf> {
        self.pid
            .and_then(|pid| maps::proc_folder(pid).join("exe").read_link().ok())
            .map(|path| maps::without_deleted_mark(path.as_os_str().as_encoded_bytes()))
            .or_else(|| Some(self.invocations.first()?.program.path.clone()))
    }

    /// Like [`Self::program`], but it looks past wrappers such as `env` and `timeout`, and stays the
    /// same once the process has ended.
    pub fn worker(&self) -> Option<&Path> {
        let worker = self.invocations.iter().find(|it| !it.is_wrapper);
        let find = || worker.map(|it| it.program.path.clone()).or_else(|| self.program());
        self.worker.get_or_init(find).as_deref()
    }

    /// The programs and their libraries: those that are loaded, or will be when COMMAND starts.
    pub fn files(&self) -> &[FoundFile] {
        self.files.get_or_init(|| {
            let mut files = Vec::from_iter(self.invocations.iter().flat_map(Invocation::files));
            if let Some(pid) = self.pid {
                // A program that has copied all its code still maps the rest of its file.
                let program = self.program();
                let mappings = maps::all(pid).into_iter().filter(|(mapping, is_code)| {
                    mapping.path.is_absolute() && *is_code
                        || Some(&mapping.path) == program.as_ref()
                });
                let mut mappings = Vec::from_iter(mappings.map(|(mapping, _)| mapping));
                mappings.dedup_by(|a, b| a.path == b.path);
                files.extend(mappings.iter().map(|mapping| FoundFile::mapped(pid, mapping)));
            }
            without_repeats(files)
        })
    }

    /// The files of the processes that run a program: ours if it is that program, else those it needs.
    pub fn files_of_program(&self, program: &Path) -> Vec<FoundFile> {
        let is_ours = self.files().iter().any(|file| file.reachable == program);
        let alone = || invocation::of_command(&[program.into()]);
        if is_ours {
            self.files().to_vec()
        } else {
            alone().iter().flat_map(Invocation::files).collect()
        }
    }

    /// The file that `-x` names.
    pub fn find(&self, name: &str, notices: NoticeSink) -> Result<FoundFile> {
        let typed = Path::new(name);
        if name.contains('/') {
            return self.find_path(typed);
        }
        if let Some(file) =
            self.find_loaded(name, notices).or_else(|| self.context.find_program(typed))
        {
            return Ok(file);
        }
        if typed.is_file() {
            return self.find_path(typed);
        }
        self.find_library(name, notices).ok_or_else(|| {
            let place = if self.context.view.root.is_some() { " of the container" } else { "" };
            Error::request(format!(
                "no program or library `{name}` is on PATH or in the library folders{place}"
            ))
            .hint("give its path")
        })
    }

    fn find_path(&self, typed: &Path) -> Result<FoundFile> {
        let (view, ours) = (&self.context.view, FoundFile::local(typed));
        // A path through /proc says by itself whose file it means.
        let is_through_proc = typed.starts_with("/proc");
        let inside = (typed.is_absolute() && !is_through_proc).then(|| view.find(typed)).flatten();
        let mapped = |test: &dyn Fn(&FoundFile) -> bool| {
            self.pid.and_then(|_| self.files().iter().find(|file| test(file)).cloned())
        };
        let path = &inside.as_ref().unwrap_or(&ours).path;
        let absolute = std::path::absolute(typed).unwrap_or_default();
        if let Some(file) = mapped(&|file| file.path == *path || file.path == absolute).or(inside) {
            return Ok(file);
        }
        if view.root.is_none() || is_through_proc {
            return Ok(ours);
        }
        // Our own file is used only to identify the same one in the container.
        let build_id = |file: &FoundFile| Elf::open(&file.reachable).ok()?.build_id();
        let (own_identity, own_build) = (identity(&ours.reachable), build_id(&ours));
        let is_same = |file: &FoundFile| {
            own_identity.is_some() && identity(&file.reachable) == own_identity
                || own_build.is_some() && build_id(file) == own_build
        };
        let unloaded = || view.find(&absolute).filter(is_same);
        mapped(&is_same).or_else(unloaded).ok_or_else(|| {
            Error::request(format!("the process sees no {} in its container", typed.display()))
                .hint("give the path that the file has there, or its name alone")
        })
    }

    /// Among the files that the process has, or starts with.
    fn find_loaded(&self, name: &str, notices: NoticeSink) -> Option<FoundFile> {
        let has_name = |path: &Path| path.ends_with(name) || is_library_named(path, name);
        let is_wanted = |file: &FoundFile| {
            let soname = || Elf::open(&file.reachable).ok()?.needs().soname;
            has_name(&file.path)
                || loader::is_musl(&file.path) && has_name(Path::new("libc.so"))
                || soname().is_some_and(|soname| has_name(Path::new(soname)))
        };
        let workers = self.invocations.iter().filter(|it| !it.is_wrapper);
        let mut files = match self.pid {
            Some(_) => self.files().to_vec(),
            None => without_repeats(workers.flat_map(Invocation::files).collect()),
        };
        files.retain(is_wanted);
        if let [first, second, ..] = &files[..] {
            notices.note(format!(
                "`{name}` is taken to mean {}; to probe {}, give its path",
                first.path.display(),
                second.path.display()
            ));
        }
        let wrapper = || self.invocations.iter().find(|it| has_name(&it.program.path));
        files.into_iter().next().or_else(|| Some(wrapper()?.program.clone()))
    }

    /// A library that the program may load later, or its children at their start.
    fn find_library(&self, name: &str, notices: NoticeSink) -> Option<FoundFile> {
        let path = self.program();
        let (program, context) = match self.invocations.first() {
            Some(invocation) => (Some(&invocation.program), &invocation.context),
            None => (self.files().iter().find(|it| Some(&it.path) == path.as_ref()), &self.context),
        };
        let loader = Loader::of(program, context);
        let found = loader.find(|path| is_library_named(path, name))?;
        if let Some(program) = program.filter(|_| loader.is_static) {
            notices.warn(format!(
                "{0} is linked statically, so its own calls don't reach {1}; for those, use `-x {0}`",
                program.path.display(),
                found.path.display()
            ));
        }
        Some(found)
    }
}

fn without_repeats(mut files: Vec<FoundFile>) -> Vec<FoundFile> {
    let mut seen = rustc_hash::FxHashSet::default();
    files.retain(|file| seen.insert(file.reachable.clone()));
    files
}

/// The id of the process that a thread belongs to.
fn process_of(task: u32) -> Option<u32> {
    probe_host::sys::status::number_of(task, "Tgid:")
}

/// `libc`, `c` and `libc.so` all name `libc.so.6` and `libc-2.31.so`.
fn is_library_named(path: &Path, name: &str) -> bool {
    let file = path.file_name().and_then(|file| file.to_str()).unwrap_or_default();
    let is_version = |rest: &str| {
        matches!(rest.as_bytes(), [] | [b'.', b's', b'o', ..] | [b'-' | b'.', b'0'..=b'9', ..])
    };
    file.contains(".so")
        && [Some(file), file.strip_prefix("lib")]
            .into_iter()
            .flatten()
            .any(|file| file.strip_prefix(name).is_some_and(is_version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_go_by_short_names() {
        for (file, name) in [
            ("libc.so.6", "libc"),
            ("libc.so.6", "c"),
            ("libc-2.31.so", "libc"),
            ("libstdc++.so.6.0.30", "libstdc++.so.6"),
        ] {
            assert!(is_library_named(Path::new(file), name), "{file} {name}");
        }
        for (file, name) in
            [("libcap.so.2", "libc"), ("libc-client.so.1", "libc"), ("libc.a", "libc")]
        {
            assert!(!is_library_named(Path::new(file), name), "{file} {name}");
        }
    }
}
