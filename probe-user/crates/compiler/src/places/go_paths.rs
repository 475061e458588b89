//! Tells a Go function such as `encoding/hex.Decode` from a file, which its name looks like.

use super::{Inlines, Target, find_copies, line};
use crate::lang::point::{CodePlace, FunctionName, Within};

/// The lines of a Go function, if a place names no file but such a function. Any other place stays as it is.
pub fn file_or_go_function(place: CodePlace, target: &Target<'_>) -> CodePlace {
    let (file, within) = match &place {
        CodePlace::FileLine { file, line } => (file, Within::Line(*line)),
        CodePlace::FileLines { file, lines } => (file, Within::Lines(lines.clone())),
        CodePlace::FilePattern { file, pattern } => (file, Within::Pattern(pattern.clone())),
        CodePlace::Function(..) | CodePlace::Address(_) => return place,
    };
    // The star of a method's receiver, as in `(*List)`, is no glob.
    let function = FunctionName { name: file.clone(), is_glob: false, qualifier: None };
    let is_function = target.main().is_user()
        && !line::has_file(target, file)
        && find_copies(target, &function, Inlines::Default)
            .is_ok_and(|copies| copies.iter().any(|copy| copy.binary.is_go_at(copy.address)));
    if is_function { CodePlace::Function(function, within) } else { place }
}
