//! `print`, `clear` and `zero` of a whole map, which user space carries out a moment later.

use probe_common::plan::{PlanBuilder, Reset, Stmt, Table, TableId};
use probe_common::script::Action;
use probe_common::site_info::SiteKind;
use probe_host::error::Result;

use super::Handler;
use crate::lang::ast::{self, ExprKind, StmtKind};
use crate::values::{FrontEnd, Ty, Value};

/// How far a `print` looks ahead, so that a long block costs no more than its length.
const FARTHEST: usize = 256;

/// A `print` of a map that takes over a later `clear` or `zero`, so that no hit falls between.
pub(super) struct Fusion<'a> {
    map: &'a str,
    limits: &'a [ast::Expr],
    reset: Reset,
    /// How many statements after the `print` the other one stands.
    pub(super) distance: usize,
}

impl<'a> Fusion<'a> {
    pub(super) fn starting(body: &'a [ast::Stmt]) -> Option<Self> {
        let ("print", [map, limits @ ..]) = call(body.first()?)? else { return None };
        let map = whole_map(map).filter(|_| limits.len() <= 2)?;
        let is_on_map =
            |arguments: &[ast::Expr]| arguments.first().and_then(whole_map) == Some(map);
        let calls = body
            .iter()
            .take(FARTHEST)
            .map_while(call)
            .take_while(|(function, _)| *function != "exit");
        let (distance, (function, arguments)) =
            calls.enumerate().skip(1).find(|(_, (_, arguments))| is_on_map(arguments))?;
        let reset = reset_of(function).filter(|_| arguments.len() == 1)?;
        Some(Self { map, limits, reset, distance })
    }
}

fn call(stmt: &ast::Stmt) -> Option<(&str, &[ast::Expr])> {
    match &stmt.kind {
        StmtKind::Expr(ast::Expr { kind: ExprKind::Call { name, arguments }, .. }) => {
            Some((name, arguments))
        }
        _ => None,
    }
}

/// The name of a map that stands without a key.
fn whole_map(expr: &ast::Expr) -> Option<&str> {
    if let ExprKind::Map { name, key: None } = &expr.kind { Some(name) } else { None }
}

fn reset_of(function: &str) -> Option<Reset> {
    match function {
        "clear" => Some(Reset::Empty),
        "zero" => Some(Reset::Zeros),
        _ => None,
    }
}

/// Gives a table two generations, so that it can be reset while probes fire and lose nothing.
pub(super) fn make_rotate(plan: &mut PlanBuilder, table: TableId) {
    let tables = &mut plan.plan_mut().tables;
    let has_switch = tables.iter().filter(|table| table.rotates).count() < Table::SWITCHES;
    tables[table.index()].rotates |= has_switch;
}

impl Handler<'_> {
    /// `None` if this is no call of such a function.
    pub(super) fn map_action(
        &mut self,
        function: &str,
        arguments: &[ast::Expr],
    ) -> Result<Option<Vec<Stmt>>> {
        let Some((first, rest)) = arguments.split_first() else { return Ok(None) };
        match (whole_map(first), reset_of(function)) {
            (Some(map), None) if function == "print" && rest.len() <= 2 => {
                self.ask_for(map, Some(rest), None).map(Some)
            }
            (Some(map), reset @ Some(_)) if rest.is_empty() => {
                self.ask_for(map, None, reset).map(Some)
            }
            _ => Ok(None),
        }
    }

    pub(super) fn fused(&mut self, fusion: &Fusion<'_>) -> Result<Vec<Stmt>> {
        self.ask_for(fusion.map, Some(fusion.limits), Some(fusion.reset))
    }

    /// With `limits`, the map is printed.
    fn ask_for(
        &mut self,
        map: &str,
        limits: Option<&[ast::Expr]>,
        reset: Option<Reset>,
    ) -> Result<Vec<Stmt>> {
        let action = Action::Map { index: self.map_index(map)?, prints: limits.is_some(), reset };
        let is_in_kernel = !self.map_type(map)?.is_in_user_space();
        if reset.is_some() && is_in_kernel && self.site.spot.kind != SiteKind::End {
            let table = self.map_table(map)?;
            make_rotate(self.lowerer.plan, table);
        }
        let limits = limits.into_iter().flatten();
        let limits = limits
            .map(|limit| Ok((Value::Word(Ty::U64, self.integer(limit)?.1), limit.mark.label())))
            .collect::<Result<_>>()?;
        self.emit(action, limits)
    }
}
