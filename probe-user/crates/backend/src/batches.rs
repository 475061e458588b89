//! Keeps track of what each call of `add_sites` has made, so that it can be removed again.

/// Names the sites that one call of [`crate::Backend::add_sites`] attached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchId(pub(crate) usize);

/// Items are pushed while sites are attached, and get their batch once that is done.
pub(crate) struct ByBatch<T>(Vec<(Option<BatchId>, T)>);

impl<T> Default for ByBatch<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByBatch<T> {
    pub(crate) fn push(&mut self, item: T) {
        self.0.push((None, item));
    }

    /// Gives this batch all that was pushed since the last call.
    pub(crate) fn seal(&mut self, batch: BatchId) {
        let unsealed = self.0.iter_mut().rev().take_while(|(own, _)| own.is_none());
        unsealed.for_each(|(own, _)| *own = Some(batch));
    }

    pub(crate) fn remove(&mut self, batch: BatchId) -> Vec<T> {
        self.0.extract_if(.., |(own, _)| *own == Some(batch)).map(|(_, item)| item).collect()
    }

    pub(crate) fn take_all(&mut self) -> Vec<T> {
        self.0.drain(..).map(|(_, item)| item).collect()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, item)| item)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, item)| item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_has_what_was_pushed_since_the_last() {
        let mut items = ByBatch::default();
        for (batch, pushed) in ["ab", "", "c"].into_iter().enumerate() {
            pushed.chars().for_each(|item| items.push(item));
            items.seal(BatchId(batch));
        }
        items.push('d');
        assert_eq!([0, 1].map(|it| items.remove(BatchId(it))), [vec!['a', 'b'], vec![]]);
        assert_eq!(items.take_all(), ['c', 'd']);
    }
}
