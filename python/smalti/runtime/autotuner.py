"""Wrappers that choose a kernel's constants at its launch."""

from __future__ import annotations

import contextlib
import inspect
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from .. import knobs
from ..compiler import CompiledKernel
from ..errors import AutotunerError, OutOfResources, PTXASError
from . import _trials
from ._progress import Progress
from ._trials import UNFIT, Trials
from .driver import driver
from .jit import Grid, KernelInterface, MockTensor

__all__ = ["Autotuner", "Config", "Heuristics", "OutOfResources", "PTXASError", "autotune", "heuristics"]

Arguments = dict[str, Any]
Rules = Mapping[str, Callable[[Arguments], object]]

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
    bench_time: float
    #: The arguments passed by position, by name, for `prune_configs` and `_bench`.
    nargs: Arguments | None = None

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
        while not inspect.isfunction(self.base_fn) and hasattr(self.base_fn, "fn"):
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
        self._first_fits: dict[tuple[object, ...], Config] = {}

    @property
    def do_bench(self) -> Callable[..., Any]:
        return self._do_bench or driver.active.get_benchmarker()

    @do_bench.setter
    def do_bench(self, function: Callable[..., Any]) -> None:
        self._do_bench = function

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> CompiledKernel:
        config = self.configs[0]
        if len(self.configs) > 1:
            key = self._key(dict(zip(self.arg_names, args, strict=False), **kwargs))
            if key not in self.cache or (key in self._untimed and Trials(self, args, kwargs, grid).can_be_timed()):
                return self._choose(key, Trials(self, args, kwargs, grid), warmup)
            config = self.cache[key]
        self.best_config = config
        return self._launch(config, args, kwargs, grid, warmup)

    def warmup(self, *args: object, grid: Grid, **kwargs: object) -> Warmed:  # type: ignore[override]
        """Compiles every configuration that pruning leaves, and gives those that fit."""
        trials = Trials(self, tuple(map(MockTensor.wrap_dtype, args)), kwargs, grid)
        with Progress(f"smalti: compiling {self.base_fn.__name__}") as progress:
            outcomes = trials.compile(self._candidates(trials, True), progress)
        kernels = [outcome for outcome in outcomes if not isinstance(outcome, UNFIT)] or outcomes[-1:]
        for kernel in kernels:
            if isinstance(kernel, Exception):
                raise kernel
        return Warmed(kernel for kernel in kernels if not isinstance(kernel, Exception))

    def prune_configs(self, kwargs: Arguments) -> list[Config]:
        configs, positional = self.configs, self.nargs or {}
        if self.early_config_prune:
            configs = list(self.early_config_prune(configs, positional, **kwargs))
            if not configs:
                raise AutotunerError(f"early_config_prune left no configuration of {self.base_fn.__name__}()")
        if model := self.perf_model:
            top_k = self.configs_top_k
            count = max(int(len(self.configs) * top_k if isinstance(top_k, float) and top_k <= 1 else top_k), 1)
            if len(configs) > count:
                configs = sorted(configs, key=lambda it: model(**positional, **kwargs, **it.all_kwargs()))[:count]
        return configs

    def _bench(self, *args: object, config: Config, grid: Grid, warmup: bool = False, **kwargs: object) -> Any:
        """Times one configuration, for subclasses that choose in their own way.

        Where nothing can be timed, or `run` would not, the first to fit takes no time, and the others for ever.
        """
        trials = Trials(self, args, kwargs, grid)
        with Progress(f"smalti: tuning {self.base_fn.__name__}") as progress:
            if trials.gpu is not None or trials.can_be_timed():
                with contextlib.suppress(_trials.Unsaved):
                    return trials.time([config], progress)[config]
            key = self._key(trials.arguments)
            if key not in self._first_fits and not isinstance(trials.compile([config], progress)[0], UNFIT):
                self._first_fits[key] = config
        return [0.0 if self._first_fits.get(key) == config else math.inf] * 3

    def _key(self, arguments: Arguments) -> tuple[object, ...]:
        values = [arguments[name] for name in self.keys if name in arguments]
        return (*values, *[_type_name(value.dtype) for value in arguments.values() if hasattr(value, "dtype")])

    def _launch(
        self, config: Config, args: tuple[object, ...], kwargs: Arguments, grid: Grid, warmup: bool
    ) -> CompiledKernel:
        keywords = config.all_kwargs()
        if clashes := keywords.keys() & kwargs.keys() or config.kwargs.keys() & self.arg_names[: len(args)]:
            raise ValueError(f"{', '.join(sorted(clashes))}: set by autotune, so it cannot be passed too")
        if config.pre_hook:
            config.pre_hook(dict(zip(self.arg_names, args, strict=False)) | kwargs | keywords)
        return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs, **keywords)

    def _candidates(self, trials: Trials, warmup: bool) -> list[Config]:
        self.nargs = dict(zip(self.arg_names, trials.args, strict=False))
        try:
            return list(self.prune_configs(trials.kwargs | {"grid": trials.grid, "warmup": warmup}))
        finally:
            self.nargs = None

    def _choose(self, key: tuple[object, ...], trials: Trials, warmup: bool) -> CompiledKernel:
        configs = self._candidates(trials, warmup)
        if warmup:
            return trials.first_that_fits(configs, warmup)[1]
        can_time = trials.can_be_timed()
        if len(configs) > 1 and (can_time or trials.gpu is not None):
            configs = self._rank(key, configs, trials, can_time)
        if key not in self.cache:
            self.pre_hook(trials.arguments | configs[0].all_kwargs(), reset_only=True)
        config, compiled = trials.first_that_fits(configs)
        self.best_config = self.cache[key] = config
        (self._untimed.discard if can_time else self._untimed.add)(key)
        return compiled

    def _rank(self, key: object, configs: list[Config], trials: Trials, can_time: bool) -> list[Config]:
        """The configurations, fastest first, if their timings are on disk or can be taken."""
        name, began, on_disk = self.base_fn.__name__, time.monotonic(), trials.disk_key(key, configs)
        timings = _trials.recall(on_disk, configs) if on_disk else None
        if timings is None:
            if not can_time:
                return configs
            try:
                with Progress(f"smalti: tuning {name}") as progress:
                    timings = trials.time(configs, progress)
            except _trials.Unsaved as error:
                warnings.warn(f"{name}() is not tuned: its outputs cannot be saved: {error}", stacklevel=4)
                return configs
            if on_disk:
                _trials.remember(on_disk, configs, timings)
        self.configs_timings, self.bench_time = timings, time.monotonic() - began
        configs = sorted(configs, key=lambda config: timings[config][0])
        if knobs.autotuning.print:
            print(f"smalti tuned {name}() for {key} in {self.bench_time:.2f} s, and chose {configs[0]}")
        return configs

    def _reset(self, arguments: Arguments, reset_only: bool = False) -> None:
        for name in self.reset_to_zero:
            array = arguments[name]
            if hasattr(array, "zero_"):
                array.zero_()
            elif hasattr(array, "fill"):
                array.fill(0)
            elif array is not None:
                raise TypeError(f"reset_to_zero takes PyTorch tensors and NumPy arrays, and `{name}` is neither")


class Warmed(list[CompiledKernel]):
    """The kernels of some configurations. It has the attributes of the first."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self[0], name)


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
    the first that fits. Either way the arrays end as one launch would leave them. Timings are kept on disk; those of
    a `do_bench` only with `cache_results`. The parameters are Triton's, and `use_cuda_graph` has no effect.
    """
    hooks = (reset_to_zero, restore_value, pre_hook, post_hook)
    return lambda fn: Autotuner(
        fn, fn.arg_names, configs, key, *hooks, prune_configs_by, warmup, rep, use_cuda_graph, do_bench, cache_results
    )
