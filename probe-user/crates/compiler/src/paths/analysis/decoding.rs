//! From a function's machine code to its graph: thunks become what they stand for, and each call
//! gets its callee.

use probe_binary::arch::{Flow, KernelThunk, MachineCode, Operation};
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::live_kernel::LiveKernel;
use probe_binary::debuginfo::symbols::SymbolKind;
use probe_common::plan::Expr;
use rustc_hash::{FxHashMap, FxHashSet};

use super::function::{Callee, Function, Node, Target, Transfer, Way};
use crate::places::{Body, Targets, has_no_frame};

/// The starts of the names of functions that never return, though their code may not show it.
const NEVER_RETURN: [&str; 18] = [
    "__stack_chk_fail",
    "__assert_fail",
    "__chk_fail",
    "__fortify_panic",
    "fortify_panic",
    "__cxa_throw",
    "__cxa_rethrow",
    "_Unwind_Resume",
    "_ZSt9terminatev",
    "__longjmp_chk",
    "runtime.gopanic",
    "runtime.panic",
    "runtime.goPanic",
    "runtime.throw",
    "runtime.fatal",
    "runtime.morestack",
    "usercopy_abort",
    "make_task_dead",
];
/// The same of the C library and the kernel. A program may have functions of its own with these names.
const NEVER_RETURN_EXACTLY: [&str; 9] = [
    "abort",
    "exit",
    "_exit",
    "longjmp",
    "_longjmp",
    "siglongjmp",
    "pthread_exit",
    "panic",
    "do_exit",
];
/// The compiler's helpers, which keep all registers and are no call in the source.
const HELPERS: [&str; 5] =
    ["runtime.gcWriteBarrier", "gcWriteBarrier", "runtime.duff", "__fentry__", "__rust_probestack"];

/// Reads a function of a program.
pub(super) fn in_program(target: Target, targets: &Targets) -> Option<Function> {
    let Target { binary, address } = target;
    let Body { code, switches } = Body::from(binary, &binary.extent(address), address)?;
    let node_at = |address| code.binary_search_by_key(&address, |one| one.address).ok();
    // What an instruction does can depend on those before it, as where two make an address.
    let pieces = binary.extent(address).into_iter();
    let in_order = pieces.flat_map(|piece| binary.machine_code(&piece).operations());
    let mut in_order = FxHashMap::from_iter(in_order.map(|it| (it.instruction.address, it)));
    let mut decoded = Vec::new();
    for one in &code {
        let by_itself = || binary.code_from(one.address, one.len.into()).operations().pop();
        let operation = in_order.remove(&one.address).or_else(by_itself)?;
        let named = binary.target_of(one);
        let thunk = named.filter(|_| operation.target.is_none()).and_then(|at| binary.thunk_at(at));
        let pointer = thunk.as_ref().and_then(|it| it.target.clone()).or(operation.target.clone());
        let callee = || match (named.and_then(|at| binary.got_entry_of(at)), &pointer, named) {
            (Some(slot), ..) => imported(binary, slot, targets),
            (None, Some(pointer), _) => Callee::Pointer(pointer.clone()),
            (None, None, Some(address)) => Callee::Known(Target { binary, address }, None),
            (None, None, None) => Callee::Unknown,
        };
        let stays = || switches.contains(&one.address) || !has_no_frame(binary, one.address);
        let way = |to| node_at(to).map_or_else(|| Way::Out(callee()), Way::To);
        let transfer = match one.flow {
            Flow::Jump(_) if thunk.as_ref().is_some_and(|it| it.flow == Flow::Return) => {
                Transfer::Return
            }
            Flow::Next => Transfer::Next,
            Flow::Call(_) => call_of(callee()),
            Flow::Return => Transfer::Return,
            Flow::Jump(_) | Flow::IndirectJump
                if let Some(pointer) = pointer.clone().filter(|_| stays()) =>
            {
                Transfer::Switch(pointer)
            }
            Flow::Jump(to) => Transfer::Jump(way(to)),
            Flow::Branch { target, .. } => Transfer::Branch(way(target)),
            Flow::JumpThroughSlot(_) | Flow::IndirectJump => Transfer::Jump(Way::Out(callee())),
            Flow::Stop => Transfer::Stop,
        };
        decoded.push((operation, transfer));
    }
    Function::new(target, decoded)
}

