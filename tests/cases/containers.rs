//! Real containers of runc and crun: their names, and `--container` and `--pod` as they come and go.

use probe_tests::*;

fixture!(ORDERS_ALONE, "orders", r#"gcc -O2 -g -static -pthread orders.c -o "$OUT""#);
fixture!(ORDERS_REBUILT, "orders", r#"gcc -O0 -g -static -pthread orders.c -o "$OUT""#);

/// Each run looks at all containers, and holds every runtime. Linux 5.10 can't keep to containers.
pub const IN_ONE_GUEST: Needs = KERNEL.only(Backend::Bpf).alone().with(&[Feature::Linux6_12]);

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

case!(later_containers_lose_no_hit, IN_ONE_GUEST);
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
    let mut bprobe = t.bprobe(&format!("run --pod web-* -e '{script}'")).spawn();
    bprobe.wait_for("waiting for the first container");
    let mut first = orders(t, "crun", &ORDERS_ALONE, "-w").in_pod("shop", "web-1", "app").start();
    bprobe.wait_for("attached");
    place_orders(&mut first);

    // A stopped bprobe must not keep a container from starting.
    bprobe.signal(Signal::STOP);
    place_orders(&mut orders(t, "crun", &ORDERS_ALONE, "-n 1").start());
    bprobe.signal(Signal::CONT);
    bprobe.signal(Signal::INT);
    bprobe.finish().shows(&["@[app, web-1]: 3"]);
}

case!(a_name_is_not_compared, ANYWHERE);
fn a_name_is_not_compared(t: &Test) {
    for filter in [r#"$pod == "web""#, r#""web" != $container"#, "$namespace == $namespace"] {
        t.bprobe(&format!("explain -x {ORDERS_ALONE} place_order --if '{filter}'"))
            .refused(&["can't be compared", "--pod"]);
    }
}
