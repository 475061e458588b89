//! Brings an object into the kernel: its maps at once, and each program when it is needed.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use aya::maps::{Map, MapData};
use aya::programs::{self, ProgramError};
use aya::{Btf, Ebpf, EbpfLoader};
use probe_ebpf::maps::MapId;
use probe_ebpf::{Kind, Object, Program};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::bpf::{AttachType, Load, ProgramType, Rejection, despite_signals};
use probe_host::sys::rights;
use probe_host::sys::seclusion::hide_files_from_this_thread;

use super::features::features;
use super::runs::RunCounts;

static WARMING: Mutex<Option<JoinHandle<EbpfLoader<'static>>>> = Mutex::new(None);

/// Starts the slow parts of a first load on a thread, to run beside the caller's own work.
pub fn warm_up() {
    let work = || {
        features();
        aya::features();
        // Parsing the BTF would be three quarters of our start. Without the right, it still is.
        let _ = hide_files_from_this_thread();
        new_loader()
    };
    *WARMING.lock().unwrap_or_else(PoisonError::into_inner) =
        thread::Builder::new().spawn(work).ok();
}

/// Each new loader parses the kernel's BTF if it finds that, though our objects have no use for it.
fn new_loader() -> EbpfLoader<'static> {
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    loader
}

pub(super) struct Loader {
    pub(super) ebpf: Ebpf,
    pub(super) runs: Option<RunCounts>,
    descriptors: HashMap<MapId, RawFd>,
    /// For fentry and fexit.
    kernel_btf: Option<Btf>,
    verbosity: u8,
}

impl Loader {
    pub(super) fn new(object: &Object, verbosity: u8) -> Result<Self> {
        let elf = object.to_elf().map_err(Error::system)?;
        let warming = WARMING.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mut loader = warming.and_then(|thread| thread.join().ok()).unwrap_or_else(new_loader);
        let ebpf = loader.load(&elf).map_err(|error| {
            Error::system(format!("can't make the BPF maps: {}", WithCauses(&error)))
                .hint("a smaller --max-keys or --buffer-size takes less memory")
                .hint("before Linux 5.11 they count against `ulimit -l`")
        })?;
        let ids = object.maps.iter().map(|map| map.id).chain([MapId::Control]);
        let descriptor =
            |id: MapId| Some((id, data_of(ebpf.map(&id.to_string())?)?.fd().as_fd().as_raw_fd()));
        let descriptors = ids.filter_map(descriptor).collect();
        Ok(Self { ebpf, runs: RunCounts::start(), descriptors, kernel_btf: None, verbosity })
    }

    /// Hands over a map. It must stay open for as long as programs are loaded.
    pub(super) fn take_map(&mut self, id: MapId) -> Option<Map> {
        self.ebpf.take_map(&id.to_string())
    }

    /// Loads a program for attachments of its own.
    pub(super) fn load(&mut self, program: &Program) -> Result<OwnedFd> {
        let has_callbacks = program.code.function_starts().len() > 1;
        let program_type = match program.kind {
            Kind::Fentry(_) | Kind::Fexit(_) if has_callbacks => {
                return Err(Error::system(
                    "this kernel has no kprobes, and with fentry bprobe can't run a loop over a map or a very long one",
                ));
            }
            Kind::Fentry(_) | Kind::Fexit(_) => return self.load_by_aya(program),
            // In lockdown, aya would turn reads of user memory into a helper that is forbidden too.
            _ if !has_callbacks && features().code.kernel_reads => {
                return self.load_by_aya(program);
            }
            Kind::Tracepoint => ProgramType::Tracepoint,
            Kind::RawTracepoint | Kind::Direct => ProgramType::RawTracepoint,
            Kind::Timer => ProgramType::PerfEvent,
            _ => ProgramType::Kprobe,
        };
        self.load_directly(program, program_type, AttachType::None)
    }

    pub(super) fn load_for_multi_link(&self, program: &Program) -> Result<OwnedFd> {
        let user = program.kind.in_user_space();
        let attach_type = if user { AttachType::UprobeMulti } else { AttachType::KprobeMulti };
        self.load_directly(program, ProgramType::Kprobe, attach_type)
    }

