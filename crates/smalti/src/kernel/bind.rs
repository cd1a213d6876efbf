//! Splits a launch's arguments into what the code is specialised on and what it is given at run time.

use std::ops::Range;

use smallvec::SmallVec;
use smalti_front::{Argument as Declared, Constant, DType, Parameter};
use smalti_ir::launch::Launch;
use smalti_runtime::Target;

use super::token::{Token, Tokens};
use crate::argument::{Array, Value};
use crate::{Device, Padding, Tensor};

pub const MOST_NESTING: u32 = 32;
/// Triton's one divisor, for integers and addresses.
const DIVISOR: u32 = 16;

/// The error says what is wrong with the argument at hand.
type Outcome<T = ()> = Result<T, String>;

pub struct Bound {
    memory: Target,
    grid: [u32; 3],
    pub tokens: Tokens,
    values: SmallVec<[u64; 32]>,
    pub pointers: SmallVec<[Pointer; 8]>,
}

pub struct Pointer {
    /// Among the run-time values.
    pub index: usize,
    pub allocation: Range<u64>,
    pub is_read_only: bool,
}

impl Bound {
    #[inline]
    pub fn new(device: Device, grid: [u32; 3]) -> Self {
        let mut tokens = Tokens::new();
        tokens.push(Token::On(device.target));
        Self { memory: device.memory(), grid, tokens, values: SmallVec::new(), pointers: SmallVec::new() }
    }

    /// An argument that the signature says nothing of.
    #[inline]
    pub fn specialize(&mut self, parameter: &Parameter, value: &Value) -> Outcome {
        match (parameter.annotation, value) {
            _ if parameter.is_constexpr => self.constant(value, MOST_NESTING),
            (None, _) | (_, Value::None) => self.infer(parameter, value, MOST_NESTING),
            (Some(dtype), _) => self.typed(parameter, dtype, value),
        }
    }

    pub fn constant(&mut self, value: &Value, nesting: u32) -> Outcome {
        self.tokens.push(match *value {
            Value::None => Token::None,
            Value::Bool(value) => Token::Bool(value),
            Value::Int(value) => Token::Int(value),
            Value::Float(value) => Token::Float(value.to_bits()),
            Value::Text(text) => Token::Text(text.into()),
            Value::Type(dtype) => Token::Type(dtype.inner()),
            Value::Tuple(items) => Token::Tuple(items.len()),
            Value::Array(_) | Value::Descriptor(..) => return Err("an array cannot be a constant".into()),
        });
        let Value::Tuple(items) = value else { return Ok(()) };
        items.iter().try_for_each(|item| self.constant(&item.0, deeper(nesting)?))
    }

    fn infer(&mut self, parameter: &Parameter, value: &Value, nesting: u32) -> Outcome {
        let dtype = match *value {
            Value::Int(1) if parameter.specialize => return self.constant(value, nesting),
            Value::Int(int) if i32::try_from(int).is_ok() => DType::INT32,
            Value::Int(int) if i64::try_from(int).is_ok() => DType::INT64,
            Value::Int(_) => DType::UINT64,
            Value::Bool(_) => DType::INT1,
            Value::Float(_) => DType::FP32,
            Value::Array(array) => array.dtype.inner().pointer_to(),
            Value::None | Value::Text(_) | Value::Type(_) => return self.constant(value, nesting),
            Value::Tuple(items) => {
                self.tokens.push(Token::Tuple(items.len()));
                return items.iter().try_for_each(|item| self.infer(parameter, &item.0, deeper(nesting)?));
            }
            Value::Descriptor(tensor, block_shape, padding) => {
                return self.descriptor(parameter, tensor, block_shape, padding);
            }
        };
        self.typed(parameter, dtype, value)
    }

    fn descriptor(&mut self, parameter: &Parameter, tensor: &Tensor, block: &[usize], padding: Padding) -> Outcome {
        let block_shape = block.iter().map(|&size| u32::try_from(size).ok()).collect::<Option<_>>();
        let Some(block_shape) = block_shape.filter(|_| block.len() == tensor.shape().len() && !block.is_empty()) else {
            return Err(format!("{block:?} is no block of a tensor of the shape {:?}", tensor.shape()));
        };
        self.tokens.push(Token::Descriptor { block_shape, pads_with_nan: padding == Padding::NaN });
        self.infer(parameter, &Value::Array(tensor.array), 0)?;
        tensor.shape().iter().try_for_each(|&size| self.typed(parameter, DType::INT32, &Value::Int(size as i128)))?;
        tensor.strides().iter().try_for_each(|&stride| match stride {
            1 => self.constant(&Value::Int(1), 0),
            _ => self.typed(parameter, DType::INT64, &Value::Int(stride as i128)),
        })
    }

