//! `bprobe explain`.

use anstyle::Style;
use clap::{Args, ValueEnum};
use probe_backend::{bpf, tracefs};
use probe_binary::debuginfo::symbols::source_name;
use probe_common::plan::Plan;
use probe_common::site_info::{Moved, SiteInfo};
use probe_compiler::compile::Earlier;
use probe_compiler::places::CodeSpot;
use probe_host::error::Result;
use probe_output::Format;

use super::attach::Attach;
use super::options::OutputArgs;
use super::printing::{BOLD, DIM, Page};

/// How many instructions `--disasm` shows on each side of a site.
const CONTEXT: usize = 6;

#[derive(Args)]
pub(super) struct Explain {
    /// Print what a back end would be given, in place of the sites
    #[arg(long, value_name = "FORM")]
    emit: Option<Emit>,
    /// Show the machine code around each site
    #[arg(long)]
    disasm: bool,
    #[command(flatten)]
    attach: Attach,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Emit {
    /// Lines for kprobe_events or uprobe_events
    Tracefs,
    /// The BPF program
    Bpf,
    /// The handlers that both are made from
    Plan,
}

impl Emit {
    pub(super) fn print(self, plan: &Plan, output: &OutputArgs) -> Result<()> {
        let text = match self {
            Self::Tracefs => tracefs::definitions(plan)?.join("\n"),
            Self::Bpf => bpf::listing(plan)?,
            Self::Plan => handlers(plan),
        };
        let mut page = Page::default();
        if output.format() == Format::Json {
            page.record("listing", &serde_json::json!({ "text": text }));
        } else {
            text.lines().for_each(|line| page.line(Style::new(), line));
        }
        page.print(output.file())
    }
}

impl Explain {
    pub(super) fn run(self) -> Result<()> {
        let Attach { launch, command, .. } = &self.attach;
        let targets = launch.targets(command)?;
        let (mut compiled, output) =
            (self.attach.compile(&targets, Earlier::default())?, &launch.session.output);
        if !matches!(self.emit, Some(Emit::Tracefs)) {
            launch.move_probes(&mut compiled, &targets);
        }
        if let Some(emit) = self.emit {
            return emit.print(&compiled.plan, output);
        }
        let mut page = Page::default();
        for (site, spot) in compiled.sites.iter().zip(&compiled.spots) {
            let code = spot.code.as_ref().filter(|_| self.disasm).map(disassembly);
            if output.format() == Format::Json {
                page.record(
                    "site",
                    &WithCode {
                        site,
                        disassembly: code.map(|rows| {
                            rows.into_iter()
                                .map(|(_, cells)| cells.join(" ").trim().to_owned())
                                .collect()
                        }),
                    },
                );
            } else {
                describe(&mut page, site);
                page.columns(2, &code.unwrap_or_default());
            }
        }
        page.print(output.file())
    }
}

#[derive(serde::Serialize)]
struct WithCode<'a> {
    #[serde(flatten)]
    site: &'a SiteInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    disassembly: Option<Vec<String>>,
}

fn describe(page: &mut Page, site: &SiteInfo) {
    if site.id > 0 {
        page.line(Style::new(), "");
    }
    let function = site.function.as_ref().map(|function| {
        format!(" {} {function}", if site.is_whole_function() { "of" } else { "in" })
    });
    let inlined = site.inlined_in.as_ref().map(|outer| format!(", inlined in {outer}"));
    page.line(
        BOLD,
        format_args!(
            "{}{}: {}{}{}",
            site.role.map(|option| format!("--{option} ")).unwrap_or_default(),
            site.label.as_ref().unwrap_or(&site.probe),
            site.kind.name(),
            function.unwrap_or_default(),
            inlined.unwrap_or_default()
        ),
    );
    let symbol = site
        .symbol
        .as_ref()
        .map(|symbol| format!("{}+{}", source_name(symbol), site.offset.unwrap_or(0)));
    let source = site.file.as_ref().zip(site.line).map(|(file, line)| format!("{file}:{line}"));
    let place: Vec<String> =
        [site.module.clone(), symbol, site.address.map(|address| format!("{address:#x}")), source]
            .into_iter()
            .flatten()
            .collect();
    if !place.is_empty() {
        page.line(DIM, format_args!("  {}", place.join("  ")));
    }
    for Moved { to, reason } in site.moved.iter() {
        page.line(Style::new(), format_args!("  moved to {}: {reason}", to.join(", ")));
    }
    if !site.stepped.is_empty() {
        let places = site.stepped.join(", ");
        page.line(DIM, format_args!("  the kernel single-steps {places}, so a hit costs more"));
    }
    site.error.iter().for_each(|error| page.line(Style::new(), format_args!("  refused: {error}")));
    let row = |value: &probe_common::site_info::ValueInfo| {
        let expr =
            if value.expr == value.name { String::new() } else { format!("= {}", value.expr) };
        let place =
            value.status.map_or_else(|| value.location.clone(), |status| format!("<{status}>"));
        (Style::new(), vec![value.name.clone(), expr, value.ctype.clone(), place])
    };
    page.columns(2, &site.values.iter().map(row).collect::<Vec<_>>());
}

fn disassembly(code: &CodeSpot) -> Vec<(Style, Vec<String>)> {
    let binary = code.binary;
    let range =
        binary.extent(code.address()).into_iter().find(|range| range.contains(&code.address()));
    let listed = range.map(|range| binary.machine_code(&range).disassemble()).unwrap_or_default();
    let Some(own) = listed.iter().position(|(address, _)| *address == code.address()) else {
        return vec![(
            DIM,
            vec![format!("the code of {} is in no file that can be read", binary.name)],
        )];
    };
    let row = |(address, text): &(u64, String)| {
        let place = CodeSpot::at(binary, *address);
        let source = place
            .file
            .zip(place.line)
            .map(|(file, line)| format!("{}:{line}", file.rsplit('/').next().unwrap_or(file)));
        let (style, mark) = if *address == code.address() { (BOLD, "=>") } else { (DIM, "") };
        let offset = place
            .symbol
            .map(|symbol| format!("<+{}>", address - symbol.address))
            .unwrap_or_default();
        (
            style,
            vec![
                mark.into(),
                format!("{:#x}", binary.shown_address(*address).unwrap_or(*address)),
                offset,
                text.clone(),
                source.unwrap_or_default(),
            ],
        )
    };
    listed.iter().take(own + CONTEXT + 1).skip(own.saturating_sub(CONTEXT)).map(row).collect()
}

fn handlers(plan: &Plan) -> String {
    let section = |(index, handler)| {
        let mut owners: Vec<String> = plan
            .sites
            .iter()
            .filter(|site| site.handler.index() == index)
            .map(|site| site.owner.to_string())
            .collect();
        owners.dedup();
        format!("handler {index}, for site {}:\n{handler}", owners.join(", "))
    };
    let listing = plan.open_spans.iter().filter_map(|spans| spans.listing.as_ref());
    let listing = listing.map(|(handler, _)| format!("for each open span, in bprobe:\n{handler}"));
    plan.handlers.iter().enumerate().map(section).chain(listing).collect::<Vec<_>>().join("\n")
}
