//! Splits a launch's arguments into what the code is specialised on and what it is given at run time.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use smalti_front::DType;

use crate::arrays::torch::{self, Torch};
use crate::arrays::{Array, is_numpy_scalar};
use crate::host::record_class;
use crate::package::{CONSTEXPR, DESCRIPTOR, DTYPE, JIT};
use crate::signature::Parameter;
use crate::tokens::{Objects, Token};
use crate::values::{Descriptor, Values, array, integer, integer_bits, number_bits, small_integer};

const MAX_NESTING: u32 = 32;
/// Triton's one divisor, for integers and addresses.
const DIVISOR: u32 = 16;

pub struct Specialized<'a, 'py> {
    objects: &'a Objects,
    pub tokens: SmallVec<[Token; 64]>,
    /// One for each `Token::Value`.
    pub values: Values<'a, 'py>,
}

impl<'a, 'py> Specialized<'a, 'py> {
    pub fn new(objects: &'a Objects) -> Self {
        Self { objects, tokens: SmallVec::new(), values: Values::default() }
    }

    /// Plain integers and tensors, which most arguments are, go the shortest way.
    #[inline(always)]
    pub fn add(&mut self, parameter: &'a Parameter, value: &Bound<'py, PyAny>) -> PyResult<()> {
        match (parameter.annotation, small_integer(value)) {
            (_, Some(int)) if parameter.is_constexpr => self.tokens.push(Token::Int(int)),
            _ if parameter.is_constexpr => self.constant(value, MAX_NESTING)?,
            (Some(dtype), _) => self.annotated(parameter, dtype, value)?,
            (None, Some(int)) => self.inferred_integer(parameter, int),
            (None, None) => match Torch::get(value.py()).and_then(|torch| torch.view(value)) {
                Some(view) => self.pointer(parameter, view.1, torch::array(value, view))?,
                None => self.inferred(parameter, value, MAX_NESTING)?,
            },
        }
        Ok(())
    }

    /// Adds the tokens of a `Declaration` of `smalti.compiler._signature`, and no values.
    pub fn declare(&mut self, declaration: &Bound<'py, PyAny>) -> PyResult<()> {
        self.declared(declaration, MAX_NESTING)
    }

    fn declared(&mut self, declaration: &Bound<'py, PyAny>, nesting: u32) -> PyResult<()> {
        let (kind, content) = (declaration.get_item(0)?, declaration.get_item(1)?);
        let token = match kind.extract::<&str>()? {
            "value" => {
                let dtype = content.extract::<&str>()?.parse().map_err(PyValueError::new_err)?;
                Token::Value(dtype, declaration.get_item(2)?.extract()?)
            }
            "tuple" => Token::Tuple(content.len()?),
            "named" => Token::Named(self.objects.number(&declaration.get_item(2)?)?),
            "descriptor" => {
                Token::Descriptor { rank: content.len()? / 3, pads_with_nan: declaration.get_item(2)?.is_truthy()? }
            }
            _ => return self.constant(&content, nesting),
        };
        self.tokens.push(token);
        (0..token.parts()).try_for_each(|at| self.declared(&content.get_item(at)?, deeper(nesting)?))
    }

    fn constant(&mut self, value: &Bound<'py, PyAny>, nesting: u32) -> PyResult<()> {
        let py = value.py();
        let token = if let Ok(flag) = value.cast::<PyBool>() {
            Token::Bool(flag.is_true())
        } else if let Some(int) = small_integer(value) {
            Token::Int(int)
        } else if value.is_none() {
            Token::None
        } else if let Ok(float) = value.cast::<PyFloat>() {
            Token::Float(float.value().to_bits())
        } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
            let items = value.try_iter()?.collect::<PyResult<SmallVec<[_; 8]>>>()?;
            self.begin_tuple(value, items.len())?;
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
            let int = integer(value)?;
            match i64::try_from(int) {
                Ok(int) => self.inferred_integer(parameter, int),
                Err(_) => self.integer(parameter, DType::UINT64, int)?,
            }
        } else if value.is_none() {
            self.tokens.push(Token::None);
        } else if let Ok(float) = value.cast::<PyFloat>() {
            self.value(DType::FP32, (float.value() as f32).to_bits().into(), false);
        } else if let Some(array) = Array::of(value)? {
            self.pointer(parameter, array.element, array)?;
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            self.begin_tuple(value, tuple.len())?;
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

    fn begin_tuple(&mut self, tuple: &Bound<'py, PyAny>, count: usize) -> PyResult<()> {
        if !tuple.is_exact_instance_of::<PyTuple>()
            && let Some(class) = record_class(tuple)?
        {
            self.tokens.push(Token::Named(self.objects.number(&class)?));
        }
        self.tokens.push(Token::Tuple(count));
        Ok(())
    }

    #[inline(always)]
    fn inferred_integer(&mut self, parameter: &Parameter, int: i64) {
        match i32::try_from(int) {
            Ok(1) if parameter.specialize => self.tokens.push(Token::Int(1)),
            Ok(int) => self.value(DType::INT32, int.cast_unsigned().into(), parameter.specialize_alignment),
            Err(_) => self.value(DType::INT64, int.cast_unsigned(), parameter.specialize_alignment),
        }
    }

    fn annotated(&mut self, parameter: &'a Parameter, dtype: DType, value: &Bound<'py, PyAny>) -> PyResult<()> {
        if let Some(element) = dtype.pointee() {
            if !(value.is_none() || value.is_instance_of::<PyInt>()) {
                return self.pointer(parameter, element, array(value)?);
            }
            self.value(dtype, value.extract::<Option<u64>>()?.unwrap_or(0), parameter.specialize_alignment);
        } else if value.is_none() {
            self.tokens.push(Token::None);
        } else if Array::of(value)?.is_some() {
            return Err(PyTypeError::new_err(format!("it is annotated as {dtype}, and was given an array")));
        } else {
            let has_divisor = dtype.is_int() && dtype != DType::INT1;
            self.value(dtype, number_bits(dtype, value)?, has_divisor && parameter.specialize_alignment);
        }
        Ok(())
    }

    fn descriptor(&mut self, parameter: &'a Parameter, descriptor: &Bound<'py, PyAny>) -> PyResult<()> {
        let Descriptor { base, shape, strides, block_shape, pads_with_nan } = Descriptor::read(descriptor)?;
        self.tokens.push(Token::Descriptor { rank: shape.len(), pads_with_nan });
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
        self.value(dtype, integer_bits(dtype, int)?, parameter.specialize_alignment);
        Ok(())
    }

    #[inline(always)]
    fn pointer(&mut self, parameter: &'a Parameter, element: DType, array: Array<'py>) -> PyResult<()> {
        self.token(element.pointer_to(), array.address, parameter.specialize_alignment);
        self.values.push_array(&parameter.name, element, array)
    }

    #[inline(always)]
    fn value(&mut self, dtype: DType, bits: u64, notes_divisor: bool) {
        self.token(dtype, bits, notes_divisor);
        self.values.bits.push(bits);
    }

    #[inline(always)]
    fn token(&mut self, dtype: DType, bits: u64, notes_divisor: bool) {
        let divides = notes_divisor && bits.is_multiple_of(DIVISOR.into());
        self.tokens.push(Token::Value(dtype, if divides { DIVISOR } else { 1 }));
    }
}

fn deeper(nesting: u32) -> PyResult<u32> {
    nesting.checked_sub(1).ok_or_else(|| PyValueError::new_err(format!("tuples may nest at most {MAX_NESTING} deep")))
}
