//! Checks and launches `norm.py`.

use super::{FLOATS, Machine, Queue, side, working_type};
use crate::{Call, Error, Program, Result, Tensor, program};

static FORWARD: Program = program!("norm.py", "norm");
static BACKWARD: Program = program!("norm.py", "norm_backward");
static COLUMN_SUMS: Program = program!("norm.py", "column_sums");

/// Normalises along the last axis. The weight, the bias and the outputs may each have any float type.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Norm<'a> {
    pub input: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub eps: f64,
    centers: bool,
}

/// Where [`Queue::norm_backward`] writes.
#[derive(Clone, Copy, Debug)]
pub struct NormGradients<'a> {
    pub input: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
}

impl<'a> Norm<'a> {
    pub fn layer(input: &'a Tensor, eps: f64) -> Self {
        Self { input, weight: None, bias: None, eps, centers: true }
    }

    pub fn rms(input: &'a Tensor, eps: f64) -> Self {
        Self { centers: false, ..Self::layer(input, eps) }
    }

    fn check(&self) -> Result<()> {
        self.input.expect_element("input", &FLOATS)?;
        self.input.expect_axes("input", &["...", "n"])?;
        if self.eps.is_nan() || self.eps < 0.0 {
            return Err(Error::Value(format!("eps must not be negative, and is {}", self.eps)));
        }
        self.expect_row("weight", self.weight)?;
        self.expect_row("bias", self.bias)
    }

    fn expect_row(&self, name: &str, row: Option<&Tensor>) -> Result<()> {
        let Some(row) = row else { return Ok(()) };
        row.expect_element(name, &FLOATS)?;
        row.expect_sizes(name, &[self.input.sizes()[2]])
    }

    fn expect_like_input(&self, name: &str, tensor: &Tensor) -> Result<()> {
        tensor.expect_element(name, &FLOATS)?;
        tensor.expect_sizes(name, &self.input.shape)
    }
}

impl Queue<'_> {
    pub fn norm(&self, norm: &Norm, out: &Tensor) -> Result<()> {
        norm.check()?;
        norm.expect_like_input("out", out)?;
        out.expect_writable("out")?;
        self.on_rows(&FORWARD, [norm.input, out], 1, |call| {
            call.array(norm.weight).array(norm.bias).float(working_type(norm.input), norm.eps).constant(norm.centers);
        })
    }

    /// The input is a matrix here, and `gradient` is that of the result.
    pub fn norm_backward(&self, norm: &Norm, gradient: &Tensor, out: &NormGradients) -> Result<()> {
        norm.check()?;
        norm.input.expect_axes("input", &["m", "n"])?;
        norm.expect_like_input("gradient", gradient)?;
        norm.expect_like_input("the input's gradient", out.input)?;
        norm.expect_row("the weight's gradient", out.weight)?;
        norm.expect_row("the bias's gradient", out.bias)?;
        [Some(out.input), out.weight, out.bias]
            .into_iter()
            .flatten()
            .try_for_each(|it| it.expect_writable("a gradient"))?;

        let work = working_type(norm.input);
        let statistics = self.temporary(work, &[2, norm.input.shape[0], 1])?;
        let (means, scales) = (statistics.at(0, 0), statistics.at(0, 1));
        self.on_rows(&BACKWARD, [norm.input, gradient, out.input, &means, &scales], 2, |call| {
            call.array(norm.weight).float(work, norm.eps).constant(norm.centers);
        })?;
        let normalised = [norm.input, &means.at(1, 0), &scales.at(1, 0)];
        out.weight.map_or(Ok(()), |sums| self.column_sums(gradient, Some(normalised), sums))?;
        out.bias.map_or(Ok(()), |sums| self.column_sums(gradient, None, sums))
    }

    /// Sums each column of a matrix, in a fixed order. With `times`, which is another matrix and each row's mean and
    /// scale, each element is first multiplied by the normalised one.
    pub(super) fn column_sums(&self, values: &Tensor, times: Option<[&Tensor; 3]>, sums: &Tensor) -> Result<()> {
        let ([_, m, n], work) = (values.sizes(), working_type(values));
        let (rows, columns) = if self.machine()? == Machine::Cpu { (1, side(n, 16, 4096)) } else { (16, 128) };
        let across = n.div_ceil(columns);
        // Parts fill the machine, and keep each sum short.
        let parts =
            (4 * self.processors()?).div_ceil(across.max(1)).min(m / 128).max(m.div_ceil(4096 * rows)).clamp(1, 4096);
        let partial = if parts > 1 { self.temporary(work, &[parts, n])? } else { sums.with_unit_axis(0) };
        let mut call = Call::over([across, parts, 1])?;
        call.array(values);
        for tensor in times.map_or([None; 3], |tensors| tensors.map(Some)) {
            call.array(tensor);
        }
        call.array(&partial).size(m, 1).size(n, values.grain()).size(m.div_ceil(parts), 1);
        call.constants([rows, columns]).constant(work);
        self.run(&COLUMN_SUMS, call, 4)?;
        if parts > 1 { self.column_sums(&partial, None, sums) } else { Ok(()) }
    }
}
