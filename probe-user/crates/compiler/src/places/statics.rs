//! Tracepoints and user markers, which go by `provider:name`.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::cache;
use probe_binary::debuginfo::elf::Marker;
use probe_common::site_info::SiteKind;
use probe_host::error::{Error, Result};
use probe_host::sys::tracefs::Tracefs;
use probe_host::sys::tracefs_format::{EventFormat, FieldForm};

use super::{CodeSpot, FoundFile, Source, Spot, Target};
use crate::lang::glob::Glob;
use crate::lang::point::StaticKind;

/// The tracepoints and markers that a target has.
pub struct Statics {
    /// Groups and names, unless tracefs can't be read.
    pub tracepoints: Result<Vec<(String, String)>>,
    /// In the binary of `-x`, or in those of COMMAND or the `-p` process.
    pub markers: Vec<(&'static Binary, Marker)>,
    /// In the binaries that were added to the cache.
    pub cached_markers: Vec<(&'static Binary, Marker)>,
}

impl Statics {
    pub fn of(target: &Target<'_>, kind: Option<StaticKind>) -> Self {
        let markers_of = |files: &[FoundFile]| -> Vec<_> {
            let binaries = files
                .iter()
                .filter(|_| kind != Some(StaticKind::Tracepoint))
                .filter_map(|file| target.all.open(file).ok());
            binaries.flat_map(markers_in).collect()
        };
        if target.main().is_user() && kind != Some(StaticKind::Tracepoint) {
            return Self {
                tracepoints: Ok(Vec::new()),
                markers: markers_in(target.main()).collect(),
                cached_markers: Vec::new(),
            };
        }
        let added: Vec<FoundFile> = cache::entries()
            .filter_map(|entry| entry.registered())
            .map(|path| FoundFile::local(Path::new(&path)))
            .collect();
        let tracepoints = if kind == Some(StaticKind::Marker) {
            Ok(Vec::new())
        } else {
            Tracefs::open().and_then(|tracefs| tracefs.tracepoints())
        };
        let mut cached_markers = markers_of(&added);
        // A file that was rebuilt and added again is in the cache under both build-ids.
        let mut seen = BTreeSet::new();
        cached_markers.retain(|(binary, marker)| seen.insert((&binary.name, marker.address)));
        Self { tracepoints, markers: markers_of(target.all.process.files()), cached_markers }
    }
}

fn markers_in(binary: &'static Binary) -> impl Iterator<Item = (&'static Binary, Marker)> {
    binary.image.into_iter().flat_map(|image| image.markers()).map(move |marker| (binary, marker))
}

pub fn full_name(marker: &Marker) -> String {
    format!("{}:{}", marker.provider, marker.name)
}

pub(super) fn resolve(
    text: &str,
    kind: Option<StaticKind>,
    provider: &str,
    name: &str,
    target: &Target<'_>,
) -> Result<Vec<Spot>> {
    let all = Statics::of(target, kind);
    let (providers, names) = (Glob::new(provider), Glob::new(name));
    let matches = |provider: &str, name: &str| providers.matches(provider) && names.matches(name);
    let matching = |markers: &[(&'static Binary, Marker)]| -> Vec<_> {
        markers
            .iter()
            .filter(|(_, marker)| matches(marker.provider, marker.name))
            .cloned()
            .collect()
    };
    let tracepoints: Vec<_> =
        all.tracepoints.iter().flatten().filter(|(group, name)| matches(group, name)).collect();
    let mut markers = matching(&all.markers);
    let is_from_cache = markers.is_empty();
    if is_from_cache {
        markers = matching(&all.cached_markers);
    }
    let is_marker = |(group, name): &(String, String)| {
        markers.iter().any(|(_, marker)| marker.provider == group && marker.name == name)
    };
    if let Some((group, name)) = tracepoints.iter().find(|tracepoint| is_marker(tracepoint)) {
        let error = Error::request(format!(
            "`{group}:{name}` is both a kernel tracepoint and a program's marker"
        ));
        return Err(error.hint(format!("write `tracepoint:{group}:{name}` for the kernel's, or `%{group}:{name}` for the program's")));
    }
    let files: BTreeSet<&str> = markers.iter().map(|(binary, _)| binary.name.as_str()).collect();
    if is_from_cache && files.len() > 1 {
        let error =
            Error::request(format!("{} binaries in the cache have this marker", files.len()));
        return Err(error.hint(format!(
            "pick one with -x: {}",
            files.into_iter().collect::<Vec<_>>().join(", ")
        )));
    }
    if tracepoints.is_empty() && markers.is_empty() {
        return Err(not_found(&format!("{provider}:{name}"), kind, all));
    }
    let is_glob = format!("{provider}{name}").contains(['*', '?', '[']);
    let probe = |own: String| if is_glob { own } else { text.to_owned() };
    let mut spots = Vec::new();
    if !tracepoints.is_empty() {
        let tracefs = Tracefs::open()?;
        for (group, name) in tracepoints {
            let EventFormat { mut fields, print, .. } = tracefs.format(group, name)?;
            // Newer kernels append a copy of what an argument points to, as `__NAME_val`. They make
            // it only after BPF programs have run, and the argument itself gives the same.
            fields.retain(|field| group != "syscalls" || field.form != FieldForm::Dynamic);
            let source = Source::Tracepoint {
                group: group.clone(),
                name: name.clone(),
                fields: fields.into(),
                print: print.into(),
            };
            spots.push(Spot {
                label: None,
                probe: probe(format!("{group}:{name}")),
                kind: SiteKind::Tracepoint,
                source,
                code: None,
            });
        }
    }
    spots.extend(markers.into_iter().map(|(binary, marker)| Spot {
        label: None,
        probe: probe(full_name(&marker)),
        kind: SiteKind::Marker,
        code: Some(CodeSpot::at(binary, marker.address)),
        source: Source::Marker(Rc::new(marker)),
    }));
    Ok(spots)
}

fn not_found(name: &str, kind: Option<StaticKind>, all: Statics) -> Error {
    let what = match kind {
        None => "tracepoint or marker",
        Some(StaticKind::Tracepoint) => "tracepoint",
        Some(StaticKind::Marker) => "marker",
    };
    let markers =
        all.markers.iter().chain(&all.cached_markers).map(|(_, marker)| full_name(marker));
    let known = all
        .tracepoints
        .iter()
        .flatten()
        .map(|(group, name)| format!("{group}:{name}"))
        .chain(markers);
    let mut error = match &all.tracepoints {
        Ok(_) => Error::request(format!("there is no {what} `{name}`")),
        Err(cause) => Error::system(format!(
            "no marker is called `{name}`, and the kernel's tracepoints are unknown: {}",
            cause.message()
        ))
        .hint("tracepoints need root"),
    }
    .suggest(name, known)
    .into_miss();
    if let Some(("kprobe" | "uprobe" | "fentry", function)) = name.split_once(':') {
        error = error.hint(format!("a function needs no prefix: `{function}`"));
    }
    if kind != Some(StaticKind::Tracepoint) {
        error = error.hint("markers are looked for in -x, COMMAND, the -p process, and what `bprobe cache add` was given");
    }
    error.hint("`bprobe list '*:*'` shows what there is")
}
