//! Real containers of runc and crun: their names, and `--container` and `--pod` as they come and go.

use probe_tests::prometheus::{http, metrics_address};
use probe_tests::*;

fixture!(ORDERS_ALONE, "orders", r#"gcc -O2 -g -static -pthread orders.c -o "$OUT""#);
fixture!(ORDERS_REBUILT, "orders", r#"gcc -O0 -g -static -pthread orders.c -o "$OUT""#);

/// Each run looks at all containers, and holds every runtime.
const IN_EACH_GUEST: Needs = KERNEL.only(Backend::Bpf).alone().with(&[Feature::KernelBtf]);
pub const IN_ONE_GUEST: Needs = IN_EACH_GUEST.with(&[Feature::Linux6_12]);

/// A container that runs `/app/orders`, and lingers after its orders.
pub fn orders<'t>(
    t: &'t Test,
    runtime: &'static str,
    build: &Fixture,
    options: &str,
) -> Container<'t> {
    let arguments = Vec::from_iter(["/app/orders", "-l"].into_iter().chain(options.split(' ')));
    Container::new(t, runtime, &arguments).with_program(build)
}

/// Lets one that was started with `-w` go on, and waits for its last order.
pub fn place_orders(container: &mut Container<'_>) {
    container.close_stdin();
    container.wait_for("pid 1");
}

case!(names_outlast_their_containers, KERNEL.alone().with(&[Feature::Linux6_12]));
fn names_outlast_their_containers(t: &Test) {
    let program = t.copy(&ORDERS_ALONE, "orders");
    let start = |runtime, count, name| {
        let mut container = Container::new(t, runtime, &["/orders", "-w", "-l", "-n", count]);
        container.mount("bind", &t.file("orders"), "/orders", &["bind"]);
        container.in_pod("shop", "web-1", name).start()
    };
    let mut containers = [start("runc", "1", "app"), start("crun", "2", "helper")];
    let arguments = format!("-x {program} place_order --count --by $pod,$namespace");
    let trace = t.attach(&arguments).trace_during(|| {
        containers.iter_mut().for_each(place_orders);
        t.run(&format!("{program} -n 8"));
        drop(containers);
    });
    assert_eq!(trace.counts(), json!([[[null, null], 8], [["web-1", "shop"], 3]]));
}

case!(a_running_container_is_traced_alone, IN_ONE_GUEST);
fn a_running_container_is_traced_alone(t: &Test) {
    let mut chosen = orders(t, "runc", &ORDERS_ALONE, "-w -n 2").start();
    // It runs the very same file, as the containers of one image do.
    let mut bystander = Container::new(t, "crun", &["/orders", "-w", "-l"]);
    bystander.mount("bind", &chosen.root().join("app/orders"), "/orders", &["bind"]);
    let mut bystander = bystander.start();
    let id = chosen.id.clone();
    let arguments =
        format!("--container {id} -x /app/orders place_order order->id $container $pod");
    let trace = t.attach(&arguments).trace_during(|| {
        place_orders(&mut bystander);
        place_orders(&mut chosen);
    });
    assert_eq!(trace.column("id"), json!([1, 2]));
    assert_eq!(trace.column("container"), json!([id, id]));
    assert_eq!(trace.statuses("pod"), json!(["undefined", "undefined"]));
    t.attach("--container nobody -x /app/orders place_order")
        .refused(&["no running container", "nobody"]);
}

case!(later_containers_lose_no_hit, IN_EACH_GUEST);
fn later_containers_lose_no_hit(t: &Test) {
    let _first = orders(t, "runc", &ORDERS_ALONE, "-w").in_pod("shop", "web-0", "app").start();
    let arguments = "--pod shop/web-* -x /app/orders place_order --if 'quantity == 10 * order->id' --count --by $pod";
    let trace = t.attach(arguments).trace_during(|| {
        for (runtime, build, options, namespace, pod) in [
            ("runc", &ORDERS_ALONE, "-n 1", "shop", "web-1"),
            ("crun", &ORDERS_REBUILT, "-n 2", "shop", "web-2"),
            ("crun", &ORDERS_ALONE, "-n 4", "shop", "web-1"),
            ("crun", &ORDERS_ALONE, "-n 8", "test", "web-1"),
        ] {
            place_orders(
                &mut orders(t, runtime, build, options).in_pod(namespace, pod, "app").start(),
            );
        }
    });
    assert_eq!(trace.counts(), json!([[["web-1"], 5], [["web-2"], 2]]), "{}", trace.output);
    assert!(!trace.output.stderr.contains("warning"), "{}", trace.output);
}

