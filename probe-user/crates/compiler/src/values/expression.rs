//! The walk over an expression's tree, which both front ends share.
//!
//! The front ends are `attach` and scripts. Each resolves only its own names and sigils. For
//! `ntohs($sk->sk_dport) + 1` in a script, the script's handler supplies `$sk`. The member, the
//! builtin and the sum are lowered from here, the last by the script's integer rules.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::plan::{BinaryOp, Expr, Space, UnaryOp};
use probe_common::record::Style;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use super::builtins::{self, CallArgument};
use super::library::View;
use super::operand::stride;
use super::type_queries::{size_of, type_named};
use super::{Form, Lowerer, Operand, Ty, Value, member_path};
use crate::lang::ast::{self, Binary, Conversion, ExprKind, Mark, TypeName, Unary};
use crate::lang::limits::MAX_STRING_LEN;

pub(crate) trait FrontEnd<'a>: Sized {
    fn lowerer(&mut self) -> &mut Lowerer<'a>;

    /// The value of an expression to which this front end gives a meaning of its own. It is asked
    /// first, and must answer for names and for all that has a sigil.
    fn own_value(&mut self, expr: &ast::Expr) -> Result<Option<Value>>;

    /// The type of a name that has no `typeof`.
    fn resolve_type(&self, name: &TypeName) -> Result<Type>;

    /// Lowers the value in the handler at the function's entry, and gives this site's copy of it.
    fn save_at_entry(&mut self, wanted: &EntryValue) -> Result<Operand>;

    /// Charges the value against the front end's limit on compile effort, and fails beyond that.
    fn charge(&mut self, value: &Value) -> Result<()>;

    /// The error for a call of something that is not a builtin.
    fn unknown_function(&self, name: &str) -> Error;

    /// The expression as an lvalue. An object in the traced program keeps its location, unread.
    fn place(&mut self, expr: &ast::Expr) -> Result<Value> {
        let value = match self.own_value(expr) {
            Ok(None) => shared_value(self, &expr.kind),
            Ok(Some(value)) => Ok(value),
            Err(error) => Err(error),
        };
        value
            .and_then(|value| self.charge(&value).map(|()| value))
            .map_err(|error| expr.mark.blame(error))
    }

    /// The expression as an rvalue. A script reads a number at once; C's rules still need its type.
    fn value(&mut self, expr: &ast::Expr) -> Result<Value> {
        let place = self.place(expr)?;
        self.lowerer().rvalue(place).map_err(|error| expr.mark.blame(error))
    }

    /// As `value`, but a library type stays as it is, so that its parts can be taken.
    fn object(&mut self, expr: &ast::Expr) -> Result<Value> {
        let place = self.place(expr)?;
        object_at(self.lowerer(), place)
    }

    fn call_argument<'e>(&mut self, expr: &'e ast::Expr) -> Result<CallArgument<'e>> {
        self.object(expr).map(|value| CallArgument { value: value.without_owner(), expr })
    }

    fn integer(&mut self, expr: &ast::Expr) -> Result<(Ty, Expr)> {
        let value = self.value(expr)?;
        self.lowerer().number(value).map_err(|error| expr.mark.blame(error))
    }

    fn condition(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let value = self.value(expr)?;
        self.lowerer().truth(value).map_err(|error| expr.mark.blame(error))
    }

    fn operand_of(&mut self, expr: &ast::Expr) -> Result<Operand> {
        let value = self.value(expr)?;
        self.lowerer().operand(value).map_err(|error| expr.mark.blame(error))
    }
}

fn object_at(lowerer: &mut Lowerer<'_>, place: Value) -> Result<Value> {
    match place {
        Value::Object(it) if View::of(&it).is_some() || lowerer.is_outlived(&it) => {
            Ok(Value::Object(it))
        }
        place => lowerer.rvalue(place),
    }
}

/// What `entry()` or `@entry()` asks to be saved when the function is entered.
#[derive(Clone, PartialEq)]
pub(crate) struct EntryValue {
    pub(super) expr: ast::Expr,
    conversion: Option<Conversion>,
}

impl EntryValue {
    /// Lowers it with the entry's front end. A string's text is copied, since it may be gone by
    /// the return.
    pub(crate) fn lower<'a>(&self, entry: &mut impl FrontEnd<'a>) -> Result<Operand> {
        let follows_c = entry.lowerer().follows_c();
        let value = if follows_c { entry.place(&self.expr)? } else { entry.value(&self.expr)? };
        let is_address = matches!(value, Value::Word(..)) && !follows_c;
        let entry = entry.lowerer();
        let mut operand = entry.recordable(value)?;
        if let Some(conversion) = self.conversion {
            operand = entry.convert(operand, conversion)?;
        }
        if operand.is_string() && !is_address { entry.string_copy(&operand) } else { Ok(operand) }
    }
}

