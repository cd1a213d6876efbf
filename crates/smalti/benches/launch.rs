//! The host's time for a warm launch, from Rust and from C: `cargo bench -p smalti --bench launch`.
//!
//! It times the CPU, then a driver that does nothing, which leaves smalti's own share, and then a card if there is one.

#[path = "../tests/embed/workshop.rs"]
mod workshop;

use std::env;
use std::time::Instant;

use smalti::{Autotuner, Config, Device, Kernel, Result, args, f16};
use smalti_runtime::Gpu;

use self::workshop::{PLAIN, Workshop, run};

const ADD: &str = "x=*fp32:16, y=*fp32:16, out=*fp32:16, n=i32:16, BLOCK=16";
const MATMUL: &str = "a=*fp16:16, b=*fp16:16, c=*fp16:16, M=i32:16, N=i32:16, K=i32:16, a_row=i32:16, a_col=1, \
                      b_row=i32:16, b_col=1, BM=128, BN=128, BK=64";
/// As in `launch.c`. A round is short enough that a card's queue does not fill.
const ROUNDS: usize = 301;
const LAUNCHES: usize = 200;

fn main() -> Result<()> {
    if env::var_os("MOCK_QUIET").is_some() {
        return from_rust(Device::cuda(0)?);
    }
    println!("On the CPU, in microseconds, with the kernel's own time:");
    from_rust(Device::cpu())?;
    let workshop = Workshop::new();
    workshop.export(PLAIN, "add_kernel", ADD, "--name add --arch cpu");
    workshop.build("cc -O2 c/launch.c add.c -lm -o on_cpu");
    print!("{}", run(&mut workshop.program("on_cpu")));
    if !workshop.build_mock_driver() {
        return Ok(());
    }

    let build_for = |arch: &str| {
        workshop.export(PLAIN, "add_kernel", ADD, &format!("--name add --arch {arch}"));
        workshop.export(PLAIN, "matmul_kernel", MATMUL, &format!("--name matmul --arch {arch}"));
        workshop.build("cc -O2 -DON_GPU c/launch.c add.c matmul.c -lcuda -o on_gpu");
    };
    println!("On a driver that does nothing:");
    build_for("sm_90");
    for program in [env::current_exe().unwrap(), "on_gpu".into()] {
        print!("{}", run(workshop.on_mock(program).env("MOCK_QUIET", "1")));
    }
    if let (Ok(device), Ok(gpu)) = (Device::cuda(0), Gpu::get(0)) {
        println!("On {}, with the driver's time:", gpu.name);
        from_rust(device)?;
        build_for(if gpu.capability == 90 { "sm_90" } else { "sm_80" });
        print!("{}", run(&mut workshop.program("on_gpu")));
    }
    Ok(())
}

fn from_rust(device: Device) -> Result<()> {
    let [x, y, out] = [(); 3].map(|()| device.zeros::<f32>(16).unwrap());
    let add = Kernel::from_file(PLAIN, "add_kernel")?;
    let tuned = Autotuner::new(&add, [16, 32].map(|block| Config::new().constant("BLOCK", block)), &["n"])?;
    // SAFETY: each array has as many elements as its kernel is told.
    unsafe {
        time("Rust, add", device, || add.launch(device, 1, args![&x, &y, &out, 16, 16]))?;
        time("Rust, autotuned add", device, || tuned.launch(device, |_| Ok(1), args![&x, &y, &out, 16]).map(drop))?;
        if device.is_gpu() {
            let [a, b, c] = [(); 3].map(|()| device.zeros::<f16>(128 * 128).unwrap());
            let (matmul, n) = (Kernel::from_file(PLAIN, "matmul_kernel")?, 128);
            time("Rust, matmul", device, || {
                matmul.launch(device, 1, args![&a, &b, &c, n, n, n, n, 1, n, 1, n, n, 64])
            })?;
        }
    }
    Ok(())
}

/// Prints the median round's time for each launch.
fn time(what: &str, device: Device, launch: impl Fn() -> Result<()>) -> Result<()> {
    let round = |_| {
        device.synchronize()?;
        let began = Instant::now();
        (0..LAUNCHES).try_for_each(|_| launch()).map(|()| began.elapsed())
    };
    let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    rounds.sort_unstable();
    println!("  {what:<24}{:.2}", rounds[ROUNDS / 2].as_secs_f64() * 1e6 / LAUNCHES as f64);
    Ok(())
}
