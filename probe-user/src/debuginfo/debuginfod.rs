//! Fetching debug files and sources from the servers that `DEBUGINFOD_URLS` names.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::cache;
use crate::notice;
use crate::progress::Progress;
use crate::sys::own_files;

/// No debug file is larger; a server that sends more is broken.
const MAX_SIZE: u64 = 16 << 30;
/// A server may have to unpack a package before it answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    DebugFile,
    /// By its absolute path.
    Source(&'a str),
}

impl Wanted<'_> {
    fn cached_at(self, build_id: &[u8]) -> Option<PathBuf> {
        let name = match self {
            Self::DebugFile => "debuginfo".to_owned(),
            Self::Source(path) => {
                format!("source-{:016x}", xxhash_rust::xxh3::xxh3_64(path.as_bytes()))
            }
        };
        Some(cache::folder(build_id)?.join(name))
    }

    /// The copy that an earlier run has fetched.
    pub(crate) fn cached(self, build_id: &[u8]) -> Option<PathBuf> {
        self.cached_at(build_id).filter(|path| own_files::open(path).is_some())
    }

    /// Asks each server in turn, until `is_right` accepts a file. `name` says whose it is.
    pub(crate) fn fetch(
        self,
        build_id: &[u8],
        name: &str,
        is_right: impl Fn(&PathBuf) -> bool,
    ) -> Option<PathBuf> {
        let servers = std::env::var("DEBUGINFOD_URLS").ok()?;
        let path = self.cached_at(build_id)?;
        let what = match self {
            Self::DebugFile => "debuginfo".to_owned(),
            Self::Source(source) => {
                format!("source{}", percent_encoding::utf8_percent_encode(source, &PATH_ESCAPES))
            }
        };
        servers.split_whitespace().find_map(|server| {
            let url = format!(
                "{}/buildid/{}/{what}",
                server.trim_end_matches('/'),
                hex::encode(build_id)
            );
            match download(&url, &path, name) {
                Ok(()) if is_right(&path) => return Some(path.clone()),
                Ok(()) => {
                    notice::warn(format_args!(
                        "{url} is not used: it is no debug file with that build-id"
                    ));
                    let _ = std::fs::remove_file(&path);
                }
                Err(ureq::Error::StatusCode(404)) => {}
                Err(cause) => {
                    notice::warn(format_args!("can't fetch {url} into the cache: {cause}"))
                }
            }
            None
        })
    }
}

const PATH_ESCAPES: percent_encoding::AsciiSet =
    percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

fn download(url: &str, path: &std::path::Path, name: &str) -> Result<(), ureq::Error> {
    let request = ureq::get(url)
        .config()
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_recv_response(Some(ANSWER_TIMEOUT));
    let body = request.build().call()?.into_body();
    let progress = Progress::bytes(&format!("fetching {name}"), body.content_length());
    let mut counted = progress.bar.wrap_read(body.into_with_config().limit(MAX_SIZE).reader());
    Ok(own_files::write(path, |file| io::copy(&mut counted, file).map(drop))?)
}
