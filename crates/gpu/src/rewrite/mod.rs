//! Rewrites of the tile IR that pay only on a GPU.

mod late_scale;
mod operands;
mod prefetch;
pub mod roll;
mod skew;

use std::borrow::Cow;

use smalti_ir::Func;
use smalti_ir::launch::Oracle;
use smalti_opt::edit::remove_dead_code;
use smalti_simt::Architecture;

pub use self::operands::widen_foreign_operands;
pub use self::skew::Turn;
use crate::options::Feature;
use crate::plan::tensor_core_dots;
use crate::{Options, Remark};

pub struct Rewritten<'a> {
    pub func: Cow<'a, Func>,
    /// The dots of each loop that was skewed.
    pub skewed: Vec<Turn>,
    /// How many loads go a trip ahead.
    pub prefetched: usize,
}

pub fn rewrite<'a>(
    func: &'a Func,
    architecture: Architecture,
    options: &Options,
    oracle: &mut Oracle,
    remarks: &mut Vec<Remark>,
) -> Rewritten<'a> {
    let dots: Vec<_> = tensor_core_dots(func, architecture, options).into_iter().map(|(dot, _)| dot).collect();
    let mut done = Rewritten { func: Cow::Borrowed(func), skewed: Vec::new(), prefetched: 0 };
    if dots.len() >= 2 && options.allows(Feature::LateScale) && options.fuse_multiply_add {
        late_scale::scale_after_maximum(done.func.to_mut(), oracle);
    }
    if dots.len() >= 2 && options.allows(Feature::Skew) && options.allows(Feature::WarpSpecialization) {
        done.skewed = skew::skew_loops(done.func.to_mut(), options, remarks);
    }
    if !dots.is_empty() && architecture.is_amd() && options.allows(Feature::Prefetch) {
        done.prefetched = prefetch::prefetch_operands(done.func.to_mut(), &dots, oracle, remarks);
    }
    if let Cow::Owned(func) = &mut done.func {
        remove_dead_code(func);
    }
    done
}
