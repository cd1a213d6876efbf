//! How a matrix lies in shared memory, in the forms that both TMA and WGMMA understand.
//!
//! The contiguous axis is cut into panels at most 128 bytes wide. A panel's rows follow one another, swizzled, and
//! panels follow one another.

use smalti_num::{BinaryOp, Scalar};
use smalti_simt::{Operand, Swizzle};

use crate::code::{Code, imm};

/// The most elements along one axis of a TMA box.
const LONGEST_BOX: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Panels {
    pub elem: Scalar,
    /// The tile's contiguous axis, and its other one if it has a second that is longer than 1.
    pub inner: usize,
    pub outer: Option<usize>,
    pub columns: u32,
    pub rows: u32,
    /// The rows that a panel has room for.
    pub pitch: u32,
    pub panel_columns: u32,
}

impl Panels {
    /// `None` if the tile has three long axes, or rows that are no multiple of 16 bytes.
    pub fn new(elem: Scalar, shape: &[u32], inner: usize) -> Option<Self> {
        let mut others = (0..shape.len()).filter(|&axis| axis != inner && shape[axis] > 1);
        let (outer, columns) = (others.next(), shape[inner]);
        let row_bytes = columns * elem.bytes();
        let widest = 1 << row_bytes.trailing_zeros().min(7);
        let rows = outer.map_or(1, |axis| shape[axis]);
        let (pitch, panel_columns) = match outer {
            None if columns <= LONGEST_BOX => (1, columns),
            None => (1, (widest == 128).then_some(widest / elem.bytes())?),
            Some(_) => (rows.next_multiple_of(8), widest / elem.bytes()),
        };
        (others.next().is_none() && widest >= 16).then_some(Self {
            elem,
            inner,
            outer,
            columns,
            rows,
            pitch,
            panel_columns,
        })
    }

    pub fn scalar(elem: Scalar) -> Self {
        Self { elem, inner: 0, outer: None, columns: 1, rows: 1, pitch: 1, panel_columns: 1 }
    }

    pub fn row_bytes(&self) -> u32 {
        self.panel_columns * self.elem.bytes()
    }

    pub fn panel_bytes(&self) -> u32 {
        self.pitch * self.row_bytes()
    }

    pub fn count(&self) -> u32 {
        self.columns / self.panel_columns
    }

    pub fn swizzle(&self) -> Swizzle {
        match self.row_bytes() {
            _ if self.pitch == 1 => Swizzle::None,
            128 => Swizzle::Bytes128,
            64 => Swizzle::Bytes64,
            32 => Swizzle::Bytes32,
            _ => Swizzle::None,
        }
    }

    /// The room that it takes, a multiple of its alignment: a swizzle repeats every 1024 bytes at most.
    pub fn bytes(&self) -> u32 {
        let alignment = if self.swizzle() == Swizzle::None { 128 } else { 1024 };
        (self.count() * self.panel_bytes()).next_multiple_of(alignment)
    }

    /// The rows that one TMA box moves.
    pub fn box_rows(&self) -> Option<u32> {
        let whole = (self.rows <= LONGEST_BOX).then_some(self.rows);
        whole.or_else(|| (1..=LONGEST_BOX / 8).rev().map(|n| n * 8).find(|&rows| self.rows.is_multiple_of(rows)))
    }

    /// Where the element at a tile's coordinates lies.
    pub fn address(&self, code: &mut Code, base: Operand, at: &[Operand]) -> Operand {
        let row = self.outer.map_or(imm(0), |axis| at[axis]);
        self.address_of(code, base, row, at.get(self.inner).copied().unwrap_or(imm(0)))
    }

    pub fn address_of(&self, code: &mut Code, base: Operand, row: Operand, column: Operand) -> Operand {
        if self.pitch == 1 {
            return code.scale_add(column, self.elem.bytes(), base);
        }
        let (panel, column) = (code.quotient(column, self.panel_columns), code.remainder(column, self.panel_columns));
        let row_start = code.scale_add(row, self.row_bytes(), imm(0));
        let within_row = code.scale_add(column, self.elem.bytes(), imm(0));
        let twist = code.quotient(row_start, 8);
        let twist = code.int(BinaryOp::And, Scalar::I32, twist, imm(self.swizzle().mask()));
        let within_row = code.int(BinaryOp::Xor, Scalar::I32, within_row, twist);
        let start = code.add(base, row_start);
        let start = code.scale_add(panel, self.panel_bytes(), start);
        code.add(start, within_row)
    }
}
