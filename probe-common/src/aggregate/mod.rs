//! Aggregates: how each kind lays its figures out in a table's cells, both to write and to read.
//!
//! Cell 0 always counts the row's hits, except in a histogram, whose buckets add up to that.
//! A histogram that keeps a sum has it after its buckets.

mod amount;
mod real_sums;

pub use amount::Amount;

use crate::Status;
use crate::plan::float::{self, Calculation, SIGN};
use crate::plan::{BinaryOp, Expr, Fold, HandlerBuilder, Stmt, Table, TableId, UnaryOp, Update};
use crate::record::Slot;

/// A table as the user sees it: that of an option such as `--hist`, or a script's `@map`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Aggregate {
    /// Such as `hist(size)` or `@bytes`.
    pub name: String,
    /// The names of the key's parts. The stacks of `--stack` follow them, and have no name here.
    pub by: Vec<String>,
    /// The key's parts, if all sites lay them out alike. A key without parts is then 8 zero bytes.
    /// With `None`, each key starts with the id of its own layout.
    pub key: Option<Vec<Slot>>,
    pub content: Content,
    /// The values are nanoseconds.
    pub is_duration: bool,
    pub home: Home,
    /// For metrics, a second table that takes the same hits, where handlers remove rows of the first.
    pub lasting_table: Option<TableId>,
    pub series: Option<Series>,
}

/// Makes an aggregate a time series. The last part of each key is then the start of an interval,
/// in nanoseconds since the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Series {
    pub interval_ns: u64,
    /// How many of the latest intervals are kept.
    pub length: u32,
}

impl Aggregate {
    pub fn measure(&self) -> Option<Measure> {
        match self.content {
            Content::Plain(_) => None,
            Content::Measured(measure, _) => Some(measure),
        }
    }

    pub fn table(&self) -> Option<TableId> {
        match self.home {
            Home::Table(table) => Some(table),
            Home::UserSpace => None,
        }
    }

    /// The slots of its key and its value that are in none of the plan's layouts.
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.key.iter().flatten().chain(match &self.content {
            Content::Plain(slot) => Some(slot),
            Content::Measured(..) => None,
        })
    }
}

/// What each row of an aggregate holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// The value that was last assigned, in the row's bytes.
    Plain(Slot),
    Measured(Measure, Figure),
}

/// The figure that a script asked for. `min`, `max` and `avg` all keep the same cells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Figure {
    #[default]
    Count,
    Sum,
    Min,
    Max,
    Avg,
    Stats,
    Buckets,
}

/// Where an aggregate's rows are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// Handlers fill this table. With BPF it is in the kernel.
    Table(TableId),
    /// Handlers emit samples, since only user space can work out the key.
    UserSpace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Measure {
    pub kind: Kind,
    /// Whether the 64-bit inputs are signed.
    pub signed: bool,
    /// The inputs are floats, in the form that [`Self::admit`] gives them.
    pub is_real: bool,
    /// A histogram of integers also adds up its inputs, as metrics need.
    pub sums_buckets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Count,
    Sum,
    Stats,
    Hist,
    /// Each power of two in `2^bits` buckets, up to [`FINE_BITS`].
    FineHist {
        bits: u32,
    },
    /// `min < max`, and `step > 0`. The last bucket below `max` may be narrower.
    LinearHist {
        min: i64,
        max: i64,
        step: u64,
    },
    Quantiles,
}

/// A histogram's bucket. The bounds are inclusive, and `None` at an open end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Bucket {
    pub min: Option<i128>,
    pub max: Option<i128>,
    pub count: u64,
}

const SUM: usize = 1;
const MIN: usize = 2;
const MAX: usize = 3;
/// Where the cells of a sum of floats start. They take the place of `SUM`.
const REAL_SUM: usize = 4;
/// Quantiles count floats in fixed point, with so many bits after the point.
const QUANTILE_SCALE: u64 = 24;

/// Quantiles split each power of two in 32, so a bucket's middle is within 1.6% of its values.
pub const FINE_BITS: u32 = 5;
const FINE_BUCKETS: u32 = fine_buckets(FINE_BITS);

