//! Builds the programs that the benchmarks trace.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{host, workspace};

const WORKLOAD: &str = include_str!("workload.c");
const KEYS: &str = include_str!("keys.cc");
/// `./steps-N` is the workload with N numbered functions. In `./guarded`, each starts with `endbr64`.
const STEP_COUNTS: [u32; 4] = [1, 500, 1000, 10_000];
/// `./units-N` is the workload with N more units of debug info.
const UNIT_COUNTS: [u32; 2] = [40, 400];
const FUNCTIONS_IN_A_UNIT: u32 = 1000;

/// The folder that holds them. They are built again only when this file or their source changes.
pub fn prepare() -> Result<PathBuf> {
    let mut recipe = DefaultHasher::new();
    (WORKLOAD, KEYS, include_str!("programs.rs")).hash(&mut recipe);
    let folder = workspace::built(&format!("bench/{:016x}", recipe.finish()))?;
    let sh = host::shell()?;
    sh.change_dir(sh.create_dir(&folder)?);
    if !sh.path_exists("ready") {
        eprintln!("Building the programs to trace, once");
        host::install(&["gcc", "g++", "libc6-dev", "golang-go"])?;
        build(&sh)?;
        sh.write_file("ready", "")?;
    }
    Ok(folder)
}

fn build(sh: &Shell) -> Result<()> {
    let flags = [
        "-g",
        "-O1",
        "-fno-omit-frame-pointer",
        "-fcf-protection=none",
        "-Wall",
        "-Wextra",
        "-Werror",
    ];
    sh.write_file("workload.c", WORKLOAD)?;
    for count in STEP_COUNTS.into_iter().rev() {
        sh.write_file("steps.h", String::from_iter((0..count).map(|n| format!("STEP({n})\n"))))?;
        let name = format!("steps-{count}");
        cmd!(sh, "cc {flags...} workload.c -o {name}").quiet().run()?;
    }
    cmd!(sh, "cc {flags...} -fcf-protection=full workload.c -o guarded").quiet().run()?;
    cmd!(sh, "cc {flags...} -static workload.c -o static").quiet().run()?;
    cmd!(sh, "go build -o gofmt cmd/gofmt").quiet().run()?;
    let go_root = cmd!(sh, "go env GOROOT").quiet().read()?;
    sh.copy_file(format!("{go_root}/src/net/http/server.go"), "server.go")?;
    sh.write_file("keys.cc", KEYS)?;
    cmd!(sh, "c++ {flags...} keys.cc -o keys").quiet().run()?;
    sh.write_file("unit.c", String::from_iter((0..FUNCTIONS_IN_A_UNIT).map(filler)))?;
    cmd!(sh, "cc {flags...} -c unit.c").quiet().run()?;
    for count in UNIT_COUNTS {
        let (name, units) = (format!("units-{count}"), vec!["unit.o"; count as usize]);
        cmd!(sh, "cc {flags...} workload.c {units...} -o {name}").quiet().run()?;
    }
    Ok(())
}

/// A type, an inlined function and its caller. All is static, so a unit can be linked many times.
fn filler(n: u32) -> String {
    format!(
        "struct pair{n} {{ long first, second; struct pair{n} *next; }};
        static inline long inner{n}(struct pair{n} *pair) {{ return pair->first * {n}; }}
        __attribute__((used)) static long outer{n}(struct pair{n} *pair) {{
            return inner{n}(pair) + inner{n}(pair->next);
        }}\n"
    )
}
