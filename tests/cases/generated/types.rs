//! Random types, and random values of them.

use std::rc::Rc;

use fastrand::Rng;

#[derive(Clone)]
pub enum Type {
    Integer {
        bits: u8,
        signed: bool,
    },
    Bool,
    Float {
        bits: u8,
    },
    Text,
    Array(Box<Type>, usize),
    Record(Rc<Record>),
    /// With the types that it holds.
    Library(Library, Vec<Type>),
}

/// A type of the language's standard library.
#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    /// A text that owns its bytes.
    String,
    /// C++'s `string_view`.
    View,
    Vector,
    /// Rust's borrowed slice of integers.
    Slice,
    /// From integers to anything.
    Map,
    Optional,
    Result,
    /// Go's `error`.
    Error,
}

pub struct Record {
    pub name: String,
    pub layout: Layout,
    /// They are called `m0`, `m1` and so on.
    pub members: Vec<Member>,
}

pub struct Member {
    pub ty: Type,
    /// Set for a bit-field.
    pub width: Option<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Plain,
    Packed,
    /// It is aligned to 32 bytes.
    Aligned,
    BitFields,
    /// Only its first member has a value.
    Union,
    /// Its first member is in a base class.
    Derived,
    /// It has a destructor, which changes how it is passed.
    Owner,
    /// Rust's `#[repr(C)]`, which changes how it is passed and which DWARF omits.
    LikeC,
    /// A Rust enum, with a variant for each member and one without data.
    Enum,
}

#[derive(Clone, Debug)]
pub enum Value {
    Integer(i128),
    Bool(bool),
    Float(f64),
    Text(String),
    Elements(Vec<Value>),
    Members(Vec<Value>),
    /// Each key with its value, in the order of the keys.
    Entries(Vec<(i128, Value)>),
    /// One of several alternatives: its name as bprobe shows it, and its content.
    Variant(String, Option<Box<Value>>),
}

/// What a language's types can be.
pub struct TypeFeatures {
    pub integer_widths: &'static [u8],
    pub layouts: &'static [Layout],
    /// An array can be a parameter or a result, and not only a member.
    pub has_array_values: bool,
    pub library: &'static [Library],
}

pub struct TypeMaker<'a> {
    pub features: &'a TypeFeatures,
    /// Each comes after those that it holds.
    pub records: Vec<Rc<Record>>,
}

const DEEPEST_NESTING: u8 = 2;

impl TypeMaker<'_> {
    pub fn any(&mut self, rng: &mut Rng) -> Type {
        self.at_depth(rng, 0, true)
    }

    /// Compilers refuse some records in a packed struct or a union, so those hold none.
    fn at_depth(&mut self, rng: &mut Rng, depth: u8, allows_records: bool) -> Type {
        let may_nest = depth < DEEPEST_NESTING;
        if may_nest && allows_records && !self.features.library.is_empty() && rng.u8(..5) == 0 {
            return self.library_type(rng, depth);
        }
        match rng.u8(..12) {
            0 => Type::Bool,
            1 => Type::Float { bits: pick(rng, &[32, 64]) },
            2 => Type::Text,
            3 if may_nest && (depth > 0 || self.features.has_array_values) => {
                let element = self.at_depth(rng, depth + 1, allows_records);
                Type::Array(Box::new(element), rng.usize(1..4))
            }
            4..=6 if may_nest && allows_records => self.record(rng, depth),
            _ => {
                Type::Integer { bits: pick(rng, self.features.integer_widths), signed: rng.bool() }
            }
        }
    }

    fn library_type(&mut self, rng: &mut Rng, depth: u8) -> Type {
        let kind = pick(rng, self.features.library);
        let integer = Type::Integer { bits: pick(rng, &[16, 32, 64]), signed: rng.bool() };
        let mut any = || self.at_depth(rng, depth + 1, true);
        // C++ has no vector of arrays, and its vector of `bool` is another type.
        let mut content = || match any() {
            Type::Array(..) | Type::Bool if kind != Library::Result => integer.clone(),
            other => other,
        };
        let held = match kind {
            Library::String | Library::View | Library::Error => Vec::new(),
            Library::Slice => vec![integer.clone()],
            Library::Map => vec![integer.clone(), content()],
            Library::Vector | Library::Optional => vec![content()],
            Library::Result => vec![content(), content()],
        };
        Type::Library(kind, held)
    }

    pub fn record(&mut self, rng: &mut Rng, depth: u8) -> Type {
        let layout = if rng.bool() { Layout::Plain } else { pick(rng, self.features.layouts) };
        let count = rng.usize(1..5);
        let members = (0..count).map(|_| self.member(rng, layout, depth + 1)).collect();
        let record = Rc::new(Record { name: format!("S{}", self.records.len()), layout, members });
        self.records.push(record.clone());
        Type::Record(record)
    }

    fn member(&mut self, rng: &mut Rng, layout: Layout, depth: u8) -> Member {
        if layout == Layout::BitFields && rng.u8(..4) > 0 {
            let bits = pick(rng, &[8, 16, 32, 64]);
            let ty = Type::Integer { bits, signed: rng.bool() };
            return Member { ty, width: Some(rng.u8(2..bits)) };
        }
        let allows_records = !matches!(layout, Layout::Packed | Layout::Union);
        Member { ty: self.at_depth(rng, depth, allows_records), width: None }
    }
}

