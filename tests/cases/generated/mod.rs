//! No value is wrong in generated programs, whose parameters, locals and results are known.
//!
//! `docs/contributing.md` shows how to search with more seeds and other compilers.

mod c;
mod go;
mod program;
mod rust;
mod score;
mod types;

use std::ops::Range;
use std::{env, fs};

use c::C;
use go::Go;
use probe_tests::*;
use program::{Language, Program};
use rust::Rust;
use score::Score;

/// Declares a case that builds with this command, and needs so many percent of the values right.
macro_rules! builds {
    ($($name:ident: $language:expr, $command:literal, $percent:literal;)*) => {$(
        inventory::submit!(GeneratedFixtures(|| {
            seeds().map(|seed| cross_built(&$language, $command, seed)).collect()
        }));
        case!($name, USER);
        fn $name(t: &Test) {
            check(t, &$language, $command, $percent);
        }
    )*};
}

builds! {
    c_gcc_debug: C::Plain, "gcc -w -g", 85.0;
    c_gcc: C::Plain, "gcc -w -g -O2 -fcf-protection", 60.0;
    c_gcc_lto_mold: C::Plain, "gcc -w -g -O3 -flto -fuse-ld=mold", 60.0;
    c_gcc_split_dwarf: C::Plain, "gcc -w -g -Os -gsplit-dwarf", 60.0;
    c_clang_debug: C::Plain, "clang -w -g", 85.0;
    c_clang: C::Plain, "clang -w -g -O2 -fuse-ld=mold", 48.0;
    c_clang_lto: C::Plain, "clang -w -gdwarf-4 -O2 -flto -fuse-ld=lld", 48.0;
    cpp_gcc_debug: C::PlusPlus, "g++ -w -g -std=c++17", 90.0;
    cpp_gcc: C::PlusPlus, "g++ -w -g -std=c++17 -O2", 62.0;
    cpp_clang_debug: C::PlusPlus, "clang++ -w -g -std=c++17", 85.0;
    cpp_clang_split_dwarf: C::PlusPlus, "clang++ -w -g -std=c++17 -O2 -gsplit-dwarf", 58.0;
    rust_debug: Rust, "rustc -g --edition 2021", 87.0;
    rust_release: Rust, "rustc -g --edition 2021 -O", 70.0;
    rust_lto: Rust, "rustc -g --edition 2021 -O -Clto -Ccodegen-units=1", 70.0;
    go: Go, "go build", 75.0;
    go_debug: Go, "go build '-gcflags=-N -l'", 90.0;
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

fn seeds() -> Range<u64> {
    let first = setting("BPROBE_TEST_FIRST_SEED", 1);
    first..first + setting("BPROBE_TEST_SEEDS", 1)
}

fn generate(language: &dyn Language, seed: u64) -> Program {
    Program::new(language, seed, setting("BPROBE_TEST_FUNCTIONS", 60) as usize)
}

/// The arm64 guest has few compilers, so the host builds its programs as fixtures.
fn cross_built(language: &dyn Language, compiler: &str, seed: u64) -> Fixture {
    let (file, source) = (language.file_name(), language.source(&generate(language, seed)));
    let recipe = format!(
        "cd \"${{OUT%/*}}\"; cat >{file} <<'END'\n{source}\nEND\n{compiler} -o known {file}"
    );
    Fixture::new("known", recipe.leak())
}

fn check(t: &Test, language: &dyn Language, compiler: &str, least_percent: f64) {
    let mut score = Score::default();
    for seed in seeds() {
        let program = generate(language, seed);
        let (file, source) = (language.file_name(), language.source(&program));
        fs::write(t.file(file), &source).expect("the source");
        fs::write(t.file("probes"), score::probes(language, &program, &source)).expect("a list");
        match ARCH {
            Arch::X86 => t.run(&format!("{compiler} -o known {file}")),
            Arch::Arm64 => t.copy(&cross_built(language, compiler, seed), "known"),
        };
        let trace = t.attach("-x ./known -f probes --keep-going").command("./known").trace();
        if let Ok(folder) = env::var("BPROBE_TEST_KEEP") {
            let name = compiler.replace(|c: char| !c.is_alphanumeric(), "");
            t.run(&format!("cp -rT . {}", quoted(format!("{folder}/{name}-{seed}").as_ref())));
        }
        score.add(language, &program, &trace, &format!("seed {seed}"));
    }
    eprintln!("{compiler}: {score}");
    assert!(score.wrong.is_empty(), "{}", score.wrong.join("\n"));
    // arm64's compilers mix the instructions of neighbouring lines more, so fewer values are settled.
    let allowance = if cfg!(target_arch = "aarch64") { 5.0 } else { 0.0 };
    // tracefs has room for few fetches, and can't walk a map.
    let allowance = allowance + if t.backend() == Some(Backend::Tracefs) { 10.0 } else { 0.0 };
    assert!(score.percent_right() >= least_percent - allowance, "{score}");
}
