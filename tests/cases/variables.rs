//! Reading variables of every type, wherever the compiler has put them.

use probe_tests::*;

use crate::programs::SENDER;
use crate::samples::{
    DEPOT, DEPOTS, METERED, PARCEL, PARCEL_CLANG, PARCEL_CLANG_O0, PARCEL_O0, PARCELS,
};

/// Compares the values of all events, in every build of parcel.
#[track_caller]
fn check(t: &Test, arguments: &str, expected: Value) {
    for build in PARCELS {
        assert_eq!(t.attach_to(build, "", arguments).trace().field("values"), expected, "{build}");
    }
}

case!(a_whole_struct, USER);
fn a_whole_struct(t: &Test) {
    let parcel = json!({
        "tilt": -3, "barcode": u64::MAX, "fragile": 1, "floor": -9, "route": 0x12_3456_789a_u64,
        "postcode": 0x1_0002, "zone": 2, "district": 1, "speed": "FAST", "odd_speed": 3,
        "paid": true, "kilos": 1.5, "price": -20.25, "size": {"width": 30, "height": 40},
        "seal": {"mark": 120, "number": 70000}, "stops": [10, -20, 30, 40], "grid": ["ab", "cd"],
        "city": "Oslo", "sender": "mill road", "note": null, "address": 0x0702_000a,
        "port": 0x901f, "on_arrival": "consume",
    });
    check(t, "ship whole=*parcel --if 'index == 2'", json!([{"whole": parcel}]));
    let trace = t.attach_to(&PARCEL, "", "ship whole=*parcel").trace();
    assert_eq!(trace.field("status")[0], json!({"whole.note": "null"}));
}

case!(bit_fields_and_anonymous_and_packed_members, USER);
fn bit_fields_and_anonymous_and_packed_members(t: &Test) {
    check(
        t,
        "ship parcel->floor parcel.route:x64 parcel->district parcel->seal->number --if index==2",
        json!([{"floor": -9, "route": "0x123456789a", "district": 1, "number": 70000}]),
    );
}

case!(
    narrow_arguments_in_dirty_registers,
    USER.on_arm64(&[PARCEL, PARCEL_O0, PARCEL_CLANG, PARCEL_CLANG_O0])
);
fn narrow_arguments_in_dirty_registers(t: &Test) {
    check(t, "narrow", json!([{"tiny": -1, "small": -2, "plain": -3, "byte": 200}]));
}

case!(arguments_on_the_stack, USER.on_arm64(&[PARCEL, PARCEL_O0, PARCEL_CLANG, PARCEL_CLANG_O0]));
fn arguments_on_the_stack(t: &Test) {
    check(
        t,
        "many f seventh eighth ninth tenth $arg7 $arg9",
        json!([{"f": 6, "seventh": -7, "eighth": 8, "ninth": -9, "tenth": 10, "arg7": -7, "arg9": -9}]),
    );
}

case!(
    arguments_after_a_double_a_struct_and_a_hidden_pointer,
    USER.on_arm64(&[PARCEL, PARCEL_O0, PARCEL_CLANG, PARCEL_CLANG_O0])
);
fn arguments_after_a_double_a_struct_and_a_hidden_pointer(t: &Test) {
    check(t, "wrap box layers", json!([{"box": {"width": 30, "height": 40}, "layers": 6}]));
    assert_eq!(t.attach_to(&PARCEL, "", "wrap").trace().statuses("ratio"), json!(["unsupported"]));
}

case!(statics_and_globals, USER);
fn statics_and_globals(t: &Test) {
    check(
        t,
        "ship shipped last_error parcels_sent depot_name",
        json!([
            {"shipped": 3, "last_error": -22, "parcels_sent": 12, "depot_name": "north"},
            {"shipped": 4, "last_error": -22, "parcels_sent": 12, "depot_name": "north"},
        ]),
    );
}

case!(a_line_with_a_local_a_global_and_a_string, USER_AND_GUEST.on_arm64(&[PARCEL]));
fn a_line_with_a_local_a_global_and_a_string(t: &Test) {
    let trace =
        t.attach_to(&PARCEL, "", "'fold;*folded*' tripled limit parcels_sent depot_name").trace();
    assert_eq!(
        trace.field("values"),
        json!([{"tripled": 31, "limit": 77, "parcels_sent": 12, "depot_name": "north"}])
    );
}

case!(computed_values_constants_and_pieces, USER);
fn computed_values_constants_and_pieces(t: &Test) {
    let trace = t.attach_to(&PARCEL, "", "'fold;*folded*' $vars").trace();
    assert_eq!(
        trace.field("values"),
        json!([{"base": 10, "limit": 77, "tripled": 31, "split": {"width": 10, "height": 9}, "lost": null}])
    );
    assert_eq!(trace.statuses("lost"), json!(["optimized_out"]));
}

case!(an_entry_value, USER);
fn an_entry_value(t: &Test) {
    check(t, "'forget;*forgotten*' ticket", json!([{"ticket": 4242}]));
}

