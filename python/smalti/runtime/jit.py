"""The `jit` decorator."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar, cast, overload

from .. import _native, knobs
from .._utils import digest
from .._utils import type_canonicalisation_dict as type_canonicalisation_dict
from ..compiler._signature import Declaration, describe
from ..compiler._signature import mangle_type as mangle_type
from ..compiler._signature import native_specialize_impl as native_specialize_impl
from ..compiler.compiler import CompiledKernel
from ..language import dtype
from . import _dependencies
from ._async_compile import active_mode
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
        self.is_const = "const" in self.annotation and not self.is_constexpr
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

    def __class_getitem__(cls, function: object) -> type:
        """Triton's is generic in the type of its function."""
        return cls

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> CompiledKernel:
        raise NotImplementedError

    def warmup(self, *args: object, grid: Grid, **kwargs: object) -> CompiledKernel:
        """Compiles for a launch, without running it. A PyTorch dtype passed by position stands for a tensor."""
        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def __getitem__(self, grid: Grid) -> Callable[..., CompiledKernel]:
        return partial(self.run, grid=grid, warmup=False)


class JITFunction(_native.Dispatcher, KernelInterface):
    """A function in the Triton language: a kernel to launch, or a function for kernels to call.

    `kernel[grid]` is native, and goes round `run` unless that has been replaced or has a hook to call.
    """

    __smalti_jit__ = True

    def __init__(
        self,
        fn: Callable[..., Any],
        version: object = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[[Any], str] | None = None,
        launch_metadata: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        if not inspect.isfunction(fn):
            raise TypeError(f"@jit needs a function, not a {type(fn).__name__}")
        self.fn = fn
        self.__name__, self.__qualname__, self.__module__ = fn.__name__, fn.__qualname__, fn.__module__
        self.__doc__ = fn.__doc__
        self.__globals__ = fn.__globals__
        self.module, self.file_name = fn.__module__, fn.__code__.co_filename
        self._src, self.starting_line_number = _definition(fn)
        self.signature = inspect.signature(fn)
        self.version, self.debug, self.noinline = version, debug, noinline
        self._repr, self.launch_metadata = repr, launch_metadata
        self.do_not_specialize = list(do_not_specialize or ())
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        general, unaligned = set(self.do_not_specialize), set(self.do_not_specialize_on_alignment)
        self.params = [
            KernelParam(num, param, bool({num, name} & general), bool({num, name} & unaligned))
            for num, (name, param) in enumerate(self.signature.parameters.items())
        ]
        self.arg_names = [param.name for param in self.params]
        self.constexprs = [param.num for param in self.params if param.is_constexpr]
        self._pre_run_hooks: list[Callable[..., object]] = []
        # PyTorch reads these. Globals are checked natively, so the second stays empty.
        self.hash: str | None = None
        self.used_global_vals: dict[object, object] = {}
        self._declare(fn.__name__, self.params, _PLAIN_RUN)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("run", "debug") and value:
            self._watch()
        object.__setattr__(self, name, value)

    @property
    def src(self) -> str:
        """The text that is compiled."""
        return self._src

    def _unsafe_update_src(self, src: str) -> None:
        self._src, self.hash = src, None
        _native.note_source_edit()

    def parse(self) -> ast.Module:
        return ast.parse(self._src)

    def get_capture_scope(self) -> dict[str, Any]:
        """The module's variables and those of the enclosing functions. Nothing, if PyTorch has dropped the function."""
        scope = dict(self.__globals__ or {})
        if self.fn is not None:
            for name, cell in zip(self.fn.__code__.co_freevars, self.fn.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    scope[name] = cell.cell_contents
        return scope

    @property
    def cache_key(self) -> str:
        """A hash of its text, of its callees' and of the constants that they name, as all were when first asked."""
        if self.hash is None:
            self.hash = digest(_dependencies.texts(self))
        return self.hash

    def repr(self, specialization: object) -> str:
        return self._repr(specialization) if self._repr else f"{self.module}.{self.__qualname__}"

    def _name_for(self, declarations: Sequence[Declaration]) -> str:
        signature, constants, _ = describe(self.arg_names, declarations)
        by_name = {self.arg_names[path[0]]: value for path, value in constants.items() if len(path) == 1}
        return self.repr(SimpleNamespace(signature=signature, constants=by_name)).rpartition(".")[2]

    @property
    def pre_run_hooks(self) -> list[Callable[..., object]]:
        self._watch()
        return self._pre_run_hooks

    def add_pre_run_hook(self, hook: Callable[..., object]) -> None:
        """`hook` gets the arguments of each launch, before it."""
        self.pre_run_hooks.append(hook)

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> CompiledKernel:
        if self._is_watched():
            settings = knobs.runtime
            hooked = settings.launch_enter_hook or settings.launch_exit_hook
            _native.set_watched(bool(hooked or settings.debug))
            for hook in self._pre_run_hooks:
                hook(*args, **kwargs)
            if settings.debug or (self.debug and "debug" not in kwargs):
                kwargs["debug"] = True
            if hooked and not warmup:
                return self._run_between_hooks(args, kwargs, grid)
        if not warmup:
            return self._launcher(grid)(*args, **kwargs)
        job = self._planner(grid)(*args, **kwargs)
        return cast(CompiledKernel, mode.submit(job)) if (mode := active_mode.get()) else job()

    def _run_between_hooks(self, args: tuple[object, ...], kwargs: dict[str, object], grid: Grid) -> CompiledKernel:
        arguments: dict[str, object] = {}

        def note(bound: dict[str, Any]) -> Sequence[int]:
            nonlocal grid
            arguments.update(bound)
            grid = grid(bound) if callable(grid) else grid
            return grid

        compiled = self._planner(note)(*args, **kwargs)()
        metadata = compiled.launch_metadata(cast(Sequence[int], grid), compiled._stream(), *arguments.values())
        if hook := knobs.runtime.launch_enter_hook:
            hook(metadata)
        compiled = self._launcher(grid)(*args, **kwargs)
        if hook := knobs.runtime.launch_exit_hook:
            hook(metadata)
        return compiled

    def _through_run(self, grid: Grid) -> Callable[..., CompiledKernel]:
        return partial(self.run, grid=grid, warmup=False)

    def _wrap(self, program: _native.Program, code: _native.Code) -> CompiledKernel:
        """The native side calls this once for each variant."""
        compiled = CompiledKernel(program, code, None, self)
        if hook := knobs.runtime.jit_post_compile_hook:
            src, function = compiled.src, SimpleNamespace(module=self.module, name=self.__qualname__, jit_function=self)
            facts = {"key": compiled.hash, "signature": src.signature, "constants": src.constants, **program.options}
            known = {"key": compiled.hash, "repr": repr(compiled), "fn": function, "compile": facts}
            hook(**known, is_manual_warmup=False, already_compiled=False)
        return compiled

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        name = self.__name__
        raise RuntimeError(f"{name}() is a @jit function: launch it as {name}[grid](...), or call it from a kernel")

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Like a function, it is pickled by name and never copied. PyTorch drops `fn`, and then only its facts go."""
        return self.__qualname__ if self.fn is not None else (_native.Dispatcher.__new__, (type(self),), vars(self))

    def __repr__(self) -> str:
        return f"JITFunction({self.__module__}:{self.__qualname__})"


_PLAIN_RUN = JITFunction.run


def constexpr_function(fn: _Function) -> _Function:
    """Marks a function for kernels to call at compile time. Any can be, but PyTorch copies only those so marked."""
    if inspect.isfunction(fn):
        with contextlib.suppress(ValueError, TypeError):
            vars(fn).update(src=_definition(fn)[0], fn=fn)
    return fn


class _Marked(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return inspect.isfunction(instance) and "src" in vars(instance)


class ConstexprFunction(metaclass=_Marked):
    """For `isinstance`, the class of the functions under `constexpr_function`, which stay plain ones."""


@overload
def jit(fn: Callable[..., Any], **options: Any) -> JITFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(
    fn: Callable[..., Any] | None = None, **options: Any
) -> JITFunction | Callable[[Callable[..., Any]], JITFunction]:
    """Makes a kernel of a function, which is compiled at its first launch.

    `do_not_specialize` lists parameters, by name or position, whose values never make new code: not by being 1, and
    not by being multiples of 16. `do_not_specialize_on_alignment` turns off only the second. `debug` has assertions
    checked, `repr` names the compiled kernel, and `launch_metadata` adds to what launch hooks are told. Triton's
    `version` and `noinline` have no effect.
    """
    return partial(JITFunction, **options) if fn is None else JITFunction(fn, **options)
