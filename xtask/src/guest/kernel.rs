//! The guests' kernels: fetched from Debian once, and kept in the cache.

use std::fmt;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::cmd;

use super::apt::Suite;
use super::{cache, nobpf};
use crate::arch::Arch;
use crate::host;

/// Raise the number when the contents of a cached kernel change.
const SHELF: &str = "kernels-v1";
/// The modules whose debug files are kept. All of them would take gigabytes.
const MODULES_WITH_DWARF: [&str; 3] = ["dummy", "tun", "veth"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernel {
    /// Debian 11's
    #[value(name = "5.10")]
    Bullseye,
    /// Debian 12's
    #[value(name = "6.1")]
    Bookworm,
    /// Debian 13's
    #[value(name = "6.12")]
    Trixie,
    /// Debian unstable's
    Latest,
    /// 5.10 without bpf() and BTF, built from source on first use
    Nobpf,
    /// Debian 13's 6.12 for arm64
    Arm64,
    /// The same with pages of 16 KB
    #[value(name = "arm64-16k")]
    Arm64With16k,
    /// Debian 11's for arm64
    #[value(name = "arm64-5.10")]
    Arm64Bullseye,
}

/// A kernel's files, laid out as on a machine that runs it.
pub struct Image {
    pub dir: PathBuf,
    /// What `uname -r` prints.
    pub release: String,
    pub arch: Arch,
}

impl Image {
    pub fn vmlinux(&self) -> PathBuf {
        self.dir.join(format!("usr/lib/debug/boot/vmlinux-{}", self.release))
    }

    pub fn vmlinuz(&self) -> PathBuf {
        self.dir.join(format!("boot/vmlinuz-{}", self.release))
    }
}

impl Kernel {
    /// The kernel from the cache, where it is put first if need be.
    pub fn prepare(self) -> Result<Image> {
        let dir = cache::folder(SHELF, &self.to_string(), |work, files| self.fetch(work, files))?;
        let release = host::shell()?.read_file(dir.join("release"))?;
        Ok(Image { dir, release, arch: self.arch() })
    }

    pub fn arch(self) -> Arch {
        match self {
            Self::Arm64 | Self::Arm64With16k | Self::Arm64Bullseye => Arch::Arm64,
            _ => Arch::Amd64,
        }
    }

    /// Debian's name for the kernel's configuration.
    fn flavour(self) -> String {
        match self {
            Self::Arm64With16k => "arm64-16k".to_owned(),
            _ => format!("cloud-{}", self.arch().name()),
        }
    }

    fn fetch(self, work: &Path, files: &Path) -> Result<()> {
        host::install(&["kmod", "xz-utils"])?;
        let suite = Suite::open(self.suite(), self.arch(), &work.join("apt"))?;
        let release = match self {
            Self::Nobpf => nobpf::build(&suite, work, files)?,
            _ => unpack_kernel(&suite, &self.flavour(), files)?,
        };
        let sh = host::shell()?;
        sh.create_dir(files.join("usr/lib/debug/lib/modules"))?;
        cmd!(sh, "depmod --basedir {files} {release}").quiet().run()?;
        Ok(sh.write_file(files.join("release"), release)?)
    }

    fn suite(self) -> &'static str {
        match self {
            Self::Bullseye | Self::Nobpf | Self::Arm64Bullseye => "bullseye",
            Self::Bookworm => "bookworm",
            Self::Trixie | Self::Arm64 | Self::Arm64With16k => "trixie",
            Self::Latest => "sid",
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Unpacks the suite's current kernel of this flavour, and returns its release.
fn unpack_kernel(suite: &Suite, flavour: &str, files: &Path) -> Result<String> {
    let release = suite
        .dependencies(&format!("linux-image-{flavour}-dbg"))?
        .iter()
        .find_map(|name| Some(name.strip_prefix("linux-image-")?.strip_suffix("-dbg")?.to_owned()))
        .with_context(|| format!("the suite has no {flavour} kernel with debug files"))?;

    // Newer suites spread a kernel over several packages.
    for part in ["image", "base", "binary", "modules"] {
        let package = format!("linux-{part}-{release}");
        if suite.has(&package)? {
            suite.unpack(&package, &[], files)?;
        }
    }
    let mut debug_files = vec!["*/vmlinux*".to_owned()];
    debug_files.extend(MODULES_WITH_DWARF.map(|name| format!("*/{name}.ko*")));
    suite.unpack(&format!("linux-image-{release}-dbg"), &debug_files, files)?;

    // They also keep the modules under /usr, and the image among the modules.
    if !files.join("lib").exists() {
        symlink("usr/lib", files.join("lib"))?;
    }
    let vmlinuz = files.join(format!("boot/vmlinuz-{release}"));
    if !vmlinuz.exists() {
        fs::create_dir_all(files.join("boot"))?;
        fs::copy(files.join(format!("lib/modules/{release}/vmlinuz")), vmlinuz)
            .context("the kernel's packages hold no vmlinuz")?;
    }
    Ok(release)
}
