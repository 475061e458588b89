//! Socket addresses, sockets and open files as text. Each gives `None` where bytes are missing.

use std::net::{IpAddr, SocketAddr};

use probe_common::meaning::{Endpoints, OpenFile};
use probe_common::record::until_nul;
use probe_host::constants::{constant, family};

use super::numbers::{u32_at, u64_at};
use crate::value::escape_invalid;

const NAMESPACE_MAGIC: u64 = 0x6e73_6673;
const PROCESS_MAGIC: u64 = 0x5049_4446;

fn array_at<const N: usize>(bytes: &[u8], offset: u32) -> Option<[u8; N]> {
    bytes.get(offset as usize..)?.first_chunk().copied()
}

fn is_family(number: u16, name: &str) -> bool {
    constant(name) == Some(number.into())
}

fn family_name(number: u16) -> String {
    let known = family("AF_").into_iter().find(|(value, _)| *value == u64::from(number));
    known.map_or_else(|| format!("family {number}"), |(_, name)| name)
}

fn text(bytes: &[u8]) -> String {
    escape_invalid(bytes, str::to_owned)
}

/// A `struct sockaddr` after its length. One that is too short for its family shows only that.
pub(super) fn socket_address(own: &[u8]) -> Option<String> {
    let address = own.get(8..)?.get(..usize::try_from(u64_at(own, 0)?).ok()?)?;
    let Some(family) = array_at(address, 0).map(u16::from_le_bytes) else {
        return Some(String::new());
    };
    let with_port = |ip: IpAddr| {
        Some(SocketAddr::new(ip, u16::from_be_bytes(array_at(address, 2)?)).to_string())
    };
    let spelled = match &address[2..] {
        _ if is_family(family, "AF_INET") => {
            array_at::<4>(address, 4).and_then(|ip| with_port(ip.into()))
        }
        _ if is_family(family, "AF_INET6") => {
            array_at::<16>(address, 8).and_then(|ip| with_port(ip.into()))
        }
        _ if is_family(family, "AF_NETLINK") => {
            u32_at(address, 4).map(|port| format!("netlink:{port}"))
        }
        [0, name @ ..] if is_family(family, "AF_UNIX") => Some(format!("@{}", text(name))),
        path @ [_, ..] if is_family(family, "AF_UNIX") => Some(text(until_nul(path))),
        _ => None,
    };
    Some(spelled.unwrap_or_else(|| family_name(family)))
}

pub(super) fn endpoints(own: &[u8]) -> Option<String> {
    let family = u16::from_le_bytes(array_at(own, Endpoints::FAMILY)?);
    Some(internet_endpoints(own).unwrap_or_else(|| family_name(family)))
}

/// `None` too for a socket of another family, and for one that has no port yet.
fn internet_endpoints(own: &[u8]) -> Option<String> {
    let family = u16::from_le_bytes(array_at(own, Endpoints::FAMILY)?);
    let ip = |offset| match () {
        () if is_family(family, "AF_INET") => array_at::<4>(own, offset).map(IpAddr::from),
        () if is_family(family, "AF_INET6") => array_at::<16>(own, offset).map(IpAddr::from),
        () => None,
    };
    let local_port = u16::from_le_bytes(array_at(own, Endpoints::LOCAL_PORT)?);
    let remote_port = u16::from_be_bytes(array_at(own, Endpoints::REMOTE_PORT)?);
    let local = SocketAddr::new(ip(Endpoints::LOCAL)?, local_port);
    match (local_port, remote_port) {
        (0, 0) => None,
        (_, 0) => Some(local.to_string()),
        _ => Some(format!("{local} -> {}", SocketAddr::new(ip(Endpoints::REMOTE)?, remote_port))),
    }
}

/// A file that is in no folder is spelled much as in `/proc/PID/fd`.
pub(super) fn open_file(own: &[u8]) -> Option<String> {
    let path = text(until_nul(own.get(OpenFile::PATH as usize..)?));
    let name = path.trim_start_matches('/').trim_end_matches(OpenFile::DELETED);
    let inode = u64_at(own, OpenFile::INODE)?;
    Some(match u64_at(own, OpenFile::MAGIC)? {
        OpenFile::SOCKET_MAGIC => {
            match internet_endpoints(own.get(OpenFile::ENDPOINTS as usize..)?) {
                Some(ends) => format!("{name} {ends}"),
                None => format!("{name} socket:[{inode}]").trim_start().to_owned(),
            }
        }
        OpenFile::PIPE_MAGIC => format!("pipe:[{inode}]"),
        OpenFile::ANONYMOUS_MAGIC => format!("anon_inode:{name}"),
        NAMESPACE_MAGIC => format!("namespace:[{inode}]"),
        PROCESS_MAGIC => format!("pidfd:[{inode}]"),
        _ => path,
    })
}

#[cfg(test)]
mod tests {
    use probe_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn spelled(address: &[u8]) -> String {
        socket_address(&[&(address.len() as u64).to_le_bytes(), address, b"stale"].concat())
            .unwrap()
    }

    #[test]
    fn an_address_ends_at_its_length() {
        assert_eq!(spelled(&[2, 0, 0x11, 0xd7, 127, 0, 0, 1]), "127.0.0.1:4567");
        assert_eq!(spelled(&[2, 0, 0x11, 0xd7]), "AF_INET");
        assert_eq!(spelled(b"\x01\0/run/a"), "/run/a");
        assert_eq!(spelled(b"\x01\0\0hidden"), "@hidden");
        assert_eq!(spelled(b"\x01\0"), "AF_UNIX");
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn any_address_of_two_bytes_or_more_has_words(family in 0..20u8, rest: Vec<u8>) {
            prop_assert!(!spelled(&[&[family, 0], &rest[..]].concat()).is_empty());
        }
    }
}
