"""The functions that Triton keeps in `language.standard`."""

from ._builtin import builtins

globals().update(
    builtins(
        "",
        """
        argmax argmin bitonic_merge cdiv cumprod cumsum flip interleave max min ravel reduce_or sigmoid softmax
        sort sum swizzle2d topk xor_sum zeros zeros_like _argmax_combine_tie_break_left _argmin_combine_tie_break_left
        _elementwise_max _elementwise_min _or_combine _prod_combine _sum_combine _xor_combine
        """,
    )
)


def _log2(i: int) -> int:
    return int(i).bit_length() - 1 if i > 0 else 0
