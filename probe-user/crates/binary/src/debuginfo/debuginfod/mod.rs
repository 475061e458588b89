//! Fetching debug files and sources from the servers that `DEBUGINFOD_URLS` names, as
//! debuginfod-client-config(7) describes it.

mod ima;
mod servers;
mod transfer;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use probe_host::notice;
use probe_host::sys::own_files;
use xxhash_rust::xxh3::xxh3_64;

use self::servers::Server;
use self::transfer::Failure;
use super::cache;

/// How long a server is not asked again for a file that it lacks, unless `cache_miss_s` says.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

const PATH_ESCAPES: percent_encoding::AsciiSet =
    percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

static SERVERS: LazyLock<Vec<Server>> = LazyLock::new(|| {
    let parsed = servers::parse(&std::env::var("DEBUGINFOD_URLS").unwrap_or_default());
    parsed.into_iter().filter_map(|server| server.map_err(notice::warn).ok()).collect()
});

pub fn has_servers() -> bool {
    !SERVERS.is_empty()
}

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    DebugFile,
    /// By its absolute path.
    Source(&'a str),
}

/// What a downloaded file turns out to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Complete,
    /// It is of the right build but has no DWARF. It is kept until a server has a better one.
    SymbolsOnly,
    Wrong,
}

impl Wanted<'_> {
    fn cached_at(self, build_id: &[u8]) -> Option<PathBuf> {
        let name = match self {
            Self::DebugFile => "debuginfo".to_owned(),
            Self::Source(path) => format!("source-{:016x}", xxh3_64(path.as_bytes())),
        };
        Some(cache::folder(build_id)?.join(name))
    }

    /// The copy that an earlier run has fetched.
    pub fn cached(self, build_id: &[u8]) -> Option<PathBuf> {
        self.cached_at(build_id).filter(|path| own_files::open(path).is_some())
    }

    /// Asks each server in turn until one has the complete file, and returns the best copy that
    /// the cache then holds. `name` labels the progress bar.
    pub fn fetch(
        self,
        build_id: &[u8],
        name: &str,
        judge: impl Fn(&Path) -> Verdict,
    ) -> Option<PathBuf> {
        let path = has_servers().then(|| self.cached_at(build_id))??;
        let what = match self {
            Self::DebugFile => "debuginfo".to_owned(),
            Self::Source(source) => {
                format!("source{}", percent_encoding::utf8_percent_encode(source, &PATH_ESCAPES))
            }
        };
        // No other run may see a download before it has been checked.
        let unchecked = path.with_added_extension(format!("unchecked-{}", std::process::id()));
        for server in SERVERS.iter() {
            let url = format!("{}/buildid/{}/{what}", server.url, hex::encode(build_id));
            let miss = path.with_file_name(format!("miss-{:016x}", xxh3_64(url.as_bytes())));
            if is_recent(&miss) {
                trace(format_args!("{url} was missing a short while ago, and is not asked for"));
                continue;
            }
            let outcome = transfer::download(server, &url, &unchecked, name).and_then(|()| {
                let verdict = judge(&unchecked);
                if verdict == Verdict::Wrong {
                    return Err(Failure::Rejected("it is no debug file with that build-id".into()));
                }
                fs::rename(&unchecked, &path)?;
                Ok(verdict)
            });
            // It is gone already unless it was rejected.
            let _ = fs::remove_file(&unchecked);
            match outcome {
                Ok(Verdict::Complete) => break,
                // Without the marker, the server is only asked again sooner.
                Ok(_) | Err(Failure::NotFound) => _ = own_files::write(&miss, |_| Ok(())),
                Err(Failure::Skipped) => {}
                Err(Failure::Rejected(why)) => {
                    notice::warn(format_args!("{url} is not used: {why}"))
                }
                Err(failure) => notice::warn(format_args!("can't fetch {url}: {failure}")),
            }
        }
        self.cached(build_id)
    }
}

fn is_recent(miss: &Path) -> bool {
    let lifetime = cache::setting("cache_miss_s").map_or(MISS_LIFETIME, Duration::from_secs);
    let age = || own_files::open(miss)?.metadata().ok()?.modified().ok()?.elapsed().ok();
    age().is_some_and(|age| age < lifetime)
}

fn trace(message: std::fmt::Arguments<'_>) {
    if std::env::var_os("DEBUGINFOD_VERBOSE").is_some() {
        notice::note(message);
    }
}
