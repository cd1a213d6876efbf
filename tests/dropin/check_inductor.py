"""`torch.compile` against eager PyTorch. Run it as `smalti run -m pytest tests/dropin/check_inductor.py`."""

import copy
import sys

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._higher_order_ops.triton_kernel_wrap import generate_ttir, identify_mutated_tensors
from torch._inductor.utils import run_and_get_code
from triton import next_power_of_2
from triton.language.extra.libdevice import floor

import smalti
from conftest import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from models import ResNet, Transformer

assert triton.jit is smalti.jit, "start pytest with `smalti run`"
no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", "sim:sm_90", pytest.param("cuda", marks=no_gpu)])
def device(request, monkeypatch):
    """With a simulator, the kernels that Inductor writes for the CPU run as GPU code."""
    if request.param != "cuda":
        monkeypatch.setenv("SMALTI_TARGET", request.param)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch._dynamo.reset()
    with torch._inductor.config.patch(cpu_backend="triton"):
        yield "cuda" if request.param == "cuda" else "cpu"


def compiled_by_smalti(work, *arguments):
    result, texts = run_and_get_code(work, *arguments)
    assert texts and all("async_compile.triton(" in text for text in texts)
    return result


def assert_trains_like_eager(model, batch, steps=2):
    """Both are measured against float64, and compiling may at most quadruple eager's error."""

    def train(model, forward, batch):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=1e-3), {}
        for step in range(steps):
            optimizer.zero_grad()
            seen[f"loss {step}"] = loss = forward(*batch)
            loss.backward()
            seen |= {f"{name} gradient {step}": it.grad.clone() for name, it in model.named_parameters()}
            optimizer.step()
        return seen | model.state_dict()

    eager, precise = copy.deepcopy(model), copy.deepcopy(model).double()
    exact = train(precise, precise, [it.double() if it.is_floating_point() else it for it in batch])
    plain = train(eager, eager, batch)
    ours = compiled_by_smalti(train, model, torch.compile(model, fullgraph=True), batch)
    for name, want in exact.items():
        error, usual = ((it[name].double() - want).norm().item() for it in (ours, plain))
        assert error <= 4 * usual + 1e-5 * want.double().norm().item(), name


@pytest.mark.parametrize("size", ["small", "full"])
def test_a_transformer_block_trains(device, size):
    vocabulary, width, heads, shape = (50, 32, 2, (2, 12)) if size == "small" else (1000, 256, 4, (4, 100))
    batch = [torch.randint(vocabulary, shape, device=device) for _ in range(2)]
    assert_trains_like_eager(Transformer(vocabulary, width, heads).to(device), batch)


@pytest.mark.parametrize("size", ["small", "full"])
def test_a_resnet_trains(device, size):
    model, side = (ResNet(10, (8, 16)), 20) if size == "small" else (ResNet(1000), 64)
    batch = [torch.randn(4, 3, side, side, device=device), torch.randint(10, (4,), device=device)]
    assert_trains_like_eager(model.to(device), batch)


