//! Downloads from any Debian suite through the machine's own mirror, leaving its apt state alone.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::arch::Arch;
use crate::host;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Suite {
    sh: Shell,
    options: Vec<String>,
}

impl Suite {
    /// Fetches the suite's package list into `dir`, which holds all of the private state.
    pub fn open(name: &str, arch: Arch, dir: &Path) -> Result<Self> {
        host::install(&["debian-archive-keyring"])?;
        let sh = host::shell()?;
        sh.change_dir(sh.create_dir(dir)?);
        for folder in ["lists/partial", "cache/archives/partial", "sources.d", "debs"] {
            sh.create_dir(folder)?;
        }
        sh.write_file("status", "")?;
        let arch = arch.name();
        let source =
            format!("deb [arch={arch} signed-by={KEYRING}] {} {name} main\n", mirror(&sh)?);
        sh.write_file("sources.list", source)?;

        let mut options: Vec<String> = [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "sources.d"),
            ("Dir::State::Lists", "lists"),
            ("Dir::State::status", "status"),
            ("Dir::Cache", "cache"),
        ]
        .map(|(key, path)| format!("-o{key}={}", dir.join(path).display()))
        .into();
        // apt's own download user can't enter a private cache folder.
        options
            .extend(["-oAPT::Sandbox::User=root", "-oAcquire::Languages=none"].map(str::to_owned));
        options.extend(["-oAcquire::Retries=3", "-qq"].map(str::to_owned));
        options.extend(["Architecture", "Architectures"].map(|key| format!("-oAPT::{key}={arch}")));

        let args = &options;
        cmd!(sh, "apt-get {args...} update --error-on=any").quiet().run().with_context(|| {
            format!("could not fetch Debian {name}; BPROBE_DEBIAN_MIRROR names another mirror")
        })?;
        Ok(Self { sh, options })
    }

    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let options = &self.options;
        let answer = cmd!(self.sh, "apt-cache {options...} depends {package}").read()?;
        let names = answer.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.map(str::to_owned).collect())
    }

    pub fn has(&self, package: &str) -> Result<bool> {
        let options = &self.options;
        let names = cmd!(self.sh, "apt-cache {options...} pkgnames {package}").read()?;
        Ok(names.lines().any(|name| name == package))
    }

    /// Unpacks a package's files that match tar's `patterns`, or all of them if there are none.
    pub fn unpack(&self, package: &str, patterns: &[String], into: &Path) -> Result<()> {
        extract(&self.download(package)?, patterns, into)
    }

    /// Unpacks these packages and all that they depend on. No install script runs.
    pub fn unpack_with_dependencies(&self, packages: &[&str], into: &Path) -> Result<()> {
        let options = &self.options;
        // The host's own settings may put the downloads elsewhere.
        let keep = "-oDir::Cache::Archives=archives";
        let how = ["--download-only", "--no-install-recommends", keep];
        cmd!(self.sh, "apt-get {options...} install {how...} {packages...}").quiet().run()?;
        let files = self.sh.read_dir("cache/archives")?;
        let mut debs = files.iter().filter(|file| file.extension() == Some("deb".as_ref()));
        debs.try_for_each(|deb| extract(deb, &[], into))
    }

    fn download(&self, package: &str) -> Result<PathBuf> {
        let options = &self.options;
        let _in_debs = self.sh.push_dir("debs");
        cmd!(self.sh, "apt-get {options...} download {package}").quiet().run()?;
        self.sh.read_dir(".")?.pop().with_context(|| format!("apt did not download {package}"))
    }
}

/// Unpacks a `.deb`, and removes it.
fn extract(deb: &Path, patterns: &[String], into: &Path) -> Result<()> {
    let sh = host::shell()?;
    let pipeline = r#"dpkg-deb --fsys-tarfile "$0" | tar --extract "$@""#;
    let how = ["--no-same-owner", "--keep-directory-symlink", "--wildcards"];
    cmd!(sh, "bash -o pipefail -c {pipeline} {deb} {how...} --directory {into} {patterns...}")
        .quiet()
        .run()?;
    Ok(sh.remove_path(deb)?)
}

fn mirror(sh: &Shell) -> Result<String> {
    if let Ok(mirror) = env::var("BPROBE_DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let configured = || -> Result<Option<String>> {
        let uris = cmd!(sh, "apt-get indextargets --format '$(REPO_URI)' 'Label: Debian'")
            .read()
            .context("guest kernels come through apt, which this machine lacks")?;
        Ok(uris.lines().next().map(str::to_owned))
    };
    if let Some(mirror) = configured()? {
        return Ok(mirror);
    }
    // apt knows a source's label only once it has fetched its lists.
    host::apt_get(&["update"])?;
    configured()?
        .context("apt has no Debian mirror here; set BPROBE_DEBIAN_MIRROR to the URL of one")
}
