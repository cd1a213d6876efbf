"""Arguments, options and grids of a launch."""

import copy
import multiprocessing
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl
from smalti.tools.tensor_descriptor import TensorDescriptor


@smalti.jit
def scale(x, out, n, factor=2, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


@smalti.jit
def put(out, value):
    tl.store(out, value)


class Foreign:
    """An array of a library that smalti knows only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Foreign, OldForeign], ids=["torch", "dlpack", "old dlpack"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_tensors(target, wrap, dtype):
    x, out = torch.arange(101, device=target).to(dtype)[1:], torch.zeros(100, dtype=dtype, device=target)
    assert scale[(2,)](wrap(x), wrap(out), 100).target.startswith(target.name)
    assert torch.equal(out, 2 * x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int16, np.int32, np.uint64])
def test_numpy_views_of_one_array(target, dtype):
    both = np.arange(203).astype(dtype)
    scale[(2,)](both[1:101], both[102:202], 100)
    assert both.tolist() == [*range(102), *range(2, 202, 2), 202]


def test_device_arrays(target):
    host = np.arange(6, dtype=np.float32).reshape(2, 3).T
    x, out = smalti.to_device(host), smalti.to_device(np.zeros((3, 2), np.float32))
    scale[(1,)](x, out, 6)
    out.synchronize()
    assert out.device.startswith(target.name) and np.array_equal(out.numpy(), 2 * host)
    assert smalti.to_device(np.zeros((0, 2))).numpy().shape == (0, 2)


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign], ids=["numpy", "dlpack"])
def test_read_only_arrays_are_read_and_never_written(target, wrap):
    frozen, out = np.frombuffer(bytes(range(8)), np.uint8), np.zeros(8, np.uint8)
    scale[(1,)](wrap(frozen), out, 8)
    with pytest.raises(ValueError, match="`out` is read-only"):
        scale[(1,)](out, wrap(frozen), 8)
    assert frozen.tolist() == [*range(8)] and out.tolist() == [*range(0, 16, 2)]


def test_writes_are_followed_through_loops_and_branches():
    @smalti.jit
    def gather(index, source, left, right, n):
        to = left
        for i in range(n):
            tl.store(to + tl.load(index + i), tl.load(source))
            source += 1
            if i == 0:
                to = right

    for position, name in enumerate(["index", "source", "left", "right"]):
        arrays = [np.array([0, 1]), np.array([5, 6]), np.zeros(2, np.int64), np.zeros(2, np.int64)]
        arrays[position].flags.writeable = False
        if position < 2:
            gather[(1,)](*arrays, 2)
            assert [array.tolist() for array in arrays[2:]] == [[5, 0], [0, 6]]
        else:
            with pytest.raises(ValueError, match=f"`{name}` is read-only"):
                gather[(1,)](*arrays, 2)


def test_keywords_defaults_and_grid_functions():
    x, out, seen = np.ones(70, np.int32), np.zeros(70, np.int32), {}
    scale[lambda given: seen.update(given) or [smalti.cdiv(given["n"], given["BLOCK"])]](n=np.int64(70), out=out, x=x)
    assert out.tolist() == [2] * 70 and list(seen) == scale.arg_names and seen["factor"] == 2


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (-(2**31), tl.int32),
        (2**31 - 1, tl.int32),
        (2**31, tl.int64),
        (-(2**31) - 1, tl.int64),
        (2**63, tl.uint64),
        (True, tl.int1),
        (0.5, tl.float32),
    ],
)
def test_the_types_of_numbers(value, dtype):
    @smalti.jit
    def kernel(out, value, DTYPE: tl.constexpr):
        tl.static_assert(value.dtype == DTYPE)
        tl.store(out, value)

    out = np.zeros(1)
    kernel[(1,)](out, value, dtype)
    assert out[0] == value


def test_annotations_override_types(target):
    @smalti.jit
    def kernel(out: tl.pointer_type(tl.float64), big: "tl.int64", precise: tl.float64, small: tl.int8):
        tl.store(out, big * big + precise + small)

    out = torch.zeros(8, dtype=torch.uint8, device=target)
    kernel[(1,)](out, 2**20, 0.1, -3)
    assert out.view(torch.float64).item() == 2**40 + 0.1 - 3
    with pytest.raises(ValueError, match=r"`small`.*300 does not fit in int8"):
        kernel[(1,)](out, 1, 1, 300)


@pytest.mark.parametrize(
    ("options", "kinds"), [({}, 3), ({"do_not_specialize_on_alignment": [1]}, 2), ({"do_not_specialize": ["value"]}, 1)]
)
def test_integers_make_new_code_only_by_being_1_or_a_multiple_of_16(options, kinds):
    kernel, out, compiled = smalti.jit(**options)(put.fn), np.zeros(1, np.int32), set()
    for value in range(-40, 40):
        compiled.add(kernel[(1,)](out, value))
        assert out[0] == value
    assert len(compiled) == kinds


def test_constants_that_python_calls_equal_stay_apart():
    @smalti.jit
    def kernel(out, VALUE: tl.constexpr):
        tl.store(out, VALUE[0])

    values = [(1,), (1.0,), (True,), (0.0,), (-0.0,), (tl.constexpr(2),), (tl.constexpr(2.0),)]
    assert len({kernel.warmup(np.zeros(1), value, grid=(1,)) for value in values * 2}) == len(values)


def test_tuples_none_and_functions_as_arguments(target):
    @smalti.jit
    def double(x):
        return 2 * x

    @smalti.jit
    def kernel(pair, bias, function):
        out, numbers = pair
        total = function(numbers[0]) + numbers[1] + numbers[2]
        if bias is not None:
            total += tl.load(bias)
        tl.store(out, total)

    out = torch.zeros(1, device=target)
    kernel[(1,)]((out, (10, 1, 0.5)), None, double)
    assert out.item() == 21.5
    kernel[(1,)]((out, (16, 3, 0.5)), out, double)
    assert out.item() == 57


def test_descriptors_as_arguments(target):
    @smalti.jit
    def kernel(source, out):
        at = [tl.program_id(0) * 16, tl.program_id(1) * 32]
        out.store(at, source.load(at) + 1)

    x, out = torch.randn(20, 48, device=target)[:, :40], torch.zeros(32, 64, device=target)
    kernel[2, 2](*(TensorDescriptor.from_tensor(tensor, [16, 32]) for tensor in (x, out)))
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 24, 0, 12)) + 1)


def test_a_changed_global_attribute_or_source_makes_new_code():
    step, settings, out = tl.constexpr(1), types.SimpleNamespace(base=10), np.zeros(1, np.int32)

    @smalti.jit
    def helper(x):
        return x + step

    @smalti.jit
    def kernel(out):
        tl.store(out, helper(settings.base))

    def result():
        kernel[(1,)](out)
        return out[0]

    assert result() == 11
    step = tl.constexpr(2)
    assert result() == 12
    settings.base = 20
    assert result() == 22
    helper._unsafe_update_src(helper.src.replace("+", "*"))
    assert result() == 40


def test_an_empty_grid_and_a_warmup_run_nothing(target):
    out = torch.zeros(1, device=target)
    put[3, 0](out, 5)
    put.warmup(out, 5, grid=(1,))
    scale[(1,)](out[:0], out[:0], 0)
    assert out.item() == 0


def test_what_a_launch_returns(target):
    compiled = put[(1,)](torch.zeros(1, device=target), 2.5, num_warps=2, num_stages=0, num_ctas=1, maxnreg=None)
    assert set(compiled.asm) == {"tile"} | {"interp": set(), "cpu": {"c"}}.get(target.name, {"thread", "ptx"})
    assert compiled.name == "put" and "store" in compiled.asm["tile"] and compiled.compiler_seconds > 0
    assert bool(compiled.schedule) == ("ptx" in compiled.asm) and compiled.remarks == []


def test_a_keyword_can_be_a_parameter_and_an_option():
    @smalti.heuristics({"num_stages": lambda given: given["n"] // 2})
    @smalti.jit
    def kernel(out, n, num_stages: tl.constexpr):
        tl.store(out, num_stages)

    out = np.zeros(1, np.int32)
    kernel[(1,)](out, 10, **smalti.Config({}, num_warps=8).all_kwargs())
    assert out[0] == 5 and copy.deepcopy(put) is put


def test_threads_compile_and_launch_at_once(target):
    def work(number):
        x, out = np.full(200, number, np.int32), np.zeros(200, np.int32)
        scale[(7,)](x, out, 200, 3, BLOCK=32 << number % 3)
        return set(out.tolist())

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(30))) == [{3 * number} for number in range(30)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_launches():
    def work():
        x, out = np.ones(1 << 20, np.float32), np.zeros(1 << 20, np.float32)
        scale[(1 << 14,)](x, out, 1 << 20)
        assert (out == 2).all()

    work()
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="OpenMP's threads are borrowed only on Linux")
def test_launches_share_the_threads_of_pytorch_and_survive_forks(python):
    python(
        SMALTI_TARGET="cpu",
        SMALTI_NUM_THREADS="",
        program="""
        import os, signal, numpy as np, torch, smalti, smalti.language as tl

        @smalti.jit
        def double(x):
            at = x + tl.program_id(0) * 64 + tl.arange(0, 64)
            tl.store(at, tl.load(at) * 2)

        def launch():
            x = np.ones(1 << 20, np.float32)
            double[(1 << 14,)](x)
            return (x == 2).all()

        def in_child(work):
            if not os.fork():
                signal.alarm(100)
                os._exit(0 if work() else 1)
            return os.wait()[1] == 0

        torch.set_num_threads(3)
        assert torch.ones(1 << 20).sum() == 1 << 20
        assert in_child(launch), "forked before any launch, with a team that the child lacks"
        threads = set(os.listdir("/proc/self/task"))
        assert launch()
        assert set(os.listdir("/proc/self/task")) == threads
        assert in_child(lambda: launch() and torch.ones(1 << 20).sum() == 1 << 20)
        assert launch()
        """,
    )
