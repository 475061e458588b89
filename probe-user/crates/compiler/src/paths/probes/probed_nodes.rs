//! Which nodes of an opened function have a probe, and which lack one because it was refused.

use rustc_hash::FxHashSet;

use super::{Kind, Step};
use crate::paths::analysis::Function;

pub(crate) struct ProbedNodes {
    /// No call passes one of these nodes without a record of it.
    pub(crate) probed: FxHashSet<usize>,
    /// The nodes with a step whose probe was refused.
    pub(crate) refused: FxHashSet<usize>,
}

impl ProbedNodes {
    pub(super) fn of<'s>(function: &Function, steps: impl Iterator<Item = &'s Step>) -> Self {
        let (mut probed, mut refused) = (FxHashSet::default(), FxHashSet::default());
        for step in steps {
            let is_always_seen = match step.kind {
                Kind::Fork | Kind::Computation => true,
                // A conditional tail call is seen only when it is taken.
                Kind::Call => !function.nodes[step.node].is_tail_call(),
                _ => false,
            };
            refused.extend(step.is_refused.then_some(step.node));
            probed.extend((!step.is_refused && is_always_seen).then_some(step.node));
        }
        Self { probed, refused }
    }
}
