//! The messages of the errors of Go's standard library, put together as their `Error` methods do.

use probe_binary::debuginfo::dwarf::{Global, RuntimeType};
use probe_binary::types::Type;
use probe_common::Status;
use probe_common::plan::{Expr, LocalId, Space, Stmt, Width, Word};

use super::paths::{find, load_word};
use super::{Interface, Operand};
use crate::values::Lowerer;

enum Piece {
    /// A member that is a string, and up to 8 bytes of text after it.
    String(&'static str, &'static str),
    /// A message that is the same for all errors of the type.
    Fixed(&'static str),
    /// The number's entry in the table `syscall.errors`.
    Errno,
    /// A member that is another error.
    Cause(&'static str),
}

use Piece::{Cause, Errno, Fixed, String};

static MESSAGES: [(&str, &[Piece]); 11] = [
    ("*errors.errorString", &[String("s", "")]),
    ("*fmt.wrapError", &[String("msg", "")]),
    ("*fmt.wrapErrors", &[String("msg", "")]),
    ("syscall.Errno", &[Errno]),
    ("*io/fs.PathError", &[String("Op", " "), String("Path", ": "), Cause("Err")]),
    ("*os.SyscallError", &[String("Syscall", ": "), Cause("Err")]),
    ("*os.LinkError", &[String("Op", " "), String("Old", " "), String("New", ": "), Cause("Err")]),
    ("context.deadlineExceededError", &[Fixed("context deadline exceeded")]),
    ("*internal/poll.DeadlineExceededError", &[Fixed("i/o timeout")]),
    ("*net.timeoutError", &[Fixed("i/o timeout")]),
    ("internal/poll.errNetClosing", &[Fixed("use of closed network connection")]),
];

/// Enough for three errors within one another.
const MAX_PIECES: u32 = 12;

/// The state of the loop, which handles one piece in each turn.
#[derive(Clone, Copy)]
struct Writer {
    descriptor: LocalId,
    data: LocalId,
    piece: LocalId,
    /// The address of the string to append, or 0.
    string: LocalId,
    /// The bytes that follow it, and their number.
    separator: [LocalId; 2],
}

impl Lowerer<'_> {
    fn known_errors(
        &self,
    ) -> impl Iterator<Item = (&'static RuntimeType, &'static [Piece])> + use<> {
        let types = self.go_types();
        MESSAGES
            .iter()
            .filter_map(|(name, pieces)| Some((types.iter().find(|it| it.name == *name)?, *pieces)))
    }

    /// Whether the type is one of the errors whose message is known.
    pub(in crate::values) fn is_known_error(&mut self, descriptor: &Expr) -> Expr {
        let linked = descriptor - self.load_bias();
        let known = self.known_errors();
        self.builder.with(linked, |_, linked| {
            known.fold(0.into(), |any: Expr, (it, _)| any | (&linked).equals(it.addresses.start))
        })
    }

    /// The message, which is `unsupported` if it needs that of an error that isn't known.
    pub(in crate::values) fn error_text(
        &mut self,
        error: &Interface,
        descriptor: &Expr,
    ) -> Operand {
        let [turn, bias, length, size, own, data, piece, string, text, count, is_last] =
            self.builder.locals();
        let writer = Writer { descriptor: own, data, piece, string, separator: [text, count] };
        let max = self.around.limits.max_string;
        // Each piece is pasted whole, so the draft has room for one past the message's end.
        let (draft, part) = (self.builder.buffer(2 * max + 48), self.builder.buffer(max + 40));
        let end = || draft.indexed(0, length.capped_at(u64::from(max) + 1));
        let mut choice = vec![Stmt::fail(Status::Unsupported)];
        for (known, pieces) in self.known_errors() {
            let mut steps = Vec::new();
            for (at, piece) in (0..).zip(pieces) {
                let own = match piece {
                    Fixed(text) => Some(vec![
                        Stmt::Fill(part, text.as_bytes().into()),
                        size.set(text.len() as u64),
                    ]),
                    _ => self.piece(piece, &known.ty(), error, writer),
                };
                let mut own = own.unwrap_or(vec![Stmt::fail(Status::Unsupported)]);
                own.push(is_last.set(u64::from(at + 1 == pieces.len() as u64)));
                steps.push(Stmt::when(writer.piece.equals(at), own));
            }
            choice = vec![Stmt::If {
                condition: (own - bias).equals(known.addresses.start),
                then: steps,
                otherwise: choice,
            }];
        }
        let read = Stmt::Read {
            to: part.part(0, max + 1),
            space: Space::User,
            address: load_word(Space::User, string.into()),
            length: Some(size.into()),
        };
        let mut body = vec![Stmt::Clear(part.buffer)];
        body.extend([string, size, text, count].map(|local| local.set(0)));
        body.extend(choice);
        body.extend([
            Stmt::when(
                string.into(),
                vec![
                    size.set(load_word(Space::User, string + 8)),
                    Stmt::when(size.into(), vec![read]),
                ],
            ),
            Stmt::Paste { to: end(), from: part },
            length.set(length + size),
            Stmt::Poke(end(), Width::W64, text.into()),
            length.set(length + count),
            piece.set(piece + 1),
            Stmt::when(is_last.into(), vec![Stmt::Break]),
        ]);
        let mut steps =
            vec![own.set(descriptor), data.set(&error.data), bias.set(self.load_bias())];
        steps.extend([piece, length, is_last].map(|local| local.set(0)));
        steps.extend([
            Stmt::Clear(draft.buffer),
            Stmt::Loop {
                counter: turn,
                count: u64::from(MAX_PIECES).into(),
                limit: MAX_PIECES,
                is_elastic: true,
                body,
            },
            Stmt::require(is_last.into(), Status::Truncated),
        ]);
        self.new_counted(Space::User, |_, room, total| {
            steps.extend([
                Stmt::Copy { to: room, from: draft.part(0, room.len) },
                total.poke(0, Width::W64, length.into()),
            ]);
            steps
        })
    }

    /// The steps that find one piece of an error of that type.
    fn piece(
        &mut self,
        piece: &Piece,
        ty: &Type,
        error: &Interface,
        writer: Writer,
    ) -> Option<Vec<Stmt>> {
        let Writer { descriptor, data, string, separator: [text, count], .. } = writer;
        let member = |name| {
            let pointer = Operand::computed(ty.clone(), data.into(), Space::User);
            Some(data + find(pointer.element_type()?, name)?.bit_offset / 8)
        };
        Some(match piece {
            String(name, after) => {
                let bytes = after.bytes().rev().fold(0, |word, byte| word << 8 | u64::from(byte));
                vec![string.set(member(name)?), text.set(bytes), count.set(after.len() as u64)]
            }
            Cause(name) => {
                let itab = load_word(Space::User, member(name)?);
                vec![
                    descriptor.set(load_word(Space::User, itab + error.in_itab?)),
                    data.set(load_word(Space::User, member(name)? + 8)),
                    writer.piece.set(0),
                    Stmt::Continue,
                ]
            }
            Errno => {
                let table = self
                    .code()?
                    .binary
                    .dwarf()?
                    .globals(Global::Variable, "syscall.errors")
                    .next()?;
                vec![
                    string.set(load_word(Space::User, data.into())),
                    Stmt::require(string.below(table.type_of().size()? / 16), Status::Unsupported),
                    string.set(self.address_of_symbol("syscall.errors") + string * 16),
                    // Go spells a number that has no entry in another way.
                    Stmt::require(load_word(Space::User, string + 8), Status::Unsupported),
                ]
            }
            Fixed(_) => return None,
        })
    }
}
