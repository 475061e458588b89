//! Writing values into buffers: variables, keys, map values and the arguments of actions.

use probe_common::plan::{BufferRange, Context, Expr, Stmt, Width};
use probe_common::record::Shape;
use probe_host::error::{Error, Result};

use super::copying::copy_into;
use super::strings::string_into;
use super::{Lowerer, Ty, Value};

impl Lowerer<'_> {
    /// Writes a value as a `ty` that can hold it. Bytes that it doesn't need keep their values.
    pub(crate) fn store(&mut self, value: Value, ty: &Ty, to: BufferRange) -> Result<Vec<Stmt>> {
        Ok(match (value, ty) {
            (Value::Word(_, value), _) => vec![to.poke(0, Width::W64, value)],
            (Value::Tuple(parts, names), _) => {
                let places = ty.parts();
                let stores = parts.into_iter().enumerate().filter_map(|(position, part)| {
                    let (at, ty) = *places.get(ty.position_of(position, &names)?)?;
                    Some(self.store(part, ty, to.part(at, ty.size())))
                });
                stores.collect::<Result<Vec<_>>>()?.concat()
            }
            (Value::Stored(ref own @ Ty::Tuple(_, ref names), from, ref fill), _) => {
                let parts = own.parts().into_iter().map(|(at, part)| {
                    Value::in_buffer(part.clone(), from.part(at, part.size()), Vec::new())
                });
                let parts = Value::Tuple(parts.collect(), names.clone());
                [fill.clone(), self.store(parts, ty, to)?].concat()
            }
            (Value::Stored(Ty::Function(_), ..), Ty::Shown(_)) => {
                return Err(Error::request(
                    "this holds a function's name, where a symbol is needed",
                ));
            }
            (Value::Stored(_, from, fill), _) => {
                let len = from.len.min(to.len);
                [fill, vec![Stmt::Copy { to: to.part(0, len), from: from.part(0, len) }]].concat()
            }
            (Value::Function(_), Ty::Shown(Shape::Symbol)) => {
                let address = self.own_address();
                write_symbol(address, self.spot.is_in_user_space(), to)
            }
            (Value::Function(name), _) => self.write_site_text(&name, to),
            (Value::Object(operand), Ty::Text(room)) => {
                string_into(&operand, to.part(0, *room), None)?
            }
            (Value::Object(operand), Ty::Object(own, _)) => {
                copy_into(&operand.location, to.part(0, own.size().unwrap_or(0) as u32))
            }
            (other, _) => vec![to.poke(0, Width::W64, self.number(other)?.1)],
        })
    }

    /// Writes a text that differs from site to site, without making their code differ.
    pub(crate) fn write_site_text(&mut self, text: &str, to: BufferRange) -> Vec<Stmt> {
        let mut bytes = text.as_bytes().to_vec();
        bytes.resize(site_text_room(text).min(to.len) as usize, 0);
        let word = |(at, word): (u32, &[u8; 8])| {
            to.poke(at * 8, Width::W64, self.builder.site_constant(u64::from_le_bytes(*word)))
        };
        (0..).zip(bytes.as_chunks().0).map(word).collect()
    }

    /// A new buffer that holds the value as a `ty`, with zeros in all that it leaves unused.
    pub(crate) fn fresh_copy(&mut self, value: Value, ty: &Ty) -> Result<(BufferRange, Vec<Stmt>)> {
        let range = self.builder.buffer(ty.size().max(8));
        let is_full = ty.size() > 0 && ty.parts().iter().all(|(_, part)| part.is_word());
        Ok((
            range,
            (!is_full)
                .then_some(Stmt::Clear(range.buffer))
                .into_iter()
                .chain(self.store(value, ty, range)?)
                .collect(),
        ))
    }

    /// A value that can be used many times, and the statements that work it out once.
    pub(crate) fn kept(&mut self, value: Value) -> Result<(Value, Vec<Stmt>)> {
        let mut steps = Vec::new();
        let value = match value {
            Value::Word(ty, word) => Value::Word(ty, self.builder.keep(word, &mut steps)),
            Value::Stored(ty, range, fill) => return Ok((Value::Stored(ty, range, steps), fill)),
            // Only a script's expressions have effects.
            other if self.follows_c() => other,
            other => {
                let other = self.with_text_read(other)?;
                let ty = self.type_of(&other)?;
                let (range, fill) = self.fresh_copy(other, &ty)?;
                return Ok((Value::in_buffer(ty, range, steps), fill));
            }
        };
        Ok((value, steps))
    }

    /// The value, once `body` has run.
    pub(crate) fn after(&mut self, value: Value, body: Vec<Stmt>) -> Result<Value> {
        Ok(match value {
            value if body.is_empty() => value,
            Value::Word(ty, value) => Value::Word(ty, value.after(body)),
            Value::Nothing(own) => Value::Nothing([body, own].concat()),
            other => {
                let ty = self.type_of(&other)?;
                let (range, fill) = self.fresh_copy(other, &ty)?;
                Value::in_buffer(ty, range, [body, fill].concat())
            }
        })
    }
}

/// Names of a similar length take the same room, so that a glob's sites share their code.
pub(crate) fn site_text_room(text: &str) -> u32 {
    (text.len() as u32 + 1).next_multiple_of(64)
}

/// A kernel address gets no pid: it means the same in every process, and must not split a table's rows.
pub(crate) fn write_symbol(address: Expr, is_user: bool, to: BufferRange) -> Vec<Stmt> {
    let pid = is_user.then_some(Context::Pid);
    vec![to.poke(0, Width::W64, address), to.poke_id(8, Width::W64, pid)]
}
