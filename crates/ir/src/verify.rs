//! The verifier. It checks that:
//!
//! - each value is defined once, where [`Func::def`] says, and used only after that and within the same region;
//! - each operation has the operands, results and regions that [`Op`] describes, with the right types;
//! - no tile is empty or has more than [`MAX_ELEMENTS`] elements;
//! - the kernel's parameters are scalars with divisors that are powers of two.

use cranelift_entity::EntitySet;

use crate::{AtomicOp, BinaryOp, Block, CastOp, CompareOp, Def, Error, Func, Inst, Op, Scalar, Type, UnaryOp, Value};

/// The most elements that a tile may have.
pub const MAX_ELEMENTS: u64 = 1 << 24;

/// Checks that `func` is well formed. Every pass, back end and interpreter may assume so.
pub fn verify(func: &Func) -> Result<(), Error> {
    check_signature(func).map_err(|message| Error::new(func, None, message))?;
    Scopes { func, defined: EntitySet::new(), visible: EntitySet::new() }.block(func.body, None)
}

type Check = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    }};
}

fn check_signature(func: &Func) -> Check {
    let body = &func[func.body];
    require!(func.params.len() == body.params.len(), "the kernel and its body differ in their number of parameters");
    require!(body.yields.is_empty(), "a kernel yields nothing");
    for (param, &value) in func.params.iter().zip(&body.params) {
        require!(func.ty(value).is_scalar(), "the parameter {} is not a scalar", param.name);
        require!(param.divisor.is_power_of_two(), "the divisor of {} is not a power of two", param.name);
    }
    Ok(())
}

struct Scopes<'a> {
    func: &'a Func,
    defined: EntitySet<Value>,
    visible: EntitySet<Value>,
}

impl Scopes<'_> {
    fn block(&mut self, block: Block, owner: Option<Inst>) -> Result<(), Error> {
        let func = self.func;
        let blame = |inst| move |message| Error::new(func, inst, message);
        self.define(&func[block].params, |position| Def::Param(block, position)).map_err(blame(owner))?;
        for &inst in &func[block].insts {
            self.check_visible(&func[inst].args, "operand").map_err(blame(Some(inst)))?;
            func[inst].regions.iter().try_for_each(|&region| self.block(region, Some(inst)))?;
            self.define(&func[inst].results, |position| Def::Result(inst, position)).map_err(blame(Some(inst)))?;
            check_types(func, inst).map_err(blame(Some(inst)))?;
        }
        self.check_visible(&func[block].yields, "yielded value").map_err(blame(owner))?;
        for &value in func[block].insts.iter().flat_map(|&inst| &func[inst].results).chain(&func[block].params) {
            self.visible.remove(value);
        }
        Ok(())
    }

    fn define(&mut self, values: &[Value], def: impl Fn(usize) -> Def) -> Check {
        for (position, &value) in values.iter().enumerate() {
            require!(self.defined.insert(value), "a value is defined twice");
            require!(self.func.def(value) == def(position), "a value records another definition than its own");
            self.visible.insert(value);
            let ty = self.func.ty(value);
            let elements = ty.shape.iter().fold(1u64, |product, &size| product.saturating_mul(size.into()));
            require!((1..=MAX_ELEMENTS).contains(&elements), "{ty} must have 1 to {MAX_ELEMENTS} elements");
        }
        Ok(())
    }

    fn check_visible(&self, values: &[Value], role: &str) -> Check {
        match values.iter().position(|&value| !self.visible.contains(value)) {
            Some(position) => Err(format!("{role} {position} is not defined before this point, in this scope")),
            None => Ok(()),
        }
    }
}

fn types<'a>(func: &'a Func, values: &[Value]) -> Vec<&'a Type> {
    values.iter().map(|&value| func.ty(value)).collect()
}

fn expect(role: &str, found: &[&Type], expected: &[&Type]) -> Check {
    let show = |types: &[&Type]| types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    require!(found == expected, "{role} should be ({}), not ({})", show(expected), show(found));
    Ok(())
}

