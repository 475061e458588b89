//! The types of the standard libraries of C++, Rust and Go, as what they hold.
//!
//! A type is recognised by its name and its members, and becomes one of a few [`View`]s. All offsets
//! come from DWARF. A type whose members differ from the known ones stays a plain struct. A
//! recogniser calls those of its members directly, so a type that holds itself can't make it loop. To add a
//! type, give it a row in the table of `cxx.rs` or `rust.rs`.

mod choices;
mod cxx;
mod dynamic;
mod entry;
mod go;
mod go_errors;
mod holding;
mod interfaces;
mod items;
mod paths;
mod rust;
mod text;
mod walks;

pub(super) use choices::{Arm, Choice, Content};
pub(super) use cxx::tuple_elements;
pub(super) use holding::Held;
pub(super) use interfaces::Interface;
pub(super) use items::{Items, Storage};
use probe_binary::types::{Kind, Type};
use probe_common::plan::Expr;
pub(super) use text::{Text, counted_room};

use super::{Form, Operand};

#[derive(Clone)]
pub(super) enum View {
    Text(Text),
    /// A sequence, a set or a map.
    Items(Items),
    /// An array that the object holds in itself.
    Array(Operand),
    /// The pointer that an owner, such as `unique_ptr` or `Arc`, stands for.
    Pointer(Operand),
    Choice(Choice),
    Interface(Interface),
}

/// What keeps an object's content alive, and unchanged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tenure {
    /// Someone else does, as for `&str`, `string_view` and all of Go.
    Borrowed,
    /// The object does, so its content may move or be freed with each change.
    Owned,
}

type Recogniser = fn(&Operand) -> Option<View>;

/// Ends the search through a damaged type that holds itself.
const MAX_VISITS: usize = 4096;

impl View {
    /// The view of an object, or of what a Rust reference or a Go map refers to.
    pub(super) fn of(operand: &Operand) -> Option<Self> {
        let subject = operand.subject()?;
        Self::of_record(&subject).filter(|view| {
            // A reference to an owner is a pointer to a pointer.
            operand.ty.record().is_some() || !matches!(view, Self::Pointer(_))
        })
    }

    fn of_record(object: &Operand) -> Option<Self> {
        let (name, body) = (object.ty.record()?.name.as_deref()?, object.ty.body()?);
        if body.go_kind.is_some() {
            return go::recognise(object, name);
        }
        let stem = name.split('<').next()?;
        let mut known = cxx::TYPES.iter().chain(rust::TYPES).filter(|(own, _)| *own == stem);
        (known.find_map(|(_, recognise)| recognise(object)))
            .or_else(|| rust::by_shape(object, name))
    }

    fn tenure(&self) -> Tenure {
        match self {
            Self::Text(Text { tenure, .. }) | Self::Items(Items { tenure, .. }) => *tenure,
            _ => Tenure::Borrowed,
        }
    }

    /// What must hold unless the object is half built or damaged.
    fn invariants(&self) -> &[Expr] {
        match self {
            Self::Text(Text { invariants, .. }) | Self::Items(Items { invariants, .. }) => {
                invariants
            }
            _ => &[],
        }
    }
}

impl Operand {
    /// The record that a view would be of.
    fn subject(&self) -> Option<Self> {
        if matches!(self.form, Form::Raw | Form::Bytes(_) | Form::Pointee) {
            return None;
        }
        match self.ty.kind() {
            Kind::Record(_) => Some(self.clone()),
            Kind::Pointer(_) if self.ty.name().is_some_and(|name| name.starts_with('&')) => {
                self.dereference().ok()?.subject()
            }
            Kind::Pointer(target) if go::is_map(target) => self.dereference().ok(),
            _ => None,
        }
    }

    /// The pointer that an owner stands for. Anything else stays as it is.
    pub(super) fn without_owner(self) -> Self {
        match View::of(&self) {
            Some(View::Pointer(pointer)) => pointer,
            _ => self,
        }
    }

    /// Whether any library type in it, or in its members and variants, passes the test.
    pub(super) fn holds_view(&self, test: impl Fn(&Type, &View) -> bool) -> bool {
        let mut pending: Vec<Type> =
            Vec::from_iter((!matches!(self.form, Form::Raw)).then(|| self.ty.clone()));
        for _ in 0..MAX_VISITS {
            pending.truncate(MAX_VISITS);
            let Some(ty) = pending.pop() else { break };
            let part = Self::at(ty.without_reference(), Expr::Const(1), self.space);
            match (View::of(&part), ty.kind()) {
                (Some(view), _) if test(&ty, &view) => return true,
                (Some(View::Choice(choice)), Kind::Record(_)) => {
                    pending
                        .extend(choice.arms.iter().flat_map(Arm::members).map(|it| it.ty.clone()));
                }
                (Some(View::Array(array)), Kind::Record(_)) => pending.push(array.ty),
                (Some(_), _) => {}
                (None, Kind::Array { element, .. }) => pending.push(element.clone()),
                (None, _) => pending.extend(ty.named_members().into_iter().map(|it| it.ty)),
            }
        }
        false
    }

    /// Whether showing it takes more than its own bytes and C strings.
    pub(crate) fn holds_library_type(&self) -> bool {
        self.holds_view(|_, view| !matches!(view, View::Pointer(_) | View::Array(_)))
    }
}
