//! Packs a guest's first file system: busybox, `init.sh`, and the modules that reach the host's files.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::cmd;

use super::kernel::Image;
use crate::host;

const MODULES: [&str; 3] = ["virtio_pci", "virtiofs", "overlay"];

pub fn build(image: &Image, root: &Path, job: &Path) -> Result<PathBuf> {
    host::install(&["busybox-static", "cpio", "kmod", "xz-utils"])?;
    let sh = host::shell()?;
    sh.change_dir(sh.create_dir(job.join("initramfs"))?);
    sh.copy_file(root.join("bin/busybox"), "busybox")?;
    sh.write_file("init", include_str!("init.sh"))?;
    fs::set_permissions(sh.current_dir().join("init"), Permissions::from_mode(0o755))?;

    let Image { dir, release, .. } = image;
    let needed =
        cmd!(sh, "modprobe --config /dev/null --dirname {dir} --set-version {release} --show-depends --all {MODULES...}")
            .read()?;
    for (order, module) in modules_to_load(&needed).enumerate() {
        let plain = cmd!(sh, "xz --decompress --stdout --force {module}").quiet().output()?.stdout;
        sh.write_file(format!("modules/{order:02}.ko"), plain)?;
    }

    let archive = job.join("initramfs.cpio");
    let files = cmd!(sh, "find .").read()?;
    cmd!(sh, "cpio --create --quiet --format=newc --file {archive}").stdin(files).quiet().run()?;
    Ok(archive)
}

/// The files in modprobe's answer, each once, in the order to load them.
fn modules_to_load(answer: &str) -> impl Iterator<Item = &str> {
    let mut seen = HashSet::new();
    answer
        .lines()
        .filter_map(|line| line.strip_prefix("insmod "))
        .map(str::trim_end)
        .filter(move |path| seen.insert(*path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_each_module_once_and_no_builtin() {
        let answer = "insmod /a b/ring.ko \ninsmod /pci.ko \nbuiltin fuse\ninsmod /a b/ring.ko \n";
        assert_eq!(modules_to_load(answer).collect::<Vec<_>>(), ["/a b/ring.ko", "/pci.ko"]);
    }
}
