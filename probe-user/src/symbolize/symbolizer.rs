//! The symbolizer of a live run.

use std::rc::Rc;

use probe_backend::Scope;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::Language;
use probe_binary::debuginfo::frames::Rules;
use probe_binary::debuginfo::symbols::source_name;
use probe_common::Status;
use probe_common::aggregate::Aggregate;
use probe_common::arch::{SMALLEST_PAGE, is_kernel_address};
use probe_common::plan::{Plan, Side, Snapshot};
use probe_common::record::{Shape, Slot, StackForm};
use probe_common::script::Convention;
use probe_common::stack::{
    Frame, Moment, Offset, PendingName, RawStack, Stack, SymbolOffset, Symbolizer,
};
use probe_compiler::places::{Source, Spot, Targets};
use rustc_hash::FxHashMap;

use super::address_spaces::AddressSpaces;
use super::jit::JitSymbol;
use super::kernel::{KernelMap, KernelPlace};
use super::unwind::{self, End, Walk, lacks_frame_pointer};
use super::{Spots, frames};

/// The functions below which a thread's stack has only the runtime's start.
const OUTERMOST: [&str; 4] = ["main", "start_thread", "runtime.goexit", "runtime.goexit.abi0"];

pub(crate) struct LiveSymbolizer<'a> {
    targets: &'a Targets,
    spots: &'a Spots,
    /// As in bpftrace, a script's `ustack` at a return starts at the caller.
    starts_after_return: bool,
    kernel: KernelMap,
    spaces: AddressSpaces,
    /// By binary, linked address, and whether that is a return address.
    frames: FxHashMap<(*const Binary, u64, bool), Vec<Rc<Frame>>>,
    rules: FxHashMap<(*const Binary, u64), Option<Rules>>,
    /// By pid and address, the places in files that have been looked up since any mapping changed.
    located: FxHashMap<(u32, u64), (&'static Binary, u64)>,
    /// By address, for the JIT code on the present stack that keeps no frame pointer.
    jit_rules: FxHashMap<u64, Rules>,
    /// By site and, for a return, its exit.
    site_frames: FxHashMap<(u32, Option<u64>), Vec<Rc<Frame>>>,
}

