//! `@map = count()` and the other functions that aggregate.

use probe_binary::types::Type;
use probe_common::aggregate::{FINE_BITS, Figure, Kind};
use probe_common::plan::{Space, Stmt};
use probe_host::error::{Error, Result};

use super::Handler;
use super::map_types::{Held, measure_of};
use crate::lang::ast;
use crate::values::{FrontEnd, Ty, Value};

const MAX_LINEAR_BUCKETS: u64 = 1000;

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

pub(super) fn is_aggregation(function: &str) -> bool {
    function == "tseries" || figure_of(function).is_some()
}

impl Handler<'_> {
    pub(super) fn measure(
        &mut self,
        name: &str,
        key: Option<&ast::Expr>,
        function: &str,
        figure: Figure,
        arguments: &[ast::Expr],
    ) -> Result<Vec<Stmt>> {
        let (kind, input) = self.kind_and_input(function, arguments)?;
        let blame = |error| match input {
            Some(input) => input.mark.blame(error),
            None => error,
        };
        let value =
            input.map_or(Ok(Value::Word(Ty::Literal, 0.into())), |input| self.value(input))?;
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
        let (input, value) = if value.is_float() || known.as_ref().is_some_and(Ty::is_float) {
            self.inference.has_changed |= !known.is_some_and(|it| it.is_float());
            (
                Ty::Object(Type::float(8), Space::User),
                self.lowerer.real_input(value, kind).map_err(blame)?,
            )
        } else {
            let (own, value) = self.lowerer.number(value).map_err(blame)?;
            (self.widen(known.as_ref(), &own).unwrap_or(Ty::I64), value)
        };
        let measure = measure_of(kind, &input, self.program);
        self.map_type(name)?.held =
            Some(Held::Measured { function: function.to_owned(), kind, figure, input });
        let mut body = Vec::new();
        let value = self.lowerer.builder.keep(value, &mut body);
        let (key, fill) = self.key(name, key)?;
        body.extend(fill);
        if self.map_type(name)?.is_in_user_space() {
            return Ok([body, self.send_sample(name, key, value)?].concat());
        }
        let updates = measure.updates(value, &mut self.lowerer.builder, &mut body);
        let own = self.map_table(name)?;
        let lasting =
            self.map_type(name)?.clone().lasting_table(name, self.program, self.lowerer.plan);
        let update = |table| Stmt::Accumulate { table, key: Some(key), updates: updates.clone() };
        body.extend([own].into_iter().chain(lasting).map(update));
        Ok(body)
    }

    fn kind_and_input<'e>(
        &mut self,
        function: &str,
        arguments: &'e [ast::Expr],
    ) -> Result<(Kind, Option<&'e ast::Expr>)> {
        Ok(match (function, arguments) {
            ("count", []) => (Kind::Count, None),
            ("sum", [input]) => (Kind::Sum, Some(input)),
            ("min" | "max" | "avg" | "stats", [input]) => (Kind::Stats, Some(input)),
            ("hist", [input]) => (Kind::Hist, Some(input)),
            ("hist", [input, bits]) => match u32::try_from(self.constant(bits)?) {
                Ok(0) => (Kind::Hist, Some(input)),
                Ok(bits @ ..=FINE_BITS) => (Kind::FineHist { bits }, Some(input)),
                _ => {
                    return Err(Error::request(format!(
                        "hist(VALUE, K) splits each power of two in 2^K buckets; K is 0 to {FINE_BITS}"
                    )));
                }
            },
            ("lhist", [input, min, max, step]) => {
                let (min, max, step) =
                    (self.constant(min)?, self.constant(max)?, self.constant(step)?);
                let kind = Kind::linear(min, max, step, MAX_LINEAR_BUCKETS).ok_or_else(|| {
                    Error::request(format!(
                        "lhist() needs a minimum below its maximum, and at most {MAX_LINEAR_BUCKETS} steps between them"
                    ))
                })?;
                (kind, Some(input))
            }
            ("count", _) => return Err(Error::request("count() takes no argument")),
            ("lhist", _) => return Err(Error::request("write lhist(VALUE, MIN, MAX, STEP)")),
            _ => return Err(Error::request(format!("{function}() takes one argument"))),
        })
    }
}
