//! Places and values where the obvious answer is a wrong one.

use probe_tests::*;

fixture!(CALLS, "calls", r#"gcc -O0 -g -Wno-psabi subtle_calls.c -o "$OUT""#);
fixture!(CALLS_CLANG, "calls", r#"clang -O0 -g subtle_calls.c -o "$OUT""#);
fixture!(CONVENTIONS, "conventions", r#"gcc -O2 -g conventions.c -o "$OUT""#);
fixture!(CONVENTIONS_CLANG, "conventions", r#"clang -O2 -g conventions.c -o "$OUT""#);
fixture!(NAMES, "names", r#"g++ -O0 -g subtle_names.cc -o "$OUT""#);
fixture!(NAMES_CLANG, "names", r#"clang++ -O0 -g subtle_names.cc -o "$OUT""#);
fixture!(FLOW, "flow", r#"gcc -O2 -g subtle_flow.c -o "$OUT""#);
fixture!(FLOW_BARE, "flow", r#"gcc -O2 subtle_flow.c -o "$OUT""#);
fixture!(PICK_FIXED, "pick", r#"gcc -g -fno-pie -no-pie subtle_pick.c -o "$OUT""#);
fixture!(
    TWINS,
    "twins",
    r#"gcc -g -c -DUNIT=1 -DFIRST=a -DSECOND=b -DNAME=first subtle_twins.c -o "$OUT.1.o"
    gcc -g -c -DUNIT=2 -DFIRST=b -DSECOND=a -DNAME=second subtle_twins.c -o "$OUT.2.o"
    gcc -g -DUNIT=0 subtle_twins.c "$OUT".[12].o -o "$OUT""#
);
// The library stands in the folders `own` and `other`. `pick` has an RPATH, `pick-late` a RUNPATH.
fixture!(
    PICK,
    "pick",
    r#"dir=$(dirname "$OUT")
    for copy in own other; do
        mkdir -p "$dir/$copy"
        gcc -g -shared -fPIC -DONLY_LIBRARY -Wl,-soname,libpick.so subtle_pick.c -o "$dir/$copy/libpick.so"
    done
    link() { gcc -DONLY_MAIN subtle_pick.c -L"$dir/own" -lpick -Wl,-rpath,'$ORIGIN/own' "$@"; }
    link -Wl,--disable-new-dtags -o "$OUT"
    link -Wl,--enable-new-dtags -o "$OUT-late""#
);
// The location of `level` becomes a register, 30 times DW_OP_abs, and DW_OP_stack_value.
fixture!(
    MANY_ABS,
    "abs",
    r#"echo 'int main(void) { return 0; } int level;' | clang -g -gdwarf-4 -S -x c - -o - |
    sed -z 's/\.byte\t9 *# DW_AT_location\n\t\.byte\t3\n\t\.quad\tlevel\n/.byte 33, 0x70, 0\n.fill 30, 1, 0x19\n.byte 0x9f\n/' |
    clang -x assembler - -o "$OUT""#,
    Arch::X86
);

/// The values at each hit.
fn values(t: &Test, program: &Fixture, arguments: &str) -> Value {
    t.attach_to(program, "", arguments).trace().field("values")
}

case!(unusual_parameters_without_optimisation, USER);
fn unusual_parameters_without_optimisation(t: &Test) {
    for program in [&CALLS, &CALLS_CLANG] {
        assert_eq!(values(t, program, "after_vector n"), json!([{"n": 42}]));
        assert_eq!(values(t, program, "windows a b"), json!([{"a": 3, "b": 4}]));
        assert_eq!(values(t, program, "after_wide z"), json!([{"z": 10}]));
    }
    // For arm64, clang 14 leaves this parameter out of its DWARF.
    for program in x86_or_arm64::<&[_]>(&[&CALLS, &CALLS_CLANG], &[&CALLS]) {
        assert_eq!(values(t, program, "after_wide w.value"), json!([{"value": 9}]));
    }
    assert_eq!(values(t, &CALLS_CLANG, "wide_first a"), json!([{"a": 11}]));
    if x86_or_arm64(true, false) {
        assert_eq!(values(t, &CALLS_CLANG, "wide_first $arg2"), json!([{"arg2": 11}]));
    } else {
        t.attach_to(&CALLS_CLANG, "", "wide_first $arg2").refused(&["optimized out"]);
    }
    for program in [&NAMES, &NAMES_CLANG] {
        assert_eq!(values(t, program, "Heir::Heir q r"), json!([{"q": 11, "r": 22}]));
        assert_eq!(values(t, program, "pinned p.k n"), json!([{"k": 7, "n": 8}]));
    }
}

case!(a_slot_is_not_read_before_the_prologue_fills_it, ANYWHERE.x86_only());
fn a_slot_is_not_read_before_the_prologue_fills_it(t: &Test) {
    for point in ["plain+1 x", "plain+4 x"] {
        t.bprobe(&format!("explain -x {CALLS} {point}")).refused(&["optimized out"]);
    }
}

case!(a_name_means_the_one_in_the_nearest_namespace, USER);
fn a_name_means_the_one_in_the_nearest_namespace(t: &Test) {
    for program in [&NAMES, &NAMES_CLANG] {
        let exprs = "own=count other=a::count 'size=sizeof(Item)' 'red=(int)Light::Red'";
        assert_eq!(
            values(t, program, &format!("b::inside {exprs}")),
            json!([{"own": 2, "other": 1, "size": 8, "red": 5}])
        );
        for (expr, choices) in [
            ("count", ["a::count", "b::count"]),
            ("'sizeof(Item)'", ["a::Item", "b::Item"]),
            ("Red", ["Color::Red", "Light::Red"]),
        ] {
            t.bprobe(&format!("explain -x {program} outside {expr}")).refused(&choices);
        }
    }
}

case!(an_enumerator_computes_as_an_int, USER);
fn an_enumerator_computes_as_an_int(t: &Test) {
    assert_eq!(values(t, &CALLS, "plain 'above=x > ONE'"), json!([{"above": 0}]));
    let shown = t.attach_to(&CALLS, "", "plain shown=ONE").output().stdout;
    assert!(shown.contains("shown=ONE"), "{shown}");
}

case!(members_of_base_classes, USER.only(Backend::Bpf));
fn members_of_base_classes(t: &Test) {
    assert_eq!(values(t, &NAMES, "derived 'leaf->x'"), json!([{"x": 2}]));
    t.bprobe(&format!("explain -x {NAMES} derived 'both->x'")).refused(&["several base classes"]);
    assert_eq!(values(t, &NAMES, "Heir::get shared"), json!([{"shared": 3}]));

    let script = "uprobe:derived { @kept = *args.leaf; }";
    let run = t.bprobe(&format!("run -x {NAMES} -e '{script}'")).on_test_backend();
    let printed = run.command(&NAMES.to_string()).output().stdout;
    assert!(printed.contains("@kept: { .Base::x = 1, .x = 2 }"), "{printed}");
}

case!(structs_that_only_look_alike_are_not_merged, ANYWHERE);
fn structs_that_only_look_alike_are_not_merged(t: &Test) {
    t.bprobe(&format!("explain -x {TWINS} use 'p->a'")).refused(&["no one definition"]);
}

case!(a_peeled_loop_fires_on_every_turn, USER.on_arm64(&[FLOW]));
fn a_peeled_loop_fires_on_every_turn(t: &Test) {
    // For arm64, gcc marks the start of this line before the test that ends the loop.
    assert_eq!(t.attach_to(&FLOW, "", "peeled:3 i").trace().column("i"), json!([0, 1, 2, 3]));
}

case!(calls_that_bypass_a_probed_head_get_a_note, ANYWHERE);
fn calls_that_bypass_a_probed_head_get_a_note(t: &Test) {
    let has_note = |arguments: String| {
        t.bprobe(&format!("explain -x {arguments}")).output().stderr.contains("`split.part.0`")
    };
    assert!(has_note(format!("{FLOW_BARE} split")));
    assert!(has_note(format!("{FLOW} --no-inlines split")));
    assert!(has_note(format!("{FLOW} 'spli*'")));
    assert!(!has_note(format!("{FLOW} split")));
}

case!(an_ifunc_choice_may_be_an_immediate_or_in_the_got, USER);
fn an_ifunc_choice_may_be_an_immediate_or_in_the_got(t: &Test) {
    assert_eq!(values(t, &PICK_FIXED, "work x"), json!([{"x": 7}]));
    let trace = t.attach("-x libpick work x").command(&PICK.to_string()).trace();
    assert_eq!(trace.column("x"), json!([7]));
}

case!(a_library_is_the_one_that_the_loader_takes, USER);
fn a_library_is_the_one_that_the_loader_takes(t: &Test) {
    let other = PICK.path().with_file_name("other").display().to_string();
    for (program, variable, value) in [
        (format!("{PICK}"), "LD_LIBRARY_PATH", other.clone()),
        (format!("{PICK}-late"), "LD_LIBRARY_PATH", other.clone()),
        (format!("{PICK}"), "LD_PRELOAD", format!("{other}/libpick.so")),
    ] {
        let trace = t.attach("-x libpick fast x").env(variable, &value).command(&program).trace();
        assert_eq!(trace.column("x"), json!([7]), "{program} with {variable}");
    }
}

case!(padding_and_old_characters_do_not_split_keys, USER);
fn padding_and_old_characters_do_not_split_keys(t: &Test) {
    for key in ["*k", "k[0..1]", "l", "k->name[0..8]:string"] {
        let trace = t.attach_to(&CALLS, "", &format!("keyed --count --by '{key}'")).trace();
        let counts: Vec<_> = trace.rows("count").iter().map(|row| row["count"].clone()).collect();
        assert_eq!(counts, [20], "{key}");
    }
}

case!(expressions_that_multiply_are_bounded, ANYWHERE);
fn expressions_that_multiply_are_bounded(t: &Test) {
    let nested =
        (0..12).fold("x".to_owned(), |from, _| format!("strlen(str(((char *)x)[{from}..9]))"));
    t.bprobe(&format!("explain -x {CALLS} plain '{nested}'")).refused(&["too many steps"]);
}

case!(a_location_that_multiplies_is_bounded, ANYWHERE.x86_only());
fn a_location_that_multiplies_is_bounded(t: &Test) {
    t.bprobe(&format!("explain -x {MANY_ABS} main level:u32")).refused(&["can't reach"]);
}

case!(the_convention_gives_what_dwarf_lacks_at_an_entry, USER);
fn the_convention_gives_what_dwarf_lacks_at_an_entry(t: &Test) {
    for program in [&CONVENTIONS, &CONVENTIONS_CLANG] {
        let expected = json!([{"span": {"first": 5, "second": 6}, "open": true}]);
        assert_eq!(values(t, program, "described_late"), expected);
        assert_eq!(values(t, program, "stored_late"), json!([{"ticket": {"only": 41}}]));
    }
}

case!(microsofts_convention, USER.x86_only());
fn microsofts_convention(t: &Test) {
    for program in [&CONVENTIONS, &CONVENTIONS_CLANG] {
        assert_eq!(
            values(t, program, "build%return height '$retval'"),
            json!([{"height": 9, "retval": {"width": 8, "height": 9, "depth": 7}}])
        );
        assert_eq!(values(t, program, "unit%return '$retval.depth'"), json!([{"depth": 3}]));
    }
    assert_eq!(values(t, &CALLS, "windows+0 a b"), json!([{"a": 3, "b": 4}]));
}
