//! Creates maps in the kernel, and loads programs that are linked to them.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::{fmt, io};

use aya::maps::{MapData, RingBuf};
use aya::{Btf, Ebpf};
use aya_log::EbpfLogger;
use aya_obj::btf::BtfKind;
use probe_common::plan::Trigger;
use probe_ebpf::maps::{Map, MapId};
use probe_ebpf::{Kind, Program};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use probe_host::sys::bpf::{AttachType, Load, ProgramType, Rejection};
use probe_host::sys::bpf_map::RawMap;
use probe_host::sys::rights;

use super::runs::RunCounts;

/// `BPF_F_NO_PREALLOC`: a hash table allocates each row when it is added.
pub(super) const NO_PREALLOC: u32 = 1;

pub(super) struct Loader {
    pub(super) runs: Option<RunCounts>,
    /// The maps that the next program is linked to.
    descriptors: HashMap<MapId, OwnedFd>,
    /// For fentry, fexit and iterators.
    kernel_btf: Option<Btf>,
    verbosity: u8,
}

impl Loader {
    pub(super) fn new(verbosity: u8) -> Self {
        Self { runs: RunCounts::start(), descriptors: HashMap::new(), kernel_btf: None, verbosity }
    }

    pub(super) fn has_map(&self, id: MapId) -> bool {
        self.descriptors.contains_key(&id)
    }

    /// Another descriptor of a map.
    pub(super) fn share(&self, id: MapId) -> std::io::Result<OwnedFd> {
        self.descriptors.get(&id).ok_or(std::io::ErrorKind::NotFound)?.try_clone()
    }

    pub(super) fn create_map(&mut self, map: &Map, grows: bool) -> Result<RawMap> {
        let flags = if grows { NO_PREALLOC } else { 0 };
        RawMap::new(self.create(map, flags)?).doing(|| format!("open the BPF map {}", map.id))
    }

    pub(super) fn create_ring_buffer(&mut self, map: &Map) -> Result<RingBuf<MapData>> {
        RingBuf::try_from(aya::maps::Map::RingBuf(self.create(map, 0)?)).map_err(|error| {
            self.descriptors.remove(&map.id);
            Error::system(format!("can't map the ring buffer: {}", WithCauses(&error)))
                .hint("give a smaller --buffer-size, or raise the limit that `ulimit -v` sets")
        })
    }

    /// Only this map goes through aya's ELF loader, which parses all of the kernel's BTF.
    pub(super) fn create_log(&mut self, map: &Map) -> Result<EbpfLogger<StepLog>> {
        let elf = map.to_elf().map_err(|it| no_map(&it))?;
        let mut object = Ebpf::load(&elf).map_err(|it| no_map(&it))?;
        let log = EbpfLogger::init_with_logger(&mut object, StepLog).map_err(|it| no_map(&it))?;
        self.link_to(map.id, &log).map(|()| log)
    }

    fn create(&mut self, map: &Map, flags: u32) -> Result<MapData> {
        let Map { id, kind, key_size, value_size, entries } = *map;
        let definition =
            aya_obj::Map::new_from_params(kind as u32, key_size, value_size, entries, flags);
        let data = MapData::create(definition, &id.to_string(), None).map_err(|it| no_map(&it))?;
        self.link_to(id, data.fd()).map(|()| data)
    }

    fn link_to(&mut self, id: MapId, map: &impl AsFd) -> Result<()> {
        let descriptor = map.as_fd().try_clone_to_owned().doing(|| "keep a BPF map")?;
        self.descriptors.insert(id, descriptor);
        Ok(())
    }

    /// Loads a program for attachments of its own.
    pub(super) fn load(&mut self, program: &Program) -> Result<OwnedFd> {
        let (attach_type, attach_btf_id) = match program.kind {
            Kind::Fentry(_) => (AttachType::Fentry, self.btf_id_of_function(program)?),
            Kind::Iterator => (AttachType::Iterator, self.btf_id_of_function(program)?),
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
        let function = &match program.attachments.first().map(|first| &first.trigger) {
            Some(Trigger::Iterator { name }) => format!("bpf_iter_{name}"),
            Some(trigger) if let Some(code) = trigger.kernel_code() => code.symbol.clone(),
            _ => String::new(),
        };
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
            Kind::Fentry(_) | Kind::Fexit(_) | Kind::Iterator => ProgramType::Tracing,
            Kind::Tracepoint => ProgramType::Tracepoint,
            Kind::RawTracepoint | Kind::Direct => ProgramType::RawTracepoint,
            Kind::Timer => ProgramType::PerfEvent,
        };
        let descriptor = |map| self.descriptors.get(&map).map_or(-1, AsRawFd::as_raw_fd);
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

fn no_map(cause: &dyn std::error::Error) -> Error {
    Error::system(format!("can't make the BPF maps: {}", WithCauses(cause)))
        .hint("a smaller --max-keys or --buffer-size takes less memory")
        .hint("before Linux 5.11 they count against `ulimit -l`")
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
        _ if verdict.contains("ancestor_cgroup_id") => {
            error.hint("a kernel this old needs BTF or its debug info for --container and --pod; or use --cgroup, or -p PID --children")
        }
        _ if verdict.contains("maps per program") => {
            error.hint("one probe uses too many maps: merge some, with one more key")
        }
        io::ErrorKind::ArgumentListTooLong => {
            error.hint("it is too much for the verifier: try fewer values, or a smaller --max-array or --max-string")
        }
        _ if verbosity == 0 => error.hint("-v shows the verifier's log"),
        _ => error,
    }
}

/// Shows an error with all that led to it.
struct WithCauses<'a>(&'a dyn std::error::Error);

impl fmt::Display for WithCauses<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)?;
        self.0.source().map_or(Ok(()), |cause| write!(f, ": {}", WithCauses(cause)))
    }
}

/// Shows the steps that programs log.
pub(super) struct StepLog;

impl log::Log for StepLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        notice::plain(format_args!("bpf: {}", record.args()));
    }

    fn flush(&self) {}
}
