//! Collections that keep the order of insertion, so that the same request gives the same code.

use std::hash::Hash;

use rustc_hash::FxBuildHasher;

pub type OrderedMap<K, V> = indexmap::IndexMap<K, V, FxBuildHasher>;
pub type OrderedSet<T> = indexmap::IndexSet<T, FxBuildHasher>;

/// The items with equal keys together, all in the order of first appearance. No group is empty.
pub fn groups<T, K: Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let mut groups: OrderedMap<K, Vec<T>> = OrderedMap::default();
    for item in items {
        groups.entry(key(&item)).or_default().push(item);
    }
    groups.into_values().collect()
}
