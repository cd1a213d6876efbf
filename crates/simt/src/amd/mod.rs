//! Spells a kernel as C for clang's `amdgcn` target, which schedules it and allocates its registers.

mod arithmetic;
mod memory;

use std::fmt::Write;

use smalti_num::Scalar;

use crate::{Architecture, Inst, Kernel, Op, Operand, ParamKind, Reg, RegClass, ShuffleMode, Special, Stmt};

/// No instruction may move across every so many MFMAs. Clang would otherwise load the operands of a whole dot first, and
/// run out of registers.
const MFMAS_SCHEDULED_TOGETHER: u32 = 32;

/// The kernel's name in the code object. The prefix keeps it apart from C's words and the prelude's.
pub fn symbol(kernel: &Kernel) -> String {
    format!("smalti_{}", crate::ptx::symbol(kernel))
}

/// What clang must be told, beside its input and its output. Registers are read as any type, and a float that is out of
/// an integer's range must give some number.
pub fn compiler_flags(architecture: Architecture) -> Vec<String> {
    let flags = "--target=amdgcn-amd-amdhsa -nogpulib -std=gnu11 -O3 -w -fwrapv -fno-strict-aliasing -fno-math-errno \
                 -fno-strict-float-cast-overflow -ffp-contract=off -mcode-object-version=5";
    flags.split_whitespace().map(String::from).chain([format!("-mcpu={architecture}")]).collect()
}

/// The C of an AMD kernel that passes [`verify`](crate::verify).
pub fn print(kernel: &Kernel) -> String {
    let mut printer = Printer { kernel, text: include_str!("prelude.h").to_owned(), mfmas: 0 };
    if kernel.fuse_multiply_add {
        printer.line("#pragma clang fp contract(fast)");
    }
    let bytes = kernel.shared_bytes.max(1);
    printer.line(&format!("static SHARED u8 shared[{bytes}] __attribute__((aligned(128), loader_uninitialized));"));
    let declare =
        |(index, param): (usize, &ParamKind)| format!("u{} a{index}", if *param == ParamKind::B32 { 32 } else { 64 });
    let params: Vec<String> = kernel.params.iter().enumerate().map(declare).collect();
    let size = format!("amdgpu_flat_work_group_size({0}, {0})", kernel.threads);
    printer.line(&format!("__attribute__((amdgpu_kernel, visibility(\"protected\"), {size}))"));
    printer.line(&format!("void {}({}) {{", symbol(kernel), params.join(", ")));
    // A register that a guard leaves unwritten must still hold something.
    for (number, &class) in kernel.registers.iter().enumerate() {
        let name = printer.register(Reg(number as u32));
        write!(printer.text, "{} {name} = 0;{}", type_of(class), if number % 8 == 7 { '\n' } else { ' ' })
            .expect("a string takes any text");
    }
    printer.line("");
    printer.body(&kernel.body);
    printer.line("}");
    printer.text
}

fn type_of(class: RegClass) -> &'static str {
    match class {
        RegClass::Pred => "_Bool",
        RegClass::B16 => "u16",
        RegClass::B32 => "u32",
        RegClass::B64 => "u64",
    }
}

struct Printer<'a> {
    kernel: &'a Kernel,
    text: String,
    /// Since the last barrier.
    mfmas: u32,
}

