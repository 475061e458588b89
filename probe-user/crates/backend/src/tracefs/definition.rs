//! The text of an event's definition, for `kprobe_events` or `uprobe_events`.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::Path;

use probe_common::plan::{Anchor, Code, KernelCode, Trigger};

use super::address::{Address, Base};
use super::fetch::{Argument, PADDING_SIZE};
use super::probe::Probe;
use crate::probed_file::ProbedFile;

/// In a uprobe, the string at the address `-ECOMM` is the task's name. So the string at this
/// distance from a word is there if the word could be read and is zero.
const COMM_FROM_ZERO: i32 = -libc::ECOMM;
const LONGEST_NAME: usize = 28;
/// The kernel takes 63 characters; the rest is for the numbers of further events.
pub const LONGEST_EVENT_NAME: usize = 56;
/// The names of an event's own fields, with and without the kernel's prefix.
pub(super) const RESERVED_NAMES: [&str; 6] =
    ["ip", "func", "ret_ip", "__probe_ip", "__probe_func", "__probe_ret_ip"];

/// How a definition spells the plan's anchors.
pub(super) enum AnchorNames {
    Symbolic(Vec<Anchor>),
    Resolved(Vec<u64>),
}

/// What stands after the `=` of an argument.
pub(super) fn argument_text(argument: &Argument, anchors: &AnchorNames) -> String {
    match argument {
        Argument::Register(register) => format!("{register}:u64"),
        Argument::Numbers { at, width, count: 1 } => {
            format!("{}:u{}", memory(at, anchors), 8 * width)
        }
        Argument::Numbers { at, width, count } => {
            format!("{}:u{}[{count}]", memory(at, anchors), 8 * width)
        }
        Argument::Text(at) | Argument::Check(at) => format!("{}:string", memory(at, anchors)),
        Argument::ZeroCheck(at) => format!("{COMM_FROM_ZERO}({}):string", memory(at, anchors)),
        Argument::SymbolCheck(at) => format!("{}:symstr", memory(at, anchors)),
        Argument::Word(at) => format!("{}:u64", memory(at, anchors)),
        Argument::Echo { at, text_start } => format!("{text_start}({}):u8", memory(at, anchors)),
        Argument::Padding => format!("\\\"{}\":string", "_".repeat(PADDING_SIZE - 1)),
        Argument::Comm => "$comm:string".to_owned(),
    }
}

pub(super) fn memory(address: &Address, anchors: &AnchorNames) -> String {
    let offset = address.offset;
    match (&address.base, anchors) {
        (Base::Zero, _) => format!("@{offset:#x}"),
        (Base::Register(register), _) => format!("{offset:+}({register})"),
        (Base::Word(pointer), _) => format!("{offset:+}({})", memory(pointer, anchors)),
        (Base::Anchor(id), AnchorNames::Resolved(addresses)) => {
            format!("@{:#x}", addresses[id.index()].wrapping_add_signed(offset))
        }
        (Base::Anchor(id), AnchorNames::Symbolic(anchors)) => match &anchors[id.index()] {
            Anchor::Symbol(name) => format!("@{name}{offset:+}"),
            Anchor::Section { module, name } => format!("@{module}{name}{offset:+}"),
        },
    }
}

/// A place that the kernel takes while the file stays open, or the reason why there is none.
pub(super) fn reach(trigger: &Trigger) -> Result<(String, Option<ProbedFile>), String> {
    let (mut place, mut held) = (place(trigger), None);
    if let Some((code, semaphore)) = trigger.user_code() {
        let file = held.insert(ProbedFile::open(code).map_err(|cause| cause.to_string())?);
        // Others read a definition too, so it has the real path if it can spell that.
        place = place.or_else(|| user_place(&file.path(), code.offset, semaphore));
    }
    Ok((place.ok_or("tracefs can't spell its symbol")?, held))
}

/// The place of a probe on code as a definition has it, or `None` if it can't be spelled.
pub(super) fn place(trigger: &Trigger) -> Option<String> {
    match trigger.user_code() {
        Some((code, semaphore)) => user_place(&code.path, code.offset, semaphore),
        None => kernel_place(trigger.kernel_code()?),
    }
}

