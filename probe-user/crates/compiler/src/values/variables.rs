//! What a name means at a site: a variable, an enumerator or a constant.

use std::rc::Rc;

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::dwarf::{Die, Global, Scope, Variable};
use probe_binary::debuginfo::location::Location;
use probe_binary::debuginfo::names::short_name;
use probe_binary::debuginfo::symbols::{Symbol, SymbolKind};
use probe_binary::types::{Kind, Type};
use probe_common::Status;
use probe_common::plan::{Expr, Space};
use probe_common::record::Style;
use probe_common::site_info::SiteKind;
use probe_host::constants;
use probe_host::error::{Error, Result};

use super::frame::SiteFrame;
use super::namespaces::{Declared, Enclosing, refuse_tie};
use super::{BARE_WORDS, Form, Lowerer, Operand, go_packages};

/// A parameter or a local variable that is in scope.
#[derive(Clone)]
pub struct Visible {
    pub name: String,
    pub ty: Type,
    /// Its position among the parameters.
    pub parameter: Option<usize>,
    pub(crate) is_static: bool,
    pub(super) variable: Option<Variable>,
}

impl Visible {
    pub fn scope_name(&self) -> &'static str {
        match (self.parameter, self.is_static) {
            (Some(_), _) => "parameter",
            (None, true) => "static",
            (None, false) if self.variable.is_none() => "argument",
            (None, false) => "local",
        }
    }
}

