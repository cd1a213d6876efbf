//! Checks and launches `quantize.py`.

use smalti_runtime::{Options, Stream, Target};

use crate::{BLOCK, Call, DType, Error, Program, Result, Tensor, program};

static PROGRAM: Program = program!("quantize.py", "quantize");

/// The rows of a program, when each has its own scales.
const TOKENS: u64 = 16;

/// Rounds `x`, which is `[m, n]` or `[groups, m, n]`, to E4M3. A scale is its block's largest magnitude over 448.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quantize<'a> {
    pub x: &'a Tensor,
    pub values: &'a Tensor,
    /// float32, in any layout. A GEMM is fastest if a's have a stride of 1 along m, and a multiple of 4 along k.
    pub scales: &'a Tensor,
    /// Whether a scale covers 128 rows. Otherwise it covers one. It always covers 128 columns.
    pub per_block: bool,
    /// A row of `x` is gates and then as many values, and what is rounded is `silu(gate) * value`.
    pub swiglu: bool,
    /// Scales are rounded up to powers of two.
    pub power_of_two: bool,
    /// int32: the rows of each group that are read and written.
    pub counts: Option<&'a Tensor>,
}

impl<'a> Quantize<'a> {
    /// With scales for each row; the fields make it any other kind.
    pub fn new(x: &'a Tensor, values: &'a Tensor, scales: &'a Tensor) -> Self {
        Self { x, values, scales, per_block: false, swiglu: false, power_of_two: false, counts: None }
    }

    /// On a GPU it returns once the kernel is in `stream`.
    ///
    /// # Safety
    /// The tensors and the stream are the target's, and nothing else uses the outputs or writes the inputs until it
    /// has run.
    pub unsafe fn launch(&self, target: Target, stream: Stream) -> Result<()> {
        let [groups, m, n] = self.check()?;
        let rows = if self.per_block { BLOCK } else { TOKENS };
        let tiles = (groups * m.div_ceil(rows)).saturating_mul(n.div_ceil(BLOCK));
        if tiles == 0 {
            return Ok(());
        }
        let mut call = Call::over([tiles, 1, 1])?;
        for array in [self.x, self.values, self.scales] {
            call.matrices(Some(array));
        }
        call.pointer(self.counts);
        call.size(m, 1);
        call.size(n, 16);
        call.constant(rows).constant(self.per_block).constant(self.swiglu).constant(self.power_of_two);
        let mut options = Options::default();
        options.warps = if self.per_block { 8 } else { 4 };
        // SAFETY: the shapes agree, and the program bounds the counts that it loads.
        unsafe { PROGRAM.launch(&call, target, options, stream) }
    }

    /// Gives the sizes of the result.
    fn check(&self) -> Result<[u64; 3]> {
        let Self { x, values, scales, .. } = *self;
        let rank = x.shape.len().clamp(2, 3);
        x.expect_element("x", &[DType::BF16, DType::FP16, DType::FP32])?;
        x.expect_axes("x", &["groups", "m", "n"][3 - rank..])?;
        let [groups, m, width] = x.sizes();
        if self.swiglu && !width.is_multiple_of(2) {
            return Err(Error::Value(format!("x must have an even number of columns, not {width}")));
        }
        let n = if self.swiglu { width / 2 } else { width };
        let scale_rows = if self.per_block { m.div_ceil(BLOCK) } else { m };
        for (name, output, element, sizes) in [
            ("the values", values, DType::FP8E4NV, [groups, m, n]),
            ("the scales", scales, DType::FP32, [groups, scale_rows, n.div_ceil(BLOCK)]),
        ] {
            output.expect_element(name, &[element])?;
            output.expect_shape(name, rank, sizes)?;
            output.expect_writable(name)?;
        }
        self.counts.map_or(Ok(()), |counts| counts.expect_indices("masked_m", groups))?;
        Ok([groups, m, n])
    }
}
