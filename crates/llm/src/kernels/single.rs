//! Launches `single.py`.

use smalti_kernels::{Call, DType, Program, Tensor, program};

use super::Kernels;
use crate::Result;
use crate::weights::Projection;

static PROJECT: Program = program!("single.py", "project");

/// A longer input would not fit in a program's registers.
const LONGEST_INPUT: u64 = 32768;

/// What becomes of a product.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// It is stored, without the bias.
    Plain,
    /// Its two parts, with their biases, are a SwiGLU's gates and values.
    Gated,
    /// It is added to the output, with its bias.
    Added,
}

/// The weight of a norm, and its epsilon.
pub type Norm<'a> = (&'a Tensor, f64);

impl Kernels<'_> {
    /// Whether [`Kernels::project_single`] serves a step of so many rows.
    pub fn is_single(&self, rows: u64, projection: &Projection) -> bool {
        let (w, is_nvidia) = (&projection.matrices.values, self.tuning.architecture.is_some_and(|it| !it.is_amd()));
        let has_whole_pieces = (w.shape()[2] * w.element_bytes()).is_multiple_of(16);
        rows == 1 && is_nvidia && !self.tuning.deterministic && has_whole_pieces && projection.inputs <= LONGEST_INPUT
    }

    pub fn project_single(
        &self,
        x: &Tensor,
        norm: Option<Norm>,
        projection: &Projection,
        ending: Ending,
        out: &Tensor,
    ) -> Result<()> {
        let (w, inputs) = (projection.matrices.expert(0), projection.inputs);
        let parts = &projection.parts[..if ending == Ending::Gated { 2 } else { 1 }];
        let outputs = if ending == Ending::Gated { parts[0].rows } else { projection.outputs() };
        let pieces = w.values.shape()[1] * w.values.element_bytes() / 16;
        // A thread holds about 32 inputs and up to 128 weights. A multiprocessor then has registers for 16 warps, but
        // for 12 where a norm's gains wait beside weights of 8 bits or more.
        let warps = inputs.div_ceil(1024).next_power_of_two().min(if inputs <= 16384 { 8 } else { 16 });
        let (each, is_int4) = (pieces.div_ceil(32 * warps), w.values.element() == DType::UINT8);
        let held = each * parts.len() as u64 * if is_int4 { 32 } else { 16 / w.values.element_bytes() };
        let rows = 1 << (128 / held).clamp(1, 4).ilog2();
        let resident = if norm.is_some() && !is_int4 { 12 } else { 16 };
        let programs = self.tuning.processors * (resident / warps).max(1);
        let mut call = Call::over([outputs.div_ceil(rows).min(programs), 1, 1])?;
        call.pointer(x).pointer(norm.map(|(gain, _)| gain)).fixed_array(&w.values);
        match &w.scales {
            Some(scales) => call.fixed_array(scales),
            None => call.pointer(None),
        };
        call.tuple(parts.len()).constants(parts.iter().map(|part| part.start)).tuple(parts.len());
        for part in parts {
            call.pointer(part.bias.as_ref().filter(|_| ending != Ending::Plain));
        }
        call.pointer(out).float(DType::FP32, norm.map(|(_, epsilon)| epsilon)).constants([outputs, inputs, pieces]);
        call.constant(ending == Ending::Added).constants([warps, rows, 32 * each]);
        self.launch(&PROJECT, call, warps)
    }
}
