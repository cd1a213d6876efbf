//! Moves tiles between registers and shared memory, and so from one layout to another.

use smalti_ir::{BinaryOp, Scalar};
use smalti_simt::{Operand, Space};

use super::{Lower, Regs};
use crate::code::{Code, FALSE, TRUE, imm, plain};
use crate::layout::{Layout, Position, row_major};

/// Gives the shared address of the element at some coordinates, and whether that element takes part.
pub type Locate<'f> = &'f dyn Fn(&mut Code, &[Operand]) -> (Operand, Operand);

impl Lower<'_> {
    /// Neighbours along `inner` must be neighbours in memory, in aligned runs of 16 bytes.
    pub(super) fn write_shared(
        &mut self,
        elem: Scalar,
        regs: &[Operand],
        layout: &Layout,
        inner: usize,
        locate: Locate,
    ) {
        let (run, owner) = (run_length(elem, layout, inner), self.is_owner(layout));
        for (at, elements) in self.coordinates(layout).iter().step_by(run).zip(regs.chunks(run)) {
            let (address, wanted) = locate(self.code, at);
            let inside = self.is_inside(layout, at);
            let guard = [inside, owner].into_iter().fold(wanted, |all, one| self.code.both(all, one));
            self.code.store(plain(Space::Shared), guard, elem, address, elements);
        }
    }

    /// Replaces those of `regs` that take part.
    pub(super) fn read_shared(
        &mut self,
        elem: Scalar,
        regs: &mut [Operand],
        layout: &Layout,
        inner: usize,
        locate: Locate,
    ) {
        let run = run_length(elem, layout, inner);
        for (at, elements) in self.coordinates(layout).iter().step_by(run).zip(regs.chunks_mut(run)) {
            let (address, wanted) = locate(self.code, at);
            let inside = self.is_inside(layout, at);
            let guard = self.code.both(wanted, inside);
            if guard != FALSE {
                let loaded = self.code.load(plain(Space::Shared), guard, elem, address, elements);
                elements.copy_from_slice(&loaded);
            }
        }
    }

    /// The same elements under another layout, perhaps of another shape.
    pub(super) fn convert(&mut self, elem: Scalar, regs: &[Operand], from: &Layout, to: &Layout) -> Regs {
        let last = |layout: &Layout| layout.shape.len().saturating_sub(1);
        let inners = match (0..from.shape.len())
            .max_by_key(|&axis| (from.shape == to.shape).then(|| from.run(axis) + to.run(axis)))
        {
            Some(inner) if from.shape == to.shape => [inner; 2],
            _ => [last(from), last(to)],
        };
        let mut converted = vec![imm(0); to.len()];
        self.through_scratch(elem, regs, from, inners[0], (&to.shape, inners[1]), &mut |lower, locate| {
            lower.read_shared(elem, &mut converted, to, inners[1], locate);
        });
        converted.into()
    }

    /// Writes a tile to scratch space, a large one a window at a time, and lets `read` have each window. The reader sees
    /// a dense tile of the shape and the contiguous axis in `view`.
    pub(super) fn through_scratch(
        &mut self,
        elem: Scalar,
        regs: &[Operand],
        from: &Layout,
        inner: usize,
        view: (&[u32], usize),
        read: &mut dyn FnMut(&mut Self, Locate),
    ) {
        let row_bytes = from.shape.get(inner).map_or(1, |&size| size) * elem.bytes();
        let bytes = from.shape.iter().product::<u32>() * elem.bytes();
        let window = bytes.next_multiple_of(if bytes > 128 { 128 } else { 16 }).min(self.exchange_bytes());
        let range = self.scratch.allocate(window, 16);
        let base = self.scratch_address(&range);

        for start in (0..bytes).step_by(window as usize) {
            let locate = |strides: &Position, code: &mut Code, at: &[Operand]| {
                let offset =
                    at.iter().zip(strides).fold(imm(0), |sum, (&i, &by)| code.scale_add(i, by * elem.bytes(), sum));
                let is_early = code.is_below(offset, start);
                let is_due = code.not(is_early);
                let is_reached = if start + window < bytes { code.is_below(offset, start + window) } else { TRUE };
                let offset = code.int(BinaryOp::Sub, Scalar::I32, offset, imm(start));
                // Successive rows start in different banks.
                let row = code.quotient(offset, row_bytes.next_power_of_two().max(128));
                let row = code.remainder(row, 8);
                let twist = code.scale_add(row, 16, imm(0));
                let offset = code.int(BinaryOp::Xor, Scalar::I32, offset, twist);
                (code.add(base, offset), code.both(is_due, is_reached))
            };
            let (writer, reader) = (strides(&from.shape, inner), strides(view.0, view.1));
            self.touch_scratch(&range, true);
            self.write_shared(elem, regs, from, inner, &|code, at| locate(&writer, code, at));
            self.touch_scratch(&range, false);
            read(self, &|code, at| locate(&reader, code, at));
        }
        self.scratch.free(&range);
    }
}

fn run_length(elem: Scalar, layout: &Layout, inner: usize) -> usize {
    if layout.shape.is_empty() { 1 } else { layout.run(inner).min(16 / elem.bytes()) as usize }
}

/// Those of a dense tile in which `inner` is contiguous.
fn strides(shape: &[u32], inner: usize) -> Position {
    let mut moved: Position = shape.into();
    moved[inner.min(shape.len())..].rotate_left(usize::from(!shape.is_empty()));
    let mut strides = row_major(&moved);
    strides[inner.min(shape.len())..].rotate_right(usize::from(!shape.is_empty()));
    strides
}
