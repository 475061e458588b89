//! `-x NAME` means the file that the program's own loader takes. Each case puts copies of a
//! library in several places, and the probe fires only if bprobe and the loader agree.

use std::fs;

use probe_tests::*;

fixture!(
    GLIBC,
    "which",
    r#"gcc -O2 -g -shared -fPIC -DLIBRARY which_library.c -Wl,-soname,libwhich.so.1 -o "$OUT.so"
       gcc -O2 which_library.c "$OUT.so" -o "$OUT"
       gcc -O2 which_library.c "$OUT.so" -Wl,-rpath,'$ORIGIN/$LIB:${ORIGIN}/$PLATFORM' -o "$OUT-tokens""#
);
fixture!(
    MUSL,
    "which",
    r#"musl-gcc -O2 -g -shared -fPIC -DLIBRARY which_library.c -Wl,-soname,libwhich.so.1 -o "$OUT.so"
       musl-gcc -O2 which_library.c "$OUT.so" -Wl,--disable-new-dtags,-rpath,'$ORIGIN/own' -o "$OUT""#
);

fn install(t: &Test, fixture: &Fixture, folders: &[&str]) {
    t.copy(fixture, "app");
    for folder in folders {
        t.run(&format!("install -D {fixture}.so {folder}/libwhich.so.1"));
    }
}

fn attach<'a>(t: &'a Test, command: &str) -> Run<'a> {
    t.attach("-x libwhich which size").command(command)
}

#[track_caller]
fn fires(run: Run) {
    let trace = run.trace();
    assert_eq!(trace.column("size"), json!([4321]), "{}", trace.output);
}

case!(musl_has_its_own_libc_and_order, USER);
fn musl_has_its_own_libc_and_order(t: &Test) {
    install(t, &MUSL, &["own", "other"]);
    fires(attach(t, "./app"));
    fires(attach(t, "./app").env("LD_LIBRARY_PATH", "other"));
    for command in ["./app", "timeout 60 ./app"] {
        let trace = t.attach("-x libc malloc size=$arg1 --if '$arg1 == 4321'").command(command);
        fires(trace);
    }
}

case!(the_cpu_chooses_among_subfolders, USER.x86_only());
fn the_cpu_chooses_among_subfolders(t: &Test) {
    install(t, &GLIBC, &["lib", "lib/x86_64", "lib/tls", "lib/haswell"]);
    let run = || attach(t, "./app").env("LD_LIBRARY_PATH", "lib");
    fires(run());
    for level in 2..=4 {
        install(t, &GLIBC, &[&format!("lib/glibc-hwcaps/x86-64-v{level}")]);
    }
    fires(run());
}

case!(tokens_are_expanded, USER);
fn tokens_are_expanded(t: &Test) {
    t.run(&format!("cp {GLIBC}-tokens tokens"));
    install(t, &GLIBC, &["x86_64", "haswell", "aarch64"]);
    fires(attach(t, "./tokens"));
    install(t, &GLIBC, &["lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"]);
    fires(attach(t, "./tokens"));
}

case!(the_cache_decides_and_not_its_configuration, USER);
fn the_cache_decides_and_not_its_configuration(t: &Test) {
    install(t, &GLIBC, &["lib", "lib/glibc-hwcaps/x86-64-v2", "lib/glibc-hwcaps/x86-64-v9"]);
    let script = r#"mount -t tmpfs none /var/cache && /sbin/ldconfig -X -C "$PWD/ld.cache" "$PWD/lib" &&
                    mount --bind ld.cache /etc/ld.so.cache && exec "$@""#;
    fires(attach(t, "./app").under(&format!("unshare -m sh -c '{script}' sh")));
}

case!(wrappers_and_scripts_are_followed, USER);
fn wrappers_and_scripts_are_followed(t: &Test) {
    install(t, &GLIBC, &["lib", "other"]);
    fs::write(t.file("text"), "#!/usr/bin/env -S LD_LIBRARY_PATH=lib ./app\n").unwrap();
    t.run("install text script");
    let loader = x86_or_arm64("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1");
    for command in [
        "timeout -s KILL 60 nice -n 1 env LD_LIBRARY_PATH=lib ./app",
        "sh -c 'cd lib && LD_LIBRARY_PATH=. ../app'",
        &format!("{loader} --library-path lib ./app"),
        "./script",
    ] {
        fires(attach(t, command).env("LD_LIBRARY_PATH", "other"));
    }
}

case!(a_container_never_gets_our_files, USER);
fn a_container_never_gets_our_files(t: &Test) {
    install(t, &GLIBC, &["box/lib"]);
    let (hidden, lib) = (t.file("box"), t.file("box/lib"));
    let script = r#"mount -t tmpfs none "$0" && echo ready && exec sleep infinity"#;
    let mut contained = t.spawn(&format!(
        "env LD_LIBRARY_PATH={} unshare -m sh -c '{script}' {}",
        quoted(&lib),
        quoted(&hidden)
    ));
    contained.wait_for("ready");
    let explain = |file: &str| t.bprobe(&format!("explain -p {} -x {file} which", contained.pid()));
    explain("libwhich").env("LD_LIBRARY_PATH", "box/lib").refused(&["of the container"]);
    explain(&quoted(&lib.join("libwhich.so.1"))).refused(&["in its container"]);
}
