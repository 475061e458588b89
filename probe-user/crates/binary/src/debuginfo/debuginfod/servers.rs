//! The list in `DEBUGINFOD_URLS`. Passwords are split off here, so that no message can show one.

use std::sync::atomic::AtomicBool;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;

pub(super) struct Server {
    /// Without the user, the password and a final slash.
    pub(super) url: String,
    /// The value of the `Authorization` header.
    pub(super) authorization: Option<String>,
    /// It follows `ima:enforcing`.
    pub(super) needs_signature: bool,
    /// It has timed out, so this run doesn't wait for it again.
    pub(super) is_silent: AtomicBool,
}

/// Each server, or a warning. That gives only the word's position, since it may hold a password.
pub(super) fn parse(list: &str) -> Vec<Result<Server, String>> {
    let mut needs_signature = false;
    let mut servers = Vec::new();
    for (position, word) in (1..).zip(list.split_whitespace()) {
        match word {
            "ima:enforcing" => needs_signature = true,
            "ima:ignore" => needs_signature = false,
            _ => servers.push(server(word, needs_signature).ok_or_else(|| {
                format!(
                    "word {position} of DEBUGINFOD_URLS is left out: it is no http, https or file \
                     URL; in a password, write `/` as %2F and a space as %20"
                )
            })),
        }
    }
    servers
}

fn server(word: &str, needs_signature: bool) -> Option<Server> {
    let (scheme, rest) = word.split_once("://").unwrap_or(("http", word));
    let scheme = scheme.to_ascii_lowercase();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (credentials, host) = match authority.rsplit_once('@') {
        Some((credentials, host)) => (Some(credentials), host),
        None => (None, authority),
    };
    // A bad port or a later `@` is what a password with a bare slash or space looks like.
    let port = host.rsplit(']').next()?.split_once(':').map(|(_, port)| port);
    let is_host = !host.is_empty() && port.is_none_or(|port| port.parse::<u16>().is_ok());
    let host = match scheme.as_str() {
        "http" | "https" if is_host && !path.contains('@') => host,
        "file" if matches!(host, "" | "localhost") => "",
        _ => return None,
    };
    let authorization = credentials.map(|credentials| {
        let mut plain: Vec<u8> = percent_decode_str(credentials).collect();
        plain.extend((!credentials.contains(':')).then_some(b':'));
        format!("Basic {}", BASE64_STANDARD.encode(plain))
    });
    let url = format!("{scheme}://{host}{}", path.trim_end_matches('/'));
    Some(Server { url, authorization, needs_signature, is_silent: AtomicBool::new(false) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_holds_until_the_next() {
        let servers = parse("a:80 ima:enforcing https://b/x/ file:///c ima:ignore http://[::1]:2");
        let servers: Vec<_> =
            servers.iter().flatten().map(|it| (&*it.url, it.needs_signature)).collect();
        let expected = [
            ("http://a:80", false),
            ("https://b/x", true),
            ("file:///c", true),
            ("http://[::1]:2", false),
        ];
        assert_eq!(servers, expected);
    }

    #[test]
    fn no_spelling_of_a_password_is_kept_for_messages() {
        let list = "http://me:secret@a me:secret@a ftp://me:secret@a http://me:1/secret@a \
                    http://me:x@secret@a http://me:secret secret@a http://secret@a";
        for server in parse(list) {
            let shown = server.map_or_else(|warning| warning, |server| server.url);
            assert!(!shown.contains("secret"), "{shown}");
        }
    }
}