impl Kind {
    /// `None` unless from 1 to `max_steps` steps lead from `min` up to `max`.
    pub fn linear(min: i64, max: i64, step: i64, max_steps: u64) -> Option<Self> {
        let step = u64::try_from(step).ok().filter(|step| *step > 0 && min < max)?;
        (linear_steps(min, max, step) <= max_steps).then_some(Self::LinearHist { min, max, step })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::Sum => "sum",
            Self::Stats => "stats",
            Self::Hist | Self::FineHist { .. } => "hist",
            Self::LinearHist { .. } => "lhist",
            Self::Quantiles => "quantiles",
        }
    }

    /// The figure that shows all of it.
    pub fn figure(self) -> Figure {
        match self {
            Self::Count => Figure::Count,
            Self::Sum => Figure::Sum,
            Self::Stats => Figure::Stats,
            _ => Figure::Buckets,
        }
    }
}

/// How many buckets lie between `min` and `max`.
fn linear_steps(min: i64, max: i64, step: u64) -> u64 {
    max.abs_diff(min).div_ceil(step.max(1))
}

impl Measure {
    pub fn real(kind: Kind) -> Self {
        Self { kind, signed: true, is_real: true, sums_buckets: false }
    }

    /// Turns a double into the input of a table of floats. One that isn't finite, or is too large
    /// for the buckets, is `undefined`. A histogram counts the integer below it.
    pub fn admit(self, double: Expr, builder: &mut HandlerBuilder) -> Expr {
        let mut calculation = Calculation::new(builder);
        let double = calculation.operand(double);
        let input = match self.kind {
            Kind::Count | Kind::Sum | Kind::Stats => {
                float::is_finite(&double).select(double, Expr::Absent(Status::Undefined))
            }
            Kind::Quantiles => calculation.to_integer(&double, QUANTILE_SCALE, false),
            _ => calculation.to_integer(&double, 0, true),
        };
        calculation.finish(input)
    }

    pub fn cells(self) -> u32 {
        self.own_cells() + u32::from(self.sum_after_buckets().is_some())
    }

    /// The cell of a histogram's sum. Floats have none, since their inputs are already rounded.
    fn sum_after_buckets(self) -> Option<u32> {
        let has_buckets = self.kind.figure() == Figure::Buckets;
        (self.sums_buckets && has_buckets && !self.is_real).then(|| self.own_cells())
    }

    /// Whether [`Self::sum`] is known.
    pub fn has_sum(self) -> bool {
        matches!(self.kind, Kind::Sum | Kind::Stats) || self.sum_after_buckets().is_some()
    }

    /// The cells that its kind needs.
    fn own_cells(self) -> u32 {
        match self.kind {
            Kind::Sum | Kind::Stats if self.is_real => REAL_SUM as u32 + real_sums::CELLS,
            Kind::Count => 1,
            Kind::Sum => 2,
            Kind::Stats => 4,
            Kind::Hist => 66,
            Kind::FineHist { bits } => 1 + fine_buckets(bits),
            Kind::LinearHist { min, max, step } => linear_steps(min, max, step) as u32 + 2,
            Kind::Quantiles => FINE_BUCKETS << u32::from(self.signed),
        }
    }

    /// A table for it that neither evicts nor rotates.
    pub fn table(self, name: String, key_size: u32, max_keys: u32) -> Table {
        let max_cells =
            if self.kind == Kind::Stats { vec![MIN as u32, MAX as u32] } else { Vec::new() };
        Table { max_cells, ..Table::plain(name, key_size, self.cells(), max_keys) }
    }

