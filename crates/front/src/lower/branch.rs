//! Run-time branches, and returns from inside them.
//!
//! A branch that returns on some paths yields a flag and the returned value. What follows it goes under a second
//! branch on that flag, so no code is ever duplicated.

use ruff_python_ast::Expr;
use smalti_ir::{Block, Builder, Inst, Op, Value};

use super::{Exit, Locals, Lowering};
use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::value::{Tile, Val};

/// An `If` whose results are still being added.
struct Fork {
    condition: Tile,
    inst: Inst,
    arms: [Block; 2],
    /// The instructions that make the results when the arms run unconditionally.
    selects: Block,
}

impl Lowering<'_> {
    pub(super) fn condition(&mut self, tile: Tile) -> Result<Tile> {
        let scalar = self.single(tile, "a condition")?;
        self.cast(scalar, DType::INT1)
    }

    /// A conditional expression.
    pub(super) fn choose(&mut self, condition: Tile, sides: [&Expr; 2]) -> Result<Val> {
        let condition = self.condition(condition)?;
        let fork = self.fork(condition);
        let mut side =
            |arm: usize| self.within(fork.arms[arm], |this| this.eval(sides[arm]).and_then(|v| this.decay(v)));
        let (a, b) = (side(0)?, side(1)?);
        let Some(merged) = self.merge(&fork, &a, &b)? else {
            bail!("the two sides must have one type, but are {} and {}", self.describe(&a), self.describe(&b));
        };
        self.close(fork);
        Ok(merged)
    }

    /// Runs `rest` on the paths that have not returned.
    pub(super) fn unless_returned(&mut self, rest: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Exit::If(returned, value) = std::mem::replace(&mut self.frame.exit, Exit::No) else { return rest(self) };
        let finish = |this: &mut Self| {
            this.frame.exit = Exit::Yes(value);
            Ok(())
        };
        self.branch(Tile { value: returned, dtype: DType::INT1 }, finish, rest)
    }

    pub(super) fn branch(
        &mut self,
        condition: Tile,
        then: impl FnOnce(&mut Self) -> Result<()>,
        otherwise: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.spend(self.frame.locals.len() / 8)?;
        let (fork, before) = (self.fork(condition), self.frame.locals.clone());
        self.within(fork.arms[0], then)?;
        let then_locals = std::mem::replace(&mut self.frame.locals, before.clone());
        let then_exit = std::mem::replace(&mut self.frame.exit, Exit::No);
        self.within(fork.arms[1], otherwise)?;
        let else_locals = std::mem::take(&mut self.frame.locals);
        let else_exit = std::mem::replace(&mut self.frame.exit, Exit::No);

        self.frame.locals = match (&then_exit, &else_exit) {
            (Exit::Yes(_), Exit::Yes(_)) => Locals::new(),
            (Exit::Yes(_), _) => self.export_locals(&fork, 1, &before, else_locals)?,
            (_, Exit::Yes(_)) => self.export_locals(&fork, 0, &before, then_locals)?,
            _ => self.merge_locals(&fork, &before, then_locals, else_locals)?,
        };
        self.frame.exit = self.merge_exits(&fork, [then_exit, else_exit])?;
        self.close(fork);
        Ok(())
    }

    fn fork(&mut self, condition: Tile) -> Fork {
        let [then, otherwise, selects] = [(); 3].map(|()| self.func.add_block());
        let inst = self.func.add_inst(Op::If, &[condition.value], &[then, otherwise], self.loc);
        Fork { condition, inst, arms: [then, otherwise], selects }
    }

    fn close(&mut self, fork: Fork) {
        if self.speculating {
            self.guard_assertions(&fork);
            for block in [fork.arms[0], fork.arms[1], fork.selects] {
                let insts = std::mem::take(&mut self.func[block].insts);
                self.func[self.block].insts.extend(insts);
            }
        } else if fork.arms.iter().any(|&arm| !self.func[arm].insts.is_empty() || !self.func[arm].yields.is_empty()) {
            self.func[self.block].insts.push(fork.inst);
        }
    }

    /// Makes the assertions in each arm hold whenever the other arm is the one that counts.
    fn guard_assertions(&mut self, fork: &Fork) {
        for (side, arm) in fork.arms.into_iter().enumerate() {
            for inst in std::mem::take(&mut self.func[arm].insts) {
                if let Op::Assert { .. } = self.func[inst].op {
                    let mut builder = Builder::new(&mut self.func, arm, self.loc);
                    let mut sides = [builder.func[inst].args[0]; 2];
                    let ty = builder.func.ty(sides[0]).clone();
                    let condition = builder.broadcast(fork.condition.value, &ty.shape);
                    sides[1 - side] = builder.constant(ty, 1);
                    self.func[inst].args[0] = builder.select(condition, sides[0], sides[1]);
                }
                self.func[arm].insts.push(inst);
            }
        }
    }

    /// One value that is `a` after the first arm and `b` after the second.
    fn join(&mut self, fork: &Fork, a: Value, b: Value) -> Value {
        if a == b {
            return a;
        }
        if self.speculating {
            let mut builder = self.builder();
            builder.block = fork.selects;
            return builder.select(fork.condition.value, a, b);
        }
        self.func[fork.arms[0]].yields.push(a);
        self.func[fork.arms[1]].yields.push(b);
        self.func.add_result(fork.inst, self.func.ty(a).clone())
    }

    /// Joins two values part by part, unless their types differ. Numbers that differ become run-time values.
    fn merge(&mut self, fork: &Fork, a: &Val, b: &Val) -> Result<Option<Val>> {
        if a.is_same(b) {
            return Ok(Some(a.clone()));
        }
        let a = self.within(fork.arms[0], |this| this.decay(a.clone()))?;
        let b = self.within(fork.arms[1], |this| this.decay(b.clone()))?;
        if !self.same_type(&a, &b) {
            return Ok(None);
        }
        let mut others = b.tiles().into_iter();
        Ok(Some(a.map_tiles(&mut |tile| {
            let other = others.next().unwrap_or(tile);
            Tile { value: self.join(fork, tile.value, other.value), ..tile }
        })))
    }

    /// Whether two values differ only in the contents of their run-time parts.
    pub(super) fn same_type(&self, a: &Val, b: &Val) -> bool {
        let mut others = b.tiles().into_iter();
        let same = |a: Tile, b: &Tile| a.dtype == b.dtype && self.func.ty(a.value) == self.func.ty(b.value);
        a.map_tiles(&mut |tile| others.next().filter(|other| same(tile, other)).unwrap_or(tile)).is_same(b)
    }

    /// Makes a value of one arm visible after the branch. On the other path it is never used, and is zero.
    fn export(&mut self, fork: &Fork, arm: usize, value: &Val) -> Result<Val> {
        self.spend(value.size().0)?;
        Ok(value.map_tiles(&mut |tile| {
            let ty = self.func.ty(tile.value).clone();
            let mut builder = self.builder();
            builder.block = fork.arms[1 - arm];
            let mut sides = [builder.constant(ty, 0); 2];
            sides[arm] = tile.value;
            Tile { value: self.join(fork, sides[0], sides[1]), ..tile }
        }))
    }

    fn export_locals(&mut self, fork: &Fork, arm: usize, before: &Locals, mut locals: Locals) -> Result<Locals> {
        for (name, value) in &mut locals {
            if !before.get(name).is_some_and(|old| old.is_same(value)) {
                *value = self.export(fork, arm, value)?;
            }
        }
        Ok(locals)
    }

    fn merge_locals(&mut self, fork: &Fork, before: &Locals, then: Locals, mut otherwise: Locals) -> Result<Locals> {
        const ONE_SIDED: Val = Val::Unbound("only one side of a run-time `if` assigns it");
        let mut merged = Locals::new();
        for (name, a) in then {
            let value = match (&a, otherwise.remove(&name).unwrap_or(ONE_SIDED)) {
                (Val::Unbound(_), _) => a,
                (_, b @ Val::Unbound(_)) => b,
                (_, b) => match self.merge(fork, &a, &b)? {
                    Some(value) => value,
                    None if matches!(before.get(&name), None | Some(Val::Unbound(_))) => {
                        Val::Unbound("the two sides of a run-time `if` give it different types")
                    }
                    None => bail!("`{name}` is {} on one side of this `if` and {} on the other",
                        self.describe(&a), self.describe(&b);
                        help "a variable must keep its type and shape through a run-time branch"),
                },
            };
            merged.insert(name, value);
        }
        merged.extend(otherwise.into_keys().map(|name| (name, ONE_SIDED)));
        Ok(merged)
    }

    fn merge_exits(&mut self, fork: &Fork, exits: [Exit; 2]) -> Result<Exit> {
        let values = exits.each_ref().map(|exit| match exit {
            Exit::No | Exit::Yes(Val::Unbound(_)) => None,
            Exit::Yes(value) | Exit::If(_, value) => Some(value),
        });
        let value = match values {
            [None, None] => Val::Unbound("the function ended without a `return`"),
            [Some(value), None] => self.export(fork, 0, value)?,
            [None, Some(value)] => self.export(fork, 1, value)?,
            [Some(a), Some(b)] => match self.merge(fork, a, b)? {
                Some(value) => value,
                None => {
                    bail!("the function returns {} on one path and {} on another", self.describe(a), self.describe(b);
                    help "every `return` that a run-time condition can reach must give one type and shape")
                }
            },
        };
        Ok(match exits {
            [Exit::No, Exit::No] => Exit::No,
            [Exit::Yes(_), Exit::Yes(_)] => Exit::Yes(value),
            [Exit::Yes(_), Exit::No] => Exit::If(fork.condition.value, value),
            _ => {
                let mut flag = |arm: usize| match exits[arm] {
                    Exit::If(flag, _) => Ok(flag),
                    ref exit => self
                        .within(fork.arms[arm], |this| Ok(this.tile(&Val::Bool(matches!(exit, Exit::Yes(_))))?.value)),
                };
                let (a, b) = (flag(0)?, flag(1)?);
                Exit::If(self.join(fork, a, b), value)
            }
        })
    }
}
