//! The architectures that bprobe is built for, and what it takes to build for another than this machine's.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use xshell::cmd;

use crate::host;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// Its name in Debian and in OCI images.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// Its name in `uname -m`, and in the names of compilers and of QEMU.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    pub fn of_program(path: &Path) -> Result<Self> {
        let mut header = [0; 20];
        File::open(path)
            .and_then(|mut file| file.read_exact(&mut header))
            .with_context(|| format!("could not read {}", path.display()))?;
        match header {
            [0x7f, b'E', b'L', b'F', .., 62, 0] => Ok(Self::Amd64),
            [0x7f, b'E', b'L', b'F', .., 183, 0] => Ok(Self::Arm64),
            _ => bail!("{} is no program for x86-64 or arm64", path.display()),
        }
    }

    /// Makes a cargo command build for this architecture, and installs what that takes.
    pub fn select(self, cargo: &mut Command) -> Result<()> {
        if self == Self::HOST {
            return Ok(());
        }
        let (gcc, target) = (format!("{}-linux-gnu-gcc", self.machine()), self.rust_target());
        let compiler = format!("gcc-{}-linux-gnu", self.machine().replace('_', "-"));
        host::install(&[&compiler, &format!("libc6-dev-{}-cross", self.name())])?;
        self.add_rust_target()?;
        cargo.args(["--target", &target, "--config", &format!("target.{target}.linker='{gcc}'")]);
        Ok(())
    }

    pub fn add_rust_target(self) -> Result<()> {
        let target = self.rust_target();
        if self.rust_folder()?.join("lib").exists() {
            return Ok(());
        }
        let sh = host::shell()?;
        cmd!(sh, "rustup target add {target}").run().with_context(|| {
            format!(
                "Rust's standard library for {target} is missing, and rustup could not add it; \
                 install that target in the way that you installed Rust"
            )
        })
    }

    /// Where the toolchain keeps this target's libraries and tools.
    pub fn rust_folder(self) -> Result<PathBuf> {
        let sh = host::shell()?;
        let sysroot = cmd!(sh, "rustc --print sysroot").read()?;
        Ok(Path::new(&sysroot).join("lib/rustlib").join(self.rust_target()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_header_names_its_architecture() {
        let own = std::env::current_exe().unwrap();
        assert_eq!(Arch::of_program(&own).unwrap(), Arch::HOST);
        let manifest = Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml");
        assert!(Arch::of_program(&manifest).unwrap_err().to_string().contains("is no program"));
    }
}
