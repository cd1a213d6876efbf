"""Autotuning, and `testing.do_bench`."""

import math
import sys
import time
import types
from functools import partial

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl
from smalti import Config
from smalti.tools.tensor_descriptor import TensorDescriptor

BLOCKS = [Config({"BLOCK": 32}), Config({"BLOCK": 64}, num_warps=2), Config({"BLOCK": 128}, num_stages=2)]


def by_blocks(meta):
    return (smalti.cdiv(meta["n"], meta["BLOCK"]),)


def bench(*times):
    """A `do_bench` that runs each trial twice and reports these times in turn. Given one, every target times."""
    remaining = list(times)

    def do_bench(call, quantiles):
        call()
        call()
        return [remaining.pop(0) if remaining else 1.0] * len(quantiles)

    return do_bench


@smalti.jit
def increment(x, out, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + 1, i < n)
    tl.atomic_add(total, tl.sum(tl.where(i < n, 1.0, 0.0)))


@pytest.mark.parametrize("timed", [False, True])
def test_arrays_end_as_one_launch_leaves_them(target, timed):
    kernel = smalti.autotune(BLOCKS[:2], ["n"], warmup=1, rep=2, do_bench=bench() if timed else None)(increment)
    for n in (120, 100, 120):
        x, total = torch.zeros(n + 8, device=target), torch.zeros(1, device=target)
        kernel[by_blocks](x[4:], x[4:], total, n)
        assert x.tolist() == [0] * 4 + [1] * n + [0] * 4 and total.item() == n
    assert list(kernel.cache) == [(n, *["torch.float32"] * 3) for n in (120, 100)]


@pytest.mark.parametrize("kind", [np.array, smalti.to_device])
def test_arrays_of_other_kinds_are_saved_too(target, kind):
    x, total = kind(np.zeros(100, np.float32)), kind(np.zeros(1, np.float32))
    smalti.autotune(BLOCKS[:2], ["n"], do_bench=bench())(increment)[by_blocks](x, x, total, 100)
    x, total = (array if kind is np.array else array.numpy() for array in (x, total))
    assert (x == 1).all() and total[0] == 100


