"""Compiling for a signature rather than for a launch, and the `CompiledKernel` that both give."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from .. import _native, knobs
from .._utils import digest, triton_key
from ..backends import BaseBackend, backends
from ..backends.compiler import GPUTarget
from ..errors import DeviceError
from ._signature import Declaration, Path, declare, describe
from ._writes import Writes

if TYPE_CHECKING:
    from ..runtime.jit import JITFunction

# Libraries divide by these to find an occupancy, so targets that have no such thing do not say 0.
_NOMINAL_REGISTERS = 32
_NOMINAL_SHARED_BYTES = 1024


class ASTSource:
    """A `@jit` function with a type or a constant for each parameter.

    `signature` has types such as "*fp16" or "i32" by name, and `constexprs` has values by name or by `(position,)`.
    `attrs` promises divisors, as in `{(0,): [["tt.divisibility", 16]]}`.
    """

    def __init__(
        self,
        fn: JITFunction,
        signature: Mapping[str, Any],
        constexprs: Mapping[Any, object] | None = None,
        attrs: Mapping[Path, Any] | None = None,
    ) -> None:
        for name in [*signature, *(key for key in constexprs or () if not isinstance(key, tuple))]:
            if name not in fn.arg_names:
                raise ValueError(f"{fn.__name__}() has no parameter {name!r}")
        self.fn = fn
        self.name = fn.__name__
        self.signature = signature
        self.constants = {
            key if isinstance(key, tuple) else (fn.arg_names.index(key),): value
            for key, value in (constexprs or {}).items()
        }
        self.attrs = attrs or {}

    def hash(self) -> str:
        return digest(self.fn.cache_key, self._declarations())

    def make_ir(self, options: object, context: object) -> Writes:
        """For PyTorch, which asks only what the kernel writes, and gives all but its tensors as constants.

        It makes up the values of symbolic sizes, so they must not decide a branch: only a `constexpr` stays constant.
        """
        names = self.fn.arg_names
        fixed = {path: it for path, it in self.constants.items() if self.signature[names[path[0]]] == "constexpr"}
        general = ASTSource(self.fn, self.signature, fixed)
        written, flags = general._program({}).sample("interp").written, []
        for position, (kind, content, *_) in enumerate(general._declarations()):
            if (position,) not in self.constants:
                # A descriptor's sizes and strides count as arguments too.
                flags += [names[position] in written] + [False] * (kind == "descriptor" and len(content) // 3 * 2)
            elif names[position] in written:
                # PyTorch then takes every tensor as written.
                raise TypeError(f"{self.name}() writes through `{names[position]}`, which is given as a constant")
        return Writes(self.name, flags)

    def _program(self, options: Mapping[str, Any]) -> _native.Program:
        parameters = [(param.name, param.is_constexpr) for param in self.fn.params]
        return _native.Program(self.fn, parameters, self._declarations(), dict(options))

    def _declarations(self) -> list[Declaration]:
        declarations = []
        for param in self.fn.params:
            path, kind = (param.num,), self.signature.get(param.name)
            defaults = {path: param.default} if param.has_default and kind in (None, "constexpr") else {}
            try:
                declarations.append(declare(path, kind, defaults | self.constants, self.attrs))
            except ValueError as error:
                raise ValueError(f"parameter `{param.name}` of {self.name}(): {error}") from None
        return declarations


class KernelMetadata(NamedTuple):
    name: str
    hash: str
    target: GPUTarget
    shared: int
    num_warps: int
    num_stages: int
    num_ctas: int
    split_k_ctas: int
    maxnreg: int | None
    debug: bool
    sanitize_overflow: bool
    enable_fp_fusion: bool
    launch_pdl: bool
    launch_cooperative_grid: bool
    warp_size: int = 32
    global_scratch_size: int = 0
    profile_scratch_size: int = 0


class LazyDict:
    """What a launch hook is given. `get` does the work, so a hook that does not ask costs little."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.extras: list[tuple[Callable[..., dict[str, Any]], Sequence[object]]] = []

    def add(self, func: Callable[..., dict[str, Any]], args: Sequence[object]) -> None:
        self.extras.append((func, args))

    def get(self) -> dict[str, Any]:
        while self.extras:
            func, args = self.extras.pop(0)
            self.data = self.data | func(*args)
        return self.data


class _Listings(dict[str, str]):
    def __missing__(self, stage: str) -> NoReturn:
        raise KeyError(f"smalti makes no {stage!r}; this kernel has {', '.join(self)}")


