"""NVIDIA's assembler takes our PTX, spills nothing and serialises no WGMMA."""

import pathlib
import re
import shutil
import subprocess
import sys

import pytest
import torch

import smalti
import smalti.language as tl

FROM_WHEEL = [path for folder in sys.path for path in pathlib.Path(folder).glob("nvidia/cu13/bin/ptxas")]
PTXAS = FROM_WHEEL[0] if FROM_WHEEL else shutil.which("ptxas")
pytestmark = pytest.mark.skipif(not PTXAS, reason="no ptxas: install nvidia-cuda-nvcc")


def assemble_ptx(ptx, folder):
    (folder / "kernel.ptx").write_text(ptx)
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    command = [PTXAS, f"--gpu-name={architecture}", "--verbose", "kernel.ptx", "--output-file=kernel.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert not re.search("serialized|Performance Loss|ignored", log), log


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.kernel.warmup(*args, grid=grid, **kwargs)


@pytest.fixture
def assemble(plain, monkeypatch, tmp_path):
    """Calls one of the benchmark's launchers so that it only compiles, for a full-sized chip. Gives the PTX."""
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    monkeypatch.setenv("SMALTI_SIM_SMS", "132")

    def run(launcher, *args, **config):
        monkeypatch.setattr(plain, f"{launcher}_kernel", CompileOnly(getattr(plain, f"{launcher}_kernel")))
        ptx = getattr(plain, launcher)(*args, **config).asm["ptx"]
        assemble_ptx(ptx, tmp_path)
        return ptx

    return run


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def tiles(*rows):
    configs = [dict(zip(("BM", "BN", "num_warps", "num_stages"), row, strict=True)) for row in rows]
    return pytest.mark.parametrize("config", configs, ids=map(str, rows))


@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("width", [4096, 1000])
@pytest.mark.parametrize("launcher", ["add", "softmax", "rms_norm"])
def test_memory_kernels(assemble, launcher, width, warps):
    middle = {"add": [empty(4096, width)], "softmax": [], "rms_norm": [empty(width)]}[launcher]
    assemble(launcher, empty(4096, width), *middle, empty(4096, width), num_warps=warps)


@tiles((128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 4), (64, 128, 4, 5))
@pytest.mark.parametrize(("m", "dtype"), [(4096, torch.bfloat16), (4096, torch.float16), (16, torch.bfloat16)], ids=str)
def test_matmul(assemble, m, dtype, config):
    a, b, c = empty(m, 4096, dtype=dtype), empty(4096, 4096, dtype=dtype).t(), empty(m, 4096, dtype=dtype)
    ptx = assemble("matmul", a, b, c, **config)
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx


@tiles((128, 128, 8, 4), (64, 128, 4, 3), (256, 128, 8, 3), (64, 64, 4, 5))
@pytest.mark.parametrize("m", [64, 4096])
def test_scaled_matmul(assemble, m, config):
    a, b = empty(m, 7168, dtype=torch.float8_e4m3fn), empty(4096, 7168, dtype=torch.float8_e4m3fn)
    a_scale, b_scale = empty(56, m, dtype=torch.float32).t(), empty(32, 56, dtype=torch.float32)
    ptx = assemble("scaled_matmul", a, a_scale, b, b_scale, empty(m, 4096), **config)
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx


@tiles((128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3))
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("depth", [64, 128])
def test_attention(assemble, depth, causal, config):
    ptx = assemble("attention", *(empty(4, 16, 4096, depth) for _ in range(4)), causal, **config)
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx


@tiles((64, 64, 4, 3), (128, 128, 8, 3))
def test_l1_distance(assemble, config):
    assemble("l1_distance", *(empty(rows, 4096, dtype=torch.float32) for rows in (128, 128, 4096)), **config)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_printing_and_assertions(monkeypatch, tmp_path, architecture):
    @smalti.jit(debug=True)
    def kernel(p, n):
        i = tl.arange(0, 512)
        x = tl.load(p + i, i < n * 2)
        print('100% "odd" \\ text')
        tl.device_print("x", x, x.to(tl.float64), x.to(tl.int8), x > 0, p + i, n)
        tl.device_print("bits", x, hex=True)
        tl.device_assert(x >= 0, 'a "negative" element', mask=i < n)

    monkeypatch.setenv("SMALTI_TARGET", f"sim:{architecture}")
    ptx = kernel.warmup(empty(512), 100, grid=(1,)).asm["ptx"]
    assert "vprintf" in ptx and "__assertfail" in ptx
    assemble_ptx(ptx, tmp_path)


INLINE = """
import triton
import triton.language as tl

@triton.jit
def kernel(p):
    at = p + tl.arange(0, 512)
    pairs = "{ .reg .b32 t; mul.bf16x2 t, $2, $2; mov.b32 $0, t; prmt.b32 $1, t, $2, 0x5410; }"
    x, y = tl.inline_asm_elementwise(pairs, "=r,=r,r", [tl.load(at)], (tl.bfloat16, tl.bfloat16), True, 2)
    lanes = tl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", [x < y], tl.int32, False, 1)
    tl.store(at, tl.inline_asm_elementwise("cvt.rn.f16.s32 $0, $1;", "=h,r", [lanes], tl.float16, True, 1))
"""


def test_inline_ptx_is_passed_through(python, tmp_path):
    # The simulator would get it expanded. The command lists what a card gets.
    ptx = python("-m", "smalti", "compile", "program.py", "--signature", "p=*bf16:16", program=INLINE).stdout
    assert ptx.count("mul.bf16x2 t") == 2 and ptx.count("shfl.sync.bfly") == 4
    assemble_ptx(ptx, tmp_path)
