//! The scripts that are built into the binary: tools to run, and helper macros to import.

pub struct Tool {
    pub name: &'static str,
    pub source: &'static str,
}

macro_rules! scripts {
    ($folder:literal: $($name:ident)*) => {
        &[$(Tool {
            name: stringify!($name),
            source: include_str!(concat!("../../../../", $folder, "/", stringify!($name), ".bt")),
        }),*]
    };
}

pub const TOOLS: &[Tool] = scripts! { "library":
    biolatency execsnoop fileslower funccount funclatency klockwait memleak offcputime opensnoop runqlat
    sigsnoop syscount tcpaccept tcpconnect tcpconnlat tcpdrop tcplife tcpretrans ulockwait
};

/// What `import` finds when no file has the name.
pub(crate) const HELPERS: &[Tool] = scripts! { "library/helpers": net time };

impl Tool {
    /// The first line of the opening comment.
    pub fn summary(&self) -> &'static str {
        self.opening_comment().next().unwrap_or_default()
    }

    /// The whole opening comment; each line ends in a newline.
    pub fn help(&self) -> String {
        self.opening_comment().flat_map(|line| [line, "\n"]).collect()
    }

    fn opening_comment(&self) -> impl Iterator<Item = &'static str> {
        let lines = self.source.lines().map_while(|line| line.strip_prefix("//"));
        lines.map(|line| line.strip_prefix(' ').unwrap_or(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lang::ast::SourceFile;
    use crate::script::syntax::{Parameters, parse};

    #[test]
    fn each_tool_parses_and_explains_itself() {
        let (positional, kernel_has) =
            (vec!["vfs_*".into()], Some(&(|_: &str, _: &str| true) as _));
        let parameters = Parameters { positional, kernel_has, ..Parameters::default() };
        for tool in TOOLS {
            let source = SourceFile { name: Some(tool.name.into()), text: tool.source.into() };
            assert_eq!(
                parse(source, &parameters)
                    .err()
                    .as_ref()
                    .map(probe_host::error::Error::to_plain_text),
                None
            );
            let opening = format!("{}\n\nusage: bprobe run {}", tool.summary(), tool.name);
            assert!(
                tool.summary().ends_with('.') && tool.help().starts_with(&opening),
                "{opening}"
            );
        }
    }

    #[test]
    fn each_file_is_built_in() {
        for (folder, scripts) in [("library", TOOLS), ("library/helpers", HELPERS)] {
            let folder =
                std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
            let files = folder.read_dir().unwrap().flatten().filter(|file| file.path().is_file());
            assert_eq!(files.count(), scripts.len());
        }
    }
}
