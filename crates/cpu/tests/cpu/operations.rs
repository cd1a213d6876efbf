//! Every elementwise operation on every type, bit for bit, in vectors and in scalars.

use smalti_ir::BinaryOp::*;
use smalti_ir::CastOp::*;
use smalti_ir::CompareOp::*;
use smalti_ir::Scalar::*;
use smalti_ir::UnaryOp::*;
use smalti_ir::{Op, Scalar, Value};

use crate::build::Kernel;
use crate::harness::{Argument, Built, Memory, array, check, machines};

const INTS: [Scalar; 4] = [I8, I16, I32, I64];
const FLOATS: [Scalar; 4] = [F16, BF16, F32, F64];
const FORMATS: [Scalar; 6] = [F8E4M3, F8E5M2, F16, BF16, F32, F64];
const COUNT: u32 = 1 << 16;

/// Edge cases, numbers that lie near ties, and noise.
fn sample(elem: Scalar, random: &mut fastrand::Rng) -> u64 {
    let (bits, near) = (elem.bits(), random.u64(..3).wrapping_sub(1));
    elem.truncate(match random.u8(..6) {
        0 => elem.from_f64(random.i8(-9..70).into()),
        1 if elem.is_float() => {
            elem.from_f64([0.0, -0.0, 0.5, -2.5, f64::INFINITY, -f64::INFINITY, f64::NAN][random.usize(..7)])
        }
        2 if elem.is_float() => {
            elem.from_f64(f64::from(random.i16(-4096..4096)) * 2f64.powi(random.i32(-36..54))).wrapping_add(near)
        }
        3 if elem.is_float() => {
            elem.from_f64(2f64.powi(random.i32(0..65)) * f64::from(random.i8(-1..2))).wrapping_add(near)
        }
        1 => (1u64 << random.u32(..bits)).wrapping_add(near),
        2 => (random.u64(..1024) << random.u32(..bits)).wrapping_add(near),
        _ => random.u64(..),
    })
}

/// Applies `compute` to three inputs, of which the first takes every value of a narrow type.
fn check_all(elem: Scalar, compute: impl Fn(&Kernel, [Value; 3]) -> Vec<Value>) {
    let stored = if elem == I1 { I8 } else { elem };
    let (k, params) = Kernel::new([Ptr; 3]);
    let mut random = fastrand::Rng::with_seed(elem as u64);
    let mut input = |every: bool| {
        (0..COUNT.into()).map(|n| if every { stored.truncate(n) } else { sample(stored, &mut random) }).collect()
    };
    let mut arguments: Vec<_> =
        [elem.bits() <= 16, false, false].map(|every| Argument::Array(stored, input(every))).into();
    // Each program takes 63 elements as a tile, and one as a scalar.
    let first = k.mul(k.id(0), k.int(64));
    for index in [k.add(first, k.iota(63)), k.add(first, k.int(63))] {
        let inputs = params.map(|base| k.load(stored, base, index, k.always()));
        for result in compute(&k, inputs.map(|x| if elem == I1 { k.cast(Truncate, x, I1) } else { x })) {
            let result = if k.ty(result).elem == I1 { k.cast(SignExtend, result, I8) } else { result };
            k.store(k.param(Ptr), index, k.always(), result);
            arguments.push(Argument::Array(k.ty(result).elem, vec![0; COUNT as usize]));
        }
    }
    check(&k.finish(), [COUNT / 64, 1, 1], &[arguments], 0.0);
}

