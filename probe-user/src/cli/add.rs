//! `bprobe add` and `bprobe del`.

use anstyle::Style;
use clap::Args;
use probe_backend::tracefs::added::{Event, LONGEST_EVENT_NAME, Store, Wanted};
use probe_binary::debuginfo::symbols::source_name;
use probe_common::plan::{Code, Trigger};
use probe_common::site_info::{SiteInfo, SiteKind, ValueInfo};
use probe_compiler::compile::{CompileOptions, Request, compile};
use probe_compiler::lang::glob::Glob;
use probe_compiler::lang::is_variable_group;
use probe_compiler::lang::probe_list::ProbeSpec;
use probe_compiler::places::{Inlines, ReturnAddress, Source, Spot, hazard_at, user_code};
use probe_host::error::{Error, Result};
use probe_host::notice;

use super::launch::{ReturnOptions, require_running};
use super::list::Listed;
use super::options::TargetArgs;
use super::printing::{FormatOption, Page};

#[derive(Args)]
pub(super) struct Add {
    /// Where: FUNC, FUNC%return, FUNC:N, FILE:LINE, 0xADDRESS, a glob or a marker
    #[arg(value_name = "POINT")]
    point: String,
    /// The event's arguments: C expressions, such as `sk->sk_state` [default: $params or $retval]
    #[arg(value_name = "EXPR")]
    exprs: Vec<String>,
    /// Call the event bprobe:NAME [default: the function's name; a marker keeps its own]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    name: Option<String>,
    /// Leave out inlined copies
    #[arg(long)]
    no_inlines: bool,
    /// Add the other sites where the kernel refuses some
    #[arg(long)]
    keep_going: bool,
    #[command(flatten)]
    returns: ReturnOptions,
    #[command(flatten)]
    format: FormatOption,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Args)]
pub(super) struct Del {
    /// The events to remove, with or without their group: 'tcp_*', shop:order or '*'
    #[arg(value_name = "GLOB")]
    pattern: String,
    /// Remove an event of several sites although a process has perf events open. None may be this one
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: FormatOption,
}

impl Listed {
    fn added(event: &Event) -> Self {
        Self { name: event.full_name(), kind: "added", module: event.module().to_owned() }
    }
}

fn parse_name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && text.starts_with(|c: char| !c.is_ascii_digit());
    (is_plain && text.len() <= LONGEST_EVENT_NAME).then(|| text.to_owned()).ok_or_else(|| {
        format!("use up to {LONGEST_EVENT_NAME} letters, digits and `_`, with no digit first")
    })
}

impl Add {
    pub(super) fn run(mut self) -> Result<()> {
        let typed = ProbeSpec::new(&self.point, &self.exprs);
        let ProbeSpec { name, point, exprs, .. } = typed.with_point_split();
        (self.point, self.exprs) = (point, exprs);
        if let Some(name) = name.filter(|_| self.name.is_none()) {
            let refuse =
                |why| Error::request(format!("an event can't be called `{name}`")).hint(why);
            self.name = Some(parse_name(&name).map_err(refuse)?);
        }
        let store = Store::open()?;
        let request = Request {
            probes: vec![ProbeSpec::new(&self.point, &self.exprs)],
            inlines: if self.no_inlines { Inlines::Never } else { Inlines::Default },
            ..Request::default()
        };
        let targets = self.returns.apply(self.target.open(&[])?);
        let mut compiled = compile(&request, &targets, CompileOptions::default())?;
        // An event at a return can't have the parameters or the latency.
        let is_return = compiled.spots.iter().all(|spot| spot.kind == SiteKind::Return);
        if is_return && self.exprs.is_empty() {
            let layouts = compiled.plan.layouts.iter_mut();
            layouts.for_each(|layout| layout.fields.retain(|field| field.name == "retval"));
        }
        let mut sites = Vec::new();
        for (site, spot) in compiled.sites.iter().zip(&compiled.spots) {
            spot.code.iter().try_for_each(|code| require_running(code.binary))?;
            let mut wanted = self.wanted(site);
            let refusal = |reason| format!("can't add {}: {reason}", wanted.place);
            let error = match (&site.error, after_tail_calls(spot)) {
                (Some(reason), _) => Error::system(refusal(reason.as_str())),
                (None, Err(reason)) => Error::request(refusal(reason)).hint("`bprobe attach` can follow it; `--return-probes kernel` can crash a program that switches or unwinds its stack"),
                (None, Ok(triggers)) => {
                    wanted.triggers = triggers;
                    sites.push(wanted);
                    continue;
                }
            };
            if !self.keep_going {
                return Err(error);
            }
            notice::warn(error.message());
        }
        let made = store.add(&compiled.plan, &sites, self.keep_going)?;
        let mut listed = added(&store, "*")?;
        listed.retain(|event| made.contains(&event.name));
        print(&listed, &self.format)
    }

