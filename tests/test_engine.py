"""The engine: what it fuses, its file, its commands and bad input."""

import concurrent.futures
import math
import random
import re

import numpy as np
import onnx
import pytest

import smalti
import smalti.onnx_backend
from conftest import ROOT
from graphs import Graph, dense_layer, normal
from smalti import Engine, ModelError

ONE_ROW = {"x": np.float32([[1, 2]])}


def check(g, out, inputs, device, precision="fp32"):
    """Gives the kinds of the layers."""
    engine, wanted = Engine.build(g.bytes(out), device, precision), g.reference(inputs, out)[out]
    tolerance = {"fp32": 1e-5, "fp16": 4e-3, "bf16": 3e-2}[precision] * np.abs(wanted).max()
    np.testing.assert_allclose(engine.run(inputs)[out], wanted, rtol=0, atol=tolerance, strict=True)
    return [layer.kind for layer in engine.summary(inputs).layers]


def residual_block():
    g = Graph()

    def normed(x, channels):
        y = g.Conv(x, normal(16, channels, 3, 3) / 8, pads=[1] * 4)
        return g.BatchNormalization(y, *(normal(16, seed=seed) for seed in range(3)), normal(16) ** 2 + 1)

    stem = g.Relu(normed(g.input("x", ["batch", 3, "side", "side"]), 3))
    pooled = g.GlobalAveragePool(g.Relu(g.Add(normed(stem, 16), stem)))
    return g, g.Gemm(g.Flatten(pooled), normal(10, 16), normal(10), transB=1), {"x": normal(2, 3, 9, 9)}


def encoder_layer():
    """As PyTorch's older exporter spells it, in primitives."""
    g = Graph(opset=13)
    x = g.Gather(normal(50, 32), g.input("ids", ["batch", "length"], "int64"))
    heads_shape = g.Concat(g.Slice(g.Shape(x), [0], [2]), [2, 16], axis=0)

    def linear(x, seed):
        return g.Add(g.MatMul(x, normal(32, 32, seed=seed) / 6), normal(32, seed=seed))

    orders = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]]
    q, k, v = (g.Transpose(g.Reshape(linear(x, seed), heads_shape), perm=it) for seed, it in enumerate(orders))
    mask = g.Mul(g.Sub(1.0, g.Unsqueeze(g.input("mask", ["batch", "length"]), [1, 2])), -1e4)
    heads = g.MatMul(g.Softmax(g.Add(g.Div(g.MatMul(q, k), 4.0), mask), axis=-1), v)
    y = linear(g.Reshape(g.Transpose(heads, perm=[0, 2, 1, 3]), g.Shape(x)), 3)
    y = g.Add(x, linear(g.Mul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), 0.5), 4))
    centered = g.Sub(y, g.ReduceMean(y, axes=[-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centered, 2.0), axes=[-1]), 1e-5))
    inputs = {"ids": np.arange(22).reshape(2, 11) * 2, "mask": np.float32(np.arange(11) < np.array([[11], [4]]))}
    return g, g.Mul(g.Div(centered, deviation), normal(32)), inputs


def test_a_convolution_takes_in_its_norm_and_its_activation(target):
    kinds = check(*residual_block(), target.name)
    assert kinds == ["elementwise", "conv+bias+relu", "conv+bias", "reduction", "matmul+bias"]


