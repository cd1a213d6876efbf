"""ONNX's backend interface, on `smalti.Engine`. It needs the `onnx` package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from . import _native
from ._engine import Engine
from .errors import DeviceError, ModelError


class SmaltiRep(BackendRep):
    """A prepared model."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or the only input."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self.engine.inputs):
                raise ValueError(f"the model has {len(self.engine.inputs)} inputs, not {len(arrays)}")
            inputs = {port.name: array for port, array in zip(self.engine.inputs, arrays, strict=True)}
        outputs, names = self.engine.run(inputs), [port.name for port in self.engine.outputs]
        result: tuple[Any, ...] = namedtupledict("Outputs", names)(*(outputs[name] for name in names))
        return result


class SmaltiBackend(Backend):
    """A device is "CPU", "CUDA", "CUDA:1" or any other of smalti's targets."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, ordinal = device.lower().partition(":")
        if kind != "cuda":
            return kind in ("cpu", "interp", "sim")
        try:
            return int(ordinal or 0) < _native.gpu_count()
        except (DeviceError, ValueError):
            return False

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the operators, and the types of the inputs, outputs and weights, are supported."""
        try:
            cls.prepare(model, device, **kwargs)
        except (DeviceError, ModelError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> SmaltiRep:
        """It takes the keyword `precision`."""
        return SmaltiRep(Engine.build(model.SerializeToString(), device.lower(), kwargs.get("precision", "fp32")))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """It takes the keyword `opset_version`."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declare, number = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
        ports = [declare(name, number(array.dtype), array.shape) for name, array in arrays.items()]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", ports, results), opset_imports=[opset])
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(arrays)


is_compatible = SmaltiBackend.is_compatible
prepare = SmaltiBackend.prepare
run_model = SmaltiBackend.run_model
run_node = SmaltiBackend.run_node
supports_device = SmaltiBackend.supports_device
