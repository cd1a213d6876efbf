//! Which launches need 64-bit indices, and what it takes to find out.

use std::cell::Cell;
use std::ops::Range;

use smalti_ir::launch::Launch;
use smalti_opt::widen::Hazard;

const PLAIN: &str = include_str!("../../../../benchmarks/plain.py");
const MATMUL: &str =
    "a=*bf16, b=*bf16, c=*bf16, M=i32, N=i32, K=i32, a_row=i32, a_col=1, b_row=1, b_col=i32, BM=128, BN=128, BK=64";

/// A product of square matrices, which counts the allocations that it is asked for.
struct Square {
    size: u64,
    lookups: Cell<u32>,
}

impl Launch for Square {
    fn grid(&self) -> [u32; 3] {
        [(self.size / 128).pow(2) as u32, 1, 1]
    }

    fn argument(&self, _: usize) -> u64 {
        self.size
    }

    fn allocation(&self, _: usize) -> Option<Range<u64>> {
        self.lookups.set(self.lookups.get() + 1);
        Some(0..2 * self.size * self.size)
    }
}

#[test]
fn bounds_alone_clear_an_ordinary_matmul() {
    let func = smalti_front::compile_source(PLAIN, "matmul_kernel", MATMUL).unwrap();
    let hazard = Hazard::of(&func).unwrap();
    for (size, arises, lookups) in [(128, false, 0), (4096, false, 0), (16384, false, 0), (65536, true, 1)].repeat(2) {
        let launch = Square { size, lookups: Cell::new(0) };
        assert_eq!((hazard.arises(&launch), launch.lookups.get()), (arises, lookups), "{size}");
    }
}
