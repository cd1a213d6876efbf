"""The kernels of plain.py under smalti, beside Triton and the vendors' libraries.

    python benchmarks/run.py start memory bf16 fp8 attention distance    # on a Hopper GPU
    python benchmarks/run.py cpu

Each line gives smalti's time and, for each peer, that peer's time divided by smalti's. `--without` adds smalti with one
transformation switched off as a peer, so its figure is what the transformation gains.
"""

import argparse
import collections
import functools
import importlib.util
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from timing import Contender, Operands, best_times
from torch.nn.attention import SDPBackend, sdpa_kernel

Rows = Iterator[tuple[str, dict[str, float]]]
FOLDER = pathlib.Path(tempfile.mkdtemp())
switches: list[str] = []
peers = ["triton"]


@functools.cache
def kernels(who: str) -> ModuleType:
    """A copy of plain.py for one contender: "triton", or any other name for smalti."""
    text = pathlib.Path(__file__).with_name("plain.py").read_text()
    if who != "triton":
        text = text.replace("import triton\n", "import smalti as triton\n").replace("import triton.", "import smalti.")
    path = FOLDER / f"plain_{kernels.cache_info().currsize}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def launch(who: str, launcher: str, config: dict[str, Any], operands: Operands) -> None:
    os.environ["SMALTI_DISABLE"] = who.removeprefix("no ") if who.startswith("no ") else ""
    getattr(kernels(who), launcher)(*operands, **config, **({"num_ctas": 2} if who == "clusters" else {}))


def compilers(launcher: str, configs: Sequence[dict[str, Any]]) -> dict[str, list[Contender]]:
    names = ["smalti", *peers, *(f"no {switch}" for switch in switches)]
    return {who: [functools.partial(launch, who, launcher, config) for config in configs] for who in names}


def tiles(*rows: tuple[int, ...], **more: Any) -> list[dict[str, Any]]:
    return [dict(zip(("BM", "BN", "num_warps", "num_stages"), row, strict=False)) | more for row in rows]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def beyond_l2(make: Callable[[], Operands]) -> list[Operands]:
    first = make()
    return [first] + [make() for _ in range(min(31, max(1, 200_000_000 // sum(t.nbytes for t in first))))]


def matmul_operands(dtype: torch.dtype, m: int, n: int, k: int) -> Operands:
    return randn(m, k, dtype=dtype), randn(n, k, dtype=dtype).t(), randn(m, n, dtype=dtype)


def fp8_operands(m: int, n: int, k: int) -> Operands:
    (a, a_scale), (b, b_scale) = (
        kernels("smalti").quantize(randn(*x), rows) for x, rows in (((m, k), 1), ((n, k), 128))
    )
    return a, a_scale.t().contiguous().t(), b, b_scale, randn(m, n)


def start() -> Rows:
    """Milliseconds to the end of a first launch with empty caches; microseconds of host time for a warm one."""
    a, b, c = (randn(4096, 4096) for _ in range(3))
    x, qkv, fp8 = randn(1024), [randn(1, 4, 1024, 128) for _ in range(4)], fp8_operands(4096, 4096, 7168)

    def clock(work: Callable[[ModuleType], Any], calls: int = 1) -> dict[str, float]:
        times = {}
        for who in ("smalti", "triton"):
            module, _, begin = kernels(who), torch.cuda.synchronize(), time.perf_counter()
            compiled = [work(module) for _ in range(calls)][-1]
            torch.cuda.synchronize()
            times[who] = (time.perf_counter() - begin) * 1e3
            if who == "smalti" and calls == 1:
                print(f"  smalti's own share: {compiled.compiler_seconds * 1e3:.1f} ms")
        return times

    clock(lambda k: k.add(x, x, x.clone(), BLOCK=512))
    yield "compile add", clock(lambda k: k.add(a, b, c))
    yield "compile softmax", clock(lambda k: k.softmax(a, c, num_warps=8))
    yield "compile matmul", clock(lambda k: k.matmul(a, b.t(), c, BN=256, num_warps=8))
    yield "compile scaled_matmul", clock(lambda k: k.scaled_matmul(*fp8, num_stages=4))
    yield "compile attention", clock(lambda k: k.attention(*qkv, True, BN=128, num_warps=8))
    y = x.clone()
    runs = [clock(lambda k: k.add_kernel[(1,)](x, x, y, 1024, BLOCK=1024), 1000) for _ in range(5)]
    yield "launch add", {who: min(run[who] for run in runs) for who in runs[0]}


def memory() -> Rows:
    for shape in ((16384, 4096), (65536, 1000)):
        for name, inputs, formula in (
            ("add", (shape, shape), torch.add),
            ("softmax", (shape,), lambda x: x.softmax(1)),
            ("rms_norm", (shape, shape[1:]), lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6)),
        ):
            sets = [[randn(*size) for size in (*inputs, shape)] for _ in range(2)]
            want = formula(*(x.float() for x in sets[0][:-1]))
            contenders = compilers(name, [{"num_warps": 4}, {"num_warps": 8}])
            yield f"memory {name} {shape}", best_times(contenders, sets, want, 4e-3)


def bf16() -> Rows:
    contenders = compilers("matmul", tiles((128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 4), (64, 128, 4, 5)))
    contenders["cublas"] = [lambda x: torch.mm(x[0], x[1], out=x[2])]
    shapes = [(size,) * 3 for size in (1024, 2048, 4096, 8192)] + [(4096, 14336, 4096), (16, 14336, 4096)]
    for dtype, m, n, k in [(torch.bfloat16, *shape) for shape in shapes] + [(torch.float16, 4096, 4096, 4096)]:
        sets = beyond_l2(functools.partial(matmul_operands, dtype, m, n, k))
        want = sets[0][0].float() @ sets[0][1].float()
        yield f"bf16 {m}x{n}x{k} {dtype}", best_times(contenders, sets, want, 2.5e-3)


def deep_gemm(dependent_launch: bool, x: Operands) -> None:
    library = importlib.import_module("deep_gemm")
    library.set_pdl(dependent_launch)
    library.fp8_gemm_nt(x[0:2], x[2:4], x[4], compiled_dims="nk")


def fp8() -> Rows:
    for m in (64, 128, 4096):
        name, third = ("fp8-prefill", (256, 128, 8, 3)) if m > 128 else ("fp8-decode", (64, 64, 4, 5))
        contenders = compilers("scaled_matmul", tiles((128, 128, 8, 4), (64, 128, 4, 3), third))
        if importlib.util.find_spec("deep_gemm"):
            contenders["deepgemm"] = [functools.partial(deep_gemm, dependent) for dependent in (False, True)]
        for n, k in ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)):
            sets = beyond_l2(functools.partial(fp8_operands, m, n, k))
            a, a_scale, b, b_scale, _ = sets[0]
            a = a.float() * a_scale.repeat_interleave(128, 1)
            b = b.float() * b_scale.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)
            yield f"{name} {m}x{n}x{k}", best_times(contenders, sets, a @ b.t(), 2e-3)


