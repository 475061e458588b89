//! `$container`, `$pod` and `$namespace`: the id of the task's cgroup, which the output turns into a name.

use probe_common::plan::{Context, Expr};
use probe_common::record::Shape;
use probe_common::script::{ContainerPart, Rendering};
use probe_host::error::{Error, Result};

use super::{Form, Lowerer, Ty, Value};

impl Lowerer<'_> {
    /// `None` if `word` is not one of the three.
    pub(crate) fn container_name(&mut self, word: &str) -> Option<Value> {
        let part = ContainerPart::ALL.into_iter().find(|part| part.word() == word)?;
        self.plan.note_container_names();
        Some(Value::Word(Ty::rendered(Rendering::Container(part)), Expr::Context(Context::Cgroup)))
    }
}

/// A handler has only the cgroup, and two cgroups can have one name.
pub(super) fn refuse_comparison(value: &Value) -> Result<()> {
    let shape = match value {
        Value::Word(Ty::Shown(shape), _) | Value::Stored(Ty::Shown(shape), ..) => shape,
        Value::Object(operand) => match &operand.form {
            Form::Shown(shape) => shape,
            _ => return Ok(()),
        },
        _ => return Ok(()),
    };
    if !matches!(shape, Shape::Rendered(Rendering::Container(_))) {
        return Ok(());
    }
    Err(Error::request("the name of a container, pod or namespace is looked up after the hit, so it can't be compared")
        .hint("choose them with --container NAME or --pod [NAMESPACE/]GLOB"))
}
