//! Lays out the tiles that are kept in a thread's scratch memory.

use smallvec::{SmallVec, smallvec};

use crate::c::Type;
use crate::index::{Coord, Index};

/// A cache line, which is also the widest vector.
const LINE: u64 = 64;

/// A tile in the arena, with elements as wide as they are in registers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub elem: Type,
    /// In bytes, as are the rest.
    pub offset: i64,
    pub strides: SmallVec<[u64; 4]>,
    pub size: u64,
}

impl Buffer {
    /// The view whose element `i` along `axis` is this one's `i + by`.
    pub fn shifted(&self, axis: usize, by: i64) -> Self {
        Self { offset: self.offset + by * self.strides[axis] as i64, ..self.clone() }
    }

    pub fn is_contiguous(&self, axis: usize) -> bool {
        self.strides[axis] == self.elem.elem_bytes()
    }

    /// The address of an element, in C.
    pub fn address(&self, index: &Index) -> String {
        let terms = index.0.iter().zip(&self.strides).filter(|(coord, _)| **coord != Coord::Zero);
        let sum = terms.fold(self.offset.to_string(), |sum, (coord, stride)| format!("{sum} + {coord} * {stride}"));
        format!("arena + ({sum})")
    }

    /// The same memory as a row-major tile with no gaps.
    pub fn dense(&self, shape: &[u32]) -> Self {
        let inner = |axis: usize| shape[axis + 1..].iter().map(|&size| u64::from(size)).product::<u64>();
        Self { strides: (0..shape.len()).map(|axis| inner(axis) * self.elem.elem_bytes()).collect(), ..self.clone() }
    }
}

#[derive(Default)]
pub struct Arena {
    size: u64,
    /// Offsets and sizes, the most recently used last.
    free: Vec<(i64, u64)>,
}

impl Arena {
    /// With room for a shuffle that reads two vectors from the last element on.
    pub fn bytes(&self) -> u64 {
        self.size.saturating_add(2 * LINE)
    }

    /// A buffer whose rows lie along `minor`, and are padded so that whole vectors can be read and written.
    pub fn allocate(&mut self, elem: Type, shape: &[u32], minor: usize) -> Buffer {
        let mut strides = smallvec![elem.elem_bytes(); shape.len()];
        let mut size = (u64::from(shape[minor]) * elem.elem_bytes()).next_multiple_of(LINE);
        // Rows a large power of two apart would put a column into few of the cache's sets.
        if size.is_multiple_of(8 * LINE) {
            size += LINE;
        }
        for axis in (0..shape.len()).rev().filter(|&axis| axis != minor) {
            strides[axis] = size;
            size = size.saturating_mul(shape[axis].into());
        }
        Buffer { elem, offset: self.reserve(size), strides, size }
    }

    /// A row-major buffer with no gaps. Its last two vectors may reach past its last element.
    pub fn allocate_dense(&mut self, elem: Type, shape: &[u32]) -> Buffer {
        let bytes = shape.iter().map(|&size| u64::from(size)).product::<u64>() * elem.elem_bytes();
        let size = bytes.next_multiple_of(LINE) + 2 * LINE;
        Buffer { elem, offset: self.reserve(size), strides: SmallVec::new(), size }.dense(shape)
    }

    pub fn release(&mut self, buffer: &Buffer) {
        self.free.push((buffer.offset, buffer.size));
    }

    fn reserve(&mut self, size: u64) -> i64 {
        if let Some(position) = self.free.iter().rposition(|&(_, free)| free == size) {
            return self.free.remove(position).0;
        }
        let offset = self.size;
        self.size = offset.saturating_add(size);
        offset as i64
    }
}
