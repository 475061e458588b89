//! Which programs COMMAND runs, behind scripts and wrappers such as `env` and `timeout`.
//! It is worked out from the words alone: nothing is run.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use probe_host::containers::Command;
use probe_host::sys::maps;

use super::file_view::{FileView, FoundFile};
use super::loader::Loader;
use crate::lang::lexer::is_word;

/// This limit ends a cycle of scripts that name one another as interpreters.
const MAX_DEPTH: u8 = 12;
/// The kernel reads this much of a script's first line.
const SHEBANG_SIZE: u64 = 256;
/// Where `execvp` looks without PATH.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Programs that run the rest of their arguments: the name, the options that take the next word
/// as their value, and how many operands come before the command.
const WRAPPERS: [(&str, &str, usize); 18] = [
    ("chroot", "--userspec --groups", 1),
    ("chrt", "-T -P -D --sched-runtime --sched-period --sched-deadline", 1),
    ("env", "-u -C -S -a --unset --chdir --split-string --argv0", 0),
    ("flock", "-w -E --timeout --conflict-exit-code", 1),
    ("ionice", "-c -n --class --classdata", 0),
    ("nice", "-n --adjustment", 0),
    ("nohup", "", 0),
    ("numactl", "-C -N -m -i -p --physcpubind --cpunodebind --membind --interleave", 0),
    ("prlimit", "", 0),
    ("setpriv", "--reuid --regid --groups --inh-caps --ambient-caps --bounding-set", 0),
    ("setsid", "", 0),
    ("stdbuf", "-i -o -e --input --output --error", 0),
    ("sudo", "-u -g -D -p -C --user --group --chdir", 0),
    ("taskset", "", 1),
    ("time", "-f -o --format --output", 0),
    ("timeout", "-k -s --kill-after --signal", 1),
    ("unshare", "-S -G --setuid --setgid --propagation --map-user --map-group", 0),
    ("xargs", "-n -P -I -L -d -a -s -E", 0),
];
const LOADER_OPTIONS: &str = "--library-path --preload --argv0 --audit --inhibit-rpath \
                              --glibc-hwcaps-prepend --glibc-hwcaps-mask";
const SHELLS: [&str; 6] = ["sh", "ash", "dash", "bash", "ksh", "zsh"];

/// What decides which files a process gets.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) view: FileView,
    environment: BTreeMap<String, String>,
    /// The loader, if it is run by name in place of the program's own.
    pub(super) loader: Option<PathBuf>,
}

pub(super) struct Invocation {
    pub(super) program: FoundFile,
    pub(super) arguments: Vec<String>,
    pub(super) context: Context,
    /// It only starts others of the list.
    pub(super) is_wrapper: bool,
    libraries: OnceCell<Vec<FoundFile>>,
}

impl Invocation {
    pub(super) fn libraries(&self) -> &[FoundFile] {
        self.libraries.get_or_init(|| Loader::of(Some(&self.program), &self.context).libraries())
    }

    pub(super) fn files(&self) -> impl Iterator<Item = FoundFile> {
        [&self.program].into_iter().chain(self.libraries()).cloned()
    }
}

impl Context {
    pub(super) fn ours() -> Self {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self { view: FileView::default(), environment: environment.collect(), loader: None }
    }

    pub(super) fn of_process(pid: u32) -> Self {
        let mut context =
            Self { view: FileView::of_process(pid), environment: BTreeMap::new(), loader: None };
        let listed = std::fs::read(maps::proc_folder(pid).join("environ")).unwrap_or_default();
        String::from_utf8_lossy(&listed).split('\0').for_each(|entry| _ = context.assign(entry));
        context
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    /// Finds a program as `execvp` does.
    pub(super) fn find_program(&self, name: &Path) -> Option<FoundFile> {
        if name.as_os_str().as_encoded_bytes().contains(&b'/') {
            return self.view.find(name);
        }
        let is_program = |file: &FoundFile| {
            file.reachable.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0)
        };
        let folders = self.variable("PATH").unwrap_or(DEFAULT_PATH).split(':').map(Path::new);
        folders.filter_map(|folder| self.view.find(&folder.join(name))).find(is_program)
    }

