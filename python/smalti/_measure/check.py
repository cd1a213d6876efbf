"""Compares an operator with PyTorch's in float64, on random inputs. The exit status is 1 if it is off.

An error is the largest difference, over the largest exact value.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch

from .. import ops
from . import cases

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


def error(got: torch.Tensor, exact: torch.Tensor) -> float:
    """Results that are nearly zero throughout, where terms cancel, are measured against 0.01."""
    return float((got.double() - exact).abs().max() / exact.abs().max().clamp(min=0.01)) if exact.numel() else 0.0


def main(arguments: Sequence[str]) -> int:
    parser = cases.parser("check", __doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args(arguments)
    operator, dtype = cases.OPERATORS[options.operator], options.dtype or "float32"
    settings = operator.settings(options.settings)
    case, failures = operator.case(**settings), 0
    parameters = [name for name in inspect.signature(getattr(ops, options.operator)).parameters if "shape" not in name]
    for device, name in cases.devices(options.device).items():
        print(f"{options.operator} {cases.spell(settings)}, {dtype}, on {device} ({name})", flush=True)
        inputs = case.inputs(cases.DTYPES[dtype], device, options.seed)
        torch.manual_seed(options.seed)
        gradient = torch.randn_like(case.ours(*inputs)) if options.backward else None
        ours = cases.results(case.ours, inputs, gradient)
        exact = cases.results(
            case.peer, [it.double() for it in inputs], None if gradient is None else gradient.double()
        )
        for what, got, want in zip(["result", *(f"gradient of {it}" for it in parameters)], ours, exact, strict=False):
            is_right = (off := error(got, want)) <= TOLERANCES[dtype]
            failures += not is_right
            print(f"  {what:20} error {off:8.1e}  limit {TOLERANCES[dtype]:.1e}  {'ok' if is_right else 'FAILED'}")
    return int(failures > 0)
