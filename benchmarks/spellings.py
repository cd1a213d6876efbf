"""One matrix product, c = a @ b, as different people write it. Each launcher takes what `plain.matmul` does."""

import triton
import triton.language as tl


@triton.jit
def advancing_kernel(
    a, b, c, M, N, K, a_row, a_col, b_row, b_col, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """Pointers advance in the loop, rows and columns wrap in place of a mask, and K's mask counts down."""
    band = 8 * tl.cdiv(N, BN)
    top = tl.program_id(0) // band * 8
    height = min(tl.cdiv(M, BM) - top, 8)
    rows = (top + tl.program_id(0) % band % height) * BM + tl.arange(0, BM)
    columns = tl.program_id(0) % band // height * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    left = a + ((rows % M)[:, None] * a_row + depth[None, :] * a_col)
    right = b + (depth[:, None] * b_row + (columns % N)[None, :] * b_col)
    total = tl.zeros((BM, BN), dtype=tl.float32)
    for step in range(0, tl.cdiv(K, BK)):
        x = tl.load(left, mask=depth[None, :] < K - step * BK, other=0.0)
        y = tl.load(right, mask=depth[:, None] < K - step * BK, other=0.0)
        total += tl.dot(x, y)
        left += BK * a_col
        right += BK * b_row
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + N * rows[:, None] + columns[None, :], total.to(c.dtype.element_ty), mask=inside)


@triton.jit
def transposing_kernel(
    a, b, c, M, N, K, a_row, a_col, b_row, b_col, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """A grid of two axes, and b loaded as [BN, BK] and transposed."""
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = (start + tl.arange(0, BK))[None, :]
        x = tl.load(a + m[:, None] * a_row + k * a_col, mask=(M > m[:, None]) & (k < K))
        y = tl.load(b + n[:, None] * b_col + k * b_row, mask=(n[:, None] <= N - 1) & (k < K))
        total = tl.dot(x, tl.trans(y), total)
    tl.store(c + m[:, None] * N + n, total, mask=(m[:, None] < M) & (n < N))


@triton.jit
def block_pointer_kernel(
    a, b, c, M, N, K, a_row, a_col, b_row, b_col, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    top, left = tl.program_id(0) * BM, tl.program_id(1) * BN
    x = tl.make_block_ptr(a, (M, K), (a_row, a_col), (top, 0), (BM, BK), (1, 0))
    y = tl.make_block_ptr(b, (K, N), (b_row, b_col), (0, left), (BK, BN), (1, 0))
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        total += tl.dot(tl.load(x, boundary_check=(0, 1)), tl.load(y, boundary_check=(0, 1)))
        x, y = tl.advance(x, (0, BK)), tl.advance(y, (BK, 0))
    out = tl.make_block_ptr(c, (M, N), (N, 1), (top, left), (BM, BN), (1, 0))
    tl.store(out, total.to(c.dtype.element_ty), boundary_check=(0, 1))


@triton.jit
def descriptor_kernel(
    a, b, c, M, N, K, a_row, a_col, b_row, b_col, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """Descriptors, in a kernel that is persistent already. a is row-major and b column-major."""
    x = tl.make_tensor_descriptor(a, [M, K], [a_row, 1], [BM, BK])
    y = tl.make_tensor_descriptor(b, [N, K], [b_col, 1], [BN, BK])
    out = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BM, BN])
    down = tl.cdiv(M, BM)
    for tile in range(tl.program_id(0), down * tl.cdiv(N, BN), tl.num_programs(0)):
        top, left = tile % down * BM, tile // down * BN
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            total = tl.dot(x.load([top, step * BK]), y.load([left, step * BK]).T, total)
        out.store([top, left], total.to(c.dtype.element_ty))


def launcher(kernel, grid):
    def launch(a, b, c, BM=128, BN=128, BK=64, **options):
        (M, K), N = a.shape, b.shape[1]
        programs = grid(triton.cdiv(M, BM), triton.cdiv(N, BN))
        return kernel[programs](a, b, c, M, N, K, *a.stride(), *b.stride(), BM=BM, BN=BN, BK=BK, **options)

    return launch


advancing = launcher(advancing_kernel, lambda down, across: (down * across,))
transposing = launcher(transposing_kernel, lambda down, across: (down, across))
block_pointer = launcher(block_pointer_kernel, lambda down, across: (down, across))
descriptor = launcher(descriptor_kernel, lambda down, across: (min(132, max(1, down * across // 2)),))
