//! What only a script's expressions have: variables, maps, tuples and blocks. `values` lowers the rest.

use probe_binary::types::Type;
use probe_host::error::{Error, Result};

use super::{Handler, usage};
use crate::lang::ast::{self, Binary, ExprKind, TypeName, Unary};
use crate::lang::limits::weight;
use crate::values::{EntryValue, FrontEnd, Lowerer, Operand, Value};

impl<'a> FrontEnd<'a> for Handler<'a> {
    fn lowerer(&mut self) -> &mut Lowerer<'a> {
        &mut self.lowerer
    }

    fn own_value(&mut self, expr: &ast::Expr) -> Result<Option<Value>> {
        self.choose_typed_result(&expr.kind);
        if let Some(value) = self.with_reference(expr)? {
            return Ok(Some(value));
        }
        match &expr.kind {
            ExprKind::Name(_) if self.typed_result.as_ref() == Some(&expr.mark.range) => {
                self.lowerer.result().map(Value::Object)
            }
            ExprKind::Name(name) => self.name(name),
            ExprKind::Variable(name) => self.read_variable(name),
            ExprKind::Map { name, key } => {
                let (key, fill) = self.key(name, key.as_deref())?;
                self.read_row(name, key, fill)
            }
            ExprKind::Tuple(parts) => {
                let parts = parts.iter().map(|part| self.value(part)).collect::<Result<_>>();
                parts.map(|parts| Value::Tuple(parts, None))
            }
            ExprKind::Record(fields) => {
                let fields = fields.iter().map(|(name, part)| Ok((name, self.value(part)?)));
                fields.collect::<Result<Vec<_>>>().map(Value::record)
            }
            ExprKind::Member { of, name, .. } if matches!(&of.kind, ExprKind::Name(args) if args == "args") => {
                self.named_argument(name).map(Value::Object)
            }
            ExprKind::Step { target, by, gives_old } => {
                self.stepped(target, *by, *gives_old, &expr.mark)
            }
            ExprKind::Block(body, last) => self.scoped(|handler| {
                let body = handler.statements(body)?;
                let value = last
                    .as_ref()
                    .map_or(Ok(Value::Nothing(Vec::new())), |last| handler.value(last))?;
                handler.lowerer.after(value, body)
            }),
            ExprKind::Call { name, arguments } => return self.call(name, arguments),
            ExprKind::String(text) => return self.spend(weight(text.len())).map(|()| None),
            ExprKind::Binary(op, left, right) if tests_sign_of_result(*op, left, right) => {
                return self.note_unsigned_result(left).map(|()| None);
            }
            _ => return Ok(None),
        }
        .map(Some)
    }

    fn resolve_type(&self, name: &TypeName) -> Result<Type> {
        self.program.definitions.spelled(&self.lowerer, name).map_err(Error::unmarked)
    }

    /// A script's expressions can have effects, so equal ones are still saved apart.
    fn save_at_entry(&mut self, wanted: &EntryValue) -> Result<Operand> {
        self.declared += 1;
        let what = format!("entry {}", self.declared);
        let (program, site, id, inference, declared) =
            (self.program, self.site, self.id, &mut *self.inference, &mut self.declared);
        self.lowerer.carry_from_entry(&what, |entry| {
            let mut lowerer = Lowerer::new(entry.around, entry.spot, entry.plan);
            lowerer.builder = std::mem::take(&mut entry.builder);
            let mut handler = Handler::new(lowerer, program, inference, site, id);
            handler.declared = *declared;
            let operand = wanted.lower(&mut handler);
            *declared = handler.declared;
            entry.builder = handler.lowerer.builder;
            operand
        })
    }

    fn charge(&mut self, value: &Value) -> Result<()> {
        self.spend(1 + value.node_count())
    }

    fn unknown_function(&self, name: &str) -> Error {
        usage::bad_call(name)
    }
}

impl Handler<'_> {
    pub(super) fn constant(&mut self, expr: &ast::Expr) -> Result<i64> {
        self.call_argument(expr)?.constant(&self.lowerer)
    }

    pub(super) fn format(&mut self, expr: &ast::Expr) -> Result<String> {
        self.call_argument(expr)?.format(&mut self.lowerer)
    }

    /// `retval` is the raw register, as in bpftrace. But where the expression uses it as the struct
    /// or the library type that the function returns, it is that.
    fn choose_typed_result(&mut self, user: &ExprKind) {
        let used: &ast::Expr = match user {
            ExprKind::Member { of, .. } | ExprKind::Index { of, .. } => of,
            ExprKind::Binary(Binary::Eq | Binary::Ne, left, _) => left,
            ExprKind::Call { name, arguments }
                if ["print", "len", "contains", "startswith"].contains(&name.as_str())
                    && let Some(first) = arguments.first() =>
            {
                first
            }
            _ => return,
        };
        if !matches!(&used.kind, ExprKind::Name(name) if name == "retval") {
            return;
        }
        let Some(result) = self.lowerer.result().ok().filter(|it| it.ty.record().is_some()) else {
            return;
        };
        let is_typed = match user {
            ExprKind::Binary(_, _, right) => match &right.kind {
                ExprKind::Name(name) => self.lowerer.is_named(&result, name).is_some(),
                ExprKind::String(_) => result.is_library_text(),
                ExprKind::Member { .. } => result.ty.name() == Some("error"),
                _ => false,
            },
            ExprKind::Call { name, .. } if name == "print" => result.location.absence().is_none(),
            _ => true,
        };
        self.typed_result = is_typed.then(|| used.mark.range.clone());
    }

    fn note_unsigned_result(&mut self, retval: &ast::Expr) -> Result<()> {
        if matches!(self.value(retval)?, Value::Word(ty, _) if ty.is_wide_unsigned()) {
            let note =
                "`retval` is a `uint64`, and never below 0; for an `int`, write `(int32)retval`";
            self.inference.notes.insert(note.into());
        }
        Ok(())
    }
}

/// As in `retval < 0` and `retval == -2`.
fn tests_sign_of_result(op: Binary, left: &ast::Expr, right: &ast::Expr) -> bool {
    matches!(&left.kind, ExprKind::Name(name) if name == "retval")
        && matches!(
            (op, &right.kind),
            (Binary::Lt | Binary::Ge, ExprKind::Integer { value: 0, .. })
                | (Binary::Eq | Binary::Ne, ExprKind::Unary(Unary::Negate, _))
        )
}
