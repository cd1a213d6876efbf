"""Copies between any two layouts and types."""

from common import block, part, put_block

import smalti
import smalti.language as tl


@smalti.jit
def copy(source, to, M, N, BM: tl.constexpr, BN: tl.constexpr):
    across = tl.cdiv(N, BN)
    m, n = tl.program_id(0) // across * BM + tl.arange(0, BM), tl.program_id(0) % across * BN + tl.arange(0, BN)
    batch = tl.program_id(2), tl.program_id(1)
    put_block(part(to, *batch), m, n, M, N, block(part(source, *batch), m, n, M, N))