#[test]
fn integer_operations() {
    for elem in [I1, I8, I16, I32, I64] {
        check_all(elem, |k, [a, b, c]| {
            let binary = [Add, Sub, Mul, SDiv, UDiv, SRem, URem, SMin, UMin, SMax, UMax, And, Or, Xor, Shl, LShr, AShr];
            let mut results: Vec<_> = binary.map(|op| k.binary(op, a, b)).into();
            results.extend([Eq, Ne, SLt, SLe, ULt, ULe].map(|op| k.compare(op, a, b)));
            results.extend([SDiv, UDiv, SRem, URem].map(|op| k.binary(op, a, k.constant(elem, 7.0))));
            results.extend([k.map(Op::Unary(Abs), &[a]), k.map(Op::Select, &[k.less(a, b), a, c])]);
            results.extend((elem.bits() >= 32).then(|| k.binary(UMulHigh, a, b)));
            for to in [I1, I8, I16, I32, I64].into_iter().filter(|&to| to != elem) {
                let casts: &[_] = if to < elem { &[Truncate] } else { &[SignExtend, ZeroExtend] };
                results.extend(casts.iter().map(|&op| k.cast(op, a, to)));
            }
            for to in FLOATS.into_iter().filter(|_| elem != I1) {
                results.extend([SignedToFloat, UnsignedToFloat].map(|op| k.cast(op, a, to)));
            }
            results
        });
    }
}

#[test]
fn float_operations() {
    for elem in FORMATS {
        check_all(elem, |k, [a, b, c]| {
            let others = FORMATS.into_iter().filter(|&to| to != elem);
            let mut results: Vec<_> = others.map(|to| k.cast(Float, a, to)).collect();
            results.push(k.cast(Bitcast, a, INTS[elem.bytes().ilog2() as usize]));
            if elem.is_fp8() {
                return results;
            }
            results
                .extend([FAdd, FSub, FMul, FDivExact, FRem, FMin, FMax, FMinNan, FMaxNan].map(|op| k.binary(op, a, b)));
            results.extend([FEq, FNe, FLt, FLe].map(|op| k.compare(op, a, b)));
            let unary = [FAbs, FNeg, SqrtExact, Floor, Ceil, RoundEven];
            results.extend(unary[..if elem.bits() < 32 { 2 } else { 6 }].iter().map(|&op| k.map(Op::Unary(op), &[a])));
            results.push(k.map(Op::Fma, &[a, b, c]));
            results.extend(INTS.iter().flat_map(|&to| [FloatToSigned, FloatToUnsigned].map(|op| k.cast(op, a, to))));
            let narrower: &[_] = match elem {
                F32 => &[F16, BF16],
                F64 => &[F32],
                _ => &[],
            };
            results.extend(narrower.iter().map(|&to| k.cast(FloatTowardZero, a, to)));
            results
        });
    }
}

#[test]
fn exponentials_are_within_two_ulp() {
    let edges = [
        0.0,
        1.0,
        -126.0,
        127.99999,
        128.0,
        88.72283,
        88.72284,
        -87.3365,
        1e30,
        -1e30,
        -1e-20,
        f64::NAN,
        f64::INFINITY,
        -f64::INFINITY,
    ];
    let input = array(F32, COUNT, |n| {
        edges.get(n as usize).copied().unwrap_or(f64::from(n) / f64::from(COUNT) * 271.3 - 140.0)
    });
    for (op, exact) in [(Exp, f64::exp as fn(f64) -> f64), (Exp2, f64::exp2)] {
        let (k, [x, out]) = Kernel::new([Ptr; 2]);
        let index = k.iota(COUNT);
        k.store(out, index, k.always(), k.map(Op::Unary(op), &[k.load(F32, x, index, k.always())]));
        let func = k.finish();
        for options in machines() {
            let memory = Memory::new([1; 3], &[input.clone(), array(F32, COUNT, |_| 0.0)]);
            Built::new(&func, &options, &memory).run(&memory);
            let contents = memory.contents();
            for (&x, &got) in contents[0].1.iter().zip(&contents[1].1) {
                let (x, want) = (F32.to_f64(x), exact(F32.to_f64(x)) as f32);
                let is_right = match want {
                    _ if want.is_nan() => F32.to_f64(got).is_nan(),
                    _ if want < f32::MIN_POSITIVE && got == 0 => true,
                    1.0 | f32::INFINITY if x >= 0.0 => got == want.to_bits().into(),
                    _ => got.abs_diff(want.to_bits().into()) <= 2,
                };
                assert!(is_right, "{op:?}({x}) = {}, not {want}, with {options:?}", F32.to_f64(got));
            }
        }
    }
}
