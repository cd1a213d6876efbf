//! Tunes and runs a softmax kernel, compares it with the library's, and then runs an FP8 GEMM.

use smalti::ops::{Gemm, Quantize, Queue};
use smalti::{Autotuner, Config, Device, E4M3, Kernel, Result, args};

const SOURCE: &str = r#"
import triton
import triton.language as tl

@triton.jit
def softmax(x, out, height, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    at = row * WIDTH + tl.arange(0, WIDTH)[None, :]
    value = tl.load(x + at, mask=row < height, other=0.0)
    weight = tl.exp(value - tl.max(value, axis=1)[:, None])
    tl.store(out + at, weight / tl.sum(weight, axis=1)[:, None], mask=row < height)
"#;

const HEIGHT: usize = 30;
const WIDTH: usize = 128;

fn main() -> Result<()> {
    let device = Device::best()?;
    let values: Vec<f32> = (0..HEIGHT * WIDTH).map(|index| (index as f32).sin()).collect();
    let (x, ours) = (device.upload(&values)?, device.zeros::<f32>(values.len())?);

    let configs = [1, 4].map(|rows| Config::new().constant("ROWS", rows));
    let softmax = Autotuner::new(&Kernel::from_source(SOURCE, "softmax")?, configs, &["height"])?;
    let grid = |config: &Config| Ok(HEIGHT.div_ceil(config.size("ROWS")?));
    // SAFETY: the kernel touches HEIGHT rows of WIDTH elements in each buffer, and both have that many.
    let chosen = unsafe { softmax.launch(device, grid, args![&x, &ours, HEIGHT, WIDTH])? };
    println!("softmax on {device} takes {} rows in each program", chosen.size("ROWS")?);

    let (queue, shape) = (Queue::new(device), &[HEIGHT, WIDTH]);
    let mut theirs = device.zeros::<f32>(values.len())?;
    queue.softmax(&x.view(shape)?, 1, &mut theirs.view_mut(shape)?)?;
    assert!(ours.to_vec()?.iter().zip(theirs.to_vec()?).all(|(ours, theirs)| (ours - theirs).abs() < 1e-7));

    // x @ x.T, with one scale for each row.
    let (mut rounded, mut scales) = (device.zeros::<E4M3>(values.len())?, device.zeros::<f32>(HEIGHT)?);
    queue.quantize(
        &Quantize::new(&x.view(shape)?),
        &mut rounded.view_mut(shape)?,
        &mut scales.view_mut(&[HEIGHT, 1])?,
    )?;
    let (rounded, scales) = (rounded.view(shape)?, scales.view(&[HEIGHT, 1])?);
    let (mut gemm, mut product) =
        (Gemm::scaled(&rounded, &scales, &rounded, &scales), device.zeros::<f32>(HEIGHT * HEIGHT)?);
    gemm.scale_rows = 1;
    queue.gemm(&gemm, &mut product.view_mut(&[HEIGHT, HEIGHT])?)?;
    let (found, exact) = (product.to_vec()?[0], values[..WIDTH].iter().map(|value| value * value).sum::<f32>());
    println!("the first row's square is {found} in FP8, and {exact} in float32");
    assert!((found - exact).abs() < 0.02 * exact);
    Ok(())
}
