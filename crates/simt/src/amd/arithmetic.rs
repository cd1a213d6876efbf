//! The C expressions of instructions that compute one register from others.

use smalti_num::{BinaryOp, CastOp, CompareOp, Scalar, UnaryOp};

use crate::{Op, RegClass};

/// A register's bits as a number. BF16 is computed in F32.
fn read(ty: Scalar, is_signed: bool, bits: &str) -> String {
    match ty {
        _ if ty.is_float() => format!("as_{ty}({bits})"),
        Scalar::I1 => bits.to_owned(),
        _ => format!("({}{}){bits}", if is_signed { 'i' } else { 'u' }, ty.bits()),
    }
}

/// The suffix of C's function for this float type.
fn suffix(ty: Scalar) -> &'static str {
    match ty {
        Scalar::F64 => "",
        Scalar::F16 => "f16",
        _ => "f",
    }
}

/// `class` is that of the result.
pub fn spell(op: Op, class: RegClass, inputs: &[String]) -> String {
    let a = &inputs[0];
    match op {
        Op::Move => a.clone(),
        Op::Unary(op, ty) => unary(op, ty, a),
        Op::Binary(op, ty) => binary(op, ty, a, &inputs[1]),
        Op::Compare(op, ty) => {
            use CompareOp::*;
            let [a, b] = [a, &inputs[1]].map(|bits| read(ty, matches!(op, SLt | SLe), bits));
            let sign = match op {
                Eq | FEq => "==",
                Ne | FNe => "!=",
                SLt | ULt | FLt => "<",
                SLe | ULe | FLe => "<=",
            };
            format!("{a} {sign} {b}")
        }
        Op::Select => format!("{a} ? {} : {}", inputs[1], inputs[2]),
        Op::Fma(ty) => {
            let name = if ty == Scalar::BF16 { "fma_bf16".into() } else { format!("__builtin_fma{}", suffix(ty)) };
            format!(
                "of_{ty}({name}({}))",
                inputs.iter().map(|bits| read(ty, true, bits)).collect::<Vec<_>>().join(", ")
            )
        }
        Op::MulWide { signed } => {
            format!("(u64){} * {}", read(Scalar::I32, signed, a), read(Scalar::I32, signed, &inputs[1]))
        }
        Op::Cast(op, from, to) => {
            let x = read(from, matches!(op, CastOp::SignExtend | CastOp::SignedToFloat), a);
            match op {
                CastOp::FloatTowardZero => format!("toward_zero_{to}({x})"),
                _ if to.is_float() => format!("of_{to}({x})"),
                _ => read(to, op == CastOp::FloatToSigned, &x),
            }
        }
        Op::NarrowPair(ty) => format!("of_{ty}(as_f32({a})) | (u32)of_{ty}(as_f32({})) << 16", inputs[1]),
        Op::Pack if class == RegClass::B64 => format!("(u64)(u32x2){{{a}, {}}}", inputs[1]),
        Op::Pack => format!("(u32)(u16x2){{{a}, {}}}", inputs[1]),
        _ => unreachable!("AMD has no `{op}`"),
    }
}

fn unary(op: UnaryOp, ty: Scalar, bits: &str) -> String {
    let (x, suffix) = (read(ty, true, bits), suffix(ty));
    let function = match (op, ty) {
        (UnaryOp::Abs, _) => return format!("{x} < 0 ? -{x} : {x}"),
        (UnaryOp::FNeg, _) => "-".into(),
        (UnaryOp::Exp | UnaryOp::Exp2, _) => "__builtin_amdgcn_exp2f".into(),
        (UnaryOp::Sqrt, Scalar::F32) => "__builtin_amdgcn_sqrtf".into(),
        (UnaryOp::Rsqrt, Scalar::F32) => "__builtin_amdgcn_rsqf".into(),
        (UnaryOp::Rsqrt, _) => "1 / __builtin_sqrt".into(),
        (UnaryOp::Sqrt | UnaryOp::SqrtExact, _) => format!("__builtin_sqrt{suffix}"),
        (UnaryOp::FAbs, _) => format!("__builtin_fabs{suffix}"),
        (UnaryOp::Floor, _) => format!("__builtin_floor{suffix}"),
        (UnaryOp::Ceil, _) => format!("__builtin_ceil{suffix}"),
        (UnaryOp::RoundEven, _) => format!("__builtin_rint{suffix}"),
    };
    format!("of_{ty}({function}({x}))")
}

fn binary(op: BinaryOp, ty: Scalar, left: &str, right: &str) -> String {
    use BinaryOp::*;
    let [a, b] = [left, right].map(|bits| read(ty, matches!(op, SMin | SMax), bits));
    let infix = |sign: &str| format!("{a} {sign} {b}");
    let extreme =
        || format!("__builtin_f{}{}({a}, {b})", if matches!(op, FMin | FMinNan) { "min" } else { "max" }, suffix(ty));
    let value = match op {
        Add | FAdd => infix("+"),
        Sub | FSub => infix("-"),
        Mul | FMul => infix("*"),
        FDiv | FDivExact => infix("/"),
        And => infix("&"),
        Or => infix("|"),
        Xor => infix("^"),
        UMulHigh if ty == Scalar::I32 => format!("(u64){a} * {b} >> 32"),
        UMulHigh => format!("(unsigned __int128){a} * {b} >> 64"),
        SMin | UMin => format!("{} ? {a} : {b}", infix("<")),
        SMax | UMax => format!("{} ? {b} : {a}", infix("<")),
        SDiv | UDiv | SRem | URem | Shl | LShr | AShr => {
            format!("{}{}({left}, {right})", format!("{op:?}").to_lowercase(), ty.bits())
        }
        FMin | FMax => extreme(),
        FMinNan | FMaxNan => format!("__builtin_isunordered({a}, {b}) ? {} : {}", infix("+"), extreme()),
        FRem => unreachable!("no chip has it"),
    };
    if ty.is_float() { format!("of_{ty}({value})") } else { value }
}
