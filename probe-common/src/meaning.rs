//! What text says of a kernel's number, beside or in place of its digits.

use crate::plan::Expr;
use crate::record::Names;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Meaning {
    /// Text adds the number that its bytes make in network order.
    BigEndian,
    /// An IPv4 address in network order.
    Ipv4,
    /// The kernel's `dev_t`.
    Device,
    /// A file's type and permissions.
    Mode,
    /// Text shows it in hex.
    Hex,
    /// Likewise, unless it is a negated errno.
    Address,
    Phrase(Phrase),
}

/// A recipe for the words of a number. Its formulas have only constants, operators and [`Phrase::NUMBER`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Phrase {
    Text(String),
    If(Expr, Box<Self>, Box<Self>),
    /// The name of a value, or nothing.
    Symbol(Expr, Names),
    /// Each flag that applies takes its bits away from those after it. The bits left over follow in hex.
    Flags {
        of: Expr,
        separator: String,
        flags: Vec<Flag>,
    },
    Joined(Vec<Self>),
}

/// It applies where the bits of `mask` have this value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Flag {
    pub mask: u64,
    pub value: u64,
    pub name: String,
}

impl Flag {
    /// One that applies where all these bits are set. With no bits, it names the number 0.
    pub fn of_bits(name: &str, value: u64) -> Self {
        Self { mask: if value == 0 { u64::MAX } else { value }, value, name: name.to_owned() }
    }
}

impl Phrase {
    /// Stands for the number that is being put into words.
    pub const NUMBER: Expr = Expr::SiteConstant(0);

    /// The flags of a number of so many bits.
    pub fn flags(bits: u8, flags: Vec<Flag>) -> Self {
        Self::Flags { of: Self::NUMBER.extend(bits, false), separator: "|".into(), flags }
    }

    /// Empty if it has no words for this number.
    pub fn spell(&self, number: u64) -> String {
        self.words(number).unwrap_or_default()
    }

    fn words(&self, number: u64) -> Option<String> {
        Some(match self {
            Self::Text(text) => text.clone(),
            Self::If(condition, then, otherwise) => {
                if evaluate(condition, number)? != 0 { then } else { otherwise }.spell(number)
            }
            Self::Symbol(of, names) => {
                let value = evaluate(of, number)?;
                names.iter().find(|(own, _)| *own == value)?.1.clone()
            }
            Self::Flags { of, separator, flags } => {
                let (mut rest, mut taken, mut names) = (evaluate(of, number)?, 0, Vec::new());
                for flag in flags {
                    if flag.mask & taken == 0 && rest & flag.mask == flag.value {
                        names.push(flag.name.clone());
                        (rest, taken) = (rest & !flag.mask, taken | flag.mask);
                    }
                }
                names.extend((rest != 0).then(|| format!("{rest:#x}")));
                names.join(separator)
            }
            Self::Joined(parts) => parts.iter().map(|part| part.spell(number)).collect(),
        })
    }
}

fn evaluate(formula: &Expr, number: u64) -> Option<u64> {
    let value = |part: &Expr| evaluate(part, number);
    match formula {
        Expr::Const(known) => Some(*known),
        Expr::Unary(op, inner) => op.apply(value(inner)?).ok(),
        Expr::Binary(op, left, right) => op.apply(value(left)?, value(right)?).ok(),
        Expr::Select { condition, then, otherwise } => {
            value(if value(condition)? != 0 { then } else { otherwise })
        }
        other => (*other == Phrase::NUMBER).then_some(number),
    }
}

/// The offsets of the bytes of [`crate::script::Rendering::Endpoints`].
pub struct Endpoints;

impl Endpoints {
    /// The family and the ports have 2 bytes each. Only the remote port is in network order.
    pub const FAMILY: u32 = 0;
    pub const LOCAL_PORT: u32 = 2;
    pub const REMOTE_PORT: u32 = 4;
    /// Each address has 16 bytes, of which IPv4 takes the first 4.
    pub const LOCAL: u32 = 8;
    pub const REMOTE: u32 = 24;
    pub const SIZE: u32 = 40;
}

/// The offsets of the bytes of [`crate::script::Rendering::OpenFile`].
pub struct OpenFile;

impl OpenFile {
    /// The magic number of its file system, and its inode's number, in 8 bytes each.
    pub const MAGIC: u32 = 0;
    pub const INODE: u32 = 8;
    /// Only for a socket.
    pub const ENDPOINTS: u32 = 16;
    /// Ended by a NUL.
    pub const PATH: u32 = Self::ENDPOINTS + Endpoints::SIZE;

    pub const SOCKET_MAGIC: u64 = 0x534f_434b;
    pub const PIPE_MAGIC: u64 = 0x5049_5045;
    pub const ANONYMOUS_MAGIC: u64 = 0x0904_1934;
    /// It ends the path of a file that is in no folder.
    pub const DELETED: &str = " (deleted)";
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> Phrase {
        let field = |name: &str, value| Flag { mask: 3, value, name: name.into() };
        let bits = [("BOTH", 0x30), ("LOW", 0x10), ("HIGH", 0x20)];
        let bits = bits.map(|(name, value)| Flag::of_bits(name, value));
        Phrase::flags(32, [field("ONE", 1), field("ZERO", 0)].into_iter().chain(bits).collect())
    }

    #[test]
    fn a_flag_takes_its_bits_from_the_later_ones() {
        assert_eq!(sample().spell(0x31), "ONE|BOTH");
        assert_eq!(sample().spell(0x120), "ZERO|HIGH|0x100");
    }

    proptest! {
        #[test]
        fn the_words_add_up_to_the_number(number: u32) {
            let Phrase::Flags { flags, .. } = sample() else { unreachable!() };
            let value = |word: &str| match word.strip_prefix("0x") {
                Some(digits) => u64::from_str_radix(digits, 16).unwrap(),
                None => flags.iter().find(|flag| flag.name == word).unwrap().value,
            };
            let total: u64 = sample().spell(number.into()).split('|').map(value).sum();
            prop_assert_eq!(total, number.into());
        }
    }
}