    fn wanted(&self, site: &SiteInfo) -> Wanted {
        let marker = site.probe.split_once(':').filter(|_| site.kind == SiteKind::Marker);
        let (group, name) = match (&self.name, marker) {
            (Some(name), _) => (None, name.as_str()),
            (None, Some((provider, name))) => (Some(provider.to_owned()), name),
            (None, None) => (
                None,
                site.function.as_ref().or(site.symbol.as_ref()).unwrap_or(&site.probe).as_str(),
            ),
        };
        let place = match (&site.symbol, site.offset) {
            (Some(symbol), Some(offset @ 1..)) => format!("{}+{offset}", source_name(symbol)),
            (Some(symbol), _) => source_name(symbol),
            (None, _) => site.probe.clone(),
        };
        let has_group = self.exprs.iter().any(|expr| is_variable_group(expr));
        let is_optional = |value: &&ValueInfo| {
            self.exprs.is_empty()
                || (has_group && value.expr == value.name && !self.exprs.contains(&value.name))
        };
        Wanted {
            owner: site.id,
            place,
            group,
            name: name.to_owned(),
            is_return: site.kind == SiteKind::Return,
            triggers: None,
            optional: site
                .values
                .iter()
                .filter(is_optional)
                .map(|value| value.name.clone())
                .collect(),
        }
    }
}

/// An event has no memory of a call, so it can't follow one into a tail call. Such a function's
/// returns are caught after each call of it, which works if nothing else leads to those instructions.
fn after_tail_calls(spot: &Spot) -> Result<Option<Vec<Trigger>>, &'static str> {
    let Source::Return(Some(exits)) = &spot.source else { return Ok(None) };
    if !exits.has_tail_calls() {
        return Ok(None);
    }
    let places = &exits.return_addresses;
    let is_usable = |place: &ReturnAddress| {
        place.is_certain && hazard_at(place.binary, place.address).is_none()
    };
    let is_exact = exits.has_all_callers && places.iter().all(is_usable);
    let triggers = places.iter().map(|place| {
        Some(Trigger::Instruction(Code::User(user_code(place.binary, place.address).ok()?)))
    });
    match triggers.collect::<Option<Vec<_>>>() {
        Some(triggers) if is_exact => Ok(Some(triggers)),
        _ => Err("it can return through a tail call, into code that other calls pass too"),
    }
}

impl Del {
    pub(super) fn run(self) -> Result<u8> {
        let (store, glob) = (Store::open()?, Glob::new(&self.pattern));
        let all = store.added()?;
        let (mut removed, mut status) = (Vec::new(), 0);
        for event in all.iter().filter(|event| matches(event, &glob)) {
            match store.remove(event, self.force) {
                Ok(()) => removed.push(Listed::added(event)),
                Err(error) => {
                    notice::fail(&error);
                    status = error.exit_status();
                }
            }
        }
        if removed.is_empty() && status == 0 && self.pattern != "*" {
            return Err(Error::request(format!(
                "nothing that `bprobe add` made matches `{}`",
                self.pattern
            ))
            .hint("`bprobe list --added` shows what it made"));
        }
        print(&removed, &self.format).map(|()| status)
    }
}

/// `bprobe list --added`.
pub(super) fn list(pattern: &str, format: &FormatOption) -> Result<()> {
    print(&added(&Store::open()?, pattern)?, format)
}

fn added(store: &Store, pattern: &str) -> Result<Vec<Listed>> {
    let glob = Glob::new(pattern);
    Ok(store.added()?.iter().filter(|event| matches(event, &glob)).map(Listed::added).collect())
}

fn matches(event: &Event, glob: &Glob) -> bool {
    glob.matches(&event.name) || glob.matches(&event.full_name())
}

fn print(events: &[Listed], format: &FormatOption) -> Result<()> {
    let mut page = Page::default();
    for event in events {
        if format.is_json() {
            page.record("point", event);
        } else {
            page.line(Style::new(), &event.name);
        }
    }
    page.print(None)
}