/// Each arm is short, since this function's frame is on the stack once for each level of the tree.
fn shared_value<'a>(front: &mut impl FrontEnd<'a>, kind: &ExprKind) -> Result<Value> {
    let space = front.lowerer().pointer_space();
    match kind {
        &ExprKind::Integer { value, bits, signed } => {
            Ok(front.lowerer().integer_literal(value, bits, signed))
        }
        ExprKind::Float(value) => Ok(Value::Object(Operand::computed(
            Type::float(8),
            Expr::Const(value.to_bits()),
            space,
        ))),
        ExprKind::Bool(value) => Ok(Value::boolean(Expr::Const((*value).into()))),
        ExprKind::String(text) if text.len() > MAX_STRING_LEN => {
            Err(Error::request(format!("this string is longer than {MAX_STRING_LEN} bytes")))
        }
        ExprKind::String(text) => Ok(Value::Object(Operand::text(text, space))),
        ExprKind::Member { of, name, name_mark } => member(front, of, name, name_mark),
        ExprKind::Index { of, index } => element(front, of, index),
        ExprKind::Slice { of, from, to } => slice(front, of, from, to),
        ExprKind::Unary(op, inner) => {
            let inner =
                if *op == Unary::AddressOf { front.place(inner) } else { front.value(inner) };
            front.lowerer().unary(*op, inner?)
        }
        ExprKind::Binary(op, left, right) => binary(front, *op, left, right),
        ExprKind::Conditional { condition, then, otherwise } => {
            choice(front, condition, then, otherwise)
        }
        ExprKind::FirstTrue { first, otherwise } => first_true(front, first, otherwise),
        ExprKind::Type(_) => Err(Error::request("a value is needed here, not a type")),
        ExprKind::Cast(name, inner) => {
            let (ty, inner) = (type_named(front, name)?, front.value(inner)?);
            front.lowerer().cast(inner, ty).map(Value::Object)
        }
        ExprKind::SizeOfType(name) => {
            stride(&type_named(front, name)?).map(|size| front.lowerer().size_value(size))
        }
        ExprKind::SizeOf(inner) => {
            size_of(front, inner).map(|size| front.lowerer().size_value(size))
        }
        ExprKind::OffsetOf(name, path) => offset_of(&type_named(front, name)?, path)
            .map(|offset| front.lowerer().size_value(offset)),
        ExprKind::ContainerOf { pointer, container, path } => {
            container_of(front, pointer, container, path)
        }
        ExprKind::AtEntry(inner, conversion) => entry_value(front, inner, *conversion),
        &ExprKind::Fetch { ref base, offset, is_user, bits } => {
            let address = front.integer(base)?.1.plus(offset);
            Ok(Value::Object(fetch(if is_user { Space::User } else { space }, address, bits)))
        }
        ExprKind::Call { name, arguments } => call(front, name, arguments),
        _ => Err(Error::request("this has no meaning here")),
    }
}

fn member<'a>(
    front: &mut impl FrontEnd<'a>,
    of: &ast::Expr,
    name: &str,
    mark: &Mark,
) -> Result<Value> {
    if let ExprKind::Name(package) = &of.kind
        && let Some(variable) = front.lowerer().package_variable(package, name)?
    {
        return Ok(Value::Object(variable));
    }
    let of = front.object(of)?;
    let lowerer = front.lowerer();
    if of.is_tuple() {
        return lowerer.tuple_part(of, name);
    }
    let of = lowerer.operand(of)?;
    lowerer.member(&of, name, &mark.range).map(Value::Object).map_err(|error| mark.blame(error))
}

fn element<'a>(front: &mut impl FrontEnd<'a>, of: &ast::Expr, index: &ast::Expr) -> Result<Value> {
    let (of, key) = (front.object(of)?.without_owner(), front.value(index)?);
    let lowerer = front.lowerer();
    if let Ok(container) = lowerer.operand(of.clone())
        && let Some(element) = lowerer.library_element(&container, &key)?
    {
        return Ok(Value::Object(element));
    }
    let index = lowerer.number(key).map_err(|error| index.mark.blame(error))?.1;
    match index.as_const() {
        Some(position) if of.is_tuple() => lowerer.tuple_part(of, &position.to_string()),
        _ => {
            let of = lowerer.operand(of)?;
            let index = lowerer.bounded_index(&of, index)?;
            lowerer.element(of, index).map(Value::Object)
        }
    }
}

fn slice<'a>(
    front: &mut impl FrontEnd<'a>,
    of: &ast::Expr,
    from: &ast::Expr,
    to: &ast::Expr,
) -> Result<Value> {
    let object = front.object(of)?.without_owner();
    let object = front.lowerer().operand(object).map_err(|error| of.mark.blame(error))?;
    let (from, to, lowerer) = (front.integer(from)?.1, front.integer(to)?.1, front.lowerer());
    let part = lowerer.library_slice(&object, Some([from.clone(), to.clone()]))?;
    part.map_or_else(|| lowerer.slice(&object, from, to), Ok).map(Value::Object)
}

