"""Fits the polynomials of the prelude, and writes src/prelude/series.py. Needs mpmath.

Each is the shortest whose weighted least-squares fit at Chebyshev nodes is within a quarter of a unit of rounding.
"""

from __future__ import annotations

import pathlib
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 70
NODES = 80
Real = Any
Function = Callable[[Real], Real]


@dataclass
class Series:
    name: str
    meaning: str
    function: Function
    single: tuple[float, float] | None
    """The interval for fp32, if that type uses the series."""
    double: tuple[float, float] | None
    weight: Function | None = None
    """How much of an error in the series reaches the result, relative to it. The default is one over the series."""
    centred: bool = False
    """Whether to expand about the interval's middle, which keeps a long sum from cancelling."""


def of_root(function: Function) -> Function:
    return lambda square: function(mp.sqrt(square))


def erfcx(t: Real) -> Real:
    return mp.erfc(t) * mp.exp(t * t)


def inverse_erf_ratio(w: Real) -> Real:
    """erfinv(x) / x, where w = -log(1 - x**2)."""
    x = mp.sqrt(-mp.expm1(-w))
    log_rest = -w - mp.log1p(x)
    return mp.findroot(lambda t: mp.log(mp.erfc(t)) - log_rest, 0.9 * mp.sqrt(w)) / x


def hankel(order: int, part: Function) -> Function:
    def function(u: Real) -> Real:
        return part(mp.hankel1(order, 1 / u) * mp.expj(order * mp.pi / 2 + mp.pi / 4 - 1 / u) / mp.sqrt(2 * u))

    return function


def bessel(order: int) -> Iterator[Series]:
    def regular_y(t: Real) -> Real:
        singular = 2 / mp.pi * (mp.log(t) * mp.besselj(order, t) - order / t)
        return (mp.bessely(order, t) - singular) / t**order

    near, far, over = [(0, 16)] * 2, [(0, 0.25)] * 2, " / t" * order
    first = of_root(lambda t: mp.besselj(order, t) / t**order)
    yield Series(f"j{order}", f"J{order}(t){over} in x = t**2", first, *near, lambda x: 4, True)
    meaning = f"what Y{order}(t){over} has beside its logarithm and pole, in x = t**2"
    yield Series(f"y{order}", meaning, of_root(regular_y), *near, lambda x: 4, True)
    for name, part in ("p", mp.re), ("q", mp.im):
        meaning = f"Hankel's {name.upper()}{order}(t) / sqrt(pi) in x = 1 / t"
        yield Series(f"{name}{order}", meaning, hankel(order, part), *far, lambda x: 2, True)
    modified = of_root(lambda t: mp.besseli(order, t) / t**order)
    yield Series(f"i{order}", f"I{order}(t){over} in x = t**2", modified, (0, 64), (0, 144))
    yield Series(
        f"i{order}_far",
        f"I{order}(t) sqrt(t) / exp(t) in x = 1 / t",
        lambda u: mp.besseli(order, 1 / u) / mp.sqrt(u) * mp.exp(-1 / u),
        (1 / 93, 1 / 8),
        (1 / 715, 1 / 12),
        centred=True,
    )


def odd(name: str, function: Function, largest: float) -> Series:
    """For a function that starts as t + c t**3."""
    tail, interval = of_root(lambda t: (function(t) - t) / t**3), (0, largest**2)
    return Series(name, f"({name}(t) - t) / t**3 in x = t**2", tail, interval, interval, lambda x: 2 * x + 0.02)


