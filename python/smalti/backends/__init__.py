"""The back ends that `torch.compile` may generate kernels for: none. PyTorch imports this if there is a `triton`."""

backends: dict[str, object] = {}