/// In `result == Err` and `error != nil`, the left side's type gives the name its meaning.
fn binary<'a>(
    front: &mut impl FrontEnd<'a>,
    op: Binary,
    left: &ast::Expr,
    right: &ast::Expr,
) -> Result<Value> {
    let (first, written) = ((left, &front.place(left)?), &left.mark);
    let (left, lowerer) = (object_at(front.lowerer(), first.1.clone())?, front.lowerer());
    if let (Binary::Eq | Binary::Ne, ExprKind::Call { name, arguments }) = (op, &right.kind)
        && let Ok(object) = lowerer.operand(left.clone())
        && matches!(View::of(&object), Some(View::Choice(_)))
        && lowerer.is_named(&object, name).is_some()
    {
        let (left, content) = (written.label(), arguments.first().map(|it| it.mark.label()));
        let (part, content) =
            (if arguments.len() > 1 { ".0" } else { "" }, content.unwrap_or_default());
        return Err(Error::request("an alternative can't be built here to compare with").hint(format!(
            "compare its content, as in `{left}.{name}{part} == {content}`, or test `{left} == {name}`"
        )));
    }
    if let (Binary::Eq | Binary::Ne, ExprKind::Name(name)) = (op, &right.kind)
        && let Some(is_it) = lowerer.is_value_named(&left, name)?
    {
        return Ok(lowerer.verdict(if op == Binary::Eq { is_it } else { is_it.is_zero() }));
    }
    let (left, second) = (lowerer.rvalue(left)?, front.place(right)?);
    front.lowerer().check_comparison(op, first, (right, &second));
    let right = front.lowerer().rvalue(second).map_err(|error| right.mark.blame(error))?;
    front.lowerer().binary(op, left, right)
}

fn choice<'a>(
    front: &mut impl FrontEnd<'a>,
    condition: &ast::Expr,
    then: &ast::Expr,
    otherwise: &ast::Expr,
) -> Result<Value> {
    match front.condition(condition)? {
        // A script's parameter may switch off an arm that makes no sense with it. In C, both arms
        // decide the type.
        Expr::Const(known) if !front.lowerer().follows_c() => {
            front.value(if known != 0 { then } else { otherwise })
        }
        condition => {
            let (then, otherwise) = (front.value(then)?, front.value(otherwise)?);
            front.lowerer().choose(condition, then, otherwise)
        }
    }
}

fn first_true<'a>(
    front: &mut impl FrontEnd<'a>,
    first: &ast::Expr,
    otherwise: &ast::Expr,
) -> Result<Value> {
    let (first, otherwise, lowerer) =
        (front.value(first)?, front.value(otherwise)?, front.lowerer());
    let (first, steps) = lowerer.kept(first)?;
    let condition = lowerer.truth(first.clone())?;
    let chosen = lowerer.choose(condition, first, otherwise)?;
    lowerer.after(chosen, steps)
}

fn offset_of(ty: &Type, path: &[String]) -> Result<u64> {
    Ok(member_path(ty, path.iter().map(String::as_str))?.bit_offset / 8)
}

fn container_of<'a>(
    front: &mut impl FrontEnd<'a>,
    pointer: &ast::Expr,
    container: &TypeName,
    path: &[String],
) -> Result<Value> {
    let (pointer, container) = (front.operand_of(pointer)?, type_named(front, container)?);
    let address = pointer.number()?.value.unary(UnaryOp::NonNull);
    let start = address.with_const(BinaryOp::Sub, offset_of(&container, path)?);
    Ok(Value::Word(Ty::Pointer(container, pointer.space), start))
}

/// perf's `+OFFSET(BASE)`: an integer of so many bits at the address, or else a string.
fn fetch(space: Space, address: Expr, bits: Option<u8>) -> Operand {
    match bits {
        Some(bits) => {
            Operand::new(Type::integer(bits, false), Location::memory(space, address), space)
                .in_form(Form::Styled(Style::Hex))
        }
        None => Operand::computed(Type::char().pointer(), address, space),
    }
}

fn entry_value<'a>(
    front: &mut impl FrontEnd<'a>,
    expr: &ast::Expr,
    conversion: Option<Conversion>,
) -> Result<Value> {
    if front.lowerer().spot.kind != SiteKind::Return {
        return Err(match front.lowerer().follows_c() {
            true => Error::request("@entry() is for a return").hint("add %return to the point"),
            false => {
                Error::request("entry() is for a return").hint("use kretprobe, uretprobe or fexit")
            }
        });
    }
    let wanted = EntryValue { expr: expr.clone(), conversion };
    let saved = front.save_at_entry(&wanted)?;
    front.lowerer().want_whole_at_entry(&saved);
    Ok(Value::from_recordable(saved))
}

fn call<'a>(front: &mut impl FrontEnd<'a>, name: &str, arguments: &[ast::Expr]) -> Result<Value> {
    if let ("entry", [inner]) = (name, arguments) {
        return entry_value(front, inner, None);
    }
    if let Some(value) = front.lowerer().context_call(name, arguments)? {
        return Ok(value);
    }
    if let Some(value) = super::kernel::per_cpu_call(front, name, arguments)? {
        return Ok(value);
    }
    let builtin = builtins::find(name).ok_or_else(|| front.unknown_function(name))?;
    let lower = builtin.taking(arguments.len())?;
    let arguments: Result<Vec<_>> =
        arguments.iter().map(|expr| front.call_argument(expr)).collect();
    lower(front.lowerer(), &arguments?)
}
