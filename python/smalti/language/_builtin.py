"""Stand-ins for the names that only the compiler gives a meaning."""

from __future__ import annotations


class Builtin:
    """A function of the language. The compiler recognises it by its path; Python cannot run it."""

    def __init__(self, path: str) -> None:
        self.__smalti_builtin__ = path
        self.__name__ = path.rpartition(".")[2]
        # When Inductor copies a kernel, it imports the names that this uses only if they say that they are Triton's.
        self.__module__ = f"triton.language.{path}".rpartition(".")[0]

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise RuntimeError(
            f"tl.{self.__smalti_builtin__} can only be called inside a kernel: "
            "decorate the function with @jit and launch it as kernel[grid](...)"
        )

    def __repr__(self) -> str:
        return f"<tl.{self.__smalti_builtin__}>"


def builtins(prefix: str, names: str) -> dict[str, Builtin]:
    """One stand-in for each word of `names`, for a module to add to its globals."""
    return {name: Builtin(prefix + name) for name in names.split()}
