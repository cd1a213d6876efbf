//! Any instruction, however its parts are mixed, expands to valid IR or is refused.

use smalti_ir::{Builder, Func, Loc, Op, Scalar, Type, verify};

const NAMES: &str = "mov cvt cvt cvt cvt ld st setp set selp cvta add sub mul mad fma div rem rcp sqrt rsqrt ex2 lg2 \
    sin cos tanh abs neg min max copysign and or xor not cnot shl shr shf popc clz bfind brev bfe bfi prmt lop3 dp4a";
const MODIFIERS: &str = "rn rn rn rz rm rp rni rzi rna approx approx full ftz sat relu satfinite rn.satfinite NaN \
    xorsign.abs lo hi wide l.wrap r.clamp lt eq geu hs lt.and nan global v2 shiftamt";
const TYPES: &str =
    "pred b8 s8 b16 s16 u16x2 b32 s32 u64 s64 f16 f16x2 bf16 bf16x2 f32 f32x2 f64 tf32 e4m3x2 e5m2x2 e2m1x2";
const OPERANDS: &str = "$0 $1 p p !p p|p w -1 300 0.5 0f3F800000 _ {w,w} {w,w,w,w} {} [$1] [$1+-4]";

#[test]
fn no_instruction_panics_or_makes_invalid_ir() {
    let mut state = 1u64;
    let mut below = |end: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % end
    };
    let mut expanded = 0;
    for _ in 0..110_000 {
        let counts = [1, below(5) / 2, 1 + below(2), 2 + below(7) / 2];
        let mut lists = [NAMES, MODIFIERS, TYPES, OPERANDS].into_iter().zip(counts).map(|(list, count)| {
            let words: Vec<_> = list.split_whitespace().collect();
            (0..count).map(|_| words[below(words.len())]).collect::<Vec<_>>()
        });
        let opcode = lists.by_ref().take(3).flatten().collect::<Vec<_>>().join(".");
        // Most operands are plain, or nearly nothing would get past them.
        let odd: Vec<_> = lists.flatten().collect();
        let operands = odd.into_iter().map(|odd| if below(5) == 0 { odd } else { "$1" }).collect::<Vec<_>>().join(", ");
        let text = format!(".reg .pred p; .reg .b32 w; {} {opcode} {operands};", ["", "@p"][below(2)]);

        let mut func = Func::new("k");
        let (ty, body) = (Type::tile([Scalar::I64, Scalar::F32, Scalar::Ptr][below(3)], &[4]), func.body);
        let mut builder = Builder::new(&mut func, body, Loc::default());
        let input = builder.constant(ty.clone(), 0);
        let op = Op::Assembly { text: text.as_str().into(), constraints: "=l,l".into(), pure: false, pack: 1 };
        builder.value(op, &[input], ty);
        let outcome = std::panic::catch_unwind(move || smalti_assembly::expand(&mut func).map(|()| verify(&func)));
        if let Ok(verdict) = outcome.unwrap_or_else(|_| panic!("{text}")) {
            verdict.unwrap_or_else(|error| panic!("{text}: {error}"));
            expanded += 1;
        }
    }
    assert!(expanded > 1000, "only {expanded} were understood");
}
