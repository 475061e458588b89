//! Files that are compressed as a whole, as kernel modules are.

use std::io::{self, Read};

use super::MAX_UNPACKED;

/// The bytes as they are, or unpacked if they start like an xz, zstd or gzip stream.
pub(super) fn unpack(bytes: &'static [u8]) -> io::Result<&'static [u8]> {
    let stream: Box<dyn Read> = match bytes {
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(bytes, false)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            Box::new(ruzstd::decoding::StreamingDecoder::new(bytes).map_err(io::Error::other)?)
        }
        [0x1f, 0x8b, ..] => Box::new(flate2::read::GzDecoder::new(bytes)),
        _ => return Ok(bytes),
    };
    let mut unpacked = Vec::new();
    if stream.take(MAX_UNPACKED).read_to_end(&mut unpacked)? as u64 == MAX_UNPACKED {
        return Err(io::Error::other(format!("it unpacks to more than {} GB", MAX_UNPACKED >> 30)));
    }
    Ok(unpacked.leak())
}
