//! `bprobe list`.

use std::collections::BTreeSet;

use anstyle::Style;
use clap::Args;
use probe_binary::debuginfo::binary::Binary;
use probe_common::arch::Arch;
use probe_common::plan::PerfCounter;
use probe_compiler::lang::counters::COUNTERS;
use probe_compiler::lang::glob::Glob;
use probe_compiler::places::{Statics, Target, full_name, functions_matching, watchable_variables};
use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_host::sys::cpus;
use serde::Serialize;

use super::options::TargetArgs;
use super::printing::{FormatOption, Page};

#[derive(Args)]
pub(super) struct List {
    /// Only the names that match, such as 'tcp_*', 'sched:*', 'syscall:*', 'perf:*' or 'watch:*'
    #[arg(value_name = "GLOB", default_value = "*")]
    pattern: String,
    /// Also the functions that exist only inlined
    #[arg(long)]
    inlines: bool,
    /// The events that `bprobe add` made; needs root
    #[arg(long)]
    added: bool,
    #[command(flatten)]
    format: FormatOption,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Serialize)]
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) kind: &'static str,
    pub(super) module: String,
}

impl List {
    pub(super) fn run(self) -> Result<()> {
        if self.added {
            return super::add::list(&self.pattern, &self.format);
        }
        let targets = self.target.open(&[])?;
        let (target, glob) = (targets.select(None, None)?, Glob::new(&self.pattern));
        let mut points = Vec::new();
        let has_provider = self.pattern.replace("::", "").contains(':');
        for binary in target.binaries().into_iter().filter(|_| !has_provider) {
            let listed = |name| Listed { name, kind: "function", module: binary.name.clone() };
            points.extend(functions_matching(binary, &glob, self.inlines).into_iter().map(listed));
        }
        points.extend(match self.pattern.split_once(':').filter(|_| has_provider) {
            Some(("perf", _)) => counters(&glob),
            Some(("syscall", _)) => system_calls(&glob),
            Some(("watch", _)) => variables(&target, &glob),
            _ => static_points(&target, &glob, has_provider),
        });
        if points.is_empty() {
            let mut nothing = Error::request(format!(
                "nothing in {} matches `{}`",
                target.describe(),
                self.pattern
            ));
            if !self.pattern.contains('*') {
                nothing = nothing.hint(format!("'*{}*' matches a part of a name", self.pattern));
            }
            notice::warn_about(&target.explain_miss(nothing));
        }
        let mut page = Page::default();
        if self.format.is_json() {
            points.iter().for_each(|point| page.record("point", point));
        } else {
            let row = |point: Listed| {
                let module = Some(point.module).filter(|module| *module != target.main().name);
                let label = label(point.kind).to_owned();
                (Style::new(), vec![point.name, label, module.unwrap_or_default()])
            };
            page.columns(0, &points.into_iter().map(row).collect::<Vec<_>>());
        }
        page.print(None)
    }
}

fn static_points(target: &Target<'_>, glob: &Glob, are_wanted: bool) -> Vec<Listed> {
    let Statics { tracepoints, markers, cached_markers } = Statics::of(target, None);
    let tracepoints = tracepoints.inspect_err(|cause| {
        if are_wanted {
            notice::warn_about(&cause.clone().hint("the kernel's tracepoints are left out"));
        }
    });
    let of_kernel = tracepoints
        .into_iter()
        .flatten()
        .map(|(group, name)| (format!("{group}:{name}"), "tracepoint", "vmlinux".to_owned()));
    let of_programs = markers
        .iter()
        .chain(&cached_markers)
        .map(|(binary, marker)| (full_name(marker), "marker", binary.name.clone()));
    let all: BTreeSet<_> =
        of_kernel.chain(of_programs).filter(|(name, ..)| glob.matches(name)).collect();
    all.into_iter().map(|(name, kind, module)| Listed { name, kind, module }).collect()
}

fn counters(glob: &Glob) -> Vec<Listed> {
    let listed = |counter: &PerfCounter| Listed {
        name: format!("perf:{}", counter.name),
        kind: if counter.is_software() { "software" } else { "hardware" },
        module: "vmlinux".to_owned(),
    };
    let has_pmu = cpus::have_pmu();
    let usable = COUNTERS.iter().filter(|counter| counter.is_software() || has_pmu);
    usable.map(listed).filter(|it| glob.matches(&it.name)).collect()
}

fn system_calls(glob: &Glob) -> Vec<Listed> {
    let names: BTreeSet<_> = Arch::HOST.syscalls().map(|(it, _)| format!("syscall:{it}")).collect();
    let listed = |name| Listed { name, kind: "syscall", module: "vmlinux".to_owned() };
    names.into_iter().filter(|name| glob.matches(name)).map(listed).collect()
}

fn variables(target: &Target<'_>, glob: &Glob) -> Vec<Listed> {
    let of_binary = |binary: &'static Binary| {
        let names = watchable_variables(binary).into_iter().map(|name| format!("watch:{name}"));
        let listed = |name| Listed { name, kind: "variable", module: binary.name.clone() };
        names.filter(|name| glob.matches(name)).map(listed)
    };
    target.binaries().into_iter().flat_map(of_binary).collect()
}

fn label(kind: &str) -> &'static str {
    match kind {
        "tracepoint" => "[Tracepoint event]",
        "marker" => "[User tracepoint event]",
        "software" => "[Software event]",
        "hardware" => "[Hardware event]",
        _ => "",
    }
}
