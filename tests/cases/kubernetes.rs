//! The image and the manifests: held against a real API server, and run as a kubelet would run them.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use probe_tests::prometheus::{Prometheus, http};
use probe_tests::*;

use crate::containers::{IN_ONE_GUEST, ORDERS_ALONE, orders, place_orders};
use crate::packages::package;

const MANIFESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/bprobe.yaml");
const IMAGES_BINARY: &str =
    x86_or_arm64("dist/root-amd64/usr/bin/bprobe", "dist/root-arm64/usr/bin/bprobe");

fn manifest(t: &Test, kind: &str) -> Value {
    let convert = "import json, sys, yaml; json.dump(list(yaml.safe_load_all(open(sys.argv[1]))), sys.stdout)";
    let all = t.run(&format!("/usr/bin/python3 -c '{convert}' {}", quoted(Path::new(MANIFESTS))));
    let all: Vec<Value> = serde_json::from_str(&all).unwrap();
    all.into_iter().find(|object| object["kind"] == kind).expect(kind)
}

case!(skopeo_reads_the_image_that_the_manifests_name, ANYWHERE.with(&[Feature::Tool("skopeo")]));
fn skopeo_reads_the_image_that_the_manifests_name(t: &Test) {
    let daemon_set = manifest(t, "DaemonSet");
    let name = daemon_set["spec"]["template"]["spec"]["containers"][0]["image"].as_str().unwrap();
    // A copy checks each digest.
    t.run(&format!(
        "skopeo --insecure-policy copy oci-archive:{}:{name} dir:copy",
        package(".oci.tar")
    ));
    let config: Value = serde_json::from_str(&t.run("skopeo inspect --config dir:copy")).unwrap();
    assert_eq!(config["config"]["Entrypoint"], json!(["/usr/bin/bprobe"]));
    let image: Value = serde_json::from_str(&t.read("copy/manifest.json")).unwrap();
    let layer = image["layers"][0]["digest"].as_str().unwrap().replace("sha256:", "copy/");
    t.run(&format!("tar -xf {layer}"));
    t.run(&format!("cmp usr/bin/bprobe {}", quoted(&in_target(IMAGES_BINARY))));
}

/// The two servers, and the `kubectl` command that reaches them.
fn start_api_server(t: &Test) -> ([Process; 2], String) {
    let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [clients, peers, api] = listeners.map(|it| it.local_addr().unwrap().port());
    let (clients, peers) =
        (format!("http://127.0.0.1:{clients}"), format!("http://127.0.0.1:{peers}"));
    let etcd = t.spawn(&format!(
        "etcd --data-dir etcd --listen-client-urls {clients} --advertise-client-urls {clients} \
         --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
    ));
    t.run("openssl genrsa -out accounts.key 2048");
    let token = fastrand::u128(..);
    fs::write(t.file("tokens"), format!("{token},admin,1,system:masters\n")).unwrap();
    let server = t.spawn(&format!(
        "kube-apiserver --etcd-servers {clients} --bind-address 127.0.0.1 --secure-port {api} \
         --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certificates \
         --token-auth-file tokens --allow-privileged --disable-admission-plugins ServiceAccount \
         --service-account-issuer test --service-account-key-file accounts.key \
         --service-account-signing-key-file accounts.key"
    ));
    let kubectl = format!(
        "kubectl --kubeconfig /dev/null --cache-dir cache --server https://127.0.0.1:{api} \
         --certificate-authority certificates/apiserver.crt --token {token}"
    );
    wait_until(|| {
        let answer = t.spawn(&format!("{kubectl} get --raw /readyz")).finish();
        (answer.status == Some(0)).then_some(()).ok_or(answer.stderr)
    });
    ([server, etcd], kubectl)
}

case!(an_api_server_takes_the_manifests, ANYWHERE.with(&[Feature::ApiServer]));
fn an_api_server_takes_the_manifests(t: &Test) {
    let (_servers, kubectl) = start_api_server(t);
    let manifests = quoted(Path::new(MANIFESTS));
    t.run(&format!("{kubectl} apply --validate=strict --warnings-as-errors -f {manifests}"));
    let create = |object: Value| {
        fs::write(t.file("object.json"), object.to_string()).unwrap();
        t.spawn(&format!("{kubectl} create -n bprobe -f object.json")).finish()
    };
    // No controller runs here, so this makes the pod that the DaemonSet would.
    let spec = manifest(t, "DaemonSet")["spec"]["template"]["spec"].take();
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bprobe-1"}, "spec": spec});
    create(pod).expect_status(0);

    create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1"}}))
        .expect_status(0);
    t.run(&format!(
        "{kubectl} debug node/node-1 -n bprobe --profile=sysadmin --image=bprobe -- bprobe doctor"
    ));
    let pods = t.run(&format!(
        "{kubectl} get pods -n bprobe --field-selector spec.nodeName=node-1 -o json"
    ));
    let debugger = &serde_json::from_str::<Value>(&pods).unwrap()["items"][0]["spec"];
    assert_eq!(debugger["hostPID"], true);
    assert_eq!(debugger["containers"][0]["securityContext"]["privileged"], true);
}

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().expect("a list").iter().map(|it| it.as_str().expect("a text")).collect()
}

