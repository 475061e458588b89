//! The machine that xtask runs on: its rights, its packages and its cache folder.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

/// The packages that would start a server on every address. The tests start their own, on loopback.
const SERVICES: &[&str] = &["prometheus"];

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// `program`, through sudo unless we are root already.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

/// A shell that also finds the tools that Debian keeps off a plain user's `PATH`.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.set_var("PATH", format!("{}:/usr/sbin:/sbin", sh.var("PATH")?));
    Ok(sh)
}

/// Outside the checkout, so that a fresh clone finds the kernels of earlier runs.
pub fn cache_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("no folder for the cache; set XDG_CACHE_HOME")?;
    Ok(base.join("bprobe-xtask"))
}

/// Installs those of these Debian packages that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    if !Path::new("/usr/bin/apt-get").exists() {
        eprintln!("note: no apt here; install your system's versions of: {}", packages.join(" "));
        return Ok(());
    }
    let sh = shell()?;
    let is_installed = |package: &str| {
        cmd!(sh, "dpkg-query --show --showformat '${db:Status-Status} ' {package}")
            .ignore_stderr()
            .read()
            .is_ok_and(|states| states.split(' ').any(|state| state == "installed"))
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    eprintln!("Installing {names}");
    missing.iter().filter(|name| SERVICES.contains(name)).try_for_each(|name| mask(name))?;
    apt_get(&["update"])
        .and_then(|()| apt_get(&[&["install", "--no-install-recommends"], &missing[..]].concat()))
        .with_context(|| format!("packages are missing; run as root: apt-get install {names}"))
}

/// Keeps systemd from starting a package's service, at its installation and at each boot.
fn mask(service: &str) -> Result<()> {
    if Path::new("/run/systemd/system").exists() {
        let status = as_root("systemctl").args(["mask", service]).status()?;
        ensure!(status.success(), "could not mask the service {service}");
    }
    Ok(())
}

/// Runs apt-get on the machine's own state.
pub fn apt_get(args: &[&str]) -> Result<()> {
    let status = as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=300"])
        .args(args)
        .stdout(io::stderr())
        .status()
        .context("could not start apt-get as root")?;
    ensure!(status.success(), "apt-get ended with {status}");
    Ok(())
}