    /// The updates that add one value to a row. They must run after what this appends to `body`.
    pub fn updates(
        self,
        value: Expr,
        builder: &mut HandlerBuilder,
        body: &mut Vec<Stmt>,
    ) -> Vec<Update> {
        let value = builder.keep(value, body);
        let fixed =
            |cell: usize, fold, value| Update { cell: Expr::Const(cell as u64), fold, value };
        let one_more = |cell| Update { cell, fold: Fold::Add, value: Expr::Const(1) };
        let hit = one_more(Expr::Const(0));
        let ordered = &value ^ self.order_mask(&value >> 63);
        let sum = if self.is_real && matches!(self.kind, Kind::Sum | Kind::Stats) {
            let mut calculation = Calculation::new(builder);
            let updates = real_sums::updates(&value, REAL_SUM as u64, &mut calculation);
            body.extend(calculation.steps);
            updates
        } else {
            vec![fixed(SUM, Fold::Add, value.clone())]
        };
        let negative = self.is_below(value.clone(), 0);
        let total = self.sum_after_buckets().map(|at| fixed(at as usize, Fold::Add, value.clone()));
        let mut updates = match self.kind {
            Kind::Count => vec![hit],
            Kind::Sum => [vec![hit], sum].concat(),
            Kind::Stats => {
                let least = fixed(MIN, Fold::Max, ordered.clone().unary(UnaryOp::Complement));
                [vec![hit], sum, vec![least, fixed(MAX, Fold::Max, ordered)]].concat()
            }
            Kind::Hist => vec![one_more(
                negative.select(Expr::Const(0), value.unary(UnaryOp::BitLength).plus(1)),
            )],
            Kind::FineHist { bits } => {
                let bucket = fine_bucket(value, bits, builder, body);
                vec![one_more(negative.select(Expr::Const(0), bucket.plus(1)))]
            }
            Kind::LinearHist { min, max, step } => {
                let above_min = value.clone().with_const(BinaryOp::Sub, min.cast_unsigned());
                let inside = above_min.with_const(BinaryOp::Div { signed: false }, step).plus(1);
                let last = Expr::Const((self.own_cells() - 1).into());
                let from_min_on = self.is_below(value.clone(), max).select(inside, last);
                vec![one_more(self.is_below(value, min).select(Expr::Const(0), from_min_on))]
            }
            Kind::Quantiles => {
                let magnitude =
                    negative.clone().select(value.clone().unary(UnaryOp::Negate), value);
                let half = negative.select(Expr::Const(FINE_BUCKETS.into()), Expr::Const(0));
                let bucket = fine_bucket(magnitude, FINE_BITS, builder, body);
                vec![one_more(bucket.binary(BinaryOp::Add, half))]
            }
        };
        updates.extend(total);
        updates
    }

    /// Takes one value into a row in user space.
    pub fn record(self, cells: &mut [u64], value: u64) {
        // With a constant input, the updates fold down to constants.
        for update in
            self.updates(Expr::Const(value), &mut HandlerBuilder::default(), &mut Vec::new())
        {
            let cell = update.cell.as_const().and_then(|cell| cells.get_mut(cell as usize));
            if let (Some(cell), Some(value)) = (cell, update.value.as_const()) {
                *cell = update.fold.apply(*cell, value);
            }
        }
    }

    /// The expression with which a handler reads a figure of a row, if that is a single number.
    pub fn figure(self, figure: Figure, cell: impl Fn(u32) -> Expr) -> Option<Expr> {
        let ordered = |value: Expr| value ^ self.order_mask(0.into());
        let value = match figure {
            Figure::Count => return Some(cell(0)),
            _ if self.is_real => return None,
            Figure::Sum => cell(SUM as u32),
            Figure::Min => ordered(cell(MIN as u32).unary(UnaryOp::Complement)),
            Figure::Max => ordered(cell(MAX as u32)),
            Figure::Avg => cell(SUM as u32).binary(BinaryOp::Div { signed: self.signed }, cell(0)),
            Figure::Stats | Figure::Buckets => return None,
        };
        Some(cell(0).select(value, Expr::Const(0)))
    }

    pub fn count(self, cells: &[u64]) -> u64 {
        match self.kind {
            Kind::Count | Kind::Sum | Kind::Stats => cell(cells, 0),
            Kind::Hist | Kind::FineHist { .. } | Kind::LinearHist { .. } | Kind::Quantiles => {
                cells.iter().take(self.own_cells() as usize).sum()
            }
        }
    }

    pub fn sum(self, cells: &[u64]) -> Amount {
        if self.is_real {
            return Amount::Real(real_sums::total(cells.get(REAL_SUM..).unwrap_or_default()));
        }
        self.number(cell(cells, self.sum_after_buckets().map_or(SUM, |at| at as usize)))
    }

    pub fn min(self, cells: &[u64]) -> Amount {
        self.unordered(!cell(cells, MIN))
    }

    pub fn max(self, cells: &[u64]) -> Amount {
        self.unordered(cell(cells, MAX))
    }

    /// Every bucket, the empty ones too, lowest first.
    pub fn buckets(self, cells: &[u64]) -> Vec<Bucket> {
        let bucket = |(index, count): (u32, &u64)| {
            let (min, max) = self.bounds(index);
            Bucket { min, max, count: *count }
        };
        let mut buckets: Vec<Bucket> = (0..self.own_cells()).zip(cells).map(bucket).collect();
        buckets.sort_by_key(|bucket| bucket.min);
        buckets
    }

