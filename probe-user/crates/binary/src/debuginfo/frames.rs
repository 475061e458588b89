//! Call frame information (CFI): how to find a function's frame, and its caller's, at each of its
//! instructions.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;

use gimli::{
    BaseAddresses, CallFrameInstruction, CfaRule, CieOrFde, DebugFrame, EhFrame, LittleEndian,
    RegisterRule, UnwindContext, UnwindSection,
};
use probe_common::arch::{Arch, Register};

use super::dwarf::SectionBytes;
use super::elf::Elf;
use super::go_table::GoTable;
use crate::arch::linking::{PLT_HEADER, SignalFrame, cfa_in_plt, cfi_vendor};
use crate::arch::{DataFlow, Flow, LONGEST_INSTRUCTION, MachineCode};

pub struct Frames {
    arch: Arch,
    image: Option<&'static Elf>,
    /// The start of the function that was analysed last, and what its code does.
    analysed: RefCell<Option<(u64, DataFlow)>>,
    eh_frame: Table<EhFrame<SectionBytes>>,
    debug_frame: Option<&'static Elf>,
    parsed_debug_frame: OnceCell<Table<DebugFrame<SectionBytes>>>,
    go_table: Option<&'static GoTable>,
}

struct Table<S> {
    section: S,
    bases: BaseAddresses,
    /// The functions' ranges and their entries' offsets, by address.
    entries: Vec<(Range<u64>, usize)>,
}

/// How to compute the CFA (canonical frame address): the stack pointer before the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFrame {
    /// A register's value plus an offset.
    Offset(Register, i64),
    /// In memory, there: a function that realigns its stack saves it.
    SavedAt(Register, i64),
}

impl CallFrame {
    /// The rule where a function has not yet set up its frame, or has taken it down.
    pub fn without_frame(arch: Arch) -> Self {
        Self::Offset(arch.stack_pointer(), arch.pushed_by_call().cast_signed())
    }
}

/// Where a function has put one of its caller's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Unchanged,
    /// For the return address: this is the outermost frame.
    Lost,
    /// By a rule that bprobe doesn't follow, such as one that names another register.
    Unknown,
    /// In memory, at this offset from the CFA.
    InFrame(i64),
    /// In memory, at this offset from a register's value.
    At(Register, i64),
}

/// How to get from one frame to its caller's.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub call_frame: CallFrame,
    pub return_address: Saved,
    pub frame_pointer: Saved,
    /// The "caller" was interrupted, so its address is not past a call.
    pub is_signal: bool,
}

impl Frames {
    pub fn read(
        arch: Arch,
        image: Option<&'static Elf>,
        debug: Option<&'static Elf>,
        go_table: Option<&'static GoTable>,
    ) -> Self {
        let image = image.filter(|image| !image.is_relocatable());
        let address = |name| {
            image
                .and_then(|image| image.section_named(name))
                .map_or(0, |section| section.range.start)
        };
        let bases = BaseAddresses::default()
            .set_eh_frame(address(".eh_frame"))
            .set_text(address(".text"))
            .set_got(address(".got"));
        let mut section =
            EhFrame::new(image.map_or(&[], |image| image.section_data(".eh_frame")), LittleEndian);
        section.set_vendor(cfi_vendor(arch));
        let eh_frame = Table::new(section, bases);
        let debug_frame =
            debug.into_iter().chain(image).find(|elf| elf.has_section(".debug_frame"));
        let (analysed, parsed_debug_frame) = Default::default();
        Self { arch, image, analysed, eh_frame, debug_frame, parsed_debug_frame, go_table }
    }

    fn debug_frame(&self) -> &Table<DebugFrame<SectionBytes>> {
        self.parsed_debug_frame.get_or_init(|| {
            let bytes = self.debug_frame.map_or(&[][..], |elf| elf.section_data(".debug_frame"));
            let mut section = DebugFrame::new(bytes, LittleEndian);
            section.set_vendor(cfi_vendor(self.arch));
            Table::new(section, BaseAddresses::default())
        })
    }

    /// The addresses of the function, or the part of one, that holds `address`.
    pub fn extent(&self, address: u64) -> Option<Range<u64>> {
        let (range, _) =
            self.eh_frame.listed(address).or_else(|| self.debug_frame().listed(address))?;
        // A signal trampoline's entry starts a byte early, inside the padding before it, so that
        // unwinders find it by a return address less 1.
        let is_early = self.rules(range.start).is_some_and(|rules| rules.is_signal);
        Some(range.start + u64::from(is_early)..range.end).filter(|range| range.contains(&address))
    }