case!(an_implicit_pointer_has_a_target_but_no_value, USER);
fn an_implicit_pointer_has_a_target_but_no_value(t: &Test) {
    assert_eq!(t.attach_to(&PARCEL, "", "peek *seen").trace().column("*seen"), json!([10]));
    t.attach_to(&PARCEL, "", "peek seen").refused(&["optimized out"]);
}

case!(strings_at_the_edges_of_memory, USER);
fn strings_at_the_edges_of_memory(t: &Test) {
    let trace = t.attach_to(&PARCEL, "", "label text -n 4").trace();
    assert_eq!(trace.column("text"), json!(["edge", "", null, null]));
    assert_eq!(trace.statuses("text"), json!([null, null, "null", "fault"]));
}

case!(a_page_not_yet_touched_is_read_or_a_fault, USER);
fn a_page_not_yet_touched_is_read_or_a_fault(t: &Test) {
    // Only a probe that may sleep can bring the page in.
    let trace = t.attach_to(&PARCEL, "", "label text").trace();
    let last = json!([trace.column("text")[4], trace.statuses("text")[4]]);
    assert!(last == json!(["untouched", null]) || last == json!([null, "fault"]), "{last}");
}

case!(the_bytes_after_a_nul_are_no_part_of_a_key, USER);
fn the_bytes_after_a_nul_are_no_part_of_a_key(t: &Test) {
    let trace = t.attach_to(&PARCEL, "", "ship --by parcel->city").trace();
    assert_eq!(trace.counts(), json!([[["Oslo"], 2]]));
}

case!(thread_locals_of_a_program_and_a_library, USER.only(Backend::Bpf).on_arm64(&[METERED]));
fn thread_locals_of_a_program_and_a_library(t: &Test) {
    let trace = t.attach_to(&METERED, "", "count own_ticks").trace();
    assert_eq!(trace.column("own_ticks"), json!([500, 500, 501]));
    let trace = t.attach("-x libmeter tick meter_ticks").command(&METERED.to_string()).trace();
    assert_eq!(trace.column("meter_ticks"), json!([30, 31, 30, 50, 32, 35]));
}

case!(each_unit_has_its_own_types_and_borrows_the_rest, USER);
fn each_unit_has_its_own_types_and_borrows_the_rest(t: &Test) {
    for build in DEPOTS {
        let run =
            t.attach_to(build, "", "-e 'audit n=label->shelf' -e 'lock_vault n=vault->coins'");
        assert_eq!(run.trace().column("n"), json!([7, 90, 1200]), "{build}");
    }
}

case!(a_value_that_no_site_has_says_where_it_is, ANYWHERE);
fn a_value_that_no_site_has_says_where_it_is(t: &Test) {
    t.bprobe(&format!("explain -x {PARCEL} 'fold;*folded*' lost"))
        .refused(&["optimized out", "can be read at parcel.c:"]);
    t.bprobe(&format!("explain -x {DEPOT} load_crates aisle"))
        .refused(&["no `aisle` in scope", "can be read at depot.c:"]);
}

case!(
    per_cpu_variables,
    KERNEL.only(Backend::Bpf).with(&[Feature::KernelDwarf]).on_arm64(&[SENDER])
);
fn per_cpu_variables(t: &Test) {
    let run = t.attach("tcp_sendmsg runqueues.cpu runqueues.curr->comm");
    let trace =
        run.command(&format!("sh -c \"taskset 1 {SENDER} 5; taskset 2 {SENDER} 5\"")).trace();
    assert_eq!(
        trace.field("values"),
        json!([{"cpu": 0, "comm": "sender"}, {"cpu": 1, "comm": "sender"}])
    );
}

case!(kernel_pointers_lead_to_their_own_memory, KERNEL.with(&[Feature::KernelDwarf]));
fn kernel_pointers_lead_to_their_own_memory(t: &Test) {
    let values = "'opens=sk->sk_net.net->mib.tcp_statistics->mibs[5]' protocol=sk->sk_prot->name";
    let trace = t.attach(&format!("tcp_sendmsg {values}")).command(&format!("{SENDER} 5")).trace();
    assert_eq!(trace.field("values"), json!([{"opens": null, "protocol": "TCP"}]));
    assert_eq!(trace.field("status"), json!([{"opens": "unsupported"}]));
    let file = &trace.start()["sites"][0]["file"];
    assert!(file.as_str().is_some_and(|file| !file.contains("debian/build")), "{file}");
}

case!(jiffies_and_the_fields_of_a_system_call, KERNEL.only(Backend::Bpf));
fn jiffies_and_the_fields_of_a_system_call(t: &Test) {
    let run = t.attach("syscalls:sys_enter_chdir '$params' 'ticks=jiffies > 0'");
    let values = run.command("env -C /proc true").trace().field("values");
    assert_eq!((&values[0]["filename"], &values[0]["ticks"]), (&json!("/proc"), &json!(1)));
    assert_eq!(values[0].get("__filename_val"), None);
}
