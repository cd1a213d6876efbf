"""The roofline of one device, as SVG."""

from __future__ import annotations

import math
from html import escape

from .report import Section, scaled
from .roofline import Roof

_LEFT, _RIGHT, _TOP, _BOTTOM = 96, 740, 24, 320


def roofline(numbered: list[tuple[int, Section]]) -> str:
    """Both axes are logarithmic. A kernel with no arithmetic has no place on them."""
    points = [
        (number, it.kernel.name, it.kernel.flops / it.kernel.moved_bytes, it.kernel.flops / it.kernel.timing.seconds)
        for number, it in numbered
        if it.kernel.timing and it.kernel.flops and it.kernel.moved_bytes
    ]
    roofs: list[Roof] = sorted({section.roof for _, section in numbered if section.roof})
    intensities = [point[2] for point in points] + [roof.flops / roof.bytes for roof in roofs]
    left, right = _decades([min(intensities) / 3, max(intensities) * 8])
    rates = [point[3] for point in points] + [roofs[0].bytes * 10**left, 2 * max(roof.flops for roof in roofs)]
    low, high = _decades(rates)

    def x(intensity: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log10(intensity) - left) / (right - left), 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(rate) - low) / (high - low), 1)

    parts = []
    for value in (10.0**power for power in range(left, right + 1)):
        parts.append(f'<path class="grid" d="M{x(value)} {_TOP}V{_BOTTOM}"/>')
        parts.append(f'<text x="{x(value)}" y="{_BOTTOM + 18}" text-anchor="middle">{value:g}</text>')
    for value in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{scaled(value, "FLOP/s")}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 38}" text-anchor="middle">FLOP for each byte</text>')
    for roof in roofs:
        corner = f"{x(roof.flops / roof.bytes)} {y(roof.flops)}"
        parts.append(f'<path class="roof" d="M{_LEFT} {y(roof.bytes * 10**left)}L{corner}H{_RIGHT}"/>')
        label = f"{scaled(roof.flops, 'FLOP/s')} in {escape(roof.arithmetic)}"
        parts.append(
            f'<text x="{x(roof.flops / roof.bytes) - 8}" y="{y(roof.flops) - 2}" text-anchor="end">{label}</text>'
        )
    slope = y(roofs[0].bytes * 10 ** (left + 0.5)) - 8
    parts.append(f'<text x="{_LEFT + 6}" y="{slope}">{scaled(roofs[0].bytes, "B/s")}</text>')
    for number, name, intensity, rate in points:
        parts.append(
            f'<a href="#kernel-{number}" class="point"><title>{escape(name)}: {scaled(rate, "FLOP/s")}</title>'
            f'<circle cx="{x(intensity)}" cy="{y(rate)}" r="9"/>'
            f'<text x="{x(intensity)}" y="{y(rate) + 4}" text-anchor="middle">{number}</text></a>'
        )
    return f'<svg viewBox="0 0 {_RIGHT + 24} {_BOTTOM + 48}" role="img" aria-label="Roofline">{"".join(parts)}</svg>'


def _decades(values: list[float]) -> tuple[int, int]:
    return math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