@pytest.mark.parametrize(("taps", "groups"), [(1, 1), (3, 1), (3, 2), (3, 32)])
def test_a_convolution_takes_in_a_residual(target, taps, groups):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", [2, 16, 5, 7]), normal(32, 16, 1, 1)))
    y = g.Conv(x, normal(32, 32 // groups, taps, taps) / 8, pads=[taps // 2] * 4, group=groups)
    y = g.BatchNormalization(y, *(normal(32, seed=seed) for seed in range(3)), normal(32) ** 2 + 1)
    y = g.Conv(g.Relu(g.Add(x, y)), normal(32, 32, 1, 1))
    precision = "fp32" if target.name in ("cpu", "interp") else "fp16"
    assert check(g, y, {"x": normal(2, 16, 5, 7)}, target.name, precision)[2] == "conv+bias+residual+relu"


@pytest.mark.parametrize("device", ["interp", "sim:sm_90"])
@pytest.mark.parametrize(
    ("shape", "change"),
    [
        ([2, 5, 16], lambda g, r: r),
        ([5, 16], lambda g, r: r),
        ([2, 5, 1], lambda g, r: r),
        ([3, 5, 16], lambda g, r: g.Slice(r, [1], [3])),
        ([2, 16, 5], lambda g, r: g.Transpose(r, perm=[0, 2, 1])),
    ],
)
def test_a_matmul_takes_in_a_residual_however_it_lies(device, shape, change):
    g = Graph()
    y = g.Add(g.MatMul(g.input("x", [2, 5, 8]), normal(8, 16)), normal(16))
    y = g.Tanh(g.Add(y, change(g, g.input("r", shape))))
    assert check(g, y, {"x": normal(2, 5, 8), "r": normal(*shape)}, device) == ["matmul+bias+residual+tanh"]


@pytest.mark.parametrize(("device", "precision"), [("interp", "fp32"), ("sim:sm_90", "fp32"), ("sim:sm_90", "fp16")])
@pytest.mark.parametrize(
    ("image", "taps", "strides", "pads"),
    [
        ((9, 11), (3, 5), [2, 3], [1, 2, 0, 1]),
        ((4, 3), (1, 3), [1, 1], [0] * 4),
        ((13,), (4,), [2], [3, 0]),
        ((12, 12), (7, 7), [2, 2], [3] * 4),
    ],
)
def test_a_convolution_of_few_channels(device, precision, image, taps, strides, pads):
    g = Graph()
    y = g.Conv(g.input("x", [2, 3, *image]), normal(5, 3, *taps), strides=strides, pads=pads)
    assert "conv" in check(g, y, {"x": normal(2, 3, *image)}, device, precision)


def test_attention_gelu_and_layer_norm_are_found_in_primitives(target):
    kinds = check(*encoder_layer(), target.name)
    assert sorted(kinds) == sorted(
        [*["elementwise"] * 2, "matmul+bias", "attention+mask", "matmul+bias+gelu", "matmul+bias+residual", "reduction"]
    )


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("source", "products"), [("x", 1), ("other", 2)])
def test_the_projections_of_one_tensor_are_one_matmul(source, products, has_bias):
    g, inputs = Graph(), {"x": normal(2, 5, 8), "other": normal(2, 5, 8, seed=1)}
    g.input("x", [2, 5, 8]), g.input("other", [2, 5, 8])

    def heads(x, depth, seed, order):
        y = g.MatMul(x, g.Transpose(normal(3 * depth, 8, seed=seed) / 3))
        return g.Transpose(g.Reshape(g.Add(y, normal(3 * depth)) if has_bias else y, [2, 5, 3, depth]), perm=order)

    scores = g.MatMul(heads(source, 4, 0, [0, 2, 1, 3]), heads("x", 4, 1, [0, 2, 3, 1]))
    kinds = check(g, g.MatMul(g.Softmax(scores), heads("x", 6, 2, [0, 2, 1, 3])), inputs, "interp")
    assert "attention" in kinds and sum(kind.startswith("matmul") for kind in kinds) == products


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("model", [residual_block, encoder_layer])
def test_narrow_precisions_keep_the_models_types_at_its_ends(model, precision):
    assert check(*model(), "sim:sm_90", precision)


def test_a_norm_in_fp16_sums_in_float32():
    g = Graph()
    y = g.LayerNormalization(g.MatMul(g.input("x", [2, 8]), normal(8, 64) * 300), np.ones(64, np.float32))
    assert check(g, y, {"x": normal(2, 8)}, "interp", "fp16")[-1] == "reduction"


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
def test_a_sum_beyond_float16_is_stored_in_float32(reduction):
    g = Graph()
    x = g.MatMul(g.input("x", [2, 8]), normal(8, 64) * 300)
    norms = g.Sqrt(getattr(g, reduction)(g.Mul(x, x), [-1], keepdims=0))
    check(g, g.Div(x, g.Unsqueeze(norms, [-1])), {"x": normal(2, 8)}, "interp", "fp16")


def test_a_pool_in_fp16_stores_what_the_matmul_after_it_reads():
    assert check(*residual_block(), "interp", "fp16")[-2:] == ["reduction", "matmul+bias"]


@pytest.mark.parametrize("device", ["interp", "sim:sm_90"])
def test_a_scale_that_keeps_a_product_within_float16_still_does(device):
    g = Graph()
    a, b = g.input("a", [4, 64]), g.input("b", [64, 4])
    for y in g.MatMul(g.Mul(a, 1e-3), b), g.Gemm(a, b, alpha=1e-3):
        check(g, y, {"a": normal(4, 64) + 100, "b": normal(64, 4) + 100}, device, "fp16")


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(
    ("activate", "kind"),
    [
        (lambda g, x: g.Clip(x, 0.0, 6.0), "conv+bias+relu6"),
        (lambda g, x: g.Clip(x, 0.0, 5.0), "conv+bias"),
        (lambda g, x: g.HardSwish(x), "conv+bias+hardswish"),
        (lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=1 / 6)), "conv+bias+hardswish"),
        (lambda g, x: g.Mul(x, g.HardSigmoid(x)), "conv+bias"),
        (lambda g, x: g.Mul(g.Sigmoid(x), x), "conv+bias+silu"),
    ],
)
def test_a_convolution_takes_in_the_activations_of_mobile_networks(target, activate, kind, groups):
    g = Graph()
    y = g.Conv(g.input("x", [1, 16, 5, 7]), normal(16, 16 // groups, 3, 3), pads=[1] * 4, group=groups)
    y = g.BatchNormalization(y, *(normal(16, seed=seed) for seed in range(3)), normal(16) ** 2 + 1)
    y = g.Conv(activate(g, y), normal(8, 16, 1, 1))
    precision = "fp32" if target.name in ("cpu", "interp") else "fp16"
    assert check(g, y, {"x": normal(1, 16, 5, 7)}, target.name, precision)[1] == kind


@pytest.mark.parametrize("keeps", [0, 1])
def test_a_log_softmax_in_primitives_keeps_small_probabilities(target, keeps):
    g, x = Graph(), np.float32([[0, -18, -18], [5, 5, 4], [1, -np.inf, -np.inf], [np.nan, 0, 0]])
    scores = g.input("x", [4, 3])
    y = g.Log(g.ReduceSum(g.Exp(g.Sub(scores, g.ReduceMax(scores, [1]))), [1], keepdims=keeps))
    found = Engine.build(g.bytes(y), target.name).run({"x": x})[y]
    wanted = np.log(np.exp(np.float64(x - x.max(1, keepdims=True))).sum(1))
    np.testing.assert_allclose(found.ravel(), wanted, 1e-5, 0 if keeps else 1e-7)


@pytest.mark.parametrize(("weight", "kind"), [(0.044715, "matmul+bias+gelu_tanh"), (0.045, "elementwise")])
@pytest.mark.parametrize("spelling", ["power", "products", "factored"])
def test_the_tanh_gelu_is_found_in_primitives(spelling, weight, kind):
    g, slope = Graph(), math.sqrt(2 / math.pi)
    x = g.Reshape(g.Gemm(g.input("x", [6, 8]), normal(8, 16), normal(16)), [2, 3, 16])
    if spelling == "factored":
        inner = g.Mul(g.Mul(x, slope), g.Add(1.0, g.Mul(g.Mul(weight, x), x)))
    else:
        inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0) if spelling == "power" else g.Mul(x, g.Mul(x, x)), weight)), slope)
    assert check(g, g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0)), {"x": normal(6, 8)}, "interp")[-1] == kind


