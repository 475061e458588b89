//! Probes given as text: the PROBE of `-e`, and the lines of `-f FILE`.

use std::io::{self, Read};
use std::path::Path;

use probe_host::error::{Error, Result};
use probe_host::sys::inputs;

use super::{excerpt, text_file};

const MAX_LIST_LEN: usize = 16 << 20;
const MAX_PROBES: usize = 200_000;
const MAX_PROBE_LEN: usize = 128 << 10;
const USAGE: &str = "a probe is `[-x PATH | -m NAME] POINT [EXPR]...`";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProbeSpec {
    pub binary: Option<String>,
    pub module: Option<String>,
    /// What its events are called, in place of the point.
    pub name: Option<String>,
    pub point: String,
    pub exprs: Vec<String>,
    /// `FILE:LINE`, for a probe from a list.
    pub origin: Option<String>,
}

impl ProbeSpec {
    /// A probe in the run's own target.
    pub fn new(point: &str, exprs: &[String]) -> Self {
        Self { point: point.to_owned(), exprs: exprs.to_vec(), ..Self::default() }
    }
}

/// Splits `[-x PATH | -m NAME] POINT [EXPR]...` as a shell would.
pub fn parse_probe(text: &str) -> Result<ProbeSpec> {
    let refuse = |fault: &str| Error::request(format!("the probe `{}` {fault}", excerpt(text)));
    if text.len() > MAX_PROBE_LEN {
        return Err(refuse(&format!("is longer than {MAX_PROBE_LEN} bytes")).hint(USAGE));
    }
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
pub fn read_probe_list(path: &Path) -> Result<Vec<ProbeSpec>> {
    if path == Path::new("-") {
        return read_list(io::stdin().lock(), "<stdin>");
    }
    let name = path.display().to_string();
    let unreadable = |cause| Error::request(format!("can't read the probes in {name}: {cause}"));
    read_list(inputs::open(path).map_err(unreadable)?, &name)
}

fn read_list(source: impl Read, name: &str) -> Result<Vec<ProbeSpec>> {
    let text = text_file::read(name, source, MAX_LIST_LEN)?;
    // Lists that were joined have a BOM where each began.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim_start());
    let probes = (1..).zip(lines).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    if probes.clone().nth(MAX_PROBES).is_some() {
        return Err(Error::request(format!("{name} has more than {MAX_PROBES} probes"))
            .hint("a glob such as `tcp_*` names many functions at once"));
    }
    probes
        .map(|(number, line)| {
            let origin = format!("{name}:{number}");
            let spec = parse_probe(line).map_err(|error| error.in_line(&origin))?;
            Ok(ProbeSpec { origin: Some(origin), ..spec })
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use probe_testing::{any_damage, damaged, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::lang::parser::parse_argument;
    use crate::lang::point::Point;
    use crate::lang::testing::table;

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
        let refusal = |source: &mut dyn Read| {
            probe_host::error::Error::to_plain_text(&read_list(source, "list").unwrap_err())
        };
        assert!(refusal(&mut &b"f\n-x\n"[..]).contains("list:2: the probe `-x` names no point"));
        assert!(refusal(&mut &b"\xff\xfef\0"[..]).contains("not UTF-8"));
        assert!(refusal(&mut io::repeat(b'f')).contains("longer than 16 MB"));
        assert!(refusal(&mut io::repeat(b'f').take(1 << 20)).contains("longer than 131072 bytes"));
        assert!(refusal(&mut "f\n".repeat(200_001).as_bytes()).contains("more than 200000 probes"));
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_list_gives_probes_or_a_message(damage in any_damage(4)) {
            let list = "# mine\n-x 'my app' f%return '$retval' \"a->b[1]:x8\"\n\n-mtun a.c:12 n=(u8)x\n";
            let read = |spec: &ProbeSpec| {
                Point::parse(&spec.point)?;
                spec.exprs.iter().try_for_each(|text| parse_argument(text, &|_| false).map(drop))
            };
            let specs = read_list(&damaged(list.as_bytes(), &damage)[..], "list");
            if let Err(error) = specs.and_then(|specs| specs.iter().try_for_each(read)) {
                prop_assert_eq!(error.exit_status(), 2);
                prop_assert!(error.to_plain_text().starts_with("error: "));
            }
        }
    }
}