fn check_types(func: &Func, inst: Inst) -> Check {
    let data = &func[inst];
    let (args, results) = (types(func, &data.args), types(func, &data.results));
    let regions = match data.op {
        Op::Reduce { .. } | Op::Scan { .. } | Op::For => 1,
        Op::While | Op::If => 2,
        _ => 0,
    };
    require!(data.regions.len() == regions, "it takes {regions} regions, not {}", data.regions.len());
    let region = |index: usize, params: &[&Type], yields: &[&Type]| {
        let block = &func[data.regions[index]];
        expect("the region's parameters", &types(func, &block.params), params)?;
        expect("what the region yields", &types(func, &block.yields), yields)
    };
    let boolean = Type::scalar(Scalar::I1);
    match (&data.op, &args[..]) {
        (Op::For, [index, ..]) => {
            require!(index.is_scalar() && is_index(index.elem), "the bounds should be i32 or i64, not {index}");
            expect("the operands", &args, &[&[*index; 3][..], &results].concat())?;
            region(0, &[&[*index][..], &results].concat(), &results)
        }
        (Op::While, _) => {
            expect("the operands", &args, &results)?;
            region(0, &results, &[&boolean])?;
            region(1, &results, &results)
        }
        (Op::If, _) => {
            expect("the operands", &args, &[&boolean])?;
            region(0, &[], &results)?;
            region(1, &[], &results)
        }
        (Op::Reduce { axis } | Op::Scan { axis, .. }, [first, ..]) => {
            require!(usize::from(*axis) < first.rank(), "{first} has no axis {axis}");
            require!(args.iter().all(|arg| arg.shape == first.shape), "the operands should have one shape");
            let mut shape = first.shape.clone();
            if matches!(data.op, Op::Reduce { .. }) {
                shape.remove(usize::from(*axis));
            }
            let with_shape = |shape: &[u32]| args.iter().map(|arg| Type::tile(arg.elem, shape)).collect::<Vec<_>>();
            expect("the results", &results, &Vec::from_iter(&with_shape(&shape)))?;
            let scalars = with_shape(&[]);
            let scalars = Vec::from_iter(&scalars);
            region(0, &scalars.repeat(2), &scalars)?;
            let allowed = func[data.regions[0]].insts.iter().map(|&inner| &func[inner]).all(|inner| {
                (inner.op.is_elementwise() || matches!(inner.op, Op::Const(_))) && func.ty(inner.results[0]).is_scalar()
            });
            require!(allowed, "the region may hold only scalar constants and elementwise operations");
            Ok(())
        }
        (Op::Store(_), [_, _, value]) => {
            expect("the results", &results, &[])?;
            check_access(&args, value, 1)
        }
        (Op::Assembly { pack, .. }, _) => {
            let Some(first) = results.first() else { return Err("it should have a result".into()) };
            let alike = args.iter().chain(&results).all(|ty| ty.shape == first.shape);
            require!(alike, "the operands and results should have one shape");
            require!(*pack > 0, "it should take at least one element at a time");
            Ok(())
        }
        (Op::Assert { .. }, [condition]) => {
            expect("the operands", &args, &[&condition.with_elem(Scalar::I1)]).and(expect("the results", &results, &[]))
        }
        (Op::Print { .. }, [] | [_]) | (Op::Barrier | Op::AwaitPriorGrid | Op::StartNextGrid, []) => {
            expect("the results", &results, &[])
        }
        (op, _) => match results[..] {
            [result] => check_single_result(op, &args, result),
            _ => Err(format!("it cannot have {} operands and {} results", args.len(), results.len())),
        },
    }
}

