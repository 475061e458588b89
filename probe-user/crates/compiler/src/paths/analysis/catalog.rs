//! The functions that a run has looked at, each read once.

use std::rc::Rc;

use probe_binary::debuginfo::live_kernel::LiveKernel;
use probe_host::error::Result;
use rustc_hash::FxHashMap;

use super::decoding;
use super::function::{Callee, Function, Target};
use super::result_flow::{CallFacts, ResultFlow};
use super::signature::{Signature, Verdict};
use crate::values::Surroundings;

/// The ends of the names of functions that always give an error, though their code is too involved
/// to show it: Go's makers of errors, and the helper of Rust's `?`.
const ERROR_MAKERS: [&str; 3] = ["fmt.Errorf", "errors.New", ">::from_residual"];

#[derive(Default)]
pub(crate) struct Catalog {
    kernel: Option<LiveKernel>,
    functions: FxHashMap<Target, Option<Rc<Function>>>,
    signatures: FxHashMap<Target, Rc<Signature>>,
    always_fails: FxHashMap<Target, bool>,
}

impl Catalog {
    /// It must be called before any function of the kernel is asked for.
    pub(crate) fn open_kernel(&mut self, around: Surroundings<'_>) -> Result<()> {
        if self.kernel.is_none() {
            self.kernel = Some(LiveKernel::open(around.targets.kernel()?)?);
        }
        Ok(())
    }

    /// What is at a running address of the kernel.
    pub(crate) fn in_kernel(&self, address: u64) -> Option<Target> {
        let (binary, address) = self.kernel.as_ref()?.locate(address)?;
        Some(Target { binary, address })
    }

    /// `None` if its code can't be read, or can't be told from data.
    pub(crate) fn function(
        &mut self,
        target: Target,
        around: Surroundings<'_>,
    ) -> Option<Rc<Function>> {
        let read = || match target.binary.is_user() {
            true => decoding::in_program(target, around.targets),
            false => decoding::in_kernel(target, self.kernel.as_ref()?),
        };
        self.functions.entry(target).or_insert_with(|| read().map(Rc::new)).clone()
    }

    pub(crate) fn signature(&mut self, target: Target, around: Surroundings<'_>) -> Rc<Signature> {
        self.signatures
            .entry(target)
            .or_insert_with(|| Signature::of(target, around).into())
            .clone()
    }

    pub(crate) fn result_flow(
        &mut self,
        function: &Rc<Function>,
        verdict: &Rc<Verdict>,
        around: Surroundings<'_>,
    ) -> Option<ResultFlow> {
        ResultFlow::of(function, verdict, &mut |callee| {
            let Callee::Known(target, _) = callee else { return CallFacts::default() };
            let Signature { verdict, is_typed, has_narrow_result, result_address, .. } =
                &*self.signature(*target, around);
            CallFacts {
                result: verdict.as_ref().and_then(|it| it.slot),
                result_address: Some(*result_address),
                always_fails: self.always_fails(*target, around),
                fails_with_null: verdict
                    .as_ref()
                    .is_none_or(|it| it.has_numbers() && it.is_failure(0)),
                cannot_fail: *is_typed && verdict.is_none(),
                has_narrow_result: *has_narrow_result,
            }
        })
    }

    /// A call of such a function is like a constant: its caller is the one that decided.
    fn always_fails(&mut self, target: Target, around: Surroundings<'_>) -> bool {
        if let Some(known) = self.always_fails.get(&target) {
            return *known;
        }
        let signature = self.signature(target, around);
        let mut is_doomed = || {
            let (verdict, function) = (signature.verdict.as_ref()?, self.function(target, around)?);
            let flow = ResultFlow::of(&function, verdict, &mut |_| CallFacts::default())?;
            Some(flow.always_fails())
        };
        let is_maker = signature
            .name
            .as_deref()
            .is_some_and(|name| ERROR_MAKERS.iter().any(|end| name.ends_with(end)));
        let found = is_maker || is_doomed() == Some(true);
        self.always_fails.insert(target, found);
        found
    }
}
