"""What libraries use of Triton's host side, beyond launching."""

import os
import pathlib
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl
from smalti import knobs
from smalti.backends.compiler import GPUTarget
from smalti.compiler import ASTSource
from smalti.tools.tensor_descriptor import TensorDescriptor


@smalti.jit
def halve(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) // 2, mask=i < n)


def test_reinterpret_changes_the_type_that_a_kernel_sees(target):
    x, out = torch.tensor([-2, 6], dtype=torch.int8, device=target), torch.zeros(2, dtype=torch.int32, device=target)
    wrapped = smalti.reinterpret(x, tl.uint8)
    halve[(1,)](wrapped, out, 2, 2)
    assert out.tolist() == [127, 3]
    assert smalti.reinterpret(wrapped, torch.int8) is x
    assert (wrapped.shape, wrapped.stride(0), wrapped.cpu().dtype) == ((2,), 1, tl.uint8)


def test_anything_with_an_address_and_a_type_is_an_array():
    class Foreign:
        dtype, device, memory = "int32", "cpu", np.array([8, 10], np.int32)

        def data_ptr(self):
            return self.memory.ctypes.data

    halve[(1,)](Foreign(), Foreign(), 2, 2)
    assert Foreign.memory.tolist() == [4, 5]


def test_a_librarys_own_view_reaches_its_tensors_storage(target):
    x = torch.tensor([1, 8, 10], dtype=torch.int32, device=target)

    class View:
        dtype, device, data_ptr, untyped_storage = x.dtype, x.device, x[1:].data_ptr, x.untyped_storage

    halve[(1,)](View(), View(), 2, 2)
    assert x.tolist() == [1, 4, 5]


def test_warmup_with_types_compiles_what_the_launch_runs(target):
    warmed = halve.warmup(torch.int32, smalti.MockTensor(tl.int32), 64, BLOCK=32, grid=(2,))
    x = torch.arange(64, dtype=torch.int32, device=target)
    assert halve[(2,)](x, x.clone(), 64, BLOCK=32).asm == warmed.asm
    with pytest.raises(ValueError, match="`x` is a MockTensor"):
        halve[(2,)](smalti.MockTensor(torch.int32), x, 64, BLOCK=32)


def test_knobs_follow_and_set_their_variables():
    assert knobs.language.fp32_default is None
    with knobs.language.scope():
        knobs.language.fp32_default, knobs.language.default_fp_fusion = "ieee", False
        assert (os.environ["TRITON_F32_DEFAULT"], os.environ["TRITON_DEFAULT_FP_FUSION"]) == ("ieee", "0")
        assert knobs.language.copy().reset().knobs == {"fp32_default": "ieee", "default_fp_fusion": False}
    assert knobs.language.knobs == {"fp32_default": None, "default_fp_fusion": True}
    assert "TRITON_F32_DEFAULT" not in os.environ


def test_the_driver_describes_the_device(monkeypatch):
    active = smalti.runtime.driver.active
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    assert (active.get_current_target().backend, active.get_active_torch_device().type) == (kind, kind)
    assert active.get_current_stream(active.get_current_device()) == 0
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    monkeypatch.setenv("SMALTI_SIM_SMS", "7")
    assert smalti.backends.backends["cpu"].driver().utils.get_device_properties(0)["multiprocessor_count"] == 7


