"""DeepGEMM's calls, as calls of the one GEMM."""

import operator
from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from .._native import GemmCall
from . import _settings

Scaled = tuple[Tensor, Tensor]
Recipe = Sequence[int] | None


def _scale_rows(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> int:
    """The rows of b that share a scale."""
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return 128
        if tuple(recipe) not in ((1, 128, 128), (1, 1, 128)):
            raise ValueError(f"recipe must be (1, 128, 128) or (1, 1, 128), not {recipe}")
        return recipe[1]
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError("give either recipe, or both recipe_a and recipe_b")
    if tuple(recipe_a) != (1, 128):
        raise ValueError(f"recipe_a must be (1, 128), not {recipe_a}")
    if tuple(recipe_b) not in ((128, 128), (1, 128)):
        raise ValueError(f"recipe_b must be (128, 128) or (1, 128), not {recipe_b}")
    return recipe_b[0]


def _expected(expected_m: int) -> int:
    if not isinstance(expected_m, int):
        raise TypeError(f"expected_m must be an int, not {type(expected_m).__name__}")
    if not 0 <= expected_m < 2**63:
        raise ValueError(f"expected_m must be a number of rows, not {expected_m}")
    return expected_m


def _refuse_psum(use_psum_layout: bool) -> None:
    if use_psum_layout:
        raise ValueError("use_psum_layout must be False: a layout of prefix sums is not supported")


def _t(x: Tensor) -> Tensor:
    """Anything that cannot be transposed is left for the GEMM to refuse by name."""
    return x.mT if isinstance(x, Tensor) and x.dim() >= 2 else x


def _both_t(x: Scaled) -> Scaled:
    return (_t(x[0]), _t(x[1])) if isinstance(x, tuple | list) and len(x) == 2 else x


def fp8_gemm_nt(
    a: Scaled, b: Scaled, d: Tensor, c: Tensor | None = None, recipe: Recipe = None, recipe_a: Recipe = None,
    recipe_b: Recipe = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False,
) -> None:  # fmt: skip
    """`d[m, n] = a[m, k] @ b[n, k].T + c`."""
    GemmCall((a, b, d, c), None, _scale_rows(recipe, recipe_a, recipe_b), compiled_dims, _settings.current).launch()


def fp8_gemm_nn(
    a: Scaled, b: Scaled, d: Tensor, c: Tensor | None = None, recipe: Recipe = None, recipe_a: Recipe = None,
    recipe_b: Recipe = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False,
) -> None:  # fmt: skip
    """`d[m, n] = a[m, k] @ b[k, n] + c`."""
    fp8_gemm_nt(a, _both_t(b), d, c, recipe, recipe_a, recipe_b, compiled_dims)


def fp8_gemm_tn(
    a: Scaled, b: Scaled, d: Tensor, c: Tensor | None = None, recipe: Recipe = None, recipe_a: Recipe = None,
    recipe_b: Recipe = None, compiled_dims: str = "mn", disable_ue8m0_cast: bool = False,
) -> None:  # fmt: skip
    """`d[m, n] = a[k, m].T @ b[k, n] + c`."""
    fp8_gemm_nt(_both_t(a), _both_t(b), d, c, recipe, recipe_a, recipe_b, compiled_dims)


def fp8_gemm_tt(
    a: Scaled, b: Scaled, d: Tensor, c: Tensor | None = None, recipe: Recipe = None, recipe_a: Recipe = None,
    recipe_b: Recipe = None, compiled_dims: str = "mn", disable_ue8m0_cast: bool = False,
) -> None:  # fmt: skip
    """`d[m, n] = a[k, m].T @ b[n, k].T + c`."""
    fp8_gemm_nt(_both_t(a), b, d, c, recipe, recipe_a, recipe_b, compiled_dims)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Scaled, b: Scaled, d: Tensor, grouped_layout: Tensor, recipe: Recipe = None, recipe_a: Recipe = None,
    recipe_b: Recipe = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False, use_psum_layout: bool = False,
    ensure_zero_padding: bool = True, expected_m_for_psum_layout: int | None = None,
) -> None:  # fmt: skip
    """`d[i] = a[i] @ b[grouped_layout[i]].T`. The padding after a group is marked -1, and left as it is."""
    _refuse_psum(use_psum_layout)
    rows = _scale_rows(recipe, recipe_a, recipe_b)
    GemmCall((a, b, d, None, grouped_layout), None, rows, compiled_dims, _settings.current).launch()


