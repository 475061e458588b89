//! The scripts that are built into the binary: tools to run, and helper macros to import.

pub(crate) struct Tool {
    pub(crate) name: &'static str,
    pub(crate) source: &'static str,
}

pub(crate) const TOOLS: &[Tool] = &[];

/// What `import` finds when no file has the name.
pub(crate) const HELPERS: &[Tool] = &[];

impl Tool {
    /// The first line of the opening comment.
    pub(crate) fn summary(&self) -> &'static str {
        self.opening_comment().next().unwrap_or_default()
    }

    /// The whole opening comment; each line ends in a newline.
    pub(crate) fn help(&self) -> String {
        self.opening_comment().flat_map(|line| [line, "\n"]).collect()
    }

    fn opening_comment(&self) -> impl Iterator<Item = &'static str> {
        let lines = self.source.lines().map_while(|line| line.strip_prefix("//"));
        lines.map(|line| line.strip_prefix(' ').unwrap_or(line))
    }
}
