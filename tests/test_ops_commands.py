"""`smalti check`, `smalti bench` and the tutorial."""

import json
import re

import pytest
import torch

from conftest import ROOT
from smalti._measure import bench, cases, check

SMALL = {
    "attention": "heads=2 group=2 queries=5 keys=7 d=8 causal=1",
    "cdist": "n1=5 n2=7 d=3 p=2.5 eps=0.1",
    "conv2d": "channels=4 filters=6 side=7 stride=2 dilation=2 groups=2",
    "layer_norm": "m=3 n=9",
    "matmul": "batch=2 m=3 n=5 k=7",
    "rms_norm": "m=3 n=9",
    "softmax": "m=3 n=9",
}


@pytest.mark.parametrize("name", list(cases.OPERATORS))
def test_check_passes_and_the_naive_formula_is_the_same_function(name, monkeypatch, capsys):
    monkeypatch.setenv("SMALTI_TARGET", "interp")
    assert check.main([name, *SMALL[name].split(), "--backward", "--device=cpu"]) == 0
    case = cases.OPERATORS[name].case(**cases.OPERATORS[name].settings(SMALL[name].split()))
    assert capsys.readouterr().out.count(" ok\n") == 1 + len(case.shapes)
    inputs = case.inputs(torch.float64, "cpu")
    torch.testing.assert_close(case.naive(*inputs), case.peer(*inputs))


def test_check_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(cases.ops, "softmax", lambda input: input.softmax(0))
    assert check.main(["softmax", "m=3", "n=3"]) == 1 and "FAILED" in capsys.readouterr().out


def test_a_mistake_is_one_line(python):
    done = python("-m", "smalti", "check", "cdist", "p=0", status=1)
    assert done.stderr == "error: p must be above 0, not 0\n"


def test_bench_writes_a_table_json_and_curves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert bench.main(["softmax", "m=4", "--sizes=16,32", "--plot", "--device=cpu"]) == 0
    (run,) = json.loads((tmp_path / "bench-softmax.json").read_text())["devices"]
    assert [row["size"] for row in run["rows"]] == [16, 32]
    assert all(row["microseconds"][who] > 0 for row in run["rows"] for who in ("smalti", "PyTorch", "naive"))
    assert len(re.findall(r"\dx +[\d.]+x\n", capsys.readouterr().out)) == 2
    assert (tmp_path / "bench-softmax.png").read_bytes().startswith(b"\x89PNG")


def test_the_tutorial_runs(python, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    assert "cpu is right" in python(program="\n\n".join(blocks)).stdout
    assert (tmp_path / "distances.png").stat().st_size > 0
