"""Between Triton's description of a kernel's arguments and the native side's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .._utils import canonicalize_dtype
from ..tools.tensor_descriptor import TensorDescriptor

#: One argument: `("value", type, divisor)`, `("constant", value)`, `("tuple", items)`, `("named", [tuple],
#: class)`, or `("descriptor", parts, pads_with_nan)`, whose parts are the base, the sizes, the strides and the block's
#: sizes.
Declaration = tuple[Any, ...]
#: A parameter's position, and then positions in the tuples within it.
Path = tuple[int, ...]


def declare(path: Path, kind: object, constants: Mapping[Path, object], attrs: Mapping[Path, Any]) -> Declaration:
    """`kind` is the entry of a signature."""
    if path in constants:
        return "constant", constants[path]
    if isinstance(kind, tuple | list):
        items = "tuple", [declare((*path, at), item, constants, attrs) for at, item in enumerate(kind)]
        return ("named", [items], type(kind)) if hasattr(kind, "_fields") else items
    if not isinstance(kind, str) or kind == "constexpr":
        raise ValueError("it has neither a type in the signature nor a value among the constants")
    if descriptor := re.fullmatch(r"tensordesc<(\w+)\[([\d, ]+)\]>", kind):
        block = [("constant", int(size)) for size in descriptor[2].split(",")]
        # As the hardware asks, the base and the strides are multiples of 16 bytes, which `run` checks.
        bits = re.search(r"\d+", descriptor[1])
        strides = [("value", "i64", 128 // max(int(bits[0]) if bits else 8, 8))] * (len(block) - 1)
        sizes = [("value", "i32", 1)] * len(block)
        return "descriptor", [("value", f"*{descriptor[1]}", 16), *sizes, *strides, ("constant", 1), *block], False
    return "value", kind, dict(attrs.get(path) or ()).get("tt.divisibility", 1)


def describe(
    names: Sequence[str], declarations: Sequence[Declaration]
) -> tuple[dict[str, Any], dict[Path, object], dict[Path, Any]]:
    """The signature, the constants and the attributes."""
    constants: dict[Path, object] = {}
    attrs: dict[Path, Any] = {}

    def entry(path: Path, declaration: Declaration) -> object:
        kind, content, *rest = declaration
        if kind == "tuple":
            return tuple(entry((*path, at), item) for at, item in enumerate(content))
        if kind == "named":
            return rest[0]._make(entry(path, content[0]))
        if kind == "descriptor":
            block = [size for _, size in content[-(len(content) // 3) :]]
            return f"tensordesc<{_short(content[0][1])[1:]}{block}>"
        if kind == "constant":
            constants[path] = content
            return "constexpr"
        if rest[0] > 1:
            attrs[path] = [["tt.divisibility", rest[0]]]
        return _short(content)

    return {name: entry((at,), declarations[at]) for at, name in enumerate(names)}, constants, attrs


def _short(name: str) -> str:
    pointee = re.fullmatch("pointer<(.*)>", name)
    return f"*{_short(pointee[1])}" if pointee else canonicalize_dtype(name)


def mangle_type(arg: Any, specialize: bool = False) -> Any:
    """The entry of a signature for an argument. With `specialize`, 1 is a constant."""
    if isinstance(arg, bool | float):
        return "u1" if isinstance(arg, bool) else "fp32"
    if isinstance(arg, int) and not (specialize and arg == 1):
        return "i32" if -(2**31) <= arg < 2**31 else "i64" if arg < 2**63 else "u64"
    if isinstance(arg, tuple):
        return getattr(arg, "_make", tuple)(mangle_type(item, specialize) for item in arg)
    if isinstance(arg, TensorDescriptor):
        return f"tensordesc<{mangle_type(arg.base)[1:]}{list(arg.block_shape)}>"
    return f"*{canonicalize_dtype(arg.dtype)}" if hasattr(arg, "dtype") else "constexpr"


def native_specialize_impl(backend: object, arg: Any, is_const: bool, specialize: bool, align: bool) -> tuple[Any, Any]:
    """The entry of a signature, with a constant's value, or with "D" for a multiple of 16."""
    kind = mangle_type(arg, specialize)
    if kind == "constexpr":
        return kind, arg
    number = arg.data_ptr() if hasattr(arg, "data_ptr") else arg
    return kind, ("D" if align and number % 16 == 0 else "") if specialize and type(number) is int else None
