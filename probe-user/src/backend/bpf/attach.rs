//! Attaches programs, each probe by itself. What the kernel refuses is noted, and the rest goes on.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_CPU_CLOCK, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT, perf_event_attr,
};
use probe_common::plan::{Code, KernelCode, Trigger, UserCode};
use probe_ebpf::{Attachment, Kind, Program};

use super::events::waits_for_module;
use super::features::{Features, event_source};
use super::links::{Hook, Links};
use super::loader::Loader;
use super::refusal::Diagnosis;
use crate::error::{Error, Result};
use crate::sys::bpf_link::{Link, MappedFile};
use crate::sys::perf_event::PerfEvent;
use crate::sys::tracefs::Tracefs;

/// Where a probe event's `config` has the flag for a return, and a marker's semaphore.
const AT_RETURN: u64 = 1;
const SEMAPHORE_SHIFT: u32 = 32;
/// It is always online.
const BOOT_CPU: u32 = 0;

pub(super) struct Attacher<'a> {
    pub(super) loader: &'a mut Loader,
    pub(super) features: Features,
    /// The one process that uprobes are for.
    pub(super) pid: Option<u32>,
    pub(super) links: Links,
    /// The reason for each owner that has fallen.
    pub(super) refused: BTreeMap<u32, String>,
    pub(super) diagnosis: Diagnosis,
    tracefs: LazyCell<Result<Tracefs>>,
    mapped: HashMap<PathBuf, Option<MappedFile>>,
}

impl<'a> Attacher<'a> {
    pub(super) fn new(loader: &'a mut Loader, features: Features, pid: Option<u32>) -> Self {
        Self {
            loader,
            features,
            pid,
            links: Links::default(),
            refused: BTreeMap::new(),
            diagnosis: Diagnosis::new(),
            tracefs: LazyCell::new(Tracefs::open),
            mapped: HashMap::new(),
        }
    }

    pub(super) fn attach(&mut self, program: &Program) -> Result<()> {
        let mut wanted = Vec::new();
        for attachment in &program.attachments {
            // A marker is a `nop`, and each mapping of it would raise its semaphore once more.
            if let Some((code, 0)) = user_code(&attachment.trigger) {
                self.mapped
                    .entry(code.path.clone())
                    .or_insert_with(|| MappedFile::new(&code.path).ok());
            }
            if !self.has_fallen(attachment) {
                wanted.push(attachment);
            }
        }
        let rest = self.attach_together(program, wanted)?;
        if rest.is_empty() {
            return Ok(());
        }
        let loaded = match self.loader.load(program) {
            // The kernel judges an fentry's function as it loads the program.
            Err(error) if matches!(program.kind, Kind::Fentry(_) | Kind::Fexit(_)) => {
                return rest
                    .iter()
                    .try_for_each(|attachment| self.refuse(attachment, error.message()));
            }
            loaded => loaded?,
        };
        for attachment in &rest {
            if let Err(cause) = self.attach_one(program, loaded.as_fd(), attachment) {
                self.refuse(attachment, &self.diagnosis.explain(&attachment.trigger, &cause))?;
            }
        }
        let is_ours = rest.iter().all(|attachment| attachment.owners.is_empty());
        if !program.kind.in_user_space() && program.kind != Kind::Timer && !is_ours {
            self.links.add_skippable(loaded);
        }
        Ok(())
    }

    fn has_fallen(&self, attachment: &Attachment) -> bool {
        let owners = &attachment.owners;
        !owners.is_empty() && owners.iter().all(|owner| self.refused.contains_key(owner))
    }

    pub(super) fn refuse(&mut self, attachment: &Attachment, reason: &str) -> Result<()> {
        if attachment.owners.is_empty() {
            return Err(Error::system(format!("can't follow the command's descendants: {reason}"))
                .hint("-a traces every process instead"));
        }
        for owner in &attachment.owners {
            self.refused.entry(*owner).or_insert_with(|| reason.to_owned());
        }
        Ok(())
    }

