//! Programs that copy their code, mostly to put it on huge pages.
//!
//! A uprobe belongs to a file. The kernel doesn't know a breakpoint that was copied to anonymous
//! memory, and kills the program with SIGTRAP. Code that was copied earlier gets no breakpoint.

use std::path::Path;

use probe_binary::debuginfo::elf::Elf;
use probe_host::error::{Error, Result};
use probe_host::sys::maps::{self, Mapping};

use super::invocation::Invocation;
use super::{CodeSpot, Process, Spot};

const HUGE_PAGE: u64 = 2 << 20;
/// A shell's status for a command that SIGTRAP has killed.
const KILLED_BY_SIGTRAP: u8 = 128 + libc::SIGTRAP as u8;

/// Refuses the sites whose code a process is going to copy, or has copied.
pub fn refuse_copied_code<'a>(
    process: &Process,
    spots: impl IntoIterator<Item = &'a Spot>,
) -> Result<()> {
    let mappings = process.id().map(maps::all).unwrap_or_default();
    let mut checked = Vec::new();
    for (spot, code) in spots.into_iter().filter_map(|spot| Some((spot, spot.code.as_ref()?))) {
        let Some(image) = code.binary.image.filter(|_| code.binary.is_user()) else { continue };
        if is_copied(code, image, &mappings) {
            return Err(Error::request(format!(
                "the process runs a copy of the code of `{}`, outside {}, and a uprobe can't reach it",
                spot.probe, code.binary.name
            ))
            .hint("start it without moving its code to huge pages"));
        }
        if is_builtin_that_v8_copies(code) && !process.has_argument("--no-short-builtin-calls") {
            return Err(Error::request(format!(
                "this V8 runs a copy of its builtins, where a probe on `{}` would be missed, or kill it with SIGTRAP",
                spot.probe
            ))
            .hint("start it with --no-short-builtin-calls, and name it with -p or as COMMAND"));
        }
        if checked.contains(&image.identity) {
            continue;
        }
        checked.push(image.identity);
        let cause = |invocation| remapper(invocation, code, image);
        if let Some(cause) = process.invocations().iter().find_map(cause) {
            return Err(Error::request(format!(
                "{cause} copies the code of {} to huge pages, where a breakpoint would kill it with SIGTRAP",
                code.binary.name
            ))
            .hint("leave that out while you trace"));
        }
    }
    Ok(())
}

/// Names the likely cause if COMMAND has died of a breakpoint.
pub fn explain_sigtrap(status: u8, spots: &[Spot]) -> Option<Error> {
    (status == KILLED_BY_SIGTRAP && spots.iter().any(Spot::is_in_user_space)).then(|| {
        Error::system(
            "COMMAND died of SIGTRAP. Unless it does so untraced, it has copied probed code \
                 together with a breakpoint, which the kernel knows only in the file",
        )
        .hint(
            "programs copy their code to put it on huge pages; turn that off, as with \
                 ClickHouse's `remap_executable` or HHVM's `Eval.MaxHotTextHugePages`. For V8's \
                 builtins, pass --no-short-builtin-calls",
        )
    })
}

/// The option or library that will make a program copy the code of `image`.
fn remapper(invocation: &Invocation, code: &CodeSpot, image: &Elf) -> Option<&'static str> {
    let is_node = || !code.binary.symbols().named("node_module_register").is_empty();
    if asks_node_for_large_pages(invocation) && is_node() {
        return Some("node's --use-largepages");
    }
    let loads = |name: &str| {
        let is_it =
            |path: &Path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(name));
        invocation.libraries().iter().any(|library| is_it(&library.path))
    };
    // `W` alone moves only the data.
    let segments = invocation.context.variable("HUGETLB_ELFMAP").unwrap_or_default();
    if segments.contains(['R', 'r']) && image.is_program() && loads("libhugetlbfs") {
        return Some("HUGETLB_ELFMAP");
    }
    let fills_a_page = image.section_size(".text") >= HUGE_PAGE;
    (fills_a_page && loads("liblppreload")).then_some("liblppreload.so")
}

/// The last mention counts. A script such as `npm` hands its environment on to node.
fn asks_node_for_large_pages(invocation: &Invocation) -> bool {
    let from_environment = invocation.context.variable("NODE_OPTIONS").unwrap_or_default();
    let arguments = invocation.arguments.iter().map(String::as_str);
    let words = from_environment.split_whitespace().chain(arguments);
    let words = Vec::from_iter(words.flat_map(|word| word.trim_matches('"').splitn(2, '=')));
    let option = words.windows(2).rfind(|pair| pair[0].replace('_', "-") == "--use-largepages");
    !invocation.is_wrapper && option.is_some_and(|pair| matches!(pair[1], "on" | "silent"))
}

/// V8 wants its builtins near its JIT code. With `OS::RemapPages` it maps the file a second time,
/// which uprobes follow. Older versions, such as that of node 18, copy the bytes.
fn is_builtin_that_v8_copies(code: &CodeSpot) -> bool {
    const MOVER: &str = "_ZN2v88internal7Isolate39MaybeRemapEmbeddedBuiltinsIntoCodeRangeEv";
    const REMAP_PAGES: &str = "_ZN2v84base2OS10RemapPagesEPKvmPvNS1_16MemoryPermissionE";
    /// In a build without short builtin calls, the mover does nothing but return.
    const EMPTY_FUNCTION: u64 = 16;
    let symbols = code.binary.symbols();
    code.symbol.is_some_and(|symbol| symbol.name.starts_with("Builtins_"))
        && symbols.named(MOVER).iter().any(|mover| mover.size > EMPTY_FUNCTION)
        && symbols.named(REMAP_PAGES).is_empty()
}

/// Whether other memory has taken the place of the file's at a site.
fn is_copied(code: &CodeSpot, image: &Elf, mappings: &[(Mapping, bool)]) -> bool {
    let is_of_file = |mapping: &Mapping| mapping.path == Path::new(&code.binary.name);
    let Some(offset) = image.file_offset(code.address()) else { return false };
    let holds_site = |mapping: &Mapping| {
        offset
            .checked_sub(mapping.offset)
            .is_some_and(|at| at < mapping.range.end - mapping.range.start)
    };
    let executable = || mappings.iter().filter(|(_, is_code)| *is_code).map(|(mapping, _)| mapping);
    if executable().any(|mapping| is_of_file(mapping) && holds_site(mapping)) {
        return false;
    }
    // What is left of the file's mappings tells where the site is.
    let mut remains = mappings.iter().map(|(mapping, _)| mapping).filter(|it| is_of_file(it));
    remains.any(|remnant| {
        image.address_of(remnant.offset).is_some_and(|linked| {
            let site = code.address().wrapping_add(remnant.range.start.wrapping_sub(linked));
            executable().any(|other| other.range.contains(&site) && !is_of_file(other))
        })
    })
}
