"""Kernels that use what the benchmarks' kernels do not."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

SCALE = tl.constexpr(0.5)


@triton.jit
def recur(a, b, c, d):
    return a * c, tl.where(c > 0, b * c, b) + d


@triton.jit
def shapes(x, out, n, M: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + at, mask=at < n, other=-1.0)
    even, odd = tl.split(tile.reshape(M, N // 2, 2))
    tile = tl.join(odd, even).permute(0, 2, 1).reshape(M, N)
    gain, total = tl.associative_scan((tile, tl.flip(tile, 1)), 1, recur, reverse=True)
    best, where = tl.max(total, axis=1, return_indices=True)
    picked = tl.gather(tl.sort(gain, descending=True), tl.broadcast_to(where[:, None], (M, N)), 1)
    tl.store(out + at, (picked + best[:, None] + tl.cumsum(tile, 0)).to(out.dtype.element_ty))
    tl.atomic_add(out + tl.arange(0, 8), tl.histogram(where, 8).to(tl.float16), sem="relaxed")


@triton.jit
def control(x, lock, n, step, MODE: tl.constexpr, BLOCK: tl.constexpr):
    pid = tl.program_id(0)
    if pid >= n and step != 0:
        return
    offsets = pid * BLOCK + tl.arange(0, BLOCK)
    total, count = tl.zeros((BLOCK,), tl.float32), 0
    for row in range(n, -1, -step):
        if row % 3 == 0 or not (count < 4):
            total += tl.load(x + offsets, offsets < n).to(tl.float32)
            offsets += step
        elif MODE == "sum":
            count += row >> 1
    while tl.atomic_cas(lock, 0, 1) == 1:
        count ^= 1
    parts = [total * k if k else -total for k in (0, 1, 2)]
    for k in tl.static_range(len(parts)):
        tl.static_assert(BLOCK % 2 == 0, f"odd block {BLOCK}")
        tl.store(x + offsets + k, min(parts[k], SCALE) + count)
    tl.atomic_xchg(lock, 0)


@triton.jit
def windows(a, b, out, m, n):
    left = tl.make_block_ptr(a, (m, n), (n, 1), (0, 0), (32, 32), (1, 0))
    right = tl.make_tensor_descriptor(b, [m, n], [n, 1], [32, 32])
    acc = tl.full((32, 32), 1, tl.float32)
    for k in tl.range(0, n, 32, num_stages=2):
        acc = tl.dot(tl.load(left, boundary_check=(0, 1)), right.load([k, 0]).T, acc)
        left = tl.advance(left, (0, 32))
    tl.store(out + tl.arange(0, 32), tl.sum(tl.softmax(acc, 1), axis=0), cache_modifier=".cg")


@triton.jit
def maths(x, bits, seed):
    i = tl.arange(0, 64)
    value, word = tl.load(x + i), tl.load(bits + i)
    value = libdevice.pow(tl.abs(value), 1.5) + libdevice.tanh(value) * tl.rand(seed, i) / tl.sqrt(value)
    value = libdevice.add_rz(value, libdevice.int2float_ru(libdevice.popc(word)))
    halves = tl.inline_asm_elementwise(
        """{
        .reg .pred p; .reg .b16 h<2>; .reg .b32 t;
        setp.gt.ftz.f32 p, $1, 0f3F800000;
        @p cvt.rn.satfinite.e4m3x2.f32 h0, $1, $2;
        @!p cvt.rzi.s16.f32 h1, $2;
        mov.b32 t, {h0, h1};
        bfe.s32 t, t, 3, 20;
        fma.rn.relu.f16x2 $0, t, t, t;
        }""",
        "=r,f,f",
        [value],
        tl.float16,
        True,
        2,
    )
    tl.store(bits + i, halves.to(tl.float8e4nv).to(tl.uint8, bitcast=True) << 2 | ~word)
