//! Rewrites of the tile IR that pay only on a GPU.

mod late_scale;
pub mod roll;
mod skew;

use std::borrow::Cow;

use smalti_ir::Func;
use smalti_ir::launch::Oracle;
use smalti_opt::edit::remove_dead_code;

pub use self::skew::Turn;
use crate::options::Feature;
use crate::plan::tensor_core_dots;
use crate::{Options, Remark};

/// Also gives the dots of each loop that was skewed.
pub fn rewrite<'a>(
    func: &'a Func,
    options: &Options,
    oracle: &mut Oracle,
    remarks: &mut Vec<Remark>,
) -> (Cow<'a, Func>, Vec<Turn>) {
    if tensor_core_dots(func, options).len() < 2 {
        return (Cow::Borrowed(func), Vec::new());
    }
    let mut func = func.clone();
    if options.allows(Feature::LateScale) && options.fuse_multiply_add {
        late_scale::scale_after_maximum(&mut func, oracle);
    }
    let skews = options.allows(Feature::Skew) && options.allows(Feature::WarpSpecialization);
    let turns = if skews { skew::skew_loops(&mut func, options, remarks) } else { Vec::new() };
    remove_dead_code(&mut func);
    (Cow::Owned(func), turns)
}
