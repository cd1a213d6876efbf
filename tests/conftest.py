"""Fixtures for all tests. They test whichever smalti Python imports, be it the checkout's or a wheel's."""

import importlib.util
import os
import pathlib
import subprocess
import sys
import textwrap

import pytest
import torch

ROOT = pathlib.Path(__file__).parent.parent
HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_gpu = pytest.mark.skipif(not HAS_HOPPER, reason="no Hopper GPU")

# The tests of the engine and of language models build their models with these.
collect_ignore_glob = [] if importlib.util.find_spec("onnx") else ["test_engine*.py"]
collect_ignore = [] if importlib.util.find_spec("transformers") else ["test_llm.py"]

# The tensors are small and the workers already fill the cores, so PyTorch's own threads would only spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

FULL = bool(os.environ.get("SMALTI_TEST_FULL"))
# These check tile programs and the code around them, on hundreds of kernels.
LIBRARY_TESTS = ("test_deep_gemm", "test_engine", "test_libdevice", "test_llm", "test_ops")

TARGETS = os.environ.get("SMALTI_TEST_TARGETS", "").split() or [
    "interp",
    "cpu",
    "sim:sm_90",
    pytest.param("cuda", marks=needs_gpu),
]


class Target(str):
    """The torch device for a test's tensors ("cpu" or "cuda"), with the target's own `name`."""

    def __new__(cls, name):
        target = super().__new__(cls, "cuda" if name == "cuda" else "cpu")
        target.name = name
        return target

    @property
    def device(self):
        return str(self)


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMALTI_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for variable in ("SMALTI_TARGET", "TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION", "TRITON_DEBUG"):
            patch.delenv(variable, raising=False)
        # So few that persistent blocks take several tiles each even at the tests' sizes.
        patch.setenv("SMALTI_SIM_SMS", os.environ.get("SMALTI_SIM_SMS", "3"))
        yield


@pytest.fixture(scope="session")
def quick_compiler(tmp_path_factory):
    script = tmp_path_factory.mktemp("compiler") / "quick"
    script.write_text(f'exec {os.environ.get("CC") or "cc"} "$@" -Og\n')
    return f"sh {script}"


@pytest.fixture(scope="module", autouse=True)
def _optimise_less(request, quick_compiler):
    """gcc takes a third of the time at -Og. Tests of the compiler itself keep the flags that users get."""
    with pytest.MonkeyPatch.context() as patch:
        if not FULL and request.path.name.startswith(LIBRARY_TESTS):
            patch.setenv("CC", quick_compiler)
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs the test on each target. Use it as `torch.zeros(4, device=target)`. NumPy arrays go to the target too."""
    monkeypatch.setenv("SMALTI_TARGET", request.param)
    return Target(request.param)


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    return request.param


def load_benchmark(name, tmp_path_factory):
    """A fresh copy of a file of the benchmarks' kernels, with smalti imported under Triton's name."""
    text = (ROOT / f"benchmarks/{name}.py").read_text()
    text = text.replace("import triton\n", "import smalti as triton\n").replace("import triton.", "import smalti.")
    path = tmp_path_factory.mktemp(name) / f"{name}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return load_benchmark("plain", tmp_path_factory)


@pytest.fixture
def python(tmp_path):
    """Runs a fresh Python in the test's folder. With `program`, that text is first written to program.py there."""

    def run(*arguments, program=None, status=0, **variables):
        if program is not None:
            (tmp_path / "program.py").write_text(textwrap.dedent(program))
        command = [sys.executable, *map(str, arguments or ["program.py"])]
        search = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(search)} | {k: str(v) for k, v in variables.items()}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        assert "panicked" not in done.stderr
        return done

    return run
