//! Rewrites and analyses of the tile IR that know no target.

mod accumulate;
pub mod edit;
pub mod facts;
mod induction;
mod interval;
pub mod poly;
mod simplify;
pub mod view;
pub mod widen;

use smalti_ir::Func;

/// Each round closes one more level of nested loops. Stopping early would only leave a value carried.
const MAX_ROUNDS: usize = 16;

/// Simplifies a valid function and puts it in the form that the back ends expect:
///
/// - Constants are folded, equal pure instructions are shared, and dead code is gone.
/// - Pure work other than dots lies outside the loops that it does not depend on.
/// - Branches on constants, and loops known to make no trip or one, are gone.
/// - Elementwise work comes before broadcasts, and a broadcast comes last in a chain of rearrangements.
/// - An integer or pointer that a `For` advances by an invariant amount is a function of the index.
/// - `acc + dot(a, b, 0)` is `dot(a, b, acc)`, unless the operands are FP8. No other float result changes.
///
/// Integer arithmetic keeps its wrapping, but for two places where it is read as exact: the bounds of
/// `range(x, x + c)`, and a product such as `BK * stride` that advances a pointer or a wider integer.
///
/// Handles into the function from before the call mean nothing after it.
pub fn optimize(func: &mut Func) {
    for round in 1..=MAX_ROUNDS {
        *func = simplify::simplify(func);
        edit::remove_dead_code(func);
        if round == MAX_ROUNDS || !(induction::close_carried_values(func) | accumulate::accumulate_in_dots(func)) {
            break;
        }
    }
}
