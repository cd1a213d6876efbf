//! Typed memory on a device.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::{fmt, slice};

use crate::argument::Array;
use crate::{DType, Device, Element, Error, ErrorKind, Result, Tensor, TensorMut};

/// How many zeros go to a GPU at once.
const ZEROS: usize = 16 << 20;

/// Elements in a device's memory, made by [`Device::zeros`], [`Device::upload`] or [`Buffer::from_raw`].
///
/// Reading and writing first wait for all work on the device, and so does dropping a buffer that owns its memory.
pub struct Buffer<T> {
    device: Device,
    memory: ManuallyDrop<smalti_runtime::Buffer>,
    owns_memory: bool,
    elements: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// On a GPU its contents are whatever was there.
    pub(crate) fn allocate(device: Device, len: usize) -> Result<Self> {
        let too_many = || Error::new(ErrorKind::Device, format!("cannot allocate {len} elements"));
        let memory = smalti_runtime::Buffer::allocate(device.target, bytes_of::<T>(len).ok_or_else(too_many)?)?;
        Ok(Self { device, memory: ManuallyDrop::new(memory), owns_memory: true, elements: PhantomData })
    }

    pub(crate) fn zeros(device: Device, len: usize) -> Result<Self> {
        let mut buffer = Self::allocate(device, len)?;
        if device.is_gpu() {
            let zeros = vec![T::default(); len.min(ZEROS)];
            (0..len).step_by(ZEROS).try_for_each(|at| buffer.write(at, &zeros[..ZEROS.min(len - at)]))?;
        }
        Ok(buffer)
    }

    /// The caller's own memory, which the buffer does not free. This is cheap enough to do for each launch.
    ///
    /// # Safety
    /// The device can read and write `len` elements at `address` for as long as the buffer lives, and until the work
    /// that was given the buffer has run. The caller's own uses of them are ordered against that work.
    pub unsafe fn from_raw(device: Device, address: *mut T, len: usize) -> Result<Self> {
        let start = address.expose_provenance();
        let bytes = bytes_of::<T>(len).filter(|&bytes| start.checked_add(bytes).is_some());
        let Some(bytes) = bytes.filter(|&bytes| address.is_aligned() && (bytes == 0 || start != 0)) else {
            return Err(Error::argument(format!("{len} elements of {:?} cannot lie at {address:p}", T::DTYPE)));
        };
        // SAFETY: the caller's promise, and `drop` leaves it alone.
        let memory = unsafe { smalti_runtime::Buffer::borrowed(device.target, start as u64, bytes)? };
        Ok(Self { device, memory, owns_memory: false, elements: PhantomData })
    }

    /// The device that it was made on.
    pub fn device(&self) -> Device {
        self.device
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        let addresses = self.memory.addresses();
        (addresses.end - addresses.start) as usize / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its address as the device sees it, for other libraries. smalti allocates at multiples of 256.
    pub fn as_raw(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.memory.addresses().start as usize)
    }

    /// Replaces the elements from `offset` on.
    pub fn write(&mut self, offset: usize, values: &[T]) -> Result<()> {
        let offset = self.locate(offset, values.len())?;
        // SAFETY: elements have no padding.
        let bytes = unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) };
        Ok(self.memory.write(offset, bytes)?)
    }

    /// Fills `values` with the elements from `offset` on.
    pub fn read(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let offset = self.locate(offset, values.len())?;
        // SAFETY: any bytes are an element, once the booleans below have been mended.
        let bytes = unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast::<u8>(), size_of_val(values)) };
        let outcome = self.memory.read(offset, bytes);
        if T::DTYPE == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(outcome?)
    }

    /// All its elements.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len()];
        self.read(0, &mut values)?;
        Ok(values)
    }

    /// All of it, as a row-major array of this shape.
    pub fn view(&self, shape: &[usize]) -> Result<Tensor<'_>> {
        Tensor::dense(self.array(), shape)
    }

    /// As [`Buffer::view`], for an operator to write.
    pub fn view_mut(&mut self, shape: &[usize]) -> Result<TensorMut<'_>> {
        self.view(shape).map(TensorMut)
    }

    /// The array whose first element is at `offset`. The offset and the strides count elements.
    pub fn strided(&self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Tensor<'_>> {
        Tensor::strided(self.array(), offset, shape, strides)
    }

    /// As [`Buffer::strided`], for an operator to write.
    pub fn strided_mut(&mut self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<TensorMut<'_>> {
        self.strided(offset, shape, strides).map(TensorMut)
    }

    #[inline]
    pub(crate) fn array(&self) -> Array {
        let (memory, all) = (self.device.memory(), self.memory.addresses());
        Array { memory, dtype: T::DTYPE, address: all.start, allocation: [all.start, all.end], is_read_only: false }
    }

    /// The offset in bytes.
    fn locate(&self, offset: usize, count: usize) -> Result<usize> {
        let len = self.len();
        if offset.checked_add(count).is_none_or(|end| end > len) {
            return Err(Error::argument(format!("{count} elements at offset {offset} do not fit a buffer of {len}")));
        }
        Ok(offset * size_of::<T>())
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.owns_memory {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

fn bytes_of<T>(len: usize) -> Option<usize> {
    len.checked_mul(size_of::<T>())
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {:?} on {})", self.len(), T::DTYPE, self.device)
    }
}
