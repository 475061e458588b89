//! The probes that a point stands for, in a script's spelling.

use probe_common::plan::PlanBuilder;
use probe_host::error::Result;

use super::points::spots;
use crate::lang::Dialect;
use crate::lang::ast::Mark;
use crate::places::Targets;
use crate::script::ast::{AttachPoint, Config};
use crate::values::{Limits, Lowerer, Surroundings};

pub struct ListedProbe {
    pub name: String,
    /// The members of `args`, as C declares them.
    pub arguments: Vec<String>,
}

pub fn list_probes(
    (point, mark): &(AttachPoint, Mark),
    targets: &Targets,
    with_arguments: bool,
) -> Result<Vec<ListedProbe>> {
    let around = Surroundings {
        targets,
        limits: Limits::default(),
        dialect: Dialect::Script,
        shadowed: &[],
    };
    let mut spots = spots(point, mark, &Config::default(), targets)
        .map_err(|error| mark.blame(error.unmarked()))?;
    spots.sort_by(|a, b| a.probe.cmp(&b.probe));
    spots.dedup_by(|a, b| a.probe == b.probe);
    let mut plan = PlanBuilder::default();
    let listed = spots.iter().map(|spot| {
        let visible = with_arguments.then(|| Lowerer::quiet(around, spot, &mut plan).visible());
        let parameters =
            visible.iter().flat_map(|all| all.iter()).filter(|it| it.parameter.is_some());
        ListedProbe {
            name: spot.probe.clone(),
            arguments: parameters.map(|it| it.ty.declare(&it.name)).collect(),
        }
    });
    Ok(listed.collect())
}
