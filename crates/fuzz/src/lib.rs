//! Seeded random tile programs, whose results must agree on every target.

mod check;
mod facts;
mod generate;
mod program;
mod random;

pub use check::{Failure, Plan, check, shrink};
pub use generate::{Family, generate};
pub use program::Program;