@pytest.mark.parametrize("is_attention", [False, True])
def test_a_model_in_float16_may_scale_operands_whose_product_would_overflow(is_attention):
    g, x = Graph(), {"x": np.float16(normal(2, 4, 64) + 100)}
    scaled = g.Mul(g.input("x", [2, 4, 64], "float16"), np.float16(2**-10))
    y = g.MatMul(scaled, g.Transpose(scaled, perm=[0, 2, 1]))
    y = g.Cast(g.MatMul(g.Softmax(y), "x") if is_attention else y, to=onnx.TensorProto.FLOAT)
    assert check(g, y, x, "interp", "fp16")[0] == ("attention" if is_attention else "elementwise")


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize(("pads", "counts_padding"), [(0, False), (0, True), (1, False), (1, True)])
def test_an_average_never_counts_taps_beyond_the_padding(dilation, pads, counts_padding):
    g, x = Graph(), normal(1, 2, 10)
    window = {"kernel_shape": [3], "strides": [4], "dilations": [dilation], "pads": [pads] * 2}
    y = g.AveragePool(g.input("x", [1, 2, 10]), ceil_mode=1, count_include_pad=int(counts_padding), **window)
    padded = np.pad(x, [(0, 0), (0, 0), (pads, pads)], constant_values=0 if counts_padding else np.nan)
    wanted = [np.nanmean(padded[..., at : at + 3 * dilation : dilation], -1) for at in (0, 4, 8)]
    found = Engine.build(g.bytes(y), "interp").run({"x": x})[y]
    np.testing.assert_allclose(found, np.stack(wanted, -1), 1e-5, 1e-7)


