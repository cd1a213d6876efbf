//! Expressions.

use ruff_python_ast::{self as ast, Expr};
use ruff_text_size::Ranged;

use super::{Callee, Lowering, Operator, check_shape};
use crate::diagnostic::{Result, bail};
use crate::names::Module;
use crate::value::{Tile, Val};
use crate::{DType, Diagnostic, prelude};

impl Lowering<'_> {
    pub fn eval(&mut self, expr: &Expr) -> Result<Val> {
        self.at(expr.range(), |this| this.eval_here(expr))
    }

    fn eval_here(&mut self, expr: &Expr) -> Result<Val> {
        let refuse = |what: &str| Err(Diagnostic::unsupported(format_args!("{what} in a kernel")));
        match expr {
            Expr::Name(name) => self.lookup(&name.id),
            Expr::NoneLiteral(_) => Ok(Val::None),
            Expr::BooleanLiteral(literal) => Ok(Val::Bool(literal.value)),
            Expr::NumberLiteral(literal) => number(&literal.value),
            Expr::StringLiteral(literal) => Val::string(literal.value.to_str()),
            Expr::FString(string) => self.format(string),
            Expr::Tuple(ast::ExprTuple { elts, .. }) | Expr::List(ast::ExprList { elts, .. }) => {
                let items = self.eval_all(elts)?;
                self.tuple(items)
            }
            Expr::ListComp(comprehension) => self.comprehend(comprehension),
            Expr::Attribute(attribute) => {
                let owner = self.eval(&attribute.value)?;
                self.attribute(&owner, &attribute.attr)
            }
            Expr::Subscript(subscript) => {
                let (owner, index) = (self.eval(&subscript.value)?, self.eval(&subscript.slice)?);
                self.index(&owner, &index)
            }
            Expr::Slice(slice) => {
                Ok(Val::Slice([self.bound(&slice.lower)?, self.bound(&slice.upper)?, self.bound(&slice.step)?]))
            }
            Expr::Call(call) => self.eval_call(call),
            Expr::BinOp(binary) => self.eval_binary(binary.op, &binary.left, &binary.right),
            Expr::UnaryOp(unary) => {
                let operand = self.eval(&unary.operand)?;
                self.unary(unary.op, operand)
            }
            Expr::Compare(compare) => {
                let ([op], [right]) = (&*compare.ops, &*compare.comparators) else {
                    return refuse("a chained comparison").map_err(|error| error.help("write `(a < b) & (b < c)`"));
                };
                let (lhs, rhs) = (self.eval(&compare.left)?, self.eval(right)?);
                self.comparison(*op, &lhs, &rhs)
            }
            Expr::BoolOp(logic) => self.logic(logic),
            Expr::If(choice) => match self.eval(&choice.test)? {
                Val::Tile(condition) => self.choose(condition, [&choice.body, &choice.orelse]),
                condition if self.truth(&condition)? => self.eval(&choice.body),
                _ => self.eval(&choice.orelse),
            },
            Expr::Lambda(_) => refuse("a lambda").map_err(|error| error.help("define a @jit function")),
            Expr::Named(_) => refuse("the `:=` operator"),
            Expr::Dict(_) | Expr::DictComp(_) => refuse("a dictionary"),
            Expr::Set(_) | Expr::SetComp(_) => refuse("a set"),
            Expr::Generator(_) | Expr::Yield(_) | Expr::YieldFrom(_) => refuse("a generator"),
            Expr::EllipsisLiteral(_) => refuse("`...`"),
            _ => refuse("this kind of expression"),
        }
    }

    /// Evaluates a list of expressions, and spreads the starred ones.
    pub(super) fn eval_all(&mut self, exprs: &[Expr]) -> Result<Vec<Val>> {
        let mut values = Vec::with_capacity(exprs.len());
        for expr in exprs {
            match expr {
                Expr::Starred(starred) => match self.eval(&starred.value)? {
                    ref tuple if let Some(items) = tuple.as_tuple() => {
                        self.spend(items.len()).map(|()| values.extend_from_slice(items))?
                    }
                    other => bail!("`*` spreads a tuple, not {}", other.kind()),
                },
                _ => values.push(self.eval(expr)?),
            }
        }
        Ok(values)
    }

    fn lookup(&mut self, name: &ast::name::Name) -> Result<Val> {
        match self.frame.locals.get(name) {
            Some(Val::Unbound(reason)) => bail!("`{name}` has no value here: {reason}";
                help "give it a value of its final type and shape beforehand"),
            Some(Val::Tile(tile)) => {
                let promise = self.promises.iter().rfind(|(subject, _)| *subject == tile.value);
                return Ok(Tile { value: promise.map_or(tile.value, |&(_, promised)| promised), ..*tile }.into());
            }
            Some(value) => return Ok(value.clone()),
            None => {}
        }
        let global = match self.frame.callee {
            Callee::Prelude(ref caller) => prelude::global(caller, name),
            Callee::User(function) => {
                let constant = self.host.global(function, name).map_err(Diagnostic::invalid)?;
                constant.map(|constant| self.import(&constant)).transpose()?
            }
        };
        global
            .or_else(|| Module::Python.member(name))
            .ok_or_else(|| Diagnostic::invalid(format!("`{name}` is not defined")))
    }

    pub(super) fn eval_binary(&mut self, op: ast::Operator, lhs: &Expr, rhs: &Expr) -> Result<Val> {
        let op = match op {
            ast::Operator::Add => Operator::Add,
            ast::Operator::Sub => Operator::Sub,
            ast::Operator::Mult => Operator::Mul,
            ast::Operator::Div => Operator::Div,
            ast::Operator::FloorDiv => Operator::FloorDiv,
            ast::Operator::Mod => Operator::Mod,
            ast::Operator::Pow => Operator::Pow,
            ast::Operator::LShift => Operator::Shl,
            ast::Operator::RShift => Operator::Shr,
            ast::Operator::BitAnd => Operator::And,
            ast::Operator::BitOr => Operator::Or,
            ast::Operator::BitXor => Operator::Xor,
            ast::Operator::MatMult => return Err(Diagnostic::unsupported("the `@` operator").help("use tl.dot")),
        };
        let (lhs, rhs) = (self.eval(lhs)?, self.eval(rhs)?);
        self.operate(op, &lhs, &rhs)
    }

    fn unary(&mut self, op: ast::UnaryOp, operand: Val) -> Result<Val> {
        use ast::UnaryOp::*;
        match (op, &operand) {
            (Not, Val::Tile(tile)) => self.invert(boolean(*tile, "not")?).map(Val::Tile),
            (Not, _) => Ok(Val::Bool(!self.truth(&operand)?)),
            (UAdd, Val::Tile(_)) => Ok(operand),
            (USub, Val::Tile(tile)) => self.negate(*tile).map(Val::Tile),
            (Invert, Val::Tile(tile)) => self.invert(*tile).map(Val::Tile),
            (UAdd | USub, _) if operand.is_number() => {
                self.operate(Operator::Mul, &operand, &Val::Int(if op == USub { -1 } else { 1 }))
            }
            (Invert, _) if let Some(int) = operand.as_int() => Ok(Val::Int(!int)),
            _ => bail!("`{}` does not take {}", op.as_str(), operand.kind()),
        }
    }

    fn comparison(&mut self, op: ast::CmpOp, lhs: &Val, rhs: &Val) -> Result<Val> {
        let op = match op {
            ast::CmpOp::Is | ast::CmpOp::IsNot => return Ok(Val::Bool(lhs.is_same(rhs) == (op == ast::CmpOp::Is))),
            ast::CmpOp::In | ast::CmpOp::NotIn => {
                if let (Val::Str(part), Val::Str(text)) = (lhs, rhs) {
                    return Ok(Val::Bool(text.contains(&**part) == (op == ast::CmpOp::In)));
                }
                let Some(items) = rhs.as_tuple() else { bail!("`in` searches a tuple, not {}", rhs.kind()) };
                let found =
                    items.iter().try_fold(false, |found, item| Ok::<_, Diagnostic>(found || self.equal(lhs, item)?))?;
                return Ok(Val::Bool(found == (op == ast::CmpOp::In)));
            }
            ast::CmpOp::Eq => Operator::Eq,
            ast::CmpOp::NotEq => Operator::Ne,
            ast::CmpOp::Lt => Operator::Lt,
            ast::CmpOp::LtE => Operator::Le,
            ast::CmpOp::Gt => Operator::Gt,
            ast::CmpOp::GtE => Operator::Ge,
        };
        self.operate(op, lhs, rhs)
    }

    /// `and` and `or`, which stop early only at a compile-time operand.
    fn logic(&mut self, logic: &ast::ExprBoolOp) -> Result<Val> {
        let is_or = logic.op == ast::BoolOp::Or;
        let (mut combined, mut last) = (None, Val::None);
        for operand in &logic.values {
            last = self.eval(operand)?;
            match (&last, combined) {
                (Val::Tile(tile), None) => combined = Some(*tile),
                (Val::Tile(tile), Some(earlier)) => {
                    let word = logic.op.as_str();
                    let (a, b) = (boolean(earlier, word)?.into(), boolean(*tile, word)?.into());
                    combined = Some(self.arithmetic(if is_or { Operator::Or } else { Operator::And }, &a, &b)?);
                }
                _ if self.truth(&last)? == is_or => return Ok(last),
                _ => {}
            }
        }
        Ok(combined.map_or(last, Val::Tile))
    }

    fn bound(&mut self, bound: &Option<Box<Expr>>) -> Result<Option<i64>> {
        match bound.as_deref().map(|bound| self.eval(bound)).transpose()? {
            None | Some(Val::None) => Ok(None),
            Some(value) => Ok(Some(value.int("a slice's bound")?.clamp(i32::MIN.into(), i32::MAX.into()) as i64)),
        }
    }

    fn index(&mut self, owner: &Val, index: &Val) -> Result<Val> {
        match (owner, index) {
            (Val::Tile(tile), _) => self.add_axes(*tile, index.items()).map(Val::Tile),
            (Val::Tuple(items), Val::Slice(slice)) => self.tuple(slice_of(items, *slice)?),
            (Val::Tuple(items), _) => {
                let (index, length) = (index.int("a tuple's index")?, items.len() as i128);
                if !(-length..length).contains(&index) {
                    bail!("index {index} is out of range for a tuple of {length}");
                }
                Ok(items[index.rem_euclid(length) as usize].clone())
            }
            (Val::Record(record), _) if record.layout.is_tuple => self.index(&Val::Tuple(record.values.clone()), index),
            (Val::Record(_), _) => self.call_method(owner, "__getitem__", vec![index.clone()].into()),
            (Val::Object(_) | Val::Str(_), _) => self.ask_host("getitem", &[owner, index]),
            _ => bail!("{} cannot be indexed", owner.kind()),
        }
    }

    fn add_axes(&mut self, tile: Tile, indices: &[Val]) -> Result<Tile> {
        let mut shape = self.shape(tile);
        for (axis, index) in indices.iter().enumerate() {
            match index {
                Val::None => shape.insert(axis.min(shape.len()), 1),
                Val::Slice([None, None, None]) => {}
                _ => bail!("unsupported tensor index: a tile takes only `:` and `None`, not {}", index.kind();
                    help "to pick elements, load them through pointers, or reduce a tl.where"),
            }
        }
        self.reshape(tile, &check_shape(shape.into_iter().map(i128::from))?)
    }

    fn comprehend(&mut self, comprehension: &ast::ExprListComp) -> Result<Val> {
        let [generator] = &*comprehension.generators else {
            return Err(Diagnostic::unsupported("a comprehension with several `for`s"));
        };
        let (sequence, outer) = (self.eval(&generator.iter)?, self.frame.locals.clone());
        let mut results = Vec::new();
        'items: for item in self.unroll(&sequence)? {
            self.assign(&generator.target, item)?;
            for test in &generator.ifs {
                let test = self.eval(test)?;
                if !self.truth(&test)? {
                    continue 'items;
                }
            }
            results.push(self.eval(&comprehension.elt)?);
        }
        self.frame.locals = outer;
        self.tuple(results)
    }

    fn format(&mut self, string: &ast::ExprFString) -> Result<Val> {
        let mut text = String::new();
        for part in &string.value {
            let elements = match part {
                ast::FStringPart::FString(string) => &string.elements,
                ast::FStringPart::Literal(literal) => {
                    text.push_str(&literal.value);
                    continue;
                }
            };
            for element in elements {
                match element {
                    ast::InterpolatedStringElement::Literal(literal) => text.push_str(&literal.value),
                    ast::InterpolatedStringElement::Interpolation(field) => {
                        let value = self.eval(&field.expression)?;
                        text.push_str(&self.show(&value));
                        Val::string(&text)?;
                    }
                }
            }
        }
        Val::string(&text)
    }

    /// The value as a message or `static_print` shows it.
    pub fn show(&self, value: &Val) -> String {
        if value.tiles().is_empty() { value.to_string() } else { self.describe(value) }
    }
}