@pytest.mark.parametrize("has_gpu", [False, True])
def test_one_driver_is_active(monkeypatch, has_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    active = [name for name, backend in smalti.backends.backends.items() if backend.driver.is_active()]
    assert active == ["nvidia" if has_gpu else "cpu"]


def test_a_compiled_kernel_is_read_and_launched(target):
    x, out = torch.arange(65, dtype=torch.int32, device=target), torch.zeros(65, dtype=torch.int32, device=target)
    compiled = halve.warmup(x, out, 64, BLOCK=32, num_warps=2, grid=(1,))
    compiled._init_handles()
    assert compiled.n_regs > 0 and compiled.n_spills == 0 and compiled.metadata.shared >= 0
    assert (compiled.metadata.name, compiled.metadata.num_warps) == ("halve", 2)
    assert compiled.src.signature == {"x": "*i32", "out": "*i32", "n": "i32", "BLOCK": "constexpr"}
    assert compiled.src.constants == {(3,): 32} and compiled.src.attrs[(2,)] == [["tt.divisibility", 16]]
    compiled[(1, 1, 1)](x, out, 16, 32)
    assert out.tolist() == [i // 2 for i in range(16)] + [0] * 49
    # Neither the addresses nor the length have the divisor that the code was made for.
    compiled[(2,)](x[1:], out[1:], 63)
    assert out.tolist() == [i // 2 for i in range(64)] + [0]
    with pytest.raises(TypeError, match="takes 4 arguments but 2"):
        compiled[(1,)](x, out)
    with pytest.raises(ValueError, match=r"`n`.*compiled for 1, not 2"):
        halve[(1,)](x, out, 1, 32)[(1,)](x, out, 2, 32)
    with pytest.raises(KeyError, match="smalti makes no 'cubin'"):
        compiled.asm["cubin"]


@smalti.jit
def combine(source, parts, scale, MODE: tl.constexpr, BLOCK: tl.constexpr = 16):
    out, (bias, flag) = parts
    tile = source.load([0, 0]).to(tl.float32) * scale + bias
    if flag and MODE == "negate":
        tile = -tile
    tl.store(out + tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK), tile)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_compile_for_a_signature_and_run_without_the_function(target, backend):
    function = smalti.jit(combine.fn)
    signature = {"source": "tensordesc<fp16[16, 16]>", "parts": ("*fp32", ("i64", "u1")), "scale": "fp64"}
    src = ASTSource(function, signature, {"MODE": "negate"}, {(1, 0): [["tt.divisibility", 16]]})
    compiled = smalti.compile(src, GPUTarget(backend, 90, 32), {"num_warps": 1, "not_an_option": 0})
    assert backend == "cpu" or ".entry combine" in compiled.asm["ptx"]
    function.fn = function.__globals__ = None
    restored = pickle.loads(pickle.dumps(compiled))
    restored._init_handles()
    assert (restored.hash, restored.src.fn.arg_names) == (compiled.hash, combine.arg_names)
    x, out = torch.randn(12, 16, device=target).half(), torch.zeros(16, 16, device=target)
    arguments = (TensorDescriptor.from_tensor(x, [16, 16]), (out, (3, True)), 0.5, "negate", 16)
    restored.run(1, 1, 1, 0, restored.function, restored.packed_metadata, None, None, None, *arguments)
    assert torch.equal(out, -(torch.nn.functional.pad(x, (0, 0, 0, 4)).float() * 0.5 + 3))


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ({"x": "*i32", "out": "*i32"}, "`n` of halve.*neither a type"),
        ({"x": "*i33", "out": "*i32", "n": "i32"}, "`x`.*not a type"),
        ({"y": "*i32"}, "no parameter 'y'"),
    ],
)
def test_a_wrong_signature(signature, message):
    with pytest.raises(ValueError, match=message):
        smalti.compile(ASTSource(halve, signature, {"BLOCK": 4}))


def test_launch_hooks_and_names():
    def describe(grid, metadata, arguments):
        return {"work": (grid, metadata.num_warps, arguments["n"])}

    kernel = smalti.jit(halve.fn, launch_metadata=describe, repr=lambda it: f"halve_{it.constants['BLOCK']}")
    x, events = np.array([8, 8], np.int32), []

    def note(metadata):
        events.append((metadata.get()["name"], metadata.get()["work"], int(x[0])))

    for chain in (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook):
        chain.add(note)
    try:
        kernel[lambda meta: (1,)](x, x, 2, BLOCK=2)[(1,)](x, x, 2, 2)
    finally:
        for chain in (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook):
            chain.remove(note)
    kernel[(1,)](x, x, 2, BLOCK=2)
    assert events == [("halve_2", ((1,), 4, 2), value) for value in (8, 4, 4, 2)] and x[0] == 1
    assert not kernel._is_watched()


def test_a_launch_goes_through_whatever_replaces_run(monkeypatch):
    seen, x = [], np.zeros(2, np.int32)

    class Logged(smalti.JITFunction):
        def run(self, *args, **kwargs):
            seen.append("subclass")
            return super().run(*args, **kwargs)

    hooked, patched = smalti.jit(halve.fn), smalti.jit(halve.fn)
    hooked.add_pre_run_hook(lambda *args, **kwargs: seen.append("hook"))
    patched.run = lambda *args, **kwargs: seen.append("instance")
    for kernel in (Logged(halve.fn), hooked, patched):
        kernel[(1,)](x, x, 2, 2)
    monkeypatch.setattr(smalti.JITFunction, "run", lambda *args, **kwargs: seen.append("class"))
    halve[(1,)](x, x, 2, 2)
    assert seen == ["subclass", "hook", "instance", "class"]


