//! The OCI image: an archive with one layer, which holds the static binary and its licences.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xshell::{Shell, cmd};

use crate::arch::Arch;

/// With these, the same files give the same digests.
const REPRODUCIBLY: [&str; 5] =
    ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner"];

/// Packs `files`, which are named as below the folder `root`. `usr/bin/bprobe` is the entry point.
pub fn pack(
    sh: &Shell,
    root: &Path,
    files: &[String],
    arch: Arch,
    version: &str,
    archive: &Path,
) -> Result<()> {
    let layout = sh.create_temp_dir()?;
    let _inside = sh.push_dir(layout.path());
    sh.create_dir("blobs/sha256")?;
    cmd!(sh, "tar -cf layer {REPRODUCIBLY...} -C {root} {files...}").quiet().run()?;
    let unpacked = format!("sha256:{}", sha256(sh, "layer")?);
    cmd!(sh, "gzip --no-name layer").quiet().run()?;
    let layer = store(sh, "layer.gz", "layer.v1.tar+gzip")?;
    let config = json!({
        "architecture": arch.name(),
        "os": "linux",
        "config": {"Entrypoint": ["/usr/bin/bprobe"], "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [unpacked]},
    });
    let config = store_json(sh, &config, "config.v1+json")?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": config,
        "layers": [layer],
    });
    let name = format!("localhost/bprobe:{version}");
    let mut entry = store_json(sh, &manifest, "manifest.v1+json")?;
    entry["platform"] = json!({"architecture": arch.name(), "os": "linux"});
    entry["annotations"] =
        json!({"org.opencontainers.image.ref.name": name, "io.containerd.image.name": name});
    sh.write_file("index.json", json!({"schemaVersion": 2, "manifests": [entry]}).to_string())?;
    sh.write_file("oci-layout", json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    cmd!(sh, "tar -cf {archive} {REPRODUCIBLY...} oci-layout index.json blobs").quiet().run()?;
    Ok(())
}

fn store_json(sh: &Shell, content: &Value, kind: &str) -> Result<Value> {
    sh.write_file("draft", content.to_string())?;
    store(sh, "draft", kind)
}

/// Moves a file among the blobs, and gives its descriptor.
fn store(sh: &Shell, file: &str, kind: &str) -> Result<Value> {
    let (hash, size) = (sha256(sh, file)?, sh.current_dir().join(file).metadata()?.len());
    cmd!(sh, "mv {file} blobs/sha256/{hash}").quiet().run()?;
    let media_type = format!("application/vnd.oci.image.{kind}");
    Ok(json!({"mediaType": media_type, "digest": format!("sha256:{hash}"), "size": size}))
}

fn sha256(sh: &Shell, file: &str) -> Result<String> {
    let line = cmd!(sh, "sha256sum {file}").read()?;
    Ok(line.split_once(' ').context("sha256sum printed no hash")?.0.to_owned())
}
