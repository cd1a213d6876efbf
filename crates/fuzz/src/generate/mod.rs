//! The generator.
//!
//! Every program has one right result on every target. Its floats hold small integers, so that no order of summation
//! and no fused multiplication changes them, and no two of its programs touch one address except by commuting atomics.

mod attention;
mod control;
mod emit;
mod exact;
mod matmul;
mod mixed;
mod movement;
mod network;
mod tensor;

use self::emit::Generator;
use crate::Program;

/// The kind of program that a seed gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Family {
    /// Any operations, in any order.
    Mixed,
    /// Integer arithmetic on indices, which the optimiser and the axis facts reason about.
    Indices,
    Matmul,
    /// Loops with two dots and other work between them.
    Attention,
    /// Many dots of one size, in nested loops and branches.
    Network,
    /// Gathers, joins and histograms.
    Movement,
}

impl Family {
    pub fn of(seed: u64) -> Self {
        use Family::*;
        let second_matmul = if seed % 16 < 8 { Matmul } else { Movement };
        [Mixed, Matmul, Indices, Mixed, Attention, Network, second_matmul, Mixed][seed as usize % 8]
    }
}

pub fn generate(seed: u64) -> Program {
    let generator = Generator::new(seed);
    let grid = match Family::of(seed) {
        Family::Mixed => generator.mixed(mixed::ANYTHING, 2..=9),
        Family::Indices => generator.mixed(mixed::INDICES, 8..=30),
        Family::Movement => generator.mixed(mixed::MOVEMENT, 3..=9),
        Family::Matmul => generator.matmul(),
        Family::Attention => generator.attention(),
        Family::Network => generator.network(),
    };
    generator.finish(seed, grid)
}
