//! Writes a tree as a script again, with every operation in parentheses.

use crate::lang::ast::{BaseType, Derived, Expr, ExprKind, Stmt, StmtKind, TypeName};
use crate::lang::parser::binary_operator;
use crate::script::ast::{AttachPoint, Definition, Script};

pub(super) const OPERATORS: [&str; 18] = [
    "*", "/", "%", "+", "-", "<<", ">>", "<", "<=", ">", ">=", "==", "!=", "&", "^", "|", "&&",
    "||",
];

fn joined<T>(items: &[T], between: &str, show: impl Fn(&T) -> String) -> String {
    items.iter().map(show).collect::<Vec<_>>().join(between)
}

fn sign(op: crate::lang::ast::Binary) -> &'static str {
    OPERATORS.into_iter().find(|sign| binary_operator(sign).unwrap().0 == op).unwrap()
}

pub(super) fn script(script: &Script) -> String {
    let probes = script.probes.iter().map(|probe| {
        let predicate = probe.predicate.as_ref().map(|test| format!(" /{}/", expr(test)));
        let points = joined(&probe.points, ", ", |(at, _)| point(at));
        format!("{points}{} {}", predicate.unwrap_or_default(), body(&probe.body))
    });
    script.definitions.iter().map(definition).chain(probes).collect::<Vec<_>>().join(" ")
}

fn definition(definition: &Definition) -> String {
    match definition {
        Definition::Enum { name, values } => format!("enum {name:?} {values:?}"),
        Definition::Record { tag, name, members, packing, .. } => {
            let members = joined(members, "; ", |member| {
                let bits = member.bits.map(|bits| format!(":{bits}")).unwrap_or_default();
                format!("{} {}{bits}", ty(&member.ty), member.name)
            });
            format!(
                "{tag:?} {name} {{ {members} }}{}",
                if packing.is_packed { " packed" } else { "" }
            )
        }
    }
}

fn point(point: &AttachPoint) -> String {
    match point {
        AttachPoint::Begin => "begin".into(),
        AttachPoint::End => "end".into(),
        AttachPoint::Interval { period_ns } => format!("interval {period_ns}"),
        AttachPoint::Profile { period_ns } => format!("profile {period_ns}"),
        AttachPoint::Counter(counter) => format!("counter {} {}", counter.name, counter.period),
        AttachPoint::Watch { binary, object } => format!("watch {binary:?} {object}"),
        AttachPoint::Code { binary, module, point: place, .. } => {
            format!("{} {binary:?} {module:?} {place}", point.kind())
        }
        AttachPoint::Tracepoint { group, name } => format!("tracepoint {group} {name}"),
        AttachPoint::Syscall { name } => format!("syscall {name}"),
        AttachPoint::RawTracepoint { name } => format!("raw {name}"),
        AttachPoint::Iterator { name } => format!("iter {name}"),
        AttachPoint::Marker { binary, provider, name } => {
            format!("marker {binary:?} {provider} {name}")
        }
    }
}

fn ty(ty: &TypeName) -> String {
    let base = match &ty.base {
        BaseType::Integer { bits, signed } => {
            format!("{}int{bits}", if *signed { "" } else { "u" })
        }
        BaseType::Named(None, name) => name.clone(),
        BaseType::Named(Some(tag), name) => format!("{tag:?} {name}").to_lowercase(),
        BaseType::Of(inner) => format!("typeof({})", expr(inner)),
        other => format!("{other:?}").to_lowercase(),
    };
    base + &joined(&ty.derived, "", |derived| match derived {
        Derived::Pointer => "*".into(),
        Derived::Array(len) => format!("[{len}]"),
    })
}

pub(super) fn body(body: &[Stmt]) -> String {
    format!("{{ {}}}", joined(body, "", |stmt| statement(stmt) + "; "))
}

