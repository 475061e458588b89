//! Unpacking sections, and files that are compressed as a whole, as kernel modules are.

use std::borrow::Cow;
use std::io::{self, Read};

use object::{CompressedData, CompressionFormat};

use crate::debuginfo::allowance::Allowance;

/// A file and its sections may unpack to so many times its size. Real ones reach about 10.
const MAX_RATIO: u64 = 100;
/// And to this much more, since a small file may be mostly zeros.
const SPARE_BYTES: u64 = 64 << 20;
/// The most for any one of them.
const MAX_UNPACKED: u64 = 4 << 30;

/// Unpacks the parts of one file.
pub(super) struct Unpacker(Allowance);

impl Unpacker {
    pub(super) fn new(file_size: u64) -> Self {
        Self(Allowance::new(file_size.saturating_mul(MAX_RATIO).saturating_add(SPARE_BYTES)))
    }

    /// The bytes as they are, or unpacked if they start like an xz, zstd or gzip stream.
    pub(super) fn file(&self, bytes: &'static [u8]) -> io::Result<&'static [u8]> {
        let stream: Box<dyn Read> = match bytes {
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(bytes, false)),
            // A signature may follow the frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                Box::new(zstd::Decoder::with_buffer(bytes)?.single_frame())
            }
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(bytes)),
            _ => return Ok(bytes),
        };
        let mut unpacked = Vec::new();
        stream.take(self.most() + 1).read_to_end(&mut unpacked)?;
        self.claim(unpacked.len() as u64)?;
        Ok(unpacked.leak())
    }

    pub(super) fn section(
        &self,
        packed: CompressedData<'static>,
    ) -> io::Result<Cow<'static, [u8]>> {
        let stream: Box<dyn Read> = match packed.format {
            CompressionFormat::None => return Ok(packed.data.into()),
            CompressionFormat::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(packed.data)),
            CompressionFormat::Zstandard => Box::new(zstd::Decoder::with_buffer(packed.data)?),
            _ => return Err(io::Error::other("it is compressed in an unknown way")),
        };
        let size = packed.uncompressed_size;
        self.claim(size)?;
        // The header may lie, and real sections seldom grow tenfold.
        let mut unpacked = Vec::with_capacity((size as usize + 1).min(10 * packed.data.len()));
        if stream.take(size + 1).read_to_end(&mut unpacked)? as u64 != size {
            return Err(io::Error::other("it doesn't unpack to the size that its header gives"));
        }
        Ok(unpacked.into())
    }

    fn most(&self) -> u64 {
        self.0.left().min(MAX_UNPACKED)
    }

    fn claim(&self, size: u64) -> io::Result<()> {
        if size <= MAX_UNPACKED && self.0.take(size) {
            return Ok(());
        }
        let most = self.most() >> 20;
        Err(io::Error::other(format!(
            "it unpacks to more than {most} MB, the limit for a file of this size"
        )))
    }
}
