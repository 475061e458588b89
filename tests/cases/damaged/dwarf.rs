//! DWARF that goes in circles, nests without end, or says the same thing a billion times.

use probe_tests::*;

use super::{build, check};

/// A program of one function, and macros that write entries of DWARF 4.
const PRELUDE: &str = r#"
    .globl main; .type main, @function
    main: .cfi_startproc; xor %eax, %eax; ret; .cfi_endproc; .size main, 3

    .macro kind code, tag, children, attributes:vararg
        .pushsection .debug_abbrev; .uleb128 \code, \tag, \children, \attributes, 0, 0; .popsection
    .endm
    kind 1, 0x11, 1, 0x13, 0x0b
    .macro unit; .long 9f - . - 4; .short 4; .long 0; .byte 8, 1, 12; .endm
    kind 2, 0x2e, 1, 3, 8, 0x11, 1, 0x12, 0x0b, 0x40, 0x18
    .macro function base:vararg=0x9c; .byte 2; .asciz "main"; .quad main; .byte 3; expression \base; .endm
    kind 3, 0x34, 0, 3, 8, 0x49, 0x13, 2, 0x18
    .macro variable type, place:vararg; .byte 3; .asciz "it"; .long \type - start; expression \place; .endm
    .macro expression bytes:vararg; .uleb128 2f - 1f; 1: .byte \bytes; 2:; .endm
    kind 4, 0x24, 0, 3, 8, 0x0b, 0x0b, 0x3e, 0x0b
    kind 5, 0x13, 1, 3, 8, 0x0b, 0x0b
    .macro record; .byte 5; .asciz "odd"; .byte 8; .endm
    kind 6, 0x0d, 0, 0x49, 0x13
    .macro anonymous type; .byte 6; .long \type - start; .endm
    kind 7, 0x0d, 0, 3, 8, 0x49, 0x13
    .macro member type; .byte 7; .asciz "part"; .long \type - start; .endm
    kind 8, 0x16, 0, 3, 8, 0x49, 0x13
    .macro typedef type; .byte 8; .asciz "alias"; .long \type - start; .endm
    kind 9, 0x0b, 1, 0x11, 1, 0x12, 0x0b
    .macro block; .byte 9; .quad main; .byte 3; .endm
    kind 10, 0x2e, 0, 3, 8, 0x55, 0x17
    .macro scattered; .byte 10; .asciz "main"; .long 0; .endm
    kind 11, 0x34, 0, 0x31, 0x13
    .macro instance origin; .byte 11; .long \origin - start; .endm
    kind 12, 0x11, 0, 0x10, 0x17
    .macro close; .byte 0; .endm

    .section .debug_info
    start: unit
    int: .byte 4; .asciz "int"; .byte 4, 5
"#;

fn with_entries(t: &Test, entries: &str) {
    let ending = ".section .debug_info; .byte 0; 9: .section .debug_abbrev; .byte 0";
    build(t, "s", &format!("{PRELUDE}\n{entries}\n{ending}\n"), "");
}

case!(types_that_hold_themselves, ANYWHERE.x86_only());
fn types_that_hold_themselves(t: &Test) {
    for members in ["member odd", ".rept 2000; anonymous odd; .endr; member int"] {
        with_entries(
            t,
            &format!("odd: record; {members}; close; function; variable odd, 0x53; close"),
        );
        check(t, "explain -x ./program main+2 it", 2, &["more than 60 KB"]);
        check(t, "explain -x ./program main+2 it.other", 2, &["no member `other`"]);
        check(t, "type -x ./program odd", 0, &["struct odd: 8 bytes"]);
    }
    with_entries(t, "alias: typedef alias; function; variable alias, 0x53; close");
    check(t, "explain -x ./program main+2 it", 2, &["doesn't say how to read"]);
}