/// What the loader binds an entry of the GOT to.
fn imported(binary: &'static Binary, slot: u64, targets: &Targets) -> Callee {
    let Some(binding) = binary.image.map(|image| image.binding_of(slot)) else {
        return Callee::Unknown;
    };
    let exported = |name| {
        let mut files = targets.linked_with(binary).into_iter();
        let file = files.find(|file| !file.dynamic_symbols().addresses_of(name).is_empty())?;
        // Of several versions, only the loader knows the right one.
        let (first, others) = file.dynamic_symbols().addresses_of(name).split_first()?;
        others
            .iter()
            .all(|other| other == first)
            .then_some(Target { binary: file, address: *first })
    };
    let own = binding.address.map(|address| Target { binary, address });
    let resolver = |it: &Target| {
        it.binary
            .symbols()
            .starting_at(it.address)
            .find(|symbol| symbol.kind == SymbolKind::Resolver)
    };
    match binding.name.and_then(exported).or(own) {
        Some(target) if let Some(symbol) = resolver(&target) => {
            Callee::Named(binding.name.unwrap_or(symbol.name))
        }
        Some(target) if !binding.is_resolver() => Callee::Known(target, binding.name),
        _ => binding.name.map_or(Callee::Unknown, Callee::Named),
    }
}

fn call_of(callee: Callee) -> Transfer {
    let name = match &callee {
        Callee::Known(_, Some(name)) | Callee::Named(name) => name,
        Callee::Known(it, None) => it.binary.function_symbol(it.address).map_or("", |it| it.name),
        Callee::Pointer(_) | Callee::Unknown => "",
    };
    let is_among = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let is_programs_own = matches!(&callee, Callee::Known(it, None) if it.binary.is_user());
    let is_thrower = name.starts_with("_ZSt") && name.contains("__throw_");
    match &callee {
        _ if is_among(&HELPERS) || name == "mcount" => Transfer::Next,
        _ if is_among(&NEVER_RETURN)
            || (!is_programs_own && NEVER_RETURN_EXACTLY.contains(&name))
            || is_thrower =>
        {
            Transfer::Stop
        }
        Callee::Known(target, _) if target.binary.is_user() && has_no_exit(*target) => {
            Transfer::Stop
        }
        _ => Transfer::Call(callee),
    }
}

fn has_no_exit(Target { binary, address }: Target) -> bool {
    let Some(piece) = binary.piece_at(address).filter(|piece| piece.start == address) else {
        return false;
    };
    let code = binary.machine_code(&piece).decode();
    let ends_there = code.last().is_some_and(|last| last.end() == piece.end);
    // Hand-written code may run on into the next function.
    let last = code.iter().rfind(|one| !one.is_nop);
    ends_there
        && last.is_some_and(|last| last.flow != Flow::Next)
        && code.iter().all(|one| match one.flow {
            Flow::Return | Flow::JumpThroughSlot(_) | Flow::IndirectJump => false,
            _ => one.jump_target().is_none_or(|target| piece.contains(&target)),
        })
}

