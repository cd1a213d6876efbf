//! A launch to compile for, before there is a real one.

use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Func, Scalar};

/// A size at which no fast path is missed for being too small or too large.
const SIZE: u64 = 4096;

/// It has 1024 programs, its arrays lie far apart, and nothing divides by more than is promised.
pub fn sample_launch(func: &Func) -> PlainLaunch {
    let mut launch = PlainLaunch { grid: [1024, 1, 1], ..PlainLaunch::default() };
    for (index, (param, &value)) in func.params.iter().zip(&func[func.body].params).enumerate() {
        let (start, divisor, ty) = ((index as u64 + 1) << 40, u64::from(param.divisor), func.ty(value).elem);
        launch.arguments.push(match ty {
            Scalar::Ptr if divisor >= 16 => start,
            Scalar::Ptr => start + 8,
            _ if ty.is_float() => ty.from_f64(1.0),
            _ if divisor > 1 => ty.truncate(SIZE.max(divisor)),
            _ => ty.truncate(SIZE - 1),
        });
        launch.allocations.push((ty == Scalar::Ptr).then(|| start..start + (1 << 30)));
    }
    launch
}
