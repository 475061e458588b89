//! The layout of `std::string`, which is a part of each C++ library's ABI. clang leaves its
//! description, or parts of it, to the library's own debug info, and that is seldom installed.

use super::Die;
use crate::types::{Body, Kind, Member, Passed, Record, Tag, Type};

fn body(size: u64, members: &[(&str, u64, &Type)]) -> Body {
    let member = |(name, offset, ty): &(&str, u64, &Type)| Member {
        name: Some((*name).to_owned()),
        bit_offset: offset * 8,
        ..Member::whole(ty)
    };
    Body::plain(size, members.iter().map(member).collect())
}

fn record(body: Body) -> Type {
    Kind::Record(Record::new(Tag::Struct, None, || Some(body))).into()
}

fn is_string(name: &str) -> bool {
    name.starts_with("basic_string<char, std::") && name.ends_with("::allocator<char> >")
}

impl Die {
    /// The body of a type that is only declared, if it is `std::string` or one of its parts.
    pub(super) fn standard_body(&self) -> Option<Body> {
        let name = self
            .name()
            .filter(|it| is_string(it) || ["allocator<char>", "_Alloc_hider"].contains(it))?;
        let (size, text) = (Type::integer(64, false), Type::char().pointer());
        let pointer = body(8, &[("_M_p", 0, &text)]);
        let string = match (&self.containers()[..], name) {
            (["std", ..], "allocator<char>") => return Some(body(1, &[])),
            (["std", "__cxx11", outer], _) if is_string(outer) => return Some(pointer),
            (["std", "__cxx11"], _) => body(
                32,
                &[
                    ("_M_dataplus", 0, &record(pointer)),
                    ("_M_string_length", 8, &size),
                    ("_M_allocated_capacity", 16, &size),
                ],
            ),
            (["std", "__1"], _) => {
                let long = body(
                    24,
                    &[("__cap_", 0, &size), ("__size_", 8, &size), ("__data_", 16, &text)],
                );
                let (byte, bytes) = (Type::integer(8, false), Type::char().array(Some(23)));
                let short = body(24, &[("__size_", 0, &byte), ("__data_", 1, &bytes)]);
                let either = body(24, &[("__l", 0, &record(long)), ("__s", 0, &record(short))]);
                body(24, &[("__rep_", 0, &record(either))])
            }
            _ => return None,
        };
        Some(Body { passed: Passed::ByReference, ..string })
    }
}
