//! The run-time values of a launch.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use pyo3::{ffi, intern};
use smallvec::SmallVec;
use smalti_front::DType;

use crate::arrays::Array;
use crate::arrays::torch::{self, Torch};
use crate::tokens::{Token, take, take_argument};

/// An array among the arguments.
pub struct Pointer<'a, 'py> {
    /// Its position among the run-time values.
    pub index: usize,
    pub parameter: &'a str,
    pub array: Array<'py>,
}

#[derive(Default)]
pub struct Values<'a, 'py> {
    pub bits: SmallVec<[u64; 64]>,
    pub pointers: SmallVec<[Pointer<'a, 'py>; 16]>,
}

impl<'a, 'py> Values<'a, 'py> {
    #[inline(always)]
    pub fn push_array(&mut self, parameter: &'a str, element: DType, array: Array<'py>) -> PyResult<()> {
        let (address, index) = (array.address, self.bits.len());
        if !address.is_multiple_of(8) && !address.is_multiple_of(element.bits().div_ceil(8).into()) {
            return Err(misaligned(element));
        }
        self.pointers.push(Pointer { index, parameter, array });
        self.bits.push(address);
        Ok(())
    }

    /// Takes one argument's tokens, for which code has been compiled, and adds what `value` holds for them.
    /// Says whether the values have the divisors that the tokens promise.
    pub fn conform(&mut self, tokens: &mut &[Token], parameter: &'a str, value: &Bound<'py, PyAny>) -> PyResult<bool> {
        match take(tokens) {
            Token::Value(dtype, divisor) => {
                match dtype.pointee() {
                    None => self.bits.push(number_bits(dtype, value)?),
                    Some(element) if let Some(view) = Torch::get(value.py()).and_then(|torch| torch.view(value)) => {
                        self.push_array(parameter, element, torch::array(value, view))?;
                    }
                    Some(_) if value.is_none() || value.is_exact_instance_of::<PyInt>() => {
                        self.bits.push(value.extract::<Option<u64>>()?.unwrap_or(0));
                    }
                    Some(element) => self.push_array(parameter, element, array(value)?)?,
                }
                Ok(self.last_divides(divisor))
            }
            Token::Int(int) if !value.eq(int)? => Err(compiled_for(int, value)),
            Token::Named(_) => self.conform(tokens, parameter, value),
            Token::Tuple(count) => {
                let items = value.cast::<PyTuple>().ok().filter(|items| items.len() == count);
                let items = items.ok_or_else(|| compiled_for(format_args!("a tuple of {count}"), value))?;
                items.iter().try_fold(true, |all, item| Ok(all & self.conform(tokens, parameter, &item)?))
            }
            Token::Descriptor { rank, pads_with_nan } => {
                let given = Descriptor::read(value)?;
                if (given.shape.len(), given.pads_with_nan) != (rank, pads_with_nan) {
                    return Err(PyValueError::new_err("the code was compiled for another rank or padding"));
                }
                let sizes = given.shape.iter().chain(&given.strides).chain(&given.block_shape);
                let divides = self.conform(tokens, parameter, &value.getattr(intern!(value.py(), "base"))?)?;
                sizes.into_iter().try_fold(divides, |all, size| {
                    Ok(all & self.conform(tokens, parameter, size.into_pyobject(value.py())?.as_any())?)
                })
            }
            _ => Ok(true),
        }
    }

    /// Divisors are powers of two.
    fn last_divides(&self, divisor: u32) -> bool {
        self.bits.last().is_some_and(|bits| bits.trailing_zeros() >= divisor.trailing_zeros())
    }
}

/// How many run-time values one argument has, whose tokens it takes.
pub fn count_values(tokens: &mut &[Token]) -> usize {
    take_argument(tokens).iter().filter(|token| matches!(token, Token::Value(..))).count()
}

#[cold]
fn misaligned(element: DType) -> PyErr {
    PyValueError::new_err(format!("the array's address is not aligned for {element}; pass a copy"))
}

fn compiled_for(expected: impl std::fmt::Display, value: &Bound<'_, PyAny>) -> PyErr {
    PyValueError::new_err(format!("the code was compiled for {expected}, not {value}"))
}

/// The fields of a `TensorDescriptor`.
pub struct Descriptor<'py> {
    pub base: Array<'py>,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub block_shape: Vec<i64>,
    pub pads_with_nan: bool,
}

impl<'py> Descriptor<'py> {
    pub fn read(descriptor: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = descriptor.py();
        let by_axis = |name| descriptor.getattr(name)?.extract::<Vec<i64>>();
        let (shape, strides) = (by_axis(intern!(py, "shape"))?, by_axis(intern!(py, "strides"))?);
        let block_shape = by_axis(intern!(py, "block_shape"))?;
        if strides.len() != shape.len() || block_shape.len() != shape.len() {
            return Err(PyValueError::new_err("the descriptor's shape, strides and block_shape differ in length"));
        }
        let pads_with_nan = descriptor.getattr(intern!(py, "padding"))?.eq("nan")?;
        Ok(Self { base: array(&descriptor.getattr(intern!(py, "base"))?)?, shape, strides, block_shape, pads_with_nan })
    }
}

pub fn array<'py>(value: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    match Array::of_any(value)? {
        Some(array) => Ok(array),
        None => Err(PyTypeError::new_err(format!("expected an array, not a {}", value.get_type().name()?))),
    }
}

/// A plain `int` of at most 64 signed bits.
#[inline(always)]
pub fn small_integer(value: &Bound<'_, PyAny>) -> Option<i64> {
    let (value, mut overflow) = (value.cast_exact::<PyInt>().ok()?, 0);
    // SAFETY: the object is alive, and as it is an `int` the call raises nothing.
    let int = unsafe { ffi::PyLong_AsLongLongAndOverflow(value.as_ptr(), &mut overflow) };
    (overflow == 0).then_some(int)
}

pub fn integer(value: &Bound<'_, PyAny>) -> PyResult<i128> {
    // Reading 128 bits is slow under the stable ABI.
    value.extract::<i64>().map(i128::from).or_else(|_| value.extract())
}

pub fn integer_bits(dtype: DType, int: i128) -> PyResult<u64> {
    let values = 1i128 << dtype.bits();
    if !if dtype.is_signed() { -values / 2..values / 2 } else { 0..values }.contains(&int) {
        return Err(PyValueError::new_err(format!("{int} does not fit in {dtype}")));
    }
    Ok(int as u64 & u64::MAX >> (64 - dtype.bits()))
}

pub fn number_bits(dtype: DType, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    if let (DType::INT32, Some(Ok(int))) = (dtype, small_integer(value).map(i32::try_from)) {
        Ok(int.cast_unsigned().into())
    } else if dtype == DType::INT1 {
        Ok(value.is_truthy()?.into())
    } else if dtype.is_int() {
        integer_bits(dtype, integer(value)?)
    } else {
        let scalar = dtype.scalar().ok_or_else(|| PyTypeError::new_err(format!("{dtype} is not supported")))?;
        Ok(scalar.from_f64(value.extract()?))
    }
}
