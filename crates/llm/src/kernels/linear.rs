//! Chooses between the library's GEMM and `linear.py`, and launches them.

use smalti_kernels::ops::Queue;
use smalti_kernels::{Call, DType, Gemm, Grouping, Program, Tensor, program};
use smalti_runtime::Options;

use super::{BLOCK, Groups, Kernels, Scaled, Tuning, launch, on_warps};
use crate::Result;
use crate::weights::Projection;

static LINEAR: Program = program!("linear.py", "linear");
static CONVERT: Program = program!("linear.py", "convert");

/// On a CPU, a tile of so few rows multiplies the weights as they are loaded, and a higher one turns them first.
const THIN: u64 = 8;
/// The floats of a thin tile's rows that stay in the first-level cache.
const THIN_ELEMENTS: u64 = 8192;

/// Writes one matrix of weights in the format of `place`.
pub fn convert(queue: &Queue, source: &Scaled, place: &Scaled) -> Result<()> {
    let (rows, columns, room) = (source.values.shape()[0], source.values.shape()[1], place.values.shape()[0]);
    let mut call = Call::over([columns.div_ceil(BLOCK), room.div_ceil(BLOCK), 1])?;
    // One variant serves all shapes where alignment gains little.
    let grain = if queue.target().chip()?.is_some() { 16 } else { 1 };
    for array in [source, place].into_iter().flat_map(|it| [Some(&it.values), it.scales.as_ref()]) {
        match array {
            Some(array) => {
                call.tuple(3).pointer(array).integer(DType::INT64, array.strides()[0] as i64, grain).constant(1)
            }
            None => call.pointer(None),
        };
    }
    call.size(rows, 1).size(columns, grain).size(room, 1);
    launch(queue, &CONVERT, call, on_warps(16))
}

/// The rows of a tile, where so many are expected to share a matrix.
pub fn tile_rows(tuning: &Tuning, rows: u64) -> u64 {
    match rows {
        _ if !tuning.is_cpu() && tuning.deterministic => 64,
        _ if !tuning.is_cpu() => {
            rows.next_power_of_two().clamp(16, if tuning.precision().is_some() { 64 } else { 128 })
        }
        _ if tuning.deterministic => 4,
        1 => 1,
        2..=4 => 4,
        // A high tile is a little faster, unless it is far from full.
        _ if rows.next_multiple_of(64) * 7 <= rows * 8 => 64,
        _ => THIN,
    }
}

impl Kernels<'_> {
    /// `out = x @ projection.T`, without the bias.
    pub fn project(&self, x: &Scaled, projection: &Projection, groups: Option<&Groups>, out: &Tensor) -> Result<()> {
        let (matrices, element) = (&projection.matrices, x.values.element());
        if self.tuning.is_cpu() || element == DType::FP32 || element != matrices.values.element() {
            return self.linear(x, projection, groups, out);
        }
        let w = if groups.is_some() { matrices.clone() } else { matrices.expert(0) };
        let mut gemm = Gemm::new(&x.values, &w.values, out);
        gemm.scales = x.scales.as_ref().zip(w.scales.as_ref()).map(Into::into);
        gemm.settings.split_k = !self.tuning.deterministic;
        if let Some(groups) = groups {
            (gemm.grouping, gemm.settings.alignment) = (Grouping::Contiguous(&groups.owners), groups.alignment);
        }
        Ok(gemm.enqueue(&self.queue)?)
    }

    fn linear(&self, x: &Scaled, projection: &Projection, groups: Option<&Groups>, out: &Tensor) -> Result<()> {
        let (w, rows, outputs, inputs) =
            (&projection.matrices, out.shape()[0], projection.outputs(), projection.inputs);
        let height = groups.map_or_else(|| tile_rows(&self.tuning, rows), |groups| groups.alignment);
        let (is_cpu, is_four_bits) = (self.tuning.is_cpu(), w.values.element() == DType::UINT8);
        let uses_tensor_cores = x.values.element() == DType::BF16;
        let width = if uses_tensor_cores {
            128
        } else if is_cpu && height <= THIN {
            32
        } else {
            64
        };
        let depth = match () {
            () if uses_tensor_cores || is_four_bits => BLOCK,
            () if is_cpu && height <= THIN => thin_depth(inputs, THIN_ELEMENTS / height.max(4)),
            () if is_cpu => 64,
            () => 32,
        };
        let tiles = [rows.div_ceil(height), outputs.div_ceil(width)];
        let mut call = Call::over([tiles[0], tiles[1], 1])?;
        call.array(&x.values).array(&x.scales).array(&w.values).array(&w.scales).array(out);
        call.pointer(groups.map(|groups| &groups.owners)).size(rows, 1).size(outputs, 16).size(inputs, 16);
        call.constants([height, width, depth]);
        let mut options = Options::default();
        if uses_tensor_cores && groups.is_none() && !self.tuning.deterministic {
            options.split = 1 << (self.tuning.processors / (tiles[0] * tiles[1])).clamp(1, 4).ilog2();
        }
        launch(&self.queue, &LINEAR, call, options)
    }
}

/// The fewest even steps of at most `longest`, in whole vectors.
fn thin_depth(inputs: u64, longest: u64) -> u64 {
    inputs.div_ceil(inputs.div_ceil(longest)).next_multiple_of(64)
}
