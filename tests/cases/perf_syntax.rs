//! Probes and values as `perf probe` spells them.

use probe_tests::*;

use crate::advice::ROUGH;

case!(a_whole_definition_in_one_argument, USER);
fn a_whole_definition_in_one_argument(t: &Test) {
    let trace = t.attach_to(&ROUGH, "", "'up=yard::lift load->weight lifted@rough.cc'").trace();
    assert_eq!(trace.field("probe"), json!(["up", "up"]));
    let values = json!([{"weight": 12, "lifted": 40}, {"weight": 5, "lifted": 52}]);
    assert_eq!(trace.field("values"), values);
    t.bprobe(&format!("explain -x {ROUGH} main lifted@other.cc")).refused(&["rough.cc"]);
}

case!(memory_by_offset_and_register, USER);
fn memory_by_offset_and_register(t: &Test) {
    let [one, two, _] = ARGUMENT_REGISTERS;
    let values = format!(
        "a=+0({one}):string b=+1(+8({two})):string c=+u2({one}):u8 d=-1({one}+2):x16 e=+0({two})"
    );
    let trace = t.attach_to(&ROUGH, "", &format!("'yard::erase {values}'")).trace();
    let expected = json!([{"a": "chalk", "b": "halk", "c": 97, "d": "0x6168", "e": "0x0"}]);
    assert_eq!(trace.field("values"), expected);
}

case!(a_type_within_entry_applies_at_the_entry, USER);
fn a_type_within_entry_applies_at_the_entry(t: &Test) {
    let one = ARGUMENT_REGISTERS[0];
    let probe = format!(
        "yard::erase%return 'then=@entry($arg1:string)' 'raw=@entry({one}:string)' 'now=@entry({one}):string'"
    );
    let trace = t.attach_to(&ROUGH, "", &probe).trace();
    assert_eq!(trace.field("values"), json!([{"then": "chalk", "raw": "chalk", "now": "Xhalk"}]));
}
