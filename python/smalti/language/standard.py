"""The functions that Triton keeps in `language.standard`."""

from ._builtin import builtins

globals().update(
    builtins(
        "",
        """
        argmax argmin bitonic_merge cdiv cumprod cumsum flip interleave max min ravel reduce_or sigmoid softmax
        sort sum swizzle2d topk xor_sum zeros zeros_like
        """,
    )
)


def _log2(i: int) -> int:
    return int(i).bit_length() - 1 if i > 0 else 0