    /// Takes a word of the form `NAME=VALUE`, and tells whether it was one.
    fn assign(&mut self, word: &str) -> bool {
        let assignment = word.split_once('=').filter(|(name, _)| name.chars().all(is_word));
        self.environment.extend(assignment.map(|(name, value)| (name.into(), value.into())));
        assignment.is_some()
    }
}

/// The programs that do the work, in their order, and then the wrappers around them.
pub(super) fn of_command(command: &[OsString]) -> Vec<Invocation> {
    let Some((name, arguments)) = command.split_first() else { return Vec::new() };
    let arguments = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    starting_with(Path::new(name), arguments, Context::ours())
}

/// The same for a container that has the files of `view`.
pub(super) fn of_container(command: &Command, mut view: FileView) -> Vec<Invocation> {
    let Some((name, arguments)) = command.args.split_first() else { return Vec::new() };
    view.current_folder.clone_from(&command.cwd);
    let mut context = Context { view, environment: BTreeMap::new(), loader: None };
    command.env.iter().for_each(|entry| _ = context.assign(entry));
    starting_with(Path::new(name), arguments.to_vec(), context)
}

fn starting_with(name: &Path, arguments: Vec<String>, context: Context) -> Vec<Invocation> {
    let mut all = Vec::new();
    follow(name, arguments, context, 0, &mut all);
    all.sort_by_key(|invocation| invocation.is_wrapper);
    all
}

fn follow(name: &Path, words: Vec<String>, context: Context, depth: u8, all: &mut Vec<Invocation>) {
    let Some(program) = context.find_program(name).filter(|_| depth < MAX_DEPTH) else { return };
    if let Some((interpreter, mut arguments)) = shebang(&program, &context) {
        arguments.push(program.path.to_string_lossy().into_owned());
        arguments.extend(words);
        return follow(&interpreter, arguments, context, depth + 1, all);
    }
    // A multi-call program such as busybox goes by the name that it is called by.
    let inner = match name.file_name().and_then(|name| name.to_str()).unwrap_or_default() {
        name if SHELLS.contains(&name) => shell_commands(&words, context.clone()),
        name => Vec::from_iter(wrapped_command(name, &program, &words, context.clone())),
    };
    let known = all.len();
    for (mut words, mut context) in inner.into_iter().filter(|(words, _)| !words.is_empty()) {
        let assignments = words.iter().take_while(|word| context.assign(word)).count();
        let mut rest = words.drain(assignments..).skip_while(|word| word == "exec");
        if let Some(name) = rest.next() {
            follow(Path::new(&name), rest.collect(), context, depth + 1, all);
        }
    }
    let (is_wrapper, libraries) = (all.len() > known, OnceCell::new());
    all.push(Invocation { program, arguments: words, context, is_wrapper, libraries });
}