/// The DaemonSet's container, with just the rights and volumes that it asks for. It listens on loopback.
fn daemon<'t>(t: &'t Test, script: &str) -> Container<'t> {
    let pod = manifest(t, "DaemonSet")["spec"]["template"]["spec"].take();
    let spec = &pod["containers"][0];
    let arguments =
        texts(&spec["args"]).into_iter().map(|it| if it == "0.0.0.0:9464" { ADDRESS } else { it });
    let mut daemon = Container::new(
        t,
        "runc",
        &Vec::from_iter(["/usr/bin/bprobe"].into_iter().chain(arguments)),
    );
    daemon.mount("bind", &in_target(IMAGES_BINARY), "/usr/bin/bprobe", &["bind", "ro"]);
    daemon.mount("sysfs", "sysfs".as_ref(), "/sys", &["ro"]);
    daemon.mount("cgroup", "cgroup".as_ref(), "/sys/fs/cgroup", &["ro"]);
    for mount in spec["volumeMounts"].as_array().unwrap() {
        let volume = pod["volumes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == mount["name"])
            .unwrap();
        let own = t.file(mount["name"].as_str().unwrap());
        fs::create_dir(&own).unwrap();
        let source = volume["hostPath"]["path"].as_str().map_or(&*own, Path::new);
        let access = if mount["readOnly"] == true { "ro" } else { "rw" };
        daemon.mount("bind", source, mount["mountPath"].as_str().unwrap(), &["rbind", access]);
    }
    let shipped = manifest(t, "ConfigMap")["data"]["probes.bt"].take();
    fs::write(t.file("probes/probes.bt"), format!("{}{script}", shipped.as_str().unwrap()))
        .unwrap();

    let (rights, config) = (&spec["securityContext"], &mut daemon.config);
    let added =
        Vec::from_iter(texts(&rights["capabilities"]["add"]).iter().map(|it| format!("CAP_{it}")));
    config["process"]["capabilities"] =
        json!({"bounding": added, "effective": added, "permitted": added});
    let setting =
        |it: &Value| format!("{}={}", it["name"].as_str().unwrap(), it["value"].as_str().unwrap());
    config["process"]["env"] = spec["env"].as_array().unwrap().iter().map(setting).collect();
    config["root"]["readonly"] = rights["readOnlyRootFilesystem"].clone();
    // These are among the paths that a kubelet hides from a container that is not privileged.
    config["linux"]["maskedPaths"] = json!(["/proc/kcore", "/proc/keys", "/sys/firmware"]);
    config["linux"]["readonlyPaths"] = json!(["/proc/sys"]);
    let namespaces = config["linux"]["namespaces"].as_array_mut().unwrap();
    namespaces.retain(|it| it["type"] != "pid" || pod["hostPID"] != true);
    daemon.in_pod("bprobe", "bprobe-1", "bprobe")
}

const ADDRESS: &str = "127.0.0.1:9464";

case!(
    prometheus_sees_a_pod_that_starts_after_the_daemon,
    IN_ONE_GUEST.with(&[Feature::Linux6_12, Feature::Prometheus])
);
fn prometheus_sees_a_pod_that_starts_after_the_daemon(t: &Test) {
    let web = |pod, options| {
        let mut container = orders(t, "crun", &ORDERS_ALONE, options).in_pod("shop", pod, "app");
        container.config["process"]["user"] = json!({"uid": 1000, "gid": 1000});
        container.start()
    };
    let _first = web("web-1", "-w");
    let mut daemon =
        daemon(t, "uprobe:/app/orders:place_order { @orders[pod] = count(); }").start();
    daemon.wait_for("attached");
    let prometheus = Prometheus::start(t, ADDRESS);
    place_orders(&mut web("web-2", "-n 7"));
    let orders = prometheus.query("bprobe_orders_total == 7");
    assert_eq!(Vec::from_iter(orders.iter().map(|(labels, _)| &labels["pod"])), ["web-2"]);
    let execs =
        prometheus.query(r#"bprobe_execs_total{namespace="shop", pod="web-2", container="app"}"#);
    assert_eq!(execs[0].1, 1.0);
    assert_eq!(http(ADDRESS, "GET /healthz").unwrap().0, 200);
}