def test_each_trial_starts_from_the_arrays_as_passed(target):
    @smalti.autotune(BLOCKS[:2], [], do_bench=bench())
    @smalti.heuristics({"HALF": lambda arguments: arguments["BLOCK"] // 2})
    @smalti.jit
    def append(queue, BLOCK: tl.constexpr, HALF: tl.constexpr):
        tl.store(queue[1] + tl.atomic_add(queue[0], 1), BLOCK - HALF)

    length, items = (torch.zeros(size, dtype=torch.int32, device=target) for size in (1, 1))
    append[(1,)]((length, items))
    assert (length.item(), items.item()) == (1, 16)


@pytest.fixture
def arguments(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "interp")
    return torch.zeros(100), torch.zeros(100), torch.zeros(1), 100


def test_the_fastest_is_kept_for_its_key(arguments):
    kernel = smalti.autotune(BLOCKS, ["n", "absent"], do_bench=bench(3, 1, 2, 3, 2, 1))(increment)
    for n, best in [(100, 1), (50, 2), (100, 1)]:
        kernel[by_blocks](*arguments[:3], n=n)
        assert kernel.best_config is BLOCKS[best]
    assert [timing[0] for timing in kernel.configs_timings.values()] == [3, 2, 1]


def test_the_host_takes_the_first_that_fits_and_runs_it_once(arguments):
    launched = []
    configs = [Config(config.kwargs, pre_hook=lambda it: launched.append(it["BLOCK"])) for config in BLOCKS]
    smalti.autotune(configs, ["n"])(increment)[by_blocks](*arguments)
    assert launched == [32]


@pytest.mark.parametrize("timed", [False, True])
def test_configurations_that_cannot_fit_are_skipped(monkeypatch, timed):
    @smalti.jit
    def kernel(x, K: tl.constexpr):
        tl.static_assert(K > 16, "too short")
        i, k = tl.arange(0, 64), tl.arange(0, K)
        product = tl.dot(tl.load(x + i[:, None] * K + k), tl.load(x + k[:, None] * 64 + i))
        tl.store(x + i[:, None] * 64 + i, product)

    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    x, configs = torch.ones(64 * 2048).half(), [Config({"K": k}) for k in (16, 2048, 64)]
    tuned = smalti.autotune(configs, [], do_bench=bench() if timed else None)(kernel)
    tuned[(1,)](x)
    assert tuned.best_config is configs[2] and (x[:4096] == 64).all()
    assert not timed or tuned.configs_timings[configs[1]][0] == math.inf
    with pytest.raises(smalti.OutOfResources):
        smalti.autotune(configs[:2], [], do_bench=bench() if timed else None)(kernel)[(1,)](x)


def test_pruning(arguments):
    def early(configs, positional, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] < positional["n"]]

    rules = {"early_config_prune": early, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 1}
    kernel = smalti.autotune(BLOCKS, ["n"], prune_configs_by=rules)(increment)
    kernel[by_blocks](*arguments)
    assert kernel.best_config is BLOCKS[1]
    with pytest.raises(ValueError, match="left no configuration of increment"):
        kernel[by_blocks](*arguments[:3], 5)


@pytest.mark.parametrize("timed", [False, True])
def test_reset_to_zero_applies_to_the_launch_that_tunes(arguments, timed):
    options = dict(reset_to_zero=["total"], restore_value=["out"], do_bench=bench() if timed else None)
    kernel, total = smalti.autotune(BLOCKS, ["n"], **options)(increment), arguments[2].fill_(7)
    for sum in (100, 200):
        kernel[by_blocks](*arguments)
        assert total.item() == sum


def test_hooks_surround_each_trial(arguments):
    calls = []

    def before(named, reset_only=False):
        calls.append("reset" if reset_only else named["BLOCK"])
        named["x"].add_(not reset_only)

    hooks = dict(pre_hook=before, post_hook=lambda named, exception: calls.append(exception))
    smalti.autotune(BLOCKS[:2], [], **hooks, do_bench=bench())(increment)[by_blocks](*arguments)
    assert calls == [32, None, 32, None, 64, None, 64, None, "reset"] and (arguments[1] == 1).all()


def test_a_hook_sets_a_descriptors_block(target):
    def shape(arguments):
        arguments["x"].block_shape = [arguments["BLOCK"]]

    @smalti.autotune([Config({"BLOCK": size}, pre_hook=shape) for size in (32, 64)], [], do_bench=bench(2, 1))
    @smalti.jit
    def kernel(x, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK
        x.store([at], x.load([at]) + at + tl.arange(0, BLOCK))

    x = torch.zeros(100, device=target)
    kernel[by_blocks](TensorDescriptor.from_tensor(x, [2]), 100)
    assert x.tolist() == list(range(100))


def test_a_failure_or_a_warmup_changes_nothing(arguments):
    def interrupted(call, quantiles):
        call()
        raise KeyboardInterrupt

    kernel = smalti.autotune(BLOCKS, ["n"], do_bench=interrupted)(increment)
    assert kernel.warmup(*arguments, grid=by_blocks).name == "increment"
    with pytest.raises(KeyboardInterrupt):
        kernel[by_blocks](*arguments)
    with pytest.raises(ValueError, match="BLOCK: set by autotune"):
        kernel[by_blocks](*arguments, BLOCK=8)
    assert not kernel.cache and not any(array.any() for array in arguments[:3])


def test_with_no_memory_to_save_the_arrays_nothing_is_tried(arguments, monkeypatch):
    def exhausted(values, names):
        raise smalti.DeviceError("out of memory")

    monkeypatch.setattr(smalti._native, "Backup", exhausted)
    kernel = smalti.autotune(BLOCKS, ["n"], do_bench=bench(3, 2, 1))(increment)
    with pytest.warns(UserWarning, match="increment.* is not tuned.*out of memory"):
        kernel[by_blocks](*arguments)
    assert kernel.best_config is BLOCKS[0] and arguments[2].item() == 100


def test_an_array_of_unknown_extent_is_not_tried_on(arguments):
    x, out, total, n = arguments
    bare = types.SimpleNamespace(dtype=total.dtype, device="cpu", data_ptr=total.data_ptr)
    with pytest.warns(UserWarning, match="`total` has no known extent"):
        smalti.autotune(BLOCKS, ["n"], do_bench=bench())(increment)[by_blocks](x, out, bare, n)
    assert total.item() == n


def test_timings_are_remembered_on_disk(arguments, tmp_path, monkeypatch):
    def choice(*times, kernel=increment, configs=BLOCKS, n=100, **options):
        tuned = smalti.autotune(configs, ["n"], do_bench=bench(*times), cache_results=True)(kernel)
        tuned[by_blocks](*arguments[:3], n, **options)
        return tuned.best_config

    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path))
    assert choice(3, 1, 2) is choice(1, 2, 3) is BLOCKS[1]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"1.0", b"9.0"))
    assert choice(3, 2, 1) is choice(1, 2, 3) is BLOCKS[2]
    edited = smalti.jit(increment.fn)
    edited._unsafe_update_src(edited.src.replace("+ 1", "+ 2"))
    for change in [{"n": 50}, {"kernel": edited}, {"configs": BLOCKS[:2]}, {"enable_fp_fusion": False}]:
        assert choice(1, 2, 3, **change) is BLOCKS[0]


