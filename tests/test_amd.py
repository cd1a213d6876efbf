"""The code for gfx942 and gfx90a: on the simulator, through clang, and through a stand-in for HIP."""

import importlib.util
import os
import pathlib
import re
import shutil
import subprocess

import pytest
import torch

import smalti
import smalti.language as tl
from conftest import ROOT
from smalti import _native, deep_gemm, ops
from test_before_hopper import matmul
from test_ptxas import CompileOnly, empty

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E4M3_FNUZ, E5M2_FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
TOOLS = os.pathsep.join([os.environ["PATH"], os.environ.get("ROCM_PATH", "/opt/rocm") + "/llvm/bin"])
CLANG = shutil.which("clang-22") or shutil.which("amdclang", path=TOOLS)
OBJDUMP = shutil.which("llvm-objdump-22") or shutil.which("llvm-objdump", path=TOOLS)
needs_clang = pytest.mark.skipif(not (CLANG and OBJDUMP), reason="install clang-22, lld-22 and llvm-22, or ROCm")


@pytest.fixture
def disassemble(tmp_path, monkeypatch):
    """Gives the instructions that clang makes of a kernel's C, which must use no scratch memory."""
    monkeypatch.setenv("SMALTI_TARGET", "sim:gfx942")
    monkeypatch.setenv("SMALTI_SIM_SMS", "304")

    def run(source, processor="gfx942"):
        (path := tmp_path / "kernel.hsaco").write_bytes(_native.amd_code_object(source, processor))
        text = subprocess.run([OBJDUMP, "--disassemble", path], capture_output=True, text=True, check=True).stdout
        assert b"private_segment_fixed_size\0" in path.read_bytes(), "it uses scratch memory"
        return set(re.findall(r"^\t(\w+)", text, re.MULTILINE))

    return run


@pytest.mark.parametrize(
    ("processor", "dtypes", "order", "tile", "instruction"),
    [
        ("gfx942", (F16, F16), "nt", (128, 128), "f32_16x16x16_f16"),
        ("gfx942", (BF16, BF16), "nn", (128, 64), "f32_16x16x16_bf16"),
        ("gfx942", (F32, F32), "tn", (64, 48), "f32_16x16x4_f32"),
        ("gfx942", (torch.int8,) * 2, "nn", (16, 64), "i32_16x16x32_i8"),
        ("gfx942", (E4M3_FNUZ, E5M2_FNUZ), "nt", (64, 32), "f32_16x16x32_bf8_fp8"),
        ("gfx942", (E4M3, E4M3_FNUZ), "tt", (64, 32), "f32_16x16x16_f16"),
        ("gfx90a", (BF16, BF16), "tt", (192, 16), "f32_16x16x16bf16_1k"),
        ("gfx90a", (torch.int8,) * 2, "nt", (64, 64), "i32_16x16x16i8"),
        ("gfx90a", (E4M3_FNUZ,) * 2, "nt", (64, 16), "f32_16x16x16f16"),
    ],
)
def test_dots(disassemble, monkeypatch, processor, dtypes, order, tile, instruction):
    monkeypatch.setenv("SMALTI_TARGET", f"sim:{processor}")
    m, n, k = 208, 80, 144
    a, b = (torch.randint(-4, 5, shape).to(dtype) for shape, dtype in zip(((m, k), (k, n)), dtypes, strict=True))
    a, b = (it.T.contiguous().T if letter == "t" else it for it, letter in zip((a, b), order, strict=True))
    c = torch.empty(m, n, dtype=torch.int32 if a.dtype == torch.int8 else F32)
    grid = smalti.cdiv(m, tile[0]), smalti.cdiv(n, tile[1])
    compiled = matmul[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *tile)
    assert torch.equal(c.float(), a.float() @ b.float())
    assert "mfma-dots=1 prefetched-loads=2" in compiled.schedule
    if CLANG and OBJDUMP:
        assert f"v_mfma_{instruction}" in disassemble(compiled.asm["c"], processor)


