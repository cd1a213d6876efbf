//! Builds kernels by hand.

use smalti_num::{BinaryOp, CompareOp, Scalar};
use smalti_simt::RegClass::{B32, B64, Pred};
use smalti_simt::*;

pub fn imm(value: impl Into<u64>) -> Operand {
    Operand::Imm(value.into())
}

pub fn int(value: i32) -> Operand {
    imm(value as u32)
}

pub fn reg(operand: Operand) -> Reg {
    let Operand::Reg(reg) = operand else { panic!("{operand:?} is no register") };
    reg
}

pub fn access(space: Space, word_bytes: u32) -> Access {
    Access { space, word_bytes, offset: 0, volatile: false, cache: None, eviction: None }
}

pub struct Builder {
    pub kernel: Kernel,
    /// The source line of the instructions that follow.
    pub line: u32,
    guard: Option<Reg>,
}

impl Builder {
    pub fn new(threads: u32, shared_bytes: u32, params: &[ParamKind]) -> Self {
        let kernel = Kernel {
            architecture: smalti_simt::Architecture::Sm90,
            texts: Vec::new(),
            name: "test".into(),
            params: params.to_vec(),
            threads,
            cluster: 1,
            resident_blocks: Some(1),
            shared_bytes,
            fuse_multiply_add: true,
            registers: Vec::new(),
            files: vec!["test.py".into()],
            body: Vec::new(),
        };
        Self { kernel, line: 0, guard: None }
    }

    pub fn fresh(&mut self, class: RegClass) -> Operand {
        self.kernel.registers.push(class);
        Operand::Reg(Reg(self.kernel.registers.len() as u32 - 1))
    }

    pub fn assign(&mut self, outputs: &[Operand], op: Op, inputs: &[Operand]) {
        let (outputs, source) = (outputs.iter().copied().map(reg).collect(), SourceLine { file: 0, line: self.line });
        self.kernel.body.push(Stmt::Inst(Inst { op, outputs, inputs: inputs.into(), guard: self.guard, source }));
    }

    pub fn effect(&mut self, op: Op, inputs: &[Operand]) {
        self.assign(&[], op, inputs);
    }

    pub fn value(&mut self, class: RegClass, op: Op, inputs: &[Operand]) -> Operand {
        let result = self.fresh(class);
        self.assign(&[result], op, inputs);
        result
    }

    pub fn special(&mut self, special: Special) -> Operand {
        self.value(B32, Op::Special(special), &[])
    }

    pub fn pointer(&mut self, param: u32) -> Operand {
        self.value(B64, Op::Param(param), &[])
    }

    pub fn binary(&mut self, op: BinaryOp, a: Operand, b: Operand) -> Operand {
        self.value(B32, Op::Binary(op, Scalar::I32), &[a, b])
    }

    pub fn less(&mut self, a: Operand, b: u32) -> Operand {
        self.value(Pred, Op::Compare(CompareOp::ULt, Scalar::I32), &[a, imm(b)])
    }

    /// `base + index * stride`, in global memory.
    pub fn element(&mut self, base: Operand, index: Operand, stride: u32) -> Operand {
        let offset = self.value(B64, Op::MulWide { signed: true }, &[index, imm(stride)]);
        self.value(B64, Op::Binary(BinaryOp::Add, Scalar::I64), &[base, offset])
    }

    /// `base + index * stride`, in 32 bits.
    pub fn step(&mut self, base: Operand, index: Operand, stride: u32) -> Operand {
        let offset = self.binary(BinaryOp::Mul, index, imm(stride));
        self.binary(BinaryOp::Add, base, offset)
    }

    /// The address at this offset in shared memory.
    pub fn shared(&mut self, offset: u32) -> Operand {
        let base = self.special(Special::SharedBase);
        self.binary(BinaryOp::Add, base, imm(offset))
    }

    pub fn load(&mut self, space: Space, address: Operand) -> Operand {
        self.value(B32, Op::Load(access(space, 4)), &[address])
    }

    pub fn store(&mut self, space: Space, address: Operand, word: Operand) {
        self.effect(Op::Store(access(space, 4)), &[address, word]);
    }

    pub fn sync(&mut self) {
        self.effect(Op::BarrierSync, &[int(0), imm(self.kernel.threads)]);
    }

    /// In the first `threads` threads only.
    pub fn first(&mut self, threads: u32, build: impl FnOnce(&mut Self)) {
        let thread = self.special(Special::ThreadId);
        let chosen = self.less(thread, threads);
        self.guarded(chosen, build);
    }

    /// Lets the first `threads` threads do one thing and the rest another.
    pub fn split(&mut self, threads: u32, first: impl FnOnce(&mut Self), rest: impl FnOnce(&mut Self)) {
        let thread = self.special(Special::ThreadId);
        let is_first = self.less(thread, threads);
        self.branch(is_first, first, rest);
    }

    pub fn elected(&mut self, op: Op, inputs: &[Operand]) {
        let elected = self.value(Pred, Op::Elect, &[]);
        self.guarded(elected, |b| b.effect(op, inputs));
    }

    /// An mbarrier that the whole block may use.
    pub fn mbarrier(&mut self, offset: u32, arrivals: u32) -> Operand {
        let address = self.shared(offset);
        self.first(1, |b| b.effect(Op::MbarrierInit, &[address, imm(arrivals)]));
        self.sync();
        address
    }

    /// The matrix descriptor with this start address, plus `rest`.
    pub fn descriptor(&mut self, address: Operand, rest: u64) -> Operand {
        let low_bits = self.binary(BinaryOp::And, address, int(0x3ffff));
        let start = self.binary(BinaryOp::LShr, low_bits, int(4));
        self.element(imm(rest), start, 1)
    }

    pub fn guarded(&mut self, guard: Operand, build: impl FnOnce(&mut Self)) {
        let outer = self.guard.replace(reg(guard));
        build(self);
        self.guard = outer;
    }

    fn nested(&mut self, build: impl FnOnce(&mut Self)) -> Vec<Stmt> {
        let outer = std::mem::take(&mut self.kernel.body);
        build(self);
        std::mem::replace(&mut self.kernel.body, outer)
    }

    pub fn branch(&mut self, condition: Operand, then: impl FnOnce(&mut Self), otherwise: impl FnOnce(&mut Self)) {
        let (then, otherwise) = (self.nested(then), self.nested(otherwise));
        self.kernel.body.push(Stmt::If { condition: reg(condition), then, otherwise });
    }

    /// Runs the body, which is given the trip's number, `trips` times and at least once.
    pub fn repeat(&mut self, trips: u32, build: impl FnOnce(&mut Self, Operand)) {
        let (trip, more) = (self.value(B32, Op::Move, &[int(0)]), self.fresh(Pred));
        let body = self.nested(|b| {
            build(b, trip);
            b.assign(&[trip], Op::Binary(BinaryOp::Add, Scalar::I32), &[trip, int(1)]);
            b.assign(&[more], Op::Compare(CompareOp::ULt, Scalar::I32), &[trip, imm(trips)]);
        });
        self.kernel.body.push(Stmt::Loop { body, repeat: reg(more) });
    }
}
