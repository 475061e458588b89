//! `@map[KEY] = tseries(VALUE, INTERVAL, COUNT[, FUNCTION])`, a value over the latest intervals.
//!
//! It stands for `@map[KEY, START] = FUNCTION(VALUE)`, where START is that of the present interval.
//! A hidden table has the latest START of each KEY. The hit that moves it on deletes the rows that
//! have become too old.

use probe_common::aggregate::Series;
use probe_common::plan::{BufferRange, Context, Expr, Stmt, Table, Width, Word};
use probe_host::error::{Error, Result};

use super::Handler;
use super::statements::skippable;
use crate::lang::ast::{self, ExprKind, Mark};
use crate::values::{FrontEnd, Ty, Value};

const MAX_LENGTH: u32 = 10_000;
/// No script can name these variables.
const KEY: &str = "$#key";
const START: &str = "$#start";

impl Handler<'_> {
    pub(super) fn add_to_series(
        &mut self,
        name: &str,
        key: Option<&ast::Expr>,
        arguments: &[ast::Expr],
        mark: &Mark,
    ) -> Result<Vec<Stmt>> {
        let ([input, interval, length] | [input, interval, length, _]) = arguments else {
            return Err(Error::request("write tseries(VALUE, INTERVAL, COUNT[, FUNCTION])"));
        };
        let series = self.series_of(name, interval, length)?;
        let node = |kind| ast::Expr { kind, mark: mark.clone() };
        let value = match arguments.get(3).map(|it| self.format(it)).transpose()? {
            Some(name) if ["avg", "max", "min", "sum"].contains(&name.as_str()) => {
                node(ExprKind::Call { name, arguments: vec![input.clone()] })
            }
            Some(_) => {
                return Err(Error::request(r#"tseries() takes "avg", "max", "min" or "sum""#));
            }
            None => self.integer(input).map(|_| input.clone())?,
        };
        let (mut steps, mut parts) = (Vec::new(), Vec::new());
        let now =
            Expr::Context(Context::Time).plus(self.program.options.realtime_offset.cast_unsigned());
        let start = Value::Word(Ty::U64, now / series.interval_ns * series.interval_ns);
        let key = key.map(|key| self.value(key)).transpose()?;
        for (variable, value) in key.map(|key| (KEY, key)).into_iter().chain([(START, start)]) {
            steps.extend(self.bind(variable, value, &mark.label())?);
            parts.push(node(ExprKind::Variable(variable.into())));
        }
        let key = node(ExprKind::Tuple(parts));
        let row = node(ExprKind::Map { name: name.into(), key: Some(Box::new(key.clone())) });
        let update = self.assign(&row, &value, mark)?;
        // A key that is absent is counted by the update.
        steps.push(Stmt::or_else(self.drop_old_rows(name, &key, series)?, Vec::new()));
        Ok(skippable(mark, [steps, update].concat()))
    }

    fn series_of(
        &mut self,
        name: &str,
        interval: &ast::Expr,
        length: &ast::Expr,
    ) -> Result<Series> {
        if self.program.options.has_metrics {
            return Err(Error::request(
                "tseries() makes no metric, since Prometheus keeps the series itself",
            )
            .hint("use sum(), or assign the value"));
        }
        let interval_ns = u64::try_from(self.constant(interval)?).ok().filter(|it| *it > 0);
        let length =
            u32::try_from(self.constant(length)?).ok().filter(|it| (1..=MAX_LENGTH).contains(it));
        let series =
            interval_ns.zip(length).map(|(interval_ns, length)| Series { interval_ns, length });
        let series = series.ok_or_else(|| {
            Error::request(format!(
                "tseries() needs an interval above 0, and keeps 1 to {MAX_LENGTH} of them"
            ))
        })?;
        match self.map_type(name)?.series.replace(series) {
            Some(other) if other != series => {
                Err(Error::request(format!("`{name}` has other intervals elsewhere")))
            }
            _ => Ok(series),
        }
    }

    fn drop_old_rows(&mut self, name: &str, key: &ast::Expr, series: Series) -> Result<Vec<Stmt>> {
        let ((key, mut steps), table) = (self.key(name, Some(key))?, self.map_table(name)?);
        let (key_size, max_keys) = (self.map_type(name)?.key_size(), self.program.max_keys);
        // Nothing deletes its rows, so the keys that have gone quiet make room.
        let starts = Table::plain(format!("{name}.starts"), key_size, 1, max_keys);
        let starts = self.lowerer.plan.table(Table { evicts: true, ..starts });
        let start_in_key = BufferRange { buffer: key, offset: key_size - 8, len: 8 };
        let (row, [start, latest, found, turn]) =
            (self.lowerer.builder.buffer(8), self.lowerer.builder.locals());
        let Series { interval_ns, length } = series;
        let oldest = latest - interval_ns.wrapping_mul((length - 1).into());
        let delete = Stmt::Loop {
            counter: turn,
            count: (start - latest) / interval_ns,
            limit: length,
            is_elastic: false,
            body: vec![
                start_in_key.poke(0, Width::W64, oldest + turn * interval_ns),
                Stmt::Delete { table, key, found: None },
            ],
        };
        let move_on = vec![
            row.poke(0, Width::W64, start.into()),
            Stmt::Store { table: starts, key: Some(key), value: row.buffer, stored: None },
            Stmt::when(found.into(), vec![delete]),
        ];
        steps.extend([
            start.set(start_in_key.peek(0, Width::W64)),
            start_in_key.poke(0, Width::W64, 0.into()),
            Stmt::Clear(row.buffer),
            Stmt::Lookup { table: starts, key: Some(key), value: Some(row.buffer), found },
            latest.set(row.peek(0, Width::W64)),
            Stmt::when(latest.below(start), move_on),
        ]);
        Ok(steps)
    }

    /// Refuses every use of a series's rows but that of `tseries()` itself.
    pub(super) fn check_series_key(&mut self, name: &str, key: Option<&ast::Expr>) -> Result<()> {
        let is_own = matches!(key.map(|key| &key.kind), Some(ExprKind::Tuple(parts))
            if matches!(parts.last().map(|it| &it.kind), Some(ExprKind::Variable(it)) if it == START));
        if self.map_type(name)?.series.is_some() && !is_own {
            return Err(Error::request(format!(
                "`{name}` holds tseries(), which can only be printed or cleared"
            )));
        }
        Ok(())
    }
}
