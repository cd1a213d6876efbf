//! How operations are spelt, for the printer and the parser alike.

use smallvec::SmallVec;

use super::print::quote;
use crate::{
    AtomicOp, BinaryOp, CacheHint, CastOp, CompareOp, DotPrecision, Eviction, MemoryHints, MemoryOrder, MemoryScope,
    Op, Scalar, UnaryOp,
};

pub trait Named: Sized {
    fn name(self) -> &'static str;
    fn named(name: &str) -> Option<Self>;
}

macro_rules! names {
    ($($ty:ident { $($variant:ident $name:literal)* })*) => {$(
        impl Named for $ty {
            fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn named(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }
        }
    )*};
}

names! {
    UnaryOp {
        Abs "abs" FAbs "fabs" FNeg "fneg" Exp "exp" Exp2 "exp2" Sqrt "sqrt" SqrtExact "sqrt_exact" Rsqrt "rsqrt"
        Floor "floor" Ceil "ceil" RoundEven "round_even"
    }
    BinaryOp {
        Add "add" Sub "sub" Mul "mul" UMulHigh "umul_high" SDiv "sdiv" UDiv "udiv" SRem "srem" URem "urem"
        SMin "smin" UMin "umin" SMax "smax" UMax "umax" And "and" Or "or" Xor "xor" Shl "shl" LShr "lshr" AShr "ashr"
        FAdd "fadd" FSub "fsub" FMul "fmul" FDiv "fdiv" FDivExact "fdiv_exact" FRem "frem"
        FMin "fmin" FMax "fmax" FMinNan "fmin_nan" FMaxNan "fmax_nan"
    }
    CompareOp { Eq "eq" Ne "ne" SLt "slt" SLe "sle" ULt "ult" ULe "ule" FEq "feq" FNe "fne" FLt "flt" FLe "fle" }
    CastOp {
        Bitcast "bitcast" Truncate "trunc" SignExtend "sext" ZeroExtend "zext" Float "fcast" FloatTowardZero "fcast_rz"
        FloatToSigned "ftos" FloatToUnsigned "ftou" SignedToFloat "stof" UnsignedToFloat "utof"
    }
    AtomicOp {
        Add "add" FAdd "fadd" SMin "smin" UMin "umin" SMax "smax" UMax "umax" And "and" Or "or" Xor "xor"
        Exchange "exchange" CompareExchange "compare_exchange"
    }
    MemoryOrder { Relaxed "relaxed" Acquire "acquire" Release "release" AcquireRelease "acq_rel" }
    MemoryScope { Block "block" Device "device" System "system" }
    CacheHint { AllLevels "ca" Global "cg" Streaming "cs" Volatile "cv" WriteBack "wb" WriteThrough "wt" }
    Eviction { First "evict_first" Last "evict_last" }
    DotPrecision { Ieee "ieee" Tf32 "tf32" }
}

pub fn scalar_named(name: &str) -> Option<Scalar> {
    use Scalar::*;
    [I1, I8, I16, I32, I64, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F16, BF16, F32, F64, Ptr]
        .into_iter()
        .find(|ty| ty.to_string() == name)
}

/// The name and attributes of an operation whose first result, if any, has elements of type `elem`.
pub fn spell(op: &Op, elem: Scalar) -> (&'static str, Vec<String>) {
    fn list<T: ToString>(items: &[T]) -> Vec<String> {
        items.iter().map(T::to_string).collect()
    }
    fn hints(hints: &MemoryHints) -> Vec<String> {
        let words =
            [hints.volatile.then_some("volatile"), hints.cache.map(Named::name), hints.eviction.map(Named::name)];
        words.into_iter().flatten().map(String::from).collect()
    }
    match op {
        Op::Const(bits) => ("const", vec![spell_constant(elem, *bits)]),
        Op::ProgramId(axis) => ("program_id", list(&[axis])),
        Op::NumPrograms(axis) => ("num_programs", list(&[axis])),
        Op::Iota => ("iota", vec![]),
        Op::Broadcast => ("broadcast", vec![]),
        Op::Reshape => ("reshape", vec![]),
        Op::Permute(order) => ("permute", list(order)),
        Op::Gather { axis } => ("gather", list(&[axis])),
        Op::Unary(op) => (op.name(), vec![]),
        Op::Binary(op) => (op.name(), vec![]),
        Op::Compare(op) => (op.name(), vec![]),
        Op::Cast(op) => (op.name(), vec![]),
        Op::Select => ("select", vec![]),
        Op::Fma => ("fma", vec![]),
        Op::Offset { stride } => ("offset", list(&[stride])),
        Op::MultipleOf(divisors) => ("multiple_of", list(divisors)),
        Op::Contiguous(lengths) => ("contiguous", list(lengths)),
        Op::Load(given) => ("load", hints(given)),
        Op::Store(given) => ("store", hints(given)),
        Op::Atomic { op, order, scope } => ("atomic", list(&[op.name(), order.name(), scope.name()])),
        Op::Dot(precision) => ("dot", list(&[precision.name()])),
        Op::Reduce { axis } => ("reduce", list(&[axis])),
        Op::Scan { axis, reverse: false } => ("scan", list(&[axis])),
        Op::Scan { axis, reverse: true } => ("scan", vec![axis.to_string(), "reverse".into()]),
        Op::Histogram => ("histogram", vec![]),
        Op::Assembly { text, constraints, pure, pack } => {
            let purity = if *pure { "pure" } else { "impure" };
            ("assembly", vec![quote(text), quote(constraints), purity.into(), pack.to_string()])
        }
        Op::Print { prefix, hex, signed } => {
            let (base, sign) = (if *hex { "hex" } else { "decimal" }, if *signed { "signed" } else { "unsigned" });
            ("print", vec![quote(prefix), base.into(), sign.into()])
        }
        Op::Assert { message } => ("assert", vec![quote(message)]),
        Op::For => ("for", vec![]),
        Op::While => ("while", vec![]),
        Op::If => ("if", vec![]),
        Op::Barrier => ("barrier", vec![]),
        Op::AwaitPriorGrid => ("await_prior_grid", vec![]),
        Op::StartNextGrid => ("start_next_grid", vec![]),
    }
}

