//! Loops, unrolled and at run time.
//!
//! Every variable that a run-time loop's text assigns is carried; those that turn out not to change are dropped
//! afterwards. A constant stays one unless the body is seen to change it, and only then is the body lowered again.

use ruff_python_ast::name::Name as Identifier;
use ruff_python_ast::{Expr, Stmt, StmtFor, StmtWhile};
use rustc_hash::FxHashMap;
use smalti_ir::{Block, Op, Type, Value, Values};

use super::arithmetic::promote_ints;
use super::{Exit, Locals, Lowering, scalar_of};
use crate::diagnostic::{Result, bail};
use crate::syntax::assigned_names;
use crate::value::{Range, Tile, Val};
use crate::{DType, Diagnostic, limits};

const LOOP_LOCAL: Val = Val::Unbound("it is bound only inside a run-time loop");

/// A run-time loop's body, and the variables that it carries with their first values.
struct Body {
    block: Block,
    carried: Vec<(Identifier, Val)>,
}

impl Lowering<'_> {
    pub(super) fn run_for(&mut self, statement: &StmtFor) -> Result<()> {
        let sequence = self.eval(&statement.iter)?;
        if let Val::Range(range) = &sequence
            && !(range.unrolled || self.frame.is_python && sequence.tiles().is_empty())
        {
            return self.count(statement, range);
        }
        for item in self.unroll(&sequence)? {
            let trip = |this: &mut Self| this.assign(&statement.target, item).and_then(|()| this.run(&statement.body));
            match self.frame.exit {
                Exit::No => trip(self)?,
                Exit::If(..) => self.unless_returned(trip)?,
                Exit::Yes(_) => break,
            }
        }
        Ok(())
    }

    /// The items of a compile-time sequence.
    pub fn unroll(&mut self, sequence: &Val) -> Result<Vec<Val>> {
        let range = match sequence {
            _ if let Some(items) = sequence.as_tuple() => return Ok(items.to_vec()),
            Val::Range(range) => range,
            _ => {
                bail!("cannot loop over {}", sequence.kind(); help "loop over `range`, `tl.range` or `tl.static_range`")
            }
        };
        let [start, end, step] = range.bounds.each_ref().map(|bound| bound.int("a bound of an unrolled loop"));
        let (start, end, step) = (start?, end?, step?);
        let trips = if (start < end) == (step > 0) { start.abs_diff(end).div_ceil(step.unsigned_abs()) } else { 0 };
        self.spend(trips.min(limits::STEPS as u128 + 1) as usize)?;
        Ok((0..trips as i128).map(|trip| Val::Int(start.wrapping_add(trip.wrapping_mul(step)))).collect())
    }

    fn count(&mut self, statement: &StmtFor, range: &Range) -> Result<()> {
        let Expr::Name(target) = &*statement.target else { bail!("the index of a range must be one name") };
        let mut bounds = Vec::new();
        for bound in &range.bounds {
            let tile = self.tile(bound)?;
            if !tile.dtype.is_int() {
                bail!("the bounds and step of a range must be integers, not {}", tile.dtype);
            }
            bounds.push(self.single(tile, "a bound of a range")?);
        }
        let dtype = bounds.iter().fold(DType::INT1, |dtype, bound| promote_ints(dtype, bound.dtype));
        let counter = if dtype.int_range().1 <= i32::MAX.into() { DType::INT32 } else { DType::INT64 };
        let bounds =
            bounds.into_iter().map(|bound| Ok(self.cast(bound, counter)?.value)).collect::<Result<Values>>()?;

        self.frame.locals.insert(target.id.clone(), LOOP_LOCAL);
        let body = self.loop_body(&statement.body, |this, block| {
            let value = this.func.add_block_param(block, Type::scalar(scalar_of(counter)?));
            let index = this.cast(Tile { value, dtype: counter }, dtype)?;
            this.assign(&statement.target, index.into())
        })?;
        self.close_loop(Op::For, bounds, &[body.block], body);
        Ok(())
    }

    pub(super) fn run_while(&mut self, statement: &StmtWhile) -> Result<()> {
        let body = self.loop_body(&statement.body, |_, _| Ok(()))?;
        let (test, outer) = (self.func.add_block(), self.frame.locals.clone());
        self.receive(test, &body.carried);
        let condition = self.within(test, |this| {
            let condition = this.eval(&statement.test)?;
            if !matches!(condition, Val::Tile(_)) && this.truth(&condition)? {
                bail!("this loop would never end: its condition is always true");
            }
            let condition = this.tile(&condition)?;
            this.condition(condition)
        })?;
        self.func[test].yields.push(condition.value);
        self.frame.locals = outer;
        self.close_loop(Op::While, Values::new(), &[test, body.block], body);
        Ok(())
    }

    /// Binds the carried variables to new parameters of `block`.
    fn receive(&mut self, block: Block, carried: &[(Identifier, Val)]) {
        for (name, first) in carried {
            let value = first.map_tiles(&mut |tile| Tile {
                value: self.func.add_block_param(block, self.func.ty(tile.value).clone()),
                ..tile
            });
            self.frame.locals.insert(name.clone(), value);
        }
    }

    /// Lowers `statements` into a new block, which `begin` may start. The variables are left as at the loop's entry.
    fn loop_body(&mut self, statements: &[Stmt], begin: impl Fn(&mut Self, Block) -> Result<()>) -> Result<Body> {
        let assigned: Vec<_> = assigned_names(statements).into_iter().map(Identifier::new).collect();
        loop {
            self.spend(self.frame.locals.len() / 8 + assigned.len())?;
            let (block, entry) = (self.func.add_block(), self.frame.locals.clone());
            let carried: Vec<_> = (assigned.iter())
                .filter_map(|name| Some((name.clone(), entry.get(name)?.clone())))
                .filter(|(_, first)| !matches!(first, Val::Unbound(_)))
                .collect();
            let in_loop = std::mem::replace(&mut self.frame.in_loop, true);
            self.within(block, |this| {
                begin(this, block)?;
                this.receive(block, &carried);
                this.run(statements)
            })?;
            self.frame.in_loop = in_loop;
            let end = std::mem::replace(&mut self.frame.locals, entry);
            if self.yield_carried(block, &carried, &end)? {
                for name in end.into_keys() {
                    self.frame.locals.entry(name).or_insert(LOOP_LOCAL);
                }
                return Ok(Body { block, carried });
            }
        }
    }

    /// Ends the body. If it shows that a variable must enter the loop differently, changes that and returns false.
    fn yield_carried(&mut self, block: Block, carried: &[(Identifier, Val)], end: &Locals) -> Result<bool> {
        let mut settled = true;
        for (name, first) in carried {
            let mut last = end.get(name).unwrap_or(&LOOP_LOCAL).clone();
            if !self.same_type(first, &last) {
                last = self.within(block, |this| this.decay(last))?;
            }
            if self.same_type(first, &last) {
                self.func[block].yields.extend(last.tiles().iter().map(|tile| tile.value));
                continue;
            }
            let revised = if matches!(last, Val::Unbound(_)) { last.clone() } else { self.decay(first.clone())? };
            if revised.is_same(first) {
                let (first, last) = (self.describe(first), self.describe(&last));
                let error =
                    Diagnostic::invalid(format!("`{name}` enters this loop as {first} but becomes {last} in it"));
                return Err(error.help("a variable must keep its type and shape; start it with tl.zeros or tl.full"));
            }
            self.frame.locals.insert(name.clone(), revised);
            settled = false;
        }
        Ok(settled)
    }

    /// Emits the loop, without the carried values that never change, and binds the variables to its results.
    fn close_loop(&mut self, op: Op, mut args: Values, regions: &[Block], body: Body) {
        let firsts: Vec<_> = body.carried.iter().flat_map(|(_, first)| first.tiles()).map(|tile| tile.value).collect();
        let yields = std::mem::take(&mut self.func[body.block].yields);
        let leading = self.func[body.block].params.len() - firsts.len();
        let changes: Vec<_> =
            yields.iter().zip(&self.func[body.block].params[leading..]).map(|(a, b)| a != b).collect();
        let changing = |values: &[Value]| -> Values {
            values.iter().zip(&changes).filter(|(_, changes)| **changes).map(|(value, _)| *value).collect()
        };
        self.func[body.block].yields = changing(&yields);
        for &region in regions {
            let params = self.func[region].params.clone();
            let (index, carried) = params.split_at(leading);
            let fixed = (0..firsts.len()).filter(|&slot| !changes[slot]).map(|slot| (carried[slot], firsts[slot]));
            self.substitute(region, &fixed.collect());
            self.func.set_params(region, index.iter().copied().chain(changing(carried)).collect());
        }
        args.extend(changing(&firsts));
        let inst = self.builder().inst(op, &args, regions, &[]);
        let mut changes = changes.iter();
        for (name, first) in body.carried {
            let value = first.map_tiles(&mut |tile| match changes.next() {
                Some(true) => Tile { value: self.func.add_result(inst, self.func.ty(tile.value).clone()), ..tile },
                _ => tile,
            });
            self.frame.locals.insert(name, value);
        }
    }

    fn substitute(&mut self, block: Block, replacements: &FxHashMap<Value, Value>) {
        if replacements.is_empty() {
            return;
        }
        let replace = |values: &mut Values| {
            values.iter_mut().for_each(|value| *value = replacements.get(value).copied().unwrap_or(*value));
        };
        replace(&mut self.func[block].yields);
        for inst in self.func.insts_within(block) {
            replace(&mut self.func[inst].args);
            for region in self.func[inst].regions.clone() {
                replace(&mut self.func[region].yields);
            }
        }
    }
}
