//! Brings the operands of a dot into a form that [`Product`](super::product::Product) can read, if possible without
//! moving them.

use smalti_ir::{Scalar, Value};

use super::Emitter;
use super::nest::Nest;
use super::prefetch::Stream;
use super::product::Left;
use crate::arena::Buffer;
use crate::c::{Lanes, Type};
use crate::index::{Coord, Index};

/// How a dot's operands are held, and what preparing them leaves behind.
pub struct Operands {
    /// The type of a lane.
    pub elem: Type,
    /// Whether a lane has two 16-bit integers, which are neighbours along the depth.
    pub paired: bool,
    pub buffers: Vec<Buffer>,
    pub streams: Vec<Stream>,
}

/// Rows of consecutive lanes, as C expressions.
pub struct Matrix {
    pub address: String,
    pub stride: String,
}

impl Matrix {
    /// The matrix of a buffer inside [`each_batch`], whose rows are counted along `axis`.
    fn of(buffer: &Buffer, axis: usize) -> Self {
        Self { address: matrix(buffer), stride: buffer.strides[axis].to_string() }
    }
}

impl Emitter<'_> {
    /// The left operand, which is read an element at a time, so that any layout will do.
    pub(super) fn left_operand(&mut self, value: Value, operands: &mut Operands) -> (String, Left) {
        let shape = &self.func.ty(value).shape;
        let (rows, depth) = (shape.len() - 2, shape.len() - 1);
        let minor = self.choose_nest(&[value], None).axis;
        if minor == depth
            && let Some(table) = self.table_of_rows(value, operands)
        {
            return (matrix(&table), Left::Table);
        }
        let buffer = match self.buffers.get(&value) {
            Some(buffer) if self.needs_no_widening(value, operands) => buffer.clone(),
            _ => {
                self.note_streams(value, minor, depth, operands);
                self.copy_operand(value, shape, minor, depth, operands)
            }
        };
        (matrix(&buffer), Left::Strided([buffer.strides[rows], buffer.strides[depth]]))
    }

    /// The right operand, whose rows must be contiguous. A product `rereads` it if it passes over it many times.
    pub(super) fn right_operand(
        &mut self,
        value: Value,
        vector: Type,
        rereads: bool,
        operands: &mut Operands,
    ) -> Matrix {
        let shape = &self.func.ty(value).shape;
        let (depth, columns) = (shape.len() - 2, shape.len() - 1);
        if let Some(buffer) = self.buffers.get(&value)
            && self.needs_no_widening(value, operands)
            && buffer.is_contiguous(columns)
        {
            return Matrix::of(buffer, depth);
        }
        let minor = if self.choose_nest(&[value], None).axis == depth { depth } else { columns };
        self.note_streams(value, minor, depth, operands);
        if minor == columns {
            return self.rows_of(value, shape, columns, rereads, operands);
        }
        let pairing = 1 + u32::from(operands.paired);
        let mut padded = shape.clone();
        padded[depth] = padded[depth].next_multiple_of(vector.lanes * pairing);
        padded[columns] = padded[columns].next_multiple_of(vector.lanes);
        let from = self.rows_of(value, &padded, depth, false, operands);
        padded[depth] /= pairing;
        let turned = self.arena.allocate(operands.elem, &padded, columns);
        let (to, lanes, bytes) = (Matrix::of(&turned, depth), vector.lanes, vector.elem_bytes());
        self.code.open(format_args!("{}for (i64 n = 0; n < {}; n += {lanes})", each_batch(&padded), padded[columns]));
        self.code.open(format_args!("for (i64 k = 0; k < {}; k += {lanes})", padded[depth]));
        let square = |matrix: &Matrix, row: char, column: char| {
            format!("{} + {row} * {stride} + {column} * {bytes}, {stride}", matrix.address, stride = matrix.stride)
        };
        self.code.line(format_args!("transpose_{vector}({}, {});", square(&to, 'k', 'n'), square(&from, 'n', 'k')));
        self.code.close();
        self.code.close();
        operands.buffers.push(turned);
        to
    }

    pub(super) fn needs_no_widening(&self, value: Value, operands: &Operands) -> bool {
        self.func.ty(value).elem.bits() == operands.elem.bits
    }

    /// The address of each row of a loaded matrix. A row stays in its array, unless it is scattered or partly masked.
    fn table_of_rows(&mut self, value: Value, operands: &mut Operands) -> Option<Buffer> {
        let (shape, nest) = (&self.func.ty(value).shape, self.nest_along(&[value], 1));
        let access = self.plain_load(value, &nest.index())?;
        if shape.len() != 2
            || nest.lanes == 1
            || !self.needs_no_widening(value, operands)
            || !self.can_be_whole(&access)
        {
            return None;
        }
        self.note_streams(value, 1, 1, operands);
        let (table, copies) =
            (self.arena.allocate(Type::holding(Scalar::Ptr, 1), &shape[..1], 0), self.allocate(value, 1));
        let row = nest.index().at(Coord::Zero);
        let entry = |address: &str| format!("store_u64({}, (u64)({address}));", table.address(&row.without(1)));
        self.each_row(nest, &[], |this| {
            if let Some(window) = this.open_window(&access) {
                return this.code.line(entry(&window.row()));
            }
            let (is_whole, address) = this.whole_row(&access);
            this.code.line(format_args!("if ({is_whole}) {}", entry(&address)));
            this.code.open("else");
            this.code.line(entry(&copies.address(&row)));
            this.along_row(|this, index| {
                let element = this.element(value, index);
                this.write(&copies, index, &element);
            });
            this.code.close();
        });
        operands.buffers.extend([table.clone(), copies]);
        Some(table)
    }

    /// The right operand with its rows along `minor`: in its own array if it is a window, and otherwise in a copy that
    /// has `room`. Rows with gaps between them may crowd into few of the cache's sets, so those are copied if `rereads`.
    fn rows_of(&mut self, value: Value, room: &[u32], minor: usize, rereads: bool, operands: &mut Operands) -> Matrix {
        let (shape, depth) = (&self.func.ty(value).shape, room.len() - 2);
        let across = if minor == depth { depth + 1 } else { depth };
        self.nest = self.nest_along(&[value], minor);
        let may_stay = **shape == *room
            && shape.len() == 2
            && self.needs_no_widening(value, operands)
            && self.nest.lanes * operands.elem.bits == self.options.vectors.lanes() * 32;
        let access = self.plain_load(value, &self.nest.index()).filter(|_| may_stay);
        let Some(window) = access.and_then(|access| self.window(&access)) else {
            return Matrix::of(&self.copy_operand(value, room, minor, depth, operands), across);
        };
        let address = self.code.define("char *", &window.origin);
        let stride = self.code.define("i64", window.strides.first().map_or("0", |(_, stride)| stride));
        let row_bytes = u64::from(shape[minor]) * operands.elem.elem_bytes();
        let has_gaps = if rereads { format!(" || (u64){stride} >= {}", 2 * row_bytes) } else { String::new() };
        self.code.open(format_args!("if (!{}{has_gaps})", window.holds));
        let copy = Matrix::of(&self.copy_operand(value, room, minor, depth, operands), across);
        self.code.line(format_args!("{address} = {}, {stride} = {};", copy.address, copy.stride));
        self.code.close();
        self.code.forget();
        Matrix { address, stride }
    }

    /// Computes an operand into a buffer of lanes, which has `room` for so many elements.
    pub(super) fn copy_operand(
        &mut self,
        value: Value,
        room: &[u32],
        minor: usize,
        depth: usize,
        operands: &mut Operands,
    ) -> Buffer {
        let (elem, paired) = (operands.elem, operands.paired);
        let written = if paired && minor == depth { Type::in_memory(Scalar::I16, 1) } else { elem };
        let mut buffer = self.arena.allocate(written, room, minor);
        self.each_element(self.nest_along(&[value], minor), &[], |this, index| {
            let wide = this.widened(value, index);
            this.write(&buffer, index, &if paired { format!("{wide} & 0xffff") } else { wide });
        });
        operands.buffers.push(buffer.clone());
        if paired {
            let odd = buffer.shifted(depth, 1);
            (buffer.elem, buffer.strides[depth]) = (elem, 2 * buffer.strides[depth]);
            if minor != depth {
                let mut shape = self.func.ty(value).shape.clone();
                shape[depth] /= 2;
                let nest = Nest { shape, axis: minor, lanes: self.options.vectors.lanes(), ..Nest::default() };
                self.pair_rows(nest, &buffer, odd.offset - buffer.offset);
            }
        }
        buffer
    }

    /// Puts into the upper half of each lane the lane that lies `distance` bytes further.
    fn pair_rows(&mut self, nest: Nest, buffer: &Buffer, distance: i64) {
        self.each_element(nest, &[], |this, index| {
            let (low, high) = (this.read(buffer, index), this.read_shifted(buffer, index, &format!(" + {distance}")));
            this.write(buffer, index, &format!("{low} | {high} << 16"));
        });
    }

    /// An operand's element in the accumulator's type.
    pub(super) fn widened(&mut self, value: Value, index: &Index) -> String {
        self.load_widened(value, index).unwrap_or_else(|| {
            let narrow = Lanes { elem: self.func.ty(value).elem, lanes: self.lanes(index) };
            let element = self.element(value, index);
            match narrow.elem {
                Scalar::I8 => format!("({}){}", self.held(value, narrow.lanes), narrow.signed(&element)),
                _ => narrow.decode(&element),
            }
        })
    }

    fn note_streams(&mut self, value: Value, minor: usize, depth: usize, operands: &mut Operands) {
        let nest = self.nest_along(&[value], minor);
        operands.streams.extend(self.streams(value, &nest, depth));
    }
}

/// The header of a loop over the batch axis, if there is one.
pub fn each_batch(shape: &[u32]) -> String {
    if shape.len() == 3 { format!("for (i64 batch = 0; batch < {}; batch++) ", shape[0]) } else { String::new() }
}

/// The address of a buffer's matrix inside [`each_batch`].
pub fn matrix(buffer: &Buffer) -> String {
    match *buffer.strides.as_slice() {
        [batch, _, _] => format!("arena + {} + batch * {batch}", buffer.offset),
        _ => format!("arena + {}", buffer.offset),
    }
}
