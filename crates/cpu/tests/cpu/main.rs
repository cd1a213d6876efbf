//! Compiles kernels with the system's C compiler (`CC`, or `cc`), runs them, and compares with the interpreter.

mod build;
mod harness;
mod kernels;
mod operations;
mod pool;
mod random;