case!(types_that_nest_without_end, ANYWHERE.x86_only());
fn types_that_nest_without_end(t: &Test) {
    // Each member's type is one step from the last, which has been read by then.
    let chain = |count, link: fn(usize) -> String| {
        let variables: String = (1..count).map(link).collect();
        let members: String = (0..count).map(|at| format!("typeof(v{at}) m{at};")).collect();
        format!("int v0; {variables} struct odd {{ {members} }} odd; int main() {{}}")
    };
    let pointers = chain(400, |at| format!("typeof(v{}) {}v{at};", at - 1, "*".repeat(50)));
    let prototypes = chain(20, |at| format!("void (*v{at})(typeof(v{0}), typeof(v{0}));", at - 1));
    for source in [pointers, prototypes] {
        build(t, "c", &source, "-g");
        check(t, "type -x ./program odd", 0, &["<too complex a type>"]);
    }
    with_entries(
        t,
        "alias: .rept 100000; 3: typedef 3b+11; .endr; function; variable alias, 0x53; close",
    );
    check(t, "explain -x ./program main+2 it", 2, &["doesn't say how to read"]);
}

case!(huge_arrays, ANYWHERE.x86_only());
fn huge_arrays(t: &Test) {
    let source = "struct { long numbers[1L << 58]; char text[1L << 60]; } *vast;
                  struct { struct {} nothing[60][60][60][60][60][60]; } *hollow;
                  int main() {}";
    build(t, "c", source, "-g");
    check(t, "explain -x ./program main '*vast' 'vast->numbers[1L << 62]' --emit bpf", 0, &[]);
    check(t, "explain -x ./program main '*hollow'", 2, &["more than 60 KB"]);
}

case!(scopes_that_nest_without_end, ANYWHERE.x86_only());
fn scopes_that_nest_without_end(t: &Test) {
    with_entries(t, "function; .rept 100000; block; .endr; variable int, 0x53");
    check(t, "vars -x ./program main+2", 0, &["`main` is left out", "4096 deep"]);
}

case!(an_entry_that_is_its_own_origin, ANYWHERE.x86_only());
fn an_entry_that_is_its_own_origin(t: &Test) {
    with_entries(t, "function; own: instance own; variable int, 0x35, 0x9f; close");
    check(t, "vars -x ./program main", 0, &["int it  5"]);
}

case!(locations_that_never_end, ANYWHERE.x86_only());
fn locations_that_never_end(t: &Test) {
    for place in [
        // A jump to itself, a branch to its own condition, and a sum that doubles in a loop.
        "0x2f, -3, -1",
        "0x70, 0, 0x28, -5, -1, 0x2f, -8, -1",
        "0x70, 0, 0x12, 0x22, 0x2f, -5, -1",
        // A call of itself, and a pointer to itself.
        "0x98, own - start, 0",
        "0xf2, own - start, 0, 0, 0, 0, 0xf2, own - start, 0, 0, 0, 0",
        // An offset from a frame base that is an offset from itself.
        "0x91, 0, 0x06",
    ] {
        with_entries(t, &format!("function 0x91, 0; own: variable int, {place}; close"));
        check(t, "explain -x ./program main+2 it", 2, &["error: `it` "]);
    }
}

case!(entries_that_share_one_long_list, ANYWHERE.x86_only());
fn entries_that_share_one_long_list(t: &Test) {
    let ranges = ".section .debug_ranges; .rept 20000; .quad main, main + 3; .endr; .quad 0, 0";
    with_entries(t, &format!(".rept 20000; scattered; .endr; {ranges}"));
    check(t, "list -x ./program --inlines", 0, &["partly left out", "main"]);

    let units =
        ".byte 0; 9: .rept 20000; .long 12; .short 4; .long 0; .byte 8, 12; .long 0; .endr; unit";
    let lines = r#".text; .file 1 "odd.c"; .rept 20000; .loc 1 1; nop; .endr"#;
    with_entries(t, &format!("{units}; {lines}"));
    check(t, "lines -x ./program odd.c", 0, &["partly left out"]);
}
