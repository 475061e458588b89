//! Builds Linux 5.10 without the bpf() system call and BTF: the kind of kernel the fallback is for.

use std::path::Path;
use std::thread;

use anyhow::Result;
use xshell::cmd;

use super::apt::Suite;
use crate::host;

const SOURCE: &str = "linux-source-5.10";

/// What is turned on, on top of `tinyconfig`.
const ENABLED: &[&str] = &[
    // The machine.
    "64BIT SMP ACPI PCI PCI_MSI HYPERVISOR_GUEST PARAVIRT KVM_GUEST HIGH_RES_TIMERS",
    "PRINTK TTY SERIAL_8250 SERIAL_8250_CONSOLE",
    // The way to the host's files.
    "BLK_DEV_INITRD VIRTIO_MENU VIRTIO_PCI FUSE_FS VIRTIO_FS OVERLAY_FS SHMEM TMPFS TMPFS_XATTR",
    // What ordinary programs expect.
    "BINFMT_ELF BINFMT_SCRIPT MULTIUSER PROC_FS PROC_SYSCTL SYSFS DEVTMPFS UNIX98_PTYS CGROUPS",
    "FUTEX EPOLL EVENTFD SIGNALFD TIMERFD POSIX_TIMERS FILE_LOCKING ADVISE_SYSCALLS NET INET UNIX",
    // Tracing.
    "FTRACE KPROBES KPROBE_EVENTS UPROBE_EVENTS SYNTH_EVENTS HIST_TRIGGERS STACKTRACE DEBUG_FS",
    "MODULES KALLSYMS KALLSYMS_ALL DEBUG_KERNEL DEBUG_INFO",
    // Code and addresses as in a distribution's kernel.
    "CC_OPTIMIZE_FOR_PERFORMANCE UNWINDER_ORC RELOCATABLE RANDOMIZE_BASE KERNEL_GZIP",
];
const DISABLED: &str = "BPF_SYSCALL DEBUG_INFO_BTF CC_OPTIMIZE_FOR_SIZE UNWINDER_GUESS KERNEL_XZ";

/// Builds in `work`, installs into `files`, and returns the release.
pub fn build(suite: &Suite, work: &Path, files: &Path) -> Result<String> {
    host::install(&["build-essential", "bc", "bison", "flex", "libelf-dev"])?;
    eprintln!("Building it from source, which takes about 7 minutes on two cores");
    suite.unpack(SOURCE, &[], work)?;
    let sh = host::shell()?;
    sh.change_dir(work);
    cmd!(sh, "tar --extract --file usr/src/{SOURCE}.tar.xz").quiet().run()?;
    sh.change_dir(SOURCE);

    let enable =
        ENABLED.iter().flat_map(|group| group.split(' ')).flat_map(|name| ["--enable", name]);
    let disable = DISABLED.split(' ').flat_map(|name| ["--disable", name]);
    let jobs = thread::available_parallelism()?.to_string();
    for step in [
        cmd!(sh, "make --silent tinyconfig"),
        cmd!(sh, "bash scripts/config {enable...} {disable...} --set-str LOCALVERSION -nobpf"),
        cmd!(sh, "make --silent olddefconfig"),
        cmd!(sh, "make --silent --jobs={jobs} bzImage"),
    ] {
        step.quiet().ignore_stdout().run()?;
    }

    let release = cmd!(sh, "make --silent kernelrelease").read()?;
    let boot = sh.create_dir(files.join("boot"))?;
    let debug = sh.create_dir(files.join("usr/lib/debug/boot"))?;
    let modules = sh.create_dir(files.join("lib/modules").join(&release))?;
    sh.copy_file("arch/x86/boot/bzImage", boot.join(format!("vmlinuz-{release}")))?;
    sh.copy_file(".config", boot.join(format!("config-{release}")))?;
    sh.copy_file("vmlinux", debug.join(format!("vmlinux-{release}")))?;
    // modprobe learns from this list that the guest needs no module to boot.
    sh.copy_file("modules.builtin", modules.join("modules.builtin"))?;
    sh.copy_file("modules.builtin.modinfo", modules.join("modules.builtin.modinfo"))?;
    sh.write_file(modules.join("modules.order"), "")?;
    Ok(release)
}
