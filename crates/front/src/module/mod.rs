//! Compiling from a module's text alone: a host that reads the top-level statements and runs no Python.

mod interface;

use std::rc::Rc;

use ruff_python_ast::{Expr, Stmt, StmtFunctionDef};
use ruff_text_size::{Ranged, TextRange};
use rustc_hash::FxHashMap;
use smalti_ir::Func;

pub use self::interface::{Parameter, parameters_of};
use crate::diagnostic::{Result, bail};
use crate::lower::{Lowering, parameters};
use crate::syntax::{Syntax, assigned_names};
use crate::{Argument, Constant, Diagnostic, Handle, Host, Options, Source, compile, limits, parse_signature};

/// Compiles the function `kernel` of a module's text, with no Python. [`parse_signature`] describes `signature`.
pub fn compile_source(source: &str, kernel: &str, signature: &str) -> Result<Func, Diagnostic> {
    compile_module("<source>", source, kernel, &parse_signature(signature)?)
}

/// Compiles the function `kernel` of the module `source`, which diagnostics call `file`. Arguments go by name, in any
/// order, and a parameter with a default may be left out.
///
/// The kernel sees the module's top-level imports, jit functions and assignments of constants.
pub fn compile_module(
    file: &str,
    source: &str,
    kernel: &str,
    arguments: &[(String, Argument)],
) -> Result<Func, Diagnostic> {
    compile_module_with(file, source, kernel, arguments, Options::default())
}

/// As [`compile_module`], with other options than the defaults.
pub fn compile_module_with(
    file: &str,
    source: &str,
    kernel: &str,
    arguments: &[(String, Argument)],
    options: Options,
) -> Result<Func, Diagnostic> {
    let (mut host, handle) = ModuleHost::open(file, source, kernel, options)?;
    let syntax = host.syntax.clone();
    let def = definition(&syntax, handle).map_err(Diagnostic::invalid)?;
    for (position, (name, _)) in arguments.iter().enumerate() {
        if !parameters(def).any(|parameter| parameter.name().as_str() == name) {
            bail!("`{kernel}` has no parameter `{name}`");
        } else if arguments[..position].iter().any(|(earlier, _)| earlier == name) {
            bail!("the argument `{name}` is given twice");
        }
    }
    let ordered = parameters(def).map(|parameter| {
        let name = parameter.name().as_str();
        match arguments.iter().find(|(given, _)| given == name) {
            Some((_, argument)) => Ok(argument.clone()),
            None => host.default(handle, name).map(Argument::Constant).map_err(Diagnostic::invalid),
        }
    });
    let ordered = ordered.collect::<Result<Vec<_>>>()?;
    compile(&mut host, handle, &ordered)
}

/// A function's handle is the index of its statement; an object's is an index into `paths`.
struct ModuleHost {
    syntax: Rc<Syntax>,
    /// The dotted names of imported things.
    paths: Vec<String>,
    /// The value of each assignment that has been evaluated, by the index of its statement.
    values: FxHashMap<usize, Constant>,
    depth: usize,
    options: Options,
}

/// The scope of an expression in the top-level statement `n` is the handle `BEFORE + n`: it sees only earlier ones.
const BEFORE: u32 = 1 << 31;

fn definition(syntax: &Syntax, function: Handle) -> Result<&StmtFunctionDef, String> {
    syntax.body.get(function.0 as usize).and_then(Stmt::as_function_def_stmt).ok_or("not a function".into())
}

fn is_jit(def: &StmtFunctionDef) -> bool {
    def.decorator_list.iter().any(|decorator| {
        match decorator.expression.as_call_expr().map_or(&decorator.expression, |call| &call.func) {
            Expr::Name(name) => name.id == "jit",
            Expr::Attribute(attribute) => attribute.attr.as_str() == "jit",
            _ => false,
        }
    })
}

impl ModuleHost {
    /// Parses the module, and finds the function `kernel` in it.
    fn open(file: &str, source: &str, kernel: &str, options: Options) -> Result<(Self, Handle)> {
        let syntax = Rc::new(Syntax::parse(Source { text: source.to_owned(), file: file.to_owned(), first_line: 1 })?);
        let is_kernel = |stmt: &Stmt| matches!(stmt, Stmt::FunctionDef(def) if def.name.as_str() == kernel);
        let Some(index) = syntax.body.iter().rposition(is_kernel) else {
            bail!("{file} defines no function `{kernel}`")
        };
        Ok((Self { syntax, paths: Vec::new(), values: FxHashMap::default(), depth: 0, options }, Handle(index as u32)))
    }

    fn imported(&mut self, path: &str) -> Constant {
        let (package, inner) = path.split_once('.').unwrap_or((path, ""));
        match (package, inner) {
            ("triton" | "smalti", "language") => Constant::Language(String::new()),
            ("triton" | "smalti", _) if let Some(path) = inner.strip_prefix("language.") => {
                Constant::Language(path.into())
            }
            ("math", "pi") => Constant::Float(std::f64::consts::PI),
            ("math", "e") => Constant::Float(std::f64::consts::E),
            ("math", "inf") => Constant::Float(f64::INFINITY),
            _ => {
                let index = self.paths.iter().position(|known| known == path).unwrap_or_else(|| {
                    self.paths.push(path.to_owned());
                    self.paths.len() - 1
                });
                Constant::Object(Handle(index as u32))
            }
        }
    }