def float16_softmax(x, device):
    g = Graph()
    y = g.Cast(g.Softmax(g.input("x", x.shape, "float16")), to=onnx.TensorProto.FLOAT)
    return np.float16(Engine.build(g.bytes(y), device).run({"x": x})[y])


def test_a_softmax_in_float16_divides_float16_numbers(target):
    x = np.float16(np.round(normal(9, 7) * 64) / 64)
    powers = np.float16(np.exp(np.float64(x - x.max(1, keepdims=True))))
    totals = np.float16(np.float64(powers).sum(1, keepdims=True))
    np.testing.assert_array_equal(float16_softmax(x, target.name), powers / totals)


@pytest.mark.parametrize("others", [0, -17.5])
def test_a_softmax_in_float16_keeps_the_range_of_float32(others):
    """Either the total would overflow, or all of its terms but one would vanish."""
    x = np.full(2**17, others, np.float16)
    x[0] = 0
    powers = np.exp(np.float64(x))
    np.testing.assert_allclose(float16_softmax(x, "interp"), np.float16(powers / powers.sum()), rtol=1e-3)


def test_a_layer_is_named_after_its_own_last_node():
    g = Graph()
    normed = g.LayerNormalization(g.input("x", [2, 8]), normal(8))
    y = g.Relu(g.MatMul(normed, normal(8, 8)))
    layers = Engine.build(g.bytes(y), "interp").summary({"x": normal(2, 8)}).layers
    assert [(layer.name, layer.kind) for layer in layers] == [(normed, "reduction"), (y, "matmul+relu")]


def test_a_bias_before_a_split_joins_its_matmul():
    g = Graph()
    whole = g.Reshape(g.Gemm(g.input("x", [10, 8]), normal(8, 24) / 3, normal(24)), [2, 5, 24])
    g.nodes.append(onnx.helper.make_node("Split", [whole], ["q", "k", "v"], axis=2, num_outputs=3))
    y = g.MatMul(g.Softmax(g.MatMul("q", g.Transpose("k", perm=[0, 2, 1]))), "v")
    assert check(g, y, {"x": normal(10, 8)}, "interp") == ["matmul+bias", "attention"]


@pytest.mark.parametrize("name", ["?", "None", "-1"])
def test_sizes_that_are_declared_unknown_may_differ(name):
    g = Graph()
    check(g, g.Relu(g.input("x", [name, name])), {"x": normal(2, 3)}, "interp")


