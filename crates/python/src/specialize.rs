//! Splits a launch's arguments into what the code is specialised on and what it is given at run time.
//!
//! The first part is a flat list of tokens, which is cheap to hash. The front end's arguments are decoded from that
//! same list, so the code can depend on nothing that the key leaves out.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use smalti_front::{Argument, Constant, DType};

use crate::arrays::{Array, is_numpy_scalar};
use crate::host::PythonHost;
use crate::package::{CONSTEXPR, DESCRIPTOR, DTYPE, JIT};
use crate::signature::Parameter;

const MAX_NESTING: u32 = 32;
/// Triton's one divisor, for integers and addresses.
const DIVISOR: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Token {
    /// A run-time value and its divisor.
    Value(DType, u32),
    None,
    Bool(bool),
    Int(i64),
    Float(u64),
    /// Any other constant, by its number in [`Objects`].
    Object(usize),
    /// This many items follow.
    Tuple(usize),
    /// The base follows, and then for each axis its size, then its stride, then its block size.
    Descriptor {
        rank: usize,
        pads_with_nan: bool,
    },
}

/// Numbers the constants that fit no token. Equal objects of one class get one number.
pub struct Objects {
    numbers: Py<PyDict>,
    all: boxcar::Vec<Py<PyAny>>,
}

impl Objects {
    pub fn new(py: Python<'_>) -> Self {
        Self { numbers: PyDict::new(py).unbind(), all: boxcar::Vec::new() }
    }

    fn number(&self, object: &Bound<'_, PyAny>) -> PyResult<usize> {
        let (numbers, key) = (self.numbers.bind(object.py()), (object.get_type(), object));
        if let Some(number) = numbers.get_item(&key)? {
            return number.extract();
        }
        let number = self.all.push(object.clone().unbind());
        numbers.set_item(key, number).map(|()| number)
    }
}

/// An array among the arguments.
pub struct Pointer<'a, 'py> {
    /// Its position among the run-time values.
    pub index: usize,
    pub parameter: &'a str,
    pub array: Array<'py>,
}

pub struct Specialized<'a, 'py> {
    objects: &'a Objects,
    pub tokens: SmallVec<[Token; 32]>,
    /// The bit pattern of each `Token::Value`.
    pub values: SmallVec<[u64; 32]>,
    pub pointers: SmallVec<[Pointer<'a, 'py>; 8]>,
}

impl<'a, 'py> Specialized<'a, 'py> {
    pub fn new(objects: &'a Objects) -> Self {
        Self { objects, tokens: SmallVec::new(), values: SmallVec::new(), pointers: SmallVec::new() }
    }

    pub fn add(&mut self, parameter: &'a Parameter, value: &Bound<'py, PyAny>) -> PyResult<()> {
        match parameter.annotation {
            _ if parameter.is_constexpr => self.constant(value, MAX_NESTING),
            Some(dtype) => self.annotated(parameter, dtype, value),
            None => self.inferred(parameter, value, MAX_NESTING),
        }
    }

