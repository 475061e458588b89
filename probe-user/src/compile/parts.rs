//! The site in a split function's `.part`, which must leave out the calls that its head has counted.
//!
//! Every way into a part is a direct branch. One in a probed head marks the call's frame, any other
//! clears the mark, and the site skips a marked call.

use probe_common::arch::Register;
use probe_common::plan::{Expr, HandlerBuilder, Stmt};

use super::installer::{At, Installer};
use super::returns::{frame_after, unless_taken};
use crate::error::Result;
use crate::machine::Instruction;
use crate::places::{CodeSpot, Route};

/// A mark stays until its call returns.
const MAX_MARKS: u32 = 65_536;

/// Adds the hidden sites on the branches, and returns the steps that the site's handler starts with.
/// `frame` is the stack pointer that the part began with.
pub(super) fn skip_counted_calls(
    installer: &mut Installer<'_>,
    code: &CodeSpot,
    frame: Expr,
    builder: &mut HandlerBuilder,
) -> Result<Vec<Stmt>> {
    let Route::Part { counted, bypasses } = &code.route else { return Ok(Vec::new()) };
    let table = installer.evicting("parts", MAX_MARKS);
    let mut watch = |branch: &Instruction, is_counted: bool| {
        let mut builder = HandlerBuilder::default();
        let frame = frame_after(branch, Expr::Register(Register::Sp));
        let (key, mut steps) = installer.key(&mut builder, code.binary, frame);
        if is_counted {
            let value = builder.buffer(8).buffer;
            steps.extend([
                Stmt::Clear(value),
                Stmt::Store { table, key: Some(key), value, stored: None },
            ]);
        } else {
            // An exception or `longjmp` can leave a mark behind.
            steps.push(Stmt::Delete { table, key, found: None });
        }
        let body = [unless_taken(&branch.is_taken()), vec![Stmt::or_else(steps, Vec::new())]];
        installer.add_uprobe(At::instruction(code.binary, branch.address), builder, body.concat())
    };
    counted.iter().try_for_each(|branch| watch(branch, true))?;
    bypasses.iter().try_for_each(|branch| watch(branch, false))?;

    let ((key, mut steps), is_marked) =
        (installer.key(builder, code.binary, frame), builder.local());
    steps.extend([
        Stmt::Delete { table, key, found: Some(is_marked) },
        Stmt::when(Expr::Local(is_marked), vec![Stmt::Return]),
    ]);
    Ok(vec![Stmt::or_else(steps, Vec::new())])
}