    /// Where the functions start that the unwinder knows.
    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.eh_frame.entries.iter().map(|(range, _)| range.start)
    }

    pub fn rules(&self, address: u64) -> Option<Rules> {
        self.eh_frame
            .rules(self.arch, address)
            .map(|rules| self.corrected(rules, address).unwrap_or(rules))
            .or_else(|| self.debug_frame().rules(self.arch, address))
            .or_else(|| self.go_rules(address))
            .or_else(|| self.signal_rules(address))
            .or_else(|| self.stub_rules(address))
            .or_else(|| self.patch_area_rules(address))
    }

    /// gcc's CFI may begin only after the nops of `-fpatchable-function-entry`.
    fn patch_area_rules(&self, address: u64) -> Option<Rules> {
        const MOST_NOPS: usize = 16;
        let next = |address: &u64| {
            let bytes =
                self.image?.bytes(&(*address..address.checked_add(LONGEST_INSTRUCTION)?))?;
            MachineCode { arch: self.arch, bytes, address: *address }.past_landing_pad()
        };
        let mut later = std::iter::successors(next(&address), next).take(MOST_NOPS);
        later.find_map(|address| {
            let in_debug_frame = || self.debug_frame().rules(self.arch, address);
            self.eh_frame.rules(self.arch, address).or_else(in_debug_frame)
        })
    }

    /// With a link register, a PLT stub has no CFI and no frame. The PLT's header does push a pair.
    fn stub_rules(&self, address: u64) -> Option<Rules> {
        let plt = self.arch.link_register().and(self.image?.plt_at(address))?;
        let is_header = plt.name == ".plt" && address - plt.range.start < PLT_HEADER;
        // A static program binds nothing lazily.
        let is_lazy = || self.image.is_some_and(|image| image.has_section(".dynamic"));
        (!(is_header && is_lazy())).then_some(Rules {
            call_frame: CallFrame::without_frame(self.arch),
            return_address: Saved::Unchanged,
            frame_pointer: Saved::Unchanged,
            is_signal: false,
        })
    }

    /// A signal's trampoline may have no CFI. An unwinder asks for the byte before it.
    fn signal_rules(&self, address: u64) -> Option<Rules> {
        let start = address.checked_add(1)?;
        let bytes = self.image?.bytes(&(start..start.checked_add(8)?))?;
        let saved = SignalFrame::after(MachineCode { arch: self.arch, bytes, address: start })?;
        let top = self.arch.stack_pointer();
        Some(Rules {
            call_frame: CallFrame::SavedAt(top, saved.stack_pointer),
            return_address: Saved::At(top, saved.program_counter),
            frame_pointer: Saved::At(top, saved.frame_pointer),
            is_signal: true,
        })
    }

    /// Before version 15, clang's rules for a link register hold only at calls: they leave out the
    /// epilogues and the steps of the prologue. The code then tells where the stack pointer is.
    fn corrected(&self, rules: Rules, address: u64) -> Option<Rules> {
        let arch = Some(self.arch).filter(|arch| arch.link_register().is_some())?;
        let (range, _) = self.eh_frame.listed(address)?;
        let code = MachineCode { arch, bytes: self.image?.bytes(range)?, address: range.start };
        let is_undoing = |step| {
            matches!(
                step,
                CallFrameInstruction::Restore { .. }
                    | CallFrameInstruction::DefCfaOffset { offset: 0 }
            )
        };
        let entry = self.eh_frame.entry(address)?;
        let mut steps = entry.instructions(&self.eh_frame.section, &self.eh_frame.bases);
        if rules.return_address == Saved::Lost
            || std::iter::from_fn(|| steps.next().ok()?).any(is_undoing)
        {
            return None;
        }
        // A cold part starts with its function's frame.
        let first = self.eh_frame.rules(arch, range.start)?.call_frame;
        (first == CallFrame::without_frame(arch)).then_some(())?;
        let mut analysed = self.analysed.borrow_mut();
        analysed.take_if(|(start, _)| *start != range.start);
        let (_, flow) = analysed.get_or_insert_with(|| (range.start, DataFlow::of(code)));
        let is_return = code.starting_at(address).first_flow() == Some(Flow::Return);
        let top = if is_return { 0 } else { flow.frame_offset(arch.stack_pointer(), address)? };
        let call_frame = CallFrame::Offset(arch.stack_pointer(), top.wrapping_neg());
        match rules.call_frame {
            _ if top == 0 => Some(Rules {
                call_frame,
                return_address: Saved::Unchanged,
                frame_pointer: Saved::Unchanged,
                ..rules
            }),
            CallFrame::Offset(base, _)
                if base == arch.stack_pointer() || flow.frame_offset(base, address).is_none() =>
            {
                Some(Rules { call_frame, ..rules })
            }
            _ => None,
        }
    }

    /// The same rules that Go's linker writes to `.debug_frame`.
    fn go_rules(&self, address: u64) -> Option<Rules> {
        let pushed = self.arch.pushed_by_call().cast_signed();
        let size = i64::from(self.go_table?.frame_size(address)?);
        Some(Rules {
            call_frame: CallFrame::Offset(self.arch.stack_pointer(), size + pushed),
            return_address: self
                .arch
                .go_return_address_offset(size)
                .map_or(Saved::Unchanged, Saved::InFrame),
            frame_pointer: Saved::Unchanged,
            is_signal: false,
        })
    }

    /// Whether an exception may enter the function around `address`.
    pub fn has_landing_pads(&self, address: u64) -> bool {
        self.eh_frame.entry(address).is_some_and(|entry| entry.lsda().is_some())
    }

    /// The general registers that the function around `address` saves for its caller.
    pub(crate) fn saved_registers(&self, address: u64) -> Vec<Register> {
        let Some(entry) = self.eh_frame.entry(address) else { return Vec::new() };
        let mut steps = entry.instructions(&self.eh_frame.section, &self.eh_frame.bases);
        let saved = |step| match step {
            CallFrameInstruction::Offset { register, .. }
            | CallFrameInstruction::Expression { register, .. } => {
                self.arch.dwarf_register(register.0)
            }
            _ => None,
        };
        std::iter::from_fn(|| steps.next().ok()?).filter_map(saved).collect()
    }

    pub fn call_frame(&self, address: u64) -> Option<CallFrame> {
        self.rules(address).map(|rules| rules.call_frame)
    }
}

