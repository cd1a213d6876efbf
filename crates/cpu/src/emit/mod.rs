//! Writes a kernel's C, one loop nest for each instruction that the plan has not fused into another.

mod access;
mod code;
mod control;
mod debug;
mod dot;
mod element;
mod gather;
mod nest;
mod operand;
mod prefetch;
mod product;
mod reduce;
mod run;
mod window;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smalti_ir::{Block, Error, Func, Inst, Op, Scalar, Value};

use self::code::Code;
use self::nest::Nest;
use self::prefetch::Trail;
use crate::arena::{Arena, Buffer};
use crate::c::{self, Type};
use crate::index::{self, Coord, Index};
use crate::plan::{Plan, Site};
use crate::{ENTRY_SYMBOL, Options};

pub struct Kernel {
    /// It still lacks the library's definitions.
    pub code: String,
    pub arena_bytes: u64,
    pub work: u64,
    pub assertions: Vec<Error>,
}

pub fn kernel(func: &Func, plan: &Plan, options: &Options) -> Kernel {
    let mut emitter = Emitter {
        func,
        plan,
        options,
        code: Code::new(),
        functions: BTreeMap::new(),
        arena: Arena::default(),
        scalars: FxHashMap::default(),
        buffers: FxHashMap::default(),
        owned: Vec::new(),
        nest: Nest::default(),
        trails: Vec::new(),
        work: 0,
        trips: 1,
        assertions: Vec::new(),
        can_fail: func.insts_within(func.body).iter().any(|&inst| matches!(func[inst].op, Op::Assert { .. })),
    };
    emitter.program();
    let functions: String = emitter.functions.into_values().collect();
    let code = format!(
        "{functions}{}
void {ENTRY_SYMBOL}(const u64 *arguments, const u32 *grid, u64 first, u64 end, char *arena, u32 *failure) {{
  u32 id0 = first % grid[0], id1 = first / grid[0] % grid[1], id2 = first / grid[0] / grid[1];
  for (; first < end; first++) {{
    program(arguments, grid, id0, id1, id2, arena, failure);
    if (++id0 == grid[0] && (id0 = 0, ++id1 == grid[1])) id1 = 0, id2++;
  }}
}}
",
        emitter.code.finish()
    );
    Kernel { code, arena_bytes: emitter.arena.bytes(), work: emitter.work, assertions: emitter.assertions }
}

struct Emitter<'a> {
    func: &'a Func,
    plan: &'a Plan,
    options: &'a Options,
    code: Code,
    /// C functions that the program calls, by name.
    functions: BTreeMap<String, String>,
    arena: Arena,
    /// The C name or literal of each scalar.
    scalars: FxHashMap<Value, String>,
    /// The tiles that have been computed into the arena.
    buffers: FxHashMap<Value, Buffer>,
    /// The tiles whose buffers are to be released after their last use, the innermost block's last.
    owned: Vec<Value>,
    /// The nest being written. Nests hold no other nests.
    nest: Nest,
    trails: Vec<Trail>,
    work: u64,
    /// An estimate of how often the current block runs in a program.
    trips: u64,
    assertions: Vec<Error>,
    /// Whether the kernel has an assertion.
    can_fail: bool,
}

