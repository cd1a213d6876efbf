//! What a launch is given: a grid and arguments.

use half::{bf16, f16};
use smalti_runtime::Target;

use crate::{Buffer, DType, Element, Error, Result, Tensor, TensorMut};

/// A launch's arguments, each converted to an [`Argument`].
#[macro_export]
macro_rules! args {
    ($($argument:expr),* $(,)?) => {
        &[$($crate::Argument::from($argument)),*]
    };
}

/// The value of one of a kernel's parameters. [`args!`] makes them.
///
/// They mean what they would from Python, unless the parameter has an annotation or is in the signature:
///
/// | From | In the kernel | New code is made for |
/// | --- | --- | --- |
/// | `&Buffer`, `&Tensor`, `&mut TensorMut`; on the CPU a slice | A pointer to the first element | Its type, and whether 16 divides the address |
/// | Any integer | `int32` if it fits, else `int64`, else `uint64`; 1 is a constant | That type, being 1, being a multiple of 16 |
/// | Any float; `bool` | `float32`; `int1` | Its type |
/// | `None`, `&str`, [`DType`], and all for a `tl.constexpr` | A constant | Its value |
#[derive(Clone, Copy, Debug)]
pub struct Argument<'a>(pub(crate) Value<'a>);

#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(&'a str),
    Type(DType),
    Array(Array),
    Tuple(&'a [Argument<'a>]),
    Descriptor(&'a Tensor<'a>, &'a [usize], Padding),
}

/// An address in some memory.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub memory: Target,
    pub dtype: DType,
    pub address: u64,
    /// The start and the end of all that may be reached from it.
    pub allocation: [u64; 2],
    pub is_read_only: bool,
}

impl Array {
    pub fn of_slice<T: Element>(values: &[T]) -> Self {
        Self::on_host(values.as_ptr(), values.len(), true)
    }

    pub fn of_mutable_slice<T: Element>(values: &mut [T]) -> Self {
        Self::on_host(values.as_mut_ptr().cast_const(), values.len(), false)
    }

    fn on_host<T: Element>(start: *const T, len: usize, is_read_only: bool) -> Self {
        let address = start.expose_provenance() as u64;
        let allocation = [address, address + (len * size_of::<T>()) as u64];
        Self { memory: Target::Cpu, dtype: T::DTYPE, address, allocation, is_read_only }
    }

    /// The elements from the address on.
    pub fn len(&self) -> usize {
        (self.allocation[1] - self.address) as usize / self.dtype.size()
    }
}

/// What a tensor descriptor loads from outside its tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// Zeros.
    #[default]
    Zero,
    /// NaNs.
    NaN,
}

impl<'a> Argument<'a> {
    /// Python's `None`.
    pub const NONE: Self = Self(Value::None);

    /// A tuple. Tuples nest at most 32 deep.
    pub fn tuple(items: &'a [Argument<'a>]) -> Self {
        Self(Value::Tuple(items))
    }

    /// A tensor descriptor made on the host, as by Triton's `TensorDescriptor.from_tensor`.
    pub fn descriptor(tensor: &'a Tensor<'a>, block_shape: &'a [usize], padding: Padding) -> Self {
        Self(Value::Descriptor(tensor, block_shape, padding))
    }
}

macro_rules! conversions {
    ($($source:ty: $value:expr;)*) => {$(
        impl<'a> From<$source> for Argument<'a> {
            #[inline]
            fn from(given: $source) -> Self {
                Self($value(given))
            }
        }
    )*};
}

macro_rules! integers {
    ($($integer:ty),*) => { conversions! { $($integer: |value| Value::Int(value as i128);)* } };
}

integers!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);

conversions! {
    bool: Value::Bool;
    f64: Value::Float;
    f32: |value| Value::Float(f64::from(value));
    f16: |value| Value::Float(f64::from(value));
    bf16: |value| Value::Float(f64::from(value));
    DType: Value::Type;
    &'a str: Value::Text;
    &'a Tensor<'_>: |tensor: &Tensor| Value::Array(tensor.array);
    &'a mut TensorMut<'_>: |tensor: &mut TensorMut| Value::Array(tensor.0.array);
}

impl<'a, T: Element> From<&'a Buffer<T>> for Argument<'a> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(Value::Array(buffer.array()))
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for Argument<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self::from(&*buffer)
    }
}

/// A launch refuses it where the kernel may write.
impl<'a, T: Element> From<&'a [T]> for Argument<'a> {
    fn from(values: &'a [T]) -> Self {
        Self(Value::Array(Array::of_slice(values)))
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Argument<'a> {
    fn from(values: &'a mut [T]) -> Self {
        Self(Value::Array(Array::of_mutable_slice(values)))
    }
}

impl<'a, T: Into<Argument<'a>>> From<Option<T>> for Argument<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::NONE, Into::into)
    }
}

/// How many programs run along each axis. It is made from a `usize`, or an array of up to three.
///
/// Each is below 2^31, and on a GPU the second and the third are at most 65535. An empty grid runs nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid([usize; 3]);

impl Grid {
    #[inline]
    pub(crate) fn sizes(self) -> Result<[u32; 3]> {
        if self.0.iter().any(|&size| size > i32::MAX as usize) {
            return Err(Error::argument(format!("the grid {:?} must have sizes below 2**31", self.0)));
        }
        Ok(self.0.map(|size| size as u32))
    }
}

impl From<usize> for Grid {
    fn from(programs: usize) -> Self {
        Self([programs, 1, 1])
    }
}

impl<const AXES: usize> From<[usize; AXES]> for Grid {
    fn from(sizes: [usize; AXES]) -> Self {
        const { assert!(AXES <= 3, "a grid has at most three axes") };
        Self(std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(1)))
    }
}