/// A script's interpreter and its argument. The kernel passes the rest of the line as one word.
fn shebang(script: &FoundFile, context: &Context) -> Option<(PathBuf, Vec<String>)> {
    let start = context.view.read(&script.path, SHEBANG_SIZE)?;
    let text = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    let line = text.lines().next()?.trim();
    let (interpreter, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let argument = Some(argument.trim().to_owned()).filter(|argument| !argument.is_empty());
    Some((Path::new(".").join(interpreter), Vec::from_iter(argument)))
}

/// The simple commands of `sh -c TEXT`. Those that need the shell's expansions are not found.
fn shell_commands(words: &[String], mut context: Context) -> Vec<(Vec<String>, Context)> {
    let mut options = words.iter().take_while(|word| word.starts_with('-'));
    let at = options.position(|word| !word.starts_with("--") && word.contains('c'));
    let text = at.and_then(|at| words.get(at + 1)).map_or("", String::as_str);
    let mut commands = Vec::new();
    let mut quote = None;
    let ends_command = |c: char| {
        match quote {
            Some(open) => quote = quote.filter(|_| c != open),
            None => quote = Some(c).filter(|c| "'\"".contains(*c)),
        }
        quote.is_none() && ";&|()\n".contains(c)
    };
    for words in text.split(ends_command).filter_map(shlex::split) {
        match words.split_first().map(|(first, rest)| (first.as_str(), rest)) {
            Some(("cd", [folder])) => context.view.current_folder.push(folder),
            Some(("export", rest)) => rest.iter().for_each(|word| _ = context.assign(word)),
            // The shell runs these itself, although there are programs of the same names.
            Some(("echo" | "printf" | "test" | "[" | "true" | "false" | "kill", _)) => {}
            _ => commands.push((words, context.clone())),
        }
    }
    commands
}

/// The command that a wrapper runs, and what the wrapper has changed by then.
fn wrapped_command(
    name: &str,
    program: &FoundFile,
    words: &[String],
    mut context: Context,
) -> Option<(Vec<String>, Context)> {
    let is_loader = ["ld-linux", "ld-musl", "ld.so"].iter().any(|start| name.starts_with(start));
    let loader = is_loader.then_some((name, LOADER_OPTIONS, 0));
    let (_, with_value, operands) = WRAPPERS.into_iter().find(|it| it.0 == name).or(loader)?;
    context.loader = is_loader.then(|| program.path.clone());
    if name == "sudo" {
        context.environment.retain(|name, _| !name.starts_with("LD_"));
    }
    let mut rest = std::collections::VecDeque::from(words.to_vec());
    while let Some(word) = rest.pop_front_if(|word| word.starts_with('-')) {
        let attached = with_value.split_whitespace().find_map(|option| {
            let value = word.strip_prefix(option)?;
            let is_long = option.starts_with("--") && !value.is_empty();
            Some((option, if is_long { value.strip_prefix('=')? } else { value }))
        });
        let (option, value) = match attached {
            Some((option, "")) => (option, rest.pop_front()?),
            Some((option, value)) => (option, value.to_owned()),
            None => (word.as_str(), String::new()),
        };
        match (name, option) {
            (_, "--") => break,
            ("env", "-" | "-i" | "--ignore-environment") => context.environment.clear(),
            ("env", "-u" | "--unset") => _ = context.environment.remove(&value),
            ("env", "-S" | "--split-string") => {
                rest = shlex::split(&value)?.into_iter().chain(rest).collect();
            }
            ("env", "-C") | ("sudo", "-D") | (_, "--chdir") => {
                context.view.current_folder.push(value)
            }
            (_, "--library-path") => _ = context.assign(&format!("LD_LIBRARY_PATH={value}")),
            (_, "--preload") => _ = context.assign(&format!("LD_PRELOAD={value}")),
            _ => {}
        }
    }
    if name == "chroot" {
        let root = context.view.find(Path::new(rest.front()?))?.reachable;
        context.view = FileView { root: Some(root), current_folder: "/".into() };
    }
    Some((rest.into_iter().skip(operands).collect(), context))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrappers_lead_to_their_command() {
        for line in [
            "X=1 cat a",
            "env -u Y -- X=1 cat a",
            "env '-S X=1 cat' a",
            "timeout -s KILL --kill-after=2 5 nice -n5 env X=1 cat a",
            "sh -ec 'echo \"a; ls\" && export X=1; cd /bin; exec ./cat a'",
        ] {
            let words = shlex::split(&format!("env {line}")).unwrap();
            let all = of_command(&Vec::from_iter(words.into_iter().map(OsString::from)));
            assert!(all[0].program.path.ends_with("cat") && all[1].is_wrapper, "{line}");
            assert_eq!(all[0].arguments, ["a"], "{line}");
            assert_eq!(all[0].context.variable("X"), Some("1"), "{line}");
        }
    }
}
