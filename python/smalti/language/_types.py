"""Types, and the wrapper for compile-time constants."""

from __future__ import annotations

import operator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

# Width, mantissa bits and exponent bias.
_FLOATS = {
    "fp8e4b15": (8, 3, 15),
    "fp8e4nv": (8, 3, 7),
    "fp8e4b8": (8, 3, 8),
    "fp8e5": (8, 2, 15),
    "fp8e5b16": (8, 2, 16),
    "fp16": (16, 10, 15),
    "bf16": (16, 7, 127),
    "fp32": (32, 23, 127),
    "fp64": (64, 52, 1023),
}


def _named(name: str) -> Callable[[dtype], bool]:
    return lambda self: self.name == name


class _InLanguage(type):
    """A class that kernels know by its name. Its instances do not inherit that."""

    @property
    def __smalti_builtin__(cls) -> str:
        return cls.__name__


class dtype(metaclass=_InLanguage):
    """The type of a tile's elements."""

    SINT_TYPES = ("int8", "int16", "int32", "int64")
    UINT_TYPES = ("int1", "uint8", "uint16", "uint32", "uint64")
    FP_TYPES = tuple(_FLOATS)
    STANDARD_FP_TYPES = ("fp16", "bf16", "fp32", "fp64")

    def __init__(self, name: str) -> None:
        self.name = name
        if self.is_int():
            self.primitive_bitwidth = self.int_bitwidth = int(name.rpartition("int")[2])
        elif self.is_floating():
            self.primitive_bitwidth, self.fp_mantissa_width, self.exponent_bias = _FLOATS[name]
        elif name == "void":
            self.primitive_bitwidth = 0
        else:
            raise ValueError(f"{name!r} is not the name of a type")
        self.itemsize = self.primitive_bitwidth // 8

    is_fp8e4nv = _named("fp8e4nv")
    is_fp8e4b8 = _named("fp8e4b8")
    is_fp8e4b15 = _named("fp8e4b15")
    is_fp8e5 = _named("fp8e5")
    is_fp8e5b16 = _named("fp8e5b16")
    is_fp16 = _named("fp16")
    is_bf16 = _named("bf16")
    is_fp32 = _named("fp32")
    is_fp64 = _named("fp64")
    is_int1 = is_bool = _named("int1")
    is_int8 = _named("int8")
    is_int16 = _named("int16")
    is_int32 = _named("int32")
    is_int64 = _named("int64")
    is_uint8 = _named("uint8")
    is_uint16 = _named("uint16")
    is_uint32 = _named("uint32")
    is_uint64 = _named("uint64")

    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    def is_floating(self) -> bool:
        return self.name in self.FP_TYPES

    def is_standard_floating(self) -> bool:
        return self.name in self.STANDARD_FP_TYPES

    def is_int_signed(self) -> bool:
        return self.name in self.SINT_TYPES

    def is_int_unsigned(self) -> bool:
        return self.name in self.UINT_TYPES

    def is_int(self) -> bool:
        return self.is_int_signed() or self.is_int_unsigned()

    def is_ptr(self) -> bool:
        return isinstance(self, pointer_type)

    def is_block(self) -> bool:
        return isinstance(self, block_type)

    def is_const(self) -> bool:
        return False

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return block_type(element_ty, self.shape) if isinstance(self, block_type) else element_ty

    def get_int_max_value(self) -> int:
        return (1 << (self.int_bitwidth - self.is_int_signed())) - 1

    def get_int_min_value(self) -> int:
        return -(1 << (self.int_bitwidth - 1)) if self.is_int_signed() else 0

    @property
    def scalar(self) -> dtype:
        return self

    def codegen_name(self) -> str:
        """Its name in this module."""
        return self.name.replace("fp", "float").replace("bf", "bfloat")

    def __eq__(self, other: object) -> bool:
        other = unwrap(other)
        return isinstance(other, dtype) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name if self.is_ptr() or self.is_block() else f"triton.language.{self.codegen_name()}"


class pointer_type(dtype):
    """The type of an address of `element_ty`."""

    def __init__(self, element_ty: dtype, address_space: int = 1, const: bool = False) -> None:
        self.element_ty: dtype = unwrap(element_ty)
        if not isinstance(self.element_ty, dtype):
            raise TypeError(f"a pointer must point to a dtype, not to {element_ty!r}")
        self.address_space = address_space
        self.const = const
        self.name = f"pointer<{self.element_ty}>"

    def is_const(self) -> bool:
        return self.const


class block_type(dtype):
    """The type of a tile."""

    def __init__(self, element_ty: dtype, shape: Sequence[int]) -> None:
        self.element_ty = element_ty
        self.shape = tuple(unwrap(size) for size in shape)
        self.name = f"<{self.shape}, {element_ty}>"

    @property
    def scalar(self) -> dtype:
        return self.element_ty


class constexpr_type(metaclass=_InLanguage):
    """The type of one constant."""

    def __init__(self, value: object) -> None:
        self.value = unwrap(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, constexpr_type) and bool(self.value == other.value)

    def __hash__(self) -> int:
        return hash(self.value)


class constexpr(metaclass=_InLanguage):
    """Marks a parameter as known at compile time, or wraps a global for kernels to read. It acts as its value."""

    def __init__(self, value: object) -> None:
        self.value: Any = unwrap(value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __iter__(self) -> Iterator[object]:
        yield from self.value

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.value(*args, **kwargs)


def unwrap(value: object) -> Any:
    """The value inside a `constexpr`, or `value` itself."""
    return value.value if isinstance(value, constexpr) else value


def _forward(name: str, reflected: bool = False) -> None:
    function = getattr(operator, f"__{name}__")

    def method(*operands: object) -> constexpr:
        return constexpr(function(*map(unwrap, reversed(operands) if reflected else operands)))

    setattr(constexpr, f"__r{name}__" if reflected else f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    _forward(_name)
    _forward(_name, reflected=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "getitem"):
    _forward(_name)
