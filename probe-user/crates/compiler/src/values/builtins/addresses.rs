//! The builtins for symbols, address spaces, registers and cgroups.

use std::os::unix::fs::MetadataExt;

use probe_binary::types::{Kind, Type};
use probe_common::arch::Register;
use probe_common::plan::{Expr, Space};
use probe_common::record::Shape;
use probe_common::script::Rendering;
use probe_host::error::{Error, Result};

use super::CallArgument;
use crate::lang::glob::Glob;
use crate::values::storing::write_symbol;
use crate::values::{Lowerer, Ty, Value};

impl Lowerer<'_> {
    pub(super) fn symbol_at(&mut self, address: &CallArgument<'_>, is_user: bool) -> Result<Value> {
        let range = self.builder.buffer(16);
        let fill = write_symbol(address.integer(self)?.1, is_user, range);
        Ok(Value::Stored(Ty::Shown(Shape::Symbol), range, fill))
    }

    /// A pointer if the symbol's type is known, and a plain number if not.
    pub(super) fn user_address(&mut self, symbol: &CallArgument<'_>) -> Result<Value> {
        let symbol = symbol.literal(self)?;
        let address = self.name(&symbol).map_err(Error::unmarked)?.address()?;
        let is_typed = address.element_type().is_some_and(|target| target.size().is_some())
            && !matches!(address.dereference()?.ty.kind(), Kind::Opaque { .. });
        if is_typed {
            Ok(Value::Object(address))
        } else {
            Ok(Value::Word(Ty::U64, address.number()?.value))
        }
    }

    pub(super) fn pointer_into(&self, space: Space, address: &CallArgument<'_>) -> Result<Value> {
        let (ty, address) = address.integer(self)?;
        let target = if let Ty::Pointer(target, _) = ty { target } else { Type::void() };
        Ok(Value::Word(Ty::Pointer(target, space), address))
    }

    pub(super) fn register_named(&mut self, name: &CallArgument<'_>) -> Result<Value> {
        let text = name.literal(self)?;
        let by_role = (text == "pc").then(|| self.arch().program_counter());
        let register = self.arch().register_named(&text).or(by_role).ok_or_else(|| {
            Error::request(format!("there is no register `{text}`"))
                .suggest(&text, self.arch().registers().map(Register::name))
        })?;
        Ok(Value::Word(Ty::U64, Expr::Register(register)))
    }

    pub(super) fn cgroup_path(
        &mut self,
        id: &CallArgument<'_>,
        hierarchy: Option<&CallArgument<'_>>,
    ) -> Result<Value> {
        if let Some(hierarchy) = hierarchy
            && !Glob::new(&hierarchy.literal(self)?).matches("unified")
        {
            let error = Error::request("bprobe knows only the `unified` hierarchy of cgroups");
            return Err(hierarchy.blame(error.hint("write cgroup_path(ID)")));
        }
        id.rendered(self, Rendering::CgroupPath)
    }

    pub(super) fn cgroup_id(&mut self, path: &CallArgument<'_>) -> Result<Value> {
        let path = path.literal(self)?;
        let folder = std::fs::metadata(&path)
            .map_err(|cause| Error::request(format!("can't find the cgroup {path}: {cause}")))?;
        Ok(Value::Word(Ty::U64, Expr::Const(folder.ino())))
    }
}
