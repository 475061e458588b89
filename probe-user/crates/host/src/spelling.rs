//! Quick tests that rule out most names before their edit distance from a typo is worked out.

use std::borrow::Cow;

/// The length of a name, and the set of its characters. Several characters share each bit.
#[derive(Clone, Copy)]
pub(crate) struct Outline {
    len: usize,
    characters: u64,
}

impl Outline {
    pub(crate) fn of(name: &str) -> Self {
        let characters = name.chars().fold(0, |set, it| set | 1 << (u32::from(it) % u64::BITS));
        Self { len: name.len(), characters }
    }

    /// How many edits a typo of this length may have.
    pub(crate) fn allowed_edits(self) -> usize {
        (self.len / 3).clamp(1, 4)
    }

    /// An edit brings in at most one character, and takes out at most one.
    pub(crate) fn may_be_typo_of(self, name: Self) -> bool {
        let (own, other, allowed) = (self.characters, name.characters, self.allowed_edits());
        self.len.abs_diff(name.len) <= allowed
            && (own & !other).count_ones() as usize <= allowed
            && (other & !own).count_ones() as usize <= allowed
    }
}

/// Names that are searched for many typos.
pub struct Dictionary(Vec<(Outline, Cow<'static, str>)>);

impl Dictionary {
    pub fn new(names: impl Iterator<Item = Cow<'static, str>>) -> Self {
        Self(names.map(|name| (Outline::of(&name), name)).collect())
    }

    /// All the names that `near_names` could pick, and few others.
    pub fn candidates(&self, typo: &str) -> impl Iterator<Item = &str> {
        let typo = Outline::of(typo);
        self.0.iter().filter(move |(own, _)| typo.may_be_typo_of(*own)).map(|(_, name)| &**name)
    }
}

/// A lower bound of the edit distance: the characters that one name has more often than the other.
pub(crate) fn fewest_edits(left: &str, right: &str) -> usize {
    let mut surplus = [0usize; 64];
    let slot = |character: char| character as usize % 64;
    left.chars().for_each(|it| surplus[slot(it)] += 1);
    let (mut shared, mut only_right) = (0, 0);
    for at in right.chars().map(slot) {
        match &mut surplus[at] {
            0 => only_right += 1,
            left_over => (*left_over, shared) = (*left_over - 1, shared + 1),
        }
    }
    (left.chars().count() - shared).max(only_right)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_near_name_is_ruled_out() {
        let names =
            ["vfs_read", "vfs_raed", "vfs_readv", "vs_red", "vfs_réad", "tcp_close", "a", ""];
        for (typo, name) in names.iter().flat_map(|typo| names.map(|name| (typo, name))) {
            let (distance, outline) = (strsim::osa_distance(typo, name), Outline::of(typo));
            assert!(fewest_edits(typo, name) <= distance, "{typo} {name}");
            let allowed = outline.allowed_edits();
            let is_near = distance <= allowed && typo.len().abs_diff(name.len()) <= allowed;
            assert!(!is_near || outline.may_be_typo_of(Outline::of(name)), "{typo} {name}");
        }
    }

    #[test]
    fn far_names_are_ruled_out() {
        let names = Dictionary::new(["vfs_read", "tcp_poll", "vfs"].into_iter().map(Cow::from));
        assert_eq!(Vec::from_iter(names.candidates("vfs_raed")), ["vfs_read"]);
        assert_eq!(fewest_edits("aaab", "abbb"), 2);
    }
}
