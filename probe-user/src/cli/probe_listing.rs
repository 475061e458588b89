//! `-l` and `-lv`, which list probes as a script spells them.

use std::ffi::OsString;

use anstyle::Style;
use probe_compiler::places::Targets;
use probe_compiler::script::ast::Script;
use probe_compiler::script::lower::{ListedProbe, list_probes};
use probe_compiler::script::syntax::parse_pattern;
use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_host::sys::limits;
use probe_output::Format;

use super::launch::Launch;
use super::layout;
use super::printing::Page;

/// Each word is a list of patterns with commas between them. Without any, all is listed.
pub(super) fn of_patterns(words: &[String], launch: &Launch, command: &[OsString]) -> Result<()> {
    let (targets, mut page) = (open(launch, command)?, Page::default());
    let has_program = targets.options.binary.is_some() || targets.process.program().is_some();
    let patterns = words.iter().flat_map(|word| word.split(',')).map(str::trim);
    for text in patterns.chain(words.is_empty().then_some("*")) {
        if ["struct ", "union ", "enum "].iter().any(|tag| text.starts_with(tag)) {
            layout::add_layout(&mut page, &targets, text, is_json(launch))?;
            continue;
        }
        let pattern = parse_pattern(text, has_program)?;
        let fixed =
            pattern.names.into_iter().map(|name| ListedProbe { name, arguments: Vec::new() });
        let (mut probes, mut errors) = (Vec::from_iter(fixed), Vec::new());
        for point in &pattern.points {
            match list_probes(point, &targets, launch.is_verbose()) {
                Ok(found) => probes.extend(found),
                Err(error) => errors.push(error),
            }
        }
        if probes.is_empty() {
            let nothing = || Error::request(format!("no probe matches `{text}`"));
            return Err(errors.into_iter().next().unwrap_or_else(nothing));
        }
        for error in errors.iter().filter(|error| error.is_of_system()) {
            notice::warn_once(format!("the list is not whole: {}", error.message()));
        }
        show(&mut page, &probes, launch);
    }
    page.print(launch.session.output.file())
}

pub(super) fn of_script(script: &Script, launch: &Launch, command: &[OsString]) -> Result<()> {
    let (targets, mut page) = (open(launch, command)?, Page::default());
    for point in script.probes.iter().flat_map(|probe| &probe.points) {
        show(&mut page, &list_probes(point, &targets, launch.is_verbose())?, launch);
    }
    page.print(launch.session.output.file())
}

fn open(launch: &Launch, command: &[OsString]) -> Result<Targets> {
    limits::make_room()?;
    launch.targets(command)
}

fn is_json(launch: &Launch) -> bool {
    launch.session.output.format() == Format::Json
}

fn show(page: &mut Page, probes: &[ListedProbe], launch: &Launch) {
    for ListedProbe { name, arguments } in probes {
        if is_json(launch) {
            page.record("probe", &serde_json::json!({ "name": name, "arguments": arguments }));
        } else {
            page.line(Style::new(), name);
            arguments.iter().for_each(|it| page.line(Style::new(), format_args!("    {it}")));
        }
    }
}