def test_an_input_may_be_any_dense_tensor_on_the_host():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1.0, 2], [3, 4]])
    for tensor in x.T, x.clone().requires_grad_(), x._neg_view(), x.bfloat16():
        g = Graph()
        y = g.Cast(g.input("x", [2, 2], str(tensor.dtype).removeprefix("torch.")), to=onnx.TensorProto.FLOAT)
        assert Engine.build(g.bytes(y), "interp").run({"x": tensor})[y].tolist() == tensor.tolist()


def test_gelu_is_exact_to_float32_everywhere(target):
    g, x = Graph(), np.float32([*np.linspace(-20, 20, 4001), 1e-30, -1e-30, 3e38, -3e38, np.inf, np.nan])
    found = Engine.build(g.bytes(g.Gelu(g.input("x", x.shape), out="y")), target.name).run({"x": x})["y"]
    np.testing.assert_allclose(found, [it * math.erfc(-it / 2**0.5) / 2 for it in x.tolist()], rtol=2.4e-7, atol=1e-7)


def test_what_is_spelled_twice_is_computed_once():
    g, inputs = Graph(), {"x": normal(4, 8)}
    x = g.input("x", [4, 8])
    products = [g.MatMul(g.Exp(g.Mul(x, by)), normal(8, 8, seed=seed)) for seed, by in enumerate([0.5, 0.5, 0.25])]
    assert check(g, g.Max(*products), inputs, "interp").count("elementwise") == 3


@pytest.mark.parametrize(
    ("device", "image", "filters", "pads"),
    [
        ("cpu", (2, 48, 7, 9), 64, [1] * 4),
        ("interp", (1, 32, 9, 12), 96, [0] * 4),
        ("interp", (4, 80, 4, 2), 32, [2, 0, 1, 3]),
    ],
)
def test_a_cpu_transforms_a_convolution_of_nine_taps(device, image, filters, pads):
    g, x = Graph(), normal(*image)
    y = g.Conv(g.input("x", image), normal(filters, image[1], 3, 3), normal(filters), pads=pads)
    y = g.Relu(g.Add(y, g.Conv("x", normal(filters, image[1], 3, 3, seed=1), pads=pads)))
    y = g.Transpose(y, perm=[0, 2, 3, 1])
    assert "conv+bias+residual+relu" in check(g, y, {"x": x}, device)
    engine = Engine.build(g.bytes(y), device)
    assert engine.summary({"x": x}).constant_bytes == 4 * filters * (2 * 16 * image[1] + 1)
    x[0, 0, 2, 1] = np.nan
    np.testing.assert_array_equal(np.isnan(engine.run({"x": x})[y]), np.isnan(g.reference({"x": x}, y)[y]))


def test_a_long_chain_is_a_few_kernels():
    g = Graph()
    x = g.input("x", [1, 64])
    for _ in range(1000):
        x = g.Relu(g.Add(x, 1.0))
    engine, inputs = Engine.build(g.bytes(x), "cpu"), {"x": np.zeros((1, 64), np.float32)}
    assert (engine.run(inputs)[x] == 1000).all()
    assert len(engine.summary(inputs).layers) < 25


def test_shapes_that_alternate_compile_once():
    g = Graph()
    engine = Engine.build(g.bytes(g.Conv(g.input("x", ["b", 3, "h", "h"]), np.ones((1, 3, 3, 3), "f"), out="y")), "cpu")
    compilations = []
    for _ in range(2):
        for batch, side in [(1, 256), (3, 288), (1, 320)]:
            y = engine.run({"x": np.ones((batch, 3, side, side), np.float32)})["y"]
            assert y.shape == (batch, 1, side - 2, side - 2) and (y == 27).all()
        compilations.append(smalti._native.library_compilations())
    assert compilations[0] == compilations[1]


def test_a_shape_may_depend_on_an_inputs_values():
    g = Graph()
    engine = Engine.build(g.bytes(g.Reshape(g.input("x", [6]), g.input("to", [2], "int64"), out="y")), "interp")
    to = np.zeros(2, np.int64)
    for shape in [(2, 3), (3, 2), (2, 3)]:
        to[:] = shape
        np.testing.assert_array_equal(engine.run({"x": normal(6), "to": to})["y"], normal(6).reshape(shape))