def m_grouped_fp8_gemm_nn_contiguous(
    a: Scaled, b: Scaled, d: Tensor, grouped_layout: Tensor, recipe: Recipe = None, recipe_a: Recipe = None,
    recipe_b: Recipe = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False, use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:  # fmt: skip
    """`d[i] = a[i] @ b[grouped_layout[i]]`."""
    m_grouped_fp8_gemm_nt_contiguous(
        a, _both_t(b), d, grouped_layout, recipe, recipe_a, recipe_b, compiled_dims, use_psum_layout=use_psum_layout
    )


def m_grouped_fp8_gemm_nt_masked(
    a: Scaled, b: Scaled, d: Tensor, masked_m: Tensor, expected_m: int, recipe: Recipe = None, recipe_a: Recipe = None,
    recipe_b: Recipe = None, compiled_dims: str = "nk", disable_ue8m0_cast: bool = False,
) -> None:  # fmt: skip
    """`d[g, :masked_m[g]] = a[g, :masked_m[g]] @ b[g].T`. `expected_m`, a guess at the mean count, picks the tiles."""
    rows = _scale_rows(recipe, recipe_a, recipe_b)
    GemmCall((a, b, d, None, masked_m), _expected(expected_m), rows, compiled_dims, _settings.current).launch()


def gemm_fp8_fp8_bf16_nt(lhs: Scaled, rhs: Scaled, out: Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(lhs: Scaled, rhs: Scaled, out: Tensor, m_indices: Tensor) -> None:
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Scaled, rhs: Scaled, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Scaled, rhs: Scaled, out: Tensor) -> None:
    """`out += lhs @ rhs.T`, with scales for each row of both."""
    fp8_gemm_nt(lhs, rhs, out, out, (1, 1, 128), compiled_dims="mn")


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """`d[m, n] = a[m, k] @ b[n, k].T + c`."""
    GemmCall((a, b, d, c), None, None, compiled_dims, _settings.current).launch()


def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    bf16_gemm_nt(a, _t(b), d, c, compiled_dims)


def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    bf16_gemm_nt(_t(a), _t(b), d, c, compiled_dims)


def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    bf16_gemm_nt(_t(a), b, d, c, compiled_dims)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor, b: Tensor, d: Tensor, grouped_layout: Tensor, compiled_dims: str = "nk", use_psum_layout: bool = False,
    ensure_zero_padding: bool = True, expected_m_for_psum_layout: int | None = None,
) -> None:  # fmt: skip
    _refuse_psum(use_psum_layout)
    GemmCall((a, b, d, None, grouped_layout), None, None, compiled_dims, _settings.current).launch()


def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor, b: Tensor, d: Tensor, grouped_layout: Tensor, compiled_dims: str = "nk", use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:  # fmt: skip
    m_grouped_bf16_gemm_nt_contiguous(a, _t(b), d, grouped_layout, compiled_dims, use_psum_layout)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    GemmCall((a, b, d, None, masked_m), _expected(expected_m), None, compiled_dims, _settings.current).launch()


def _expect_shape(name: str, x: Tensor, *shape: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(x.shape)}")


def _k_groups(d: Tensor, c: Tensor | None, ks_cpu: Sequence[int], multiple: int) -> list[slice]:
    """The part of K that each group sums over."""
    if not isinstance(d, Tensor) or d.dim() != 3:
        raise ValueError(f"d must have the shape [groups, m, n], not {getattr(d, 'shape', type(d).__name__)}")
    if c is not None:
        _expect_shape("c", c, *d.shape)
    if ks_cpu is None or len(ks_cpu) != len(d) or any(operator.index(k) < 0 or k % multiple for k in ks_cpu):
        raise ValueError(f"ks_cpu must be {len(d)} lengths that are multiples of {multiple}, not {ks_cpu}")
    return [slice(end - k, end) for k, end in zip(ks_cpu, accumulate(ks_cpu), strict=True)]