/// The inverse of [`spell`], given strings without their quotes.
pub fn read(name: &str, attributes: &[&str], elem: Scalar) -> Option<Op> {
    fn list<T: std::str::FromStr>(words: &[&str]) -> Option<SmallVec<[T; 4]>> {
        words.iter().map(|word| word.parse().ok()).collect()
    }
    fn hints(words: &[&str]) -> Option<MemoryHints> {
        let mut hints = MemoryHints::default();
        for &word in words {
            match CacheHint::named(word) {
                Some(cache) => hints.cache = Some(cache),
                None if word == "volatile" => hints.volatile = true,
                None => hints.eviction = Some(Eviction::named(word)?),
            }
        }
        Some(hints)
    }
    Some(match (name, attributes) {
        ("const", [word]) => Op::Const(read_constant(elem, word)?),
        ("program_id", [axis]) => Op::ProgramId(axis.parse().ok()?),
        ("num_programs", [axis]) => Op::NumPrograms(axis.parse().ok()?),
        ("iota", []) => Op::Iota,
        ("broadcast", []) => Op::Broadcast,
        ("reshape", []) => Op::Reshape,
        ("permute", _) => Op::Permute(list(attributes)?),
        ("gather", [axis]) => Op::Gather { axis: axis.parse().ok()? },
        ("select", []) => Op::Select,
        ("fma", []) => Op::Fma,
        ("offset", [stride]) => Op::Offset { stride: stride.parse().ok()? },
        ("multiple_of", _) => Op::MultipleOf(list(attributes)?),
        ("contiguous", _) => Op::Contiguous(list(attributes)?),
        ("load", _) => Op::Load(hints(attributes)?),
        ("store", _) => Op::Store(hints(attributes)?),
        ("atomic", [op, order, scope]) => {
            Op::Atomic { op: Named::named(op)?, order: Named::named(order)?, scope: Named::named(scope)? }
        }
        ("dot", [precision]) => Op::Dot(Named::named(precision)?),
        ("reduce", [axis]) => Op::Reduce { axis: axis.parse().ok()? },
        ("scan", [axis] | [axis, "reverse"]) => Op::Scan { axis: axis.parse().ok()?, reverse: attributes.len() == 2 },
        ("histogram", []) => Op::Histogram,
        ("assembly", &[text, constraints, purity @ ("pure" | "impure"), pack]) => Op::Assembly {
            text: text.into(),
            constraints: constraints.into(),
            pure: purity == "pure",
            pack: pack.parse().ok()?,
        },
        ("print", &[prefix, base @ ("hex" | "decimal"), sign @ ("signed" | "unsigned")]) => {
            Op::Print { prefix: prefix.into(), hex: base == "hex", signed: sign == "signed" }
        }
        ("assert", &[message]) => Op::Assert { message: message.into() },
        ("for", []) => Op::For,
        ("while", []) => Op::While,
        ("if", []) => Op::If,
        ("barrier", []) => Op::Barrier,
        ("await_prior_grid", []) => Op::AwaitPriorGrid,
        ("start_next_grid", []) => Op::StartNextGrid,
        (_, []) => (Named::named(name).map(Op::Unary))
            .or_else(|| Named::named(name).map(Op::Binary))
            .or_else(|| Named::named(name).map(Op::Compare))
            .or_else(|| Named::named(name).map(Op::Cast))?,
        _ => return None,
    })
}

/// A readable form where one gives the same bits back, and hexadecimal otherwise.
fn spell_constant(ty: Scalar, bits: u64) -> String {
    let readable = match ty {
        Scalar::I1 => (bits == 1).to_string(),
        Scalar::Ptr => format!("{bits:#x}"),
        Scalar::F64 => format!("{:?}", f64::from_bits(bits)),
        _ if ty.is_float() => format!("{:?}", ty.to_f64(bits) as f32),
        _ => ty.signed(bits).to_string(),
    };
    if readable != "NaN" && read_constant(ty, &readable) == Some(bits) { readable } else { format!("{bits:#x}") }
}

fn read_constant(ty: Scalar, word: &str) -> Option<u64> {
    if let Some(digits) = word.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    if ty.is_float() {
        return Some(ty.from_f64(word.parse().ok()?));
    }
    if ty == Scalar::I1 {
        return word.parse::<bool>().ok().map(u64::from);
    }
    let value: i128 = word.parse().ok()?;
    (-(1 << (ty.bits() - 1))..1 << ty.bits()).contains(&value).then(|| ty.truncate(value as u64))
}
