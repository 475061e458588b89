//! Texts, and the trees or errors that they give.

use std::cell::RefCell;

use expect_test::expect;
use probe_testing::seeded;
use proptest::prelude::*;

use super::*;
use crate::lang::ast::{Expr, ExprKind};
use crate::lang::testing::table;

fn show_type(ty: &TypeName) -> String {
    format!("{:?}{:?}", ty.base, ty.derived)
}

fn show(expr: &Expr) -> String {
    match &expr.kind {
        ExprKind::Integer { value, bits, signed: true } => {
            format!("{}s{bits}", value.cast_signed())
        }
        ExprKind::Integer { value, bits, .. } => format!("{value}u{bits}"),
        ExprKind::Float(value) => format!("{value:?}"),
        ExprKind::String(bytes) => format!("\"{}\"", bytes.escape_ascii()),
        ExprKind::Name(name) => name.clone(),
        ExprKind::Variable(name) => name.clone(),
        ExprKind::Register(register) => register.to_string(),
        ExprKind::Member { of, name, .. } => format!("(. {} {name})", show(of)),
        ExprKind::Index { of, index } => format!("([] {} {})", show(of), show(index)),
        ExprKind::Slice { of, from, to } => {
            format!("(.. {} {} {})", show(of), show(from), show(to))
        }
        ExprKind::Unary(op, of) => format!("({op:?} {})", show(of)),
        ExprKind::Binary(op, left, right) => format!("({op:?} {} {})", show(left), show(right)),
        ExprKind::Conditional { condition, then, otherwise } => {
            format!("(? {} {} {})", show(condition), show(then), show(otherwise))
        }
        ExprKind::Cast(ty, of) => format!("(cast {} {})", show_type(ty), show(of)),
        ExprKind::SizeOfType(ty) => format!("(sizeof {})", show_type(ty)),
        ExprKind::SizeOf(of) => format!("(sizeof {})", show(of)),
        ExprKind::AtEnd(of, _) => format!("(@end {})", show(of)),
        ExprKind::AtEntry(of, _) => format!("(@entry {})", show(of)),
        ExprKind::Fetch { base, offset, .. } => format!("(fetch {} {offset})", show(base)),
        ExprKind::ContainerOf { pointer, container, path } => {
            format!("(container_of {} {} {path:?})", show(pointer), show_type(container))
        }
        ExprKind::Call { name, arguments } => {
            format!("({name} {})", arguments.iter().map(show).collect::<Vec<_>>().join(" "))
        }
        ExprKind::OffsetOf(ty, path) => format!("(offsetof {} {path:?})", show_type(ty)),
        other => unreachable!("only scripts have {other:?}"),
    }
}

/// Only `T` is a type.
fn read(text: &str) -> Result<String> {
    let Argument { name, expr, conversion } = parse_argument(text, &|name| name == "T")?;
    let name = name.map(|name| format!("{name} = ")).unwrap_or_default();
    let conversion = conversion.map(|to| format!(" as {to:?}")).unwrap_or_default();
    Ok(format!("{name}{}{conversion}", show(&expr)))
}

#[test]
#[rustfmt::skip]
fn values() {
    expect![[r#"
        state=sk->sk_state:x8  =>  state = (. sk sk_state) as Hex { bits: 8 }
        a==b  =>  (Eq a b)
        a?b:u8  =>  (? a b u8)
        a?b:c?d:e:string  =>  (? a b (? c d e)) as String
        *p->a[1].0.1  =>  (Dereference (. (. ([] (. p a) 1s32) 0) 1))
        buf[1..n+1]  =>  (.. buf 1s32 (Add n 1s32))
        %rdi%%si  =>  (Rem %di %si)
        a%di  =>  (Rem a di)
        $retval - @entry(ns::x)  =>  (Sub $retval (@entry ns::x))
        f()+g(a,b)  =>  (Add (f ) (g a b))
        sizeof a+1  =>  (Add (sizeof a) 1s32)
        sizeof(a)  =>  (sizeof a)
        sizeof(T[2])  =>  (sizeof Named(None, "T")[Array(2)])
        sizeof(a[2])  =>  (sizeof ([] a 2s32))
        (T)-b  =>  (cast Named(None, "T")[] (Negate b))
        (a)-b  =>  (Sub a b)
        (T)%di  =>  (cast Named(None, "T")[] %di)
        (a)(b)  =>  (cast Named(None, "a")[] b)
        (a*b)  =>  (Mul a b)
        (class)  =>  class
        *(char (*)[16])p  =>  (Dereference (cast Char[Array(16), Pointer] p))
        (const a *const)&x  =>  (cast Named(None, "a")[Pointer] (AddressOf x))
        container_of(p, struct s, a.b)->c  =>  (. (container_of p Named(Some(Struct), "s")[] ["a", "b"]) c)
    "#]].assert_eq(&table(&[
        "state=sk->sk_state:x8", "a==b", "a?b:u8", "a?b:c?d:e:string", "*p->a[1].0.1", "buf[1..n+1]",
        "%rdi%%si", "a%di", "$retval - @entry(ns::x)", "f()+g(a,b)", "sizeof a+1", "sizeof(a)",
        "sizeof(T[2])", "sizeof(a[2])", "(T)-b", "(a)-b", "(T)%di", "(a)(b)", "(a*b)", "(class)",
        "*(char (*)[16])p", "(const a *const)&x", "container_of(p, struct s, a.b)->c",
    ], read));
}