def all_series() -> Iterator[Series]:
    def both(low: float, high: float) -> list[tuple[float, float]]:
        return [(low, high)] * 2

    yield Series("exp", "(exp(x) - 1 - x) / x**2", lambda x: (mp.expm1(x) - x) / x**2, *both(-0.35, 0.35), abs)
    yield Series("log", "(log(1 + x) - x) / x**2", lambda x: (mp.log1p(x) - x) / x**2, (-0.293, 0.415), None, abs)
    yield Series(
        "atanh",
        "(2 atanh(t) - 2 t - 2 t**3 / 3) / t**5 in x = t**2",
        of_root(lambda t: 2 * (mp.atanh(t) - t - t**3 / 3) / t**5),
        *both(0, 0.0295),
        lambda x: 0.1,
    )
    yield odd("sin", mp.sin, 0.786)
    cosine = of_root(lambda t: (mp.cos(t) - 1) / t**2)
    yield Series("cos", "(cos(t) - 1) / t**2 in x = t**2", cosine, *both(0, 0.618))
    yield odd("asin", mp.asin, 0.57)
    yield odd("atan", mp.atan, 1)
    yield odd("sinh", mp.sinh, 1)
    yield odd("tanh", mp.tanh, 0.625)
    yield Series("rcbrt", "13 bits of 1 / cbrt(x)", lambda x: 1 / mp.cbrt(x), (1, 2), None, lambda x: 2.0**-12)

    near = of_root(lambda t: mp.erf(t) / t - 1)
    yield Series("erf", "erf(t) / t - 1 in x = t**2", near, *both(0, 1), lambda x: 0.7)
    yield Series("log2_erfc", "log2(erfc(x))", lambda x: mp.log(mp.erfc(x), 2), (1, 4), None, mp.erfc)
    yield Series(
        "erfcx",
        "(t + 1 / 2) erfcx(t) in x = t / (t + 4) - 1 / 2",
        lambda x: (lambda t: (t + 0.5) * erfcx(t))(4 * (0.5 + x) / (0.5 - x)),
        *both(-0.5, 0.5),
    )
    ratio = "erfinv(t) / t, with w = -log(1 - t**2),"
    yield Series("erfinv", f"{ratio} in x = w", inverse_erf_ratio, *both(0, 6.25), centred=True)
    tail = (f"{ratio} over sqrt(w), in x = 1 / sqrt(w)", lambda u: inverse_erf_ratio(u**-2) * u)
    yield Series("erfinv_tail", *tail, *both(0.16, 0.4), centred=True)
    yield Series("erfinv_far", *tail, (0.098, 0.16), (0.0366, 0.16), centred=True)

    near = ("lgamma(1 + x) / (x (x - 1))", lambda x: mp.loggamma(1 + x) / (x * (x - 1)))
    yield Series("lgamma", *near, *both(0, 2), centred=True)
    yield Series(
        "stirling",
        "t (lgamma(t) - (t - 1 / 2) log(t) + t - log(2 pi) / 2) in x = 1 / t**2",
        of_root(lambda u: (mp.loggamma(1 / u) + (1 / u - 0.5) * mp.log(u) + 1 / u - mp.log(2 * mp.pi) / 2) / u),
        *both(0, 1 / 9),
        mp.sqrt,
    )
    yield from bessel(0)
    yield from bessel(1)


def fit(series: Series, interval: tuple[float, float], dtype: type[np.floating]) -> tuple[float, list[str]]:
    """The point to expand about, and the coefficients. Gram-Schmidt adds one power at a time."""
    low, high = map(mp.mpf, interval)
    centre = float(np.float16((low + high) / 2)) if series.centred else 0.0
    nodes = [(low + high) / 2 + (high - low) / 2 * mp.cospi(mp.mpf(2 * i + 1) / (2 * NODES)) for i in range(NODES)]
    values = np.array([series.function(x) for x in nodes])
    weights = np.array([mp.mpf(series.weight(x)) for x in nodes]) if series.weight else 1 / values
    rest, coefficients, basis = values * weights, np.zeros(NODES, object), []
    while max(abs(rest)) > float(np.finfo(dtype).eps) / 8:
        column, powers = weights * (np.array(nodes) - centre) ** len(basis), np.zeros(NODES, object)
        powers[len(basis)] = mp.mpf(1)
        for other, other_powers in basis:
            overlap = mp.fdot(column, other)
            column, powers = column - other * overlap, powers - other_powers * overlap
        length = mp.norm(list(column))
        basis.append((column / length, powers / length))
        share = mp.fdot(rest, basis[-1][0])
        rest, coefficients = rest - basis[-1][0] * share, coefficients + basis[-1][1] * share
    return centre, [str(dtype(float(coefficient))) for coefficient in coefficients[: len(basis)]]


def definition(series: Series) -> str:
    forms = [("single", series.single, np.float32), ("double", series.double, np.float64)]
    lines, calls = [f"def _{series.name}_series(x):", f"    # {series.meaning}"], []
    for name, interval, dtype in forms:
        if interval:
            centre, coefficients = fit(series, interval, dtype)
            wrapped = textwrap.wrap(" ".join(coefficients), 112, break_on_hyphens=False)
            lines += [f"    # From {interval[0]:.4g} to {interval[1]:.4g}", f'    {name}: tl.constexpr = """']
            lines += [*(f"        {line}" for line in wrapped), '    """']
            calls.append(f"return intrinsics.polynomial({f'x - {centre}' if centre else 'x'}, {name})")
    if len(calls) == 2:
        lines += ["    if x.dtype.is_fp32():", f"        {calls[0]}"]
    return "\n".join([*lines, f"    {calls[-1]}"])


if __name__ == "__main__":
    header = '"""Polynomials, as crates/front/fit_series.py writes them."""\n\nimport intrinsics\n\n'
    parts = [header + "import smalti.language as tl", *map(definition, all_series())]
    (pathlib.Path(__file__).parent / "src/prelude/series.py").write_text("\n\n\n".join(parts) + "\n")
