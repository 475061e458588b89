//! Spells a program in C or C++.

use super::program::{Function, Language, Program, Shape, TURNS, Usage, Variable, joined};
use super::types::{Layout, Library, Record, Type, TypeFeatures, Value};

#[derive(PartialEq)]
pub enum C {
    Plain,
    PlusPlus,
}

const PRELUDE: &str = "#include <stdbool.h>
#include <stdint.h>
static void ignore_number(int number) {}
static void ignore_address(const void *address) {}
void (*volatile mark)(int) = ignore_number;
void (*volatile keep)(const void *) = ignore_address;
volatile long sink;
volatile bool turn;";

const LIBRARY_HEADERS: [&str; 5] = ["map", "optional", "string", "string_view", "vector"];

impl Language for C {
    fn file_name(&self) -> &'static str {
        if *self == Self::Plain { "known.c" } else { "known.cc" }
    }

    fn types(&self) -> TypeFeatures {
        use Layout::{Aligned, BitFields, Derived, Owner, Packed, Union};
        let layouts: &[Layout] = match self {
            Self::Plain => &[Packed, Aligned, BitFields, Union],
            Self::PlusPlus => &[Packed, Aligned, BitFields, Union, Derived, Owner],
        };
        let integer_widths = &[8, 16, 32, 32, 64, 64, 128];
        let library: &[Library] = match self {
            Self::Plain => &[],
            Self::PlusPlus => {
                &[Library::String, Library::View, Library::Vector, Library::Map, Library::Optional]
            }
        };
        TypeFeatures { integer_widths, layouts, has_array_values: false, library }
    }

    fn shapes(&self) -> &'static [Shape] {
        use Shape::{Closure, Exported, Inlined, Method, OtherConvention, Private};
        match self {
            Self::Plain => &[Exported, Exported, Private, Private, Inlined, OtherConvention],
            Self::PlusPlus => &[Exported, Private, Inlined, Method, Closure],
        }
    }

    fn source(&self, program: &Program) -> String {
        let records = joined(&program.records, "\n", |record| declaration(record));
        let functions = joined(&program.functions, "\n", |function| self.definition(function));
        let calls = joined(&program.functions, "\n", calls);
        let headers = LIBRARY_HEADERS.iter().filter(|_| *self == Self::PlusPlus);
        let headers = joined(headers, "", |name| format!("#include <{name}>\n"));
        format!("{headers}{PRELUDE}\n{records}\n{functions}\nint main(void) {{\n{calls}\n}}\n")
    }

    fn entry(&self, function: &Function) -> String {
        match function.shape {
            Shape::Closure => format!("*{}*operator*", function.name),
            _ => function.name.clone(),
        }
    }
}

impl C {
    fn definition(&self, function: &Function) -> String {
        let (name, result) = (&function.name, &function.results[0]);
        let parameters = joined(&function.parameters, ", ", |it| {
            let has_name = it.usage != Usage::Unnamed || *self == Self::Plain;
            format!("{} {}", type_name(&it.ty), if has_name { &it.name } else { "" })
        });
        let body =
            format!("{{\n{}\nreturn {};\n}}", function.body(declare, usage), by_turn(result));
        let returns = type_name(&result.ty);
        let with = |prefix: &str| format!("{prefix} {returns} {name}({parameters}) {body}");
        match function.shape {
            Shape::Private => with("__attribute__((noinline)) static"),
            Shape::Inlined => with("__attribute__((always_inline)) static inline"),
            Shape::OtherConvention => with("__attribute__((ms_abi))"),
            Shape::Method => {
                format!("struct With{name} {{ {} }};", with("__attribute__((noinline))"))
            }
            Shape::Closure => format!(
                "auto {name}() {{\n{}\nreturn [=]({parameters}) __attribute__((noinline)) {body}; }}",
                joined(function.split_locals().0, "\n", declare)
            ),
            _ => with(""),
        }
    }
}

fn calls(function: &Function) -> String {
    let (name, result) = (&function.name, &function.results[0]);
    let callee = match function.shape {
        Shape::Private | Shape::Inlined => name.clone(),
        Shape::Method => format!("With{name}().{name}"),
        Shape::Closure => format!("{name}()"),
        _ => format!("({{ __typeof__({name}) *volatile pointer = {name}; pointer; }})"),
    };
    joined(TURNS, "\n", |turn| {
        let arguments = joined(&function.parameters, ", ", |it| literal(&it.ty, &it.values[turn]));
        let (ty, usage) = (type_name(&result.ty), usage(result));
        format!("turn = {turn}; {{ {ty} r0 = {callee}({arguments}); {usage} }}")
    })
}