    /// The value that so many thousandths of the hits do not exceed.
    pub fn quantile(self, cells: &[u64], thousandths: u32) -> Option<Amount> {
        self.quantile_of(&self.buckets(cells), thousandths)
    }

    /// The bucket of a histogram or of quantiles that holds only this value, which may be of either
    /// sign. `None` if it takes more than 64 bits.
    pub fn bucket_of(self, value: Amount) -> Option<Bucket> {
        let number = match value {
            _ if self.is_real && self.kind == Kind::Quantiles => {
                (value.real() * (1 << QUANTILE_SCALE) as f64) as i128
            }
            Amount::Real(number) => number.floor() as i128,
            Amount::Integer(number) => number,
        };
        let bits = u64::try_from(number).or(i64::try_from(number).map(i64::cast_unsigned)).ok()?;
        let measure = Self { signed: i64::try_from(number).is_ok(), is_real: false, ..self };
        let updates =
            measure.updates(Expr::Const(bits), &mut HandlerBuilder::default(), &mut Vec::new());
        let (min, max) = measure.bounds(updates.first()?.cell.as_const()? as u32);
        Some(Bucket { min, max, count: 1 })
    }

    /// As [`Self::quantile`], from buckets that come lowest first.
    pub fn quantile_of(self, buckets: &[Bucket], thousandths: u32) -> Option<Amount> {
        let count: u128 = buckets.iter().map(|bucket| u128::from(bucket.count)).sum();
        let rank = (count * u128::from(thousandths)).div_ceil(1000).max(1);
        let mut seen = 0;
        let bucket = buckets.iter().find(|bucket| {
            seen += u128::from(bucket.count);
            seen >= rank
        })?;
        let middle = Amount::Integer(bucket.min?.midpoint(bucket.max?));
        Some(if self.is_real {
            Amount::Real(middle.real() / (1 << QUANTILE_SCALE) as f64)
        } else {
            middle
        })
    }

    fn bounds(self, index: u32) -> (Option<i128>, Option<i128>) {
        match (self.kind, index) {
            (Kind::Hist | Kind::FineHist { .. }, 0) => (None, Some(-1)),
            (Kind::Hist, _) => (Some((1 << (index - 1)) / 2), Some((1 << (index - 1)) - 1)),
            (Kind::FineHist { bits }, _) => {
                let (low, high) = fine_bounds(index - 1, bits);
                (Some(low), Some(high))
            }
            (Kind::LinearHist { min, .. }, 0) => (None, Some(i128::from(min) - 1)),
            (Kind::LinearHist { max, .. }, _) if index == self.own_cells() - 1 => {
                (Some(max.into()), None)
            }
            (Kind::LinearHist { min, max, step }, _) => {
                let low = i128::from(min) + i128::from(index - 1) * i128::from(step);
                (Some(low), Some((low + i128::from(step)).min(max.into()) - 1))
            }
            (Kind::Quantiles, _) => {
                let (low, high) = fine_bounds(index % FINE_BUCKETS, FINE_BITS);
                if index < FINE_BUCKETS {
                    (Some(low), Some(high))
                } else {
                    (Some(-high), Some(-low))
                }
            }
            (Kind::Count | Kind::Sum | Kind::Stats, _) => (None, None),
        }
    }

    fn is_below(self, value: Expr, bound: i64) -> Expr {
        if !self.signed && bound <= 0 {
            return Expr::Const(0);
        }
        value.with_const(BinaryOp::Lt { signed: self.signed }, bound.cast_unsigned())
    }

    /// The bits to flip so that inputs sort as unsigned numbers do. Negative floats sort backwards.
    fn order_mask(self, is_negative: Expr) -> Expr {
        match self {
            Self { is_real: true, .. } => is_negative.unary(UnaryOp::Negate) | SIGN,
            Self { signed, .. } => (u64::from(signed) << 63).into(),
        }
    }

    fn unordered(self, ordered: u64) -> Amount {
        self.number(ordered ^ self.order_mask((!ordered >> 63).into()).as_const().unwrap_or(0))
    }

