//! A short run of the generator. The binary does long ones.

use std::ops::Range;
use std::sync::Once;

use smalti_fuzz::{Plan, check, generate};
use smalti_runtime::Target;

fn set_up() {
    static CACHE: Once = Once::new();
    // SAFETY: every test waits here before it does anything that reads the environment.
    CACHE.call_once(|| unsafe { std::env::set_var("SMALTI_CACHE_DIR", env!("CARGO_TARGET_TMPDIR")) });
}

fn agree(seeds: Range<u64>, targets: &[Target], schedules: Option<usize>) {
    set_up();
    let plan = Plan { targets: targets.into(), schedules, ..Plan::default() };
    for seed in seeds {
        assert_eq!(check(&generate(seed), &plan), [], "see `cargo run -p smalti-fuzz -- --seeds {seed} --print`");
    }
}

#[test]
fn the_optimiser_keeps_results_and_the_axis_facts_hold() {
    agree(0..200, &[], None);
}

#[test]
fn the_cpu_agrees() {
    agree(0..16, &[Target::Cpu], None);
}

#[test]
fn the_simulator_agrees() {
    agree(0..64, &[Target::HOPPER], Some(1));
}

#[test]
fn the_simulator_agrees_at_every_warp_and_stage_count() {
    agree(0..5, &[Target::HOPPER], None);
}

#[test]
fn the_simulator_agrees_before_hopper() {
    agree(64..96, &["sim:sm_80".parse().unwrap()], Some(1));
    agree(96..108, &["sim:sm_89".parse().unwrap()], Some(1));
}

#[test]
fn the_simulator_agrees_for_amd() {
    agree(108..140, &["sim:gfx942".parse().unwrap()], Some(1));
    agree(140..148, &["sim:gfx90a".parse().unwrap()], Some(1));
}

#[test]
fn the_gpu_agrees() {
    set_up();
    match Target::best() {
        Ok(gpu @ Target::Cuda(_)) => agree(0..64, &[gpu], Some(2)),
        // Not through `eprintln`, whose output a passing test hides.
        _ => std::io::Write::write_all(&mut std::io::stderr(), b"the_gpu_agrees skipped: no GPU\n").unwrap(),
    }
}

#[test]
fn the_simulator_agrees_where_it_once_did_not() {
    for seed in [160, 255, 866, 1235, 1277, 20057, 20436] {
        agree(seed..seed + 1, &[Target::HOPPER], Some(2));
    }
}
