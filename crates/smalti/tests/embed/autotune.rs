//! Autotuning from Rust.

use std::cell::Cell;
use std::env;
use std::time::Duration;

use smalti::{Autotuner, Config, Device, ErrorKind, Result, args};

use crate::workshop::{Workshop, run};
use crate::{assert_fails, kernel};

fn config(block: usize, spins: usize) -> Config {
    Config::new().constant("BLOCK", block).constant("SPINS", spins)
}

/// The first does not compile, and the second is thousands of times as slow as the third.
pub fn tuner() -> Result<Autotuner> {
    let configs = [config(128, 0), config(32, 100_000), config(64, 0)];
    Ok(Autotuner::new(&kernel("tally"), configs, &["n"])?.with_budget(Duration::ZERO))
}

#[test]
#[ignore = "the next test runs it, in processes with a cache of their own"]
fn tunes_in_this_process() -> Result<()> {
    let (device, tuner) = (Device::cpu(), tuner()?);
    for n in [120, 120, 200] {
        let (total, x, grids) = (device.zeros::<i32>(2)?, device.upload(&vec![1; n])?, Cell::new(0));
        let grid = |config: &Config| {
            grids.set(grids.get() + 1);
            Ok(n.div_ceil(config.size("BLOCK")?))
        };
        // SAFETY: the kernel touches two totals and `n` elements.
        assert_eq!(unsafe { tuner.launch(device, grid, args![&total, &x, n]) }?, &config(64, 0));
        assert_eq!((total.to_vec()?, x.to_vec()?), (vec![n as i32, 0], vec![2; n]));
        print!("<{}>", grids.get());
    }
    Ok(())
}

#[test]
fn tuning_leaves_buffers_as_one_run_would_and_is_remembered() {
    let workshop = Workshop::new();
    let arguments = ["autotune::tunes_in_this_process", "--exact", "--ignored", "--nocapture"];
    // The grids that it asked for tell which launches tried the configurations.
    for grids in ["<4><1><4>", "<1><1><1>"] {
        let printed = run(workshop.program(env::current_exe().unwrap()).args(arguments));
        assert!(printed.contains(grids), "{printed}");
    }
}

#[test]
fn a_tuner_says_what_is_wrong_with_its_configurations() -> Result<()> {
    let (tally, device) = (kernel("tally"), "interp".parse::<Device>()?);
    assert_fails(Autotuner::new(&tally, [], &[]), ErrorKind::Argument, "no configuration");
    assert_fails(Autotuner::new(&tally, [config(1, 0), Config::new()], &[]), ErrorKind::Argument, "same constants");
    assert_fails(Autotuner::new(&tally, [config(1, 0)], &["m"]), ErrorKind::Argument, "the key `m`");
    let (tuner, x) = (Autotuner::new(&tally, [config(128, 0), config(256, 0)], &[])?, device.zeros::<i32>(2)?);
    // SAFETY: the interpreter checks every access.
    assert_fails(unsafe { tuner.launch(device, |_| Ok(1), args![&x, &x, 0]) }, ErrorKind::StaticAssertion, "assert");
    Ok(())
}
