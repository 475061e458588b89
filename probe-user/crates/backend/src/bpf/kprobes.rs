//! Attaches programs to the kernel's code: one kprobe at a time, or many with a multi-link.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use probe_common::plan::{KernelCode, Side, Trigger};
use probe_ebpf::{Attachment, Kind, Program};
use probe_host::error::Result;
use probe_host::notice;
use probe_host::sys::bpf_link::Link;
use probe_host::sys::kallsyms;

use super::attach::{Attacher, open_probe};
use super::events::waits_for_module;
use super::links::Hook;
use super::multi::Attachments;
use crate::{anchors, refusal};

/// A kprobe multi-link starts with a search of all the kernel's symbols, which few probes don't repay.
const MANY_KPROBES: usize = 4;
/// A multi-link keeps its modules from unloading, and events of tracefs don't. But the kernel waits
/// for a grace period as it removes each event, so more than these would take minutes to detach.
const MOST_MODULE_EVENTS: usize = 512;

impl Attacher<'_> {
    pub(super) fn attach_kprobe(
        &mut self,
        source: &Program,
        program: BorrowedFd<'_>,
        attachment: &Attachment,
        code: &KernelCode,
    ) -> io::Result<()> {
        let trigger = &attachment.trigger;
        let waits = waits_for_module(code);
        let defined = (code.module.is_some() || source.kind == Kind::Kretprobe)
            .then(|| self.links.events.define(trigger, source.attachments.len()));
        let hook = match defined {
            Some(Ok(id)) => self.attach_event(id, program, attachment)?,
            Some(Err(cause)) if waits => return Err(cause),
            // Without tracefs a return probe has less room, and counts what it misses.
            _ => {
                let open = |code: &KernelCode| {
                    let (name, offset) = code.place();
                    open_probe(trigger, name.as_bytes(), offset, None)
                };
                let event = open(code).or_else(|cause| {
                    open(&anchors::without_namesake(code, &cause).ok_or(cause)?)
                })?;
                if let Some(module) = &code.module {
                    notice::warn_once(format!(
                        "without tracefs, the probes in {module} end if that module is unloaded"
                    ));
                }
                Hook::Kprobe { link: self.connect(program, &event, attachment)?, _event: event }
            }
        };
        self.links.add(hook);
        Ok(())
    }

    /// What a multi-link refuses is given back too: a kprobe of its own may still take it.
    pub(super) fn attach_kprobes<'p>(
        &mut self,
        program: &Program,
        wanted: Attachments<'p>,
    ) -> Result<Attachments<'p>> {
        let (mut many, mut rest): (Attachments<'p>, Attachments<'p>) =
            wanted.into_iter().partition(|attachment| function_name(attachment).is_some());
        let in_modules: Attachments<'p> =
            many.extract_if(.., |it| module_of(it).is_some()).collect();
        if in_modules.len() > MOST_MODULE_EVENTS {
            let (unique, ambiguous): (Attachments<'p>, Attachments<'p>) = by_uniqueness(in_modules);
            for module in unique.iter().filter_map(|attachment| module_of(attachment)) {
                notice::warn_once(format!(
                    "with so many probes, {module} can't be unloaded until the trace ends"
                ));
            }
            many.extend(unique);
            rest.extend(ambiguous);
        } else {
            rest.extend(in_modules);
        }
        if many.len() < MANY_KPROBES {
            rest.append(&mut many);
            return Ok(rest);
        }
        let loaded = self.loader.load_for_multi_link(program)?;
        let link = |some: &[&Attachment]| link_kprobes(loaded.as_fd(), some, program.kind);
        match link(&many) {
            Ok(hook) => self.links.add(hook),
            Err(_) => {
                let is_hopeless = |attachment: &mut &Attachment| {
                    function_name(attachment).and_then(refusal::is_traceable) == Some(false)
                };
                rest.extend(many.extract_if(.., is_hopeless));
                rest.extend(
                    self.link_by_halves(Side::Kernel, &many, &link)?
                        .into_iter()
                        .flat_map(|it| it.0),
                );
            }
        }
        self.links.add_skippable(loaded);
        Ok(rest)
    }
}

fn module_of(attachment: &Attachment) -> Option<&str> {
    attachment.trigger.kernel_code()?.module.as_deref()
}

/// Parts the probes whose function has its name alone in the running kernel from the others. A
/// multi-link takes the first function of a name, and looks in vmlinux before it looks in modules.
fn by_uniqueness(attachments: Attachments<'_>) -> (Attachments<'_>, Attachments<'_>) {
    let mut bearers: HashMap<&str, usize> = HashMap::new();
    kallsyms::all().iter().for_each(|symbol| *bearers.entry(&symbol.name).or_default() += 1);
    attachments
        .into_iter()
        .partition(|it| function_name(it).and_then(|name| bearers.get(name)) == Some(&1))
}

/// The name by which a multi-link can find the probe: that of a function which has it alone in its binary.
fn function_name(attachment: &Attachment) -> Option<&str> {
    let code = attachment.trigger.kernel_code()?;
    let is_whole = !matches!(attachment.trigger, Trigger::Instruction(_)) && code.offset == 0;
    (is_whole && code.unique.is_none() && !waits_for_module(code)).then_some(&code.symbol)
}

fn link_kprobes(
    program: BorrowedFd<'_>,
    attachments: &[&Attachment],
    kind: Kind,
) -> io::Result<Hook> {
    let functions: Vec<(&str, u64)> = attachments
        .iter()
        .filter_map(|attachment| Some((function_name(attachment)?, attachment.cookie)))
        .collect();
    Link::kprobes(program, &functions, kind == Kind::Kretprobe).map(Hook::ManyKprobes)
}
