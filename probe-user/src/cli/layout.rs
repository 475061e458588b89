//! `bprobe type`.

use anstyle::Style;
use clap::Args;
use probe_binary::types::{Kind, Member, Type};
use probe_compiler::lang::ast::BaseType;
use probe_compiler::lang::parser::parse_type_name;
use probe_compiler::places::Targets;
use probe_compiler::values::{find_type, unknown_type};
use probe_host::error::{Error, Result, counted};
use serde::Serialize;

use super::options::TargetArgs;
use super::printing::{BOLD, DIM, FormatOption, Page};

#[derive(Args)]
pub(super) struct Layout {
    /// A type, such as `struct sock`, `sock` or `size_t`
    #[arg(required = true, value_name = "NAME")]
    words: Vec<String>,
    #[command(flatten)]
    format: FormatOption,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Serialize)]
struct Placed<'a> {
    name: &'a str,
    ctype: String,
    offset: u64,
    size: Option<u64>,
    /// From the start of the byte at `offset`.
    #[serde(skip_serializing_if = "Option::is_none")]
    bit_offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bits: Option<u8>,
}

impl Layout {
    pub(super) fn run(self) -> Result<()> {
        let (targets, mut page) = (self.target.open(&[])?, Page::default());
        add_layout(&mut page, &targets, &self.words.join(" "), self.format.is_json())?;
        page.print(None)
    }
}

pub(super) fn add_layout(
    page: &mut Page,
    targets: &Targets,
    text: &str,
    is_json: bool,
) -> Result<()> {
    let target = targets.select(None, None)?;
    // The names of templates are no C, but debug info has them.
    let (tag, name) = match parse_type_name(text).map(|parsed| parsed.base) {
        Ok(BaseType::Named(tag, name)) => (tag, name),
        _ => (None, text.to_owned()),
    };
    let found = target
        .binaries()
        .into_iter()
        .find_map(|binary| find_type(binary, tag, &name).transpose())
        .transpose()?;
    let ty = found.ok_or_else(|| unknown_type(Some(target.main()), tag, &name))?;
    if ty.record().is_some_and(|record| record.body().is_none()) {
        return Err(Error::request(format!(
            "`{ty}` is only declared, so its members are not known"
        )));
    }
    if is_json {
        records(page, &ty);
    } else {
        describe(page, &ty);
    }
    Ok(())
}

fn place(member: &Member) -> Placed<'_> {
    let (name, bits) = (member.name.as_deref().unwrap_or_default(), member.bits);
    Placed {
        name,
        ctype: member.ty.to_string(),
        offset: member.bit_offset / 8,
        size: member.ty.size(),
        bit_offset: bits.map(|_| member.bit_offset % 8),
        bits,
    }
}

fn enumerators(ty: &Type) -> Vec<(&str, i128)> {
    let Kind::Enum { values, signed, .. } = ty.kind() else { return Vec::new() };
    values
        .iter()
        .map(|(value, name)| {
            (name.as_str(), if *signed { value.cast_signed().into() } else { (*value).into() })
        })
        .collect()
}

fn records(page: &mut Page, ty: &Type) {
    ty.named_members().iter().for_each(|member| page.record("member", &place(member)));
    for (name, value) in enumerators(ty) {
        page.record("enumerator", &serde_json::json!({ "name": name, "value": value }));
    }
}

fn describe(page: &mut Page, ty: &Type) {
    let underlying = Some(ty.underlying().to_string())
        .filter(|name| *name != ty.to_string())
        .map(|name| format!(" is {name}"));
    let size = ty.size().map(|size| format!(": {}", counted(size, "byte")));
    page.line(
        BOLD,
        format_args!("{ty}{}{}", underlying.unwrap_or_default(), size.unwrap_or_default()),
    );
    page.columns(
        2,
        &enumerators(ty)
            .into_iter()
            .map(|(name, value)| (Style::new(), vec![name.to_owned(), value.to_string()]))
            .collect::<Vec<_>>(),
    );
    let members = ty.named_members();
    if members.is_empty() {
        return;
    }
    page.line(DIM, format_args!("{:>8} {:>7}  member", "offset", "size"));
    let mut end = 0u64;
    for member in &members {
        if let hole @ 1.. = (member.bit_offset / 8).saturating_sub(end.div_ceil(8)) {
            page.line(DIM, format_args!("{:>8} {hole:>7}  (unused)", end.div_ceil(8)));
        }
        let placed = place(member);
        let (offset, size) = match placed.bit_offset.zip(placed.bits) {
            Some((bit, bits)) => (format!("{}.{bit}", placed.offset), counted(bits.into(), "bit")),
            None => (placed.offset.to_string(), placed.size.unwrap_or(0).to_string()),
        };
        page.line(
            Style::new(),
            format_args!("{offset:>8} {size:>7}  {}", member.ty.declare(placed.name)),
        );
        end = end.max(member.bit_offset.saturating_add(
            placed.bits.map_or(placed.size.unwrap_or(0).saturating_mul(8), u64::from),
        ));
    }
}
