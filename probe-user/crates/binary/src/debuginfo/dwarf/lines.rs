//! Line tables: which source line each instruction belongs to, and where statements start.

use std::path::{Component, Path, PathBuf};

use super::{Position, Unit, View, cut, text};

#[derive(Clone, Copy, Debug)]
pub struct LineRow {
    pub address: u64,
    /// How many rows come before it at the same address. Locations are given by address and view.
    pub view: u32,
    file: u32,
    pub line: u32,
    /// 0 if it is not known.
    pub column: u16,
    pub is_statement: bool,
    pub ends_prologue: bool,
    is_end: bool,
}

#[derive(Default)]
pub(super) struct LineTable {
    /// By address.
    rows: Vec<LineRow>,
    files: Vec<Option<String>>,
}

impl Unit {
    pub(super) fn file(&'static self, index: u64) -> Option<&'static str> {
        self.line_table().files.get(usize::try_from(index).ok()?)?.as_deref()
    }

    /// How this unit spells a file of another. After link-time optimisation the two may disagree on
    /// where the source tree is, since `-ffile-prefix-map` often reaches only the compiler.
    pub(super) fn spelling_of(&'static self, file: &'static str, other: &Self) -> &'static str {
        let files = || self.line_table().files.iter().flatten().map(String::as_str);
        if std::ptr::eq(self, other) || files().any(|own| own == file) {
            return file;
        }
        let name = file_name(file.as_bytes());
        let namesakes = || files().filter(|own| file_name(own.as_bytes()) == name);
        let within = namesakes().filter(|own| Path::new(own).ends_with(file));
        let beside = || namesakes().find(|own| self.in_tree(own) == other.in_tree(file));
        within.min_by_key(|own| own.len()).or_else(beside).unwrap_or(file)
    }

    /// A path without the folders that it shares with the one that the unit was compiled in.
    fn in_tree(&self, file: &str) -> PathBuf {
        let folder = tidy(Path::new(self.line_owner().comp_dir.and_then(text).unwrap_or_default()));
        let parts = || Path::new(file).components();
        let shared = parts().zip(folder.components()).take_while(|(one, other)| one == other);
        parts().skip(shared.count()).collect()
    }

    pub fn file_of(&'static self, row: &LineRow) -> Option<&'static str> {
        self.file(row.file.into())
    }

    /// The MD5 of a row's source file, which DWARF 5 can hold.
    pub fn checksum_of(&self, row: &LineRow) -> Option<[u8; 16]> {
        let header = self.line_owner().unit.line_program.as_ref()?.header();
        let checksum = header.file(row.file.into()).filter(|_| header.file_has_md5())?.md5();
        // gas writes zeros for a file that it has no checksum of.
        Some(*checksum).filter(|checksum| *checksum != [0; 16])
    }

    /// Where a row's statement starts. Only gcc tells the views of an address apart.
    pub fn position_of(&self, row: &LineRow) -> Position {
        let view = if self.is_from_gcc { View::Step(row.view) } else { View::Last };
        Position { address: row.address, view }
    }

    /// The rows for a range of addresses.
    pub fn rows_in(
        &'static self,
        range: &std::ops::Range<u64>,
    ) -> impl Iterator<Item = &'static LineRow> + use<> {
        let (rows, end) = (&self.line_table().rows, range.end);
        let from = rows.partition_point(|row| row.address < range.start);
        rows[from..].iter().take_while(move |row| row.address < end).filter(|row| !row.is_end)
    }

    /// The row that an instruction belongs to.
    pub fn row_at(&'static self, address: u64) -> Option<&'static LineRow> {
        let (rows, address) = (&self.line_table().rows, self.past_patch_area(address));
        rows[..rows.partition_point(|row| row.address <= address)]
            .last()
            .filter(|row| !row.is_end && row.line > 0)
    }

    /// Each row with the code that belongs to it.
    pub fn rows_with_code(
        &'static self,
    ) -> impl Iterator<Item = (&'static LineRow, std::ops::Range<u64>)> {
        let pairs = self.line_table().rows.windows(2);
        let all = pairs.map(|pair| (&pair[0], pair[0].address..pair[1].address));
        all.filter(|(row, code)| !row.is_end && !code.is_empty())
    }

    /// The starts of statements in the files that end with `path`.
    pub fn statements_in(
        &'static self,
        path: &str,
    ) -> impl Iterator<Item = &'static LineRow> + use<> {
        let table = self.line_table();
        let is_wanted: Vec<bool> = table
            .files
            .iter()
            .map(|file| file.as_deref().is_some_and(|file| is_same_file(file, path)))
            .collect();
        table.rows.iter().filter(move |row| {
            row.is_statement && !row.is_end && is_wanted.get(row.file as usize) == Some(&true)
        })
    }

