//! Reductions and scans. Most regions have no known identity element, so the first operand starts each accumulator.

use rustc_hash::FxHashMap;
use smalti_ir::{BinaryOp, Block, Inst, InstData, Op, Value};

use super::Emitter;
use super::nest::Nest;
use crate::arena::Buffer;
use crate::c::{self, Type};
use crate::index::{self, Index};

/// How many vectors a long row is summed in, to hide the latency of each step.
const ACCUMULATORS: u32 = 4;

impl Emitter<'_> {
    pub(super) fn reduce(&mut self, inst: Inst, axis: usize) {
        let (data, guests) = (&self.func[inst], self.plan.guests(inst));
        let nest = self.combining_nest(data);
        if nest.axis == axis {
            return self.reduce_rows(data, nest, guests);
        }
        let minor = nest.axis - usize::from(nest.axis > axis);
        let totals: Vec<_> = data.results.iter().map(|&result| self.allocate(result, minor)).collect();
        self.each_element(nest, guests, |this, index| {
            let place = index.without(axis);
            this.accumulate(data, index, &format!("{} > 0", index.0[axis]), &totals, &totals, &place);
        });
        data.results.iter().zip(totals).for_each(|(&result, total)| self.keep(result, total));
    }

    pub(super) fn scan(&mut self, data: &InstData, axis: usize, reverse: bool) {
        let mut nest = self.combining_nest(data);
        nest.reversed = reverse.then_some(axis);
        // Going backward, the lanes past the end of the row would come first.
        if nest.axis == axis && reverse && nest.is_ragged() {
            nest.lanes = 1;
        }
        if nest.axis == axis && nest.lanes > 1 {
            return self.scan_rows(data, nest, reverse);
        }
        let first = if reverse { nest.shape[axis] - 1 } else { 0 };
        let totals: Vec<_> = data.results.iter().map(|&result| self.allocate(result, nest.axis)).collect();
        let earlier: Vec<_> = totals.iter().map(|total| total.shifted(axis, if reverse { 1 } else { -1 })).collect();
        self.each_element(nest, &[], |this, index| {
            this.accumulate(data, index, &format!("{} != {first}", index.0[axis]), &earlier, &totals, index);
        });
        data.results.iter().zip(totals).for_each(|(&result, total)| self.keep(result, total));
    }

    /// Scans along the vectors' own axis: first within a vector, by doubling distances, and then onto the one before.
    fn scan_rows(&mut self, data: &InstData, nest: Nest, reverse: bool) {
        let (region, axis, lanes, length) = (data.regions[0], nest.axis, nest.lanes, nest.row_length());
        let totals: Vec<_> = data.results.iter().map(|&result| self.allocate(result, axis)).collect();
        let types: Vec<_> = data.args.iter().map(|&arg| self.held(arg, lanes)).collect();
        let (first_vector, last_lane) = if reverse { (length - lanes, 0) } else { (0, lanes - 1) };
        self.each_row(nest, &[], |this| {
            let carry: Vec<_> = types.iter().map(|ty| this.code.define(ty, "{0}")).collect();
            this.along_row(|this, index| {
                let mut total = this.operands(data, index);
                for distance in (0..lanes.ilog2()).map(|step| 1 << step).take_while(|&distance| distance < length) {
                    let behind = if reverse { distance } else { lanes - distance };
                    let earlier = this.permute_lanes(&types, &total, |lane| (lane + behind) % lanes);
                    let combined = this.combine(region, &earlier, &total);
                    total = match reverse {
                        true => this.where_below(&(lanes - distance).to_string(), &types, &combined, &total),
                        false => this.where_below(&distance.to_string(), &types, &total, &combined),
                    };
                }
                this.code.open(format_args!("if (i{axis} != {first_vector})"));
                let combined = this.combine(region, &carry, &total);
                this.assign(&total, &combined);
                this.code.close();
                let last = this.permute_lanes(&types, &total, |_| last_lane);
                this.assign(&carry, &last);
                totals.iter().zip(&total).for_each(|(buffer, total)| this.write(buffer, index, total));
            });
        });
        data.results.iter().zip(totals).for_each(|(&result, total)| self.keep(result, total));
    }

    fn permute_lanes(&mut self, types: &[Type], vectors: &[String], from: impl Fn(u32) -> u32) -> Vec<String> {
        let order = (0..self.nest.lanes).map(|lane| from(lane).to_string()).collect::<Vec<_>>().join(", ");
        let permute =
            |(ty, x): (&Type, &String)| self.code.define(ty, &format!("SHUFFLE({}, {x}, {x}, {order})", ty.unsigned()));
        types.iter().zip(vectors).map(permute).collect()
    }

    fn combining_nest(&self, data: &InstData) -> Nest {
        let func = self.func;
        let mut nest = self.choose_nest(&data.args, None);
        let mut inner = func[data.regions[0]].insts.iter().flat_map(|&inst| &func[inst].results);
        if inner.any(|&value| func.ty(value).elem.bits() == 64) {
            nest.lanes = nest.lanes.min(self.options.vectors.lanes() / 2);
        }
        nest
    }

    /// Writes the operands at `index` to `to`, after combining them with what `from` holds if `continues`.
    fn accumulate(
        &mut self,
        data: &InstData,
        index: &Index,
        continues: &str,
        from: &[Buffer],
        to: &[Buffer],
        place: &Index,
    ) {
        let next = self.operands(data, index);
        self.code.open(format_args!("if ({continues})"));
        let so_far: Vec<_> = from.iter().map(|buffer| self.read(buffer, place)).collect();
        let combined = self.combine(data.regions[0], &so_far, &next);
        self.assign(&next, &combined);
        self.code.close();
        to.iter().zip(&next).for_each(|(buffer, total)| self.write(buffer, place, total));
    }

    /// Reduces along the vectors' own axis: first lane by lane, and then across the lanes.
    fn reduce_rows(&mut self, data: &InstData, nest: Nest, guests: &[Value]) {
        let (region, axis, lanes, length) = (data.regions[0], nest.axis, nest.lanes, nest.row_length());
        let shape = &self.func.ty(data.results[0]).shape;
        let kept = if shape.is_empty() { &[] } else { data.results.as_slice() };
        let totals: Vec<_> = kept.iter().map(|&result| self.allocate(result, index::last_long_axis(shape))).collect();
        let types: Vec<_> = data.args.iter().map(|&arg| self.held(arg, lanes)).collect();
        let ways = (length / lanes / 4).clamp(1, ACCUMULATORS);
        let identity = self.identity_of_sum(region).map(|identity| types[0].splat(&identity));
        for &result in data.results.iter().filter(|_| shape.is_empty()) {
            let name = self.code.declare(self.held(result, 1));
            self.scalars.insert(result, name);
        }
        self.each_row(nest, guests, |this| {
            let first = identity.as_deref().unwrap_or("{0}");
            let mut accumulators = || types.iter().map(|ty| this.code.define(ty, first)).collect::<Vec<_>>();
            let sums: Vec<_> = (0..ways).map(|_| accumulators()).collect();
            this.along_row(|this, index| {
                let inside = |this: &mut Self, combined: Vec<String>| match this.nest.is_ragged() {
                    true => this.where_below(&format!("{length} - i{axis}"), &types, &combined, &sums[0]),
                    false => combined,
                };
                let next = if identity.is_some() {
                    let sum = this.add_operand(data, index, &sums[0]);
                    inside(this, sum)
                } else {
                    let next = this.operands(data, index);
                    this.code.open(format_args!("if (LIKELY({} >= {}))", index.0[axis], ways * lanes));
                    let combined = this.combine(region, &sums[0], &next);
                    let combined = inside(this, combined);
                    this.assign(&next, &combined);
                    this.code.close();
                    next
                };
                // The accumulators take turns by rotating, so that the body is written once.
                this.assign(&sums.concat(), &[sums[1..].concat(), next].concat());
            });
            let total = sums[1..].iter().fold(sums[0].clone(), |total, sum| this.combine(region, &total, sum));
            let total = this.across_lanes(region, &types, total, length.min(lanes));
            let first_lanes = total.iter().map(|total| if lanes > 1 { format!("{total}[0]") } else { total.clone() });
            for (position, total) in first_lanes.enumerate() {
                if let Some(buffer) = totals.get(position) {
                    this.write(buffer, &this.nest.index().without(axis), &total);
                } else {
                    this.code.line(format!("{} = {total};", this.scalars[&data.results[position]]));
                }
            }
        });
        kept.iter().zip(totals).for_each(|(&result, total)| self.keep(result, total));
    }

    /// If the region only adds its two parameters, the number that changes no sum: for floats, -0.
    fn identity_of_sum(&self, region: Block) -> Option<String> {
        let (func, region) = (self.func, &self.func[region]);
        let [total] = *region.yields.as_slice() else { return None };
        let (sum, elem) = (func.producer(total)?, func.ty(total).elem);
        let adds = matches!(sum.op, Op::Binary(BinaryOp::FAdd | BinaryOp::Add))
            && region.params.iter().all(|param| sum.args.contains(param));
        adds.then(|| c::literal(elem, if elem.is_float() { elem.from_f64(-0.0) } else { 0 }))
    }

    /// One step of a reduction that is a sum.
    fn add_operand(&mut self, data: &InstData, index: &Index, so_far: &[String]) -> Vec<String> {
        let Some(product) = self.fusible_product(data.args[0]) else {
            let next = self.element(data.args[0], index);
            return self.combine(data.regions[0], so_far, &[next]);
        };
        let ([a, b], ty) =
            ([0, 1].map(|side| self.element(product.args[side], index)), self.held(data.args[0], self.nest.lanes));
        vec![self.code.define(ty, &format!("mad_{ty}({a}, {b}, {})", so_far[0]))]
    }

    /// Combines the first `live` lanes into lane 0, by folding the upper half onto the lower.
    fn across_lanes(&mut self, region: Block, types: &[Type], mut total: Vec<String>, mut live: u32) -> Vec<String> {
        while live > 1 {
            let half = live.next_power_of_two() / 2;
            let upper = self.permute_lanes(types, &total, |lane| lane ^ half);
            let combined = self.combine(region, &total, &upper);
            total = if live == 2 * half {
                combined
            } else {
                self.where_below(&(live - half).to_string(), types, &combined, &total)
            };
            live = half;
        }
        total
    }

    /// The first `count` lanes of `new`, and the rest of `old`.
    fn where_below(&mut self, count: &str, types: &[Type], new: &[String], old: &[String]) -> Vec<String> {
        let mask = format!("span_{}(0, {count})", Type::mask(self.nest.lanes));
        let select = |(ty, (new, old))| self.code.define(ty, &format!("select_{ty}({mask}, {new}, {old})"));
        types.iter().zip(new.iter().zip(old)).map(select).collect()
    }

    /// The operands' elements, in variables that may be assigned to.
    fn operands(&mut self, data: &InstData, index: &Index) -> Vec<String> {
        let copy = |&arg: &Value| {
            let element = self.element(arg, index);
            self.code.define(self.held(arg, self.nest.lanes), &element)
        };
        data.args.iter().map(copy).collect()
    }

    pub(super) fn assign(&mut self, to: &[String], from: &[String]) {
        let assignments = Vec::from_iter(to.iter().zip(from).map(|(to, from)| format!("{to} = {from};")));
        self.code.line(assignments.join(" "));
    }

    /// Applies a region to whole vectors. Its results are new variables.
    fn combine(&mut self, region: Block, a: &[String], b: &[String]) -> Vec<String> {
        let (func, lanes) = (self.func, self.nest.lanes);
        let mut names: FxHashMap<_, _> = func[region].params.iter().copied().zip(a.iter().chain(b).cloned()).collect();
        let name = |this: &Self, names: &FxHashMap<Value, String>, value: Value| {
            names.get(&value).cloned().unwrap_or_else(|| this.held(value, lanes).splat(&this.scalars[&value]))
        };
        for &inst in &func[region].insts {
            let (data, result) = (&func[inst], func[inst].results[0]);
            let args: Vec<_> = data.args.iter().map(|&arg| name(self, &names, arg)).collect();
            let value = match data.op {
                Op::Const(bits) => self.held(result, lanes).splat(&c::literal(func.ty(result).elem, bits)),
                _ => c::elementwise(func, data, &args, lanes),
            };
            names.insert(result, self.code.define(self.held(result, lanes), &value));
        }
        let copy = |&value: &Value| self.code.define(self.held(value, lanes), &name(self, &names, value));
        func[region].yields.iter().map(copy).collect()
    }
}
