//! `cargo xtask dist`: a tarball and a `.deb`, each with one static binary, man pages and completions,
//! and an OCI image of that binary.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::arch::Arch;
use crate::{host, image, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LARGEST_BINARY: u64 = 15_000_000;
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/bprobe"),
    ("zsh", "zsh/vendor-completions/_bprobe"),
    ("fish", "fish/vendor_completions.d/bprobe.fish"),
];

pub struct Packages {
    pub binary: PathBuf,
    pub files: [PathBuf; 3],
}

/// Makes them for both architectures, or only around the binary that `BPROBE` names.
pub fn build_all() -> Result<Vec<PathBuf>> {
    let architectures = match workspace::ready_bprobe()? {
        Some(ready) => vec![Arch::of_program(&ready)?],
        None => Arch::ALL.to_vec(),
    };
    // A missing target should not show only after the first build.
    if architectures.len() > 1 {
        architectures.iter().try_for_each(|arch| arch.add_rust_target())?;
    }
    let mut files = Vec::new();
    for arch in architectures {
        files.extend(build(arch)?.files);
    }
    Ok(files)
}

/// Makes them in `target/dist`, around the binary that `BPROBE` names or else a new one.
pub fn build(arch: Arch) -> Result<Packages> {
    host::install(&["dpkg", "gzip", "libc6-dev", "tar"])?;
    let (sh, folder) = (host::shell()?, workspace::built("dist")?);
    let built = workspace::static_bprobe(arch, "release")?;
    sh.change_dir(sh.create_dir(&folder)?);
    remove_earlier(&sh, arch)?;
    let root = folder.join(format!("root-{}", arch.name()));
    let binary = root.join("usr/bin/bprobe");
    cmd!(sh, "install -D {built} {binary}").quiet().run()?;
    let size = binary.metadata()?.len();
    // A ready binary may be a quicker, larger build. The cases that install a package still check its size.
    let fits = size < LARGEST_BINARY || workspace::ready_bprobe()?.is_some();
    ensure!(fits, "the binary has {size} bytes, and may have {LARGEST_BINARY}");

    add_documents(&sh, &root, arch)?;
    sh.write_file(root.join("DEBIAN/control"), control(arch, size))?;
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    let name = format!("bprobe-{VERSION}-{}-linux", arch.machine());
    let files = [
        format!("{name}.tar.gz"),
        format!("bprobe_{VERSION}_{}.deb", arch.name()),
        format!("{name}.oci.tar"),
    ];
    let ([tarball, deb, archive], rename) = (&files, format!("--transform=s,^usr,{name},"));
    // zsh looks in a vendor's folder only under /usr.
    let local = "--transform=s,zsh/vendor-completions,zsh/site-functions,";
    cmd!(sh, "tar -czf {tarball} --owner=0 --group=0 --sort=name {rename} {local} -C {root} usr")
        .quiet()
        .run()?;
    // Every dpkg reads gzip.
    cmd!(sh, "dpkg-deb -Zgzip --root-owner-group --build {root} {deb}")
        .quiet()
        .ignore_stdout()
        .run()?;
    let notices = ["copyright", "LICENSE-APACHE", "LICENSE-MIT"];
    let notices = notices.map(|name| format!("usr/share/doc/bprobe/{name}"));
    let in_image = [&["usr/bin/bprobe".to_owned()], &notices[..]].concat();
    image::pack(&sh, &root, &in_image, arch, VERSION, &folder.join(archive))?;
    Ok(Packages { binary, files: files.map(|file| folder.join(file)) })
}

/// Removes what earlier runs made for this architecture, whatever its version.
fn remove_earlier(sh: &Shell, arch: Arch) -> Result<()> {
    for path in sh.read_dir(".")? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.contains(arch.name()) || name.contains(arch.machine()) {
            sh.remove_path(&path)?;
        }
    }
    Ok(())
}

/// The command that starts a static program of this architecture here.
fn launcher(arch: Arch) -> Result<String> {
    if arch == Arch::HOST {
        return Ok("env".to_owned());
    }
    host::install(&["qemu-user"])?;
    Ok(format!("qemu-{}", arch.machine()))
}

fn add_documents(sh: &Shell, root: &Path, arch: Arch) -> Result<()> {
    let (launcher, bprobe) = (launcher(arch)?, root.join("usr/bin/bprobe"));
    let _share = sh.push_dir(sh.create_dir(root.join("usr/share"))?);
    cmd!(sh, "{launcher} {bprobe} man-pages man/man1").quiet().run()?;
    cmd!(sh, "gzip -9 --no-name --recursive man").quiet().run()?;
    for (shell, file) in COMPLETIONS {
        sh.write_file(file, cmd!(sh, "{launcher} {bprobe} completions {shell}").read()? + "\n")?;
    }
    sh.write_file("doc/bprobe/copyright", copyright(arch)?)?;
    let manual = ["README.md", "docs", "LICENSE-APACHE", "LICENSE-MIT"];
    let manual = manual.map(|name| workspace::root().join(name));
    Ok(cmd!(sh, "cp -r {manual...} doc/bprobe").quiet().run()?)
}

/// Names all that is linked in, each with its licence.
fn copyright(arch: Arch) -> Result<String> {
    let listing = "tree --locked --package probe-user --edges normal,no-proc-macro --prefix none";
    let output = workspace::cargo()
        .args(listing.split(' '))
        .args(["--format", "{p}: {l}", "--target", &arch.rust_target()])
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let listed = String::from_utf8(output.stdout)?;
    let crates: BTreeSet<&str> = listed
        .lines()
        .filter(|line| !line.starts_with("probe-"))
        .map(|line| line.trim_end_matches(" (*)"))
        .collect();
    Ok(format!(
        "bprobe is licensed under {}.\n\nThe binary also holds the GNU C Library (LGPL-2.1-or-later), \
         Rust's standard library\n(MIT OR Apache-2.0) and these crates:\n\n{}\n",
        env!("CARGO_PKG_LICENSE"),
        Vec::from_iter(crates).join("\n")
    ))
}

fn control(arch: Arch, size: u64) -> String {
    format!(
        "Package: bprobe\nVersion: {VERSION}\nArchitecture: {}\nMaintainer: The bprobe project\n\
         Section: devel\nPriority: optional\nInstalled-Size: {}\n\
         Description: trace a live kernel or program by its source names\n \
         Shows values, stacks and histograms at any function, source line or marker,\n \
         through eBPF or tracefs, with no rebuild and no compiler.\n",
        arch.name(),
        size.div_ceil(1024)
    )
}
