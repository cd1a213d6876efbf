//! Instructions that read and write only registers.

use smalti_num::{BinaryOp, CastOp, CompareOp, Scalar, UnaryOp};

use super::Printer;
use super::operand::Type::{self, Bits, Float, Signed, Unsigned};
use crate::{Inst, RegClass, ShuffleMode};

impl Printer<'_> {
    /// An instruction whose inputs all have its type.
    pub(super) fn uniform(&mut self, name: &str, ty: Type, inst: &Inst) {
        let (inputs, result) = (self.values(&inst.inputs, ty), self.output(inst));
        emit!(self, "{name}.{ty} {result}, {inputs}");
    }

    fn convert(&mut self, rounding: &str, to: Type, from: Type, inst: &Inst) {
        let (value, result) = (self.value(inst.inputs[0], from), self.output(inst));
        emit!(self, "cvt{rounding}.{to}.{from} {result}, {value}");
    }

    pub(super) fn unary(&mut self, op: UnaryOp, ty: Scalar, inst: &Inst) {
        let float = Float(ty);
        match op {
            UnaryOp::Abs => self.uniform("abs", Signed(ty.bits()), inst),
            UnaryOp::FAbs => self.uniform("abs", float, inst),
            UnaryOp::FNeg => self.uniform("neg", float, inst),
            UnaryOp::Exp2 => self.uniform("ex2.approx.ftz", float, inst),
            UnaryOp::Sqrt if ty == Scalar::F32 => self.uniform("sqrt.approx.ftz", float, inst),
            UnaryOp::Sqrt | UnaryOp::SqrtExact => self.uniform("sqrt.rn", float, inst),
            UnaryOp::Rsqrt if ty == Scalar::F32 => self.uniform("rsqrt.approx.ftz", float, inst),
            UnaryOp::Rsqrt => {
                self.uniform("sqrt.rn", float, inst);
                let result = self.output(inst);
                emit!(self, "rcp.rn.f64 {result}, {result}");
            }
            UnaryOp::Floor => self.convert(".rmi", float, float, inst),
            UnaryOp::Ceil => self.convert(".rpi", float, float, inst),
            UnaryOp::RoundEven => self.convert(".rni", float, float, inst),
            UnaryOp::Exp => unreachable!("the verifier refuses it"),
        }
    }

    pub(super) fn binary(&mut self, op: BinaryOp, ty: Scalar, inst: &Inst) {
        use BinaryOp::*;
        let (signed, unsigned, float) = (Signed(ty.bits()), Unsigned(ty.bits()), Float(ty));
        let bits = Type::of_class(RegClass::of(ty));
        // The assembler fuses only what has no explicit rounding.
        let fuse = self.kernel.fuse_multiply_add;
        let (name, ty) = match op {
            Add => ("add", signed),
            Sub => ("sub", signed),
            Mul => ("mul.lo", signed),
            UMulHigh => ("mul.hi", unsigned),
            SDiv => ("div", signed),
            UDiv => ("div", unsigned),
            SRem => ("rem", signed),
            URem => ("rem", unsigned),
            SMin => ("min", signed),
            UMin => ("min", unsigned),
            SMax => ("max", signed),
            UMax => ("max", unsigned),
            And => ("and", bits),
            Or => ("or", bits),
            Xor => ("xor", bits),
            Shl => return self.shift("shl", bits, inst),
            LShr => return self.shift("shr", unsigned, inst),
            AShr => return self.shift("shr", signed, inst),
            FAdd => (if fuse { "add" } else { "add.rn" }, float),
            FSub => (if fuse { "sub" } else { "sub.rn" }, float),
            FMul => (if fuse { "mul" } else { "mul.rn" }, float),
            FDiv if ty == Scalar::F32 => ("div.full", float),
            FDiv | FDivExact => ("div.rn", float),
            FMin => ("min", float),
            FMax => ("max", float),
            FMinNan if ty == Scalar::F32 => ("min.NaN", float),
            FMaxNan if ty == Scalar::F32 => ("max.NaN", float),
            FMinNan => return self.f64_keeping_nan("min", inst),
            FMaxNan => return self.f64_keeping_nan("max", inst),
            FRem => unreachable!("the verifier refuses it"),
        };
        self.uniform(name, ty, inst);
    }

    fn shift(&mut self, name: &str, ty: Type, inst: &Inst) {
        let (value, count, result) = (self.value(inst.inputs[0], ty), self.word(inst.inputs[1]), self.output(inst));
        emit!(self, "{name}.{ty} {result}, {value}, {count}");
    }

    /// `min` and `max` have no `.NaN` form for F64.
    fn f64_keeping_nan(&mut self, name: &str, inst: &Inst) {
        let (inputs, result) = (self.values(&inst.inputs, Float(Scalar::F64)), self.output(inst));
        let unordered = self.names.fresh(RegClass::Pred);
        emit!(self, "setp.nan.f64 {unordered}, {inputs}");
        emit!(self, "{name}.f64 {result}, {inputs}");
        emit!(self, "selp.f64 {result}, 0d7FF8000000000000, {result}, {unordered}");
    }

    pub(super) fn compare(&mut self, op: CompareOp, ty: Scalar, inst: &Inst) {
        let (name, ty) = match op {
            CompareOp::Eq => ("setp.eq", Signed(ty.bits())),
            CompareOp::Ne => ("setp.ne", Signed(ty.bits())),
            CompareOp::SLt => ("setp.lt", Signed(ty.bits())),
            CompareOp::SLe => ("setp.le", Signed(ty.bits())),
            CompareOp::ULt => ("setp.lt", Unsigned(ty.bits())),
            CompareOp::ULe => ("setp.le", Unsigned(ty.bits())),
            CompareOp::FEq => ("setp.eq", Float(ty)),
            CompareOp::FNe => ("setp.neu", Float(ty)),
            CompareOp::FLt => ("setp.lt", Float(ty)),
            CompareOp::FLe => ("setp.le", Float(ty)),
        };
        self.uniform(name, ty, inst);
    }

    pub(super) fn select(&mut self, inst: &Inst) {
        let ty = self.output_type(inst);
        let (condition, choices) = (self.value(inst.inputs[0], Type::Pred), self.values(&inst.inputs[1..], ty));
        let result = self.output(inst);
        emit!(self, "selp.{ty} {result}, {choices}, {condition}");
    }

    pub(super) fn cast(&mut self, op: CastOp, from: Scalar, to: Scalar, inst: &Inst) {
        let (rounding, to, from) = match op {
            CastOp::Truncate | CastOp::ZeroExtend => ("", Unsigned(to.bits()), Unsigned(from.bits())),
            CastOp::SignExtend => ("", Signed(to.bits()), Signed(from.bits())),
            CastOp::Float => (if to.bits() < from.bits() { ".rn" } else { "" }, Float(to), Float(from)),
            CastOp::FloatTowardZero => (".rz", Float(to), Float(from)),
            CastOp::FloatToSigned => (".rzi", Signed(to.bits()), Float(from)),
            CastOp::FloatToUnsigned => (".rzi", Unsigned(to.bits()), Float(from)),
            CastOp::SignedToFloat => (".rn", Float(to), Signed(from.bits())),
            CastOp::UnsignedToFloat => (".rn", Float(to), Unsigned(from.bits())),
            CastOp::Bitcast => unreachable!("the verifier refuses it"),
        };
        self.convert(rounding, to, from, inst);
    }

    pub(super) fn narrow_pair(&mut self, ty: Scalar, inst: &Inst) {
        let high_first = self.values(&[inst.inputs[1], inst.inputs[0]], Float(Scalar::F32));
        let (result, saturate) = (self.output(inst), if ty.is_fp8() { ".satfinite" } else { "" });
        emit!(self, "cvt.rn{saturate}.{}x2.f32 {result}, {high_first}", Float(ty));
    }

    pub(super) fn widen_pair(&mut self, ty: Scalar, inst: &Inst) {
        let (pair, result) = (self.register(inst.inputs[0], RegClass::B16), self.output(inst));
        emit!(self, "cvt.rn.f16x2.{}x2 {result}, {pair}", Float(ty));
    }

    pub(super) fn pack(&mut self, inst: &Inst) {
        let half = if self.output_class(inst) == RegClass::B64 { RegClass::B32 } else { RegClass::B16 };
        let (low, high) = (self.register(inst.inputs[0], half), self.register(inst.inputs[1], half));
        let (result, ty) = (self.output(inst), self.output_type(inst));
        emit!(self, "mov.{ty} {result}, {{{low}, {high}}}");
    }

    pub(super) fn unpack(&mut self, inst: &Inst) {
        let class = if self.output_class(inst) == RegClass::B32 { RegClass::B64 } else { RegClass::B32 };
        let (whole, halves) = (self.register(inst.inputs[0], class), self.outputs(inst));
        emit!(self, "mov.{} {{{halves}}}, {whole}", Type::of_class(class));
    }

    pub(super) fn shuffle(&mut self, mode: ShuffleMode, inst: &Inst) {
        let mode = match mode {
            ShuffleMode::Index => "idx",
            ShuffleMode::Butterfly => "bfly",
        };
        let (inputs, result) = (self.values(&inst.inputs, Bits(32)), self.output(inst));
        emit!(self, "shfl.sync.{mode}.b32 {result}, {inputs}, 31, -1");
    }
}
