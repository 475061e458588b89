//! The end-to-end cases, one module a topic. `docs/contributing.md` shows how to add one.

// The expansion of `case!` names operating systems that this compiler does not know.
#![allow(unexpected_cfgs)]

mod advice;
mod aggregates;
mod architectures;
mod books;
mod bpftrace_habits;
mod command;
mod containers;
mod copied_code;
mod damaged;
mod debuginfo;
mod debuginfod;
mod ending;
mod entries;
mod exits;
mod explain;
mod expressions;
mod fallback;
mod following;
mod formats;
mod generated;
mod hazards;
mod hotplug;
mod inspect;
mod jit;
mod kernel_values;
mod kubernetes;
mod languages;
mod library;
mod library_types;
mod loader;
mod manual;
mod markers;
mod metrics;
mod mistakes;
mod more_points;
mod moves;
mod names;
mod one_call;
mod output;
mod overhead;
mod packages;
mod paging;
mod parity;
mod paths;
mod perf_syntax;
mod places;
mod privacy;
mod programs;
mod progress;
mod reports;
mod returns;
mod samples;
mod scope;
mod script_effects;
mod script_language;
mod script_mistakes;
mod script_values;
mod scripts;
mod soak;
mod spans;
mod stacks;
mod stripped_go;
mod subtle;
mod sudden_ends;
mod surroundings;
mod tables;
mod tail_calls;
mod text_input;
mod timers;
mod tools;
mod user_stacks;
mod values;
mod variables;
mod vocabulary;

fn main() -> std::process::ExitCode {
    probe_tests::main()
}
