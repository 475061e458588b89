//! C expressions, what bprobe adds to them, and how their values are named.

use std::fs;

use probe_tests::*;

use crate::samples::PARCEL;

/// Holds each expression against its value at the first call of `ship`, where `index` is 2.
#[track_caller]
fn check(t: &Test, expected: Value) {
    let pairs = expected.as_object().unwrap();
    let named: Vec<_> =
        pairs.keys().enumerate().map(|(n, text)| format!("'v{n}={text}'")).collect();
    let trace = t.attach_to(&PARCEL, "", &format!("ship {}", named.join(" "))).trace();
    let event = trace.events()[0];
    for (n, (text, value)) in pairs.iter().enumerate() {
        let name = format!("v{n}");
        let status = event["status"][&name].as_str().map(|status| json!(format!("<{status}>")));
        assert_eq!(status.as_ref().unwrap_or(&event["values"][&name]), value, "{text}");
    }
}

case!(indexes_slices_and_casts, USER);
fn indexes_slices_and_casts(t: &Test) {
    check(
        t,
        json!({
            "parcel->stops[index]": 30,
            "*(parcel->stops + 1)": -20,
            "parcel->stops[1..index + 1]": [-20, 30],
            "parcel->stops[index..index]": [],
            "parcel->sender[0..4]:string": "mill",
            "parcel->grid[1]": "cd",
            "&parcel->stops[3] - parcel->stops": 3,
            "((struct size *)size)->height": 40,
            "(unsigned char)parcel->tilt": 253,
            "sizeof(struct seal)": 5,
            "parcel->parcel_width": 30,
        }),
    );
}

case!(helpers_constants_and_conversions, USER);
fn helpers_constants_and_conversions(t: &Test) {
    check(
        t,
        json!({
            "ntohs(parcel->port)": 8080,
            "ntohl(parcel->address):x32": "0xa000207",
            "ntop(parcel->address)": "10.0.2.7",
            "strlen(parcel->sender)": 9,
            "startswith(parcel->sender, \"mill\") ? 1 : 0": 1,
            "contains(parcel->sender, \"l r\") ? 1 : 0": 1,
            "contains(parcel->city, \"ab\") ? 1 : 0": 0,
            "container_of(size, struct parcel, size)->tilt": -3,
            "parcel->speed == FAST": 1,
            "last_error == -EINVAL": 1,
            "10ms": 10_000_000,
            "parcel->tilt:x8": "0xfd",
            "parcel->city:bytes": "4f736c6f00616200",
            "(long)parcel->on_arrival:symbol": "consume",
            "$arg3": 2,
            format!("{}:s32", ARGUMENT_REGISTERS[2]): 2,
            "$comm": "parcel",
            "probe": "ship",
        }),
    );
}

case!(absence_spreads_unless_it_is_skipped, USER);
fn absence_spreads_unless_it_is_skipped(t: &Test) {
    check(
        t,
        json!({
            "*parcel->note + 1": "<null>",
            "parcel->note && *parcel->note": 0,
            "!parcel->note || *parcel->note": 1,
            "index ? 7 : *parcel->note": 7,
            "*(int *)16 * 0": "<fault>",
            "1 / (index - 2)": "<undefined>",
            "1 << (index + 62)": "<undefined>",
            "parcel->stops[3..index]": "<undefined>",
        }),
    );
}

case!(floats_are_compared_and_computed_with, USER_AND_GUEST);
fn floats_are_compared_and_computed_with(t: &Test) {
    check(
        t,
        json!({
            "parcel->kilos > 1.25": 1,
            "parcel->kilos == 1.5": 1,
            "parcel->kilos >= 1.5000000001": 0,
            "parcel->price < -20": 1,
            "parcel->price < -20.5": 0,
            "parcel->kilos > parcel->price": 1,
            "parcel->kilos * index": 3.0,
            "parcel->price / 3 + parcel->kilos": -20.25 / 3.0 + 1.5,
            "(float)parcel->price * 0.1 - index": -20.25 * 0.1 - 2.0,
            "parcel->price / (index - 2)": "-inf",
            "(int)(parcel->price * 1.5)": -30,
            "(long)(parcel->price * 1e300)": "<undefined>",
            "index > 1 ? parcel->kilos : 0": 1.5,
        }),
    );
    t.attach_to(&PARCEL, "", "ship parcel->kilos%2").refused(&["needs integers"]);
}

case!(tables_take_floats, USER_AND_GUEST);
fn tables_take_floats(t: &Test) {
    let tables = "--sum parcel->price --stats parcel->kilos --hist parcel->kilos --quantiles parcel->price/100";
    let trace = t.attach_to(&PARCEL, "", &format!("ship {tables}")).trace();
    assert_eq!(trace.rows("sum(price)")[0]["sum"], -40.5);
    let stats = trace.rows("stats(kilos)")[0];
    assert_eq!(json!([stats["min"], stats["avg"], stats["max"]]), json!([1.5, 1.5, 1.5]));
    assert_eq!(buckets(trace.rows("hist(kilos)")[0]), json!([[1, 1, 2]]));
    let median = trace.rows("quantiles(parcel->price/100)")[0]["p50"].as_f64().unwrap();
    assert!((median / -0.2025 - 1.0).abs() < 0.02, "{median}");

    let action = r#"@total = sum(args.parcel->price); @total = sum(1); printf("%07.2f\n", args.parcel->kilos / 4);"#;
    let output =
        t.bprobe(&format!("run -e 'uprobe:{PARCEL}:ship {{ {action} }}' -- {PARCEL}")).output();
    assert!(
        output.stdout.contains("0000.38\n") && output.stdout.contains("@total: -38.5\n"),
        "{}",
        output.stdout
    );
}

