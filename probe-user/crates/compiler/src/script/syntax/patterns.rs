//! The patterns of `-l`, such as `kprobe:vfs_*`, `*sched_switch*` and `*:./app:*`.

use std::rc::Rc;

use probe_host::error::Result;

use super::point::{self, PROVIDERS};
use crate::lang::ast::{Mark, SourceFile};
use crate::lang::counters::COUNTERS;
use crate::lang::glob::Glob;
use crate::script::ast::{AttachPoint, ITERATORS};

#[derive(Default)]
pub struct Pattern {
    /// The points to look up, one for each kind of probe that the pattern covers.
    pub points: Vec<(AttachPoint, Mark)>,
    /// The probes that match and need no looking up, such as `interval:ms:`.
    pub names: Vec<String>,
}

/// `has_program` says that a uprobe or a marker needs no binary in its text.
pub fn parse_pattern(text: &str, has_program: bool) -> Result<Pattern> {
    let is_named_by = |kinds: &str, (name, others, _): &(&str, &[&str], &str)| {
        Glob::new(kinds).matches(name) || others.contains(&kinds)
    };
    let names_kind = !text.starts_with('*') && PROVIDERS.iter().any(|it| is_named_by(text, it));
    let (kinds, rest) =
        text.split_once(':').unwrap_or(if names_kind { (text, "*") } else { ("*", text) });
    let (is_any_kind, has_binary) = (kinds == "*", rest.contains(':'));
    let file = Rc::new(SourceFile { name: None, text: text.to_owned() });
    let mark = Mark { file, range: 0..text.len() };
    let mut covered = PROVIDERS.iter().filter(|it| is_named_by(kinds, it)).peekable();
    if covered.peek().is_none() {
        point::parse(text, &[]).map_err(|error| mark.blame(error))?;
    }
    let (mut pattern, glob) = (Pattern::default(), Glob::new(rest.trim_end_matches(':')));
    for (kind, ..) in covered {
        let counters = COUNTERS.iter().filter(|it| it.is_software() == (*kind == "software"));
        let (fixed, end): (Vec<&str>, _) = match *kind {
            "software" | "hardware" => (counters.map(|it| it.name).collect(), ":"),
            "interval" | "profile" => (vec!["hz", "us", "ms", "s"], ":"),
            "iter" => (ITERATORS.into(), ""),
            "begin" | "end" | "watchpoint" => continue,
            // Each function would be there twice.
            "kretprobe" | "uretprobe" | "fexit" if is_any_kind => continue,
            "uprobe" | "usdt" if is_any_kind && !has_binary && !has_program => continue,
            _ => {
                let group = if *kind == "tracepoint" && !has_binary { "*:" } else { "" };
                match point::parse(&format!("{kind}:{group}{rest}"), &[]) {
                    Ok(point) => pattern.points.push((point, mark.clone())),
                    Err(error) if !kinds.contains('*') => return Err(mark.blame(error)),
                    Err(_) => {}
                }
                continue;
            }
        };
        let matching = fixed.into_iter().filter(|name| glob.matches(name));
        pattern.names.extend(matching.map(|name| format!("{kind}:{name}{end}")));
    }
    Ok(pattern)
}
