//! `per_cpu()` and its kin.
//!
//! Elsewhere, a per-CPU variable stands for the running CPU's copy. In the first argument of these
//! it stands for its offset, as it does in the kernel's source.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Kind;
use probe_common::Status;
use probe_common::plan::{Context, Expr, Space, Word};
use probe_host::error::{Doing, Error, Result};
use probe_host::sys::cpus;

use crate::lang::ast;
use crate::values::{FrontEnd, Lowerer, Operand, Ty, Value};

/// What the name of a per-CPU variable stands for.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::values) enum PerCpuNames {
    OwnCopies,
    /// `any` says that one has been named.
    Offsets {
        any: bool,
    },
}

/// `None` if this is no call of one of them.
pub(in crate::values) fn per_cpu_call<'a>(
    front: &mut impl FrontEnd<'a>,
    name: &str,
    arguments: &[ast::Expr],
) -> Result<Option<Value>> {
    let (first, cpu) = match (name, arguments) {
        ("per_cpu" | "per_cpu_ptr" | "percpu_kaddr", [first, cpu]) => {
            (first, front.integer(cpu)?.1)
        }
        ("this_cpu_ptr" | "percpu_kaddr", [first]) => (first, Expr::Context(Context::Cpu)),
        _ => return Ok(None),
    };
    if name == "percpu_kaddr" {
        let variable = front.call_argument(first)?.literal(front.lowerer())?;
        return front.lowerer().per_cpu_symbol(&variable, cpu).map(Some);
    }
    let outer = front.lowerer().begin_offsets();
    let place = front.place(first);
    let lowerer = front.lowerer();
    let names_offset = lowerer.end_offsets(outer);
    let operand = lowerer.operand(place?)?;
    let pointer = match (name, &operand.location) {
        ("per_cpu", Location::Memory(space, _)) if names_offset || *space == Space::PerCpu => {
            operand.address()?
        }
        ("per_cpu", _) => {
            let error = Error::request("this is not known to be a per-CPU variable")
                .hint("for a `__percpu` pointer, write `*per_cpu_ptr(p, cpu)`");
            return Err(first.mark.blame(error));
        }
        _ => operand,
    };
    let target = pointer.dereference().map_err(|error| first.mark.blame(error))?.ty;
    let address = lowerer.on_cpu(pointer.number()?.value, cpu, Expr::Absent(Status::Undefined))?;
    Ok(Some(Value::Object(match name {
        "per_cpu" => Operand::new(target, Location::memory(Space::Kernel, address), Space::Kernel),
        _ => Operand::computed(target.pointer(), address, Space::Kernel),
    })))
}

impl Lowerer<'_> {
    /// From here on, a per-CPU variable stands for its offset.
    fn begin_offsets(&mut self) -> PerCpuNames {
        std::mem::replace(&mut self.per_cpu_names, PerCpuNames::Offsets { any: false })
    }

    /// Goes back to the outer meaning, and says whether such a variable was named meanwhile.
    fn end_offsets(&mut self, outer: PerCpuNames) -> bool {
        std::mem::replace(&mut self.per_cpu_names, outer) == PerCpuNames::Offsets { any: true }
    }

    /// Where one CPU has what is at a per-CPU offset. `otherwise` is for a CPU that can't exist.
    fn on_cpu(&mut self, offset: Expr, cpu: Expr, otherwise: Expr) -> Result<Expr> {
        let (cpus, mut steps) = (cpus::possible().doing(|| "count the CPUs")? as u64, Vec::new());
        let cpu = self.builder.keep(cpu, &mut steps);
        Ok((&cpu)
            .below(cpus)
            .select(offset + self.per_cpu_base(cpu.clone()), otherwise)
            .after(steps))
    }

    /// `percpu_kaddr()`, which as in bpftrace is null for a CPU that doesn't exist.
    fn per_cpu_symbol(&mut self, name: &str, cpu: Expr) -> Result<Value> {
        let kernel = self.around.targets.kernel()?.vmlinux;
        let outer = self.begin_offsets();
        let variable = self.name_in_binary(kernel, name);
        let is_per_cpu = self.end_offsets(outer);
        let variable = variable?.filter(|_| is_per_cpu).ok_or_else(|| {
            Error::request(format!("the kernel has no per-CPU variable `{name}`"))
                .hint("kaddr() gives the address of any other symbol")
        })?;
        let address = self.on_cpu(variable.address()?.number()?.value, cpu, Expr::Const(0))?;
        Ok(match variable.ty.kind() {
            Kind::Opaque { .. } => Value::Word(Ty::U64, address),
            _ => Value::Word(Ty::Pointer(variable.ty, Space::Kernel), address),
        })
    }
}
