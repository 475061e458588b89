//! Throw-away QEMU guests. A guest sees its root, as a rule the host's, under a RAM overlay, can write to the
//! workspace, and has no network but loopback.

mod apt;
mod cache;
mod initramfs;
mod kernel;
mod nobpf;
mod qemu;
mod root;

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use self::kernel::Image;
pub use self::kernel::Kernel;
use self::qemu::Machine;
pub use self::root::prepare as root;
use crate::arch::Arch;
use crate::workspace;

const POLL: Duration = Duration::from_millis(50);

pub struct Guest {
    pub kernel: Kernel,
    /// Whether the kernel's debug files are in their usual places.
    pub dwarf: bool,
    pub timeout: Duration,
}

impl Guest {
    /// Runs a command as root in the current folder, relays its output, and returns its exit status.
    pub fn run(&self, command: &[String], stdout: &mut dyn Write) -> Result<u8> {
        let (image, root) = (self.kernel.prepare()?, root::prepare(self.kernel.arch())?);
        // Everything that passes between host and guest is a file in this folder.
        let folder = tempfile::Builder::new().prefix("bprobe-guest").tempdir()?;
        let job = folder.path();
        self.write_job(job, &image, &root, command)?;
        let mut guest_stdout = File::create_new(job.join("stdout"))?;
        let mut guest_stderr = File::create_new(job.join("stderr"))?;

        let mut machine = Machine::boot(&image, &initramfs::build(&image, &root, job)?, job)?;
        let started = Instant::now();
        loop {
            let ended = machine.has_ended()?;
            io::copy(&mut guest_stdout, stdout)?;
            stdout.flush()?;
            io::copy(&mut guest_stderr, &mut io::stderr())?;
            if ended {
                break;
            }
            if started.elapsed() > self.timeout {
                let limit = humantime::format_duration(self.timeout);
                bail!("the guest still ran after {limit}; --timeout gives it longer{}", logs(job));
            }
            thread::sleep(POLL);
        }
        fs::read_to_string(job.join("status"))
            .ok()
            .and_then(|status| status.trim().parse().ok())
            .with_context(|| format!("the guest stopped before its command ended{}", logs(job)))
    }

    fn write_job(&self, job: &Path, image: &Image, root: &Path, command: &[String]) -> Result<()> {
        let quoted = |path: &Path| -> Result<String> {
            Ok(shlex::try_quote(&workspace::word(path)?)?.into_owned())
        };
        let dwarf = if self.dwarf { "yes" } else { "no" };
        fs::write(job.join("kernel-folder"), workspace::word(&image.dir)?)?;
        fs::write(job.join("workspace-folder"), workspace::word(workspace::root())?)?;
        fs::write(job.join("root-folder"), workspace::word(root)?)?;
        fs::write(job.join("borrowed-folders"), borrowed_folders(image.arch)?)?;
        fs::write(job.join("dwarf"), dwarf)?;
        fs::write(job.join("supervise.sh"), include_str!("supervise.sh"))?;
        let script = format!(
            "export BPROBE_GUEST={} BPROBE_GUEST_DWARF={dwarf}\ncd {} && exec {}\n",
            self.kernel,
            quoted(&env::current_dir()?)?,
            shlex::try_join(command.iter().map(String::as_str))?,
        );
        Ok(fs::write(job.join("command.sh"), script)?)
    }
}

/// Fetches all that a guest with this kernel needs.
pub fn prepare(kernel: Kernel) -> Result<()> {
    qemu::install(kernel.arch())?;
    kernel.prepare()?;
    root::prepare(kernel.arch()).map(drop)
}

/// The host's folders that a guest with a root of its own needs too, one a line.
fn borrowed_folders(arch: Arch) -> Result<String> {
    if arch == Arch::HOST {
        return Ok(String::new());
    }
    let mut folders = Vec::new();
    folders.extend(Some(workspace::built("")?).filter(|it| !it.starts_with(workspace::root())));
    // The fixtures' debug info names sources in these.
    folders.push(format!("/usr/{}-linux-gnu/include", arch.machine()).into());
    for parent in ["/usr/lib", "/usr/share"] {
        let entries = fs::read_dir(parent)?.flatten();
        let go = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("go-"));
        folders.extend(go.map(|entry| entry.path()));
    }
    let present = folders.iter().filter(|folder| folder.is_dir());
    present.map(|folder| Ok(workspace::word(folder)? + "\n")).collect()
}

/// The last lines of the logs that can explain a failed guest.
fn logs(job: &Path) -> String {
    let mut text = String::new();
    for name in [qemu::SHARE_LOG, qemu::CONSOLE_LOG] {
        let log = fs::read(job.join(name)).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        for line in log.lines().skip(log.lines().count().saturating_sub(40)) {
            text.push_str(&format!("\n  {name}: {line}"));
        }
    }
    text
}
