"""Targets and options, as Triton describes them. PyTorch tells Triton's releases apart by what this module lacks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from .. import _native, knobs


@dataclass(frozen=True)
class GPUTarget:
    """`backend` is "cuda", with an `arch` such as 90, "hip", with one such as "gfx942", or "cpu"."""

    backend: str
    arch: int | str
    warp_size: int


@dataclass(frozen=True)
class Options:
    """The launch options, with their defaults."""

    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    split_k_ctas: int = 1
    warp_size: int = 32
    maxnreg: int | None = None
    debug: bool = False
    enable_fp_fusion: bool = field(default_factory=lambda: knobs.language.default_fp_fusion)
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    default_dot_input_precision: str = "tf32"
    max_num_imprecise_acc_default: int | None = None
    enable_reflect_ftz: bool = True
    sanitize_overflow: bool = True
    ptx_version: int | None = None
    ptx_options: str | None = None
    extern_libs: Any = None
    ir_override: str | None = None


class BaseBackend:
    name: ClassVar[str]

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    @classmethod
    def supports_target(cls, target: GPUTarget) -> bool:
        return target.backend == cls.name

    def hash(self) -> str:
        return f"smalti-{_native.__version__}-{self.target.backend}-{self.target.arch}"

    def parse_options(self, options: Mapping[str, Any]) -> Options:
        """Takes the entries that are options and are not None."""
        return Options(**{it.name: options[it.name] for it in fields(Options) if options.get(it.name) is not None})

    def load_dialects(self, context: object) -> None:
        """PyTorch calls this and the next before `ASTSource.make_ir`, which needs nothing of them."""

    def get_codegen_implementation(self) -> None:
        return None

    @staticmethod
    def parse_attr(desc: str) -> list[list[object]]:
        return [["tt.divisibility", 16]] if "D" in desc else []


class CUDABackend(BaseBackend):
    name = "cuda"


class HIPBackend(BaseBackend):
    name = "hip"


class CPUBackend(BaseBackend):
    name = "cpu"