impl Printer<'_> {
    fn line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
    }

    fn register(&self, reg: Reg) -> String {
        format!("{}{}", self.kernel.registers[reg.0 as usize].letter(), reg.0)
    }

    fn operand(&self, operand: Operand) -> String {
        match operand {
            Operand::Reg(reg) => self.register(reg),
            Operand::Imm(bits) if bits >> 32 == 0 => format!("{bits}u"),
            Operand::Imm(bits) => format!("{bits:#x}ul"),
        }
    }

    fn body(&mut self, body: &[Stmt]) {
        for stmt in body {
            match stmt {
                Stmt::Inst(inst) => {
                    let guard = inst.guard.map(|guard| format!("if ({}) ", self.register(guard))).unwrap_or_default();
                    let statement = self.statement(inst);
                    self.line(&(guard + &statement));
                    let is_mfma = matches!(inst.op, Op::Mfma { .. });
                    self.mfmas = if inst.op == Op::BarrierSync { 0 } else { self.mfmas + u32::from(is_mfma) };
                    if is_mfma && self.mfmas.is_multiple_of(MFMAS_SCHEDULED_TOGETHER) {
                        self.line("__builtin_amdgcn_sched_barrier(0);");
                    }
                }
                Stmt::If { condition, then, otherwise } => {
                    self.line(&format!("if ({}) {{", self.uniform(*condition)));
                    self.body(then);
                    if !otherwise.is_empty() {
                        self.line("} else {");
                        self.body(otherwise);
                    }
                    self.line("}");
                }
                Stmt::Loop { body, repeat } => {
                    self.line("_Pragma(\"nounroll\") do {");
                    self.body(body);
                    self.line(&format!("}} while ({});", self.uniform(*repeat)));
                }
            }
        }
    }

    /// All lanes agree on a branch. Saying so makes it a scalar one, which saves no mask.
    fn uniform(&self, condition: Reg) -> String {
        format!("__builtin_amdgcn_readfirstlane({})", self.register(condition))
    }

    fn statement(&self, inst: &Inst) -> String {
        let inputs: Vec<String> = inst.inputs.iter().map(|&input| self.operand(input)).collect();
        let outputs: Vec<String> = inst.outputs.iter().map(|&output| self.register(output)).collect();
        let class = inst.outputs.first().map(|reg| self.kernel.registers[reg.0 as usize]);
        let value = match inst.op {
            Op::Load(access) => return memory::load(access, &inputs[0], &outputs),
            Op::Store(access) => return memory::store(access, &inputs[0], &inputs[1..]),
            Op::Atomic { space, op, ty, order, scope } => {
                return memory::atomic(space, op, ty, (order, scope), &inputs, outputs.first());
            }
            Op::BarrierSync => return "barrier();".into(),
            Op::Fail(_) => return "__builtin_trap();".into(),
            Op::Mfma { a, b } => return self.mfma([a, b], &inputs, &outputs),
            Op::Unpack => {
                let (whole, half) = (&inputs[0], if class == Some(RegClass::B32) { 32 } else { 16 });
                return format!("{{ {} = {whole}; {} = (u{}){whole} >> {half}; }}", outputs[0], outputs[1], 2 * half);
            }
            Op::Special(special) => self.special(special),
            Op::Param(index) => format!("a{index}"),
            Op::Shuffle(ShuffleMode::Index) if matches!(inst.inputs[1], Operand::Imm(_)) => {
                format!("__builtin_amdgcn_readlane({}, {})", inputs[0], inputs[1])
            }
            Op::Shuffle(ShuffleMode::Index) => format!("shuffle({}, {})", inputs[0], inputs[1]),
            Op::Shuffle(_) => format!("shuffle({}, __builtin_amdgcn_workitem_id_x() ^ {})", inputs[0], inputs[1]),
            op => arithmetic::spell(op, class.expect("arithmetic has a result"), &inputs),
        };
        format!("{} = {value};", outputs[0])
    }

    fn special(&self, special: Special) -> String {
        let letter = |axis: u8| ['x', 'y', 'z'][usize::from(axis)];
        match special {
            Special::ThreadId => "__builtin_amdgcn_workitem_id_x()".into(),
            Special::BlockId(axis) => format!("__builtin_amdgcn_workgroup_id_{}()", letter(axis)),
            // The hardware counts the grid in threads.
            Special::GridSize(0) => format!("__builtin_amdgcn_grid_size_x() / {}u", self.kernel.threads),
            Special::GridSize(axis) => format!("__builtin_amdgcn_grid_size_{}()", letter(axis)),
            Special::SharedBase => "0".into(),
            Special::ClusterRank => unreachable!("AMD has no clusters"),
        }
    }

    fn mfma(&self, [a, b]: [Scalar; 2], inputs: &[String], outputs: &[String]) -> String {
        let words = self.kernel.architecture.mfma_words(a) as usize;
        let format = |ty| if ty == Scalar::F8E4M3Fnuz { "fp8" } else { "bf8" };
        let (name, operand) = match a {
            Scalar::F16 => ("f32_16x16x16f16".into(), "f16x4"),
            Scalar::BF16 => ("f32_16x16x16bf16_1k".into(), "i16x4"),
            Scalar::F32 => ("f32_16x16x4f32".into(), "f32"),
            Scalar::I8 if words == 1 => ("i32_16x16x16i8".into(), "i32"),
            Scalar::I8 => ("i32_16x16x32_i8".into(), "i64"),
            _ => (format!("f32_16x16x32_{}_{}", format(a), format(b)), "i64"),
        };
        let sum = if a == Scalar::I8 { "i32x4" } else { "f32x4" };
        let gather = |ty: &str, words: &[String]| match words {
            [word] => format!("AS({ty}, u32, {word})"),
            _ => format!("({ty})(u32x{}){{{}}}", words.len(), words.join(", ")),
        };
        let (a, b, addends) = (&inputs[..words], &inputs[words..2 * words], &inputs[2 * words..]);
        let arguments = [gather(operand, a), gather(operand, b), gather(sum, addends)].join(", ");
        format!("{{ u32x4 v = (u32x4)__builtin_amdgcn_mfma_{name}({arguments}, 0, 0, 0); {} }}", scatter(outputs))
    }
}

/// Assigns the elements of the vector `v`.
fn scatter(outputs: &[String]) -> String {
    outputs.iter().enumerate().map(|(index, output)| format!("{output} = v[{index}];")).collect::<Vec<_>>().join(" ")
}
