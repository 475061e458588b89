//! Files that unpack to too much, names without end, and paths that lead to no file.

use std::fs;

use probe_tests::*;

use super::{build, check, sections};

const MAIN: &str = "int main(int count, char **words) { return count; }\n";

/// A zstd frame of so many MB of zeros, at 32 bytes each. `window` is its exponent, less 10.
fn zeros(megabytes: usize, window: u8) -> Vec<u8> {
    let (header, block, last) =
        ([0x28, 0xb5, 0x2f, 0xfd, 0, window << 3], [2, 0, 16, 0], [1, 0, 0]);
    [&header[..], &block.repeat(megabytes * 8), &last].concat()
}

case!(a_module_that_unpacks_without_end, ANYWHERE);
fn a_module_that_unpacks_without_end(t: &Test) {
    fs::write(t.file("bomb.ko.zst"), zeros(8000, 10)).unwrap();
    t.run("sh -c 'head -c 100M /dev/zero | xz -0 >bomb.ko.xz'");
    for module in ["bomb.ko.zst", "bomb.ko.xz"] {
        check(t, &format!("list -m ./{module}"), 1, &[module, "unpacks to more than"]);
    }
    fs::write(t.file("wide.ko.zst"), zeros(8000, 30)).unwrap();
    check(t, "list -m ./wide.ko.zst", 1, &["wide.ko.zst", "too much memory"]);
}

case!(a_section_that_unpacks_without_end, ANYWHERE);
fn a_section_that_unpacks_without_end(t: &Test) {
    for (claimed, why) in [(3u64 << 30, "unpacks to more than"), (100, "its header")] {
        // The kind of compression, the size and the alignment.
        let header = [2, claimed, 1].map(u64::to_le_bytes).concat();
        fs::write(t.file("bomb"), [header, zeros(8000, 10)].concat()).unwrap();
        build(t, "s", ".globl main; .type main, @function; main: ret", "");
        t.run("objcopy --add-section .debug_info=bomb program");
        mark_as_compressed(t, ".debug_info");
        check(t, "explain -x ./program main", 0, &[".debug_info of", "left out", why]);
    }
}

/// Sets `SHF_COMPRESSED` on a section of `./program`, without a look at its content.
fn mark_as_compressed(t: &Test, name: &str) {
    let mut bytes = fs::read(t.file("program")).unwrap();
    let (_, range) = sections(&bytes).into_iter().find(|(own, _)| own == name).unwrap();
    // A header has the flags, the address, the offset and the size in a row.
    let place = [range.start, range.len()].map(usize::to_le_bytes).concat();
    let offset = bytes.windows(place.len()).rposition(|window| window == place).unwrap();
    bytes[offset - 15] |= 8;
    fs::write(t.file("program"), bytes).unwrap();
}

case!(a_program_for_another_architecture, ANYWHERE);
fn a_program_for_another_architecture(t: &Test) {
    const E_MACHINE: usize = 18;
    const EM_RISCV: u8 = 243;
    build(t, "c", MAIN, "");
    let mut bytes = fs::read(t.file("program")).unwrap();
    bytes[E_MACHINE] = EM_RISCV;
    fs::write(t.file("program"), bytes).unwrap();
    check(t, "explain -x ./program main", 2, &["for x86-64", "it is for Riscv64"]);
}

case!(too_many_sections, ANYWHERE);
fn too_many_sections(t: &Test) {
    const HEADER: usize = 64;
    build(t, "c", MAIN, "");
    let mut bytes = fs::read(t.file("program")).unwrap();
    // With a count of 0, the true one is the size of the first section.
    let first = usize::from_le_bytes(bytes[40..48].try_into().unwrap());
    bytes[60..62].fill(0);
    bytes[first + 32..][..8].copy_from_slice(&300_000usize.to_le_bytes());
    fs::write(t.file("program"), &bytes).unwrap();
    check(t, "list -x ./program", 2, &["section header"]);
    bytes.resize(first + 300_000 * HEADER, 0);
    fs::write(t.file("program"), bytes).unwrap();
    check(t, "list -x ./program", 2, &["more than 262144 sections"]);
}

