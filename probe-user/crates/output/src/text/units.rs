//! Numbers in readable units.

use crate::push_number;

/// Nanoseconds to three digits, such as `870ns`, `1.02us` or `250ms`; from 1000 s on, to the second.
pub(super) fn push_duration(out: &mut Vec<u8>, nanoseconds: i128) {
    if nanoseconds < 0 {
        out.push(b'-');
    }
    let exact = u64::try_from(nanoseconds.unsigned_abs()).unwrap_or(u64::MAX);
    let step = 10u64.pow(exact.checked_ilog10().unwrap_or(0).saturating_sub(2).min(9));
    let rounded = exact.saturating_add(step / 2) / step * step;
    let (unit, name) = match rounded {
        0..1_000 => (1, "ns"),
        1_000..1_000_000 => (1_000, "us"),
        1_000_000..1_000_000_000 => (1_000_000, "ms"),
        _ => (1_000_000_000, "s"),
    };
    push_number(out, rounded / unit);
    let hundredths = (rounded % unit * 100 / unit) as u8;
    if hundredths > 0 {
        out.extend_from_slice(&[b'.', b'0' + hundredths / 10]);
    }
    if !hundredths.is_multiple_of(10) {
        out.push(b'0' + hundredths % 10);
    }
    out.extend_from_slice(name.as_bytes());
}

pub fn duration(nanoseconds: i128) -> String {
    let mut out = Vec::new();
    push_duration(&mut out, nanoseconds);
    String::from_utf8_lossy(&out).into_owned()
}

/// Always exact: `4K` for 4096, but `4000` as it is.
pub(super) fn binary(number: i128) -> String {
    binary_up_to(number, u32::MAX)
}

/// Like [`binary`], with a suffix that stands for at most 2 to the power of `bits`.
pub fn binary_up_to(number: i128, bits: u32) -> String {
    let power = if number == 0 { 0 } else { (number.trailing_zeros().min(bits) / 10).min(6) };
    format!("{}{}", number >> (10 * power), ["", "K", "M", "G", "T", "P", "E"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_three_digits() {
        let times = [0, 999, 1024, 1500, 16_384, 999_499, 999_500, -2_050_000, 86_400_400_000_000];
        let want =
            ["0ns", "999ns", "1.02us", "1.5us", "16.4us", "999us", "1ms", "-2.05ms", "86400s"];
        assert_eq!(times.map(duration), want);
    }

    #[test]
    fn binary_units_never_round() {
        let numbers = [0, 512, 4000, 4096, -2048, 3 << 20, 1 << 64];
        assert_eq!(numbers.map(binary), ["0", "512", "4000", "4K", "-2K", "3M", "16E"]);
    }
}
