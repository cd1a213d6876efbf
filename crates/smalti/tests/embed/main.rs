//! smalti inside other programs: the Rust API, and the C that `smalti compile --out` writes.

mod autotune;
mod c_on_cpu;
mod cuda;
mod engine;
#[cfg(feature = "serve")]
mod language;
mod launch;
mod ops;
mod workshop;

use smalti::{Device, Error, ErrorKind, Kernel};

const KERNELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/embed/kernels.py");

fn kernel(name: &str) -> Kernel {
    Kernel::from_file(KERNELS, name).unwrap()
}

/// The CPU, the simulator, and a card if there is one.
fn devices() -> Vec<Device> {
    ["cpu", "sim:sm_90", "cuda"].iter().filter_map(|name| name.parse().ok()).collect()
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it should have failed");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
