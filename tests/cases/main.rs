//! The end-to-end cases, one module a topic. `docs/contributing.md` shows how to add one.

// The expansion of `case!` names operating systems that this compiler does not know.
#![allow(unexpected_cfgs)]

mod command;
mod ending;
mod explain;
mod fallback;
mod mistakes;
mod output;
mod programs;
mod scope;
mod stacks;
mod tables;
mod values;

fn main() -> std::process::ExitCode {
    probe_tests::main()
}