fn check_single_result(op: &Op, args: &[&Type], result: &Type) -> Check {
    let elem = result.elem;
    let operands = |expected: &[&Type]| expect("the operands", args, expected);
    let gives = |expected: &Type| expect("the result", &[result], &[expected]);
    let takes =
        |allowed: bool, elem: Scalar| if allowed { Ok(()) } else { Err(format!("it is not defined on {elem}")) };
    match (op, args) {
        (Op::Const(bits), []) => require!(elem.truncate(*bits) == *bits, "the constant is wider than {elem}"),
        (Op::ProgramId(axis) | Op::NumPrograms(axis), []) => {
            require!(*axis < 3, "a grid has no axis {axis}");
            gives(&Type::scalar(Scalar::I32))?;
        }
        (Op::Iota, []) => require!(elem == Scalar::I32 && result.rank() == 1, "it gives i32 along one axis"),
        (Op::Broadcast, [x]) => {
            let grows = x.rank() == result.rank() && x.shape.iter().zip(&result.shape).all(|(a, b)| *a == 1 || a == b);
            require!(x.elem == elem && (x.is_scalar() || grows), "{x} does not broadcast to {result}");
        }
        (Op::Reshape, [x]) => {
            require!(x.elem == elem && x.elements() == result.elements(), "{x} does not reshape to {result}");
        }
        (Op::Permute(order), [x]) => {
            let complete = (0..x.rank()).all(|axis| order.iter().any(|&from| usize::from(from) == axis));
            require!(order.len() == x.rank() && complete, "the order should name each axis of {x} once");
            gives(&Type { elem: x.elem, shape: order.iter().map(|&from| x.shape[usize::from(from)]).collect() })?;
        }
        (Op::Gather { axis }, [source, _]) => {
            let axis = usize::from(*axis);
            require!(axis < result.rank().min(source.rank()), "it has no axis {axis}");
            let mut expected = result.clone();
            expected.shape[axis] = source.shape[axis];
            operands(&[&expected, &result.with_elem(Scalar::I32)])?;
        }
        (Op::Histogram, [values, _]) => {
            require!(values.rank() == 1 && result.rank() == 1, "it takes and gives one axis");
            operands(&[&values.with_elem(Scalar::I32), &values.with_elem(Scalar::I1)])?;
            gives(&result.with_elem(Scalar::I32))?;
        }
        (Op::Unary(op), _) => operands(&[result]).and(takes(unary_takes(*op, elem), elem))?,
        (Op::Binary(op), _) => operands(&[result; 2]).and(takes(binary_takes(*op, elem), elem))?,
        (Op::Fma, _) => operands(&[result; 3]).and(takes(has_arithmetic(elem), elem))?,
        (Op::Select, _) => operands(&[&result.with_elem(Scalar::I1), result, result])?,
        (Op::Compare(op), [x, _]) => {
            operands(&[x, x]).and(gives(&x.with_elem(Scalar::I1)))?;
            takes(compare_takes(*op, x.elem), x.elem)?;
        }
        (Op::Cast(op), [x]) => {
            gives(&x.with_elem(elem))?;
            require!(cast_takes(*op, x.elem, elem), "it does not convert {} to {elem}", x.elem);
        }
        (Op::Offset { .. }, [_, index]) => {
            require!(is_index(index.elem), "the index should be i32 or i64, not {}", index.elem);
            operands(&[result, index]).and(gives(&index.with_elem(Scalar::Ptr)))?;
        }
        (Op::MultipleOf(promises) | Op::Contiguous(promises), _) => {
            operands(&[result]).and(takes(!elem.is_float(), elem))?;
            let complete = promises.len() == result.rank().max(1) && !promises.contains(&0);
            require!(complete, "it takes one positive number for each axis");
        }
        (Op::Load(_), _) => check_access(args, result, 1)?,
        (Op::Atomic { op, .. }, _) => {
            check_access(args, result, if *op == AtomicOp::CompareExchange { 2 } else { 1 })?;
            let allowed = match op {
                AtomicOp::FAdd => has_arithmetic(elem),
                AtomicOp::CompareExchange => is_index(elem) || elem == Scalar::I16,
                _ => is_index(elem),
            };
            takes(allowed, elem)?;
        }
        (Op::Dot(_), [a, b, acc]) => gives(acc).and(check_dot(a, b, acc))?,
        _ => return Err(format!("it cannot have {} operands and one result", args.len())),
    }
    Ok(())
}

