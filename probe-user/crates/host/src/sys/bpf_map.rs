//! Reading and writing maps whose sizes are known only at run time, many rows at once.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use aya::maps::{MapData, MapType};

use super::bpf::{address, address_mut, call};

const UPDATE_ELEM: u32 = 2;
const DELETE_ELEM: u32 = 3;
const LOOKUP_ELEM: u32 = 1;
const LOOKUP_BATCH: u32 = 24;
const LOOKUP_AND_DELETE_BATCH: u32 = 25;

/// How many bytes of rows one call asks for at first.
const BATCH_BYTES: usize = 256 << 10;
/// The key of an array's first element.
const FIRST: [u8; 4] = [0; 4];
const ONLY_IF_NEW: u64 = 1;

#[derive(Debug)]
pub struct RawMap {
    data: MapData,
    is_hash: bool,
    key_size: usize,
    /// One CPU's share of a value.
    share_size: usize,
    shares: usize,
}

#[repr(C)]
struct ElementAttr {
    map: u64,
    key: u64,
    value: u64,
    flags: u64,
}

#[repr(C)]
#[derive(Default)]
struct BatchAttr {
    resume_from: u64,
    resume_next: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: i32,
    flags: [u64; 2],
}

impl RawMap {
    /// The sizes come from the kernel, which makes every buffer below the right one.
    pub fn new(data: MapData) -> io::Result<Self> {
        let cpus = super::cpus::possible()?;
        let info = data.info().map_err(io::Error::other)?;
        let kind = info.map_type().map_err(io::Error::other)?;
        let per_cpu =
            matches!(kind, MapType::PerCpuArray | MapType::PerCpuHash | MapType::LruPerCpuHash);
        let size = info.value_size() as usize;
        Ok(Self {
            data,
            is_hash: matches!(kind, MapType::Hash | MapType::PerCpuHash | MapType::LruHash),
            key_size: info.key_size() as usize,
            share_size: if per_cpu { size.next_multiple_of(8) } else { size },
            shares: if per_cpu { cpus } else { 1 },
        })
    }

    fn fd(&self) -> RawFd {
        self.data.fd().as_fd().as_raw_fd()
    }

    fn value_size(&self) -> usize {
        self.share_size * self.shares
    }

    pub fn share_size(&self) -> usize {
        self.share_size.max(1)
    }

    /// Splits a value into the CPUs' shares; a map that they share has one.
    pub fn shares<'a>(&self, value: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        value.chunks(self.share_size())
    }

    fn on_element(&self, command: u32, key: &[u8], value: &mut [u8], flags: u64) -> io::Result<()> {
        if (key.len(), value.len()) != (self.key_size, self.value_size()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let map = self.fd().cast_unsigned().into();
        let mut attr = ElementAttr { map, key: address(key), value: address_mut(value), flags };
        // SAFETY: the key and the value have the map's sizes.
        unsafe { call(command, &mut attr) }.map(drop)
    }

    /// Adds a row to a hash map, unless it has the key already or is full.
    pub fn add_if_room(&self, key: &[u8], value: &mut [u8]) -> io::Result<()> {
        match self.on_element(UPDATE_ELEM, key, value, ONLY_IF_NEW) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EEXIST | libc::E2BIG)) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Removes a row of a hash map, if it has the key.
    pub fn remove(&self, key: &[u8]) -> io::Result<()> {
        if key.len() != self.key_size {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let map = self.fd().cast_unsigned().into();
        let mut attr = ElementAttr { map, key: address(key), value: 0, flags: 0 };
        // SAFETY: the key has the map's size, and the kernel only reads it.
        match unsafe { call(DELETE_ELEM, &mut attr) } {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
            _ => Ok(()),
        }
    }

    /// The value of an array's first element.
    pub fn first(&self) -> io::Result<Vec<u8>> {
        let mut value = vec![0; self.value_size()];
        self.on_element(LOOKUP_ELEM, &FIRST, &mut value, 0).map(|()| value)
    }

    /// Sets an array's first element to these bytes, and zeros after them.
    pub fn set_first(&self, bytes: &[u8]) -> io::Result<()> {
        let mut value = bytes.to_vec();
        value.resize(self.value_size(), 0);
        self.on_element(UPDATE_ELEM, &FIRST, &mut value, 0)
    }

    /// Visits each key and value of a hash map.
    pub fn rows(&self, delete: bool, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        if !self.is_hash {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let command = if delete { LOOKUP_AND_DELETE_BATCH } else { LOOKUP_BATCH };
        let mut room = (BATCH_BYTES / (self.key_size + self.value_size())).max(1);
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        let mut bucket: Option<[u32; 1]> = None;
        loop {
            keys.resize(room * self.key_size, 0);
            values.resize(room * self.value_size(), 0);
            let mut next = [0u32];
            let mut attr = BatchAttr {
                resume_from: bucket.as_ref().map_or(0, |bucket| address(bucket)),
                resume_next: address_mut(&mut next),
                keys: address_mut(&mut keys),
                values: address_mut(&mut values),
                count: room as u32,
                map: self.fd(),
                ..BatchAttr::default()
            };
            // SAFETY: both arrays have room for `count` rows; a hash map resumes by a 32-bit bucket.
            let is_last = match unsafe { call(command, &mut attr) } {
                Ok(_) => false,
                Err(cause) if cause.raw_os_error() == Some(libc::ENOENT) => true,
                // One bucket has more rows than there is room for.
                Err(cause) if cause.raw_os_error() == Some(libc::ENOSPC) => {
                    room *= 2;
                    continue;
                }
                Err(cause) => return Err(cause),
            };
            let rows = keys.chunks(self.key_size).zip(values.chunks(self.value_size()));
            rows.take(attr.count as usize).for_each(|(key, value)| visit(key, value));
            if is_last {
                return Ok(());
            }
            bucket = Some(next);
        }
    }
}
