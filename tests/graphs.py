"""Builds small ONNX models for the engine's tests."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


class Graph:
    """`g.Add(x, 1.0)` adds a node and gives its output's name. An operand that is no name becomes a weight."""

    def __init__(self, opset=20):
        self.opset, self.nodes, self.weights, self.inputs = opset, [], [], []

    def input(self, name, shape, dtype="float32"):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, operator):
        def add(*operands, out=None, **attributes):
            out = out or f"v{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, list(map(self.name, operands)), [out], **attributes))
            return out

        return add

    def model(self, *outputs):
        """The outputs are float32."""
        ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, ports, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])

    def bytes(self, *outputs):
        return self.model(*outputs).SerializeToString()

    def reference(self, inputs, *outputs):
        return dict(zip(outputs, ReferenceEvaluator(self.model(*outputs)).run(None, inputs), strict=True))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def dense_layer():
    """y = relu(x @ w + b), which gives [10, 0, 16] for [1, 2]."""
    g = Graph()
    product = g.MatMul(g.input("x", ["batch", 2]), np.float32([[1, -2, 3], [4, -5, 6]]))
    g.Relu(g.Add(product, np.float32([1, 1, 1])), out="y")
    return g.model("y")
