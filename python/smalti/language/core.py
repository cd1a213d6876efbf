"""The types and functions of the tile language."""

from __future__ import annotations

import enum

from ._builtin import Builtin, builtins
from ._python import aggregate, builtin
from ._python import is_builtin as is_builtin
from ._types import block_type, constexpr, constexpr_type, dtype, pointer_type, unwrap

_aggregate = aggregate
_unwrap_if_constexpr = unwrap
extern = builtin

TRITON_MAX_TENSOR_NUMEL = 1 << 20
CONSTEXPR_0 = constexpr(0)

void = dtype("void")
int1 = dtype("int1")
int8 = dtype("int8")
int16 = dtype("int16")
int32 = dtype("int32")
int64 = dtype("int64")
uint8 = dtype("uint8")
uint16 = dtype("uint16")
uint32 = dtype("uint32")
uint64 = dtype("uint64")
float8e4nv = dtype("fp8e4nv")
float8e4b8 = dtype("fp8e4b8")
float8e4b15 = dtype("fp8e4b15")
float8e5 = dtype("fp8e5")
float8e5b16 = dtype("fp8e5b16")
float16 = dtype("fp16")
bfloat16 = dtype("bf16")
float32 = dtype("fp32")
float64 = dtype("fp64")
pi32_t = pointer_type(int32)


class PropagateNan(enum.Enum):
    """Whether `maximum`, `minimum` and `clamp` return NaN when an operand is NaN."""

    NONE = 0
    ALL = 0xFFFF

    @property
    def __smalti_builtin__(self) -> str:
        return f"PropagateNan.{self.name}"


class tensor:
    """A tile or a run-time scalar. It exists only inside kernels; the class serves in annotations."""

    __smalti_builtin__ = "tensor"


class tensor_descriptor:
    """What `make_tensor_descriptor` returns. The class serves in annotations."""

    __smalti_builtin__ = "tensor_descriptor"


tensor_descriptor_base = tensor_descriptor


class const:
    """Annotates a pointer parameter that the kernel only reads through."""


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    """The integer type of this width."""
    return dtype(f"int{bitwidth}" if signed or bitwidth == 1 else f"uint{bitwidth}")


def must_use_result(fn: object, reason: object = True) -> object:
    """Accepted as a decorator, with or without a reason. A result that is dropped is not an error here."""
    return (lambda function: function) if isinstance(fn, str) else fn


def str_to_ty(name: str, constant: object = None) -> dtype | constexpr_type:
    """The type that a signature calls `name`, such as `i32` or `*fp16`."""
    if name.startswith("constexpr"):
        return constexpr_type(constant)
    if name.startswith("*"):
        return pointer_type(str_to_ty(name[1:].removeprefix("k")), const=name.startswith("*k"))  # type: ignore[arg-type]
    if name[:1] in "iu" and name[1:].isdigit():
        return get_int_dtype(int(name[1:]), signed=name[0] == "i")
    return dtype(name)


_FUNCTIONS = builtins(
    "",
    """
    abs add advance arange argmax argmin associative_scan assume atomic_add atomic_and atomic_cas atomic_max atomic_min
    atomic_or atomic_xchg atomic_xor bitonic_merge broadcast broadcast_to cast cat cdiv ceil clamp condition
    cos cumprod cumsum debug_barrier device_assert device_print div_rn dot dot_scaled erf exp exp2
    expand_dims fdiv flip floor fma full gather histogram inline_asm_elementwise interleave join load
    load_tensor_descriptor log log2 make_block_ptr make_tensor_descriptor map_elementwise max max_constancy
    max_contiguous maximum min minimum mul multiple_of num_programs pair_uniform_to_normal permute philox philox_impl
    program_id rand rand4x randint randint4x randn randn4x range ravel reduce reduce_or reshape rsqrt sigmoid sin slice
    softmax sort split sqrt sqrt_rn static_assert static_print static_range store store_tensor_descriptor sub sum
    swizzle2d to_tensor topk trans tuple tuple_type uint_to_uniform_float umulhi view where xor_sum zeros zeros_like
    """,
)

__all__ = ["PropagateNan", "block_type", "const", "constexpr", "dtype", "pointer_type", "tensor", "tensor_descriptor"]
__all__ += ["TRITON_MAX_TENSOR_NUMEL", "int1", "int8", "int16", "int32", "int64", "pi32_t", "void"]
__all__ += ["bfloat16", "float16", "float32", "float64", "uint8", "uint16", "uint32", "uint64"]
__all__ += ["float8e4b8", "float8e4b15", "float8e4nv", "float8e5", "float8e5b16"]
__all__ += ["constexpr_type", "str_to_ty"]
__all__ += _FUNCTIONS
globals().update(_FUNCTIONS, **builtins("", "extern_elementwise item"))

TYPE_CHECKING = False
if TYPE_CHECKING:

    def __getattr__(name: str) -> Builtin: ...
