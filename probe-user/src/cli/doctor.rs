//! `bprobe doctor`: what this machine offers, and the fix for each thing that it lacks.

use std::path::Path;

use anstyle::{AnsiColor, Style};
use clap::Args;
use probe_backend::survey::{self, Finding, State};
use probe_binary::debuginfo::advice::how_to_get_dwarf;
use probe_binary::debuginfo::cache;
use probe_binary::debuginfo::kernel::{self, Kernel};
use probe_host::error::Result;
use probe_host::sys::{has_btf, kallsyms, rights, setting};
use rustix::fs::Access;
use rustix::thread::CapabilitySet;
use serde::Serialize;

use super::printing::{BOLD, FormatOption, Page};

#[derive(Args)]
pub(super) struct Doctor {
    #[command(flatten)]
    format: FormatOption,
}

#[derive(Serialize)]
struct Check<'a> {
    section: &'a str,
    #[serde(flatten)]
    finding: &'a Finding,
}

impl Doctor {
    pub(super) fn run(self) -> Result<()> {
        let sections = [
            ("rights", rights()),
            ("back ends", survey::back_ends()),
            ("BPF features", survey::bpf_features()),
            ("tracefs features", survey::tracefs_features()),
            ("debug info", debug_info()?),
        ];
        let (mut page, release, backend) = (Page::default(), kernel::release(), survey::verdict());
        if self.format.is_json() {
            for (section, findings) in &sections {
                findings
                    .iter()
                    .for_each(|finding| page.record("check", &Check { section, finding }));
            }
            page.record("verdict", &serde_json::json!({ "kernel": release, "backend": backend }));
            return page.print(None);
        }
        for (section, findings) in sections.iter().filter(|(_, findings)| !findings.is_empty()) {
            page.line(BOLD, section);
            findings.iter().for_each(|finding| describe(&mut page, finding));
        }
        let verdict = match backend {
            Some(backend) => format!("bprobe will trace with the {backend} back end"),
            None => "bprobe can't trace as things are; `explain`, `list` and `report` work".into(),
        };
        page.line(Style::new(), "");
        page.line(BOLD, format_args!("On Linux {release}, {verdict}."));
        page.print(None)
    }
}

fn describe(page: &mut Page, finding: &Finding) {
    let (word, color) = match finding.state {
        State::Yes => ("yes", None),
        State::No => ("no", Some(AnsiColor::Red.into())),
        State::Unknown => ("can't tell", Some(AnsiColor::Yellow.into())),
    };
    let style = Style::new().fg_color(color);
    page.line(style, format_args!("  {:16}{word:12}{}", finding.name, finding.detail));
    // What only root can tell would repeat that on every line.
    let is_news = |fix: &&String| finding.state == State::No || *fix != survey::AS_ROOT;
    if let Some(fix) = finding.fix.as_ref().filter(is_news) {
        page.line(Style::new(), format_args!("{:30}fix: {fix}", ""));
    }
}

fn rights() -> Vec<Finding> {
    let uid = rustix::process::geteuid();
    let has_the_two = rights::has(CapabilitySet::BPF | CapabilitySet::PERFMON);
    let suffice = rights::has(CapabilitySet::SYS_ADMIN)
        || has_the_two && !rights::keeps_perf_events_for_admins();
    let restrict: Option<String> = setting("/proc/sys/kernel/kptr_restrict");
    vec![
        Finding::new("root", Some(uid.is_root()), format!("the uid is {}", uid.as_raw()))
            .fix(survey::AS_ROOT),
        Finding::new(
            "capabilities",
            Some(suffice),
            "CAP_SYS_ADMIN, or for most probes CAP_BPF with CAP_PERFMON",
        )
        .fix(match has_the_two {
            true => rights::ALLOW_PERF_EVENTS,
            false => "use sudo; start a container with `--privileged`",
        }),
        lockdown(
            rights::lockdown_mode().as_deref(),
            setting::<String>("/sys/kernel/security/lsm").is_some(),
        ),
        Finding::new(
            "addresses",
            kallsyms::all().last().map(|_| kallsyms::all().iter().any(|it| it.address != 0)),
            format!(
                "kernel stacks and globals need them; kptr_restrict is {}",
                restrict.as_deref().unwrap_or("unknown")
            ),
        )
        .fix(rights::how_to_see_addresses()),
    ]
}

fn lockdown(mode: Option<&str>, has_securityfs: bool) -> Finding {
    let (allows, detail) = match mode {
        Some(mode) => (Some(mode != "confidentiality"), format!("lockdown is `{mode}`")),
        None if has_securityfs => (Some(true), "this kernel has no lockdown".into()),
        None => (None, "securityfs, which tells of lockdown, is not mounted".into()),
    };
    Finding::new("unlocked", allows, detail).fix(if allows.is_some() {
        rights::LEAVE_LOCKDOWN
    } else {
        "run `sudo mount -t securityfs none /sys/kernel/security`"
    })
}

fn debug_info() -> Result<Vec<Finding>> {
    let vmlinux = Kernel::open(None, &[], true)?.vmlinux;
    let found = vmlinux.found_locally();
    let dwarf = match found.file.filter(|_| found.dwarf.is_some()) {
        Some(file) => Finding::new("dwarf", Some(true), file.path.display()),
        None => {
            let may_come = probe_binary::debuginfo::debuginfod::has_servers();
            let lack = if may_come {
                "none is here, and debuginfod is asked only on need"
            } else {
                "the kernel's lines, locals and inlined functions need it"
            };
            let detail = [&[lack.to_owned()], &found.problems[..]].concat().join("; ");
            Finding::new("dwarf", (!may_come).then_some(false), detail)
                .fix(how_to_get_dwarf(vmlinux))
        }
    };
    Ok(vec![
        dwarf,
        Finding::new(
            "btf",
            Some(has_btf("vmlinux")),
            "the kernel's types and parameters without DWARF",
        )
        .fix("use a kernel built with CONFIG_DEBUG_INFO_BTF, or install its DWARF"),
        Finding::new("kallsyms", Some(!kallsyms::all().is_empty()), "the running kernel's symbols")
            .fix("mount /proc, on a kernel built with CONFIG_KALLSYMS"),
        cache_folder(),
    ])
}

fn cache_folder() -> Finding {
    let can_write = |root: &Path| {
        let nearest = root.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
        nearest.is_dir() && rustix::fs::access(nearest, Access::WRITE_OK).is_ok()
    };
    let finding = match cache::choose_root() {
        Ok(root) if can_write(&root) => Finding::new("cache", Some(true), root.display()),
        Ok(root) => Finding::new(
            "cache",
            Some(false),
            format!("{} can't be written, so each run indexes anew", root.display()),
        ),
        Err(error) => Finding::new("cache", Some(false), error.message()),
    };
    finding.fix(cache::ELSEWHERE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_confidentiality_forbids_and_no_answer_is_not_a_no() {
        let state = |mode, has_securityfs| lockdown(mode, has_securityfs).state;
        assert_eq!(state(Some("integrity"), true), State::Yes);
        assert_eq!(state(Some("confidentiality"), true), State::No);
        assert_eq!((state(None, true), state(None, false)), (State::Yes, State::Unknown));
    }
}
