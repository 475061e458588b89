//! Where each part of a handler's record comes from, as far as one fetch argument can say it.

use std::collections::HashMap;
use std::rc::Rc;

use probe_common::arch::Register;
use probe_common::plan::{
    BinaryOp, BufferId, BufferRange, Expr, LayoutId, LocalId, Node, Plan, Site, Space, Stmt,
    UnaryOp, Width,
};
use probe_common::record::Header;

use crate::tracefs::address::{Address, Base};

/// Why there is no such argument.
pub(super) type Cause = &'static str;

pub(super) const COMPUTED: Cause =
    "it is not a register, or memory behind fixed offsets and pointers";
const FROM_ENTRY: Cause = "it is computed, or kept from the function's entry";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Register(Register),
    Memory(Address),
    Constant(u64),
}

/// `count` bits, `shift` bits into their holder, that make a word with or without their sign.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) holder: Holder,
    pub(super) shift: u32,
    pub(super) count: u32,
    pub(super) signed: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Origin {
    Bits(Part),
    Text(Space, Address),
    Comm,
}

#[derive(Clone, Debug)]
enum Term {
    /// All 64 bits, which may serve as an address.
    Word(Address),
    Part(Part),
}

impl Part {
    /// The `count` bits that start `skip` bits into the word that it makes.
    pub(super) fn take(self, skip: u32, count: u32, signed: bool) -> Result<Self, Cause> {
        let left = self.count.checked_sub(skip).filter(|left| *left > 0).ok_or(COMPUTED)?;
        let shift = self.shift + skip;
        match (count <= left, self.signed && !signed) {
            (true, _) => Ok(Self { shift, count, signed, ..self }),
            (false, false) => Ok(Self { shift, count: left, ..self }),
            (false, true) => Err("an argument can't extend a sign"),
        }
    }

    /// Joins the bits that follow it in memory.
    fn followed_by(self, next: &Self, position: u64) -> Result<Self, Cause> {
        let (Holder::Memory(at), Holder::Memory(next_at)) = (&self.holder, &next.holder) else {
            return Err(COMPUTED);
        };
        let end = self.shift + self.count;
        let is_next = at.plus((end / 8).into()) == *next_at && end % 8 == next.shift;
        let count = self.count + next.count;
        let fits = position == u64::from(self.count) && count <= 64 && !self.signed;
        (is_next && fits).then_some(Self { count, signed: next.signed, ..self }).ok_or(COMPUTED)
    }
}

impl Term {
    fn constant(value: u64) -> Self {
        Self::Word(Address::constant(value))
    }

    fn address(self) -> Result<Address, Cause> {
        if let Self::Word(address) = self { Ok(address) } else { Err(COMPUTED) }
    }

    fn part(self) -> Result<Part, Cause> {
        let holder = match self {
            Self::Part(part) => return Ok(part),
            Self::Word(Address { base: Base::Zero, offset }) => {
                Holder::Constant(offset.cast_unsigned())
            }
            Self::Word(Address { base: Base::Register(register), offset: 0 }) => {
                Holder::Register(register)
            }
            Self::Word(Address { base: Base::Word(at), offset: 0 }) => {
                Holder::Memory(Rc::unwrap_or_clone(at))
            }
            Self::Word(_) => return Err(COMPUTED),
        };
        Ok(Part { holder, shift: 0, count: 64, signed: false })
    }

    fn as_constant(&self) -> Option<u64> {
        if let Self::Word(word) = self { word.as_constant() } else { None }
    }

    fn take(self, skip: u32, count: u32, signed: bool) -> Result<Self, Cause> {
        self.part()?.take(skip, count, signed).map(Self::Part)
    }
}

/// The record that one site sends.
pub(super) struct Origins<'a> {
    pub(super) layout: Option<LayoutId>,
    /// The handler passes over some hits, which an event can't.
    pub(super) skips_hits: bool,
    record: BufferId,
    constants: &'a [u64],
    locals: HashMap<LocalId, Result<Term, Cause>>,
    writes: Vec<(BufferRange, Result<Origin, Cause>)>,
}

impl<'a> Origins<'a> {
    /// `None` for a hidden site that sends nothing.
    pub(super) fn of(plan: &'a Plan, site: &'a Site) -> Option<Self> {
        let handler = plan.handler(site.handler);
        let record = handler.body.iter().find_map(|stmt| match stmt {
            Stmt::Emit { record, .. } => Some(*record),
            _ => None,
        })?;
        let mut origins = Self {
            layout: None,
            skips_hits: handler.any(|node| matches!(node, Node::Stmt(Stmt::Return))),
            record,
            constants: &site.constants,
            locals: HashMap::new(),
            writes: Vec::new(),
        };
        for stmt in &handler.body {
            match stmt {
                Stmt::Poke(place, _, Expr::Const(layout))
                    if (place.buffer, place.offset) == (record, Header::LAYOUT) =>
                {
                    origins.layout = Some(LayoutId::new(*layout as usize));
                }
                Stmt::Try { .. } => origins.value(stmt),
                _ => {}
            }
        }
        Some(origins)
    }

