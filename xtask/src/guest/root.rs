//! The root file system of a guest that can't run the host's programs: Debian's packages, only unpacked.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::apt::Suite;
use super::cache;
use crate::arch::Arch;

/// Raise the number when the contents of a cached root change.
const SHELF: &str = "roots-v1";

const PACKAGES: &[&str] = &[
    "?essential busybox-static mawk",
    // What the cases run.
    "binutils crun gcc iproute2 kmod libc6-dev mount openssl procps runc xz-utils",
    // What the fixtures are linked with, or load.
    "libc++-dev libc++abi-dev libc6-dbg libjemalloc2 libmimalloc2.0 libstdc++6 libtcmalloc-minimal4",
    "musl-dev",
];

/// Links that the packages' install scripts would make. Those scripts can't run on the host.
const LINKS: [(&str, &str); 3] =
    [("usr/bin/awk", "mawk"), ("usr/bin/cc", "gcc"), ("usr/bin/which", "which.debianutils")];

/// The root of a guest of this architecture.
pub fn prepare(arch: Arch) -> Result<PathBuf> {
    if arch == Arch::HOST {
        return Ok("/".into());
    }
    // The host's own release has the libraries that its cross compilers link with.
    let release = host_release()?;
    cache::folder(SHELF, &format!("{release}-{}", arch.name()), |work, files| {
        unpack(&Suite::open(&release, arch, &work.join("apt"))?, files)
    })
}

fn host_release() -> Result<String> {
    let facts = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let name = facts.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    Ok(name.context("/etc/os-release names no Debian release")?.trim_matches('"').to_owned())
}

fn unpack(suite: &Suite, root: &Path) -> Result<()> {
    for folder in ["bin", "lib", "sbin"] {
        fs::create_dir_all(root.join("usr").join(folder))?;
        symlink(format!("usr/{folder}"), root.join(folder))?;
    }
    let packages = Vec::from_iter(PACKAGES.iter().flat_map(|group| group.split(' ')));
    suite.unpack_with_dependencies(&packages, root)?;
    for (link, target) in LINKS {
        symlink(target, root.join(link))?;
    }
    for name in ["passwd", "group"] {
        let master = root.join(format!("usr/share/base-passwd/{name}.master"));
        fs::copy(master, root.join("etc").join(name))?;
    }
    Ok(fs::write(root.join("etc/hosts"), "127.0.0.1 localhost guest\n")?)
}
