import triton
import triton.language as tl
from triton.language import constexpr as Fixed


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr = 128):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@triton.jit(do_not_specialize=["plain"])
def kinds(out, inferred, plain, wide: tl.int64, double: tl.float64, pair, absent, MODE: Fixed, TYPE: tl.constexpr):
    tl.store(out + 0, inferred * 2**30)
    tl.store(out + 1, isinstance(plain, tl.tensor))
    tl.store(out + 2, wide * 2**30)
    tl.store(out + 3, double)
    tl.store(out + 4, tl.load(pair[0]) * pair[1])
    tl.store(out + 5, absent is None)
    if MODE == "bits":
        tl.store(out + 6, TYPE.primitive_bitwidth)


@triton.jit
def corner(tiles, out):
    tl.store(out + tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :], tiles.load([2, 4]))


@triton.jit
def tally(total, x, n, BLOCK: tl.constexpr, SPINS: tl.constexpr):
    tl.static_assert(BLOCK <= 64)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    seen = tl.load(x + i, mask=i < n, other=0)
    for _ in range(SPINS):
        tl.atomic_add(total + 1, 0)
    tl.store(x + i, seen + 1, mask=i < n)
    tl.atomic_add(total, tl.sum(seen))


@triton.jit
def chain(sums, this, größe, new):
    """Each program waits for the one before it. The parameters' names are a keyword of C++ and no ASCII."""
    id = tl.program_id(0)
    tl.device_assert(id < größe, 'past */ the "end" ??/ %s\n')
    before = 0
    if id > 0:
        while before == 0:
            before = tl.atomic_add(sums + id - 1, 0)
    tl.atomic_xchg(sums + id, before + tl.where(new, this, 0.0).to(tl.int32))
