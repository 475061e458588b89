//! Sums of doubles. CPUs share a row through atomic integer additions, so a sum is one long
//! fixed-point number that spans all exponents. It is exact, whatever the order of the hits.

use crate::plan::float::{Calculation, LEAST_EXPONENT, Magnitude};
use crate::plan::{Expr, Fold, Update};

/// Each cell takes a digit of so many bits, and so has room for the carries of 2^39 hits.
const DIGIT_BITS: u64 = 24;
const DIGIT_MASK: u64 = (1 << DIGIT_BITS) - 1;
/// A mantissa of 53 bits lies in up to four digits.
const DIGITS_OF_ONE: u64 = 4;
/// The exponents of finite doubles span 2,046.
pub(super) const CELLS: u32 = (2046 / DIGIT_BITS + DIGITS_OF_ONE) as u32;

/// Adds a finite double to the sum whose cells start at `first`.
pub(super) fn updates(value: &Expr, first: u64, calculation: &mut Calculation<'_>) -> Vec<Update> {
    let Magnitude { mantissa, exponent } = calculation.magnitude(value);
    let position = calculation.keep(exponent - LEAST_EXPONENT.cast_unsigned());
    let (lowest, shift) =
        (calculation.keep(&position / DIGIT_BITS + first), calculation.keep(position % DIGIT_BITS));
    let sign = calculation.keep(Expr::Const(1) - (value >> 63) * 2);
    let digit = |at: u64| {
        // Two shifts, since one of 64 or more would wrap.
        let bits = match at {
            0 => &mantissa << &shift,
            _ => (&mantissa >> (Expr::Const(DIGIT_BITS) - &shift)) >> ((at - 1) * DIGIT_BITS),
        };
        Update { cell: &lowest + at, fold: Fold::Add, value: (bits & DIGIT_MASK) * &sign }
    };
    (0..DIGITS_OF_ONE).map(digit).collect()
}

/// The double that is nearest to the sum.
pub(super) fn total(cells: &[u64]) -> f64 {
    let digits_times = |sign: i128| {
        let mut carry = 0;
        let padded = cells.iter().chain(&[0; 2]);
        let digits = Vec::from_iter(padded.map(|cell| {
            let sum = carry + sign * i128::from(cell.cast_signed());
            carry = sum >> DIGIT_BITS;
            sum as u128 & u128::from(DIGIT_MASK)
        }));
        (carry == 0).then_some((sign as f64, digits))
    };
    let Some((sign, digits)) = digits_times(1).or_else(|| digits_times(-1)) else {
        return f64::NAN;
    };
    let end = digits.iter().rposition(|digit| *digit != 0).map_or(0, |top| top + 1);
    let (rest, leading) = digits[..end].split_at(end.saturating_sub(5));
    let mantissa = leading.iter().rev().fold(0, |so_far, digit| so_far << DIGIT_BITS | digit);
    let rounded = (mantissa | u128::from(rest.iter().any(|digit| *digit != 0))) as f64;
    let exponent = (rest.len() as u64 * DIGIT_BITS) as i32 + LEAST_EXPONENT as i32;
    // In two steps, since the power alone may be out of range.
    sign * rounded * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2)
}
