//! Telling code from the data that assembly may keep among it.

use std::collections::BTreeMap;

use super::{Flow, Instruction, MachineCode};

/// An instruction, with any place other than its flow's that it may lead to. `None` for bytes that
/// are no instruction.
pub(super) type Step = Option<(Instruction, Option<u64>)>;

impl MachineCode<'_> {
    pub(crate) fn first_flow(self) -> Option<Flow> {
        self.steps().next()?.map(|(one, _)| one.flow)
    }
}

/// The instructions that direct control flow comes to, by address. `rest` gives the function's
/// code from an address on. `None` if some of them can't be decoded.
pub fn reached_from<'a>(
    start: u64,
    rest: impl Fn(u64) -> Option<MachineCode<'a>>,
) -> Option<BTreeMap<u64, Instruction>> {
    let (mut reached, mut pending) = (BTreeMap::new(), vec![start]);
    while let Some(from) = pending.pop() {
        for step in rest(from).into_iter().flat_map(MachineCode::steps) {
            let (one, elsewhere) = step?;
            if reached.insert(one.address, one).is_some() {
                break;
            }
            pending.extend(one.jump_target().or(elsewhere));
            if !one.falls_through() {
                break;
            }
        }
    }
    Some(reached)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_not_reached() {
        // je 6; ret; data that reads as `ret` and half a `mov`; ret
        let code = hex::decode("7404c3c3b800c3").unwrap();
        let reached =
            reached_from(0, |from| Some(MachineCode::at(&code, 0).starting_at(from))).unwrap();
        assert_eq!(reached.into_keys().collect::<Vec<_>>(), [0, 2, 6]);
    }
}
