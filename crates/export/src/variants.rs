//! The variants of a kernel, from the one that assumes the most to the one that assumes nothing.

use std::ops::Range;

use smalti_ir::launch::{Assumptions, Guard, HostExpr, Launch, PlainLaunch};
use smalti_ir::{Func, Scalar};
use smalti_opt::widen::{Hazard, widen};
use smalti_runtime::{Error, Result};

pub struct Ladder<C> {
    /// All different, and the fastest first.
    pub codes: Vec<C>,
    /// A launch takes the first whose conditions it meets.
    pub(crate) rungs: Vec<Rung>,
    /// Why the launches that meet no rung's have no code.
    gap: Option<Error>,
}

pub struct Rung {
    pub conditions: Vec<Condition>,
    pub code: usize,
}

#[derive(Clone, PartialEq)]
pub enum Condition {
    Holds(Guard),
    /// The array of this argument has fewer bytes.
    Smaller(usize, u64),
}

pub trait Code {
    fn assumptions(&self) -> &Assumptions;

    /// Whether a launch of either does the same.
    fn is_same(&self, other: &Self) -> bool;
}

/// Which of the guards that hold for the sample a variant may rely on.
#[derive(Clone, Copy)]
enum Trust {
    All,
    /// Not those on the grid's shape.
    AnyGrid,
    /// Nor those on strides, sizes and addresses.
    AnyLayout,
    Nothing,
}

/// Whether the signature's divisors are relied on, whether indices have 64 bits, and what else is trusted.
const STEPS: [(bool, bool, Trust); 8] = [
    (true, false, Trust::All),
    (true, false, Trust::AnyGrid),
    (true, false, Trust::AnyLayout),
    (false, false, Trust::All),
    (false, false, Trust::AnyLayout),
    (false, false, Trust::Nothing),
    (true, true, Trust::AnyGrid),
    (false, true, Trust::Nothing),
];

pub fn ladder<C: Code>(
    func: Func,
    sample: &PlainLaunch,
    compile: impl Fn(&Func, &dyn Launch) -> Result<C>,
) -> Result<Ladder<C>> {
    let (hazard, mut ladder) = (Hazard::of(&func), Ladder { codes: Vec::new(), rungs: Vec::new(), gap: None });
    for (has_divisors, is_wide, trust) in STEPS.into_iter().filter(|&(_, is_wide, _)| !is_wide || hazard.is_some()) {
        let mut func = func.clone();
        let mut conditions = divisors(&mut func, has_divisors);
        if is_wide {
            widen(&mut func);
        } else {
            conditions
                .extend(hazard.iter().flat_map(Hazard::huge_sizes).map(|(at, size)| Condition::Smaller(at, size)));
        }
        smalti_opt::optimize(&mut func);
        smalti_ir::verify(&func).map_err(|error| Error::Internal(format!("invalid optimised IR: {error}")))?;
        match compile(&func, &Doubted { sample, trust }) {
            Ok(code) => ladder.add(conditions, code),
            Err(error) if ladder.codes.is_empty() => return Err(error),
            Err(error) => ladder.gap = Some(error),
        }
    }
    Ok(ladder)
}

/// The conditions under which the function's divisors hold. Unless they are `kept`, it forgets them.
fn divisors(func: &mut Func, kept: bool) -> Vec<Condition> {
    let mut conditions = Vec::new();
    for index in 0..func.params.len() {
        let (ty, divisor) = (func.ty(func[func.body].params[index]).elem, func.params[index].divisor);
        if kept && divisor > 1 && (ty.is_int() || ty == Scalar::Ptr) {
            conditions.push(Condition::Holds(Guard::MultipleOf(HostExpr::Argument(index, ty), divisor)));
        } else {
            func.params[index].divisor = 1;
        }
    }
    conditions
}

impl<C> Ladder<C> {
    fn add(&mut self, mut conditions: Vec<Condition>, code: C)
    where
        C: Code,
    {
        let relied_on = code.assumptions().0.iter().filter(|(_, answer)| *answer);
        conditions.extend(relied_on.map(|(guard, _)| Condition::Holds(guard.clone())));
        let implies = |more: &[Condition], fewer: &[Condition]| fewer.iter().all(|it| more.contains(it));
        if self.rungs.iter().any(|earlier| implies(&conditions, &earlier.conditions)) {
            return;
        }
        let number = self.codes.iter().position(|known| known.is_same(&code)).unwrap_or_else(|| {
            self.codes.push(code);
            self.codes.len() - 1
        });
        while self.rungs.pop_if(|last| last.code == number && implies(&last.conditions, &conditions)).is_some() {}
        self.rungs.push(Rung { conditions, code: number });
    }

    pub(crate) fn summary(&self) -> String {
        let count = format!("{} variant{}", self.codes.len(), if self.codes.len() == 1 { "" } else { "s" });
        match &self.gap {
            Some(why) if self.rungs.iter().all(|rung| !rung.conditions.is_empty()) => {
                format!("{count}; a launch that suits none gets SMALTI_NO_VARIANT, since for it {why}")
            }
            _ => format!("{count}, for any launch"),
        }
    }
}

struct Doubted<'a> {
    sample: &'a PlainLaunch,
    trust: Trust,
}

impl Launch for Doubted<'_> {
    fn grid(&self) -> [u32; 3] {
        self.sample.grid
    }

    fn argument(&self, index: usize) -> u64 {
        self.sample.argument(index)
    }

    fn allocation(&self, index: usize) -> Option<Range<u64>> {
        self.sample.allocation(index)
    }

    fn grants(&self, guard: &Guard) -> bool {
        let is_on_layout = match guard {
            Guard::MultipleOf(value, _) | Guard::Within(value, _) => reads_an_argument(value),
            Guard::Positive(_) | Guard::Disjoint(..) => return !matches!(self.trust, Trust::Nothing),
        };
        // A bound that only an enormous grid breaks says nothing of its shape.
        let is_loose = matches!(guard, Guard::Within(_, range) if range.start <= 1 && range.end >= 1 << 30);
        match self.trust {
            Trust::All => true,
            Trust::AnyGrid => is_on_layout || is_loose,
            Trust::AnyLayout => !is_on_layout && is_loose,
            Trust::Nothing => false,
        }
    }
}

fn reads_an_argument(value: &HostExpr) -> bool {
    match value {
        HostExpr::Argument(..) => true,
        HostExpr::Const(_) | HostExpr::NumPrograms(_) => false,
        HostExpr::Binary(_, _, operands) => operands.iter().any(reads_an_argument),
    }
}
