//! Starts QEMU and the virtiofs daemons that share the host's folders with it.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::kernel::Image;
use crate::arch::Arch;
use crate::{host, workspace};

pub const CONSOLE_LOG: &str = "console.log";
pub const SHARE_LOG: &str = "virtiofsd.log";

const MEMORY: &str = "4G";
/// The daemon as a package of its own, as in Debian 13.
const STANDALONE_VIRTIOFSD: &str = "/usr/libexec/virtiofsd";
/// The daemon that came with QEMU up to 7.2, as in Debian 12. It needs root.
const BUNDLED_VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";

/// An emulated guest's CPUs take turns. With a thread for each, one may keep running code that the
/// kernel has patched on another: a tracepoint then stays silent, or a stale breakpoint panics the guest.
const EMULATION: &str = "tcg,thread=single";

/// The CPU has pointer authentication and BTI, as servers do. Arm's own signing algorithm and SVE are
/// slow to emulate, so it signs with QEMU's and has no SVE.
const ARM64_HARDWARE: &[&str] =
    &["-machine", "virt", "-accel", EMULATION, "-cpu", "max,pauth-impdef=on,sve=off"];

/// A running guest, which stops when this is dropped.
pub struct Machine {
    qemu: Owned,
    _daemons: Vec<Owned>,
}

impl Machine {
    pub fn boot(image: &Image, initramfs: &Path, job: &Path) -> Result<Self> {
        install(image.arch)?;
        let program = format!("qemu-system-{}", image.arch.machine());
        let (hardware, boot_options) = match image.arch {
            Arch::Amd64 => (x86_hardware(), "console=ttyS0 reboot=t"),
            Arch::Arm64 => (ARM64_HARDWARE, "console=ttyAMA0"),
        };
        let mut qemu = Command::new(&program);
        qemu.current_dir(job)
            .stdin(Stdio::null())
            .args(hardware)
            .args(["-nodefaults", "-no-reboot", "-display", "none", "-smp", "2", "-m", MEMORY])
            // virtiofs daemons read and write the guest's memory directly.
            .args(["-object", &format!("memory-backend-memfd,id=memory,share=on,size={MEMORY}")])
            .args(["-machine", "memory-backend=memory"])
            .args(["-serial", &format!("file:{CONSOLE_LOG}")])
            .args([
                "-append",
                &format!("{boot_options} quiet panic=-1 mitigations=off cryptomgr.notests"),
            ])
            .arg("-kernel")
            .arg(image.vmlinuz())
            .arg("-initrd")
            .arg(initramfs);

        let log = File::create(job.join(SHARE_LOG))?;
        let mut daemons = Vec::new();
        for (tag, folder) in
            [("host", Path::new("/")), ("workspace", workspace::root()), ("job", job)]
        {
            // Listening before either side starts leaves no race between them.
            let socket = UnixListener::bind(job.join(format!("{tag}.socket")))?;
            let daemon = virtiofsd(folder)?
                .stdin(OwnedFd::from(socket))
                .stdout(Stdio::null())
                .stderr(log.try_clone()?)
                .spawn()
                .context("could not start virtiofsd")?;
            daemons.push(Owned(daemon));
            qemu.args(["-chardev", &format!("socket,id={tag},path={tag}.socket")]);
            qemu.args(["-device", &format!("vhost-user-fs-pci,chardev={tag},tag={tag}")]);
        }
        let qemu = Owned(
            qemu.spawn().with_context(|| format!("could not start {program}; install QEMU"))?,
        );
        Ok(Self { qemu, _daemons: daemons })
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.qemu.0.try_wait()?.is_some())
    }
}

pub fn install(arch: Arch) -> Result<()> {
    host::install(match arch {
        Arch::Amd64 => &["qemu-system-x86"],
        Arch::Arm64 => &["qemu-system-arm"],
    })?;
    if !Path::new(BUNDLED_VIRTIOFSD).exists() && !Path::new(STANDALONE_VIRTIOFSD).exists() {
        host::install(&["virtiofsd"])?;
    }
    Ok(())
}

/// The daemon for one folder, which takes its listening socket as stdin.
fn virtiofsd(folder: &Path) -> Result<Command> {
    let mut daemon;
    if Path::new(STANDALONE_VIRTIOFSD).exists() {
        daemon = Command::new(STANDALONE_VIRTIOFSD);
        // An overlay can't cross into a submount of its lower layer.
        daemon.args(["--sandbox=none", "--cache=always", "--no-announce-submounts"]);
        daemon.arg("--shared-dir").arg(folder);
    } else {
        let allowed = host::as_root("true").status().is_ok_and(|status| status.success());
        ensure!(allowed, "{BUNDLED_VIRTIOFSD} needs root; run this as root, or set up sudo");
        let source = workspace::word(folder)?.replace('\\', r"\\").replace(',', r"\,");
        daemon = host::as_root(BUNDLED_VIRTIOFSD);
        daemon.args(["-o", &format!("source={source},sandbox=chroot,cache=always,log_level=warn")]);
    }
    daemon.args(["--fd=0", "--thread-pool-size=0"]);
    Ok(daemon)
}

fn x86_hardware() -> &'static [&'static str] {
    // Some virtual machines have /dev/kvm without the CPU's support, and a guest then hangs.
    let cpu_virtualises = fs::read_to_string("/proc/cpuinfo")
        .is_ok_and(|info| info.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm")));
    if cpu_virtualises && File::options().read(true).write(true).open("/dev/kvm").is_ok() {
        &["-accel", "kvm", "-cpu", "host"]
    } else {
        // The model has no AVX, which is slow to emulate.
        &["-accel", EMULATION, "-cpu", "Nehalem"]
    }
}

/// A child process that does not outlive its owner.
struct Owned(Child);

impl Drop for Owned {
    fn drop(&mut self) {
        // A daemon under sudo can't be signalled, but it ends by itself once QEMU has gone.
        if self.0.kill().is_ok() {
            let _ = self.0.wait();
        }
    }
}