    fn constant(&mut self, value: &Bound<'py, PyAny>, nesting: u32) -> PyResult<()> {
        let py = value.py();
        let token = if let Ok(flag) = value.cast::<PyBool>() {
            Token::Bool(flag.is_true())
        } else if let Some(int) = value.cast_exact::<PyInt>().ok().and_then(|int| int.extract().ok()) {
            Token::Int(int)
        } else if value.is_none() {
            Token::None
        } else if let Ok(float) = value.cast::<PyFloat>() {
            Token::Float(float.value().to_bits())
        } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
            let items = value.try_iter()?.collect::<PyResult<SmallVec<[_; 8]>>>()?;
            self.tokens.push(Token::Tuple(items.len()));
            return items.iter().try_for_each(|item| self.constant(item, deeper(nesting)?));
        } else if CONSTEXPR.includes(value)? {
            return self.constant(&value.getattr(intern!(py, "value"))?, deeper(nesting)?);
        } else if is_numpy_scalar(value) {
            return self.constant(&value.call_method0("item")?, deeper(nesting)?);
        } else if Array::of(value)?.is_some() {
            return Err(PyTypeError::new_err("an array cannot be a constexpr"));
        } else {
            Token::Object(self.objects.number(value)?)
        };
        self.tokens.push(token);
        Ok(())
    }

    fn inferred(&mut self, parameter: &'a Parameter, value: &Bound<'py, PyAny>, nesting: u32) -> PyResult<()> {
        if let Ok(flag) = value.cast::<PyBool>() {
            self.value(DType::INT1, flag.is_true().into(), false);
        } else if value.is_instance_of::<PyInt>() {
            match integer(value)? {
                1 if parameter.specialize => self.tokens.push(Token::Int(1)),
                int => {
                    let dtype = [DType::INT32, DType::INT64].into_iter().find(|&dtype| holds(dtype, int));
                    self.integer(parameter, dtype.unwrap_or(DType::UINT64), int)?;
                }
            }
        } else if let Some(array) = Array::of(value)? {
            self.pointer(parameter, array.element, array)?;
        } else if let Ok(float) = value.cast::<PyFloat>() {
            self.value(DType::FP32, (float.value() as f32).to_bits().into(), false);
        } else if value.is_none() {
            self.tokens.push(Token::None);
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            self.tokens.push(Token::Tuple(tuple.len()));
            tuple.iter().try_for_each(|item| self.inferred(parameter, &item, deeper(nesting)?))?;
        } else if DESCRIPTOR.includes(value)? {
            self.descriptor(parameter, value)?;
        } else if is_numpy_scalar(value) {
            self.inferred(parameter, &value.call_method0("item")?, deeper(nesting)?)?;
        } else if value.is_instance_of::<PyString>()
            || CONSTEXPR.includes(value)?
            || DTYPE.includes(value)?
            || JIT.includes(value)?
        {
            self.constant(value, nesting)?;
        } else if let Some(array) = Array::of_unusual(value)? {
            self.pointer(parameter, array.element, array)?;
        } else {
            return Err(PyTypeError::new_err(format!(
                "a {} cannot be passed to a kernel; pass an array, a number, None or a tuple of them, or annotate the \
                 parameter with tl.constexpr",
                value.get_type().name()?
            )));
        }
        Ok(())
    }

    fn annotated(&mut self, parameter: &'a Parameter, dtype: DType, value: &Bound<'py, PyAny>) -> PyResult<()> {
        if let Some(element) = dtype.pointee() {
            if value.is_none() || value.is_instance_of::<PyInt>() {
                let address = value.extract::<Option<u64>>()?.unwrap_or(0);
                self.value(dtype, address, parameter.specialize_alignment);
                return Ok(());
            }
            return self.pointer(parameter, element, array(value)?);
        }
        if value.is_none() {
            self.tokens.push(Token::None);
        } else if Array::of(value)?.is_some() {
            return Err(PyTypeError::new_err(format!("it is annotated as {dtype}, and was given an array")));
        } else if dtype == DType::INT1 {
            self.value(dtype, value.is_truthy()?.into(), false);
        } else if dtype.is_int() {
            self.integer(parameter, dtype, integer(value)?)?;
        } else {
            let scalar = dtype.scalar().ok_or_else(|| PyTypeError::new_err(format!("{dtype} is not supported")))?;
            self.value(dtype, scalar.from_f64(value.extract()?), false);
        }
        Ok(())
    }

    fn descriptor(&mut self, parameter: &'a Parameter, descriptor: &Bound<'py, PyAny>) -> PyResult<()> {
        let py = descriptor.py();
        let by_axis = |name| descriptor.getattr(name)?.extract::<Vec<i64>>();
        let (shape, strides) = (by_axis(intern!(py, "shape"))?, by_axis(intern!(py, "strides"))?);
        let (block_shape, rank) = (by_axis(intern!(py, "block_shape"))?, shape.len());
        if strides.len() != rank || block_shape.len() != rank {
            return Err(PyValueError::new_err("the descriptor's shape, strides and block_shape differ in length"));
        }
        self.tokens
            .push(Token::Descriptor { rank, pads_with_nan: descriptor.getattr(intern!(py, "padding"))?.eq("nan")? });
        let base = array(&descriptor.getattr(intern!(py, "base"))?)?;
        self.pointer(parameter, base.element, base)?;
        shape.into_iter().try_for_each(|size| self.integer(parameter, DType::INT32, size.into()))?;
        for stride in strides {
            match stride {
                1 => self.tokens.push(Token::Int(1)),
                _ => self.integer(parameter, DType::INT64, stride.into())?,
            }
        }
        self.tokens.extend(block_shape.into_iter().map(Token::Int));
        Ok(())
    }

    fn integer(&mut self, parameter: &Parameter, dtype: DType, int: i128) -> PyResult<()> {
        if !holds(dtype, int) {
            return Err(PyValueError::new_err(format!("{int} does not fit in {dtype}")));
        }
        self.value(dtype, int as u64 & u64::MAX >> (64 - dtype.bits()), parameter.specialize_alignment);
        Ok(())
    }

    fn pointer(&mut self, parameter: &'a Parameter, element: DType, array: Array<'py>) -> PyResult<()> {
        let (address, index) = (array.address, self.values.len());
        if !address.is_multiple_of(element.bits().div_ceil(8).into()) {
            return Err(PyValueError::new_err(format!(
                "the array's address is not aligned for {element}; pass a copy"
            )));
        }
        self.pointers.push(Pointer { index, parameter: &parameter.name, array });
        self.value(element.pointer_to(), address, parameter.specialize_alignment);
        Ok(())
    }

    fn value(&mut self, dtype: DType, bits: u64, notes_divisor: bool) {
        let divides = notes_divisor && bits.is_multiple_of(DIVISOR.into());
        self.tokens.push(Token::Value(dtype, if divides { DIVISOR } else { 1 }));
        self.values.push(bits);
    }

    /// One for each parameter.
    pub fn arguments(&self, py: Python<'py>, host: &mut PythonHost<'py>) -> PyResult<Vec<Argument>> {
        let mut decoder = Decoder { py, tokens: &self.tokens, objects: self.objects, host };
        std::iter::from_fn(|| (!decoder.tokens.is_empty()).then(|| decoder.argument())).collect()
    }
}

