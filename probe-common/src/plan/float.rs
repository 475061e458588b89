//! IEEE 754 arithmetic in the plan's integer operations, since BPF has no floating point.
//!
//! A float is its bits in a word. Results are rounded to nearest, ties to even, as a CPU does.

use super::{BinaryOp, Expr, HandlerBuilder, Stmt, UnaryOp, Word};
use crate::Status;

pub const SIGN: u64 = 1 << 63;
const INFINITY: u64 = f64::INFINITY.to_bits();
const NAN: u64 = f64::NAN.to_bits();

#[derive(Clone, Copy)]
struct Format {
    fraction_bits: u64,
    exponent_bits: u64,
}

const SINGLE: Format = Format { fraction_bits: 23, exponent_bits: 8 };
const DOUBLE: Format = Format { fraction_bits: 52, exponent_bits: 11 };

impl Format {
    /// The exponent's field in an infinity or a NaN.
    fn special(self) -> u64 {
        (1 << self.exponent_bits) - 1
    }

    fn infinity(self) -> u64 {
        self.special() << self.fraction_bits
    }

    fn sign_bit(self) -> u64 {
        self.fraction_bits + self.exponent_bits
    }
}

/// The magnitude `mantissa * 2^exponent`. The exponent is signed.
pub struct Magnitude {
    pub mantissa: Expr,
    pub exponent: Expr,
}

/// The exponent of the least double.
pub const LEAST_EXPONENT: i64 = -1074;

/// One calculation. Its operands and results are doubles unless a method says otherwise, and are
/// valid once [`Self::steps`] have run.
pub struct Calculation<'a> {
    builder: &'a mut HandlerBuilder,
    pub steps: Vec<Stmt>,
}

fn is_less(a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
    a.into().binary(BinaryOp::Lt { signed: true }, b.into())
}

fn is_nan(value: &Expr) -> Expr {
    INFINITY.below(value & !SIGN)
}

pub fn is_finite(value: &Expr) -> Expr {
    (value & !SIGN).below(INFINITY)
}

impl<'a> Calculation<'a> {
    pub fn new(builder: &'a mut HandlerBuilder) -> Self {
        Self { builder, steps: Vec::new() }
    }

    pub fn keep(&mut self, value: Expr) -> Expr {
        if matches!(value, Expr::Local(_)) {
            value
        } else {
            self.builder.keep(value, &mut self.steps)
        }
    }

    /// Evaluates an operand now, so that the later ones can't change it.
    pub fn operand(&mut self, value: Expr) -> Expr {
        self.builder.keep(value, &mut self.steps)
    }

    pub fn finish(mut self, result: Expr) -> Expr {
        self.steps.retain(|step| !matches!(step, Stmt::Check(Expr::Const(_))));
        result.after(self.steps)
    }

    pub fn magnitude(&mut self, value: &Expr) -> Magnitude {
        self.unpack(value, DOUBLE)
    }

    fn unpack(&mut self, value: &Expr, format: Format) -> Magnitude {
        let field = self.keep((value >> format.fraction_bits) & format.special());
        let is_normal = self.keep(field.clone().truth());
        let fraction = value & ((1 << format.fraction_bits) - 1);
        Magnitude {
            mantissa: self.keep(fraction | (&is_normal << format.fraction_bits)),
            exponent: self
                .keep(field + (is_normal ^ 1) - (format.special() / 2 + format.fraction_bits)),
        }
    }

    /// The same magnitude with its top bit at that position, unless it is 0.
    fn normalized(&mut self, Magnitude { mantissa, exponent }: Magnitude, top: u64) -> Magnitude {
        let shift = self.keep(Expr::Const(top + 1) - mantissa.clone().unary(UnaryOp::BitLength));
        Magnitude { mantissa: self.keep(mantissa << &shift), exponent: self.keep(exponent - shift) }
    }

    /// Rounds a magnitude to a format. Its lowest bit may stand for any that were dropped before.
    fn pack(&mut self, mantissa: Expr, exponent: Expr, format: Format) -> Expr {
        let mantissa = self.keep(mantissa);
        let Magnitude { mantissa, exponent } =
            self.normalized(Magnitude { mantissa, exponent }, 63);
        let field = self.keep(exponent + 63 + format.special() / 2);
        // The top bit is freed for the carry of rounding.
        let mantissa = self.keep((&mantissa >> 1) | (mantissa & 1));
        let lacking = self.keep(is_less(&field, 1).select(Expr::Const(1) - &field, 0.into()));
        let shift = self.keep(&lacking + (62 - format.fraction_bits));
        let half = (Expr::Const(1) << (&shift - 1)) - 1 + ((&mantissa >> &shift) & 1);
        let bits =
            ((&mantissa + half) >> &shift) + ((&field + lacking - 1) << format.fraction_bits);
        let finite = is_less(field, format.special()).select(bits, format.infinity().into());
        self.keep((mantissa.truth() & shift.below(64)).select(finite, 0.into()))
    }

