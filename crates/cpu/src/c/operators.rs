//! Spells the elementwise operations. Operands are names or calls, which may be repeated and need no parentheses.

use smalti_ir::{BinaryOp, CastOp, CompareOp, Func, InstData, Op, Scalar, UnaryOp};

use super::{Type, literal};

/// The result of an elementwise instruction, on operands of so many lanes.
pub fn elementwise(func: &Func, data: &InstData, args: &[String], lanes: u32) -> String {
    let operand = |position: usize| Lanes { elem: func.ty(data.args[position]).elem, lanes };
    let result = Lanes { elem: func.ty(data.results[0]).elem, lanes };
    match data.op {
        Op::Unary(op) => result.unary(op, &args[0]),
        Op::Binary(op) => {
            let by_constant = func.constant(data.args[1]).and_then(|bits| result.by_constant(op, &args[0], bits));
            by_constant.unwrap_or_else(|| result.binary(op, &args[0], &args[1]))
        }
        Op::Compare(op) => operand(0).compare(op, &args[0], &args[1]),
        Op::Cast(op) => operand(0).cast(op, result, &args[0]),
        Op::Select => format!("select_{}({})", result.held(), args.join(", ")),
        Op::Fma if result.is_narrow() => {
            let [a, b, c] = [0, 1, 2].map(|position| result.decode(&args[position]));
            result.encode(&format!("fma_to_odd_{}({a}, {b}, {c})", result.float()))
        }
        Op::Fma => format!("fma_{}({})", result.held(), args.join(", ")),
        Op::Offset { stride } => {
            let index = operand(1).cast(CastOp::SignExtend, result, &args[1]);
            format!("{} + {index} * {stride}ull", args[0])
        }
        Op::MultipleOf(_) | Op::Contiguous(_) => args[0].clone(),
        _ => unreachable!("{:?} is not elementwise", data.op),
    }
}

/// Some lanes of an IR type.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub elem: Scalar,
    pub lanes: u32,
}

impl Lanes {
    fn held(self) -> Type {
        Type::holding(self.elem, self.lanes)
    }

    fn with_elem(self, elem: Scalar) -> Self {
        Self { elem, ..self }
    }

    fn is_narrow(self) -> bool {
        self.elem.bits() < 32
    }

    fn constant(self, bits: u64) -> String {
        self.held().splat(&literal(self.elem, bits))
    }

    fn holds(self, condition: &str) -> String {
        format!("holds_{}({condition})", Type::mask(self.lanes))
    }

    /// The type in which arithmetic on this float type is done.
    fn float(self) -> Type {
        Type::holding(if self.elem == Scalar::F64 { Scalar::F64 } else { Scalar::F32 }, self.lanes)
    }

