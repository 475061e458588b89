//! Fuzzes whole scripts, from their text to BPF instructions. No kernel is asked.

use probe_backend::bpf;
use probe_common::plan::Plan;
use probe_compiler::lang::ast::SourceFile;
use probe_compiler::places::{TargetOptions, Targets};
use probe_compiler::script::lower::{self, Options};
use probe_compiler::script::syntax::{self, Parameters};
use probe_host::error::{Error, Result};
use probe_host::notice::NoticeSink;
use probe_testing::{any_damage, damaged_text, seeded};
use proptest::prelude::*;
use proptest::sample::select;

const PRELUDE: &str = "
    enum e { A, B = 1 << 4 }
    struct s { uint8 a : 3; int16 b[3]; char c[5]; union { int64 d; struct s *next; }; enum e f; }
    #define TWICE(x) ((x) + (x))
    macro bump(@m, by) { @m[1] += by; by }
    let @lru = lruhash(8);
";

/// Gives a value to each name that `expression` uses.
const OPENING: &str = r#"
    $n = nsecs; $p = (struct s *)$n; $s = str($n, 9); $t = (1, $s); let $w: int8 = 1;
    @n[1] = $n; @s[$s, 2] = $s; @c = count();
"#;

const SAMPLES: [&str; 3] = [
    r#"if ($n > 1 && $s == "ab") { printf("%-5d %s %r\n", $w, $t.1, buf($p, 12)); }
       else { @h[comm, ustack] = hist($p->next->b[2], 3); } print(*$p); join($n, ",");"#,
    r#"for ($i : 0..$n) { unroll (3) { @l = lhist($i, -10, 100, 10); } if ($i) { break; } }
       while ($w < 9) { $w++; } for ($kv : @s) { delete(@s, $kv.0); } print(@n, 2, 10); clear(@n);"#,
    r#"@lru[ntop($p->d), strftime("%H", $n)] = TWICE(bump(@n, $1)) / sizeof(struct s);
       print((((int8[8])$n)[$w], strncmp($s, $p->c, 3), (enum e)1)); time(); exit($n ? 1 : 2);"#,
];

/// `x` stands for an operand.
const FORMS: &str = r#"(x + x) | (x - x) | (x / x) | (x << x) | (x == x) | (x < x) | (x && x)
    | (x ? x : x) | (-x) | (!x) | (*x) | (&x) | (x, x) | x.0 | x.1 | x.b | x.c | x.next | x[x]
    | ((uint8)x) | ((bool)x) | ((struct s *)x) | ((int16[4])x) | ((char[])x) | ((enum e)x)
    | (*(char[70000] *)x) | sizeof(x) | str(x) | str(x, x) | buf(x) | buf(x, x) | strlen(x)
    | strncmp(x, x, x) | strcontains(x, x) | ntop(x) | ntop(x, x) | macaddr(x) | bswap(x) | usym(x)
    | uptr(x) | strerror(x) | has_key(@n, x) | delete(@n, x) | @n[x] | @n[x]++ | bump(@n, x)
    | { let $v = x; $v }"#;

const LEAVES: &str = r#"0 1 3 -1 4294967296 0x7fffffffffffffff 0xffffffffffffffff true "" "abc" B
    $n $n $n $p $p $s $s $t $w $w++ @c comm pid ustack probe pton("::1") len(@n)"#;

const STATEMENTS: &str = r#"print(x); | printf("%s", x); | printf("%5d", x); | $v = x; $v = x; | $w += x;
    | @k[x] = x; | @q[x] = stats(x); | @h = hist(x, x); | @l = lhist($n, x, x, x); | join(x);
    | if (x) { exit(x); } | for ($i : x..x) { print(x); } | while (x) { _ = x; } | print(@n, x);"#;

/// One of the forms, with an operand in place of each `x` that stands alone.
fn filled(
    forms: &'static str,
    operand: impl Strategy<Value = String>,
) -> impl Strategy<Value = String> {
    let forms: Vec<&str> = forms.split('|').map(str::trim).collect();
    (select(forms), prop::collection::vec(operand, 3)).prop_map(|(form, operands)| {
        let mut operands = operands.iter().cycle();
        let words = form.split_inclusive(|c: char| !c.is_alphanumeric());
        let fill = |word: &str| match word.strip_prefix('x') {
            Some(rest) => format!("{}{rest}", operands.next().unwrap()),
            None => word.to_owned(),
        };
        words.map(fill).collect()
    })
}

fn expression() -> impl Strategy<Value = String> {
    let leaf = select(LEAVES.split_whitespace().collect::<Vec<_>>()).prop_map(str::to_owned);
    leaf.prop_recursive(3, 8, 2, |inner| filled(FORMS, inner))
}

fn with_action(action: &str) -> String {
    format!("{PRELUDE} begin {{ {OPENING} {action} }}")
}

/// One of the samples, or a random statement. Not all compile.
pub(super) fn any_script() -> impl Strategy<Value = String> {
    let action = prop_oneof![1 => select(&SAMPLES[..]).prop_map(str::to_owned), 50 => filled(STATEMENTS, expression())];
    action.prop_map(|action| with_action(&action))
}

fn instructions(text: String) -> Result<String> {
    bpf::listing(&plan_of(text)?)
}

pub(super) fn plan_of(text: String) -> Result<Plan> {
    let parameters = Parameters { positional: vec!["7".into()], ..Parameters::default() };
    let script = syntax::parse(SourceFile { name: None, text }, &parameters)?;
    // With no kernel to be found, each run is quick and the same on every machine.
    let target = TargetOptions { vmlinux: Some("/dev/null".into()), ..TargetOptions::default() };
    let options = Options {
        realtime_offset: 0,
        allows_unsafe: false,
        unwind: Default::default(),
        max_string: Some(64),
        max_keys: None,
        max_sites: 100,
        command_pid: None,
        has_intervals: false,
        has_metrics: false,
        keep_going: false,
        started: 0,
        earlier: Default::default(),
    };
    Ok(lower::compile(&script, &Targets::new(target, &[], NoticeSink(drop))?, options)?.plan)
}

fn check(text: String) -> Result<(), TestCaseError> {
    match instructions(text) {
        Ok(listing) => prop_assert!(listing.contains("exit"), "{listing}"),
        Err(error) => prop_assert!(error.to_plain_text().starts_with("error: ")),
    }
    Ok(())
}

#[test]
fn the_samples_compile() {
    for sample in SAMPLES {
        assert_eq!(
            instructions(with_action(sample)).err().as_ref().map(Error::to_plain_text),
            None
        );
    }
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn a_damaged_script_gives_a_program_or_a_message(
        sample in select(&SAMPLES[..]),
        damage in any_damage(2),
    ) {
        check(damaged_text(&with_action(sample), &damage))?;
    }

    #[test]
    fn any_mix_of_values_gives_a_program_or_a_message(statement in filled(STATEMENTS, expression())) {
        check(with_action(&statement))?;
    }
}
