//! Texts, and the points or errors that they give.

use expect_test::expect;
use probe_host::error::Result;
use probe_testing::seeded;
use proptest::prelude::*;

use super::*;
use crate::lang::testing::table;

fn read(text: &str) -> Result<String> {
    Ok(match Point::parse(text)? {
        Point::Code { place, modifier } => {
            let place = match place {
                CodePlace::Function(FunctionName { name, is_glob, qualifier }, within) => {
                    let kind = if is_glob { "glob" } else { "function" };
                    let qualifier = qualifier.map(|text| format!(" of {text}")).unwrap_or_default();
                    format!("{kind} {name}{qualifier} {within:?}")
                }
                other => format!("{other:?}"),
            };
            place + &modifier.map(|modifier| format!(" {modifier:?}")).unwrap_or_default()
        }
        other => format!("{other:?}"),
    })
}

#[test]
#[rustfmt::skip]
fn points() {
    expect![[r#"
        f  =>  function f Entry
        f%return  =>  function f Entry Return
        f:0  =>  function f Line(0)
        f+0x10  =>  function f Offset(16)
        0x1000  =>  Address(4096)
        f@a/b.c:3%next  =>  function f of a/b.c Line(3) Next
        memcpy@@GLIBC_2.14  =>  function memcpy of GLIBC_2.14 Entry
        net/tcp.c:12  =>  FileLine { file: "net/tcp.c", line: 12 }
        "my file.c":12  =>  FileLine { file: "my file.c", line: 12 }
        f;x = "a:1  =>  function f Pattern("x = \"a:1")
        a.c;i%next  =>  FilePattern { file: "a.c", pattern: "i" } Next
        a.c;i%next*  =>  FilePattern { file: "a.c", pattern: "i%next*" }
        f+0x5/0x370  =>  function f Offset(5)
        tcp_*%return  =>  glob tcp_* Entry Return
        profile:99  =>  Profile { hertz: 99 }
        sched:*  =>  Static { kind: None, provider: "sched", name: "*" }
        9p:9p_client_req  =>  Static { kind: None, provider: "9p", name: "9p_client_req" }
        %py:gc  =>  Static { kind: Some(Marker), provider: "py", name: "gc" }
        sdt_py:gc  =>  Static { kind: Some(Marker), provider: "py", name: "gc" }
        tracepoint:sched:x  =>  Static { kind: Some(Tracepoint), provider: "sched", name: "x" }
        "a:b*"%return  =>  function a:b* Entry Return
    "#]].assert_eq(&table(&[
        "f", "f%return", "f:0", "f+0x10", "0x1000", "f@a/b.c:3%next", "memcpy@@GLIBC_2.14",
        "net/tcp.c:12", "\"my file.c\":12", "f;x = \"a:1", "a.c;i%next", "a.c;i%next*",
        "f+0x5/0x370", "tcp_*%return", "profile:99",
        "sched:*", "9p:9p_client_req", "%py:gc", "sdt_py:gc", "tracepoint:sched:x", "\"a:b*\"%return",
    ], read));
}

#[test]
#[rustfmt::skip]
fn ranges_counters_and_watchpoints() {
    expect![[r#"
        f:2-5  =>  function f Lines(2..=5)
        a.c:7-  =>  FileLines { file: "a.c", lines: 7..=4294967295 }
        f:*  =>  Static { kind: None, provider: "f", name: "*" }
        "f":*  =>  function f Lines(0..=4294967295)
        ns::f:*  =>  function ns::f Lines(0..=4294967295)
        ns::*  =>  glob ns::* Entry
        f:5-2  =>  ! the range ends before it starts
        f:2-5%next  =>  ! `%next` goes with one line, not with a range | move the range
        watch:a.b[1]%2:u8  =>  Watch("a.b[1]%2:u8")
        watch::f  =>  function watch::f Entry
        watch:  =>  ! expected what to watch | try `watch:VARIABLE`
        perf:faults  =>  Counter(PerfCounter { name: "page-faults", kind: 1, config: 2, period: 1 })
        perf:cycles:5000  =>  Counter(PerfCounter { name: "cpu-cycles", kind: 0, config: 0, period: 5000 })
        perf:cs:0  =>  ! a counter's period is above 0 and below 2^63
        perf:cpu-clock:99  =>  ! a clock's period is in nanoseconds, and at least 10000
    "#]].assert_eq(&table(&[
        "f:2-5", "a.c:7-", "f:*", "\"f\":*", "ns::f:*", "ns::*", "f:5-2", "f:2-5%next",
        "watch:a.b[1]%2:u8", "watch::f", "watch:", "perf:faults", "perf:cycles:5000", "perf:cs:0",
        "perf:cpu-clock:99",
    ], read));
}

