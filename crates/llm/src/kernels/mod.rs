//! The tile programs of a model, and the choice of their tiles.
//!
//! These launch on the arrays that the crate itself lays out, and so check no shapes.

mod attention;
mod experts;
mod linear;
mod rows;
mod sample;
mod single;

pub use attention::{Paged, run_length, splits};
pub use experts::{Groups, WIDEST_ALIGNMENT, grouped_rows};
pub use linear::convert;
pub use sample::Passes;
pub use single::Ending;
use smalti_kernels::ops::Queue;
use smalti_kernels::{Call, DType, Program, Tensor};
use smalti_runtime::{Architecture, Options};

use crate::Result;
use crate::plan::Sizes;

/// The columns, and for weights the rows, that share a scale of FP8.
pub const BLOCK: u64 = 128;

/// An array, with its scales if it has 8 bits or 4.
#[derive(Clone)]
pub struct Scaled {
    pub values: Tensor,
    pub scales: Option<Tensor>,
}

impl From<Tensor> for Scaled {
    fn from(values: Tensor) -> Self {
        Self { values, scales: None }
    }
}

impl Scaled {
    fn map(&self, view: impl Fn(&Tensor) -> Tensor) -> Self {
        Self { values: view(&self.values), scales: self.scales.as_ref().map(view) }
    }

    /// The first rows of an operand.
    pub fn top(&self, rows: u64) -> Self {
        self.map(|tensor| tensor.narrowed(0, 0, rows))
    }

    pub fn expert(&self, index: u64) -> Self {
        self.map(|tensor| tensor.at(0, index))
    }

    /// Of one matrix of weights. For FP8 they start with a block.
    pub fn weight_rows(&self, start: u64, count: u64) -> Self {
        let share = if self.values.element() == DType::FP8E4NV { BLOCK } else { 1 };
        let scales = self.scales.as_ref().map(|scales| scales.narrowed(0, start / share, count.div_ceil(share)));
        Self { values: self.values.narrowed(0, start, count), scales }
    }
}

/// A product's result, whose reader adds the bias.
pub struct Biased {
    pub values: Tensor,
    pub bias: Option<Tensor>,
}

/// What the choice of tiles depends on, beside the shapes.
#[derive(Clone, Copy)]
pub struct Tuning {
    /// `None` is a CPU.
    architecture: Option<Architecture>,
    processors: u64,
    /// Whether the order of each sum must not depend on the rows of a step.
    deterministic: bool,
    activations: DType,
}

impl Tuning {
    pub fn new(&Sizes { target, deterministic, activations, .. }: &Sizes) -> Result<Self> {
        let (architecture, processors) = (target.chip()?.map(|chip| chip.architecture), target.processors()?.into());
        Ok(Self { architecture, processors, deterministic, activations })
    }

    pub fn is_cpu(&self) -> bool {
        self.architecture.is_none()
    }

    /// What a dot is told.
    fn precision(&self) -> Option<&'static str> {
        (self.activations == DType::FP32).then_some("ieee")
    }
}

pub struct Kernels<'a> {
    queue: Queue<'a>,
    tuning: Tuning,
}

impl<'a> Kernels<'a> {
    pub fn new(queue: Queue<'a>, tuning: Tuning) -> Self {
        Self { queue, tuning }
    }

    fn launch(&self, program: &'static Program, call: Call, warps: u64) -> Result<()> {
        launch(&self.queue, program, call, on_warps(warps))
    }
}

fn on_warps(warps: u64) -> Options {
    let mut options = Options::default();
    options.warps = warps as u32;
    options
}

fn launch(queue: &Queue, program: &'static Program, call: Call, options: Options) -> Result<()> {
    // SAFETY: the layouts of the weights and the scratch give each array the shape that its programs reach.
    unsafe { queue.launch(program, call, options)? };
    Ok(())
}

/// The warps for a tile of so many elements, at about 8 for each thread.
fn warps_for(elements: u64) -> u64 {
    (elements / 256).next_power_of_two().clamp(1, 16)
}
