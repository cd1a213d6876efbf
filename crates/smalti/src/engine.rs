//! ONNX models.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, slice};

use crate::{DType, Device, Element, Error, ErrorKind, Result};

/// The type in which an engine multiplies float32 tensors, and stores them between kernels.
///
/// It parses from `fp32`, `fp16` and `bf16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision(smalti_engine::Precision);

impl Precision {
    /// Full float32, never TF32.
    pub const FP32: Self = Self(smalti_engine::Precision::Fp32);
    /// float16, with sums and norms in float32.
    pub const FP16: Self = Self(smalti_engine::Precision::Fp16);
    /// bfloat16, with sums and norms in float32.
    pub const BF16: Self = Self(smalti_engine::Precision::Bf16);
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(Self(name.parse()?))
    }
}

/// An engine's input or output, in the host's memory and in row-major order. A clone shares the elements.
#[derive(Clone, PartialEq)]
pub struct Array(smalti_engine::Array);

impl Array {
    /// With a copy of `values`, which must be as many as the shape holds.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        // SAFETY: elements have no padding.
        let bytes: &[u8] = unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) };
        let shape = Vec::from_iter(shape.iter().map(|&size| size as u64));
        smalti_engine::Array::new(T::DTYPE.inner(), &shape, bytes.to_vec()).map(Self).map_err(Error::argument)
    }

    /// The size of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.0.shape().iter().map(|&size| size as usize).collect()
    }

    /// A copy of the elements, if they are of the type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.0.dtype() != T::DTYPE.inner() {
            return Err(Error::argument(format!("the array holds {}, not {:?}", self.0.dtype_name(), T::DTYPE)));
        }
        let element = |bytes: &[u8]| {
            let truth = [u8::from(bytes[0] != 0)];
            let bytes = if T::DTYPE == DType::Bool { &truth } else { bytes };
            // SAFETY: these are one element's bytes, and any bytes are an element, but for a boolean's.
            unsafe { bytes.as_ptr().cast::<T>().read_unaligned() }
        };
        Ok(self.0.bytes().chunks_exact(size_of::<T>()).map(element).collect())
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({}, {:?})", self.0.dtype_name(), self.0.shape())
    }
}

/// An ONNX model on a device. Any number of threads may run it at once.
///
/// Kernels are compiled when a run first meets a set of shapes. A run waits for its results, on the default stream.
///
/// ```
/// use smalti::{Array, Device, Engine};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/stored/version1.engine");
/// let engine = Engine::load(path, Device::best()?)?; // y = relu(x @ w + b)
/// let outputs = engine.run(&[("x", Array::new(&[1, 2], &[1f32, 2.0])?)])?;
/// assert_eq!(outputs["y"].to_vec::<f32>()?, [10.0, 0.0, 16.0]);
/// # Ok::<(), smalti::Error>(())
/// ```
pub struct Engine(smalti_engine::Engine);

impl Engine {
    /// From an ONNX file, and any external data in its folder.
    pub fn build(path: impl AsRef<Path>, device: Device, precision: Precision) -> Result<Self> {
        Ok(Self(smalti_engine::Engine::build(path.as_ref(), device.target, precision.0)?))
    }

    /// From a file that [`Engine::save`] or `smalti build` wrote, on any device and with this release or an earlier one.
    pub fn load(path: impl AsRef<Path>, device: Device) -> Result<Self> {
        Ok(Self(smalti_engine::Engine::load(path.as_ref(), device.target)?))
    }

    /// The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Ok(self.0.save(path.as_ref())?)
    }

    /// The names of the inputs, in the model's order.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.0.inputs().iter().map(|port| port.name.as_str())
    }

    /// The names of the outputs, in the model's order.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.0.outputs().iter().map(|port| port.name.as_str())
    }

    /// Takes every input and gives every output, by name.
    pub fn run(&self, inputs: &[(&str, Array)]) -> Result<BTreeMap<String, Array>> {
        let inputs = Vec::from_iter(inputs.iter().map(|(name, array)| (*name, array.0.clone())));
        Ok(self.outputs().map(String::from).zip(self.0.run(&inputs)?.into_iter().map(Array)).collect())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({}, {})", self.0.target(), self.0.precision().name())
    }
}

#[doc(hidden)]
impl From<smalti_engine::Error> for Error {
    fn from(error: smalti_engine::Error) -> Self {
        match error {
            smalti_engine::Error::Runtime(error) => error.into(),
            smalti_engine::Error::Input(_) => Self::argument(error),
            smalti_engine::Error::Io { .. } => Self::new(ErrorKind::File, error),
            _ => Self::new(ErrorKind::Model, error),
        }
    }
}
