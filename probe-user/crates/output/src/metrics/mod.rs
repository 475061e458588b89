//! Tables as Prometheus's metrics.
//!
//! [`Totals`] adds up an aggregate over the whole run, whatever resets its table meanwhile.
//! [`Exposition`] writes them in the text format, under the names that `names.rs` gives.

mod exposition;
mod labels;
mod names;
mod series;
mod totals;

pub use exposition::{CONTENT_TYPE, Exposition, RunCounts};
pub use names::is_valid_name;
pub use totals::Totals;