    fn convert(&mut self, value: &Expr, from: Format, to: Format) -> Expr {
        let Magnitude { mantissa, exponent } = self.unpack(value, from);
        let (finite, own) =
            (self.pack(mantissa, exponent, to), value & ((1 << from.sign_bit()) - 1));
        let special =
            ((&own).differs_from(from.infinity()) << (to.fraction_bits - 1)) | to.infinity();
        let sign = ((value >> from.sign_bit()) & 1) << to.sign_bit();
        self.keep(own.below(from.infinity()).select(finite, special) | sign)
    }

    /// From a `float`.
    pub fn widen(&mut self, single: &Expr) -> Expr {
        self.convert(single, SINGLE, DOUBLE)
    }

    /// To a `float`.
    pub fn narrow(&mut self, value: &Expr) -> Expr {
        self.convert(value, DOUBLE, SINGLE)
    }

    /// An integer as a double, or with `is_single` as a `float`.
    pub fn of_integer(&mut self, value: &Expr, signed: bool, is_single: bool) -> Expr {
        let format = if is_single { SINGLE } else { DOUBLE };
        let is_negative = self.keep(if signed { value >> 63 } else { 0.into() });
        let magnitude =
            is_negative.clone().select(value.clone().unary(UnaryOp::Negate), value.clone());
        let bits = self.pack(magnitude, 0.into(), format);
        self.keep(bits | (is_negative << format.sign_bit()))
    }

    /// `value * 2^scale` as a signed integer, rounded towards zero or with `floors` downwards. It is
    /// `undefined` where that doesn't fit.
    pub fn to_integer(&mut self, value: &Expr, scale: u64, floors: bool) -> Expr {
        let Magnitude { mantissa, exponent } = self.magnitude(value);
        let exponent = self.keep(exponent + scale);
        self.steps.push(Stmt::require(is_less(&exponent, 11), Status::Undefined));
        let dropped = self.keep(exponent.clone().unary(UnaryOp::Negate).capped_at(63));
        let has_fraction = is_less(&exponent, 0);
        let whole =
            self.keep(has_fraction.clone().select(&mantissa >> &dropped, &mantissa << exponent));
        let is_inexact =
            has_fraction & (&whole << dropped).differs_from(mantissa) & u64::from(floors);
        self.keep((value >> 63).select((&whole + is_inexact).unary(UnaryOp::Negate), whole))
    }

    pub fn add(&mut self, a: &Expr, b: &Expr) -> Expr {
        let is_swapped = self.keep((a & !SIGN).below(b & !SIGN));
        let large = self.keep(is_swapped.clone().select(b.clone(), a.clone()));
        let small = self.keep(is_swapped.select(a.clone(), b.clone()));
        let (upper, lower) = (self.magnitude(&large), self.magnitude(&small));
        let distance = self.keep((&upper.exponent - lower.exponent).capped_at(63));
        let exact = self.keep(lower.mantissa << 10);
        let aligned =
            (&exact >> &distance) | ((&exact >> &distance) << distance).differs_from(exact);
        let (aligned, is_opposed) = (self.keep(aligned), self.keep((a ^ b) >> 63));
        let sum = (upper.mantissa << 10)
            + is_opposed.clone().select(aligned.clone().unary(UnaryOp::Negate), aligned);
        let magnitude = self.pack(sum, upper.exponent - 10, DOUBLE);
        let finite = magnitude.clone().select(magnitude | (&large & SIGN), a & b & SIGN);
        let special = (is_opposed & is_finite(&small).is_zero()).select(NAN.into(), large.clone());
        self.keep(is_finite(&large).select(finite, special))
    }

    pub fn multiply(&mut self, a: &Expr, b: &Expr) -> Expr {
        let [x, y] = self.factors(a, b);
        let halves = |it: &Magnitude| (&it.mantissa >> 32, &it.mantissa & 0xffff_ffff);
        let ((x_high, x_low), (y_high, y_low)) = (halves(&x), halves(&y));
        let low = self.keep(&x_low * &y_low);
        let middle = self.keep(&x_high * y_low + x_low * &y_high + (&low >> 32));
        let is_inexact = ((&middle & 0x3ff) | (low & 0xffff_ffff)).truth();
        let product = (((x_high * y_high) << 22) + (middle >> 10)) | is_inexact;
        let finite = self.pack(product, x.exponent + y.exponent + 42, DOUBLE);
        let has_zero = (a & !SIGN).is_zero() | (b & !SIGN).is_zero();
        let special = (is_nan(a) | is_nan(b) | has_zero).select(NAN.into(), INFINITY.into());
        self.keep((is_finite(a) & is_finite(b)).select(finite, special) | ((a ^ b) & SIGN))
    }

