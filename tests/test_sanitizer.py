"""`smalti run --sanitize` names each planted fault, and is silent on correct kernels."""

import random
import re

import pytest

from conftest import ROOT

SCRIPTS = ROOT / "tests/inspected"
SANITIZE = "-m", "smalti", "run", "--sanitize"
HEADER = "import numpy as np, triton, triton.language as tl\n"


def findings(report):
    return {int(line): text for line, text in re.findall(r"(?m)^\S+\.py:(\d+): (.*)$", report)}


def test_each_planted_fault_is_named_by_its_line(python):
    lines = enumerate((SCRIPTS / "faulty.py").read_text().splitlines(), 1)
    planted = {number: line.partition("  # ")[2].split(": ", 1) for number, line in lines if re.search(r"\)  # ", line)}
    report = python(*SANITIZE, SCRIPTS / "faulty.py", status=1).stderr
    found = findings(report)
    assert found.keys() == planted.keys() and len(planted) == 13 and "Traceback" not in report
    for line, (kind, words) in planted.items():
        assert found[line].startswith(kind) and words in found[line]


def test_a_view_may_reach_its_storage_on_request(python):
    report = python(*SANITIZE, "--whole-storage", SCRIPTS / "faulty.py", status=1).stderr
    assert "no_mask()" in report and "ignores_stride()" not in report and "into_neighbour()" not in report


def test_it_is_silent_on_locks_and_their_kin(python):
    assert python(*SANITIZE, SCRIPTS / "sound.py").stderr == ""


def test_it_is_silent_on_real_kernels(python):
    program = f"""
        import sys, torch, smalti.ops as ops
        sys.path.append({str(ROOT / "benchmarks")!r})
        import plain
        x, y, out = torch.randn(3, 100, 128)
        plain.add(x, y, out)
        assert torch.equal(out, x + y)
        plain.softmax(x, out), plain.rms_norm(x, y[0], out), plain.l1_distance(x, y, torch.empty(128, 128))
        plain.matmul(x, y.T, torch.empty(100, 100))
        plain.scaled_matmul(*plain.quantize(x, 1), *plain.quantize(y, 128), torch.empty(100, 100))
        q = torch.randn(1, 2, 128, 32)
        plain.attention(q, q, q, torch.empty_like(q), True)
        q = q[:, :, :37, ::2]
        ops.attention(ops.softmax(q), q, q, is_causal=True)
    """
    assert python(*SANITIZE, "program.py", program=program).stderr == ""


def test_races_agree_with_a_plain_model(python):
    """Each program stores a number of its own at a few random places, and loads from a few."""
    choose = random.Random(0)
    cases = [[[choose.randrange(48) for _ in range(4)] for _ in range(3)] for _ in range(40)]
    kernel = """
@triton.jit
def kernel{n}(places, x):
    at = places + tl.program_id(0) * 4 + tl.arange(0, 2)
    tl.store(x + tl.load(at + 2), tl.sum(tl.load(x + tl.load(at)), 0) * 0 + tl.program_id(0) + 1)
kernel{n}[(3,)](np.array({case}), np.zeros(48, np.int32))
"""
    program = HEADER + "".join(kernel.format(n=n, case=case) for n, case in enumerate(cases))
    report = python(*SANITIZE, "program.py", program=program, status=1).stderr
    racy = {n for n, case in enumerate(cases) if any({*a[2:]} & {*b} for a in case for b in case if a is not b)}
    assert {int(n) for n in re.findall(r"race in kernel(\d+)", report)} == racy and 5 < len(racy) < 35


def test_a_child_process_cannot_hide_a_fault(python):
    program = f"""
        import subprocess, sys
        subprocess.run([sys.executable, {str(SCRIPTS / "faulty.py")!r}], capture_output=True)
    """
    assert "out of bounds in no_mask()" in python(*SANITIZE, "program.py", program=program, status=1).stderr


@pytest.mark.parametrize(
    ("programs", "words"), [(3, "waits for ever"), (2000, "the most that the sanitizer runs at once")]
)
def test_a_wait_that_cannot_end_is_an_error(python, programs, words):
    program = f"""{HEADER}
@triton.jit
def stuck(flag):
    while tl.atomic_cas(flag, 1, 1) != 1:
        pass
stuck[({programs},)](np.zeros(1, np.int32))
"""
    assert re.search(f"program.py:5:.*{words}", python(*SANITIZE, "program.py", program=program, status=1).stderr)


def test_the_programs_own_status_is_kept(python):
    python(*SANITIZE, "program.py", program="raise SystemExit(7)", status=7)
    assert "nothing was checked" in python(*SANITIZE, "program.py", program="").stderr
