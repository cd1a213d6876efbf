"""Compiling on other threads. The front end stays on the caller's, with all of the user's Python code."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from ..compiler import CompiledKernel

active_mode: ContextVar[AsyncCompileMode | None] = ContextVar("async_compile", default=None)


class FutureKernel:
    """A kernel that is being compiled. Asking for one of its attributes waits for it."""

    def __init__(self, future: Future[CompiledKernel]) -> None:
        self.future = future

    def result(self, ignore_errors: bool = False) -> CompiledKernel | None:
        return None if ignore_errors and self.future.exception() else self.future.result()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.future.result(), name)


class AsyncCompileMode:
    """Within it, `kernel.warmup` gives a `FutureKernel`, which a thread of `executor` compiles. Leaving it waits."""

    def __init__(self, executor: Executor, *, ignore_errors: bool = False) -> None:
        self.executor = executor
        self.ignore_errors = ignore_errors
        self.kernels: list[FutureKernel] = []

    def submit(self, job: Callable[[], CompiledKernel]) -> FutureKernel:
        self.kernels.append(FutureKernel(self.executor.submit(job)))
        return self.kernels[-1]

    def __enter__(self) -> AsyncCompileMode:
        self._outer = active_mode.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        active_mode.reset(self._outer)
        kernels, self.kernels = self.kernels, []
        for kernel in kernels:
            if error is None:
                kernel.result(self.ignore_errors)
            else:
                kernel.future.cancel()
