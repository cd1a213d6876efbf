"""The `jit` decorator."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar, overload

from .. import _native
from .._native import CompiledKernel
from .._utils import type_canonicalisation_dict as type_canonicalisation_dict
from ..language import dtype
from ._stand_ins import MockTensor as MockTensor
from ._stand_ins import TensorWrapper as TensorWrapper
from ._stand_ins import reinterpret as reinterpret

Grid = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PYTHON_TYPES = {"int": "int32", "float": "fp32", "bool": "int1"}


class KernelParam:
    """A parameter of a kernel. `annotation` is the name of its type in the language, if it has one."""

    def __init__(
        self, num: int, param: inspect.Parameter, do_not_specialize: bool, do_not_specialize_on_alignment: bool
    ) -> None:
        self.num = num
        self.name = param.name
        self.default = param.default
        self.has_default = param.default is not param.empty
        self.annotation = "" if param.annotation is param.empty else _type_name(param.annotation)
        self.is_constexpr = "constexpr" in self.annotation
        self.do_not_specialize = do_not_specialize
        self.do_not_specialize_on_alignment = do_not_specialize_on_alignment


def _type_name(annotation: object) -> str:
    """Takes a type of the language or of Python, or its text, as `from __future__ import annotations` leaves it."""
    if isinstance(annotation, dtype):
        return annotation.name
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"\w+\.|['\" ]", "", text)
    if pointer := re.fullmatch(r"pointer_type\((.*)\)|\*(.*)|(.*)\*", text):
        return f"pointer<{_type_name(pointer[1] or pointer[2] or pointer[3])}>"
    return _PYTHON_TYPES.get(text) or text.replace("bfloat", "bf").replace("float", "fp")


def _definition(fn: Callable[..., Any]) -> tuple[str, int]:
    """The text of `fn` from `def` on, dedented, and the line at which that starts."""
    try:
        lines, first_line = inspect.getsourcelines(fn)
    except OSError:
        raise ValueError(f"the source of {fn.__name__}() cannot be read: define kernels in a file") from None
    for skipped, line in enumerate(lines):
        if start := re.match(r"(\s*)def\s", line):
            return "".join(line.removeprefix(start[1]) for line in lines[skipped:]), first_line + skipped
    raise TypeError("@jit needs a function made by a plain `def`")


class KernelInterface:
    """Anything that is launched as `kernel[grid](...)`."""

    arg_names: list[str]

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> CompiledKernel:
        raise NotImplementedError

    def warmup(self, *args: object, grid: Grid, **kwargs: object) -> CompiledKernel:
        """Compiles for a launch, without running it."""
        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def __getitem__(self, grid: Grid) -> Callable[..., CompiledKernel]:
        return partial(self.run, grid=grid, warmup=False)


class JITFunction(KernelInterface):
    """A function in the Triton language: a kernel to launch, or a function for kernels to call."""

    __smalti_jit__ = True

    def __init__(
        self,
        fn: Callable[..., Any],
        version: object = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: object = None,
        launch_metadata: object = None,
    ) -> None:
        if not inspect.isfunction(fn):
            raise TypeError(f"@jit needs a function, not a {type(fn).__name__}")
        if debug:
            raise ValueError("debug=True: checking assertions at run time is not supported")
        self.fn = fn
        self.__name__, self.__qualname__, self.__module__ = fn.__name__, fn.__qualname__, fn.__module__
        self.__doc__ = fn.__doc__
        self.__globals__ = fn.__globals__
        self.file_name = fn.__code__.co_filename
        self._src, self.starting_line_number = _definition(fn)
        self.signature = inspect.signature(fn)
        general, unaligned = set(do_not_specialize or ()), set(do_not_specialize_on_alignment or ())
        self.params = [
            KernelParam(num, param, bool({num, name} & general), bool({num, name} & unaligned))
            for num, (name, param) in enumerate(self.signature.parameters.items())
        ]
        self.arg_names = [param.name for param in self.params]
        self._launcher = _native.Dispatcher(fn.__name__, self.params).launcher

    @property
    def src(self) -> str:
        """The text that is compiled."""
        return self._src

    def _unsafe_update_src(self, src: str) -> None:
        self._src = src
        _native.note_source_edit()

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> CompiledKernel:
        return self._launcher(self, grid, warmup)(*args, **kwargs)

    def __getitem__(self, grid: Grid) -> Callable[..., CompiledKernel]:
        # Going round `run` saves a Python call on every launch, but a subclass may have its own.
        if type(self) is not JITFunction:
            return super().__getitem__(grid)
        return self._launcher(self, grid, False)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        name = self.__name__
        raise RuntimeError(f"{name}() is a @jit function: launch it as {name}[grid](...), or call it from a kernel")

    def __reduce__(self) -> str:
        """Like a function, it is pickled by name and never copied."""
        return self.__qualname__

    def __repr__(self) -> str:
        return f"JITFunction({self.__module__}:{self.__qualname__})"


def constexpr_function(fn: _Function) -> _Function:
    """Marks a function for kernels to call at compile time. Any plain function can be, so it changes nothing."""
    return fn


@overload
def jit(fn: Callable[..., Any], **options: Any) -> JITFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(
    fn: Callable[..., Any] | None = None, **options: Any
) -> JITFunction | Callable[[Callable[..., Any]], JITFunction]:
    """Makes a kernel of a function, which is compiled at its first launch.

    `do_not_specialize` lists parameters, by name or position, whose values never make new code: not by being 1, and
    not by being multiples of 16. `do_not_specialize_on_alignment` turns off only the second. Triton's `version`,
    `noinline`, `repr` and `launch_metadata` are accepted and have no effect.
    """
    return partial(JITFunction, **options) if fn is None else JITFunction(fn, **options)