def _split(name: str, x: Scaled, rows: int, parts: list[slice], is_packed: bool) -> list[Scaled]:
    """Each group's `[rows, k]` values and `[rows, k / 128]` scales."""
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise TypeError(f"{name} must be a pair of values and scales, not this {type(x).__name__}")
    (values, scales), total = x, parts[-1].stop if parts else 0
    if is_packed:
        if isinstance(values, Tensor) and values.is_contiguous():
            values = values.view(-1)
        _expect_shape(name, values, rows * total)
        matrices = [values[rows * k.start : rows * k.stop].view(rows, k.stop - k.start) for k in parts]
    else:
        _expect_shape(name, values, total, rows)
        matrices, scales = [values[k].mT for k in parts], _t(scales)
    _expect_shape(f"the scales of {name}{'' if is_packed else ', transposed,'}", scales, rows, total // 128)
    return [(matrix, scales[:, k.start // 128 : k.stop // 128]) for matrix, k in zip(matrices, parts, strict=True)]


def _k_grouped_fp8(
    a: Scaled, b: Scaled, d: Tensor, ks_cpu: Sequence[int], c: Tensor | None, recipe: Recipe, compiled_dims: str,
    is_packed: bool,
) -> None:  # fmt: skip
    if _scale_rows(recipe, None, None) != 1:
        raise ValueError(f"recipe must be (1, 1, 128), not {recipe}")
    parts = _k_groups(d, c, ks_cpu, 128)
    pairs = zip(_split("a", a, d.shape[1], parts, is_packed), _split("b", b, d.shape[2], parts, is_packed), strict=True)
    for group, (lhs, rhs) in enumerate(pairs):
        fp8_gemm_nt(lhs, rhs, d[group], None if c is None else c[group], recipe, compiled_dims=compiled_dims)


def k_grouped_fp8_gemm_nt_contiguous(
    a: Scaled, b: Scaled, d: Tensor, ks_cpu: Sequence[int], grouped_layout: Tensor, c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128), compiled_dims: str = "mn", use_psum_layout: bool = False,
) -> None:  # fmt: skip
    """`d[g] = a_g @ b_g.T + c[g]`. The values are flat: each group's `[m, k]` or `[n, k]` matrix after the last."""
    _refuse_psum(use_psum_layout)
    _k_grouped_fp8(a, b, d, ks_cpu, c, recipe, compiled_dims, is_packed=True)


def k_grouped_fp8_gemm_tn_contiguous(
    a: Scaled, b: Scaled, d: Tensor, ks_cpu: Sequence[int], grouped_layout: Tensor, c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128), compiled_dims: str = "mn", use_psum_layout: bool = False,
) -> None:  # fmt: skip
    """`d[g] = a_g.T @ b_g + c[g]`, where each group has the next `ks_cpu[g]` rows of a and b."""
    _refuse_psum(use_psum_layout)
    _k_grouped_fp8(a, b, d, ks_cpu, c, recipe, compiled_dims, is_packed=False)


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor, b: Tensor, d: Tensor, ks_cpu: Sequence[int], grouped_layout: Tensor, c: Tensor | None = None,
    compiled_dims: str = "mn", use_psum_layout: bool = False,
) -> None:  # fmt: skip
    """`d[g] = a_g.T @ b_g + c[g]`, where each group has the next `ks_cpu[g]` rows of a and b."""
    _refuse_psum(use_psum_layout)
    parts = _k_groups(d, c, ks_cpu, 1)
    _expect_shape("a", a, sum(ks_cpu), d.shape[1])
    _expect_shape("b", b, sum(ks_cpu), d.shape[2])
    for group, k in enumerate(parts):
        bf16_gemm_tn(a[k], b[k], d[group], None if c is None else c[group], compiled_dims)