case!(a_script_waits_for_its_first_pod, IN_ONE_GUEST);
fn a_script_waits_for_its_first_pod(t: &Test) {
    let script = "uprobe:/app/orders:place_order { @[container, $pod] = count(); }";
    let mut sidecar = Container::new(t, "crun", &["/proxy", "-w"]).with_program(&ORDERS_ALONE);
    sidecar = sidecar.in_pod("shop", "web-1", "proxy").start();
    let mut bprobe = t.bprobe(&format!("run --pod web-* --listen 0 -e '{script}'")).spawn();
    bprobe.wait_for("waiting for the first container");
    let address = metrics_address(&mut bprobe);
    for (request, body) in [("GET /healthz", "ok\n"), ("GET /metrics", "")] {
        assert_eq!(http(&address, request).unwrap(), (200, body.to_owned()));
    }
    drop(sidecar);
    let mut first = orders(t, "crun", &ORDERS_ALONE, "-w").in_pod("shop", "web-1", "app").start();
    bprobe.wait_for("attached");
    place_orders(&mut first);

    // A stopped bprobe must not keep a container from starting.
    bprobe.signal(Signal::STOP);
    place_orders(&mut orders(t, "crun", &ORDERS_ALONE, "-n 1").start());
    bprobe.signal(Signal::CONT);
    bprobe.signal(Signal::INT);
    let output = bprobe.finish();
    output.shows(&["@[app, web-1]: 3"]);
    output.says(&["came and went before it was seen"]);
}

case!(containers_come_and_go_and_leave_nothing_behind, IN_ONE_GUEST);
fn containers_come_and_go_and_leave_nothing_behind(t: &Test) {
    let start =
        |options| orders(t, "crun", &ORDERS_ALONE, options).in_pod("shop", "web", "app").start();
    let _first = start("-w");
    let arguments = "--pod web -x /app/orders place_order --by $pod --stack --max-keys 3";
    let trace = t.attach(arguments).trace_attached(|bprobe| {
        let own = bprobe.pid();
        t.run(&format!("sh -c 'kill -KILL $(cat /proc/{own}/task/{own}/children)'"));
        bprobe.wait_for("is started again");
        for _ in 0..5 {
            let mut container = start("-n 1");
            place_orders(&mut container);
            // bprobe has had a turn with the container's hits once it has let this through.
            t.run("crun --version");
        }
        let maps = std::fs::read_to_string(format!("/proc/{own}/maps")).unwrap();
        assert_eq!(maps.matches("/app/orders").count(), 1, "{maps}");
        bprobe.signal(Signal::INT);
    });
    assert_eq!(trace.counts(), json!([[["web"], 5]]), "{}", trace.output);
    assert_eq!(functions(&trace.rows("count")[0]["ustack"])[..2], ["place_order", "place_all"]);
}

case!(a_new_build_in_a_container_is_traced, IN_ONE_GUEST);
fn a_new_build_in_a_container_is_traced(t: &Test) {
    let container = orders(t, "crun", &ORDERS_ALONE, "-w").start();
    let (id, program) = (&container.id, quoted(&container.root().join("app/orders")));
    let run = t.attach(&format!("--container {id} -x /app/orders place_order order->id"));
    let trace = run.trace_attached(|bprobe| {
        t.run(&format!("install {ORDERS_REBUILT} {program}"));
        bprobe.wait_for("the new build is traced too");
        t.run(&format!("crun exec {id} /app/orders -n 2"));
        bprobe.signal(Signal::INT);
    });
    assert_eq!((trace.column("id"), trace.field("site")), (json!([1, 2]), json!([1, 1])));
}

fixture!(
    LIKE_NODE,
    "orders",
    r#"gcc -O2 -g -static -pthread orders.c -x c - -o "$OUT" <<< 'void node_module_register(void) {}'"#
);

case!(a_later_container_that_copies_its_code_gets_no_breakpoint, IN_ONE_GUEST);
fn a_later_container_that_copies_its_code_gets_no_breakpoint(t: &Test) {
    let create = |options| orders(t, "crun", &LIKE_NODE, options).in_pod("shop", "web", "app");
    let _first = create("-w").start();
    let trace = t.attach("--pod web -x /app/orders place_order --count").trace_during(|| {
        let mut copying = create("-n 2");
        copying.config["process"]["env"] = json!(["NODE_OPTIONS=--use-largepages=on"]);
        place_orders(&mut copying.start());
    });
    assert_eq!([&trace.summary()["hits"], &trace.summary()["missed"]], [&json!(0), &Value::Null]);
    trace.output.says(&["in container app", "--use-largepages"]);
}

case!(a_name_is_not_compared, ANYWHERE);
fn a_name_is_not_compared(t: &Test) {
    for filter in [r#"$pod == "web""#, r#""web" != $container"#, "$namespace == $namespace"] {
        t.bprobe(&format!("explain -x {ORDERS_ALONE} place_order --if '{filter}'"))
            .refused(&["can't be compared", "--pod"]);
    }
}
