//! Types, registers, literals and addresses, as PTX spells them.

use std::fmt::{self, Display, Formatter};

use smallvec::SmallVec;
use smalti_num::Scalar;

use super::Printer;
use crate::{Inst, Kernel, Operand, Reg, RegClass};

/// The type suffix of an instruction, with its width in bits.
#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Pred,
    Bits(u32),
    Signed(u32),
    Unsigned(u32),
    Float(Scalar),
}

impl Type {
    pub fn of_class(class: RegClass) -> Self {
        if class == RegClass::Pred { Self::Pred } else { Self::Bits(class.mask().count_ones()) }
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match *self {
            Self::Pred => f.write_str("pred"),
            Self::Bits(bits) => write!(f, "b{bits}"),
            Self::Signed(bits) => write!(f, "s{bits}"),
            Self::Unsigned(bits) => write!(f, "u{bits}"),
            Self::Float(Scalar::F8E4M3) => f.write_str("e4m3"),
            Self::Float(Scalar::F8E5M2) => f.write_str("e5m2"),
            Self::Float(Scalar::BF16) => f.write_str("bf16"),
            Self::Float(ty) => write!(f, "f{}", ty.bits()),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Register {
    class: RegClass,
    number: u32,
}

impl Display for Register {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "%{}{}", self.class.letter(), self.number)
    }
}

/// Numbers the registers of each class in order of first use, so that only those in use are declared.
pub struct Names<'a> {
    classes: &'a [RegClass],
    assigned: Vec<Option<Register>>,
    counts: [u32; 4],
}

impl<'a> Names<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        Self { classes: &kernel.registers, assigned: vec![None; kernel.registers.len()], counts: [0; 4] }
    }

    pub fn count(&self, class: RegClass) -> u32 {
        self.counts[class as usize]
    }

    pub fn fresh(&mut self, class: RegClass) -> Register {
        let number = self.count(class);
        self.counts[class as usize] += 1;
        Register { class, number }
    }

    pub fn of(&mut self, reg: Reg) -> Register {
        let index = reg.0 as usize;
        let register = self.assigned[index].unwrap_or_else(|| self.fresh(self.classes[index]));
        self.assigned[index] = Some(register);
        register
    }
}

#[derive(Clone, Copy)]
pub enum Value {
    Register(Register),
    Literal(u64, Type),
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match *self {
            Self::Register(register) => register.fmt(f),
            Self::Literal(bits, Type::Float(Scalar::F32)) => write!(f, "0f{bits:08X}"),
            Self::Literal(bits, Type::Float(_)) => write!(f, "0d{bits:016X}"),
            Self::Literal(bits, Type::Signed(width)) => ((bits << (64 - width)) as i64 >> (64 - width)).fmt(f),
            Self::Literal(bits @ ..0x10000, _) => bits.fmt(f),
            Self::Literal(bits, _) => write!(f, "{bits:#x}"),
        }
    }
}

/// Values with commas between them.
pub struct List(SmallVec<[Value; 5]>);

impl List {
    /// In braces, unless it is a single value.
    pub fn vector(&self) -> impl Display {
        fmt::from_fn(move |f| if self.0.len() == 1 { self.fmt(f) } else { write!(f, "{{{self}}}") })
    }
}

impl Display for List {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, value)| {
            f.write_str(if index == 0 { "" } else { ", " })?;
            value.fmt(f)
        })
    }
}

#[derive(Clone, Copy)]
pub struct Address(Register, i32);

impl Display for Address {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match *self {
            Self(base, 0) => write!(f, "[{base}]"),
            Self(base, offset) => write!(f, "[{base}+{offset}]"),
        }
    }
}

impl Printer<'_> {
    pub(super) fn output(&mut self, inst: &Inst) -> Register {
        self.names.of(inst.outputs[0])
    }

    pub(super) fn outputs(&mut self, inst: &Inst) -> List {
        List(inst.outputs.iter().map(|&reg| Value::Register(self.names.of(reg))).collect())
    }

    pub(super) fn output_class(&self, inst: &Inst) -> RegClass {
        self.kernel.registers[inst.outputs[0].0 as usize]
    }

    pub(super) fn output_type(&self, inst: &Inst) -> Type {
        Type::of_class(self.output_class(inst))
    }

    /// An operand in a place that takes no literal.
    pub(super) fn register(&mut self, operand: Operand, class: RegClass) -> Register {
        let bits = match operand {
            Operand::Reg(reg) => return self.names.of(reg),
            Operand::Imm(bits) => bits,
        };
        let (register, ty) = (self.names.fresh(class), Type::of_class(class));
        // With no guard, so that the assembler sees a constant.
        self.append(format_args!("mov.{ty} {register}, {};\n", Value::Literal(bits, ty)));
        register
    }

    pub(super) fn value(&mut self, operand: Operand, ty: Type) -> Value {
        match (operand, ty) {
            (Operand::Reg(reg), _) => Value::Register(self.names.of(reg)),
            (_, Type::Float(Scalar::F16 | Scalar::BF16)) => Value::Register(self.register(operand, RegClass::B16)),
            (Operand::Imm(bits), _) => Value::Literal(bits, ty),
        }
    }

    pub(super) fn values(&mut self, operands: &[Operand], ty: Type) -> List {
        List(operands.iter().map(|&operand| self.value(operand, ty)).collect())
    }

    pub(super) fn registers(&mut self, operands: &[Operand], class: RegClass) -> List {
        List(operands.iter().map(|&operand| Value::Register(self.register(operand, class))).collect())
    }

    pub(super) fn word(&mut self, operand: Operand) -> Value {
        self.value(operand, Type::Unsigned(32))
    }

    pub(super) fn global_address(&mut self, base: Operand, offset: i32) -> Address {
        Address(self.register(base, RegClass::B64), offset)
    }

    pub(super) fn shared_address(&mut self, base: Operand, offset: i32) -> Address {
        Address(self.register(base, RegClass::B32), offset)
    }
}
