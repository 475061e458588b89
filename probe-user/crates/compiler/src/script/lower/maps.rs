//! Reading, writing and looping over `@maps`.

use probe_common::aggregate::Figure;
use probe_common::plan::{
    BinaryOp, BufferId, BufferRange, Expr, Fold, Stmt, TableId, UnaryOp, Update, Width,
};
use probe_host::error::{Error, Result, with_article};

use super::map_types::{Held, measure_of};
use super::{Handler, LastResort};
use crate::lang::ast::{self, Binary};
use crate::values::{FrontEnd, Ty, Value};

/// A loop over a map's rows that still lacks its body.
pub(super) struct EachRow(TableId, BufferId, BufferId);

impl EachRow {
    pub(super) fn running(self, body: Vec<Stmt>) -> Stmt {
        Stmt::ForEach { table: self.0, key: self.1, value: self.2, body }
    }
}

impl Handler<'_> {
    pub(super) fn key(
        &mut self,
        name: &str,
        key: Option<&ast::Expr>,
    ) -> Result<(BufferId, Vec<Stmt>)> {
        self.check_series_key(name, key)?;
        let value = key.map_or(Ok(Value::Tuple(Vec::new(), None)), |key| self.value(key))?;
        let value = self.lowerer.as_key(value)?;
        let (own, known) = (self.lowerer.type_of(&value)?, self.map_type(name)?.key.clone());
        let ty = self.widen(known.as_ref(), &own).ok_or_else(|| {
            let spell = |ty: &Ty| {
                if ty.size() == 0 {
                    "no key".to_owned()
                } else {
                    format!("{} as its key", with_article(ty))
                }
            };
            Error::request(format!(
                "`{name}` has {} elsewhere, and {} here",
                known.as_ref().map(spell).unwrap_or_default(),
                spell(&own)
            ))
        })?;
        self.map_type(name)?.key = Some(ty.clone());
        let (range, fill) = self.lowerer.fresh_copy(value, &ty)?;
        Ok((range.buffer, fill))
    }

    /// The value of a row that is in a buffer, once `fill` has run.
    fn row_value(
        &mut self,
        name: &str,
        fill: impl FnOnce(BufferRange) -> Vec<Stmt>,
    ) -> Result<(BufferId, Value)> {
        let guess = (self.inference.last_resort == LastResort::Integers)
            .then_some(Held::Plain(Ty::Literal));
        let held = self.map_type(name)?.held.clone().or(guess);
        match held.ok_or_else(|| Error::request(format!("`{name}` has no type yet")))? {
            Held::Plain(ty) => {
                let row = self.lowerer.builder.buffer(ty.size().max(8));
                Ok((row.buffer, Value::in_buffer(ty, row, fill(row))))
            }
            Held::Measured { function, kind, figure, input } => {
                let measure = measure_of(kind, &input, self.program);
                let row = self.lowerer.builder.buffer(measure.cells() * 8);
                let value = match measure.figure(figure, |cell| row.peek(cell * 8, Width::W64)) {
                    Some(value) => Value::Word(
                        Ty::Int { bits: 64, signed: measure.signed && figure != Figure::Count },
                        value.after(fill(row)),
                    ),
                    None => {
                        return Err(Error::request(format!(
                            "`{name}` holds {function}(), which can only be printed"
                        )));
                    }
                };
                Ok((row.buffer, value))
            }
        }
    }

    /// A key that isn't there reads as zero, or as an empty string.
    pub(super) fn read_row(
        &mut self,
        name: &str,
        key: BufferId,
        mut fill: Vec<Stmt>,
    ) -> Result<Value> {
        let (table, found) = (self.map_table(name)?, self.lowerer.builder.local());
        let lookup = |row: BufferRange| {
            fill.extend([
                Stmt::Lookup { table, key: Some(key), value: Some(row.buffer), found },
                Stmt::when(Expr::Local(found).is_zero(), vec![Stmt::Clear(row.buffer)]),
            ]);
            fill
        };
        Ok(self.row_value(name, lookup)?.1)
    }

    pub(super) fn has_key(&mut self, name: &str, key: Option<&ast::Expr>) -> Result<Value> {
        let ((key, mut fill), table, found) =
            (self.key(name, key)?, self.map_table(name)?, self.lowerer.builder.local());
        fill.push(Stmt::Lookup { table, key: Some(key), value: None, found });
        Ok(Value::boolean(Expr::Local(found).after(fill)))
    }

    /// `find(@map, KEY, $variable)`: whether the row is there, with its value in the variable if so.
    pub(super) fn find_row(
        &mut self,
        name: &str,
        key: &ast::Expr,
        variable: &str,
    ) -> Result<Value> {
        self.key_of_variable(variable)?;
        let ((key, mut fill), table, found) =
            (self.key(name, Some(key))?, self.map_table(name)?, self.lowerer.builder.local());
        let (row, value) = self.row_value(name, |_| Vec::new())?;
        fill.extend([
            Stmt::Lookup { table, key: Some(key), value: Some(row), found },
            Stmt::when(found.into(), self.assign_variable(variable, value, "find()")?),
        ]);
        Ok(Value::boolean(Expr::Local(found).after(fill)))
    }

    pub(super) fn delete(&mut self, name: &str, key: Option<&ast::Expr>) -> Result<Value> {
        let ((key, mut fill), table, found) =
            (self.key(name, key)?, self.map_table(name)?, self.lowerer.builder.local());
        let was_known = std::mem::replace(&mut self.map_type(name)?.has_deletions, true);
        self.inference.has_changed |= !was_known && self.program.options.has_metrics;
        fill.push(Stmt::Delete { table, key, found: Some(found) });
        Ok(Value::boolean(Expr::Local(found).after(fill)))
    }

    fn hold_plain(&mut self, name: &str, own: &Ty) -> Result<Ty> {
        let known = match self.map_type(name)?.held.clone() {
            Some(Held::Measured { function, .. }) => {
                return Err(Error::request(format!(
                    "`{name}` holds {function}() elsewhere, and a plain `{own}` here"
                )));
            }
            Some(Held::Plain(known)) => Some(known),
            None => None,
        };
        let mismatch = || {
            Error::request(format!(
                "`{name}` holds {} elsewhere, and {} here",
                with_article(known.as_ref().unwrap_or(own)),
                with_article(&own)
            ))
        };
        let ty = self.widen(known.as_ref(), own).ok_or_else(mismatch)?;
        self.map_type(name)?.held = Some(Held::Plain(ty.clone()));
        Ok(ty)
    }

    /// A buffer with the value as the map holds it, once the statements have run.
    pub(super) fn row_for(&mut self, name: &str, value: Value) -> Result<(BufferRange, Vec<Stmt>)> {
        // A row outlives the hit, and what a library type holds may not.
        let value = self.lowerer.as_row(value)?;
        let ty = self.hold_plain(name, &self.lowerer.type_of(&value)?)?;
        self.lowerer.fresh_copy(value, &ty)
    }

    pub(super) fn store_row(
        &mut self,
        name: &str,
        key: BufferId,
        row: BufferRange,
    ) -> Result<Stmt> {
        Ok(Stmt::Store {
            table: self.map_table(name)?,
            key: Some(key),
            value: row.buffer,
            stored: None,
        })
    }

    /// `+=` and `-=` on an integer lose nothing to other CPUs.
    pub(super) fn add_to_row(
        &mut self,
        name: &str,
        key: BufferId,
        op: Binary,
        amount: &Value,
    ) -> Result<Option<Stmt>> {
        let (Value::Word(ty @ (Ty::Int { .. } | Ty::Literal | Ty::Bool), amount), false) =
            (amount, matches!(self.map_type(name)?.held, Some(Held::Plain(Ty::Pointer(..)))))
        else {
            return Ok(None);
        };
        self.hold_plain(
            name,
            &if op == Binary::Sub {
                Ty::I64
            } else if matches!(ty, Ty::Literal) {
                Ty::Literal
            } else {
                Ty::Int { bits: 64, signed: ty.is_signed() }
            },
        )?;
        let value =
            if op == Binary::Sub { amount.clone().unary(UnaryOp::Negate) } else { amount.clone() };
        Ok(Some(Stmt::Accumulate {
            table: self.map_table(name)?,
            key: Some(key),
            updates: vec![Update { cell: Expr::Const(0), fold: Fold::Add, value }],
        }))
    }

    fn each_row(&mut self, name: &str) -> Result<(EachRow, BufferRange)> {
        self.check_series_key(name, None)?;
        let (table, ty) = (self.map_table(name)?, self.map_type(name)?.clone());
        let size = self.lowerer.plan.plan_mut().table(table).value_size();
        let (key, row) =
            (self.lowerer.builder.buffer(ty.key_size()), self.lowerer.builder.buffer(size));
        Ok((EachRow(table, key.buffer, row.buffer), key))
    }

    /// A loop over the map, and the tuple of key and value in it. None while nothing fills the map.
    pub(super) fn rows(&mut self, name: &str) -> Result<Option<(EachRow, Value)>> {
        let Some(key_type) = self.map_type(name)?.key.clone() else { return Ok(None) };
        if key_type.size() == 0 {
            return Err(Error::request(format!("`{name}` has no keys to loop over")));
        }
        let ((EachRow(table, ..), key), (row, value)) =
            (self.each_row(name)?, self.row_value(name, |_| Vec::new())?);
        Ok(Some((
            EachRow(table, key.buffer, row),
            Value::Tuple(vec![Value::in_buffer(key_type, key, Vec::new()), value], None),
        )))
    }

    pub(super) fn map_length(&mut self, name: &str) -> Result<Value> {
        let ((each, _), count) = (self.each_row(name)?, self.lowerer.builder.local());
        let body = vec![
            Stmt::Set(count, Expr::Const(0)),
            each.running(vec![Stmt::Set(count, Expr::Local(count).with_const(BinaryOp::Add, 1))]),
        ];
        Ok(Value::Word(Ty::I64, Expr::Local(count).after(body)))
    }
}
