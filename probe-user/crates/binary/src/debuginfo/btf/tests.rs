//! BTF written by hand, and the types read from it.

use probe_testing::{damage_in_place, damaged, seeded};
use proptest::prelude::*;

use super::raw::*;
use super::*;
use crate::arch::abi;

const FLAG: u8 = 0x80;

#[derive(Default)]
struct Writer {
    words: Vec<u32>,
    strings: Vec<u8>,
    first_string: u32,
    last_id: u32,
}

impl Writer {
    fn name(&mut self, name: &str) -> u32 {
        let offset = self.first_string + self.strings.len() as u32;
        self.strings.extend(name.bytes().chain([0]));
        if name.is_empty() { 0 } else { offset }
    }

    /// Adds a type whose items, if it has any, start with a name.
    fn add(&mut self, kind: u8, name: &str, size_or_type: u32, items: &[(&str, &[u32])]) -> u32 {
        let name = self.name(name);
        self.words.extend([name, u32::from(kind) << 24 | items.len() as u32, size_or_type]);
        for (name, rest) in items {
            let name = self.name(name);
            self.words.extend([name].iter().chain(*rest));
        }
        self.last_id += 1;
        self.last_id
    }

    fn add_with(&mut self, kind: u8, name: &str, size_or_type: u32, tail: &[u32]) -> u32 {
        let id = self.add(kind, name, size_or_type, &[]);
        self.words.extend(tail);
        id
    }

    fn bytes(&self) -> Vec<u8> {
        let (types, strings) = (self.words.len() as u32 * 4, self.strings.len() as u32);
        let header = [0x1_eb9f, 24, 0, types, types, strings];
        let words = header.iter().chain(&self.words).flat_map(|word| word.to_le_bytes());
        words.chain(self.strings.iter().copied()).collect()
    }