    fn line_table(&'static self) -> &'static LineTable {
        self.lines.get_or_init(|| read(self).unwrap_or_default())
    }
}

/// Whether the path that the user typed is the end of a file's full path.
pub fn is_same_file(full: &str, typed: &str) -> bool {
    Path::new(full).ends_with(
        without_build_folder(tidy(Path::new(typed)))
            .components()
            .skip_while(|part| *part == Component::ParentDir)
            .collect::<PathBuf>(),
    )
}

pub(super) fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
}

/// The last components of the files that a unit's line table names.
pub(super) fn file_names(unit: &Unit) -> impl Iterator<Item = &'static [u8]> {
    let owner = unit.line_owner();
    let files = owner.unit.line_program.iter().flat_map(|program| program.header().file_names());
    files.filter_map(move |file| Some(file_name(cut(owner.attr_string(file.path_name()).ok()?))))
}

fn read(unit: &Unit) -> Option<LineTable> {
    let owner = unit.line_owner();
    let program = owner.line_program.clone()?;
    let header = program.header();
    let units = unit.dwarf.units();
    let string = |value| text(owner.attr_string(value).ok()?);
    let path = |index| {
        let file = header.file(index)?;
        let compiled_in = Path::new(owner.comp_dir.and_then(text).unwrap_or_default());
        // Folder 0 is the one that the unit was compiled in.
        let folder = file
            .directory(header)
            .filter(|_| file.directory_index() != 0)
            .and_then(string)
            .unwrap_or_default();
        without_build_folder(tidy(&compiled_in.join(folder).join(string(file.path_name())?)))
            .into_os_string()
            .into_string()
            .ok()
            .filter(|path| units.may_read(path.len() / size_of::<LineRow>()))
    };
    let files = (0..=header.file_names().len() as u64).map(path).collect();
    // Units of types borrow another's table for its files.
    let root = owner.entry(owner.header.root_offset()).ok()?;
    if matches!(root.tag(), gimli::DW_TAG_type_unit | gimli::DW_TAG_partial_unit) {
        return Some(LineTable { rows: Vec::new(), files });
    }

    let (mut sequences, mut sequence) = (Vec::<Vec<LineRow>>::new(), Vec::<LineRow>::new());
    let mut rows = program.rows();
    while let Ok(Some((_, row))) = rows.next_row()
        && units.may_read(1)
    {
        let same_address = sequence.last().filter(|last| last.address == row.address());
        sequence.push(LineRow {
            address: row.address(),
            view: same_address.map_or(0, |last| last.view.saturating_add(1)),
            file: row.file_index() as u32,
            line: row.line().map_or(0, |line| line.get() as u32),
            column: match row.column() {
                gimli::ColumnType::Column(column) => column.get().try_into().unwrap_or(0),
                gimli::ColumnType::LeftEdge => 0,
            },
            is_statement: row.is_stmt(),
            ends_prologue: row.prologue_end(),
            is_end: row.end_sequence(),
        });
        if row.end_sequence() {
            sequences.push(std::mem::take(&mut sequence));
        }
    }
    // Linkers leave the code that they dropped at address 0.
    sequences.retain(|sequence| sequence[0].address > 1);
    sequences.sort_by_key(|sequence| sequence[0].address);
    let mut rows = sequences.concat();
    rows.sort_by_key(|row| row.address);
    Some(LineTable { rows, files })
}

/// Drops `.`, and `..` with the folder before it.
fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if tidy.file_name().is_some() => _ = tidy.pop(),
            _ => tidy.push(part),
        }
    }
    tidy
}

/// Debian builds each flavour of its kernel in a folder within the source tree. The DWARF gives both
/// that folder and the sources relative to the tree, so the one must not be put before the other.
fn without_build_folder(path: PathBuf) -> PathBuf {
    let within = path.to_str().and_then(|path| path.strip_prefix("debian/build/")?.split_once('/'));
    match within {
        Some((folder, rest)) if folder.starts_with("build_") || folder.starts_with("source_") => {
            rest.into()
        }
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_path_is_that_of_its_source_tree() {
        let built = "debian/build/build_amd64_none_amd64/net/ipv4/tcp.c";
        assert_eq!(without_build_folder(built.into()), Path::new("net/ipv4/tcp.c"));
        assert!(is_same_file("net/ipv4/tcp.c", built));
        for other in ["debian/build/src/main.c", "/home/debian/build/build_x/main.c"] {
            assert_eq!(without_build_folder(other.into()), Path::new(other));
        }
    }

    #[test]
    fn files_match_on_whole_trailing_components() {
        for typed in
            ["tcp.c", "ipv4/tcp.c", "./net/ipv4/tcp.c", "../ipv4/tcp.c", "/src/net/ipv4/tcp.c"]
        {
            assert!(is_same_file("/src/net/ipv4/tcp.c", typed), "{typed}");
        }
        for typed in ["cp.c", "ipv6/tcp.c", "/net/ipv4/tcp.c"] {
            assert!(!is_same_file("/src/net/ipv4/tcp.c", typed), "{typed}");
        }
    }
}
