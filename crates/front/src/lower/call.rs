//! Calls: to builtins, to the host's helpers, and to jit functions, which are inlined.

use std::rc::Rc;

use ruff_python_ast::name::Name as Identifier;
use ruff_python_ast::{ExprCall, ParameterWithDefault, StmtFunctionDef};

use super::{Callee, Exit, Frame, Lowering};
use crate::diagnostic::{Result, bail};
use crate::names::Module;
use crate::syntax::Syntax;
use crate::value::Val;
use crate::{Constant, Diagnostic, Handle, builtins, limits, prelude};

/// Triton hands its compiler to a Python builtin under these names, to be passed on. Here they are dropped.
const COMPILER_PARAMETERS: [&str; 3] = ["_semantic", "_builder", "_generator"];

#[derive(Default)]
pub struct Args {
    pub positional: Vec<Val>,
    pub keywords: Vec<(Identifier, Val)>,
}

impl From<Vec<Val>> for Args {
    fn from(positional: Vec<Val>) -> Self {
        Self { positional, keywords: Vec::new() }
    }
}

impl Args {
    /// Matches the arguments to a builtin's parameters. All but the first `required` default to `None`.
    pub fn bind<const N: usize>(self, required: usize, names: [&str; N]) -> Result<[Val; N]> {
        let mut slots = self.arrange(&names, N)?;
        if let Some(missing) = slots[..required].iter().position(Option::is_none) {
            bail!("the argument `{}` is missing", names[missing]);
        }
        Ok(std::array::from_fn(|index| slots[index].take().unwrap_or(Val::None)))
    }

    /// Gathers the positional arguments from `start` on into one tuple, unless they already are one.
    pub fn gather_from(mut self, start: usize) -> Self {
        if !matches!(self.positional.get(start..), None | Some([] | [Val::Tuple(_) | Val::Record(_)])) {
            let rest = self.positional.split_off(start);
            self.positional.push(Val::Tuple(rest.into()));
        }
        self
    }

    pub(super) fn arrange(self, names: &[&str], positions: usize) -> Result<Vec<Option<Val>>> {
        let parameters = || format!("the parameters are ({})", names.join(", "));
        if self.positional.len() > positions {
            bail!("too many arguments: {} for {positions} parameters", self.positional.len(); help "{}", parameters());
        }
        let mut slots: Vec<_> = self.positional.into_iter().map(Some).collect();
        slots.resize(names.len(), None);
        for (keyword, value) in self.keywords {
            let Some(index) = names.iter().position(|&name| keyword == name) else {
                bail!("there is no parameter `{keyword}`"; help "{}", parameters());
            };
            if slots[index].replace(value).is_some() {
                bail!("the argument `{keyword}` is given twice");
            }
        }
        Ok(slots)
    }
}

/// A function's named parameters, in order.
pub fn parameters(def: &StmtFunctionDef) -> impl Iterator<Item = &ParameterWithDefault> {
    def.parameters.iter_non_variadic_params()
}

pub(super) fn for_host(value: &Val) -> Result<Constant> {
    value.to_constant().ok_or_else(|| {
        Diagnostic::invalid(format!("plain Python runs at compile time, so it cannot be given {}", value.kind()))
            .help("decorate the function with @jit, or use its counterpart in the language, such as tl.cdiv")
    })
}

