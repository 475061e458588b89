//! The command of `system()`. Its arguments reach the shell as positional parameters, whose values
//! the shell never parses. The quotes around a conversion only decide how that parameter is
//! spelled so as to stay one word: `grep '%s' %s` becomes `grep ''"${1}"'' "${2}"`. A number is no
//! syntax, so it is written out.

use probe_host::error::{Error, Result};
use probe_host::printf_format::{Conversion, Piece, parse};

use super::printf::unescaped;
use super::spell::Spelled;
use crate::value::Value;

#[derive(Debug, Default)]
pub struct ShellCommand {
    /// For `sh -c`.
    pub script: String,
    /// Its `$1`, `$2` and so on.
    pub words: Vec<Vec<u8>>,
}

/// What the shell has seen open, and not yet close.
#[derive(Clone, Copy, PartialEq)]
enum Open {
    SingleQuote,
    DoubleQuote,
    Backquote,
    Parenthesis,
}

/// After these, some shell evaluates a word and runs the commands in it, or has other rules for quotes.
const UNFOLLOWED: [&str; 7] = ["((", "$((", "[[", "$[", "${", "$'", "<<"];
/// The same, where they start a word.
const UNFOLLOWED_WORDS: [&str; 2] = ["#", "case "];

#[derive(Default)]
struct Quoting {
    open: Vec<Open>,
    /// The text ends in a backslash that escapes what follows.
    is_escaped: bool,
    is_within_word: bool,
    /// The first syntax past which no text is sure to stay one word.
    unfollowed: Option<&'static str>,
}

