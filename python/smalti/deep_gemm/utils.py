"""Quantisation, and the layout of scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import quantize


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise ValueError(f"element_size must divide 16, not be {element_size}")
    return align(x, 16 // element_size)


def _expect_matrices(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dim() not in (2, 3):
        raise ValueError(f"{name} must have the shape [m, n] or [groups, m, n], not {list(x.shape)}")


def _column_strides(shape: Sequence[int]) -> tuple[int, ...]:
    pitch = align(shape[-2], 4)
    return (pitch * shape[-1], 1, pitch)[-len(shape) :]


def get_mn_major_tma_aligned_tensor(x: Tensor) -> Tensor:
    """The scales `x`, with contiguous columns that start on multiples of 16 bytes. It copies only if it must."""
    _expect_matrices("x", x)
    if x.dtype != torch.float32:
        raise TypeError(f"x must be float32, not {x.dtype}")
    strides = _column_strides(x.shape)
    if x.stride() == strides and x.data_ptr() % 16 == 0:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def transform_sf_into_required_layout(
    sf: Tensor, mn: int, k: int, recipe: Sequence[int], num_groups: int | None = None, is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> Tensor:  # fmt: skip
    """The scales of an `[mn, k]` operand as a GEMM reads them fastest. A recipe of three sizes needs `is_sfa`."""
    _expect_matrices("sf", sf)
    if len(recipe) == 3 and is_sfa is None:
        raise ValueError(f"is_sfa must say which operand of the recipe {recipe} is meant")
    block = (recipe[0 if is_sfa else 1], recipe[2]) if len(recipe) == 3 else tuple(recipe)
    if block not in ((1, 128), (128, 128)):
        raise ValueError(f"recipe must give blocks of 1x128 or 128x128, not {recipe}")
    shape = [*([] if num_groups is None else [num_groups]), ceil_div(mn, block[0]), ceil_div(k, 128)]
    if list(sf.shape) != shape:
        raise ValueError(f"sf must have the shape {shape}, not {list(sf.shape)}")
    return get_mn_major_tma_aligned_tensor(sf) if block[0] == 1 else sf


def _cast(
    x: Tensor, use_ue8m0: bool, gran_k: int, per_block: bool = False, swiglu: bool = False, counts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    _expect_matrices("x", x)
    if gran_k != 128:
        raise ValueError(f"gran_k must be 128, not {gran_k}")
    *groups, m, n = x.shape
    n //= 2 if swiglu else 1
    values = x.new_empty((*groups, m, n), dtype=torch.float8_e4m3fn)
    if per_block:
        scales = x.new_empty((*groups, ceil_div(m, 128), ceil_div(n, 128)), dtype=torch.float32)
    else:
        shape = (*groups, m, ceil_div(n, 128))
        scales = x.new_empty_strided(shape, _column_strides(shape), dtype=torch.float32)
    quantize(x, values, scales, counts, (per_block, swiglu, bool(use_ue8m0)))
    return values, scales


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, *, masked_m: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """E4M3 values, and a scale for each 1x128. Rows past a group's `masked_m` are neither read nor written."""
    return _cast(x, use_ue8m0, gran_k, counts=masked_m)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """E4M3 values, and a scale for each 128x128."""
    return _cast(x, use_ue8m0, gran_k, per_block=True)


def swiglu_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, *, masked_m: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`per_token_cast_to_fp8(silu(gate) * up)` in one kernel, where `gate, up = x.chunk(2, -1)`."""
    return _cast(x, use_ue8m0, 128, swiglu=True, counts=masked_m)


def calc_diff(x: Tensor, y: Tensor) -> float:
    """`|x - y|^2 / (|x|^2 + |y|^2)`: 0 for equal tensors."""
    x, y = x.double(), y.double()
    total = float(x.square().sum() + y.square().sum())
    return float((x - y).square().sum()) / total if total else 0.0