    pub fn divide(&mut self, a: &Expr, b: &Expr) -> Expr {
        let [x, y] = self.factors(a, b);
        // Long division, ten bits at a time.
        let (divisor, mut rest, mut quotient) =
            (self.keep(y.mantissa | (1 << 52)), x.mantissa, Expr::Const(0));
        for _ in 0..6 {
            quotient = self.keep((quotient << 10) + (&rest << 10) / &divisor);
            rest = self.keep((rest << 10) % &divisor);
        }
        let finite = self.pack(quotient | rest.truth(), x.exponent - y.exponent - 60, DOUBLE);
        let (top, bottom) = (self.keep(a & !SIGN), self.keep(b & !SIGN));
        let is_odd = is_finite(b).is_zero() | bottom.clone().is_zero();
        let is_undefined = is_nan(a) | is_nan(b) | (is_odd & top.equals(&bottom));
        let is_infinite = is_finite(a).is_zero() | bottom.is_zero();
        let defined = is_infinite.select(INFINITY.into(), is_finite(b).select(finite, 0.into()));
        self.keep(is_undefined.select(NAN.into(), defined) | ((a ^ b) & SIGN))
    }

    fn factors(&mut self, a: &Expr, b: &Expr) -> [Magnitude; 2] {
        [a, b].map(|value| {
            let magnitude = self.magnitude(value);
            self.normalized(magnitude, DOUBLE.fraction_bits)
        })
    }

    /// `op` is a signed comparison. With a NaN, only `!=` holds.
    pub fn compare(&self, op: BinaryOp, a: &Expr, b: &Expr) -> Expr {
        let rank = |it: &Expr| (it >> 63).select((it & !SIGN).unary(UnaryOp::Negate), it.clone());
        (is_nan(a) | is_nan(b))
            .select(u64::from(op == BinaryOp::Ne).into(), rank(a).binary(op, rank(b)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// With constant operands a calculation folds to its result.
    fn folded(calculate: impl FnOnce(&mut Calculation<'_>) -> Expr) -> Option<u64> {
        calculate(&mut Calculation::new(&mut HandlerBuilder::default())).as_const()
    }

    fn is_same(got: Option<u64>, want: f64) -> bool {
        got.is_some_and(|got| {
            got == want.to_bits() || (f64::from_bits(got).is_nan() && want.is_nan())
        })
    }

    /// Also neighbours and short mantissas, which cancel and tie.
    fn pairs() -> impl Strategy<Value = (f64, f64)> {
        let any = || prop::num::f64::ANY;
        let near = (any(), 0..1u64 << 58, 0..58u32).prop_map(|(a, step, shift)| {
            (a, -f64::from_bits(a.to_bits() ^ (step >> shift << shift)))
        });
        prop_oneof![(any(), any()), near]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn arithmetic_is_that_of_the_cpu((a, b) in pairs()) {
            let (x, y) = (&a.to_bits().into(), &b.to_bits().into());
            prop_assert!(is_same(folded(|it| it.add(x, y)), a + b));
            prop_assert!(is_same(folded(|it| it.multiply(x, y)), a * b));
            prop_assert!(is_same(folded(|it| it.divide(x, y)), a / b));
            prop_assert_eq!(folded(|it| it.compare(BinaryOp::Le { signed: true }, x, y)), Some((a <= b).into()));
        }

        #[test]
        fn conversions_are_those_of_the_cpu(single in prop::num::f32::ANY, noise in 0..1u64 << 30, integer: i64, shift in 0..64u32) {
            let (wide, integer) = (f64::from_bits(f64::from(single).to_bits() ^ noise), integer >> shift);
            prop_assert!(is_same(folded(|it| it.widen(&u64::from(single.to_bits()).into())), single.into()));
            let narrowed = folded(|it| it.narrow(&wide.to_bits().into())).map(|bits| f64::from(f32::from_bits(bits as u32)).to_bits());
            prop_assert!(is_same(narrowed, (wide as f32).into()));
            prop_assert!(is_same(folded(|it| it.of_integer(&integer.cast_unsigned().into(), true, false)), integer as f64));
            for (floors, want) in [(false, wide.trunc()), (true, wide.floor())] {
                let mut builder = HandlerBuilder::default();
                let mut calculation = Calculation::new(&mut builder);
                let result = calculation.to_integer(&wide.to_bits().into(), 0, floors);
                let want = if want.abs() < 2f64.powi(63) { Expr::Const((want as i64).cast_unsigned()) } else { Expr::Absent(Status::Undefined) };
                prop_assert_eq!(calculation.finish(result), want);
            }
        }
    }
}
