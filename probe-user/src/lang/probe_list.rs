//! Probes given as text: the PROBE of `-e`, and the lines of `-f FILE`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::excerpt;
use crate::error::{Error, Result};

const MAX_LIST_SIZE: u64 = 16 << 20;
const USAGE: &str = "a probe is `[-x PATH | -m NAME] POINT [EXPR]...`";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProbeSpec {
    pub(crate) binary: Option<String>,
    pub(crate) module: Option<String>,
    pub(crate) point: String,
    pub(crate) exprs: Vec<String>,
    /// `FILE:LINE`, for a probe from a list.
    pub(crate) origin: Option<String>,
}

/// Splits `[-x PATH | -m NAME] POINT [EXPR]...` as a shell would.
pub(crate) fn parse_probe(text: &str) -> Result<ProbeSpec> {
    let refuse = |fault: &str| Error::request(format!("the probe `{}` {fault}", excerpt(text)));
    let words =
        shlex::split(text).ok_or_else(|| refuse("has an unclosed quote or ends in `\\`"))?;
    let mut words = words.into_iter();
    let mut spec = ProbeSpec::default();
    while let Some(word) = words.next() {
        if !word.starts_with('-') {
            return Ok(ProbeSpec { point: word, exprs: words.collect(), ..spec });
        }
        if spec.binary.is_some() || spec.module.is_some() {
            return Err(refuse("has more than one option").hint(USAGE));
        }
        let (target, attached) = match word.split_at_checked(2) {
            Some(("-x", attached)) => (&mut spec.binary, attached),
            Some(("-m", attached)) => (&mut spec.module, attached),
            _ => return Err(refuse("starts with an unknown option").hint(USAGE)),
        };
        *target = if attached.is_empty() { words.next() } else { Some(attached.to_owned()) };
    }
    Err(refuse("names no point").hint(USAGE))
}

/// Reads a probe from each line that is neither blank nor a comment. `-` is stdin.
pub(crate) fn read_probe_list(path: &Path) -> Result<Vec<ProbeSpec>> {
    if path == Path::new("-") {
        return read_list(io::stdin().lock(), "<stdin>");
    }
    let name = path.display().to_string();
    read_list(File::open(path).map_err(|cause| unreadable(&name, &cause))?, &name)
}

fn unreadable(name: &str, cause: &io::Error) -> Error {
    Error::request(format!("can't read the probes in {name}: {cause}"))
}

fn read_list(source: impl Read, name: &str) -> Result<Vec<ProbeSpec>> {
    let mut bytes = Vec::new();
    source
        .take(MAX_LIST_SIZE + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| unreadable(name, &cause))?;
    if bytes.len() as u64 > MAX_LIST_SIZE {
        let message =
            format!("{name} is over {} MB: too large for a list of probes", MAX_LIST_SIZE >> 20);
        return Err(Error::request(message));
    }
    let text = String::from_utf8(bytes).map_err(|_| {
        Error::request(format!("{name} is not UTF-8 text"))
            .hint("save it as UTF-8, one probe a line")
    })?;
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    let lines = (1..).zip(lines.map(str::trim_start));
    lines
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(|(number, line)| {
            let origin = format!("{name}:{number}");
            let spec = parse_probe(line).map_err(|error| error.in_origin(&origin))?;
            Ok(ProbeSpec { origin: Some(origin), ..spec })
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::lang::testing::{rendered, table};

    #[test]
    #[rustfmt::skip]
    fn probes() {
        let show = |spec: ProbeSpec| {
            format!("{:?} {:?} {} {:?}", spec.binary, spec.module, spec.point, spec.exprs)
        };
        expect![[r#"
            f a->b -x  =>  None None f ["a->b", "-x"]
            -x 'my app' f 'a + 1' # why  =>  Some("my app") None f ["a + 1"]
            -mtun f  =>  None Some("tun") f []
            -x a -m b f  =>  ! the probe `-x a -m b f` has more than one option | a probe is `[-x PATH | -m NAME] POINT [EXPR]...`
            -x a  =>  ! the probe `-x a` names no point | a probe is `[-x PATH | -m NAME] POINT [EXPR]...`
            -p 1 f  =>  ! the probe `-p 1 f` starts with an unknown option | a probe is `[-x PATH | -m NAME] POINT [EXPR]...`
            f 'a  =>  ! the probe `f 'a` has an unclosed quote or ends in `\`
        "#]].assert_eq(&table(&[
            "f a->b -x", "-x 'my app' f 'a + 1' # why", "-mtun f", "-x a -m b f", "-x a", "-p 1 f", "f 'a",
        ], |text| parse_probe(text).map(show)));
    }

    #[test]
    fn a_list_from_another_system_reads_like_a_clean_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}# it's mine\r\nf a\r\n \r\n  g").unwrap();
        let specs = read_probe_list(file.path()).unwrap();
        let origin = |line| Some(format!("{}:{line}", file.path().display()));
        let f = ProbeSpec { origin: origin(2), ..parse_probe("f a").unwrap() };
        let g = ProbeSpec { origin: origin(4), ..parse_probe("g").unwrap() };
        assert_eq!(specs, [f, g]);
    }

    #[test]
    fn a_carriage_return_alone_ends_a_line() {
        let specs = read_list(&b"# mine\rf a\rg\r"[..], "list").unwrap();
        assert_eq!(specs.iter().map(|spec| &spec.point).collect::<Vec<_>>(), ["f", "g"]);
    }

    #[test]
    fn a_bad_list_is_refused_with_the_cause() {
        let refusal = |source: &mut dyn Read| rendered(&read_list(source, "list").unwrap_err());
        assert!(refusal(&mut &b"f\n-x\n"[..]).contains("list:2: the probe `-x` names no point"));
        assert!(refusal(&mut &b"\xff\xfef\0"[..]).contains("not UTF-8"));
        assert!(refusal(&mut io::repeat(b'f')).contains("too large"));
    }
}
