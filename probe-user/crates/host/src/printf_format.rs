//! Reading a `printf` format.

use crate::error::{Error, Result};

/// Keeps a slip such as `%99999999999d` from filling the memory.
const WIDEST: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    Conversion(Conversion),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conversion {
    pub aligns_left: bool,
    pub pads_with_zeros: bool,
    pub is_alternate: bool,
    /// What stands before a number that isn't negative: `+` or a space.
    pub plus: Option<char>,
    pub width: usize,
    pub precision: Option<usize>,
    /// The size that a length modifier gives.
    pub bits: Option<u32>,
    pub letter: char,
    /// The `x` or `h` after `%r`.
    pub variant: Option<char>,
}

/// The letters of a format's conversions, in order. `%rx` and `%rh` are `r`.
pub fn conversions(format: &str) -> Result<Vec<char>> {
    let letter = |piece| match piece {
        Piece::Conversion(conversion) => Some(conversion.letter),
        Piece::Text(_) => None,
    };
    Ok(parse(format)?.into_iter().filter_map(letter).collect())
}

pub fn parse(format: &str) -> Result<Vec<Piece<'_>>> {
    let (mut pieces, mut rest) = (Vec::new(), format);
    while let Some((text, after)) = rest.split_once('%') {
        pieces.push(Piece::Text(text));
        rest = after;
        // As in bpftrace, a sign that starts no conversion stands for itself.
        let after_flags = rest.trim_start_matches(is_flag);
        let is_lone = !after_flags.starts_with(|c: char| c.is_alphanumeric())
            && !after_flags
                .strip_prefix('.')
                .is_some_and(|it| it.starts_with(char::is_alphanumeric));
        pieces.push(match take(&mut rest, "%") || is_lone {
            true => Piece::Text("%"),
            false => Piece::Conversion(conversion(&mut rest)?),
        });
    }
    pieces.push(Piece::Text(rest));
    pieces.retain(|piece| *piece != Piece::Text(""));
    Ok(pieces)
}

/// Reads what follows a `%`.
fn conversion(rest: &mut &str) -> Result<Conversion> {
    let whole = *rest;
    let flags = take_while(rest, is_flag);
    let width = number(rest)?;
    let precision = take(rest, ".").then(|| number(rest)).transpose()?;
    let modifiers = [("hh", 8), ("h", 16), ("ll", 64), ("l", 64), ("z", 64), ("j", 64), ("t", 64)];
    let bits = modifiers.into_iter().find(|(name, _)| take(rest, name)).map(|(_, bits)| bits);
    let mut chars = rest.chars();
    let letter = chars.next();
    *rest = chars.as_str();
    let Some(letter) = letter.filter(|letter| "diuoxXfcspr".contains(*letter)) else {
        let written = whole.strip_suffix(*rest).unwrap_or(whole);
        return Err(Error::request(format!("`%{written}` is no conversion")).hint(
            "there are %d %i %u %o %x %X %f %c %s %p %r %rx and %rh; %% prints a percent sign",
        ));
    };
    let variants = [("x", 'x'), ("h", 'h')].into_iter();
    let variant = variants.filter(|_| letter == 'r').find(|(name, _)| take(rest, name));
    Ok(Conversion {
        aligns_left: flags.contains('-'),
        pads_with_zeros: flags.contains('0'),
        is_alternate: flags.contains('#'),
        plus: ['+', ' '].into_iter().find(|flag| flags.contains(*flag)),
        width,
        precision,
        bits,
        letter,
        variant: variant.map(|(_, variant)| variant),
    })
}

fn is_flag(c: char) -> bool {
    "-+ #0".contains(c)
}

fn number(rest: &mut &str) -> Result<usize> {
    match take_while(rest, |c| c.is_ascii_digit()) {
        "" => Ok(0),
        digits => digits.parse().ok().filter(|number| *number <= WIDEST).ok_or_else(|| {
            Error::request(format!("a width or precision of {digits} is too large"))
                .hint(format!("the most is {WIDEST}"))
        }),
    }
}

fn take(rest: &mut &str, prefix: &str) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

fn take_while<'a>(rest: &mut &'a str, belongs: impl Fn(char) -> bool) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
    taken
}

#[cfg(test)]
mod tests {
    use super::*;

    fn letters(format: &str) -> Result<String, String> {
        conversions(format).map(String::from_iter).map_err(|error| error.message().to_owned())
    }

    #[test]
    fn conversions_come_in_order() {
        assert_eq!(letters("%-8s|%05lld 100%% %#.3hhx %rx%rh %p\n"), Ok("sdxrrp".into()));
        assert_eq!(letters("naïve"), Ok(String::new()));
        assert_eq!(letters("(%d%) 5%.\n%.2f% \n50%"), Ok("df".into()));
    }

    #[test]
    fn a_bad_conversion_is_named() {
        assert_eq!(letters("%5.2y s"), Err("`%5.2y` is no conversion".into()));
        assert_eq!(letters("%é"), Err("`%é` is no conversion".into()));
        assert!(letters("%99999999999999999999d").is_err());
    }
}
