//! The functions that user space carries out. Each sends it a record of its arguments.

use probe_binary::debuginfo::location::Location;
use probe_binary::types::Type;
use probe_common::plan::{
    BinaryOp, BufferId, Context, Expr, Fold, Stmt, Table, UnaryOp, Update, Width,
};
use probe_common::record::{Field, Layout, Purpose, Shape, Slot, SourcePart};
use probe_common::script::{Action, Rendering};
use probe_common::site_info::SiteKind;
use probe_host::constants::constant;
use probe_host::error::{Error, Result, counted, with_article};
use probe_host::escape::harmless;
use probe_host::printf_format::conversions;

use super::{DEFAULT_MAX_CAT_BYTES, Handler, effort};
use crate::lang::ast::{self, ExprKind};
use crate::values::{Captured, Form, FrontEnd, Operand, Ty, Value, guarded};

/// How many arguments `join` shows.
const JOINED: u64 = 16;

impl Handler<'_> {
    /// `None` if this is no call of an action.
    pub(super) fn action(
        &mut self,
        name: &str,
        arguments: &[ast::Expr],
    ) -> Result<Option<Vec<Stmt>>> {
        if let Some(steps) = self.map_action(name, arguments)? {
            return Ok(Some(steps));
        }
        let (action, values) = match (name, arguments) {
            ("signal" | "signal_thread" | "system", _) if !self.program.options.allows_unsafe => {
                return Err(Error::request(format!("{name}() changes the system"))
                    .hint("if you trust the script, add --unsafe"));
            }
            ("signal" | "signal_thread", [signal]) => {
                return self.signal(signal, name == "signal_thread").map(|it| Some(vec![it]));
            }
            ("printf" | "errorf" | "warnf" | "cat" | "system", [format, rest @ ..]) => {
                let max_bytes =
                    self.program.script.config.max_cat_bytes.unwrap_or(DEFAULT_MAX_CAT_BYTES);
                let (format, values) = self.formatted(format, rest)?;
                let action = match name {
                    "printf" => Action::Print { format },
                    "cat" => Action::Cat { format, max_bytes },
                    "system" => Action::System { format },
                    _ => Action::Complain { format, is_error: name == "errorf" },
                };
                (action, values)
            }
            ("print", [value]) => {
                (Action::PrintValue, vec![(self.printed(value)?, value.mark.label())])
            }
            ("time", [] | [_]) => {
                let format = arguments
                    .first()
                    .map_or(Ok("%H:%M:%S\n".to_owned()), |format| self.format(format))?;
                let now = Value::Word(
                    Ty::rendered(Rendering::Time { format }),
                    Expr::Context(Context::Time),
                );
                (Action::Print { format: "%s".into() }, vec![(now, "time()".into())])
            }
            ("join", [list]) => return self.join(list, " ".into()).map(Some),
            ("join", [list, separator]) => {
                let separator = self.format(separator)?;
                return self.join(list, separator).map(Some);
            }
            ("exit", [] | [_]) => {
                let status = arguments.first().map_or(Ok(Expr::Const(0)), |status| {
                    self.integer(status).map(|(_, status)| status)
                })?;
                return self.exit(status).map(Some);
            }
            _ => return Ok(None),
        };
        self.emit(action, values).map(Some)
    }

    /// `signal` is a number, or a name such as `"SIGSTOP"` or `"stop"`.
    fn signal(&mut self, signal: &ast::Expr, to_thread: bool) -> Result<Stmt> {
        use SiteKind::{Begin, End, Interval, Iterator};
        if matches!(self.site.spot.kind, Begin | End | Interval | Iterator) {
            return Err(Error::request(
                "this probe runs in bprobe, which would get the signal itself",
            )
            .hint(r#"to signal another process, write system("kill -USR1 %d", PID)"#));
        }
        let number = match self.format(signal) {
            Ok(name) => {
                let name = format!("SIG{}", name.to_uppercase().trim_start_matches("SIG"));
                let number = constant(&name)
                    .ok_or_else(|| Error::request(format!("there is no signal {name}")));
                Expr::Const(number?.cast_unsigned())
            }
            Err(_) => self.integer(signal)?.1,
        };
        if number.as_const().is_some_and(|known| !(1..=64).contains(&known)) {
            return Err(signal.mark.blame(Error::request("a signal's number is 1 to 64")));
        }
        Ok(Stmt::Signal { number, to_thread })
    }

    /// The status also goes to a table, since a full buffer must not keep the run from ending.
    fn exit(&mut self, status: Expr) -> Result<Vec<Stmt>> {
        let mut body = Vec::new();
        let status = self.lowerer.builder.keep(status, &mut body);
        body.extend(
            self.emit(Action::Exit, vec![(Value::Word(Ty::U64, status.clone()), "exit()".into())])?,
        );
        let table = Table { max_cells: vec![0], ..Table::plain("exit", 0, 1, 1) };
        let table = self.lowerer.plan.table(table);
        self.lowerer.plan.plan_mut().exit_table = Some(table);
        let value = status.with_const(BinaryOp::And, 0xff).plus(1);
        let updates = vec![Update { cell: Expr::Const(0), fold: Fold::Max, value }];
        body.extend([Stmt::Accumulate { table, key: None, updates }, Stmt::Return]);
        Ok(body)
    }

    /// A value to print. A string in quotes keeps its escapes, which any other loses.
    fn printed(&mut self, expr: &ast::Expr) -> Result<Value> {
        if matches!(&expr.kind, ExprKind::String(_)) {
            let text = self.call_argument(expr)?.literal(&mut self.lowerer)?;
            if harmless(&text) != text {
                return Ok(Value::Word(Ty::rendered(Rendering::Verbatim { text }), Expr::Const(0)));
            }
        }
        self.value(expr)
    }

    fn formatted(
        &mut self,
        format: &ast::Expr,
        arguments: &[ast::Expr],
    ) -> Result<(String, Vec<(Value, String)>)> {
        let text = self.format(format)?;
        let letters = conversions(&text).map_err(|error| format.mark.blame(error.unmarked()))?;
        if letters.len() != arguments.len() {
            return Err(Error::request(format!(
                "the format takes {}, but gets {}",
                counted(letters.len() as u64, "value"),
                arguments.len()
            )));
        }
        let mut argument = |(letter, expr): (char, &ast::Expr)| {
            let value = if letter == 's' { self.printed(expr)? } else { self.value(expr)? };
            if let ('s', Value::Object(Operand { form: Form::Slice(_) | Form::Caller, .. })) =
                (letter, &value)
            {
                return Ok((value, expr.mark.label()));
            }
            if matches!((letter, &value), ('s', Value::Object(it)) if it.holds_library_type()) {
                return Ok((value, expr.mark.label()));
            }
            let ty = self.lowerer.type_of(&value)?;
            let value = match (letter, &ty) {
                ('s', Ty::Pointer(target, _)) if target.is_char() => {
                    Value::Object(self.lowerer.operand(value)?)
                }
                ('s', Ty::Int { .. } | Ty::Literal | Ty::Pointer(..)) => {
                    return Err(Error::request(format!(
                        "%s needs a string, and this is {}",
                        with_article(&ty)
                    ))
                    .hint("str() reads one from an address; %d prints a number"));
                }
                ('f', _) => {
                    let (bits, space) =
                        (self.lowerer.as_float(value, false)?, self.lowerer.pointer_space());
                    Value::Object(Operand::computed(Type::float(8), bits, space))
                }
                ('d' | 'i' | 'u', Ty::Shown(Shape::Source { part: SourcePart::Line, .. })) => value,
                ('r', Ty::Shown(Shape::Bytes { .. })) | ('s', _) => value,
                ('r', _) => {
                    return Err(Error::request(format!(
                        "%r needs a buffer, and this is {}",
                        with_article(&ty)
                    ))
                    .hint("wrap it in buf()"));
                }
                _ => {
                    self.lowerer.number(value).map(|(ty, number)| Value::Word(ty, number)).map_err(
                        |error| {
                            error.hint(format!(
                                "%{letter} prints an integer, %f a float, and %s the rest"
                            ))
                        },
                    )?
                }
            };
            Ok((value, expr.mark.label()))
        };
        let values = letters
            .into_iter()
            .zip(arguments)
            .map(|(letter, expr)| argument((letter, expr)).map_err(|error| expr.mark.blame(error)));
        Ok((text, values.collect::<Result<_>>()?))
    }

    fn join(&mut self, list: &ast::Expr, separator: String) -> Result<Vec<Stmt>> {
        let strings = self.strings_up_to_null(list)?;
        let usual = std::mem::replace(&mut self.lowerer.around.limits.max_array, JOINED as u32);
        let steps = self.emit(Action::Join { separator }, vec![(strings, list.mark.label())]);
        self.lowerer.around.limits.max_array = usual;
        steps
    }

    /// The strings of an `argv`.
    fn strings_up_to_null(&mut self, list: &ast::Expr) -> Result<Value> {
        let (ty, address) = match self.value(list)? {
            known @ Value::Object(Operand { form: Form::Slice(_), .. }) => return Ok(known),
            other => self.lowerer.number(other).map_err(|error| list.mark.blame(error))?,
        };
        let (space, mut steps) = (self.lowerer.address_space(&ty), Vec::new());
        let builder = &mut self.lowerer.builder;
        let (start, count) = (builder.local(), builder.local());
        steps.extend([
            Stmt::Set(start, address.unary(UnaryOp::NonNull)),
            Stmt::Set(count, Expr::Const(0)),
        ]);
        let next = Expr::load(
            space,
            Width::W64,
            Expr::Local(start)
                .binary(BinaryOp::Add, Expr::Local(count).with_const(BinaryOp::Mul, 8)),
        );
        let turn = vec![
            Stmt::when(next.is_zero(), vec![Stmt::Break]),
            Stmt::Set(count, Expr::Local(count).plus(1)),
        ];
        steps.push(Stmt::Loop {
            counter: builder.local(),
            count: Expr::Const(JOINED + 1),
            limit: JOINED as u32 + 1,
            is_elastic: false,
            body: turn,
        });
        let items = Operand::new(
            Type::char().pointer().array(None),
            Location::Memory(space, Expr::Local(start)),
            space,
        );
        Ok(Value::Object(items.in_form(Form::Slice(Expr::Local(count).after(steps)))))
    }

    pub(super) fn emit(
        &mut self,
        action: Action,
        values: Vec<(Value, String)>,
    ) -> Result<Vec<Stmt>> {
        let start = self.lowerer.builder.buffer(4);
        let (mut fields, mut body) = (Vec::new(), Vec::new());
        for (index, (value, what)) in values.into_iter().enumerate() {
            let Captured { slot, body: steps } =
                self.record_argument(value, start.buffer, &what)?;
            self.spend(effort::of_slot(&slot) + effort::of_statements(&steps))?;
            fields.push(Field { name: index.to_string(), slot });
            body.extend(steps);
        }
        let layout = self.lowerer.plan.layout(Layout { purpose: Purpose::Action(action), fields });
        let (tail, length) = self.lowerer.close_tail(start.buffer, false);
        body.splice(..0, tail);
        body.extend([
            start.poke(0, Width::W32, Expr::Const(layout.0.into())),
            Stmt::Emit { record: start.buffer, length },
        ]);
        Ok(body)
    }

    /// An absent argument doesn't stop the action: it is shown with its reason.
    fn record_argument(&mut self, value: Value, record: BufferId, what: &str) -> Result<Captured> {
        if let Value::Object(operand) = &value {
            return self.lowerer.capture(operand, record, what);
        }
        if let Value::Stored(Ty::Object(..), ..) = value
            && let Some(object) =
                self.lowerer.operand(value.clone()).ok().filter(Operand::holds_library_type)
        {
            return self.lowerer.capture(&object, record, what);
        }
        let value = self.lowerer.as_key(value)?;
        let ty = self.lowerer.type_of(&value)?;
        let (status, range) = (
            self.lowerer.builder.extend(record, 1, 1),
            self.lowerer.builder.extend(record, ty.size(), 8),
        );
        let mut steps = self.lowerer.store(value, &ty, range)?;
        if matches!(ty, Ty::Tuple(..)) {
            steps.insert(0, Stmt::Fill(range, Vec::new()));
        }
        let slot = ty
            .slot(range.offset, &mut |shape| self.program.current_shape(self.lowerer.plan, shape));
        Ok(Captured {
            slot: Slot { status: Some(status.offset), ..slot },
            body: vec![guarded(&mut self.lowerer.builder, what, steps, status)],
        })
    }
}
