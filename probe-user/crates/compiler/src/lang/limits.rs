//! How large a script or an expression may be. Each limit lies far above what people write,
//! and keeps a mistake from costing much time, memory or stack.

use probe_host::error::Error;

/// For a script and its imports together.
pub(crate) const MAX_SCRIPT_LEN: usize = 1 << 20;
/// For one point, or one expression of `attach`.
pub(crate) const MAX_TEXT_LEN: usize = 16 << 10;
pub(crate) const MAX_IMPORT_DEPTH: usize = 32;
pub(crate) const MAX_NAME_LEN: usize = 1024;
/// As long as `--max-string` can be.
pub(crate) const MAX_STRING_LEN: usize = 32 << 10;
/// Everything that walks a tree recurses, so this bounds the stack of them all.
pub(crate) const MAX_DEPTH: usize = 200;
/// How many tokens `#define`s may make, and how many nodes a tree may have.
pub(crate) const MAX_EXPANSION: usize = 500_000;
pub(crate) const MAX_MACRO_PARAMETERS: usize = 64;
/// How many macros may share one name.
pub(crate) const MAX_NAMESAKES: usize = 64;
/// BPF's counters have room for 1019 tables, and stacks and `exit` need some too.
pub(crate) const MAX_MAPS: usize = 1000;
/// In scope at one place.
pub(crate) const MAX_VARIABLES: usize = 1024;
/// Of one struct or union.
pub(crate) const MAX_MEMBERS: usize = 4096;
/// The longest way through a script's own structs, by members, elements and pointers.
pub(crate) const MAX_DEFINITION_DEPTH: usize = 1000;
/// With the parts of the tuples within it.
pub(crate) const MAX_TUPLE_PARTS: usize = 4096;
pub(crate) const MAX_TUPLE_DEPTH: usize = 64;
/// The most bytes that one variable, key or map value may take.
pub(crate) const MAX_VALUE_SIZE: u32 = 30 << 10;
pub(crate) const MAX_LOOP_DEPTH: u32 = 16;
/// Of one loop whose count is written out.
pub(crate) const MAX_TURNS: u64 = 1 << 23;
/// Of such loops within one another. So many hold a CPU for minutes at each hit.
pub(crate) const MAX_NESTED_TURNS: u64 = 1 << 36;
/// The work of lowering each probe at one site, in nodes of the plan that are made or moved.
pub(crate) const MAX_STEPS: u64 = 5_000_000;
/// The same at all of their sites.
pub(crate) const MAX_STEPS_AT_ALL_SITES: u64 = 500_000_000;

pub(crate) fn too_deep() -> Error {
    Error::request(format!("this is nested or chained more than {MAX_DEPTH} deep"))
        .hint("split it into several values or variables")
}

pub(crate) fn too_many(what: &str, limit: usize) -> Error {
    Error::request(format!("that is more than {limit} {what}"))
}

/// A long name or string counts as several tokens or nodes, so that copies can't fill the memory.
pub(crate) fn weight(len: usize) -> usize {
    len / 64
}