fn check_access(args: &[&Type], data: &Type, data_operands: usize) -> Check {
    require!(data.elem != Scalar::I1, "memory holds no i1");
    let (pointer, mask) = (data.with_elem(Scalar::Ptr), data.with_elem(Scalar::I1));
    expect("the operands", args, &[&pointer, &mask, data, data][..2 + data_operands])
}

fn check_dot(a: &Type, b: &Type, acc: &Type) -> Check {
    let fits = match (&a.shape[..], &b.shape[..], &acc.shape[..]) {
        ([m, k], [k2, n], [m2, n2]) => (m, n, k) == (m2, n2, k2),
        ([batch, m, k], [batch2, k2, n], [batch3, m2, n2]) => (batch, batch, m, n, k) == (batch2, batch3, m2, n2, k2),
        _ => false,
    };
    require!(fits, "the shapes of {a}, {b} and {acc} do not make a matrix product");
    require!(a.elem == b.elem || a.elem.is_fp8() && b.elem.is_fp8(), "it cannot multiply {} by {}", a.elem, b.elem);
    let sum = match a.elem {
        Scalar::I8 => Scalar::I32,
        Scalar::F64 => Scalar::F64,
        elem if elem.is_float() => Scalar::F32,
        elem => return Err(format!("it is not defined on {elem}")),
    };
    expect("the accumulator", &[acc], &[&acc.with_elem(sum)])
}

fn is_index(elem: Scalar) -> bool {
    matches!(elem, Scalar::I32 | Scalar::I64)
}

fn has_arithmetic(elem: Scalar) -> bool {
    elem.is_float() && !elem.is_fp8()
}

fn unary_takes(op: UnaryOp, elem: Scalar) -> bool {
    use UnaryOp::*;
    match op {
        Abs => elem.is_int(),
        FAbs | FNeg => has_arithmetic(elem),
        Exp | Exp2 => elem == Scalar::F32,
        Sqrt | SqrtExact | Rsqrt | Floor | Ceil | RoundEven => matches!(elem, Scalar::F32 | Scalar::F64),
    }
}

fn binary_takes(op: BinaryOp, elem: Scalar) -> bool {
    use BinaryOp::*;
    match op {
        UMulHigh => is_index(elem),
        FAdd | FSub | FMul | FDiv | FDivExact | FRem | FMin | FMax | FMinNan | FMaxNan => has_arithmetic(elem),
        _ => elem.is_int(),
    }
}

fn compare_takes(op: CompareOp, elem: Scalar) -> bool {
    use CompareOp::*;
    match op {
        Eq | Ne | ULt | ULe => !elem.is_float(),
        SLt | SLe => elem.is_int(),
        FEq | FNe | FLt | FLe => has_arithmetic(elem),
    }
}

fn cast_takes(op: CastOp, from: Scalar, to: Scalar) -> bool {
    use Scalar::*;
    let counts = |elem: Scalar| elem.is_int() && elem != I1;
    match op {
        CastOp::Bitcast => from.bits() == to.bits(),
        CastOp::Truncate => from.is_int() && to.is_int() && to.bits() < from.bits(),
        CastOp::SignExtend | CastOp::ZeroExtend => from.is_int() && to.is_int() && to.bits() > from.bits(),
        CastOp::Float => from.is_float() && to.is_float() && from != to,
        CastOp::FloatTowardZero => matches!((from, to), (F32, F16 | BF16) | (F64, F32)),
        CastOp::FloatToSigned | CastOp::FloatToUnsigned => has_arithmetic(from) && counts(to),
        CastOp::SignedToFloat | CastOp::UnsignedToFloat => counts(from) && has_arithmetic(to),
    }
}
