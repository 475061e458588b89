//! `bprobe vars`.

use anstyle::Style;
use clap::Args;
use probe_common::plan::PlanBuilder;
use probe_compiler::places::Inlines;
use probe_compiler::points;
use probe_compiler::values::{Limits, Lowerer, Surroundings};
use probe_host::error::{Error, Result, counted};
use probe_host::notice;
use serde::Serialize;

use super::options::TargetArgs;
use super::printing::{BOLD, DIM, FormatOption, Page};

#[derive(Args)]
pub(super) struct Vars {
    /// A point, as for `attach`
    point: String,
    #[command(flatten)]
    format: FormatOption,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Serialize)]
struct Variable {
    name: String,
    ctype: String,
    scope: &'static str,
    /// At how many of the point's sites it can be read.
    available: usize,
    sites: usize,
    #[serde(skip)]
    declaration: String,
    /// Where it is, or why it is not.
    #[serde(skip)]
    remark: String,
}

impl Vars {
    pub(super) fn run(self) -> Result<()> {
        let targets = self.target.open(&[])?;
        let spots = points::resolve(&self.point, &targets.select(None, None)?, Inlines::Default)?;
        let around = Surroundings::of_attach(&targets, Limits::default());
        let (mut variables, mut plan) = (Vec::<Variable>::new(), PlanBuilder::default());
        for spot in &spots {
            let mut lowerer = Lowerer::new(around, spot, &mut plan);
            for visible in lowerer.visible().iter() {
                let ctype = visible.ty.to_string();
                let at = variables
                    .iter()
                    .position(|known| known.name == visible.name && known.ctype == ctype)
                    .unwrap_or_else(|| {
                        let (name, declaration) =
                            (visible.name.clone(), visible.ty.declare(&visible.name));
                        variables.push(Variable {
                            name,
                            ctype,
                            scope: visible.scope_name(),
                            available: 0,
                            sites: spots.len(),
                            declaration,
                            remark: String::new(),
                        });
                        variables.len() - 1
                    });
                let Ok(operand) = lowerer.read(visible) else { continue };
                let absence = operand.location.absence();
                variables[at].available += usize::from(absence.is_none());
                variables[at].remark = absence
                    .map_or_else(|| operand.describe_location(), |status| format!("<{status}>"));
            }
        }
        if let Some(code) =
            spots.first().and_then(|spot| spot.code.as_ref()).filter(|_| variables.is_empty())
        {
            notice::warn_about(&code.binary.explain_missing_dwarf(Error::request(format!(
                "no variable is known at {}",
                self.point
            ))));
        }
        let mut page = Page::default();
        if self.format.is_json() {
            variables.iter().for_each(|variable| page.record("variable", variable));
        } else {
            let sites = counted(spots.len() as u64, "site");
            page.line(BOLD, format_args!("{}: {sites}", self.point));
            page.columns(2, &variables.into_iter().map(row).collect::<Vec<_>>());
        }
        page.print(None)
    }
}

fn row(variable: Variable) -> (Style, Vec<String>) {
    let remark = match (variable.available, variable.sites) {
        (0, _) | (_, 1) => variable.remark,
        (available, sites) if available == sites => "at all sites".to_owned(),
        (available, sites) => format!("at {available} of {sites} sites"),
    };
    (
        if variable.available > 0 { Style::new() } else { DIM },
        vec![variable.scope.to_owned(), variable.declaration, remark],
    )
}
