//! Runs kernels on buffers of the test's own.

use std::ops::Range;

use smalti_num::Scalar;
use smalti_simt::sim::{self, Config, Fault};
use smalti_simt::{Argument, Kernel, Swizzle, TensorMap};

/// Global memory.
#[derive(Default)]
pub struct Device {
    storage: Vec<Vec<u128>>,
    buffers: Vec<Range<u64>>,
    pub config: Config,
}

impl Device {
    /// The address of a new buffer of elements with these bit patterns.
    pub fn upload(&mut self, ty: Scalar, elements: impl IntoIterator<Item = u64>) -> u64 {
        let bytes: Vec<u8> =
            elements.into_iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(ty.bytes() as usize)).collect();
        let chunk = |chunk: &[u8]| chunk.iter().rfold(0, |high, &byte| high << 8 | u128::from(byte));
        let mut storage: Vec<u128> = bytes.chunks(16).map(chunk).collect();
        let address = storage.as_mut_ptr() as u64;
        self.storage.push(storage);
        self.buffers.push(address..address + bytes.len() as u64);
        address
    }

    pub fn download(&self, ty: Scalar, address: u64) -> Vec<u64> {
        let index = self.buffers.iter().position(|buffer| buffer.start == address).unwrap();
        let len = (self.buffers[index].end - address) as usize;
        let bytes: Vec<u8> = self.storage[index].iter().flat_map(|chunk| chunk.to_le_bytes()).take(len).collect();
        let element = |bytes: &[u8]| bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
        bytes.chunks(ty.bytes() as usize).map(element).collect()
    }

    pub fn run(&mut self, kernel: &Kernel, grid: [u32; 3], arguments: &[Argument]) -> Result<(), Fault> {
        // SAFETY: the buffers are this device's, which is borrowed for the whole call.
        unsafe { sim::run(kernel, grid, arguments, &self.buffers, &self.config) }
    }
}

/// A map of a dense matrix. Sizes are `[columns, rows]`.
pub fn matrix_map(base: u64, ty: Scalar, [columns, rows]: [u32; 2], tile: [u32; 2], swizzle: Swizzle) -> TensorMap {
    TensorMap {
        base,
        element_bytes: ty.bytes(),
        rank: 2,
        extents: [columns.into(), rows.into(), 0, 0, 0],
        strides: [0, (columns * ty.bytes()).into(), 0, 0, 0],
        box_size: [tile[0], tile[1], 0, 0, 0],
        swizzle,
    }
}

/// Integers from -4 to 4 in no pattern. Every type holds them, and F32 their sums, exactly.
pub fn small(matrix: u32, line: u32, k: u32) -> f64 {
    let mixed = (matrix << 24 | line << 12 | k).wrapping_mul(0x9e37_79b9);
    f64::from((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 16) % 9.0 - 4.0
}

/// An element of the product of matrices 0 and 1 of [`small`].
pub fn product(row: u32, column: u32, depth: u32) -> f64 {
    (0..depth).map(|k| small(0, row, k) * small(1, column, k)).sum::<f64>() + 0.0
}

pub fn encode(ty: Scalar, value: f64) -> u64 {
    if ty.is_int() { ty.truncate(value as i64 as u64) } else { ty.from_f64(value) }
}

/// Row-major elements.
pub fn table<T>(rows: u32, columns: u32, element: impl Fn(u32, u32) -> T) -> Vec<T> {
    (0..rows * columns).map(|index| element(index / columns, index % columns)).collect()
}
