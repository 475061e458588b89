//! Where an instruction is in the source, as the author of its function sees it.

use probe_binary::debuginfo::dwarf::Scope;
use probe_common::path::Position;

use crate::places::{CodeSpot, Targets};

/// Whether a file is a header, or part of a standard library. What is inlined from there counts as
/// part of the line that uses it.
pub(crate) fn is_library_file(file: &str) -> bool {
    const HEADERS: [&str; 5] = [".h", ".hh", ".hpp", ".hxx", ".tcc"];
    const FOLDERS: [&str; 4] = ["/include/", "/rustc/", "/lib/rustlib/", "/rust/deps/"];
    HEADERS.iter().any(|end| file.ends_with(end)) || FOLDERS.iter().any(|part| file.contains(part))
}

/// One of the functions, inlined or not, that an instruction is in.
#[derive(Clone)]
pub(crate) struct Level {
    pub(crate) scope: Option<Scope>,
    pub(crate) file: Option<&'static str>,
    pub(crate) line: Option<u32>,
}

pub(crate) struct Nesting {
    spot: CodeSpot,
    /// The out-of-line function first. The inner copies that come from libraries are left out.
    pub(crate) levels: Vec<Level>,
}

impl Nesting {
    pub(crate) fn of(spot: CodeSpot) -> Self {
        let mut levels = Vec::new();
        let (mut scope, mut place) = (spot.scope, (spot.file, spot.line));
        loop {
            levels.push(Level { scope, file: place.0, line: place.1 });
            let Some(inner) = scope.map(Scope::instance).filter(|it| it.inlined_in().is_some())
            else {
                break;
            };
            if inner.is_rejoined_part() {
                levels.pop();
            } else {
                place = inner.call_site();
            }
            scope = inner.outwards().nth(1);
        }
        levels.reverse();
        let is_own = |level: &Level| {
            let declared = level.scope.and_then(|scope| scope.instance().declared_at());
            declared.is_some_and(|(file, _)| !is_library_file(file))
        };
        levels.truncate(levels.iter().rposition(is_own).map_or(1, |last| last + 1));
        Self { spot, levels }
    }

    /// The instruction, in the scope of its innermost level.
    pub(crate) fn spot(&self) -> CodeSpot {
        let mut spot = self.spot.clone();
        if let Some(level) = self.levels.last() {
            (spot.scope, spot.file, spot.line) = (level.scope, level.file, level.line);
        }
        spot
    }

    pub(crate) fn line(&self) -> Option<(&'static str, u32)> {
        self.levels.last().and_then(|level| level.file.zip(level.line))
    }
}

impl CodeSpot {
    pub(crate) fn position_in_source(&self, targets: &Targets) -> Position {
        let declared = self.scope.and_then(|scope| scope.instance().declared_at());
        let text = || {
            declared.filter(|(file, _)| Some(*file) == self.file)?;
            Some(
                self.source(targets)?.get((self.line? as usize).checked_sub(1)?)?.trim().to_owned(),
            )
        };
        Position {
            function: self.function_name(),
            file: self.file,
            line: self.line,
            source: text(),
        }
    }
}
