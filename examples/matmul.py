"""A matrix product, on the GPU if there is one and otherwise on the CPU. It needs NumPy alone."""

import time

import numpy as np

import smalti
import smalti.language as tl


@smalti.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        lhs = tl.load(a + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        rhs = tl.load(b + k[:, None] * N + n, mask=(k[:, None] < K) & (n < N), other=0.0)
        acc = tl.dot(lhs, rhs, acc)
    tl.store(c + m * N + n, acc, mask=(m < M) & (n < N))


def main():
    device = smalti.to_device([0.0]).device
    if device.startswith("cuda"):
        size, dtype, tolerance, config = 4096, np.float16, 1e-3, dict(BM=128, BN=256, BK=64, num_warps=8, num_stages=4)
    elif device == "cpu":
        size, dtype, tolerance, config = 1024, np.float32, 1e-5, dict(BM=128, BN=128, BK=64)
    else:
        size, dtype, tolerance, config = 256, np.float16, 1e-3, dict(BM=128, BN=128, BK=64)

    x, y = np.random.default_rng(0).standard_normal((2, size, size), np.float32).astype(dtype)
    a, b, c = smalti.to_device(x), smalti.to_device(y), smalti.to_device(np.zeros_like(x))
    grid = (smalti.cdiv(size, config["BM"]), smalti.cdiv(size, config["BN"]))

    def seconds_each(launches):
        began = time.perf_counter()
        for _ in range(launches):
            matmul[grid](a, b, c, size, size, size, **config)
        c.synchronize()
        return (time.perf_counter() - began) / launches

    first = seconds_each(1)
    launches = 1 + int(0.02 / seconds_each(1))
    best = min(seconds_each(launches) for _ in range(5))
    want = x.astype(np.float32) @ y.astype(np.float32)
    error = np.linalg.norm(c.numpy() - want) / np.linalg.norm(want)

    print(f"{size} x {size} x {size} in {np.dtype(dtype)} on {device}")
    print(f"first launch, compiling included: {first * 1e3:.0f} ms")
    print(f"speed: {best * 1e3:.3f} ms, {2 * size**3 / best / 1e9:,.1f} GFLOP/s")
    print(f"relative error against NumPy: {error:.1e}")
    if not error < tolerance:
        raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
