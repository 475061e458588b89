//! What the code generator gives: programs, where each attaches, and their maps.

use std::fmt;

use probe_common::plan::{Code as Location, Trigger};

use crate::maps::Map;
use crate::{AnchorWords, Code, Target};

/// The kernel's tracing helpers need a licence that goes with the GPL.
pub const LICENSE: &std::ffi::CStr = c"Dual MIT/GPL";

#[derive(Debug)]
pub struct Object {
    pub programs: Vec<Program>,
    /// The maps that its programs use. Most are [shared](crate::maps::MapId::is_shared) with the
    /// run's other objects.
    pub maps: Vec<Map>,
    /// What [`crate::maps::MapId::Control`] holds at first.
    pub control: Vec<u8>,
    /// User space fills in those of the anchors in modules.
    pub anchor_words: AnchorWords,
    /// The owners that this kernel has no way to probe, each with the reason.
    pub refused: Vec<(u32, String)>,
}

#[derive(Debug)]
pub struct Program {
    pub name: String,
    pub kind: Kind,
    pub sleepable: bool,
    pub code: Code,
    /// It tells its attachments apart by their cookies.
    pub uses_cookie: bool,
    /// It reads only what a kprobe multi-link keeps of the registers.
    pub suits_multi_link: bool,
    pub attachments: Vec<Attachment>,
}

#[derive(Debug)]
pub struct Attachment {
    pub trigger: Trigger,
    pub cookie: u64,
    /// A program's uprobes with the same number can be one event of tracefs. They have one cookie.
    pub event: u32,
    /// The owners of the sites that run here.
    pub owners: Vec<u32>,
    /// For each site whose owner may be refused elsewhere: the owner, and the offset of the word
    /// in the control data that turns the site off.
    pub switches: Vec<(u32, u32)>,
}

/// A program's type, with what else decides how it reads its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Kprobe,
    Kretprobe,
    Uprobe,
    Uretprobe,
    /// With the number of words that the function's arguments take.
    Fentry(u8),
    Fexit(u8),
    Tracepoint,
    RawTracepoint,
    Iterator,
    /// A perf event runs it as it overflows: a timer, a counter or a watchpoint.
    Timer,
    /// User space runs it.
    Direct,
}

impl Kind {
    /// How a trigger is served on this kernel, or why it can't be.
    pub(crate) fn of(trigger: &Trigger, target: &Target) -> Result<Self, String> {
        let kprobes = target.features.kprobes;
        let words = |symbol: &str| {
            target.argument_words.get(symbol).copied().ok_or_else(|| {
                format!("this kernel has no kprobes, and no BTF for `{symbol}`, which fentry needs")
            })
        };
        Ok(match trigger {
            Trigger::Return(Location::User(_)) => Self::Uretprobe,
            Trigger::Entry(Location::User(_))
            | Trigger::Instruction(Location::User(_))
            | Trigger::Marker { .. } => Self::Uprobe,
            Trigger::Return(_) if kprobes => Self::Kretprobe,
            Trigger::Entry(_) | Trigger::Instruction(_) if kprobes => Self::Kprobe,
            Trigger::Entry(Location::Kernel(code)) | Trigger::Return(Location::Kernel(code))
                if code.unique.is_some() || code.module.is_some() =>
            {
                return Err(
                    "this kernel has no kprobes, and fentry serves only functions of vmlinux with a name of their own"
                        .into(),
                );
            }
            Trigger::Entry(Location::Kernel(code)) => Self::Fentry(words(&code.symbol)?),
            Trigger::Return(Location::Kernel(code)) => Self::Fexit(words(&code.symbol)?),
            Trigger::Instruction(_) => {
                return Err("this kernel has no kprobes, so only the entries and returns of out-of-line functions can be probed".into());
            }
            Trigger::Syscall { .. } if target.task_compat_flag.is_none() => {
                return Err("this kernel has no BTF, which it takes to tell a 32-bit call from a 64-bit one; use `syscalls:sys_enter_NAME`".into());
            }
            Trigger::Tracepoint { .. } | Trigger::Syscall { .. } => Self::Tracepoint,
            Trigger::RawTracepoint { .. } => Self::RawTracepoint,
            Trigger::Iterator { .. } => Self::Iterator,
            Trigger::Timer { .. } | Trigger::Counter(_) | Trigger::Watch(_) => Self::Timer,
            Trigger::Begin | Trigger::Started | Trigger::End | Trigger::Interval { .. } => {
                Self::Direct
            }
        })
    }

