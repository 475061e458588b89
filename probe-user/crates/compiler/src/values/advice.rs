//! Saying why a site can't give a value, and where it can be had.

use std::borrow::Cow;
use std::collections::BTreeMap;

use probe_binary::debuginfo::binary::{Binary, Role};
use probe_binary::debuginfo::dwarf::{Global, LineRow, Scope, Variable};
use probe_binary::debuginfo::names::{demangle, short_name};
use probe_binary::debuginfo::symbols::SymbolKind;
use probe_binary::types::Kind;
use probe_common::Status;
use probe_common::plan::PlanBuilder;
use probe_common::site_info::SiteKind;
use probe_host::constants;
use probe_host::error::{Error, near_names, with_article};

use super::{Lowerer, Operand, Visible, convention, go_packages};
use crate::lang::ast::{Expr, ExprKind};
use crate::lang::lexer::is_word;
use crate::places::{CodeSpot, Spot};

/// The most lines that a hint lists.
const MOST_LINES: usize = 8;

impl Lowerer<'_> {
    pub(crate) fn why_absent(
        &mut self,
        text: &str,
        expr: &Expr,
        operand: &Operand,
        status: Status,
    ) -> Error {
        let words: Vec<&str> = text.split(|c| !is_word(c)).collect();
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
            Status::Unsupported => {
                // Parts of the expression are lowered again, which must not expand its macros twice.
                let expansions = std::mem::take(&mut self.expansions);
                let message = self.why_unsupported(text, expr, operand);
                self.expansions = expansions;
                message
            }
            _ => format!("`{name}` is optimized out at every site of this point"),
        });
        if operand.location.absence().is_none() && status == Status::Unsupported {
            return error.hint("add a type such as `:u64` or `:bytes`, or cast its address");
        }
        match (culprit.and_then(|visible| visible.variable.as_ref()), self.code()) {
            (Some(variable), Some(code)) => error.hint(code.scope.map(|scope| self.where_to_find(scope, variable)).unwrap_or_default()),
            (_, Some(code)) if code.symbol.is_some_and(|symbol| symbol.is_clone()) && code.scope.is_none() => {
                code.binary.explain_missing_dwarf(error.hint(format!("the compiler changed this function's parameters; a register such as {} can still be read", self.arch().argument_registers()[0])))
            }
            _ => error.hint("`bprobe vars POINT` shows what can be read there"),
        }
    }

    /// Names the innermost part of an expression that can't be read, and the obstacle.
    fn why_unsupported(&mut self, text: &str, expr: &Expr, operand: &Operand) -> String {
        for part in expr.kind.operands() {
            if let Ok(inner) = self.lower(part)
                && inner.location.absence() == Some(Status::Unsupported)
            {
                return self.why_unsupported(text, part, &inner);
            }
        }
        let name = text.get(expr.mark.range.clone()).unwrap_or(text);
        let code = self.code();
        let is_result = matches!(&expr.kind, ExprKind::Variable(word) | ExprKind::Name(word) if word.trim_start_matches('$') == "retval");
        let (ty, is_placed) = (with_article(&operand.ty), operand.location.absence().is_none());
        let obstacle = match operand.ty.kind() {
            _ if matches!(operand.form, super::Form::Pointee) => {
                "is a trait object, and the debug info has no vtable of its trait".to_owned()
            }
            Kind::Record(record) if is_placed && record.body().is_none() => {
                format!("is {ty}, which the debug info only declares")
            }
            _ if is_placed => format!("is {ty}, and the debug info doesn't say how to read that"),
            Kind::Float { .. } => {
                "is in a floating-point register, which probes can't reach".into()
            }
            _ if is_result && code.is_some_and(|code| convention::of(code).is_none()) => {
                format!(
                    "is {ty}, and no fixed calling convention says where this function returns it"
                )
            }
            _ if is_result => format!("is {ty}, which is returned where probes can't reach"),
            _ if matches!(expr.kind, ExprKind::Index { .. } | ExprKind::Slice { .. }) => {
                "needs a constant index, since the array is not in memory".into()
            }
            _ => "has a location that probes can't reach or compute".into(),
        };
        format!("`{name}` {obstacle}")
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
            let globals = self.spot.binary().map(variable_names).unwrap_or_default();
            let of_go = code.map(|code| go_packages::short_names(code.binary, &[Global::Variable]));
            let words = super::BARE_WORDS.into_iter().chain(constants::names()).map(Cow::from);
            let globals = globals.into_iter().chain(words);
            error = error.suggest(name, globals.chain(of_go.into_iter().flatten().map(Cow::from)));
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
                self.where_to_find(scope, &variable)
            ));
        } else if !visible.is_empty() {
            error = error
                .hint(format!("in scope: {}", locals().take(20).collect::<Vec<_>>().join(", ")));
        } else if code
            .is_some_and(|code| code.scope_with_variables().is_none() && code.is_function_start)
        {
            error = error.hint("`$arg1`, `$arg2` and so on need no debug info");
        }
        code.into_iter().fold(error, |error, code| code.binary.explain_missing_dwarf(error))
    }
}

/// The globals to suggest. A suggestion is not worth indexing a large file, so its symbols stand in.
fn variable_names(binary: &'static Binary) -> Vec<Cow<'static, str>> {
    let Some(dwarf) = binary.dwarf() else { return Vec::new() };
    if dwarf.has_global_names_at_hand() {
        return dwarf.global_names(Global::Variable).map(Cow::from).collect();
    }
    let symbols = binary.symbols().iter();
    let data = symbols.filter(|it| matches!(it.kind, SymbolKind::Object | SymbolKind::ThreadLocal));
    data.map(|symbol| match demangle(symbol.name) {
        Cow::Owned(name) => short_name(&name).into_owned().into(),
        plain => plain,
    })
    .collect()
}

impl Lowerer<'_> {
    /// The lines of the scope's function at which the variable has a location.
    fn where_to_find(&self, scope: Scope, variable: &Variable) -> String {
        let Some((file, first)) = scope.instance().declared_at() else {
            return "`bprobe vars POINT` shows what can be read".into();
        };
        let first = variable.die.declared_line().unwrap_or(first);
        let has_it = |row: &&LineRow| {
            let position = scope.unit().position_of(row);
            let code = self.code().map(|code| CodeSpot {
                position,
                scope: Some(scope.instance().block_of(position, row.line)),
                file: Some(file),
                line: Some(row.line),
                is_function_start: !code.is_inlined()
                    && scope.function().entry() == Some(row.address),
                ..code.clone()
            });
            let spot = Spot { kind: SiteKind::Line, code, ..self.spot.clone() };
            let mut scratch = PlanBuilder::default();
            let mut there = Lowerer::new(self.around, &spot, &mut scratch);
            let visible = there.visible();
            let is_it = |it: &&Visible| {
                it.variable.as_ref().is_some_and(|own| own.die.id() == variable.die.id())
            };
            visible.iter().find(is_it).is_some_and(|it| there.locate(it).absence().is_none())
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
        let lines: Vec<u32> =
            starts.into_values().filter(has_it).map(|row| row.line).take(MOST_LINES + 1).collect();
        let listed: Vec<String> = lines.iter().take(MOST_LINES).map(u32::to_string).collect();
        match lines.len() {
        0 => "the compiler kept it at no line of this function; try what it is computed from, or build with -Og".into(),
        count => format!("it can be read at {}:{}{}", file.rsplit('/').next().unwrap_or(file), listed.join(", "), if count > MOST_LINES { " and more" } else { "" }),
    }
    }
}