#[test]
#[rustfmt::skip]
fn names_of_other_languages() {
    expect![[r#"
        V::operator+  =>  function V::operator+ Entry
        V::operator++4  =>  function V::operator+ Offset(4)
        operator%  =>  function operator% Entry
        operator%%return  =>  function operator% Entry Return
        V::operator/:2  =>  function V::operator/ Line(2)
        V::operator*  =>  function V::operator* Entry
        V::operator[]  =>  function V::operator[] Entry
        my_operator*  =>  glob my_operator* Entry
        ns::f<int>:2  =>  function ns::f<int> Line(2)
        f<char*>  =>  function f<char*> Entry
        V<*>::push  =>  glob V<*>::push Entry
        f[abi:cxx11]  =>  function f[abi:cxx11] Entry
        main.(*T).m  =>  function main.(*T).m Entry
        main.(*T).*  =>  glob main.(*T).* Entry
        net/http.Get  =>  function net/http.Get Entry
        "net/http.Get":2  =>  function net/http.Get Line(2)
        a/yaml%2ev2.Load  =>  function a/yaml%2ev2.Load Entry
    "#]].assert_eq(&table(&[
        "V::operator+", "V::operator++4", "operator%", "operator%%return", "V::operator/:2",
        "V::operator*", "V::operator[]", "my_operator*", "ns::f<int>:2", "f<char*>", "V<*>::push",
        "f[abi:cxx11]", "main.(*T).m", "main.(*T).*", "net/http.Get", "\"net/http.Get\":2",
        "a/yaml%2ev2.Load",
    ], read));
}

#[test]
#[rustfmt::skip]
fn refusals() {
    expect![[r#"
           =>  ! the probe point is empty | a shell expands `$name` unless it is in single quotes
        %return  =>  ! this probe point lacks a function or a file
        f%ret  =>  ! there is no `%ret` | a point can end in `%return` or `%next`
        f:3%return  =>  ! `%return` goes with a function, not with a line or an offset | write `FUNC%return`; to see what a line did, use `%next`
        f%return:3  =>  ! `%return` or `%next` comes once, at the end of the point
        f%return%next  =>  ! `%return` or `%next` comes once, at the end of the point
        f:3;x  =>  ! a pattern doesn't go with a line or an offset | drop one
        f;  =>  ! expected the line's text after `;`
        a.c:0  =>  ! a file's lines count from 1
        a.c:1-x  =>  ! expected a line number or a range | write `FILE:LINE`, `FILE:A-B`, `FUNC:N` or `FUNC@FILE:N`
        f:3@a.c  =>  ! expected a line number or a range | write `FILE:LINE`, `FILE:A-B`, `FUNC:N` or `FUNC@FILE:N`
        f:99999999999  =>  ! this line number is too large
        f+1z  =>  ! expected a number of 64 bits, in decimal or after `0x` in hex
        f@  =>  ! a name is missing here | write `FUNC`, `FUNC@FILE`, `FUNC@VERSION` or `FILE:LINE`
        1234  =>  ! a function's name can't start with a digit | an address starts with `0x`, and a line is `FILE:LINE`
        0x10:2  =>  ! an address has no lines | name the function or the file
        a:b%return  =>  ! a tracepoint or marker has no lines, offsets or returns | write `provider:name` alone; a C++ name takes `::`
        f:  =>  ! expected `provider:name`, `FILE:LINE` or `FUNC:N` | a program or library is named apart, with `-x`
        uprobe:/bin/sh:main  =>  ! expected `provider:name`, `FILE:LINE` or `FUNC:N` | a program or library is named apart, with `-x`
        profile:0  =>  ! a timer's rate is a whole number of hertz above 0 | try `profile:99`
        "f  =>  ! this quote is never closed
    "#]].assert_eq(&table(&[
        " ", "%return", "f%ret", "f:3%return", "f%return:3", "f%return%next", "f:3;x", "f;", "a.c:0",
        "a.c:1-x", "f:3@a.c", "f:99999999999", "f+1z", "f@", "1234", "0x10:2", "a:b%return", "f:",
        "uprobe:/bin/sh:main", "profile:0", "\"f",
    ], read));
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn any_text_gives_a_point_or_an_error(
        text in r#"([:;%@+"/*\[( é]|f|1|0x|\.c|return|next|operator|profile|perf:|watch:|-|sdt_|\PC){0,8}"#
    ) {
        if let Err(error) = Point::parse(&text) {
            prop_assert!(error.to_plain_text().starts_with("error: "));
        }
    }

    #[test]
    fn quotes_make_any_name_literal(name in r"[a-z:;%@+/*\[( é0-9]{1,10}") {
        let function = FunctionName { name: name.clone(), is_glob: false, qualifier: None };
        let place = CodePlace::Function(function, Within::Entry);
        let expected = Point::Code { place, modifier: Some(Modifier::Return) };
        prop_assert_eq!(Point::parse(&format!("\"{name}\"%return")).unwrap(), expected);
    }
}
