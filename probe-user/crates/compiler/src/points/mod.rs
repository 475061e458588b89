//! From any point to its spots. Most are `places`' work, but a watchpoint's object is an expression.

mod watch;

use probe_host::error::Result;

use crate::lang::point::Point;
use crate::places::{self, Inlines, Spot, Target};

pub fn resolve(text: &str, target: &Target<'_>, inlines: Inlines) -> Result<Vec<Spot>> {
    resolve_point(Point::parse(text)?, text, target, inlines)
}

/// `text` is only for show: it names the sites, and errors quote it.
pub(crate) fn resolve_point(
    point: Point,
    text: &str,
    target: &Target<'_>,
    inlines: Inlines,
) -> Result<Vec<Spot>> {
    match point {
        Point::Watch(object) => watch::resolve(text, &object, target),
        other => places::resolve_point(other, text, target, inlines),
    }
}
