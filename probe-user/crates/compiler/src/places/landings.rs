//! Where a thread goes on after a `longjmp`, an exception or a panic has unwound its stack.

use probe_binary::arch::Instruction;
use probe_binary::arch::linking::STUB_PREFIX;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::symbols::Symbol;
use probe_common::plan::Expr;
use probe_common::site_info::SiteKind;
use rustc_hash::FxHashSet;

use super::callers::Callers;
use super::{CodeSpot, Placement, Spot, Targets};

/// A function calls one of these when it has caught a C++ exception, or recovered from a Go panic.
const CATCHERS: [&str; 2] = ["__cxa_begin_catch", "runtime.deferreturn"];
/// The same for a Rust panic: `std::panicking::catch_unwind::cleanup`, and its earlier name. They
/// are spelled as in both of Rust's manglings.
const RUST_CATCHERS: [&str; 2] = ["9panicking12catch_unwind7cleanup", "9panicking3try7cleanup"];
/// A `longjmp` comes back to the instruction after a call of one of these.
const JUMP_TARGETS: [&str; 5] = ["setjmp", "_setjmp", "__setjmp", "sigsetjmp", "__sigsetjmp"];

/// The places in a program's files, each with the identity that a call made there has. Any call with
/// that identity, or a deeper one, is over.
pub(crate) fn landings(binary: &'static Binary, targets: &Targets) -> Vec<(Spot, Expr)> {
    let mut files = targets.linked_with(binary);
    if let Some(program) = targets.process.program()
        && let Ok(target) = targets.select(program.to_str(), None)
        && let of_program = targets.linked_with(target.main())
        && of_program.iter().any(|file| std::ptr::eq(*file, binary))
    {
        files.extend(of_program);
    }
    files.push(binary);
    let mut seen = FxHashSet::default();
    files.retain(|file| seen.insert(std::ptr::from_ref(*file)));

    let (arch, mut places) = (binary.arch(), Vec::new());
    for file in &files {
        let symbols = file.symbols();
        let named = |names: &[&str]| Vec::from_iter(names.iter().flat_map(|it| symbols.named(it)));
        let of_rust =
            symbols.iter().filter(|it| RUST_CATCHERS.iter().any(|end| it.name.contains(end)));
        for catcher in named(&CATCHERS).into_iter().chain(of_rust).filter(Symbol::is_function) {
            places.push((*file, catcher.address, arch.call_without_frame()));
        }
        for target in named(&JUMP_TARGETS).into_iter().filter(Symbol::is_function) {
            let calls = calls_of(file, target, &files).into_iter();
            places.extend(calls.map(|(file, call)| (file, call.end(), arch.call_from_here())));
        }
    }
    let mut seen = FxHashSet::default();
    places.retain(|(file, address, _)| {
        seen.insert((std::ptr::from_ref(*file), *address)) && Placement::of(file, *address).is_ok()
    });
    let spot = |(file, address, call)| {
        (Spot::hidden(SiteKind::Address, CodeSpot::at(file, address)), call)
    };
    places.into_iter().map(spot).collect()
}

/// A shared C library's own calls are left out. They catch only what ends a thread or a `dlopen`, and
/// finding them would mean decoding all of it.
fn calls_of(
    owner: &'static Binary,
    function: Symbol,
    files: &[&'static Binary],
) -> Vec<(&'static Binary, Instruction)> {
    let names = owner.dynamic_symbols().names_of(function.address);
    if names.is_empty() {
        let calls = Callers::of(owner, function.address, &[]).calls;
        return calls.iter().map(|it| (it.binary, it.call)).collect();
    }
    let mut calls = Vec::new();
    let others = files.iter().filter(|file| !std::ptr::eq(**file, owner));
    for file in others.filter(|file| file.dynamic_symbols().has_any(names)) {
        for user in file.users_through_got(names, owner, function.address) {
            let stub = user.address.saturating_sub(STUB_PREFIX)..user.end();
            let of_stub = file.users_in(stub).filter(|_| file.is_stub(user.address));
            calls.extend(of_stub.chain([user]).filter(Instruction::is_call).map(|it| (*file, it)));
        }
    }
    calls
}
