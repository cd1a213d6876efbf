//! What code is specialised on, in a form that is quick to hash.

use smallvec::SmallVec;
use smalti_front::{Argument, Constant, DType};
use smalti_runtime::Target;

/// A tuple's or a descriptor's parts follow its own token.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Token {
    /// Starts every key.
    On(Target),
    None,
    Bool(bool),
    Int(i128),
    Float(u64),
    Text(Box<str>),
    Type(DType),
    /// A run-time value, and its divisor.
    Value(DType, u32),
    Tuple(usize),
    /// Then the base, the sizes and the strides.
    Descriptor {
        block_shape: Box<[u32]>,
        pads_with_nan: bool,
    },
}

pub type Tokens = SmallVec<[Token; 24]>;

/// Takes one argument off the front.
pub fn next_argument<'a>(tokens: &mut impl Iterator<Item = &'a Token>) -> Option<Argument> {
    let token = tokens.next()?;
    let mut take = |count: usize| (0..count).map(|_| next_argument(tokens)).collect::<Option<Vec<_>>>();
    Some(match token {
        Token::On(_) => take(1)?.pop()?,
        Token::None => Argument::Constant(Constant::None),
        Token::Bool(value) => Argument::Constant(Constant::Bool(*value)),
        Token::Int(value) => Argument::Constant(Constant::Int(*value)),
        Token::Float(bits) => Argument::Constant(Constant::Float(f64::from_bits(*bits))),
        Token::Text(text) => Argument::Constant(Constant::Str(text.to_string())),
        Token::Type(dtype) => Argument::Constant(Constant::DType(*dtype)),
        &Token::Value(dtype, divisor) => Argument::Value { dtype, divisor },
        Token::Tuple(length) => Argument::Tuple(take(*length)?),
        Token::Descriptor { block_shape, pads_with_nan } => Argument::Descriptor {
            base: Box::new(take(1)?.pop()?),
            shape: take(block_shape.len())?,
            strides: take(block_shape.len())?,
            block_shape: block_shape.to_vec(),
            pads_with_nan: *pads_with_nan,
        },
    })
}
