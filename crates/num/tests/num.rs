use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use smalti_num::Scalar::{self, *};
use smalti_num::{BinaryOp, CastOp, CompareOp, UnaryOp, fma};

const NARROW: [Scalar; 4] = [F8E4M3, F8E5M2, F16, BF16];

fn cast(from: Scalar, to: Scalar, value: f64) -> f64 {
    to.to_f64(CastOp::Float.apply(from, to, from.from_f64(value)))
}

#[test]
fn narrow_floats_round_to_nearest_even_between_every_two_neighbours() {
    for ty in NARROW {
        let sign = 1 << (ty.bits() - 1);
        for low in (0..).take_while(|&low| ty.to_f64(low + 1).is_finite()) {
            let (value, middle) = (ty.to_f64(low), (ty.to_f64(low) + ty.to_f64(low + 1)) / 2.0);
            assert_eq!([value, -value].map(|x| ty.from_f64(x)), [low, low | sign], "{ty} {value}");
            let expected = [low, low + (low & 1), low + 1];
            assert_eq!(
                [middle.next_down(), middle, middle.next_up()].map(|x| ty.from_f64(x)),
                expected,
                "{ty} {middle}"
            );
            let singles = [(middle as f32).next_down(), middle as f32, (middle as f32).next_up()];
            assert_eq!(singles.map(|x| CastOp::Float.apply(F32, ty, x.to_bits().into())), expected, "{ty} {middle}");
        }
    }
}

#[test]
fn fp8_saturates_and_other_floats_overflow() {
    assert_eq!([1, 0x7e].map(|bits| F8E4M3.to_f64(bits)), [2f64.powi(-9), 448.0]);
    assert_eq!([465.0, 1e30, f64::NEG_INFINITY].map(|x| cast(F32, F8E4M3, x)), [448.0, 448.0, -448.0]);
    assert_eq!([9.0, 11.0, 1.125, f64::INFINITY].map(|x| cast(F16, F8E5M2, x)), [8.0, 12.0, 1.0, 57344.0]);
    assert_eq!([65519.0, 65520.0].map(|x| cast(F64, F16, x)), [65504.0, f64::INFINITY]);
    assert!(NARROW.iter().all(|&ty| cast(F32, ty, f64::NAN).is_nan()));
}

#[test]
fn rounding_toward_zero_never_overflows() {
    let truncated = |x| F16.to_f64(CastOp::FloatTowardZero.apply(F32, F16, F32.from_f64(x)));
    assert_eq!([2051.0, -2051.0, 1e9, f64::INFINITY].map(truncated), [2050.0, -2050.0, 65504.0, f64::INFINITY]);
}

#[test]
fn nothing_rounds_twice() {
    let above_tie = (1 << 62) + (1 << 54) + 1;
    assert_eq!(BF16.to_f64(CastOp::SignedToFloat.apply(I64, BF16, above_tie)), 2f64.powi(62) + 2f64.powi(55));
    // 7 * 37 lies midway between two BF16s, and an addend far below an F64's last place decides.
    let sum = |c| BF16.to_f64(fma(BF16, BF16.from_f64(7.0), BF16.from_f64(37.0), BF16.from_f64(c)));
    assert_eq!([-1e-30, 0.0, 1e-30].map(sum), [258.0, 260.0, 260.0]);
}

#[test]
fn nans_and_zeros_order_as_documented() {
    let [nan, one, zero, minus_zero] = [f64::NAN, 1.0, 0.0, -0.0].map(|x| F32.from_f64(x));
    for (a, b) in [(nan, one), (one, nan)] {
        let ops = [BinaryOp::FMin, BinaryOp::FMax, BinaryOp::FMinNan, BinaryOp::FMaxNan];
        assert_eq!(ops.map(|op| op.apply(F32, a, b)), [one, one, nan, nan]);
        let ops = [CompareOp::FEq, CompareOp::FNe, CompareOp::FLt, CompareOp::FLe];
        assert_eq!(ops.map(|op| op.apply(F32, a, b)), [false, true, false, false]);
    }
    assert_eq!([BinaryOp::FMin, BinaryOp::FMax].map(|op| op.apply(F32, zero, minus_zero)), [minus_zero, zero]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, failure_persistence: None, ..Default::default() })]

    #[test]
    fn bytes_compute_as_rust_does(a: i8, b: i8) {
        use BinaryOp::*;
        let apply = |op: BinaryOp| i8::from_ne_bytes([op.apply(I8, (a as u8).into(), (b as u8).into()).try_into().unwrap()]);
        let count = u32::from(b as u8);
        assert_eq!([Add, Sub, Mul].map(apply), [a.wrapping_add(b), a.wrapping_sub(b), a.wrapping_mul(b)]);
        assert_eq!([SMin, UMax].map(apply), [a.min(b), (a as u8).max(b as u8) as i8]);
        assert_eq!([Shl, AShr, LShr].map(apply), [a.unbounded_shl(count), a.unbounded_shr(count), (a as u8).unbounded_shr(count) as i8]);
        let quotients = [SDiv, SRem, UDiv].map(apply);
        assert!(b == 0 || quotients == [a.wrapping_div(b), a.wrapping_rem(b), (a as u8 / b as u8) as i8]);
        assert_eq!(UnaryOp::Abs.apply(I8, (a as u8).into()), (a.wrapping_abs() as u8).into());
    }
}
