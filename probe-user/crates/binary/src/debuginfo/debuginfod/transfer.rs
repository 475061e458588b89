//! One download, within the limits that the `DEBUGINFOD_…` variables set.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use probe_host::notice;
use probe_host::progress::Progress;
use probe_host::sys::{own_files, regular_file};
use ureq::config::RedirectAuthHeaders;
use ureq::http::header::AUTHORIZATION;
use ureq::http::{HeaderName, HeaderValue};
use ureq::tls::{RootCerts, TlsConfig};

use super::servers::Server;
use super::{ima, trace};

/// No debug file is larger; a server that sends more is broken.
const DEFAULT_MAX_SIZE: u64 = 16 << 30;
/// A server may have to unpack a package before it answers.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_RETRIES: i64 = 2;
/// A server must send this much within each `DEBUGINFOD_TIMEOUT`.
const LEAST_PROGRESS: usize = 100 << 10;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the server doesn't have it")]
    NotFound,
    #[error("the server has timed out before")]
    Skipped,
    #[error("the server is too slow; DEBUGINFOD_TIMEOUT and DEBUGINFOD_MAXTIME set the limits")]
    TooSlow,
    #[error("it is larger than DEBUGINFOD_MAXSIZE, {} bytes", CLIENT.max_size)]
    TooLarge,
    #[error("{0}")]
    Rejected(String),
    #[error(transparent)]
    Other(ureq::Error),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::StatusCode(404) => Self::NotFound,
            // This is how debuginfod answers `X-DEBUGINFOD-MAXSIZE`.
            ureq::Error::StatusCode(406) | ureq::Error::BodyExceedsLimit(_) => Self::TooLarge,
            ureq::Error::Timeout(_) => Self::TooSlow,
            other => Self::Other(other),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        ureq::Error::from(error).into()
    }
}

struct Client {
    agent: ureq::Agent,
    headers: Vec<(HeaderName, HeaderValue)>,
    timeout: Option<Duration>,
    max_size: u64,
    retries: i64,
}

static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    let number = |name| std::env::var(name).ok()?.trim().parse::<i64>().ok();
    // Zero or less means no limit.
    let positive = |number: i64| u64::try_from(number).ok().filter(|number| *number > 0);
    let seconds = |number: i64| positive(number.min(i32::MAX.into())).map(Duration::from_secs);
    let given_timeout = number("DEBUGINFOD_TIMEOUT").map(seconds);
    let timeout = given_timeout.unwrap_or(Some(DEFAULT_TIMEOUT));
    let config = ureq::Agent::config_builder()
        .user_agent(concat!("bprobe/", env!("CARGO_PKG_VERSION")))
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(timeout)
        .timeout_connect(given_timeout.unwrap_or(Some(DEFAULT_CONNECT_TIMEOUT)))
        .timeout_send_request(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_read(timeout)
        .timeout_global(number("DEBUGINFOD_MAXTIME").and_then(seconds));
    let max_size = number("DEBUGINFOD_MAXSIZE").and_then(positive);
    let mut headers = headers_from_file();
    headers.extend(
        max_size.map(|size| (HeaderName::from_static("x-debuginfod-maxsize"), size.into())),
    );
    Client {
        agent: config.build().new_agent(),
        headers,
        timeout,
        max_size: max_size.unwrap_or(DEFAULT_MAX_SIZE),
        retries: number("DEBUGINFOD_RETRY_LIMIT").unwrap_or(DEFAULT_RETRIES),
    }
});

/// A bad line is named by its number, since it may hold a token.
fn headers_from_file() -> Vec<(HeaderName, HeaderValue)> {
    let Some(path) = std::env::var_os("DEBUGINFOD_HEADERS_FILE").filter(|path| !path.is_empty())
    else {
        return Vec::new();
    };
    let text = std::fs::read_to_string(&path).unwrap_or_else(|cause| {
        notice::warn(format_args!("can't read the headers in {}: {cause}", path.display()));
        String::new()
    });
    let header = |line: &str| {
        let (name, value) = line.split_once(':')?;
        Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
    };
    let lines = (1..)
        .zip(text.trim_start_matches('\u{feff}').lines())
        .filter(|(_, line)| !line.trim().is_empty());
    let headers = lines.filter_map(|(number, line)| {
        header(line).or_else(|| {
            notice::warn(format_args!("line {number} of {} is no `Name: value`", path.display()));
            None
        })
    });
    headers.collect()
}