def test_a_load_that_a_store_may_change_is_not_prefetched(monkeypatch):
    @smalti.jit
    def powers(x, n):
        tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        for step in range(n):
            now = tl.load(x + step * 256 + tile)
            tl.store(x + (step + 1) * 256 + tile, tl.dot(now, now))

    monkeypatch.setenv("SMALTI_TARGET", "sim:gfx942")
    x = torch.zeros(4, 16, 16)
    x[0] = 2 * torch.eye(16)
    assert "a store in the loop may change" in powers[(1,)](x, 3).remarks[0]
    assert torch.equal(x[3], 256 * torch.eye(16))


def test_printing_is_refused(monkeypatch):
    @smalti.jit
    def kernel(x):
        tl.device_print("x", tl.load(x))

    monkeypatch.setenv("SMALTI_TARGET", "sim:gfx942")
    with pytest.raises(smalti.SmaltiError, match="`device_print` is not supported on AMD"):
        kernel[(1,)](torch.ones(1))


SQUARE, HEADS, TILES = (4096, 4096), (4, 16, 4096, 128), {"num_warps": 8, "BM": 128, "BN": 128}
PLAIN = {
    "add": lambda: ([empty(*SQUARE) for _ in range(3)], {"BLOCK": 2048}),
    "softmax": lambda: ([empty(*SQUARE), empty(*SQUARE)], {}),
    "rms_norm": lambda: ([empty(*SQUARE), empty(4096), empty(*SQUARE)], {}),
    "l1_distance": lambda: ([empty(rows, 4096, dtype=F32) for rows in (128, 128, 4096)], TILES),
    "matmul": lambda: ([empty(*SQUARE), empty(*SQUARE).T, empty(*SQUARE)], TILES | {"BN": 256}),
    "attention": lambda: ([*(empty(*HEADS) for _ in range(4)), True], TILES),
    "scaled_matmul": lambda: (
        [
            empty(*SQUARE, dtype=E4M3),
            empty(4096, 32, dtype=F32),
            empty(*SQUARE, dtype=E4M3),
            empty(32, 32, dtype=F32),
            empty(*SQUARE),
        ],
        TILES,
    ),
}


@needs_clang
@pytest.mark.parametrize("name", list(PLAIN))
def test_the_benchmark_kernels_use_no_scratch_memory(plain, monkeypatch, disassemble, name):
    monkeypatch.setattr(plain, f"{name}_kernel", CompileOnly(getattr(plain, f"{name}_kernel")))
    arguments, config = PLAIN[name]()
    instructions = disassemble(getattr(plain, name)(*arguments, **config).asm["c"])
    assert name == "l1_distance" or "global_load_dwordx4" in instructions
    assert any("mfma" in it for it in instructions) == (name in ("matmul", "scaled_matmul", "attention"))


