"""Importing this module makes `import triton` mean smalti, for the rest of the process."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

import smalti

# The release whose language and semantics smalti follows. Some libraries refuse a release for bugs that smalti lacks.
_TRITON_VERSION = os.environ.get("SMALTI_TRITON_VERSION") or "3.6.0"


class _Aliases:
    """Finds and loads `triton.x` as the very module `smalti.x`, so that each class exists once."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "triton":
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name.startswith("triton.") and importlib.util.find_spec(_our_name(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ != "triton":
            sys.modules[module.__name__] = importlib.import_module(_our_name(module.__name__))
            return
        # The package alone is a module of its own, because libraries read its version. Some reload it too.
        vars(module).update({name: getattr(smalti, name) for name in smalti.__all__})
        vars(module).update(__version__=_TRITON_VERSION, __file__=__file__, __getattr__=_attribute)


def _our_name(name: str) -> str:
    return "smalti" + name.removeprefix("triton")


def _attribute(name: str) -> object:
    try:
        return getattr(smalti, name)
    except AttributeError:
        raise AttributeError(f"triton.{name} is not supported: in this process `triton` means smalti") from None


def _install() -> None:
    if "triton" in sys.modules:
        raise ImportError(
            "Triton is already imported. Import smalti.as_triton before anything that imports triton "
            "(torch._dynamo does), or start the program with `smalti run`."
        )
    aliases = _Aliases()
    triton = importlib.util.module_from_spec(ModuleSpec("triton", aliases, is_package=True))  # type: ignore[arg-type]
    aliases.exec_module(triton)
    sys.modules["triton"] = triton
    # Importing a module binds it in its package, which would hide the object `runtime.driver`.
    sys.modules["triton.runtime.driver"] = sys.modules["smalti.runtime.driver"]
    sys.meta_path.insert(0, aliases)
    # Inductor's workers and those of `multiprocessing` start afresh with this search path, and must not find Triton.
    if (ours := os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")) not in sys.path:
        sys.path.insert(0, ours)
    # When Inductor copies a kernel, it imports the names that this uses only if they say that they are Triton's.
    smalti.cdiv.__module__ = smalti.next_power_of_2.__module__ = "triton"


_install()
