//! Checks and launches `softmax.py`.

use super::{FLOATS, Queue};
use crate::{Error, Program, Result, Tensor, program};

static FORWARD: Program = program!("softmax.py", "softmax");
static BACKWARD: Program = program!("softmax.py", "softmax_backward");

impl Queue<'_> {
    /// Softmax along one axis. `out` may have another float type.
    pub fn softmax(&self, input: &Tensor, axis: usize, out: &Tensor) -> Result<()> {
        let rows = as_rows("input", input, axis)?;
        out.expect_output("out", out.element, &input.shape)?;
        self.on_rows(&FORWARD, [&rows, &as_rows("out", out, axis)?], 1, |_| ())
    }

    /// The gradient of the input, from the `result` of [`Queue::softmax`] and its `gradient`.
    pub fn softmax_backward(&self, result: &Tensor, gradient: &Tensor, axis: usize, out: &Tensor) -> Result<()> {
        let rows = as_rows("result", result, axis)?;
        gradient.expect_sizes("gradient", &result.shape)?;
        out.expect_output("out", out.element, &result.shape)?;
        self.on_rows(&BACKWARD, [&rows, &as_rows("gradient", gradient, axis)?, &as_rows("out", out, axis)?], 2, |_| ())
    }
}

fn as_rows(name: &str, tensor: &Tensor, axis: usize) -> Result<Tensor> {
    tensor.expect_element(name, &FLOATS)?;
    if axis >= tensor.rank() {
        return Err(Error::Value(format!("{name} has no axis {axis}: its shape is {:?}", tensor.shape)));
    }
    let rows = tensor.with_axis_moved(axis, tensor.rank() - 1);
    rows.expect_axes(name, &["...", "n"])?;
    Ok(rows)
}
