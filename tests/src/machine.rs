//! What the kernel under test offers, found without bprobe's help, and what a guest must offer.

use std::env;
use std::path::Path;

use crate::{ARCH, Arch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    X86,
    Arm64,
    Root,
    Uprobes,
    Kprobes,
    /// The `bpf()` system call with ring buffers.
    Bpf,
    KernelBtf,
    /// The BTF has the variable by which BPF tells an interrupt from a task.
    PreemptCount,
    /// arm64 has had BPF trampolines only since Linux 6.0.
    Fentry,
    KernelDwarf,
    /// The `dummy`, `tun` and `veth` modules can be loaded.
    Modules,
    /// `prometheus` and `promtool` are installed.
    Prometheus,
    /// The kernel whose output the manual shows.
    Linux6_12,
    /// Kubernetes' API server, etcd and kubectl are on `PATH`.
    ApiServer,
    /// This program is on `PATH`. The arm64 guest's root lacks the large ones.
    Tool(&'static str),
}

impl Feature {
    pub(crate) fn is_present(self) -> bool {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let exists = |path: &str| Path::new(path).exists();
        match self {
            Self::X86 => ARCH == Arch::X86,
            Self::Arm64 => ARCH == Arch::Arm64,
            Self::Root => rustix::process::geteuid().is_root(),
            Self::Uprobes => exists("/sys/bus/event_source/devices/uprobe"),
            Self::Kprobes => exists("/sys/bus/event_source/devices/kprobe"),
            Self::Bpf => {
                exists("/proc/sys/kernel/unprivileged_bpf_disabled")
                    && version(&release) >= vec![5, 8]
            }
            Self::KernelBtf => exists("/sys/kernel/btf/vmlinux"),
            // There the count is a member of each task.
            Self::PreemptCount if ARCH == Arch::Arm64 => Self::KernelBtf.is_present(),
            Self::PreemptCount => {
                let btf = std::fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default();
                let mut names = btf.split(|byte| *byte == 0);
                names.any(|name| matches!(name, b"__preempt_count" | b"pcpu_hot"))
            }
            Self::Fentry => {
                let is_ported = ARCH == Arch::X86 || version(&release) >= vec![6, 0];
                is_ported && Self::Bpf.is_present() && Self::KernelBtf.is_present()
            }
            Self::KernelDwarf => exists(&format!("/usr/lib/debug/boot/vmlinux-{release}")),
            Self::Modules => exists(&format!("/lib/modules/{release}/kernel/drivers/net")),
            Self::Prometheus => ["prometheus", "promtool"].into_iter().all(is_on_path),
            Self::ApiServer => ["kube-apiserver", "etcd", "kubectl"].into_iter().all(is_on_path),
            Self::Tool(name) => is_on_path(name),
            Self::Linux6_12 => version(&release).starts_with(&[6, 12]),
        }
    }
}

fn is_on_path(tool: &str) -> bool {
    let folders = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&folders).any(|folder| folder.join(tool).exists())
}

fn version(release: &str) -> Vec<u32> {
    release.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect()
}

/// The guest of `cargo xtask` that we are in.
#[derive(Clone)]
pub(crate) struct Guest {
    pub(crate) kernel: String,
    dwarf: bool,
}

impl Guest {
    pub(crate) fn current() -> Option<Self> {
        let kernel = env::var("BPROBE_GUEST").ok()?;
        Some(Self { kernel, dwarf: env::var("BPROBE_GUEST_DWARF").as_deref() != Ok("no") })
    }

    /// A skip for a promised feature would hide a broken guest, so it is a failure.
    pub(crate) fn promises(&self, feature: Feature) -> bool {
        let is_arm64 = self.kernel.starts_with("arm64");
        match feature {
            Feature::Root | Feature::Uprobes | Feature::Kprobes => true,
            Feature::Bpf | Feature::KernelBtf | Feature::Modules => self.kernel != "nobpf",
            Feature::PreemptCount => is_arm64 || matches!(self.kernel.as_str(), "6.12" | "latest"),
            Feature::Fentry => !matches!(self.kernel.as_str(), "nobpf" | "arm64-5.10"),
            Feature::KernelDwarf => self.dwarf,
            Feature::Prometheus | Feature::ApiServer => false,
            Feature::Linux6_12 => matches!(self.kernel.as_str(), "6.12" | "arm64" | "arm64-16k"),
            Feature::X86 | Feature::Tool(_) => !is_arm64,
            Feature::Arm64 => is_arm64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert!(version("5.10.0-32-cloud-amd64") > vec![5, 8]);
        assert!(version("5.4.0+") < vec![5, 8]);
    }
}
