//! The calls that only scripts have: actions, the functions on maps, and stacks.

use probe_common::plan::{Side, Stmt};
use probe_host::error::Result;

use super::Handler;
use crate::lang::ast::{self, ExprKind};
use crate::values::{FrontEnd, Value};

impl Handler<'_> {
    /// `None` if this is none of them.
    pub(super) fn call(&mut self, name: &str, arguments: &[ast::Expr]) -> Result<Option<Value>> {
        if let Some(steps) = self.action(name, arguments)? {
            return Ok(Some(Value::Nothing(steps)));
        }
        let first = arguments.first().map(|first| &first.kind);
        match (name, first, arguments) {
            ("delete", Some(ExprKind::Map { name, key }), [_]) => self.delete(name, key.as_deref()),
            ("delete", Some(ExprKind::Map { name, key: None }), [_, key]) => {
                self.delete(name, Some(key))
            }
            ("has_key", Some(ExprKind::Map { name, key: None }), [_, key]) => {
                self.has_key(name, Some(key))
            }
            ("len", Some(ExprKind::Map { name, key: None }), [_]) => self.map_length(name),
            ("assert", _, [condition, message]) => self.assertion(condition, message),
            ("len", _, [stack]) if self.is_stack(stack) => self.depth_of(stack),
            ("find", Some(ExprKind::Map { name, key: None }), [_, key, result])
                if let ExprKind::Variable(variable) = &result.kind =>
            {
                self.find_row(name, key, variable)
            }
            ("kstack", ..) => self.stack(Side::Kernel, arguments),
            ("ustack" | "dw_ustack", ..) => self.stack(Side::User, arguments),
            (_, _, []) => return self.any_builtin(name),
            _ => return self.inquiry(name, arguments),
        }
        .map(Some)
    }

    /// Short for `if (!condition) { errorf(...); exit(1); }`.
    fn assertion(&mut self, condition: &ast::Expr, message: &ast::Expr) -> Result<Value> {
        let written = |kind| ast::Expr { kind, mark: message.mark.clone() };
        let format = written(ExprKind::String(b"assert failed: %s\n".into()));
        let holds = self.condition(condition)?;
        let complaint = self.action("errorf", &[format, message.clone()])?.unwrap_or_default();
        let end = self.action("exit", &[written(ExprKind::long(1))])?.unwrap_or_default();
        Ok(Value::Nothing(vec![Stmt::when(holds.is_zero(), [complaint, end].concat())]))
    }
}
