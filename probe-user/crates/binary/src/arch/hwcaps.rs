//! The subfolders in which glibc's loader looks for libraries that are built for this CPU.

use std::path::PathBuf;

use probe_common::arch::Arch;

/// The levels of the x86-64 psABI, each with the flags of `/proc/cpuinfo` that it adds. arm64 has none.
const LEVELS: [(&str, &str); 3] = [
    ("x86-64-v2", "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3"),
    ("x86-64-v3", "avx avx2 bmi1 bmi2 f16c fma abm movbe"),
    ("x86-64-v4", "avx512f avx512bw avx512cd avx512dq avx512vl"),
];

const BASE: &str = match Arch::HOST {
    Arch::X86_64 => "x86_64",
    Arch::Arm64 => "aarch64",
};

pub struct Cpu {
    is_intel: bool,
    flags: Vec<String>,
}

impl Cpu {
    /// Without the features that `glibc.cpu.hwcaps=-AVX2,…` in `GLIBC_TUNABLES` turns off.
    pub fn this_one(tunables: &str) -> Self {
        use std::io::BufRead;
        let file = std::fs::File::open("/proc/cpuinfo").map(std::io::BufReader::new);
        let lines = file.into_iter().flat_map(BufRead::lines).map_while(Result::ok);
        let first_cpu = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        Self::parse(&first_cpu.join("\n"), tunables)
    }

    fn parse(info: &str, tunables: &str) -> Self {
        let masks = tunables.split(':').filter_map(|it| it.strip_prefix("glibc.cpu.hwcaps="));
        let off = masks.flat_map(|list| list.split(',')).filter_map(|name| name.strip_prefix('-'));
        let off = Vec::from_iter(off.map(|name| name.to_lowercase().replace("lzcnt", "abm")));
        let flags = info.lines().find_map(|line| line.strip_prefix("flags")).unwrap_or_default();
        let flags = flags.split_whitespace().map(String::from).filter(|it| !off.contains(it));
        Self { is_intel: info.contains("GenuineIntel"), flags: flags.collect() }
    }

    fn has(&self, flags: &str) -> bool {
        flags.split(' ').all(|wanted| self.flags.iter().any(|flag| flag == wanted))
    }

    /// The subfolders of `glibc-hwcaps`, best first.
    pub fn levels(&self) -> Vec<PathBuf> {
        let count = LEVELS.iter().take_while(|(_, flags)| self.has(flags)).count();
        LEVELS[..count]
            .iter()
            .rev()
            .map(|(name, _)| format!("glibc-hwcaps/{name}").into())
            .collect()
    }

    /// `$PLATFORM`. glibc has names of its own only for Intel's CPUs.
    pub fn platform(&self) -> &'static str {
        match self.is_intel {
            true if self.has("avx512cd avx512er avx512pf") => "xeon_phi",
            true if self.has("avx2 fma bmi1 bmi2 abm movbe popcnt") => "haswell",
            _ => BASE,
        }
    }

    /// Each selection of the legacy names, from `tls/haswell/avx512_1/x86_64` down to `x86_64`.
    pub fn legacy_subfolders(&self) -> Vec<PathBuf> {
        let has_avx512 = self.is_intel && self.has("avx512cd avx512bw avx512dq avx512vl");
        let names = [Some("tls"), Some(self.platform()), has_avx512.then_some("avx512_1")];
        let names = Vec::from_iter(
            names.into_iter().flatten().chain((Arch::HOST == Arch::X86_64).then_some(BASE)),
        );
        let selection = |bits: u32| {
            let is_chosen = |at: &usize| bits >> (names.len() - 1 - at) & 1 == 1;
            (0..names.len()).filter(is_chosen).map(|at| names[at]).collect()
        };
        (1..1 << names.len()).rev().map(selection).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_needs_all_below_it() {
        let info = format!("flags : {}", LEVELS.map(|(_, flags)| flags).join(" "));
        assert_eq!(Cpu::parse(&info, "").levels().len(), 3);
        let masked = Cpu::parse(&info, "glibc.malloc.check=1:glibc.cpu.hwcaps=-ERMS,-AVX2");
        assert_eq!(masked.levels(), [PathBuf::from("glibc-hwcaps/x86-64-v2")]);
    }
}