class CompiledKernel:
    """A kernel whose types, constants and options are fixed. Launch it as `compiled[grid](*arguments)`.

    What it tells of machine code is of the launch that returned it, or for `compile`, of a likely launch. Another
    launch through it may need a further variant, which is then compiled.

    PyTorch pickles its `__dict__` and restores that with no call of the constructor. The program travels as tile IR,
    and the machine code as None.
    """

    module = None
    metadata_group = None
    packed_metadata = None

    def __init__(
        self, program: _native.Program, code: _native.Code | None, target: GPUTarget | None, origin: Any
    ) -> None:
        """`origin` is the `ASTSource` for `target`, or the function that was launched."""
        self.name = program.name
        self._program = program
        self._made = code
        self._asked_for = target
        if isinstance(origin, ASTSource):
            self.src = origin
        else:
            # The function holds this object where Python's collector cannot see it.
            self._function = weakref.ref(origin)

    @cached_property
    def src(self) -> ASTSource:
        function = self._function()
        if function is None:
            raise AttributeError(f"the function {self.name}() no longer exists")
        return ASTSource(function, *describe(function.arg_names, self._program.declarations))

    @cached_property
    def hash(self) -> str:
        return digest(triton_key(), self._program.text, self._program.options, self._asked_for or self.target)

    @cached_property
    def metadata(self) -> KernelMetadata:
        shared = self._code.resources[0]
        return KernelMetadata(
            name=self.name,
            hash=self.hash,
            target=self._asked_for or _described(self.target),
            shared=_NOMINAL_SHARED_BYTES if shared is None else shared,
            **self._program.options,
        )

    @property
    def _code(self) -> _native.Code:
        if self._made is None:
            self._made = self._program.sample(self._place(load=False))
        return self._made

    def _place(self, load: bool) -> str:
        """The target of a likely launch. Until the code is to be loaded, a simulator stands for a GPU."""
        assert self._asked_for, "a launch gives its own code"
        if self._asked_for.backend == "cpu":
            return os.environ.get("SMALTI_TARGET") or "cpu"
        if load and _native.gpu_count():
            return f"cuda:{_native.current_gpu() or 0}"
        if self._asked_for.backend == "hip":
            return f"sim:{self._asked_for.arch}"
        if (arch := int(self._asked_for.arch)) < 80:
            raise DeviceError(f"smalti needs sm_80 (Ampere) or later, not sm_{arch}")
        return f"sim:sm_{90 if arch == 90 else 89 if arch >= 89 else 80}"

    def _init_handles(self) -> None:
        """Has the driver make the machine code, which tells `n_regs` and `n_spills`."""
        if self._asked_for and not (self._made and self._made.resources[1]):
            self._made = self._program.sample(self._place(load=True))

    @property
    def _loaded(self) -> tuple[int, int, int]:
        self._init_handles()
        return self._code.resources[1] or (0, _NOMINAL_REGISTERS, 0)

    @property
    def function(self) -> int:
        """The driver's handle, or 0. The parameters that it takes are not Triton's, so launch through `run`."""
        return self._loaded[0]

    @property
    def n_regs(self) -> int:
        return self._loaded[1]

    @property
    def n_spills(self) -> int:
        """The 32-bit words of local memory that each thread has."""
        return self._loaded[2] // 4

    @property
    def target(self) -> str:
        return self._code.target

    @property
    def asm(self) -> dict[str, str]:
        """The kernel's text under "tile", and under "thread" and "ptx" or under "c", as its target has them."""
        return _Listings(self._code.asm)

    @property
    def remarks(self) -> list[str]:
        """The fast paths that were missed, each with its source line and its reason."""
        return self._code.remarks

    @property
    def schedule(self) -> str:
        """How the work is laid out on a GPU; empty on other targets."""
        return self._code.schedule

    @property
    def compiler_seconds(self) -> float:
        """The time that smalti's own passes took, from source to PTX or C."""
        return self._code.compiler_seconds

    @property
    def toolchain_seconds(self) -> float:
        """The time that the driver or the C compiler took, or loading their work from the disk cache."""
        return self._code.toolchain_seconds

    @property
    def cached(self) -> bool:
        """Whether the machine code came from smalti's disk cache. A GPU's never does: its driver has its own."""
        return self._code.cached

    @property
    def run(self) -> Callable[..., None]:
        """Takes three sizes, a stream, `function`, `packed_metadata`, `launch_metadata`, two hooks, and arguments."""
        return self._program.run

    def launch_metadata(self, grid: Sequence[int], stream: int | None, *args: object) -> LazyDict | None:
        """What the launch hooks are to be given, if there are any."""
        if not (knobs.runtime.launch_enter_hook or knobs.runtime.launch_exit_hook):
            return None
        metadata = LazyDict({"name": self.name, "function": self.function, "stream": stream})
        if own := self.src.fn.launch_metadata:
            metadata.add(own, (grid, self.metadata, dict(zip(self.src.fn.arg_names, args, strict=False))))
        return metadata

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        if not 1 <= len(grid) <= 3:
            raise ValueError(f"the grid must have 1, 2 or 3 sizes, not {len(grid)}")
        run, (x, y, z, *_) = self._program.run, (*grid, 1, 1)

        def launch(*args: object, stream: int | None = None) -> None:
            enter, leave, metadata = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook, None
            if enter or leave:
                metadata = self.launch_metadata(grid, self._stream() if stream is None else stream, *args)
            run(x, y, z, stream, None, None, metadata, enter, leave, *args)

        return launch

    def _stream(self) -> int:
        self._init_handles()
        kind, _, ordinal = self.target.partition(":")
        return _native.current_stream(int(ordinal)) if kind == "cuda" else 0

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.name} for {self.target}>"


def _described(target: str) -> GPUTarget:
    kind, _, which = target.partition(":")
    if kind == "cuda" and (processor := _native.gpu_processor(int(which))).startswith("gfx"):
        return GPUTarget("hip", processor, 64)
    if kind == "cuda":
        return GPUTarget("cuda", _native.gpu_properties(int(which))["capability"], 32)
    return GPUTarget("cpu", os.uname().machine, 32)


def make_backend(target: GPUTarget) -> BaseBackend:
    for backend in backends.values():
        if backend.compiler.supports_target(target):
            return backend.compiler(target)
    raise ValueError(f"there is no back end {target.backend!r}: smalti has 'cuda', 'hip' and 'cpu'")


def compile(
    src: ASTSource, target: GPUTarget | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compiles for `target`, by default the active driver's. It needs no GPU, and does not start one."""
    from ..runtime import driver

    if not isinstance(src, ASTSource):
        raise TypeError(f"only an ASTSource can be compiled, not a {type(src).__name__}: smalti reads no MLIR")
    target = make_backend(target or driver.active.get_current_target()).target
    compiled = CompiledKernel(src._program(options or {}), None, target, src)
    # This runs the back end, so a kernel that cannot fit is refused now.
    _ = compiled.metadata
    return compiled
