//! The spots of a run's sites, by id. New builds of a program add to them while the run goes on.

use std::cell::RefCell;

use probe_compiler::places::Spot;

#[derive(Default)]
pub(crate) struct Spots(RefCell<Vec<&'static Spot>>);

impl Spots {
    /// They are kept until the process ends, like the binaries that they point into.
    pub(crate) fn extend(&self, spots: Vec<Spot>) {
        self.0.borrow_mut().extend(spots.leak().iter());
    }

    pub(crate) fn count(&self) -> u32 {
        self.0.borrow().len() as u32
    }

    pub(crate) fn get(&self, site: usize) -> Option<&'static Spot> {
        self.0.borrow().get(site).copied()
    }
}