    pub fn in_user_space(self) -> bool {
        matches!(self, Self::Uprobe | Self::Uretprobe)
    }

    /// Whether it is an fentry or fexit, which the kernel calls from a BPF trampoline.
    pub fn has_trampoline(self) -> bool {
        matches!(self, Self::Fentry(_) | Self::Fexit(_))
    }

    /// Whether one program of this kind can serve several attachments, and get their cookies.
    pub(crate) fn is_shareable(self) -> bool {
        self.in_user_space() || matches!(self, Self::Kprobe | Self::Kretprobe | Self::Tracepoint)
    }
}

impl Program {
    /// Its type and name, in the form of libbpf's section names.
    pub(crate) fn section(&self) -> String {
        let kind = match self.kind {
            Kind::Kprobe => "kprobe",
            Kind::Kretprobe => "kretprobe",
            Kind::Uprobe => "uprobe",
            Kind::Uretprobe => "uretprobe",
            Kind::Fentry(_) => "fentry",
            Kind::Fexit(_) => "fexit",
            Kind::Tracepoint => "tracepoint",
            Kind::RawTracepoint | Kind::Direct => "raw_tracepoint",
            Kind::Iterator => "iter",
            Kind::Timer => "perf_event",
        };
        format!("{kind}{}/{}", if self.sleepable { ".s" } else { "" }, self.name)
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Map { id, kind, key_size, value_size, entries } in &self.maps {
            writeln!(
                f,
                "map {id}: {kind:?}, key {key_size}, value {value_size}, entries {entries}"
            )?;
        }
        for program in &self.programs {
            writeln!(f, "\nprogram {}", program.section())?;
            for attachment in &program.attachments {
                write!(f, "  on ")?;
                write_trigger(f, &attachment.trigger)?;
                if program.uses_cookie {
                    write!(f, ", cookie {}", attachment.cookie)?;
                }
                writeln!(f)?;
            }
            program.code.fmt(f)?;
        }
        Ok(())
    }
}

fn write_trigger(f: &mut fmt::Formatter<'_>, trigger: &Trigger) -> fmt::Result {
    match trigger {
        Trigger::Entry(Location::Kernel(code))
        | Trigger::Return(Location::Kernel(code))
        | Trigger::Instruction(Location::Kernel(code)) => {
            write!(f, "{}+{}", code.symbol, code.offset)
        }
        Trigger::Entry(Location::User(code))
        | Trigger::Return(Location::User(code))
        | Trigger::Instruction(Location::User(code))
        | Trigger::Marker { code, .. } => write!(f, "{}:{:#x}", code.path.display(), code.offset),
        Trigger::Tracepoint { group, name } => write!(f, "{group}:{name}"),
        Trigger::Syscall { call, .. } => write!(f, "{call:?}"),
        Trigger::RawTracepoint { name } | Trigger::Iterator { name } => f.write_str(name),
        Trigger::Timer { period_ns } => write!(f, "each CPU, every {period_ns} ns"),
        Trigger::Interval { period_ns } => write!(f, "every {period_ns} ns"),
        Trigger::Counter(it) => write!(f, "each CPU, every {} {}", it.period, it.name),
        Trigger::Watch(it) => write!(f, "a watchpoint of {} bytes", it.size),
        Trigger::Started => f.write_str("the moment after the start"),
        Trigger::Begin => f.write_str("the start"),
        Trigger::End => f.write_str("the end"),
    }
}
