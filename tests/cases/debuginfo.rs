//! Finding debug info in each of its shapes and places, doing without it, and the cache.

use std::fs;

use probe_tests::*;

use crate::samples::{DEPOT, DEPOT_O0, each};

fixture!(ZLIB, "depot", r#"gcc -O2 -g -gz=zlib depot.c annex.c -o "$OUT""#);
fixture!(
    ZSTD,
    "depot",
    r#"gcc -O2 -g depot.c annex.c -o "$OUT"; objcopy --compress-debug-sections=zstd "$OUT""#
);
fixture!(ZDEBUG, "depot", r#"gcc -O2 -g -gz=zlib-gnu depot.c annex.c -o "$OUT""#);
fixture!(LTO, "depot", r#"gcc -O2 -g -flto depot.c annex.c -o "$OUT""#);
fixture!(
    TYPE_UNITS,
    "depot",
    r#"gcc -O2 -gdwarf-4 -fdebug-types-section depot.c annex.c -o "$OUT""#
);
fixture!(DWO, "depot", r#"gcc -O2 -g -gsplit-dwarf depot.c annex.c -o "$OUT""#);
fixture!(
    DWP,
    "depot",
    r#"gcc -O2 -gdwarf-4 -gsplit-dwarf depot.c annex.c -o "$OUT"
       dwp -e "$OUT"; rm "$OUT"-*.dwo"#
);
fixture!(
    DWZ,
    "depot",
    r#"gcc -O2 -g depot.c annex.c -o "$OUT"
       cp "$OUT" "$OUT.twin"; dwz -m "$OUT.common" "$OUT" "$OUT.twin""#
);
fixture!(
    DWZ_5,
    "depot",
    r#"gcc -O2 -g depot.c annex.c -o "$OUT"
       cp "$OUT" "$OUT.twin"; dwz -5 -m "$OUT.common" "$OUT" "$OUT.twin""#
);

/// A line's local, inlined copies and another unit's type: nothing that symbols alone could give.
const PROBES: &str =
    "-e 'stamp n=serial' -e 'load_crates:9 n=aisle' -e 'lock_vault n=vault->coins'";

fn attach<'a>(t: &'a Test, program: &str, options: &str) -> Run<'a> {
    // A cache of its own, so that no other case's index or download stands in.
    t.attach(&format!("-x {program} {PROBES} {options}"))
        .command(program)
        .env("BPROBE_CACHE", "cache")
}

#[track_caller]
fn reads_all(run: Run) {
    let trace = run.trace();
    assert_eq!(trace.column("n"), json!([5, 100, 101, 102, 10, 11, 1200]), "{}", trace.output);
}

/// Makes `./depot` without debug info or symbols, and `kept` with them. Returns the build-id.
pub fn strip(t: &Test) -> String {
    t.run(&format!("objcopy --only-keep-debug {DEPOT} kept"));
    t.run(&format!("strip {DEPOT} -o depot"));
    let notes = t.run("readelf -n depot");
    notes.lines().find_map(|line| line.trim().strip_prefix("Build ID: ")).unwrap().to_owned()
}

case!(compressed, USER);
fn compressed(t: &Test) {
    reads_all(attach(t, &ZLIB.to_string(), ""));
    reads_all(attach(t, &ZSTD.to_string(), ""));
    reads_all(attach(t, &ZDEBUG.to_string(), ""));
}

case!(mini_debug_info_has_the_symbols, USER);
fn mini_debug_info_has_the_symbols(t: &Test) {
    strip(t);
    t.run("sh -c 'strip --strip-debug kept && xz kept'");
    t.run("objcopy --add-section .gnu_debugdata=kept.xz depot");
    let trace = t.attach("-x ./depot lock_vault --count").command("./depot").trace();
    assert_eq!(trace.summary()["hits"], 1);
}

case!(thread_locals_however_they_are_reached, USER.only(Backend::Bpf));
fn thread_locals_however_they_are_reached(t: &Test) {
    let library = "__thread long first = 1; __thread int turns = 9; int turn(void) { return turns++ + first; }";
    fs::write(t.file("turn.c"), library).unwrap();
    fs::write(t.file("main.c"), "int turn(void); int main(void) { return turn() + turn() - 21; }")
        .unwrap();
    t.run("gcc -O2 -g -gsplit-dwarf turn.c main.c -o split");
    let descriptors = x86_or_arm64("gnu2", "desc");
    t.run(&format!("gcc -O2 -g -fPIC -shared -mtls-dialect={descriptors} turn.c -o libturn.so"));
    t.run("gcc main.c ./libturn.so -o described");
    for (file, program) in [("./split", "./split"), ("./libturn.so", "./described")] {
        let trace = t.attach(&format!("-x {file} turn turns")).command(program).trace();
        assert_eq!(trace.column("turns"), json!([9, 10]), "{file}");
    }
}

case!(a_source_of_another_version_is_not_used, ANYWHERE.with(&[Feature::Tool("clang")]));
fn a_source_of_another_version_is_not_used(t: &Test) {
    let source = "int main(int count, char **words) {\n    count++;\n    return count;\n}\n";
    for (compiler, sign) in [("gcc", "`main` was at line 1"), ("clang -gdwarf-5", "checksum")] {
        fs::write(t.file("app.c"), source).unwrap();
        t.run(&format!("{compiler} -g app.c -o app"));
        let explain = || t.bprobe("explain -x ./app 'main;*return*'");
        fs::write(t.file("app.c"), source.replace('\n', "\r\n")).unwrap();
        assert_eq!(explain().records()[0]["line"], 3);
        fs::write(t.file("app.c"), format!("\n{source}")).unwrap();
        explain().refused(&["is not the source", sign]);
    }
}

case!(link_time_optimisation, USER);
fn link_time_optimisation(t: &Test) {
    reads_all(attach(t, &LTO.to_string(), ""));
}

case!(type_units, USER);
fn type_units(t: &Test) {
    reads_all(attach(t, &TYPE_UNITS.to_string(), ""));
}

case!(split_dwarf, USER);
fn split_dwarf(t: &Test) {
    reads_all(attach(t, &DWO.to_string(), ""));
    reads_all(attach(t, &DWP.to_string(), ""));
}

case!(a_missing_split_file_is_named, USER);
fn a_missing_split_file_is_named(t: &Test) {
    t.copy(&DWP, "depot");
    attach(t, "./depot", "").refused(&["depot.dwo", "--debug-dir"]);
    t.run(&format!("cp {DWP}.dwp ."));
    reads_all(attach(t, "./depot", ""));
}

case!(shared_by_dwz, USER);
fn shared_by_dwz(t: &Test) {
    reads_all(attach(t, &DWZ.to_string(), ""));
}

case!(shared_by_dwz_in_the_standard_form, USER);
fn shared_by_dwz_in_the_standard_form(t: &Test) {
    reads_all(attach(t, &DWZ_5.to_string(), ""));
}

case!(by_debug_link, USER);
fn by_debug_link(t: &Test) {
    strip(t);
    t.run("objcopy --add-gnu-debuglink=kept depot");
    reads_all(attach(t, "./depot", ""));
    t.run("sh -c 'mkdir .debug && mv kept .debug'");
    reads_all(attach(t, "./depot", ""));
}

case!(by_build_id, USER);
fn by_build_id(t: &Test) {
    let id = strip(t);
    t.run(&format!("install -D kept 'my debug/.build-id/{}/{}.debug'", &id[..2], &id[2..]));
    reads_all(attach(t, "./depot", "--debug-dir 'my debug'"));
}

case!(a_file_of_another_build_is_named_and_not_used, USER);
fn a_file_of_another_build_is_named_and_not_used(t: &Test) {
    strip(t);
    t.run("objcopy --add-gnu-debuglink=kept depot");
    t.run(&format!("objcopy --only-keep-debug {DEPOT_O0} kept"));
    attach(t, "./depot", "").refused(&["kept", "another build"]);
}

case!(symbols_alone, USER);
fn symbols_alone(t: &Test) {
    t.run(&format!("strip --strip-debug {DEPOT} -o depot"));
    let attach = |arguments| t.attach(&format!("-x ./depot {arguments}")).command("./depot");
    assert_eq!(attach("audit $arg2:s32").trace().column("arg2"), json!([1, 2]));
    attach("audit unit").refused(&["$arg1", "build it with -g"]);
    // A clone's arguments are not where the prototype has them.
    attach("charge $arg3").refused(&["changed this function's parameters"]);
}

case!(a_damaged_cache_is_rebuilt, USER);
fn a_damaged_cache_is_rebuilt(t: &Test) {
    let damages: [fn(&mut Vec<u8>); 3] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.iter_mut().skip(40).for_each(|byte| *byte ^= 1),
    ];
    reads_all(attach(t, &DEPOT.to_string(), ""));
    for damage in damages {
        let files = t.run("find cache -type f");
        assert!(!files.is_empty());
        for file in files.lines().map(|name| t.file(name)) {
            let mut bytes = fs::read(&file).unwrap();
            damage(&mut bytes);
            fs::write(file, bytes).unwrap();
        }
        reads_all(attach(t, &DEPOT.to_string(), ""));
    }
}

case!(the_cache_is_filled_listed_and_cleared, ANYWHERE);
fn the_cache_is_filled_listed_and_cleared(t: &Test) {
    let cache =
        |arguments: &str| t.bprobe(&format!("cache {arguments}")).env("BPROBE_CACHE", "cache");
    let id = strip(t);
    cache(&format!("add {DEPOT}")).output();
    let listed = cache("list").records();
    assert_eq!(each(&listed, "build_id"), json!([id]));
    assert_eq!(each(&listed, "path"), json!([DEPOT.path().canonicalize().unwrap()]));

    fs::write(t.file("cache/notes"), "not bprobe's").unwrap();
    cache("clear").output();
    assert_eq!(t.run("ls cache"), "notes\n");
}

case!(the_cache_keeps_few_indexes_of_one_build, ANYWHERE);
fn the_cache_keeps_few_indexes_of_one_build(t: &Test) {
    for _ in 0..20 {
        t.run(&format!("install {DEPOT} copy"));
        t.bprobe("cache add ./copy").env("BPROBE_CACHE", "cache").output();
    }
    assert!((2..=12).contains(&t.run("find cache -name *.index").lines().count()));
}
