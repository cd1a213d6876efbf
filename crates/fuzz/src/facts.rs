//! Holds the axis facts against the values that a run really computes.

use smalti_ir::{Func, Scalar, Value};
use smalti_opt::facts::AxisFacts;

/// Describes the first fact about `value` that its elements contradict.
pub fn check(func: &Func, facts: &AxisFacts, value: Value, elements: &[u64]) -> Result<(), String> {
    let ty = func.ty(value);
    let wrong =
        |claim: String| Err(format!("{value}: {ty} {claim}, but it starts {:?}", &elements[..elements.len().min(48)]));
    if facts.is_non_negative(value) && ty.elem != Scalar::I1 && elements.iter().any(|&x| ty.elem.signed(x) < 0) {
        return wrong("is said not to be negative".into());
    }
    for axis in 0..ty.rank().max(1) {
        let size = ty.shape.get(axis).map_or(1, |&size| size as usize);
        let spacing = ty.shape.iter().skip(axis + 1).product::<u32>() as usize;
        let [contiguity, constancy] =
            [facts.contiguity(value, axis), facts.constancy(value, axis)].map(|run| run as usize);
        let (divisibility, stride) = (facts.divisibility(value, axis), facts.stride(value).unwrap_or(0));
        let holds_at = |at: usize| {
            let (x, position) = (elements[at], at / spacing % size);
            let step = || ty.elem.truncate(x.wrapping_sub(elements[at - spacing]));
            // The facts allow a run that is not aligned to wrap as an I32 does.
            let wrapped = |step: u64| divisibility < contiguity as u64 * u64::from(stride) && step as u32 == stride;
            let counts = if position % contiguity == 0 {
                x % divisibility == 0
            } else {
                step() == stride.into() || wrapped(step())
            };
            counts && (position % constancy == 0 || step() == 0)
        };
        let is_run = |run: usize| run.is_power_of_two() && size.is_multiple_of(run);
        let says_nothing = (contiguity, constancy, divisibility) == (1, 1, 1);
        let holds = says_nothing || is_run(contiguity) && is_run(constancy) && (0..elements.len()).all(holds_at);
        if !holds {
            return wrong(format!(
                "has contiguity {contiguity}, divisibility {divisibility} and constancy {constancy} on axis {axis}"
            ));
        }
    }
    Ok(())
}