def test_configurations_compile_at_once(python, tmp_path):
    # This compiler finishes only when another is running too.
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec cc "$1"\ntouch started.$$\n'
        'for i in $(seq 600); do [ $(ls started.* | wc -l) -ge 2 ] && exec cc "$@"; sleep 0.1; done; exit 1\n'
    )
    compiler.chmod(0o755)
    program = """
        import os, numpy, smalti, smalti.language as tl

        @smalti.autotune([smalti.Config({"N": n}) for n in (1, 2)], [])
        @smalti.jit
        def kernel(out, N: tl.constexpr):
            tl.store(out, N)

        os.sched_getaffinity = lambda process: {0, 1}
        print(len(kernel.warmup(numpy.zeros(1), grid=(1,))))
    """
    assert python(program=program, CC=compiler).stdout == "2\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_tuning_shows_its_progress_on_a_terminal(arguments, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(smalti.runtime._progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    smalti.autotune(BLOCKS, ["n"], do_bench=bench())(increment)[by_blocks](*arguments)
    shown = capsys.readouterr().err
    assert "tuning increment: timing 3 of 3" in shown and shown.endswith("\r\x1b[K") if is_terminal else not shown


def test_a_subclass_chooses_with_tritons_methods(arguments):
    class Slowest(smalti.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self.nargs = dict(zip(self.arg_names, args, strict=True))
            best = max(self.prune_configs(kwargs), key=lambda it: self._bench(*args, config=it, **kwargs))
            return self.fn.run(*args, **kwargs, **best.all_kwargs())

    kernel = Slowest(increment, increment.arg_names[:4], BLOCKS, ["n"], None, None, do_bench=bench(1, 3, 2))
    assert kernel[by_blocks](*arguments).metadata.num_warps == 2 and arguments[2].item() == 100


def test_a_subclass_on_the_host_compiles_one_configuration(arguments, monkeypatch):
    compiled = []
    monkeypatch.setattr(smalti.knobs.runtime, "jit_post_compile_hook", lambda **known: compiled.append(known))
    kernel = smalti.autotune(BLOCKS, ["n"])(smalti.jit(increment.fn))
    times = [kernel._bench(*arguments, config=it, grid=by_blocks)[0] for it in BLOCKS]
    assert times[0] < min(times[1:]) and len(compiled) == 1 and arguments[2].item() == 0


def test_tuning_waits_for_the_end_of_a_capture(gpu, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", "0")
    kernel = smalti.autotune(BLOCKS, ["n"], warmup=1, rep=2)(increment)
    x, total, graph = torch.zeros(100, device=gpu), torch.zeros(1, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel[by_blocks](x, x, total, 100)
    graph.replay()
    assert not hasattr(kernel, "configs_timings")
    kernel[by_blocks](x, x, total, 100)
    assert (x == 2).all() and all(0 < timing[0] < math.inf for timing in kernel.configs_timings.values())


def test_do_bench_waits_for_the_gpu(gpu):
    torch.cuda.init()
    short, long = (smalti.testing.do_bench(partial(torch.cuda._sleep, cycles), 1, 20) for cycles in (0, 10**7))
    assert 0 <= short < long and long > 1


def test_do_bench(monkeypatch):
    now, steps = [0.0], iter([1] * 4 + [1, 2, 3, 6])

    def step():
        now[0] += next(steps) / 1024

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    times = smalti.testing.do_bench(step, warmup=0, rep=4, quantiles=[0.5, 0, 1])
    assert times == [milliseconds * 1000 / 1024 for milliseconds in (2.5, 1, 6)]
    with pytest.raises(ValueError, match="return_mode"):
        smalti.testing.do_bench(step, return_mode="mode")
