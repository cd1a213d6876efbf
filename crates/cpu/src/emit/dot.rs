//! Matrix products: in blocks of registers, or as inner products where one operand is thin.

use smalti_ir::{Inst, Scalar, Value};

use super::Emitter;
use super::control::Read;
use super::operand::{Operands, each_batch, matrix};
use super::product::Product;
use crate::Vectors;
use crate::arena::Buffer;
use crate::index::{Coord, Index};

/// A thin operand has at most so many rows or columns, each of which takes a register.
const THIN: u32 = 8;
/// How many sums must be under way to hide the latency of each step.
const CHAINS: u32 = 4;
/// A product with at most so many rows passes over its right operand too seldom for a copy to pay.
const FEW_ROWS: u32 = 12;

/// Where a product goes, and what it is added to unless that is zero. The two have the same strides.
struct Sum {
    out: Buffer,
    initial: Option<Buffer>,
}

impl Emitter<'_> {
    pub(super) fn dot(&mut self, inst: Inst) {
        let result = self.func[inst].results[0];
        let mut operands =
            Operands { elem: self.held(result, 1), paired: false, buffers: Vec::new(), streams: Vec::new() };
        let carried = self.carried_buffer(inst);
        let out = carried.clone().unwrap_or_else(|| self.allocate(result, self.func.ty(result).rank() - 1));
        let sum = self.start_sum(self.func[inst].args[2], out);
        match self.thin_side(inst) {
            Some(side) => self.inner_products(inst, side, &sum, &mut operands),
            None => self.blocked_product(inst, &sum, &mut operands),
        }
        operands.buffers.iter().for_each(|buffer| self.arena.release(buffer));
        match carried {
            Some(buffer) => drop(self.buffers.insert(result, buffer)),
            None => self.keep(result, sum.out),
        }
    }

    fn start_sum(&mut self, acc: Value, out: Buffer) -> Sum {
        let initial = match self.buffers.get(&acc) {
            _ if self.func.constant(acc) == Some(0) => None,
            Some(buffer) if buffer.strides == out.strides => Some(buffer.clone()),
            _ => {
                self.fill(&out, acc);
                Some(out.clone())
            }
        };
        Sum { out, initial }
    }

    fn blocked_product(&mut self, inst: Inst, Sum { out, initial }: &Sum, operands: &mut Operands) {
        let (func, data, vectors) = (self.func, &self.func[inst], self.options.vectors);
        let (shape, left) = (&func.ty(data.results[0]).shape, func.ty(data.args[0]));
        let (rows, columns) = (shape.len() - 2, shape.len() - 1);
        let vector = operands.elem.with_lanes(vectors.lanes() * 32 / operands.elem.bits);
        operands.paired =
            left.elem == Scalar::I8 && left.shape[columns].is_multiple_of(2) && vectors != Vectors::Portable;

        let (a, layout) = self.left_operand(data.args[0], operands);
        let b = self.right_operand(data.args[1], vector, shape[rows] > FEW_ROWS, operands);
        let product = Product {
            vector,
            paired: operands.paired,
            rows: shape[rows].into(),
            vectors: shape[columns].div_ceil(vector.lanes).into(),
            depth: (left.shape[columns] >> u32::from(operands.paired)).into(),
            left: layout,
            c_stride: out.strides[rows],
            accumulates: initial.is_some(),
            streams: &operands.streams,
        };
        let batches = if rows == 1 { shape[0] } else { 1 };
        self.add_work(u64::from(batches) * product.rows * product.vectors * product.depth);
        let name = self.function("dot", product.definition(vectors));
        let mut arguments = vec![matrix(out), matrix(initial.as_ref().unwrap_or(out)), a, b.address, b.stride];
        arguments.extend(operands.streams.iter().flat_map(|stream| [stream.start.clone(), stream.stride.clone()]));
        self.code.line(format_args!("{}{name}({});", each_batch(shape), arguments.join(", ")));
    }

    /// The operand, 0 or 1, that is so thin that the other is better read along the depth as it lies.
    fn thin_side(&self, inst: Inst) -> Option<usize> {
        let (data, lanes) = (&self.func[inst], self.options.vectors.lanes());
        let [rows, columns] = *self.func.ty(data.results[0]).shape.as_slice() else { return None };
        let depth = self.func.ty(data.args[0]).shape[1];
        // Each element of the result costs a sum across lanes, which only a long row makes up for.
        let suits = |side: usize, size: u32| {
            size <= THIN
                && depth >= size * lanes
                && depth.is_multiple_of(lanes)
                && self.choose_nest(&[data.args[1 - side]], None).axis == side
        };
        if suits(0, rows) { Some(0) } else { (columns < lanes && suits(1, columns)).then_some(1) }
    }

    /// The broad operand is never kept: each of its vectors is computed, and multiplied by all rows of the thin one.
    fn inner_products(&mut self, inst: Inst, side: usize, Sum { out, initial }: &Sum, operands: &mut Operands) {
        let (thin, broad) = (self.func[inst].args[side], self.func[inst].args[1 - side]);
        let shape = &self.func.ty(thin).shape;
        let (count, is_narrow) = (shape[side], self.func.ty(thin).elem == Scalar::I8);
        let rows = match self.buffers.get(&thin) {
            Some(buffer) if self.needs_no_widening(thin, operands) && buffer.is_contiguous(1 - side) => buffer.clone(),
            _ => self.copy_operand(thin, shape, 1 - side, 1 - side, operands),
        };
        let nest = self.nest_along(&[broad], side);
        let (ty, ways) = (operands.elem.with_lanes(nest.lanes), CHAINS.div_ceil(count));
        let place = nest.index().at(Coord::Zero);
        self.each_row(nest, &[], |this| {
            let mut zeros = || Vec::from_iter((0..ways).map(|_| this.code.define(ty, "{0}")));
            let sums = Vec::from_iter((0..count).map(|_| zeros()));
            this.along_row(|this, index| {
                let wide = this.widened(broad, index);
                let x = this.code.define(ty, &if is_narrow { format!("{wide} & 0xffff") } else { wide });
                let along = Index([Coord::Zero; 2].as_slice().into()).with(1 - side, index.0[side]);
                for (row, sums) in (0..).zip(&sums) {
                    let y = this.read(&rows.shifted(side, row), &along);
                    let step = if is_narrow { "mad_pairs" } else { "mad" };
                    let next = this.code.define(ty, &format!("{step}_{ty}({x}, {y}, {})", sums[0]));
                    // The sums take turns by rotating, so that the body is written once.
                    this.assign(sums, &[&sums[1..], &[next]].concat());
                }
            });
            for (row, sums) in (0..).zip(&sums) {
                let before = initial.as_ref().map(|initial| this.read(&initial.shifted(side, row), &place) + " + ");
                let total = format!("{}sum_{ty}({})", before.unwrap_or_default(), sums.join(" + "));
                this.write(&out.shifted(side, row), &place, &total);
            }
        });
    }

    /// The name of a C function with these parameters and this body.
    fn function(&mut self, stem: &str, definition: String) -> String {
        let known = self.functions.iter().find(|(_, known)| known.ends_with(&format!("{definition}\n")));
        known.map(|(name, _)| name.clone()).unwrap_or_else(|| {
            let name = format!("{stem}{}", self.functions.len());
            self.functions.insert(name.clone(), format!("static __attribute__((noinline)) void {name}{definition}\n"));
            name
        })
    }

    /// The buffer in which the enclosing loop carries the result, if the product may be written straight into it.
    fn carried_buffer(&self, inst: Inst) -> Option<Buffer> {
        let (func, data) = (self.func, &self.func[inst]);
        let body = &func[self.plan.block(inst)];
        let position = body.yields.iter().position(|&next| next == data.results[0])?;
        let param = *body.params.get((body.params.len() + position).checked_sub(body.yields.len())?)?;
        let buffer = self.buffers.get(&param)?;
        let is_free = self.plan.last_use(param) <= self.plan.site(inst)
            && data.args[..2].iter().all(|&operand| Read::avoid(&self.buffers_read(operand), buffer))
            && Read::allow_overwriting(&self.buffers_read(data.args[2]), buffer);
        (is_free && buffer.is_contiguous(buffer.strides.len() - 1)).then(|| buffer.clone())
    }
}
