//! Values at a function's entry, in the kernel and in user programs, and filters on them.

use probe_tests::*;

use crate::programs::{ORDERS, SENDER, printed_pid};

fixture!(ORDERS_CLANG, "orders", r#"clang -O2 -g -fuse-ld=lld -pthread orders.c -o "$OUT""#);
fixture!(ORDERS_UNOPTIMISED, "orders", r#"gcc -O0 -g -no-pie -pthread orders.c -o "$OUT""#);

case!(kernel_arguments_and_members, KERNEL.on_arm64(&[SENDER]));
fn kernel_arguments_and_members(t: &Test) {
    let trace =
        t.attach("tcp_sendmsg 'sk->sk_state' size").command(&format!("{SENDER} 5 700")).trace();
    assert_eq!(
        trace.field("values"),
        json!([{"sk_state": 1, "size": 5}, {"sk_state": 1, "size": 700}])
    );
    let pid = printed_pid(&trace.output.stdout);
    assert_eq!(trace.field("pid"), json!([pid, pid]));
    assert_eq!(trace.field("comm"), json!(["sender", "sender"]));
    assert_eq!(trace.field("probe"), json!(["tcp_sendmsg", "tcp_sendmsg"]));
}

case!(kernel_filter, KERNEL);
fn kernel_filter(t: &Test) {
    let run = t.attach("tcp_sendmsg size --if 'size > 10 && sk->sk_family == 2'");
    assert_eq!(
        run.command(&format!("{SENDER} 5 700 10 11")).trace().column("size"),
        json!([700, 11])
    );
}

case!(user_arguments_and_members, USER_AND_GUEST.on_arm64(&[ORDERS]));
fn user_arguments_and_members(t: &Test) {
    let trace = t
        .attach_to(&ORDERS, "-n 2", "place_order quantity order->id order->item order->shipping")
        .trace();
    assert_eq!(
        trace.field("values"),
        json!([
            {"quantity": 10, "id": 1, "item": "bolt", "shipping": "COURIER"},
            {"quantity": 20, "id": 2, "item": "nut", "shipping": "PICKUP"},
        ])
    );
}

case!(other_compilers_and_flags, USER);
fn other_compilers_and_flags(t: &Test) {
    for build in [&ORDERS_CLANG, &ORDERS_UNOPTIMISED] {
        let trace = t.attach_to(build, "-n 2", "place_order quantity order->id").trace();
        let expected = json!([{"quantity": 10, "id": 1}, {"quantity": 20, "id": 2}]);
        assert_eq!(trace.field("values"), expected, "{build}");
    }
}

case!(a_null_pointer_is_absent_with_its_reason, USER_AND_GUEST);
fn a_null_pointer_is_absent_with_its_reason(t: &Test) {
    let trace = t
        .attach_to(&ORDERS, "", "place_order order->customer->credit order->customer->name")
        .trace();
    assert_eq!(trace.column("credit"), json!([-250, -250, null]));
    assert_eq!(trace.column("name"), json!(["acme", "acme", null]));
    assert_eq!(trace.statuses("credit"), json!([null, null, "null"]));
}

case!(parameters_are_the_default, USER);
fn parameters_are_the_default(t: &Test) {
    let trace = t.attach_to(&ORDERS, "-n 1", "place_order").trace();
    assert_eq!(trace.column("quantity"), json!([10]));
    let pointer = &trace.column("order")[0];
    assert!(pointer.as_str().is_some_and(|text| text.starts_with("0x")), "{pointer}");
}

case!(events_carry_their_context, USER_AND_GUEST);
fn events_carry_their_context(t: &Test) {
    let trace = t.attach_to(&ORDERS, "-n 2 -u 4321", "place_order quantity").trace();
    let pid = printed_pid(&trace.output.stdout);
    assert_eq!(trace.field("pid"), json!([pid, pid]));
    assert_eq!(trace.field("tid"), json!([pid, pid]));
    assert_eq!(trace.field("uid"), json!([4321, 4321]));
    assert_eq!(trace.field("comm"), json!(["orders", "orders"]));
    assert!(trace.field("cpu")[0].is_u64());
    let times = trace.field("time");
    assert!(Some(0) < times[0].as_u64() && times[0].as_u64() <= times[1].as_u64(), "{times}");
}

case!(user_filter, USER);
fn user_filter(t: &Test) {
    let filter = r#"order->item == "nut" && quantity >= 50"#;
    let trace =
        t.attach_to(&ORDERS, "-n 12", &format!("place_order order->id --if '{filter}'")).trace();
    assert_eq!(trace.column("id"), json!([5, 8, 11]));
    assert_eq!(trace.summary()["hits"], 3);
}

case!(an_unreadable_filter_is_counted, USER_AND_GUEST);
fn an_unreadable_filter_is_counted(t: &Test) {
    let trace = t
        .attach_to(&ORDERS, "-n 6", "place_order order->id --if 'order->customer->credit < 0'")
        .trace();
    assert_eq!(trace.column("id"), json!([1, 2, 4, 5]));
    assert_eq!(trace.summary()["undecided"], 2);
}
