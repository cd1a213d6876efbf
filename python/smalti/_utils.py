"""Small helpers, most under Triton's names."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from . import _native

_SPELLINGS = {
    "u1": "bool int1 uint1 i1",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32 int",
    "i64": "int64",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "u64": "uint64",
    "fp8e4nv": "float8e4nv float8_e4m3fn",
    "fp8e4b8": "float8e4b8 float8_e4m3fnuz",
    "fp8e4b15": "float8e4b15",
    "fp8e5": "float8e5 float8_e5m2",
    "fp8e5b16": "float8e5b16 float8_e5m2fnuz",
    "fp16": "float16 half",
    "bf16": "bfloat16",
    "fp32": "float32 float",
    "fp64": "float64 double",
    "void": "",
}

#: From each name that the language, PyTorch or NumPy has for a type to its name in a signature.
type_canonicalisation_dict = {word: short for short, words in _SPELLINGS.items() for word in (short, *words.split())}


def canonicalize_dtype(dtype: object) -> str:
    try:
        return type_canonicalisation_dict[str(dtype).rpartition(".")[2]]
    except KeyError:
        raise TypeError(f"arrays of {dtype} are not supported") from None


def find_paths_if(nest: object, pred: Callable[[tuple[int, ...], Any], bool]) -> list[tuple[int, ...]]:
    """The positions, within nested lists and tuples, of the items for which `pred(path, item)` holds."""

    def search(path: tuple[int, ...], item: object) -> list[tuple[int, ...]]:
        if isinstance(item, list | tuple):
            return [found for at, part in enumerate(item) for found in search((*path, at), part)]
        return [path] if pred(path, item) else []

    return search((), nest)


def get_iterable_path(nest: Any, path: tuple[int, ...]) -> Any:
    return get_iterable_path(nest[path[0]], path[1:]) if path else nest


def is_power_of_two(x: int) -> bool:
    return x & (x - 1) == 0


def digest(*parts: object) -> str:
    """A SHA-256 of the parts, as they print."""
    import hashlib

    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


@functools.cache
def triton_key() -> str:
    """Names this build of the compiler."""
    library = os.stat(_native.__file__)
    return f"smalti-{_native.__version__}-{library.st_size}-{library.st_mtime_ns}"