    /// What starts at this offset of the record.
    pub(super) fn at(&self, offset: u32) -> Result<Origin, Cause> {
        let holds = |range: &BufferRange| offset.wrapping_sub(range.offset) < range.len;
        let (range, origin) =
            self.writes.iter().rfind(|(range, _)| holds(range)).ok_or(COMPUTED)?;
        match (origin.clone()?, 8 * (offset - range.offset)) {
            (origin, 0) => Ok(origin),
            (Origin::Bits(part), skip) if skip < part.count => Ok(Origin::Bits(Part {
                shift: part.shift + skip,
                count: part.count - skip,
                ..part
            })),
            _ => Err(COMPUTED),
        }
    }

    /// A value that takes a step which no argument can is lost as a whole.
    fn value(&mut self, stmt: &Stmt) {
        let first = self.writes.len();
        if let Err(cause) = self.step(stmt) {
            self.writes[first..].iter_mut().for_each(|(_, origin)| *origin = Err(cause));
        }
    }

    fn step(&mut self, stmt: &Stmt) -> Result<(), Cause> {
        let (range, origin) = match stmt {
            Stmt::Set(local, value) => {
                let term = self.term(value);
                self.locals.insert(*local, term);
                return Ok(());
            }
            Stmt::Check(_) => return Ok(()),
            Stmt::Try { body, .. } => return body.iter().try_for_each(|stmt| self.step(stmt)),
            Stmt::Poke(place, width, value) if place.index.is_none() => (
                BufferRange { buffer: place.buffer, offset: place.offset, len: width.bytes() },
                self.term(value).and_then(Term::part).map(Origin::Bits),
            ),
            Stmt::Read { to, space, address, length: None } => {
                let bytes = |at| Origin::Bits(in_memory(at, 8 * to.len));
                (*to, self.address(*space, address).map(bytes))
            }
            Stmt::ReadString { to, space, address, .. } => {
                (*to, self.address(*space, address).map(|at| Origin::Text(*space, at)))
            }
            Stmt::Comm(to) => (*to, Ok(Origin::Comm)),
            _ => return Err(COMPUTED),
        };
        self.writes.extend((range.buffer == self.record).then_some((range, origin)));
        Ok(())
    }

    fn address(&mut self, space: Space, expr: &Expr) -> Result<Address, Cause> {
        if matches!(space, Space::Record | Space::PerCpu) {
            Err(COMPUTED)
        } else {
            self.term(expr)?.address()
        }
    }

    fn term(&mut self, expr: &Expr) -> Result<Term, Cause> {
        match expr {
            Expr::Const(value) => Ok(Term::constant(*value)),
            Expr::SiteConstant(index) => Ok(Term::constant(self.constants[*index as usize])),
            Expr::Local(local) => self.locals.get(local).cloned().unwrap_or(Err(FROM_ENTRY)),
            Expr::Anchor(anchor) => Ok(Term::Word(Base::Anchor(*anchor).at(0))),
            Expr::Register(register) => Ok(Term::Word(Base::Register(*register).at(0))),
            Expr::Load { space, width, address } => {
                let at = self.address(*space, address)?;
                Ok(match width {
                    Width::W64 => Term::Word(Base::Word(Rc::new(at)).at(0)),
                    _ => Term::Part(in_memory(at, width.bits().into())),
                })
            }
            Expr::Unary(op, value) => {
                let value = self.term(value)?;
                match (*op, value.as_constant()) {
                    (UnaryOp::NonNull | UnaryOp::LikelyBelow(_), _) => Ok(value),
                    (_, Some(known)) => op.apply(known).map(Term::constant).or(Err(COMPUTED)),
                    (UnaryOp::ZeroExtend(bits), _) => value.take(0, bits.into(), false),
                    (UnaryOp::SignExtend(bits), _) => value.take(0, bits.into(), true),
                    _ => Err(COMPUTED),
                }
            }
            Expr::Binary(op, a, b) => self.binary(*op, a, b),
            Expr::Block(body, value) => {
                body.iter().try_for_each(|stmt| self.step(stmt)).or(Err(FROM_ENTRY))?;
                self.term(value)
            }
            Expr::Context(_) => Err(
                "it is no part of the traced code; each event has its time, CPU and task anyway",
            ),
            Expr::Peek(..) => Err(FROM_ENTRY),
            Expr::Absent(_) | Expr::Select { .. } => Err(COMPUTED),
        }
    }

    fn binary(&mut self, op: BinaryOp, a: &Expr, b: &Expr) -> Result<Term, Cause> {
        let a = self.term(a)?;
        // A bit-field that spans an odd number of bytes is read in several loads.
        if let (BinaryOp::Or, Expr::Binary(BinaryOp::Shl, high, position)) = (op, b) {
            let (high, position) = (self.term(high)?.part()?, position.as_const().ok_or(COMPUTED)?);
            return a.part()?.followed_by(&high, position).map(Term::Part);
        }
        match (op, self.term(b)?) {
            (BinaryOp::Shr { signed }, count) => {
                let skip = (count.as_constant().ok_or(COMPUTED)? % 64) as u32;
                a.take(skip, 64 - skip, signed)
            }
            (BinaryOp::And, mask) => match mask.as_constant() {
                Some(mask) if mask.wrapping_add(1).is_power_of_two() && mask != 0 => {
                    a.take(0, mask.count_ones(), false)
                }
                _ => Err(COMPUTED),
            },
            (_, b) => a.address()?.combine(op, &b.address()?).map(Term::Word).ok_or(COMPUTED),
        }
    }
}

fn in_memory(at: Address, count: u32) -> Part {
    Part { holder: Holder::Memory(at), shift: 0, count, signed: false }
}
