//! Raw addresses and offsets. A probe inside an instruction would corrupt the program.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::symbols::source_name;
use probe_host::error::{Error, Result};

use super::{CodeSpot, Copy};

pub(super) fn resolve(binary: &'static Binary, typed: u64) -> Result<CodeSpot> {
    // `nm` prints a module's addresses from the start of their section.
    let text = binary
        .layout()
        .filter(|file| file.is_relocatable())
        .and_then(|file| file.section_named(".text"));
    checked(binary, typed.saturating_add(text.map_or(0, |section| section.range.start)))
}

pub(super) fn in_function(copies: &[Copy], offset: u64) -> Result<Vec<CodeSpot>> {
    let out_of_line: Vec<&Copy> = copies.iter().filter(|copy| !copy.is_inlined()).collect();
    let copy = match out_of_line[..] {
        [copy] => copy,
        [] => {
            return Err(Error::request(
                "an offset needs an out-of-line function, and this one is only inlined",
            )
            .hint("name a line: FUNC:N"));
        }
        _ => {
            let addresses: Vec<_> = out_of_line
                .iter()
                .take(6)
                .filter_map(|copy| copy.binary.shown_address(copy.address))
                .map(|address| format!("{:#x}", address.wrapping_add(offset)))
                .collect();
            let error = Error::request(format!(
                "{} functions have this name, and an offset means something else in each",
                out_of_line.len()
            ));
            return Err(error.hint(format!(
                "pick one with FUNC@FILE, or by address: {}",
                addresses.join(", ")
            )));
        }
    };
    let address = copy.address.saturating_add(offset);
    if let Some(size) = copy
        .symbol
        .map(|symbol| symbol.size)
        .filter(|size| copy.address != 0 && (1..=offset).contains(size))
    {
        return Err(Error::request(format!("`{}` is only {size} bytes long", copy.name))
            .hint("`bprobe explain --disasm` shows its instructions"));
    }
    let mut spot = checked(copy.binary, address)?;
    spot.symbol = copy.symbol.or(spot.symbol);
    Ok(vec![spot])
}

fn checked(binary: &'static Binary, address: u64) -> Result<CodeSpot> {
    let shown = |address| format!("{:#x}", binary.shown_address(address).unwrap_or(address));
    if !binary.is_code(address) {
        return Err(Error::request(format!(
            "{} is not in the code of {}",
            shown(address),
            binary.name
        ))
        .hint("give an instruction's address as `nm` or `objdump -d` prints it"));
    }
    let code = binary.instructions(address);
    match code.iter().rfind(|instruction| instruction.address <= address) {
        Some(instruction) if instruction.address == address => {}
        Some(instruction) => {
            let starts = [instruction.address, instruction.end()];
            let with_offset = |start: u64| match binary.function_symbol(start) {
                Some(symbol) => {
                    format!(
                        "{} ({}+{})",
                        shown(start),
                        source_name(symbol.name),
                        start - symbol.address
                    )
                }
                None => shown(start),
            };
            let error =
                Error::request(format!("{} is in the middle of an instruction", shown(address)));
            return Err(error
                .hint(format!("instructions start at {}", starts.map(with_offset).join(" and "))));
        }
        // The kernel decodes its own code before it takes a probe.
        None if !binary.is_user() => {}
        None => {
            let error = Error::request(format!(
                "no known function holds {}, so it can't be checked to start an instruction",
                shown(address)
            ));
            return Err(binary.explain_missing_dwarf(error));
        }
    }
    Ok(CodeSpot::at(binary, address))
}