    fn evaluate(&mut self, statement: usize, expr: &Expr) -> Result<Constant, String> {
        if self.depth == limits::CALL_DEPTH {
            return Err(format!("constants depend on one another more than {} deep", limits::CALL_DEPTH));
        }
        self.depth += 1;
        let syntax = self.syntax.clone();
        let value = Lowering::new(self, Handle(BEFORE + statement as u32), syntax, "").eval(expr);
        self.depth -= 1;
        let constant = value.map_err(|error| error.cause.clone())?.to_constant();
        constant.ok_or_else(|| format!("line {} does not give a constant", self.syntax.line_of(expr.range()).0))
    }

    /// What the top-level statement `index` binds `name` to, if it does.
    fn binding(&mut self, index: usize, name: &str) -> Result<Option<Constant>, String> {
        let syntax = self.syntax.clone();
        let is_name = |target: &Expr| matches!(target, Expr::Name(target) if target.id == name);
        let value = match &syntax.body[index] {
            Stmt::Import(import) => {
                return Ok(import.names.iter().rev().find_map(|alias| match &alias.asname {
                    Some(bound) => (bound.as_str() == name).then(|| self.imported(&alias.name)),
                    None => (alias.name.split('.').next() == Some(name)).then(|| self.imported(name)),
                }));
            }
            Stmt::ImportFrom(import) => {
                let alias =
                    import.names.iter().rfind(|alias| alias.asname.as_ref().unwrap_or(&alias.name).as_str() == name);
                let module = import.module.as_ref().map_or("", |module| module.as_str());
                return Ok(alias.map(|alias| self.imported(&format!("{module}.{}", alias.name))));
            }
            Stmt::FunctionDef(def) if def.name.as_str() != name => return Ok(None),
            Stmt::FunctionDef(def) if is_jit(def) => return Ok(Some(Constant::Function(Handle(index as u32)))),
            Stmt::FunctionDef(_) => return Ok(Some(self.imported(name))),
            Stmt::ClassDef(class) => return Ok((class.name.as_str() == name).then(|| self.imported(name))),
            Stmt::Assign(assign) if assign.targets.iter().any(is_name) => &assign.value,
            Stmt::AnnAssign(assign)
                if is_name(&assign.target)
                    && let Some(value) = &assign.value =>
            {
                value
            }
            other if assigned_names(std::slice::from_ref(other)).contains(&name) => return Err(needs_python(name)),
            _ => return Ok(None),
        };
        if !self.values.contains_key(&index) {
            let constant = self.evaluate(index, value)?;
            self.values.insert(index, constant);
        }
        Ok(self.values.get(&index).cloned())
    }
}

fn needs_python(name: &str) -> String {
    format!("`{name}` cannot be evaluated without Python; use a constant or a @jit function")
}

impl Host for ModuleHost {
    fn source(&mut self, function: Handle) -> Result<Source, String> {
        let def = definition(&self.syntax, function)?;
        let (first_line, start) = self.syntax.line_of(TextRange::empty(def.name.start()));
        let text = self.syntax.source.text[start..def.end().to_usize()].to_owned();
        Ok(Source { text, file: self.syntax.source.file.clone(), first_line })
    }

    fn global(&mut self, scope: Handle, name: &str) -> Result<Option<Constant>, String> {
        let visible = scope.0.checked_sub(BEFORE).map_or(self.syntax.body.len(), |statement| statement as usize);
        (0..visible).rev().find_map(|index| self.binding(index, name).transpose()).transpose()
    }

    fn default(&mut self, function: Handle, name: &str) -> Result<Constant, String> {
        let syntax = self.syntax.clone();
        let def = definition(&syntax, function)?;
        let default = parameters(def).find(|parameter| parameter.name().as_str() == name).and_then(|p| p.default());
        self.evaluate(
            function.0 as usize,
            default.ok_or(format!("the argument `{name}` of `{}` is missing", def.name))?,
        )
    }

    fn attribute(&mut self, object: Handle, name: &str) -> Result<Option<Constant>, String> {
        let path = self.paths.get(object.0 as usize).map(|path| format!("{path}.{name}"));
        Ok(path.map(|path| self.imported(&path)))
    }

    fn call(&mut self, object: Handle, args: &[Constant], keywords: &[(&str, Constant)]) -> Result<Constant, String> {
        let path = &self.paths[object.0 as usize];
        let helper = path.strip_prefix("triton.").or(path.strip_prefix("smalti."));
        let result = match (helper, args, keywords) {
            (Some("cdiv"), [Constant::Int(a), Constant::Int(b @ 1..)], []) => {
                a.checked_add(b - 1).map(|sum| sum.div_euclid(*b))
            }
            (Some("next_power_of_2"), [Constant::Int(n @ 1..)], []) => {
                n.unsigned_abs().next_power_of_two().try_into().ok()
            }
            _ => None,
        };
        result.map(Constant::Int).ok_or_else(|| needs_python(path))
    }

    fn operator(&mut self, name: &str, operands: &[Constant]) -> Result<Constant, String> {
        let path = operands.iter().find_map(|operand| match operand {
            Constant::Object(object) => Some(self.paths[object.0 as usize].as_str()),
            _ => None,
        });
        Err(needs_python(path.unwrap_or(name)))
    }

    fn options(&mut self) -> Options {
        self.options
    }

    fn print(&mut self, line: &str) {
        use std::io::Write;
        // A closed stream is no reason to fail a compilation.
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}
