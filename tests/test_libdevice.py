"""The error of each libdevice function against mpmath, and its special values. docs/libdevice.md states the bounds."""

import functools
import itertools
import math
import os
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl
from smalti.language.extra import libdevice
from test_ptxas import PTXAS, assemble_ptx

inf, nan = math.inf, math.nan
SAMPLE = int(os.environ.get("SMALTI_ULP_SAMPLE", "192"))
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@smalti.jit
def apply_each(inputs, out, n, names: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    for row in tl.static_range(len(names)):
        operands = [tl.load(x + row * n + i, i < n) for x in inputs]
        tl.store(out + row * n + i, getattr(libdevice, names[row])(*operands), i < n)


def run(target, names, *inputs, dtype=None):
    """Applies each function to its row of the inputs, or to the whole of one that has no rows."""
    inputs = [np.ascontiguousarray(np.broadcast_to(x, (len(names), np.shape(x)[-1]))).copy() for x in inputs]
    out = np.zeros_like(inputs[-1], dtype)
    apply_each[(smalti.cdiv(out.shape[1], 128),)](tuple(inputs), out, out.shape[1], tuple(names))
    return out


def assert_same(got, expected, name):
    """Tells the two zeros apart, and no NaNs."""
    expected = np.asarray(expected, got.dtype)
    np.testing.assert_array_equal(got, expected, name)
    np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(expected) & (expected == 0), name)


def exactly(function, *columns):
    """In NumPy's widest type, which has at least 11 bits more than a double on x86 and Arm Linux."""

    def one(*point):
        value = function(*(mp.mpf(x.item()) for x in point))
        if isinstance(value, mp.mpc) or not mp.isfinite(value):
            return nan if isinstance(value, mp.mpc) else float(value)
        mantissa, exponent = mp.frexp(value)
        return np.ldexp(
            np.longdouble(float(mantissa)) + float(mantissa - float(mantissa)), max(-2000, min(exponent, 2000))
        )

    with mp.workprec(128):
        return np.array([one(*point) for point in zip(*columns, strict=True)], np.longdouble)


@np.errstate(all="ignore")
def assert_within(ulps, got, exact, name, *inputs, floor=0):
    """With `floor`, an ulp is that of a result at least so large."""
    rounded, largest = exact.astype(got.dtype), np.finfo(got.dtype).max
    unit = np.spacing(np.minimum(np.maximum(np.abs(rounded), floor), largest / 1.5).astype(got.dtype))
    errors = np.where((got == rounded) & np.isinf(got) | np.isnan(got) & np.isnan(exact), 0, np.abs(got - exact) / unit)
    worst = np.argmax(errors)
    print(f"{name} {got.dtype}: {errors[worst]:.2f} ulp")
    assert errors[worst] <= ulps, f"{name}{[x[worst] for x in inputs]} is {got[worst]}, not {exact[worst]}"


