//! What the running kernel says of its modules.

use std::fs;
use std::path::{Path, PathBuf};

/// The text of `/proc/modules`: a line for each loaded module, which starts with its name.
pub fn listing() -> String {
    fs::read_to_string("/proc/modules").unwrap_or_default()
}

/// A module that is built in may have this folder too.
pub fn folder(module: &str) -> PathBuf {
    Path::new("/sys/module").join(module)
}

pub fn is_loaded(module: &str) -> bool {
    folder(module).join("initstate").exists()
}

/// The ELF note with a loaded module's build-id.
pub fn build_id_note(module: &str) -> Option<Vec<u8>> {
    fs::read(folder(module).join("notes/.note.gnu.build-id")).ok()
}