@pytest.mark.parametrize("how", ["keyword", "decorator", "knob"])
def test_debug_has_assertions_checked(how):
    def check(x):
        tl.device_assert(tl.load(x) > 0, "must be positive")

    smalti.jit(check)[(1,)](np.zeros(1))
    with knobs.runtime.scope(), pytest.raises(smalti.KernelFault, match="must be positive"):
        knobs.runtime.debug = how == "knob"
        smalti.jit(check, debug=how == "decorator")[(1,)](np.zeros(1), **({"debug": True} if how == "keyword" else {}))


def test_options_for_the_driver(target):
    x = torch.full((64,), 8, dtype=torch.int32, device=target)
    options = dict(maxnreg=40, launch_cooperative_grid=True, extern_libs={"libdevice": "libdevice.10.bc"})
    compiled = halve[(2,)](x, x, 64, 32, **options)
    assert (x == 4).all() and ".maxnreg 40" in compiled.asm.get("ptx", ".maxnreg 40") and compiled.n_regs <= 40


def test_a_cooperative_grid_waits_for_all_of_its_programs(target):
    @smalti.jit
    def meet(arrived, out):
        tl.atomic_add(arrived, 1)
        while tl.atomic_add(arrived, 0) < tl.num_programs(0):
            pass
        tl.store(out + tl.program_id(0), 1)

    arrived, out = (torch.zeros(size, dtype=torch.int32, device=target) for size in (1, 64))
    if target == "cpu":
        with pytest.raises(ValueError, match=r"cooperative launch .* needs a GPU"):
            meet[(64,)](arrived, out, launch_cooperative_grid=True)
    else:
        meet[(64,)](arrived, out, launch_cooperative_grid=True)
        assert out.all()


def test_the_cache_key_covers_callees_and_constants():
    def key(step, text="+"):
        @smalti.jit
        def helper(x):
            return x + step

        @smalti.jit
        def kernel(out):
            tl.store(out, helper(1))

        helper._unsafe_update_src(helper.src.replace("+", text))
        return kernel.cache_key

    assert key(tl.constexpr(1)) == key(tl.constexpr(1)) not in (key(tl.constexpr(2)), key(tl.constexpr(1), "-"))


def test_warming_up_on_other_threads():
    kernel, x = smalti.jit(halve.fn), np.zeros(4, np.int32)
    with ThreadPoolExecutor(2) as pool, smalti.AsyncCompileMode(pool):
        futures = [kernel.warmup(x, x, 4, BLOCK=size, grid=(1,)) for size in (2, 4)]
    assert [future.result() for future in futures] == [kernel[(1,)](x, x, 4, size) for size in (2, 4)]


def test_the_file_cache_manager(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    manager = smalti.runtime.cache.get_cache_manager("00ff")
    paths = {"a": manager.put(b"\0", "a"), "b": manager.put(12, "b")}
    manager.put_group("both", paths | {"gone": str(tmp_path / "gone")})
    assert manager.get_group("both") == paths and pathlib.Path(manager.get_file("b")).read_text() == "12"
    assert manager.get_file("c") is None and manager.get_group("c") is None


def test_perf_report(tmp_path, capsys):
    cases = smalti.testing.Benchmark(["m", "n"], [2, (3, 4)], "power", [1, 2], ["one", "two"], "", {"base": 0.5})

    @smalti.testing.perf_report(cases)
    def figure(m, n, power, base):
        return base + m * n if power == 1 else ((m * n) ** power, 0, 1)

    figure.run(print_data=True, save_path=str(tmp_path), save_precision=1)
    assert (tmp_path / ".csv").read_text().split() == ["m,n,one,two", "2,2,4.5,16", "3,4,12.5,144"]
    assert capsys.readouterr().out.splitlines()[-1].split() == ["3", "4", "12.500000", "144"]


def test_assert_close():
    x = torch.tensor([1, float("nan")], dtype=torch.bfloat16)
    smalti.testing.assert_close(x, np.array([1.005, np.nan]))
    with pytest.raises(AssertionError, match="too far"):
        smalti.testing.assert_close(x, [1.005, np.nan], atol=lambda dtype: 1e-3, err_msg="too far")


def test_do_bench_cudagraph(gpu):
    short, long = (smalti.testing.do_bench_cudagraph(partial(torch.cuda._sleep, n), 5) for n in (1000, 10**6))
    assert 0 < short < long
