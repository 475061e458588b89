//! An event's `format` file: where each field stands in its records.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventFormat {
    pub id: u64,
    /// The event's own fields, without the `common_` ones that all events start with.
    pub fields: Vec<EventField>,
    /// Its `print fmt`: a format as for `printk`, then the arguments for that in C.
    pub print: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventField {
    pub name: String,
    /// As the kernel spells it, such as `const char *`; for an array, the type of an element.
    pub ctype: String,
    pub offset: u32,
    /// Of the whole field; for a dynamic one, of the word that says where it is.
    pub size: u32,
    pub signed: bool,
    pub form: FieldForm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldForm {
    Scalar,
    /// Without a length where the kernel gives none, or gives it as a C expression.
    Array(Option<u32>),
    /// `__data_loc`: 16 bits of offset from the record's start, then 16 bits of size in bytes.
    Dynamic,
    /// `__rel_loc`: likewise, but the offset counts from the end of this field.
    Relative,
}

impl EventFormat {
    pub fn parse(text: &str) -> Option<Self> {
        let id = text.lines().find_map(|line| line.strip_prefix("ID:"))?.trim().parse().ok()?;
        let lines = text.lines().filter_map(|line| line.trim_start().strip_prefix("field:"));
        let mut fields = lines.map(EventField::parse).collect::<Option<Vec<_>>>()?;
        fields.retain(|field| !field.name.starts_with("common_"));
        let print = text.split_once("print fmt: ").map_or("", |(_, print)| print.trim());
        Some(Self { id, fields, print: print.to_owned() })
    }
}

impl EventField {
    /// Takes, say, `char comm[16]; offset:8; size:16; signed:0;`.
    pub fn parse(line: &str) -> Option<Self> {
        let (declaration, properties) = line.split_once(';')?;
        let number = |key: &str| -> Option<u32> {
            properties.split(';').find_map(|part| part.trim().strip_prefix(key))?.parse().ok()
        };
        let declaration = declaration.trim();
        let (declaration, form) = if let Some(rest) = declaration.strip_prefix("__data_loc ") {
            (rest, FieldForm::Dynamic)
        } else if let Some(rest) = declaration.strip_prefix("__rel_loc ") {
            (rest, FieldForm::Relative)
        } else if let Some(open) = declaration.strip_suffix(']') {
            let (rest, length) = open.split_once('[')?;
            (rest, FieldForm::Array(length.parse().ok()))
        } else {
            (declaration, FieldForm::Scalar)
        };
        let ctype = declaration.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let name = declaration.strip_prefix(ctype).filter(|name| !name.is_empty())?;
        Some(Self {
            name: name.to_owned(),
            ctype: ctype.trim().trim_end_matches("[]").trim().to_owned(),
            offset: number("offset:")?,
            size: number("size:")?,
            signed: number("signed:") == Some(1),
            form,
        })
    }
}

#[cfg(test)]
mod tests {
    use probe_testing::{any_damage, damaged_text, seeded};
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str = "name: sample\nID: 316\nformat:\n\
        \tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n\n\
        \tfield:char comm[16];\toffset:8;\tsize:16;\tsigned:0;\n\
        \tfield:pid_t pid;\toffset:24;\tsize:4;\tsigned:1;\n\
        \tfield:const char *const * argv;\toffset:32;\tsize:8;\tsigned:0;\n\
        \tfield:__data_loc char[] filename;\toffset:40;\tsize:4;\tsigned:1;\n\
        \tfield:__rel_loc u8[] data;\toffset:44;\tsize:4;\tsigned:0;\n\
        \tfield:__u8 saddr[sizeof(struct sockaddr_in6)];\toffset:48;\tsize:28;\tsigned:0;\n\n\
        print fmt: \"field:%s\", REC->comm\n";

    #[test]
    fn reads_every_form_of_field() {
        let format = EventFormat::parse(SAMPLE).unwrap();
        let fields: Vec<_> = format
            .fields
            .iter()
            .map(|f| (&*f.name, &*f.ctype, f.offset, f.size, f.signed, f.form))
            .collect();
        assert_eq!(format.id, 316);
        assert_eq!(
            fields,
            [
                ("comm", "char", 8, 16, false, FieldForm::Array(Some(16))),
                ("pid", "pid_t", 24, 4, true, FieldForm::Scalar),
                ("argv", "const char *const *", 32, 8, false, FieldForm::Scalar),
                ("filename", "char", 40, 4, true, FieldForm::Dynamic),
                ("data", "u8", 44, 4, false, FieldForm::Relative),
                ("saddr", "__u8", 48, 28, false, FieldForm::Array(None)),
            ]
        );
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn damaged_text_gives_named_fields_or_nothing(damage in any_damage(4)) {
            let text = damaged_text(SAMPLE, &damage);
            let fields = EventFormat::parse(&text).map_or(Vec::new(), |format| format.fields);
            prop_assert!(fields.iter().all(|field| !field.name.is_empty()));
        }
    }
}