/// Fails where the command must not run, since an argument is not whole.
pub fn shell_command(format: &str, arguments: &[Value<'_>]) -> Result<ShellCommand> {
    let (mut command, mut quoting) = (ShellCommand::default(), Quoting::default());
    let mut arguments = arguments.iter();
    for piece in parse(format)? {
        match piece {
            Piece::Text(text) => {
                quoting.read(text);
                command.script.push_str(text);
            }
            Piece::Conversion(conversion) => {
                let argument = arguments.next().unwrap_or(&Value::Unknown);
                let word = word(&conversion, argument).ok_or_else(|| {
                    not_run(format, format!("an argument is {}", Spelled(argument)))
                })?;
                if argument.number().is_some() && !"sc".contains(conversion.letter) {
                    let digits = String::from_utf8_lossy(word.trim_ascii());
                    quoting.read(&digits);
                    command.script.push_str(&digits);
                } else if let Some(syntax) = quoting.unfollowed {
                    return Err(not_run(format, format!("text follows `{syntax}`")).hint(
                        "assign it first, as in `name=%s; ...`, and mind how the shell uses it",
                    ));
                } else {
                    command.words.push(word);
                    quoting.refer_to(command.words.len(), &mut command.script);
                }
            }
        }
    }
    Ok(command)
}

fn not_run(format: &str, reason: impl std::fmt::Display) -> Error {
    Error::system(format!("`{format}` was not run: {reason}"))
}

/// A path that was cut could name another file, so only a whole value will do.
fn word(conversion: &Conversion, argument: &Value<'_>) -> Option<Vec<u8>> {
    let bytes = match argument {
        Value::Absent(_) | Value::Truncated(_) | Value::Unknown => return None,
        Value::RawText(bytes) if conversion.precision.is_none() => bytes.clone(),
        _ => unescaped(conversion, argument).into_bytes(),
    };
    (!bytes.contains(&0)).then_some(bytes)
}

impl Quoting {
    fn read(&mut self, mut text: &str) {
        while let Some(next) = text.chars().next() {
            let innermost = self.open.last().copied();
            let mut length = next.len_utf8();
            if !self.is_escaped && innermost != Some(Open::SingleQuote) {
                self.unfollowed = self.unfollowed.or(self.unfollowed_at(text));
            }
            self.is_within_word = self.is_escaped || !" \t\n;&|()<>`".contains(next);
            match (next, innermost) {
                _ if std::mem::take(&mut self.is_escaped) => {}
                ('\'', Some(Open::SingleQuote))
                | ('"', Some(Open::DoubleQuote))
                | ('`', Some(Open::Backquote))
                | (')', Some(Open::Parenthesis)) => _ = self.open.pop(),
                (_, Some(Open::SingleQuote)) => {}
                ('\\', _) => self.is_escaped = true,
                ('$', _) if text.starts_with("$(") => {
                    self.open.push(Open::Parenthesis);
                    (length, self.is_within_word) = (2, false);
                }
                ('`', _) => self.open.push(Open::Backquote),
                (_, Some(Open::DoubleQuote)) => {}
                ('"', _) => self.open.push(Open::DoubleQuote),
                ('\'', _) => self.open.push(Open::SingleQuote),
                ('(', _) => self.open.push(Open::Parenthesis),
                _ => {}
            }
            text = &text[length..];
        }
    }

    fn unfollowed_at(&self, text: &str) -> Option<&'static str> {
        let is_name = |name: &str| name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let variable = text.strip_prefix("${").and_then(|rest| rest.split_once('}'));
        if variable.is_some_and(|(name, _)| is_name(name)) {
            return None;
        }
        let in_quotes = self.open.last() == Some(&Open::DoubleQuote);
        let signs = UNFOLLOWED.into_iter().filter(|it| !in_quotes || it.starts_with('$'));
        let words = UNFOLLOWED_WORDS.into_iter().filter(|_| !in_quotes && !self.is_within_word);
        let escape = self.open.contains(&Open::Backquote).then_some("\\");
        signs.chain(words).chain(escape).find(|it| text.starts_with(it))
    }

    /// Appends the parameter with this number.
    fn refer_to(&mut self, number: usize, script: &mut String) {
        if std::mem::take(&mut self.is_escaped) {
            script.push('\\');
        }
        self.is_within_word = true;
        let parameter = format!("${{{number}}}");
        script.push_str(&match self.open.last() {
            // The quotes are closed and opened, so that a `$` before them joins nothing.
            Some(Open::DoubleQuote) => format!("\"\"{parameter}"),
            Some(Open::SingleQuote) => format!("'\"{parameter}\"'"),
            _ => format!("\"{parameter}\""),
        });
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::process::Command;

    use probe_common::Status;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::value::Gloss;

    fn output(format: &str, arguments: &[Value<'_>]) -> String {
        let command = shell_command(format, arguments).unwrap();
        let words = command.words.iter().map(|word| OsStr::from_bytes(word));
        let output = Command::new("sh").args(["-c", &command.script, "sh"]).args(words).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(19), ..Default::default() })]

        #[test]
        fn any_text_is_one_word_in_any_quotes(text in r#"[a-c '"`$();|&*\\\n{}#~-]{0,12}"#) {
            let format = r#"printf '[%%s]' %s '<%s>' "<%s>" "$(printf '%%s.' %s)" "`printf '%%s.' %s`""#;
            let arguments = vec![Value::Text(text.as_str().into()); 5];
            let wanted = format!("[{text}][<{text}>][<{text}>][{text}.][{text}.]");
            prop_assert_eq!(output(format, &arguments), wanted);
        }
    }

    #[test]
    fn numbers_serve_in_arithmetic_and_text_does_not() {
        let two = Value::Integer(2, Gloss::None);
        assert_eq!(output("echo $(( (%d + 1) * 2 )) %x", &[two.clone(), two]), "6 2\n");
        assert!(shell_command("echo $((%s))", &[Value::Text("2".into())]).is_err());
    }

    #[test]
    fn text_is_refused_where_a_shell_might_evaluate_or_split_it() {
        let text = [Value::Text("a b *".into())];
        for format in [
            "(( %s > 1 ))",
            "[[ %s -gt 1 ]]",
            "echo $[%s]",
            "echo \"${x:%s}\"",
            "echo \"`echo \\\"%s\\\"`\"",
            "echo \"$(case x in x) echo %s;; esac)\"",
            "# a 3\" disk\necho %s",
            "cat <<END\n%s\nEND",
        ] {
            assert!(shell_command(format, &text).is_err(), "{format}");
        }
        let plain = "x=1; printf '[%%s]' ${x}#\"(( #\" '${' %s";
        assert_eq!(output(plain, &text), "[1#(( #][${][a b *]");
    }

    #[test]
    fn a_command_needs_whole_arguments() {
        let cut = Value::Truncated(Value::Text("/tmp/a".into()).into());
        for argument in [cut, Value::Absent(Status::Fault), Value::Text("a\0b".into())] {
            assert!(shell_command("rm %s", &[argument]).is_err());
        }
    }
}