impl Lowerer<'_> {
    /// The parameters, then the locals from the outermost block in. An inner one hides its namesakes.
    pub fn visible(&mut self) -> Rc<[Visible]> {
        let known =
            self.visible.take().unwrap_or_else(|| self.with_own_values(self.find_visible()).into());
        self.visible.insert(known).clone()
    }

    /// The parameters of a tracepoint, a marker or a watchpoint are its own values.
    fn with_own_values(&self, mut from_source: Vec<Visible>) -> Vec<Visible> {
        if !matches!(self.spot.kind, SiteKind::Tracepoint | SiteKind::Marker | SiteKind::Watch)
            && self.syscall().is_none()
        {
            return from_source;
        }
        let own = self.own_values().into_iter().enumerate().map(|(at, (name, ty))| Visible {
            name,
            ty,
            parameter: Some(at),
            is_static: false,
            variable: None,
        });
        let arguments = self.arguments_beside_fields().into_iter().map(|(name, ty)| Visible {
            name,
            ty,
            parameter: None,
            is_static: false,
            variable: None,
        });
        let own: Vec<Visible> = own.chain(arguments).collect();
        from_source.retain(|visible| {
            visible.variable.is_some() && own.iter().all(|own| own.name != visible.name)
        });
        own.into_iter()
            .chain(from_source.into_iter().map(|visible| Visible { parameter: None, ..visible }))
            .collect()
    }

    fn find_visible(&self) -> Vec<Visible> {
        let Some(code) = self.code() else { return Vec::new() };
        let Some(scope) = code.scope else {
            let parameters = self
                .prototype()
                .map(|prototype| prototype.parameters)
                .unwrap_or_default()
                .into_iter()
                .enumerate();
            let named = |(at, (name, ty)): (usize, (Option<String>, Type))| {
                Some(Visible {
                    name: name?,
                    ty,
                    parameter: Some(at),
                    is_static: false,
                    variable: None,
                })
            };
            return parameters.filter_map(named).collect();
        };
        let instance = scope.instance();
        let mut blocks: Vec<Scope> =
            scope.outwards().take_while(|block| *block != instance).chain([instance]).collect();
        blocks.reverse();
        let declared = instance.prototype().parameters;
        let mut visible: Vec<Visible> = Vec::new();
        for variable in blocks.into_iter().flat_map(Scope::variables) {
            let is_static = !variable.is_parameter && variable.die.describe(None).is_static();
            if self.spot.kind == SiteKind::Return && !variable.is_parameter && !is_static {
                continue;
            }
            let position = || {
                declared
                    .iter()
                    .position(|(name, _)| name.as_deref() == Some(variable.name))
                    .unwrap_or(usize::MAX)
            };
            if let Some(name) = variable.escaped_name() {
                // At the entry it is yet to be copied there.
                if !code.is_function_start {
                    let ty = match variable.die.type_of().kind() {
                        Kind::Pointer(target) => target.clone(),
                        _ => continue,
                    };
                    let own = visible.iter().position(|it| it.name == name);
                    let parameter = own.and_then(|at| visible[at].parameter);
                    let variable = Some(variable);
                    let moved = Visible { name: name.into(), ty, parameter, is_static, variable };
                    match own {
                        Some(at) => visible[at] = moved,
                        None => visible.push(moved),
                    }
                }
                continue;
            }
            visible.retain(|outer| outer.name != variable.name);
            let (name, ty, parameter) = (
                variable.name.to_owned(),
                variable.die.type_of(),
                variable.is_parameter.then(position),
            );
            visible.push(Visible { name, ty, parameter, is_static, variable: Some(variable) });
        }
        visible
    }

    pub fn read(&mut self, visible: &Visible) -> Result<Operand> {
        let own = match visible.parameter {
            Some(position) => self.own_value(position)?,
            None => self.tracepoint_argument(&visible.name),
        };
        if let Some(own) = own {
            return Ok(own);
        }
        let operand = match (self.code(), &visible.variable) {
            (Some(code), Some(variable)) if visible.is_static => {
                self.global(code.binary, &variable.die)
            }
            (Some(code), _) if code.shares_code && visible.parameter.is_none() => {
                let absent = Location::Absent(Status::OptimizedOut);
                Operand::new(visible.ty.clone(), absent, self.pointer_space())
            }
            _ if self.spot.kind == SiteKind::Return => {
                // A reference is kept as the pointer that it is, so that its target is read now.
                let ty = visible.ty.without_reference();
                let read = |entry: &mut Lowerer<'_>| {
                    Ok(Operand::new(ty, entry.locate(visible), entry.pointer_space()))
                };
                Operand::new(
                    visible.ty.clone(),
                    self.at_entry(&visible.name, read)?.location,
                    self.pointer_space(),
                )
            }
            _ => Operand::new(visible.ty.clone(), self.locate(visible), self.pointer_space()),
        };
        let operand = operand.variable_in_its_space(false);
        let is_error_code = ["ret", "retval", "err", "error", "rc", "res", "result", "status"]
            .contains(&visible.name.as_str());
        if is_error_code {
            return Ok(operand.in_form(Form::Styled(Style::Errno)));
        }
        let function = self.code().and_then(|code| code.symbol).map(|symbol| symbol.stem());
        Ok(self.with_meaning(operand, function.unwrap_or_default(), &visible.name))
    }

    pub(crate) fn has_variable(&mut self, name: &str) -> bool {
        self.visible().iter().any(|visible| visible.name == name)
            || self.in_own_unit(Global::Variable, name).is_some()
    }

    /// Whether the name is a member of `this`, or a variable that the site's own unit declares.
    pub(crate) fn is_declared_here(&mut self, name: &str) -> bool {
        let is_member = |it: &Visible| {
            it.name == "this"
                && matches!(it.ty.kind(), Kind::Pointer(class) if class.member(name).is_some())
        };
        self.has_variable(name)
            || self.in_own_unit(Global::Extern, name).is_some()
            || self.visible().iter().any(is_member)
    }

    pub fn name(&mut self, name: &str) -> Result<Operand> {
        let visible = self.visible();
        if let Some(visible) = visible.iter().find(|visible| visible.name == name) {
            return self.read(visible);
        }
        if let Some(this) = visible.iter().find(|visible| visible.name == "this") {
            let object = self.read(this)?.dereference();
            if let Ok(object) = object
                && let Some(field) = object.member(name)?
            {
                return Ok(field);
            }
        }
        if let Some(operand) = self.name_in_own_unit(name)? {
            return Ok(operand);
        }
        if BARE_WORDS.contains(&name) && !self.around.shadowed.contains(&name) {
            return self.context(name);
        }
        if let Some(value) = constants::constant(name) {
            let bits = if i32::try_from(value).is_ok() { 32 } else { 64 };
            return Ok(Operand::computed(
                Type::integer(bits, true),
                Expr::Const(value.cast_unsigned()),
                self.pointer_space(),
            ));
        }
        if !BARE_WORDS.contains(&name)
            && let Some(variable) = self.go_variable(name)?
        {
            return Ok(variable);
        }
        if name == "errno" && self.means_thread_errno() {
            return self.errno();
        }
        if name == "current" && self.pointer_space() != Space::User {
            return Ok(self.task());
        }
        // A word that other sites have as a variable is never some unrelated global here.
        for binary in self.binaries().into_iter().filter(|_| !BARE_WORDS.contains(&name)) {
            if let Some(operand) = self.name_in_binary(binary, name)? {
                return Ok(operand);
            }
        }
        match name {
            "goid" => self.goroutine_id(),
            "current" if self.speaks_of_kernel() => Ok(self.task()),
            _ => (self.speaks_of_kernel().then(|| self.kernel_constant(name)).flatten())
                .ok_or_else(|| self.unknown_name(name)),
        }
    }

    /// Go's `package.name`, unless a variable in scope hides the package.
    pub(super) fn package_variable(
        &mut self,
        package: &str,
        name: &str,
    ) -> Result<Option<Operand>> {
        let Some(binary) = self.spot.binary().filter(|it| it.is_go()) else { return Ok(None) };
        if self.has_variable(package) {
            return Ok(None);
        }
        let written = format!("{package}.{name}");
        if BARE_WORDS.contains(&package) && binary.symbols().named(&written).is_empty() {
            return Ok(None);
        }
        let is_package = || {
            let known = go_packages::short_names(binary, &[Global::Variable]);
            known.iter().any(|it| it.split('.').next() == Some(package))
        };
        match self.go_variable(&written)? {
            None if self.gives_advice && self.name(package).is_err() && is_package() => {
                Err(self.unknown_name(&written))
            }
            found => Ok(found),
        }
    }

    fn go_variable(&mut self, written: &str) -> Result<Option<Operand>> {
        let Some(binary) = self.spot.binary().filter(|binary| binary.is_go()) else {
            return Ok(None);
        };
        // A function has no entry among the variables, and goes by its whole name.
        match go_packages::full_name(binary, self.code(), &[Global::Variable], written)? {
            None if !written.contains('.') => Ok(None),
            full => self.name_in_binary(binary, full.unwrap_or(written)),
        }
    }

    pub(super) fn in_own_unit(&self, kind: Global, name: &str) -> Option<Die> {
        let nearest = self.enclosing().nearest(name, self.declared_in_own_unit(&[kind], name));
        nearest.into_iter().next().map(|(_, die)| die)
    }

    pub(super) fn enclosing(&self) -> Enclosing {
        Enclosing::of(self.code())
    }

    /// All that has the name's last part, in whichever namespace.
    pub(super) fn declared_in_own_unit(&self, kinds: &[Global], name: &str) -> Vec<Declared> {
        let Some(scope) = self.code().and_then(|code| code.scope) else { return Vec::new() };
        // After link-time optimisation, the unit that holds the code has other files' statics too.
        let (source, short) = (scope.source_unit(), short_name(name));
        let units = [Some(scope.unit()).filter(|_| source.is_partial()), Some(source)];
        let of_kind = |kind: &Global| {
            let dies = units.into_iter().flatten().flat_map(|unit| unit.globals(*kind, &short));
            dies.map(|die| (*kind, die)).collect::<Vec<_>>()
        };
        kinds.iter().flat_map(of_kind).collect()
    }

    pub(super) fn name_in_own_unit(&mut self, name: &str) -> Result<Option<Operand>> {
        let Some((code, scope)) = self.code().and_then(|code| Some((code, code.scope?))) else {
            return Ok(None);
        };
        let enclosing = self.enclosing();
        for block in scope.outwards() {
            let local =
                block.local_types().into_iter().filter(|die| self.enumerator(die, name).is_some());
            if let Some((_, die)) =
                enclosing.choose(name, local.map(|die| (Global::Enumerator, die)))?
            {
                return Ok(self.enumerator(&die, name));
            }
        }
        let kinds = [Global::Variable, Global::Enumerator, Global::Extern];
        Ok(match enclosing.choose(name, self.declared_in_own_unit(&kinds, name))? {
            Some((Global::Variable, die)) => {
                // With link-time optimisation, the unit that declares a variable has no location for it.
                let placed = || {
                    code.binary
                        .dwarf()?
                        .globals(Global::Variable, die.name()?)
                        .find(|other| other.is_instance_of(&die) && other.has_location())
                };
                let die = if die.has_location() { None } else { placed() }.unwrap_or(die);
                Some(self.global(code.binary, &die))
            }
            Some((Global::Enumerator, die)) => self.enumerator(&die, name),
            Some((_, die)) => self.by_declaration(&die),
            None => None,
        })
    }

    /// A declaration and a symbol spare the search through all other units.
    fn by_declaration(&mut self, declaration: &Die) -> Option<Operand> {
        let plain_name = || declaration.name().filter(|_| declaration.containers().is_empty());
        let (name, ty) = (declaration.linkage_name().or_else(plain_name)?, declaration.type_of());
        let (binary, symbol) = self.binaries().into_iter().find_map(|binary| {
            Some((binary, data_symbol(binary, name).filter(|symbol| symbol.is_global)?))
        })?;
        let ty = match ty.kind() {
            Kind::Array { element, len: None } => {
                element.array(element.size().and_then(|size| symbol.size.checked_div(size)))
            }
            _ => ty,
        };
        Some(self.at_symbol(binary, &symbol, ty, false))
    }

    pub(super) fn name_in_binary(
        &mut self,
        binary: &'static Binary,
        name: &str,
    ) -> Result<Option<Operand>> {
        let short = short_name(name);
        if let Some(dwarf) = binary.dwarf() {
            let enclosing = self.enclosing();
            let nearest = |kind| {
                let all = dwarf.globals(kind, &short);
                let usable = all.filter(|die| kind == Global::Enumerator || has_place(binary, die));
                let nearest = enclosing.nearest(name, usable.map(|die| (kind, die)));
                refuse_tie(name, &nearest)?;
                Ok::<Vec<Die>, Error>(nearest.into_iter().map(|(_, die)| die).collect())
            };
            let mut variables = nearest(Global::Variable)?;
            if variables.iter().any(Die::is_external) {
                variables.retain(Die::is_external);
            }
            let files: std::collections::BTreeSet<_> =
                variables.iter().filter_map(Die::declared_file).collect();
            match &variables[..] {
                [] => {}
                [first, rest @ ..]
                    if rest.is_empty()
                        || (first.is_external()
                            && rest.iter().all(|other| other.full_name() == first.full_name())) =>
                {
                    return Ok(Some(self.global(binary, first)));
                }
                _ => {
                    let error = Error::request(format!(
                        "{} variables elsewhere are called `{name}`, and none is in scope here",
                        variables.len()
                    ));
                    return Err(error.hint(format!(
                        "they are in {}",
                        files.into_iter().take(4).collect::<Vec<_>>().join(", ")
                    )));
                }
            }
            let enumerators: Vec<Operand> = nearest(Global::Enumerator)?
                .iter()
                .filter_map(|die| self.enumerator(die, name))
                .collect();
            let value = |operand: &Operand| operand.location.bits(0, 64);
            match &enumerators[..] {
                [] => {}
                [first, rest @ ..] if rest.iter().all(|other| value(other) == value(first)) => {
                    return Ok(Some(first.clone()));
                }
                _ => {
                    return Err(Error::request(format!(
                        "other units give `{name}` different values"
                    ))
                    .hint("write the number"));
                }
            }
        }
        if let Some((ty, value)) = binary.btf().and_then(|btf| btf.enumerator(name)) {
            return Ok(Some(Operand::computed(
                as_int(ty, value),
                Expr::Const(value),
                self.pointer_space(),
            )));
        }
        let function =
            || binary.symbols().named(name).into_iter().find(|symbol| symbol.is_function());
        let Some(symbol) = data_symbol(binary, name).or_else(function) else { return Ok(None) };
        let (ty, is_per_cpu) =
            binary.btf().and_then(|btf| btf.variable(name)).unwrap_or_else(|| {
                // BTF lacks the tick counter, and the linker makes its usual name, so DWARF does too.
                if !binary.is_user() && ["jiffies", "jiffies_64"].contains(&name) {
                    return (Type::integer(64, false), false);
                }
                let name = "variable without a type".into();
                let untyped = Kind::Opaque { name, size: Some(symbol.size) };
                (
                    if symbol.is_function() { Type::function() } else { untyped.into() },
                    is_per_cpu(binary, &symbol),
                )
            });
        Ok(Some(self.at_symbol(binary, &symbol, ty, is_per_cpu)))
    }

    fn enumerator(&self, enumeration: &Die, name: &str) -> Option<Operand> {
        let ty = enumeration.as_type();
        let Kind::Enum { values, .. } = ty.kind() else { return None };
        let value = values.iter().find(|(_, own)| *own == short_name(name))?.0;
        let ty = if enumeration.is_enum_class() { ty } else { as_int(ty, value) };
        Some(Operand::computed(ty, Expr::Const(value), self.pointer_space()))
    }

    fn global(&mut self, binary: &'static Binary, die: &Die) -> Operand {
        if let Some(symbol) = undescribed_thread_local(binary, die) {
            return self.at_symbol(binary, &symbol, die.type_of(), false);
        }
        let location = die
            .describe(None)
            .locate(&mut SiteFrame { lowerer: self, binary, position: None }, &die.type_of());
        Operand::new(die.type_of(), location, self.pointer_space()).variable_in_its_space(true)
    }

    fn at_symbol(
        &mut self,
        binary: &'static Binary,
        symbol: &Symbol,
        ty: Type,
        is_per_cpu: bool,
    ) -> Operand {
        let address = match symbol.kind {
            SymbolKind::ThreadLocal => {
                self.thread_local_address(binary, Expr::Const(symbol.address))
            }
            _ if is_per_cpu => self.per_cpu_address(binary, symbol.address),
            _ => self.variable_address(binary, symbol.address),
        };
        Operand::new(ty, Location::memory(self.pointer_space(), address), self.pointer_space())
            .variable_in_its_space(true)
    }
}