impl Lowering<'_> {
    pub(super) fn eval_call(&mut self, call: &ExprCall) -> Result<Val> {
        let callee = self.eval(&call.func)?;
        let mut args = Args::from(self.eval_all(&call.arguments.args)?);
        for keyword in &call.arguments.keywords {
            let name = keyword.arg.as_ref().ok_or_else(|| Diagnostic::unsupported("`**` in a call"))?;
            if !(self.frame.is_python && COMPILER_PARAMETERS.contains(&name.as_str())) {
                args.keywords.push((name.id.clone(), self.eval(&keyword.value)?));
            }
        }
        self.call(&callee, args)
    }

    pub fn call(&mut self, callee: &Val, args: Args) -> Result<Val> {
        match callee {
            Val::Function(function) => self.inline(Callee::User(*function), args),
            Val::Method(receiver, name) => self.call_method(receiver, name, args),
            Val::Builtin(name) => match builtins::find(name) {
                Some(builtin) => builtin(self, args),
                None => self.inline(Callee::Prelude(name.clone()), args),
            },
            &Val::Object(object) => self.call_host(object, &args).or_else(|error| match self.host.class(object) {
                Some(layout) => self.construct(object, &layout, args),
                None if self.host.is_compilable(object) => {
                    self.enter(Callee::User(object), true, |this| this.run_function(args))
                }
                None => Err(error),
            }),
            _ => bail!("{} cannot be called", callee.kind()),
        }
    }

    fn call_host(&mut self, object: Handle, args: &Args) -> Result<Val> {
        let positional = args.positional.iter().map(for_host).collect::<Result<Vec<_>>>()?;
        let keywords = args.keywords.iter().map(|(name, value)| Ok((name.as_str(), for_host(value)?)));
        let keywords = keywords.collect::<Result<Vec<_>>>()?;
        let result = self.host.call(object, &positional, &keywords).map_err(Diagnostic::invalid)?;
        self.import(&result)
    }

    /// Runs an `__init__`, and gives what it has made of its first argument.
    pub(super) fn initialize(&mut self, function: Handle, args: Args) -> Result<Val> {
        self.enter(Callee::User(function), true, |this| {
            this.run_function(args)?;
            let receiver = parameters(this.frame.syntax.function()?).next();
            let instance = receiver.and_then(|receiver| this.frame.locals.get(&receiver.name().id)).cloned();
            instance.ok_or_else(|| Diagnostic::invalid("`__init__` must take `self`"))
        })
    }

    /// Calls `tl.<function>`.
    pub fn call_language(&mut self, function: &str, args: Vec<Val>) -> Result<Val> {
        self.call(&Val::Builtin(Module::Language.name(function)), args.into())
    }

    fn syntax_of(&mut self, callee: &Callee) -> Result<Rc<Syntax>> {
        if let Some(syntax) = self.parsed.get(callee) {
            return Ok(syntax.clone());
        }
        let source = match callee {
            Callee::User(function) => self.host.source(*function).map_err(Diagnostic::invalid)?,
            Callee::Prelude(name) => {
                prelude::source(name).ok_or_else(|| Diagnostic::unsupported(format_args!("`{name}`")))?
            }
        };
        let syntax = Rc::new(Syntax::parse(source).map_err(Diagnostic::leave_frame)?);
        self.parsed.insert(callee.clone(), syntax.clone());
        Ok(syntax)
    }

    fn inline(&mut self, callee: Callee, args: Args) -> Result<Val> {
        self.enter(callee, false, |this| this.run_function(args))
    }

    /// Runs `body` in a new frame for `callee`.
    fn enter(&mut self, callee: Callee, is_python: bool, body: impl FnOnce(&mut Self) -> Result<Val>) -> Result<Val> {
        if self.call_depth == limits::CALL_DEPTH {
            let error = Diagnostic::limit(format!("calls nest more than {} deep", limits::CALL_DEPTH));
            return Err(error.help("calls are inlined, so a recursion must end on a compile-time condition"));
        }
        let syntax = self.syntax_of(&callee)?;
        let mut file = self.frame.file;
        if matches!(callee, Callee::User(_)) {
            let files = &mut self.func.files;
            file = files.iter().position(|known| *known == syntax.source.file).unwrap_or_else(|| {
                files.push(syntax.source.file.clone());
                files.len() - 1
            }) as u32;
        }
        let frame = Frame { is_python, ..Frame::new(callee, syntax, file) };
        let caller = std::mem::replace(&mut self.frame, frame);
        self.call_depth += 1;
        let result = body(self);
        self.call_depth -= 1;
        self.frame = caller;
        result.map_err(Diagnostic::leave_frame)
    }

    /// Runs the current frame's function.
    pub fn run_function(&mut self, mut args: Args) -> Result<Val> {
        let syntax = self.frame.syntax.clone();
        let def = syntax.function()?;
        let names: Vec<_> = parameters(def).map(|parameter| parameter.name().as_str()).collect();
        let positions = names.len() - def.parameters.kwonlyargs.len();
        if def.parameters.kwarg.is_some() && !self.frame.is_python {
            return Err(Diagnostic::unsupported(format_args!("the `**` parameter of `{}`", def.name)));
        }
        if let Some(rest) = &def.parameters.vararg {
            let extra = self.tuple(args.positional.split_off(positions.min(args.positional.len())))?;
            self.frame.locals.insert(rest.name.id.clone(), extra);
        }
        self.spend(names.len())?;
        for (parameter, slot) in parameters(def).zip(args.arrange(&names, positions)?) {
            let name = parameter.name();
            let value = match (slot, &parameter.default, &self.frame.callee) {
                (Some(value), ..) => value,
                (None, None, _) if self.frame.is_python && COMPILER_PARAMETERS.contains(&name.as_str()) => Val::None,
                (None, None, _) => bail!("the argument `{name}` of `{}` is missing", def.name),
                (None, Some(default), Callee::Prelude(_)) => self.eval(default)?,
                (None, Some(_), &Callee::User(function)) => {
                    let default = self.host.default(function, name).map_err(Diagnostic::invalid)?;
                    self.import(&default)?
                }
            };
            self.frame.locals.insert(name.id.clone(), value);
        }
        self.run_to_end(&def.body)?;
        Ok(match std::mem::replace(&mut self.frame.exit, Exit::No) {
            Exit::Yes(Val::Unbound(_)) | Exit::No => Val::None,
            Exit::Yes(value) | Exit::If(_, value) => value,
        })
    }
}
