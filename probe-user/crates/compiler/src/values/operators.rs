//! The unary, binary and conditional operators, on values of every kind.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::plan::{BinaryOp, Expr, Stmt, UnaryOp, Width};
use probe_common::record::Shape;
use probe_host::error::{Error, Result, with_article};

use super::library::View;
use super::{Form, Lowerer, Operand, Ty, Value, plan_op};
use crate::lang::ast::{Binary, Unary};

impl Lowerer<'_> {
    /// Whether it stands for its characters. In C, the program's own arrays stand for their addresses.
    fn is_text(&self, value: &Value) -> bool {
        match value {
            Value::Stored(Ty::Text(_) | Ty::Function(_), ..) | Value::Function(_) => true,
            Value::Object(operand) if operand.is_string() => {
                let decays = self.follows_c() || matches!(operand.ty.kind(), Kind::Pointer(_));
                !decays
                    || operand.is_copied_array()
                    || matches!(operand.form, Form::Text | Form::Counted)
            }
            _ => false,
        }
    }

    /// Whether it is a text, or leads to one.
    fn is_string(&self, value: &Value) -> bool {
        let operand = self.operand(value.clone());
        operand.is_ok_and(|operand| operand.is_string() || matches!(operand.form, Form::Caller))
    }

    /// Whether `==` and `?:` work on the characters of the two. A script's `char *` is an address
    /// unless it meets a text.
    fn are_strings(&self, a: &Value, b: &Value) -> bool {
        (self.follows_c() || self.is_text(a) || self.is_text(b))
            && self.is_string(a)
            && self.is_string(b)
    }

    /// Whether `==` and `?:` take it for a number.
    pub(super) fn is_number(&self, value: &Value) -> bool {
        match value {
            Value::Object(operand) if self.follows_c() => {
                !self.is_text(value) && operand.number().is_ok()
            }
            _ => self.type_of(value).is_ok_and(|ty| ty.is_number()),
        }
    }

    /// A text is true unless it is empty.
    pub(crate) fn truth(&mut self, value: Value) -> Result<Expr> {
        match self.with_text_read(value)? {
            text if self.is_text(&text) => self.operand(text)?.dereference()?.truth(),
            Value::Object(owner) if let Some(View::Pointer(it)) = View::of(&owner) => it.truth(),
            float if float.is_float() => self.operand(float)?.truth(),
            Value::Object(pointer) if matches!(pointer.ty.kind(), Kind::Pointer(_)) => {
                pointer.truth()
            }
            other => Ok(self.number(other)?.1.truth()),
        }
    }

    pub(super) fn unary(&mut self, op: Unary, inner: Value) -> Result<Value> {
        match op {
            Unary::Not => self.truth(inner).map(|truth| self.verdict(truth.is_zero())),
            Unary::Dereference => self.dereference(inner),
            Unary::AddressOf => self.address_of(inner),
            Unary::Negate if inner.is_float() => {
                let float = self.operand(inner)?;
                let Some(bits @ (32 | 64)) =
                    float.ty.size().map(|size| (size as u8).saturating_mul(8))
                else {
                    return Err(self.not_a_number(&Value::Object(float)));
                };
                let negated =
                    float.location.bits(0, bits).with_const(BinaryOp::Xor, 1 << (bits - 1));
                Ok(Value::Object(Operand::computed(float.ty, negated, float.space)))
            }
            _ => Ok(self.integer_unary(op, self.number(inner)?)),
        }
    }

    fn dereference(&mut self, pointer: Value) -> Result<Value> {
        if let Ok(object) = self.operand(pointer.clone())
            && object.ty.record().is_some()
            && let Some(target) = self.optional_value(&object)?.or_else(|| object.trait_object())
        {
            return Ok(Value::Object(target));
        }
        let is_typed = match &pointer {
            Value::Word(Ty::Pointer(target, _), _) => !matches!(target.kind(), Kind::Void),
            other => matches!(other, Value::Object(_)),
        };
        if is_typed || self.follows_c() {
            return self.operand(pointer)?.dereference().map(Value::Object);
        }
        // In a script, any integer is the address of a `uint64`.
        let (ty, address) = self.number(pointer)?;
        let address = address.unary(UnaryOp::NonNull);
        Ok(Value::Word(Ty::U64, Expr::load(self.address_space(&ty), Width::W64, address)))
    }

    fn address_of(&self, place: Value) -> Result<Value> {
        match place {
            // C allows `*&x` even where `x` is only a copy from the function's entry.
            Value::Object(operand)
                if self.follows_c() || !matches!(operand.location, Location::Buffer(..)) =>
            {
                operand.address().map(Value::Object)
            }
            _ => Err(Error::request("this has no address in the traced program")
                .hint("`&` takes a variable, a member or an element")),
        }
    }

    pub(crate) fn binary(&mut self, op: Binary, left: Value, right: Value) -> Result<Value> {
        let holds = match op {
            Binary::And => self.truth(left)?.and_then(self.truth(right)?),
            Binary::Or => self.truth(left)?.or_else(self.truth(right)?),
            _ if plan_op(op, true).is_comparison() => return self.compare(op, left, right),
            _ if left.is_float() || right.is_float() => return self.float_binary(op, left, right),
            _ => return self.arithmetic(op, left, right),
        };
        Ok(self.verdict(holds))
    }

    fn arithmetic(&mut self, op: Binary, left: Value, right: Value) -> Result<Value> {
        let scaled = |count: Expr, target: &Type| {
            self.pointer_step(target).map(|step| count.with_const(BinaryOp::Mul, step))
        };
        if let (Binary::Add | Binary::Sub, Value::Word(ty, offset)) = (op, &left)
            && let Ty::Reference { target: Some(target), .. } = ty
        {
            let bytes = scaled(self.number(right)?.1, target)?;
            return Ok(Value::Word(ty.clone(), offset.clone().binary(plan_op(op, false), bytes)));
        }
        let ((a_type, a), (b_type, b)) = (self.number(left)?, self.number(right)?);
        Ok(match (op, &a_type, &b_type) {
            (Binary::Sub, Ty::Pointer(target, _), Ty::Pointer(..)) => {
                let (bytes, step) = (a.binary(BinaryOp::Sub, b), self.pointer_step(target)?.max(1));
                Value::Word(Ty::I64, bytes.with_const(BinaryOp::Div { signed: true }, step))
            }
            (Binary::Add, Ty::Pointer(..), Ty::Pointer(..)) | (Binary::Sub, _, Ty::Pointer(..))
                if self.follows_c() =>
            {
                let (a, b) = (with_article(&a_type), with_article(&b_type));
                return Err(Error::request(format!("C has no such arithmetic on {a} and {b}")));
            }
            (Binary::Add | Binary::Sub, Ty::Pointer(target, _), _) => {
                Value::Word(a_type.clone(), a.binary(plan_op(op, false), scaled(b, target)?))
            }
            (Binary::Add, _, Ty::Pointer(target, _)) => {
                Value::Word(b_type.clone(), scaled(a, target)?.binary(BinaryOp::Add, b))
            }
            _ => self.integer_binary(op, (a_type, a), (b_type, b)),
        })
    }

    fn compare(&mut self, op: Binary, left: Value, right: Value) -> Result<Value> {
        [&left, &right].into_iter().try_for_each(super::container_names::refuse_comparison)?;
        if let Some(holds) = self.places_compare(op, &left, &right)? {
            return Ok(self.verdict(holds));
        }
        let (left, right) = (self.with_text_read(left)?, self.with_text_read(right)?);
        if left.is_float() || right.is_float() {
            return self.float_binary(op, left, right);
        }
        let is_slip = |string, other| self.is_character(other) && self.is_string(string);
        if self.follows_c() && (is_slip(&left, &right) || is_slip(&right, &left)) {
            return Err(Error::request("this compares a string's address with a character").hint(
                "put a text in double quotes, or compare one character, as in `s[0] == 'a'`",
            ));
        }
        if matches!(op, Binary::Eq | Binary::Ne)
            && let Some(equal) = self.contents_equal(&left, &right)?
        {
            return Ok(self.verdict(if op == Binary::Eq { equal } else { equal.is_zero() }));
        }
        let (a, b) = (self.number(left)?, self.number(right)?);
        Ok(self.integer_binary(op, a, b))
    }

    /// Whether a character literal could give this constant. 0 is the null pointer too.
    fn is_character(&self, value: &Value) -> bool {
        match self.number(value.clone()) {
            Ok((Ty::Int { bits: 32, .. }, Expr::Const(known))) => {
                known != 0 && i8::try_from(known.cast_signed()).is_ok()
            }
            _ => false,
        }
    }

    /// Compares two strings, tuples or the like. `None` if the two compare as numbers.
    fn contents_equal(&mut self, left: &Value, right: &Value) -> Result<Option<Expr>> {
        if self.are_strings(left, right) {
            let (left, right) = (self.operand(left.clone())?, self.operand(right.clone())?);
            return self.texts_equal(&left, &right).map(Some);
        }
        for (text, other) in [(left, right), (right, left)] {
            if self.is_text(text) {
                return self.text_equals_other(text, other).map(Some);
            }
        }
        let view = |side: &Value| View::of(&self.operand(side.clone()).ok()?);
        if let (Some(View::Interface(a)), Some(View::Interface(b))) = (view(left), view(right)) {
            return Ok(Some(a.equals(&b)));
        }
        // C compares no structs, since their padding may hold anything.
        let has_object = [left, right].iter().any(|side| matches!(side, Value::Object(_)));
        if (self.is_number(left) && self.is_number(right)) || (self.follows_c() && has_object) {
            return Ok(None);
        }
        self.bytes_equal(left.clone(), right.clone()).map(Some)
    }

    /// Of all that is not a string, only an IP address can equal one.
    fn text_equals_other(&mut self, text: &Value, other: &Value) -> Result<Expr> {
        if let Some(equal) = self.is_ip_address(other, text)? {
            return Ok(equal);
        }
        Err(match self.type_of(other)? {
            ty if ty.is_number() && !matches!(ty, Ty::Pointer(..)) => self.not_a_number(text),
            Ty::Shown(Shape::Packed { .. }) => Error::request(
                "a string can't be compared with a whole container, alternative or interface value",
            )
            .hint("name the string in it, as in `v[0]`, `r.Ok`, `err.text` or `*(string *)x.data`"),
            ty => Error::request(format!("a string can't be compared with {}", with_article(&ty)))
                .hint("str() reads a string from an address"),
        })
    }

    fn bytes_equal(&mut self, left: Value, right: Value) -> Result<Expr> {
        let (a, b) = (self.type_of(&left)?, self.type_of(&right)?);
        self.compares_sent_stacks |= a.has_sent_stack();
        const MAX_COMPARED: u32 = 4096;
        let both = a.unify(&b).filter(|both| both.size() <= MAX_COMPARED).ok_or_else(|| {
            Error::request(format!(
                "{} can't be compared with {}",
                with_article(&a),
                with_article(&b)
            ))
        })?;
        let ((left, fill_left), (right, fill_right)) =
            (self.fresh_copy(left, &both)?, self.fresh_copy(right, &both)?);
        let differs = self.builder.local();
        let word = |at| {
            Stmt::Set(
                differs,
                Expr::Local(differs).binary(
                    BinaryOp::Or,
                    left.peek(at, Width::W64).binary(BinaryOp::Xor, right.peek(at, Width::W64)),
                ),
            )
        };
        let compare = [Stmt::Set(differs, Expr::Const(0))]
            .into_iter()
            .chain((0..both.size()).step_by(8).map(word));
        Ok(Expr::Local(differs)
            .is_zero()
            .after([fill_left, fill_right, compare.collect()].concat()))
    }

    /// `condition ? then : otherwise`.
    pub(super) fn choose(
        &mut self,
        condition: Expr,
        mut then: Value,
        mut otherwise: Value,
    ) -> Result<Value> {
        if let (Value::Nothing(_), _) | (_, Value::Nothing(_)) = (&then, &otherwise) {
            return Ok(Value::Nothing(vec![Stmt::If {
                condition,
                then: then.effects(),
                otherwise: otherwise.effects(),
            }]));
        }
        if then.is_float() || otherwise.is_float() {
            let choice =
                condition.select(self.as_float(then, false)?, self.as_float(otherwise, false)?);
            return Ok(Value::Object(Operand::computed(
                Type::float(8),
                choice,
                self.pointer_space(),
            )));
        }
        if self.is_text(&then) || self.is_text(&otherwise) {
            (then, otherwise) = (self.with_text_read(then)?, self.with_text_read(otherwise)?);
        }
        if self.are_strings(&then, &otherwise) {
            (then, otherwise) = (self.pointee_text(then)?, self.pointee_text(otherwise)?);
        } else if self.follows_c() && self.is_number(&then) && self.is_number(&otherwise) {
            return self.choose_number(condition, then, otherwise);
        }
        let (a, b) = (self.type_of(&then)?, self.type_of(&otherwise)?);
        let ty = a.unify(&b).ok_or_else(|| {
            Error::request(format!(
                "one side is {}, and the other {}",
                with_article(&a),
                with_article(&b)
            ))
        })?;
        if let (Value::Word(_, then), Value::Word(_, otherwise)) = (&then, &otherwise) {
            return Ok(Value::Word(ty, condition.select(then.clone(), otherwise.clone())));
        }
        let range = self.builder.buffer(ty.size());
        let choice = Stmt::If {
            condition,
            then: self.store(then, &ty, range)?,
            otherwise: self.store(otherwise, &ty, range)?,
        };
        Ok(Value::in_buffer(ty, range, vec![Stmt::Clear(range.buffer), choice]))
    }

    /// The characters that a `char *` points to. A text stays as it is.
    fn pointee_text(&self, string: Value) -> Result<Value> {
        if !matches!(self.type_of(&string)?, Ty::Pointer(..)) {
            return Ok(string);
        }
        let first = self.operand(string)?.dereference()?;
        Ok(Value::Object(Operand { ty: Type::char().array(None), ..first }))
    }
}