/// Reads a function of the running kernel.
pub(super) fn in_kernel(target: Target, kernel: &LiveKernel) -> Option<Function> {
    let Target { binary, address } = target;
    // Each operation, with where its call or jump leads.
    let mut code: Vec<(Operation, Option<Target>)> = Vec::new();
    let (mut switches, mut is_detoured) = (FxHashSet::default(), false);
    for range in binary.extent(address) {
        let (bytes, running) = kernel.code(binary, &range)?;
        let piece = MachineCode { arch: binary.arch(), bytes: &bytes, address: range.start };
        switches
            .extend(piece.table_jumps().into_iter().map(|(at, _)| at).chain(piece.switch_jumps()));
        code.extend(piece.operations().into_iter().map(|operation| {
            let to = match operation.instruction.flow {
                Flow::Call(to) => to,
                _ => operation.instruction.jump_target(),
            };
            let running_target = to.map(|to| to.wrapping_sub(range.start).wrapping_add(running));
            is_detoured |= running_target.is_some_and(|at| kernel.is_kprobe_detour(at));
            let found = match to {
                Some(to) if range.contains(&to) => Some((binary, to)),
                _ => running_target.and_then(|at| kernel.locate(at)),
            };
            (operation, found.map(|(binary, address)| Target { binary, address }))
        }));
    }
    let node_of = |to: &Target| {
        let found = code.binary_search_by_key(&to.address, |(it, _)| it.instruction.address);
        found.ok().filter(|_| to.binary.name == binary.name)
    };
    let jumps = code.iter().filter(|(it, _)| !it.instruction.is_call());
    let labels: FxHashSet<usize> = jumps.filter_map(|(_, to)| node_of(to.as_ref()?)).collect();
    let transfer = |(node, (operation, to)): (usize, &(Operation, Option<Target>))| {
        let one = &operation.instruction;
        let names = to.iter().flat_map(|to| to.binary.symbols().starting_at(to.address));
        let thunk = names.into_iter().find_map(|symbol| KernelThunk::named(symbol.name));
        let callee = || match (&thunk, &operation.target, to) {
            (Some(KernelThunk::Jump(register)), ..) => Callee::Pointer(Expr::Register(*register)),
            (_, Some(pointer), _) => Callee::Pointer(pointer.clone()),
            (_, _, Some(to)) => Callee::Known(*to, None),
            _ => Callee::Unknown,
        };
        let way = || to.as_ref().and_then(node_of).map_or_else(|| Way::Out(callee()), Way::To);
        // A `WARN` goes on after its trap. After a `BUG`, only a jump can lead there.
        let goes_on = || {
            let next = code.get(node + 1).map(|(next, _)| next.instruction);
            !labels.contains(&(node + 1))
                && next.is_some_and(|it| it.address == one.end() && it.flow != Flow::Stop)
        };
        match (one.flow, &operation.target) {
            // ftrace's call, with which a traced function starts.
            (Flow::Call(_), _)
                if one.address.wrapping_sub(address) <= binary.arch().ftrace_offset() =>
            {
                Transfer::Next
            }
            (Flow::Jump(_), _) if thunk == Some(KernelThunk::Return) => Transfer::Return,
            (Flow::IndirectJump, Some(to)) if switches.contains(&one.address) => {
                Transfer::Switch(to.clone())
            }
            (Flow::Stop, _) if operation.is_assertion && goes_on() => Transfer::Next,
            (Flow::Next, _) => Transfer::Next,
            (Flow::Call(_), _) => call_of(callee()),
            (Flow::Return, _) => Transfer::Return,
            (Flow::Jump(_) | Flow::JumpThroughSlot(_) | Flow::IndirectJump, _) => {
                Transfer::Jump(way())
            }
            (Flow::Branch { .. }, _) => Transfer::Branch(way()),
            (Flow::Stop, _) => Transfer::Stop,
        }
    };
    let transfers = Vec::from_iter(code.iter().enumerate().map(transfer));
    let function = Function::new(
        target,
        code.into_iter().map(|(operation, _)| operation).zip(transfers).collect(),
    )?;
    // Another tracer's kprobe hides an instruction, and the decoder loses step after it.
    let is_breakpoint = |node: &Node| {
        let runs_into_it = |from: &usize| {
            let from = &function.nodes[*from];
            !from.operation.instruction.is_call()
                && !from.operation.instruction.is_nop
                && !from.operation.is_assertion
        };
        node.operation.is_breakpoint && node.predecessors.iter().any(runs_into_it)
    };
    (!is_detoured && !function.nodes.iter().any(is_breakpoint)).then_some(function)
}
