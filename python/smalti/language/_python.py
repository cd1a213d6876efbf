"""Python that kernels call: functions marked as builtins, and aggregate classes.

Such a function is simply called when all its arguments are constants. If they are not, or if it uses the language, the
compiler takes its source instead. The rest of this module answers the compiler's questions about it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ._types import constexpr

_Function = TypeVar("_Function", bound=Callable[..., Any])


def builtin(fn: _Function) -> _Function:
    """Marks a Python function for kernels to call, with run-time values too."""
    fn.__triton_builtin__ = True  # type: ignore[attr-defined]
    return fn


def is_builtin(fn: object) -> bool:
    return bool(getattr(fn, "__triton_builtin__", False))


def aggregate(cls: Any) -> Any:
    """Makes a class whose annotated fields hold a kernel's values. Only its `__init__` may set them."""
    cls.__smalti_aggregate__ = True
    cls._fields = tuple(dict.fromkeys(name for base in cls.__mro__[::-1] for name in inspect.get_annotations(base)))
    cls._make = classmethod(_make)
    for _, member in inspect.getmembers(cls, inspect.isfunction):
        member.__smalti_method__ = True  # type: ignore[attr-defined]
    return cls


def _make(cls: Any, values: Iterable[object]) -> object:
    instance = object.__new__(cls)
    vars(instance).update(zip(cls._fields, values, strict=True))
    return instance


def describe_class(cls: Any) -> tuple[list[str], list[str], bool] | None:
    """The fields and methods of a named tuple's or an aggregate's class, and whether it is the former."""
    if not (isinstance(cls, type) and hasattr(cls, "_make") and hasattr(cls, "_fields")):
        return None
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    methods = [name for name, it in members.items() if inspect.isfunction(it) or hasattr(it, "__smalti_jit__")]
    return list(cls._fields), methods, issubclass(cls, tuple)


def is_compilable(fn: object) -> bool:
    return inspect.isfunction(fn) and (is_builtin(fn) or hasattr(fn, "__smalti_method__"))


def as_jit_function(fn: Callable[..., Any]) -> object:
    from ..runtime.jit import JITFunction

    return JITFunction(inspect.unwrap(fn))


def as_callable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, taking plain values. A builtin expects each in a `constexpr`, and may ask for Triton's compiler."""
    if not (inspect.isfunction(fn) and is_builtin(fn)):
        return fn
    absent = dict.fromkeys({"_semantic", "_builder", "_generator"} & set(inspect.signature(fn).parameters))

    def wrap(value: object) -> object:
        return tuple(map(wrap, value)) if type(value) is tuple else constexpr(value)

    return lambda *args, **kwargs: fn(*map(wrap, args), **absent, **{name: wrap(it) for name, it in kwargs.items()})
