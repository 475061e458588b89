//! Finds the address and the type of the object that `watch:EXPR` names.

use std::rc::Rc;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::location::Location;
use probe_binary::types::{Kind, Type};
use probe_common::arch::is_kernel_address;
use probe_common::plan::{
    Anchor, BinaryOp, Context, Expr, Node, PlanBuilder, Stmt, UnaryOp, Watchpoint, Width,
};
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
use probe_host::sys::maps;

use crate::lang::ast::Conversion;
use crate::lang::lexer::is_word;
use crate::places::{Source, Spot, Target, Watched, WatchedAddress, start_of_code};
use crate::values::{Form, Limits, Lowerer, Surroundings};

/// An address, with the file that it belongs to.
type Located = (&'static Binary, WatchedAddress);

pub(super) fn resolve(probe: &str, object: &str, target: &Target<'_>) -> Result<Vec<Spot>> {
    let arch = target.main().arch();
    if !arch.traps_after_write() {
        return Err(Error::request(format!(
            "`watch:` can't see a new value on {arch}, whose watchpoints trap before the write"
        ))
        .hint("probe the lines that write it"));
    }
    let mut found = find(object, target.main(), None, target);
    // The kernel's own error says the most, unless one of its modules has the name.
    for module in target.binaries().into_iter().skip(1).filter(|it| has_symbol(it, object)) {
        found = found.or_else(|_| find(object, module, None, target));
    }
    let copies = copies_in_programs(object, target);
    let all = match found {
        // The other processes of COMMAND use the library's own.
        Ok(own) if copies.is_empty() || target.all.process.id().is_none() => {
            copies.into_iter().chain([own]).collect()
        }
        Err(error) if copies.is_empty() => return Err(error.at(0..object.len()).within(object)),
        _ => copies,
    };
    Ok(all.into_iter().map(|watched| spot(probe, watched)).collect())
}

/// A program that uses a library's variable may have a copy of it (a copy relocation), and then the
/// library uses that too.
fn copies_in_programs(object: &str, target: &Target<'_>) -> Vec<Watched> {
    let is_program = |binary: &Binary| binary.image.is_some_and(|image| image.is_program());
    if !target.main().is_user() || is_program(target.main()) {
        return Vec::new();
    }
    let files = target.all.process.files().iter().filter_map(|file| target.all.open(file).ok());
    let copy_in = |program| {
        let found = find(object, target.main(), Some(program), target).ok();
        found.filter(|it| std::ptr::eq(it.binary, program))
    };
    files.filter(|file| is_program(file)).filter_map(copy_in).collect()
}

fn has_symbol(binary: &'static Binary, object: &str) -> bool {
    let mut words = object.split(|c| !is_word(c));
    words.any(|word| !word.is_empty() && !binary.symbols().named(word).is_empty())
}

fn spot(probe: &str, watched: Watched) -> Spot {
    let source = Source::Watch(Rc::new(watched));
    Spot { probe: probe.to_owned(), label: None, kind: SiteKind::Watch, source, code: None }
}

/// With a `program`, the library's variables are taken as that program sees them.
fn find(
    object: &str,
    binary: &'static Binary,
    program: Option<&'static Binary>,
    target: &Target<'_>,
) -> Result<Watched> {
    // The expression is lowered as at a hit on the file's address 0, which has no values of its own.
    let origin = Watched { binary, address: WatchedAddress::Linked(0), ty: Type::void(), size: 0 };
    let load_bias = origin.load_bias();
    let (origin, mut plan) = (spot("", origin), PlanBuilder::default());
    let around = Surroundings::of_attach(target.all, Limits::default());
    let mut lowerer = Lowerer::new(around, &origin, &mut plan);
    let argument = lowerer.parse(object)?;
    let operand = lowerer.lower(&argument.expr).map_err(|error| target.explain_miss(error))?;
    let (address, ty) = match (operand.location, &operand.form) {
        (_, Form::Narrow(_)) => {
            return Err(Error::request("a bit-field shares its bytes with its neighbours")
                .hint("watch the struct that holds it, with `--if 'old.FIELD != new.FIELD'`"));
        }
        (Location::Memory(_, address), _) => (address, operand.ty),
        // A bare address stands for as many bytes as one debug register can cover there.
        (Location::Word(Expr::Const(address)), _) if object.trim_start().starts_with("0x") => {
            (Expr::Const(address), Type::integer(8 << address.trailing_zeros().min(3), false))
        }
        (Location::Absent(status), _) => {
            return Err(Error::request(format!("this has no address to watch: it is {status}")));
        }
        _ => {
            return Err(Error::request("this is a value, and no object in memory")
                .hint("name a variable, a member or an element, or write `*(TYPE *)0xADDRESS`"));
        }
    };
    let ty = watched_type(ty, argument.conversion)?;
    let anchors = plan.finish().anchors;
    let (binary, address) =
        Folder { target, binary, program, load_bias, anchors }.object_at(&address)?;
    let size = size_within_registers(&ty, binary, &address)?;
    Ok(Watched { binary, address, ty, size })
}

fn watched_type(own: Type, conversion: Option<Conversion>) -> Result<Type> {
    Ok(match (conversion, own.kind()) {
        (Some(Conversion::Integer { bits, signed }), _) => Type::integer(bits, signed),
        (Some(Conversion::Hex { bits }), _) => Type::integer(bits, false),
        (Some(_), _) => {
            return Err(Error::request("only an integer type can say how much to watch")
                .hint("give other conversions to the values, as in `new:bytes`"));
        }
        // Without debug info, a symbol has only its size.
        (None, Kind::Opaque { size: Some(size @ 1..), .. }) => match Width::from_bytes(*size) {
            Some(width) => Type::integer(width.bits(), false),
            None => Type::integer(8, false).array(Some(*size)),
        },
        (None, Kind::Function(_)) => {
            return Err(Error::request("this is a function, and nothing writes to code")
                .hint("leave out `watch:` to probe it"));
        }
        (None, _) => own,
    })
}

fn size_within_registers(ty: &Type, binary: &Binary, address: &WatchedAddress) -> Result<u32> {
    let size = ty.size().filter(|size| *size > 0).ok_or_else(|| {
        Error::request("the size of this is not known").hint("add a type, as in `watch:NAME:u32`")
    })?;
    let arch = binary.arch();
    let fits = |size: &u32| {
        *size <= Watchpoint::MAX_SIZE
            && arch.watched_pieces(address.offset(), *size).len() <= arch.debug_registers()
    };
    u32::try_from(size).ok().filter(fits).ok_or_else(|| {
        Error::request(format!(
            "these {size} bytes don't fit in the CPU's {} debug registers, which cover up to 8 aligned bytes each",
            arch.debug_registers()
        ))
        .hint("watch a member or an element")
    })
}

/// Works out an address once, before the run.
struct Folder<'a> {
    target: &'a Target<'a>,
    binary: &'static Binary,
    program: Option<&'static Binary>,
    load_bias: Expr,
    anchors: Vec<Anchor>,
}