/// An address in a binary, or what little is known of one that is in none.
type Located = Result<(&'static Binary, u64), Frame>;

impl<'a> LiveSymbolizer<'a> {
    pub(crate) fn new(targets: &'a Targets, spots: &'a Spots, plan: &Plan, scope: &Scope) -> Self {
        let mut all = (0..).map_while(|site| spots.get(site));
        let has_user_sites = all.any(|spot| spot.binary().is_some_and(Binary::is_user));
        let fields = plan.layouts.iter().flat_map(|layout| &layout.fields);
        let slots: Vec<&Slot> = fields
            .map(|field| &field.slot)
            .chain(plan.aggregates.iter().flat_map(Aggregate::slots))
            .collect();
        let has_addresses = slots.iter().any(|slot| has_shape(slot, &is_address));
        let is_needed =
            slots.iter().any(|slot| has_shape(slot, &|it| is_user_address(it, has_user_sites)));
        let spaces = if is_needed { AddressSpaces::watch(scope) } else { AddressSpaces::default() };
        Self {
            targets,
            spots,
            starts_after_return: plan.convention == Convention::Bpftrace,
            kernel: KernelMap::new(plan, has_addresses),
            spaces,
            frames: FxHashMap::default(),
            rules: FxHashMap::default(),
            located: FxHashMap::default(),
            jit_rules: FxHashMap::default(),
            site_frames: FxHashMap::default(),
        }
    }

    fn locate(&mut self, moment: Moment, address: u64, is_return: bool) -> Located {
        self.locate_in(moment, None, address, is_return)
    }

    fn locate_in(
        &mut self,
        moment: Moment,
        life: Option<usize>,
        address: u64,
        is_return: bool,
    ) -> Located {
        let unknown = Frame { address: Some(address), ..Frame::default() };
        if !is_kernel_address(address) {
            let is_steady = moment.time.is_some_and(|time| time >= self.spaces.steady_since);
            let key = moment.pid.filter(|_| is_steady).map(|pid| (pid, address));
            if let Some(linked) = key.and_then(|key| self.located.get(&key)) {
                return Ok(*linked);
            }
            let place = self
                .spaces
                .locate(self.targets, moment, life, address)
                .ok_or_else(|| unknown.clone())?;
            if let Some(linked) = place.linked {
                self.located.extend(key.zip(Some(linked)));
                return Ok(linked);
            }
            let within = address.saturating_sub(is_return.into());
            let Some(symbol) = place.jit_symbol(&mut self.spaces.perf_maps, within) else {
                let pending = place.perf_maps.map(|[map, _]| PendingName { map, is_return }.into());
                return Err(Frame { module: Some(place.module), pending, ..unknown });
            };
            let rules = unwind::of_jit_code(&symbol.name, symbol.size, within - symbol.start);
            self.jit_rules.extend(rules.map(|rules| (address, rules)));
            return Err(jit_frame(symbol, address));
        }
        match self
            .targets
            .kernel()
            .ok()
            .and_then(|kernel| self.kernel.locate(kernel, address, moment.time))
        {
            Some(KernelPlace::In(binary, linked)) => Ok((binary, linked)),
            Some(KernelPlace::Listed(symbol)) => Err(Frame {
                function: Some(source_name(&symbol.name)),
                module: symbol.module.clone(),
                ..unknown
            }),
            None => Err(unknown),
        }
    }

    fn push_frames(&mut self, located: Located, is_return: bool, stack: &mut Vec<Rc<Frame>>) {
        match located {
            Ok((binary, address)) => {
                let known = self
                    .frames
                    .entry((binary, address, is_return))
                    .or_insert_with(|| frames::of_address(binary, address, is_return));
                stack.extend_from_slice(known);
            }
            Err(frame) => stack.push(Rc::new(frame)),
        }
    }

    /// Names a chain of addresses, each with whether it is a return address. On the site's own
    /// side, the site says best where the chain begins.
    fn name_chain(&mut self, raw: &RawStack<'_>, chain: Vec<(Located, bool)>) -> Vec<Rc<Frame>> {
        let spot = self
            .spots
            .get(raw.site as usize)
            .filter(|spot| spot.is_in_user_space() == (raw.form.side() == Side::User));
        let mut chain =
            chain.into_iter().filter(|(located, _)| !is_tracing_machinery(located)).peekable();
        let mut stack = Vec::new();
        if let Some((spot, code)) = spot.and_then(|spot| Some((spot, spot.code.as_ref()?))) {
            // A kernel probe reports an address a little past its own.
            const SLACK: u64 = 16;
            let is_return_site = matches!(spot.source, Source::Return(_));
            let at_site = |(located, _): &(Located, bool)| match (located, &spot.source) {
                // By frame pointers, the handler has added the caller, wherever the probe is.
                (_, Source::Return(Some(_))) if raw.form != StackForm::UserState => true,
                (Ok((binary, address)), Source::Return(Some(exits))) => {
                    exits.returns_at(binary, *address)
                }
                (_, Source::Return(None)) if code.binary.is_user() => false,
                // A program's probe may have been moved.
                _ if code.binary.is_user() => true,
                (Ok((binary, address)), _) => {
                    std::ptr::eq(*binary, code.binary)
                        && address.wrapping_sub(code.address()) < SLACK
                }
                // A kernel that hides its addresses still moves its code by whole pages.
                (Err(Frame { address: Some(address), function: None, .. }), _) => {
                    !is_return_site && address.wrapping_sub(code.address()) % SMALLEST_PAGE < SLACK
                }
                (Err(_), _) => false,
            };
            let own = chain.next_if(at_site).and_then(|(located, _)| located.ok());
            let own =
                own.filter(|(binary, _)| is_return_site && std::ptr::eq(*binary, code.binary));
            let exit = own.map(|(_, address)| address);
            let frames = self.site_frames.entry((raw.site, exit)).or_insert_with(|| {
                if is_return_site {
                    frames::of_return(code, exit)
                } else {
                    frames::of_spot(code, code.address())
                }
            });
            if !(is_return_site && self.starts_after_return && code.binary.is_user()) {
                stack.extend_from_slice(frames);
            }
            chain.peek_mut().into_iter().for_each(|(_, is_return)| *is_return = true);
        }
        // A watchpoint traps once the instruction that wrote has run.
        if self.spots.get(raw.site as usize).is_some_and(|spot| spot.watched().is_some()) {
            chain.peek_mut().into_iter().for_each(|(_, is_past)| *is_past = true);
        }
        for (located, is_return) in chain {
            self.push_frames(located, is_return, &mut stack);
        }
        stack
    }

    fn unwind(&mut self, raw: &RawStack<'_>, chain: &mut Vec<(Located, bool)>) -> End {
        let Some(walk) = Walk::new(raw.bytes) else {
            // A kernel thread has no user stack.
            return if raw.bytes.is_empty() { End::Complete } else { End::CutShort };
        };
        let end = walk.run(|address, is_return| {
            let located = self.locate(raw.moment, address, is_return);
            let rules = self.rules_at(&located, is_return);
            chain.push((located, is_return));
            rules
        });
        // On arm64, Go's CFI doesn't say that a goroutine's first frame has no caller.
        let last = chain.last().and_then(|(last, is_return)| symbol_name(last, *is_return));
        if last.is_some_and(|name| name.trim_end_matches(".abi0") == "runtime.goexit") {
            return End::Complete;
        }
        end
    }

    fn rules_at(&mut self, located: &Located, is_return: bool) -> Option<Rules> {
        let (binary, linked) = match located {
            Ok(found) => found,
            Err(frame) => return self.jit_rules.get(&frame.address?).copied(),
        };
        let within = linked.saturating_sub(is_return.into());
        *self.rules.entry((*binary, within)).or_insert_with(|| binary.frames().rules(within))
    }

    /// A walk by frame pointers misses the caller of each function that has none, as the CFI tells.
    /// Puts an unknown frame wherever the chain goes on past such a function, and says if any is
    /// missing.
    fn mark_gaps(&mut self, raw: &RawStack<'_>, chain: &mut Vec<(Located, bool)>) -> bool {
        // A handler in a program finds its own function's caller by other means.
        let is_own_site = self.spots.get(raw.site as usize).is_some_and(Spot::is_in_user_space);
        let (mut depth, mut has_gaps) = (usize::from(is_own_site), false);
        while let Some((located, is_return)) = chain.get(depth) {
            depth += 1;
            let name = symbol_name(located, *is_return);
            let is_go = located.as_ref().is_ok_and(|(binary, _)| binary.is_go());
            let skips_caller = self
                .rules_at(located, *is_return)
                .is_some_and(|rules| lacks_frame_pointer(&rules, is_go));
            if name.is_some_and(|name| OUTERMOST.contains(&name)) {
                break;
            }
            // Before Go 1.21, the chain on arm64 breaks where a goroutine's stack has moved.
            let is_in_goroutine =
                is_go && name.is_some_and(|it| it.contains('.') && !it.starts_with("runtime."));
            has_gaps |= skips_caller || (is_in_goroutine && depth == chain.len());
            if skips_caller && depth < chain.len() {
                chain.insert(depth, (Err(Frame::default()), true));
            }
        }
        has_gaps
    }
}

impl Symbolizer for LiveSymbolizer<'_> {
    fn sync(&mut self) {
        let steady_since = self.spaces.steady_since;
        self.spaces.sync();
        if self.spaces.steady_since != steady_since {
            self.located = FxHashMap::default();
        }
        self.kernel.sync();
    }

    fn is_sweep_due(&self) -> bool {
        self.spaces.is_sweep_due()
    }

    fn forget_ended(&mut self, decoded_until: u64, tables: &[Snapshot]) {
        self.spaces.forget_ended(decoded_until, tables);
    }

    fn symbol(&mut self, moment: Moment, address: u64) -> Option<SymbolOffset> {
        let (binary, linked) = match self.locate(moment, address, false) {
            Ok(found) => found,
            // Where a file starts with its code, the mapping of that code first covers the data too.
            Err(Frame { function: None, .. }) if !is_kernel_address(address) => {
                self.spaces.locate_data(self.targets, moment, address)?
            }
            Err(Frame { function, offset, .. }) => {
                let offset = offset.map_or(0, |offset| offset.bytes);
                return function.map(|name| SymbolOffset { name, offset });
            }
        };
        let Some(symbol) = binary.symbols().containing(linked) else {
            return rust_vtable(binary, linked);
        };
        Some(SymbolOffset { name: source_name(symbol.name), offset: linked - symbol.address })
    }

    fn link_address(&mut self, moment: Moment, address: u64) -> Option<(String, u64)> {
        let (binary, linked) = self.locate(moment, address, false).ok()?;
        Some((binary.name.clone(), linked))
    }

    fn caller(&mut self, moment: Moment, address: u64) -> Option<String> {
        self.frame(moment, address, true)?.function.clone()
    }

    fn is_return_hook(&mut self, moment: Moment, address: u64) -> bool {
        is_tracing_machinery(&self.locate(moment, address, true))
    }

    fn frame(&mut self, moment: Moment, address: u64, is_past: bool) -> Option<Rc<Frame>> {
        let (located, mut frames) = (self.locate(moment, address, is_past), Vec::new());
        if !is_tracing_machinery(&located) {
            self.push_frames(located, is_past, &mut frames);
        }
        frames.into_iter().next()
    }

    fn stack(&mut self, raw: &RawStack<'_>) -> Stack {
        self.jit_rules.clear();
        let mut chain = Vec::new();
        let is_cut = match raw.form {
            StackForm::UserState => self.unwind(raw, &mut chain) == End::CutShort,
            StackForm::Addresses(_) => {
                let words = raw.bytes.as_chunks().0;
                // Zeros fill the room after a stack that `perf_event_max_stack` has cut.
                let padding = words.iter().rev().take_while(|word| raw.is_full && **word == [0; 8]);
                let frames = &words[..words.len() - padding.count()];
                let addresses = Vec::from_iter(frames.iter().map(|word| u64::from_le_bytes(*word)));
                let code = self.spots.get(raw.site as usize).and_then(|spot| spot.code.as_ref());
                let probed = code.and_then(|code| Some(code.binary.image?.identity.1));
                let life = self.spaces.life_of(raw.moment, &addresses, probed);
                chain.extend(
                    addresses
                        .into_iter()
                        .enumerate()
                        // The room for a caller that the kernel had found by itself.
                        .filter(|place| *place != (1, 0))
                        .map(|(depth, address)| {
                            (self.locate_in(raw.moment, life, address, depth > 0), depth > 0)
                        }),
                );
                raw.is_full || (raw.form.side() == Side::Kernel && chain.len() == 1)
            }
        };
        if let Some(((first, _), exit)) = chain.first_mut().zip(raw.exit) {
            *first = self.locate(raw.moment, exit, false);
        }
        // A walk without rules ends in what is no code at all.
        let is_astray = raw.form.side() == Side::User
            && chain.len() > 1
            && chain.pop_if(|(last, _)| matches!(last, Err(Frame { module: None, .. }))).is_some();
        // Before Linux 5.16, the kernel's walk ends at a return probe's trampoline, or has it in place of a caller.
        let is_stuck = chain.last().is_some_and(|(last, _)| is_tracing_machinery(last))
            || chain.iter().skip(1).any(|(it, _)| is_in_trampoline(it, &[OLD_RETURN_TRAMPOLINE]));
        let has_gaps =
            raw.form == StackForm::Addresses(Side::User) && self.mark_gaps(raw, &mut chain);
        Stack {
            frames: self.name_chain(raw, chain),
            status: (is_cut || is_astray || is_stuck || has_gaps).then_some(Status::Truncated),
            ..Stack::default()
        }
    }

    fn settle(&mut self, frame: &Frame) -> Frame {
        let named = frame.pending.as_deref().zip(frame.address).and_then(|(pending, address)| {
            let within = address.saturating_sub(pending.is_return.into());
            Some(jit_frame(self.spaces.perf_maps.find(pending.map, within)?, address))
        });
        named.unwrap_or_else(|| Frame { pending: None, ..frame.clone() })
    }
}

