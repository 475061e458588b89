//! The `config` block.

use probe_host::error::{Error, Result};

use super::unsupported;
use crate::lang::ast::ExprKind;
use crate::lang::excerpt;
use crate::lang::lexer::Token;
use crate::lang::parser::Parser;
use crate::script::ast::{Config, MissingProbes};

const OBEYED: [&str; 6] = [
    "max_strlen",
    "max_map_keys",
    "missing_probes",
    "print_maps_on_exit",
    "print_zero_rows",
    "stack_mode",
];

/// These tune bpftrace's own workings, and change no fact that a script reports.
const IGNORED: [&str; 12] = [
    "cache_user_symbols",
    "cpp_demangle",
    "lazy_symbolication",
    "license",
    "log_size",
    "max_bpf_progs",
    "max_cat_bytes",
    "max_probes",
    "on_stack_limit",
    "perf_rb_pages",
    "show_debug_info",
    "str_trunc_trailer",
];

impl Parser<'_> {
    pub(super) fn config(&mut self, config: &mut Config) -> Result<()> {
        self.skip(1);
        self.expect("=")?;
        let open = self.expect("{")?;
        while self.is_before("}") {
            self.setting(config)?;
            if self.is_before("}") {
                self.expect(";")?;
            }
        }
        self.close("}", open)
    }

    fn switch(&mut self, key: &str) -> Result<bool> {
        match self.setting_value()?.as_str() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(self.wrong_value(key, "`true` or `false`")),
        }
    }

    fn setting(&mut self, config: &mut Config) -> Result<()> {
        let (range, written) = (self.here(), self.word("a setting's name")?.to_lowercase());
        let key = written.strip_prefix("bpftrace_").unwrap_or(&written);
        self.expect("=")?;
        match key {
            "max_strlen" => config.max_strlen = Some(self.count()?),
            "max_map_keys" => config.max_map_keys = Some(self.count()?),
            "missing_probes" => {
                config.missing_probes = match self.setting_value()?.as_str() {
                    "error" => MissingProbes::Error,
                    "warn" => MissingProbes::Warn,
                    "ignore" => MissingProbes::Ignore,
                    _ => return Err(self.wrong_value(key, "`error`, `warn` or `ignore`")),
                }
            }
            "print_maps_on_exit" => config.hides_maps_on_exit = !self.switch(key)?,
            "print_zero_rows" => config.hides_zero_rows = !self.switch(key)?,
            "stack_mode" => {
                if self.setting_value()? != "bpftrace" {
                    let error = unsupported("a `stack_mode` other than `bpftrace`");
                    return Err(error.at(self.behind()).hint("remove this setting"));
                }
            }
            _ if IGNORED.contains(&key) || key.starts_with("unstable_") => {
                self.setting_value()?;
            }
            _ => {
                return Err(Error::request(format!("there is no setting `{}`", excerpt(key)))
                    .at(range)
                    .suggest(key, OBEYED.iter().chain(&IGNORED)));
            }
        }
        Ok(())
    }

    fn setting_value(&mut self) -> Result<String> {
        let value = match self.peek(0) {
            Token::Word(word) => word.to_lowercase(),
            Token::Literal(ExprKind::String(bytes)) => {
                String::from_utf8_lossy(bytes).to_lowercase()
            }
            Token::Literal(ExprKind::Integer { value, .. }) => value.to_string(),
            _ => return Err(self.expected("the setting's value")),
        };
        self.skip(1);
        Ok(value)
    }

    fn wrong_value(&self, key: &str, choices: &str) -> Error {
        Error::request(format!("`{key}` is {choices}")).at(self.behind())
    }
}
