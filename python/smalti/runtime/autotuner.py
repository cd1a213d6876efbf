"""Wrappers that choose a kernel's constants at its launch."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from .. import _native
from .._native import CompiledKernel
from ..errors import CompileTimeAssertionFailure, DeviceError, OutOfResources
from ..testing import _measure, _quantiles, _torch_on_gpu
from ..tools.tensor_descriptor import TensorDescriptor
from .jit import Grid, KernelInterface

__all__ = ["Autotuner", "Config", "Heuristics", "OutOfResources", "autotune", "heuristics"]

Arguments = dict[str, Any]
Rules = Mapping[str, Callable[[Arguments], object]]

# What rules a configuration out. Any other error is the caller's to see.
_UNFIT = (OutOfResources, CompileTimeAssertionFailure)
_QUANTILES = (0.5, 0.2, 0.8)
# NumPy takes longer to name a type than smalti takes to launch.
_type_name = lru_cache(typed=True)(str)


class Config:
    """Values for a kernel's constants, with launch options. `pre_hook` gets the arguments before each launch."""

    def __init__(
        self,
        kwargs: Arguments,
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[Arguments], object] | None = None,
        ir_override: str | None = None,
    ) -> None:
        self.kwargs = kwargs
        self.num_warps = num_warps
        self.num_stages = num_stages
        self.num_ctas = num_ctas
        self.maxnreg = maxnreg
        self.pre_hook = pre_hook
        self.ir_override = ir_override

    def all_kwargs(self) -> Arguments:
        """The keywords of a launch with this configuration."""
        keywords = dict(self.kwargs)
        for name in ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override"):
            if (value := getattr(self, name)) is not None:
                keywords[name] = value
        return keywords

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.all_kwargs(), self.pre_hook) == (other.all_kwargs(), other.pre_hook)

    def __hash__(self) -> int:
        # A list is a good constant, and has no hash.
        return hash(frozenset((name, value) for name, value in self.all_kwargs().items() if isinstance(value, int)))

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())

    def __repr__(self) -> str:
        return f"<Config {self}>"


class Heuristics(KernelInterface):
    """A kernel some of whose arguments are computed from the others."""

    def __init__(self, fn: KernelInterface, arg_names: list[str], values: Rules) -> None:
        self.fn = fn
        self.arg_names = arg_names
        self.values = values

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> CompiledKernel:
        for name, rule in self.values.items():
            kwargs[name] = rule(dict(zip(self.arg_names, args, strict=False)) | kwargs)
        return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs)


def heuristics(values: Rules) -> Callable[[KernelInterface], Heuristics]:
    """Computes each argument named in `values` from a launch's other arguments, which its function gets by name."""
    return lambda fn: Heuristics(fn, fn.arg_names, values)


