//! Attaches programs, each probe by itself. What the kernel refuses is noted, and the rest goes on.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use perf_event_open_sys::bindings::{PERF_TYPE_TRACEPOINT, perf_event_attr};
use probe_common::plan::Trigger;
use probe_ebpf::{Attachment, Kind, Program};
use probe_host::error::{Error, Result};
use probe_host::sys::bpf_link::Link;
use probe_host::sys::perf_event::{PerfEvent, sampling};
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::{cpus, interrupt};

use super::features::{Features, event_source};
use super::links::{Hook, Links};
use super::loader::Loader;
use super::uprobes::Reach;
use crate::probed_file::ProbedFile;
use crate::refusal;

/// Where a probe event's `config` has the flag for a return, and a marker's semaphore.
const AT_RETURN: u64 = 1;
const SEMAPHORE_SHIFT: u32 = 32;

pub(super) struct Attacher<'a> {
    pub(super) loader: &'a mut Loader,
    pub(super) features: Features,
    pub(super) links: &'a mut Links,
    pub(super) reach: Reach,
    /// The reason for each owner that the kernel refused.
    pub(super) refused: BTreeMap<u32, String>,
    tracefs: LazyCell<Result<Tracefs>>,
}

impl<'a> Attacher<'a> {
    pub(super) fn new(
        loader: &'a mut Loader,
        links: &'a mut Links,
        features: Features,
        reach: Reach,
    ) -> Self {
        Self {
            loader,
            features,
            links,
            reach,
            refused: BTreeMap::new(),
            tracefs: LazyCell::new(Tracefs::open),
        }
    }

    pub(super) fn attach(&mut self, program: &Program) -> Result<()> {
        interrupt::check()?;
        let wanted = program.attachments.iter().filter(|it| !self.is_refused(it)).collect();
        if program.kind.in_user_space() && self.reach == Reach::Scope {
            return self.attach_in_scope(program, wanted);
        }
        let rest = self.attach_together(program, wanted)?;
        if rest.is_empty() {
            return Ok(());
        }
        let loaded = match self.loader.load(program) {
            // The kernel judges an fentry's function as it loads the program.
            Err(error) if program.kind.has_trampoline() => {
                return rest
                    .iter()
                    .try_for_each(|attachment| self.refuse(attachment, error.message()));
            }
            loaded => loaded?,
        };
        for attachment in &rest {
            interrupt::check()?;
            if let Err(cause) = self.attach_one(program, loaded.as_fd(), attachment) {
                self.note_failure(attachment, cause)?;
            }
        }
        let is_ours = rest.iter().all(|attachment| attachment.owners.is_empty());
        if !program.kind.in_user_space() && program.kind != Kind::Timer && !is_ours {
            self.links.add_skippable(loaded);
        }
        Ok(())
    }

    fn is_refused(&self, attachment: &Attachment) -> bool {
        let owners = &attachment.owners;
        !owners.is_empty() && owners.iter().all(|owner| self.refused.contains_key(owner))
    }

    pub(super) fn note_failure(&mut self, attachment: &Attachment, cause: io::Error) -> Result<()> {
        self.refuse(attachment, &refusal::reason(&attachment.trigger, cause)?)
    }

    pub(super) fn refuse(&mut self, attachment: &Attachment, reason: &str) -> Result<()> {
        if matches!(&attachment.trigger, Trigger::RawTracepoint { name } if name == "module_free")
            && attachment.owners.is_empty()
        {
            return Err(Error::system(format!("can't follow a module's globals: {reason}")));
        }
        if attachment.owners.is_empty() {
            return Err(Error::system(format!("can't follow the descendants: {reason}"))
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
        let trigger = &attachment.trigger;
        let plain = |link| Hook::Other { link: Some(link), _event: None };
        let hook = match trigger {
            _ if source.kind.has_trampoline() => plain(Link::raw_tracepoint(program, None)?),
            _ if let Some(code) = trigger.kernel_code() => {
                return self.attach_kprobe(source, program, attachment, code);
            }
            _ if let Some((code, _)) = trigger.user_code() => {
                let (file, pid) = (ProbedFile::open(code)?, self.reach.pid_filter());
                let event =
                    open_probe(trigger, file.path().as_os_str().as_bytes(), code.offset, pid)?;
                Hook::Other {
                    link: self.connect(program, &event, attachment)?,
                    _event: Some(event),
                }
            }
            Trigger::Tracepoint { group, name } => {
                let tracefs = self.tracefs.as_ref().map_err(as_io)?;
                let id = tracefs.event_id(group, name).map_err(|error| as_io(&error))?;
                self.attach_event(id, program, attachment)?
            }
            Trigger::RawTracepoint { name } => plain(Link::raw_tracepoint(program, Some(name))?),
            Trigger::Iterator { .. } => {
                return Link::iterator(program).map(|link| self.links.iterators.push(link));
            }
            Trigger::Timer { period_ns } => return self.links.profiles.add(program, *period_ns),
            Trigger::Counter(it) => return self.links.counters.add(program, vec![sampling(*it)]),
            Trigger::Watch(watchpoint) => return self.attach_watchpoint(program, watchpoint),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        self.links.add(hook);
        Ok(())
    }

    /// Attaches to an event of tracefs.
    pub(super) fn attach_event(
        &self,
        id: u64,
        program: BorrowedFd<'_>,
        attachment: &Attachment,
    ) -> io::Result<Hook> {
        let attr =
            perf_event_attr { type_: PERF_TYPE_TRACEPOINT, config: id, ..Default::default() };
        let event = PerfEvent::open(attr, None, Some(cpus::current()))?;
        Ok(Hook::Other { link: self.connect(program, &event, attachment)?, _event: Some(event) })
    }

    /// Makes a probe's event run the program, whichever CPU the event was opened for.
    pub(super) fn connect(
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

pub(super) fn as_io(error: &Error) -> io::Error {
    io::Error::other(error.message().to_owned())
}

/// Opens a trigger's kprobe or uprobe, at an offset in the function or file of this name.
pub(super) fn open_probe(
    trigger: &Trigger,
    name: &[u8],
    offset: u64,
    pid: Option<u32>,
) -> io::Result<PerfEvent> {
    let source = if trigger.in_user_space() { "uprobe" } else { "kprobe" };
    let semaphore = trigger.user_code().and_then(|(_, semaphore)| semaphore).unwrap_or(0);
    let config = semaphore << SEMAPHORE_SHIFT | if trigger.is_return() { AT_RETURN } else { 0 };
    let type_ = event_source(source)
        .ok_or_else(|| io::Error::other(format!("this kernel has no {source}s")))?;
    let attr = perf_event_attr { type_, config, ..Default::default() };
    PerfEvent::open_probe(
        attr,
        &CString::new(name)?,
        offset,
        pid,
        pid.is_none().then(cpus::current),
    )
}
