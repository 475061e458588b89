//! What each engine calls a container, its pod and its namespace.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;

use super::machine::{Machine, read_json};
use super::registry::Names;
use super::state::{State, StateFolder};
use crate::error::Result;

// In each list, containerd's key comes first. Then comes the kubelet's label, which CRI-O passes on
// as an annotation, and which Docker keeps in its own file.
const CONTAINER: &[&str] =
    &["io.kubernetes.cri.container-name", "io.kubernetes.container.name", "nerdctl/name"];
const POD: &[&str] = &["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"];
const NAMESPACE: &[&str] = &["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"];
const KIND: &[&str] = &[
    "io.kubernetes.cri.container-type",
    "io.kubernetes.cri-o.ContainerType",
    "io.kubernetes.docker.type",
];

/// Gives nothing for a pod's sandbox. A container that no engine has named goes by its id.
pub fn names(machine: &Machine, folder: &StateFolder, state: &State) -> Result<Option<Names>> {
    let docker = in_docker(machine, folder, state)?;
    let labels = docker.as_ref().and_then(|docker| docker.config.labels.as_ref());
    let value = |keys: &[&str]| {
        let of_key = |key: &&str| state.annotations.get(*key).or_else(|| labels?.get(*key));
        keys.iter().filter_map(of_key).find(|value| !value.is_empty()).cloned()
    };
    if matches!(value(KIND).as_deref(), Some("sandbox" | "podsandbox")) {
        return Ok(None);
    }
    let container = match (value(CONTAINER), &docker) {
        (Some(name), _) => name,
        (None, Some(docker)) => docker.name.trim_start_matches('/').to_owned(),
        (None, None) => in_podman(machine, folder, state)?.unwrap_or_else(|| folder.id.clone()),
    };
    // A user's container must not pass for a part of the cluster.
    let of_cluster = |keys| value(keys).filter(|_| folder.user.is_none());
    Ok(Some(Names { container, pod: of_cluster(POD), namespace: of_cluster(NAMESPACE) }))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerContainer {
    name: String,
    config: DockerConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerConfig {
    labels: Option<HashMap<String, String>>,
}

/// Docker's data can be anywhere, but it mounts /etc/hostname from the container's folder there.
fn in_docker(
    machine: &Machine,
    folder: &StateFolder,
    state: &State,
) -> Result<Option<DockerContainer>> {
    if !folder.path.parent().is_some_and(|namespace| namespace.ends_with("moby")) {
        return Ok(None);
    }
    let mut sources = state.mounts.iter().filter_map(|mount| mount.source.parent());
    // A container that shares another's network has that one's files.
    let all = sources.find_map(|source| {
        let is_id = source.file_name()?.len() == folder.id.len();
        source.parent().filter(|all| is_id && all.ends_with("containers"))
    });
    let all = all.unwrap_or(Path::new("/var/lib/docker/containers"));
    read_json(&machine.path(all).join(&folder.id).join("config.v2.json"))
}

#[derive(Deserialize)]
struct StoredContainer {
    id: String,
    names: Option<Vec<String>>,
}

/// Podman's bundle is `STORE/DRIVER-containers/ID/userdata`, and the names are listed two folders up.
fn in_podman(machine: &Machine, folder: &StateFolder, state: &State) -> Result<Option<String>> {
    let is_podman = state.bundle.ends_with(Path::new(&folder.id).join("userdata"));
    let Some(store) = state.bundle.ancestors().nth(2).filter(|_| is_podman) else {
        return Ok(None);
    };
    for list in ["containers.json", "volatile-containers.json"] {
        let list: Option<Vec<StoredContainer>> = read_json(&machine.path(store).join(list))?;
        if let Some(stored) = list.into_iter().flatten().find(|stored| stored.id == folder.id) {
            return Ok(stored.names.into_iter().flatten().next());
        }
    }
    Ok(None)
}