#[test]
#[rustfmt::skip]
fn literals() {
    expect![[r#"
        0  =>  0s32
        2147483648  =>  2147483648s64
        0x80000000  =>  2147483648u32
        0xffffffffffffffff  =>  18446744073709551615u64
        0644  =>  420s32
        0b101u  =>  5u32
        1LL  =>  1s64
        0x1e+1  =>  (Add 30s32 1s32)
        10ms  =>  10000000s64
        1.5s  =>  1500000000s64
        0.3us  =>  300s64
        .5  =>  0.5
        1e-3  =>  0.001
        0.1f  =>  0.10000000149011612
        '\xff'  =>  -1s32
        '\''  =>  39s32
        "a\0\101\u00e9\n"  =>  "a\x00A\xc3\xa9\n"
    "#]].assert_eq(&table(&[
        "0", "2147483648", "0x80000000", "0xffffffffffffffff", "0644", "0b101u", "1LL", "0x1e+1",
        "10ms", "1.5s", "0.3us", ".5", "1e-3", "0.1f", r"'\xff'", r"'\''", r#""a\0\101\u00e9\n""#,
    ], read));
}

#[test]
#[rustfmt::skip]
fn types() {
    expect![[r#"
        unsigned  =>  Integer { bits: 32, signed: false }[]
        long unsigned int  =>  Integer { bits: 64, signed: false }[]
        signed char  =>  Integer { bits: 8, signed: true }[]
        long double  =>  Float { size: 16 }[]
        enum e  =>  Named(Some(Enum), "e")[]
        char *[4]  =>  Char[Pointer, Array(4)]
        int (*[2])[3][4]  =>  Integer { bits: 32, signed: true }[Array(4), Array(3), Pointer, Array(2)]
        ns::T const *  =>  Named(None, "ns::T")[Pointer]
        short long  =>  ! C has no such type
        struct  =>  ! expected a type's name, but the text ends
        void (*)(int)  =>  ! a function's type can't be spelled here | to see which function a pointer names, write `EXPR:symbol`
        int x  =>  ! expected the end of the type, but found `x`
    "#]].assert_eq(&table(&[
        "unsigned", "long unsigned int", "signed char", "long double", "enum e", "char *[4]",
        "int (*[2])[3][4]", "ns::T const *", "short long", "struct", "void (*)(int)", "int x",
    ], |text| parse_type_name(text).map(|ty| show_type(&ty))));
}

#[test]
#[rustfmt::skip]
fn refusals() {
    expect![[r#"
           =>  ! the expression is empty | a shell expands `$name` unless it is in single quotes
        a->b = 1  =>  ! expected the end of the expression, but found `=` | to compare, write `==`
        a:strng  =>  ! there is no type `:strng` | did you mean `string`? | the types are u8 to u64, s8 to s64, x8 to x64, x, o, string, ustring, symbol and bytes
        a:u8+1  =>  ! `:u8` must be at the very end | within an expression, use a cast
        %eax  =>  ! there is no register `%eax` | did you mean `%ax`? | the registers are %ax %dx %cx %bx %si %di %bp %sp %r8 %r9 %r10 %r11 %r12 %r13 %r14 %r15 %ip %flags
        (a+1  =>  ! this `(` is never closed | add a `)`
        a)  =>  ! this `)` closes nothing
        a+  =>  ! expected a value, but the text ends
        a->  =>  ! expected a member's name, but the text ends
        a?b  =>  ! expected `:`, but the text ends
        a,b  =>  ! expected the end of the expression, but found `,` | give each value as an argument of its own
        a[..2]  =>  ! expected a value, but found `..` | write `a[i]`, or `a[i..j]` for a slice
        @x  =>  ! expected a value, but found `@x` | `@` goes only in `@entry(EXPR)`, `@end(EXPR)` and `NAME@FILE`
        $  =>  ! `$` needs a name after it
        i++  =>  ! `++` would change a value, and bprobe only reads | for two signs in a row, put a space between them
        'ab'  =>  ! single quotes hold a character of one byte | a string goes in double quotes
        "a  =>  ! this quote is never closed
        "\q"  =>  ! this holds an escape that C doesn't have | write \n, \t, \x1b, \033, \u00e9 and the like, or \\ for a backslash
        “a”  =>  ! `“` has no meaning here | use plain quotes: " or '
        08  =>  ! `08` is not a number | write 42, 0x2a, 052, 42ul, 4.2, or a duration in ns, us, ms, s, m, h or d
        10sec  =>  ! `10sec` is not a number | write 42, 0x2a, 052, 42ul, 4.2, or a duration in ns, us, ms, s, m, h or d
        1.5ns  =>  ! `1.5ns` is not a whole number of nanoseconds
        18446744073709551616  =>  ! `18446744073709551616` doesn't fit in 64 bits
        container_of(p)  =>  ! expected `,`, but found `)` | write `container_of(POINTER, struct NAME, MEMBER)`
    "#]].assert_eq(&table(&[
        " ", "a->b = 1", "a:strng", "a:u8+1", "%eax", "(a+1", "a)", "a+", "a->", "a?b", "a,b",
        "a[..2]", "@x", "$", "i++", "'ab'", "\"a", r#""\q""#, "“a”", "08", "10sec", "1.5ns",
        "18446744073709551616", "container_of(p)",
    ], read));
}

