//! Holds a trace against what its program is known to have.

use std::fmt;

use probe_tests::{Trace, Value as Json};

use super::program::{Function, Language, Program, Shape, TURNS, Usage, Variable};
use super::types::Value;

#[derive(Default)]
pub struct Score {
    right: usize,
    absent: usize,
    pub wrong: Vec<String>,
    /// The variable that is being compared has the status `truncated`, so its lists may end early.
    is_cut: bool,
}

/// The probes of a program, as the lines of a list for `-f`.
pub fn probes(language: &dyn Language, program: &Program, source: &str) -> String {
    let mut lines = source.lines().zip(1..);
    let mut list = String::new();
    for function in &program.functions {
        let (entry, mark) = (language.entry(function), function.mark());
        let (_, line) = lines.find(|(text, _)| *text == mark).expect("each function's mark");
        list += &format!("'{entry}'\n{}:{line} '$vars'\n", language.file_name());
        if function.shape != Shape::Inlined {
            list += &format!("'{entry}%return'\n");
        }
    }
    list
}

impl Score {
    pub fn add(&mut self, language: &dyn Language, program: &Program, trace: &Trace, run: &str) {
        let sites = trace.start()["sites"].as_array().expect("a list of sites");
        let events = trace.events();
        for function in &program.functions {
            for kind in ["entry", "line", "return"] {
                if kind == "return" && function.shape == Shape::Inlined {
                    continue;
                }
                let is_here = |site: &Json| {
                    let names = |field: &str| {
                        site[field].as_str().is_some_and(|it| it.contains(&function.name))
                    };
                    site["kind"] == kind && (names("function") || names("symbol"))
                };
                let ids = Vec::from_iter(sites.iter().filter(|it| is_here(it)).map(|it| &it["id"]));
                let own = Vec::from_iter(events.iter().filter(|it| ids.contains(&&it["site"])));
                let place = format!("{run}: {kind} of {}", function.name);
                if !ids.is_empty() && own.len() != TURNS.len() {
                    self.wrong.push(format!("{place}: {} events for two calls", own.len()));
                    continue;
                }
                for turn in TURNS {
                    self.wrong.extend(own.get(turn).and_then(|it| without_reason(it, &place)));
                    let event = own.get(turn).map_or(&Json::Null, |event| **event);
                    self.add_event(language, function, (kind, turn), event, &place);
                }
            }
        }
    }

    fn add_event(
        &mut self,
        language: &dyn Language,
        function: &Function,
        (kind, turn): (&str, usize),
        event: &Json,
        place: &str,
    ) {
        let shown = &event["values"];
        let is_cut = |name: &str| {
            let mut statuses = event["status"].as_object().into_iter().flatten();
            statuses.any(|(path, status)| path.starts_with(name) && status == "truncated")
        };
        let named = |it: &&Variable| it.usage != Usage::Unnamed;
        let locals = function.locals.iter().filter(|_| kind == "line");
        for variable in function.parameters.iter().filter(named).chain(locals) {
            let known = match kind {
                "line" => variable.value_at_mark(turn),
                _ => variable.values[turn].clone(),
            };
            self.is_cut = is_cut(&variable.name);
            self.compare(&known, &shown[&variable.name], &format!("{place}: {}", variable.name));
        }
        for (at, result) in function.results.iter().enumerate().filter(|_| kind == "return") {
            let shown = match function.results.len() {
                1 => &shown["retval"],
                _ => &shown["retval"][language.result_name(at)],
            };
            self.is_cut = is_cut("retval");
            self.compare(&result.values[turn], shown, &format!("{place}: result {at}"));
        }
    }

    fn compare(&mut self, known: &Value, shown: &Json, path: &str) {
        let is_cut = self.is_cut;
        let has_length =
            |len| shown.as_array().is_none_or(|it| it.len() == len || (is_cut && it.len() < len));
        let is_right = match known {
            Value::Elements(all) if !has_length(all.len()) => false,
            Value::Elements(all) if all.is_empty() && !shown.is_null() => shown.is_array(),
            Value::Entries(all) if let Some(entries) = shown.as_array() => {
                let mut absent_keys = entries.iter().filter(|entry| entry[0].is_null());
                for (key, value) in all {
                    let is_it = |entry: &&Json| entry[0].as_i64().map(i128::from) == Some(*key);
                    match entries.iter().find(is_it) {
                        Some(entry) => self.compare(value, &entry[1], &format!("{path}[{key}]")),
                        None if is_cut || absent_keys.next().is_some() => self.absent += 1,
                        None => self.wrong.push(format!("{path} is {shown}, without {key}")),
                    }
                }
                has_length(all.len())
            }
            Value::Variant(name, content) if !shown.is_null() => {
                let in_cxx = match name.as_str() {
                    "None" => "nullopt",
                    "Some" => "value",
                    other => other,
                };
                match (content, shown.get(name).or(shown.get(in_cxx))) {
                    (Some(content), Some(own)) => {
                        self.compare(content, own, &format!("{path}.{name}"));
                        true
                    }
                    _ => content.is_none() && (shown == name || shown == in_cxx),
                }
            }
            Value::Elements(all) | Value::Members(all) if !is_scalar(shown) => {
                for (at, part) in all.iter().enumerate() {
                    let shown = match known {
                        Value::Elements(_) => &shown[at],
                        _ => &shown[format!("m{at}")],
                    };
                    self.compare(part, shown, &format!("{path}.{at}"));
                }
                return;
            }
            // A float in a register can't be read, so floats count only where they are wrong.
            Value::Float(number) if shown.is_null() || shown == number => return,
            _ if shown.is_null() => return self.absent += 1,
            Value::Integer(number) => {
                shown.as_number().and_then(|it| it.as_i128()) == Some(*number)
            }
            Value::Bool(truth) => shown == truth,
            Value::Text(text) if is_cut && shown != text => match shown.as_str() {
                Some(start) if text.starts_with(start) => return self.absent += 1,
                _ => false,
            },
            Value::Text(text) => shown == text,
            _ => false,
        };
        match is_right {
            true => self.right += 1,
            false => self.wrong.push(format!("{path} is {shown}, not {known:?}")),
        }
    }

    fn total(&self) -> usize {
        self.right + self.absent + self.wrong.len()
    }

    pub fn percent_right(&self) -> f64 {
        100.0 * self.right as f64 / self.total() as f64
    }
}

/// An absent value must come with its status.
fn without_reason(event: &Json, place: &str) -> Option<String> {
    let mut values = event["values"].as_object()?.iter();
    let (name, _) = values.find(|(name, it)| it.is_null() && event["status"][name].is_null())?;
    Some(format!("{place}: {name} is absent without a reason"))
}

fn is_scalar(shown: &Json) -> bool {
    !(shown.is_null() || shown.is_array() || shown.is_object())
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (percent, total, wrong) = (self.percent_right(), self.total(), self.wrong.len());
        write!(f, "{percent:.1}% right of {total} values, {wrong} wrong")
    }
}
