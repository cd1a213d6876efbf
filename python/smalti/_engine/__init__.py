"""`smalti.Engine`: an ONNX model on a device, with NumPy arrays in and out."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..runtime._progress import Progress

_Path = str | os.PathLike[str]
_Array = np.ndarray[Any, Any]


class Port(NamedTuple):
    """An input or an output. A symbolic size is its name, and `shape` is None if not even the rank is declared."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None


class Layer(NamedTuple):
    """One step of a run. It is named after the last node that it covers, and `kind` reads like `matmul+bias+gelu`."""

    name: str
    kind: str
    shape: tuple[int, ...]


class Summary(NamedTuple):
    """Each run at a time needs an arena. The constants are the weights as the kernels read them."""

    layers: list[Layer]
    arena_bytes: int
    constant_bytes: int


class Engine:
    """Get one from `build` or `load`. Any number of threads may run it at once."""

    def __init__(self, native: _native.Engine) -> None:
        if not isinstance(native, _native.Engine):
            raise TypeError("use Engine.build(path) for an ONNX model, or Engine.load(path) for a saved engine")
        self._native = native
        self.device, self.precision = native.settings()
        self.inputs, self.outputs = (
            [Port(name, dtype, None if shape is None else tuple(shape)) for name, dtype, shape in ports]
            for ports in native.ports()
        )

    @classmethod
    def build(cls, path: _Path | bytes, device: object = None, precision: str = "fp32") -> Engine:
        """From an ONNX file, or from a model's bytes. The device is the best one unless it is named."""
        if isinstance(path, bytes):
            return cls(_native.Engine.from_onnx(path, _name(device), precision))
        return cls(_native.Engine.build(path, _name(device), precision))

    @classmethod
    def load(cls, path: _Path, device: object = None) -> Engine:
        """From a file that `save` wrote, on any device and with this release or an earlier one."""
        return cls(_native.Engine.load(path, _name(device)))

    @staticmethod
    def operators() -> list[str]:
        """The ONNX operators that are supported."""
        return _native.Engine.operators()

    def save(self, path: _Path) -> None:
        """The file appears whole or not at all."""
        self._native.save(path)

    def summary(self, inputs: Mapping[str, Any]) -> Summary:
        """What a run on such inputs would do and allocate. It compiles and allocates nothing."""
        layers, arena, constants = self._native.summary(_packed(inputs))
        return Summary([Layer(name, kind, tuple(shape)) for name, kind, shape in layers], arena, constants)

    def prepare(self, inputs: Mapping[str, Any]) -> None:
        """Compiles and allocates now what the first run on such inputs would. On a terminal it shows its progress."""
        with Progress("smalti") as progress:
            self._native.prepare(_packed(inputs), lambda done, total: progress.show("layer", done, total))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, _Array]:
        """Takes every input and gives every output, by name."""
        outputs = self._native.run(_packed(inputs))
        return {name: np.frombuffer(data, _dtype(dtype)).reshape(shape) for name, dtype, shape, data in outputs}

    def profile(self, inputs: Mapping[str, Any]) -> list[tuple[Layer, float]]:
        """Runs once, waiting for each layer, and gives its time in seconds."""
        return list(zip(self.summary(inputs).layers, self._native.profile(_packed(inputs)), strict=True))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return f"<smalti.Engine {inputs} -> {outputs}, {self.precision} on {self.device}>"


def _name(device: object) -> str | None:
    return None if device is None else str(device)


def _dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # NumPy knows the name once this is imported.
        __import__("ml_dtypes")
    return np.dtype(name)


def _packed(inputs: Mapping[str, Any]) -> list[tuple[str, str, tuple[int, ...], bytes]]:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"the inputs must be a dict of arrays by name, not {type(inputs).__name__}")
    arrays = ((name, np.asarray(value)) for name, value in inputs.items())
    native = ((name, it if it.dtype.isnative else it.astype(it.dtype.newbyteorder("="))) for name, it in arrays)
    return [(name, it.dtype.name, it.shape, it.tobytes()) for name, it in native]
