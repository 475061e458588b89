//! Reading and comparing strings.

use probe_binary::debuginfo::location::{Location, words};
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{BinaryOp, BufferRange, Expr, LocalId, Stmt, Width, Word};
use probe_host::error::{Error, Result, with_article};

use super::copying::copy_into;
use super::{Form, Lowerer, Operand};

/// The characters of a string, and how many there are at most if it is an array.
pub(super) fn characters(text: &Operand) -> Result<(Location, Option<u64>)> {
    match text.ty.kind() {
        _ if matches!(text.form, Form::Counted) => {
            Ok((text.location.clone(), text.ty.size().map(|size| size - 8)))
        }
        // A struct's last array may be declared empty and go on past its end.
        Kind::Array { len, .. } => Ok((text.location.clone(), len.filter(|len| *len > 0))),
        _ => Ok((text.dereference()?.location, None)),
    }
}

pub(super) fn literal(text: &Operand) -> Option<Vec<u8>> {
    let Ok((Location::Constant(bytes), _)) = characters(text) else { return None };
    bytes.split(|byte| *byte == 0).next().map(<[u8]>::to_vec)
}

pub(super) fn require_string(text: &Operand) -> Result<()> {
    if text.is_string() {
        Ok(())
    } else {
        Err(Error::request(format!("{} is no string", with_article(&text.ty)))
            .hint("cast a pointer to `char *`"))
    }
}

/// The room to hold a string, or so much of it that it shows whether it is longer than `max`.
pub(super) fn string_room(text: &Operand, max: u32) -> Result<u32> {
    Ok(characters(text)?.1.map_or(max + 1, |len| len.min(u64::from(max) + 1) as u32) + 1)
}

/// Copies a string with a NUL after it, cut to fit.
pub(super) fn string_into(
    text: &Operand,
    to: BufferRange,
    length: Option<LocalId>,
) -> Result<Vec<Stmt>> {
    let (location, len) = characters(text)?;
    let to = to.part(0, len.map_or(to.len, |len| len.saturating_add(1).min(to.len.into()) as u32));
    let content = to.part(0, to.len - 1);
    let mut body = match location {
        Location::Memory(space, address) => {
            return Ok(vec![Stmt::ReadString { to, space, address, length }]);
        }
        Location::Constant(_) => vec![Stmt::Fill(
            to,
            literal(text).unwrap_or_default().into_iter().take(content.len as usize).collect(),
        )],
        other => {
            [copy_into(&other, content), vec![to.poke(content.len, Width::W8, Expr::Const(0))]]
                .concat()
        }
    };
    if let (Some(length), Some((_, whole, _))) = (length, text.counted_parts()) {
        body.push(length.set(whole.capped_at(u64::from(content.len))));
    } else if let Some(length) = length {
        let first_nul = (0..content.len).rev().map(|at| {
            Stmt::when(
                to.peek(at, Width::W8).is_zero(),
                vec![Stmt::Set(length, Expr::Const(at.into()))],
            )
        });
        body.push(Stmt::Set(length, Expr::Const(content.len.into())));
        body.extend(first_nul);
    }
    Ok(body)
}

/// Whether the bytes at a place are these.
pub(super) fn bytes_are(bytes: &[u8], read: impl Fn(u32, Width) -> Expr) -> Expr {
    let constant = Location::Constant(bytes.into());
    let difference = words(bytes.len() as u32).fold(Expr::Const(0), |so_far, (at, width)| {
        let wanted = constant.bits(u64::from(at) * 8, width.bits());
        so_far.binary(BinaryOp::Or, read(at, width).binary(BinaryOp::Xor, wanted))
    });
    difference.is_zero()
}

