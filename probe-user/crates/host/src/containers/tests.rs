//! Each engine's layout, in a folder that stands for the machine. This process is every init.

use std::fs;
use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::registry::Registry;
use super::*;

struct Mock {
    machine: Machine,
    finder: Finder,
    _folder: tempfile::TempDir,
}

fn start_tick() -> u64 {
    tasks::stat_fields(std::process::id()).unwrap()[19].parse().unwrap()
}

impl Mock {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let machine = Machine { root: folder.path().to_owned() };
        let mock = Self { machine, finder: Finder::default(), _folder: folder };
        mock.write("/sys/fs/cgroup/cgroup.controllers", "");
        mock
    }

    fn write(&self, path: &str, content: impl ToString) {
        let path = self.machine.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        fs::write(path, content.to_string()).unwrap();
    }

    fn runc(&self, root: &str, id: &str, config: Value) -> Value {
        self.write(&format!("/sys/fs/cgroup/all/{id}/cgroup.controllers"), "");
        let state = json!({
            "init_process_pid": std::process::id(), "init_process_start": start_tick(),
            "created": "2026-01-01T00:00:00Z", "config": config,
            "cgroup_paths": {"": format!("/sys/fs/cgroup/all/{id}")},
        });
        self.write(&format!("{root}/{id}/state.json"), &state);
        state
    }

    fn crun(&self, id: &str, bundle: &str, annotations: Value) {
        self.write(&format!("/sys/fs/cgroup/all/{id}/cgroup.controllers"), "");
        let status = json!({
            "pid": std::process::id(), "process-start-time": start_tick(),
            "cgroup-path": format!("/all/{id}"), "bundle": bundle,
        });
        self.write(&format!("/run/crun/{id}/status"), status);
        self.write(&format!("/run/crun/{id}/config.json"), json!({"annotations": annotations}));
    }

    fn running(&mut self) -> Result<Vec<Container>> {
        Ok(self.finder.census(&self.machine)?.containers)
    }
}

#[test]
fn each_engine_names_its_containers_and_sandboxes_are_left_out() {
    let mut mock = Mock::new();
    mock.runc("/run/runc", "a", json!({"labels": ["bundle=/srv/a"]}));
    let containerd = "/run/containerd/runc/k8s.io";
    let labels = ["container-name=web", "sandbox-name=shop-1", "sandbox-namespace=prod"];
    let labels = labels.map(|label| format!("io.kubernetes.cri.{label}"));
    mock.runc(containerd, "b", json!({"labels": labels}));
    mock.runc(containerd, "b0", json!({"labels": ["io.kubernetes.cri.container-type=sandbox"]}));
    let mounts = json!([{"source": "proc"}, {"source": "/data/docker/containers/c/hostname"}]);
    mock.runc("/run/docker/runtime-runc/moby", "c", json!({"mounts": mounts}));
    let docker = json!({"Name": "/db", "Config": {"Labels": null}});
    mock.write("/data/docker/containers/c/config.v2.json", docker);
    let crio = json!({"io.kubernetes.container.name": "api", "io.kubernetes.pod.name": "shop-2",
        "io.kubernetes.pod.namespace": "test", "io.kubernetes.cri-o.ContainerType": "container"});
    mock.crun("d", "/run/containers/storage/overlay-containers/d/userdata", crio);
    mock.crun("d0", "/x", json!({"io.kubernetes.cri-o.ContainerType": "sandbox"}));
    mock.crun("e", "/store/vfs-containers/e/userdata", Value::Null);
    let stored = json!([{"id": "x", "names": ["other"]}, {"id": "e", "names": ["cache"]}]);
    mock.write("/store/vfs-containers/volatile-containers.json", stored);

    let found = mock.running().unwrap();
    let names = found.iter().map(|it| (&*it.name, it.pod.as_deref(), it.namespace.as_deref()));
    let expected = [
        ("a", None, None),
        ("web", Some("shop-1"), Some("prod")),
        ("db", None, None),
        ("api", Some("shop-2"), Some("test")),
        ("cache", None, None),
    ];
    assert_eq!(Vec::from_iter(names), expected);
    for container in found {
        assert_eq!(container.cgroup, mock.machine.path("/sys/fs/cgroup/all").join(container.id));
    }
}

#[test]
fn a_container_is_listed_from_its_creation_to_its_end() {
    let mut mock = Mock::new();
    let state = mock.runc("/run/runc", "a", json!({}));
    mock.write("/run/runc/a/exec.fifo", "");
    let mut started_with = |key: &str, value: Value| {
        let mut state = state.clone();
        state[key] = value;
        mock.write("/run/runc/a/state.json", state);
        Vec::from_iter(mock.running().unwrap().iter().map(|it| it.has_started))
    };
    assert!(started_with("created", json!("0001-01-01T00:00:00Z")).is_empty());
    assert_eq!(started_with("id", json!("a")), [false]);
    fs::remove_file(mock.machine.path("/run/runc/a/exec.fifo")).unwrap();
    assert!(mock.running().unwrap()[0].has_started);

    let mut with_reused_pid = mock.runc("/run/runc", "b", json!({}));
    with_reused_pid["init_process_start"] = json!(start_tick() + 1);
    mock.write("/run/runc/b/state.json", with_reused_pid);
    fs::remove_dir_all(mock.machine.path("/run/runc/a")).unwrap();
    assert!(mock.running().unwrap().is_empty());
}

#[test]
fn a_damaged_state_is_an_error_unless_it_is_a_users() {
    let mut mock = Mock::new();
    mock.write("/run/user/1000/runc/a/state.json", "rubbish");
    assert!(mock.running().unwrap().is_empty());
    mock.write("/run/runc/a/state.json", "rubbish");
    assert!(mock.running().unwrap_err().message().contains("run/runc/a/state.json"));
}

#[test]
fn names_cover_the_cgroups_below_and_outlast_the_container() {
    let mut mock = Mock::new();
    mock.runc("/run/runc", "a", json!({}));
    mock.write("/sys/fs/cgroup/all/a/system/deep/cgroup.controllers", "");
    let container = mock.running().unwrap().remove(0);
    let id = |path: &str| fs::metadata(container.cgroup.join(path)).unwrap().ino();
    let ids = [id("."), id("system/deep"), id("..")];
    let mut registry = Registry::default();
    registry.remember(&container);
    fs::remove_dir_all(&container.cgroup).unwrap();
    assert_eq!(ids.map(|id| registry.get(id).is_some()), [true, true, false]);
}

proptest! {
    #![proptest_config(probe_testing::seeded(32))]

    #[test]
    fn a_half_written_state_is_passed_over(cut: prop::sample::Index) {
        let mut mock = Mock::new();
        let text = mock.runc("/run/runc", "a", json!({"labels": ["a=b"]})).to_string();
        mock.write("/run/runc/a/state.json", &text[..cut.index(text.len())]);
        prop_assert!(mock.running().unwrap().is_empty());
    }
}
