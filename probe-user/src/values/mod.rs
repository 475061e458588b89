//! C expressions in the scope of a site, lowered to the plan.

mod advice;
mod arithmetic;
mod assignments;
mod call_state;
mod capture;
mod context;
mod convention;
mod conversion;
mod copying;
mod counted;
mod expression;
mod fitting;
mod frame;
mod locating;
mod members;
mod namespaces;
mod operand;
mod parameters;
mod returns;
mod stack_slots;
mod statics;
mod strings;
mod type_names;
mod variables;

pub(crate) use arithmetic::plan_op;
pub(crate) use call_state::{CallState, Caller, call_key};
pub(crate) use capture::Captured;
pub(crate) use context::BARE_WORDS;
pub(crate) use copying::{copy_into, guarded, possible_absences};
pub(crate) use frame::call_frame_at;
pub(crate) use members::member_path;
pub(crate) use operand::{Form, Number, Operand};
use probe_common::plan::{HandlerBuilder, Space};
pub(crate) use strings::{literal, string_into, string_room};
pub(crate) use type_names::{derived_from, find_type, unknown_type};
pub(crate) use variables::Visible;

use crate::compile::PlanBuilder;
use crate::debuginfo::binary::Binary;
use crate::error::TextRange;
use crate::places::{CodeSpot, Spot, Targets};

#[derive(clap::Args, Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Cut strings and `:bytes` at N bytes
    #[arg(long, value_name = "N", default_value_t = Self::default().max_string, value_parser = clap::value_parser!(u32).range(1..=32768))]
    pub(crate) max_string: u32,
    /// Cut arrays and slices at N elements
    #[arg(long, value_name = "N", default_value_t = Self::default().max_array, value_parser = clap::value_parser!(u32).range(1..=8192))]
    pub(crate) max_array: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_string: 256, max_array: 64 }
    }
}

/// What is the same for all the sites of a point.
#[derive(Clone, Copy)]
pub(crate) struct Surroundings<'a> {
    pub(crate) targets: &'a Targets,
    pub(crate) limits: Limits,
    /// Words such as `pid` that some site has a variable for, and that so mean the context at none.
    pub(crate) shadowed: &'a [&'static str],
}

/// Lowers the expressions of one site into its handler.
pub(crate) struct Lowerer<'a> {
    pub(crate) around: Surroundings<'a>,
    pub(crate) spot: &'a Spot,
    pub(crate) plan: &'a mut PlanBuilder,
    pub(crate) builder: HandlerBuilder,
    /// What the function's entry must save for this site, if anything.
    pub(crate) call: Option<CallState>,
    /// The members that were macros, with the paths that they stand for.
    pub(crate) expansions: Vec<(TextRange, String)>,
    /// Whether errors are worth the search for suggestions: most sites of a glob show none.
    pub(crate) gives_advice: bool,
    visible: Option<std::rc::Rc<[Visible]>>,
    stack_slots: std::cell::OnceCell<stack_slots::StackSlots<'a>>,
}

impl<'a> Lowerer<'a> {
    pub(crate) fn new(around: Surroundings<'a>, spot: &'a Spot, plan: &'a mut PlanBuilder) -> Self {
        Self {
            around,
            spot,
            plan,
            builder: HandlerBuilder::default(),
            call: None,
            expansions: Vec::new(),
            gives_advice: true,
            visible: None,
            stack_slots: Default::default(),
        }
    }

    fn code(&self) -> Option<&'a CodeSpot> {
        self.spot.code.as_ref()
    }

    /// Where the site's pointers point.
    pub(crate) fn pointer_space(&self) -> Space {
        if self.code().is_some_and(|code| code.binary.is_user()) {
            Space::User
        } else {
            Space::Either
        }
    }

    /// The binaries whose globals and types the site can name, nearest first.
    fn binaries(&self) -> Vec<&'static Binary> {
        let own = self.code().map(|code| code.binary);
        let kernel = own.is_none_or(|own| !own.is_user()).then(|| self.vmlinux()).flatten();
        own.into_iter()
            .chain(kernel.filter(|kernel| own.is_none_or(|own| !std::ptr::eq(own, *kernel))))
            .collect()
    }

    fn vmlinux(&self) -> Option<&'static Binary> {
        self.around.targets.kernel().ok().map(|kernel| kernel.vmlinux)
    }
}
