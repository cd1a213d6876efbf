//! Checks and launches `gemm.py`.

use std::sync::Arc;

use smalti_runtime::{Architecture, Options, Stream, Target, Variant};

use crate::config::{Config, Height, Problem, Scaling};
use crate::ops::Queue;
use crate::{BLOCK, Call, DType, Error, Program, Result, Tensor, program};

static PROGRAM: Program = program!("gemm.py", "gemm");

/// Which rows of a meet which matrix of b.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Grouping<'a> {
    /// a is `[m, k]`, b is `[n, k]` and d is `[m, n]`.
    Dense,
    /// b is `[groups, n, k]`, and this int32 `[m]` gives each row's group. Each aligned run of [`Settings::alignment`]
    /// rows belongs to the group of its first. Its rows with any other mark, such as -1, are left as they are.
    Contiguous(&'a Tensor),
    /// All arrays have a first axis of groups, and the int32 `counts` give the rows of each that are computed. They
    /// are read only on the device; `expected` is a guess at their mean.
    Masked { counts: &'a Tensor, expected: u64 },
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The most multiprocessors to use.
    pub multiprocessors: Option<u32>,
    /// Whether a kernel may set itself up while the one before it finishes.
    pub dependent_launch: bool,
    /// Whether several blocks may each sum a part of K. Without that, a row of d has the same bits whatever M is.
    pub split_k: bool,
    /// Of the groups of the contiguous form, in rows: a multiple of 64.
    pub alignment: u64,
    /// Whether the code is made for this N, and for this K, alone. It never is for M.
    pub constant_n: bool,
    pub constant_k: bool,
    /// One of [`Gemm::configs`], in place of the cost model's choice.
    pub config: Option<Config>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            multiprocessors: None,
            dependent_launch: true,
            split_k: true,
            alignment: 128,
            constant_n: true,
            constant_k: true,
            config: None,
        }
    }
}

/// `d = a @ b.T`, summed in float32. d is bf16 or float32.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gemm<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub d: &'a Tensor,
    /// With float32 scales for a and b, those are E4M3; otherwise they are bf16.
    pub scales: Option<[&'a Tensor; 2]>,
    /// The rows of b that share a scale: 128 or 1. In a it is 1, and in both a scale covers 128 columns.
    pub scale_rows: u64,
    /// Added to the product. It may be d itself.
    pub c: Option<&'a Tensor>,
    pub grouping: Grouping<'a>,
    pub settings: Settings,
}

impl<'a> Gemm<'a> {
    /// A dense bf16 product; the fields make it any other.
    pub fn new(a: &'a Tensor, b: &'a Tensor, d: &'a Tensor) -> Self {
        let settings = Settings::default();
        Self { a, b, d, scales: None, scale_rows: BLOCK, c: None, grouping: Grouping::Dense, settings }
    }

    /// On a GPU it returns once the kernel is in `stream`.
    ///
    /// # Safety
    /// The tensors and the stream are the target's, and nothing else uses d or writes the others until it has run.
    pub unsafe fn launch(&self, target: Target, stream: Stream) -> Result<()> {
        self.check()?;
        if self.d.shape.contains(&0) || self.b.sizes()[0] == 0 {
            return Ok(());
        }
        let (call, options) = self.call(target)?;
        // SAFETY: the shapes agree, and the program bounds the counts and the groups that it loads.
        unsafe { PROGRAM.launch(&call, target, options, stream) }
    }

    /// As [`Gemm::launch`], into a queue that may be recording. It is always a dependent launch.
    #[doc(hidden)]
    pub fn enqueue(&self, queue: &Queue) -> Result<()> {
        self.check()?;
        let (call, options) = self.call(queue.target())?;
        // SAFETY: the shapes agree, and the program bounds the counts and the groups that it loads.
        unsafe { queue.launch(&PROGRAM, call, options) }
    }

    /// The code that a launch would run.
    #[doc(hidden)]
    pub fn compile(&self, target: Target) -> Result<Arc<Variant>> {
        self.check()?;
        let (call, options) = self.call(target)?;
        PROGRAM.variant(&call, target, options)
    }

    /// The configuration that the cost model picks, and then all others that could run, the most promising first.
    pub fn configs(&self, target: Target) -> Result<Vec<Config>> {
        self.check()?;
        let (problem, height) = (self.problem(target)?, self.height());
        if !is_gpu(target) {
            return Ok(vec![Config::for_host(&problem)]);
        }
        let pick = problem.choose(height);
        Ok([pick].into_iter().chain(problem.ranked(height).into_iter().filter(|&other| other != pick)).collect())
    }