struct Decoder<'a, 'py> {
    py: Python<'py>,
    tokens: &'a [Token],
    objects: &'a Objects,
    host: &'a mut PythonHost<'py>,
}

impl Decoder<'_, '_> {
    fn argument(&mut self) -> PyResult<Argument> {
        Ok(match *self.tokens.split_off_first().expect("a token announces only items that follow") {
            Token::Value(dtype, divisor) => Argument::Value { dtype, divisor },
            Token::None => Argument::Constant(Constant::None),
            Token::Bool(flag) => Argument::Constant(Constant::Bool(flag)),
            Token::Int(int) => Argument::Constant(Constant::Int(int.into())),
            Token::Float(bits) => Argument::Constant(Constant::Float(f64::from_bits(bits))),
            Token::Object(number) => Argument::Constant(self.host.constant(self.objects.all[number].bind(self.py))?),
            Token::Tuple(count) => {
                let items = self.arguments(count)?;
                let constants = items.iter().map(|item| as_constant(item).cloned()).collect::<Option<_>>();
                constants.map_or(Argument::Tuple(items), |constants| Argument::Constant(Constant::Tuple(constants)))
            }
            Token::Descriptor { rank, pads_with_nan } => {
                let (base, shape, strides) = (Box::new(self.argument()?), self.arguments(rank)?, self.arguments(rank)?);
                let size = |size: &Argument| match as_constant(size) {
                    Some(&Constant::Int(size @ 1..=0x7fff_ffff)) => Ok(size as u32),
                    _ => Err(PyValueError::new_err("a descriptor's block_shape must hold positive 32-bit integers")),
                };
                let block_shape = self.arguments(rank)?.iter().map(size).collect::<PyResult<_>>()?;
                Argument::Descriptor { base, shape, strides, block_shape, pads_with_nan }
            }
        })
    }

    fn arguments(&mut self, count: usize) -> PyResult<Vec<Argument>> {
        (0..count).map(|_| self.argument()).collect()
    }
}

fn as_constant(argument: &Argument) -> Option<&Constant> {
    if let Argument::Constant(constant) = argument { Some(constant) } else { None }
}

fn array<'py>(value: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    match Array::of_any(value)? {
        Some(array) => Ok(array),
        None => Err(PyTypeError::new_err(format!("expected an array, not a {}", value.get_type().name()?))),
    }
}

fn integer(value: &Bound<'_, PyAny>) -> PyResult<i128> {
    // Reading 128 bits is slow under the stable ABI.
    value.extract::<i64>().map(i128::from).or_else(|_| value.extract())
}

fn holds(dtype: DType, int: i128) -> bool {
    let values = 1i128 << dtype.bits();
    if dtype.is_signed() { (-values / 2..values / 2).contains(&int) } else { (0..values).contains(&int) }
}

fn deeper(nesting: u32) -> PyResult<u32> {
    nesting.checked_sub(1).ok_or_else(|| PyValueError::new_err(format!("tuples may nest at most {MAX_NESTING} deep")))
}