    fn attach_one(
        &mut self,
        source: &Program,
        program: BorrowedFd<'_>,
        attachment: &Attachment,
    ) -> io::Result<()> {
        let (trigger, kind, probes) = (&attachment.trigger, source.kind, source.attachments.len());
        let at_return = if matches!(trigger, Trigger::Return(_)) { AT_RETURN } else { 0 };
        let plain = |link| Hook::Other { _link: Some(link), _event: None };
        let hook = match trigger {
            _ if matches!(kind, Kind::Fentry(_) | Kind::Fexit(_)) => {
                plain(Link::raw_tracepoint(program, None)?)
            }
            _ if let Some(code) = kernel_code(trigger) => {
                let waits = waits_for_module(code);
                let defined = (waits || kind == Kind::Kretprobe)
                    .then(|| self.links.events.define(trigger, probes));
                match defined {
                    Some(Ok(id)) => self.attach_event(id, program, attachment)?,
                    Some(Err(cause)) if waits => return Err(cause),
                    // Without tracefs a return probe has less room, and counts what it misses.
                    _ => {
                        let (symbol, offset) = place_of(code);
                        let event =
                            open_probe("kprobe", at_return, symbol.as_bytes(), offset, None)?;
                        Hook::Kprobe {
                            link: self.connect(program, &event, attachment)?,
                            _event: event,
                        }
                    }
                }
            }
            _ if let Some((code, semaphore)) = user_code(trigger) => {
                let (config, path) =
                    (at_return | semaphore << SEMAPHORE_SHIFT, code.path.as_os_str());
                let event = open_probe("uprobe", config, path.as_bytes(), code.offset, self.pid)?;
                Hook::Other {
                    _link: self.connect(program, &event, attachment)?,
                    _event: Some(event),
                }
            }
            Trigger::Tracepoint { group, name } => {
                let tracefs = self.tracefs.as_ref().map_err(as_io)?;
                let id = tracefs.event_id(group, name).map_err(|error| as_io(&error))?;
                self.attach_event(id, program, attachment)?
            }
            Trigger::RawTracepoint { name } => plain(Link::raw_tracepoint(program, Some(name))?),
            Trigger::Interval { period_ns } => timer(program, *period_ns, BOOT_CPU)?,
            Trigger::Timer { period_ns } => {
                for cpu in aya::util::online_cpus().map_err(|(_, cause)| cause)? {
                    self.links.add(timer(program, *period_ns, cpu)?);
                }
                return Ok(());
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        self.links.add(hook);
        Ok(())
    }

    /// Attaches to an event of tracefs.
    fn attach_event(
        &self,
        id: u64,
        program: BorrowedFd<'_>,
        attachment: &Attachment,
    ) -> io::Result<Hook> {
        let attr =
            perf_event_attr { type_: PERF_TYPE_TRACEPOINT, config: id, ..Default::default() };
        let event = PerfEvent::open(attr, None, Some(BOOT_CPU))?;
        Ok(Hook::Other { _link: self.connect(program, &event, attachment)?, _event: Some(event) })
    }

    /// Makes a probe's event run the program, whichever CPU the event was opened for.
    fn connect(
        &self,
        program: BorrowedFd<'_>,
        event: &PerfEvent,
        attachment: &Attachment,
    ) -> io::Result<Option<Link>> {
        if self.features.code.cookies {
            Link::perf_event(program, event.as_fd(), attachment.cookie).map(Some)
        } else {
            event.set_program(program).map(|()| None)
        }
    }
}

pub(super) fn kernel_code(trigger: &Trigger) -> Option<&KernelCode> {
    match trigger {
        Trigger::Entry(Code::Kernel(code))
        | Trigger::Return(Code::Kernel(code))
        | Trigger::Instruction(Code::Kernel(code)) => Some(code),
        _ => None,
    }
}

/// With the offset of its semaphore, or 0.
pub(super) fn user_code(trigger: &Trigger) -> Option<(&UserCode, u64)> {
    match trigger {
        Trigger::Entry(Code::User(code))
        | Trigger::Return(Code::User(code))
        | Trigger::Instruction(Code::User(code)) => Some((code, 0)),
        Trigger::Marker { code, semaphore } => Some((code, semaphore.unwrap_or(0))),
        _ => None,
    }
}

/// The symbol and offset by which the kernel finds exactly this instruction.
pub(super) fn place_of(code: &KernelCode) -> (&str, u64) {
    code.unique.as_ref().map_or((&code.symbol, code.offset), |(symbol, offset)| (symbol, *offset))
}

pub(super) fn as_io(error: &Error) -> io::Error {
    io::Error::other(error.message().to_owned())
}

/// `source` is `kprobe` or `uprobe`, and `name` a function's or a file's.
fn open_probe(
    source: &str,
    config: u64,
    name: &[u8],
    offset: u64,
    pid: Option<u32>,
) -> io::Result<PerfEvent> {
    let type_ = event_source(source)
        .ok_or_else(|| io::Error::other(format!("this kernel has no {source}s")))?;
    let name = CString::new(name)?;
    let mut attr = perf_event_attr { type_, config, ..Default::default() };
    attr.__bindgen_anon_3.config1 = name.as_ptr().expose_provenance() as u64;
    attr.__bindgen_anon_4.config2 = offset;
    PerfEvent::open(attr, pid, pid.is_none().then_some(BOOT_CPU))
}

fn timer(program: BorrowedFd<'_>, period_ns: u64, cpu: u32) -> io::Result<Hook> {
    let config = PERF_COUNT_SW_CPU_CLOCK.into();
    let mut attr = perf_event_attr { type_: PERF_TYPE_SOFTWARE, config, ..Default::default() };
    attr.__bindgen_anon_1.sample_period = period_ns;
    attr.set_disabled(1);
    let event = PerfEvent::open(attr, None, Some(cpu))?;
    event.set_program(program)?;
    Ok(Hook::Timer(event))
}
