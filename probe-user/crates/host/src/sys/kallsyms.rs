//! The running kernel's symbols.

use std::fs;
use std::sync::LazyLock;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelSymbol {
    pub name: String,
    pub module: Option<String>,
    /// 0 without the right to see it.
    pub address: u64,
    pub is_text: bool,
}

/// Read once. Where the kernel keeps no list, it is empty.
pub fn all() -> &'static [KernelSymbol] {
    static ALL: LazyLock<Vec<KernelSymbol>> = LazyLock::new(read);
    &ALL
}

/// The list as it is now, with the modules that have come since [`all`] read it.
pub fn read() -> Vec<KernelSymbol> {
    parse(&String::from_utf8_lossy(&fs::read("/proc/kallsyms").unwrap_or_default()))
}

/// Reads lines of the form `ADDRESS KIND NAME`, which may end in a tab and `[MODULE]`.
pub fn parse(text: &str) -> Vec<KernelSymbol> {
    text.lines().filter_map(parse_line).collect()
}

pub fn parse_line(line: &str) -> Option<KernelSymbol> {
    let (address, rest) = line.split_once(' ')?;
    let (kind, rest) = rest.split_at_checked(2)?;
    let in_module = rest.strip_suffix(']').and_then(|rest| rest.rsplit_once("\t["));
    Some(KernelSymbol {
        name: in_module.map_or(rest, |(name, _)| name).to_owned(),
        module: in_module.map(|(_, module)| module.to_owned()),
        address: u64::from_str_radix(address, 16).ok()?,
        is_text: matches!(kind, "t " | "T " | "w " | "W "),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_kernel_and_module_symbols_and_skips_the_rest() {
        let symbols = parse(
            "ffffffff81000000 T _text\n0000000000000000 D jiffies\n\nnot a symbol\n\
             ffffffffc0001000 t tun_open\t[tun]",
        );
        let fields = symbols.iter().map(|s| (&*s.name, s.module.as_deref(), s.address, s.is_text));
        assert_eq!(
            fields.collect::<Vec<_>>(),
            [
                ("_text", None, 0xffff_ffff_8100_0000, true),
                ("jiffies", None, 0, false),
                ("tun_open", Some("tun"), 0xffff_ffff_c000_1000, true),
            ]
        );
    }
}
