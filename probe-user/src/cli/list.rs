//! `bprobe list`.

use anstyle::Style;
use clap::Args;
use serde::Serialize;

use super::printing::{FormatOption, Page};
use crate::error::{Error, Result};
use crate::lang::glob::Glob;
use crate::notice;
use crate::places::{TargetOptions, Targets, functions_matching};

#[derive(Args)]
pub(super) struct List {
    /// Only the names that match, such as 'tcp_*' or 'sched:*'
    #[arg(value_name = "GLOB", default_value = "*")]
    pattern: String,
    /// Also the functions that exist only inlined
    #[arg(long)]
    inlines: bool,
    #[command(flatten)]
    format: FormatOption,
    #[command(flatten)]
    target: TargetOptions,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    kind: &'static str,
    module: Option<String>,
}

impl List {
    pub(super) fn run(self) -> Result<()> {
        let targets = Targets::new(self.target, &[])?;
        let (target, glob) = (targets.select(None, None)?, Glob::new(&self.pattern));
        let mut points = Vec::new();
        for binary in target.binaries() {
            let listed =
                |name| Listed { name, kind: "function", module: Some(binary.name.clone()) };
            points.extend(functions_matching(binary, &glob, self.inlines).into_iter().map(listed));
        }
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
                (
                    Style::new(),
                    vec![
                        point.name,
                        point
                            .module
                            .filter(|module| *module != target.main().name)
                            .unwrap_or_default(),
                    ],
                )
            };
            page.columns(0, &points.into_iter().map(row).collect::<Vec<_>>());
        }
        page.print(None)
    }
}
