//! Loops and branches. What they carry lives in a variable or a buffer of its own, which each yield overwrites.

use rustc_hash::FxHashSet;
use smalti_ir::{InstData, Op, Value};

use super::Emitter;
use crate::arena::Buffer;
use crate::index::{self, Coord, Index};

/// What [`Compiled::work`](crate::Compiled::work) assumes of a loop whose bounds are not constants.
const ASSUMED_TRIPS: u64 = 64;

enum Slot {
    Variable(String),
    Buffer(Buffer),
}

impl Emitter<'_> {
    pub(super) fn for_loop(&mut self, data: &InstData) {
        let (func, body) = (self.func, &self.func[data.regions[0]]);
        let slots = self.slots(&data.results);
        self.overwrite(&slots, &data.args[3..]);
        self.bind(&slots, &body.params[1..]);

        let counter = func.ty(body.params[0]).elem;
        let held = self.held(body.params[0], 1);
        let [start, end, step] = [0, 1, 2].map(|position| self.scalars[&data.args[position]].clone());
        let left = self.code.define("u64", &format!("trips_{}({start}, {end}, {step})", held.signed()));
        let name = self.code.fresh_name();
        self.code.open(format_args!("for ({held} {name} = {start}; {left} > 0; {left}--, {name} += {step})"));
        self.scalars.insert(body.params[0], name);

        let trips = match [0, 1, 2].map(|position| func.constant(data.args[position]).map(|bits| counter.signed(bits)))
        {
            [Some(start), Some(end), Some(step)] => end.abs_diff(start).div_ceil(step.unsigned_abs().max(1)),
            _ => ASSUMED_TRIPS,
        };
        self.repeating(trips, |this| this.block(data.regions[0], |this| this.overwrite(&slots, &body.yields)));
        self.code.close();
        self.finish(slots, &data.results);
    }

    pub(super) fn while_loop(&mut self, data: &InstData) {
        let (test, body) = (&self.func[data.regions[0]], &self.func[data.regions[1]]);
        let slots = self.slots(&data.results);
        self.overwrite(&slots, &data.args);
        self.bind(&slots, &test.params);
        self.bind(&slots, &body.params);
        // C may assume that a loop ends unless its condition is a constant.
        self.code.open("for (;;)");
        self.stop_after_failure();
        self.repeating(ASSUMED_TRIPS, |this| {
            this.block(data.regions[0], |this| {
                this.code.line(format!("if (!{}) break;", this.scalars[&test.yields[0]]))
            });
            this.block(data.regions[1], |this| this.overwrite(&slots, &body.yields));
        });
        self.code.close();
        self.finish(slots, &data.results);
    }

    pub(super) fn branch(&mut self, data: &InstData) {
        let slots = self.slots(&data.results);
        for (header, &region) in
            [format!("if ({})", self.scalars[&data.args[0]]), "else".to_owned()].iter().zip(&data.regions)
        {
            self.code.open(header);
            self.block(region, |this| this.overwrite(&slots, &this.func[region].yields));
            self.code.close();
        }
        self.finish(slots, &data.results);
    }

    fn repeating(&mut self, trips: u64, body: impl FnOnce(&mut Self)) {
        let outer = self.trips;
        self.trips = outer.saturating_mul(trips);
        body(self);
        self.trips = outer;
    }

    fn slots(&mut self, results: &[Value]) -> Vec<Slot> {
        let slot = |&result: &Value| match self.func.ty(result) {
            ty if ty.is_scalar() => Slot::Variable(self.code.declare(self.held(result, 1))),
            ty => Slot::Buffer(self.allocate(result, index::last_long_axis(&ty.shape))),
        };
        results.iter().map(slot).collect()
    }

    fn bind(&mut self, slots: &[Slot], values: &[Value]) {
        for (slot, &value) in slots.iter().zip(values) {
            match slot {
                Slot::Variable(name) => drop(self.scalars.insert(value, name.clone())),
                Slot::Buffer(buffer) => drop(self.buffers.insert(value, buffer.clone())),
            }
        }
    }

    fn finish(&mut self, slots: Vec<Slot>, results: &[Value]) {
        self.bind(&slots, results);
        self.owned.extend(results.iter().filter(|&&result| !self.func.ty(result).is_scalar()));
    }

    /// Sets all slots as if at once: the values may be computed from what the slots hold.
    fn overwrite(&mut self, slots: &[Slot], values: &[Value]) {
        let mut variables = Vec::new();
        let mut staged = Vec::new();
        let reads: Vec<_> = values.iter().map(|&value| self.buffers_read(value)).collect();
        for (position, (slot, &value)) in slots.iter().zip(values).enumerate() {
            match slot {
                Slot::Variable(name) => {
                    variables.push((name, self.code.define(self.held(value, 1), &self.scalars[&value])))
                }
                Slot::Buffer(buffer) if self.buffers.get(&value) == Some(buffer) => {}
                Slot::Buffer(buffer) => {
                    let is_read_later = reads[position + 1..].iter().any(|reads| !Read::avoid(reads, buffer));
                    if is_read_later || !Read::allow_overwriting(&reads[position], buffer) {
                        let stage = self.allocate(value, index::last_long_axis(&self.func.ty(value).shape));
                        self.fill(&stage, value);
                        staged.push((buffer, stage));
                    } else {
                        self.fill(buffer, value);
                    }
                }
            }
        }
        for (buffer, stage) in staged {
            self.code.line(format_args!(
                "__builtin_memcpy(arena + {}, arena + {}, {});",
                buffer.offset, stage.offset, stage.size
            ));
            self.arena.release(&stage);
        }
        variables.iter().for_each(|(name, next)| self.code.line(format_args!("{name} = {next};")));
    }

    /// Every read of the arena that computing `root` would make.
    pub(super) fn buffers_read(&self, root: Value) -> Vec<Read> {
        let shape = &self.func.ty(root).shape;
        let own = Index((0..shape.len()).map(Coord::Counter).collect()).only(index::long_axes(shape));
        let (mut reads, mut seen, mut pending) = (Vec::new(), FxHashSet::default(), vec![(root, own.clone())]);
        while let Some((value, index)) = pending.pop() {
            let index = self.simplify(value, &index);
            if !seen.insert((value, index.clone())) {
                continue;
            }
            if let Some(data) = self.fused_producer(value) {
                if let Op::Gather { .. } = data.op {
                    reads.push(Read { offset: self.buffers[&data.args[0]].offset, in_place: false });
                }
                pending.extend(data.args.iter().map(|&arg| (arg, index.of_operands(self.func, data))));
            } else if let Some(buffer) = self.buffers.get(&value) {
                reads.push(Read { offset: buffer.offset, in_place: index == own });
            }
        }
        reads
    }
}

pub struct Read {
    /// Of the buffer.
    offset: i64,
    /// Whether each element is read only for the element at the same position.
    in_place: bool,
}

impl Read {
    pub fn avoid(reads: &[Self], buffer: &Buffer) -> bool {
        reads.iter().all(|read| read.offset != buffer.offset)
    }

    /// Whether a tile that makes these reads can be computed straight into `buffer`.
    pub fn allow_overwriting(reads: &[Self], buffer: &Buffer) -> bool {
        reads.iter().all(|read| read.in_place || read.offset != buffer.offset)
    }
}
