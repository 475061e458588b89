//! `@maps`: their types, and reading, writing and aggregating in them.

use probe_common::aggregate::{Kind, Measure, linear_steps};
use probe_common::plan::{
    BinaryOp, BufferId, Expr, Fold, Span, Stmt, Table, TableId, UnaryOp, Update, Width,
};
use probe_common::record::Shape;
use probe_common::script::{Content, Figure, Map};

use super::types::Ty;
use super::value::Value;
use super::{Handler, Program};
use crate::compile::{PlanBuilder, interned_shape};
use crate::error::{Error, Result};
use crate::lang::ast::Binary;
use crate::script::ast;

const MAX_LINEAR_BUCKETS: u64 = 1000;

#[derive(Clone, Default)]
pub(super) struct MapType {
    /// An empty tuple for a map without keys.
    key: Option<Ty>,
    held: Option<Held>,
}

#[derive(Clone)]
enum Held {
    Plain(Ty),
    /// With the function that fills it, and the type of that function's input.
    Measured {
        function: String,
        kind: Kind,
        figure: Figure,
        input: Ty,
    },
}

/// A loop over a map's rows that still lacks its body.
pub(super) struct EachRow(TableId, BufferId, BufferId);

impl EachRow {
    pub(super) fn running(self, body: Vec<Stmt>) -> Stmt {
        Stmt::ForEach { table: self.0, key: self.1, value: self.2, body }
    }
}

pub(super) fn figure_of(function: &str) -> Option<Figure> {
    Some(match function {
        "count" => Figure::Count,
        "sum" => Figure::Sum,
        "min" => Figure::Min,
        "max" => Figure::Max,
        "avg" => Figure::Avg,
        "stats" => Figure::Stats,
        "hist" | "lhist" => Figure::Buckets,
        _ => return None,
    })
}

fn measure_of(kind: Kind, input: &Ty) -> Measure {
    Measure {
        kind,
        signed: !matches!(input, Ty::Int { bits: 64, signed: false } | Ty::Pointer(..)),
    }
}

impl Program<'_> {
    pub(super) fn stack_shape(
        &self,
        plan: &mut PlanBuilder,
        side: probe_common::plan::Side,
    ) -> Shape {
        const STACKS: u32 = 10_240;
        interned_shape(plan, side, self.max_keys.max(STACKS), false)
    }

    /// Makes a stack's shape name this round's table.
    pub(super) fn current_shape(&self, plan: &mut PlanBuilder, shape: &Shape) -> Shape {
        if let Shape::InternedStack { form, .. } = shape {
            self.stack_shape(plan, form.side())
        } else {
            shape.clone()
        }
    }
}

impl MapType {
    pub(super) fn has_value_type(&self) -> bool {
        self.held.is_some()
    }

    fn key_size(&self) -> u32 {
        self.key.as_ref().map_or(0, Ty::size).max(8)
    }

    fn table(&self, name: &str, program: &Program<'_>, plan: &mut PlanBuilder) -> TableId {
        let declared = program.script.maps.iter().find(|map| map.name == name);
        let has_keys = self.key.as_ref().is_some_and(|key| key.size() > 0);
        let max_keys = if has_keys {
            declared.and_then(|map| map.max_keys).unwrap_or(program.max_keys)
        } else {
            1
        };
        let plain = |cells| Table {
            name: name.into(),
            key_size: self.key_size(),
            cells,
            max_cells: Vec::new(),
            max_keys,
            evicts: false,
            rotates: false,
        };
        let table = match &self.held {
            Some(Held::Measured { kind, input, .. }) => {
                measure_of(*kind, input).table(name.into(), self.key_size(), max_keys)
            }
            Some(Held::Plain(ty)) => plain(ty.size().max(8) / 8),
            None => plain(1),
        };
        plan.table(Table { evicts: has_keys && declared.is_some_and(|map| map.evicts), ..table })
    }

    pub(super) fn describe(
        &self,
        name: &str,
        program: &Program<'_>,
        plan: &mut PlanBuilder,
    ) -> Map {
        let table = self.table(name, program, plan);
        let mut current = |shape: &Shape| program.current_shape(plan, shape);
        let key = self
            .key
            .iter()
            .flat_map(Ty::parts)
            .map(|(offset, part)| part.slot(offset, &mut current))
            .collect();
        let content = match &self.held {
            Some(Held::Measured { kind, figure, input, .. }) => {
                Content::Measured(measure_of(*kind, input), *figure)
            }
            Some(Held::Plain(ty)) => Content::Plain(ty.slot(0, &mut current)),
            None => Content::Plain(Ty::Literal.slot(0, &mut current)),
        };
        Map { name: name.to_owned(), table, key, content }
    }
}

