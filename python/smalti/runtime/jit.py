"""The `jit` decorator."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any


class JITFunction:
    """A function in the Triton language."""

    __smalti_jit__ = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        lines, first_line = inspect.getsourcelines(fn)
        text = textwrap.dedent("".join(lines))
        definition = re.search(r"^def\s", text, re.MULTILINE)
        assert definition
        self.fn = fn
        self.__name__ = fn.__name__
        self.__globals__ = fn.__globals__
        self.arg_names = list(inspect.signature(fn).parameters)
        # From `def` on, dedented.
        self.src = text[definition.start() :]
        self.file_name = fn.__code__.co_filename
        # The line of `def`, which is the first of `src`.
        self.starting_line_number = first_line + text.count("\n", 0, definition.start())


def jit(fn: Callable[..., Any]) -> JITFunction:
    return JITFunction(fn)