impl Lowerer<'_> {
    /// Clears what `string_into` has copied from beyond the NUL, if it may have.
    pub(super) fn clear_tail(&mut self, text: &Operand, copy: BufferRange) -> Vec<Stmt> {
        match characters(text).map(|(location, ..)| location) {
            Err(_) | Ok(Location::Memory(..) | Location::Constant(_) | Location::Absent(_)) => {
                vec![]
            }
            Ok(Location::Buffer(_, fill)) if matches!(fill[..], [Stmt::Comm(_)]) => vec![],
            _ => self.zeros_after_end(copy).into(),
        }
    }

    /// The string's present content, as an array. A literal or a counted string needs no copy.
    pub(super) fn string_copy(&mut self, text: &Operand) -> Result<Operand> {
        if literal(text).is_some() || text.counted_length().is_some() {
            return Ok(text.clone());
        }
        let room = self.builder.buffer(string_room(text, self.around.limits.max_string)?);
        // The copy may become a key, in which the bytes after the NUL count too.
        let fill = [vec![Stmt::Clear(room.buffer)], string_into(text, room, None)?].concat();
        let location =
            text.location.absence().map_or(Location::Buffer(room, fill), Location::Absent);
        Ok(Operand::new(Type::char().array(Some(room.len.into())), location, text.space))
    }

    pub(super) fn texts_equal(&mut self, a: &Operand, b: &Operand) -> Result<Expr> {
        match (&a.form, &b.form, literal(b).map(|text| String::from_utf8_lossy(&text).into_owned()))
        {
            (Form::Caller, _, Some(name)) => self.is_called_by(a, &name),
            (_, Form::Caller, _) if literal(a).is_some() => self.texts_equal(b, a),
            (Form::Caller, ..) | (_, Form::Caller, _) => {
                Err(Error::request("this can only be compared with a string in quotes"))
            }
            _ if literal(a).is_some() => self.strings_agree(b, a, true),
            _ => self.strings_agree(a, b, true),
        }
    }

    /// Whether `text` starts with `start`, or with `wholly`, is equal to it.
    pub(super) fn strings_agree(
        &mut self,
        text: &Operand,
        start: &Operand,
        wholly: bool,
    ) -> Result<Expr> {
        require_string(text).and(require_string(start))?;
        if let (Some((room, length, fill)), Location::Constant(wanted)) =
            (text.counted_parts(), &start.location)
        {
            let wanted = wanted.strip_suffix(&[0]).unwrap_or(wanted);
            let (size, kept) = (wanted.len() as u64, self.around.limits.max_string as usize + 1);
            let fits = if wholly { length.equals(size) } else { size.at_most(length) };
            let agree = fits
                & bytes_are(&wanted[..wanted.len().min(kept)], |at, width| room.peek(at, width));
            let if_so =
                if wanted.len() > kept { Expr::Absent(Status::Truncated) } else { 1.into() };
            return Ok(agree.select(if_so, 0.into()).after(fill));
        }
        if let Some(mut wanted) = literal(start) {
            wanted.extend(wholly.then_some(0));
            if let Some(known) = literal(text) {
                return Ok(Expr::Const([&known[..], &[0]].concat().starts_with(&wanted).into()));
            }
            // A copy was cut when it was made, so it can differ from a longer text but never match it.
            let kept = self.around.limits.max_string as usize + 1;
            let is_copy = matches!(characters(text)?, (Location::Buffer(..), Some(len)) if (kept..=kept + 1).contains(&(len as usize)));
            let needs_cut_part = is_copy && wanted.len() > kept;
            if needs_cut_part {
                wanted.truncate(kept);
            }
            let room = self.builder.buffer(wanted.len() as u32 + 1);
            let mut agree = bytes_are(&wanted, |at, width| room.peek(at, width));
            if needs_cut_part {
                agree = agree.select(Expr::Absent(Status::Truncated), Expr::Const(0));
            }
            return Ok(agree.after(string_into(text, room, None)?));
        }
        let max = self.around.limits.max_string;
        let (a, b) = (self.builder.buffer(max + 2), self.builder.buffer(max + 2));
        let (at, verdict) = (self.builder.local(), self.builder.local());
        let byte = |range: BufferRange| Expr::Peek(range.indexed(0, Expr::Local(at)), Width::W8);
        let decide = |value| vec![Stmt::Set(verdict, value), Stmt::Break];
        // A library's string ends at its length, and not at a NUL.
        let [a_length, b_length] =
            [text, start].map(|it| it.counted_parts().map(|_| self.builder.local()));
        let has_ended = |range, length: Option<LocalId>| {
            length.map_or(byte(range).is_zero(), |it| it.equals(at))
        };
        let differs = byte(a).differs_from(byte(b));
        let step = vec![
            Stmt::when(
                has_ended(b, b_length),
                decide(if wholly { has_ended(a, a_length) } else { Expr::Const(1) }),
            ),
            Stmt::when(
                if a_length.or(b_length).is_some() {
                    differs | has_ended(a, a_length)
                } else {
                    differs
                },
                decide(Expr::Const(0)),
            ),
        ];
        const UNDECIDED: u64 = 2;
        let mut body = [string_into(text, a, a_length)?, string_into(start, b, b_length)?].concat();
        body.push(Stmt::Set(verdict, Expr::Const(UNDECIDED)));
        body.push(Stmt::Loop {
            counter: at,
            count: Expr::Const((max + 1).into()),
            limit: max + 1,
            is_elastic: false,
            body: step,
        });
        Ok(Expr::Local(verdict)
            .with_const(BinaryOp::Eq, UNDECIDED)
            .select(Expr::Absent(Status::Truncated), Expr::Local(verdict))
            .after(body))
    }

    pub(super) fn string_length(&mut self, text: &Operand) -> Result<Expr> {
        if let Some(length) = text.counted_length() {
            return Ok(length);
        }
        require_string(text)?;
        if let Some(known) = literal(text) {
            return Ok(Expr::Const(known.len() as u64));
        }
        // No path is longer; the length itself takes no room in the record.
        let max = self.around.limits.max_string.max(4095);
        let (room, length) = (self.builder.buffer(string_room(text, max)?), self.builder.local());
        let is_cut = Expr::Local(length).with_const(BinaryOp::Gt { signed: false }, max.into());
        Ok(is_cut.select(Expr::Absent(Status::Truncated), Expr::Local(length)).after(string_into(
            text,
            room,
            Some(length),
        )?))
    }
}
