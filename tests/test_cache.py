"""The disk cache and the C compiler, from fresh processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

PROGRAM = """
import sys
import numpy as np
import smalti
import smalti.language as tl

START = tl.constexpr({start})

@smalti.jit
def helper(x, y):
    return x {operator} y

alias = helper

@smalti.jit
def kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, START + alias(tl.load(x + i, mask=i < n), tl.load(y + i, mask=i < n)), mask=i < n)

for block in map(int, sys.argv[1:] or [64]):
    x, y, out = np.arange(1000, dtype=np.float32), np.full(1000, 3, np.float32), np.zeros(1000, np.float32)
    compiled = kernel[(smalti.cdiv(1000, block),)](x, y, out, 1000, block)
    assert (out == {start} + (x {operator} y)).all()
print(int(out[2]), "cached" if compiled.cached else "built" if "c" in compiled.asm else "interpreted")
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(python, cache):
    return lambda start=0, operator="+", **variables: python(
        program=PROGRAM.format(start=start, operator=operator), **variables
    ).stdout.strip()


def test_an_edited_global_or_helper_is_compiled_again_and_nothing_else_is(run):
    assert [run(5), run(6), run(6, "*"), run(6, "*"), run(5)] == [
        "10 built",
        "11 built",
        "12 built",
        "12 cached",
        "10 cached",
    ]


def test_a_damaged_or_deleted_entry_is_compiled_again(run, cache):
    assert run() == "5 built"
    (entry,) = cache.iterdir()
    os.truncate(entry, entry.stat().st_size // 2)
    assert [run(), run()] == ["5 built", "5 cached"]
    entry.unlink()
    assert run() == "5 built"


def test_a_read_only_cache_still_serves(run, cache):
    run()
    cache.chmod(0o555)
    assert [run(), run(1)] == ["5 cached", "6 built"]
    cache.chmod(0o755)


def test_a_cache_that_not_even_root_can_write_only_costs_time(run, cache):
    cache.write_text("a file, in the way of the folder")
    assert [run(), run(), run(SMALTI_CACHE_DIR="off")] == ["5 built"] * 3


def test_many_processes_fill_one_cache_at_once(python, cache, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM.format(start=0, operator="+"))
    blocks = [8 << shift for shift in range(8)]
    with ThreadPoolExecutor(16) as pool:
        runs = list(pool.map(lambda n: python("program.py", *blocks[n % 8 :], *blocks[: n % 8]), range(16)))
    assert all(done.stdout.startswith("5 ") for done in runs) and len(list(cache.iterdir())) == 8


def test_with_no_c_compiler_the_interpreter_runs_and_warns_once(python, cache):
    done = python("-Walways", "program.py", 64, 128, program=PROGRAM.format(start=0, operator="+"), PATH="", CC="")
    assert done.stdout == "5 interpreted\n" and done.stderr.count("no C compiler was found") == 1


def test_a_failing_c_compiler_is_quoted(python, cache):
    done = python(program=PROGRAM.format(start=0, operator="+"), status=1, CC="cc -include no-such-header.h")
    assert (
        "ToolchainError" in done.stderr and "no-such-header.h" in done.stderr and "SMALTI_TARGET=interp" in done.stderr
    )


def test_the_command_shows_and_clears_it(run, python, cache):
    run()
    assert python("-m", "smalti", "cache").stdout.startswith(f"{cache}: 1 entries")
    assert "removed 1 entries" in python("-m", "smalti", "cache", "clear").stdout
    assert run() == "5 built"
