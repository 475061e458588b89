//! Spells a program in Rust.

use super::program::{Function, Language, Program, Shape, TURNS, Usage, Variable, joined};
use super::types::{Layout, Library, Record, Type, TypeFeatures, Value};

pub struct Rust;

const PRELUDE: &str = "#![allow(warnings)]
use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
static TURN: AtomicBool = AtomicBool::new(false);
#[inline(never)]
fn mark(number: u32) { black_box(number); }";

impl Language for Rust {
    fn file_name(&self) -> &'static str {
        "known.rs"
    }

    fn types(&self) -> TypeFeatures {
        use Layout::{Aligned, Enum, LikeC, Owner, Packed, Union};
        use Library::{Map, Optional, Result, Slice, String, Vector};
        TypeFeatures {
            integer_widths: &[8, 16, 32, 32, 64, 64, 128],
            layouts: &[Packed, Aligned, Union, Owner, LikeC, Enum, Enum],
            library: &[String, Vector, Slice, Map, Optional, Optional, Result, Result],
            has_array_values: true,
        }
    }

    fn shapes(&self) -> &'static [Shape] {
        use Shape::{Closure, Exported, Inlined, Method, OtherConvention, Private};
        &[Exported, Private, Inlined, Method, Closure, OtherConvention]
    }

    fn most_results(&self) -> usize {
        2
    }

    fn source(&self, program: &Program) -> String {
        let records = joined(&program.records, "\n", |record| declaration(record));
        let functions = joined(&program.functions, "\n", definition);
        let callers = joined(&program.functions, "\n", caller);
        let calls = joined(&program.functions, "\n", |it| format!("call{}();", &it.name[2..]));
        format!("{PRELUDE}\n{records}\n{functions}\n{callers}\nfn main() {{\n{calls}\n}}\n")
    }

    fn entry(&self, function: &Function) -> String {
        match function.shape {
            Shape::Closure => format!("known::{}::*closure*", function.name),
            _ => function.name.clone(),
        }
    }
}

fn definition(function: &Function) -> String {
    let name = &function.name;
    let parameters = joined(&function.parameters, ", ", |it| match it.usage {
        Usage::Unnamed => format!("_: {}", type_name(&it.ty)),
        _ => format!("mut {}: {}", it.name, type_name(&it.ty)),
    });
    let returns = format!("({})", types(&function.results));
    let result = format!("({})", joined(&function.results, ", ", by_turn));
    let body = format!("{{\n{}\n{result}\n}}", function.body(declare, usage));
    let with = |prefix: &str| format!("{prefix} fn {name}({parameters}) -> {returns} {body}");
    match function.shape {
        Shape::Private => with("#[inline(never)]"),
        Shape::Inlined => with("#[inline(always)]"),
        Shape::OtherConvention => with("extern \"C\""),
        Shape::Method => {
            format!("impl {} {{ {} }}", type_name(&function.parameters[0].ty), with(""))
        }
        Shape::Closure => format!(
            "fn {name}() -> Box<dyn Fn({}) -> {returns}> {{\n{}\nBox::new(move |{parameters}| {body}) }}",
            types(&function.parameters),
            joined(function.split_locals().0, "\n", declare)
        ),
        _ => with(""),
    }
}

/// One function with all the calls would take rustc minutes.
fn caller(function: &Function) -> String {
    let name = &function.name;
    let pointer = format!("fn({}) -> ({})", types(&function.parameters), types(&function.results));
    let callee = match function.shape {
        Shape::Private | Shape::Inlined => name.clone(),
        Shape::Closure => format!("black_box({name}())"),
        Shape::OtherConvention => format!("black_box({name} as extern \"C\" {pointer})"),
        Shape::Method => {
            format!("black_box({}::{name} as {pointer})", type_name(&function.parameters[0].ty))
        }
        _ => format!("black_box({name} as {pointer})"),
    };
    let results = joined(&function.results, ", ", |it| it.name.clone());
    let uses = joined(&function.results, " ", usage);
    let calls = joined(TURNS, "\n", |turn| {
        let arguments = joined(&function.parameters, ", ", |it| literal(&it.ty, &it.values[turn]));
        format!("TURN.store({turn} == 1, SeqCst); let ({results}) = {callee}({arguments}); {uses}")
    });
    format!("#[inline(never)] fn call{}() {{\n{calls}\n}}", &name[2..])
}

fn types(variables: &[Variable]) -> String {
    joined(variables, ", ", |it| type_name(&it.ty))
}