fn jit_frame(symbol: JitSymbol, address: u64) -> Frame {
    Frame {
        address: Some(address),
        function: Some(symbol.name.to_string()),
        module: Some(symbol.module),
        offset: Some(Offset { suffix: "", bytes: address - symbol.start }.into()),
        ..Frame::default()
    }
}

/// A vtable of Rust has no symbol, but DWARF names it.
fn rust_vtable(binary: &Binary, address: u64) -> Option<SymbolOffset> {
    let section = binary.image?.section_at(address)?;
    let is_rust = || !binary.symbols().named("rust_eh_personality").is_empty();
    let may_be_one = section.name == ".data.rel.ro" && is_rust();
    let vtables = may_be_one.then(|| binary.runtime_types(Language::Rust))?;
    let own = vtables.iter().find(|vtable| vtable.addresses.start == address)?;
    Some(SymbolOffset { name: format!("vtable for {}", own.name), offset: 0 })
}

/// Its name before Linux 5.16.
const OLD_RETURN_TRAMPOLINE: &str = "kretprobe_trampoline";

/// BPF programs and trampolines stand on the stack only because we look at it.
fn is_tracing_machinery(located: &Located) -> bool {
    const TRAMPOLINES: [&str; 5] = [
        OLD_RETURN_TRAMPOLINE,
        "__kretprobe_trampoline",
        "arch_rethook_trampoline",
        "return_to_handler",
        "bpf_get_stack_raw_tp",
    ];
    match located {
        Ok(_) => is_in_trampoline(located, &TRAMPOLINES),
        Err(frame) => matches!(
            frame.module.as_deref(),
            Some("bpf" | "[uprobes]" | "__builtin__ftrace" | "__builtin__kprobes")
        ),
    }
}