    #[inline]
    fn typed(&mut self, parameter: &Parameter, dtype: DType, value: &Value) -> Outcome {
        let bits = self.push(dtype, value)?;
        let has_divisor = parameter.specialize_alignment && !dtype.is_float() && dtype != DType::INT1;
        let divisor = if has_divisor && bits.is_multiple_of(DIVISOR.into()) { DIVISOR } else { 1 };
        self.tokens.push(Token::Value(dtype, divisor));
        Ok(())
    }

    /// An argument that the signature describes. It adds no token.
    pub fn conform(&mut self, declared: &Declared, value: &Value) -> Outcome {
        match (declared, value) {
            (&Declared::Value { dtype, divisor }, _) => match self.push(dtype, value)? {
                bits if dtype.is_float() || bits.is_multiple_of(divisor.into()) => Ok(()),
                _ => Err(format!("the signature says that it is a multiple of {divisor}, and it is not")),
            },
            (Declared::Constant(Constant::Int(wanted)), Value::Int(given)) if wanted == given => Ok(()),
            (
                Declared::Descriptor { base, shape, strides, block_shape, pads_with_nan },
                &Value::Descriptor(tensor, block, padding),
            ) if block_shape.iter().map(|&size| size as usize).eq(block.iter().copied())
                && tensor.shape().len() == block.len()
                && *pads_with_nan == (padding == Padding::NaN) =>
            {
                self.conform(base, &Value::Array(tensor.array))?;
                let mut numbers = shape.iter().zip(tensor.shape()).chain(strides.iter().zip(tensor.strides()));
                numbers.try_for_each(|(declared, &number)| self.conform(declared, &Value::Int(number as i128)))
            }
            _ => Err("it is not the tensor descriptor that the signature describes, whose last stride is 1".into()),
        }
    }

    /// Adds a run-time value, and returns its bits.
    #[inline]
    fn push(&mut self, dtype: DType, value: &Value) -> Outcome<u64> {
        let bits = match value {
            Value::Array(array) if dtype.pointee() == Some(array.dtype.inner()) => self.pointer(array)?,
            _ => number_bits(dtype, value).ok_or_else(|| mismatch(dtype, value))?,
        };
        self.values.push(bits);
        Ok(bits)
    }

    #[inline]
    fn pointer(&mut self, array: &Array) -> Outcome<u64> {
        if array.memory != self.memory {
            return Err(format!("it is on {}, and the launch is on {}", array.memory, self.memory));
        }
        let ([start, end], is_read_only) = (array.allocation, array.is_read_only);
        self.pointers.push(Pointer { index: self.values.len(), allocation: start..end, is_read_only });
        Ok(array.address)
    }
}

/// `None` unless the type can hold the value.
#[inline]
pub fn number_bits(dtype: DType, value: &Value) -> Option<u64> {
    let scalar = dtype.scalar()?;
    match *value {
        Value::Bool(flag) if dtype.is_int() => Some(flag.into()),
        Value::Int(int) if dtype.is_int() => {
            let count = 1i128 << scalar.bits();
            let range = if dtype.is_signed() { -count / 2..count / 2 } else { 0..count };
            range.contains(&int).then(|| scalar.truncate(int as u64))
        }
        Value::Int(int) if dtype.is_float() => Some(scalar.from_f64(int as f64)),
        Value::Float(float) if dtype.is_float() => Some(scalar.from_f64(float)),
        _ => None,
    }
}

#[cold]
fn mismatch(dtype: DType, value: &Value) -> String {
    let given = match value {
        Value::None => "None".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(int) => int.to_string(),
        Value::Float(float) => format!("{float:?}"),
        Value::Text(text) => format!("{text:?}"),
        Value::Type(_) => "a type".into(),
        Value::Array(array) => format!("an array of {}", array.dtype.inner()),
        Value::Tuple(_) => "a tuple".into(),
        Value::Descriptor(..) => "a tensor descriptor".into(),
    };
    format!("it is of type {dtype}, and was given {given}")
}

pub fn deeper(nesting: u32) -> Outcome<u32> {
    nesting.checked_sub(1).ok_or_else(|| format!("tuples may nest at most {MOST_NESTING} deep"))
}

impl Launch for Bound {
    fn grid(&self) -> [u32; 3] {
        self.grid
    }

    fn argument(&self, index: usize) -> u64 {
        self.values[index]
    }

    fn allocation(&self, index: usize) -> Option<Range<u64>> {
        self.pointers.iter().find(|pointer| pointer.index == index).map(|pointer| pointer.allocation.clone())
    }
}
