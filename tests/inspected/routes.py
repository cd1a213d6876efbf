"""One launch by each way that there is to start a kernel, but for torch.compile. The script checks its own results."""

import sys

import torch
import triton
import triton.language as tl

import smalti.deep_gemm
import smalti.ops

assert sys.argv[1:] == ["--html", "its own"]


TIMES = [3.0, 1.0, 2.0]


def second_is_fastest(launch, quantiles):
    launch()
    return TIMES.pop()


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 256, 128)], ["n"], do_bench=second_is_fastest)
@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


x = torch.ones(1024)
double[lambda meta: (1024 // meta["BLOCK"],)](x, 1024)
assert (x == 2).all()

a, b = torch.randn(128, 256), torch.randn(128, 256)
torch.testing.assert_close(smalti.ops.softmax(a), a.softmax(-1))
a, b, out = a.bfloat16(), b.bfloat16(), torch.empty(128, 128, dtype=torch.bfloat16)
smalti.deep_gemm.bf16_gemm_nt(a, b, out)
torch.testing.assert_close(out, (a.float() @ b.float().T).bfloat16())
