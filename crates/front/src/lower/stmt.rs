//! Statements.

use ruff_python_ast::{self as ast, Expr, Stmt};
use ruff_text_size::Ranged;
use smalti_ir::{Def, Op};

use super::{Exit, Lowering};
use crate::Diagnostic;
use crate::diagnostic::{Result, bail};
use crate::names::Module;
use crate::value::Val;

impl Lowering<'_> {
    pub(super) fn run(&mut self, body: &[Stmt]) -> Result<()> {
        self.run_then(body, false)
    }

    /// Runs the last statements of a function, after which it has returned on every path.
    pub(super) fn run_to_end(&mut self, body: &[Stmt]) -> Result<()> {
        self.run_then(body, true)
    }

    fn run_then(&mut self, body: &[Stmt], ends_function: bool) -> Result<()> {
        for (index, stmt) in body.iter().enumerate() {
            match self.frame.exit {
                Exit::No => self.at(stmt.range(), |this| this.execute(stmt))?,
                Exit::Yes(_) => break,
                Exit::If(..) => {
                    let rest = |this: &mut Self| this.run_then(&body[index..], ends_function);
                    return self.at(stmt.range(), |this| this.unless_returned(rest));
                }
            }
        }
        if ends_function {
            self.frame.exit = Exit::Yes(match &self.frame.exit {
                Exit::No => Val::Unbound("the function ended without a `return`"),
                Exit::Yes(value) | Exit::If(_, value) => value.clone(),
            });
        }
        Ok(())
    }

    fn execute(&mut self, stmt: &Stmt) -> Result<()> {
        let refuse = |what: &str| Diagnostic::unsupported(format_args!("{what} in a kernel"));
        match stmt {
            Stmt::Pass(_) => Ok(()),
            Stmt::Expr(statement) if statement.value.is_ellipsis_literal_expr() => Ok(()),
            Stmt::Expr(statement) => self.eval(&statement.value).map(|value| self.keep_promise(&value)),
            Stmt::Assign(assign) => {
                let value = self.eval(&assign.value)?;
                let value = self.settle(value)?;
                assign.targets.iter().try_for_each(|target| self.assign(target, value.clone()))
            }
            Stmt::AugAssign(assign) => {
                let value = self.eval_binary(assign.op, &assign.target, &assign.value)?;
                let value = self.settle(value)?;
                self.assign(&assign.target, value)
            }
            Stmt::AnnAssign(assign) => {
                let Some(value) = &assign.value else { return Ok(()) };
                let (annotation, mut value) = (self.eval(&assign.annotation)?, self.eval(value)?);
                if annotation != Val::Builtin(Module::Language.name("constexpr")) {
                    value = self.settle(value)?;
                }
                self.assign(&assign.target, value)
            }
            Stmt::Return(_) if self.frame.in_loop => {
                Err(Diagnostic::unsupported("`return` inside a run-time loop")
                    .help("shorten the loop, or mask its work"))
            }
            Stmt::Return(statement) => {
                let value = statement.value.as_deref().map_or(Ok(Val::None), |value| self.eval(value))?;
                self.frame.exit = Exit::Yes(self.settle(value)?);
                Ok(())
            }
            Stmt::If(statement) => self.run_if(&statement.test, &statement.body, &statement.elif_else_clauses),
            Stmt::For(ast::StmtFor { orelse, .. }) | Stmt::While(ast::StmtWhile { orelse, .. })
                if !orelse.is_empty() =>
            {
                Err(refuse("the `else` of a loop"))
            }
            Stmt::For(statement) => self.run_for(statement),
            Stmt::While(statement) => self.run_while(statement),
            Stmt::Assert(statement) => {
                let test = self.eval(&statement.test)?;
                let function = if self.frame.is_python { "static_assert" } else { "device_assert" };
                let message = statement.msg.as_deref().filter(|_| self.options.debug || self.frame.is_python);
                let message = message.map_or(Ok(Val::None), |message| self.eval(message))?;
                self.call_language(function, vec![test, message]).map(drop)
            }
            Stmt::Raise(_) => bail!("the kernel reaches a `raise`"),
            Stmt::Break(_) => Err(refuse("`break`").help("use a `while` loop with the condition in its test")),
            Stmt::Continue(_) => Err(refuse("`continue`").help("put the rest of the loop's body under an `if`")),
            Stmt::FunctionDef(_) => {
                Err(refuse("a nested function").help("check the indentation: define it outside, with @jit"))
            }
            Stmt::Import(_) | Stmt::ImportFrom(_) => Err(refuse("`import`").help("import it in the module")),
            Stmt::ClassDef(_) => Err(refuse("`class`")),
            Stmt::With(_) => Err(refuse("`with`")),
            Stmt::Try(_) => Err(refuse("`try`")),
            Stmt::Match(_) => Err(refuse("`match`")),
            Stmt::Delete(_) => Err(refuse("`del`")),
            Stmt::Global(_) | Stmt::Nonlocal(_) => Err(refuse("assigning to an outer variable")),
            _ => Err(refuse("this kind of statement")),
        }
    }

    /// What a variable holds once `value` is assigned to it.
    fn settle(&mut self, value: Val) -> Result<Val> {
        if self.frame.is_python { Ok(value) } else { self.decay(value) }
    }

    /// After `tl.multiple_of(x, n)` as a statement, `x` means the hint's result until the end of the region.
    fn keep_promise(&mut self, result: &Val) {
        let Val::Tile(promised) = result else { return };
        let mut value = promised.value;
        while let Def::Result(inst, _) = self.func.def(value)
            && matches!(self.func[inst].op, Op::MultipleOf(_) | Op::Contiguous(_))
        {
            value = self.func[inst].args[0];
            self.promises.push((value, promised.value));
        }
    }

    pub(super) fn assign(&mut self, target: &Expr, value: Val) -> Result<()> {
        match (target, &value) {
            (Expr::Name(name), _) => {
                self.frame.locals.insert(name.id.clone(), value);
                Ok(())
            }
            (Expr::Tuple(ast::ExprTuple { elts, .. }) | Expr::List(ast::ExprList { elts, .. }), _) => {
                match value.as_tuple() {
                    Some(items) if items.len() == elts.len() => {
                        elts.iter().zip(items).try_for_each(|(target, item)| self.assign(target, item.clone()))
                    }
                    _ => bail!("cannot unpack {} into {} names", value.kind(), elts.len()),
                }
            }
            (Expr::Attribute(field), _)
                if self.frame.is_python
                    && let Val::Record(record) = self.eval(&field.value)? =>
            {
                if self.frame.syntax.function()?.name.as_str() != "__init__" {
                    bail!("only `__init__` can set a field"; help "return a new instance");
                }
                let changed = self.record(record.class, record.with_field(&field.attr, value)?)?;
                self.assign(&field.value, changed)
            }
            _ => bail!("only names can be assigned to: tiles and tuples never change";
                help "build a new tile with tl.where, or write to memory with tl.store"),
        }
    }

    fn run_if<'s>(
        &mut self,
        mut test: &'s Expr,
        mut body: &'s [Stmt],
        mut rest: &'s [ast::ElifElseClause],
    ) -> Result<()> {
        loop {
            match self.eval(test)? {
                Val::Tile(condition) => {
                    let condition = self.at(test.range(), |this| this.condition(condition))?;
                    let otherwise = |this: &mut Self| match rest.split_first() {
                        Some((clause, rest)) if let Some(test) = &clause.test => {
                            this.at(clause.range(), |this| this.run_if(test, &clause.body, rest))
                        }
                        Some((clause, _)) => this.run(&clause.body),
                        None => Ok(()),
                    };
                    return self.branch(condition, |this| this.run(body), otherwise);
                }
                condition if self.truth(&condition)? => return self.run(body),
                _ => {}
            }
            let Some((clause, later)) = rest.split_first() else { return Ok(()) };
            let Some(next) = &clause.test else { return self.run(&clause.body) };
            (test, body, rest) = (next, &clause.body, later);
        }
    }
}