pub(super) fn kernel_place(code: &KernelCode) -> Option<String> {
    let (name, offset) = code.place();
    if_plain(if offset == 0 { name } else { format!("{name}+{offset}") })
}

fn user_place(path: &Path, offset: u64, semaphore: Option<u64>) -> Option<String> {
    // The kernel knows a file from a symbol by its slash.
    let path = Path::new(".").join(path);
    let semaphore = semaphore.map(|offset| format!("({offset:#x})")).unwrap_or_default();
    if_plain(format!("{}:{offset:#x}{semaphore}", path.to_str()?))
}

/// `None` if the place holds what would end it early.
fn if_plain(place: String) -> Option<String> {
    let is_plain = place.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#');
    (is_plain && place.len() <= 256).then_some(place)
}

/// A word for the name of a kprobe's or uprobe's event.
pub(super) fn label(trigger: &Trigger) -> String {
    match trigger.user_code() {
        Some((code, _)) => identifier(&code.path.file_name().unwrap_or_default().to_string_lossy()),
        None => identifier(trigger.kernel_code().map_or("", |code| &code.symbol)),
    }
}

/// How many calls a kernel function's return probe can follow at once. Each takes memory.
pub(crate) fn max_active(probes: usize) -> usize {
    /// How many calls one return probe has room for, at most and at least. Left to itself the kernel
    /// allows two for each CPU, which a function that sleeps soon uses up.
    const MOST_CALLS: usize = 4096;
    const FEWEST_CALLS: usize = 64;
    /// The room that the probes share out.
    const ALL_CALLS: usize = 64 << 10;
    (ALL_CALLS / probes.max(1)).clamp(FEWEST_CALLS, MOST_CALLS)
}

/// `max_active` is for a kernel function's return.
pub(super) fn line(
    trigger: &Trigger,
    max_active: Option<usize>,
    event: &str,
    place: &str,
    arguments: impl IntoIterator<Item = (String, String)>,
) -> String {
    let kind = match (trigger, max_active) {
        (Trigger::Return(Code::Kernel(_)), Some(count)) => format!("r{count}"),
        (Trigger::Return(_), _) => "r".to_owned(),
        _ => "p".to_owned(),
    };
    let mut line = format!("{kind}:{event} {place}");
    for (name, text) in arguments {
        let _ = write!(line, " {name}={text}");
    }
    line
}

/// Names for a probe's arguments that tell a reader what each is for.
pub(super) fn readable_names(probe: &Probe<'_>) -> Vec<String> {
    let needs = &probe.needs;
    let mut taken: HashSet<String> = RESERVED_NAMES.map(str::to_owned).into();
    let name = |argument: &Argument| {
        let (typed, plain) = match argument {
            Argument::Register(register) => (needs.register_names.get(register), register.name()),
            Argument::Numbers { at, .. } | Argument::Text(at) => {
                (needs.memory_names.get(at), "memory")
            }
            Argument::Padding => (None, "padding"),
            Argument::Comm => (None, "comm"),
            _ => (None, "check"),
        };
        let last_member = typed.and_then(|what| what.rsplit(['.', '>']).next());
        unused(&mut taken, &last_member.map_or_else(|| plain.to_owned(), identifier))
    };
    probe.arguments.iter().map(name).collect()
}

/// The name itself, or else with the lowest number that makes it new.
pub(super) fn unused(taken: &mut HashSet<String>, name: &str) -> String {
    let numbered = (2..).map(|number| format!("{name}_{number}"));
    let mut names = std::iter::once(name.to_owned()).chain(numbered);
    names.find(|name| taken.insert(name.clone())).unwrap_or_default()
}

/// A name for an argument, or for a part of an event's name.
pub(super) fn identifier(text: &str) -> String {
    let mut name = event_identifier(text);
    if name.starts_with("common_") {
        name.insert(0, '_');
    }
    name.truncate(LONGEST_NAME);
    name
}

pub(super) fn event_identifier(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let mut name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    if !name.starts_with(|c: char| !c.is_ascii_digit()) {
        name.insert(0, '_');
    }
    name.truncate(LONGEST_EVENT_NAME);
    name
}