impl Record {
    pub fn members_with_values(&self) -> &[Member] {
        if self.layout == Layout::Union { &self.members[..1] } else { &self.members }
    }
}

impl Type {
    pub fn value(&self, rng: &mut Rng) -> Value {
        match self {
            Self::Integer { bits: 128, signed } if rng.bool() => integer(rng, 60, *signed),
            Self::Integer { bits, signed } => integer(rng, *bits, *signed),
            Self::Bool => Value::Bool(rng.bool()),
            Self::Float { .. } => Value::Float(f64::from(rng.u16(..999)) + 0.5),
            Self::Text => Value::Text((0..rng.u8(1..20)).map(|_| rng.lowercase()).collect()),
            Self::Array(element, len) => {
                Value::Elements((0..*len).map(|_| element.value(rng)).collect())
            }
            Self::Library(kind, held) => kind.value(held, rng),
            Self::Record(record) if record.layout == Layout::Enum => {
                let at = rng.usize(..=record.members.len());
                variant(&format!("M{at}"), record.members.get(at).map(|it| it.ty.value(rng)))
            }
            Self::Record(record) => {
                let value = |member: &Member| match (member.width, &member.ty) {
                    (Some(width), Self::Integer { signed, .. }) => integer(rng, width, *signed),
                    _ => member.ty.value(rng),
                };
                Value::Members(record.members_with_values().iter().map(value).collect())
            }
        }
    }

    /// The expression and the type of each part of `object` that has no fixed parts itself.
    pub fn scalars(&self, object: &str) -> Vec<(String, &Self)> {
        match self {
            Self::Array(element, len) => {
                (0..*len).flat_map(|at| element.scalars(&format!("{object}[{at}]"))).collect()
            }
            Self::Record(record) if record.layout != Layout::Enum => {
                (record.members_with_values().iter().enumerate())
                    .flat_map(|(at, member)| member.ty.scalars(&format!("{object}.m{at}")))
                    .collect()
            }
            _ => vec![(object.to_owned(), self)],
        }
    }
}

impl Library {
    fn value(self, held: &[Type], rng: &mut Rng) -> Value {
        let count = rng.usize(..4);
        match self {
            Self::String | Self::View => Type::Text.value(rng),
            Self::Vector | Self::Slice => {
                Value::Elements((0..count).map(|_| held[0].value(rng)).collect())
            }
            Self::Map => {
                Value::Entries((0..count as i128).map(|at| (at * 7, held[1].value(rng))).collect())
            }
            Self::Optional if count == 0 => variant("None", None),
            Self::Optional => variant("Some", Some(held[0].value(rng))),
            Self::Result => variant(["Ok", "Err"][count % 2], Some(held[count % 2].value(rng))),
            Self::Error if count == 0 => variant("nil", None),
            Self::Error => variant("text", Some(Type::Text.value(rng))),
        }
    }
}

fn variant(name: &str, content: Option<Value>) -> Value {
    Value::Variant(name.to_owned(), content.map(Box::new))
}

/// It uses the top bit too, so that a wrong sign or width shows.
fn integer(rng: &mut Rng, bits: u8, signed: bool) -> Value {
    let largest = i128::MAX >> (128 - (bits + u8::from(!signed)).min(128));
    Value::Integer(rng.i128(if signed { -largest } else { 0 }..=largest))
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
