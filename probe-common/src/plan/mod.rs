//! A plan: sites, the handlers that run there, and the tables and records that they fill.

mod builder;
mod constructors;
mod expr;
pub mod float;
mod gathering;
mod listing;
mod open_spans;
mod operators;
mod site;
mod stmt;
mod table;
mod walk;
mod watch;

pub use builder::PlanBuilder;
pub use constructors::HandlerBuilder;
pub use expr::{BinaryOp, Context, Expr, Place, Space, UnaryOp, Width};
pub use open_spans::OpenSpans;
pub use operators::Word;
pub use site::{
    Anchor, Code, KernelCode, PerfCounter, Scoping, Site, SyscallRecord, Trigger, UserCode,
};
pub use stmt::{BufferRange, Counter, Handler, Side, Stmt, Tally, Update};
pub use table::{Fold, Reset, Snapshot, Table};
pub use walk::{Node, NodeMut};
pub use watch::{ProgramAddress, Seed, Trust, WatchedMemory, Watchpoint};

use crate::aggregate::Aggregate;
use crate::arch::Arch;
use crate::record::Layout;
use crate::script::Convention;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub u32);

        impl $name {
            pub fn new(index: usize) -> Self {
                Self(index as u32)
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids!(
    /// An index into [`Plan::handlers`].
    HandlerId,
    /// An index into [`Plan::tables`].
    TableId,
    /// An index into [`Plan::layouts`].
    LayoutId,
    /// An index into [`Plan::anchors`].
    AnchorId,
    /// A handler's 64-bit variable.
    LocalId,
    /// An index into [`Handler::buffers`].
    BufferId
);

/// Everything that one run does. The ids in it are valid for it.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The architecture of the probed code, whose registers the handlers read.
    pub arch: Arch,
    /// Sites with one trigger share one attachment, and run in this order.
    pub sites: Vec<Site>,
    /// No two are equal.
    pub handlers: Vec<Handler>,
    pub tables: Vec<Table>,
    /// How to read the records that handlers emit, and the keys of aggregates.
    pub layouts: Vec<Layout>,
    /// A script's are in the order of their names.
    pub aggregates: Vec<Aggregate>,
    pub convention: Convention,
    /// What a script has chosen to follow a string that was cut.
    pub cut_mark: Option<String>,
    /// Its one cell is 0 until a script calls `exit`, and then 1 more than the status.
    pub exit_table: Option<TableId>,
    /// With `--until` or `--outstanding`.
    pub open_spans: Option<OpenSpans>,
    pub anchors: Vec<Anchor>,
    /// Texts that records refer to by index, such as the names of probes.
    pub labels: Vec<String>,
    /// Some value is the name of a container, which must be learnt while that runs.
    pub names_containers: bool,
    /// The indexes of the aggregates whose rows user space takes over now and then. A container's
    /// name is its cgroup to a handler, so a table would keep a row for each container that ever ran.
    pub gathered: Vec<usize>,
}

impl Plan {
    pub fn handler(&self, id: HandlerId) -> &Handler {
        &self.handlers[id.index()]
    }

    pub fn table(&self, id: TableId) -> &Table {
        &self.tables[id.index()]
    }
}
