//! Pairs a buffer among a function's parameters with its length, as in `write(fd, buf, count)`.
//!
//! C's types don't tell, so the names must. In `truncate(path, length)` they don't.

use probe_common::record::{Shape, Slot};

const BUFFERS: [&str; 4] = ["buf", "buffer", "data", "bytes"];
const TEXTS: [&str; 6] = ["s", "str", "string", "text", "p", "ptr"];
const LENGTHS: [&str; 2] = ["len", "length"];
const SIZES: [&str; 5] = ["size", "sz", "count", "n", "nbytes"];

/// Makes each string among these parameters end at its length, if it has one.
pub(crate) fn bound_by_lengths(parameters: &mut [(&str, &mut Slot)]) {
    for at in 0..parameters.len() {
        let Shape::String { size, max } = parameters[at].1.shape else { continue };
        let length = parameters.iter().enumerate().find(|(other, (name, slot))| {
            matches!(slot.shape, Shape::Integer(..))
                && is_length_of(parameters[at].0, name, *other == at + 1)
        });
        if let Some(length) = length.map(|(_, (_, slot))| Box::new(Slot::clone(slot))) {
            parameters[at].1.shape = Shape::BoundedString { size, max, length };
        }
    }
}

fn is_length_of(buffer: &str, number: &str, is_next: bool) -> bool {
    let [buffer, number] = [buffer, number].map(|name| name.to_lowercase().replace('_', ""));
    let is_length = |word: &str| LENGTHS.contains(&word);
    if let Some(rest) = number.strip_prefix(&buffer)
        && (is_length(rest) || rest == "size")
    {
        return true;
    }
    let is_buffer = BUFFERS.iter().any(|word| buffer.ends_with(word));
    let is_text = TEXTS.contains(&buffer.as_str());
    is_next
        && ((is_buffer && SIZES.contains(&number.as_str()))
            || ((is_buffer || is_text) && is_length(&number)))
}