fn declaration(record: &Record) -> String {
    let name = &record.name;
    let members = Vec::from_iter(record.members.iter().enumerate().map(|(at, member)| {
        let width = member.width.map(|width| format!(" : {width}")).unwrap_or_default();
        format!("{} m{at}{width};", type_name(&member.ty))
    }));
    let all = members.join(" ");
    let with = |head: &str| format!("typedef {head} {name} {{ {all} }} {name};");
    match record.layout {
        Layout::Plain | Layout::BitFields | Layout::LikeC => with("struct"),
        Layout::Enum => unreachable!("only Rust has these"),
        Layout::Packed => with("struct __attribute__((packed))"),
        Layout::Aligned => with("struct __attribute__((aligned(32)))"),
        Layout::Union => with("union"),
        Layout::Owner => format!("struct {name} {{ {all} ~{name}() {{ sink = 0; }} }};"),
        Layout::Derived => format!(
            "struct Base{name} {{ {} }}; struct {name} : Base{name} {{ {} }};",
            members[0],
            members[1..].join(" ")
        ),
    }
}

fn declare(local: &Variable) -> String {
    let (ty, name) = (type_name(&local.ty), &local.name);
    if let Some(formula) = local.formula_text() {
        return format!("{ty} {name} = {formula};");
    }
    // With `turn ? a : b`, gcc describes an unused struct by the constants of `b` whatever the turn,
    // and nothing in the code shows it. That is among the limits in `docs/values.md`.
    let values = joined(&local.values, ", ", |value| initializer(&local.ty, value));
    format!("static {ty} {name}s[] = {{{values}}}; keep({name}s); {ty} {name} = {name}s[turn];")
}

fn usage(variable: &Variable) -> String {
    match variable.usage {
        Usage::Unnamed | Usage::Unused => String::new(),
        Usage::ByAddress => format!("keep(&{});", variable.name),
        Usage::ByValue => joined(variable.ty.scalars(&variable.name), " ", |(it, ty)| match ty {
            Type::Library(Library::Optional, _) => format!("sink = {it}.has_value();"),
            Type::Library(..) => format!("sink = {it}.size();"),
            _ => format!("sink = (long){it};"),
        }),
    }
}

fn by_turn(variable: &Variable) -> String {
    let [first, second] = TURNS.map(|turn| literal(&variable.ty, &variable.values[turn]));
    format!("turn ? {second} : {first}")
}

fn type_name(ty: &Type) -> String {
    let unsigned = |signed: bool, word| if signed { "" } else { word };
    match ty {
        Type::Integer { bits: 128, signed } => format!("__{}int128_t", unsigned(*signed, "u")),
        Type::Integer { bits, signed } => format!("{}int{bits}_t", unsigned(*signed, "u")),
        Type::Bool => "bool".into(),
        Type::Float { bits } => if *bits == 32 { "float" } else { "double" }.into(),
        Type::Text => "const char *".into(),
        Type::Array(element, len) => format!("__typeof__({}[{len}])", type_name(element)),
        Type::Record(record) => record.name.clone(),
        Type::Library(kind, held) => {
            let held = joined(held, ", ", type_name);
            match kind {
                Library::String => "std::string".into(),
                Library::View => "std::string_view".into(),
                Library::Map => format!("std::map<{held}>"),
                Library::Optional => format!("std::optional<{held}>"),
                _ => format!("std::vector<{held}>"),
            }
        }
    }
}

fn literal(ty: &Type, value: &Value) -> String {
    match ty {
        Type::Record(_) => format!("(({}){})", type_name(ty), initializer(ty, value)),
        _ => initializer(ty, value),
    }
}

fn initializer(ty: &Type, value: &Value) -> String {
    let scalar = |text: String| format!("({})({text})", type_name(ty));
    match (ty, value) {
        (_, Value::Integer(number)) => {
            scalar(format!("(__uint128_t){}u << 64 | {}u", (number >> 64) as u64, *number as u64))
        }
        (_, Value::Bool(truth)) => truth.to_string(),
        (_, Value::Float(number)) => scalar(number.to_string()),
        (_, Value::Text(text)) => scalar(format!("{text:?}")),
        (Type::Library(_, held), _) => {
            let content = match value {
                Value::Elements(all) => joined(all, ", ", |it| literal(&held[0], it)),
                Value::Entries(all) => {
                    joined(all, ", ", |(key, it)| format!("{{{key}, {}}}", literal(&held[1], it)))
                }
                Value::Variant(_, content) => joined(content, "", |it| literal(&held[0], it)),
                _ => unreachable!("a value is made from its type"),
            };
            format!("{}{{{content}}}", type_name(ty))
        }
        (Type::Array(element, _), Value::Elements(values)) => {
            format!("{{{}}}", joined(values, ", ", |value| initializer(element, value)))
        }
        (Type::Record(record), Value::Members(values)) => {
            let members = record.members.iter().zip(values);
            let mut parts = Vec::from_iter(members.map(|(it, value)| initializer(&it.ty, value)));
            if record.layout == Layout::Derived {
                parts[0] = format!("{{{}}}", parts[0]);
            }
            format!("{{{}}}", parts.join(", "))
        }
        _ => unreachable!("a value is made from its type"),
    }
}