    fn load_directly(
        &self,
        program: &Program,
        program_type: ProgramType,
        attach_type: AttachType,
    ) -> Result<OwnedFd> {
        let load = Load {
            name: &program.name,
            program_type,
            attach_type,
            sleepable: program.sleepable,
            instructions: &program
                .code
                .linked(|map| self.descriptors.get(&map).copied().unwrap_or(-1)),
            function_starts: program.code.function_starts(),
        };
        let loaded = load.load_or_explain();
        self.count_runs(program, loaded.map_err(|rejection| rejected(&rejection, self.verbosity))?)
    }

    fn count_runs(&self, program: &Program, loaded: OwnedFd) -> Result<OwnedFd> {
        let mut counts = self.runs.iter();
        counts
            .try_for_each(|runs| runs.add(program, loaded.as_fd()))
            .doing(|| "keep a BPF program")?;
        Ok(loaded)
    }

    fn load_by_aya(&mut self, program: &Program) -> Result<OwnedFd> {
        let code = program.attachments.first().and_then(|first| first.trigger.kernel_code());
        let function = code.map_or("", |code| &code.symbol);
        if matches!(program.kind, Kind::Fentry(_) | Kind::Fexit(_)) && self.kernel_btf.is_none() {
            self.kernel_btf = Btf::from_sys_fs().ok();
        }
        let load = || {
            self.ebpf.program_mut(&program.name).ok_or(ProgramError::NotLoaded).and_then(|found| {
                match (&mut *found, &self.kernel_btf) {
                    (programs::Program::KProbe(program), _) => program.load(),
                    (programs::Program::UProbe(program), _) => program.load(),
                    (programs::Program::TracePoint(program), _) => program.load(),
                    (programs::Program::RawTracePoint(program), _) => program.load(),
                    (programs::Program::PerfEvent(program), _) => program.load(),
                    (programs::Program::FEntry(program), Some(btf)) => program.load(function, btf),
                    (programs::Program::FExit(program), Some(btf)) => program.load(function, btf),
                    _ => Err(ProgramError::UnexpectedProgramType),
                }?;
                Ok(found.fd()?.as_fd().try_clone_to_owned()?)
            })
        };
        let loaded = despite_signals(load, |error| match error {
            ProgramError::LoadError { io_error, .. } => Some(io_error),
            _ => None,
        });
        let loaded = loaded.map_err(|error| match error {
            ProgramError::LoadError { io_error, verifier_log } => rejected(
                &Rejection { cause: io_error, log: verifier_log.to_string() },
                self.verbosity,
            ),
            other => Error::system(format!("can't load a BPF program: {}", WithCauses(&other))),
        });
        self.count_runs(program, loaded?)
    }
}

fn data_of(map: &Map) -> Option<&MapData> {
    match map {
        Map::Array(data)
        | Map::PerCpuArray(data)
        | Map::HashMap(data)
        | Map::PerCpuHashMap(data)
        | Map::LruHashMap(data)
        | Map::CgroupArray(data)
        | Map::RingBuf(data) => Some(data),
        _ => None,
    }
}

/// One line, with the verifier's verdict.
fn rejected(Rejection { cause, log }: &Rejection, verbosity: u8) -> Error {
    let is_figure = |line: &&str| {
        ["processed ", "verification time", "stack depth"]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let verdict = log.lines().rfind(|line| !line.is_empty() && !is_figure(line));
    let verdict = verdict.map_or_else(|| cause.to_string(), str::to_owned);
    let error = Error::system(format!("the kernel rejected the BPF program: {verdict}"));
    if verbosity > 0 {
        log.lines().for_each(notice::plain);
    }
    match cause.kind() {
        _ if verdict.contains("bpf_probe_read") => error.hint(rights::why_denied()),
        io::ErrorKind::ArgumentListTooLong => {
            error.hint("it is too much for the verifier: try fewer values, or a smaller --max-array or --max-string")
        }
        _ if verbosity == 0 => error.hint("-v shows the verifier's log"),
        _ => error,
    }
}

/// Shows an error with all that led to it.
pub(super) struct WithCauses<'a>(pub(super) &'a dyn std::error::Error);

impl fmt::Display for WithCauses<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)?;
        self.0.source().map_or(Ok(()), |cause| write!(f, ": {}", WithCauses(cause)))
    }
}