fn number(literal: &ast::Number) -> Result<Val> {
    match literal {
        ast::Number::Float(float) => Ok(Val::Float(*float)),
        ast::Number::Int(int) => (int.as_u64().map(i128::from).or_else(|| int.to_string().parse().ok()))
            .map(Val::Int)
            .ok_or_else(|| Diagnostic::limit("this integer literal is too large")),
        ast::Number::Complex { .. } => Err(Diagnostic::unsupported("a complex number")),
    }
}

fn boolean(tile: Tile, operator: &str) -> Result<Tile> {
    if tile.dtype != DType::INT1 {
        bail!("`{operator}` takes booleans, not {}", tile.dtype; help "compare with zero first");
    }
    Ok(tile)
}

fn slice_of(items: &[Val], [start, stop, step]: [Option<i64>; 3]) -> Result<Vec<Val>> {
    let (length, step) = (items.len() as i64, step.unwrap_or(1));
    if step == 0 {
        bail!("a slice's step must not be zero");
    }
    let (first, last) = if step > 0 { (0, length) } else { (length - 1, -1) };
    let place = |bound: i64| (if bound < 0 { bound + length } else { bound }).clamp(first.min(last), first.max(last));
    let (start, stop) = (start.map_or(first, place), stop.map_or(last, place));
    let indices =
        (0..).map(|count| start + count * step).take_while(|&at| if step > 0 { at < stop } else { at > stop });
    Ok(indices.map(|at| items[at as usize].clone()).collect())
}