    fn parse(&self, base: Option<&'static Btf>) -> &'static Btf {
        Btf::parse(self.bytes().leak(), base).unwrap()
    }
}

fn kernel() -> Writer {
    let mut w = Writer::default();
    w.name("");
    let int = w.add_with(INT, "int", 4, &[1 << 24 | 32]);
    let char = w.add_with(INT, "char", 1, &[8]);
    let narrow = w.add_with(INT, "int", 4, &[2 << 16 | 3]);
    let declared = w.add(FORWARD, "sock", 0, &[]);
    let tagged = w.add(TYPE_TAG, "rcu", declared, &[]);
    let pointer = w.add(POINTER, "", tagged, &[]);
    let text = w.add_with(ARRAY, "", 0, &[char, int, 4]);
    let members: [(&str, &[u32]); 3] =
        [("next", &[pointer, 0]), ("state", &[int, 5 << 24 | 66]), ("name", &[text, 96])];
    w.add(STRUCT | FLAG, "sock", 16, &members);
    w.add(STRUCT, "old", 8, &[("whole", &[int, 0]), ("part", &[narrow, 32])]);
    w.add(ENUM | FLAG, "sign", 4, &[("MINUS", &[u32::MAX])]);
    w.add(ENUM64, "", 8, &[("HUGE", &[2, 1])]);
    let prototype = w.add(PROTOTYPE, "", int, &[("sk", &[pointer]), ("", &[0])]);
    w.add(FUNCTION, "send", prototype, &[]);
    w.add_with(VARIABLE, "plain", char, &[1]);
    let counter = w.add_with(VARIABLE, "counter", int, &[1]);
    let section = w.name(".data..percpu");
    w.words.extend([section, u32::from(SECTION) << 24 | 1, 4, counter, 0, 4]);
    w.last_id += 1;
    w
}

fn layout(ty: &Type) -> Vec<String> {
    let show = |m: crate::types::Member| {
        format!("{} @{} {:?}", m.ty.declare(&m.name.unwrap_or_default()), m.bit_offset, m.bits)
    };
    ty.named_members().into_iter().map(show).collect()
}

#[test]
fn a_function_leads_through_a_declaration_to_the_members() {
    let btf = kernel().parse(None);
    let [prototype] = &btf.prototypes("send")[..] else { panic!("not one prototype") };
    assert_eq!(
        Type::from(Kind::Function(prototype.clone())).declare("f"),
        "int f(struct sock *, ...)"
    );
    let (name, sk) = &prototype.parameters[0];
    let Kind::Pointer(sock) = sk.kind() else { panic!("{sk}") };
    assert_eq!((name.as_deref(), sock.size()), (Some("sk"), Some(16)));
    assert_eq!(
        layout(sock),
        ["struct sock *next @0 None", "int state @66 Some(5)", "char name[4] @96 None"]
    );
}

#[test]
fn an_old_bit_field_takes_its_width_from_its_type() {
    let old = kernel().parse(None).find_type(Some(Tag::Struct), "old").unwrap();
    assert_eq!(layout(&old), ["int whole @0 None", "int part @34 Some(3)"]);
}

#[test]
fn enumerators_and_variables() {
    let btf = kernel().parse(None);
    let value = |name| btf.enumerator(name).map(|(ty, value)| (ty.size().unwrap(), value));
    assert_eq!(
        ["MINUS", "HUGE", "sign"].map(value),
        [Some((4, u64::MAX)), Some((8, 0x1_0000_0002)), None]
    );
    let variable = |name| btf.variable(name).map(|(ty, per_cpu)| (ty.is_char(), per_cpu));
    assert_eq!(
        ["plain", "counter", "send"].map(variable),
        [Some((true, false)), Some((false, true)), None]
    );
}

#[test]
fn a_module_builds_on_the_kernel() {
    let base = kernel();
    let (first_string, last_id) = (base.strings.len() as u32, base.last_id);
    let mut w = Writer { first_string, last_id, ..Writer::default() };
    w.add(STRUCT, "old", 4, &[("own", &[1, 0])]);
    let btf = w.parse(Some(base.parse(None)));
    assert_eq!(layout(&btf.find_type(Some(Tag::Struct), "old").unwrap()), ["int own @0 None"]);
    assert_eq!(btf.find_type(Some(Tag::Struct), "sock").unwrap().size(), Some(16));
    assert!(btf.find_type(None, "sock").is_none());
    assert!(btf.prototypes("send").is_empty());
    assert!(btf.type_names().eq(["old", "int", "char", "int", "sock", "old", "sign"]));
}

#[test]
fn a_declaration_with_two_definitions_stays_a_declaration() {
    let mut w = kernel();
    w.add(STRUCT, "sock", 4, &[("other", &[1, 0])]);
    let declared = w.add(FORWARD, "sock", 0, &[]);
    assert_eq!(w.parse(None).ty(declared).size(), None);
}

#[test]
fn a_circular_type_ends() {
    let mut w = kernel();
    let own = w.last_id + 1;
    w.add(PROTOTYPE, "", own, &[("a", &[own]), ("b", &[own])]);
    assert!(w.parse(None).ty(own).to_string().contains("<damaged type>"));
}

#[test]
fn prototypes_that_double_at_each_link_end() {
    let mut w = kernel();
    let last = (0..60).fold(1, |id, _| w.add(PROTOTYPE, "", 0, &[("a", &[id]), ("b", &[id])]));
    assert!(w.parse(None).ty(last).to_string().contains("<too complex a type>"));
}

#[test]
fn long_lists_and_the_locations_of_inlined_copies_leave_later_types_in_place() {
    let mut w = kernel();
    let values: Vec<(&str, &[u32])> = vec![("V", &[1]); 70_000];
    w.add(ENUM, "long", 4, &values);
    for (kind, words) in [(PARAMETER_LOCATION, 3), (LOCATION_LIST, 2), (LOCATION_SECTION, 6)] {
        w.words.extend([0, u32::from(kind) << 24 | 2, 0].into_iter().chain(vec![7; words]));
    }
    w.add(STRUCT, "last", 4, &[("own", &[1, 0])]);
    let last = w.parse(None).find_type(Some(Tag::Struct), "last").unwrap();
    assert_eq!(layout(&last), ["int own @0 None"]);
}

#[test]
fn a_kind_of_the_future_leaves_the_types_before_it() {
    let mut w = kernel();
    w.add(0x70, "unheard_of", 0, &[]);
    let btf = w.parse(None);
    assert_eq!(btf.find_type(Some(Tag::Struct), "sock").unwrap().size(), Some(16));
    assert!(Btf::parse(kernel().bytes().leak(), Some(btf)).is_err());
}

#[test]
fn a_table_of_layouts_leads_past_a_kind_of_the_future() {
    let mut w = kernel();
    w.add(30, "unheard_of", 0, &[("a", &[7]), ("b", &[7])]);
    w.add(STRUCT, "last", 4, &[("own", &[1, 0])]);
    let mut bytes = w.bytes();
    let layouts = [(bytes.len() as u32 - 24).to_le_bytes(), (31u32 * 4).to_le_bytes()];
    bytes[4] = 32;
    bytes.splice(24..24, layouts.concat());
    bytes.extend([0, 8, 0, 0].repeat(31));
    assert!(Btf::parse(bytes.leak(), None).unwrap().find_type(Some(Tag::Struct), "last").is_some());
}

#[test]
fn old_enums_get_their_sign_from_their_values() {
    let mut w = Writer::default();
    w.name("");
    w.add(ENUM, "state", 4, &[("OFF", &[u32::MAX]), ("ON", &[1])]);
    w.add(ENUM, "flags", 4, &[("TOP", &[1 << 31])]);
    let value = |w: &Writer, name| w.parse(None).enumerator(name).unwrap().1;
    assert_eq!([value(&w, "OFF"), value(&w, "TOP")], [u64::MAX, 1 << 31]);
    w.add(ENUM | FLAG, "signed", 4, &[("BELOW", &[u32::MAX])]);
    assert_eq!(value(&w, "OFF"), u64::from(u32::MAX));
}

#[test]
fn structs_of_one_name_are_ambiguous_if_they_differ() {
    let mut w = kernel();
    w.add(STRUCT, "twin", 4, &[("own", &[1, 0])]);
    w.add(STRUCT, "twin", 4, &[("own", &[1, 0])]);
    assert!(!w.parse(None).is_ambiguous(Tag::Struct, "twin"));
    w.add(STRUCT, "twin", 4, &[("other", &[1, 0])]);
    assert!(w.parse(None).is_ambiguous(Tag::Struct, "twin"));
}

#[test]
fn every_truncation_is_refused() {
    let bytes: &'static [u8] = kernel().bytes().leak();
    assert!((0..bytes.len()).all(|len| Btf::parse(&bytes[..len], None).is_err()));
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn damage_causes_no_panic(damage in damage_in_place(5), small in any::<(prop::sample::Index, u8)>()) {
        let mut bytes = damaged(&kernel().bytes(), &damage);
        // Ids and kinds are small numbers.
        *small.0.get_mut(&mut bytes) = small.1 % 24;
        if let Ok(btf) = Btf::parse(bytes.leak(), None) {
            let _ = (btf.enumerator("HUGE"), btf.variable("counter"), btf.type_names().count());
            for prototype in btf.prototypes("send") {
                prop_assert_eq!(abi::Convention::SystemV.parameters(&prototype).len(), prototype.parameters.len());
            }
            for ty in (0..20).map(|id| btf.ty(id)) {
                let _ = (ty.size(), ty.member("state"), abi::Convention::SystemV.result(&ty));
                prop_assert!(!ty.to_string().is_empty());
                prop_assert!(ty.named_members().iter().all(|member| member.bits <= Some(64)));
            }
        }
    }
}

#[test]
fn tags_of_address_spaces_are_kept() {
    let mut w = kernel();
    for tag in ["user", "percpu"] {
        let tagged = w.add(TYPE_TAG, tag, 1, &[]);
        let pointer = w.add(POINTER, "", tagged, &[]);
        assert_eq!(w.parse(None).ty(pointer).to_string(), format!("__{tag} int *"));
    }
}
