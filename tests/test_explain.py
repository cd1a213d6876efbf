"""`smalti explain` names why a kernel is slow, counts its work, and writes a page that works in a browser."""

import html
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import smalti
import smalti.language as tl
from conftest import ROOT, needs_gpu
from test_ptxas import PTXAS

SCRIPTS = ROOT / "tests/inspected"
EXPLAIN = "-m", "smalti", "explain"
CHROMIUM = shutil.which("chromium")
MARKUP = "</div><script>document.title = 'ran'</script><img src=x> &amp;"

DOUBLE = f"""
import numpy as np, triton, triton.language as tl

@triton.jit
def double(x, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(at)  # {MARKUP}
    tl.store(at, value * 2)

x = triton.to_device(np.ones(1 << 20, np.float32))
double[(1024,)](x, 1024)
assert (x.numpy() == 2).all()
"""


def explain(*arguments, folder=ROOT, **variables):
    search = os.pathsep.join(map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))))
    variables = os.environ | {"PYTHONPATH": search, "SMALTI_SIM_SMS": "132"} | variables
    command = [sys.executable, *EXPLAIN, *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sections(report):
    return [" ".join(part.split()) for part in re.split(r"\n(?=\w+: [\d,]+ launch)", report)[1:]]


@pytest.fixture(scope="module")
def slow():
    """With no timing, kernels come in the order of their first launch."""
    names = re.findall(r'"(\w+)": lambda', (SCRIPTS / "slow.py").read_text())
    return dict(zip(names, sections(explain("--arch=sm_90", "--no-time", SCRIPTS / "slow.py")), strict=True))


def causes(section):
    return {(cause, int(line)) for line, cause in re.findall(r"slow.py:(\d+): (.*?) \|", section)}


def line_with(words):
    return next(n for n, line in enumerate((SCRIPTS / "slow.py").read_text().splitlines(), 1) if words in line)


@pytest.mark.parametrize(
    ("case", "cause", "line", "evidence"),
    [
        ("strided", "strided access", "load of scale", "32 bytes or more apart, so it uses 12%"),
        ("spill", "register spill", "tiles of moments", "takes 128 registers"),
        ("no_tma", "no TMA", "load of matmul", "Pad the rows"),
        ("small_tile", "tile too small to fill the chip", "load of scale", "has only 32 elements"),
        ("small_dot", "tile too small to fill the chip", "dot of matmul", "16 x 16"),
        ("few_programs", "too few programs to fill the chip", "matmul[(", "4 of the 132"),
        ("unaligned", "unaligned pointer", "load of scale", "`x` starts 4 bytes past"),
    ],
)
def test_a_slow_kernel_is_named_by_its_cause_alone(slow, case, cause, line, evidence):
    assert causes(slow[case]) == {(cause, line_with(line))} and evidence in slow[case]


def test_sound_kernels_get_no_advice(slow):
    assert not any(causes(section) for name, section in slow.items() if name.startswith("sound"))
    assert {cause for cause, _ in causes(slow["odd_size"])} == {"unaligned size"}


def test_work_and_widths_are_those_of_the_code(slow):
    scale, matmul = slow["sound_scale"], slow["sound_matmul"]
    assert "3 launches" in scale and "524 kFLOP and 3.15 MB" in scale and "load x 1024 1.05 MB 16 B 100%" in scale
    assert "load x 1024 1.05 MB 4 B 12%" in slow["strided"]
    # 2 * 1536 * 1536 * 128, and the three tensors once each.
    assert "604 MFLOP and 10.2 MB" in matmul and "12 of 64 warps" in matmul
    assert all(f"{tile} 4.72 MB TMA" in matmul for tile in ("load a 128x64", "load b 64x128"))
    # Four rows of float32 pairs lie in the banks of two.
    assert "bank conflicts add 100%" in matmul and "no bank conflict" in slow["sound_moments"]


def test_registers_are_estimated_without_ptxas():
    report = explain("--arch=sm_90", "--no-time", SCRIPTS / "slow.py", SMALTI_PTXAS="")
    assert all("an estimate" in section for section in sections(report))
    assert ["register spill" in section for section in sections(report)] == [False] * 10 + [True]


def test_every_route_to_a_launch_is_covered():
    found = sections(explain(SCRIPTS / "routes.py", "--arch=sm_90", "--no-time", "--", "--html", "its own"))
    assert [section.partition(":")[0] for section in found] == ["double", "softmax", "gemm"]
    assert found[0].startswith("double: 1 launch on a grid of (4, 1, 1)") and "WGMMA" in found[2]


def check_rates(section):
    pattern = r"time ([\d.,]+) (.)s on .*?: ([\d.]+) TFLOP/s, ([\d.,]+) GB/s roofline ([\d.,]+)%, bound by memory "
    time, unit, *rates = re.search(pattern + r"\(measured: ([\d.,]+) GB/s", section).groups()
    time, flops, size, share, roof = (float(text.replace(",", "")) for text in (time, *rates))
    seconds = time * (1e-3 if unit == "m" else 1e-6)
    assert (flops, size) == pytest.approx((2**20 / seconds / 1e12, 2**23 / seconds / 1e9), rel=0.02)
    assert share == pytest.approx(100 * size / roof, rel=0.07)


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    (folder / "<b>é.py").write_text(DOUBLE)
    report = explain("<b>é.py", "--arch", "sm_90", "--html", "page.html", folder=folder)
    return sections(report)[0], folder / "page.html"


def test_timing_leaves_the_arrays_alone_and_its_figures_agree(timed):
    check_rates(timed[0])


@needs_gpu
def test_on_a_card(tmp_path):
    (tmp_path / "double.py").write_text(DOUBLE)
    (section,) = sections(explain("double.py", folder=tmp_path))
    check_rates(section)
    assert "(the driver)" in section and "16 B 100%" in section


def test_the_page_escapes_text_and_needs_no_other_file(timed):
    page = timed[1].read_text()
    assert html.escape(MARKUP) in page and page.count("<script") == 1 and "<b>é" not in page and "<img" not in page
    assert all(target.startswith("#") for target in re.findall(r'(?:href|src)="([^"]*)"', page))


@pytest.mark.skipif(not CHROMIUM, reason="no chromium")
def test_the_page_in_a_browser(timed, tmp_path):
    driver = """<iframe src="page.html" width="1300" height="900"></iframe><script>onload = () => {
        const page = frames[0].document;
        const texts = (query) => [...page.querySelectorAll(query)].map((it) => it.textContent);
        const row = (words) => [...page.querySelectorAll(".pane div")].find((it) => it.textContent.includes(words));
        row("tl.store").click();
        const code = texts(".code .chosen").join();
        row("ld.global").click();
        const [left, right] = [...page.querySelectorAll(".pane")].map((it) => it.getBoundingClientRect());
        const seen = {code, source: texts(".source .chosen"), title: page.title, points: texts("svg .point text"),
            beside: left.right <= right.left && left.top === right.top};
        document.body.textContent = JSON.stringify(seen);
    }</script>"""
    shutil.copy(timed[1], tmp_path)
    (tmp_path / "driver.html").write_text(driver)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --allow-file-access-from-files"
    command = [
        CHROMIUM,
        *flags.split(),
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        (tmp_path / "driver.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom)[1]))
    assert "st.global" in seen["code"] and "ld.global" not in seen["code"]
    assert seen["source"] == [f"7    value = tl.load(at)  # {MARKUP}"] and seen["title"] == "smalti explain <b>é.py"
    assert seen["points"] == ["1"] and seen["beside"]


def test_a_kernel_with_other_effects_runs_once(python):
    program = """
        import numpy as np, triton, triton.language as tl
        @triton.jit
        def bump(table):
            tl.device_print("said", tl.program_id(0))
            at = tl.load(table).to(tl.pointer_type(tl.int32))
            tl.store(at, tl.load(at) + 1)
        x = np.zeros(1, np.int32)
        bump[(1,)](np.array([x.ctypes.data]))
        raise RuntimeError(f"x is {x[0]}")
    """
    done = python(*EXPLAIN, "--arch=sm_90", "program.py", program=program, status=1)
    assert done.stdout.count("said") == 1 and "not timed" in done.stdout and done.stderr.endswith("x is 1\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "name a file"), (["gone.py"], "no file gone.py"), (["program.py", "--html", "a/b"], "cannot write")],
)
def test_bad_arguments_are_refused_before_anything_runs(python, arguments, words):
    done = python(*EXPLAIN, *arguments, program="print('ran')", status=2)
    assert words in done.stderr and not done.stdout


@smalti.jit
def copy(x, out):
    value = tl.load(x + tl.arange(0, 128))
    tl.store(out + tl.arange(0, 128), value)


@pytest.mark.skipif(not PTXAS or not pathlib.Path(PTXAS).with_name("nvdisasm").exists(), reason="no nvdisasm")
def test_machine_code_has_the_lines_of_the_python_source(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    (tmp_path / "k.ptx").write_text(copy[(1,)](*np.zeros((2, 128), np.float32)).asm["ptx"])
    subprocess.run([PTXAS, "-arch=sm_90a", "-lineinfo", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
    sass = subprocess.check_output(
        [pathlib.Path(PTXAS).with_name("nvdisasm"), "-g", "k.cubin"], cwd=tmp_path, text=True
    )
    first = copy.fn.__code__.co_firstlineno
    for instruction, line in ("LDG", first + 2), ("STG", first + 3):
        assert re.findall(r'test_explain.py", line (\d+)', sass[: sass.index(instruction)])[-1] == str(line)
