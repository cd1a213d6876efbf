//! The functions of the language that need the compiler's own help. The rest are in the prelude.

mod assembly;
mod compile_time;
mod debug;
mod dot;
mod map;
mod math;
mod memory;
mod reduce;
mod shape;
mod window;

use smalti_ir::{BinaryOp, Op, UnaryOp};
pub use window::{descriptor_method, make_window};

use crate::diagnostic::Result;
use crate::lower::{Args, Lowering, Operator};
use crate::names::{Module, Name};
use crate::value::Val;

pub type Builtin = fn(&mut Lowering, Args) -> Result<Val>;

pub fn find(name: &Name) -> Option<Builtin> {
    use Module::*;
    Some(match (name.module, &*name.member) {
        (Language, "program_id") => |cx, args| shape::grid(cx, args, Op::ProgramId),
        (Language, "num_programs") => |cx, args| shape::grid(cx, args, Op::NumPrograms),
        (Language, "arange") => shape::arange,
        (Language, "full") => shape::full,
        (Language, "broadcast") => shape::broadcast,
        (Language, "broadcast_to") => shape::broadcast_to,
        (Language, "reshape" | "view") => shape::reshape,
        (Language, "item") => shape::item,
        (Language, "expand_dims") => shape::expand_dims,
        (Language, "permute" | "trans") => shape::permute,
        (Language, "gather") => shape::gather,
        (Intrinsics, "axis") => shape::axis,
        (Language, "multiple_of") => |cx, args| shape::promise(cx, args, Some(Op::MultipleOf)),
        (Language, "max_contiguous") => |cx, args| shape::promise(cx, args, Some(Op::Contiguous)),
        (Language, "max_constancy") => |cx, args| shape::promise(cx, args, None),

        (Language, "load") => memory::load,
        (Language, "store") => memory::store,
        (Language, "atomic_add") => |cx, args| memory::atomic(cx, args, "add"),
        (Language, "atomic_min") => |cx, args| memory::atomic(cx, args, "min"),
        (Language, "atomic_max") => |cx, args| memory::atomic(cx, args, "max"),
        (Language, "atomic_and") => |cx, args| memory::atomic(cx, args, "and"),
        (Language, "atomic_or") => |cx, args| memory::atomic(cx, args, "or"),
        (Language, "atomic_xor") => |cx, args| memory::atomic(cx, args, "xor"),
        (Language, "atomic_xchg") => |cx, args| memory::atomic(cx, args, "xchg"),
        (Language, "atomic_cas") => memory::compare_exchange,
        (Language, "debug_barrier") => |cx, args| memory::fence(cx, args, Op::Barrier),
        (Cuda, "num_warps") => |cx, args| compile_time::per_warp(cx, args, 1),
        (Cuda, "num_threads") => |cx, args| compile_time::per_warp(cx, args, 32),
        (Cuda, "gdc_wait") => |cx, args| memory::fence(cx, args, Op::AwaitPriorGrid),
        (Cuda, "gdc_launch_dependents") => |cx, args| memory::fence(cx, args, Op::StartNextGrid),
        (Language, "make_block_ptr") => window::make_block_ptr,
        (Language, "advance") => window::advance,
        (Language, "make_tensor_descriptor") => window::make_tensor_descriptor,

        (Language, "cast") => math::cast,
        (Language, "where") => math::select,
        (Language, "add") => |cx, args| math::operator(cx, args, Operator::Add),
        (Language, "sub") => |cx, args| math::operator(cx, args, Operator::Sub),
        (Language, "mul") => |cx, args| math::operator(cx, args, Operator::Mul),
        (Language, "minimum") => |cx, args| math::extremum(cx, args, math::MINIMUM),
        (Language, "maximum") => |cx, args| math::extremum(cx, args, math::MAXIMUM),
        (Language | Libdevice, "abs") => math::abs,
        (Language | Libdevice, "fma") | (Libdevice, "fma_rn") => math::fma,
        (Language | Libdevice, "floor") => |cx, args| math::unary(cx, args, UnaryOp::Floor),
        (Language | Libdevice, "ceil") => |cx, args| math::unary(cx, args, UnaryOp::Ceil),
        (Libdevice, "rint" | "nearbyint") | (Intrinsics, "rint") => {
            |cx, args| math::unary(cx, args, UnaryOp::RoundEven)
        }
        (Language, "sqrt") => |cx, args| math::unary(cx, args, UnaryOp::Sqrt),
        (Language | Libdevice, "sqrt_rn") | (Libdevice, "sqrt") => |cx, args| math::unary(cx, args, UnaryOp::SqrtExact),
        (Language | Libdevice, "rsqrt") => |cx, args| math::unary(cx, args, UnaryOp::Rsqrt),
        (Language | Libdevice, "div_rn") => |cx, args| math::divide(cx, args, BinaryOp::FDivExact),
        (Language, "fdiv") | (Libdevice, "fast_dividef") => |cx, args| math::divide(cx, args, BinaryOp::FDiv),
        (Language, "umulhi") => math::multiply_high,
        (Intrinsics, "exp") => |cx, args| math::unary(cx, args, UnaryOp::Exp),
        (Intrinsics, "exp2") => |cx, args| math::unary(cx, args, UnaryOp::Exp2),
        (Intrinsics, "negate") => |cx, args| math::unary(cx, args, UnaryOp::FNeg),
        (Intrinsics, "wide_float") => math::wide_float,
        (Intrinsics, "fma") => math::fma_in_type_of_first,
        (Intrinsics, "polynomial") => math::polynomial,

        (Language, "inline_asm_elementwise") => assembly::inline_asm_elementwise,
        (Language, "dot") => dot::dot,
        (Language, "reduce") => reduce::reduce,
        (Language, "associative_scan") => reduce::scan,
        (Language, "histogram") => reduce::histogram,
        (Language, "map_elementwise") => map::map_elementwise,
        (Intrinsics, "indices") => reduce::indices,
        (Language, "to_tensor") => |cx, args| cx.tile(&args.bind(1, ["x"])?[0]).map(Val::Tile),

        (Language | Python, "range") => |_, args| compile_time::range(args, false),
        (Language, "static_range") => |_, args| compile_time::range(args, true),
        (Language, "constexpr" | "_unwrap_if_constexpr") => |_, args| args.bind(1, ["value"]).map(|[value]| value),
        (Language, "condition") => |_, args| args.bind(1, ["arg1", "disable_licm"]).map(|[value, _]| value),
        (Language, "assume") => |_, args| args.bind(1, ["cond"]).map(|_| Val::None),
        (Language, "device_assert") => debug::device_assert,
        (Language, "device_print") | (Python, "print") => debug::device_print,
        (Language, "static_assert") => compile_time::static_assert,
        (Language, "static_print") => compile_time::static_print,
        (Language, "dtype") => compile_time::dtype,
        (Language, "block_type") => compile_time::block_type,
        (Language, "constexpr_type") => compile_time::constexpr_type,
        (Language, "pointer_type") => compile_time::pointer_type,
        (Language, "get_int_dtype" | "_get_int_dtype") => compile_time::get_int_dtype,
        (Language, "_log2") => compile_time::log2,
        (Python, "len") => compile_time::len,
        (Python, "str") => |cx, args| Val::string(&cx.show(&args.bind(1, ["object"])?[0])),
        (Python, "int") => compile_time::int,
        (Python, "float") => compile_time::float,
        (Python, "bool") => |cx, args| cx.truth(&args.bind(1, ["x"])?[0]).map(Val::Bool),
        (Python, "list" | "tuple") | (Language, "tuple" | "tuple_type") => compile_time::tuple,
        (Python, "min") => |cx, args| compile_time::extremum(cx, args, Operator::Lt, "minimum"),
        (Python, "max") => |cx, args| compile_time::extremum(cx, args, Operator::Gt, "maximum"),
        (Python, "isinstance") => compile_time::isinstance,
        (Python, "getattr") => compile_time::getattr,
        (Python, "hasattr") => compile_time::hasattr,

        _ => return None,
    })
}
