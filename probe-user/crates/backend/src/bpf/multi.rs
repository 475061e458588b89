//! Attaches many probes with one link. Such a link fails as a whole, so the culprits are sought out.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use probe_common::plan::Side;
use probe_ebpf::{Attachment, Kind, Program};
use probe_host::error::Result;
use probe_host::sys::bpf_link::{Link, Uprobe};

use super::attach::Attacher;
use super::links::Hook;
use crate::probed_file::ProbedFile;
use crate::refusal::{self, Refused};

pub(super) type Attachments<'p> = Vec<&'p Attachment>;

impl Attacher<'_> {
    /// Attaches what suits a multi-link, and gives back the rest.
    pub(super) fn attach_together<'p>(
        &mut self,
        program: &Program,
        wanted: Attachments<'p>,
    ) -> Result<Attachments<'p>> {
        let features = self.features;
        let takes_uprobes = if self.reach.pid_filter().is_some() {
            features.uprobe_multi_by_process
        } else {
            features.uprobe_multi
        };
        match program.kind {
            // Even for one uprobe: such a link closes in 2 ms, and a perf event in 90.
            Kind::Uprobe | Kind::Uretprobe if takes_uprobes => {
                self.attach_uprobes(program, wanted).map(|()| Vec::new())
            }
            Kind::Kprobe | Kind::Kretprobe if features.kprobe_multi && program.suits_multi_link => {
                self.attach_kprobes(program, wanted)
            }
            _ => Ok(wanted),
        }
    }

    fn attach_uprobes(&mut self, program: &Program, wanted: Attachments<'_>) -> Result<()> {
        let loaded = self.loader.load_for_multi_link(program)?;
        let mut by_file: BTreeMap<_, (_, Vec<(Uprobe, &Attachment)>)> = BTreeMap::new();
        for attachment in wanted {
            let Some((code, semaphore)) = attachment.trigger.user_code() else { continue };
            let semaphore = semaphore.unwrap_or(0);
            let probe = Uprobe { offset: code.offset, semaphore, cookie: attachment.cookie };
            by_file.entry(code.identity).or_insert((code, Vec::new())).1.push((probe, attachment));
        }
        let (at_return, pid) = (program.kind == Kind::Uretprobe, self.reach.pid_filter());
        for (code, probes) in by_file.into_values() {
            let link = |probes: &[(Uprobe, &Attachment)]| {
                let file = ProbedFile::open(code)?;
                let path = CString::new(file.path().as_os_str().as_bytes())?;
                let probes: Vec<Uprobe> = probes.iter().map(|(probe, _)| *probe).collect();
                let link = Link::uprobes(loaded.as_fd(), &path, &probes, at_return, pid)?;
                Ok(Hook::Other { link: Some(link), _event: None })
            };
            for (refused, cause) in self.link_by_halves(Side::User, &probes, &link)? {
                self.refuse_together(&Vec::from_iter(refused.iter().map(|it| it.1)), cause)?;
            }
        }
        Ok(())
    }

    /// Links all the probes that it can, and gives the others with the kernel's answer.
    pub(super) fn link_by_halves<T: Clone>(
        &mut self,
        side: Side,
        probes: &[T],
        link: &impl Fn(&[T]) -> io::Result<Hook>,
    ) -> Result<Vec<Refused<T>>> {
        refusal::by_halves(side, probes, &mut |probes| {
            let linked = link(probes).map(|hook| self.links.add(hook));
            Ok(linked.err().map(|cause| (probes.to_vec(), cause)))
        })
    }

    pub(super) fn refuse_together(
        &mut self,
        probes: &[&Attachment],
        cause: io::Error,
    ) -> Result<()> {
        let Some(first) = probes.first() else { return Ok(()) };
        let reason = refusal::reason(&first.trigger, cause)?;
        probes.iter().try_for_each(|probe| self.refuse(probe, &reason))
    }
}
