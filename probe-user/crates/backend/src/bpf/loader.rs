//! Loads an object into the kernel: its maps at once, and each program when it is needed.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::{fmt, io, thread};

use aya::maps::MapData;
use aya::{Btf, Ebpf};
use aya_obj::btf::BtfKind;
use probe_ebpf::maps::{Map, MapId, MapKind};
use probe_ebpf::{Kind, Object, Program};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::bpf::{AttachType, Load, ProgramType, Rejection};
use probe_host::sys::rights;

use super::features::features;
use super::runs::RunCounts;

/// Starts to test the kernel's features on a thread, to run beside the caller's own work.
pub fn warm_up() {
    drop(thread::Builder::new().spawn(features));
}

pub(super) struct Loader {
    /// Holds the ring buffer for aya-log, if the programs log their steps. Only that map goes
    /// through aya's ELF loader, which parses all of the kernel's BTF whether it is needed or not.
    pub(super) logs: Option<Ebpf>,
    pub(super) runs: Option<RunCounts>,
    maps: HashMap<MapId, MapData>,
    descriptors: HashMap<MapId, RawFd>,
    /// For fentry and fexit.
    kernel_btf: Option<Btf>,
    verbosity: u8,
}

impl Loader {
    pub(super) fn new(object: &Object, verbosity: u8) -> Result<Self> {
        let mut loader = Self {
            logs: None,
            runs: RunCounts::start(),
            maps: HashMap::new(),
            descriptors: HashMap::new(),
            kernel_btf: None,
            verbosity,
        };
        let control = Map {
            id: MapId::Control,
            kind: MapKind::Array,
            key_size: 4,
            value_size: object.control.len() as u32,
            entries: 1,
        };
        for map in object.maps.iter().chain([&control]) {
            loader.create(map).map_err(|error| {
                Error::system(format!("can't make the BPF maps: {}", WithCauses(&*error)))
                    .hint("a smaller --max-keys or --buffer-size takes less memory")
                    .hint("before Linux 5.11 they count against `ulimit -l`")
            })?;
        }
        Ok(loader)
    }

    fn create(&mut self, map: &Map) -> Result<(), Box<dyn std::error::Error>> {
        let (&Map { id, kind, key_size, value_size, entries }, name) = (map, map.id.to_string());
        let data = if id == MapId::Logs {
            match self.logs.insert(Ebpf::load(&map.to_elf()?)?).map(&name) {
                Some(aya::maps::Map::RingBuf(data)) => data,
                _ => return Err("aya has left out the ring buffer for logs".into()),
            }
        } else {
            let definition =
                aya_obj::Map::new_from_params(kind as u32, key_size, value_size, entries, 0);
            self.maps.entry(id).or_insert(MapData::create(definition, &name, None)?)
        };
        self.descriptors.insert(id, data.fd().as_fd().as_raw_fd());
        Ok(())
    }

    /// Hands over a map. It must stay open for as long as programs are loaded.
    pub(super) fn take_map(&mut self, id: MapId) -> Option<MapData> {
        self.maps.remove(&id)
    }

    /// Loads a program for attachments of its own.
    pub(super) fn load(&mut self, program: &Program) -> Result<OwnedFd> {
        let (attach_type, attach_btf_id) = match program.kind {
            Kind::Fentry(_) => (AttachType::Fentry, self.btf_id_of_function(program)?),
            Kind::Fexit(_) => (AttachType::Fexit, self.btf_id_of_function(program)?),
            _ => (AttachType::None, 0),
        };
        self.load_as(program, attach_type, attach_btf_id)
    }

    pub(super) fn load_for_multi_link(&self, program: &Program) -> Result<OwnedFd> {
        let user = program.kind.in_user_space();
        let attach_type = if user { AttachType::UprobeMulti } else { AttachType::KprobeMulti };
        self.load_as(program, attach_type, 0)
    }

    fn btf_id_of_function(&mut self, program: &Program) -> Result<u32> {
        let code = program.attachments.first().and_then(|first| first.trigger.kernel_code());
        let function = code.map_or("", |code| &code.symbol);
        let failed = |error| Error::system(format!("can't load a BPF program: {error}"));
        let btf = self.kernel_btf.take().map_or_else(Btf::from_sys_fs, Ok).map_err(failed)?;
        self.kernel_btf.insert(btf).id_by_type_name_kind(function, BtfKind::Func).map_err(failed)
    }

    fn load_as(
        &self,
        program: &Program,
        attach_type: AttachType,
        attach_btf_id: u32,
    ) -> Result<OwnedFd> {
        let program_type = match program.kind {
            Kind::Kprobe | Kind::Kretprobe | Kind::Uprobe | Kind::Uretprobe => ProgramType::Kprobe,
            Kind::Fentry(_) | Kind::Fexit(_) => ProgramType::Tracing,
            Kind::Tracepoint => ProgramType::Tracepoint,
            Kind::RawTracepoint | Kind::Direct => ProgramType::RawTracepoint,
            Kind::Timer => ProgramType::PerfEvent,
        };
        let descriptor = |map| self.descriptors.get(&map).copied().unwrap_or(-1);
        let load = Load {
            name: &program.name,
            program_type,
            attach_type,
            attach_btf_id,
            sleepable: program.sleepable,
            instructions: &program.code.linked(descriptor),
            function_starts: program.code.function_starts(),
        };
        let loaded = load.load_or_explain().map_err(|why| rejected(&why, self.verbosity))?;
        if let Some(runs) = &self.runs {
            runs.add(program, loaded.as_fd()).doing(|| "keep a BPF program")?;
        }
        Ok(loaded)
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
