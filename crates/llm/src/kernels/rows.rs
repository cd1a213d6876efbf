//! Launches `rows.py`.

use smalti_kernels::{Call, DType, Program, Tensor, program};

use super::{BLOCK, Biased, Kernels, Scaled, warps_for};
use crate::Result;
use crate::inputs::Tensors;

static EMBED: Program = program!("rows.py", "embed");
static NORM: Program = program!("rows.py", "norm");
static SWIGLU: Program = program!("rows.py", "swiglu");
static GATHER: Program = program!("rows.py", "gather");
static MIX: Program = program!("rows.py", "mix");

/// A grid over pieces of the rows of `out`, its width, and that of a piece.
fn pieces(out: &Tensor) -> Result<(Call, u64, u64)> {
    let (rows, width) = (out.shape()[0], out.shape()[1]);
    let piece = width.next_power_of_two().clamp(BLOCK, 1024);
    Ok((Call::over([rows, width.div_ceil(piece), 1])?, width, piece))
}

fn operand<'a>(call: &'a mut Call, operand: &Scaled) -> &'a mut Call {
    call.tuple(2).array(&operand.values).array(&operand.scales)
}

impl Kernels<'_> {
    pub fn embed(
        &self,
        inputs: &Tensors,
        table: &Tensor,
        frequencies: &Tensor,
        magnitude: f64,
        residual: &Tensor,
        angles: &Tensor,
    ) -> Result<()> {
        let (mut call, width) = (Call::over([residual.shape()[0], 1, 1])?, table.shape()[1]);
        call.pointer(&inputs.tokens).pointer(&inputs.positions).array(table).pointer(frequencies);
        call.array(residual).array(angles).float(DType::FP32, magnitude).constants([width, frequencies.shape()[0]]);
        self.launch(&EMBED, call, warps_for(width))
    }

    pub fn norm(
        &self,
        residual: &Tensor,
        delta: Option<&Biased>,
        picks: Option<&Tensor>,
        weight: &Tensor,
        epsilon: f64,
        out: &Scaled,
    ) -> Result<()> {
        let (mut call, width) = (Call::over([out.values.shape()[0], 1, 1])?, residual.shape()[1]);
        call.array(residual).array(delta.map(|it| &it.values)).pointer(delta.and_then(|it| it.bias.as_ref()));
        operand(call.pointer(picks).pointer(weight), out).float(DType::FP32, epsilon);
        let is_padded = out.scales.is_some() || !self.tuning.is_cpu();
        call.constants([width, if is_padded { width.next_power_of_two().max(BLOCK) } else { width }]);
        self.launch(&NORM, call, warps_for(width))
    }

    pub fn swiglu(&self, [gates, values]: &[Biased; 2], out: &Scaled) -> Result<()> {
        let (mut call, width, piece) = pieces(&out.values)?;
        call.array(&gates.values).array(&values.values).pointer(&gates.bias).pointer(&values.bias);
        operand(&mut call, out).constants([width, piece]);
        self.launch(&SWIGLU, call, warps_for(piece))
    }

    pub fn gather(&self, x: &Tensor, sources: Option<&Tensor>, out: &Scaled) -> Result<()> {
        let (mut call, width, piece) = pieces(&out.values)?;
        operand(call.array(x).pointer(sources), out).constants([width, piece]);
        self.launch(&GATHER, call, warps_for(piece))
    }

    pub fn mix(&self, x: &Tensor, places: &Tensor, shares: &Tensor, chosen: u64, out: &Tensor) -> Result<()> {
        let (mut call, width, piece) = pieces(out)?;
        call.array(x).pointer(places).pointer(shares).array(out).constants([width, chosen, piece]);
        self.launch(&MIX, call, warps_for(piece))
    }
}
