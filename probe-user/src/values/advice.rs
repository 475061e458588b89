//! Saying why a site can't give a value, and where it can be had.

use std::collections::BTreeMap;

use probe_common::Status;

use super::Lowerer;
use crate::debuginfo::binary::Role;
use crate::debuginfo::dwarf::{Scope, Variable};
use crate::error::{Error, near_names};
use crate::lang::constants;

/// The most lines that a hint lists.
const MOST_LINES: usize = 8;

impl Lowerer<'_> {
    pub(crate) fn why_absent(&mut self, text: &str, status: Status) -> Error {
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        let visible = self.visible();
        let culprit = visible.iter().filter(|visible| words.contains(&visible.name.as_str())).find(
            |visible| self.read(visible).is_ok_and(|operand| operand.location.absence().is_some()),
        );
        let name = culprit.map_or(text, |visible| &visible.name);
        if let Some(module) = self.code().map(|code| code.binary)
            && matches!(module.role, Role::Module { is_loaded: false, .. })
            && status == Status::Unsupported
            && culprit.is_none_or(|visible| visible.is_static)
        {
            let message = format!("`{name}` has no address while {} is not loaded", module.name);
            return Error::request(message).hint("load the module first");
        }
        let error = Error::request(match status {
            Status::Unsupported => format!(
                "`{name}` is where probes can't reach, such as in a floating-point register or a virtual base class"
            ),
            _ => format!("`{name}` is optimized out at every site of this point"),
        });
        match (culprit.and_then(|visible| visible.variable.as_ref()), self.code()) {
            (Some(variable), Some(code)) => error.hint(code.scope.map(|scope| where_to_find(scope, variable)).unwrap_or_default()),
            (_, Some(code)) if code.symbol.is_some_and(|symbol| symbol.is_clone()) && code.scope.is_none() => {
                code.binary.explain_missing_dwarf(error.hint("the compiler changed this function's parameters; a register such as %di can still be read"))
            }
            _ => error.hint("`bprobe vars POINT` shows what can be read there"),
        }
    }

    pub(super) fn unknown_name(&mut self, name: &str) -> Error {
        let mut error = Error::request(format!("there is no `{name}` in scope here"));
        if !self.gives_advice {
            return error;
        }
        let visible = self.visible();
        let locals = || visible.iter().map(|visible| visible.name.as_str());
        let code = self.code();
        if near_names(name, locals()).is_empty() {
            let globals = code
                .and_then(|code| code.binary.dwarf())
                .into_iter()
                .flat_map(|dwarf| dwarf.global_names(crate::debuginfo::dwarf::Global::Variable));
            error = error.suggest(name, globals.chain(super::BARE_WORDS).chain(constants::names()));
        } else {
            error = error.suggest(name, locals());
        }
        let scope = code.and_then(|code| code.scope);
        let elsewhere = scope
            .into_iter()
            .flat_map(|scope| scope.instance().blocks())
            .flat_map(Scope::variables)
            .find(|variable| variable.name == name);
        if let Some((scope, variable)) = scope.zip(elsewhere) {
            error = error.hint(format!(
                "it is a local of this function; {}",
                where_to_find(scope, &variable)
            ));
        } else if !visible.is_empty() {
            error = error
                .hint(format!("in scope: {}", locals().take(20).collect::<Vec<_>>().join(", ")));
        } else if code.is_some_and(|code| code.scope.is_none() && code.is_function_start) {
            error = error.hint("`$arg1`, `$arg2` and so on need no debug info");
        }
        code.into_iter().fold(error, |error, code| code.binary.explain_missing_dwarf(error))
    }
}

/// The lines of the scope's function at which the variable has a location.
fn where_to_find(scope: Scope, variable: &Variable) -> String {
    let Some((file, first)) = scope.instance().declared_at() else {
        return "`bprobe vars POINT` shows what can be read".into();
    };
    let first = variable.die.declared_line().unwrap_or(first);
    let has_it = |row: &&crate::debuginfo::dwarf::Row| {
        let position = scope.unit().position_of(row);
        let in_scope = || {
            scope
                .instance()
                .block_of(position, row.line)
                .outwards()
                .flat_map(Scope::variables)
                .any(|other| other.die.id() == variable.die.id())
        };
        variable.die.describe(Some(position)).is_readable() && in_scope()
    };
    let statements = scope.rows().filter(|row| {
        row.is_statement && row.line > first && scope.unit().file_of(row) == Some(file)
    });
    // A probe goes on the first statement of its line, so a later one that has the variable is no help.
    let mut starts = BTreeMap::new();
    for row in statements.filter(|row| scope.instance().touches(row.address)) {
        let start = starts.entry(row.line).or_insert(row);
        if row.address < start.address {
            *start = row;
        }
    }
    let lines: Vec<u32> = starts.into_values().filter(has_it).map(|row| row.line).collect();
    let listed: Vec<String> = lines.iter().take(MOST_LINES).map(u32::to_string).collect();
    match lines.len() {
        0 => "the compiler kept it at no line of this function; try what it is computed from, or build with -Og".into(),
        count => format!("it can be read at {}:{}{}", file.rsplit('/').next().unwrap_or(file), listed.join(", "), if count > MOST_LINES { " and more" } else { "" }),
    }
}
