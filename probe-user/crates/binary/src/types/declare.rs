//! Spelling a type as C does.

use std::fmt;

use super::{Kind, Tag, Type};

impl Type {
    /// The C declaration of `declarator` with this type.
    pub fn declare(&self, declarator: &str) -> String {
        let named = |name: &str| match declarator.chars().next() {
            None | Some('[') => format!("{name}{declarator}"),
            Some(_) => format!("{name} {declarator}"),
        };
        let tagged = |tag: Tag, name: &Option<String>| {
            named(&format!("{} {}", tag.keyword(), name.as_deref().unwrap_or("{...}")))
        };
        let indirect = |target: &Self, sign: char| match &target.0.kind {
            Kind::Array { .. } | Kind::Function(_) => {
                target.declare(&format!("({sign}{declarator})"))
            }
            _ => target.declare(&format!("{sign}{declarator}")),
        };
        match &self.0.kind {
            Kind::Void => named("void"),
            Kind::Int { name, .. }
            | Kind::Float { name, .. }
            | Kind::Typedef { name, .. }
            | Kind::Opaque { name, .. } => named(name),
            Kind::Enum { name, .. } => tagged(Tag::Enum, name),
            Kind::Record(record) => tagged(record.tag, &record.name),
            Kind::Pointer(target) => indirect(target, '*'),
            Kind::Reference(target) => indirect(target, '&'),
            Kind::Array { element, len } => element.declare(&format!(
                "{declarator}[{}]",
                len.map(|len| len.to_string()).unwrap_or_default()
            )),
            Kind::Function(prototype) => {
                let mut parameters: Vec<String> =
                    prototype.parameters.iter().map(|(_, ty)| ty.to_string()).collect();
                parameters.extend(prototype.variadic.then(|| "...".into()));
                let list =
                    if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
                prototype.result.declare(&format!("{declarator}({list})"))
            }
            Kind::Qualified { word, target } => match &target.0.kind {
                Kind::Pointer(_) => target.declare(format!("{word} {declarator}").trim_end()),
                Kind::Array { .. } => target.declare(declarator),
                _ => format!("{word} {}", target.declare(declarator)),
            },
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.declare(""))
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