#[test]
fn an_error_points_at_the_text() {
    expect![[r#"
        error: this `[` is never closed
          |
        1 | a[(b + 1)
          |  ^
          |
          = help: add a `]`"#]]
    .assert_eq(&probe_host::error::Error::to_plain_text(&read("a[(b + 1)").unwrap_err()));
}

#[test]
fn a_range_takes_in_parentheses() {
    let expr = parse_argument("n= (a).b :u8", &|_| false).unwrap().expr;
    let ExprKind::Member { of, name_mark, .. } = expr.kind else { panic!("{expr:?}") };
    assert_eq!((expr.mark.range, of.mark.range, name_mark.range), (3..8, 3..6, 7..8));
}

#[test]
fn types_are_looked_up_only_where_the_syntax_is_ambiguous() {
    let asked = RefCell::new(String::new());
    let is_type = |name: &str| {
        asked.borrow_mut().push_str(name);
        false
    };
    parse_argument("f((a)*x, (m)x, (b)&x, (n*)x, (o)/x, (p)%x, sizeof(c), (q))", &is_type).unwrap();
    assert_eq!(asked.into_inner(), "abc");
}

#[test]
fn lists_split_outside_brackets_and_quotes() {
    assert_eq!(split_list(r#"a, f(b, c) ,"\",", ',',"#), ["a", "f(b, c)", r#""\",""#, "','", ""]);
}

#[test]
fn huge_texts_are_refused_briefly() {
    let shapes = [
        ("(", ")"),
        ("-", ""),
        ("a+", ""),
        ("", ".b"),
        ("a[", "]"),
        ("f(", ")"),
        ("a?a:", ""),
        ("(T)", ""),
        ("a*(*", ")"),
    ];
    for (before, after) in shapes {
        let repeated = |n| format!("{}a{}", format!("{before} ").repeat(n), after.repeat(n));
        assert!(read(&repeated(60)).is_ok(), "{before}");
        for (count, cause) in [(2000, "200 deep"), (20_000, "bytes long")] {
            let message =
                probe_host::error::Error::to_plain_text(&read(&repeated(count)).unwrap_err());
            assert!(message.contains(cause) && message.len() < 1000, "{message}");
        }
    }
}

/// Loosest first, as the C standard lists them in reverse.
const LEVELS: [&[(&str, &str)]; 10] = [
    &[("||", "Or")],
    &[("&&", "And")],
    &[("|", "BitOr")],
    &[("^", "BitXor")],
    &[("&", "BitAnd")],
    &[("==", "Eq"), ("!=", "Ne")],
    &[("<", "Lt"), ("<=", "Le"), (">", "Gt"), (">=", "Ge")],
    &[("<<", "Shl"), (">>", "Shr")],
    &[("+", "Add"), ("-", "Sub")],
    &[("*", "Mul"), ("/", "Div"), ("%", "Rem")],
];

/// The root of a chain is the last of its loosest operators.
fn reference(ops: &[(&str, &str)]) -> String {
    match LEVELS.iter().find_map(|level| ops.iter().rposition(|op| level.contains(op))) {
        Some(at) => {
            format!("({} {} {})", ops[at].1, reference(&ops[..at]), reference(&ops[at + 1..]))
        }
        None => "(Negate x)".to_owned(),
    }
}

const FRAGMENTS: &str = r#"(\(|\)|\[|\]|\.\.?|->|::?|[-+*&%?=,$@"'\\ é]|a|T|di|0x|1|e|ms|int|struct |sizeof|entry|container_of|\PC){0,12}"#;

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn precedence_is_that_of_c(ops in prop::collection::vec(prop::sample::select(LEVELS.concat()), 0..8)) {
        let text = ops.iter().fold("-x".to_owned(), |text, (sign, _)| format!("{text} {sign} -x"));
        prop_assert_eq!(read(&text).unwrap(), reference(&ops));
    }

    #[test]
    fn any_text_gives_a_tree_or_an_error(text in FRAGMENTS) {
        match parse_argument(&text, &|name| name == "T") {
            Ok(argument) => {
                prop_assert!(text.get(argument.expr.mark.range).is_some());
                prop_assert!(parse_argument(&text, &|_| false).is_ok());
            }
            Err(error) => prop_assert!(error.to_plain_text().starts_with("error: ")),
        }
        prop_assert!(split_list(&text).len() <= text.matches(',').count() + 1);
    }
}