    pub fn format_name(self) -> Option<&'static str> {
        match self.elem {
            Scalar::F16 => Some("half"),
            Scalar::BF16 => Some("bf16"),
            Scalar::F8E4M3 => Some("e4m3"),
            Scalar::F8E5M2 => Some("e5m2"),
            Scalar::F8E4M3Fnuz => Some("e4m3fnuz"),
            Scalar::F8E5M2Fnuz => Some("e5m2fnuz"),
            _ => None,
        }
    }

    /// A float as an F32 or F64.
    pub fn decode(self, x: &str) -> String {
        self.format_name().map_or_else(|| x.to_owned(), |name| format!("from_{name}_{}({x})", self.float()))
    }

    fn encode(self, x: &str) -> String {
        self.format_name().map_or_else(|| x.to_owned(), |name| format!("to_{name}_{}({x})", self.float()))
    }

    /// An integer, zero-extended to its lane.
    fn unsigned(self, x: &str) -> String {
        if self.elem == Scalar::I1 { format!("({x} & 1)") } else { x.to_owned() }
    }

    /// An integer, sign-extended to its lane and in the signed C type.
    pub fn signed(self, x: &str) -> String {
        let (signed, spare) = (self.held().signed(), self.held().bits - self.elem.bits());
        match self.elem {
            Scalar::I8 | Scalar::I16 => format!("(({signed})({x} << {spare}) >> {spare})"),
            _ => format!("({signed}){x}"),
        }
    }

    /// Brings an unsigned lane back to how this type is held.
    fn wrap(self, x: &str) -> String {
        match self.elem {
            Scalar::I1 => format!("-(({x}) & 1)"),
            Scalar::I8 | Scalar::I16 => format!("({x}) & {}", self.elem.truncate(u64::MAX)),
            _ => x.to_owned(),
        }
    }

    fn unary(self, op: UnaryOp, x: &str) -> String {
        let (held, sign) = (self.held(), 1u64 << (self.elem.bits() - 1));
        let call = |name: &str| self.encode(&format!("{name}_{}({})", self.float(), self.decode(x)));
        match op {
            UnaryOp::Abs => self.wrap(&format!("({held})abs_{}({})", held.signed(), self.signed(x))),
            UnaryOp::FAbs if self.is_narrow() => format!("{x} & {}", sign - 1),
            UnaryOp::FNeg if self.is_narrow() => format!("{x} ^ {sign}"),
            UnaryOp::FAbs => call("abs"),
            UnaryOp::FNeg => format!("-{x}"),
            UnaryOp::Exp => call("exp"),
            UnaryOp::Exp2 => call("exp2"),
            UnaryOp::Sqrt | UnaryOp::SqrtExact => call("sqrt"),
            UnaryOp::Rsqrt => format!("1 / sqrt_{held}({x})"),
            UnaryOp::Floor => call("floor"),
            UnaryOp::Ceil => format!("-floor_{held}(-{x})"),
            UnaryOp::RoundEven => call("round"),
        }
    }

    pub fn binary(self, op: BinaryOp, a: &str, b: &str) -> String {
        let (held, signed) = (self.held(), self.held().signed());
        let infix = |symbol: &str| format!("{a} {symbol} {b}");
        let on_unsigned = |name: &str| self.wrap(&format!("{name}_{held}({}, {})", self.unsigned(a), self.unsigned(b)));
        let on_signed =
            |name: &str| self.wrap(&format!("({held}){name}_{signed}({}, {})", self.signed(a), self.signed(b)));
        let float_infix = |symbol: &str| self.encode(&format!("{} {symbol} {}", self.decode(a), self.decode(b)));
        let on_floats =
            |name: &str| self.encode(&format!("{name}_{}({}, {})", self.float(), self.decode(a), self.decode(b)));
        match op {
            BinaryOp::Add => self.wrap(&infix("+")),
            BinaryOp::Sub => self.wrap(&infix("-")),
            BinaryOp::Mul => self.wrap(&infix("*")),
            BinaryOp::UMulHigh => on_unsigned("mul_high"),
            BinaryOp::SDiv => on_signed("div"),
            BinaryOp::UDiv => on_unsigned("div"),
            BinaryOp::SRem => on_signed("rem"),
            BinaryOp::URem => on_unsigned("rem"),
            BinaryOp::SMin => on_signed("min"),
            BinaryOp::UMin => on_unsigned("min"),
            BinaryOp::SMax => on_signed("max"),
            BinaryOp::UMax => on_unsigned("max"),
            BinaryOp::And => infix("&"),
            BinaryOp::Or => infix("|"),
            BinaryOp::Xor => infix("^"),
            BinaryOp::Shl => on_unsigned("shl"),
            BinaryOp::LShr => on_unsigned("shr"),
            BinaryOp::AShr => self.wrap(&format!("({held})sar_{signed}({}, {})", self.signed(a), self.unsigned(b))),
            BinaryOp::FAdd => float_infix("+"),
            BinaryOp::FSub => float_infix("-"),
            BinaryOp::FMul => float_infix("*"),
            BinaryOp::FDiv | BinaryOp::FDivExact => float_infix("/"),
            BinaryOp::FRem => on_floats("fmod"),
            BinaryOp::FMin => on_floats("fmin"),
            BinaryOp::FMax => on_floats("fmax"),
            BinaryOp::FMinNan => on_floats("fmin_nan"),
            BinaryOp::FMaxNan => on_floats("fmax_nan"),
        }
    }

    /// C's own division, where the divisor makes it safe: compilers turn that into a vector multiplication.
    fn by_constant(self, op: BinaryOp, a: &str, bits: u64) -> Option<String> {
        let symbol = match op {
            BinaryOp::SDiv | BinaryOp::UDiv => '/',
            BinaryOp::SRem | BinaryOp::URem => '%',
            _ => return None,
        };
        let dividend = if matches!(op, BinaryOp::SDiv | BinaryOp::SRem) { self.signed(a) } else { self.unsigned(a) };
        (self.elem.signed(bits) > 0).then(|| self.wrap(&format!("({})({dividend} {symbol} {bits})", self.held())))
    }

    fn compare(self, op: CompareOp, a: &str, b: &str) -> String {
        use CompareOp::*;
        let read = |x| match op {
            Eq | Ne | ULt | ULe => self.unsigned(x),
            SLt | SLe => self.signed(x),
            FEq | FNe | FLt | FLe => self.decode(x),
        };
        let symbol = match op {
            Eq | FEq => "==",
            Ne | FNe => "!=",
            SLt | ULt | FLt => "<",
            SLe | ULe | FLe => "<=",
        };
        self.holds(&format!("{} {symbol} {}", read(a), read(b)))
    }

    fn cast(self, op: CastOp, to: Self, x: &str) -> String {
        let (from_held, held) = (self.held(), to.held());
        match op {
            CastOp::Bitcast => held.of_bits(&from_held.to_bits(x)),
            CastOp::Truncate => to.wrap(&convert(from_held, held, x)),
            CastOp::ZeroExtend => convert(from_held, held, &self.unsigned(x)),
            CastOp::SignExtend => {
                to.wrap(&format!("({held}){}", convert(from_held.signed(), held.signed(), &self.signed(x))))
            }
            CastOp::Float if self.elem == Scalar::F64 && to.is_narrow() => {
                to.encode(&format!("to_odd_{from_held}({x})"))
            }
            CastOp::Float => to.encode(&convert(self.float(), to.float(), &self.decode(x))),
            CastOp::FloatTowardZero => {
                let nearest = self.cast(CastOp::Float, to, x);
                let back = to.cast(CastOp::Float, self, &nearest);
                let went_out = self.holds(&format!("abs_{from_held}({back}) > abs_{from_held}({x})"));
                held.of_bits(&format!("{} + {went_out}", held.to_bits(&nearest)))
            }
            CastOp::FloatToSigned => self.saturate(to, held.signed(), x),
            CastOp::FloatToUnsigned => self.saturate(to, held, x),
            CastOp::SignedToFloat => self.round_integer(to, from_held.signed(), &self.signed(x)),
            CastOp::UnsignedToFloat => self.round_integer(to, from_held, x),
        }
    }

    /// Truncates a float to an integer. C leaves that undefined out of range, so only what fits is converted.
    fn saturate(self, to: Self, integer: Type, x: &str) -> String {
        let float = self.with_elem(if self.is_narrow() { Scalar::F32 } else { self.elem });
        let (held, x, is_signed) = (to.held(), self.decode(x), integer != to.held());
        let largest = to.elem.truncate(u64::MAX) >> u32::from(is_signed);
        let limit = largest as f64 + 1.0;
        let (least, floor) = if is_signed { (largest + 1, -limit) } else { (0, 0.0) };
        let [limit, floor] = [limit, floor].map(|bound| literal(float.elem, float.elem.from_f64(bound)));
        let [above, below] = [format!("{x} >= {limit}"), format!("{x} < {floor}")].map(|test| self.holds(&test));
        let fits = format!("{} & {}", self.holds(&format!("{x} >= {floor}")), self.holds(&format!("{x} < {limit}")));
        let safe = format!("select_{}({fits}, {x}, {})", float.held(), float.constant(0));
        let converted = to.wrap(&format!("({held})convert_{integer}({safe})"));
        let (largest, least) = (to.constant(largest), to.constant(least));
        format!("select_{held}({above}, {largest}, select_{held}({below}, {least}, {converted}))")
    }

    /// Rounds an integer of the C type `integer` to a float, once.
    fn round_integer(self, to: Self, integer: Type, x: &str) -> String {
        // An F32 holds all narrow integers exactly, and all that do not overflow an F16.
        if to.elem != Scalar::BF16 || self.is_narrow() {
            to.encode(&format!("convert_{}({x})", to.float()))
        } else {
            to.encode(&format!("to_odd_{integer}({x})"))
        }
    }
}

fn convert(from: Type, to: Type, x: &str) -> String {
    if from == to { x.to_owned() } else { format!("convert_{to}({x})") }
}
