"""`smalti.ops` as PyTorch's custom operators, on NumPy arrays, with bad input, and on huge tensors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from smalti import ops
from test_huge_tensors import huge


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


QKV = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)
#: The shapes of each operator's tensors, and its other arguments.
OPERATORS = {
    "attention": ((*QKV, (5, 7)), (None, False, None, 0.0, False)),
    "cdist": (((2, 5, 3), (4, 3)), (1.0, 0.0)),
    "conv2d": (((2, 3, 5, 5), (4, 3, 2, 2), (4,)), ([1, 0, 0, 1] * 2, 1, None, False)),
    "matmul": (((2, 5, 3), (3, 4), (4,)), ("relu", None, False)),
    "norm": (((2, 5, 3), (3,), (3,)), (1e-5, True)),
    "softmax": (((2, 5, 3),), (2,)),
}


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    """These tests are about the calls, so no time goes on compiling C."""
    monkeypatch.setenv("SMALTI_TARGET", "interp")


@pytest.mark.parametrize("name", list(OPERATORS))
def test_opcheck(name):
    shapes, settings = OPERATORS[name]
    torch.library.opcheck(getattr(torch.ops.smalti, name).default, (*(leaf(*shape) for shape in shapes), *settings))


def test_opcheck_of_out():
    arguments = torch.randn(5, 3), torch.randn(3, 4), torch.empty(5, 4), None, None, False
    torch.library.opcheck(torch.ops.smalti.matmul_out.default, arguments)


def model(library, image, filters, weight, gain):
    x = library.conv2d(image, filters, padding="same").flatten(2).mT
    x = library.layer_norm(library.matmul(x, weight), (8,), gain)[:, None]
    x = library.attention(x, x, x, is_causal=True)[:, 0]
    return library.softmax(library.cdist(library.rms_norm(x, (8,), gain), weight, 3), -1)


class Torch:
    attention, cdist, conv2d, layer_norm = F.scaled_dot_product_attention, torch.cdist, F.conv2d, F.layer_norm
    matmul, rms_norm, softmax = torch.matmul, F.rms_norm, torch.softmax


def test_torch_compile_has_no_graph_break():
    compiled = torch.compile(lambda *inputs: model(ops, *inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (2, 3):
        inputs = leaf(batch, 5, 4, 6), leaf(7, 5, 3, 3), leaf(7, 8), leaf(8)
        got, want = compiled(*inputs), model(Torch, *inputs)
        gradients = [torch.autograd.grad(it.square().sum(), inputs) for it in (got, want)]
        torch.testing.assert_close((got, gradients[0]), (want, gradients[1]), rtol=1e-3, atol=1e-4)


def test_autocast_gives_the_types_of_pytorch():
    x, image, filters = leaf(1, 4, 8), leaf(1, 2, 4, 4), leaf(2, 2, 3, 3)
    half = x.bfloat16()
    calls = [("attention", x, x, half), ("cdist", half, half), ("conv2d", image, filters), ("matmul", x, half.mT)]
    calls += [("softmax", half, -1), ("layer_norm", half, (8,)), ("matmul", x.double(), x.double().mT)]
    for name, *arguments in calls:
        with torch.autocast("cpu", torch.bfloat16):
            got, want = getattr(ops, name)(*arguments), getattr(Torch, name)(*arguments)
        torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)
        leaf_of = filters if name == "conv2d" else x
        assert torch.autograd.grad(got.sum(), leaf_of, retain_graph=True)[0].dtype == torch.float32


def test_whatever_watches_pytorch_sees_the_operators():
    x = torch.randn(3, 4)
    traced = make_fx(lambda x: ops.softmax(x))(x)
    assert "smalti.softmax" in traced.code
    assert ops.softmax(x.to("meta")).shape == x.shape
    torch.testing.assert_close(torch.vmap(ops.softmax)(x), x.softmax(1))
    negated = torch.complex(x, x).conj().imag
    torch.testing.assert_close(ops.softmax(negated), (-x).softmax(1))
    with torch.inference_mode():
        torch.testing.assert_close(ops.softmax(x), x.softmax(1))


def test_a_second_derivative_is_right_or_refused():
    a, b = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradgradcheck(lambda a, b: ops.matmul(a, b, activation="tanh"), (a, b), fast_mode=True)
    (gradient,) = torch.autograd.grad(ops.cdist(a, b).sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="cdist_backward"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_derivative_is_refused():
    x, forward_ad = torch.randn(3, 4), torch.autograd.forward_ad
    with pytest.raises(NotImplementedError, match="softmax has no forward-mode derivative"):
        torch.func.jacfwd(torch.vmap(ops.softmax))(x)
    with forward_ad.dual_level():
        torch.testing.assert_close(ops.softmax(x), x.softmax(1))
        with pytest.raises(NotImplementedError, match="cdist has no forward-mode derivative"):
            ops.cdist(x, forward_ad.make_dual(x, x))


def test_gradients_that_have_no_memory():
    x, jacobian = leaf(3, 4), torch.autograd.functional.jacobian
    assert not torch.autograd.grad(ops.softmax(x).sgn().sum(), x)[0].any()
    torch.testing.assert_close(jacobian(ops.softmax, x, vectorize=True), jacobian(lambda x: x.softmax(1), x))


def test_numpy_arrays_need_no_pytorch(python):
    program = """
        import sys
        sys.modules["torch"] = None
        import numpy as np
        import smalti

        x = np.arange(12.0).reshape(3, 4)
        print(smalti.ops.cdist(x, x[::-1], 1)[0], smalti.ops.matmul(x[0], x.T.astype(">f8")))
    """
    assert python(program=program).stdout == "[32. 16.  0.] [14. 38. 62.]\n"


def test_numpy_arrays_give_what_tensors_give():
    inputs = [torch.randn(shape) for shape in ((2, 5, 4, 6), (7, 5, 3, 3), (7, 8), (8,))]
    image, filters, weight, gain = (it.numpy() for it in inputs)
    x = ops.conv2d(np.asfortranarray(image), filters, padding="same").reshape(2, 7, 24).transpose(0, 2, 1)
    x = ops.layer_norm(ops.matmul(x, weight, out=np.empty((2, 24, 8), "f")[:, ::-1]), 8, gain)
    x = ops.softmax(ops.cdist(ops.rms_norm(ops.attention(x, x, x, is_causal=True), 8, gain), weight, 3))
    torch.testing.assert_close(torch.from_numpy(x), model(Torch, *inputs), rtol=1e-3, atol=1e-4)


M, IMAGE, HEADS = torch.ones(3, 4), torch.ones(1, 4, 5, 5), torch.ones(1, 4, 3, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.cdist(M, M, 0), ValueError, "p must be above 0"),
        (lambda: ops.cdist(M, M, float("nan")), ValueError, "p must be above 0"),
        (lambda: ops.cdist(M, M, "2"), TypeError, "p must be a number"),
        (lambda: ops.cdist(M, M.T), ValueError, "y must have 4 columns"),
        (lambda: ops.cdist(M, M.double()), TypeError, "y must be float32, not float64"),
        (lambda: ops.cdist(M.int(), M), TypeError, "x must be float16 or"),
        (lambda: ops.cdist(M, M.numpy()), TypeError, "y must be a tensor, as x is"),
        (lambda: ops.cdist([1.0], M), TypeError, "x must be a tensor or a NumPy array"),
        (lambda: ops.cdist(M, M[0]), ValueError, "y must have 2 or more axes"),
        (lambda: ops.cdist(M, M.to("meta")), ValueError, "y must be on cpu, as x is"),
        (lambda: ops.cdist(M.expand(2, 3, 4), M.expand(3, 3, 4)), ValueError, "the batch axes of y"),
        (lambda: ops.cdist(M, M.to_sparse()), TypeError, "y must be a dense tensor, not torch.sparse_coo"),
        (lambda: ops.matmul(M, M.T, out_dtype="float16"), TypeError, "out_dtype must be a torch.dtype"),
        (lambda: ops.matmul(np.eye(2), np.eye(2), out_dtype=M.dtype), TypeError, "out_dtype must be a NumPy type"),
        (lambda: ops.matmul(np.eye(2) > 0, np.eye(2) > 0), TypeError, "a must be float16 or .*, not bool"),
        (lambda: ops.matmul(M, M), ValueError, "b must have 4 rows"),
        (lambda: ops.matmul(M, M.T, out=M), ValueError, r"out must have the shape \[3, 3\]"),
        (lambda: ops.matmul(M, M.T, out=torch.ones(3).expand(3, 3)), ValueError, "out must not overlap itself"),
        (lambda: ops.matmul(M, leaf(4, 4), out=M), ValueError, "out cannot be used where a gradient"),
        (lambda: ops.matmul(M, M.T, bias=M[0]), ValueError, r"bias must have the shape \[3\]"),
        (lambda: ops.matmul(M, M.T, activation="mish"), ValueError, "activation must be one of relu,"),
        (lambda: ops.matmul(M.char(), M.T.char(), activation="gelu"), ValueError, "the only activation"),
        (lambda: ops.attention(HEADS, HEADS[:, :2], HEADS[:, :2]), ValueError, "key must have 1 or 4 heads unless"),
        (lambda: ops.attention(HEADS, HEADS[:, :3], HEADS[:, :3], enable_gqa=True), ValueError, "multiple of key's 3"),
        (lambda: ops.attention(HEADS, HEADS[..., :4], HEADS), ValueError, "key must have the head size"),
        (lambda: ops.attention(HEADS, HEADS, HEADS[:, :, :2]), ValueError, "value must have the 4 heads and 3 rows"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, M), ValueError, "attn_mask must broadcast"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, M.long()), TypeError, "attn_mask must be bool or"),
        (lambda: ops.attention(HEADS, HEADS, HEADS, dropout_p=-1), ValueError, "dropout_p must be from 0 to 1"),
        (lambda: ops.attention(*[torch.ones(2, 257)] * 3), ValueError, "head sizes up to 256"),
        (lambda: ops.conv2d(IMAGE, IMAGE[:, :3]), ValueError, "weight must have the shape"),
        (lambda: ops.conv2d(IMAGE, IMAGE, groups=3), ValueError, "groups must divide"),
        (lambda: ops.conv2d(IMAGE, IMAGE, stride=0), ValueError, "stride must be at least 1"),
        (lambda: ops.conv2d(IMAGE, IMAGE, dilation=2), ValueError, "weight, .* does not fit"),
        (lambda: ops.conv2d(IMAGE, IMAGE, stride=2, padding="same"), ValueError, "padding must be"),
        (lambda: ops.softmax(M, 2), ValueError, "dim must be below 2"),
        (lambda: ops.softmax(M.long()), TypeError, "input must be float16 or"),
        (lambda: ops.softmax(M.cfloat()), TypeError, "input.*complex64"),
        (lambda: ops.layer_norm(M, 3), ValueError, "normalized_shape must be"),
        (lambda: ops.rms_norm(M, 4, M), ValueError, r"weight must have the shape \[4\]"),
        (lambda: ops.layer_norm(M, 4, eps=-1), ValueError, "eps must not be negative"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_offsets_past_32_bits(target):
    """Each tensor is a few elements that lie 2**30 and more apart."""
    room = huge(target, 2**32 + 2**12, torch.float16)

    def spread(tensor, axis, start=0):
        strides = list(tensor.stride())
        strides[axis] = 2**32 // (tensor.shape[axis] - 1) // 16 * 16
        return room.as_strided(tensor.shape, strides, start).copy_(tensor)

    x = torch.randn(3, 3, 3, 16, dtype=torch.float16, device=target)
    for axis in (0, 2):
        far = spread(x, axis)
        for call in (
            lambda x: ops.cdist(x, x, 1),
            lambda x: ops.attention(x, x, x),
            lambda x: ops.conv2d(x, x[..., :2, :2]),
            lambda x: ops.layer_norm(x, 16),
            ops.softmax,
        ):
            assert torch.equal(call(far), call(x))
        out = spread(x[..., :3].contiguous(), axis, 2048)
        assert torch.equal(ops.matmul(far, far.mT, out=out), ops.matmul(x, x.mT))


def test_more_batches_than_a_grid_has(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "cpu")
    x, y = torch.randn(2, 70_000, 2, 2)
    torch.testing.assert_close(ops.matmul(x, y), x @ y)
    torch.testing.assert_close(ops.cdist(x, y, 1), torch.cdist(x, y, 1))