class Autotuner(KernelInterface):
    """A kernel that picks one of `configs` for each key. See `autotune`."""

    best_config: Config
    configs_timings: dict[Config, Any]

    def __init__(
        self,
        fn: KernelInterface,
        arg_names: list[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Iterable[str] | None = None,
        restore_value: Iterable[str] | None = None,
        pre_hook: Callable[..., object] | None = None,
        post_hook: Callable[..., object] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = False,
    ) -> None:
        self.fn = fn
        self.base_fn: Any = fn
        while hasattr(self.base_fn, "fn"):
            self.base_fn = self.base_fn.fn
        self.arg_names = arg_names
        self.configs = list(configs) or [Config({})]
        self.keys = key
        self.cache: dict[tuple[object, ...], Config] = {}
        self.reset_to_zero = list(reset_to_zero or ())
        self.restore_value = list(restore_value or ())
        self.user_defined_pre_hook, self.user_defined_post_hook = bool(pre_hook), bool(post_hook)
        self.pre_hook = pre_hook or self._reset
        self.post_hook = post_hook or (lambda arguments, exception: None)
        pruning = prune_configs_by or {}
        self.early_config_prune = pruning.get("early_config_prune")
        self.perf_model = pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k", 1.0)
        self.num_warmups, self.num_reps = warmup, rep
        self.use_cuda_graph, self.cache_results = use_cuda_graph, cache_results
        self._do_bench = do_bench
        # The keys whose configuration was only the first to fit. A launch that can be timed chooses again.
        self._untimed: set[tuple[object, ...]] = set()

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> CompiledKernel:
        positional = dict(zip(self.arg_names, args, strict=False))
        arguments = positional | kwargs

        def launch(config: Config, warmup: bool = warmup) -> CompiledKernel:
            keywords = config.all_kwargs()
            if clashes := keywords.keys() & kwargs.keys() or config.kwargs.keys() & positional.keys():
                raise ValueError(f"{', '.join(sorted(clashes))}: set by autotune, so it cannot be passed too")
            if config.pre_hook:
                config.pre_hook(arguments | keywords)
            return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs, **keywords)

        if len(self.configs) == 1:
            self.best_config = self.configs[0]
            return launch(self.configs[0])
        key = self._key(arguments)
        config = self.cache.get(key)
        if config is not None and not (key in self._untimed and self._can_time(arguments)):
            self.best_config = config
            return launch(config)

        configs = self._prune(positional, kwargs | {"grid": grid, "warmup": warmup})
        if warmup:
            return _first_that_fits(configs, launch)[1]
        can_time = self._can_time(arguments)
        if can_time and len(configs) > 1:
            configs = self._rank(configs, arguments, launch)
        if config is None:
            self.pre_hook(arguments | configs[0].all_kwargs(), reset_only=True)
        config, compiled = _first_that_fits(configs, launch)
        self.best_config = self.cache[key] = config
        (self._untimed.discard if can_time else self._untimed.add)(key)
        return compiled

    def _key(self, arguments: Arguments) -> tuple[object, ...]:
        values = [arguments[name] for name in self.keys if name in arguments]
        return (*values, *[_type_name(value.dtype) for value in arguments.values() if hasattr(value, "dtype")])

    def _prune(self, positional: Arguments, kwargs: Arguments) -> list[Config]:
        configs = self.configs
        if self.early_config_prune:
            configs = list(self.early_config_prune(configs, positional, **kwargs))
            if not configs:
                raise ValueError(f"early_config_prune left no configuration of {self.base_fn.__name__}()")
        if model := self.perf_model:
            top_k = self.configs_top_k
            count = max(int(len(self.configs) * top_k if isinstance(top_k, float) and top_k <= 1 else top_k), 1)
            if len(configs) > count:
                configs = sorted(configs, key=lambda it: model(**positional, **kwargs, **it.all_kwargs()))[:count]
        return configs

    def _can_time(self, arguments: Arguments) -> bool:
        if _native.gpu_of(list(_leaves(arguments.items()))) is None:
            return self._do_bench is not None
        return not ((torch := _torch_on_gpu()) and torch.cuda.is_current_stream_capturing())

    def _rank(self, configs: list[Config], arguments: Arguments, launch: Callable[..., CompiledKernel]) -> list[Config]:
        """The configurations, fastest first. The arrays are left as they were."""
        if self.user_defined_pre_hook or self.user_defined_post_hook or any(config.pre_hook for config in configs):
            # A hook may write to anything, and may have to run before its configuration can be compiled.
            written = set(arguments)
        else:
            written = {*self.reset_to_zero, *self.restore_value}
            for config in configs:
                try:
                    written.update(launch(config, warmup=True)._written)
                except _UNFIT:
                    continue
        leaves = list(_leaves(arguments.items()))
        try:
            backup = _save(leaves, list(written))
        except DeviceError as error:
            warnings.warn(f"{self.base_fn.__name__}() is not tuned: its outputs cannot be saved: {error}", stacklevel=3)
            return configs
        gpu = _native.gpu_of(leaves)
        try:
            timings = {
                config: self._time(partial(launch, config), arguments | config.all_kwargs(), backup, gpu)
                for config in configs
            }
        finally:
            backup.restore()
        self.configs_timings = timings
        return sorted(configs, key=lambda config: timings[config][0])

    def _time(
        self, launch: Callable[[], object], arguments: Arguments, backup: _native.Backup, gpu: int | None
    ) -> Sequence[float]:
        def prepare() -> None:
            backup.restore()
            self.pre_hook(arguments)

        def trial() -> None:
            try:
                launch()
            except Exception as error:
                self.post_hook(arguments, exception=error)
                raise
            self.post_hook(arguments, exception=None)

        def prepared_trial() -> None:
            prepare()
            trial()

        try:
            if self._do_bench:
                timing = self._do_bench(prepared_trial, quantiles=_QUANTILES)
                return timing if isinstance(timing, Sequence) else [timing]
            return _quantiles(_measure(trial, prepare, self.num_warmups or 25, self.num_reps or 100, gpu), _QUANTILES)
        except _UNFIT:
            return [math.inf] * len(_QUANTILES)

    def _reset(self, arguments: Arguments, reset_only: bool = False) -> None:
        for name in self.reset_to_zero:
            array = arguments[name]
            if hasattr(array, "zero_"):
                array.zero_()
            elif hasattr(array, "fill"):
                array.fill(0)
            elif array is not None:
                raise TypeError(f"reset_to_zero takes PyTorch tensors and NumPy arrays, and `{name}` is neither")


def _first_that_fits(
    configs: list[Config], launch: Callable[[Config], CompiledKernel]
) -> tuple[Config, CompiledKernel]:
    """Launches once. If no configuration fits, the error is the last one's."""
    for config in configs[:-1]:
        try:
            return config, launch(config)
        except _UNFIT:
            continue
    return configs[-1], launch(configs[-1])


def _save(leaves: list[tuple[str, object]], names: list[str]) -> _native.Backup:
    try:
        return _native.Backup(leaves, names)
    except DeviceError:
        if not (torch := _torch_on_gpu()):
            raise
    # PyTorch keeps the memory that it has freed.
    torch.cuda.empty_cache()
    return _native.Backup(leaves, names)


def _leaves(arguments: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Opens tuples and descriptors, and keeps the parameter's name with each part."""
    for name, value in arguments:
        if isinstance(value, tuple):
            yield from _leaves((name, item) for item in value)
        else:
            yield name, value.base if isinstance(value, TensorDescriptor) else value


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[KernelInterface], Autotuner]:
    """Picks one of `configs` for each set of values of the arguments named in `key`, and of array types.

    On a GPU, or when given a `do_bench`, it times them all, each on the arrays as they were passed. Elsewhere it takes
    the first that fits. Either way the arrays end as one launch would leave them. The parameters are Triton's;
    `use_cuda_graph` and `cache_results` have no effect.
    """
    hooks = (reset_to_zero, restore_value, pre_hook, post_hook)
    return lambda fn: Autotuner(
        fn, fn.arg_names, configs, key, *hooks, prune_configs_by, warmup, rep, use_cuda_graph, do_bench, cache_results
    )
