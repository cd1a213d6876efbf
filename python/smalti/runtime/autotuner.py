"""Wrappers that choose a kernel's constants at its launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from .._native import CompiledKernel
from ..errors import OutOfResources
from .jit import Grid, KernelInterface

__all__ = ["Autotuner", "Config", "Heuristics", "OutOfResources", "autotune", "heuristics"]

Rules = Mapping[str, Callable[[dict[str, Any]], object]]


class Config:
    """Values for a kernel's constants, with launch options: `kernel[grid](..., **config.all_kwargs())`."""

    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        self.kwargs = kwargs
        self.num_warps = num_warps
        self.num_stages = num_stages
        self.num_ctas = num_ctas
        self.maxnreg = maxnreg
        self.pre_hook = pre_hook

    def all_kwargs(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("num_warps", "num_stages", "num_ctas", "maxnreg")}
        return self.kwargs | {name: value for name, value in options.items() if value is not None}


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
    """Autotuning is not supported. A module that uses it can be imported, and launching such a kernel is refused."""

    def __init__(self, fn: KernelInterface, arg_names: list[str], *args: object, **kwargs: object) -> None:
        self.fn = fn
        self.arg_names = arg_names

    def run(self, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> NoReturn:
        raise NotImplementedError("autotune is not supported: launch kernel.fn with the constants of one configuration")


def autotune(*args: object, **kwargs: object) -> Callable[[KernelInterface], Autotuner]:
    """Not supported: see `Autotuner`."""
    return lambda fn: Autotuner(fn, fn.arg_names)
