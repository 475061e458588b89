//! The checkout: where it is, and building its programs.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;

pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// A path under cargo's target folder, found from xtask's own place in it.
pub fn built(path: &str) -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("xtask is not in a target folder")?;
    Ok(target.join(path))
}

/// The binary that `BPROBE` names, or else a release build: an emulated guest is too slow for any other.
pub fn bprobe() -> Result<PathBuf> {
    if let Some(ready) = ready_bprobe_for(Arch::HOST)? {
        return Ok(ready);
    }
    build(Arch::HOST, "build --release --package probe-user", &[], "release/bprobe")
}

pub fn ready_bprobe() -> Result<Option<PathBuf>> {
    let Some(ready) = env::var_os("BPROBE").filter(|path| !path.is_empty()).map(PathBuf::from)
    else {
        return Ok(None);
    };
    ensure!(
        ready.is_file(),
        "BPROBE names {}, which is no file; unset it to build",
        ready.display()
    );
    Ok(Some(path::absolute(ready)?))
}

/// The binary that `BPROBE` names, which must be for this architecture.
pub fn ready_bprobe_for(arch: Arch) -> Result<Option<PathBuf>> {
    let Some(ready) = ready_bprobe()? else { return Ok(None) };
    let own = Arch::of_program(&ready)?;
    ensure!(
        own == arch,
        "BPROBE names a binary for {}, and this needs one for {}; unset it to build, or choose \
         guests with --only-guests and -k",
        own.name(),
        arch.name()
    );
    Ok(Some(ready))
}

/// The binary that `BPROBE` names, or else a static build with this cargo profile. Only the last
/// link differs from a plain build, so the two share all else.
pub fn static_bprobe(arch: Arch, profile: &str) -> Result<PathBuf> {
    if let Some(ready) = ready_bprobe_for(arch)? {
        return Ok(ready);
    }
    let command = format!("rustc --locked --profile {profile} --package probe-user --bin bprobe");
    build(arch, &command, &static_link_flags(arch)?, &format!("{profile}/bprobe"))
}

fn static_link_flags(arch: Arch) -> Result<Vec<String>> {
    let script = concat!("-Clink-arg=-T", env!("CARGO_MANIFEST_DIR"), "/src/no_unwind_tables.ld");
    // lld can fold the many equal copies of generic functions.
    let folding = "-Clink-arg=-Wl,--icf=all";
    let flags = ["--", "-Ctarget-feature=+crt-static", "-Cstrip=symbols", folding, script];
    let mut flags = Vec::from(flags.map(str::to_owned));
    // Rust takes the lld that it ships only for x86-64, unless gcc is pointed at it.
    if arch != Arch::Amd64 {
        let linkers = word(&Arch::HOST.rust_folder()?.join("bin/gcc-ld"))?;
        flags.extend([format!("-Clink-arg=-B{linkers}"), "-Clink-arg=-fuse-ld=lld".to_owned()]);
    }
    Ok(flags)
}

/// Builds the program that holds the end-to-end cases.
pub fn build_cases(arch: Arch) -> Result<PathBuf> {
    build(arch, "build --package probe-tests", &[], "debug/e2e")
}

/// Runs a cargo command, and gives the path of the file that it makes.
fn build(arch: Arch, command: &str, last_arguments: &[String], file: &str) -> Result<PathBuf> {
    let mut cargo = cargo();
    arch.select(cargo.args(command.split(' ')))?;
    let status = cargo.args(last_arguments).status().context("could not start cargo")?;
    ensure!(status.success(), "`cargo {command}` failed for {}", arch.name());
    match arch == Arch::HOST {
        true => built(file),
        false => built(&format!("{}/{file}", arch.rust_target())),
    }
}

/// A path as a word of a guest's command line.
pub fn word(path: &Path) -> Result<String> {
    let text =
        path.to_str().with_context(|| format!("{} is not UTF-8; move it", path.display()))?;
    Ok(text.to_owned())
}
