//! Expressions in the scope of a site, lowered to the plan. Start reading at `expression.rs`.

mod advice;
mod assignments;
mod attach;
mod buffer_lengths;
mod builtins;
mod capture;
mod casts;
mod comparisons;
mod container_names;
mod context;
mod convention;
mod conversion;
mod copying;
mod cpu_time;
mod elements;
mod ends;
mod errno;
mod expression;
mod fitting;
mod floats;
mod frame;
mod go_dictionary;
mod go_packages;
mod go_stack;
mod goroutine;
mod integer_rules;
mod kernel;
mod library;
mod locating;
mod members;
mod namespaces;
mod operand;
mod operators;
mod parameters;
mod returns;
mod source_place;
mod span;
mod stack_slots;
mod statics;
mod storing;
mod string_search;
mod strings;
mod thread_local;
mod type_names;
mod type_queries;
mod value;
mod value_type;
mod variables;
mod writes;

pub(crate) use buffer_lengths::bound_by_lengths;
pub(crate) use builtins::{builtin_names, wrong_arguments};
pub(crate) use capture::Captured;
pub(crate) use context::{BARE_WORDS, CONTEXT_WORDS};
pub(crate) use copying::{guarded, possible_absences};
pub(crate) use ends::{Kept, Opened, SpanRow, Timing};
pub(crate) use expression::{EntryValue, FrontEnd};
pub(crate) use frame::{call_frame_at, return_address_at};
pub(crate) use integer_rules::plan_op;
pub use members::member_path;
pub(crate) use operand::{Form, Number, Operand};
use probe_binary::debuginfo::binary::Binary;
use probe_common::plan::PlanBuilder;
use probe_common::plan::{HandlerBuilder, Space};
use probe_host::error::TextRange;
pub(crate) use source_place::source_part;
pub(crate) use span::{Span, SpanKey, goroutine_stack_top};
pub(crate) use storing::site_text_room;
pub(crate) use type_names::derived_from;
pub use type_names::{find_type, unknown_type};
pub(crate) use type_queries::{TypeOrValue, alignment_of, type_named, type_or_value};
pub(crate) use value::Value;
pub(crate) use value_type::Ty;
pub(crate) use variables::Visible;
pub(crate) use writes::{WriteRow, watch_table_name};

use crate::lang::Dialect;
use crate::places::{CodeSpot, Spot, Targets};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Strings and `:bytes` are cut at so many bytes.
    pub max_string: u32,
    /// Arrays and slices are cut at so many elements.
    pub max_array: u32,
    /// What the library types of one hit may take in all, beyond their fixed parts.
    pub max_bytes: u32,
    pub max_sites: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_string: 256, max_array: 64, max_bytes: 16 << 10, max_sites: 100_000 }
    }
}

/// What is the same for all the sites of a point.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub targets: &'a Targets,
    pub limits: Limits,
    pub dialect: Dialect,
    /// Words such as `pid` that name a variable at some site. They then mean the context at no site.
    pub shadowed: &'a [&'static str],
}

impl<'a> Surroundings<'a> {
    pub fn of_attach(targets: &'a Targets, limits: Limits) -> Self {
        Self { targets, limits, dialect: Dialect::Attach, shadowed: &[] }
    }
}

/// Lowers the expressions of one site into its handler.
pub struct Lowerer<'a> {
    pub around: Surroundings<'a>,
    pub spot: &'a Spot,
    pub plan: &'a mut PlanBuilder,
    pub builder: HandlerBuilder,
    /// The span that this site is in or closes, if it needs anything from where that opened.
    pub(crate) span: Option<Span>,
    /// At a site that closes a span of `--until`, what the span has brought along.
    pub(crate) opened: Option<Opened>,
    /// A site at that span's other end, whose names an expression may have too.
    pub(crate) other_end: Option<Spot>,
    /// The members that were macros, with the paths that they stand for.
    pub(crate) expansions: Vec<(TextRange, String)>,
    /// Whether errors are worth the search for suggestions: most sites of a glob show none.
    pub(crate) gives_advice: bool,
    /// It has compared stacks whose ids are new at each hit, and so never equal.
    pub(crate) compares_sent_stacks: bool,
    /// If the handler runs elsewhere than at its spot: at this address of the spot's binary, or in another.
    pub(crate) probed_at: Option<Option<u64>>,
    /// At a return, the address of a result in memory, if that is known without the entry.
    pub(crate) result_address: Option<probe_common::plan::Expr>,
    /// Whether events show what a `struct file *`, a `struct sock *` or a descriptor stands for.
    pub(crate) adds_details: bool,
    /// The comparisons that no value can satisfy, each with its place in the text.
    never_true: Vec<(TextRange, probe_host::error::Error)>,
    per_cpu_names: kernel::PerCpuNames,
    /// An exec's `argv`, once it has been named.
    argv: Option<kernel::Argv>,
    /// The steps that the handler begins with, for what many of its values refer to.
    pub(crate) prologue: Vec<probe_common::plan::Stmt>,
    /// What `@entry()` has saved so far.
    entry_values: Vec<(EntryValue, Operand)>,
    /// The tails of the records that are being filled.
    tails: rustc_hash::FxHashMap<probe_common::plan::BufferId, capture::Tail>,
    /// How much code the handler has for showing library types.
    spent_on_views: u32,
    visible: Option<std::rc::Rc<[Visible]>>,
    stack_slots: std::cell::OnceCell<stack_slots::StackSlots<'a>>,
    rust_function: std::cell::OnceCell<Option<std::rc::Rc<locating::RustFunction<'a>>>>,
}

impl<'a> Lowerer<'a> {
    pub fn new(around: Surroundings<'a>, spot: &'a Spot, plan: &'a mut PlanBuilder) -> Self {
        if let Some(code) = &spot.code {
            plan.plan_mut().arch = code.binary.arch();
        }
        Self {
            around,
            spot,
            plan,
            builder: HandlerBuilder::default(),
            span: None,
            opened: None,
            other_end: None,
            expansions: Vec::new(),
            gives_advice: true,
            compares_sent_stacks: false,
            probed_at: None,
            result_address: None,
            adds_details: false,
            never_true: Vec::new(),
            per_cpu_names: kernel::PerCpuNames::OwnCopies,
            prologue: Vec::new(),
            argv: None,
            entry_values: Vec::new(),
            tails: Default::default(),
            spent_on_views: 0,
            visible: None,
            stack_slots: Default::default(),
            rust_function: Default::default(),
        }
    }

    /// One whose errors nobody reads.
    pub(crate) fn quiet(
        around: Surroundings<'a>,
        spot: &'a Spot,
        plan: &'a mut PlanBuilder,
    ) -> Self {
        Self { gives_advice: false, ..Self::new(around, spot, plan) }
    }

    fn code(&self) -> Option<&'a CodeSpot> {
        self.spot.code.as_ref()
    }

    /// Where the site's pointers point.
    pub(crate) fn pointer_space(&self) -> Space {
        if self.spot.binary().is_some_and(Binary::is_user) { Space::User } else { Space::Either }
    }

    /// The binaries whose globals and types the site can name, nearest first.
    fn binaries(&self) -> Vec<&'static Binary> {
        let own = self.spot.binary();
        let kernel = own.is_none_or(|own| !own.is_user()).then(|| self.vmlinux()).flatten();
        own.into_iter()
            .chain(kernel.filter(|kernel| own.is_none_or(|own| !std::ptr::eq(own, *kernel))))
            .collect()
    }

    fn vmlinux(&self) -> Option<&'static Binary> {
        self.around.targets.kernel().ok().map(|kernel| kernel.vmlinux)
    }
}