FUNCTIONS = {
    "pointwise": lambda x, i: (x.tanh() * x.abs().log1p() + x.erf() - x.cos() ** 3, i // 3 - i % 5, x > 0),
    "reductions": lambda x, i: (x.var(0), x.amax(1), x.argmin(1), (x > 2).any(0), (x / 4 + 1).prod(1), i.sum()),
    "scans": lambda x, i: (x.cumsum(1), x.cummax(1).values, x.logcumsumexp(0)),
    "sort": lambda x, i: x.sort(dim=1, stable=True),
    "indexing": lambda x, i: (x[:, i], x.index_add(1, i, x[:, i] * 2), F.pad(x, (3, 2), "reflect"), torch.cat([x, -x])),
    "search": lambda x, i: torch.bucketize(x, torch.linspace(-2, 2, 9, device=x.device)),
    "types": lambda x, i: (x.bfloat16() * 2, x.half(), x.double().exp(), (x * 20).to(torch.int8)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators(device, name):
    arguments = torch.randn(37, 50, device=device), torch.randint(50, (70,), device=device)
    got = compiled_by_smalti(torch.compile(FUNCTIONS[name]), *arguments)
    torch.testing.assert_close(got, FUNCTIONS[name](*arguments))


def test_dynamic_shapes_and_unaligned_inputs(device):
    compiled = torch.compile(lambda x: x.softmax(-1) * x.shape[0], dynamic=True)
    for rows, columns, offset in [(8, 64, 0), (5, 33, 1), (3, 1000, 3)]:
        x = torch.randn(rows * columns + offset, device=device)[offset:].view(rows, columns)
        torch.testing.assert_close(compiled(x), x.softmax(-1) * rows)


def test_dropout_keeps_its_share_and_its_mask(device):
    x = torch.ones(100, 100, device=device, requires_grad=True)
    y = compiled_by_smalti(torch.compile(lambda x: F.dropout(x, 0.25)), x)
    y.sum().backward()
    assert abs((y == 0).float().mean() - 0.25) < 0.02 and torch.equal(x.grad, y)


def test_an_index_out_of_bounds_is_caught(device):
    if device == "cuda":
        pytest.skip("a failed assertion ends the GPU's context")
    compiled = torch.compile(lambda x, i: x[i] + 1)
    assert compiled(torch.arange(4.0), torch.tensor([3, -4])).tolist() == [4, 1]
    with pytest.raises(smalti.KernelFault, match="index out of bounds"):
        compiled(torch.arange(4.0), torch.tensor([3, 4]))


STEP = tl.constexpr(3)


@triton.constexpr_function
def less(number):
    return number - 1


@triton.jit
def stepped(x):
    return floor(x) + less(next_power_of_2(STEP))


@triton.jit
def shift(x, out, bias, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = stepped(tl.load(x + i, i < n))
    tl.store(out + i, value if bias is None else value + bias, i < n)


tuned_shift = triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], ["n"])(shift)


def test_a_users_kernels_within_a_graph(device):
    def function(x):
        once, twice = torch.empty_like(x), torch.empty_like(x)
        shift[(triton.cdiv(x.numel(), 16),)](x * 2, once, None, x.numel(), BLOCK=16, num_warps=2)
        tuned_shift[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](once, twice, 0.5, x.numel())
        return twice.neg()

    x = torch.arange(100.0, device=device)
    assert torch.equal(compiled_by_smalti(torch.compile(function, fullgraph=True), x), -(2 * x + 6.5))


@triton.jit
def sometimes(read, always, rarely, n, unused):
    tl.atomic_add(always, tl.load(read))
    if n > 2:
        tl.store(rarely, 1)


def test_pytorch_learns_which_tensors_a_kernel_writes():
    with torch._subclasses.FakeTensorMode():
        tensors = {name: torch.zeros(1) for name in ("read", "always", "rarely", "unused")}
    # PyTorch puts 2 in the place of a symbolic size.
    assert identify_mutated_tensors(sometimes, tensors | {"n": 2}, {}) == ["always", "rarely"]


@triton.jit
def first_of(arrays, other):
    tl.store(arrays[0], tl.load(other))


def test_pytorch_is_not_told_that_a_tuple_is_only_read():
    with pytest.raises(TypeError, match="writes through `arrays`"):
        generate_ttir(first_of, {"arrays": (torch.zeros(1),), "other": torch.zeros(1)}, {})


def test_workers_compile_and_a_second_process_finds_their_work(device, python, tmp_path):
    program = f"""
        import torch, torch._inductor.config, triton
        from torch._dynamo.utils import counters
        from torch._inductor.async_compile import AsyncCompile

        if __name__ == "__main__":
            torch._inductor.config.cpu_backend = "triton"
            AsyncCompile.wait_pool_ready()
            here, compile = [], triton.compile
            triton.compile = lambda *args, **kwargs: here.append(1) or compile(*args, **kwargs)
            x = torch.randn(20, 30, device={device!r})
            torch.testing.assert_close(torch.compile(lambda x: x.softmax(1) + x.amax(0))(x), x.softmax(1) + x.amax(0))
            print(len(here), counters["inductor"]["fxgraph_cache_hit"])
    """
    settings = dict(TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor", TORCHINDUCTOR_COMPILE_THREADS=2)
    assert [python(program=program, **settings).stdout for _ in range(2)] == ["0 0\n", "0 1\n"]
