"""What only a real GPU has: streams, graphs and contexts."""

import threading

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl


def add_one(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i) + 1)


def test_a_launch_waits_in_pytorchs_current_stream(gpu):
    kernel, x, out = smalti.jit(add_one), torch.zeros(256, device=gpu), torch.zeros(256, device=gpu)
    kernel[(1,)](x, out, 256)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(5)
        kernel[(1,)](x, out, 256)
        assert out.tolist() == [6] * 256


@pytest.mark.parametrize("dependent", [False, True])
def test_a_graph_captures_even_a_first_launch(gpu, plain, dependent, monkeypatch):
    monkeypatch.setattr(plain, "matmul_kernel", smalti.jit(plain.matmul_kernel.fn))
    a, b, c, d = (torch.ones(256, 256, dtype=torch.float16, device=gpu) for _ in range(4))
    b /= 256
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plain.matmul(a, b, c, launch_pdl=dependent)
        plain.matmul(c, b, d, launch_pdl=dependent)
    for value in (2, 3):
        a.fill_(value)
        graph.replay()
        assert (d == value).all()


def test_a_thread_with_no_context_launches(gpu):
    x, out = smalti.to_device(np.ones(64, np.float32)), smalti.to_device(np.zeros(64, np.float32))
    thread = threading.Thread(target=lambda: smalti.jit(add_one)[(1,)](x, out, 64))
    thread.start()
    thread.join()
    assert out.device == "cuda:0" and (out.numpy() == 2).all()


def test_pinned_memory_may_join_device_tensors(gpu):
    out = torch.zeros(64, device=gpu)
    x = torch.ones(64).pin_memory()
    smalti.jit(add_one)[(1,)](x, out, 64)
    assert (out == 2).all()