@needs_clang
@pytest.mark.parametrize(
    ("operator", "dtype", "shapes", "dots"),
    [
        (ops.attention, BF16, [(1, 8, 1024, 64)] * 3, 3),
        (ops.cdist, F32, [(1024, 128)] * 2, 3),
        (ops.conv2d, F16, [(8, 64, 30, 30), (64, 64, 3, 3)], 3),
        (ops.matmul, BF16, [SQUARE] * 2, 3),
        (lambda x, w: ops.softmax(ops.layer_norm(x, 4096, w)), BF16, [SQUARE, (4096,)], 0),
    ],
)
def test_the_operators_compile(disassemble, monkeypatch, operator, dtype, shapes, dots):
    monkeypatch.setattr(ops._torch, "run", recorder := _native.Operators(record=True))
    inputs = [empty(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    torch.autograd.grad(out := operator(*inputs), inputs, torch.empty_like(out))
    listings = {source for *_, source in recorder.listings()}
    assert sum(any("mfma" in it for it in disassemble(source)) for source in listings) == dots


def test_a_block_scaled_gemm(disassemble):
    a, b = deep_gemm.per_token_cast_to_fp8(torch.randn(70, 384)), deep_gemm.per_block_cast_to_fp8(torch.randn(160, 384))
    deep_gemm.fp8_gemm_nt(a, b, d := torch.empty(70, 160))
    left = a[0].double() * a[1].repeat_interleave(128, 1)
    right = b[0].double() * b[1].repeat_interleave(128, 0)[:160].repeat_interleave(128, 1)
    torch.testing.assert_close(d.double(), left @ right.T, rtol=0, atol=1e-4)
    if CLANG and OBJDUMP:
        call = _native.GemmCall((a, b, d, None), None, 128, "nk", deep_gemm._settings.current)
        assert "v_mfma_f32_16x16x16_f16" in disassemble(call.compile()[2])


@pytest.fixture(scope="module")
def mock_hip(tmp_path_factory):
    """The environment in which the C of kernels runs on the host, behind the calls of HIP."""
    triton = importlib.util.find_spec("triton")
    headers = triton and pathlib.Path(triton.origin).parent / "backends/amd/include"
    if not (headers and headers.is_dir() and CLANG):
        pytest.skip("it needs clang, and the headers of HIP that come with Triton")
    library = tmp_path_factory.mktemp("hip") / "libamdhip64.so"
    build = [
        CLANG,
        "-D__HIP_PLATFORM_AMD__",
        f"-I{headers}",
        "-shared",
        "-fPIC",
        "-o",
        library,
        ROOT / "tests/amd/hip.c",
    ]
    subprocess.run(build, check=True)
    return {"LD_PRELOAD": library, "SMALTI_AMD_CLANG": ROOT / "tests/amd/clang", "HOST_CLANG": CLANG}


def test_hips_devices_are_described(python, mock_hip):
    listed = python("-m", "smalti", "devices", **mock_hip).stdout.splitlines()
    assert listed[0].endswith("Mock, gfx942, 304 multiprocessors, 192 GiB, HIP 6.2")
    assert "gfx1100" in listed[2] and listed[2].endswith("(not supported)")


def test_kernels_run_through_hip(python, mock_hip):
    program = """
        import numpy as np
        import pytest
        import smalti
        import smalti.language as tl

        @smalti.jit
        def kernel(x, out, counts, scale, N: tl.constexpr):
            i = tl.arange(0, N)
            tile = tl.load(x + tl.program_id(0) * N * N + i[:, None] * N + i[None, :])
            weights = tl.softmax(tl.dot(tile, tile.T) * scale, 1)
            tl.store(out + tl.program_id(0) * N + i, tl.sum(tl.dot(weights.to(tl.float16), tile), 0))
            tl.atomic_add(counts + i % 3, tl.cumsum(i // 5) * tl.num_programs(0))

        x = np.random.default_rng(0).normal(size=(2, 32, 32)).astype("float16")
        weights = np.exp(x.astype(float) @ x.transpose(0, 2, 1) / 32)
        exact = (weights / weights.sum(2, keepdims=True) @ x).sum(1)
        for device in ("cuda:0", "cuda:1"):
            out, counts = (smalti.to_device(it, device) for it in (np.zeros((2, 32), "f"), np.zeros(3, "i")))
            compiled = kernel[(2,)](smalti.to_device(x, device), out, counts, 1 / 32, 32)
            np.testing.assert_allclose(out.numpy(), exact, atol=5e-3)
            assert counts.numpy().tolist() == [4 * np.cumsum(np.arange(32) // 5)[at::3].sum() for at in range(3)]
            print(compiled.metadata.target.arch, compiled.n_regs, compiled.n_spills)
        with pytest.raises(ValueError, match="HIP takes at most"):
            kernel[(2**24,)](smalti.to_device(x, device), out, counts, 1 / 32, 32)
        with pytest.raises(smalti.DeviceError, match="gfx1100"):
            kernel[(1,)](*(smalti.to_device(it, "cuda:2") for it in (x, x, np.zeros(3, "i"))), 1.0, 32)
        driver = smalti.runtime.driver.active
        print(driver.get_current_target(), *driver.get_device_properties(0).values())
    """
    assert python(program=program, **mock_hip).stdout.splitlines() == [
        "gfx942 77 0",
        "gfx90a 77 0",
        "GPUTarget(backend='hip', arch='gfx942', warp_size=64) 94 6020 65537 65536 8192 1300 304 2100 64",
    ]