fn is_in_trampoline(located: &Located, names: &[&str]) -> bool {
    located.as_ref().ok().filter(|(binary, _)| !binary.is_user()).is_some_and(
        |(binary, address)| {
            // A return address is looked up by the byte before it, but no call precedes a trampoline.
            let starting = binary.symbols().starting_at(address.wrapping_add(1));
            let mut symbols = binary.symbols().containing(*address).into_iter().chain(starting);
            symbols.any(|symbol| names.contains(&symbol.name))
        },
    )
}

fn has_shape(slot: &Slot, is_wanted: &dyn Fn(&Shape) -> bool) -> bool {
    is_wanted(&slot.shape) || slot.inner_slots().any(|inner| has_shape(inner, is_wanted))
}

fn is_address(shape: &Shape) -> bool {
    matches!(shape, Shape::Symbol | Shape::Caller | Shape::Source { .. } | Shape::Path)
        || shape.stack_side().is_some()
}

fn is_user_address(shape: &Shape, has_user_sites: bool) -> bool {
    // A timer or a counter can interrupt any code.
    let may_be_users = has_user_sites || matches!(shape, Shape::Source { .. });
    shape.stack_side().map_or(is_address(shape) && may_be_users, |side| side == Side::User)
}

/// A return address belongs to the call before it.
fn symbol_name(located: &Located, is_return: bool) -> Option<&'static str> {
    let (binary, linked) = located.as_ref().ok()?;
    Some(binary.symbols().containing(linked.saturating_sub(is_return.into()))?.name)
}
