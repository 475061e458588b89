//! The words that text adds to a kernel's numbers.

use std::net::Ipv4Addr;

use probe_common::meaning::Meaning;
use probe_common::record::Bits;
use probe_host::constants::errno_name;

use crate::value::{Gloss, Remark, Value};

/// How many of the low bits of the kernel's `dev_t` are the minor number.
const MINOR_BITS: u32 = 20;

/// The name of a negated errno.
#[inline]
pub(super) fn error_name(number: i128) -> Option<&'static str> {
    (-4095..0).contains(&number).then(|| errno_name(-number as i64)).flatten()
}

pub(super) fn meant(number: i128, bits: Bits, meaning: &Meaning) -> Value<'static> {
    let (word, spare) = (number as u64, 64 - bits.count.clamp(1, 64));
    let words = match meaning {
        Meaning::BigEndian if word == 0 => String::new(),
        Meaning::BigEndian => (word.swap_bytes() >> spare).to_string(),
        Meaning::Ipv4 => Ipv4Addr::from((word as u32).to_le_bytes()).to_string(),
        Meaning::Device => format!("{}:{}", word >> MINOR_BITS, word % (1 << MINOR_BITS)),
        Meaning::Mode => mode(word),
        Meaning::Address if let Some(name) = error_name(number) => name.to_owned(),
        Meaning::Hex | Meaning::Address => {
            let hex = Remark::Instead(format!("{:#x}", word << spare >> spare));
            return Value::Explained(Box::new(Value::Integer(number, Gloss::None)), hex);
        }
        Meaning::Phrase(phrase) => phrase.spell(word).trim().to_owned(),
    };
    Value::Integer(number, if words.is_empty() { Gloss::None } else { Gloss::Name(words.into()) })
}

fn mode(mode: u64) -> String {
    let kind = match mode >> 12 {
        0o01 => "S_IFIFO",
        0o02 => "S_IFCHR",
        0o04 => "S_IFDIR",
        0o06 => "S_IFBLK",
        0o10 => "S_IFREG",
        0o12 => "S_IFLNK",
        0o14 => "S_IFSOCK",
        _ if mode == 0 => return String::new(),
        _ => return format!("0{mode:03o}"),
    };
    format!("{kind}|0{:03o}", mode & 0o7777)
}

/// A detail that couldn't be read leaves the value as it is.
pub(super) fn explained<'a>(value: Value<'a>, detail: &Value<'_>, replaces: bool) -> Value<'a> {
    match (&value, detail) {
        (Value::Absent(_), _) => value,
        (_, Value::Word(words)) if !words.is_empty() => {
            let remark = if replaces { Remark::Instead } else { Remark::After };
            Value::Explained(Box::new(value), remark(words.to_string()))
        }
        _ => value,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_keeps_its_value_and_gains_words() {
        for (number, bits, meaning, words) in [
            (55057, 16, Meaning::BigEndian, "4567"),
            (16_777_343, 32, Meaning::Ipv4, "127.0.0.1"),
            (8 << 20 | 17, 32, Meaning::Device, "8:17"),
            (0o640, 16, Meaning::Mode, "0640"),
            (0o41_777, 16, Meaning::Mode, "S_IFDIR|01777"),
            (-12, 64, Meaning::Address, "ENOMEM"),
        ] {
            let value = meant(number, Bits::whole(bits, number < 0), &meaning);
            assert_eq!(value, Value::Integer(number, Gloss::Name(words.into())));
        }
    }
}
