//! What holds for any text, and at the limits.

use probe_testing::seeded;
use proptest::prelude::*;
use proptest::sample::select;

use super::show::OPERATORS;
use super::{action, whole};

const PIECES: &str = "begin kprobe:f u:./a:\"b.c:1\" i:1s $1 $# $x @ @m { } ( ) [ ] / , ; : .. . = += ++ \
    * - ? 1 1e3 \"s\" \" ' é m m( macro if else for while let struct enum sizeof uint8 config import \
    getopt( str( \n #define #ifdef #else #endif /* */ // \\";

/// Expressions as `show` writes them.
fn expression() -> impl Strategy<Value = String> {
    let leaf = select(&["7", "$x", "@m", "pid", "\"s\"", "$t.0.1", "true"][..]);
    leaf.prop_map(str::to_owned).prop_recursive(5, 40, 3, |inner| {
        let pair = (inner.clone(), inner.clone());
        prop_oneof![
            (pair.clone(), select(&OPERATORS[..]))
                .prop_map(|((a, b), op)| format!("({a} {op} {b})")),
            (select(&["-", "!", "~", "*", "(uint8)", "(struct s*)"][..]), inner.clone())
                .prop_map(|(op, a)| format!("({op}{a})")),
            pair.clone().prop_map(|(a, b)| format!("f({a}, @n[({a}, {b})])")),
            (pair, inner).prop_map(|((a, b), c)| format!("({a} ? {b} : {c})")),
        ]
    })
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_text_gives_a_tree_or_a_message(
        start in select(&["", "begin { ", "macro m(a) { a } begin { $x = "][..]),
        pieces in prop::collection::vec(
            (select(PIECES.split(' ').collect::<Vec<_>>()), select(&["", " "][..])),
            0..12,
        ),
    ) {
        let text: String = pieces.iter().flat_map(|(piece, space)| [*piece, *space]).collect();
        if let Err(error) = whole(&format!("{start}{text} }}")) {
            prop_assert_eq!(error.exit_status(), 2);
            prop_assert!(error.to_plain_text().starts_with("error: "));
        }
    }

    #[test]
    fn a_tree_reads_back_from_its_text(value in expression()) {
        let text = format!("$v = {value};");
        prop_assert_eq!(action(&text).unwrap(), format!("{{ {text} }}"));
    }

    #[test]
    fn macros_and_defines_give_what_they_stand_for(value in expression()) {
        let plain = whole(&format!("begin /{value}/ {{ $v = {value} * 2 }}")).unwrap();
        for definition in ["macro twice(n) { n * 2 }", "#define twice(n) (n) * 2\n"] {
            let text = format!("{definition} begin /{value}/ {{ $v = twice({value}) }}");
            // `(pid) * 2` is no cast, so the define needs no care either.
            prop_assert_eq!(&whole(&text).unwrap(), &plain);
        }
    }
}

#[test]
fn depth_is_limited_in_every_shape() {
    let shapes = [
        ("(", ")"),
        ("- ", ""),
        ("(uint8)", ""),
        ("f(", ")"),
        ("@m[", "]"),
        ("{ ", " }"),
        ("if (1) { ", " }"),
        ("if (1) { 1; } else ", ""),
        ("while (1) { ", " }"),
        ("1 ? 1 : ", ""),
        ("", " + 1"),
        ("", ".a"),
        ("(", " + 1 + 1 + 1)"),
        ("m(", ")"),
        ("D(", ")"),
    ];
    for (before, after) in shapes {
        let nested = |depth: usize| {
            let (before, after) = (before.repeat(depth), after.repeat(depth));
            let core = if before.is_empty() { "$x" } else { "{ 1 }" };
            whole(&format!(
                "#define D(a) (a)\nmacro m(a) {{ -a }} begin {{ {before}{core}{after} }}"
            ))
        };
        assert!(nested(40).is_ok(), "{before}{after}");
        // Whatever these give, it must fit the stack.
        (0..8).for_each(|step| drop(nested(60 + step * 19)));
        let error = nested(3000).unwrap_err();
        assert!(error.message().contains("200 deep"), "{before}{after}: {}", error.message());
    }
    let records = format!("{} begin {{}}", "struct { ".repeat(3000));
    assert!(whole(&records).unwrap_err().message().contains("200 deep"));
}

#[test]
fn size_is_limited() {
    let doubled = format!("{}1{}", "two(".repeat(40), ")".repeat(40));
    let cases = [
        (format!("macro two(a) {{ (a, a) }} begin {{ {doubled} }}"), "500000 parts"),
        (format!("#define two(a) (a, a)\nbegin {{ {doubled} }}"), "500000 tokens"),
        (format!("begin {{}}{}", " ".repeat(1 << 20)), "longer than 1 MB"),
    ];
    for (text, says) in cases {
        assert!(whole(&text).unwrap_err().message().contains(says), "{says}");
    }
}