@np.errstate(all="ignore")
def sample(dtype, low, high, seed=0):
    """A third each: any exponent, the interval, and ever closer to 1, -1 and 2."""
    random, info, n = np.random.default_rng(seed), np.finfo(dtype), SAMPLE // 3
    anywhere = np.frombuffer(random.bytes(info.bits // 8 * n), dtype)
    anywhere = np.where(np.isfinite(anywhere), anywhere, 0.5)
    close = random.choice([1, -1, 2], n) + random.uniform(-1, 1, n) * 2.0 ** -random.integers(0, info.nmant, n)
    ends = [info.max, -info.max, info.smallest_subnormal, -info.smallest_subnormal, info.tiny / 3, 1, -1, 2, -2, 0.5]
    overflows = np.log(info.max) + np.array([-0.01, 0.6, 2])
    return np.concatenate([anywhere, random.uniform(low, high, n), close, ends, overflows, -overflows]).astype(dtype)


def bounded(function, low, high):
    """Spares mpmath the arguments at which the result has long since overflowed, underflowed or levelled off."""
    return lambda x: function(max(low, min(x, high)))


def erfcinv(p):
    if not 0 < p < 2:
        return {0: mp.inf, 2: -mp.inf}.get(p, mp.nan)
    if p > 1e-6:
        return mp.erfinv(1 - p)
    return mp.findroot(lambda t: mp.log(mp.erfc(t) / p), mp.sqrt(-mp.log(p)))


def erfcx(x):
    return 1 / (x * mp.sqrt(mp.pi)) if x > 1e15 else mp.erfc(x) * mp.exp(x * x)


def at_poles(value, function):
    return lambda x: value if x < 0 and mp.isint(x) else function(x)


def cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


HALF_PI = math.pi / 2
# The bound in ulp, the reference, an interval to dwell on, and the values at 0, -0, infinity and minus infinity.
UNARY = {
    "exponentials": {
        "exp": (2, bounded(mp.exp, -2000, 2000), (-110, 90), (1, 1, inf, 0)),
        "exp2": (3, bounded(lambda x: 2**x, -2000, 2000), (-125, 130), (1, 1, inf, 0)),
        "exp10": (2, bounded(lambda x: 10**x, -400, 400), (-47, 40), (1, 1, inf, 0)),
        "expm1": (3, bounded(mp.expm1, -2000, 2000), (-3, 3), (0, -0.0, inf, -1)),
        "log": (2, mp.log, (0, 4), (-inf, -inf, inf, nan)),
        "log2": (3, lambda x: mp.log(x, 2), (0, 4), (-inf, -inf, inf, nan)),
        "log10": (3, mp.log10, (0, 4), (-inf, -inf, inf, nan)),
        "log1p": (2, mp.log1p, (-1, 3), (0, -0.0, inf, nan)),
        "sinh": (3, bounded(mp.sinh, -2000, 2000), (-4, 4), (0, -0.0, inf, -inf)),
        "cosh": (2, bounded(mp.cosh, -2000, 2000), (-4, 4), (1, 1, inf, inf)),
        "tanh": (3, bounded(mp.tanh, -2000, 2000), (-3, 3), (0, -0.0, 1, -1)),
        "asinh": (3, mp.asinh, (-4, 4), (0, -0.0, inf, -inf)),
        "acosh": (4, mp.acosh, (1, 4), (nan, nan, inf, nan)),
        "atanh": (3, mp.atanh, (-1, 1), (0, -0.0, nan, nan)),
        "cbrt": (1, cbrt, (-8, 8), (0, -0.0, inf, -inf)),
        "rcbrt": (2, lambda x: 1 / cbrt(x), (-8, 8), (inf, -inf, 0, -0.0)),
    },
    "angles": {
        "sin": (2, mp.sin, (-20, 20), (0, -0.0, nan, nan)),
        "cos": (2, mp.cos, (-20, 20), (1, 1, nan, nan)),
        "tan": (4, mp.tan, (-20, 20), (0, -0.0, nan, nan)),
        "sinpi": (2, mp.sinpi, (-4, 4), (0, -0.0, nan, nan)),
        "cospi": (2, mp.cospi, (-4, 4), (1, 1, nan, nan)),
        "asin": (3, mp.asin, (-1, 1), (0, -0.0, nan, nan)),
        "acos": (2, mp.acos, (-1, 1), (HALF_PI, HALF_PI, nan, nan)),
        "atan": (2, mp.atan, (-3, 3), (0, -0.0, HALF_PI, -HALF_PI)),
    },
    "probabilities": {
        "erf": (3, bounded(mp.erf, -40, 40), (-4, 4), (0, -0.0, 1, -1)),
        "erfc": (5, bounded(mp.erfc, -40, 40), (-3, 28), (1, 1, 0, 2)),
        "erfcx": (5, bounded(erfcx, -40, inf), (-10, 20), (1, 1, 0, inf)),
        "normcdf": (6, bounded(mp.ncdf, -60, 60), (-15, 4), (0.5, 0.5, 1, 0)),
        "erfinv": (4, lambda x: mp.erfinv(x) if abs(x) <= 1 else nan, (-1, 1), (0, -0.0, nan, nan)),
        "erfcinv": (4, erfcinv, (0, 2), (inf, inf, nan, nan)),
        "normcdfinv": (5, lambda p: -mp.sqrt(2) * erfcinv(2 * p), (0, 1), (-inf, -inf, nan, nan)),
        "lgamma": (6, at_poles(inf, lambda x: mp.loggamma(x).real), (-12, 12), (inf, inf, inf, inf)),
        "tgamma": (6, at_poles(nan, bounded(mp.gamma, -inf, 200)), (-42, 36), (inf, -inf, inf, nan)),
    },
    "bessel": {
        "j0": (6, mp.j0, (-12, 12), (1, 1, 0, 0)),
        "j1": (6, mp.j1, (-12, 12), (0, -0.0, 0, -0.0)),
        "y0": (6, lambda x: mp.bessely(0, x) if x > 0 else nan, (0, 12), (-inf, -inf, 0, nan)),
        "y1": (6, lambda x: mp.bessely(1, x) if x > 0 else nan, (0, 12), (-inf, -inf, 0, nan)),
        "cyl_bessel_i0": (6, bounded(lambda x: mp.besseli(0, x), -800, 800), (-16, 16), (1, 1, inf, inf)),
        "cyl_bessel_i1": (6, bounded(lambda x: mp.besseli(1, x), -800, 800), (-16, 16), (0, -0.0, inf, -inf)),
    },
}


@functools.cache
def unary_cases(group, dtype):
    inputs = [sample(dtype, *interval) for _, _, interval, _ in UNARY[group].values()]
    return inputs, [exactly(row[1], x) for row, x in zip(UNARY[group].values(), inputs, strict=True)]


def height_of_waves(x):
    return np.minimum(np.abs(x), np.maximum(np.abs(x), 1) ** -0.5) / 2


@both_types
@pytest.mark.parametrize("group", UNARY)
def test_functions_of_one_float(target, group, dtype):
    inputs, exact = unary_cases(group, dtype)
    edges = np.array([0, -0.0, inf, -inf, nan], dtype)
    results = run(target, UNARY[group], np.array([np.concatenate([edges, x]) for x in inputs]))
    for (name, (ulps, _, _, at_edges)), x, expected, got in zip(
        UNARY[group].items(), inputs, exact, results, strict=True
    ):
        assert_same(got[:5], [*at_edges, nan], name)
        # Near a zero that is no float, only the absolute error can be small.
        floor = height_of_waves(x) if name[0] in "jy" else np.where((x < -1) & (x > -20), 8, 0) * (name == "lgamma")
        flushed = (name == "exp2") & (dtype == np.float32) & (x < -126) & (got[5:] == 0)
        assert_within(ulps, got[5:], np.where(flushed, 0, expected), name, x, floor=floor)


@np.errstate(all="ignore")
def pairs(dtype):
    """Every pair of awkward values, then random ones."""
    info = np.finfo(dtype)
    awkward = np.array([0, 0.5, 1, 2, 3, 2.5, inf, nan, info.max, info.smallest_subnormal, info.tiny], dtype)
    x, y = np.array(list(itertools.product([*awkward, *-awkward], repeat=2))).T
    return np.append(x, sample(dtype, -9, 9, 1)), np.append(y, sample(dtype, -9, 9, 2))


@both_types
@np.errstate(all="ignore")
def test_functions_of_two_floats(target, dtype):
    x, y = pairs(dtype)
    # Powers whose logarithm is large, where pow needs the most digits.
    random = np.random.default_rng(0)
    bases = random.uniform(0.5, 2, SAMPLE * 4).astype(dtype)
    exponents = random.uniform(-1.1, 1, bases.size) * np.log(np.finfo(dtype).max) / np.log(bases)
    x, y = np.append(x, bases), np.append(y, exponents.astype(dtype))
    wide = x.astype("g"), y.astype("g")
    close = {"pow": (4, np.power), "atan2": (3, np.arctan2), "hypot": (2, np.hypot)}
    close["rhypot"] = 3, lambda x, y: 1 / np.hypot(x, y)
    for (name, (ulps, function)), got in zip(close.items(), run(target, close, x, y), strict=True):
        exact = function(*wide)
        assert_within(ulps, got, exact, name, x, y)
        assert_same(got[exact == 0], exact[exact == 0], name)
    same = {
        "nextafter": np.where(x == y, y, np.nextafter(x, y)),
        "copysign": np.copysign(x, y),
        "fmod": np.fmod(x, y),
        "fdim": np.where(x <= y, 0, x - y),
        "remainder": [nan if math.isinf(a) or b == 0 else math.remainder(a, b) for a, b in zip(x, y, strict=True)],
    }
    for (name, expected), got in zip(same.items(), run(target, same, x, y), strict=True):
        assert_same(got, expected, name)


@both_types
@np.errstate(all="ignore")
def test_norms(target, dtype):
    sides = [*pairs(dtype), *(np.roll(x, 7) for x in pairs(dtype))]
    for n in 3, 4:
        exact = np.hypot.reduce(np.array(sides[:n], "g"))
        norm, inverse = run(target, [f"norm{n}d", f"rnorm{n}d"], *sides[:n])
        assert_within(2, norm, exact, f"norm{n}d", *sides)
        assert_within(3, inverse, 1 / exact, f"rnorm{n}d", *sides)


@both_types
@np.errstate(all="ignore")
def test_exponents_and_rounding(target, dtype):
    x = np.append(np.unique(pairs(dtype)[0]), np.array([-0.0, 0.0, np.nextafter(dtype(0.5), 0), 1.5, -1.5], dtype))
    away = np.copysign(np.floor(np.abs(x).astype("g") + 0.5), x)
    exponent = np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.where(x == 0, -inf, np.abs(x)))
    floats = {"round": away, "trunc": np.trunc(x), "rint": np.rint(x), "logb": exponent}
    for (name, expected), got in zip(floats.items(), run(target, floats, x), strict=True):
        assert_same(got, expected, name)
    ilogb, llrint, llround = run(target, ["ilogb", "llrint", "llround"], x, dtype=np.int64)
    assert_same(ilogb, np.nan_to_num(exponent, nan=-(2**31), neginf=-(2**31), posinf=2**31 - 1), "ilogb")
    fits = np.abs(x) < 2.0**63
    assert_same(llrint[fits], np.rint(x[fits]), "llrint")
    assert_same(llround[fits], away[fits], "llround")

    n = np.random.default_rng(0).integers(-2, 3, x.size) * np.random.default_rng(1).integers(
        0, np.finfo(dtype).maxexp, x.size
    )
    n = np.append(n[4:], [2**31 - 1, -(2**31), 2**24 + 1, -3]).astype(np.int32)
    scaled, power = run(target, ["ldexp", "pow"], x, n, dtype=dtype)
    assert_same(scaled, np.ldexp(x, n), "ldexp")
    assert_within(4, power, x.astype("g") ** n.astype("g"), "pow", x, n)
    x, n = np.array([1 + 2**-23, -1 - 2**-23, -1], dtype), np.array([2**29 + 31, 2**24 + 1, 2**31 - 1], np.int32)
    assert_within(4, run(target, ["pow"], x, n, dtype=dtype)[0], x.astype("g") ** n.astype("g"), "pow", x, n)


@both_types
def test_bessel_functions_of_any_order(target, dtype):
    random = np.random.default_rng(0)
    n, x = random.integers(0, 24, SAMPLE // 6, np.int32), random.uniform(0.5, 40, SAMPLE // 6).astype(dtype)
    j, y = run(target, ["jn", "yn"], np.append(n, [3, 3, -1]).astype(np.int32), np.append(x, [0, nan, 1]).astype(dtype))
    floor = np.where(x > n, height_of_waves(x), 0)
    assert_within(32, j[:-3], exactly(mp.besselj, n, x), "jn", n, x, floor=floor)
    assert_within(32, y[:-3], exactly(mp.bessely, n, x), "yn", n, x, floor=height_of_waves(x))
    assert_same(np.append(j[-3:], y[-3:]), [0, nan, nan, -inf, nan, nan], "jn, yn")


def rounded(exact, mode, dtype):
    """A fraction, rounded by one of libdevice's four modes."""
    largest = Fraction(float(np.finfo(dtype).max))
    near = dtype(float(max(-largest, min(exact, largest))))
    below = near if Fraction(float(near)) <= exact else np.nextafter(near, dtype(-inf))
    above = near if Fraction(float(near)) >= exact else np.nextafter(near, dtype(inf))
    return {"rd": below, "ru": above, "rz": below if exact > 0 else above}[mode]


def root(x):
    """Between the same two floats as the square root."""
    scaled = int(x * 4**1200)
    return Fraction(2 * math.isqrt(scaled) + (math.isqrt(scaled) ** 2 != scaled), 2**1201)


OPERATIONS = {
    1: {"rcp": lambda x: 1 / x, "sqrt": lambda x: root(x) if isinstance(x, Fraction) else np.sqrt(x)},
    2: {"add": lambda x, y: x + y, "sub": lambda x, y: x - y, "mul": lambda x, y: x * y, "div": lambda x, y: x / y},
    3: {"fma": lambda x, y, z: x * y + z},
}


@functools.cache
@np.errstate(all="ignore")
def directed_cases(arity, dtype):
    x, y = pairs(dtype)
    operands = [x, y, np.where(np.arange(x.size) % 2, -x * y, np.roll(y, 3))][:arity]

    def expect(name, mode, point):
        function = OPERATIONS[arity][name]
        plain = function(*map(np.longdouble, point))
        if not np.isfinite([*point, plain]).all():
            return plain
        if exact := function(*(Fraction(float(x)) for x in point)):
            return rounded(exact, mode, dtype)
        # Rounding down, a sum of zero is negative unless both terms are positive zeros.
        if mode == "rd" and name in ("add", "sub", "fma"):
            return -function(*(-np.longdouble(x) * (-1 if (name, i) == ("fma", 1) else 1) for i, x in enumerate(point)))
        return plain

    forms = itertools.product(OPERATIONS[arity], ["rz", "rd", "ru"])
    points = list(zip(*operands, strict=True))
    return operands, {f"{name}_{mode}": [expect(name, mode, point) for point in points] for name, mode in forms}


@both_types
@pytest.mark.parametrize("arity", OPERATIONS)
def test_directed_rounding(target, arity, dtype):
    operands, expected = directed_cases(arity, dtype)
    if (arity, dtype) == (3, np.float64) and target.name != "cuda":
        with pytest.raises(smalti.CompilationError, match=r"fma\.rz\.f64"):
            run(target, expected, *operands)
        return
    for name, got in zip(expected, run(target, expected, *operands), strict=True):
        assert_same(got, expected[name], name)


def test_arithmetic_to_nearest_is_never_fused(target):
    @smalti.jit
    def kernel(p):
        x, y = tl.load(p), tl.load(p + 1)
        tl.store(p, libdevice.mul_rn(x, x) - y)
        tl.store(p + 1, libdevice.sub_rn(x * x, y) + libdevice.add_rn(x * x, -y))

    p = torch.tensor([1 + 2**-12, 1 + 2**-11], device=target)
    kernel[(1,)](p)
    assert p.tolist() == [0, 0]


INTEGERS = {"int": np.int32, "uint": np.uint32, "ll": np.int64, "ull": np.uint64}
MODES = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
@np.errstate(all="ignore")
def test_conversions_from_floats(target, kind, dtype):
    x = np.append(sample(dtype, -9, 9), np.array([1.5, 2.5, -0.5, 2**31, -(2**31), 2**32, 2**63, 2**64], dtype))
    forms = list(itertools.product(INTEGERS, MODES))
    results = run(target, [f"{kind}2{to}_{mode}" for to, mode in forms], x, dtype=np.int64)
    for (to, mode), got in zip(forms, results, strict=True):
        info = np.iinfo(INTEGERS[to])
        expected = [max(info.min, min(MODES[mode](value), info.max)) for value in x.tolist()]
        assert got.astype(INTEGERS[to]).tolist() == expected, (to, mode)
    if kind == "double":
        nearest, *directed = run(target, [f"double2float_{mode}" for mode in MODES], x, dtype=np.float32)
        assert_same(nearest, x, "double2float_rn")
        for mode, got in zip(list(MODES)[1:], directed, strict=True):
            assert_same(got, [rounded(Fraction(value), mode, np.float32) for value in x.tolist()], mode)


def integers(dtype, seed=0):
    random, info = np.random.default_rng(seed), np.iinfo(dtype)
    x = random.integers(info.min, info.max, 120, dtype) >> random.integers(0, info.bits, 120).astype(dtype)
    return np.append(x, random.permutation(np.array([0, 1, info.min, info.max], dtype)))


@pytest.mark.parametrize("kind", INTEGERS)
def test_integers(target, kind):
    dtype = INTEGERS[kind]
    x, y, bits = integers(dtype), integers(dtype, 1), np.iinfo(dtype).bits
    for to, float_type in [("float", np.float32), ("double", np.float64)][: bits // 32]:
        nearest, *directed = run(target, [f"{kind}2{to}_{mode}" for mode in MODES], x, dtype=float_type)
        assert_same(nearest, x.astype("g"), to)
        for mode, got in zip(list(MODES)[1:], directed, strict=True):
            assert_same(got, [rounded(Fraction(value), mode, float_type) for value in x.tolist()], mode)

    def check(functions, *operands):
        for (name, function), got in zip(functions.items(), run(target, functions, *operands), strict=True):
            expected = [function(*point) % 2**bits for point in zip(*(x.tolist() for x in operands), strict=True)]
            assert [value % 2**bits for value in got.tolist()] == expected, name

    def low24(x):
        return (x + 2**23) % 2**24 - 2**23 if kind == "int" else x % 2**24

    unary = {"popc": lambda x: (x % 2**bits).bit_count(), "clz": lambda x: bits - (x % 2**bits).bit_length()}
    check(
        unary | {"ffs": lambda x: (x & -x).bit_length(), "brev": lambda x: int(f"{x % 2**bits:0{bits}b}"[::-1], 2)}, x
    )
    binary = {
        "mulhi": lambda x, y: x * y >> bits,
        "hadd": lambda x, y: x + y >> 1,
        "rhadd": lambda x, y: x + y + 1 >> 1,
    }
    check(binary | ({"mul24": lambda x, y: low24(x) * low24(y)} if bits == 32 else {}), x, y)
    if bits == 32:

        def byte_perm(x, y, selector):
            return sum(((y << 32 | x % 2**32) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))

        check({"sad": lambda x, y, z: abs(x - y) + z, "byte_perm": byte_perm}, x, y, integers(dtype, 2))


def test_quick_approximations(target):
    x = np.random.default_rng(0).uniform(0.01, 1.4, 256).astype(np.float32)
    wide = x.astype(float)
    expected = {
        f"fast_{name}f": getattr(np, name)(wide) for name in ["sin", "cos", "tan", "exp", "log", "log2", "log10"]
    }
    expected |= {"fast_exp10f": 10**wide, "saturatef": np.minimum(wide, 1)}
    np.testing.assert_allclose(run(target, expected, x), list(expected.values()), 2**-18, 2**-20)
    np.testing.assert_allclose(
        run(target, ["fast_powf", "fast_dividef"], x, x[::-1]), [x ** x[::-1], x / x[::-1]], 2**-18
    )
    np.testing.assert_allclose(run(target, ["rcp64h"], wide)[0], 1 / wide, 2**-18)
    assert_same(run(target, ["rsqrt_rn"], x)[0], 1 / np.sqrt(x.astype("g")), "rsqrt_rn")


def test_bit_casts(target):
    @smalti.jit
    def kernel(out, x):
        wide = x.to(tl.float64)
        tl.store(out, libdevice.float_as_int(libdevice.uint_as_float(libdevice.float_as_uint(x).to(tl.uint32) + 1)))
        tl.store(out + 1, libdevice.double_as_longlong(libdevice.hiloint2double(libdevice.double2hiint(wide), -1)))
        tl.store(out + 2, libdevice.double2loint(libdevice.longlong_as_double(libdevice.double_as_longlong(wide) + 5)))
        tl.store(out + 3, libdevice.int2double_rn(-7) + libdevice.uint2double_rn(2**31) + libdevice.int_as_float(2**30))

    out = torch.zeros(4, dtype=torch.int64, device=target)
    kernel[(1,)](out, 1.0)
    assert out.tolist() == [0x3F800001, 0x3FF00000FFFFFFFF, 5, 2**31 - 5]


@pytest.mark.skipif(not PTXAS, reason="no ptxas: install nvidia-cuda-nvcc")
def test_the_assembler_takes_each_instruction_that_is_passed_through(python, tmp_path):
    operands = {"float": "f", "double": "d", "int": "i", "uint": "i.to(tl.uint32)", "ll": "w", "ull": "w.to(tl.uint64)"}
    calls = [f"{name}({x})" for name in ("popc", "clz", "brev") for x in "iw"] + ["mulhi(i, i)", "mulhi(w, w)"]
    calls += ["byte_perm(i, i, i)", "rcp64h(d)", "fast_tanf(f)", "fast_logf(f)"]
    for name in libdevice.__all__:
        stem, _, mode = name.rpartition("_")
        if mode in MODES and "2" in stem:
            calls.append(f"{name}({operands[stem.partition('2')[0]]})")
        elif mode in MODES and stem != "rsqrt":
            arity = next(arity for arity, group in OPERATIONS.items() if stem in group)
            calls += [f"{name}({', '.join(x * arity)})" for x in "fd"]
    calls = [f"libdevice.{call}" for call in calls] + ["cuda.smid()", "cuda.globaltimer()"]
    stores = "".join(f"\n    tl.store(out + {at}, tl.extra.{call})" for at, call in enumerate(calls))
    source = f"import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(out, f, d, i, w):{stores}"
    (tmp_path / "kernel.py").write_text(source)
    signature = "out=*fp64, f=fp32, d=fp64, i=i32, w=i64"
    ptx = python("-m", "smalti", "compile", "kernel.py", "--signature", signature, "--emit", "ptx").stdout
    assert "fma.rm.f64" in ptx and "%smid" in ptx
    assemble_ptx(ptx, tmp_path)