    fn check(&self) -> Result<()> {
        let Self { a, b, d, scale_rows, .. } = *self;
        let (a_name, b_name, d_name) = ("a (lhs)", "b (rhs)", "d (out)");
        let (a_rank, b_rank) = match self.grouping {
            Grouping::Dense => (2, 2),
            Grouping::Contiguous(_) => (2, 3),
            Grouping::Masked { .. } => (3, 3),
        };
        let operand = if self.scales.is_some() { DType::FP8E4NV } else { DType::BF16 };
        a.expect_element(a_name, &[operand])?;
        b.expect_element(b_name, &[operand])?;
        d.expect_element(d_name, &[DType::BF16, DType::FP32])?;
        a.expect_axes(a_name, &["groups", "m", "k"][3 - a_rank..])?;
        b.expect_axes(b_name, &["groups", "n", "k"][3 - b_rank..])?;
        let ([batches, m, k], n) = (a.sizes(), b.sizes()[1]);
        let groups = if a_rank == 3 { batches } else { b.sizes()[0] };
        b.expect_shape(b_name, b_rank, [groups, n, k])?;
        d.expect_shape(d_name, a_rank, [groups, m, n])?;
        a.expect_contiguous_rows(a_name, true)?;
        b.expect_contiguous_rows(b_name, true)?;
        d.expect_contiguous_rows(d_name, false)?;
        d.expect_writable(d_name)?;
        if let Some([of_a, of_b]) = self.scales {
            if ![1, BLOCK].contains(&scale_rows) {
                return Err(Error::Value(format!("a scale of b must cover 1 or 128 rows, not {scale_rows}")));
            }
            for (name, scales, rank, rows) in [
                ("the scales of a (lhs)", of_a, a_rank, m),
                ("the scales of b (rhs)", of_b, b_rank, n.div_ceil(scale_rows)),
            ] {
                scales.expect_element(name, &[DType::FP32])?;
                scales.expect_shape(name, rank, [groups, rows, k.div_ceil(BLOCK)])?;
            }
        }
        if let Some(c) = self.c {
            c.expect_element("c", &[d.element])?;
            c.expect_shape("c", a_rank, [groups, m, n])?;
        }
        let alignment = self.settings.alignment;
        match self.grouping {
            Grouping::Dense => Ok(()),
            Grouping::Contiguous(_) if alignment == 0 || !alignment.is_multiple_of(64) => {
                Err(Error::Value(format!("the groups' alignment must be a positive multiple of 64, not {alignment}")))
            }
            Grouping::Contiguous(owners) => owners.expect_indices("grouped_layout (m_indices)", m),
            Grouping::Masked { counts, .. } => counts.expect_indices("masked_m", groups),
        }
    }

    fn height(&self) -> Height {
        let capacity = self.a.sizes()[1];
        match self.grouping {
            Grouping::Masked { expected, .. } => Height { capacity, expected: expected.max(1).min(capacity) },
            _ => Height { capacity, expected: capacity },
        }
    }

    fn problem(&self, target: Target) -> Result<Problem> {
        let chip = target.chip()?;
        let present = chip.as_ref().map_or(u32::MAX, |chip| chip.multiprocessors);
        let is_hopper = chip.is_some_and(|chip| chip.architecture == Architecture::Sm90);
        let allowed = self.settings.multiprocessors.filter(|_| is_gpu(target)).unwrap_or(present).min(present).max(1);
        let [_, n, k] = self.b.sizes();
        let (scaling, has_fast_operands) = match self.scales {
            None => (Scaling::None, true),
            Some(_) => (
                if self.scale_rows == 1 { Scaling::Rows } else { Scaling::Blocks },
                self.a.has_aligned_rows() && self.b.has_aligned_rows(),
            ),
        };
        let has_plain_output = self.d.element == DType::BF16 && self.d.has_aligned_rows() && self.c.is_none();
        Ok(Problem {
            n,
            k: self.settings.constant_k.then_some(k),
            batches: self.a.sizes()[0],
            is_masked: matches!(self.grouping, Grouping::Masked { .. }),
            alignment: matches!(self.grouping, Grouping::Contiguous(_)).then_some(self.settings.alignment),
            scaling,
            is_regular: is_hopper && has_fast_operands && has_plain_output,
            multiprocessors: allowed.into(),
            may_split: self.settings.split_k && allowed == present,
        })
    }

    fn call(&self, target: Target) -> Result<(Call, Options)> {
        let (problem, height) = (self.problem(target)?, self.height());
        let config = match self.settings.config {
            Some(config) if self.configs(target)?.contains(&config) => config,
            Some(config) => return Err(Error::Value(format!("the configuration {config} does not suit this GEMM"))),
            None if is_gpu(target) => problem.choose(height),
            None => Config::for_host(&problem),
        };
        let [groups, n, k] = self.b.sizes();
        let tiles = config.tiles(height.capacity, n).saturating_mul(problem.batches);
        Call::expect_few_tiles(tiles)?;
        // Left to itself, the compiler would use the whole chip, put two small tiles on a multiprocessor, and give no
        // block a second tile whose length is loaded.
        let is_whole_chip =
            target.chip()?.is_none_or(|chip| u64::from(chip.multiprocessors) == problem.multiprocessors);
        let is_plain =
            matches!(self.grouping, Grouping::Dense) && is_whole_chip && (config.rows > 64 || config.split > 1);
        let mut call = Call::over([if is_plain { tiles } else { tiles.min(config.slots(&problem)) }, 1, 1])?;
        let [of_a, of_b] = self.scales.map_or([None; 2], |scales| scales.map(Some));
        for array in [Some(self.a), Some(self.b), of_a, of_b, self.c, Some(self.d)] {
            call.matrices(array);
        }
        call.pointer(if let Grouping::Contiguous(owners) = self.grouping { Some(owners) } else { None });
        call.pointer(if let Grouping::Masked { counts, .. } = self.grouping { Some(counts) } else { None });
        call.size(groups, 1);
        call.size(height.capacity, 1);
        let step = 128 / self.a.element_bytes();
        // K stays a run-time bound even where the steps are a constant. That makes it an axis of the tensor maps, so
        // the producer only counts along it, and forms no addresses.
        for (size, is_constant, divisor) in
            [(n, self.settings.constant_n, 16), (k, false, 16), (k.div_ceil(step), self.settings.constant_k, 1)]
        {
            if is_constant {
                call.constant(size)
            } else {
                call.size(size, divisor)
            };
        }
        let Config { rows, columns, depth, split } = config;
        call.constants([self.scale_rows, rows, columns, step, depth, config.band()]).constant(!is_plain);
        let dependent_launch = self.settings.dependent_launch;
        let mut options = Options::default();
        (options.split, options.dependent_launch) = (split as u32, dependent_launch);
        Ok((call, options))
    }
}

fn is_gpu(target: Target) -> bool {
    matches!(target, Target::Cuda(_) | Target::Simulator { .. })
}
