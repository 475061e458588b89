//! The running kernel's addresses for a plan's anchors.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};

use probe_common::plan::{Anchor, KernelCode};
use probe_host::error::{Doing, Error, Result};
use probe_host::sys::{kallsyms, modules, rights};

const SYMBOLS: &str = "/proc/kallsyms";

/// The address of each anchor, in their order.
pub fn resolve(anchors: &[Anchor]) -> Result<Vec<u64>> {
    let names: Vec<&str> = anchors
        .iter()
        .filter_map(|anchor| match anchor {
            Anchor::Symbol(name) => Some(name.as_str()),
            Anchor::Section { .. } => None,
        })
        .collect();
    let symbols = if names.is_empty() {
        HashMap::new()
    } else {
        File::open(SYMBOLS)
            .and_then(|file| find_symbols(BufReader::new(file), &names))
            .doing(|| format!("read {SYMBOLS}"))?
    };
    let address = |anchor: &Anchor| match anchor {
        Anchor::Symbol(name) => symbols.get(name.as_str()).copied().ok_or_else(|| {
            Error::system(format!("the running kernel lists no symbol `{name}` in {SYMBOLS}"))
        }),
        Anchor::Section { module, name } => section_start(module, name),
    };
    let addresses = anchors.iter().map(address).collect::<Result<Vec<u64>>>()?;
    if !addresses.is_empty() && addresses.iter().all(|address| *address == 0) {
        return Err(
            Error::system("the kernel hides its addresses").hint(rights::how_to_see_addresses())
        );
    }
    Ok(addresses)
}

/// The same instruction of vmlinux as a distance from `_stext`, if the kernel refused its name
/// because a module has that name too.
pub(super) fn without_namesake(code: &KernelCode, refusal: &io::Error) -> Option<KernelCode> {
    if refusal.raw_os_error() != Some(libc::EADDRNOTAVAIL)
        || code.module.is_some()
        || code.unique.is_some()
    {
        return None;
    }
    let addresses =
        resolve(&[Anchor::TEXT, &code.symbol].map(|name| Anchor::Symbol(name.into()))).ok()?;
    let distance = addresses.last()?.checked_sub(*addresses.first()?)?.checked_add(code.offset)?;
    Some(KernelCode { unique: Some((Anchor::TEXT.into(), distance)), ..code.clone() })
}

/// The kernel makes the list as it is read, and slowly, so this stops at the last match.
fn find_symbols<'a>(list: impl BufRead, names: &[&'a str]) -> io::Result<HashMap<&'a str, u64>> {
    let mut wanted = names.to_vec();
    let mut found = HashMap::new();
    for line in list.lines() {
        let line = line?;
        let Some(symbol) = kallsyms::parse_line(&line).filter(|it| it.module.is_none()) else {
            continue;
        };
        let is_this = |name: &mut &str| *name == symbol.name;
        found.extend(wanted.extract_if(.., is_this).map(|name| (name, symbol.address)));
        if wanted.is_empty() {
            break;
        }
    }
    Ok(found)
}

pub(super) fn section_start(module: &str, name: &str) -> Result<u64> {
    let path = format!("{}/sections/{name}", modules::folder(module).display());
    let what = || format!("find where `{name}` of the module {module} is loaded, in {path}");
    let text = fs::read_to_string(&path)
        .doing(what)
        .map_err(|error| error.hint(format!("this takes root, and `modprobe {module}` first")))?;
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).doing(what)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_symbols_of_vmlinux_are_found() {
        let list = "ffffffff81000000 T _text\nffffffffc0001000 t init\t[loop]\n";
        let found = find_symbols(list.as_bytes(), &["_text", "init"]).unwrap();
        assert_eq!(found, HashMap::from([("_text", 0xffff_ffff_8100_0000)]));
    }
}
