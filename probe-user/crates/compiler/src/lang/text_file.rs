//! Reads a file that someone has typed: a script, or a list of probes.

use std::io::Read;

use probe_host::error::{Error, Result};

/// The text without a BOM, and with `\n` at the end of each line however it was saved.
pub fn read(name: &str, file: impl Read, max_len: usize) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(max_len as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::request(format!("can't read {name}: {cause}")))?;
    if bytes.len() > max_len {
        return Err(Error::request(format!("{name} is longer than {} MB", max_len >> 20))
            .hint("check that this is the right file"));
    }
    // UTF-16 without a BOM is valid UTF-8, but full of NULs.
    let text =
        str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
            Error::request(format!("{name} is not UTF-8 text")).hint("save it as UTF-8")
        })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(file: impl Read) -> String {
        read("FILE", file, 1 << 20).unwrap_or_else(|error| error.message().to_owned())
    }

    #[test]
    fn every_line_end_becomes_a_newline() {
        assert_eq!(outcome("\u{feff}a\r\n\r\nb\rc\nd".as_bytes()), "a\n\nb\nc\nd");
    }

    #[test]
    fn what_is_no_text_is_refused() {
        for bytes in [&b"\xff\xfef\0"[..], b"f\0g\0", b"caf\xe9"] {
            assert_eq!(outcome(bytes), "FILE is not UTF-8 text");
        }
        assert_eq!(outcome(std::io::repeat(0)), "FILE is longer than 1 MB");
    }
}
