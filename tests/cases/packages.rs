//! The tarball and the `.deb` of `cargo xtask dist`, installed as a user would.

use std::path::Path;

use probe_tests::*;

use crate::programs::SENDER;

const INSTALLING: Needs = KERNEL.only(Backend::Bpf);

/// The package for this architecture.
pub fn package(suffix: &str) -> String {
    let files = in_target("dist").read_dir().expect("run `cargo xtask dist` first").flatten();
    let marks = x86_or_arm64(["x86_64", "amd64"], ["aarch64", "arm64"]);
    let is_it = |name: &str| name.ends_with(suffix) && marks.iter().any(|mark| name.contains(mark));
    let mut found = files.filter(|file| is_it(&file.file_name().to_string_lossy()));
    quoted(&found.next().expect(suffix).path())
}

/// Runs the binary where it has no library, and no checkout.
fn does_the_main_job(t: &Test, prefix: &Path) {
    let bprobe = prefix.join("bin/bprobe");
    assert!(bprobe.metadata().unwrap().len() < 15_000_000);
    let root = quoted(&prefix.join("bin"));
    assert!(t.run(&format!("chroot {root} /bprobe --version")).starts_with("bprobe "));
    let cache = format!("BPROBE_CACHE={}", quoted(t.cache()));
    let trace = format!("{} attach tcp_sendmsg sk->sk_state size", quoted(&bprobe));
    let shown = t.run(&format!("env {cache} {trace} -- {SENDER} 5"));
    assert!(shown.contains("sk_state=1 (TCP_ESTABLISHED) size=5"), "{shown}");

    let page =
        t.run(&format!("zcat {}", quoted(&prefix.join("share/man/man1/bprobe-attach.1.gz"))));
    assert!(page.contains(r"\-\-hist") && page.contains("EXAMPLES"), "{page}");
    let completions = quoted(&prefix.join("share/bash-completion/completions/bprobe"));
    assert!(
        t.run(&format!(r#"bash -c '. "$0" && complete -p bprobe' {completions}"#))
            .contains("_bprobe")
    );
}

case!(the_tarball, INSTALLING);
fn the_tarball(t: &Test) {
    t.run("mkdir prefix");
    t.run(&format!("tar -xf {} -C prefix --strip-components 1", package(".tar.gz")));
    does_the_main_job(t, &t.file("prefix"));
}

case!(the_deb, INSTALLING);
fn the_deb(t: &Test) {
    // A database of its own spares the guest the host's, and shows that the package needs no other.
    t.run("mkdir -p root/var/lib/dpkg/updates");
    t.run("touch root/var/lib/dpkg/status");
    t.run(&format!("dpkg --root root --path-include=* --install {}", package(".deb")));
    does_the_main_job(t, &t.file("root/usr"));
    t.run("dpkg --root root --remove bprobe");
    assert!(!t.file("root/usr/bin/bprobe").exists());
}