def test_threads_share_an_engine_and_its_oldest_plans_go():
    engine = Engine.build(dense_layer().SerializeToString(), "interp")

    def run(turn):
        y = engine.run({"x": np.tile(np.float32([turn, 0]), (1 + turn % 20, 1))})["y"]
        return y.tolist() == [[turn + 1, 0, 3 * turn + 1]] * (1 + turn % 20)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(1, 120)))


def test_an_index_out_of_range_is_an_error_and_the_engine_lives_on(target):
    g = Graph()
    engine = Engine.build(g.bytes(g.Gather(normal(5, 3), g.input("i", [2], "int64"), out="y")), target.name)
    for index in (5, -6, 2**40):
        with pytest.raises(ValueError, match="an index is out of range"):
            engine.run({"i": [0, index]})
    np.testing.assert_array_equal(engine.run({"i": [4, -5]})["y"], normal(5, 3)[[4, 0]])


def test_the_first_version_of_the_file_opens(target):
    engine = Engine.load(ROOT / "tests/stored/version1.engine", target.name)
    assert (engine.inputs, engine.precision) == ([("x", "float32", ("batch", 2))], "fp32")
    assert engine.run(ONE_ROW)["y"].tolist() == [[10, 0, 16]]


def with_external_data(folder):
    onnx.save(dense_layer(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


def test_a_saved_engine_holds_everything_and_loads_on_another_device(tmp_path):
    Engine.build(with_external_data(tmp_path), "sim:sm_90", "fp16").save(tmp_path / "m.engine")
    (tmp_path / "m.data").unlink()
    engine = Engine.load(tmp_path / "m.engine", "interp")
    assert (engine.precision, engine.run(ONE_ROW)["y"].tolist()) == ("fp16", [[10, 0, 16]])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.engine", "m.onnx"]


@pytest.mark.parametrize("name", ["m.onnx", "m.data"])
def test_an_engine_never_replaces_its_model(tmp_path, name):
    engine, before = Engine.build(with_external_data(tmp_path), "interp"), (tmp_path / name).read_bytes()
    with pytest.raises(ValueError, match="is part of the model"):
        engine.save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize("location", ["../m.data", "{root}/m.data", "link"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(root=tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link").symlink_to(tmp_path / "m.data")
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        Engine.build(tmp_path / "inner/m.onnx", "interp")


def test_a_damaged_engine_is_refused(tmp_path):
    whole, path = (ROOT / "tests/stored/version1.engine").read_bytes(), tmp_path / "m.engine"
    flipped = (whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(len(whole)))
    for damaged in [*(whole[:end] for end in range(len(whole))), *flipped, dense_layer().SerializeToString()]:
        path.write_bytes(damaged)
        with pytest.raises(ModelError, match=r"m\.engine: .*(no smalti engine|cut short|checksum|format version)"):
            Engine.load(path, "interp")


def test_a_large_engine_is_read_in_parts_and_each_is_checked(tmp_path):
    g, path, table = Graph(), tmp_path / "m.engine", np.arange(11 << 20, dtype=np.float32)
    Engine.build(g.bytes(g.Gather(table, g.input("i", [2], "int64"), out="y")), "interp").save(path)
    assert Engine.load(path, "interp").run({"i": [1, -1]})["y"].tolist() == [1, table[-1]]
    whole = bytearray(path.read_bytes())
    for at in (100, 20 << 20, -1):
        whole[at] ^= 1
        path.write_bytes(whole)
        whole[at] ^= 1
        with pytest.raises(ModelError, match="checksum"):
            Engine.load(path, "interp")


def test_a_malformed_model_says_why():
    def refusal(model):
        with pytest.raises(ModelError) as raised:
            Engine.build(model, "interp").run({"x": normal(2)})
        return str(raised.value)

    def graph():
        g = Graph()
        g.input("x", [2])
        return g

    assert "no ONNX model" in refusal(b"") and "no ONNX model" in refusal(b"\x89PNG\r\n")
    assert "cut short" in refusal(dense_layer().SerializeToString()[:60])
    g = graph()
    assert refusal(g.bytes(g.TopK(g.Relu(g.Det("x"))))).endswith("operators are not supported: Det, TopK")
    g = graph()
    assert "cycle" in refusal(g.bytes(g.Relu(g.Add("x", "y"), out="y")))
    g = graph()
    assert 'attribute "slope" is not supported' in refusal(g.bytes(g.Relu("x", slope=2)))
    g = graph()
    assert "over 2**40 elements" in refusal(g.bytes(g.Expand("x", [2**29, 2**29, 2])))
    huge = dense_layer()
    huge.graph.initializer[0].dims[0] = 2**29
    assert re.search('"w0".* needs 6442450944 bytes, and there are 24', refusal(huge.SerializeToString()))


def test_mutated_models_never_panic():
    rng, outcomes = random.Random(0), set()
    for g, out, inputs in (residual_block(), encoder_layer()):
        whole = g.bytes(out)
        # The weights' values are most of the bytes, and mean nothing to the structure.
        values = [(whole.find(it.raw_data), len(it.raw_data)) for it in g.weights if it.data_type == 1]
        places = sorted(set(range(len(whole))).difference(*(range(start, start + size) for start, size in values)))
        for _ in range(600):
            mutated = bytearray(whole)
            mutated[rng.choice(places)] = rng.choice([0, 1, 2, 3, 49, 50, 127, 255, rng.randrange(256)])
            try:
                Engine.build(bytes(mutated), "interp").summary(inputs)
                outcomes.add("planned")
            except ValueError:
                outcomes.add("refused")
    assert outcomes == {"planned", "refused"}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, 'the input "x" is missing'),
        ({"X": np.float32([[1, 2]])}, 'no input "X": its inputs are "x"'),
        ({"x": np.float64([[1, 2]])}, 'the input "x" must be float32, not float64'),
        ({"x": np.float32([[1, 2, 3]])}, r"must have the shape \[batch=1, 2\], not \[1, 3\]"),
        ({"x": [["a", "b"]]}, 'the input "x": arrays of str32 are not supported'),
    ],
)
def test_a_wrong_input_is_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        Engine.build(dense_layer().SerializeToString(), "interp").run(inputs)


def test_the_backend_runs_a_node():
    (y,) = smalti.onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.int32([1, -2])], "interp")
    assert y.tolist() == [-1, 2] and smalti.onnx_backend.supports_device("CPU")


