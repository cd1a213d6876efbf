"""Random numbers, against a Philox in plain Python that is itself checked against NumPy's."""

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl

# The two multipliers and the two steps of the key, by the width of a word.
CONSTANTS = {
    32: (0xD2511F53, 0xCD9E8D57, 0x9E3779B9, 0xBB67AE85),
    64: (0xD2E7470EE14C6C93, 0xCA5A826395121157, 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B),
}


def philox(counter, key, bits=32, rounds=10):
    modulus, (m0, m1, w0, w1) = 1 << bits, CONSTANTS[bits]
    for round in range(rounds):
        (high0, low0), (high1, low1) = divmod(m0 * counter[0], modulus), divmod(m1 * counter[2], modulus)
        k0, k1 = (key[0] + round * w0) % modulus, (key[1] + round * w1) % modulus
        counter = [high1 ^ counter[1] ^ k0, low1, high0 ^ counter[3] ^ k1, low0]
    return counter


def words(seed, offset, rounds=10):
    return philox([offset % 2**32, offset >> 32, 0, 0], [seed % 2**32, seed % 2**64 >> 32], rounds=rounds)


def test_the_reference_is_philox():
    # NumPy steps the counter before it uses it.
    assert philox([6, 1, 2, 3], [8, 9], 64) == np.random.Philox(counter=[5, 1, 2, 3], key=[8, 9]).random_raw(4).tolist()
    assert words(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(("seed", "start", "rounds"), [(1, 0, 10), (-5, 2**32 - 9, 10), (2**63 + 7, 100, 7)])
def test_streams(target, seed, start, rounds):
    @smalti.jit
    def kernel(integers, uniform, normal, seed, start, rounds: tl.constexpr):
        i = tl.arange(0, 32)
        drawn = (*tl.randint4x(seed, start + i, rounds), tl.randint(seed, start + i, rounds))
        flat = (*tl.rand4x(seed, start + i, rounds), tl.rand(seed, start + i, rounds))
        bell = (*tl.randn4x(seed, start + i, rounds), tl.randn(seed, start + i, rounds))
        for k in tl.static_range(5):
            tl.store(integers + 5 * i + k, drawn[k])
            tl.store(uniform + 5 * i + k, flat[k])
            tl.store(normal + 5 * i + k, bell[k])

    integers = torch.zeros(32, 5, dtype=torch.int64, device=target)
    uniform, normal = torch.zeros(2, 32, 5, device=target)
    kernel[(1,)](integers, uniform, normal, seed, start, rounds)
    expected = np.array([words(seed, start + i, rounds) for i in range(32)])[:, [0, 1, 2, 3, 0]]
    assert integers.tolist() == expected.tolist()
    flat = np.minimum(expected, 2**32 - 1 - expected).astype(np.float32) * np.float32(4.6566127342e-10)
    assert uniform.tolist() == flat.tolist()
    radius, angle = np.sqrt(-2 * np.log(flat[:, [0, 0, 2, 2, 0]])), 2 * np.pi * flat[:, [1, 1, 3, 3, 1]]
    bell = radius * np.where([1, 0, 1, 0, 1], np.cos(angle), np.sin(angle))
    np.testing.assert_allclose(normal.cpu(), bell, atol=2e-6)


def test_wide_counters_and_the_ends_of_the_unit_interval(target):
    @smalti.jit
    def kernel(out, ends, seed):
        i = tl.arange(0, 4).to(tl.int64)
        tl.store(out + i, tl.philox(seed, i, i + 1, i + 2, i + 3)[1])
        extreme = tl.where(i % 2 == 0, 2**63 - 1, -1).to(tl.int64)
        wide, narrow = tl.uint_to_uniform_float(extreme), tl.uint_to_uniform_float((extreme >> 32).to(tl.int32))
        tl.store(ends + i, tl.where(i < 2, wide, narrow))

    out, ends = torch.zeros(4, dtype=torch.int64, device=target), torch.ones(4, device=target)
    kernel[(1,)](out, ends, 2**40)
    assert [x % 2**64 for x in out.tolist()] == [philox([i, i + 1, i + 2, i + 3], [2**40, 0], 64)[1] for i in range(4)]
    assert ends.tolist() == [1 - 2**-23, 0, 1 - 2**-24, 0]