impl<S: UnwindSection<SectionBytes>> Table<S> {
    fn new(section: S, bases: BaseAddresses) -> Self {
        let (mut entries, mut listed, mut last_cie) = (Vec::new(), section.entries(&bases), None);
        while let Ok(Some(entry)) = listed.next() {
            match entry {
                CieOrFde::Cie(cie) => last_cie = Some(cie),
                CieOrFde::Fde(partial) => {
                    let known = last_cie.as_ref().filter(|cie| {
                        cie.offset() == gimli::UnwindOffset::into(partial.cie_offset())
                    });
                    let parsed = partial.parse(|section, bases, offset| {
                        known.cloned().map_or_else(|| section.cie_from_offset(bases, offset), Ok)
                    });
                    entries.extend(
                        parsed.map(|fde| (fde.initial_address()..fde.end_address(), fde.offset())),
                    );
                }
            }
        }
        entries.retain(|(range, _)| range.start > 0);
        entries.sort_unstable_by_key(|(range, _)| range.start);
        Self { section, bases, entries }
    }

    fn listed(&self, address: u64) -> Option<&(Range<u64>, usize)> {
        let before =
            &self.entries[..self.entries.partition_point(|(range, _)| range.start <= address)];
        before.last().filter(|(range, _)| range.contains(&address))
    }

    fn entry(&self, address: u64) -> Option<gimli::FrameDescriptionEntry<SectionBytes>> {
        let offset = self.listed(address)?.1.into();
        self.section.fde_from_offset(&self.bases, offset, S::cie_from_offset).ok()
    }

    fn rules(&self, arch: Arch, address: u64) -> Option<Rules> {
        use gimli::Operation::{Deref, RegisterOffset};
        let entry = self.entry(address)?;
        let mut context = UnwindContext::new();
        let row = entry
            .unwind_info_for_address(&self.section, &self.bases, &mut context, address)
            .ok()?;
        let operations = |expression: gimli::UnwindExpression<usize>| {
            expression
                .get(&self.section)
                .ok()?
                .operations(entry.cie().encoding())
                .collect::<Result<Vec<_>, _>>()
                .ok()
        };
        let call_frame = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                CallFrame::Offset(arch.dwarf_register(register.0)?, *offset)
            }
            CfaRule::Expression(expression) => match operations(*expression)?[..] {
                [RegisterOffset { register, offset, .. }, Deref { .. }] => {
                    CallFrame::SavedAt(arch.dwarf_register(register.0)?, offset)
                }
                ref other => CallFrame::Offset(arch.stack_pointer(), cfa_in_plt(other, address)?),
            },
        };
        let saved = |register: gimli::Register, by_default| match row.register(register) {
            None => Some(by_default),
            Some(RegisterRule::SameValue) => Some(Saved::Unchanged),
            Some(RegisterRule::Undefined) => Some(Saved::Lost),
            Some(RegisterRule::Offset(offset)) => Some(Saved::InFrame(offset)),
            Some(RegisterRule::Expression(expression)) => match operations(expression)?[..] {
                [RegisterOffset { register, offset, .. }] => {
                    Some(Saved::At(arch.dwarf_register(register.0)?, offset))
                }
                _ => None,
            },
            Some(_) => None,
        };
        let frame_pointer = gimli::Register(arch.dwarf_number(arch.frame_pointer()));
        // A link register has the return address until a rule says otherwise.
        let unnamed = arch.link_register().map_or(Saved::Lost, |_| Saved::Unchanged);
        Some(Rules {
            call_frame,
            return_address: saved(entry.cie().return_address_register(), unnamed)
                .unwrap_or(Saved::Unknown),
            frame_pointer: saved(frame_pointer, Saved::Unchanged).unwrap_or(Saved::Lost),
            is_signal: entry.is_signal_trampoline(),
        })
    }
}