impl Handler<'_> {
    fn map_type(&mut self, name: &str) -> Result<&mut MapType> {
        let maps = &mut self.inference.maps;
        if !maps.contains_key(name) {
            return Err(
                Error::request(format!("nothing assigns to `{name}`")).suggest(name, maps.keys())
            );
        }
        Ok(maps.entry(name.to_owned()).or_default())
    }

    /// Its place among the plan's maps.
    pub(super) fn map_index(&mut self, name: &str) -> Result<usize> {
        self.map_type(name)?;
        Ok(self.inference.maps.keys().take_while(|other| *other != name).count())
    }

    fn map_table(&mut self, name: &str) -> Result<TableId> {
        Ok(self.map_type(name)?.clone().table(name, self.program, self.lowerer.plan))
    }

    /// Widens a known type to take in another, and notes that for the next round.
    fn widen(&mut self, known: Option<&Ty>, own: &Ty) -> Option<Ty> {
        let both = known.map_or(Some(own.clone()), |known| known.unify(own))?;
        self.inference.has_changed |= known.is_none_or(|known| !known.is_like(&both));
        Some(both)
    }

    fn key(
        &mut self,
        name: &str,
        key: Option<&ast::Expr>,
    ) -> Result<(Option<BufferId>, Vec<Stmt>)> {
        let value = key.map_or(Ok(Value::Tuple(Vec::new())), |key| self.value(key))?;
        let (own, known) = (self.type_of(&value)?, self.map_type(name)?.key.clone());
        let ty = self.widen(known.as_ref(), &own).ok_or_else(|| {
            let spell = |ty: &Ty| {
                if ty.size() == 0 { "no key".to_owned() } else { format!("a `{ty}` as its key") }
            };
            Error::request(format!(
                "`{name}` has {} elsewhere, and {} here",
                known.as_ref().map(spell).unwrap_or_default(),
                spell(&own)
            ))
        })?;
        self.map_type(name)?.key = Some(ty.clone());
        let (span, fill) = self.fresh_copy(value, &ty)?;
        Ok((Some(span.buffer), fill))
    }

    /// The value of a row that is in a buffer, once `fill` has run.
    fn row_value(
        &mut self,
        name: &str,
        fill: impl FnOnce(Span) -> Vec<Stmt>,
    ) -> Result<(BufferId, Value)> {
        let guess = self.inference.guesses_integers.then_some(Held::Plain(Ty::Literal));
        let held = self.map_type(name)?.held.clone().or(guess);
        match held.ok_or_else(|| Error::request(format!("`{name}` has no type yet")))? {
            Held::Plain(ty) => {
                let row = self.lowerer.builder.buffer(ty.size().max(8));
                Ok((row.buffer, Value::load(ty, row, fill(row))))
            }
            Held::Measured { function, kind, figure, input } => {
                let measure = measure_of(kind, &input);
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
    pub(super) fn read_map(&mut self, name: &str, key: Option<&ast::Expr>) -> Result<Value> {
        let ((key, mut fill), table, found) =
            (self.key(name, key)?, self.map_table(name)?, self.lowerer.builder.local());
        let lookup = |row: Span| {
            fill.extend([
                Stmt::Lookup { table, key, value: Some(row.buffer), found },
                Stmt::when(Expr::Local(found).is_zero(), vec![Stmt::Clear(row.buffer)]),
            ]);
            fill
        };
        Ok(self.row_value(name, lookup)?.1)
    }

    pub(super) fn has_key(&mut self, name: &str, key: Option<&ast::Expr>) -> Result<Value> {
        let ((key, mut fill), table, found) =
            (self.key(name, key)?, self.map_table(name)?, self.lowerer.builder.local());
        fill.push(Stmt::Lookup { table, key, value: None, found });
        Ok(Value::boolean(Expr::Local(found).after(fill)))
    }

    pub(super) fn delete(&mut self, name: &str, key: Option<&ast::Expr>) -> Result<Value> {
        let ((key, mut fill), table, found) =
            (self.key(name, key)?, self.map_table(name)?, self.lowerer.builder.local());
        fill.extend(key.map(|key| Stmt::Delete { table, key, found: Some(found) }));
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
                "`{name}` holds a `{}` elsewhere, and a `{own}` here",
                known.as_ref().unwrap_or(own)
            ))
        };
        let ty = self.widen(known.as_ref(), own).ok_or_else(mismatch)?;
        self.map_type(name)?.held = Some(Held::Plain(ty.clone()));
        Ok(ty)
    }

    pub(super) fn write_map(
        &mut self,
        name: &str,
        key: Option<&ast::Expr>,
        value: Value,
    ) -> Result<Vec<Stmt>> {
        let ty = self.hold_plain(name, &self.type_of(&value)?)?;
        let ((row, fill), (key, fill_key)) = (self.fresh_copy(value, &ty)?, self.key(name, key)?);
        Ok([
            fill,
            fill_key,
            vec![Stmt::Store {
                table: self.map_table(name)?,
                key,
                value: row.buffer,
                stored: None,
            }],
        ]
        .concat())
    }

    /// `+=` and `-=` on an integer lose nothing to other CPUs.
    pub(super) fn add_to_map(
        &mut self,
        name: &str,
        key: Option<&ast::Expr>,
        op: Binary,
        amount: &Value,
    ) -> Result<Option<Vec<Stmt>>> {
        let (Value::Word(ty @ (Ty::Int { .. } | Ty::Literal | Ty::Bool), amount), false) =
            (amount, matches!(self.map_type(name)?.held, Some(Held::Plain(Ty::Pointer(..)))))
        else {
            return Ok(None);
        };
        self.hold_plain(
            name,
            &if matches!(ty, Ty::Literal) {
                Ty::Literal
            } else {
                Ty::Int { bits: 64, signed: ty.is_signed() }
            },
        )?;
        let (key, mut body) = self.key(name, key)?;
        let value =
            if op == Binary::Sub { amount.clone().unary(UnaryOp::Negate) } else { amount.clone() };
        body.push(Stmt::Accumulate {
            table: self.map_table(name)?,
            key,
            updates: vec![Update { cell: Expr::Const(0), fold: Fold::Add, value }],
        });
        Ok(Some(body))
    }

    pub(super) fn measure(
        &mut self,
        name: &str,
        key: Option<&ast::Expr>,
        function: &str,
        figure: Figure,
        arguments: &[ast::Expr],
    ) -> Result<Vec<Stmt>> {
        let (kind, input) = match (function, arguments) {
            ("count", []) => (Kind::Count, None),
            ("sum", [input]) => (Kind::Sum, Some(input)),
            ("min" | "max" | "avg" | "stats", [input]) => (Kind::Stats, Some(input)),
            ("hist", [input]) => (Kind::Hist, Some(input)),
            ("hist", [input, finer]) if self.constant(finer)? == 0 => (Kind::Hist, Some(input)),
            ("hist", [_, _]) => {
                return Err(Error::request("hist() with finer buckets is not supported")
                    .hint("use lhist(), or `bprobe attach --quantiles`"));
            }
            ("lhist", [input, min, max, step]) => {
                let (min, max, step) =
                    (self.constant(min)?, self.constant(max)?, self.constant(step)?);
                if min >= max
                    || step <= 0
                    || linear_steps(min, max, step.cast_unsigned()) > MAX_LINEAR_BUCKETS
                {
                    return Err(Error::request(format!(
                        "lhist() needs a minimum below its maximum, and at most {MAX_LINEAR_BUCKETS} steps between them"
                    )));
                }
                (Kind::LinearHist { min, max, step: step.cast_unsigned() }, Some(input))
            }
            ("count", _) => return Err(Error::request("count() takes no argument")),
            ("lhist", _) => return Err(Error::request("write lhist(VALUE, MIN, MAX, STEP)")),
            _ => return Err(Error::request(format!("{function}() takes one argument"))),
        };
        let (own, value) =
            input.map_or(Ok((Ty::Literal, Expr::Const(0))), |input| self.integer(input))?;
        let known = match self.map_type(name)?.held.clone() {
            Some(Held::Measured { function: other, kind: same, input, .. })
                if other == function && same == kind =>
            {
                Some(input)
            }
            Some(Held::Measured { function: other, .. }) if other == function => {
                return Err(Error::request(format!("`{name}` has other bounds elsewhere")));
            }
            Some(Held::Measured { function: other, .. }) => {
                return Err(Error::request(format!(
                    "`{name}` holds {other}() elsewhere, and {function}() here"
                ))
                .hint("give each its own map"));
            }
            Some(Held::Plain(ty)) => {
                return Err(Error::request(format!(
                    "`{name}` holds a plain `{ty}` elsewhere, and {function}() here"
                )));
            }
            None => None,
        };
        let input = self.widen(known.as_ref(), &own).unwrap_or(Ty::I64);
        let measure = measure_of(kind, &input);
        self.map_type(name)?.held =
            Some(Held::Measured { function: function.to_owned(), kind, figure, input });
        let mut body = Vec::new();
        let updates = measure.updates(value, &mut self.lowerer.builder, &mut body);
        let (key, fill) = self.key(name, key)?;
        Ok([body, fill, vec![Stmt::Accumulate { table: self.map_table(name)?, key, updates }]]
            .concat())
    }

    fn each_row(&mut self, name: &str) -> Result<(EachRow, Span)> {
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
            Value::Tuple(vec![Value::load(key_type, key, Vec::new()), value]),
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

    pub(super) fn zero_map(&mut self, name: &str) -> Result<Value> {
        let (each @ EachRow(table, key, value), _) = self.each_row(name)?;
        Ok(Value::Nothing(vec![each.running(vec![
            Stmt::Clear(value),
            Stmt::Store { table, key: Some(key), value, stored: None },
        ])]))
    }
}
