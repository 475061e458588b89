//! A script's settings, from its `config` block and from the environment.

use probe_common::stack::StackMode;
use probe_host::error::{Error, Result};

use super::unsupported;
use crate::lang::ast::ExprKind;
use crate::lang::excerpt;
use crate::lang::lexer::Token;
use crate::lang::literal::script_integer;
use crate::lang::parser::Parser;
use crate::script::ast::{Config, MissingProbes};

const OBEYED: [&str; 10] = [
    "default_binary",
    "max_strlen",
    "max_map_keys",
    "max_cat_bytes",
    "missing_probes",
    "print_maps_on_exit",
    "print_zero_rows",
    "show_debug_info",
    "stack_mode",
    "str_trunc_trailer",
];

/// These tune bpftrace's own workings, and change no fact that a script reports.
const WITHOUT_EFFECT: [&str; 7] = [
    "cache_user_symbols",
    "lazy_symbolication",
    "license",
    "log_size",
    "max_bpf_progs",
    "max_probes",
    "on_stack_limit",
];

/// What bprobe does in place of obeying these.
const UNHEEDED: [(&str, &str); 2] =
    [("cpp_demangle", "names are always demangled"), ("perf_rb_pages", "use --buffer-size")];

impl Parser<'_> {
    pub(super) fn config(&mut self, config: &mut Config) -> Result<()> {
        self.skip(1);
        self.expect("=")?;
        let open = self.expect("{")?;
        while self.is_before("}") {
            let (range, key) = (self.here(), key_of(self.word("a setting's name")?));
            if !is_known(&key) {
                let unheeded = UNHEEDED.map(|(key, _)| key);
                return Err(Error::request(format!("there is no setting `{}`", excerpt(&key)))
                    .at(range)
                    .suggest(&key, OBEYED.iter().chain(&WITHOUT_EFFECT).chain(&unheeded)));
            }
            self.expect("=")?;
            let value = self.setting_value()?;
            config.set(&key, &value).map_err(|error| error.at(self.behind()))?;
            if self.is_before("}") {
                self.expect(";")?;
            }
        }
        self.close("}", open)
    }

    fn setting_value(&mut self) -> Result<String> {
        let value = match self.peek(0) {
            Token::Word(word) => (*word).to_owned(),
            Token::Literal(ExprKind::String(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
            Token::Literal(ExprKind::Integer { value, .. }) => value.to_string(),
            _ => return Err(self.expected("the setting's value")),
        };
        self.skip(1);
        Ok(value)
    }
}

impl Config {
    /// As in bpftrace, a variable such as `BPFTRACE_MAX_STRLEN` wins over the script.
    pub(super) fn obey_environment(&mut self, variables: &[(String, String)]) -> Result<()> {
        for (name, value) in variables.iter().filter(|(name, _)| name.starts_with("BPFTRACE_")) {
            let key = key_of(name);
            if is_known(&key) {
                let blame =
                    |error: Error| error.hint(format!("the environment has {name}={value}"));
                self.set(&key, value).map_err(blame)?;
            } else {
                self.notes.push(format!("{name} has no effect on bprobe"));
            }
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let (word, wrong) =
            (value.to_lowercase(), |choices| Error::request(format!("`{key}` is {choices}")));
        let switch = || truth_of(value).ok_or_else(|| wrong("`true` or `false`"));
        let count = || {
            let count = script_integer(value).and_then(|it| u32::try_from(it).ok());
            count.filter(|it| *it > 0).ok_or_else(|| wrong("a positive number of 32 bits"))
        };
        match key {
            "default_binary" => self.default_binary = Some(value.to_owned()),
            "max_strlen" => self.max_strlen = Some(count()?),
            "max_map_keys" => self.max_map_keys = Some(count()?),
            "max_cat_bytes" => self.max_cat_bytes = Some(count()?),
            "missing_probes" => {
                self.missing_probes = match word.as_str() {
                    "error" => MissingProbes::Error,
                    "warn" => MissingProbes::Warn,
                    "ignore" => MissingProbes::Ignore,
                    _ => return Err(wrong("`error`, `warn` or `ignore`")),
                }
            }
            "print_maps_on_exit" => self.hides_maps_on_exit = !switch()?,
            "print_zero_rows" => self.hides_zero_rows = !switch()?,
            "show_debug_info" => self.shows_lines = switch()?,
            "stack_mode" => self.stack_mode = stack_mode(&word)?,
            "str_trunc_trailer" => self.cut_mark = Some(value.to_owned()),
            "cpp_demangle" if switch()? => {}
            _ => {
                let instead = UNHEEDED.iter().filter(|(own, _)| *own == key);
                self.notes.extend(instead.map(|(_, it)| format!("`{key}` has no effect: {it}")));
            }
        }
        Ok(())
    }
}

fn key_of(name: &str) -> String {
    let name = name.to_lowercase();
    name.strip_prefix("bpftrace_").unwrap_or(&name).to_owned()
}

fn is_known(key: &str) -> bool {
    OBEYED.contains(&key)
        || WITHOUT_EFFECT.contains(&key)
        || UNHEEDED.iter().any(|(own, _)| *own == key)
        || key.starts_with("unstable_")
}

pub(super) fn truth_of(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "true" | "1" | "on" | "yes" => Some(true),
        "false" | "0" | "off" | "no" => Some(false),
        _ => None,
    }
}

pub(crate) const STACK_MODES: [(&str, StackMode); 3] =
    [("bpftrace", StackMode::Names), ("perf", StackMode::Perf), ("raw", StackMode::Raw)];

pub(crate) fn stack_mode(word: &str) -> Result<StackMode> {
    let known = STACK_MODES.into_iter().find(|(name, _)| *name == word);
    known.map(|(_, mode)| mode).ok_or_else(|| {
        match word {
            "build_id" => unsupported("the stack mode `build_id`"),
            _ => Error::request(format!("there is no stack mode `{}`", excerpt(word))),
        }
        .hint("the modes are `bpftrace`, `perf` and `raw`")
    })
}
