//! One invocation of bprobe: set it up, then end it in the way that the case wants to look at.

use std::env;
use std::fs;
use std::path::{self, PathBuf};

use serde_json::Value;

use crate::trace::parse_lines;
use crate::{Backend, Output, Process, Signal, Test, Trace, in_target, quoted, words};

const RECORDING: &str = "recording.jsonl";

#[must_use = "nothing runs until output, records, refused, trace or a method that takes a block"]
pub struct Run<'a> {
    test: &'a Test,
    /// The words that start bprobe.
    launcher: Vec<String>,
    arguments: Vec<String>,
    command: Vec<String>,
    env: Vec<(String, String)>,
    status: i32,
    /// The back end that the `start` record must name.
    backend: Option<Backend>,
}

impl<'a> Run<'a> {
    pub(crate) fn new(test: &'a Test, arguments: Vec<String>) -> Self {
        let launcher = vec![binary().to_string_lossy().into_owned()];
        Self {
            test,
            launcher,
            arguments,
            command: Vec::new(),
            env: Vec::new(),
            status: 0,
            backend: None,
        }
        .env("BPROBE_CACHE", &test.cache.to_string_lossy())
    }

    /// Uses the back end that this run of the case is for. BPF is left to be chosen by default.
    pub fn on_test_backend(mut self) -> Self {
        self.backend = self.test.backend;
        match self.backend {
            Some(Backend::Tracefs) => self.with("--backend tracefs"),
            _ => self,
        }
    }

    /// Adds `-- COMMAND`.
    pub fn command(mut self, command: &str) -> Self {
        self.command = words(&format!("-- {command}"));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Runs without root. The case's own folder must be open to others.
    pub fn as_nobody(self) -> Self {
        self.as_nobody_with("-all")
    }

    /// The same, with capabilities such as `+bpf,+perfmon`.
    pub fn as_nobody_with(mut self, capabilities: &str) -> Self {
        // The checkout may be in a home folder that others can't enter.
        self.test.run(&format!("install {} bprobe", quoted(&binary())));
        self.launcher = words(&format!(
            "setpriv --reuid 65534 --regid 65534 --clear-groups \
             --inh-caps {capabilities} --ambient-caps {capabilities} ./bprobe"
        ));
        let cache = self.test.file("cache");
        self.env("BPROBE_CACHE", &cache.to_string_lossy())
    }

    /// Starts bprobe through a command such as `prlimit` or `unshare`.
    pub fn under(mut self, wrapper: &str) -> Self {
        self.launcher.splice(..0, words(wrapper));
        self
    }

    /// The exit status to expect in place of 0.
    pub fn status(mut self, status: i32) -> Self {
        self.status = status;
        self
    }

    /// Runs to the end, for a look at the text.
    #[track_caller]
    pub fn output(self) -> Output {
        self.end(self.spawn())
    }

    /// Runs to the end with `--format json`, and returns the records on stdout.
    #[track_caller]
    pub fn records(self) -> Vec<Value> {
        parse_lines(&self.with("--format json").output().stdout)
    }

    /// Expects status 2, and a message that holds all of `words`.
    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        self.status(2).output().says(words);
    }

    /// Records a trace that ends by itself.
    #[track_caller]
    pub fn trace(self) -> Trace {
        let run = self.recording();
        run.read_trace(run.spawn())
    }

    /// Records a trace: runs `block` once the probes are live, then presses Ctrl-C.
    #[track_caller]
    pub fn trace_during(self, block: impl FnOnce()) -> Trace {
        self.trace_attached(|bprobe| {
            block();
            bprobe.signal(Signal::INT);
        })
    }

    /// Records a trace: runs `block` once the probes are live, then waits for bprobe to end.
    #[track_caller]
    pub fn trace_attached(self, block: impl FnOnce(&mut Process)) -> Trace {
        let run = self.recording();
        run.read_trace(run.spawn_attached(block))
    }

    /// Like [`Self::trace_attached`], for a look at the text.
    #[track_caller]
    pub fn output_attached(self, block: impl FnOnce(&mut Process)) -> Output {
        self.end(self.spawn_attached(block))
    }

    fn with(mut self, arguments: &str) -> Self {
        self.arguments.extend(words(arguments));
        self
    }

    fn recording(self) -> Self {
        self.with(&format!("--format json -o {RECORDING}"))
    }

    /// Only starts it.
    pub fn spawn(&self) -> Process {
        let words = [&self.launcher[..], &self.arguments, &self.command].concat();
        Process::spawn(&words, &self.env, self.test.scratch.path())
    }

    #[track_caller]
    fn spawn_attached(&self, block: impl FnOnce(&mut Process)) -> Process {
        let mut bprobe = self.spawn();
        bprobe.wait_for("attached");
        block(&mut bprobe);
        bprobe
    }

    #[track_caller]
    fn end(&self, bprobe: Process) -> Output {
        let output = bprobe.wait();
        assert!(!output.stderr.contains("panicked"), "bprobe panicked\n{output}");
        output.expect_status(self.status)
    }

    #[track_caller]
    fn read_trace(&self, bprobe: Process) -> Trace {
        let output = self.end(bprobe);
        let trace = Trace::parse(&self.test.read(RECORDING), output);
        fs::remove_file(self.test.file(RECORDING)).expect("the recording");
        if let Some(backend) = self.backend {
            assert_eq!(trace.start()["backend"], backend.name(), "{}", trace.output);
        }
        trace
    }
}

/// The bprobe under test.
pub fn binary() -> PathBuf {
    let binary = env::var_os("BPROBE").map_or_else(|| in_target("release/bprobe"), PathBuf::from);
    assert!(binary.exists(), "no {}; run `cargo build --release`", binary.display());
    path::absolute(binary).expect("a path in BPROBE")
}