impl Emitter<'_> {
    fn program(&mut self) {
        let func = self.func;
        self.code.open(
            "static __attribute__((noinline)) void \
             program(const u64 *arguments, const u32 *grid, u32 id0, u32 id1, u32 id2, char *restrict arena, u32 *failure)",
        );
        self.stop_after_failure();
        for (position, &param) in func[func.body].params.iter().enumerate() {
            let (ty, bits) = (self.held(param, 1), format!("arguments[{position}]"));
            let value = if func.ty(param).elem == Scalar::I1 { format!("-({bits} & 1)") } else { ty.of_bits(&bits) };
            let name = self.code.define(ty, &value);
            self.scalars.insert(param, name);
        }
        self.find_trails();
        self.block(func.body, |_| {});
        self.code.close();
    }

    /// Ends the program if another has failed, which it might otherwise wait for.
    fn stop_after_failure(&mut self) {
        if self.can_fail {
            self.code.line("if (__atomic_load_n(failure, __ATOMIC_RELAXED)) return;");
        }
    }

    /// Writes a block's instructions and then, with its tiles still there, `finish`.
    fn block(&mut self, block: Block, finish: impl FnOnce(&mut Self)) {
        let outer = self.owned.len();
        for &inst in &self.func[block].insts {
            self.follow(inst);
            if !self.plan.is_fused(inst) {
                self.release(outer, self.plan.site(inst));
                self.inst(inst);
            }
        }
        finish(self);
        self.release(outer, Site::MAX);
    }

    /// Releases the buffers, from `owned[from]` on, that are not read at `site` or later.
    fn release(&mut self, from: usize, site: Site) {
        for value in self.owned.extract_if(from.., |value| self.plan.last_use(*value) < site) {
            self.arena.release(&self.buffers[&value]);
        }
    }

    fn inst(&mut self, inst: Inst) {
        let data = &self.func[inst];
        match data.op {
            Op::For => self.for_loop(data),
            Op::While => self.while_loop(data),
            Op::If => self.branch(data),
            Op::Store(hints) => self.store(inst, hints.volatile),
            Op::Atomic { op, order, .. } => self.atomic(data, op, order),
            Op::Dot(_) => self.dot(inst),
            Op::Reduce { axis } => self.reduce(inst, axis.into()),
            Op::Scan { axis, reverse } => self.scan(data, axis.into(), reverse),
            Op::Histogram => self.histogram(data),
            Op::Print { ref prefix, hex, signed } => self.print(data, prefix, hex, signed),
            Op::Assert { ref message } => self.assert(inst, message),
            Op::Barrier => self.code.line("__asm__ volatile(\"\" ::: \"memory\");"),
            // A launch ends before the next begins.
            Op::AwaitPriorGrid | Op::StartNextGrid => {}
            _ if self.func.ty(data.results[0]).is_scalar() => self.scalar(inst),
            Op::Reshape if !index::keeps_long_axes(self.func, data) => self.reshape(data.args[0], data.results[0]),
            _ => self.tile(inst),
        }
    }

    fn scalar(&mut self, inst: Inst) {
        let data = &self.func[inst];
        let result = data.results[0];
        let name = match data.op {
            Op::Const(bits) => c::literal(self.func.ty(result).elem, bits),
            Op::ProgramId(axis) => format!("id{axis}"),
            Op::NumPrograms(axis) => format!("grid[{axis}]"),
            _ => self.compute(data, &Index::default()),
        };
        self.code.forget();
        self.add_work(1);
        self.scalars.insert(result, name);
    }

    /// Computes a tile that the plan keeps.
    fn tile(&mut self, inst: Inst) {
        let data = &self.func[inst];
        let (result, guests) = (data.results[0], self.plan.guests(inst));
        let mut nest = self.choose_nest(&[result], None);
        if matches!(data.op, Op::Load(hints) if hints.volatile) {
            nest.lanes = 1;
        }
        let buffer = self.allocate(result, nest.axis);
        self.each_element(nest, guests, |this, index| {
            let element = this.element(result, index);
            this.write(&buffer, index, &element);
        });
        self.keep(result, buffer);
    }

    /// Copies in row-major order, so that a vector that overruns its row only touches what is yet to be written.
    fn reshape(&mut self, from: Value, to: Value) {
        let shape = &self.func.ty(from).shape;
        let buffer = self.arena.allocate_dense(self.held(from, 1), shape);
        let last = index::last_long_axis(shape);
        // Pairs, as `join` makes them, would fill two lanes. So vectors run across the pairs, and are zipped.
        let across_pairs = (0..last).rfind(|&axis| shape[axis] > 1).filter(|_| shape[last] == 2);
        let mut nest = self.nest_along(&[from], across_pairs.unwrap_or(last));
        if across_pairs.is_some() {
            nest.shape[last] = 1;
        }
        self.each_element(nest, &[], |this, index| {
            let element = this.element(from, index);
            if across_pairs.is_none() {
                return this.write(&buffer, index, &element);
            }
            let (ty, second) = (this.held(from, this.nest.lanes), this.element(from, &index.with(last, Coord::One)));
            this.code.line(format_args!("store_zipped_{ty}({}, {element}, {second});", buffer.address(index)));
        });
        self.keep(to, buffer.dense(&self.func.ty(to).shape));
    }

    /// Computes a tile into a buffer, which it may read at the element being written.
    fn fill(&mut self, buffer: &Buffer, value: Value) {
        let nest = self.choose_nest(&[value], Some(buffer));
        self.each_element(nest, &[], |this, index| {
            let element = this.element(value, index);
            this.write(buffer, index, &element);
        });
    }

    fn allocate(&mut self, value: Value, minor: usize) -> Buffer {
        self.arena.allocate(self.held(value, 1), &self.func.ty(value).shape, minor)
    }

    fn keep(&mut self, value: Value, buffer: Buffer) {
        self.buffers.insert(value, buffer);
        self.owned.push(value);
    }

    fn held(&self, value: Value, lanes: u32) -> Type {
        Type::holding(self.func.ty(value).elem, lanes)
    }

    fn add_work(&mut self, operations: u64) {
        self.work = self.work.saturating_add(operations.saturating_mul(self.trips));
    }
}
