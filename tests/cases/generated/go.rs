//! Spells a program in Go.

use super::program::{Function, Language, Program, Shape, TURNS, Usage, Variable, joined};
use super::types::{Layout, Library, Record, Type, TypeFeatures, Value};

pub struct Go;

const PRELUDE: &str = "package main
import \"errors\"
var newError = errors.New
var turn bool
var kept any
//go:noinline
func mark(number int) {}
//go:noinline
func use[T any](value T) {}";

impl Language for Go {
    fn file_name(&self) -> &'static str {
        "known.go"
    }

    fn types(&self) -> TypeFeatures {
        let integer_widths = &[8, 16, 32, 64];
        let library = &[Library::Vector, Library::Map, Library::Error];
        TypeFeatures { integer_widths, layouts: &[Layout::Plain], has_array_values: true, library }
    }

    fn shapes(&self) -> &'static [Shape] {
        use Shape::{Closure, Deferring, Exported, Method, OtherConvention};
        &[Exported, Exported, Method, Closure, OtherConvention, Deferring]
    }

    fn most_results(&self) -> usize {
        4
    }

    fn result_name(&self, position: usize) -> String {
        format!("r{position}")
    }

    fn source(&self, program: &Program) -> String {
        let records = joined(&program.records, "\n", |record| declaration(record));
        let functions = joined(&program.functions, "\n", definition);
        let calls = joined(&program.functions, "\n", calls);
        format!("{PRELUDE}\n{records}\n{functions}\nfunc main() {{\n{calls}\n}}\n")
    }

    fn entry(&self, function: &Function) -> String {
        let name = &function.name;
        match function.shape {
            Shape::Closure => format!("main.{name}.func1"),
            Shape::Method => format!("main.{}.{name}", type_name(&function.parameters[0].ty)),
            Shape::OtherConvention => format!("main.{name}*"),
            _ => format!("main.{name}"),
        }
    }
}

fn definition(function: &Function) -> String {
    let name = &function.name;
    let list = |parameters: &[Variable]| {
        joined(parameters, ", ", |it| {
            let name = if it.usage == Usage::Unnamed { "_" } else { &it.name };
            format!("{name} {}", type_name(&it.ty))
        })
    };
    let returns = format!("({})", joined(&function.results, ", ", |it| type_name(&it.ty)));
    let [first, second] =
        TURNS.map(|turn| joined(&function.results, ", ", |it| literal(&it.ty, &it.values[turn])));
    let body = format!(
        "{{\n{}\n{}\nif turn {{ return {second} }}\nreturn {first}\n}}",
        if function.shape == Shape::Deferring { "defer mark(0)" } else { "" },
        function.body(declare, usage)
    );
    let all = list(&function.parameters);
    let head = match function.shape {
        Shape::Method => {
            let (receiver, rest) = function.parameters.split_at(1);
            format!("({}) {name}({})", list(receiver), list(rest))
        }
        Shape::OtherConvention => format!("{name}[T any]({all})"),
        Shape::Closure => {
            let (captured, ty) = (declare(&function.locals[0]), format!("func({all}) {returns}"));
            return format!(
                "//go:noinline\nfunc {name}() {ty} {{\n{captured}\nreturn {ty} {body} }}"
            );
        }
        _ => format!("{name}({all})"),
    };
    format!("//go:noinline\nfunc {head} {returns} {body}")
}

fn calls(function: &Function) -> String {
    let name = &function.name;
    joined(TURNS, "\n", |turn| {
        let values = function.parameters.iter().map(|it| literal(&it.ty, &it.values[turn]));
        let mut arguments = Vec::from_iter(values);
        let callee = match function.shape {
            Shape::Method => format!("({}).{name}", arguments.remove(0)),
            Shape::OtherConvention => format!("{name}[int]"),
            Shape::Closure => format!("{name}()"),
            _ => name.clone(),
        };
        format!("turn = {turn} == 1; {callee}({})", arguments.join(", "))
    })
}

fn declaration(record: &Record) -> String {
    let members = joined(record.members.iter().enumerate(), "; ", |(at, member)| {
        format!("m{at} {}", type_name(&member.ty))
    });
    format!("type {} struct {{ {members} }}", record.name)
}

fn declare(local: &Variable) -> String {
    let name = &local.name;
    let [first, second] = TURNS.map(|turn| literal(&local.ty, &local.values[turn]));
    match local.formula_text() {
        Some(formula) => format!("{name} := {formula}; _ = {name}"),
        None => format!("{name} := {first}; if turn {{ {name} = {second} }}; _ = {name}"),
    }
}

fn usage(variable: &Variable) -> String {
    match variable.usage {
        Usage::Unnamed | Usage::Unused => String::new(),
        Usage::ByAddress => format!("kept = &{}", variable.name),
        Usage::ByValue => {
            joined(variable.ty.scalars(&variable.name), "; ", |(it, _)| format!("use({it})"))
        }
    }
}

fn type_name(ty: &Type) -> String {
    match ty {
        Type::Integer { bits, signed } => format!("{}int{bits}", if *signed { "" } else { "u" }),
        Type::Bool => "bool".into(),
        Type::Float { bits } => format!("float{bits}"),
        Type::Text => "string".into(),
        Type::Array(element, len) => format!("[{len}]{}", type_name(element)),
        Type::Record(record) => record.name.clone(),
        Type::Library(_, held) => match &held[..] {
            [element] => format!("[]{}", type_name(element)),
            [key, value] => format!("map[{}]{}", type_name(key), type_name(value)),
            _ => "error".into(),
        },
    }
}

fn literal(ty: &Type, value: &Value) -> String {
    let name = type_name(ty);
    match (ty, value) {
        (_, Value::Integer(number)) => format!("{name}({number})"),
        (_, Value::Bool(truth)) => truth.to_string(),
        (_, Value::Float(number)) => format!("{name}({number})"),
        (_, Value::Text(text)) => format!("{text:?}"),
        (_, Value::Variant(_, None)) => "error(nil)".into(),
        (_, Value::Variant(_, Some(text))) => format!("newError({})", literal(&Type::Text, text)),
        (Type::Library(_, held), Value::Elements(values)) => {
            format!("{name}{{{}}}", joined(values, ", ", |value| literal(&held[0], value)))
        }
        (Type::Library(_, held), Value::Entries(entries)) => {
            let entry =
                |(key, value): &(i128, Value)| format!("{key}: {}", literal(&held[1], value));
            format!("{name}{{{}}}", joined(entries, ", ", entry))
        }
        (Type::Array(element, _), Value::Elements(values)) => {
            format!("{name}{{{}}}", joined(values, ", ", |value| literal(element, value)))
        }
        (Type::Record(record), Value::Members(values)) => {
            let members = record.members.iter().zip(values);
            format!("{name}{{{}}}", joined(members, ", ", |(it, value)| literal(&it.ty, value)))
        }
        _ => unreachable!("a value is made from its type"),
    }
}
