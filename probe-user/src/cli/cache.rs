//! `bprobe cache`.

use anstyle::Style;
use clap::{Args, Subcommand};
use probe_binary::debuginfo::cache;
use probe_compiler::places::{TargetOptions, Targets};
use probe_host::error::{Doing, Error, Result};
use probe_host::notice;
use serde::Serialize;

use super::printing::{BOLD, FormatOption, Page};

#[derive(Args)]
pub(super) struct Cache {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Index binaries now, and make their markers known without -x
    Add {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
        /// One more folder to look for debug files in
        #[arg(long, value_name = "DIR")]
        debug_dir: Vec<std::path::PathBuf>,
        #[command(flatten)]
        format: FormatOption,
    },
    /// Show what the cache holds
    List(FormatOption),
    /// Remove all that it holds
    Clear,
}

#[derive(Serialize)]
struct Cached {
    build_id: String,
    path: Option<String>,
    /// It was named to `cache add`.
    added: bool,
    size: u64,
}

impl Cache {
    pub(super) fn run(self) -> Result<()> {
        match self.action {
            Action::Add { paths, debug_dir, format } => {
                let options = TargetOptions { debug_dir, ..TargetOptions::default() };
                let targets = Targets::new(options, &[], notice::TO_STDERR)?;
                let added: Vec<String> =
                    paths.iter().map(|path| add(&targets, path)).collect::<Result<_>>()?;
                list(cache::entries().filter(|entry| added.contains(&entry.build_id)), &format)
            }
            Action::List(format) => list(cache::entries(), &format),
            Action::Clear => cache::entries().try_for_each(|entry| {
                std::fs::remove_dir_all(&entry.folder)
                    .doing(|| format!("remove {}", entry.folder.display()))
            }),
        }
    }
}

fn add(targets: &Targets, path: &str) -> Result<String> {
    let binary = if path.contains(".ko") {
        targets.select(None, Some(path))
    } else {
        targets.select(Some(path), None)
    }?
    .main();
    let no_id = || {
        Error::request(format!("{} has no build-id, by which the cache knows files", binary.name))
            .hint("link it with -Wl,--build-id")
    };
    let build_id = binary.build_id().ok_or_else(no_id)?;
    cache::register(build_id, &binary.name)
        .doing(|| "write to the cache")
        .map_err(|error| error.hint(cache::ELSEWHERE))?;
    binary.symbols();
    match binary.dwarf() {
        Some(dwarf) => dwarf.build_indexes(),
        None => notice::note(format_args!("{} has no DWARF to index", binary.name)),
    }
    Ok(hex::encode(build_id))
}

fn list(entries: impl Iterator<Item = cache::Entry>, format: &FormatOption) -> Result<()> {
    let mut page = Page::default();
    let mut rows = vec![(BOLD, ["build-id", "size", "file"].map(String::from).to_vec())];
    for entry in entries {
        let files = std::fs::read_dir(&entry.folder).into_iter().flatten().flatten();
        let size = files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum();
        let added = entry.registered();
        let cached = Cached {
            added: added.is_some(),
            path: added.or_else(|| entry.indexed()),
            build_id: entry.build_id,
            size,
        };
        if format.is_json() {
            page.record("binary", &cached);
        }
        rows.push((
            Style::new(),
            vec![
                cached.build_id,
                indicatif::HumanBytes(size).to_string(),
                cached.path.unwrap_or_default(),
            ],
        ));
    }
    match rows.len() {
        1 => notice::note("the cache is empty"),
        _ if format.is_json() => {}
        _ => page.columns(0, &rows),
    }
    page.print(None)
}
