//! What a script can ask about itself as it is compiled: types, settings and assertions.

use probe_binary::types::Kind;
use probe_common::plan::Expr;
use probe_host::error::{Error, Result};
use probe_host::printf_format::{Piece, parse};

use super::{DEFAULT_MAX_CAT_BYTES, Handler};
use crate::lang::ast::{self, BaseType, Derived, TypeName};
use crate::script::ast::MissingProbes;
use crate::script::syntax::STACK_MODES;
use crate::values::{FrontEnd, Operand, Ty, TypeOrValue, Value, type_named, type_or_value};

/// What `typeinfo(x).base_type` says.
fn base_type(ty: &Ty) -> &'static str {
    match ty {
        Ty::Int { .. } | Ty::Enum { .. } | Ty::Literal => "int",
        Ty::Bool => "bool",
        Ty::Pointer(..) | Ty::Reference { .. } => "pointer",
        Ty::Text(_) | Ty::Function(_) => "string",
        Ty::Tuple(_, None) => "tuple",
        Ty::Tuple(_, Some(_)) => "record",
        Ty::Object(ty, _) if matches!(ty.kind(), Kind::Array { .. }) => "array",
        Ty::Object(..) if ty.is_float() => "float",
        Ty::Object(..) => "c_struct",
        Ty::Shown(_) => "opaque",
    }
}

impl Handler<'_> {
    /// `None` if this is no call of such a function.
    pub(super) fn inquiry(&mut self, name: &str, arguments: &[ast::Expr]) -> Result<Option<Value>> {
        let holds = match (name, arguments) {
            ("typeinfo", [of]) => {
                let ty = self.type_of_expression(of)?;
                let (base, full) = (self.text(base_type(&ty)), self.text(&ty.to_string()));
                return Ok(Some(Value::record([("base_type", base), ("full_type", full)])));
            }
            ("fail", [format, rest @ ..]) => return Err(self.failure(format, rest)?),
            ("static_assert", [condition, message]) => {
                return match self.constant(condition)? {
                    0 => Err(Error::request(self.format(message)?)),
                    _ => Ok(Some(Value::Nothing(Vec::new()))),
                };
            }
            ("assert_str", [text]) => {
                return self
                    .call_argument(text)?
                    .string(&mut self.lowerer)
                    .map(|_| Some(Value::Nothing(Vec::new())));
            }
            ("is_literal", [of]) => {
                let of = self.call_argument(of)?;
                of.constant(&self.lowerer).is_ok() || of.literal(&mut self.lowerer).is_ok()
            }
            ("is_str", [of]) => base_type(&self.type_of_expression(of)?) == "string",
            ("is_ptr", [of]) => base_type(&self.type_of_expression(of)?) == "pointer",
            ("is_array", [of]) => base_type(&self.type_of_expression(of)?) == "array",
            ("is_integer" | "is_unsigned_integer", [of]) => {
                let ty = self.type_of_expression(of)?;
                base_type(&ty) == "int" && (name == "is_integer" || !ty.is_signed())
            }
            _ => return Ok(None),
        };
        Ok(Some(Value::boolean(u64::from(holds).into())))
    }

    /// The error that `fail()` asks for.
    fn failure(&mut self, format: &ast::Expr, arguments: &[ast::Expr]) -> Result<Error> {
        let (mut message, mut arguments) = (String::new(), arguments.iter());
        for piece in parse(&self.format(format)?)? {
            let mut next =
                || arguments.next().ok_or_else(|| Error::request("the format takes more values"));
            message += &match piece {
                Piece::Text(text) => text.to_owned(),
                Piece::Conversion(it) if it.letter == 's' => self.format(next()?)?,
                Piece::Conversion(it) if it.letter == 'x' => {
                    format!("{:x}", self.constant(next()?)?)
                }
                Piece::Conversion(_) => self.constant(next()?)?.to_string(),
            };
        }
        Ok(Error::request(message.trim_end()))
    }

    /// `config`.
    pub(super) fn settings(&self) -> Value {
        let config = &self.program.script.config;
        let number = |value: u32| Value::Word(Ty::U64, u64::from(value).into());
        let flag = |value: bool| Value::boolean(u64::from(value).into());
        let stack_mode = STACK_MODES.iter().find(|(_, mode)| *mode == config.stack_mode);
        let missing_probes = match config.missing_probes {
            MissingProbes::Error => "error",
            MissingProbes::Warn => "warn",
            MissingProbes::Ignore => "ignore",
        };
        Value::record([
            ("cpp_demangle", flag(true)),
            ("max_cat_bytes", number(config.max_cat_bytes.unwrap_or(DEFAULT_MAX_CAT_BYTES))),
            ("max_map_keys", number(self.program.max_keys)),
            ("max_strlen", number(self.program.max_string)),
            ("missing_probes", self.text(missing_probes)),
            ("print_maps_on_exit", flag(!config.hides_maps_on_exit)),
            ("show_debug_info", flag(config.shows_lines)),
            ("stack_mode", self.text(stack_mode.map_or("", |(name, _)| name))),
            ("str_trunc_trailer", self.text(config.cut_mark.as_deref().unwrap_or(".."))),
        ])
    }

    fn text(&self, text: &str) -> Value {
        Value::Object(Operand::text(text.as_bytes(), self.lowerer.pointer_space()))
    }

    /// The type of `let $x: TYPE`. A string grows to hold what it is given.
    pub(super) fn declared_type(&mut self, name: &TypeName) -> Result<Ty> {
        match (&name.base, &name.derived[..]) {
            (BaseType::Of(inner), []) => self.type_of_expression(inner),
            (BaseType::Named(None, word), [] | [Derived::Array(_)]) if word == "string" => {
                Ok(Ty::Text(2))
            }
            _ => type_named(self, name).and_then(|ty| self.kept_type(TypeOrValue::Type(ty))),
        }
    }

    fn type_of_expression(&mut self, expr: &ast::Expr) -> Result<Ty> {
        type_or_value(self, expr).and_then(|found| self.kept_type(found))
    }

    fn kept_type(&mut self, of: TypeOrValue) -> Result<Ty> {
        let example = match of {
            TypeOrValue::Type(ty) => {
                Value::Object(Operand::computed(ty, Expr::Const(0), self.lowerer.pointer_space()))
            }
            TypeOrValue::Value(value) => value,
        };
        self.lowerer.type_of(&example)
    }
}
