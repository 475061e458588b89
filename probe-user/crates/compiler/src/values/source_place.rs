//! `$function`, `$file` and `$line`.
//!
//! At a place in code they are constants. A watchpoint, a timer or a counter can fire anywhere, so
//! there the handler records the program counter, and user space looks it up.

use std::ops::Range;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Unit;
use probe_common::plan::{Expr, Width};
use probe_common::record::{Shape, SourcePart};
use probe_host::error::{Error, Result};

use super::returns::MAX_RANGES;
use super::storing::{site_text_room, write_symbol};
use super::strings::literal;
use super::{Lowerer, Ty, Value};
use crate::lang::ast::Binary as Operator;

pub(crate) fn source_part(word: &str) -> Option<SourcePart> {
    Some(match word {
        "function" => SourcePart::Function,
        "file" => SourcePart::File,
        "line" => SourcePart::Line,
        _ => return None,
    })
}

impl Lowerer<'_> {
    pub(crate) fn source_place(&mut self, part: SourcePart) -> Result<Value> {
        let (spot, is_past) = (self.spot, self.spot.watched().is_some());
        if is_past || spot.fires_on_both_sides() {
            let (range, counter) = (self.builder.buffer(16), self.arch().program_counter());
            let fill = write_symbol(Expr::Register(counter), spot.fires_on_both_sides(), range);
            return Ok(Value::Stored(Ty::Shown(Shape::Source { part, is_past }), range, fill));
        }
        let code = self.code().ok_or_else(|| {
            Error::request("this point has no place in the source").hint("`probe` names any probe")
        })?;
        let unknown = || {
            code.binary
                .explain_missing_dwarf(Error::request("the debug info doesn't place this code"))
        };
        Ok(match part {
            SourcePart::Function => Value::Function(code.function_name().ok_or_else(unknown)?),
            SourcePart::Line => {
                let line = self.builder.site_constant(code.line.ok_or_else(unknown)?.into());
                Value::Word(Ty::Int { bits: 32, signed: true }, line)
            }
            SourcePart::File if self.follows_c() => {
                Value::Object(self.label(code.file.ok_or_else(unknown)?))
            }
            SourcePart::File => {
                let file = code.file.ok_or_else(unknown)?;
                let ty = Ty::Text(site_text_room(file));
                let range = self.builder.buffer(ty.size());
                Value::Stored(ty, range, self.write_site_text(file, range))
            }
        })
    }

    /// Compares a place that only user space can look up, by the addresses that have the wanted one.
    /// `None` if neither value is such a place.
    pub(super) fn places_compare(
        &mut self,
        op: Operator,
        left: &Value,
        right: &Value,
    ) -> Result<Option<Expr>> {
        let ((Value::Stored(Ty::Shown(Shape::Source { part, .. }), range, fill), wanted)
        | (wanted, Value::Stored(Ty::Shown(Shape::Source { part, .. }), range, fill))) =
            (left, right)
        else {
            return Ok(None);
        };
        let group = "group by it instead, or filter the JSON output";
        let binary = self.spot.binary().ok_or_else(|| {
            Error::request(
                "a timer or a counter can be in any file, so its place can't be compared",
            )
            .hint(group)
        })?;
        let text = self.operand(wanted.clone()).ok().as_ref().and_then(literal);
        let text = text.map(|text| String::from_utf8_lossy(&text).into_owned());
        let number = self.number(wanted.clone()).ok().and_then(|(_, number)| number.as_const());
        let ranges = match (op, part, text, number) {
            (Operator::Eq | Operator::Ne, SourcePart::Function, Some(name), _) => {
                self.code_of_function(binary, &name).map_err(|error| {
                    error.hint("a watchpoint compares only with functions of the watched file")
                })?
            }
            (Operator::Eq | Operator::Ne, SourcePart::File, Some(file), _) => {
                let units = binary.dwarf().into_iter().flat_map(|it| it.units_with_file(&file));
                code_where(binary, units, |own, _| own == Some(&file))?
            }
            (Operator::Eq | Operator::Ne, SourcePart::Line, _, Some(line)) => {
                let units = binary.dwarf().into_iter().flat_map(|dwarf| dwarf.all_units());
                code_where(binary, units, |_, own| u64::from(own) == line)?
            }
            _ => {
                return Err(Error::request(
                    "the place of a write can only be compared with a constant, by `==` or `!=`",
                ));
            }
        };
        if ranges.len() > MAX_RANGES {
            return Err(Error::request("too much code has this place to compare with").hint(group));
        }
        let is_there = self.ends_in(range.peek(0, Width::W64).after(fill.clone()), ranges);
        Ok(Some(if op == Operator::Eq { is_there } else { is_there.is_zero() }))
    }
}

/// The code whose file and line pass a test. It stops once there is too much of it.
fn code_where(
    binary: &'static Binary,
    units: impl Iterator<Item = &'static Unit>,
    test: impl Fn(Option<&str>, u32) -> bool,
) -> Result<Vec<(&'static Binary, Range<u64>)>> {
    let mut found: Vec<(&'static Binary, Range<u64>)> = Vec::new();
    for unit in units {
        for (_, code) in unit.rows_with_code().filter(|(row, _)| test(unit.file_of(row), row.line))
        {
            match found.last_mut() {
                Some((_, last)) if last.end == code.start => last.end = code.end,
                _ => found.push((binary, code)),
            }
        }
        if found.len() > MAX_RANGES {
            break;
        }
    }
    if found.is_empty() {
        let error = Error::request(format!("no code in {} has this place", binary.name));
        return Err(binary
            .explain_missing_dwarf(error.hint("`$file` is the whole path, as events show it")));
    }
    Ok(found)
}
