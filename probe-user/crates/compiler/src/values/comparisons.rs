//! Comparisons that C allows, and that can't do what their author meant.

use probe_common::plan::Expr;
use probe_host::error::{Error, with_article};

use super::integer_rules::{balance, promoted, sized};
use super::kernel::is_big_endian;
use super::{Lowerer, Number, Ty, Value};
use crate::lang::ast::{self, Binary, ExprKind};

/// One side of a comparison: as it was written, and as an lvalue.
pub(super) type Side<'a> = (&'a ast::Expr, &'a Value);

impl Lowerer<'_> {
    pub(super) fn check_comparison(&mut self, op: Binary, left: Side<'_>, right: Side<'_>) {
        let mirrored = match op {
            Binary::Lt => Binary::Gt,
            Binary::Le => Binary::Ge,
            Binary::Gt => Binary::Lt,
            Binary::Ge => Binary::Le,
            Binary::Eq | Binary::Ne => op,
            _ => return,
        };
        for (op, own, other) in [(op, left, right), (mirrored, right, left)] {
            let Ok(known @ (_, Expr::Const(number))) = self.number(other.1.clone()) else {
                continue;
            };
            self.check_byte_order(own, other.0, number);
            // A script widens its numbers by other rules, but agrees with C on what has no sign.
            let is_as_in_c = self.follows_c() || (op, number) == (Binary::Lt, 0);
            if let Some(error) = is_as_in_c.then(|| self.why_never(op, own, known)).flatten() {
                self.never_true.push((left.0.mark.range.start..right.0.mark.range.end, error));
            }
        }
    }

    fn check_byte_order(&self, (written, value): Side<'_>, other: &ast::Expr, number: u64) {
        let Value::Object(operand) = value else { return };
        let (bytes, swap) = match operand.ty.size() {
            Some(2) => (2, "ntohs"),
            Some(4) => (4, "ntohl"),
            _ => (8, "bswap"),
        };
        let is_plain = matches!(other.kind, ExprKind::Integer { .. } | ExprKind::Name(_));
        let swapped = number.swap_bytes() >> (64 - 8 * bytes);
        if is_big_endian(&operand.ty) && is_plain && swapped != number {
            let (own, other) = (written.mark.label(), other.mark.label());
            self.around.targets.notices.warn(format!(
                "`{own}` is big-endian, so {other} there means {swapped}; compare `{swap}({own})` with {other}"
            ));
        }
    }

    /// Says so if no value of the side's type stands in that relation to the constant.
    fn why_never(
        &self,
        op: Binary,
        (written, value): Side<'_>,
        known: (Ty, Expr),
    ) -> Option<Error> {
        let own = self.number(value.clone()).ok().filter(|(_, it)| it.as_const().is_none())?;
        let (narrow, is_pointer) = (sized(own.clone()), matches!(own.0, Ty::Pointer(..)));
        let (wide, known) = balance(promoted(own), promoted(known));
        // A negative number that becomes unsigned takes up the wider type's range.
        let Number { bits, signed, .. } = if narrow.signed && !wide.signed { wide } else { narrow };
        let least = if signed { -(1i128 << (bits - 1)) } else { 0 };
        let most = least + (1i128 << bits) - 1;
        let number = known.value.as_const()?;
        let number = if known.signed { number.cast_signed().into() } else { i128::from(number) };
        let is_never = match op {
            Binary::Lt => number <= least,
            Binary::Le => number < least,
            Binary::Gt => number >= most,
            Binary::Ge => number > most,
            Binary::Eq => !(least..=most).contains(&number),
            _ => false,
        };
        let ty = self.operand(value.clone()).ok().filter(|_| is_never)?.ty;
        let (text, what) = (written.mark.label(), with_article(&ty));
        if is_pointer {
            let error = Error::request(format!(
                "this is never true: `{text}` is {what}, which has no sign"
            ));
            return Some(error.hint(match self.spot.is_in_user_space() {
                true => format!("write `(long){text} < 0`, or for a null pointer `!{text}`"),
                false => format!("write `IS_ERR({text})`, or `IS_ERR_OR_NULL({text})`"),
            }));
        }
        let error = Error::request(format!(
            "this is never true: `{text}` is {what}, and so from {least} to {most}"
        ));
        let cast = match (bits, signed) {
            (8 | 16 | 32 | 64, false) => format!("s{bits}"),
            (8 | 16 | 32 | 64, true) => format!("u{bits}"),
            _ => return Some(error),
        };
        let is_compound =
            matches!(written.kind, ExprKind::Binary(..) | ExprKind::Conditional { .. });
        let operand = if is_compound { format!("({text})") } else { text };
        Some(error.hint(format!("to read it with the other sign, write `({cast}){operand}`")))
    }

    /// Why a filter that was just lowered can never be true. If only a part of it can't, that gets a warning.
    pub(crate) fn impossible_filter(&mut self, filter: &ast::Expr) -> Option<Error> {
        let whole = self.never_true_part(filter);
        for (range, error) in
            std::mem::take(&mut self.never_true).into_iter().filter(|_| whole.is_none())
        {
            let text = filter.mark.file.text.get(range).unwrap_or_default();
            self.around.targets.notices.warn(format!("in `{text}`, {}", error.message()));
        }
        whole
    }

    fn never_true_part(&self, expr: &ast::Expr) -> Option<Error> {
        let ExprKind::Binary(op, left, right) = &expr.kind else { return None };
        match op {
            Binary::And => self.never_true_part(left).or_else(|| self.never_true_part(right)),
            Binary::Or => self.never_true_part(right).and(self.never_true_part(left)),
            _ => {
                let range = left.mark.range.start..right.mark.range.end;
                let (_, error) = self.never_true.iter().find(|(own, _)| *own == range)?;
                Some(expr.mark.blame(error.clone()))
            }
        }
    }
}