fn declaration(record: &Record) -> String {
    let name = &record.name;
    let members = joined(record.members.iter().enumerate(), ", ", |(at, member)| {
        format!("m{at}: {}", type_name(&member.ty))
    });
    let with = |head: &str| format!("{head} {name} {{ {members} }}");
    match record.layout {
        Layout::Packed => with("#[repr(C, packed)] struct"),
        Layout::Aligned => with("#[repr(align(32))] struct"),
        Layout::Union => with("union"),
        Layout::LikeC => with("#[repr(C)] struct"),
        Layout::Enum => {
            let variants = joined(record.members.iter().enumerate(), "", |(at, member)| {
                format!("M{at}({}), ", type_name(&member.ty))
            });
            format!("enum {name} {{ {variants}M{} }}", record.members.len())
        }
        Layout::Owner => {
            format!(
                "{} impl Drop for {name} {{ fn drop(&mut self) {{ mark(0) }} }}",
                with("struct")
            )
        }
        _ => with("struct"),
    }
}

fn declare(local: &Variable) -> String {
    let value = local.formula_text().unwrap_or_else(|| by_turn(local));
    format!("let {}: {} = {value};", local.name, type_name(&local.ty))
}

fn usage(variable: &Variable) -> String {
    match variable.usage {
        Usage::Unnamed | Usage::Unused => String::new(),
        Usage::ByAddress => format!("black_box(&{});", variable.name),
        Usage::ByValue => joined(variable.ty.scalars(&variable.name), " ", |(it, ty)| match ty {
            Type::Library(Library::Optional | Library::Result, _) | Type::Record(_) => {
                format!("black_box(std::mem::discriminant(&{it}));")
            }
            Type::Library(..) => format!("black_box({it}.len());"),
            _ => format!("black_box(unsafe {{ {it} }});"),
        }),
    }
}

fn by_turn(variable: &Variable) -> String {
    let [first, second] = TURNS.map(|turn| literal(&variable.ty, &variable.values[turn]));
    format!("if TURN.load(SeqCst) {{ {second} }} else {{ {first} }}")
}

fn type_name(ty: &Type) -> String {
    match ty {
        Type::Integer { bits, signed } => format!("{}{bits}", if *signed { 'i' } else { 'u' }),
        Type::Bool => "bool".into(),
        Type::Float { bits } => format!("f{bits}"),
        Type::Text => "&'static str".into(),
        Type::Array(element, len) => format!("[{}; {len}]", type_name(element)),
        Type::Record(record) => record.name.clone(),
        Type::Library(kind, held) => {
            let held = joined(held, ", ", type_name);
            match kind {
                Library::Vector => format!("Vec<{held}>"),
                Library::Slice => format!("&'static [{held}]"),
                Library::Map => format!("BTreeMap<{held}>"),
                Library::Optional => format!("Option<{held}>"),
                Library::Result => format!("Result<{held}>"),
                _ => "String".into(),
            }
        }
    }
}

fn literal(ty: &Type, value: &Value) -> String {
    match (ty, value) {
        (_, Value::Integer(number)) => number.to_string(),
        (_, Value::Bool(truth)) => truth.to_string(),
        (_, Value::Float(number)) => number.to_string(),
        (Type::Text, Value::Text(text)) => format!("{text:?}"),
        (_, Value::Text(text)) => format!("String::from({text:?})"),
        (Type::Library(kind, held), Value::Elements(values)) => {
            let elements = joined(values, ", ", |value| literal(&held[0], value));
            match kind {
                Library::Slice => {
                    format!("std::convert::identity::<{}>(&[{elements}])", type_name(ty))
                }
                _ => format!("vec![{elements}]"),
            }
        }
        (Type::Library(_, held), Value::Entries(entries)) => {
            let entry =
                |(key, value): &(i128, Value)| format!("({key}, {})", literal(&held[1], value));
            format!("BTreeMap::from([{}])", joined(entries, ", ", entry))
        }
        (_, Value::Variant(name, content)) => {
            let content = joined(content, "", |value| {
                let ty = match ty {
                    Type::Library(_, held) => &held[usize::from(name == "Err")],
                    Type::Record(it) => {
                        &it.members[name[1..].parse::<usize>().expect("a number")].ty
                    }
                    _ => unreachable!("a value is made from its type"),
                };
                format!("({})", literal(ty, value))
            });
            format!("<{}>::{name}{content}", type_name(ty))
        }
        (Type::Array(element, _), Value::Elements(values)) => {
            format!("[{}]", joined(values, ", ", |value| literal(element, value)))
        }
        (Type::Record(record), Value::Members(values)) => {
            let members = joined(record.members.iter().zip(values).enumerate(), ", ", |part| {
                let (at, (member, value)) = part;
                format!("m{at}: {}", literal(&member.ty, value))
            });
            format!("{} {{ {members} }}", record.name)
        }
        _ => unreachable!("a value is made from its type"),
    }
}