def test_the_manual_lists_the_operators():
    listed = re.search(r"(?s)## Operators\n\n(.*?)\.\n", (ROOT / "docs/engine.md").read_text())[1]
    assert re.findall(r"\w+", listed) == Engine.operators()


def test_build_and_infer(python, tmp_path):
    def smalti(line, status=0):
        done = python("-m", "smalti", *line.split(), "--device", "interp", status=status)
        return done.stderr if status else done.stdout

    onnx.save(dense_layer(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.asfortranarray([[1, 2], [0, 0]], ">f4"))
    np.savez_compressed(tmp_path / "x.npz", **ONE_ROW)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "x.npz").read_bytes()[:-30])
    assert "1 layer on interp" in smalti("build m.onnx -o m.engine --shape x=4x2")
    assert "matmul+bias+relu" in smalti("infer m.engine x=x.npy -o y.npz --profile")
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [[10, 0, 16], [1, 1, 1]]
    assert "[[10.  0. 16.]]" in smalti("infer m.onnx x.npz")
    assert smalti("infer m.engine cut.npz", status=1).startswith("error: cut.npz cannot be read")
    assert "would be overwritten" in smalti("build m.onnx -o ./m.onnx", status=1)
    assert 'precision "int4" is not supported' in smalti("build m.onnx -o m.engine --precision int4", status=1)