case!(names, USER);
fn names(t: &Test) {
    let values = "n=index parcel->tilt:u8 'index + 1' $comm size->width parcel->size.width";
    assert_eq!(
        t.attach_to(&PARCEL, "", &format!("ship {values}")).trace().field("values")[0],
        json!({"n": 2, "tilt": 253, "index + 1": 3, "comm": "parcel", "size->width": 30, "parcel->size.width": 30})
    );
}

case!(what_is_cut_says_so, USER);
fn what_is_cut_says_so(t: &Test) {
    let arguments = "ship parcel->sender parcel->city parcel->stops --max-string 4 --max-array 2";
    let trace = t.attach_to(&PARCEL, "", arguments).trace();
    assert_eq!(
        trace.field("values")[0],
        json!({"sender": "mill", "city": "Oslo", "stops": [10, -20]})
    );
    assert_eq!(trace.field("status")[0], json!({"sender": "truncated", "stops": "truncated"}));
}

case!(a_missing_member_is_never_guessed, ANYWHERE);
fn a_missing_member_is_never_guessed(t: &Test) {
    t.bprobe(&format!("explain -x {PARCEL} ship parcel->width")).refused(&["`size.width`"]);
}

const TYPES: [&str; 9] = [
    "signed char",
    "unsigned char",
    "short",
    "unsigned short",
    "int",
    "unsigned",
    "long",
    "unsigned long",
    "_Bool",
];

/// Writes C expressions whose behaviour is defined, given that signed numbers wrap.
struct Generator(u64);

impl Generator {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.next() as usize % choices.len()]
    }

    /// Most operands stand without brackets, so that precedence is tested too.
    fn expression(&mut self, depth: u32) -> String {
        if depth == 0 {
            return match self.next() % 4 {
                0 => self
                    .pick(&[
                        "0",
                        "7",
                        "010",
                        "3u",
                        "5L",
                        "0x80000000",
                        "2147483648",
                        "0xffffffffffffffff",
                        "small.low",
                        "small.high",
                    ])
                    .to_owned(),
                _ => format!("g{}", self.next() as usize % TYPES.len()),
            };
        }
        let [a, b] = [(); 2].map(|()| self.expression(depth - 1));
        match self.next() % 12 {
            0 => format!("{} {a}", self.pick(&["-", "~", "!"])),
            1 => format!("({})({a})", self.pick(&TYPES)),
            2 => format!("({} ? {a} : {b})", self.expression(0)),
            3 => format!(
                "{a} {} ({}(int)((({b}) & 63) + 2))",
                self.pick(&["/", "%"]),
                self.pick(&["", "-"])
            ),
            4 => format!("(({a}) {} (({b}) & 31))", self.pick(&["<<", ">>"])),
            5 => {
                format!("({a} {} {b})", self.pick(&["<", "<=", ">", ">=", "==", "!=", "&&", "||"]))
            }
            _ => format!("{a} {} {b}", self.pick(&["+", "-", "*", "&", "|", "^"])),
        }
    }

    /// A program that prints each expression's value, after it has called `here`.
    fn program(&mut self, expressions: &[String]) -> String {
        let mut source = String::from("#include <stdio.h>\n");
        for (n, ctype) in TYPES.iter().enumerate() {
            source += &format!("{ctype} g{n} = {:#x};\n", self.next());
        }
        source += "struct { int low : 5; unsigned high : 20; } small = { -11, 999999 };
                   void here(void) {}
                   int main(void) { here();\n";
        for text in expressions {
            source += &format!(
                "printf(({text}) < 0 ? \"%lld\\n\" : \"%llu\\n\", (long long)({text}));\n"
            );
        }
        source + "}\n"
    }
}

case!(random_expressions_agree_with_the_compiler, USER.only(Backend::Bpf));
fn random_expressions_agree_with_the_compiler(t: &Test) {
    for seed in 1..=8 {
        let mut generator = Generator(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(seed));
        // The addition turns a `_Bool` into a number.
        let expressions: Vec<_> =
            (0..40).map(|n| format!("({}) + 0", generator.expression(1 + n % 3))).collect();
        fs::write(t.file("random.c"), generator.program(&expressions)).unwrap();
        t.run("gcc -g -w -fwrapv random.c -o random");

        let named: Vec<_> =
            expressions.iter().enumerate().map(|(n, text)| format!("'v{n}={text}'")).collect();
        let run = t.attach(&format!("-x ./random here {}", named.join(" ")));
        let trace = run.command("./random").trace();
        let printed: Vec<_> = trace.output.stdout.lines().collect();
        for (n, text) in expressions.iter().enumerate() {
            assert_eq!(
                trace.column(&format!("v{n}"))[0].to_string(),
                printed[n],
                "seed {seed}: {text}"
            );
        }
    }
}
