//! Attaches programs to the kernel's code: one kprobe at a time, or many with a multi-link.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use probe_common::plan::{KernelCode, Trigger};
use probe_ebpf::{Attachment, Kind, Program};

use super::attach::{AT_RETURN, Attacher, open_probe};
use super::events::waits_for_module;
use super::links::Hook;
use super::multi::Attachments;
use crate::backend::refusal;
use crate::error::Result;
use crate::sys::bpf_link::Link;

/// A kprobe multi-link starts with a search of all the kernel's symbols, which few probes don't repay.
const MANY_KPROBES: usize = 4;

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
        let defined = (waits || source.kind == Kind::Kretprobe)
            .then(|| self.links.events.define(trigger, source.attachments.len()));
        let hook = match defined {
            Some(Ok(id)) => self.attach_event(id, program, attachment)?,
            Some(Err(cause)) if waits => return Err(cause),
            // Without tracefs a return probe has less room, and counts what it misses.
            _ => {
                let config = if matches!(trigger, Trigger::Return(_)) { AT_RETURN } else { 0 };
                let (symbol, offset) = code.place();
                let event = open_probe("kprobe", config, symbol.as_bytes(), offset, None)?;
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
                    self.link_by_halves(&many, &link).into_iter().map(|(refused, _)| *refused),
                );
            }
        }
        self.links.add_skippable(loaded);
        Ok(rest)
    }
}

/// The name by which a multi-link can find the probe: that of a function which has it alone.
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
