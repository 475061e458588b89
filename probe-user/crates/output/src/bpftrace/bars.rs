//! A map's histogram as lines with bars.

use probe_common::aggregate::{Bucket, Kind};

use crate::text::{binary_up_to, bucket_label};

const BAR_WIDTH: usize = 52;

/// The counts are shown divided; the bars keep their proportions.
pub(super) fn lines(buckets: &[Bucket], kind: Kind, divisor: u64) -> String {
    let largest = buckets.iter().map(|bucket| bucket.count).max().unwrap_or(0).max(1);
    let line = |bucket: &Bucket| {
        let length = u128::from(bucket.count) * BAR_WIDTH as u128 / u128::from(largest);
        let (count, bar) = (bucket.count / divisor, "@".repeat(length as usize));
        format!("{:<16}{count:>8} |{bar:<BAR_WIDTH$}|\n", label(bucket, kind))
    };
    buckets.iter().map(line).collect()
}

fn label(bucket: &Bucket, kind: Kind) -> String {
    bucket_label(bucket, |bound| {
        // A bound gets a suffix only if its neighbours can have it too.
        let bits = match kind {
            _ if bucket.min == bucket.max => 0,
            Kind::LinearHist { step, .. } => step.trailing_zeros(),
            Kind::FineHist { bits } => bound.checked_ilog2().unwrap_or(0).saturating_sub(bits),
            _ => u32::MAX,
        };
        binary_up_to(bound, bits)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_linear_bucket_of_one_value_is_named_by_it() {
        let of = |step: u64| {
            let bucket = Bucket { min: Some(4), max: Some(3 + i128::from(step)), count: 1 };
            label(&bucket, Kind::LinearHist { min: 0, max: 8, step })
        };
        assert_eq!([of(1), of(2)], ["[4]", "[4, 6)"]);
    }
}