    fn number(self, bits: u64) -> Amount {
        match self {
            Self { is_real: true, .. } => Amount::Real(f64::from_bits(bits)),
            Self { signed: true, .. } => bits.cast_signed().into(),
            _ => bits.into(),
        }
    }
}

fn cell(cells: &[u64], index: usize) -> u64 {
    cells.get(index).copied().unwrap_or(0)
}

/// How many fine buckets the magnitudes up to 2^64 take.
const fn fine_buckets(bits: u32) -> u32 {
    (64 - bits + 1) << bits
}

/// Small magnitudes have a bucket each; larger ones go by their leading bits.
fn fine_bucket(
    magnitude: Expr,
    bits: u32,
    builder: &mut HandlerBuilder,
    body: &mut Vec<Stmt>,
) -> Expr {
    let magnitude = builder.keep(magnitude, body);
    let beyond_leading =
        magnitude.clone().with_const(BinaryOp::Shr { signed: false }, (bits + 1).into());
    let shift = builder.keep(beyond_leading.unary(UnaryOp::BitLength), body);
    let leading = magnitude.binary(BinaryOp::Shr { signed: false }, shift.clone());
    shift.with_const(BinaryOp::Shl, bits.into()).binary(BinaryOp::Add, leading)
}

fn fine_bounds(bucket: u32, bits: u32) -> (i128, i128) {
    let shift = (bucket >> bits).saturating_sub(1);
    let low = i128::from(bucket - (shift << bits)) << shift;
    (low, low + (1 << shift) - 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn filled(kind: Kind, signed: bool, values: &[i64]) -> (Measure, Vec<u64>) {
        let measure = Measure { kind, signed, is_real: false, sums_buckets: false };
        let mut cells = vec![0; measure.cells() as usize];
        for value in values {
            measure.record(&mut cells, value.cast_unsigned());
        }
        (measure, cells)
    }

    fn any_size() -> impl Strategy<Value = i64> {
        (any::<i64>(), 0..64u32).prop_map(|(value, shift)| value >> shift)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_value_lands_in_the_bucket_that_holds_it(value in any_size(), signed: bool, min in -50..50i64, step in 1..9u64, bits in 0..=FINE_BITS) {
            for kind in [Kind::Hist, Kind::FineHist { bits }, Kind::Quantiles, Kind::LinearHist { min, max: min + 20, step }] {
                let (measure, cells) = filled(kind, signed, &[value]);
                let number = measure.number(value.cast_unsigned()).rounded();
                let hit: Vec<_> = measure.buckets(&cells).into_iter().filter(|b| b.count > 0).collect();
                prop_assert_eq!(hit.len(), 1);
                prop_assert!(hit[0].min.is_none_or(|min| min <= number) && hit[0].max.is_none_or(|max| number <= max));
            }
        }

        #[test]
        fn stats_are_exact(values in prop::collection::vec(-1_000_000..1_000_000i64, 1..20)) {
            let (measure, cells) = filled(Kind::Stats, true, &values);
            let numbers = || values.iter().map(|value| i128::from(*value));
            prop_assert_eq!(measure.sum(&cells).rounded(), numbers().sum::<i128>());
            prop_assert_eq!(Some(measure.min(&cells).rounded()), numbers().min());
            prop_assert_eq!(Some(measure.max(&cells).rounded()), numbers().max());
        }

        #[test]
        fn stats_of_floats_are_exact(a in -1e300..1e300f64, b in prop::num::f64::NORMAL, large in 1e200..1e300f64) {
            let (measure, values) = (Measure::real(Kind::Stats), [large, a, b, -large]);
            let mut cells = vec![0; measure.cells() as usize];
            values.iter().for_each(|value| measure.record(&mut cells, value.to_bits()));
            prop_assert_eq!(measure.sum(&cells).real(), a + b);
            prop_assert_eq!(measure.min(&cells).real(), a.min(b).min(-large));
            prop_assert_eq!(measure.max(&cells).real(), a.max(b).max(large));
        }

        #[test]
        fn the_median_is_within_two_percent(mut values in prop::collection::vec(any_size(), 9)) {
            let (measure, cells) = filled(Kind::Quantiles, true, &values);
            values.sort_unstable();
            let (got, want) = (measure.quantile(&cells, 500).unwrap().rounded(), i128::from(values[4]));
            prop_assert!((got - want).abs() * 50 <= want.abs());
        }
    }
}
