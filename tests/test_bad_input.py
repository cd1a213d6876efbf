"""Each mistake gives a catchable error that says what is wrong, and the next launch works."""

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl


@smalti.jit
def put(out, value):
    tl.store(out, value)


@pytest.fixture(autouse=True)
def _the_next_launch_works(monkeypatch):
    yield
    monkeypatch.undo()
    out = np.zeros(1, np.int32)
    put[(1,)](out, 7)
    assert out[0] == 7


def test_a_mistake_in_a_kernel_has_a_file_a_line_and_a_caret():
    @smalti.jit
    def kernel(out):
        tl.store(out, missing + 1)  # noqa: F821

    with pytest.raises(smalti.CompilationError) as caught:
        kernel[(1,)](np.zeros(1))
    error = caught.value
    assert (error.file, error.line) == (__file__, kernel.fn.__code__.co_firstlineno + 2)
    assert f"test_bad_input.py:{error.line}" in str(error) and "^^^^^^^" in str(error) and "`missing`" in str(error)


def test_an_unsupported_construct_is_named():
    @smalti.jit
    def kernel(out):
        try:
            tl.store(out, 1)
        finally:
            pass

    with pytest.raises(smalti.errors.UnsupportedLanguageConstruct, match=r"try.* is not supported"):
        kernel[(1,)](np.zeros(1))


def nests_a_kernel(out):
    @smalti.jit
    def inner(out):
        pass


def indexes_a_tile(out):
    for i in range(4):
        tl.store(out, tl.arange(0, 4)[i])


def multiplies_unlike_shapes(out):
    a, b = tl.zeros((16, 32), tl.float16), tl.zeros((16, 16), tl.float16)
    tl.store(out, tl.sum(tl.dot(a, b)))


@pytest.mark.parametrize(
    ("function", "lines", "cause"),
    [
        (nests_a_kernel, 1, "(?s)a nested function.*check the indentation"),
        (indexes_a_tile, 2, "takes only `:` and `None`"),
        (multiplies_unlike_shapes, 2, "32 columns and the second 16 rows"),
    ],
)
def test_a_common_mistake_has_its_own_cause(function, lines, cause):
    with pytest.raises(smalti.CompilationError, match=cause) as caught:
        smalti.jit(function)[(1,)](np.zeros(1))
    assert (caught.value.file, caught.value.line) == (__file__, function.__code__.co_firstlineno + lines)


OUT = np.zeros(4, np.int32)
DEEP = (1,)
for _ in range(100):
    DEEP = (DEEP,)


@pytest.mark.parametrize(
    ("launch", "kind", "message"),
    [
        (lambda: put[(1,)](OUT), TypeError, r"put\(\) is missing arguments for: value"),
        (lambda: put[(1,)](OUT, 1, 2), TypeError, r"takes 2 arguments \(out, value\) but 3"),
        (lambda: put[(1,)](OUT, 1, value=2), TypeError, "two values for `value`"),
        (lambda: put[(1,)](OUT, 1, num_wraps=4), KeyError, "`num_wraps` is neither"),
        (lambda: put[(1,)]([0], 1), TypeError, "argument `out` of put.*a list cannot be passed"),
        (lambda: put[(1,)](OUT, 2**64), ValueError, "argument `value`.*does not fit"),
        (lambda: put[(1,)](OUT, 2**200), ValueError, "argument `value`"),
        (lambda: put[(1,)](OUT, DEEP), ValueError, "nest at most 32"),
        (lambda: put[(1,)](OUT.astype(complex), 1), TypeError, "complex128 are not supported"),
        (lambda: put[(1,)](OUT.astype(">i4"), 1), TypeError, ">i4 are not supported"),
        (lambda: put[(1,)](OUT.astype(object), 1), TypeError, "object are not supported"),
        (lambda: put[(1,)](OUT.view(np.uint8)[1:5].view(np.int32), 1), ValueError, "not aligned for int32"),
        (lambda: put[(1,)](torch.zeros(1, dtype=torch.cfloat), 1), TypeError, "complex64 are not supported"),
        (lambda: put[(1,)](torch.zeros(1, device="meta"), 1), ValueError, "`out`.*is on meta"),
        (lambda: put[1](OUT, 1), TypeError, "the grid must be a tuple"),
        (lambda: put[(1.0,)](OUT, 1), TypeError, "the grid: 'float'"),
        (lambda: put[()](OUT, 1), ValueError, "1, 2 or 3 sizes"),
        (lambda: put[(-1,)](OUT, 1), ValueError, "not -1"),
        (lambda: put[(2**31,)](OUT, 1), ValueError, "not 2147483648"),
        (lambda: put[(1,)](OUT, 1, num_warps=3), ValueError, "num_warps must be a power of two"),
        (lambda: put[(1,)](OUT, 1, num_stages=-1), ValueError, "`num_stages`"),
        (lambda: put[(1,)](OUT, 1, warp_size=64), ValueError, "`warp_size`: only 32"),
        (lambda: put[(1,)](OUT, 1, extern_libs={"mine": "a.bc"}), ValueError, "LLVM bitcode is not supported"),
        (lambda: put[(1,)](OUT, 1, maxnreg=300), ValueError, "maxnreg must be from 1 to 255"),
        (lambda: put(OUT, 1), RuntimeError, r"launch it as put\[grid\]"),
        (lambda: smalti.jit(lambda x: x), TypeError, "plain `def`"),
        (lambda: smalti.to_device(OUT, "tpu"), ValueError, "unknown target `tpu`"),
    ],
)
def test_a_wrong_launch(launch, kind, message):
    with pytest.raises(kind, match=message):
        launch()
    assert not OUT.any()


@pytest.mark.parametrize(
    ("variable", "value"),
    [("SMALTI_TARGET", "gpu"), ("SMALTI_DISABLE", "gravity"), ("SMALTI_SIM_SMS", "0"), ("SMALTI_SIM_SEED", "x")],
)
def test_a_wrong_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=variable):
        smalti.jit(put.fn)[(1,)](OUT, 1)


def test_a_missing_driver_or_gpu(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "cuda:999")
    with pytest.raises(
        smalti.DeviceError, match="no GPU cuda:999" if torch.cuda.is_available() else "no GPU can be used"
    ):
        put[(1,)](OUT, 1)


def test_arrays_on_two_targets():
    with pytest.raises(ValueError, match="`value` is on interp and `out` is on cpu"):
        put[(1,)](smalti.to_device(OUT, "cpu"), smalti.to_device(OUT, "interp"))


def test_a_host_tensor_among_device_tensors(gpu):
    with pytest.raises(ValueError, match="`value` is on the host and `out` is on cuda:0"):
        put[(1,)](torch.zeros(1, device=gpu), torch.zeros(1))


def test_a_grid_that_no_gpu_takes(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    with pytest.raises(ValueError, match="65536 programs along axis 1"):
        put[1, 65536](OUT, 1)


@pytest.mark.parametrize("name", ["interp", "sim:sm_90"])
def test_the_checking_targets_catch_a_store_out_of_bounds(monkeypatch, name):
    @smalti.jit
    def kernel(out):
        tl.store(out + tl.arange(0, 8), 1)

    monkeypatch.setenv("SMALTI_TARGET", name)
    with pytest.raises(smalti.KernelFault, match=f"test_bad_input.py:{kernel.starting_line_number + 1}"):
        kernel[(1,)](np.zeros(7, np.int32))
