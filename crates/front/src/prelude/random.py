"""Counter-based random numbers: the Philox generator of Salmon et al. (2011), keyed and scaled as in Triton."""

import smalti.language as tl


def philox_impl(c0, c1, c2, c3, k0, k1, n_rounds=10):
    tl.static_assert(c0.dtype in (tl.uint32, tl.uint64), f"Philox counts in uint32 or uint64, not in {c0.dtype}")
    wide: tl.constexpr = c0.dtype == tl.uint64
    factors: tl.constexpr = (0xD2E7470EE14C6C93, 0xCA5A826395121157) if wide else (0xD2511F53, 0xCD9E8D57)
    steps: tl.constexpr = (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B) if wide else (0x9E3779B9, 0xBB67AE85)
    for _ in tl.static_range(n_rounds):
        high, low = tl.umulhi(c0, factors[0]), c0 * factors[0]
        c0, c1, c2, c3 = tl.umulhi(c2, factors[1]) ^ c1 ^ k0, c2 * factors[1], high ^ c3 ^ k1, low
        k0, k1 = k0 + steps[0], k1 + steps[1]
    return c0, c1, c2, c3


def philox(seed, c0, c1, c2, c3, n_rounds=10):
    tl.static_assert(seed.dtype.is_int(), f"the seed must be an integer, not {seed.dtype}")
    word: tl.constexpr = tl.get_int_dtype(c0.dtype.primitive_bitwidth, False)
    key = seed.to(tl.uint64)
    upper = key >> 32 if word == tl.uint32 else key & 0
    counter = [part.to(word, bitcast=True) for part in (c0, c1, c2, c3)]
    return tl.philox_impl(*counter, key.to(word), upper.to(word), n_rounds)


def randint4x(seed, offset, n_rounds=10):
    low = offset.to(tl.uint32)
    zero = tl.zeros_like(low)
    high = (offset >> 32).to(tl.uint32) if offset.dtype.primitive_bitwidth > 32 else zero
    return tl.philox(seed, low, high, zero, zero, n_rounds)


def randint(seed, offset, n_rounds=10):
    return tl.randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x):
    bits: tl.constexpr = x.dtype.primitive_bitwidth
    tl.static_assert(x.dtype.is_int() and bits >= 32, f"expected 32-bit or 64-bit integers, not {x.dtype}")
    signed = x.to(tl.get_int_dtype(bits, True))
    # Just below 2^(1 - bits), so that the largest integer gives less than 1.
    scale: tl.constexpr = 2.0**-31 - 2.0**-55 if bits == 32 else 2.0**-63 - 2.0**-86
    return (signed ^ signed >> (bits - 1)).to(tl.float32) * scale


def rand4x(seed, offsets, n_rounds=10):
    return [tl.uint_to_uniform_float(word) for word in tl.randint4x(seed, offsets, n_rounds)]


def rand(seed, offset, n_rounds=10):
    return tl.uint_to_uniform_float(tl.randint(seed, offset, n_rounds))


def pair_uniform_to_normal(u1, u2):
    # The Box-Muller transform.
    radius = tl.sqrt(-2.0 * tl.log(tl.maximum(u1, 1e-7)))
    angle = 6.283185307179586 * u2
    return radius * tl.cos(angle), radius * tl.sin(angle)


def randn4x(seed, offset, n_rounds=10):
    uniform = tl.rand4x(seed, offset, n_rounds)
    return tl.pair_uniform_to_normal(*uniform[:2]) + tl.pair_uniform_to_normal(*uniform[2:])


def randn(seed, offset, n_rounds=10):
    return tl.pair_uniform_to_normal(*tl.rand4x(seed, offset, n_rounds)[:2])[0]
