//! `$failed`: whether a call has failed, by the type of its result.

use probe_binary::debuginfo::dwarf::Language;
use probe_binary::types::{IntClass, Kind, Type};
use probe_common::plan::{Expr, Word};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};

use crate::values::convention::{self, is_go_function};
use crate::values::library::View;
use crate::values::{Lowerer, Operand};

/// The kernel's `MAX_ERRNO`. An `ERR_PTR` is one of so many addresses at the top, as `MAP_FAILED` is.
const MAX_ERRNO: u64 = 4095;

/// Whether a word is a negated errno, or an `ERR_PTR`.
pub(in crate::values) fn is_errno(word: Expr) -> Expr {
    Expr::Const(MAX_ERRNO.wrapping_neg()).at_most(word)
}

impl Lowerer<'_> {
    pub(crate) fn failed(&mut self) -> Result<Operand> {
        if let Some(call) = self.ending_syscall() {
            return Ok(self.syscall_failed(call));
        }
        let code = self.returning("$failed")?;
        let Some(prototype) = self.prototype() else {
            let error = Error::request("$failed needs the type of the function's result")
                .hint("test the result as what it is, as in `(int)$retval < 0`");
            return Err(code.binary.explain_missing_dwarf(error));
        };
        if !self.has_result() {
            return Err(Error::request("this function returns nothing, so it can't fail"));
        }
        // A reference is never null, and what it refers to is data that says nothing of the call.
        if matches!(prototype.result.kind(), Kind::Reference(_))
            || prototype.result.name().is_some_and(|name| name.starts_with('&'))
        {
            return Err(cannot_fail("its result", &prototype.result));
        }
        let mut result = self.result()?;
        let go_results = code.scope.filter(|_| is_go_function(code)).map(convention::go_results);
        if go_results.is_some_and(|all| all.len() > 1)
            && let Some(last) = result.ty.body().and_then(|body| body.members.last()).cloned()
        {
            result = result.field(&last);
            let is_flag = matches!(result.ty.kind(), Kind::Int { class: IntClass::Bool, .. });
            if !is_flag && !is_go_error(&result.ty) {
                return Err(cannot_fail("its last result", &result.ty));
            }
        }
        let failed =
            self.is_failure(&result).ok_or_else(|| cannot_fail("its result", &result.ty))?;
        Ok(Operand::computed(Type::bool(), failed, result.space))
    }

    /// Whether `failed` in a script is the program's. At a return, a variable that only other units
    /// know doesn't count: a large program may well have one.
    pub(crate) fn has_variable_called_failed(&mut self) -> bool {
        match self.spot.kind {
            SiteKind::Return => self.is_declared_here("failed"),
            _ => self.name("failed").is_ok(),
        }
    }

    /// `None` for a type of which no value means a failure.
    fn is_failure(&mut self, result: &Operand) -> Option<Expr> {
        let is_negative = |size: u8| result.location.bits(u64::from(size) * 8 - 1, 1) & 1;
        let scope = self.code()?.scope;
        let is_rust = scope.is_some_and(|it| it.source_unit().language == Language::Rust);
        match (View::of(result), result.ty.kind()) {
            (Some(View::Choice(choice)), _) => {
                let has = |name| choice.arms.iter().any(|arm| arm.name == name);
                let none = (has("Some") && has("None")).then_some("None");
                self.is_named(result, ["Err", "nullopt"].into_iter().find(|it| has(it)).or(none)?)
            }
            (Some(View::Interface(interface)), _) if is_go_error(&result.ty) => {
                Some(interface.is_nil().is_zero())
            }
            (Some(View::Pointer(_)), _) if !is_rust => self.is_named(result, "nullptr"),
            (_, Kind::Pointer(_)) => {
                let address = result.location.bits(0, 64);
                Some(address.clone().is_zero() | is_errno(address))
            }
            (_, Kind::Int { class: IntClass::Bool, .. }) => result.truth().ok().map(Expr::is_zero),
            (_, Kind::Int { class: IntClass::Number, signed: true, size, .. }) => {
                Some(is_negative(*size))
            }
            // The kernel also returns an address or an error as an `unsigned long`.
            (_, Kind::Int { signed: false, size: 8, .. }) if !self.spot.is_in_user_space() => {
                Some(is_errno(result.location.bits(0, 64)))
            }
            (_, Kind::Enum { signed: true, size, values, .. }) if !is_rust => {
                values.iter().any(|(value, _)| value.cast_signed() < 0).then(|| is_negative(*size))
            }
            _ => None,
        }
    }
}

fn is_go_error(ty: &Type) -> bool {
    ty.name() == Some("error")
}

fn cannot_fail(what: &str, ty: &Type) -> Error {
    Error::request(format!("$failed has no meaning here: {what} is `{ty}`, of which no value says so"))
        .hint("it knows a signed integer, a pointer, `bool`, `Result`, `Option`, `std::optional` and Go's `error`")
        .hint("test the result itself, as in `$retval == 0`")
}
