//! What stands at the top of a file: probes, macros, imports and declarations.

use probe_host::error::{Error, Result};
use rustc_hash::FxHashMap;

use super::{Parameters, point, unsupported};
use crate::lang::ast::{Expr, ExprKind, Mark};
use crate::lang::excerpt;
use crate::lang::lexer::Token;
use crate::lang::limits::{MAX_MACRO_PARAMETERS, MAX_MAPS, MAX_NAMESAKES, too_many};
use crate::lang::parser::{Parser, is_parameter};
use crate::script::ast::{AttachPoint, MapDeclaration, Probe, Script};

const MAP_KINDS: [&str; 6] =
    ["hash", "lruhash", "percpuhash", "percpulruhash", "array", "percpuarray"];

/// All files together, with macros and parameters still to be put in.
#[derive(Default)]
pub(super) struct Items {
    pub(super) script: Script,
    /// Macros of one name differ in their parameters.
    pub(super) macros: FxHashMap<String, Vec<Macro>>,
    pub(super) enumerators: FxHashMap<String, i64>,
}

pub(super) struct Macro {
    /// With their `$` or `@`, if they have one.
    pub(super) parameters: Vec<String>,
    pub(super) body: Expr,
}

impl Macro {
    fn sigils(&self) -> impl Iterator<Item = Option<char>> {
        self.parameters.iter().map(|name| name.chars().next().filter(|c| matches!(c, '$' | '@')))
    }
}

impl Parser<'_> {
    /// Reads up to the next import, which it gives, or else to the end.
    pub(super) fn items(
        &mut self,
        items: &mut Items,
        parameters: &Parameters,
    ) -> Result<Option<(String, Mark)>> {
        loop {
            match self.peek(0) {
                Token::End => return Ok(None),
                Token::Sign(";") => self.skip(1),
                Token::Word("import") => return self.import().map(Some),
                Token::Word("config") => self.config(&mut items.script.config)?,
                Token::Word("macro") => self.macro_definition(items)?,
                Token::Word("let") => self.map_declaration(items)?,
                Token::Word("struct" | "union" | "enum") => _ = self.definition(items)?,
                Token::Word("fn") => {
                    return Err(unsupported("`fn`").at(self.here()).hint("write a `macro`"));
                }
                Token::Word("typedef") => {
                    let error = unsupported("`typedef`").at(self.here());
                    return Err(error.hint("use `#define`, or the type's full name"));
                }
                _ => items.script.probes.push(self.probe(parameters)?),
            }
        }
    }

    fn import(&mut self) -> Result<(String, Mark)> {
        let start = self.expect("import")?.start;
        let Token::Literal(ExprKind::String(name)) = self.peek(0) else {
            return Err(self.expected("a name in double quotes"));
        };
        let name = String::from_utf8_lossy(name).into_owned();
        self.skip(1);
        let mark = self.since(start);
        self.expect(";").map(|_| (name, mark))
    }

    fn macro_definition(&mut self, items: &mut Items) -> Result<()> {
        self.skip(1);
        let (range, name) = (self.here(), self.word("the macro's name")?);
        self.expect("(")?;
        let mut seen = rustc_hash::FxHashSet::default();
        let parameters = self.list(")", |parser| match *parser.peek(0) {
            Token::Word(name) | Token::Variable(name) | Token::Map(name)
                if !is_parameter(name) && seen.insert(name) =>
            {
                parser.skip(1);
                Ok(name.to_owned())
            }
            _ => Err(parser.expected("a new parameter, as in `value`, `$variable` or `@map`")),
        })?;
        if parameters.len() > MAX_MACRO_PARAMETERS {
            return Err(too_many("parameters", MAX_MACRO_PARAMETERS).at(range));
        }
        let new = Macro { parameters, body: self.block()? };
        let namesakes = items.macros.entry(name.to_owned()).or_default();
        if namesakes.iter().any(|other| other.sigils().eq(new.sigils())) {
            let message = format!("a macro `{name}` with such parameters is defined already");
            return Err(Error::request(message).at(range).hint("give this one another name"));
        }
        if namesakes.len() >= MAX_NAMESAKES {
            return Err(too_many("macros of one name", MAX_NAMESAKES).at(range));
        }
        namesakes.push(new);
        Ok(())
    }

    fn map_declaration(&mut self, items: &mut Items) -> Result<()> {
        let usage = |error: Error| error.hint("write `let @name = hash(1000);`");
        self.skip(1);
        let &Token::Map(name) = self.peek(0) else { return Err(usage(self.expected("a `@map`"))) };
        if items.script.maps.iter().any(|map| map.name == name) {
            return Err(Error::request(format!("`{name}` is declared twice")).at(self.here()));
        }
        if items.script.maps.len() >= MAX_MAPS {
            return Err(too_many("maps", MAX_MAPS).at(self.here()));
        }
        self.skip(1);
        self.expect("=").map_err(usage)?;
        let kind = self.word("a kind of map").map_err(usage)?;
        if !MAP_KINDS.contains(&kind) {
            return Err(Error::request(format!("there is no kind of map `{}`", excerpt(kind)))
                .at(self.behind())
                .hint(format!("the kinds are {}", MAP_KINDS.join(", "))));
        }
        let open = self.expect("(").map_err(usage)?;
        let max_keys = Some(self.count()?);
        self.close(")", open)?;
        self.expect(";")?;
        let evicts = kind.contains("lru");
        items.script.maps.push(MapDeclaration { name: name.to_owned(), max_keys, evicts });
        Ok(())
    }

    pub(super) fn count(&mut self) -> Result<u32> {
        let count = match *self.peek(0) {
            Token::Literal(ExprKind::Integer { value, .. }) => {
                u32::try_from(value).ok().filter(|count| *count > 0)
            }
            _ => None,
        };
        let count = count.ok_or_else(|| self.expected("a positive number of 32 bits"))?;
        self.skip(1);
        Ok(count)
    }

    fn probe(&mut self, parameters: &Parameters) -> Result<Probe> {
        let mut points = vec![self.attach_point(parameters)?];
        while self.eat(",") && !self.sees("{") && !self.sees("/") {
            points.push(self.attach_point(parameters)?);
        }
        let mut predicate = None;
        if self.eat("/") {
            let open = self.behind();
            predicate = Some(self.expression()?);
            self.close("/", open)?;
        }
        if !self.sees("{") {
            let hint = "a probe is `POINT, POINT /PREDICATE/ { ACTION }`";
            return Err(self.expected("`{`").hint(hint));
        }
        Ok(Probe { points, predicate, body: self.body()? })
    }

    fn attach_point(&mut self, parameters: &Parameters) -> Result<(AttachPoint, Mark)> {
        // A probe may have a name, which means nothing.
        if let (Token::Word(_), Token::Sign("=")) = (self.peek(0), self.peek(1)) {
            self.skip(2);
        }
        let (&Token::Point(text) | &Token::Word(text)) = self.peek(0) else {
            return Err(self.expected("a probe, such as `begin` or `kprobe:vfs_read`"));
        };
        let start = self.here().start;
        self.skip(1);
        let mark = self.since(start);
        let point =
            point::parse(text, &parameters.positional).map_err(|error| mark.blame(error))?;
        Ok((point, mark))
    }
}
