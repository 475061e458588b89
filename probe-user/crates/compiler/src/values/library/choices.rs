//! Values that are one of several alternatives: Rust's enums, `std::optional` and `std::variant`.

use probe_binary::types::{Kind, Member};
use probe_common::Status;
use probe_common::plan::{Expr, Stmt, Word};
use probe_host::error::{Error, Result};

use super::{Held, Storage, View};
use crate::values::{Lowerer, Operand, Ty, Value};

#[derive(Clone)]
pub(in crate::values) struct Choice {
    pub(in crate::values) tag: Expr,
    pub(in crate::values) arms: Vec<Arm>,
}

#[derive(Clone)]
pub(in crate::values) struct Arm {
    pub(in crate::values) name: String,
    /// `None` for the one that has all the values that the others leave.
    pub(in crate::values) tag: Option<u64>,
    pub(in crate::values) content: Content,
}

/// The members' offsets count from the start of the whole value.
#[derive(Clone)]
pub(in crate::values) enum Content {
    Nothing,
    One(Member),
    /// The struct of all the fields, and each of them.
    Tuple(Member, Vec<Member>),
    /// An alternative of a `std::variant`, which has only its index for a name.
    Numbered(Member),
}

impl Arm {
    /// The content as one member.
    pub(super) fn members(&self) -> &[Member] {
        match &self.content {
            Content::Nothing => &[],
            Content::One(all) | Content::Tuple(all, _) | Content::Numbered(all) => {
                std::slice::from_ref(all)
            }
        }
    }
}

impl Choice {
    /// Whether the value is the alternative at that position.
    pub(in crate::values) fn is(&self, position: usize) -> Expr {
        let others = self.arms.iter().filter_map(|arm| arm.tag);
        match self.arms.get(position).and_then(|arm| arm.tag) {
            Some(own) => (&self.tag).equals(own),
            None => others
                .fold(1.into(), |so_far: Expr, other| so_far & (&self.tag).differs_from(other)),
        }
    }

    /// The name may have its enum's path before it.
    fn position(&self, name: &str) -> Option<usize> {
        self.arms.iter().position(|arm| Some(arm.name.as_str()) == name.rsplit("::").next())
    }
}

impl Lowerer<'_> {
    fn hold_choice(&mut self, operand: &Operand) -> Option<(Vec<Stmt>, Choice, Operand)> {
        let Held { mut steps, view: View::Choice(mut choice), subject, .. } = self.hold(operand)?
        else {
            return None;
        };
        choice.tag = self.builder.keep(choice.tag, &mut steps);
        Some((steps, choice, subject))
    }

    /// As `is_named`. It is an error if the value has alternatives, and none of that name.
    pub(in crate::values) fn is_value_named(
        &mut self,
        value: &Value,
        name: &str,
    ) -> Result<Option<Expr>> {
        let operand = match value {
            Value::Word(Ty::Enum { names, .. }, number) if !self.has_variable(name) => {
                return Ok(names
                    .iter()
                    .find(|(_, own)| own == name)
                    .map(|(own, _)| number.equals(*own)));
            }
            _ if let Ok(operand) = self.operand(value.clone()) => operand,
            _ => return Ok(None),
        };
        match (self.is_named(&operand, name), View::of(&operand)) {
            (None, Some(View::Choice(choice))) => {
                let names: Vec<&str> = choice.arms.iter().map(|arm| arm.name.as_str()).collect();
                let error = Error::request(format!("`{}` has no alternative `{name}`", operand.ty));
                Err(error.hint(format!("it is one of {}", names.join(", "))))
            }
            (is_it, _) => Ok(is_it),
        }
    }

    /// `operand == NAME`, where the operand's type gives the name its meaning: an alternative, an
    /// enumerator, or `nil`.
    pub(crate) fn is_named(&mut self, operand: &Operand, name: &str) -> Option<Expr> {
        if let Some((steps, choice, _)) = self.hold_choice(operand) {
            return Some(choice.is(choice.position(name)?).after(steps));
        }
        match (View::of(operand), operand.ty.kind(), name) {
            (Some(View::Interface(interface)), _, "nil") => Some(interface.is_nil()),
            (
                Some(View::Items(super::Items {
                    storage: Storage::Contiguous { start, .. }, ..
                })),
                _,
                "nil",
            ) => Some(start.is_zero()),
            (_, _, "nil" | "nullptr") => {
                let pointer = operand.clone().without_owner();
                matches!(pointer.ty.kind(), Kind::Pointer(_))
                    .then(|| pointer.truth().ok())?
                    .map(Expr::is_zero)
            }
            (_, Kind::Enum { values, .. }, _) if !self.has_variable(name) => {
                let (value, _) = values.iter().find(|(_, own)| own == name)?;
                Some(operand.number().ok()?.value.equals(*value))
            }
            _ => None,
        }
    }

    /// The content of a `std::optional`, which `*` and `->` lead to. `None` for any other type.
    pub(in crate::values) fn optional_value(
        &mut self,
        operand: &Operand,
    ) -> Result<Option<Operand>> {
        match View::of(operand) {
            Some(View::Choice(choice)) if choice.position("nullopt").is_some() => {
                self.alternative(operand, "value")
            }
            _ => Ok(None),
        }
    }

    /// `operand.NAME`: the content of that alternative, which is absent as `null` for any other.
    pub(in crate::values) fn alternative(
        &mut self,
        operand: &Operand,
        name: &str,
    ) -> Result<Option<Operand>> {
        let Some((mut steps, choice, subject)) = self.hold_choice(operand) else { return Ok(None) };
        let names = || {
            choice.arms.iter().filter(|arm| !arm.members().is_empty()).map(|arm| arm.name.as_str())
        };
        let Some(position) = choice.position(name) else {
            if name == "index" && matches!(choice.arms[0].content, Content::Numbered(_)) {
                let ty = probe_binary::types::Type::integer(64, false);
                return Ok(Some(Operand::computed(ty, choice.tag.after(steps), operand.space)));
            }
            let known = names().map(|name| format!("`.{name}`")).collect::<Vec<_>>().join(", ");
            let error = Error::request(format!("`{}` has no alternative `{name}`", subject.ty));
            return Err(error.suggest(name, names()).hint(format!("its contents are {known}")));
        };
        let content = choice.arms[position].members().first().ok_or_else(|| {
            Error::request(format!("`{name}` has no content"))
                .hint(format!("test for it with `== {name}`"))
        })?;
        steps.push(Stmt::require(choice.is(position), Status::Null));
        Ok(Some(subject.field(content).after(steps)))
    }
}
