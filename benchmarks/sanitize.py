"""Launches each kernel of plain.py in each of the benchmark's configurations, at sizes small enough for

compute-sanitizer --tool memcheck python benchmarks/sanitize.py
"""

import os

# Each tensor then has an allocation of its own, whose ends the sanitizer knows.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch
from run import fp8_operands, kernels, randn, tiles

plain = kernels("smalti")
for width in (4096, 1000):
    x, out = randn(5, width), randn(5, width)
    plain.add(x, x, out), plain.softmax(x, out), plain.rms_norm(x, randn(width), out)
for config in tiles((128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 4), (64, 128, 4, 5)):
    plain.matmul(randn(2200, 208), randn(2320, 208).t(), randn(2200, 2320), **config)
for config in tiles((128, 128, 8, 4), (64, 128, 4, 3), (256, 128, 8, 3), (64, 64, 4, 5)):
    plain.scaled_matmul(*fp8_operands(2192, 2112, 384), **config)
for causal in (False, True):
    for config in tiles((128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3), causal=causal):
        plain.attention(*(randn(1, 36, 512, 128) for _ in range(4)), **config)
plain.l1_distance(*(randn(rows, 200, dtype=torch.float32) for rows in (8, 8, 200)))
torch.cuda.synchronize()
print("all launched")