impl Folder<'_> {
    fn object_at(&self, address: &Expr) -> Result<Located> {
        let uses = |wanted| {
            let is_it =
                |node: Node<'_>| matches!(node, Node::Expr(Expr::Context(it)) if *it == wanted);
            Node::Stmt(&Stmt::Check(address.clone())).any(is_it)
        };
        if uses(Context::ThreadPointer) || uses(Context::Cpu) {
            return Err(Error::request("each thread or CPU has this variable at another address")
                .hint("watch one of them by its address, as in `watch:*(int *)0xADDRESS`"));
        }
        let (binary, address) = self.fold(address)?;
        let WatchedAddress::Absolute(number) = address else { return Ok((binary, address)) };
        match (binary.is_user(), is_kernel_address(number)) {
            (true, true) => {
                Err(Error::request("this address is the kernel's").hint("leave out -x"))
            }
            (false, false) if number == 0 => Err(Error::system("the kernel hides its addresses")
                .hint(probe_host::sys::rights::how_to_see_addresses())),
            (false, false) => {
                Err(Error::request("this address is not the kernel's")
                    .hint("name the program with -x"))
            }
            (true, _) if binary.image.is_some_and(|it| it.section_at(number).is_some()) => {
                Ok((binary, WatchedAddress::Linked(number)))
            }
            _ => Ok((binary, address)),
        }
    }

    fn fold(&self, expr: &Expr) -> Result<Located> {
        use WatchedAddress::{Absolute, Anchored, Linked};
        let absolute = |number: Result<u64, _>| match number {
            Ok(number) => Ok((self.binary, Absolute(number))),
            Err(status) => Err(Error::request(format!("the address of this is {status} now"))),
        };
        match expr {
            _ if *expr == self.load_bias => Ok((self.binary, Linked(0))),
            Expr::Const(number) => absolute(Ok(*number)),
            Expr::Anchor(id) => {
                let anchor = self.anchors[id.index()].clone();
                let binary = match anchor {
                    Anchor::Symbol(_) => self.target.all.kernel()?.vmlinux,
                    Anchor::Section { .. } => self.binary,
                };
                Ok((binary, Anchored(anchor, 0)))
            }
            Expr::Load { width, address, .. } => self.load(*width, self.fold(address)?),
            Expr::Unary(op, inner) => match (op, self.fold(inner)?) {
                (_, (_, Absolute(number))) => absolute(op.apply(number)),
                (UnaryOp::NonNull, relative) => Ok(relative),
                _ => Err(not_fixed()),
            },
            Expr::Binary(op, left, right) => match (op, self.fold(left)?, self.fold(right)?.1) {
                (_, (_, Absolute(a)), Absolute(b)) => absolute(op.apply(a, b)),
                (BinaryOp::Add, (binary, Linked(a)), Absolute(b)) => {
                    Ok((binary, Linked(a.wrapping_add(b))))
                }
                (BinaryOp::Add, (binary, Anchored(anchor, a)), Absolute(b)) => {
                    Ok((binary, Anchored(anchor, a.wrapping_add(b))))
                }
                _ => Err(not_fixed()),
            },
            _ => Err(not_fixed()),
        }
    }

    /// Follows a pointer: a GOT entry by the files, and any other in the `-p` process.
    fn load(&self, width: Width, (binary, address): Located) -> Result<Located> {
        if let WatchedAddress::Linked(entry) = address
            && let Some(definition) = self.definition(binary, entry)
        {
            return Ok(definition);
        }
        let pid = self.target.all.process.id().filter(|_| binary.is_user()).ok_or_else(|| {
            Error::request(
                "this lies behind a pointer, which bprobe can follow only in a program given with -p",
            )
            .hint("watch the pointer to learn the address, and then `watch:*(TYPE *)0xADDRESS`")
        })?;
        let mut at = address.offset();
        if matches!(address, WatchedAddress::Linked(_)) {
            let (linked, code) = start_of_code(binary)?;
            let loaded = maps::executable(pid).iter().find_map(|it| it.address_of(&code));
            let unloaded =
                || Error::request(format!("process {pid} has not loaded {}", binary.name));
            at = at.wrapping_add(loaded.ok_or_else(unloaded)?.wrapping_sub(linked));
        }
        let bytes = maps::read_memory(pid, at, width.bytes() as usize).map_err(|cause| {
            Error::request(format!("can't read the pointer at {at:#x} in process {pid}: {cause}"))
        })?;
        let number = bytes.iter().rfold(0, |high, byte| high << 8 | u64::from(*byte));
        Ok((binary, WatchedAddress::Absolute(number)))
    }

    /// The variable that a library's GOT entry leads to.
    fn definition(&self, library: &'static Binary, entry: u64) -> Option<Located> {
        let binding = library.image.filter(|image| image.is_in_got(entry))?.binding_of(entry);
        let copy = self.program.and_then(|program| {
            Some((program, *program.dynamic_symbols().addresses_of(binding.name?).first()?))
        });
        let (binary, address) = copy.or(Some(library).zip(binding.address))?;
        Some((binary, WatchedAddress::Linked(address)))
    }
}

fn not_fixed() -> Error {
    Error::request("a watchpoint needs one fixed address, and this one depends on the hit")
        .hint("name a global, or write `*(TYPE *)0xADDRESS`")
}