case!(symbols_that_share_one_long_name, ANYWHERE);
fn symbols_that_share_one_long_name(t: &Test) {
    let function = |name: String| format!(".type {name}, @function; {name}: ret\n");
    let names = (0..5000).map(|number| format!("f{number}")).chain(["x".repeat(500_000)]);
    build(t, "s", &format!(".globl main; main: {}", names.map(function).collect::<String>()), "");
    let mut bytes = fs::read(t.file("program")).unwrap();
    let place = |name: &str| sections(&bytes).into_iter().find(|(own, _)| own == name).unwrap().1;
    let (symbols, names) = (place(".symtab"), place(".strtab"));
    let long = bytes[names].windows(3).position(|window| window == b"xxx").unwrap() as u32;
    for symbol in bytes[symbols].chunks_mut(24) {
        symbol[..4].copy_from_slice(&long.to_le_bytes());
    }
    fs::write(t.file("program"), bytes).unwrap();
    check(t, "list -x ./program 'f*'", 0, &["some symbols", "left out"]);
}

case!(mangled_names_that_double_or_nest_stay_mangled, ANYWHERE);
fn mangled_names_that_double_or_nest_stay_mangled(t: &Test) {
    // Each argument of `f` is a `p` of the one before, twice.
    let pairs =
        "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars().map(|at| format!("S0_IS{at}_S{at}_E"));
    let doubling = format!("_Z1fI1pIiiE{}Evv", pairs.collect::<String>());
    let nested =
        [format!("_Z1fI{}iEvv", "P".repeat(50_000)), format!("_R{}C1a", "Nv".repeat(50_000))];
    for name in nested.into_iter().chain([doubling]) {
        build(t, "s", &format!(".globl main; main: .type {name}, @function; {name}: ret"), "");
        check(t, "list -x ./program", 0, &[&name]);
    }
}

case!(paths_that_lead_to_no_file, ANYWHERE);
fn paths_that_lead_to_no_file(t: &Test) {
    t.run("sh -c 'mkfifo pipe; ln -s loop loop; mkdir folder; ln -s /dev/zero device'");
    for path in ["pipe", "loop", "folder", "device"] {
        build(t, "c", &format!("#line 1 \"{path}\"\n{MAIN}"), "-g");
        check(t, "explain -x ./program 'main;*'", 2, &["can't find the source file"]);

        fs::write(t.file("link"), format!("{path}\0\0\0\0\0\0\0\0\0\0")).unwrap();
        t.run("objcopy --add-section .gnu_debugaltlink=link program shared");
        check(t, "explain -x ./shared main count", 2, &[&format!("needs {path}")]);
        t.run("objcopy --strip-debug --add-section .gnu_debuglink=link program linked");
        check(t, "explain -x ./linked main count", 2, &["has no DWARF"]);

        build(t, "c", MAIN, "-g -gsplit-dwarf");
        t.run(&format!("sh -c 'ln -sfn {path} program.dwo; ln -sfn {path} program.dwp'"));
        check(t, "explain -x ./program main count", 2, &["program.dwo is missing"]);
        t.run("rm program.dwo program.dwp");
    }
}

case!(source_files_without_end, ANYWHERE);
fn source_files_without_end(t: &Test) {
    t.run("sh -c 'truncate -s 8G large; yes \"\" | head -n 5000000 >long'");
    for (path, why) in [
        ("large", "more than 64 MB"),
        ("long", "4000000 lines"),
        ("/proc/self/pagemap", "no line with code matches"),
    ] {
        build(t, "c", &format!("#line 1 \"{path}\"\n{MAIN}"), "-g");
        check(t, "explain -x ./program 'main;*'", 2, &[why]);
    }
}
