"""The command line, and smalti in Triton's place."""

import pathlib

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PLAIN = ROOT / "benchmarks/plain.py"
ADD = [PLAIN, "add_kernel", "--signature", "x=*fp32:16, y=*fp32:16, out=*fp32:16, n=i32:16, BLOCK=1024"]

PROGRAM = """
import subprocess, sys
import numpy as np
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction
import smalti

@triton.jit
def kernel(out):
    tl.store(out, 42)

out = np.zeros(1, np.int32)
kernel[(1,)](out)
assert tl is smalti.language and JITFunction is smalti.JITFunction and "torch" not in sys.modules
print(out[0], triton.__version__, *sys.argv[1:], flush=True)
if sys.argv[1:] != ["child"]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
    sys.exit(3)
"""


@pytest.mark.parametrize("what", [["program.py"], ["-m", "program"]])
def test_run_covers_children_and_passes_arguments_and_status(python, what):
    done = python("-m", "smalti", "run", *what, "--help", "a b", program=PROGRAM, status=3)
    assert done.stdout == "42 3.6.0 --help a b\n42 3.6.0 child\n"


def test_pytorch_works_with_smalti_as_triton(python):
    program = """
    import smalti.as_triton
    import torch, triton
    import torch._inductor.runtime.triton_compat, torch.utils.flop_counter

    @torch.library.custom_op("test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    torch.compile(lambda x: (3 * x).sum(), backend="aot_eager")(weight).backward()
    optimizer.step()
    print(twice(weight.detach()).tolist(), triton.jit.__module__)
    """
    assert python(program=program).stdout == "[-1.0, -1.0] smalti.runtime.jit\n"


def test_as_triton_reaches_workers_and_can_report_another_release(python):
    program = """
    import multiprocessing

    def describe():
        import triton
        print(triton.jit.__module__, triton.__version__)

    if __name__ == "__main__":
        import smalti.as_triton
        multiprocessing.get_context("spawn").Process(target=describe).start()
    """
    assert python(program=program, SMALTI_TRITON_VERSION="3.7.1").stdout == "smalti.runtime.jit 3.7.1\n"


def test_reloading_triton_leaves_it_smalti(python):
    program = "import importlib, triton; print(importlib.reload(triton).jit.__module__, triton.__version__)"
    assert python("-m", "smalti", "run", "-c", program).stdout == "smalti.runtime.jit 3.6.0\n"


def test_as_triton_refuses_to_come_second(python, tmp_path):
    (tmp_path / "triton.py").touch()
    assert "Triton is already imported" in python(program="import triton, smalti.as_triton", status=1).stderr


def test_importing_smalti_imports_no_array_library(python):
    assert python("-c", "import smalti, sys; print({'numpy', 'torch'} & set(sys.modules))").stdout == "set()\n"


def test_devices(python):
    names = [line.split()[0] for line in python("-m", "smalti", "devices").stdout.splitlines()]
    assert names[0].startswith("cuda") and names[-3:] == ["cpu", "interp", "sim:sm_90"]


@pytest.mark.parametrize(
    ("form", "word"), [("tile", "load"), ("thread", "add_kernel"), ("ptx", ".entry"), ("c", "void")]
)
def test_compile_prints_each_form(python, form, word):
    assert word in python("-m", "smalti", "compile", *ADD, "--emit", form, "--values", "n=32").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "cannot read absent.py"),
        ([PLAIN], "one of add_kernel, softmax_kernel"),
        ([PLAIN, "add_kernel", "--signature", "x=*fp33"], "fp33"),
        ([*ADD, "--values", "n=17"], "`17` is no value for `n`"),
        ([*ADD, "--grid", "1,1,1,1"], "at most three"),
    ],
)
def test_compile_refuses_clearly(python, arguments, message):
    assert message in python("-m", "smalti", "compile", *arguments, status=1).stderr


def test_the_example(python):
    assert "relative error" in python(ROOT / "examples/matmul.py").stdout
