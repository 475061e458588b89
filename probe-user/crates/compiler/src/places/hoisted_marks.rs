//! Marks that gcc has moved above the test that decides whether their statement runs.
//!
//! When it removes a block that holds only debug statements, those can end up before the branch
//! that led there. A probe on the mark would then fire once more than a loop has turns:
//!
//! ```text
//! body:  call put       line 10, no mark
//!        add  i, 1
//!        cmp  i, n      the mark of line 9's test, the mark of line 10, then line 9 again
//!        b.ne body
//! ```

use probe_binary::arch::Flow;
use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{LineRow, Unit};

use super::entrances::Entrances;

/// For such a mark, the row where the statement's code starts.
pub(super) fn true_start(
    binary: &'static Binary,
    unit: &'static Unit,
    mark: &LineRow,
) -> Option<&'static LineRow> {
    unit.is_from_gcc.then_some(())?;
    let place = |row: &LineRow| (unit.file_of(row), row.line, row.column);
    let rows_at = |address: u64| unit.rows_in(&(address..address.saturating_add(1)));
    let test = unit.row_at(mark.address).filter(|it| !it.is_statement && it.line != mark.line)?;
    let is_mark_of_test = |it: &&LineRow| it.is_statement && place(it) == place(test);
    let last_of_test = rows_at(mark.address).filter(is_mark_of_test).last()?;
    (last_of_test.view < mark.view).then_some(())?;

    let rest = mark.address.checked_add(1)?..binary.piece_at(mark.address)?.end;
    let end = unit.rows_in(&rest).next().map_or(rest.end, |row| row.address);
    let code = binary.machine_code(&(mark.address..end)).decode();
    let branch = code.iter().find(|it| it.flow != Flow::Next)?;
    let Flow::Branch { target, .. } = branch.flow else { return None };
    [target, branch.end()].into_iter().find_map(|start| {
        let first =
            rows_at(start).next().filter(|it| !it.is_statement && place(it) == place(mark))?;
        let Entrances { before, jumps, has_others } = Entrances::of(binary, start);
        (!has_others && before.iter().chain(&jumps).all(|it| it == branch)).then_some(first)
    })
}
