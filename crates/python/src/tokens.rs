//! What code is specialised on, as a flat list of tokens, which is cheap to compare and to hash.
//!
//! The front end's arguments are decoded from that same list, so the code can depend on nothing that it leaves out.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use smalti_front::{Argument, Constant, DType};

use crate::host::PythonHost;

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
    /// A tuple follows, which is a named one of the class with this number in [`Objects`].
    Named(usize),
    /// The base follows, and then each axis's size, each one's stride, and each one's block size.
    Descriptor {
        rank: usize,
        pads_with_nan: bool,
    },
}

impl Token {
    /// How many of the arguments that follow are its parts.
    pub fn parts(self) -> usize {
        match self {
            Self::Tuple(count) => count,
            Self::Named(_) => 1,
            Self::Descriptor { rank, .. } => 1 + 3 * rank,
            _ => 0,
        }
    }
}

pub fn take(tokens: &mut &[Token]) -> Token {
    *tokens.split_off_first().expect("a token announces only parts that follow")
}

/// Takes one argument, with its parts.
pub fn take_argument<'a>(tokens: &mut &'a [Token]) -> &'a [Token] {
    let (whole, mut pending) = (*tokens, 1);
    while pending > 0 {
        pending = pending - 1 + take(tokens).parts();
    }
    &whole[..whole.len() - tokens.len()]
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

    pub fn number(&self, object: &Bound<'_, PyAny>) -> PyResult<usize> {
        let (numbers, key) = (self.numbers.bind(object.py()), (object.get_type(), object));
        if let Some(number) = numbers.get_item(&key)? {
            return number.extract();
        }
        let number = self.all.push(object.clone().unbind());
        numbers.set_item(key, number).map(|()| number)
    }
}

/// Takes one argument, and gives it as a `Declaration` of `smalti.compiler._signature`.
pub fn declaration<'py>(py: Python<'py>, tokens: &mut &[Token], objects: &Objects) -> PyResult<Bound<'py, PyAny>> {
    let token = take(tokens);
    let parts = (0..token.parts()).map(|_| declaration(py, tokens, objects)).collect::<PyResult<Vec<_>>>()?;
    match token {
        Token::Value(dtype, divisor) => ("value", dtype.to_string(), divisor).into_bound_py_any(py),
        Token::None => ("constant", py.None()).into_bound_py_any(py),
        Token::Bool(flag) => ("constant", flag).into_bound_py_any(py),
        Token::Int(int) => ("constant", int).into_bound_py_any(py),
        Token::Float(bits) => ("constant", f64::from_bits(bits)).into_bound_py_any(py),
        Token::Object(number) => ("constant", &objects.all[number]).into_bound_py_any(py),
        Token::Named(class) => ("named", parts, &objects.all[class]).into_bound_py_any(py),
        Token::Tuple(_) => ("tuple", parts).into_bound_py_any(py),
        Token::Descriptor { pads_with_nan, .. } => ("descriptor", parts, pads_with_nan).into_bound_py_any(py),
    }
}

/// The front end's argument for each parameter.
pub fn decode<'py>(
    py: Python<'py>,
    tokens: &[Token],
    objects: &Objects,
    host: &mut PythonHost<'py>,
) -> PyResult<Vec<Argument>> {
    let mut decoder = Decoder { py, tokens, objects, host };
    std::iter::from_fn(|| (!decoder.tokens.is_empty()).then(|| decoder.argument())).collect()
}

struct Decoder<'a, 'py> {
    py: Python<'py>,
    tokens: &'a [Token],
    objects: &'a Objects,
    host: &'a mut PythonHost<'py>,
}

impl Decoder<'_, '_> {
    fn argument(&mut self) -> PyResult<Argument> {
        Ok(match take(&mut self.tokens) {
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
            Token::Named(class) => {
                let count = take(&mut self.tokens).parts();
                Argument::Record(self.host.handle(self.objects.all[class].bind(self.py)), self.arguments(count)?)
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
