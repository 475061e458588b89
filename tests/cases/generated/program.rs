//! A random program whose every parameter, local and result is known.
//!
//! `main` calls each function twice, with the global `turn` false and then true, and with other
//! values each time. A function computes its locals, calls `mark`, and returns.

use std::rc::Rc;

use fastrand::Rng;

use super::types::{Record, Type, TypeFeatures, TypeMaker, Value, pick};

pub const TURNS: [usize; 2] = [0, 1];

/// How a language spells a program.
pub trait Language {
    fn file_name(&self) -> &'static str;
    fn types(&self) -> TypeFeatures;
    fn shapes(&self) -> &'static [Shape];
    fn source(&self, program: &Program) -> String;
    /// The point for a function's entry.
    fn entry(&self, function: &Function) -> String;

    fn most_results(&self) -> usize {
        1
    }

    /// The name under which bprobe shows one of several results.
    fn result_name(&self, position: usize) -> String {
        position.to_string()
    }
}

pub struct Program {
    pub records: Vec<Rc<Record>>,
    pub functions: Vec<Function>,
}

pub struct Function {
    /// `fn0007`, which is easy to find in the label of any of its probes.
    pub name: String,
    pub shape: Shape,
    pub parameters: Vec<Variable>,
    pub locals: Vec<Variable>,
    pub results: Vec<Variable>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// It is called through a pointer, so it keeps to the calling convention.
    Exported,
    /// The optimiser sees all its calls, and may change its signature.
    Private,
    Inlined,
    /// Its first parameter is a record, and the receiver where that can be passed by value.
    Method,
    /// The function of this name makes it. It captures its first local.
    Closure,
    /// It has the language's other convention: `ms_abi`, `extern "C"`, or a generic's dictionary.
    OtherConvention,
    /// It has work to do after its `return`, by `defer`.
    Deferring,
}

pub struct Variable {
    pub name: String,
    pub ty: Type,
    /// For each turn. A parameter's is the one that it is called with.
    pub values: [Value; 2],
    /// The variable that it is computed from before `mark`, and how. A parameter names itself.
    pub formula: Option<(String, Operation)>,
    pub usage: Usage,
    pub is_used_after_mark: bool,
}

/// What the code does with a variable decides where the compiler keeps it.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// A parameter that has no name, where the language allows that.
    Unnamed,
    Unused,
    ByValue,
    ByAddress,
}

/// Each means the same in all the languages, and never overflows.
#[derive(Clone, Copy)]
pub enum Operation {
    Xor,
    Divide,
    Remainder,
    Shift,
}

impl Operation {
    const ALL: [Self; 4] = [Self::Xor, Self::Divide, Self::Remainder, Self::Shift];

    fn apply(self, value: &Value) -> Value {
        let Value::Integer(number) = value else { unreachable!("only integers have formulas") };
        Value::Integer(match self {
            Self::Xor => number ^ 85,
            Self::Divide => number / 3,
            Self::Remainder => number % 7,
            Self::Shift => number >> 2,
        })
    }

    fn text(self) -> &'static str {
        match self {
            Self::Xor => "^ 85",
            Self::Divide => "/ 3",
            Self::Remainder => "% 7",
            Self::Shift => ">> 2",
        }
    }
}

impl Variable {
    fn new(rng: &mut Rng, name: String, ty: Type) -> Self {
        let usages = [Usage::Unused, Usage::ByValue, Usage::ByValue, Usage::ByAddress];
        Self {
            name,
            values: TURNS.map(|_| ty.value(rng)),
            ty,
            formula: None,
            usage: pick(rng, &usages),
            is_used_after_mark: rng.bool(),
        }
    }

    fn is_named_integer(&self) -> bool {
        matches!(self.ty, Type::Integer { .. }) && self.usage != Usage::Unnamed
    }

    pub fn value_at_mark(&self, turn: usize) -> Value {
        match &self.formula {
            Some((_, operation)) => operation.apply(&self.values[turn]),
            None => self.values[turn].clone(),
        }
    }

    pub fn formula_text(&self) -> Option<String> {
        self.formula.as_ref().map(|(from, operation)| format!("{from} {}", operation.text()))
    }
}

impl Program {
    pub fn new(language: &dyn Language, seed: u64, function_count: usize) -> Self {
        let (mut rng, features) = (Rng::with_seed(seed), language.types());
        let mut types = TypeMaker { features: &features, records: Vec::new() };
        let functions = (0..function_count)
            .map(|number| Function::new(language, &mut types, &mut rng, number))
            .collect();
        Self { records: types.records, functions }
    }
}

impl Function {
    fn new(language: &dyn Language, types: &mut TypeMaker, rng: &mut Rng, number: usize) -> Self {
        let shape = pick(rng, language.shapes());
        let mut parameters = Vec::new();
        for at in 0..rng.usize(1..11) {
            let is_receiver = at == 0 && shape == Shape::Method;
            let ty = if is_receiver { types.record(rng, 0) } else { types.any(rng) };
            let mut parameter = Variable::new(rng, format!("p{at}"), ty);
            if !is_receiver && rng.u8(..16) == 0 {
                parameter.usage = Usage::Unnamed;
            }
            parameters.push(parameter);
        }
        let mut independent = |rng: &mut Rng, prefix: &str, most: usize| {
            let variable = |at| {
                let ty = types.any(rng);
                Variable::new(rng, format!("{prefix}{at}"), ty)
            };
            let count = 1 + number % most;
            Vec::from_iter((0..count).map(variable))
        };
        let mut locals = independent(rng, "l", 3);
        let results = independent(rng, "r", language.most_results());
        // The locals are computed first, so they see the parameters as they were passed.
        for parameter in parameters.iter_mut().filter(|it| it.is_named_integer()) {
            let formula = Some((parameter.name.clone(), pick(rng, &Operation::ALL)));
            match rng.u8(..6) {
                0 => parameter.formula = formula,
                1 | 2 => {
                    let name = format!("l{}", locals.len());
                    let local = Variable::new(rng, name, parameter.ty.clone());
                    locals.push(Variable { formula, values: parameter.values.clone(), ..local });
                }
                _ => {}
            }
        }
        Self { name: format!("fn{number:04}"), shape, parameters, locals, results }
    }

    /// The statement that the line probe is on. It differs between functions, so none are folded.
    pub fn mark(&self) -> String {
        format!("mark(1{});", &self.name[2..])
    }

    /// The local that a closure captures, and those that the function itself declares.
    pub fn split_locals(&self) -> (&[Variable], &[Variable]) {
        self.locals.split_at(usize::from(self.shape == Shape::Closure))
    }

    /// Its statements up to the `return`, one on each line.
    pub fn body(
        &self,
        declare: impl Fn(&Variable) -> String,
        usage: impl Fn(&Variable) -> String,
    ) -> String {
        let assign = |it: &Variable| Some(format!("{} = {};", it.name, it.formula_text()?));
        let uses = |is_after: bool| {
            let all = self.parameters.iter().chain(&self.locals);
            Vec::from_iter(all.filter(|it| it.is_used_after_mark == is_after).map(&usage))
        };
        let lines = [
            self.split_locals().1.iter().map(declare).collect(),
            self.parameters.iter().filter_map(assign).collect(),
            uses(false),
            vec![self.mark()],
            uses(true),
        ];
        lines.concat().join("\n")
    }
}

pub fn joined<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    spell: impl FnMut(T) -> String,
) -> String {
    Vec::from_iter(items.into_iter().map(spell)).join(separator)
}
