"""What a kernel's text refers to, found without compiling it."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from ..language import constexpr, dtype


def texts(kernel: Any) -> list[str]:
    """The source of a `@jit` function and of all that it may call, and the constants that they may read."""
    found, seen, pending = [], {id(kernel)}, [kernel]
    while pending:
        function = pending.pop()
        found.append(function.src)
        for name, value in _references(function):
            while isinstance(value, constexpr):
                value = value.value
            if hasattr(type(value), "__smalti_jit__"):
                if id(value) not in seen:
                    seen.add(id(value))
                    pending.append(value)
            elif isinstance(value, int | float | str | tuple | dtype | None):
                found.append(f"{name} = {value!r}")
            elif inspect.isfunction(value):
                with contextlib.suppress(OSError):
                    found.append(inspect.getsource(value))
    return found


def _references(function: Any) -> Iterator[tuple[str, object]]:
    """Each global or enclosed name in the text, and each attribute of a module, with its value."""
    scope = function.get_capture_scope()
    own = {*function.arg_names, *(function.fn.__code__.co_varnames if function.fn else ())}

    def resolve(node: ast.AST) -> Iterator[object]:
        if isinstance(node, ast.Name) and node.id in scope and node.id not in own:
            yield scope[node.id]
        elif isinstance(node, ast.Attribute):
            for owner in resolve(node.value):
                if inspect.ismodule(owner) and node.attr in vars(owner):
                    yield vars(owner)[node.attr]

    for node in ast.walk(function.parse()):
        for value in resolve(node):
            yield ast.unparse(node), value