/// Copies `url` to `path`, and tries again after a failure that may pass.
pub(super) fn download(server: &Server, url: &str, path: &Path, name: &str) -> Result<(), Failure> {
    if server.is_silent.load(Ordering::Relaxed) {
        return Err(Failure::Skipped);
    }
    let mut retries = 0..CLIENT.retries;
    loop {
        trace(format_args!("asking for {url}"));
        let Err(failure) = attempt(server, url, path, name) else { return Ok(()) };
        trace(format_args!("{url}: {failure}"));
        server.is_silent.store(matches!(failure, Failure::TooSlow), Ordering::Relaxed);
        let may_pass =
            matches!(failure, Failure::Other(ureq::Error::StatusCode(500..) | ureq::Error::Io(_)));
        if !may_pass || retries.next().is_none() {
            return Err(failure);
        }
    }
}

struct Reply {
    body: Box<dyn Read>,
    length: Option<u64>,
    ima_signature: Option<HeaderValue>,
}

fn attempt(server: &Server, url: &str, path: &Path, name: &str) -> Result<(), Failure> {
    let Reply { body, length, ima_signature } = match url.strip_prefix("file://") {
        Some(file) => open_local(file)?,
        None => request(server, url)?,
    };
    if length.is_some_and(|length| length > CLIENT.max_size) {
        return Err(Failure::TooLarge);
    }
    let progress = Progress::bytes(&format!("fetching {name}"), length);
    let mut body = progress.bar.wrap_read(Paced { body, since: Instant::now(), received: 0 });
    own_files::write(path, |file| io::copy(&mut body, file).map(drop))?;
    if server.needs_signature {
        ima::verify(path, ima_signature.as_ref().map(HeaderValue::as_bytes))
            .map_err(|why| Failure::Rejected(format!("`ima:enforcing` is set, and {why}")))?;
    }
    Ok(())
}

fn open_local(escaped: &str) -> Result<Reply, Failure> {
    let path: Vec<u8> = percent_encoding::percent_decode_str(escaped).collect();
    match regular_file::open(Path::new(OsStr::from_bytes(&path))) {
        Ok((file, metadata)) => Ok(Reply {
            body: Box::new(file.take(metadata.len())),
            length: Some(metadata.len()),
            ima_signature: None,
        }),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(Failure::NotFound),
        Err(cause) => Err(cause.into()),
    }
}

fn request(server: &Server, url: &str) -> Result<Reply, Failure> {
    let mut request = CLIENT.agent.get(url);
    for (name, value) in &CLIENT.headers {
        request = request.header(name, value);
    }
    if let Some(credentials) = &server.authorization
        && CLIENT.headers.iter().all(|(name, _)| name != AUTHORIZATION)
    {
        request = request.header(AUTHORIZATION, credentials);
    }
    let (head, body) = request.call()?.into_parts();
    Ok(Reply {
        length: body.content_length(),
        // The library fails on reaching its limit, even at the end of the body.
        body: Box::new(body.into_with_config().limit(CLIENT.max_size + 1).reader()),
        ima_signature: head.headers.get("x-debuginfod-imasignature").cloned(),
    })
}

/// Ends a download that only trickles, which a timeout for each read would let go on for ever.
struct Paced {
    body: Box<dyn Read>,
    since: Instant,
    received: usize,
}

impl Read for Paced {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.body.read(buffer)?;
        self.received += count;
        if self.received >= LEAST_PROGRESS {
            (self.since, self.received) = (Instant::now(), 0);
        } else if count > 0 && CLIENT.timeout.is_some_and(|limit| self.since.elapsed() > limit) {
            return Err(ureq::Error::Timeout(ureq::Timeout::RecvBody).into_io());
        }
        Ok(count)
    }
}