/// An enumerator's type. It is an `int` even where its enumeration is unsigned, but keeps its name.
fn as_int(enumeration: Type, value: u64) -> Type {
    match enumeration.kind() {
        Kind::Enum { name, size: ..=4, values, .. }
            if i32::try_from(value.cast_signed()).is_ok() =>
        {
            Kind::Enum { name: name.clone(), size: 4, signed: true, values: values.clone() }.into()
        }
        _ => enumeration,
    }
}

/// Whether a symbol lies among the kernel's per-CPU variables.
fn is_per_cpu(binary: &'static Binary, symbol: &Symbol) -> bool {
    let bound = |name| Some(binary.symbols().named(name).first()?.address);
    let bounds =
        (!binary.is_user()).then(|| Some(bound("__per_cpu_start")?..bound("__per_cpu_end")?));
    bounds.flatten().is_some_and(|bounds| bounds.contains(&symbol.address))
}

fn has_place(binary: &'static Binary, global: &Die) -> bool {
    global.has_location() || undescribed_thread_local(binary, global).is_some()
}

/// For arm64, compilers give a thread-local variable no location, so only its symbol has its offset.
fn undescribed_thread_local(binary: &'static Binary, global: &Die) -> Option<Symbol> {
    (!binary.arch().describes_thread_locals() && !global.has_location()).then_some(())?;
    let symbol = data_symbol(binary, global.linkage_name().or(global.name())?)?;
    let is_alike =
        Some(symbol.size) == global.type_of().size() && (global.is_external() || !symbol.is_global);
    (symbol.kind == SymbolKind::ThreadLocal && is_alike).then_some(symbol)
}

fn data_symbol(binary: &'static Binary, name: &str) -> Option<Symbol> {
    let mut symbols: Vec<_> =
        binary.symbols().named(name).into_iter().filter(|symbol| !symbol.is_function()).collect();
    symbols.dedup_by_key(|symbol| symbol.address);
    if let [symbol] = symbols[..] { Some(symbol) } else { None }
}
