//! The text form.
//!
//! ```text
//! kernel scale(%x: ptr div 16, %n: i32) {
//!   %0 = const<0> : i32
//!   %1 = const<1> : i32
//!   %2 = for %0, %n, %1, %0 : i32 (%3: i32, %4: i32) {
//!     %5 = add %4, %3 : i32
//!     yield %5
//!   }
//! }
//! ```
//!
//! An instruction is its results, its name with any `<attributes>`, its operands, the types of its results, and its
//! regions. `{:#}` also prints the source files and each instruction's `@file:line:column`. `//` starts a comment.

mod names;
mod parse;
mod print;

pub use parse::{ParseError, parse};
pub(crate) use print::describe;
