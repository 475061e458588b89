//! Scripts and the trees or messages that they give.

mod properties;
mod show;

use expect_test::expect;
use probe_host::error::Result;

use super::{Parameters, parse};
use crate::lang::ast::SourceFile;
use crate::lang::testing::table;
use crate::script::ast::{MissingProbes, Script};

fn tree(text: &str, parameters: &Parameters) -> Result<Script> {
    parse(SourceFile { name: None, text: text.to_owned() }, parameters)
}

fn whole(text: &str) -> Result<String> {
    let positional = ["12", "vfs_read", "-3"].map(str::to_owned).into();
    tree(text, &Parameters { positional, ..Parameters::default() }).map(|all| show::script(&all))
}

fn action(text: &str) -> Result<String> {
    whole(&format!("begin {{ {text} }}")).map(|shown| shown.replacen("begin ", "", 1))
}

/// Takes a text from each line, with `⏎` for a newline.
fn lines(texts: &str, read: impl Fn(&str) -> Result<String>) -> String {
    let texts: Vec<&str> = texts.trim().lines().map(str::trim).collect();
    table(&texts, |text| read(&text.replace('⏎', "\n")))
}

macro_rules! cases {
    ($($name:ident: $read:expr;)*) => {$(
        /// Each line of the file is a text, `=>`, and what it gives.
        #[test]
        fn $name() {
            let expected = expect_test::expect_file![concat!(stringify!($name), ".txt")];
            let data = expected.data();
            let texts = data.lines().filter_map(|line| line.split("  =>  ").next());
            expected.assert_eq(&lines(&texts.collect::<Vec<_>>().join("\n"), $read));
        }
    )*};
}

cases! {
    actions: action;
    points: |text| whole(&format!("{text} {{}}"));
    scripts: whole;
}

#[test]
fn a_file_from_windows_reads_the_same() {
    let text =
        "#!/usr/bin/env bprobe\n#define A 1 + \\\n 2 // two\n#ifdef A\nk:f\n{ @ = A }\n#endif\n";
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(whole(&saved).unwrap(), "kprobe None None f { @ = (1 + 2); }");
    assert_eq!(whole(text).unwrap(), whole(&saved).unwrap());
}

#[test]
fn settings_and_maps_are_gathered() {
    let text = "config = { BPFTRACE_MAX_STRLEN = 80; missing_probes = \"warn\"; log_size = 1;
            print_maps_on_exit = false }
        let @a = lruhash(10); let @b = hash(1e3);
        macro bump(@m) { @m++ }
        begin { @b[1] = @unset; bump(@c); @ = 1; @c += 1 }";
    let Script { config, maps, .. } = tree(text, &Parameters::default()).unwrap();
    assert_eq!((config.max_strlen, config.max_map_keys), (Some(80), None));
    assert!(config.missing_probes == MissingProbes::Warn && config.hides_maps_on_exit);
    let maps: Vec<_> = maps.iter().map(|map| (&*map.name, map.max_keys, map.evicts)).collect();
    let declared = [("@a", Some(10), true), ("@b", Some(1000), false)];
    assert_eq!(maps, [declared, [("@c", None, false), ("@", None, false)]].concat());
}

#[test]
fn named_parameters() {
    let text = r#"begin { f(getopt("n", -1, "How many"), getopt("all"), getopt("who", "me")) }"#;
    let with = |line: &str| {
        let named = line.split(' ').map(|word| match word.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (word.to_owned(), None),
        });
        let parameters = Parameters { named: named.collect(), ..Parameters::default() };
        tree(text, &parameters).map(|all| show::script(&all))
    };
    expect![[r#"
        all  =>  begin { f((-1), true, "me"); }
        n=0x10 who=7 all=false  =>  begin { f(16, false, "7"); }
        n  =>  ! `--n` needs a value | write `--n=NUMBER`
        n=x  =>  ! `--n` can't be `x` | write `--n=NUMBER`
        all=2  =>  ! `--all` can't be `2` | write `--all`
        m=1  =>  ! the script has no parameter `--m` | it has --all | it has --n=NUMBER: How many | it has --who=TEXT
    "#]]
        .assert_eq(&lines("all \n n=0x10 who=7 all=false \n n \n n=x \n all=2 \n m=1", with));
}

#[test]
fn imports_are_read_once_and_blamed_by_name() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("my lib")).unwrap();
    for (name, text) in [
        ("my lib/a.bt", r#"import "b"; macro a() { b + 1 }"#),
        ("my lib/b.bt", r#"import "a.bt"; macro b() { 2 } end {}"#),
        ("bad.bt", "\nbegin { 1 + }"),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let parameters = Parameters { folder: Some(folder.path().into()), ..Parameters::default() };
    let read = |text| tree(text, &parameters).map(|all| show::script(&all));
    let shown = read(r#"import "my lib/a"; import "my lib/b"; begin { @ = a }"#);
    assert_eq!(shown.unwrap(), "end { } begin { @ = (2 + 1); }");
    assert!(
        probe_host::error::Error::to_plain_text(&read(r#"import "bad";"#).unwrap_err())
            .contains("bad.bt:2:13")
    );
}

#[test]
fn errors_point_at_the_text() {
    let texts = ["begin {\n  $x = 1\n  print($x);\n}", "#define BAD 1 +\nbegin { f(BAD) }"];
    let shown =
        texts.map(|text| probe_host::error::Error::to_plain_text(&whole(text).unwrap_err()));
    expect![[r#"
        error: expected `;`, but found `print`
          |
        3 |   print($x);
          |   ^^^^^
          |
          = help: statements have a `;` between them
        error: expected a value, but found `)`
          |
        2 | begin { f(BAD) }
          |              ^"#]]
    .assert_eq(&shown.join("\n"));
}

#[test]
fn conditions_ask_about_the_kernel_and_the_run() {
    let has = |record: &str, path: &str| (record, path) == ("request", "q.disk");
    let parameters = Parameters {
        defined: vec!["BPROBE_HAVE_BPF"],
        kernel_has: Some(&has),
        ..Parameters::default()
    };
    let conditions = "
        kernel_has(request.q.disk) && BPROBE_HAVE_BPF
        kernel_has( request.rq_disk ) || defined BPROBE_HAVE_PROGRAM
        kernel_has(request)
        kernel_has(request.q";
    let chosen = |condition: &str| {
        let text = format!("#if {condition}\nbegin {{ }}\n#else\nend {{ }}\n#endif");
        tree(&text, &parameters).map(|all| show::script(&all))
    };
    expect![[r#"
        kernel_has(request.q.disk) && BPROBE_HAVE_BPF  =>  begin { }
        kernel_has( request.rq_disk ) || defined BPROBE_HAVE_PROGRAM  =>  end { }
        kernel_has(request)  =>  ! `kernel_has` takes a struct and its member | write it as in `kernel_has(request.rq_disk)`
        kernel_has(request.q  =>  ! `kernel_has` takes a struct and its member | write it as in `kernel_has(request.rq_disk)`
    "#]].assert_eq(&lines(conditions, chosen));
}
