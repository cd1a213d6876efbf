"""ONNX's own node tests, and random graphs against its reference evaluator."""

import os
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import smalti
import smalti.onnx_backend
from graphs import Graph, normal

# What `docs/engine.md` lists as unsupported.
REFUSALS = re.compile(
    "these operators are not supported|element type \\d+ is not|is no tensor|training is not"
    "|MaxPool node .* its output 1|Resize node .*(cubic|crop|antialias|aspect|symmetric)"
)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def mend_the_dilated_pool(cases):
    """ONNX 1.24.0 counts the taps that `ceil_mode` puts beyond the padding, which 1.23.2 and ONNX Runtime do not.

    The one case that shows it has no padding. So its result is that of the same pool without `count_include_pad`.
    """
    name = "test_averagepool_3d_dilations_large_count_include_pad_is_{}_ceil_mode_is_True"
    wrong, twin = (next(case for case in cases if case.name == name.format(flag)) for flag in (1, 0))
    [([x], [published])] = wrong.data_sets
    [right] = ReferenceEvaluator(twin.model).run(None, {"x": as_array(x)})
    assert not np.allclose(as_array(published), right, wrong.rtol, wrong.atol), "ONNX has mended it: delete this"
    wrong.data_sets = [([x], [right])]


def check_case(case, device):
    prepared = smalti.onnx_backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for found, wanted in zip(prepared.run(list(map(as_array, inputs))), map(as_array, outputs), strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            rtol = case.rtol
            if wanted.dtype.name == "bfloat16":
                # As ONNX's own runner compares them.
                found, wanted, rtol = found.astype(np.float32), wanted.astype(np.float32), max(rtol, 2**-6)
            np.testing.assert_allclose(found, wanted, rtol, case.atol)


def test_onnx_node_tests():
    """Making the cases takes most of the time, so they are one test. `SMALTI_TEST_TARGETS` names other targets."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    mend_the_dilated_pool(cases)
    for device in os.environ.get("SMALTI_TEST_TARGETS", "interp").split():
        passed, failures = [], {}
        for case in cases:
            try:
                check_case(case, device)
                passed.append(case)
            except (AssertionError, smalti.SmaltiError) as error:
                if not (isinstance(error, smalti.ModelError) and REFUSALS.search(str(error))):
                    failures[case.name] = str(error)
        assert failures == {}
        assert len(passed) >= 1309
        assert {node.op_type for case in passed for node in case.model.graph.node} == set(smalti.Engine.operators())


def grow(g, values, rng):
    """Adds a random node on earlier values, and gives its name and its shape."""
    x, shape = rng.choice(values[-3:] if rng.random() < 0.7 else values)
    rank, axis = len(shape), rng.randrange(len(shape))

    def changed(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    def partner(fits):
        return rng.choice([value for value in values if len(value[1]) == rank and fits(value[1])])

    match rng.choice("unary binary binary weight reduce norm turn reshape slice pad join gather matmul pool".split()):
        case "unary":
            return getattr(g, rng.choice(["Relu", "Tanh", "Neg", "Sigmoid", "Gelu"]))(x), shape
        case "binary":
            y, other = partner(lambda other: all(a == b or 1 in (a, b) for a, b in zip(shape, other, strict=True)))
            return getattr(g, rng.choice(["Add", "Mul", "Sub", "Max"]))(x, y), np.broadcast_shapes(shape, other)
        case "weight":
            weight = normal(*[rng.choice([1, size]) for size in shape[axis:]], seed=rng.randrange(99))
            return getattr(g, rng.choice(["Add", "Mul"]))(x, weight), shape
        case "reduce":
            axes = sorted({axis, rng.randrange(rank)})
            reduced = tuple(1 if at in axes else size for at, size in enumerate(shape))
            return getattr(g, rng.choice(["ReduceMean", "ReduceMax", "ReduceL2"]))(x, axes), reduced
        case "norm":
            return g.Softmax(x, axis=axis), shape
        case "turn":
            order = rng.sample(range(rank), rank)
            return g.Transpose(x, perm=order), tuple(shape[at] for at in order)
        case "reshape":
            left, sizes = int(np.prod(shape)), []
            for _ in range(rng.randrange(4)):
                sizes.append(rng.choice([size for size in range(1, 13) if left % size == 0]))
                left //= sizes[-1]
            return g.Reshape(x, [*sizes, -1]), (*sizes, left)
        case "slice":
            start, step = rng.randrange(shape[axis]), rng.choice([1, 1, 2, -1, -2])
            end = 99999 if step > 0 else -99999
            return g.Slice(x, [start], [end], [axis], [step]), changed(len(range(shape[axis])[start:end:step]))
        case "pad":
            pads, mode = [rng.randrange(3), rng.randrange(3)], rng.choice(["constant", "constant", "edge"])
            return g.Pad(x, pads, 0.5, [axis], mode=mode), changed(shape[axis] + sum(pads))
        case "join":
            y, other = partner(lambda other: other == changed(other[axis]))
            return g.Concat(x, y, axis=axis), changed(shape[axis] + other[axis])
        case "gather":
            indices = [rng.randrange(-shape[axis], shape[axis]) for _ in range(rng.randrange(1, 5))]
            return g.Gather(x, indices, axis=axis), changed(len(indices))
        case "pool" if rank == 4 and rng.random() < 0.5:
            filters = rng.randrange(1, 6)
            weight, bias = normal(filters, shape[1], 3, 3) / np.float32(9 * shape[1]) ** 0.5, normal(filters)
            return g.Conv(x, weight, bias, pads=[1] * 4), (shape[0], filters, *shape[2:])
        case "pool" if rank == 4:
            return g.AveragePool(x, kernel_shape=[3, 2], pads=[1, 1, 1, 0]), shape
        case _ if rank > 1 and shape[-2] < 20 and rng.random() < 0.5:
            y, other = partner(lambda other: other[:-2] == shape[:-2] and other[-1] == shape[-1])
            turned = g.Transpose(y, perm=[*range(rank - 2), rank - 1, rank - 2])
            weights = g.Softmax(g.Mul(g.MatMul(x, turned), 1 / shape[-1]))
            return g.MatMul(weights, y), (*shape[:-1], other[-1])
        case _:
            width = rng.randrange(1, 9)
            return g.MatMul(x, normal(shape[-1], width) / np.float32(shape[-1]) ** 0.5), (*shape[:-1], width)


def check_random_graph(seed, device):
    rng, g = random.Random(seed), Graph()
    shape = tuple(rng.randrange(1, 7) for _ in range(rng.choice([2, 3, 4, 4])))
    values, inputs = [(g.input("x", shape), shape)], {"x": normal(*shape, seed=seed)}
    for _ in range(rng.randrange(2, 16)):
        values.append(grow(g, values, rng))
    outputs = list(dict.fromkeys([values[-1][0], rng.choice(values)[0]]))
    found = smalti.Engine.build(g.bytes(*outputs), device).run(inputs)
    for name, wanted in g.reference(inputs, *outputs).items():
        assert found[name].shape == wanted.shape, seed
        np.testing.assert_allclose(found[name], wanted, 1e-4, 2e-5 * max(1, np.abs(wanted).max()), err_msg=f"{seed=}")


@pytest.mark.parametrize(("device", "seeds"), [("interp", 200), ("sim:sm_90", 25), ("cpu", 3)])
def test_random_graphs(device, seeds):
    for seed in range(seeds):
        check_random_graph(seed, device)


def test_random_graphs_on_a_card(gpu):
    for seed in range(25):
        check_random_graph(seed, gpu)
