//! The checkout: where it is, and building its programs.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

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
    if let Some(ready) = ready_bprobe()? {
        return Ok(ready);
    }
    build(&["build", "--release", "--package", "probe-user"])?;
    built("release/bprobe")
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

/// Only the last link differs from a release build, so the two share all else.
pub fn static_bprobe() -> Result<PathBuf> {
    let command = "rustc --locked --release --package probe-user --bin bprobe -- \
        -C target-feature=+crt-static -C strip=symbols";
    // On x86-64 Rust links with lld, which can fold the many equal copies of generic functions.
    let script = concat!("-Clink-arg=-T", env!("CARGO_MANIFEST_DIR"), "/src/no_unwind_tables.ld");
    let for_lld = cfg!(target_arch = "x86_64").then_some(["-Clink-arg=-Wl,--icf=all", script]);
    build(&Vec::from_iter(command.split(' ').chain(for_lld.into_iter().flatten())))?;
    built("release/bprobe")
}

/// Builds the program that holds the end-to-end cases.
pub fn build_cases() -> Result<PathBuf> {
    build(&["build", "--package", "probe-tests"])?;
    built("debug/e2e")
}

fn build(args: &[&str]) -> Result<()> {
    let status = cargo().args(args).status().context("could not start cargo")?;
    ensure!(status.success(), "`cargo {}` failed", args.join(" "));
    Ok(())
}

/// A path as a word of a guest's command line.
pub fn word(path: &Path) -> Result<String> {
    let text =
        path.to_str().with_context(|| format!("{} is not UTF-8; move it", path.display()))?;
    Ok(text.to_owned())
}
