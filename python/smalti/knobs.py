"""Triton's settings, in its groups. Most follow an environment variable, which assigning to them sets too."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from . import _native

_Group = TypeVar("_Group", bound="base_knobs")

#: Assign it to a knob to make that follow its variable again.
env = object()
#: Whether assigning to a knob sets its variable. The compiler itself reads the variables.
propagate_env = True


def _truth(text: str) -> bool:
    return text.lower() in ("1", "true", "on", "yes", "y")


def _set_variable(name: str, text: str | None) -> None:
    if text is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = text


class Knob:
    """The value assigned, else that of the variable `key`, else a default, which a function may give."""

    def __init__(self, key: str, default: object = None, read: Callable[[str], object] = str) -> None:
        self.key, self.default, self.read = key, default, read

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, group: object, owner: type | None = None) -> Any:
        if group is None:
            return self
        if self.name in vars(group):
            return vars(group)[self.name]
        if text := os.environ.get(self.key):
            return self.read(text)
        return self.default() if callable(self.default) else self.default

    def __set__(self, group: object, value: object) -> None:
        if value is env:
            self.__delete__(group)
            return
        vars(group)[self.name] = value
        if propagate_env and isinstance(value, int | str | None):
            _set_variable(self.key, None if value is None else str(int(value) if isinstance(value, bool) else value))

    def __delete__(self, group: object) -> None:
        vars(group).pop(self.name, None)


def _flag(key: str, default: bool = False) -> Knob:
    return Knob(key, default, _truth)


class base_knobs:
    """A group of settings."""

    @property
    def knob_descriptors(self) -> dict[str, Knob]:
        return {name: knob for name, knob in vars(type(self)).items() if isinstance(knob, Knob)}

    @property
    def knobs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.knob_descriptors}

    def copy(self: _Group) -> _Group:
        twin = type(self)()
        vars(twin).update(vars(self))
        return twin

    def reset(self: _Group) -> _Group:
        for name in self.knob_descriptors:
            delattr(self, name)
        return self

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Puts the group's settings and variables back at the end."""
        assigned = dict(vars(self))
        variables = {knob.key: os.environ.get(knob.key) for knob in self.knob_descriptors.values()}
        try:
            yield
        finally:
            for name in vars(self).keys() - assigned.keys():
                delattr(self, name)
            for name, value in assigned.items():
                setattr(self, name, value)
            for name, text in variables.items():
                _set_variable(name, text)


class HookChain:
    """Functions to call in turn. It is false while there are none, so that launchers can leave it out."""

    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[Callable[..., object]] = []
        self.reversed = reversed

    def add(self, func: Callable[..., object]) -> None:
        if func not in self.calls:
            self.calls.append(func)
        _native.set_watched(True)

    def remove(self, func: Callable[..., object]) -> None:
        self.calls = [call for call in self.calls if call != func]

    def __bool__(self) -> bool:
        return bool(self.calls)

    def __call__(self, *args: object, **kwargs: object) -> None:
        for call in self.calls[:: -1 if self.reversed else 1]:
            call(*args, **kwargs)


class runtime_knobs(base_knobs):
    """Launches do not read these unless one has been set, so any assignment has to tell the native side."""

    interpret = _flag("TRITON_INTERPRET")
    override_arch = Knob("TRITON_OVERRIDE_ARCH")
    debug = False
    launch_enter_hook: Any = HookChain()
    launch_exit_hook: Any = HookChain(reversed=True)
    kernel_load_start_hook: Any = HookChain()
    kernel_load_end_hook: Any = HookChain(reversed=True)
    jit_cache_hook: Any = None
    jit_post_compile_hook: Any = None
    add_stages_inspection_hook: Any = None

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _native.set_watched(True)


class language_knobs(base_knobs):
    fp32_default = Knob("TRITON_F32_DEFAULT")
    default_fp_fusion = _flag("TRITON_DEFAULT_FP_FUSION", True)


class autotuning_knobs(base_knobs):
    cache = _flag("TRITON_CACHE_AUTOTUNING", True)
    print = _flag("TRITON_PRINT_AUTOTUNING")


def _imported(path: str) -> object:
    import pkgutil

    return pkgutil.resolve_name(path)


class cache_knobs(base_knobs):
    """Where `runtime.cache` keeps the files of libraries. smalti's own are in `SMALTI_CACHE_DIR`."""

    home_dir = Knob("TRITON_HOME", lambda: os.path.expanduser("~"))
    dir = Knob("TRITON_CACHE_DIR", lambda: cache.get_triton_dir("cache"))
    dump_dir = Knob("TRITON_DUMP_DIR", lambda: cache.get_triton_dir("dump"))
    override_dir = Knob("TRITON_OVERRIDE_DIR", lambda: cache.get_triton_dir("override"))
    manager_class = Knob("TRITON_CACHE_MANAGER", read=_imported)

    def get_triton_dir(self, dirname: str) -> str:
        return os.path.join(self.home_dir, ".triton", dirname)


# The groups from here on steer parts of Triton that smalti does not have. They can be read and set, to no effect.


class compilation_knobs(base_knobs):
    always_compile = _flag("TRITON_ALWAYS_COMPILE")
    allow_non_constexpr_globals = _flag("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS")
    disable_line_info = _flag("TRITON_DISABLE_LINE_INFO")
    dump_ir = _flag("TRITON_KERNEL_DUMP")
    front_end_debugging = _flag("TRITON_FRONT_END_DEBUGGING")
    override = _flag("TRITON_KERNEL_OVERRIDE")
    store_binary_only = _flag("TRITON_STORE_BINARY_ONLY")
    instrumentation_mode = ""
    listener: Any = None


class build_knobs(base_knobs):
    cc = Knob("CC")
    impl: Any = None


class NvidiaTool:
    """The driver does the work of ptxas, so libraries that ask for its version get the driver's."""

    path = ""

    @property
    def version(self) -> str:
        number = _native.gpu_properties(0)["driver_version"] if _native.gpu_count() else 12000
        return f"{number // 1000}.{number % 1000 // 10}"


class nvidia_knobs(base_knobs):
    ptxas = NvidiaTool()
    ptxas_options = Knob("PTXAS_OPTIONS")
    disable_ptxas_opt = _flag("DISABLE_PTXAS_OPT")
    libdevice_path = Knob("TRITON_LIBDEVICE_PATH")
    libcuda_path = Knob("TRITON_LIBCUDA_PATH")


class amd_knobs(base_knobs):
    use_buffer_ops = _flag("AMDGCN_USE_BUFFER_OPS", True)


class proton_knobs(base_knobs):
    disable = _flag("TRITON_PROTON_DISABLE")


amd = amd_knobs()
autotuning = autotuning_knobs()
build = build_knobs()
cache: cache_knobs = cache_knobs()
compilation = compilation_knobs()
language = language_knobs()
nvidia = nvidia_knobs()
proton = proton_knobs()
runtime = runtime_knobs()


def refresh_knobs() -> None:
    """Reads `TRITON_DEBUG` again. Launches do not, as that would slow them."""
    debug = _truth(os.environ.get("TRITON_DEBUG", ""))
    if debug != runtime.debug:
        runtime.debug = debug


refresh_knobs()