def attention() -> Rows:
    def sdpa(backend: SDPBackend, causal: bool, x: Operands) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*x[:3], is_causal=causal)

    for shape in ((4, 16, 4096, 128), (4, 32, 4096, 64), (16, 16, 1024, 128)):
        for causal in (False, True):
            sets = [[randn(*shape) for _ in range(4)] for _ in range(2)]
            contenders = compilers("attention", tiles((128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3), causal=causal))
            contenders["cudnn"] = [functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION, causal)]
            want = sdpa(SDPBackend.FLASH_ATTENTION, causal, sets[0])
            yield f"attention {shape}{' causal' * causal}", best_times(contenders, sets, want, 5e-3)


def distance() -> Rows:
    x = [randn(rows, 4096, dtype=torch.float32) for rows in (128, 128, 4096)]
    contenders = compilers("l1_distance", tiles((64, 64, 4, 3), (128, 128, 8, 3)))
    yield "distance 4096x4096x128", best_times(contenders, [x], torch.cdist(x[0].t(), x[1].t(), 1), 1e-5)


def cpu() -> Rows:
    square, heads, blocks = (1024, 1024), (1, 8, 1024, 64), ((32, 32), (64, 64), (128, 128))
    scratch = torch.empty(square)
    for name, shapes, configs, peer in (
        ("softmax", [square] * 2, [{}], lambda x: torch.softmax(x[0], 1, out=scratch)),
        ("rms_norm", [square, (1024,), square], [{}], lambda x: F.rms_norm(x[0], (1024,), x[1], 1e-6)),
        ("matmul", [square] * 3, tiles(*blocks), lambda x: torch.mm(x[0], x[1], out=scratch)),
        (
            "attention",
            [heads] * 4,
            tiles(*blocks, causal=True),
            lambda x: F.scaled_dot_product_attention(*x[:3], is_causal=True),
        ),
        ("l1_distance", [(128, 1024)] * 2 + [square], tiles(*blocks), lambda x: torch.cdist(x[0].t(), x[1].t(), 1)),
    ):
        x = [randn(*shape, dtype=torch.float32, device="cpu") for shape in shapes]
        contenders = {"smalti": compilers(name, configs)["smalti"], "torch": [peer]}
        yield f"cpu-{name} float32", best_times(contenders, [x], peer(x).clone(), 1e-4)


def main() -> None:
    sections = {section.__name__: section for section in (start, memory, bf16, fp8, attention, distance, cpu)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", nargs="+", choices=sections)
    parser.add_argument("--without", nargs="+", default=[], metavar="NAME", help="names as for SMALTI_DISABLE")
    parser.add_argument(
        "--peers", nargs="*", default=peers, choices=["triton", "clusters"], help="clusters: num_ctas=2"
    )
    options = parser.parse_args()
    switches[:], peers[:] = options.without, options.peers
    os.environ.update(
        TRITON_CACHE_DIR=str(FOLDER / "triton"), SMALTI_CACHE_DIR=str(FOLDER / "smalti"), CUDA_CACHE_DISABLE="1"
    )
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", f"and {os.cpu_count()} processors")
    ratios = collections.defaultdict(list)
    for name in options.section:
        for case, times in sections[name]():
            ours = times.pop("smalti")
            print(f"{case:40} {ours:8.4g}", *(f" {who} {time / ours:.3f}" for who, time in times.items()), flush=True)
            for who, theirs in times.items():
                ratios[case.split()[0], who].append(theirs / ours)
    for (group, who), values in ratios.items():
        print(f"{group:16} {who:24} geometric mean {statistics.geometric_mean(values):.3f}  least {min(values):.3f}")


if __name__ == "__main__":
    main()