fn statement(stmt: &Stmt) -> String {
    match &stmt.kind {
        StmtKind::Expr(value) => expr(value),
        StmtKind::Assign { target, op, value } => {
            format!("{} {}= {}", expr(target), op.map_or("", sign), expr(value))
        }
        StmtKind::Let { name, ty: declared, value } => {
            let declared = declared.iter().map(|declared| format!(": {}", ty(declared)));
            let value = value.iter().map(|value| format!(" = {}", expr(value)));
            format!("let {name}{}", declared.chain(value).collect::<String>())
        }
        StmtKind::If { condition, then, otherwise } => {
            format!("if {} {} else {}", expr(condition), body(then), body(otherwise))
        }
        StmtKind::While { condition, body: inner } => {
            format!("while {} {}", expr(condition), body(inner))
        }
        StmtKind::ForRange { variable, from, to, body: inner } => {
            format!("for {variable} : {}..{} {}", expr(from), expr(to), body(inner))
        }
        StmtKind::ForMap { variable, map, body: inner } => {
            format!("for {variable} : {map} {}", body(inner))
        }
        StmtKind::Break => "break".into(),
        StmtKind::Continue => "continue".into(),
        StmtKind::Return => "return".into(),
    }
}

fn expr(value: &Expr) -> String {
    match &value.kind {
        ExprKind::Float(value) => format!("{value:?}"),
        ExprKind::Integer { value, .. } => value.to_string(),
        ExprKind::Bool(value) => value.to_string(),
        ExprKind::String(bytes) => format!("\"{}\"", bytes.escape_ascii()),
        ExprKind::Name(name) | ExprKind::Variable(name) | ExprKind::Map { name, key: None } => {
            name.clone()
        }
        ExprKind::Map { name, key: Some(key) } => format!("{name}[{}]", expr(key)),
        ExprKind::Tuple(items) => format!("({})", joined(items, ", ", expr)),
        ExprKind::Record(fields) => {
            format!("({})", joined(fields, ", ", |(name, it)| format!("{name} = {}", expr(it))))
        }
        ExprKind::FirstTrue { first, otherwise } => {
            format!("({} ?: {})", expr(first), expr(otherwise))
        }
        ExprKind::Type(name) => ty(name),
        ExprKind::Member { of, name, .. } => format!("{}.{name}", expr(of)),
        ExprKind::Index { of, index } => format!("{}[{}]", expr(of), expr(index)),
        ExprKind::Unary(op, of) => {
            format!("({}{})", ["+", "-", "!", "~", "*", "&"][*op as usize], expr(of))
        }
        ExprKind::Binary(op, a, b) => format!("({} {} {})", expr(a), sign(*op), expr(b)),
        ExprKind::Step { target, by, gives_old } => {
            let (target, sign) = (expr(target), if *by > 0 { "++" } else { "--" });
            if *gives_old { format!("({target}{sign})") } else { format!("({sign}{target})") }
        }
        ExprKind::Conditional { condition, then, otherwise } => {
            format!("({} ? {} : {})", expr(condition), expr(then), expr(otherwise))
        }
        ExprKind::Cast(to, of) => format!("(({}){})", ty(to), expr(of)),
        ExprKind::SizeOfType(of) => format!("sizeof({})", ty(of)),
        ExprKind::SizeOf(of) => format!("(sizeof {})", expr(of)),
        ExprKind::OffsetOf(of, path) => format!("offsetof({}, {})", ty(of), path.join(".")),
        ExprKind::Call { name, arguments } => format!("{name}({})", joined(arguments, ", ", expr)),
        ExprKind::Slice { of, from, to } => format!("{}[{}..{}]", expr(of), expr(from), expr(to)),
        ExprKind::Fetch { base, offset, .. } => format!("+{offset}({})", expr(base)),
        ExprKind::ContainerOf { pointer, container, path } => {
            format!("container_of({}, {}, {})", expr(pointer), ty(container), path.join("."))
        }
        ExprKind::Register(_) | ExprKind::AtEntry(..) | ExprKind::AtEnd(..) => {
            unreachable!("only `attach` has these")
        }
        ExprKind::Block(inner, None) => body(inner),
        ExprKind::Block(inner, Some(value)) => {
            format!("{}{} }}", body(inner).trim_end_matches('}'), expr(value))
        }
    }
}
