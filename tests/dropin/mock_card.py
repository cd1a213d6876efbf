"""Has PyTorch take Inductor's CUDA route with no GPU. Import it before `torch._dynamo`, in a process of its own.

Inductor compiles for fake tensors on an H100. Its program then runs on host tensors, and its kernels on the simulator.
"""

import contextlib
import random
from types import SimpleNamespace

import torch
import torch._subclasses.fake_tensor

from smalti.backends import CudaDriver

CARD = torch.device("cuda", 0)
PROPERTIES = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block_optin=232448,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)


def answer(owner, **answers):
    for name, value in answers.items():
        setattr(owner, name, lambda *args, value=value, **kwargs: value)


answer(torch.cuda, is_available=True, device_count=1, current_device=0, _exchange_device=0, _maybe_exchange_device=0)
answer(torch.cuda, get_device_properties=PROPERTIES, set_device=None, synchronize=None, _lazy_init=None)
answer(torch.cuda, get_rng_state=torch.zeros(1), set_rng_state=None, _DeviceGuard=contextlib.nullcontext())
answer(torch._C, _cuda_getCurrentRawStream=0)
answer(torch._subclasses.fake_tensor, init_gpu_context=None)
answer(CudaDriver, get_device_properties={"capability": 90})
torch._subclasses.FakeTensorMode.avoid_device_init = True
torch._C._dynamo.guards._empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cpu


def compiled_for_the_card(function, arguments, **settings):
    """The results of `function`, and the text of Inductor's program."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.utils import run_and_get_code
    from torch.fx.experimental.proxy_tensor import make_fx

    # Each configuration runs once, and any may win.
    times = random.Random(0)
    benchmarker.benchmark = lambda fn, **_: fn() or times.random()
    answer(CachingAutotuner, copy_args_to_cpu_if_needed={})

    graph = make_fx(function, tracing_mode="fake")(*arguments)
    for module in graph.modules():
        for node in module.graph.nodes:
            node.meta.clear()
            if "device" in node.kwargs:
                node.update_kwarg("device", CARD)
        module.recompile()
    with torch._subclasses.FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()):
        fakes = [torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=CARD) for it in arguments]
    # These would make real tensors on the card.
    settings |= {"joint_graph_constant_folding": False, "shape_padding": False}
    with torch._inductor.config.patch(settings), torch.no_grad():
        program, (text,) = run_and_get_code(compile_fx, graph, fakes)
        return program(*arguments), text
