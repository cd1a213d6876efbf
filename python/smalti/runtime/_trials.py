"""Compiling and timing the configurations of one launch, and remembering the outcome."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _native, knobs
from .._utils import digest, triton_key
from ..compiler import CompiledKernel
from ..errors import CompileTimeAssertionFailure, DeviceError, OutOfResources, ToolchainError
from ..testing._timing import _measure, _quantiles, _torch_on_gpu
from ..tools.tensor_descriptor import TensorDescriptor
from ._async_compile import AsyncCompileMode, FutureKernel
from ._progress import Progress

if TYPE_CHECKING:
    from .autotuner import Arguments, Autotuner, Config

#: What rules a configuration out. Any other error is the caller's to see.
UNFIT = (OutOfResources, CompileTimeAssertionFailure)
_QUANTILES = (0.5, 0.2, 0.8)
# The settings, other than a launch's own, that change the code.
_VARIABLES = ("SMALTI_TARGET", "SMALTI_DISABLE", "TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION", "TRITON_DEBUG")

Timings = dict["Config", Sequence[float]]


class Unsaved(Exception):
    """There is no memory for a copy of the arrays, or one does not say how far it reaches."""


class Trials:
    """One call of an autotuned kernel, which can be made with any configuration."""

    def __init__(self, tuner: Autotuner, args: tuple[object, ...], kwargs: Arguments, grid: Any) -> None:
        self.tuner, self.args, self.kwargs, self.grid = tuner, args, kwargs, grid
        self.arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        self.leaves = list(_leaves(self.arguments.items()))
        self.gpu = _native.gpu_of(self.leaves)

    def launch(self, config: Config, warmup: bool = False) -> CompiledKernel:
        return self.tuner._launch(config, self.args, self.kwargs, self.grid, warmup)

    def first_that_fits(self, configs: Sequence[Config], warmup: bool = False) -> tuple[Config, CompiledKernel]:
        """Launches once. If no configuration fits, the error is the last one's."""
        for config in configs[:-1]:
            try:
                return config, self.launch(config, warmup)
            except UNFIT:
                continue
        return configs[-1], self.launch(configs[-1], warmup)

    def can_be_timed(self) -> bool:
        if self.gpu is None:
            return self.tuner._do_bench is not None
        return not ((torch := _torch_on_gpu()) and torch.cuda.is_current_stream_capturing())

    def compile(self, configs: Sequence[Config], progress: Progress) -> list[CompiledKernel | Exception]:
        """Each configuration's kernel, or what stopped it. The back end and the toolchain run on all cores."""
        from concurrent.futures import ThreadPoolExecutor

        def finish(begun: Any) -> Any:
            return begun.result() if isinstance(begun, FutureKernel) else begun

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, AsyncCompileMode(pool, ignore_errors=True):
            begun = [_attempt(self.launch, config, True) for config in progress.through("reading", configs)]
            return [_attempt(finish, kernel) for kernel in progress.through("compiling", begun)]

    def time(self, configs: Sequence[Config], progress: Progress) -> Timings:
        """The milliseconds of each configuration, at three quantiles. The arrays are left as they were."""
        tuner = self.tuner
        has_hooks = tuner.user_defined_pre_hook or tuner.user_defined_post_hook or any(it.pre_hook for it in configs)
        # A hook may write to anything, and may have to run before its configuration can be compiled.
        backup = self._save(self.arguments) if has_hooks else None
        try:
            kernels = dict(zip(configs, self.compile(configs, progress), strict=True))
            if backup is None:
                made = (kernel for kernel in kernels.values() if isinstance(kernel, CompiledKernel))
                written = [name for kernel in made for name in kernel._code.written]
                backup = self._save([*tuner.reset_to_zero, *tuner.restore_value, *written])
                configs = [config for config in configs if not isinstance(kernels[config], UNFIT)]
            timings = {config: self._time(config, backup) for config in progress.through("timing", configs)}
            return {config: timings.get(config) or [math.inf] * len(_QUANTILES) for config in kernels}
        finally:
            if backup:
                backup.restore()

    def _save(self, names: Iterable[str]) -> _native.Backup:
        save = partial(_native.Backup, self.leaves, list(set(names)))
        try:
            try:
                return save()
            except DeviceError:
                if not (torch := _torch_on_gpu()):
                    raise
            # PyTorch keeps the memory that it has freed.
            torch.cuda.empty_cache()
            return save()
        except (DeviceError, ValueError) as error:
            raise Unsaved(error) from None

    def _time(self, config: Config, backup: _native.Backup) -> Sequence[float] | None:
        tuner, arguments = self.tuner, self.arguments | config.all_kwargs()

        def prepare() -> None:
            backup.restore()
            tuner.pre_hook(arguments)

        def trial() -> None:
            try:
                self.launch(config)
            except Exception as error:
                tuner.post_hook(arguments, exception=error)
                raise
            tuner.post_hook(arguments, exception=None)

        def prepared_trial() -> None:
            prepare()
            trial()

        try:
            if tuner._do_bench:
                timing = tuner._do_bench(prepared_trial, quantiles=_QUANTILES)
                return timing if isinstance(timing, Sequence) else [timing]
            times = _measure(trial, prepare, tuner.num_warmups or 25, tuner.num_reps or 100, self.gpu)
            return _quantiles(times, _QUANTILES)
        except (*UNFIT, ToolchainError):
            return None

    def disk_key(self, key: object, configs: Sequence[Config]) -> str | None:
        """Names all that the timings depend on, but for the arguments that the tuner was told to pass over."""
        tuner, function = self.tuner, self.tuner.fn
        # Nothing says what a function of the user's measures.
        if not knobs.autotuning.cache or (tuner._do_bench and not tuner.cache_results):
            return None
        while not hasattr(function, "cache_key") and hasattr(function, "fn"):
            function = function.fn
        params = getattr(function, "params", None)
        if params is None:
            return None
        run_time = {param.name for param in params if not param.is_constexpr}
        constants = sorted((name, _stable(value)) for name, value in self.arguments.items() if name not in run_time)
        device = _native.gpu_identity(self.gpu) if self.gpu is not None else (os.uname(), _native.host_processors())
        settings = [os.environ.get(name) for name in _VARIABLES], knobs.runtime.debug
        options = [_stable(tuple(config.all_kwargs().items())) for config in configs]
        return digest("timings", triton_key(), _stable(function), _stable(key), constants, options, device, settings)


def recall(key: str, configs: Sequence[Config]) -> Timings | None:
    text = _native.recall(key)
    if text is None:
        return None
    return {config: [*map(float, line.split())] for config, line in zip(configs, text.splitlines(), strict=True)}


def remember(key: str, configs: Sequence[Config], timings: Timings) -> None:
    if any(math.isfinite(timing[0]) for timing in timings.values()):
        _native.remember(key, "\n".join(" ".join(str(float(it)) for it in timings[config]) for config in configs))


def _stable(value: Any) -> object:
    """What stands for a value in every process."""
    if isinstance(value, tuple | list):
        return [_stable(item) for item in value]
    return value.cache_key if hasattr(type(value), "__smalti_jit__") else repr(value)


def _attempt(function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except Exception as error:
        return error


def _leaves(arguments: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Opens tuples and descriptors, and keeps the parameter's name with each part."""
    for name, value in arguments:
        if isinstance(value, tuple):
            yield from _leaves((name, item) for item in value)
        else:
            yield name, value.base if isinstance(value, TensorDescriptor) else value
